"""Builds the runtime and the generated stages for this CPU, and hands them to XLA."""

import concurrent.futures
import contextlib
import ctypes
import functools
import hashlib
import importlib.util
import os
import platform
import shlex
import shutil
import threading
from pathlib import Path

import jax

from rnnjax._src.base.cache import cache_dir
from rnnjax._src.base.files import write_atomically
from rnnjax._src.base.log import note_once
from rnnjax._src.ops.build import BuildError, Recipe, find_program
from rnnjax._src.ops.cpu.printer import STAGES_SYMBOL

TARGET = "rnnjax_recurrence"  # the handler's symbol, and its name in XLA
SOURCE = Path(__file__).with_name("native") / "handler.cc"
HEADERS = tuple(sorted(SOURCE.parent.glob("*.h")))
COMPILERS = ("c++", "g++", "clang++")
FLAGS: tuple[str, ...] = ("-std=c++17", "-O2", "-ffp-contract=fast", "-fno-exceptions", "-fno-rtti", "-fPIC", "-shared")
FLAGS += ("-fvisibility-inlines-hidden",)  # or every call within the runtime would go through the linker's table

REMEDY = 'Install g++ or clang++, or get a compiler with pip install "rnnjax[compiler]", or set CXX to a C++17 one.'

_agreed: set[str] = set()  # the sources that are known in this process to have passed their check


@functools.cache
def runtime() -> ctypes.CDLL:
    """Returns the runtime, built and registered with XLA."""
    library = load()
    jax.ffi.register_ffi_target(TARGET, jax.ffi.pycapsule(library[TARGET]), platform="cpu")
    return library


@functools.cache
def unavailable() -> str | None:
    """Registers the runtime with XLA, building it if need be. If that fails, says so once and returns the reason."""
    try:
        runtime()
    except (BuildError, OSError) as error:
        note_once(f"the fused CPU kernel is off and the slower scan path runs, because {error}. {REMEDY}")
        return str(error)
    return None


def build_meanwhile() -> None:
    """Starts a first build of the runtime on another core. A failure is left for `unavailable` to report."""

    def attempt() -> None:
        with contextlib.suppress(BuildError, OSError):
            load()

    threading.Thread(target=attempt, name="rnnjax-build").start()


def load() -> ctypes.CDLL:
    """Opens the runtime, after building it if need be."""
    return recipe().load()


def id_of(source: str) -> int:
    """Returns the number by which the runtime knows the stages of a generated source."""
    return int(hashlib.sha256(source.encode()).hexdigest()[:15], 16)


@functools.cache
def load_stages(source: str) -> ctypes.CDLL:
    """Builds a generated source if need be, and makes its stages known to the runtime."""
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        building = pool.submit(_open_stages, source)  # the runtime may have to be built too
        reason = unavailable()
        if reason is not None:
            raise BuildError(reason)
        stages = building.result()
    address = ctypes.addressof(ctypes.c_void_p.in_dll(stages, STAGES_SYMBOL))
    runtime().rnnjax_add_library(ctypes.c_int64(id_of(source)), ctypes.c_void_p(address))
    return stages


def _source_file(source: str) -> Path:
    return cache_dir("native") / f"cell-{id_of(source):015x}.cc"


def _open_stages(source: str) -> ctypes.CDLL:
    file = _source_file(source)
    try:
        if not file.exists() or file.read_bytes() != source.encode():
            write_atomically(file, source)
        with contextlib.suppress(OSError):
            file.touch()  # for `last_used_source`
        return recipe(file).load()
    except OSError as error:
        raise BuildError(f"{file} cannot be written ({error.strerror})") from error


def last_used_source() -> Path | None:
    """Returns the generated file that any process has loaded last, if there is one in the cache."""
    return max(cache_dir("native").glob("cell-*.cc"), key=lambda file: file.stat().st_mtime_ns, default=None)


def _agreement_file(source: str) -> Path:
    return _source_file(source).with_suffix(f".{recipe().identity()}.agreed")


def has_agreed(source: str) -> bool:
    """Says whether these stages have agreed with autodiff, with this runtime and this compiler on this kind of CPU."""
    if source not in _agreed and _agreement_file(source).exists():
        _agreed.add(source)
    return source in _agreed


def remember_agreement(source: str) -> None:
    """Spares later processes the check."""
    _agreed.add(source)
    with contextlib.suppress(OSError):
        _agreement_file(source).touch()


def recipe(source: Path | None = None) -> Recipe:
    """Says how to build a source, by default the runtime's.

    Flags in $CXX come last, so that `CXX="g++ -march=haswell"` overrides ours.
    """
    try:
        words = shlex.split(os.environ.get("CXX", ""))
    except ValueError as error:
        raise BuildError(f"CXX cannot be read ({error})") from error
    program = find_program(words[:1] or COMPILERS)
    if program is None and words:
        raise BuildError(f"the compiler CXX={words[0]} was not found")
    if program is None:
        program = _bundled_compiler()
        words = [program, "c++"]

    # Words before the first flag belong to a launcher, as in "ccache g++".
    first_flag = next((index for index, word in enumerate(words) if word.startswith("-")), len(words))
    # Fast math would fold away the rounding in exp, so not even $CXX may turn it on.
    flags = [*FLAGS, _flag_for_this_cpu(), *words[first_flag:], "-fno-fast-math"]
    return Recipe([program, *words[1:first_flag], *flags], source or SOURCE, HEADERS)


def _bundled_compiler() -> str:
    """Returns the program of the `compiler` extra: Zig, which holds a whole Clang.

    Its first call on a machine also builds the C++ standard library, which takes about a minute.
    """
    package = importlib.util.find_spec("ziglang")
    program = shutil.which("zig", path=os.path.dirname(package.origin)) if package and package.origin else None
    if program is None:
        raise BuildError("no C++ compiler was found")
    return program


def _flag_for_this_cpu() -> str:
    if platform.machine().lower() in ("x86_64", "amd64"):
        return "-march=native"
    return "-mcpu=native"
