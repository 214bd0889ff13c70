"""Lays out results as text for a terminal."""

import itertools
import shutil
import sys
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from rnnjax._src.report.page import format_value
from rnnjax._src.report.verdict import format_score
from rnnjax._src.tasks.task import find_metric

_MIN_LABEL_WIDTH = 12
_MIN_COLUMN_WIDTH = 12
_GAP = "  "

_Column = list[list[str]]  # the lines of each cell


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
    """Returns a table with a column for each row and a line for each key, since keys are many and long.

    In a terminal, a long cell wraps, and the columns that do not fit go on in a further table below.
    """
    keys = list(rows[0])
    terminal_width = shutil.get_terminal_size(fallback=(sys.maxsize, 0)).columns  # a pipe has no limit
    room = terminal_width - max(map(len, keys))
    widest_cell = max(room // min(len(rows), 2) - len(_GAP), _MIN_COLUMN_WIDTH)
    columns = [[_wrapped(format_value(row[key]), widest_cell) for key in keys] for row in rows]
    return "\n\n".join(_keyed_table(keys, group) for group in _groups_that_fit(columns, room))


def _wrapped(text: str, width: int) -> list[str]:
    return textwrap.wrap(text, width, break_on_hyphens=False) or [""]


def _width(column: _Column) -> int:
    return max(len(line) for cell in column for line in cell)


def _groups_that_fit(columns: Sequence[_Column], room: int) -> Iterator[list[_Column]]:
    """Yields the columns in order, as many at a time as fit into `room` characters, but at least one."""
    group: list[_Column] = []
    for column in columns:
        if group and sum(len(_GAP) + _width(member) for member in [*group, column]) > room:
            yield group
            group = []
        group.append(column)
    yield group


def _keyed_table(keys: Sequence[str], columns: Sequence[_Column]) -> str:
    key_width = max(map(len, keys))
    widths = [_width(column) for column in columns]
    lines = []
    for key, *cells in zip(keys, *columns, strict=True):
        for label, *parts in itertools.zip_longest([key], *cells, fillvalue=""):
            lines.append(_GAP.join([label.ljust(key_width), *map(str.rjust, parts, widths)]).rstrip())
    return "\n".join(lines)


def _cell(metrics: Mapping[str, float | None], column: str) -> str:
    if column not in metrics:
        return ""
    if column == "count":
        return f"{metrics[column]:,}"
    return format_score(find_metric(column), metrics[column])
