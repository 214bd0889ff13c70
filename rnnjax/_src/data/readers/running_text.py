"""Reads running text of any size, a block at a time."""

from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import TypeVar

from rnnjax._src.base.errors import DataError
from rnnjax._src.base.text_files import text_chunks

BLOCK = 2**21  # characters

T = TypeVar("T")
Piece = tuple[str, bool]  # some running text, and whether it ends a document


def in_blocks(items: Iterable[T], size_of: Callable[[T], int]) -> Iterator[list[T]]:
    """Collects items of text into lists of about BLOCK characters, which are tokenised at once."""
    block = []
    size = 0
    for item in items:
        block.append(item)
        size += size_of(item)
        if size >= BLOCK:
            yield block
            block = []
            size = 0
    if block:
        yield block


def pieces_of(path: Path, separator: str | None, any_bytes: bool, encoding: str | None = None) -> Iterator[Piece]:
    """Yields the text of a file in pieces that end between words.

    A `separator` ends a document, and so does the end of the file. With `any_bytes`, bytes that are not UTF-8 come
    through as lone surrogates.
    """
    unfinished = ""
    for text in text_chunks(path, DataError, encoding, any_bytes=any_bytes):
        unfinished += text
        if separator:
            *documents, unfinished = unfinished.split(separator)
            for document in documents:
                yield document, True
        if len(unfinished) > BLOCK:
            stop = _where_to_cut(unfinished, separator)
            yield unfinished[:stop], False
            unfinished = unfinished[stop:]
    yield unfinished, True


def _where_to_cut(text: str, separator: str | None) -> int:
    """Returns the end of the last whole line, or else of the last whole word, or 0 to wait for more text."""
    limit = len(text) - len(separator or "")  # a separator may have begun after this
    last_line_feed = text.rfind("\n", 0, limit)
    if last_line_feed >= 0:
        return last_line_feed + 1
    last_space = text.rfind(" ", 0, limit)
    if last_space > 0:
        return last_space
    if len(text) > 8 * BLOCK:  # text without spaces
        return limit
    return 0
