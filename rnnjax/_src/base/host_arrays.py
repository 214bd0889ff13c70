"""Allocates, walks through and fingerprints NumPy arrays that may be larger than memory."""

import concurrent.futures
import contextlib
import contextvars
import hashlib
import math
import mmap
import os
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import BinaryIO, TypeVar

import numpy as np
from numpy.typing import DTypeLike

from rnnjax._src.base.cache import cache_dir
from rnnjax._src.base.errors import DataError

MAPPED_ABOVE_BYTES = 256 * 2**20
_CHUNK_VALUES = 2**21
_BLOCKS_BETWEEN_RELEASES = 8
_MIN_ROWS_FOR_THREADS = _CHUNK_VALUES // 8

Item = TypeVar("Item")
Result = TypeVar("Result")


def allocate(shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
    """Returns an uninitialised array, memory-mapped if it is large.

    The mapped file has no name, so the system can page it out, and a kill leaves nothing behind.
    """
    size = math.prod(shape) * np.dtype(dtype).itemsize
    if size <= MAPPED_ABOVE_BYTES:
        return np.empty(shape, dtype)
    folder = cache_dir("data")
    try:
        with tempfile.TemporaryFile(dir=folder) as file:
            if hasattr(os, "posix_fallocate"):
                os.posix_fallocate(file.fileno(), 0, size)  # or a full disk would be a bus error later
            return np.memmap(file, dtype, "r+", shape=shape)
    except OSError as error:
        raise DataError(
            f"{folder}: cannot hold {size / 2**30:.1f} GiB of prepared data: {error.strerror}. "
            "Free some space, or set RNNJAX_CACHE_DIR to a larger disk."
        ) from None


def chunks(rows: int, values_per_row: int) -> Iterator[slice]:
    """Yields slices of rows small enough to copy, so that a mapped file is never in memory as a whole."""
    step = max(_CHUNK_VALUES // max(values_per_row, 1), 1)
    return (slice(first, first + step) for first in range(0, rows, step))


def in_threads(work: Callable[[Item], Result], items: Sequence[Item], rows: int) -> list[Result]:
    """Maps NumPy work over columns of `rows` values, in threads if they are long.

    There are only two threads, since each holds a few copies of its column.
    """
    if rows < _MIN_ROWS_FOR_THREADS:
        return list(map(work, items))
    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        contexts = [contextvars.copy_context() for _ in items]  # so that notes go where the caller's do
        return list(pool.map(lambda context, item: context.run(work, item), contexts, items))


def release_pages(array: object) -> None:
    """Frees the memory of a memory-mapped array, which can be read again from its file.

    Any other array is left alone, and so is one that is mapped copy-on-write, which would lose its changes.
    """
    while isinstance(array, np.ndarray) and getattr(array, "mode", None) != "c":
        array = array.base
    if isinstance(array, mmap.mmap) and hasattr(mmap, "MADV_DONTNEED"):
        array.madvise(mmap.MADV_DONTNEED)


def blocks(array: np.ndarray) -> Iterator[np.ndarray]:
    """Yields an array's rows in contiguous blocks. A memory-mapped array frees its pages along the way."""
    array = np.atleast_1d(array)
    for number, rows in enumerate(chunks(len(array), array[:1].size), 1):
        yield np.ascontiguousarray(array[rows])
        if number % _BLOCKS_BETWEEN_RELEASES == 0:
            release_pages(array)


def write_npy(file: BinaryIO, array: np.ndarray) -> None:
    """Writes an array in the .npy format, a block at a time."""
    header = {"descr": np.lib.format.dtype_to_descr(array.dtype), "fortran_order": False, "shape": array.shape}
    np.lib.format.write_array_header_1_0(file, header)
    file.writelines(block.data for block in blocks(array))
    file.flush()


def is_large(array: np.ndarray) -> bool:
    """Returns whether an array is large enough to be kept in a file, and has a dtype that .npy can name."""
    return array.nbytes > MAPPED_ABOVE_BYTES and array.dtype.isbuiltin == 1


def set_aside(array: np.ndarray) -> np.ndarray:
    """Returns a copy to keep for later. A large one goes to a nameless file, and takes no memory until it is read."""
    if is_large(array):
        with contextlib.suppress(OSError), tempfile.TemporaryFile(dir=cache_dir("data")) as file:
            write_npy(file, array)
            return np.memmap(file, array.dtype, "r", offset=file.tell() - array.nbytes, shape=array.shape)
    return np.array(array)


def fingerprint(arrays: Iterable[np.ndarray]) -> str:
    """Returns a digest of the arrays' content, so that moving a file changes nothing and editing one value does."""
    digest = hashlib.sha256()
    for array in arrays:
        if array.dtype == object:  # it is hashed as text of a fixed width, which as a whole might not fit in memory
            width = max((len(str(cell)) for cell in array.flat), default=0) or 1
            digest.update(f"<U{width}{array.shape}".encode())
            for rows in chunks(array.size, width):
                digest.update(array.ravel()[rows].astype(f"<U{width}").tobytes())
            continue
        digest.update(f"{array.dtype}{array.shape}".encode())
        for block in blocks(array):
            digest.update(block.view(np.uint8).data)
    return digest.hexdigest()


def fill_from_past(values: np.ndarray, known: np.ndarray, axis: int) -> np.ndarray:
    """Forward-fills: replaces each unknown value by the latest known one along `axis`. The first counts as known."""
    later_axes = (1,) * (values.ndim - axis - 1)
    position = np.arange(values.shape[axis]).reshape(-1, *later_axes)
    latest_known = np.maximum.accumulate(np.where(known, position, 0), axis=axis)
    return np.take_along_axis(values, latest_known, axis=axis)
