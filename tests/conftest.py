"""Every test sees four CPU devices, a quick compiler, a cache of its own and seeded property tests."""

import contextlib
import gc
import importlib
import os
from pathlib import Path

import hypothesis
import jax
import pytest
from hypothesis.internal.conjecture import providers

jax.config.update("jax_num_cpu_devices", 4)
os.environ.setdefault("RNNJAX_CACHE_DIR", str(Path(__file__).parent.parent / ".pytest_cache" / "rnnjax"))

# Compiling takes most of the time of a test on tiny arrays, so XLA is told to do it quickly, in child processes too.
os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] = "1"
jax.config.update("jax_disable_most_optimizations", True)
if jax.__version_info__ < (0, 11):  # later versions have only the slower emitters
    os.environ["XLA_FLAGS"] = f"{os.getenv('XLA_FLAGS', '')} --xla_cpu_use_fusion_emitters=false"
gc.set_threshold(50_000)  # tracing makes many short-lived objects

hypothesis.settings.register_profile("quick", max_examples=25, deadline=None, derandomize=True, database=None)
hypothesis.settings.load_profile("quick")
# Hypothesis also draws the numbers that it finds in imported modules, so its examples would depend on the tests before.
providers._get_local_constants = lambda: providers._local_constants


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    """`make test-peers` sets RNNJAX_REQUIRE_PEERS, so that no comparison with PyTorch or Keras is skipped unseen."""
    report = yield
    # A log may name a path that is not UTF-8, which xdist cannot send between processes.
    report.sections = [(title, text.encode(errors="backslashreplace").decode()) for title, text in report.sections]
    if report.skipped and item.get_closest_marker("peer") and os.getenv("RNNJAX_REQUIRE_PEERS"):
        report.outcome = "failed"
    return report


@contextlib.contextmanager
def registrations_undone():
    from rnnjax._src.config import register

    tables = [
        register.REGISTERED,
        register.LAYERS.classes,
        register.OPTIMIZERS.classes,
        register.CELLS,
        register.losses.REGISTERED,
        register.metrics.REGISTERED,
        register.schedules.REGISTERED,
        register.TASKS.classes,
        register.CALLBACKS.classes,
    ]
    before = [dict(table) for table in tables]
    yield
    for table, entries in zip(tables, before, strict=True):
        table.clear()
        table.update(entries)


with registrations_undone():  # tests use the gallery's classes, and its names must not show among the built-in ones
    importlib.import_module("examples.gallery")


@pytest.fixture
def forget_registrations():
    with registrations_undone():
        yield


@pytest.fixture(autouse=True, scope="module")
def no_reports(request):
    """A report takes a second to draw, so only the tests of reports draw one."""
    with pytest.MonkeyPatch.context() as patch:
        if not getattr(request.module, "DRAWS_REPORTS", False):
            patch.setattr("rnnjax._src.api.training_call.write_report", lambda *_: None)
        yield


@pytest.fixture(autouse=True)
def patches_are_traced_anew(request):
    """A program that another test has left would hide a patch, and one traced under a patch would spread it."""
    from rnnjax._src.runtime.compilation import forget_recent_runs

    patches = "monkeypatch" in request.fixturenames
    if patches:
        forget_recent_runs()
    yield
    if patches:
        forget_recent_runs()


@pytest.fixture
def quick_compile():
    """Every test compiles quickly. The tests of the promises, which are never edited, still ask for it by name."""
