"""Compiles fused.cc on first use, for this CPU and this jaxlib, so that the wheel can stay pure Python."""

import contextlib
import ctypes
import functools
import hashlib
import os
import platform
import shlex
import shutil
import subprocess
import threading
from collections.abc import Sequence
from pathlib import Path

import filelock
import jax
import jaxlib.version

from rnnjax._src.spec.cache import cache_dir
from rnnjax._src.spec.notes import note_once

TARGET = "rnnjax_layer"  # the handler's symbol, and its name in XLA
SOURCE = Path(__file__).with_name("fused.cc")
COMPILERS = ("c++", "g++", "clang++")
FLAGS = ("-std=c++17", "-O2", "-ffp-contract=fast", "-fno-exceptions", "-fno-rtti", "-fPIC", "-shared")
BUILD_TIMEOUT_S = 300

_REMEDY = "Install g++ or clang++, or set CXX to a C++17 compiler."
_CPU_FIELDS = ("vendor_id", "cpu family", "model", "flags", "Features", "CPU implementer", "CPU part")


class BuildError(Exception):
    """Why there is no library, as a clause."""


@functools.cache
def unavailable() -> str | None:
    """Registers the handler with XLA, building it if need be. If that fails, says so once and returns the reason."""
    try:
        register(load())
    except (BuildError, OSError) as error:
        note_once(f"the fused CPU kernel is off and the slower scan path runs, because {error}. {_REMEDY}")
        return str(error)
    return None


def build_meanwhile() -> None:
    """Starts a first build on another core. A failure is left for `unavailable` to report."""

    def attempt() -> None:
        with contextlib.suppress(BuildError, OSError):
            load()

    threading.Thread(target=attempt, name="rnnjax-build").start()


def register(library: ctypes.CDLL) -> None:
    jax.ffi.register_ffi_target(TARGET, jax.ffi.pycapsule(library[TARGET]), platform="cpu")


def load() -> ctypes.CDLL:
    """Opens the cached library, after building it if it is missing or damaged."""
    command = compile_command()
    stem = cache_dir("native") / f"fused-{_cache_key(command)}"
    path = _find_intact(stem)
    if path is None:
        with contextlib.ExitStack() as stack:
            # The lock only saves work: where the file system has none, each process builds its own copy.
            with contextlib.suppress(OSError, NotImplementedError):
                stack.enter_context(filelock.FileLock(f"{stem}.lock", timeout=BUILD_TIMEOUT_S))
            path = _find_intact(stem) or _build(command, stem)
    try:
        return ctypes.CDLL(str(path))
    except OSError as error:
        raise BuildError(f"its library cannot be loaded ({error})") from error


def compile_command() -> list[str]:
    """All but the output file. Flags in $CXX come last, so that `CXX="g++ -march=haswell"` overrides ours."""
    try:
        chosen = shlex.split(os.environ.get("CXX", ""))
    except ValueError as error:
        raise BuildError(f"CXX cannot be read ({error})") from error
    program = next(filter(None, map(shutil.which, chosen[:1] or COMPILERS)), None)
    if program is None:
        raise BuildError(f"the compiler CXX={chosen[0]} was not found" if chosen else "no C++ compiler was found")
    # Words before the first flag belong to a launcher, as in "ccache g++".
    split = next((index for index, word in enumerate(chosen) if word.startswith("-")), len(chosen))
    this_cpu = "-march=native" if platform.machine().lower() in ("x86_64", "amd64") else "-mcpu=native"
    flags = [*FLAGS, this_cpu, *chosen[split:], "-fno-fast-math"]  # fast math would fold away the rounding in expm1
    return [program, *chosen[1:split], *flags, f"-I{jax.ffi.include_dir()}", str(SOURCE)]


def build_id() -> str:
    return _cache_key(compile_command())


def _cache_key(command: Sequence[str]) -> str:
    """Names everything that shapes the library, without starting a process. Where the files lie does not count."""
    compiler = os.stat(command[0])
    facts = (command[:-2], compiler.st_size, compiler.st_mtime_ns, jaxlib.version.__version__, platform.libc_ver())
    return _digest(SOURCE.read_bytes() + repr((facts, cpu_identity())).encode())


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def cpu_identity() -> str:
    """Machines that share a home folder must not share a library unless their CPUs are alike."""
    fields = []
    with contextlib.suppress(OSError), open("/proc/cpuinfo") as lines:
        for line in lines:
            if not line.strip():
                break
            if line.partition(":")[0].strip() in _CPU_FIELDS:
                fields.append(line)
    return platform.machine() + ("".join(fields) or platform.node())


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]


def _find_intact(stem: Path) -> Path | None:
    """A library carries its checksum in its name, because loading a truncated one kills the process."""
    for path in stem.parent.glob(f"{stem.name}-*.so"):
        with contextlib.suppress(OSError):
            if path.name == f"{stem.name}-{_digest(path.read_bytes())}.so":
                return path
    return None


def _build(command: Sequence[str], stem: Path) -> Path:
    # A name of its own: the compiler of a killed process may still be writing to another.
    partial = Path(f"{stem}.{os.urandom(8).hex()}.partial")
    try:
        result = subprocess.run(
            [*command, "-o", str(partial)],
            stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace", timeout=BUILD_TIMEOUT_S,
        )  # fmt: skip
        if result.returncode or not partial.exists():
            log = Path(f"{stem}.log")
            log.write_text(f"{shlex.join(command)}\n{result.stdout}{result.stderr}")
            raise BuildError(f"{command[0]} could not compile it (see {log})")
        return partial.replace(f"{stem}-{_digest(partial.read_bytes())}.so")
    except subprocess.TimeoutExpired as error:
        raise BuildError(f"{command[0]} did not finish in {BUILD_TIMEOUT_S} s") from error
    finally:
        partial.unlink(missing_ok=True)
