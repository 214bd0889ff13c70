"""Hands Python objects from a sweep's first process to its workers, through a nameless file that only they have.

The file holds the large arrays as they are, so that all workers map the same pages, and then the pickles.
"""

import io
import pickle
from collections.abc import Sequence
from typing import IO, NamedTuple

import cloudpickle
import numpy as np

from rnnjax._src.base.arithmetic import round_up
from rnnjax._src.base.host_arrays import blocks

MAPPED_ABOVE_BYTES = 2**20
_PAGE_BYTES = 4096


class _StoredArray(NamedTuple):
    """Stands for a large array inside a pickle."""

    offset: int
    dtype: str
    shape: tuple[int, ...]


class _Packer(cloudpickle.Pickler):
    """Pickles into `stream`, but writes each large array once to `file`."""

    def __init__(self, stream: IO[bytes], file: IO[bytes]) -> None:
        super().__init__(stream)
        self._file = file
        self._written: dict[int, tuple[np.ndarray, _StoredArray]] = {}  # the array is held so that its id stays its own

    def persistent_id(self, value: object) -> _StoredArray | None:
        if not isinstance(value, np.ndarray) or value.dtype.kind not in "fiub" or value.nbytes <= MAPPED_ABOVE_BYTES:
            return None
        if id(value) not in self._written:
            offset = self._file.seek(round_up(self._file.tell(), _PAGE_BYTES))
            self._file.writelines(block.data for block in blocks(value))
            self._written[id(value)] = (value, _StoredArray(offset, value.dtype.str, value.shape))
        _, stored = self._written[id(value)]
        return stored


def pack(objects: Sequence[object], file: IO[bytes]) -> int:
    """Writes the objects to an empty file, and returns the offset at which their pickles begin."""
    pickles = io.BytesIO()
    packer = _Packer(pickles, file)
    for value in objects:
        packer.dump(value)
    start = file.tell()
    file.write(pickles.getvalue())
    file.flush()
    return start


class Unpacker(pickle.Unpickler):
    """Reads what `pack` wrote, an object for each call of `load`. It is never given a user's file."""

    def __init__(self, descriptor: int, start: int) -> None:
        with open(descriptor, "rb", closefd=False) as file:
            self._file = np.memmap(file, np.uint8, "r")
        self._mapped: dict[int, np.ndarray] = {}
        super().__init__(io.BytesIO(self._file[start:].tobytes()))

    def persistent_load(self, stored: _StoredArray) -> np.ndarray:
        if stored.offset not in self._mapped:
            self._mapped[stored.offset] = np.ndarray(stored.shape, stored.dtype, self._file, stored.offset)
        return self._mapped[stored.offset]
