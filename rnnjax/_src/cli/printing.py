"""Lays out results as text for a terminal."""

from collections.abc import Mapping, Sequence
from typing import Any

from rnnjax._src.report.page import format_value
from rnnjax._src.report.verdict import format_score
from rnnjax._src.tasks.task import find_metric

_MIN_LABEL_WIDTH = 12
_MIN_COLUMN_WIDTH = 12


def score_table(scores: Mapping[str, Any]) -> str:
    """Returns a table of the model's scores on each held-out split, and under them those of the baselines."""
    rows = {split: scores[split] for split in ("val", "test") if scores[split]}
    if not rows:
        return "Nothing was held out, so there are no scores."
    first_row = next(iter(rows.values()))
    columns = [metric for metric in first_row if metric != "count"] + ["count"]
    for baseline, metrics in scores["baselines"].items():
        rows[f"  {baseline}"] = metrics

    lines = {"": columns} | {label: [_cell(metrics, column) for column in columns] for label, metrics in rows.items()}
    widths = [max(_MIN_COLUMN_WIDTH, *(len(cell) + 2 for cell in cells)) for cells in zip(*lines.values(), strict=True)]
    label_width = max(_MIN_LABEL_WIDTH, *map(len, rows))
    return "\n".join(
        label.ljust(label_width) + "".join(map(str.rjust, cells, widths)) for label, cells in lines.items()
    )


def side_by_side(rows: Sequence[Mapping[str, object]]) -> str:
    """Returns a table with a column for each row and a line for each key, since keys are many and long."""
    lines = [[key, *(format_value(row[key]) for row in rows)] for key in rows[0]]
    label_width, *widths = (max(map(len, column)) for column in zip(*lines, strict=True))
    return "\n".join(
        "  ".join([key.ljust(label_width), *map(str.rjust, cells, widths)]).rstrip() for key, *cells in lines
    )


def _cell(metrics: Mapping[str, float | None], column: str) -> str:
    if column not in metrics:
        return ""
    if column == "count":
        return f"{metrics[column]:,}"
    return format_score(find_metric(column), metrics[column])
