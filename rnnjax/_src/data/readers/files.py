"""Tells paths from Python data, and finds a user's files."""

import difflib
import glob
import os
from collections.abc import Iterator
from pathlib import Path
from typing import TypeGuard

from rnnjax._src.base.errors import DataError

PathName = str | os.PathLike[str]


def is_path(source: object) -> TypeGuard[PathName]:
    """Returns whether `source` names files, as opposed to being data passed from Python."""
    return isinstance(source, str | os.PathLike)


def has_suffix(path: object, *suffixes: str) -> bool:
    """Returns whether `path` names a file with one of these suffixes, in any case, compressed or not."""
    return is_path(path) and any(suffix.lower() in suffixes for suffix in Path(path).suffixes[-2:])


def is_arrow(source: object) -> bool:
    """Returns whether `source` is a frame or a column that hands over Arrow data, as those of polars and pandas do."""
    return hasattr(type(source), "__arrow_c_stream__")


def is_frame(source: object) -> bool:
    """Returns whether `source` is a pandas DataFrame or Series, or another library's frame of Arrow columns."""
    return hasattr(source, "iloc") or (is_arrow(source) and hasattr(source, "schema"))


def existing(source: PathName) -> Path:
    """Returns the path, or raises a `DataError` that suggests the nearest name if nothing is there."""
    path = Path(os.path.expanduser(source))
    if path.exists():
        return path
    hint = ""
    if path.parent.is_dir():
        near = difflib.get_close_matches(path.name, os.listdir(path.parent), n=1)
        if near:
            hint = f"Did you mean {str(path.with_name(near[0]))!r}? "
    raise DataError(
        f"{source}: no such file. {hint}Paths are relative to the working directory, {Path.cwd()}; "
        "scripts/fetch_data.py downloads the data of the shipped configs."
    )


def files_of(source: PathName) -> list[Path]:
    """Returns a file, the files below a folder, or those that match a pattern, sorted."""
    path = Path(os.path.expanduser(source))
    if path.is_dir():
        try:
            found = list(_files_below(path, ancestors=()))
        except OSError as error:
            raise DataError(f"{error.filename}: cannot list it: {error.strerror}.") from None
    elif path.exists():
        found = [path]
    else:
        found = _matches(path) or [existing(source)]
    files = sorted(file for file in found if not file.is_dir())
    if not files:
        raise DataError(f"{source}: there is no file in it.")
    return files


def _matches(pattern: Path) -> list[Path]:
    """Returns what matches a pattern. The folders at its start that exist are taken literally, brackets and all."""
    folder = next((parent for parent in pattern.parents if parent.is_dir()), Path())
    rest = str(pattern.relative_to(folder))
    with_plain_brackets = rest.replace("[", "[[]")
    matches = glob.glob(rest, root_dir=folder, recursive=True)
    return [folder / match for match in matches or glob.glob(with_plain_brackets, root_dir=folder, recursive=True)]


def _files_below(folder: Path, ancestors: tuple[Path, ...]) -> Iterator[Path]:
    """Yields the files that are not hidden. It follows links, unless they lead in a circle."""
    real_folder = folder.resolve()
    if real_folder in ancestors:
        return
    for entry in folder.iterdir():
        if entry.name.startswith("."):
            continue
        if entry.is_dir():
            yield from _files_below(entry, (*ancestors, real_folder))
        else:
            yield entry
