"""Describes rows of text cells: what kind of value each cell holds, and where the table lies among them."""

import collections
import dataclasses
import functools
import itertools
import re
import unicodedata
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from jaxtyping import Bool, Int

from rnnjax._src.base.errors import DataError
from rnnjax._src.base.text_files import MAX_EXPANSION
from rnnjax._src.data.readers.dates import CLOCK, looks_like_date
from rnnjax._src.data.readers.dialect import Row
from rnnjax._src.data.readers.numerals import GAPS, Numerals

MAX_COLUMNS = 20_000
TOP_TEXTS = 5  # the rows of prose among which its header is, perhaps below a title
_CELLS_OF_ANY_TABLE = 10**7  # up to this size, a table may have any number of empty cells
EMPTY, NUMBER, DATE, TEXT = range(4)  # the kinds of cell


class NumberedRow(NamedTuple):
    """Holds a row's cells, and the line of its file on which it begins."""

    line: int
    cells: Row
    line_count: int = 1
    has_stray_quote: bool = False


@dataclasses.dataclass(frozen=True)
class FileLayout:
    """Says where a table lies among the rows of its file, and what its columns are.

    Attributes:
        names: the columns' names, or None without a header.
        kinds: the kind of cell that each column mostly holds.
        first_row: the position of the first row of data.
        header_rows: the positions of the header's rows.
    """

    names: list[str] | None
    kinds: Int[np.ndarray, " columns"]
    first_row: int
    header_rows: list[int]

    @property
    def width(self) -> int:
        return len(self.kinds)

    @functools.cached_property
    def typed(self) -> Bool[np.ndarray, " columns"]:
        """Tells which columns hold numbers or dates."""
        return is_typed(self.kinds)


def require_modest_size(origin: str, columns: int, rows: int = 0, filled: int = 0) -> None:
    """Refuses a table that is too wide, or so scattered that its `filled` cells are next to none of the whole."""
    if columns > MAX_COLUMNS:
        raise DataError(f"{origin}: it has over {MAX_COLUMNS:,} columns, the limit. Save wide data as arrays.")
    if rows * columns > max(_CELLS_OF_ANY_TABLE, MAX_EXPANSION * filled):
        raise DataError(
            f"{origin}: its rows hardly share any of its {columns:,} columns, so that under 1 cell in {MAX_EXPANSION} "
            "holds a value, the limit. Give every row the same columns."
        )


def tidy(name: str) -> str:
    """Normalises a column name's Unicode form and white space, and removes a byte order mark."""
    return " ".join(unicodedata.normalize("NFC", name).replace("\ufeff", "").split())


def folded(name: str) -> str:
    """Returns the form in which column names are compared, where letter case and spacing do not count."""
    return tidy(name).casefold().lstrip("# ") or name  # NumPy writes a header as a comment


def fit_to_width(row: Row, width: int) -> Row:
    """Shortens a row to `width` cells, or pads it with empty ones."""
    return row[:width] + [""] * (width - len(row))


def rejoined(row: Row, delimiter: str) -> Row:
    """Joins cells again where a space follows the delimiter, as one does in a sentence."""
    joined = row[:1]
    for cell in row[1:]:
        if cell.startswith(" ") and delimiter != "\t":
            joined[-1] += delimiter + cell
        else:
            joined.append(cell)
    return joined


def fit_prose(row: Row, width: int, delimiter: str) -> Row:
    """Mends a row of prose that has the wrong width because its text was split too."""
    if delimiter == " ":  # a label, and then a text with spaces of its own
        return [row[0], " ".join(row[1:])]
    return row if len(row) == width else rejoined(row, delimiter)


def kinds_of(rows: Sequence[Row], width: int) -> Int[np.ndarray, "rows width"]:
    """Sorts each cell into EMPTY, NUMBER, DATE or TEXT. A clock time counts as a date."""
    cells = [cell.strip() for row in rows for cell in fit_to_width(row, width)]
    numerals = Numerals.of(pa.array(cells, pa.string()), [])
    kinds = np.where(numerals.gaps, EMPTY, np.where(numerals.numbers, NUMBER, TEXT))
    for index in np.flatnonzero(kinds == TEXT):
        if looks_like_date(cells[index]) or CLOCK.fullmatch(cells[index]):
            kinds[index] = DATE
    return kinds.reshape(len(rows), width)


def is_typed(kinds: Int[np.ndarray, "*cells"]) -> Bool[np.ndarray, "*cells"]:
    """Tells which of these kinds are numbers or dates."""
    return np.isin(kinds, (NUMBER, DATE))


def is_blank(row: Row) -> bool:
    """Tells whether a row holds nothing but white space."""
    return not any(cell.strip() for cell in row)


def is_comment(row: Row) -> bool:
    return row[0].startswith("#")


def is_remark(row: Row, layout: FileLayout) -> bool:
    """Tells whether a row that begins with # is no data, as one may be that begins with "#1" or "#N/A"."""
    if not is_comment(row):
        return False
    if len(row) != layout.width:
        return True
    if layout.typed[0]:
        return not re.fullmatch(r"#[A-Z/0]+[!?]?|#{3,}", row[0]) or not has_numbers_in_place(row[1:], layout.typed[1:])
    return row[0][:2].strip() == "#" and not has_numbers_in_place(row, layout.typed)


def has_numbers_in_place(row: Row, typed: Bool[np.ndarray, " columns"]) -> bool:
    """Tells whether each cell in a column of numbers or dates has a digit, or marks a gap."""
    return all(cell in GAPS or re.search(r"\d|^#|^\W*$", cell) for cell in itertools.compress(row, typed))


def is_content(row: Row) -> bool:
    """Tells whether a row is neither empty nor a comment."""
    return any(row) and not is_comment(row)


def usual_width(rows: Sequence[Row]) -> int:
    """Returns the commonest width of the later rows, which come after any titles. A tie goes to the wider."""
    widths = [len(row) for row in rows if is_content(row)] or [len(row) for row in rows if row]
    counts = collections.Counter(widths[len(widths) // 3 :])
    return max(counts, key=lambda width: (counts[width], width), default=0)
