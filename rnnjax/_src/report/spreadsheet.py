"""CSV in which what came from the user's files stays text: a spreadsheet will not run it."""

import re
from typing import Any

_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?")


def _inert(cell: Any) -> Any:
    formula = isinstance(cell, str) and cell.lstrip(" ").startswith(tuple("=+-@\t\r")) and not _NUMBER.fullmatch(cell)
    return f"'{cell}" if formula else cell


def to_csv(frame: Any) -> str:
    frame = frame.apply(lambda column: column if column.dtype.kind in "fiubM" else column.map(_inert))
    return frame.rename(columns=_inert).to_csv(index=False, lineterminator="\n")
