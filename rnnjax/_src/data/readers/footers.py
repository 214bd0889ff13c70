"""Finds the totals and remarks below a table, and leaves them out."""

import collections
import re

import numpy as np
from jaxtyping import Int

from rnnjax._src.base.log import note
from rnnjax._src.base.wording import plural
from rnnjax._src.data.readers import grid
from rnnjax._src.data.readers.dialect import Row
from rnnjax._src.data.readers.grid import DATE, TEXT, FileLayout, NumberedRow

MAX_ROWS = 30  # that are searched for a footer
_MAX_ROWS_SET_APART = 3  # that count as a footer only because an empty line stands above them
_TOTALS = re.compile(
    r"(?:grand |sub)?totals?|sum(?:me)?|average|avg|mean|median|std\.?(?: ?dev)?|sd|count"
    r"|min(?:imum)?|max(?:imum)?|gesamt|somme",
    re.IGNORECASE,
)


def _label(row: Row) -> str:
    """Returns a row's first cell that is not blank."""
    return next((cell.strip(" :") for cell in row if cell.strip()), "")


def _is_footer(row: Row, cell_kinds: Int[np.ndarray, " width"], layout: FileLayout, label_recurs: bool) -> bool:
    """Tells whether a row at the end of a table is a rule, a comment, a remark or a total."""
    if re.fullmatch(r"[-=*_ ]{3,}", "".join(row)) or grid.is_comment(row):
        return True
    date_columns = np.flatnonzero(layout.kinds == DATE)
    if len(date_columns) and cell_kinds[date_columns[0]] != DATE:
        return True
    if label_recurs:  # then it is a category, whatever it says
        return False
    typed = layout.typed
    is_remark = typed.any() and (cell_kinds == TEXT).any() and not grid.is_typed(cell_kinds[typed]).any()
    starts_with_word = typed[0] and cell_kinds[0] == TEXT and re.search(r"[^\W\d]{3}", row[0])
    return bool(is_remark or starts_with_word or _TOTALS.fullmatch(_label(row)))


def _count_footer_like(rows: list[Row], layout: FileLayout) -> int:
    """Counts the rows at the end whose content makes them a footer."""
    labels = collections.Counter(map(_label, rows))
    last_rows = rows[-MAX_ROWS:]
    count = 0
    for row, cell_kinds in zip(reversed(last_rows), grid.kinds_of(last_rows, layout.width)[::-1], strict=True):
        # A date that stands alone, written unlike the table's, says when the file was exported.
        lone_date = len(row) == 1 and layout.width > 1 and cell_kinds[0] == DATE
        is_export_date = lone_date and len(row[0]) != len(last_rows[0][0])
        if not (is_export_date or _is_footer(row, cell_kinds, layout, label_recurs=labels[_label(row)] > 2)):
            break
        count += 1
    return count


def _count_set_apart(filled: list[int], layout: FileLayout) -> int:
    """Counts the few rows below the only empty line of a table without dates. `filled` are the other rows' places."""
    empty_after = np.flatnonzero(np.diff(filled) > 1)
    if len(empty_after) != 1 or layout.width <= 1 or DATE in layout.kinds:
        return 0
    count = len(filled) - int(empty_after[0]) - 1
    return count if count <= _MAX_ROWS_SET_APART else 0


def without_footer(rows: list[NumberedRow], layout: FileLayout, origin: str) -> list[NumberedRow]:
    """Returns the last rows of a table without its footer and without blank rows at the end."""
    filled = [index for index, row in enumerate(rows) if not grid.is_blank(row.cells)]
    if not filled:
        return []
    count = max(_count_footer_like([rows[index].cells for index in filled], layout), _count_set_apart(filled, layout))
    # If every row that was searched looks like a footer, the fault lies elsewhere, and a later error names it.
    if count in (0, min(len(filled), MAX_ROWS)):
        return rows[: filled[-1] + 1]
    line, cells, *_ = rows[filled[-count]]
    start = " ".join(cells).strip()[:50]
    note(f"{origin}:{line}: {plural(count, 'row')} from {start!r} on left out, as a footer.")
    return rows[: filled[-count - 1] + 1]
