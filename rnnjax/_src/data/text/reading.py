"""Text files of any size, read a block at a time."""

import codecs
import contextlib
import glob
import gzip
import io
import os
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

from rnnjax._src.data.source import existing
from rnnjax._src.spec.errors import DataError

BLOCK = 2**21  # characters


def is_path(source: Any) -> bool:
    return isinstance(source, str | os.PathLike)


def _below(folder: Path, above: tuple[Path, ...]) -> Iterator[Path]:
    """Follows links, unless they lead in a circle. Hidden files are left out."""
    if (real := folder.resolve()) not in above:
        for each in folder.iterdir():
            if each.name[0] != ".":
                yield from _below(each, (*above, real)) if each.is_dir() else [each]


def files_of(source: Any) -> list[Path]:
    """A file, the files below a folder, or those that match a pattern."""
    path = Path(source).expanduser()
    if path.is_dir():
        try:
            found = list(_below(path, ()))
        except OSError as error:
            raise DataError(f"{error.filename}: cannot list it: {error.strerror}.") from None
    else:
        found = [Path(each) for each in glob.glob(str(path), recursive=True)] if not path.exists() else []
        found = found or [existing(source)]
    files = sorted(each for each in found if not each.is_dir())
    if not files:
        raise DataError(f"{source}: there is no file in it.")
    return files


@contextlib.contextmanager
def _opened(path: Path, lone_returns_end_lines: bool) -> Iterator[TextIO]:
    """UTF-8, or UTF-16 with a byte order mark; gzipped or not. Other bytes come through as lone surrogates."""
    try:
        with path.open("rb") as raw:
            file: Any = gzip.GzipFile(fileobj=raw) if raw.peek(3)[:3] == b"\x1f\x8b\x08" else raw
            head = file.read(2**16)
            file.seek(0)
            wide = head.startswith((codecs.BOM_LE, codecs.BOM_BE))
            newline = None if lone_returns_end_lines or b"\n" not in head else "\n"
            yield io.TextIOWrapper(file, "utf-16" if wide else "utf-8-sig", "surrogateescape", newline)
    except (OSError, EOFError, UnicodeError, zlib.error) as error:
        raise DataError(f"{path}: cannot read it: {getattr(error, 'strerror', None) or error}.") from None


def _require_utf8(text: str, path: Path, line: int) -> None:
    try:
        text.isascii() or text.encode()
    except UnicodeEncodeError as error:
        line += text.count("\n", 0, error.start)
        raise DataError(f"{path}:{line}: this is not UTF-8 text. Save it as UTF-8.") from None


def lines_of(path: Path) -> Iterator[str]:
    """Only a line feed ends a line, unless there is none: a stray carriage return must not misalign two files."""
    with _opened(path, lone_returns_end_lines=False) as file:
        number = 1
        while block := file.readlines(BLOCK):
            _require_utf8("".join(block), path, number)
            number += len(block)
            yield from (line.rstrip("\r\n") for line in block)


def pieces_of(path: Path, separator: str | None, any_bytes: bool) -> Iterator[tuple[str, bool]]:
    """Pieces that end between words, each with whether it ends a document. The end of the file does."""
    with _opened(path, lone_returns_end_lines=True) as file:
        rest, line = "", 1
        while block := file.read(BLOCK):
            if not any_bytes:
                _require_utf8(block, path, line)
            line += block.count("\n")
            *whole, rest = (rest + block).split(separator) if separator else [rest + block]
            yield from ((text, True) for text in whole)
            if len(rest) > BLOCK:
                safe = len(rest) - len(separator or "")  # a separator may have begun after this
                stop = rest.rfind("\n", 0, safe) + 1 or max(rest.rfind(" ", 0, safe), 0)
                stop = stop or safe * (len(rest) > 8 * BLOCK)  # text without spaces
                yield rest[:stop], False
                rest = rest[stop:]
        yield rest, True
