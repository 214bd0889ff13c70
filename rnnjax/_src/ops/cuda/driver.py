"""Launches compiled CUDA code from a JAX program, through native/launcher.cc and NVIDIA's driver."""

import ctypes
import functools
import hashlib
import math
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Array

from rnnjax._src.ops.build import BuildError, Recipe
from rnnjax._src.ops.cpu import toolchain
from rnnjax._src.ops.cuda.cubin import Cubin
from rnnjax._src.ops.placement import vary_together

TARGET = "rnnjax_launch"  # the handler's symbol, and its name in XLA
SOURCE = Path(__file__).with_name("native") / "launcher.cc"
HEADERS = tuple(SOURCE.with_name(name) for name in ("cuda_api.h", "gpus.h", "card_limits.h"))
_ABSENT = -1


class DriverError(BuildError):
    """There is no GPU, or its driver fails. The message says why, as a clause."""


class Backend(NamedTuple):
    """Which driver is opened, and for which of XLA's platforms. The tests put a stand-in on the CPU."""

    driver: str = "libcuda.so.1"
    platform: str = "gpu"  # as `jax.Device.platform`


BACKEND = Backend()
_opened: set[Backend] = set()


class Launch(NamedTuple):
    """The grid of one model. Under `jax.vmap`, `blockIdx.y` counts the models.

    Attributes:
        shared_bytes: the dynamic shared memory of a block.
        cooperative: all blocks run at the same time, or else the launch fails.
    """

    blocks: int
    threads: int
    shared_bytes: int = 0
    cluster_size: int = 1
    cooperative: bool = False


class Limits(ctypes.Structure):
    """What the driver says of a GPU, as native/card_limits.h lays it out. `cards.Card` explains the fields."""

    _fields_ = (
        ("name", ctypes.c_char * 256),
        ("capability", ctypes.c_int),
        ("multiprocessors", ctypes.c_int),
        ("shared_per_block", ctypes.c_int),
        ("shared_per_multiprocessor", ctypes.c_int),
        ("registers_per_multiprocessor", ctypes.c_int),
        ("cooperative", ctypes.c_int),
        ("cuda_version", ctypes.c_int),
        ("clusters", ctypes.c_int * 16),
    )


def platform() -> str:
    """Returns the platform whose programs can launch CUDA code."""
    return BACKEND.platform


def recipe() -> Recipe:
    """Says how to build the launcher, with the compiler that builds the CPU's kernel."""
    return toolchain.recipe(SOURCE)._replace(headers=HEADERS)


@functools.cache
def _launcher(backend: Backend) -> ctypes.CDLL:
    try:
        launcher = recipe().load()
    except (BuildError, OSError) as error:
        raise BuildError(f"its launcher, which needs g++ or clang++, cannot be built: {error}") from error
    for may_fail in (launcher.rnnjax_open_driver, launcher.rnnjax_limits, launcher.rnnjax_load_code):
        may_fail.restype = ctypes.c_char_p
    launcher.rnnjax_take_fault.restype = ctypes.c_uint
    on_gpu = backend.platform == "gpu"
    _check(launcher.rnnjax_open_driver(backend.driver.encode(), ctypes.c_bool(on_gpu)))
    jax.ffi.register_ffi_target(TARGET, jax.ffi.pycapsule(launcher[TARGET]), platform="CUDA" if on_gpu else "cpu")
    _opened.add(backend)
    return launcher


def _check(failure: bytes | None) -> None:
    if failure is not None:
        raise DriverError(failure.decode(errors="replace"))


def ordinals() -> list[int]:
    """Returns the driver's numbers for the GPUs that JAX has in this process."""
    try:
        devices = jax.local_devices(backend="cuda" if BACKEND.platform == "gpu" else BACKEND.platform)
    except RuntimeError:
        return []
    return [device.local_hardware_id for device in devices]


def limits_of(ordinal: int) -> Limits:
    """Asks the driver about one GPU."""
    limits = Limits()
    _check(_launcher(BACKEND).rnnjax_limits(ordinal, ctypes.byref(limits)))
    return limits


def take_fault() -> int:
    """Returns what a finished kernel has reported of a wait that ran out, or 0, and clears it.

    A fault that is not taken here makes the next launch on that GPU fail.
    """
    if BACKEND not in _opened:
        return 0
    return _launcher(BACKEND).rnnjax_take_fault()


@functools.cache
def _add_code(backend: Backend, image: bytes, function: str) -> int:
    """Loads a function on every GPU, and returns its number, which is the same in every process.

    Loading takes a lock of the driver's. Amid a program, another GPU could hold that while it waits in an all-reduce.
    """
    launcher = _launcher(backend)
    number = int(hashlib.sha256(image + function.encode()).hexdigest()[:15], 16)
    launcher.rnnjax_add_code(ctypes.c_int64(number), image, ctypes.c_size_t(len(image)), function.encode())
    for ordinal in ordinals():
        _check(launcher.rnnjax_load_code(ctypes.c_int64(number), ordinal))
    return number


def call(
    cubin: Cubin,
    function: str,
    launch: Launch,
    operands: Sequence[Array | None],
    results: Sequence[jax.ShapeDtypeStruct | None],
    integers: Sequence[int] = (),
    *,
    zeroed: Sequence[int] = (),
) -> list[Array | None]:
    """Launches a function of a cubin, and returns an array for each of `results` that is not None.

    The function takes one struct of 8-byte words. The first is the address of an `unsigned` in which it may report a
    fault. Then each operand and each result has two: its address, which is null for None, and the bytes from one
    model's array to the next one's under `jax.vmap`. The integers come last.

    Args:
        zeroed: the indices of the results that start as zeros.
    """
    arrays = [*operands, *results]
    present = [index for index, array in enumerate(arrays) if array is not None]
    given = [operand for operand in operands if operand is not None]
    wanted = [result for result in results if result is not None]
    if not wanted:
        return [None] * len(results)

    table = [_add_code(BACKEND, cubin.image, function), *launch, wanted[0].ndim, len(arrays), len(integers)]
    for index, array in enumerate(arrays):
        if array is None:
            table += [_ABSENT, 0, False]
        else:
            size = math.prod(array.shape) * array.dtype.itemsize
            table += [present.index(index), size, index - len(operands) in zeroed]

    handler = jax.ffi.ffi_call(TARGET, wanted, vmap_method="expand_dims")
    outputs = handler(*vary_together(given), table=np.array([*table, *integers], np.int64))
    outputs, _ = vary_together((outputs, given))
    remaining = iter(outputs)
    return [None if result is None else next(remaining) for result in results]
