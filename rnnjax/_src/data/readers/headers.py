"""Finds a table's header and its first row of data, below whatever titles its file starts with."""

from collections.abc import Collection, Sequence

import numpy as np
from jaxtyping import Bool, Int

from rnnjax._src.data.readers import grid
from rnnjax._src.data.readers.dialect import Row
from rnnjax._src.data.readers.grid import DATE, EMPTY, NUMBER, TEXT, FileLayout, folded

_HEADER_REACH = 12  # rows; what looks like data is a title if a header follows within so many


def count_wanted(cells: Collection[str], wanted: Collection[str]) -> int:
    """Counts the wanted column names that are among the cells."""
    return len(set(map(folded, cells)) & set(map(folded, wanted)))


class _Columns:
    """Knows the kind of every cell at the top of a file, and from its later rows, what each column holds.

    Attributes:
        cell_kinds: the kind of each cell, [rows, width].
        filled: the positions of the rows that have a value.
        content: those of them that are not comments, or all of them if they all are.
        kinds: the kind of cell that each column mostly holds.
        used: the positions of the columns that are not empty.
    """

    def __init__(self, rows: Sequence[Row], cell_kinds: Int[np.ndarray, "rows width"]) -> None:
        self.cell_kinds = cell_kinds
        self.width = cell_kinds.shape[1]
        self.filled: list[int] = np.flatnonzero((cell_kinds != EMPTY).any(1)).tolist()
        self.content = [index for index in self.filled if grid.is_content(rows[index])] or self.filled

        # Titles and the header are taken to lie in the first third, and to be at least one row if there are two.
        skipped = max(len(self.content) // 3, min(len(self.content) - 1, 1))
        body = cell_kinds[self.content[skipped:]]
        candidates = np.array([NUMBER, DATE, TEXT])
        counts = np.stack([(body == kind).sum(0) for kind in candidates])
        self.kinds = np.where(counts.any(0), candidates[counts.argmax(0)], EMPTY)
        self.used = np.flatnonzero(self.kinds != EMPTY)


class _HeaderSearch:
    """Weighs the rows at the top of a file to tell titles, the header and data apart.

    Attributes, each with one entry for a row:
        sizes: the number of its cells that are not blank.
        fitting: in how many columns of numbers or dates it has a value of that kind.
        words: in how many of those columns it has text.
        wide: whether it has cells enough to span the table.
        undated: whether it lacks a date where the table has them.
        naming: whether it names a column that the config asks for.
        header_like: whether it could be a row of the header.
    """

    def __init__(self, rows: Sequence[Row], columns: _Columns, wanted: Collection[str]) -> None:
        self.rows = rows
        self.columns = columns
        cell_kinds = columns.cell_kinds
        typed = grid.is_typed(columns.kinds)
        dated = columns.kinds == DATE
        self.any_typed = bool(typed.any())

        self.sizes = np.array([sum(bool(cell.strip()) for cell in row) for row in rows])
        self.fitting = (cell_kinds == columns.kinds)[:, typed].sum(1)
        self.words = (cell_kinds == TEXT)[:, typed].sum(1)
        self.wide = self._find_wide()
        self.undated = (cell_kinds != DATE)[:, dated].all(1) & dated.any()
        self.naming = np.array([count_wanted(row, wanted) > 0 for row in rows]) & (cell_kinds == TEXT).any(1)
        self.header_like = self._find_header_like()

    def _find_wide(self) -> Bool[np.ndarray, " rows"]:
        used = len(self.columns.used)
        if used > 2:
            return 2 * self.sizes > used
        # In a narrow table, a first cell that stands alone is a title.
        needed = np.where(self.columns.cell_kinds[:, 0] == EMPTY, 1, 2)
        return self.sizes >= np.minimum(used, needed)

    def _find_header_like(self) -> Bool[np.ndarray, " rows"]:
        nothing_fits = self.fitting == 0
        header_like = self.wide & ((self.words > 0) | self.undated | (self.naming & nothing_fits))
        # The top row needs less evidence. It may also number the columns, as pandas does for want of names.
        top = self.columns.filled[0]
        numbers = [str(number) for number in range(max(self.sizes[top], 2))]
        numbers_the_columns = [cell for cell in self.rows[top] if cell] == numbers
        numbers_the_columns |= _counts_up(self.rows[top]) and not any(map(_counts_up, self.rows[top + 1 :]))
        if numbers_the_columns or (self.wide[top] and nothing_fits[top]) or not self.any_typed:
            header_like[top] = True
        return header_like

    def _find_data_like(self) -> Bool[np.ndarray, " rows"]:
        if not self.any_typed:
            return ~self.header_like & (self.sizes > 0)
        complete = np.array([len(row) >= self.columns.width for row in self.rows])
        return (self.fitting > 0) & (self.words == 0) & ~self.header_like & ~self.undated & (complete | self.wide)

    def _first_clean_row(self) -> int:
        """Finds the first row of data that has no word among its numbers and dates."""
        candidates = np.flatnonzero(self._find_data_like()).tolist()
        if not candidates:
            return len(self.rows)
        # A title such as "Year,2020" fits too, so data goes on for some rows, or at least past the last row of names.
        content = self.columns.content
        headers = np.flatnonzero(self.header_like & (self.naming | (self.fitting == 0)))
        headers = headers[headers < content[len(content) // 2]]
        for index in candidates:
            if not ((headers > index) & (headers < index + _HEADER_REACH)).any():
                return index
        return candidates[0]

    def first_data_row(self) -> int:
        """Finds the first row of data, which may have a word in it if a header stands above."""
        first = self._first_clean_row()
        above = [index for index in self.columns.filled if index < first]
        while len(above) > 1:
            index = above.pop()
            mostly_fits = self.fitting[index] >= max(self.words[index], 1) and not self.undated[index]
            if not mostly_fits or self.naming[index] or not self.header_like[above].any():
                break
            first = index
        return first

    def header_rows(self, first_data_row: int) -> list[int]:
        """Finds the adjacent rows of the header that is nearest above the data, or returns none."""
        above = [index for index in self.columns.filled if index < first_data_row]
        found: list[int] = []
        for index in reversed(above):
            if self.header_like[found].any() and not self._extends_header(index, top=found[0]):
                break
            if self.header_like[index] or not found:
                found.insert(0, index)
        if not self.header_like[found].any():
            return []
        return [index for index in found if self.header_like[index] or self._names_the_index(index)]

    def _extends_header(self, index: int, top: int) -> bool:
        return index + 1 == top and self.header_like[index] and len(self.rows[index]) >= self.columns.width - 1

    def _names_the_index(self, index: int) -> bool:
        return self.columns.cell_kinds[index, 0] == TEXT and self.sizes[index] == 1

    def include_rows_of_gaps(self, last_header_row: int, first_data_row: int) -> int:
        """Moves the start of the data up to a row below the header whose cells all mark gaps, if there is one."""
        for index in range(last_header_row + 1, first_data_row):
            if self.sizes[index] == self.columns.width and index not in self.columns.filled:
                return index
        return first_data_row


def _counts_up(row: Row) -> bool:
    """Tells whether a row ends in twelve numbers that go up by one, as years do, or all but once, as 202412 does."""
    numbers = [int(cell) for cell in [cell for cell in row if cell][-12:] if cell.isdecimal() and len(cell) < 9]
    return len(numbers) == 12 and (np.diff(numbers) != 1).sum() <= 1


def _align_header(row: Row, kinds: Int[np.ndarray, " columns"]) -> Row:
    """Gives a header row one cell for each column, where it has one too many or one too few.

    A header that is one cell short leaves out row names, or the clock of a date that a space has split.
    """
    if row[:1] == ["#"] and len(row) > len(kinds):
        row = row[1:]
    if len(row) != len(kinds) - 1 or kinds[-1] == EMPTY:
        return row
    split_dates = np.flatnonzero((kinds[:-1] == DATE) & (kinds[1:] == DATE))
    if not len(split_dates):
        return ["", *row]
    date = split_dates[0]
    return [*row[: date + 1], f"{row[date]} time", *row[date + 1 :]]


def _names_every_column(row: Row, used: Int[np.ndarray, " used"]) -> bool:
    """Tells whether a row has a distinct name for each column that is used. The first may be a nameless index."""
    names = [row[column] for column in used if column > 0 or row[column]]
    return all(names) and len(set(names)) == len(names)


def _join_header_rows(rows: list[Row]) -> Row:
    """Joins the cells of each column from top to bottom, leaving out repeats."""
    joined = rows[-1]
    for row in reversed(rows[:-1]):
        group = ""
        longer = []
        for above, below in zip(row, joined, strict=True):
            group = above or group  # a merged cell is written once
            longer.append(" ".join(dict.fromkeys(filter(None, (group, below)))))
        joined = longer
    return joined


def _column_names(header: list[Row], width: int, used: Int[np.ndarray, " used"], wanted: Collection[str]) -> Row:
    """Takes the names from one row that names every column, or from all rows joined if that gives more wanted ones."""
    rows = [[grid.tidy(cell) for cell in grid.fit_to_width(row, width)] for row in header]
    index_name = None
    if len(rows) > 1 and width > 1 and rows[-1][0] and not any(rows[-1][1:]):
        index_name = rows.pop()[0]  # pandas writes it on a row of its own
    candidates = [row for row in rows if _names_every_column(row, used)]
    candidates.append(_join_header_rows(rows))
    names = max(candidates, key=lambda row: count_wanted(row, wanted))
    return [index_name or names[0], *names[1:]]


def _guess_layout(rows: Sequence[Row], columns: _Columns, wanted: Collection[str]) -> FileLayout:
    search = _HeaderSearch(rows, columns, wanted)
    first_row = search.first_data_row()
    header_rows = search.header_rows(first_row)
    if not header_rows:
        return FileLayout(names=None, kinds=columns.kinds, first_row=first_row, header_rows=[])

    # Rows of data may leave their last, empty cells out, so the header can be wider.
    kinds = columns.kinds
    widest = max(len(_align_header(rows[index], kinds)) for index in header_rows)
    if columns.width < widest <= grid.MAX_COLUMNS:
        kinds = np.pad(kinds, (0, widest - columns.width), constant_values=EMPTY)
    header = [_align_header(rows[index], kinds) for index in header_rows]
    return FileLayout(
        names=_column_names(header, len(kinds), columns.used, wanted),
        kinds=kinds,
        first_row=search.include_rows_of_gaps(header_rows[-1], first_row),
        header_rows=header_rows,
    )


def table_layout(rows: Sequence[Row], wanted: Collection[str], first_row: int | None = None) -> FileLayout:
    """Finds the header and the data among a table's first rows, unless the header is the one above `first_row`."""
    cell_kinds = grid.kinds_of(rows, max(grid.usual_width(rows), 1))
    if (cell_kinds == EMPTY).all():
        return FileLayout(names=None, kinds=cell_kinds[0], first_row=len(rows), header_rows=[])
    columns = _Columns(rows, cell_kinds)
    if first_row is None:
        return _guess_layout(rows, columns, wanted)
    if first_row == 0:
        return FileLayout(names=None, kinds=columns.kinds, first_row=0, header_rows=[])
    names = _column_names([_align_header(rows[first_row - 1], columns.kinds)], columns.width, columns.used, wanted)
    return FileLayout(names=names, kinds=columns.kinds, first_row=first_row, header_rows=[first_row - 1])
