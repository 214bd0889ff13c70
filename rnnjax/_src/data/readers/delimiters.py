"""Splits delimited text into rows of cells, and finds out which delimiter it uses."""

import csv
import dataclasses
import itertools
import re
from collections.abc import Iterator, Sequence

import numpy as np

from rnnjax._src.base.text_files import MAX_LINE
from rnnjax._src.data.readers import grid
from rnnjax._src.data.readers.dialect import Dialect, Row, RowTest
from rnnjax._src.data.readers.grid import NumberedRow

SAMPLE_ROWS = 300
SAMPLE_TEXTS = 1000
ONE_COLUMN = "\x1f"  # a delimiter that text does not hold, so that each line is one cell
_SAMPLE_CELLS = 100_000
_MAX_LINES_IN_A_CELL = 10_000
_CANDIDATES = ("\t", ";", ",", "|", " ", ONE_COLUMN)  # a tie goes to the earlier
_PROSE_CANDIDATES = ("\t", ",", ";", "|")
_PENALTIES = {" ": 0.05, ONE_COLUMN: 0.06}  # these fit almost any text


def collapse_spaces(text: str) -> str:
    """Leaves one space between two cells, and none at either end of a line."""
    return re.sub(r"[ \t]+", " ", text).replace(" \n", "\n").replace("\n ", "\n").strip(" ")


@dataclasses.dataclass(frozen=True)
class Splitter:
    """Splits lines with the csv module, and keeps a stray quote from taking in the rows below it.

    Attributes:
        width: the number of cells in a row, or 0 while that is unknown.
        text_column: the column that keeps any surplus delimiters.
        is_row: tells the lines that are rows in their own right. Without it, every proper quote is believed.
    """

    delimiter: str
    dialect: Dialect
    width: int = 0
    text_column: int | None = None
    is_row: RowTest | None = None

    def rows(self, lines: Sequence[str], first_line: int = 1, is_end: bool = True) -> Iterator[NumberedRow]:
        """Yields the rows of some lines. Unless they are the file's last, it stops at a quote that is still open."""
        is_prose = self.dialect.prose is not None
        has_quoting = self.dialect.quotes != "text" and not (is_prose and self.delimiter == " ")
        position = 0
        while position < len(lines):
            if is_prose and not lines[position].strip():
                position += 1
                continue
            if has_quoting and '"' in lines[position]:
                cells, count = self._read_quoted(lines, position)
                if position + count > len(lines) and not is_end:
                    return
                if cells is not None and self._is_believed(cells, lines[position : position + count]):
                    yield NumberedRow(first_line + position, cells, count)
                    position += count
                    continue
                has_stray_quote = cells is None or count > 1
            else:
                has_stray_quote = False
            yield NumberedRow(first_line + position, self._split_plainly(lines[position]), 1, has_stray_quote)
            position += 1

    def _read_quoted(self, lines: Sequence[str], position: int) -> tuple[Row | None, int]:
        """Returns the cells of the row that begins here, or None if its quotes are broken, and the lines looked at."""
        available = range(position, min(position + _MAX_LINES_IN_A_CELL, len(lines)))
        reader = csv.reader(
            itertools.chain((lines[index] + "\n" for index in available), [""]),  # only an open quote gets this far
            delimiter=self.delimiter,
            strict=self.dialect.prose is not None,
            skipinitialspace=self._skips_spaces,
        )
        limit = csv.field_size_limit(MAX_LINE)
        try:
            cells = next(reader)
        except csv.Error:
            return None, reader.line_num
        finally:
            csv.field_size_limit(limit)
        return (cells if reader.line_num <= len(available) else None), reader.line_num

    @property
    def _skips_spaces(self) -> bool:
        return self.dialect.prose is None and self.delimiter != "\t"

    def _split_plainly(self, line: str) -> Row:
        """Splits a line at every delimiter. Only free text keeps the quotes at its ends."""
        column = self.text_column
        if column is not None:
            *before, rest = line.split(self.delimiter, column)
            cells = [*before, *rest.rsplit(self.delimiter, self.width - column - 1)]
            return [cell if index == column else cell.strip('"') for index, cell in enumerate(cells)]
        cells = line.split(self.delimiter) if line else []
        if self._skips_spaces and " " in line:
            cells = [cell.lstrip(" ") for cell in cells]
        if self.dialect.prose is None and '"' in line:
            cells = [cell.strip('"') for cell in cells]
        return cells

    def _is_believed(self, cells: Row, lines: Sequence[str]) -> bool:
        """Tells whether quotes mean what they say: not if the first and most of the other lines are rows as well."""
        if self.dialect.prose and self.width not in (0, len(cells)):
            return False
        if len(lines) == 1:
            return True
        if self.dialect.prose is None and lines[0].startswith("# "):
            return False
        if self.is_row is None or self.dialect.quotes == "trust":
            return True
        lines = [line for line in lines if line.strip()]
        spaced = f"{self.delimiter} "  # as in a sentence, unless the first line has it too
        first, *others = [
            len(row) == self.width and (spaced not in line or spaced in lines[0]) and self.is_row(row)
            for line, row in zip(lines, map(self._split_plainly, lines), strict=True)
        ]
        return not (first and 2 * sum(others) > len(others))


def sample_rows(lines: Sequence[str], first_line: int, delimiter: str, dialect: Dialect) -> list[NumberedRow]:
    """Returns the first rows of these lines: fewer if they are wide, and of prose none that is blank."""
    if delimiter == " " and not dialect.prose:
        lines = collapse_spaces("\n".join(lines)).split("\n")
    rows = Splitter(delimiter, dialect).rows(lines, first_line)
    if dialect.prose:
        return list(itertools.islice(rows, SAMPLE_TEXTS))
    sample = []
    cells = 0
    for row in itertools.islice(rows, SAMPLE_ROWS):
        sample.append(row)
        cells += len(row.cells)
        if cells > 10 * _SAMPLE_CELLS or (cells > _SAMPLE_CELLS and len(sample) > 10):
            break
    return sample


def _score_as_table(rows: list[Row], delimiter: str) -> float:
    """Rewards rows of one width, cells that are numbers or dates, and a header to match."""
    rows = [row for row in rows if grid.is_content(row)]
    width = grid.usual_width(rows)
    if width == 0 or (width == 1 and delimiter != ONE_COLUMN):
        return -1
    top = rows[:20]
    body = rows[len(rows) // 3 :][:40]
    kinds = grid.kinds_of([*top, *body], min(width, 200))
    top_kinds = kinds[: len(top)]
    body_kinds = kinds[len(top) :]

    even_share = np.mean([len(row) == width for row in body])
    typed_share = grid.is_typed(body_kinds).sum() / max((body_kinds != grid.EMPTY).sum(), 1)
    has_header = any(
        len(row) == width and (row_kinds == grid.TEXT).any() for row, row_kinds in zip(top, top_kinds, strict=True)
    )
    penalty = _PENALTIES.get(delimiter, 0)
    if typed_share < 0.3:
        penalty *= 9
    return even_share * (1 + typed_share) + 0.3 * has_header - penalty


def _score_as_prose(rows: list[Row], delimiter: str) -> float:
    """Rewards a tab, and then a delimiter with no space after it, since sentences seldom hold either."""
    is_split = np.array([len(row) > 1 for row in rows])
    if not is_split[: grid.TOP_TEXTS].any() and not (delimiter == "\t" and 2 * is_split.sum() > len(rows)):
        return -1
    if delimiter == "\t" and (is_split[0] or is_split.mean() > 0.5):
        return 2
    return np.mean([len(grid.rejoined(row, delimiter)) > 1 for row in rows]) + is_split.mean() / SAMPLE_TEXTS


def _is_even(rows: list[Row]) -> bool:
    """Says whether all rows have the same number of cells, and more than one."""
    widths = {len(row) for row in rows if grid.is_content(row)}
    return len(widths) == 1 and widths != {1}


def _has_names_over_even_rows(rows: list[Row]) -> bool:
    """Says whether the rows are even, and the first holds no number or date."""
    if not _is_even(rows):
        return False
    first = next(filter(grid.is_content, rows))
    return not grid.is_typed(grid.kinds_of([first], min(len(first), 200))).any()


def find_delimiter(lines: Sequence[str], dialect: Dialect) -> str:
    """Returns the delimiter that makes the best rows of a file's first lines."""
    known = dialect.delimiter
    if known and not dialect.prose:
        return known
    score = _score_as_prose if dialect.prose else _score_as_table
    samples = {
        delimiter: [row.cells for row in sample_rows(lines, 1, delimiter, dialect)]
        for delimiter in (_PROSE_CANDIDATES if dialect.prose else _CANDIDATES)
    }
    # Spaces also split a date or an address into numbers, which would score well. Its header gives that away.
    if " " in samples and not _is_even(samples[" "]) and any(map(_has_names_over_even_rows, samples.values())):
        del samples[" "]
    scores = {delimiter: score(rows, delimiter) for delimiter, rows in samples.items()}
    best = max(scores, key=scores.__getitem__)
    found = best if scores[best] > -1 else ONE_COLUMN
    # Texts to predict need not be written like those of training, whose delimiter is the one given.
    if known and known in next(filter(str.strip, lines), "") and (known != " " or found == ONE_COLUMN):
        return known
    return found
