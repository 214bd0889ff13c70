"""Results as text. What came from the user's files stays text: a spreadsheet will not run it."""

import re
from collections.abc import Mapping
from typing import Any

_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?")


def _inert(cell: Any) -> Any:
    formula = isinstance(cell, str) and cell.lstrip(" ").startswith(tuple("=+-@\t\r")) and not _NUMBER.fullmatch(cell)
    return f"'{cell}" if formula else cell


def to_csv(frame: Any) -> str:
    frame = frame.apply(lambda column: column if column.dtype.kind in "fiubM" else column.map(_inert))
    return frame.rename(columns=_inert).to_csv(index=False, lineterminator="\n")


def score_table(scores: Mapping[str, Any]) -> str:
    """The model on each held-out split, and under it the baselines on the same targets."""
    rows = {split: scores[split] for split in ("val", "test") if scores[split]}
    if not rows:
        return "Nothing was held out, so there are no scores."
    rows |= {f"  {name}": metrics for name, metrics in scores["baselines"].items()}
    columns = [*(name for name in next(iter(rows.values())) if name != "count"), "count"]
    widths = {name: max(len(name) + 2, 12) for name in columns}
    lines = [" " * 12 + "".join(name.rjust(widths[name]) for name in columns)]
    for label, metrics in rows.items():
        cells = {name: format(value, "," if name == "count" else ".4g") for name, value in metrics.items()}
        lines.append(f"{label:<12}" + "".join(cells.get(name, "").rjust(widths[name]) for name in columns))
    return "\n".join(lines)
