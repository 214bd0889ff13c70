"""Guesses a table's time, series, task, window and split. The guesses rest on the rows that will be trained on."""

import copy
import dataclasses
import itertools
import math

import numpy as np
import pandas as pd

from rnnjax._src.base.errors import DataError
from rnnjax._src.base.log import held_notes
from rnnjax._src.cli.init.draft import Draft, one_or_list
from rnnjax._src.cli.init.forecasts import USUAL_WINDOW, guess_forecast
from rnnjax._src.cli.init.splits import (
    LEAST_TRAINING_SHARE,
    guess_group,
    guess_split,
    held_out_share,
    holds_out_whole_series,
    usual_length,
)
from rnnjax._src.data.readers.columns import LINES_PER_FILE, Table, cells_of
from rnnjax._src.data.readers.grid import folded
from rnnjax._src.data.readers.numerals import Numerals
from rnnjax._src.data.readers.table import FILE_COLUMN
from rnnjax._src.data.readers.text_type import TEXT
from rnnjax._src.data.schema import TargetLayout
from rnnjax._src.data.table.options import TableOptions
from rnnjax._src.data.table.panel import Ordering, Panel, RowMask, order_rows
from rnnjax._src.data.table.screening import TrainingSample
from rnnjax._src.data.table.time_parsing import read_times
from rnnjax._src.data.table.times import find_time_columns, note_possible_times, time_counters

_LABEL_WORDS = ("label", "class", "category", "activity", "state", "status")
_MIN_ROWS = 12  # of the longest series
_MOST_ONE_HOT_LEVELS = 20
_ROWS_FOR_A_LEVEL = 10  # on average, or a column is an id or a remark
_MOST_COMBINED_COLUMNS = 8  # among which an id of several columns is looked for
# Shares of the rows whose time is also that of an earlier row.
_MANY_REPEATS = 0.2
_FEW_REPEATS = 0.02


def _counter_column(table: Table, series: list[str], targets: list[str]) -> list[str]:
    """Finds a column that numbers each series' rows, as the cycles of a machine do."""
    ids = [table.column(name, "data.series") for name in series]
    for name, column in table.frame.drop(columns=[*series, *targets]).select_dtypes("number").items():
        if (column.groupby(ids).diff().dropna().abs() == 1).all():
            return [name]
    return []


def _series_columns(frame: pd.DataFrame, times: pd.Index, taken: list[str]) -> list[str]:
    """Finds the column, or the two or three, of fewest values that make the times unique, or nearly so."""
    counts = {name: frame[name].nunique() for name in frame if name not in taken and frame[name].notna().all()}
    names = sorted((name for name in counts if 1 < counts[name] < len(frame) / 4), key=counts.__getitem__)
    labels = [name for name in names if frame[name].dtype.kind != "f"][:_MOST_COMBINED_COLUMNS]
    candidates: list[tuple[str, ...]] = [(name,) for name in names]
    candidates += [*itertools.combinations(labels, 2), *itertools.combinations(labels, 3)]
    rows_at_a_time = len(times) / times.nunique()
    most_repeats = min(_FEW_REPEATS, times.duplicated().mean() / 10)
    found: list[str] = []
    fewest = len(frame) / 4
    for candidate in candidates:
        sizes = [counts[name] for name in candidate]
        if max(sizes) >= fewest or math.prod(sizes) < 0.9 * rows_at_a_time:
            continue
        series = frame.groupby(list(candidate)).ngroup()
        if series.max() + 1 < fewest and pd.MultiIndex.from_arrays([series, times]).duplicated().mean() < most_repeats:
            found = [name for name in frame if name in candidate]
            fewest = series.max() + 1
    return found


def _guess_series(draft: Draft, table: Table, times: pd.Index, taken: list[str]) -> None:
    """Takes times that repeat for a sign of several series."""
    frame = table.frame
    if times.is_unique:
        return
    names = _series_columns(frame, times, taken)
    if names:
        series = frame.groupby(names).ngroup()
        count = series.max() + 1
        # A measurement may explain a few repeats by chance, but its values do not stand in one block each.
        if times.duplicated().mean() > _MANY_REPEATS or (series.diff() != 0).sum() == count:
            draft.guess("data.series", one_or_list(names), f"times repeat, and this tells {count:,} series apart")
    elif len(table.files) > 1 and times.duplicated().mean() > _MANY_REPEATS:
        draft.guess("data.series", FILE_COLUMN, "times repeat from file to file, so each is a series")
        frame[FILE_COLUMN] = frame.get(FILE_COLUMN, frame.index // LINES_PER_FILE)


def _guess_time(draft: Draft, table: Table, targets: list[str]) -> list[str]:
    """Returns the columns that order the rows."""
    if draft.value("data.time") is not None:
        return draft.columns("data.time")
    series = draft.id_columns
    time = find_time_columns(table, [*targets, *series], series)
    if not time and not series:  # a counter that restarts for each series shows itself only once they are known
        counters = time_counters(table, targets)
        for name in counters:
            trial = copy.deepcopy(draft)
            _guess_series(trial, table, pd.Index(table.frame[name]), [*counters, *targets])
            series = trial.id_columns
            time = find_time_columns(table, [*targets, *series], series)
            if time:
                break
    elif not time:
        time = _counter_column(table, series, targets)
    if time:
        draft.guess("data.time", one_or_list(time), "it orders the rows")
    else:
        note_possible_times(table, [*targets, *draft.id_columns], draft.id_columns)
        draft.guess("data.time", [], "no column holds times, so rows are taken in the file's order")
    return time


def guess_order(draft: Draft, table: Table, targets: list[str]) -> Panel:
    """Guesses the columns of the time and the series, and returns the table in their order."""
    time = _guess_time(draft, table, targets)
    if time:
        with held_notes():
            times, _ = read_times(table, time, draft.value("data.time_format"))
        if not draft.id_columns:
            _guess_series(draft, table, times, [*time, *targets])
        ids = [table.column(name, "data.series") for name in draft.id_columns]
        repeated = pd.MultiIndex.from_arrays([*ids, times]).duplicated()
        if 0 < repeated.mean() < _FEW_REPEATS:
            draft.guess("data.duplicates", "all", f"{repeated.sum():,} times repeat; rows that differ are all kept")
    ordering = Ordering(
        time=time,
        series=draft.id_columns,
        time_format=draft.value("data.time_format"),
        duplicates=draft.value("data.duplicates") or "error",
    )
    return order_rows(table, ordering)


def _with_rules(draft: Draft, table: Table) -> Table:
    """Returns a table that reads its cells as the draft says."""
    keys = {key: draft.value(f"data.{key}") for key in ("missing", "replace") if draft.value(f"data.{key}")}
    options = TableOptions.model_validate({"type": "table", "targets": ["?"], **keys})
    return dataclasses.replace(table, rules={name: options.cell_rules(None, name) for name in table.frame})


def _bounds(table: Table, name: str) -> dict[str, float]:
    """Gives a number for each cell like `<1` or `>500`, in a column whose other cells are numbers.

    A value under a limit of detection is taken as half that limit, and one over a limit as the limit.
    """
    if table.frame[name].dtype.kind != "O":
        return {}
    numerals = table.numerals(name)
    texts = table.frame[name][~numerals.numbers & ~numerals.gaps].astype(TEXT).str.strip().drop_duplicates()
    parts = texts.str.extract(r"^([<>≤≥])=?(.+)$")
    if parts[0].isna().any() or not numerals.numbers.any():
        return {}
    limits = Numerals.of(cells_of(parts[1]), [])
    values = limits.values(numerals.evident_decimal() or limits.evident_decimal() or table.decimal).astype(float)
    if not np.isfinite(values).all():
        return {}
    halved = parts[0].isin(["<", "≤"]).to_numpy() & (values > 0)
    return dict(zip(texts, np.where(halved, values / 2, values).tolist(), strict=True))


def _guess_cells(draft: Draft, panel: Panel, train: RowMask, names: list[str]) -> TrainingSample:
    """Guesses which cells stand for a number or mark a gap, and returns a sample that reads them so."""
    bounds = {name: cells for name in names if (cells := _bounds(panel.table, name))}
    if bounds:
        draft.guess(
            "data.replace", bounds, "a value under a limit is taken as half of it, and one over it as the limit"
        )
    panel = dataclasses.replace(panel, table=_with_rules(draft, panel.table))
    sample = TrainingSample.of(panel, train)
    numeric = [name for name in names if sample.table.frame[name].dtype.kind in "fiu" or name in bounds]
    markers = sample.suspected_markers(numeric)
    if markers:
        draft.guess("data.missing", markers, "it stands far from all other values, so it is taken to mark a gap")
    return TrainingSample.of(dataclasses.replace(panel, table=_with_rules(draft, panel.table)), train)


def _holds_only_0_and_1(table: Table, name: str) -> bool:
    if table.numeric_share(name) < 0.5:
        return False
    values = table.numbers(name, "data.targets")
    return bool(np.isin(values[~np.isnan(values)], (0, 1)).all())


def _likeliest_task(panel: Panel, targets: list[str]) -> tuple[str, str]:
    """Returns the name of the task that suits the first target, and the reason."""
    table = panel.table
    name = targets[0]
    if table.numeric_share(name) < 0.5 or table.frame[name].dtype.kind == "b":
        return "classification", f"{name!r} holds labels, not numbers"
    if len(targets) > 1 and all(_holds_only_0_and_1(table, target) for target in targets):
        return "classification", "every target is 0 or 1"
    values = table.numbers(name, "data.targets")
    distinct = np.unique(values[~np.isnan(values)])
    max_classes = 50 if any(word in folded(name) for word in _LABEL_WORDS) else 2
    if len(targets) == 1 and 2 <= len(distinct) <= max_classes and (distinct % 1 == 0).all():
        return "classification", f"{name!r} has only {len(distinct)} values"
    if panel.series_count > 1 and pd.Series(values).groupby(panel.series_numbers()).nunique().max() <= 1:
        return "regression", f"each series has one value of {name!r}"
    return "forecast", "the target is a number; to estimate it from other columns, use regression"


def _guess_window(draft: Draft, panel: Panel) -> None:
    """Guesses the window of a task whose targets lie inside it."""
    rows = usual_length(panel)
    window = min(USUAL_WINDOW, rows // 4, int(panel.lengths.min()))
    if draft.value("task.per_step") and not holds_out_whole_series(draft):  # all its rows must fit into each split
        window = min(window, int(held_out_share(panel) * rows) - 1)
    draft.guess("data.window", max(window, 2), "the rows that the model reads")


def _guess_embeddings(draft: Draft, sample: TrainingSample, names: list[str]) -> None:
    """Embeds the categories that have too many values for a feature each, if those recur often enough to be learnt."""
    categories = draft.columns("data.categories")
    known_ahead = draft.columns("data.future_inputs")
    sizes = {}
    for name in dict.fromkeys([*names, *categories, *draft.columns("data.static")]):
        if name in known_ahead or name not in sample.table.frame:
            continue
        is_number = sample.table.numeric_share(name) >= 0.5 and name not in draft.id_columns
        if is_number and name not in categories:
            continue
        codes, _, present = sample.table.categories(name)
        levels = len(np.unique(codes[present]))
        if levels > _MOST_ONE_HOT_LEVELS and present.sum() >= _ROWS_FOR_A_LEVEL * levels:
            sizes[name] = min(round(2 * levels**0.25) * 2, 32)
    if sizes:
        draft.guess("data.embed", sizes, "these categories have too many values for one feature each")


def guess_table(draft: Draft, panel: Panel, targets: list[str]) -> None:
    """Guesses the marks for gaps, the task, the split and the window of a table that `guess_order` has ordered."""
    if panel.lengths.max() < _MIN_ROWS:
        raise DataError(
            f"{panel.table.origin}: a series needs {_MIN_ROWS} rows to learn from, but has {panel.lengths.max()}."
        )
    train = panel.positions() < np.repeat(LEAST_TRAINING_SHARE * panel.lengths, panel.lengths)
    keys = [*draft.columns("data.time"), *draft.id_columns]
    free = [name for name in panel.table.frame if name not in keys]
    sample = _guess_cells(draft, panel, train, free)
    panel = sample.panel

    task, reason = _likeliest_task(panel, targets)
    draft.guess("task.type", task, reason)
    if len(targets) > 1 and draft.target_layout is TargetLayout.LABELS:
        draft.guess("task.multi_label", True, "there are several columns of labels")
    not_inputs = [*draft.columns("data.sample_weight"), *draft.columns("data.group")]
    inputs = [name for name in free if name not in not_inputs and not sample.why_useless(name)]
    if draft.target_layout is TargetLayout.FUTURE:
        guess_forecast(draft, panel, train, targets, inputs)
    else:
        if draft.target_layout is TargetLayout.LABELS:
            guess_group(draft, panel, targets, free)
        guess_split(draft, panel)
        _guess_window(draft, panel)
    read = inputs if draft.value("data.inputs") is None else draft.columns("data.inputs")
    _guess_embeddings(draft, sample, [name for name in read if name not in (*targets, draft.value("data.group"))])
