"""Checks paths, and writes files so that a crash or a full disk leaves the old content or the new."""

import contextlib
import hashlib
import json
import math
import os
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

from rnnjax._src.base.errors import ConfigError

_DESCRIPTORS = "/proc/self/fd"  # Linux has a link here to each open file
_NAME_CHARACTERS_KEPT = 32  # a temporary file's name begins like its target's, and must stay within 255 bytes


def user_path(given: object, argument: str) -> Path:
    """Returns the path that a user gave for this argument. A leading `~` stays unless it names a home folder."""
    if not isinstance(given, str | os.PathLike) or "\0" in os.fsdecode(given):
        raise ConfigError(f"{argument} must be a path, but is {given!r:.60}.")
    return Path(os.path.expanduser(os.fsdecode(given)))


@contextlib.contextmanager
def atomic_file(path: Path) -> Iterator[BinaryIO]:
    """Opens a file for writing that takes the place of `path` only once it is whole and on the disk."""
    temporary = path.with_name(f".{path.name[:_NAME_CHARACTERS_KEPT]}.{uuid.uuid4().hex[:8]}.tmp")
    try:
        with temporary.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def _as_bytes(content: str | bytes) -> bytes:
    if isinstance(content, str):
        return content.encode(errors="backslashreplace")  # it may quote a file name that is not UTF-8
    return content


def write_atomically(path: Path, content: str | bytes) -> None:
    """Replaces the content of `path` in one step."""
    with atomic_file(path) as file:
        file.write(_as_bytes(content))


def write_output(path: Path, content: str | bytes) -> None:
    """Writes to a path that the user has named, which may be a link or a device. A failure is a `ConfigError`."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        if path.is_symlink() or (path.exists() and not path.is_file()):  # a rename would replace /dev/stdout
            path.write_bytes(_as_bytes(content))
        else:
            write_atomically(path, content)
    except OSError as error:
        raise ConfigError(f"{path}: cannot write it: {error.strerror}. Choose another place.") from None


def with_nulls(document: Any) -> Any:
    """Returns a copy of a JSON document with None for each NaN or infinity, which JSON has no way to write."""
    if isinstance(document, dict):
        return {key: with_nulls(value) for key, value in document.items()}
    if isinstance(document, list | tuple):
        return [with_nulls(value) for value in document]
    if isinstance(document, float) and not math.isfinite(document):
        return None
    return document


def to_json(document: object, indent: int | None = None) -> str:
    """Returns JSON that any parser takes, with null for a number that is not finite."""
    return json.dumps(with_nulls(document), indent=indent)


def write_json(path: Path, document: object) -> None:
    """Replaces the content of `path` with indented JSON, in one step."""
    write_atomically(path, to_json(document, indent=2) + "\n")


def _checksum(document: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(document, sort_keys=True).encode()).hexdigest()


def with_checksum(document: dict[str, Any]) -> dict[str, Any]:
    """Adds a checksum to a JSON document, for a file in which a flipped bit could pass for another value."""
    as_read = json.loads(to_json(document))  # with nulls, and with keys that are text, which sort in another order
    return {**as_read, "checksum": _checksum(as_read)}


def verify_checksum(document: dict[str, Any]) -> dict[str, Any]:
    """Returns a document without the checksum that `with_checksum` gave it. Raises if that is absent or wrong."""
    body = {key: value for key, value in dict(document).items() if key != "checksum"}
    if _checksum(body) != document["checksum"]:
        raise ValueError("its checksum does not match")
    return body


@contextlib.contextmanager
def plain_alias(folder: Path) -> Iterator[Path]:
    """Gives a name for an existing folder that has none of the user's characters in it, where the system has one.

    orbax reads a path as a glob pattern and as a URL, so `[ ]`, `**`, a backslash or `gs:` in it lose the arrays.
    """
    if not os.path.isdir(_DESCRIPTORS):
        yield folder.resolve()
        return
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        yield Path(_DESCRIPTORS, str(descriptor))
    finally:
        os.close(descriptor)
