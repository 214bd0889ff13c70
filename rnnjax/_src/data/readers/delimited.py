"""Reads delimited text of any size, a block at a time. What it gives never depends on where the blocks end."""

import csv
import io
import itertools
import re
from collections.abc import Collection, Iterator
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
from pyarrow import csv as arrow_csv

from rnnjax._src.base.errors import DataError
from rnnjax._src.base.hardware import cores
from rnnjax._src.base.text_files import line_blocks
from rnnjax._src.data.readers import footers, grid
from rnnjax._src.data.readers.delimiters import Splitter, collapse_spaces, find_delimiter, sample_rows
from rnnjax._src.data.readers.dialect import Dialect, RawTable, Row, RowTest
from rnnjax._src.data.readers.grid import NumberedRow
from rnnjax._src.data.readers.layout import find_layout
from rnnjax._src.data.readers.numerals import GAPS, PLAIN_NUMBER, Numerals
from rnnjax._src.data.readers.row_blocks import STRAY_QUOTES, Lines, Oddities, join_blocks, regular_rows

BLOCK = 8 * 2**20  # characters
_HEAD = 2**22  # characters, from which the layout is found
_HEAD_LINES = 3000
_REMARKS_SEARCHED = 200  # the last lines of a block of remarks at the top, of which one may be the header
_TAIL_LINES = 600  # that are searched for a footer
_MOST_CATEGORIES = 200  # a column with so few different dates may be a category, and stays text
_ISO_TIME = re.compile(r"\d{4}-\d\d-\d\d(?:[ T]\d\d:\d\d(?::\d\d(?:\.\d{1,6})?)?)?")
_ZERO_PADDED = re.compile(r"[+-]?0\d")
_NUMBERS = pa.float64()
_TIMES = pa.timestamp("us")
_TYPES_THAT_FIT = {
    _NUMBERS: (pa.null(), pa.int64(), pa.float64()),
    _TIMES: (pa.null(), pa.date32(), pa.timestamp("s"), pa.timestamp("ns")),
}


class Delimited:
    """Reads one file of delimited text, such as a CSV file, whose dialect and layout its first rows show.

    Attributes:
        layout: where the table lies in the file.
        names: the names of the columns, or None without a header.
        sample: the first rows of data that have the table's width.
    """

    def __init__(self, path: Path, dialect: Dialect, wanted: Collection[str]) -> None:
        """Examines the top of the file. `wanted` are the names of columns to look for."""
        self.origin = str(path)
        self._path = path
        self._dialect = dialect
        head = next(self._blocks(_HEAD), "")
        skipped = 0
        if dialect.header is None and not dialect.prose:
            remarks = re.match(r"(?:[ \t]*(?:#.*)?\n)*+", head)
            skipped = max(remarks[0].count("\n") - _REMARKS_SEARCHED, 0) if remarks else 0
        lines = [line.rstrip("\r") for line in head.split("\n", skipped + _HEAD_LINES)[skipped:-1]]
        self.delimiter = find_delimiter(lines, dialect)

        sample = sample_rows(lines, skipped + 1, self.delimiter, dialect)
        self.layout = find_layout(sample, wanted, dialect, self.origin, self.delimiter)
        self.names = self.layout.names
        data = sample[self.layout.first_row :]
        if not data:
            raise DataError(f"{path}: the table has no rows.")
        self._first_line = data[0].line
        rows = [row.cells for row in data]
        if dialect.prose:
            rows = [grid.fit_prose(row, self.layout.width, self.delimiter) for row in rows]
        self.sample = [row for row in rows if len(row) == self.layout.width]
        self._types: dict[int, pa.DataType] = {}  # of the columns that are not held as text, by position
        self._misfits: set[int] = set()  # the columns among those that turned out not to have their type
        self._fractions_are_clear = False  # whether a number like 1.250 can only be a fraction
        self._decimal: str | None = None

    def _blocks(self, size: int) -> Iterator[str]:
        return line_blocks(self._path, size, self._dialect.encoding, keep_returns=bool(self._dialect.prose))

    def _data_blocks(self) -> Iterator[tuple[str, bool]]:
        """Yields the text from the first row of data on, and whether it is the tail, where a footer may be."""
        above = self._first_line - 1
        held = ""
        for text in self._blocks(BLOCK // 64 if self._dialect.prose else BLOCK):  # rows of prose are Python objects
            if above:
                *skipped, text = text.split("\n", above)
                above -= len(skipped)
            if self.delimiter == " " and not self._dialect.prose:
                text = collapse_spaces(text)
            if self._tail_start(text):
                yield held, False
                held = ""
            held += text
        start = self._tail_start(held)
        yield held[:start], False
        yield held[start:], True

    def _tail_start(self, text: str) -> int:
        """Returns where the last lines begin, or 0 if there are no others. Empty rows at the very end do not count."""
        start = len(text)
        while start and text[start - 1] in f"\n \t{self.delimiter}":
            start -= 1
        for _ in range(_TAIL_LINES):
            start = max(text.rfind("\n", 0, start), 0)
        return start + 1 if start else 0

    def rows(self, text_column: int | None, is_row: RowTest) -> Iterator[Row]:
        """Yields the rows of a file of prose. The arguments are those of `Splitter`."""
        width = self.layout.width
        splitter = Splitter(self.delimiter, self._dialect, width, text_column, is_row)
        oddities = Oddities(self.origin)
        pieces = (piece for piece in self._pieces(splitter) if isinstance(piece, list))
        for line, cells, _, has_stray_quote in itertools.chain.from_iterable(pieces):
            if len(cells) == 1 and not (self._dialect.prose and self._dialect.prose.has_targets):
                cells = cells * width  # a text to predict may come without its target
            if len(cells) != width:
                raise DataError(
                    f"{self.origin}:{line}: expected {width} cells separated by {self.delimiter!r}, but found "
                    f"{len(cells)}. Correct the line, or set data.delimiter."
                )
            if has_stray_quote:
                oddities.add(f"{STRAY_QUOTES} If one does, set data.quotes: trust.", line)
            yield cells
        oddities.note()

    def table(self, text_columns: Collection[str]) -> RawTable:
        """Reads the whole table. Columns of plain numbers and ISO dates are parsed, unless they are `text_columns`."""
        self._plan_types(text_columns)
        frame = self._read()
        probe = frame.iloc[:: len(frame) // 10**4 + 1]
        for column, kind in self._types.items():
            if kind == _TIMES and len(probe) and probe.iloc[:, column].nunique() <= _MOST_CATEGORIES:
                self._misfits.add(column)
        if self._misfits:  # the columns that are not plain throughout are needed as text
            self._types = {column: kind for column, kind in self._types.items() if column not in self._misfits}
            frame = self._read()
        decimal = self._decimal if _NUMBERS in self._types.values() else None
        return RawTable(frame, has_header=self.names is not None, delimiter=self.delimiter, decimal=decimal)

    def _plan_types(self, text_columns: Collection[str]) -> None:
        """Finds the columns whose sampled cells pyarrow can parse, with no doubt about their decimal mark."""
        rows = [row for row in self.sample if not grid.is_comment(row)]
        columns = [[cell for cell in cells if cell not in GAPS] for cells in zip(*rows, strict=True)]
        numeric = [cell for cells in itertools.compress(columns, self.layout.kinds == grid.NUMBER) for cell in cells]
        valid = Numerals.of(pa.array(numeric, pa.string()), []).valid
        shown = [mark for mark, other in ((".", ","), (",", ".")) if (valid[mark] & ~valid[other]).any()]
        self._decimal = self._dialect.decimal or (shown[0] if len(shown) == 1 else None)
        self._fractions_are_clear = bool(self._decimal) or (not shown and self.delimiter == ",")

        is_number = PLAIN_NUMBER[self._decimal or "."].fullmatch
        keep_as_text = set(map(grid.folded, text_columns))
        for column, cells in enumerate(columns):
            if not cells or grid.folded(self.names[column] if self.names else str(column)) in keep_as_text:
                continue
            if all(map(is_number, cells)) and not any(map(_ZERO_PADDED.match, cells)):
                self._types[column] = _NUMBERS
            elif all(map(_ISO_TIME.fullmatch, cells)):
                self._types[column] = _TIMES

    def _read(self) -> pd.DataFrame:
        oddities = Oddities(self.origin)
        frame = join_blocks(self._typed_blocks(oddities), self.layout)
        oddities.note()
        return frame

    def _typed_blocks(self, oddities: Oddities) -> Iterator[tuple[list[pa.ChunkedArray], Lines]]:
        def is_row(cells: Row) -> bool:
            return len(cells) > 1 and grid.has_numbers_in_place(cells, self.layout.typed)

        for piece in self._pieces(Splitter(self.delimiter, self._dialect, self.layout.width, is_row=is_row)):
            if isinstance(piece, tuple):
                yield self._typed(piece[0]), piece[1]
            elif rows := regular_rows(piece, self.layout, oddities):
                text = io.StringIO()  # they are written out again, so that one parser reads every cell
                csv.writer(text, delimiter=self.delimiter, quoting=csv.QUOTE_ALL).writerows(row.cells for row in rows)
                block = self._parse(text.getvalue().encode(errors="replace"), has_quotes=True, parts=1)
                yield self._typed(block), np.array([row.line for row in rows])

    def _pieces(self, splitter: Splitter) -> Iterator[list[NumberedRow] | tuple[pa.Table, range]]:
        """Yields the data in pieces: as rows, or where a table's lines are regular, as columns with their lines."""
        is_table = self._dialect.prose is None
        unfinished = ""  # a row whose quote is open at the end of a block
        line = self._first_line
        for text, is_tail in self._data_blocks():
            text = unfinished + text
            unfinished = ""
            if is_table and not is_tail and (block := self._parse_if_regular(text)):
                yield block, range(line, line + len(block))
                line += len(block)
                continue
            lines = [each.rstrip("\r") for each in text.split("\n")[:-1]]
            rows = list(splitter.rows(lines, line, is_end=is_tail))
            used = rows[-1].line + rows[-1].line_count - line if rows else 0
            unfinished = text.split("\n", used)[-1]
            line += used
            yield footers.without_footer(rows, self.layout, self.origin) if is_table and is_tail else rows

    def _parse_if_regular(self, text: str) -> pa.Table | None:
        """Parses text in which each line is a full row of data, or returns None if it is not such."""
        has_quotes = '"' in text
        if has_quotes and ' "' in text and re.search(f'(?:^|[\n{re.escape(self.delimiter)}]) +"', text):
            return None
        content = text.encode(errors="replace")
        try:
            block = self._parse(content, has_quotes, parts=min(pa.cpu_count(), cores()))
        except pa.ArrowInvalid:
            return None
        if len(block) != np.count_nonzero(np.frombuffer(content, np.uint8) == ord("\n")):
            return None
        if has_quotes and any("\n" in str(column[-1]) for column in block.columns):
            return None
        may_skip_rows = block[0].null_count or pa.types.is_string(block[0].type)  # empty ones, or remarks
        if may_skip_rows and re.search(f'\n[\\s"{re.escape(self.delimiter)}]*?[#\n]', f"\n{text}"):
            return None
        return block

    def _parse(self, content: bytes, has_quotes: bool, parts: int) -> pa.Table:
        names = [str(column) for column in range(self.layout.width)]
        return arrow_csv.read_csv(
            pa.py_buffer(content),
            arrow_csv.ReadOptions(column_names=names, block_size=max(len(content) // parts + 1, 2**20)),
            arrow_csv.ParseOptions(delimiter=self.delimiter, newlines_in_values=has_quotes),
            arrow_csv.ConvertOptions(
                column_types={name: pa.string() for name in names if int(name) not in self._types},
                null_values=GAPS,
                decimal_point=self._decimal or ".",
                check_utf8=False,
            ),
        )

    def _typed(self, block: pa.Table) -> list[pa.ChunkedArray]:
        """Gives the columns their planned types. One that does not fit is recorded, and left blank."""
        columns = block.columns
        for column, kind in self._types.items():
            found = columns[column].type
            if found not in _TYPES_THAT_FIT[kind] or (found == _NUMBERS and not self._fractions_are_clear):
                self._misfits.add(column)
                columns[column] = pa.chunked_array([pa.nulls(len(block), kind)])
            elif found != pa.int64():
                columns[column] = columns[column].cast(kind, safe=False)
        return columns
