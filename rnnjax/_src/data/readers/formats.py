"""Chooses how to read rows from a file or a Python object. Tables, documents and pairs all start here."""

import itertools
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sized
from pathlib import Path

import pandas as pd
import pyarrow as pa

from rnnjax._src.base.errors import DataError
from rnnjax._src.base.text_files import first_bytes, lines_of, text_chunks
from rnnjax._src.data.readers import workbooks
from rnnjax._src.data.readers.arff import read_arff
from rnnjax._src.data.readers.delimited import Delimited
from rnnjax._src.data.readers.delimiters import SAMPLE_ROWS
from rnnjax._src.data.readers.dialect import Dialect, RawTable, Row
from rnnjax._src.data.readers.files import existing, has_suffix, is_arrow, is_path
from rnnjax._src.data.readers.footers import without_footer
from rnnjax._src.data.readers.frames import ARROW_STARTS, PARQUET_START, open_arrow_file, open_arrow_frame, open_frame
from rnnjax._src.data.readers.grid import is_blank
from rnnjax._src.data.readers.json_files import open_json
from rnnjax._src.data.readers.layout import find_layout
from rnnjax._src.data.readers.objects import Objects
from rnnjax._src.data.readers.row_blocks import Oddities, join_blocks, regular_rows
from rnnjax._src.data.readers.tsf import read_tsf

Source = Delimited | Objects

_JSON_START = re.compile(r'\s*(?:\[\s*)?\{\s*"')
_FASTTEXT_PREFIX = "__label__"


def open_source(source: object, dialect: Dialect, wanted: Collection[str]) -> Source:
    """Opens a file, a pandas or Arrow frame, a dict of columns or a list of rows. `wanted` are names to look for."""
    if is_path(source):
        return _open_file(existing(source), dialect, wanted)
    if isinstance(source, pd.DataFrame | pd.Series):
        return open_frame("the DataFrame", source)
    if is_arrow(source):
        return open_arrow_frame(source)
    if isinstance(source, Mapping):
        if len(set(map(len, source.values()))) > 1:
            counts = ", ".join(f"{len(column):,} in {name!r}" for name, column in source.items())
            raise DataError(f"data: the columns must be equally long, but there are {counts}.")
        return Objects("data", lambda: zip(*source.values(), strict=True), names=list(map(str, source)))
    if isinstance(source, Sized) and isinstance(source, Iterable):
        return Objects("data", lambda: source)
    raise DataError(f"data: expected a file or a DataFrame, not {source!r:.60}. Collect a lazy frame first.")


def _open_file(path: Path, dialect: Dialect, wanted: Collection[str]) -> Source:
    """Opens a file in the format that its content shows. A folder holds Parquet files."""
    if has_suffix(path, ".arff"):
        return open_frame(str(path), read_arff(path, dialect.encoding))
    if has_suffix(path, ".tsf"):
        return open_frame(str(path), read_tsf(path, dialect.encoding))
    if workbooks.is_workbook(path):
        return _open_workbook(path, dialect, wanted)
    start = PARQUET_START if path.is_dir() else first_bytes(path, DataError)
    if start.startswith(ARROW_STARTS):
        return open_arrow_file(path, start)
    return _open_text_file(path, dialect, wanted)


def _open_text_file(path: Path, dialect: Dialect, wanted: Collection[str]) -> Source:
    """Opens JSON, fastText's format, texts to predict that stand one on each line, or else delimited text."""
    head = next(text_chunks(path, DataError, dialect.encoding), "")
    is_json = _JSON_START.match(head) or ("{" in head and has_suffix(path, ".jsonl", ".ndjson"))
    if is_json and not (dialect.prose and has_suffix(path, ".txt", ".csv", ".tsv", ".src")):
        return open_json(path, dialect.encoding, has_lines=not head.lstrip().startswith("["))
    if dialect.prose and head.lstrip().startswith(_FASTTEXT_PREFIX):
        return Objects(str(path), lambda: _fasttext_rows(path, dialect.encoding), names=["label", "text"])
    if dialect.prose and not dialect.prose.has_targets and not has_suffix(path, ".csv", ".tsv"):
        lines = list(filter(str.strip, head.splitlines())) or [""]
        has_header = not set(wanted).isdisjoint(lines[0].split(dialect.delimiter or "\n"))
        has_tabs = dialect.delimiter == "\t" and 2 * sum("\t" in line for line in lines) >= len(lines)
        if not (has_tabs or (has_header and dialect.delimiter)):  # each line is a text, commas and all
            return _open_lines(path, dialect.encoding, header=lines[0].strip() if has_header else None)
    return Delimited(path, dialect, wanted)


def _open_lines(path: Path, encoding: str | None, header: str | None) -> Objects:
    """Opens a file as one column with a cell on each line, below the `header` if it has one."""
    if header is None:
        return Objects(str(path), lambda: lines_of(path, encoding))
    return Objects(str(path), lambda: itertools.islice(lines_of(path, encoding), 1, None), names=[header])


def _fasttext_rows(path: Path, encoding: str | None) -> Iterator[Row]:
    """Yields the label and the text of each line, which is `__label__NAME` and then the text."""
    for number, line in enumerate(lines_of(path, encoding), 1):
        if line.strip():
            label, text, *_ = [*line.split(maxsplit=1), ""]
            if not label.startswith(_FASTTEXT_PREFIX) or text.startswith(_FASTTEXT_PREFIX):
                raise DataError(f"{path}:{number}: a line must begin with exactly one {_FASTTEXT_PREFIX}. Correct it.")
            yield [label.removeprefix(_FASTTEXT_PREFIX), text]


def _open_workbook(path: Path, dialect: Dialect, wanted: Collection[str]) -> Objects:
    origin = str(path)
    rows = workbooks.read_sheet(path, dialect.sheet, wanted)
    if dialect.prose:
        rows = [row for row in rows if not is_blank(row.cells)]
    layout = find_layout(rows[:SAMPLE_ROWS], wanted, dialect, origin, "\t")
    data = rows[layout.first_row :]

    def load() -> RawTable:
        oddities = Oddities(origin)
        kept = regular_rows(without_footer(data, layout, origin), layout, oddities)
        oddities.note()
        columns = [pa.chunked_array([cells], pa.string()) for cells in zip(*(row.cells for row in kept), strict=True)]
        blocks = [(columns, [row.line for row in kept])] if kept else []
        return RawTable(join_blocks(blocks, layout), has_header=layout.names is not None)

    return Objects(origin, lambda: (row.cells for row in data), load, layout.names)
