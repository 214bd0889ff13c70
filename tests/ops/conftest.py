import jax
import pytest


@pytest.fixture
def quick_compile():
    """Skips LLVM's optimisations, which take most of the time of a test on tiny arrays."""
    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", False)
