"""Writes arrays that are costly to make to the cache, once, and maps them into memory from there.

An entry is built in a temporary folder and renamed when whole, so a kill leaves nothing that could be mistaken for it.
"""

import contextlib
import hashlib
import json
import os
import shutil
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypedDict

import filelock
import numpy as np

from rnnjax._src.base.cache import cache_dir
from rnnjax._src.base.cache_size import TEMPORARY_PREFIX
from rnnjax._src.base.errors import DataError
from rnnjax._src.base.files import write_json
from rnnjax._src.base.log import held_notes, note, say

_VERSION = 2  # raise it when a builder writes something else for the same input
_ANNOUNCED_BYTES = 20 * 2**20  # larger files take long enough to be worth a message

Facts = dict[str, Any]  # a JSON document that a builder stores beside its arrays


class Prepared(NamedTuple):
    """Holds what a builder wrote and what it returned."""

    arrays: dict[str, np.ndarray]
    facts: Facts
    fingerprint: str  # of the content, wherever it came from


class _ArrayHeader(TypedDict):
    """Says how to read a file of raw values."""

    dtype: str
    shape: list[int]


class _Manifest(TypedDict):
    """Describes the content of a cache entry."""

    arrays: dict[str, _ArrayHeader]
    facts: Facts
    notes: list[str]  # what the builder noted, to be said again whenever the entry is used
    fingerprint: str


class Writer:
    """Grows named arrays along their first axis, on disk."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.arrays: dict[str, _ArrayHeader] = {}

    def append(self, name: str, rows: np.ndarray) -> None:
        """Adds rows to an array. The first call for a name fixes its dtype and the shape of a row."""
        header = self.arrays.setdefault(name, {"dtype": rows.dtype.str, "shape": [0, *rows.shape[1:]]})
        with (self._folder / name).open("ab") as file:
            file.write(np.ascontiguousarray(rows, header["dtype"]).tobytes())
        header["shape"][0] += len(rows)

    def rows(self, name: str) -> int:
        """Returns the number of rows that an array has so far."""
        if name not in self.arrays:
            return 0
        return self.arrays[name]["shape"][0]


Builder = Callable[[Writer], Facts]


def prepared(build: Builder, files: Sequence[Path] | None = None, settings: object = None) -> Prepared:
    """Returns what `build` writes, from the cache if it is there.

    Args:
        build: writes the arrays, and returns the facts.
        files: all that `build` reads. Writing to one of them, or adding one, has the entry built again. If None, the
            result is not kept for the next run.
        settings: a JSON document of all else that the result depends on. It names the entry.
    """
    root = cache_dir("data")
    try:
        if files is None:
            with tempfile.TemporaryDirectory(prefix=TEMPORARY_PREFIX, dir=root) as folder:
                return _map_entry(Path(folder), _build_entry(Path(folder), build))
        entry = root / _digest([_VERSION, os.getcwd(), settings])[:32]
        return _load_or_build(entry, build, files)
    except OSError as error:
        raise DataError(
            f"{error.filename or root}: cannot prepare the data: {error.strerror}. If the cache's disk is full, free "
            "some space or set RNNJAX_CACHE_DIR."
        ) from None


def _load_or_build(entry: Path, build: Builder, files: Sequence[Path]) -> Prepared:
    statuses = [(str(file), os.stat(file)) for file in files]
    # The time of the last change to the inode moves even when a tool puts the modification time back.
    stamp = _digest([[name, status.st_size, status.st_mtime_ns, status.st_ctime_ns] for name, status in statuses])
    total_bytes = sum(status.st_size for _, status in statuses)
    with filelock.FileLock(entry.with_suffix(".lock")):
        found = _load_if_current(entry, stamp)
        if found is not None:
            return found
        if total_bytes > _ANNOUNCED_BYTES:
            say(f"preparing {total_bytes / 2**20:,.0f} MiB of data, once, in {entry}")

        partial = entry.with_suffix(".partial")
        for stale in (partial, entry):  # a run that has the old files mapped keeps them
            shutil.rmtree(stale, ignore_errors=True)
        partial.mkdir()
        try:
            manifest = _build_entry(partial, build)
            write_json(partial / "manifest.json", {**manifest, "stamp": stamp})
            partial.rename(entry)
        finally:
            shutil.rmtree(partial, ignore_errors=True)
        return _map_entry(entry, manifest)


def _load_if_current(entry: Path, stamp: str) -> Prepared | None:
    """Returns None if the entry is absent, out of date or damaged."""
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
        manifest = json.loads((entry / "manifest.json").read_text())
        if manifest["stamp"] != stamp:
            return None
        if manifest["fingerprint"] == _fingerprint(entry, manifest["arrays"], manifest["facts"]):
            return _map_entry(entry, manifest)
        note(f"the prepared data in {entry} is damaged, so it is made again.")
    return None


def _build_entry(folder: Path, build: Builder) -> _Manifest:
    writer = Writer(folder)
    with held_notes() as notes:
        facts = json.loads(json.dumps(build(writer)))  # so that the first run sees what later ones will read
    fingerprint = _fingerprint(folder, writer.arrays, facts)
    return {"arrays": writer.arrays, "facts": facts, "notes": notes, "fingerprint": fingerprint}


def _map_entry(folder: Path, manifest: _Manifest) -> Prepared:
    arrays = {name: _map_array(folder / name, header) for name, header in manifest["arrays"].items()}
    for message in manifest["notes"]:
        note(message)
    return Prepared(arrays=arrays, facts=manifest["facts"], fingerprint=manifest["fingerprint"])


def _map_array(file: Path, header: _ArrayHeader) -> np.ndarray:
    shape = tuple(header["shape"])
    if 0 in shape:  # an empty file cannot be mapped
        return np.empty(shape, header["dtype"])
    return np.memmap(file, header["dtype"], "r", shape=shape)


def _fingerprint(folder: Path, headers: dict[str, _ArrayHeader], facts: Facts) -> str:
    digests = {}
    for name in headers:
        with (folder / name).open("rb") as file:
            digests[name] = hashlib.file_digest(file, "sha256").hexdigest()
    return _digest([digests, headers, facts])


def _digest(document: object) -> str:
    return hashlib.sha256(json.dumps(document, sort_keys=True).encode()).hexdigest()
