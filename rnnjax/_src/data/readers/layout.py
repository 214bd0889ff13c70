"""Finds where the rows of data begin in a file of any kind, and tells the user of what was guessed."""

import collections
from collections.abc import Collection, Sequence

import numpy as np

from rnnjax._src.base.errors import DataError
from rnnjax._src.base.log import note
from rnnjax._src.data.readers import grid
from rnnjax._src.data.readers.dialect import Dialect, Prose, Row, is_number
from rnnjax._src.data.readers.grid import TEXT, FileLayout, NumberedRow
from rnnjax._src.data.readers.headers import count_wanted, table_layout

_LONGEST_NAME = 39  # characters
_REMARKS_NEAR_DATA = 3  # a remark further above the data is a header only if it has wanted names


def _named_row(rows: Sequence[Row], wanted: Collection[str], prose: Prose) -> int | None:
    """Returns the first of the top rows of prose that has the wanted names, or else some of the usual ones."""
    fewest_cells = 2 if prose.has_targets else 1
    for index, row in enumerate(rows[: grid.TOP_TEXTS if prose.has_targets else 1]):  # no text to predict is a title
        names_needed = len(wanted) or min(len(row), 2)
        if count_wanted(row, wanted or prose.usual_names) >= names_needed and len(row) >= fewest_cells:
            return index
    if wanted and prose.has_targets:  # a name implies a header, in which it is then reported as missing
        return 0
    return None


def _starts_with_names(rows: Sequence[Row], prose: Prose) -> bool:
    """Tells whether some column holds numbers, or labels that repeat, except in the first row."""
    for top, *below in zip(*rows, strict=True):
        counts = collections.Counter(below)
        if len(below) <= 3 or top in counts or is_number(top):
            continue
        has_labels = prose.targets_are_labels and min(counts.values()) > 1 and len(top) <= _LONGEST_NAME
        if has_labels or all(map(is_number, counts)):
            return True
    return False


def _prose_layout(rows: Sequence[Row], wanted: Collection[str], prose: Prose, delimiter: str) -> FileLayout:
    """Finds the header among rows of prose. Without one, the shortest row gives the width: texts hold delimiters."""
    header = _named_row(rows, wanted, prose)
    least = 2 if prose.has_targets or delimiter == "\t" else 1
    widths = [len(grid.rejoined(row, delimiter)) for row in rows]
    if 2 * sum(width >= least for width in widths) <= len(rows):
        widths = list(map(len, rows))
    width = min((width for width in widths if width >= least), default=1) if header is None else len(rows[header])
    if delimiter == " ":
        width = 2
    if header is None and len(rows[0]) == width > 1:
        fitted = [grid.fit_prose(row, width, delimiter) for row in rows]
        header = 0 if _starts_with_names([row for row in fitted if len(row) == width], prose) else None
    kinds = np.full(width, TEXT)
    if header is None:
        return FileLayout(names=None, kinds=kinds, first_row=0, header_rows=[])
    names = [cell.strip() for cell in rows[header]]
    return FileLayout(names=names, kinds=kinds, first_row=header + 1, header_rows=[header])


def _emptied(rows: Sequence[Row], positions: Collection[int]) -> list[Row]:
    """Returns the rows with an empty one at each of these positions, so that the others keep theirs."""
    return [[] if index in positions else row for index, row in enumerate(rows)]


def _layout_among_remarks(rows: Sequence[Row], wanted: Collection[str], delimiter: str) -> FileLayout:
    """Looks for a header in the other rows first, and then in the remarks that have a name for each column."""
    width = grid.usual_width(rows)
    remarks = {
        index
        for index, row in enumerate(rows)
        if row and grid.is_comment(row) and (len(row) != width or delimiter.join(row)[1:2] in " #")
    }
    plain = table_layout(_emptied(rows, remarks), wanted)
    above = sorted(index for index in remarks if index < plain.first_row)
    names = [name for name in wanted if not name.isdecimal()]  # a column's number in a remark is chance
    for index in above:
        row = rows[index]
        has_width = len(set(row)) == len(row) and (len(row) == width or (row[0] == "#" and len(row) == width + 1))
        reach = 1 if row[0] == "#" and len(row) == width else _REMARKS_NEAR_DATA  # "#" is seldom a column's name
        if has_width and (index in above[-reach:] or count_wanted(row, names)):
            remarks.remove(index)
    if remarks.issuperset(above):
        return plain
    commented = table_layout(_emptied(rows, remarks), wanted)
    if plain.names is None or count_wanted(commented.names or (), wanted) > count_wanted(plain.names, wanted):
        return commented
    return plain


def _note_guess(layout: FileLayout, sample: Sequence[NumberedRow], origin: str) -> None:
    """Tells the user of any layout but the plain one, with one row of names at the top."""
    if layout.names is None:
        note(f"{origin}: no header was found, so the columns are numbered from 0. If there is one, set data.header.")
    titles = sum(any(sample[index].cells) for index in range(layout.first_row) if index not in layout.header_rows)
    titles += sample[0].line - 1
    if not titles and len(layout.header_rows) <= 1:
        return
    findings = []
    if layout.header_rows:
        lines = " and ".join(str(sample[index].line) for index in layout.header_rows)
        findings.append(f"the header is on line {lines}")
    if titles:
        findings.append(f"{titles} other lines above the data are left out")
    note(f"{origin}: {', and '.join(findings)}. To choose another line, set data.header.")


def find_layout(
    sample: Sequence[NumberedRow], wanted: Collection[str], dialect: Dialect, origin: str, delimiter: str
) -> FileLayout:
    """Finds where a table lies among its file's first rows. A header can be known by the `wanted` names."""
    rows = [row.cells for row in sample]
    lines = [row.line for row in sample]
    header = dialect.header
    if all(map(grid.is_blank, rows)):
        raise DataError(f"{origin}: the table has no rows.")
    if dialect.prose:
        layout = _prose_layout(rows, wanted, dialect.prose, delimiter)
        grid.require_modest_size(origin, layout.width)
        if layout.first_row > 1:
            note(f"{origin}: the {layout.first_row - 1} lines above the header are left out.")
        return layout
    grid.require_modest_size(origin, grid.usual_width(rows))
    if header and header not in lines:
        raise DataError(f"data.header: no row of {origin} starts on line {header}. Count from 1, up to {lines[-1]}.")
    if header is not None:
        return table_layout(rows, wanted, first_row=lines.index(header) + 1 if header else 0)
    layout = _layout_among_remarks(rows, wanted, delimiter)
    _note_guess(layout, sample, origin)
    return layout
