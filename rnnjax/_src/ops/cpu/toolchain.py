"""Finds the C++ compiler, and builds the runtime with it.

This file does not import JAX, so that a first build can run while JAX is being imported.
"""

import contextlib
import ctypes
import importlib.util
import os
import platform
import shlex
import shutil
import threading
from pathlib import Path

from rnnjax._src.ops.build import BuildError, Recipe, find_program

SOURCE = Path(__file__).with_name("native") / "handler.cc"
HEADERS = tuple(sorted(SOURCE.parent.glob("*.h")))
COMPILERS = ("c++", "g++", "clang++")
FLAGS: tuple[str, ...] = ("-std=c++17", "-O2", "-ffp-contract=fast", "-fno-exceptions", "-fno-rtti", "-fPIC", "-shared")
FLAGS += ("-fvisibility-inlines-hidden",)  # or every call within the runtime would go through the linker's table

REMEDY = 'Install g++ or clang++, or get a compiler with pip install "rnnjax[compiler]", or set CXX to a C++17 one.'


def build_meanwhile() -> None:
    """Starts a first build of the runtime on another core. A failure is left for `library.unavailable` to report."""

    def attempt() -> None:
        with contextlib.suppress(BuildError, OSError):
            load()

    threading.Thread(target=attempt, name="rnnjax-build").start()


def load() -> ctypes.CDLL:
    """Opens the runtime, after building it if need be."""
    return recipe().load()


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
