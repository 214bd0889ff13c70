"""JAX's persistent compilation cache, switched on only while rnnjax works."""

import contextlib
import hashlib
import warnings
from collections.abc import Iterator

import jax
from jax.experimental.compilation_cache import compilation_cache

from rnnjax._src.ops.libraries import cpu_identity
from rnnjax._src.spec.cache import cache_dir


@contextlib.contextmanager
def persistent_compilation() -> Iterator[None]:
    """A cache that the user has set up is left as it is."""
    # Only process 0 writes to the cache, and with jax 0.12 a program from there deadlocks beside a fresh one.
    if jax.config.values["jax_compilation_cache_dir"] or jax.process_count() > 1:
        yield
        return
    # Machines that share a home folder must not run code compiled for another CPU.
    folder = cache_dir(f"xla-{hashlib.sha256(cpu_identity().encode()).hexdigest()[:12]}")
    ours = {
        "jax_compilation_cache_dir": str(folder),
        "jax_persistent_cache_min_compile_time_secs": 0,  # or most of our programs would be skipped
        "jax_persistent_cache_min_entry_size_bytes": -1,
    }
    before = {key: jax.config.values[key] for key in ours}

    def apply(settings: dict[str, object]) -> None:
        for key, value in settings.items():
            jax.config.update(key, value)
        compilation_cache.reset_cache()  # JAX looks at the settings only once

    apply(ours)
    try:
        with warnings.catch_warnings():
            # An entry cut short by a kill or a full disk costs a compilation, and nothing more.
            warnings.filterwarnings("ignore", "Error (reading|writing) persistent compilation cache")
            yield
    finally:
        apply(before)
