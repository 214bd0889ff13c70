"""Where prepared arrays live, and how their source is recognised again."""

import hashlib
import math
import os
import tempfile
from collections.abc import Iterable, Iterator

import numpy as np
from numpy.typing import DTypeLike

from rnnjax._src.spec.cache import cache_dir
from rnnjax._src.spec.errors import DataError

MAPPED_ABOVE_BYTES = 256 * 2**20
_CHUNK_VALUES = 2**21


def allocate(shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
    """An empty array; when large, mapped from a nameless file, which the system can page out and a kill removes."""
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
    """Slices of rows small enough to copy, so that a mapped file is never in memory as a whole."""
    step = max(_CHUNK_VALUES // max(values_per_row, 1), 1)
    return (slice(first, first + step) for first in range(0, rows, step))


def fingerprint(arrays: Iterable[np.ndarray]) -> str:
    """A digest of the content, so that moving a file changes nothing and editing one value does."""
    digest = hashlib.sha256()
    for array in arrays:
        array = array.astype(str) if array.dtype == object else array
        digest.update(f"{array.dtype}{array.shape}".encode())
        for rows in chunks(len(array), array[:1].size):
            digest.update(np.ascontiguousarray(array[rows]).view(np.uint8).data)
    return digest.hexdigest()


def fill_from_past(values: np.ndarray, known: np.ndarray, axis: int) -> np.ndarray:
    """Replaces each unknown value by the latest known one along `axis`; the first counts as known."""
    position = np.arange(values.shape[axis]).reshape(-1, *[1] * (values.ndim - axis - 1))
    return np.take_along_axis(values, np.maximum.accumulate(np.where(known, position, 0), axis=axis), axis=axis)
