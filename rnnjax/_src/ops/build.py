"""Compiles a kernel on first use, for this machine and this jaxlib, so that the wheel can stay pure Python."""

import contextlib
import ctypes
import hashlib
import os
import platform
import shlex
import shutil
import subprocess
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import filelock
import jaxlib.version

from rnnjax._src.base.cache import cache_dir
from rnnjax._src.base.hardware import cpu_identity

BUILD_TIMEOUT_S = 300
_XLA_HEADERS = Path(jaxlib.version.__file__).with_name("include")  # `jax.ffi.include_dir()`, without importing JAX


class BuildError(Exception):
    """A library cannot be built or loaded. The message says why, as a clause."""


def find_program(candidates: Iterable[str]) -> str | None:
    """Returns the path of the first of these programs that is installed."""
    for candidate in candidates:
        path = shutil.which(candidate)
        if path is not None:
            return path
    return None


class Recipe(NamedTuple):
    """How to compile one source file into a shared library."""

    compiler: Sequence[str]  # with its flags
    source: Path
    headers: Sequence[Path] = ()

    def command(self) -> list[str]:
        """Returns the compiler's command line, all but the output file."""
        folders = [_XLA_HEADERS, *(header.parent for header in self.headers)]
        return [*self.compiler, *(f"-I{folder}" for folder in folders), str(self.source)]

    def identity(self) -> str:
        """Names everything that shapes the library, without starting a process. Where the files lie does not count."""
        program = os.stat(self.compiler[0])
        facts = (self.compiler, program.st_size, program.st_mtime_ns, jaxlib.version.__version__, platform.libc_ver())
        texts = b"".join(file.read_bytes() for file in (self.source, *self.headers))
        return _digest(texts + repr((facts, cpu_identity())).encode())

    def load(self) -> ctypes.CDLL:
        """Opens the cached library, after building it if it is missing or damaged."""
        stem = cache_dir("native") / f"{self.source.stem}-{self.identity()}"
        path = _find_intact(stem)
        if path is None:
            with _build_lock(stem):
                path = _find_intact(stem) or _build(self.command(), stem)
        try:
            return ctypes.CDLL(str(path))
        except OSError as error:
            raise BuildError(f"its library cannot be loaded ({error})") from error


def _build_lock(stem: Path) -> contextlib.ExitStack:
    """Takes a library's lock. It only saves work: where the file system has none, each process builds its own copy."""
    held = contextlib.ExitStack()
    with contextlib.suppress(OSError, NotImplementedError):
        held.enter_context(filelock.FileLock(f"{stem}.lock", timeout=BUILD_TIMEOUT_S))
    return held


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]


def _find_intact(stem: Path) -> Path | None:
    """Finds a library that matches the checksum in its name. Loading a truncated one would kill the process."""
    for path in stem.parent.glob(f"{stem.name}-*.so"):
        with contextlib.suppress(OSError):
            if path.name == f"{stem.name}-{_digest(path.read_bytes())}.so":
                return path
    return None


def _build(command: Sequence[str], stem: Path) -> Path:
    """Runs the compiler, and gives its output a name that ends in its checksum."""
    # A name of its own: the compiler of a killed process may still be writing to another.
    partial = Path(f"{stem}.{os.urandom(8).hex()}.partial")
    try:
        result = subprocess.run(
            [*command, "-o", str(partial)],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=BUILD_TIMEOUT_S,
        )
        if result.returncode or not partial.exists():
            log = Path(f"{stem}.log")
            log.write_text(f"{shlex.join(command)}\n{result.stdout}{result.stderr}")
            raise BuildError(f"{command[0]} could not compile it (see {log})")
        return partial.replace(f"{stem}-{_digest(partial.read_bytes())}.so")
    except subprocess.TimeoutExpired as error:
        raise BuildError(f"{command[0]} did not finish in {BUILD_TIMEOUT_S} s") from error
    finally:
        partial.unlink(missing_ok=True)
