"""Says what a caller knows of a source of rows, and what it gets from one."""

import dataclasses
from collections.abc import Callable, Collection
from typing import TYPE_CHECKING, Literal, NamedTuple

from rnnjax._src.data.readers.cell_rules import as_number

if TYPE_CHECKING:
    import pandas as pd

Row = list[str]
RowTest = Callable[[Row], bool]  # says whether some cells look like a row of their own


def is_number(cell: str) -> bool:
    """Returns whether a cell is a finite number as Python writes one."""
    return as_number(cell) is not None


class Prose(NamedTuple):
    """Says that the rows hold free text, of which no row may be left out for its looks.

    Attributes:
        usual_names: the names, in lower case, that mark a line as the header.
        has_targets: whether each text must have a target, which a text to predict need not.
        targets_are_labels: whether the targets are short labels, and not texts.
    """

    usual_names: Collection[str]
    has_targets: bool
    targets_are_labels: bool


@dataclasses.dataclass(frozen=True)
class Dialect:
    """Holds what the config says of how a file is written. The reader finds out whatever is None."""

    delimiter: str | None = None
    decimal: str | None = None
    encoding: str | None = None
    header: int | bool | None = None
    sheet: str | None = None
    quotes: Literal["auto", "trust", "text"] = "auto"
    prose: Prose | None = None


class RawTable(NamedTuple):
    """Holds one source's cells before the columns of text are typed.

    Attributes:
        frame: the cells.
        has_header: whether the source names its columns.
        has_lines: whether the frame's index holds lines of a file, and not numbers of rows.
        delimiter: the delimiter, in delimited text.
        decimal: the decimal mark that the columns which are already numbers were seen to have.
    """

    frame: "pd.DataFrame"
    has_header: bool = True
    has_lines: bool = True
    delimiter: str | None = None
    decimal: str | None = None
