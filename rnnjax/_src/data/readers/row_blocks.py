"""Makes a table's rows regular, and joins blocks of its columns into a DataFrame."""

import collections
import tempfile
from collections.abc import Iterable, Sequence

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from jaxtyping import Int

from rnnjax._src.base.cache import cache_dir
from rnnjax._src.base.errors import DataError
from rnnjax._src.base.log import note
from rnnjax._src.data.readers import grid
from rnnjax._src.data.readers.grid import FileLayout, NumberedRow
from rnnjax._src.data.readers.text_type import TEXT

Lines = Int[np.ndarray, " rows"] | Sequence[int]  # on which each row of a block begins

STRAY_QUOTES = "lines have a stray quote, which is not taken to open a cell of several lines."
_EMPTY = "empty rows are left out. If they are gaps, write NA in them."
_SHORT = "rows end early, this being the first. Their last cells are gaps."
_REMARKS = "lines that begin with # are left out as remarks."

_COLUMN_BYTES_IN_MEMORY = 2**20


class TooManyCellsError(DataError):
    """A row has more cells than the table has columns."""


class Oddities:
    """Counts the odd lines of a file by kind, so that each kind is said once."""

    def __init__(self, origin: str) -> None:
        self.origin = origin
        self._first_lines: dict[str, int] = {}
        self._counts: collections.Counter[str] = collections.Counter()

    def add(self, kind: str, line: int) -> None:
        self._first_lines.setdefault(kind, line)
        self._counts[kind] += 1

    def note(self) -> None:
        for kind, line in self._first_lines.items():
            note(f"{self.origin}:{line}: {self._counts[kind]:,} {kind}")


def regular_rows(rows: Iterable[NumberedRow], layout: FileLayout, oddities: Oddities) -> list[NumberedRow]:
    """Leaves out empty rows and remarks, and gives each other row the table's width."""
    width = layout.width
    kept = []
    for row in rows:
        if grid.is_blank(row.cells) and not (width == 1 and len(row.cells) == 1):
            if width <= 2:  # there, an empty row may be a missing value
                oddities.add(_EMPTY, row.line)
            continue
        if grid.is_remark(row.cells, layout):
            oddities.add(_REMARKS, row.line)
            continue
        if row.has_stray_quote:
            oddities.add(STRAY_QUOTES, row.line)
        if len(row.cells) < width:
            oddities.add(_SHORT, row.line)
        if len(row.cells) != width:
            surplus = row.cells[width:]
            if not (grid.is_blank(surplus) or surplus[0] == "#"):
                raise TooManyCellsError(
                    f"{oddities.origin}:{row.line}: this row has {len(row.cells)} cells, but the table has {width} "
                    "columns. Put quotes around a cell that holds the delimiter, or set data.delimiter or data.header."
                )
            row = row._replace(cells=grid.fit_to_width(row.cells, width))
        kept.append(row)
    return kept


class _SpilledColumn:
    """Keeps a column of numbers or dates in a nameless file, once it is long."""

    def __init__(self, dtype: np.dtype, folder: str) -> None:
        self._dtype = dtype
        self.file = tempfile.SpooledTemporaryFile(_COLUMN_BYTES_IN_MEMORY, dir=folder)  # noqa: SIM115

    def append(self, values: np.ndarray) -> None:
        if self._dtype.kind == "i" and values.dtype.kind == "f":  # whole numbers go on with a fraction or a gap
            values = np.concatenate([self.values(), values])
            self._dtype = values.dtype
            self.file.seek(0)
        self.file.write(values.astype(self._dtype, copy=False).view(np.uint8).data)

    def values(self) -> np.ndarray:
        self.file.flush()
        if self.file.tell() > _COLUMN_BYTES_IN_MEMORY:
            return np.memmap(self.file, self._dtype, "r")
        self.file.seek(0)
        return np.frombuffer(self.file.read(), self._dtype)


def _index_of(lines_by_block: list[Lines]) -> pd.Index | np.ndarray:
    """Joins the blocks' lines: as a range where none is skipped, since that takes no memory."""
    if not lines_by_block:
        return pd.RangeIndex(0)
    every_line = pd.RangeIndex(lines_by_block[0][0], lines_by_block[-1][-1] + 1)
    if len(every_line) == sum(map(len, lines_by_block)):
        return every_line
    return np.concatenate(lines_by_block)


def join_blocks(blocks: Iterable[tuple[Sequence[pa.ChunkedArray], Lines]], layout: FileLayout) -> pd.DataFrame:
    """Joins blocks of columns, none of them empty, into a DataFrame that is indexed by line.

    Numbers and dates go to nameless files as they come, so a large table is never in memory as a whole.
    """
    folder = str(cache_dir("data"))
    texts: dict[int, list[pa.Array]] = collections.defaultdict(list)
    spilled: dict[int, _SpilledColumn] = {}
    lines_by_block = []
    try:
        for block, lines in blocks:
            lines_by_block.append(lines)
            for column, cells in enumerate(block):
                if pa.types.is_string(cells.type):
                    texts[column].extend(pc.utf8_trim_whitespace(cells).chunks)
                    continue
                values = cells.to_numpy()
                if column not in spilled:
                    spilled[column] = _SpilledColumn(values.dtype, folder)
                spilled[column].append(values)
        columns = {column: stored.values() for column, stored in spilled.items()}
    finally:
        for stored in spilled.values():
            stored.file.close()
    columns |= {column: pd.array(pa.chunked_array(chunks), TEXT) for column, chunks in texts.items()}
    frame = pd.DataFrame(dict(sorted(columns.items())), _index_of(lines_by_block), copy=False)
    if layout.names is None or frame.empty:
        return frame
    frame.columns = layout.names

    # Where `cat` has joined two files, the header comes again. Among numbers or dates, a name can be nothing else.
    telling = [column for column in texts if layout.names[column] and layout.typed[column]][:3]
    repeated = np.all([frame.iloc[:, column] == layout.names[column] for column in telling], axis=0)
    return frame[~repeated] if telling and repeated.any() else frame
