"""Building and caching the library. A one-line source stands in for the kernel, to keep the builds quick."""

import concurrent.futures
import logging
import shutil
import subprocess
import sys

import jax
import pytest

from rnnjax._src.base.log import note_once
from rnnjax._src.ops import build
from rnnjax._src.ops.cpu import library, toolchain

pytestmark = pytest.mark.skipif(not any(map(shutil.which, toolchain.COMPILERS)), reason="needs a C++ compiler")


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    source = tmp_path / "answer.cc"
    source.write_text('extern "C" int answer() { return 42; }')
    monkeypatch.setattr(toolchain, "SOURCE", source)
    monkeypatch.setenv("RNNJAX_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.delenv("CXX", raising=False)
    note_once.cache_clear()
    return tmp_path / "cache" / "native"


@pytest.fixture
def builds(monkeypatch):
    """Lists the commands that were run."""
    commands = []
    run = subprocess.run

    def record(command, **options):
        commands.append(command)
        return run(command, **options)

    monkeypatch.setattr(subprocess, "run", record)
    return commands


def test_concurrent_starts_build_once(builds):
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda _: toolchain.load().answer(), range(4))) == [42] * 4
    assert len(builds) == 1


def test_a_warm_start_runs_no_process(builds):
    toolchain.load()
    builds.clear()
    assert toolchain.load().answer() == 42
    assert not builds


@pytest.mark.parametrize("damage", [lambda data: data[:1000], lambda data: data[:-1] + bytes([data[-1] ^ 1])])
def test_damaged_library_is_rebuilt(cache, builds, damage):
    toolchain.load()
    (built,) = cache.glob("*.so")
    damaged = damage(built.read_bytes())
    built.unlink()  # this process has the old file mapped
    built.write_bytes(damaged)
    assert toolchain.load().answer() == 42
    assert len(builds) == 2


def test_leftovers_of_a_killed_build_do_no_harm(cache):
    toolchain.load()
    (built,) = cache.glob("*.so")
    built.rename(built.with_suffix(".partial"))
    assert toolchain.load().answer() == 42


def test_source_flags_jaxlib_and_cpu_each_get_a_library_of_their_own(cache, monkeypatch):
    changes = [
        lambda: None,
        lambda: toolchain.SOURCE.write_text('extern "C" int answer() { return 43; }'),
        lambda: monkeypatch.setenv("CXX", f"{toolchain.recipe().compiler[0]} -O1"),
        lambda: monkeypatch.setattr(build.jaxlib.version, "__version__", "0.0"),
        lambda: monkeypatch.setattr(build, "cpu_identity", lambda: "another"),
    ]
    for count, change in enumerate(changes, 1):
        change()
        toolchain.load()
        assert len(list(cache.glob("*.so"))) == count


@pytest.mark.parametrize(
    ("variable", "value", "reason"),
    [
        ("PATH", "", "no C++ compiler"),
        ("CXX", "no-such-compiler", "CXX=no-such-compiler was not found"),
        ("CXX", "false", "could not compile"),
        ("CXX", "true", "could not compile"),
        ("CXX", "'g++", "CXX cannot be read"),
    ],
)
def test_without_a_working_compiler_one_line_says_so(cache, monkeypatch, caplog, variable, value, reason):
    monkeypatch.setenv(variable, value)
    monkeypatch.setitem(sys.modules, "ziglang", None)
    monkeypatch.setattr(library, "runtime", library.runtime.__wrapped__)
    with caplog.at_level(logging.WARNING, "rnnjax"):
        for _ in range(2):
            assert reason in library.unavailable.__wrapped__()
    (line,) = caplog.messages
    assert "scan path" in line
    assert "set CXX" in line
    assert "rnnjax[compiler]" in line
    assert "\n" not in line
    assert not [*cache.glob("*.so"), *cache.glob("*.partial")]


def test_the_build_can_start_before_jax_is_imported():
    code = "import sys, rnnjax._src.ops.cpu.toolchain as it; print(it.recipe().command(), 'jax' in sys.modules)"
    printed = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert f"-I{jax.ffi.include_dir()}" in printed
    assert printed.split()[-1] == "False"
