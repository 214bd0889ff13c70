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
_AREAS = {
    "xla-*": "compiled programs",
    "native": "native kernels",
    "plans": "timed plans",
    "data": "prepared data",
    "sweeps": "temporary files",
    "doctor": "temporary files",
}
# The folder may also hold a user's own files, so only names that we make count: a digest, or a temporary name.
_DIGEST = re.compile(r"[0-9a-f]{15}")
_TEMPORARY = re.compile(r"tmp\w{8}")
_CHECKED_EVERY_S = 3600
_MAY_BE_IN_USE_S = 600
_TEMPORARY_MAY_BE_IN_USE_S = 7 * 86400  # a sweep without a directory lives in such a folder


class Entry(NamedTuple):
    """Describes a file or a folder that the cache can do without."""

    path: Path
    kind: str
    size: int
    idle_s: float  # since it was last read or written

    @property
    def is_temporary(self) -> bool:
        """Whether it belongs to one process, which needs it for as long as it runs."""
        return bool(_TEMPORARY.fullmatch(self.path.name))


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
    for area, kind in _AREAS.items():
        for path in cache_root().glob(f"{area}/*"):
            if path.suffix == ".lock" or not (_DIGEST.search(path.name) or _TEMPORARY.fullmatch(path.name)):
                continue
            with contextlib.suppress(OSError):  # another process has removed it
                files = [file.lstat() for file in (path, *path.rglob("*")) if not file.is_dir()]
                last_use = max([path.lstat().st_mtime, *(max(file.st_atime, file.st_mtime) for file in files)])
                entries.append(Entry(path, kind, size=sum(file.st_size for file in files), idle_s=now - last_use))
    return sorted(entries, key=lambda entry: -entry.idle_s)


def shrink_cache(limit: int, *, spare_recent: bool) -> int:
    """Removes the longest unused entries until the rest fit the limit, and returns the bytes that this freed."""
    entries = cache_entries()
    excess = sum(entry.size for entry in entries) - limit
    freed = 0
    for entry in entries:
        if limit and freed >= excess:
            break
        in_use_s = _TEMPORARY_MAY_BE_IN_USE_S if entry.is_temporary else _MAY_BE_IN_USE_S * spare_recent
        if in_use_s and entry.idle_s < in_use_s:
            continue
        with contextlib.suppress(OSError):
            if entry.path.is_dir():
                shutil.rmtree(entry.path)
            else:
                entry.path.unlink()
            freed += entry.size
    return freed


def keep_cache_within_limit() -> None:
    """Shrinks the cache to its limit, unless any process has done so within the last hour."""
    limit = cache_limit()
    stamp = cache_root() / "size-checked"
    with contextlib.suppress(OSError):  # a cache that is absent or cannot be written does not grow
        if not stamp.exists() or time.time() - stamp.stat().st_mtime > _CHECKED_EVERY_S:
            stamp.touch()
            shrink_cache(limit, spare_recent=True)
