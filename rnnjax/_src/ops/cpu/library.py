"""Loads the runtime and the generated stages, builds them if need be, and hands them to XLA."""

import concurrent.futures
import contextlib
import ctypes
import functools
import hashlib
from pathlib import Path

import jax

from rnnjax._src.base.cache import cache_dir
from rnnjax._src.base.files import write_atomically
from rnnjax._src.base.log import note_once
from rnnjax._src.ops.build import BuildError
from rnnjax._src.ops.cpu.printer import STAGES_SYMBOL
from rnnjax._src.ops.cpu.toolchain import REMEDY, load, recipe

TARGET = "rnnjax_recurrence"  # the handler's symbol, and its name in XLA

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
