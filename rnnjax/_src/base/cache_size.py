"""Measures the cache, keeps it within a limit, and clears it."""

import contextlib
import os
import re
import shutil
import time
from pathlib import Path
from typing import NamedTuple

from pydantic import ByteSize, TypeAdapter, ValidationError

from rnnjax._src.base.cache import cache_root
from rnnjax._src.base.errors import ConfigError

LIMIT_VARIABLE = "RNNJAX_CACHE_LIMIT"
_USUAL_LIMIT = "10GiB"
TEMPORARY_PREFIX = "rnnjax-temporary-"
_PREPARED_DATA = "prepared data"
_CHECKED_EVERY_S = 3600
_MAY_BE_IN_USE_S = 600
_TEMPORARY_MAY_BE_IN_USE_S = 7 * 86400  # a sweep without a directory lives in such a folder


class _Area(NamedTuple):
    """Describes the entries of one kind in a folder of the cache.

    A user may have pointed the cache at a folder with a data/ or a sweeps/ of their own, so only what has one of our
    names is counted or removed.
    """

    folder: str  # a glob pattern
    kind: str
    our_names: str  # a regular expression for the whole name


# Listed here, and not registered by those who write them, so that `rnnjax cache` knows all without importing them.
_AREAS = (
    _Area("xla-*", "compiled programs", r".+-[0-9a-f]{64}-cache"),
    # A `.crashed` file is not among these: without it, a kernel that has crashed a GPU would be tried again.
    _Area(
        "native",
        "native kernels",
        r"(\w+|first-use)(-[0-9a-f]{15,})+(\.[0-9a-f]{15,})?\.(so|cc|cu|log|agreed|partial|cubin|json)",
    ),
    _Area("plans", "timed plans", r"[a-z]+-[0-9a-f]{32}\.json"),
    _Area("data", _PREPARED_DATA, r"[0-9a-f]{32}(\.partial)?"),
    *(_Area(folder, "temporary files", rf"{TEMPORARY_PREFIX}\w+") for folder in ("data", "sweeps", "doctor")),
)


class Entry(NamedTuple):
    """Describes a file or a folder that the cache can do without."""

    path: Path
    kind: str
    size: int
    idle_s: float  # since it was last read or written

    @property
    def is_temporary(self) -> bool:
        """Whether it belongs to one process, which needs it for as long as it runs."""
        return self.path.name.startswith(TEMPORARY_PREFIX)


def cache_limit() -> int:
    """Returns the bytes that the cache may hold."""
    given = os.getenv(LIMIT_VARIABLE) or _USUAL_LIMIT
    try:
        return int(TypeAdapter(ByteSize).validate_python(given))
    except ValidationError:
        raise ConfigError(f"{LIMIT_VARIABLE}: expected a size like {_USUAL_LIMIT}, but got {given!r}.") from None


def cache_entries() -> list[Entry]:
    """Lists what the cache holds, the longest unused first."""
    entries = []
    now = time.time()
    for folder, kind, our_names in _AREAS:
        for path in cache_root().glob(f"{folder}/*"):
            if not re.fullmatch(our_names, path.name):
                continue
            with contextlib.suppress(OSError):  # another process has removed it
                files = [file.lstat() for file in (path, *path.rglob("*")) if not file.is_dir()]
                last_use = max([path.lstat().st_mtime, *(max(file.st_atime, file.st_mtime) for file in files)])
                entries.append(Entry(path, kind, size=sum(file.st_size for file in files), idle_s=now - last_use))
    return sorted(entries, key=lambda entry: -entry.idle_s)


def _remove(entry: Entry) -> int:
    """Removes an entry unless a process may still live in it, and returns the bytes that this freed."""
    if entry.is_temporary and entry.idle_s < _TEMPORARY_MAY_BE_IN_USE_S:
        return 0
    try:
        if entry.path.is_dir():
            shutil.rmtree(entry.path)
        else:
            entry.path.unlink()
    except OSError:
        return 0
    return entry.size


def clear_cache() -> int:
    """Removes all entries, and returns the bytes that this freed."""
    return sum(map(_remove, cache_entries()))


def shrink_cache(limit: int) -> None:
    """Removes the longest unused entries until the rest fit the limit.

    The latest prepared data stays and is not counted, or data that exceeds the limit would be prepared for every run.
    """
    entries = cache_entries()
    latest_data = [entry for entry in entries if entry.kind == _PREPARED_DATA][-1:]
    entries = [entry for entry in entries if entry not in latest_data]
    excess = sum(entry.size for entry in entries) - limit
    for entry in entries:
        if excess > 0 and entry.idle_s >= _MAY_BE_IN_USE_S:
            excess -= _remove(entry)


def keep_cache_within_limit() -> None:
    """Shrinks the cache to its limit, unless any process has done so within the last hour."""
    limit = cache_limit()
    stamp = cache_root() / "size-checked"
    with contextlib.suppress(OSError):  # a cache that is absent or cannot be written does not grow
        if not stamp.exists() or time.time() - stamp.stat().st_mtime > _CHECKED_EVERY_S:
            stamp.touch()
            shrink_cache(limit)
