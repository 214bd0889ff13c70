"""Opens, decompresses and decodes text files, in the same way for configs, tables, corpora and sequences.

`error_type` is the class of the errors that a function raises: `ConfigError` for a config, and `DataError` for data.
"""

import codecs
import contextlib
import io
import itertools
import os
import re
import zipfile
from collections.abc import Generator, Iterator
from pathlib import Path
from typing import IO, Annotated

from pydantic import AfterValidator

from rnnjax._src.base.binary_files import data_format, kind_of_binary
from rnnjax._src.base.errors import DataError
from rnnjax._src.base.log import note
from rnnjax._src.base.spec import invalid

MAX_LINE = 64 * 2**20
MAX_EXPANSION = 250
EXPANSION_FREE_BYTES = 64 * 2**20  # up to this size, a file may have expanded any number of times
_CHUNK_BYTES = 2**16
# The forms of Unicode. Of those that fit a file, the one with the lowest number is taken.
_ENCODINGS = {"utf_8": 0, "utf_32": 1, "utf_16": 2, "utf_16_le": 3, "utf_16_be": 3}
_USUAL_ENCODINGS = "UTF-8, UTF-16 or Windows-1252"
_STRAY_BYTES = re.compile(r"[\udc80-\udcff]+")  # as the error handler "surrogateescape" leaves them
_WINDOWS_1252 = {0xDC00 + byte: bytes([byte]).decode("cp1252", "ignore") or chr(byte) for byte in range(128, 256)}


def _check_encoding(name: str) -> str:
    try:
        io.TextIOWrapper(io.BytesIO(), name)
    except (LookupError, ValueError):
        raise invalid(f"unknown encoding {name!r}. Name one of Python's, like cp1250 or shift_jis.") from None
    return name


Encoding = Annotated[str, AfterValidator(_check_encoding)]


def require_modest_expansion(path: Path, unpacked: int, packed: int, error_type: type[Exception]) -> None:
    """Refuses a decompression bomb: a file whose `packed` bytes have become far too many `unpacked` ones."""
    if unpacked > EXPANSION_FREE_BYTES and unpacked > MAX_EXPANSION * packed:
        raise error_type(
            f"{path}: it expands over {MAX_EXPANSION} times, the limit. If it is real data, unpack it first."
        )


def _decompressed(file: io.BufferedReader) -> IO[bytes]:
    """Returns the content of a file that may be compressed, or a zip archive of one file."""
    import xopen

    if not file.peek(4).startswith(b"PK\x03\x04"):
        return xopen.xopen(file, "rb", threads=0)
    archive = zipfile.ZipFile(file)
    names = [name for name in archive.namelist() if not name.endswith("/") and not name.startswith("__MACOSX")]
    if len(names) != 1:
        raise ValueError(f"this zip archive holds {len(names)} files, such as {names[:3]}. Unpack it and name one")
    return archive.open(names[0])


def byte_chunks(path: Path, error_type: type[Exception]) -> Generator[bytes, None, None]:
    """Yields the bytes of a file, decompressed if it is gzip, bzip2, xz, Zstandard or a zip of one file."""
    try:
        # A file that is opened by its descriptor has no name, so that xopen goes by its content.
        with (
            open(os.open(path, os.O_RDONLY | getattr(os, "O_BINARY", 0)), "rb") as file,
            _decompressed(file) as content,
        ):
            packed = os.fstat(file.fileno()).st_size
            unpacked = 0
            while chunk := content.read(_CHUNK_BYTES):
                unpacked += len(chunk)
                if content is not file:
                    require_modest_expansion(path, unpacked, packed, error_type)
                yield chunk
    except error_type:
        raise
    except Exception as error:  # each decompressor has errors of its own
        raise error_type(f"{path}: cannot read it: {getattr(error, 'strerror', None) or error}.") from None


def first_bytes(path: Path, error_type: type[Exception]) -> bytes:
    """Returns the start of a file's decompressed content."""
    with contextlib.closing(byte_chunks(path, error_type)) as chunks:
        return next(chunks, b"")


def _encoding_of(sample: bytes) -> str | None:
    """Returns the encoding of some bytes that begin at a character, or None if they are text in none that is known."""
    import charset_normalizer

    ends = [len(sample)]
    if len(sample) == 2 * _CHUNK_BYTES:  # the file goes on, so up to three bytes may be part of a character
        ends += [len(sample) - 1, len(sample) - 2, len(sample) - 3]
    # The library's own ranking and threshold are made for prose, and misjudge tables with a few signs among numbers.
    matches = [
        match
        for end in ends
        for match in charset_normalizer.from_bytes(
            sample[:end], cp_isolation=list(_ENCODINGS), threshold=float("inf"), preemptive_behaviour=False
        )
    ]
    texts = [match for match in matches if 10 * str(match).count("\0") <= len(str(match))]
    return min((match.encoding for match in texts), key=_ENCODINGS.__getitem__, default=None)


def _undecodable(path: Path, line: int, encoding: str, error_type: type[Exception]) -> Exception:
    """Returns the error for a file that is binary, or text in another encoding."""
    kind = kind_of_binary(first_bytes(path, error_type))
    if kind:
        return error_type(f"{path}: this is {kind}, which cannot be read here. Save its content as text, such as CSV.")
    return error_type(f"{path}:{line}: this is not {encoding} text. {_remedy(error_type)}")


def _remedy(error_type: type[Exception]) -> str:
    if error_type is DataError:
        return "If it is in another encoding, set data.encoding or save it as UTF-8."
    return "If it is in another encoding, save it as UTF-8."


def _choose_encoding(path: Path, line: int, sample: bytes, error_type: type[Exception], any_bytes: bool) -> str:
    """Returns the form of Unicode that a file is in, from a sample that starts on `line`."""
    if b"\0" not in sample and not sample.startswith((codecs.BOM_LE, codecs.BOM_BE)):
        return "utf_8"
    encoding = None if data_format(sample) else _encoding_of(sample)  # a small binary file may be valid UTF-16
    if encoding is None and not any_bytes:
        line += re.split(rb"[\x80-\xff]", sample, maxsplit=1)[0].count(b"\n")
        raise _undecodable(path, line, _USUAL_ENCODINGS, error_type)
    return encoding or "utf_8"


def _with_windows_bytes(path: Path, error_type: type[Exception], texts: Iterator[str], line: int) -> Iterator[str]:
    """Reads the bytes that were not UTF-8 as Windows-1252, with a note. Two programs may have written one file."""
    is_noted = False
    before = ""  # the end of the last piece
    for text in texts:
        first = None if text.isascii() else _STRAY_BYTES.search(text)
        if first is None:
            yield text
        else:
            # A wrong guess is refused, and not only noted: no Western word has four accented letters in a row.
            absurd = re.search(r"\0|[\udc80-\udcff]{4}", before + text)
            if absurd:
                line += text.count("\n", 0, absurd.end() - len(before))
                raise _undecodable(path, line, _USUAL_ENCODINGS, error_type)
            if not is_noted:
                stray_line = line + text.count("\n", 0, first.start())
                note(f"{path}:{stray_line}: this is not UTF-8, so it is read as Windows-1252. {_remedy(error_type)}")
                is_noted = True
            yield _STRAY_BYTES.sub(lambda found: found[0].translate(_WINDOWS_1252), text)
        line += text.count("\n")
        before = text[-3:]


def _decoded(path: Path, error_type: type[Exception], encoding: str | None, any_bytes: bool) -> Iterator[str]:
    """Yields the text of a file. Its encoding is judged where it stops being ASCII, however far in that is."""
    chunks: Iterator[bytes] = byte_chunks(path, error_type)
    ascii_chunks = 0
    line = 1
    may_be_windows = False
    if encoding is None:
        for chunk in chunks:
            if not chunk.isascii() or (not ascii_chunks and b"\0" in chunk):
                sample = chunk + next(chunks, b"")
                line = _line_after(path, ascii_chunks)
                encoding = _choose_encoding(path, line, sample, error_type, any_bytes)
                may_be_windows = encoding == "utf_8" and not any_bytes
                chunks = itertools.chain([sample], chunks)
                break
            ascii_chunks += 1
            yield chunk.decode("ascii")
        else:
            return

    errors = "surrogateescape" if any_bytes or may_be_windows else "strict"
    texts: Iterator[str] = codecs.iterdecode(chunks, encoding, errors)
    if may_be_windows:
        texts = _with_windows_bytes(path, error_type, texts, line)
    try:
        for number, text in enumerate(texts, ascii_chunks):
            line += text.count("\n")
            yield text if number else text.removeprefix("\ufeff")
    except UnicodeError as error:
        if isinstance(error, UnicodeDecodeError):
            line += error.object.count(b"\n", 0, error.start)
        raise _undecodable(path, line, encoding.replace("utf_", "UTF-"), error_type) from None


def _line_after(path: Path, chunks: int) -> int:
    """Returns the line that follows so many chunks of ASCII. They are read again, to spare other files the counting."""
    return 1 + sum(chunk.count(b"\n") for chunk in itertools.islice(byte_chunks(path, DataError), chunks))


def text_chunks(
    path: Path,
    error_type: type[Exception],
    encoding: str | None = None,
    *,
    any_bytes: bool = False,
    keep_returns: bool = False,
) -> Iterator[str]:
    """Yields the text of a file in short pieces, with every kind of line end turned into a line feed.

    Args:
        path: the file.
        error_type: the class of any error.
        encoding: the file's encoding, or None to find it out.
        any_bytes: whether bytes that are not Unicode come through, as lone surrogates.
        keep_returns: whether carriage returns stay as they are, in a file that has line feeds.
    """
    line_ends = None
    for text in _decoded(path, error_type, encoding, any_bytes):
        if line_ends is None:
            line_ends = io.IncrementalNewlineDecoder(None, translate=not (keep_returns and "\n" in text))
        yield line_ends.decode(text)
    if line_ends is not None:
        yield line_ends.decode("", final=True)


def line_blocks(path: Path, size: int, encoding: str | None = None, keep_returns: bool = False) -> Iterator[str]:
    """Yields the text of a data file in blocks of about `size` characters, each of which ends with a line feed."""
    pieces: list[str] = []
    held = 0
    open_line = 0  # the characters since the last line feed
    for text in text_chunks(path, DataError, encoding, keep_returns=keep_returns):
        end = text.rfind("\n") + 1
        open_line += text.find("\n") if end else len(text)
        if open_line > MAX_LINE:
            raise DataError(f"{path}: a line is longer than {MAX_LINE:,} characters, the limit. Is it the right file?")
        held += len(text)
        if end:
            open_line = len(text) - end
        if end and held >= size:
            yield "".join([*pieces, text[:end]])
            pieces = [text[end:]]
            held = open_line
        else:
            pieces.append(text)
    rest = "".join(pieces).rstrip("\x1a")  # the end-of-file mark of DOS
    if rest:
        yield rest.removesuffix("\n") + "\n"


def lines_of(path: Path, encoding: str | None = None) -> Iterator[str]:
    """Yields the lines of a data file, without their ends.

    Only a line feed ends a line, unless there is none: a stray carriage return must not misalign two files.
    """
    for block in line_blocks(path, _CHUNK_BYTES, encoding, keep_returns=True):
        for line in block[:-1].split("\n"):
            yield line.rstrip("\r")


def read_text(path: Path, error_type: type[Exception], limit: int = -1, encoding: str | None = None) -> str:
    """Reads a whole file of at most `limit` characters, and turns every kind of line end into a line feed."""
    pieces = []
    length = 0
    for text in text_chunks(path, error_type, encoding):
        pieces.append(text)
        length += len(text)
        if 0 <= limit < length:
            raise error_type(f"{path}: it is longer than {limit:,} characters, the limit. Is this the right file?")
    return "".join(pieces).removesuffix("\x1a")
