"""Guesses how to split a table: in time, by whole series, or by whole subjects."""

import re

import numpy as np
import pandas as pd

from rnnjax._src.cli.init.draft import Draft
from rnnjax._src.data.readers.grid import folded
from rnnjax._src.data.table.panel import Panel

LEAST_TRAINING_SHARE = 0.6  # a guessed split trains on less only to make room for a long horizon
_MOST_HELD_OUT_SHARE = 0.3
_FEWEST_HELD_OUT_WHOLE = 5  # series
_MANY_SERIES = 20
_LONG_RUN = 20  # rows with one label
_FEWEST_GROUPS = 2
_SUBJECT = re.compile("subj|user|participant|patient|person|volunteer|speaker|driver|athlete|animal")


def usual_length(panel: Panel, quantile: float = 0.5) -> int:
    """Returns the median length of the series, or another quantile, leaving out those that are far shorter."""
    lengths = np.sort(panel.lengths)
    median_by_rows = lengths[np.searchsorted(np.cumsum(lengths), panel.row_count / 2)]  # long series count for more
    return int(np.quantile(lengths[3 * lengths >= median_by_rows], quantile))


def holds_out_whole_series(draft: Draft) -> bool:
    """Says whether no series is cut in time."""
    return draft.value("data.split_by") == "series" or draft.value("data.group") is not None


def held_out_share(panel: Panel) -> float:
    """Returns the share of validation, and that of the test: less of a longer table, and about 100,000 rows at most."""
    if usual_length(panel) < 60:
        return 0.2
    if usual_length(panel) < 2000:
        return 0.15
    if panel.row_count < 10**6:
        return 0.1
    return max(round(10**5 / panel.row_count, 3), 0.001)


def guess_split(draft: Draft, panel: Panel, horizon: int = 1) -> None:
    """Guesses the shares, each of which must hold the `horizon`, and whether they are shares of whole series."""
    group = draft.value("data.group")
    if group is not None:
        groups = panel.table.column(str(group), "data.group").nunique()
        held_out = max(round(0.15 * groups), 1)
        _guess_shares(draft, groups, held_out if groups > 2 else 0, held_out, "in groups")
        return

    rows = usual_length(panel)
    needed = float(np.ceil(100 * (horizon + 1) / rows) / 100)
    if panel.series_count >= _FEWEST_HELD_OUT_WHOLE and needed > (1 - LEAST_TRAINING_SHARE) / 2:
        draft.guess("data.split_by", "series", "the series are too short to hold out two horizons of each")
    if panel.series_count >= _MANY_SERIES and rows < 400 and not isinstance(panel.times, pd.DatetimeIndex):
        draft.guess("data.split_by", "series", "these are many short series with no common calendar")
    if holds_out_whole_series(draft):
        share = max(held_out_share(panel), float(np.ceil(100 / max(panel.series_count, 3)) / 100))
        _guess_shares(draft, 1, share, share, "whole series")
    else:
        share = max(held_out_share(panel), min(needed, _MOST_HELD_OUT_SHARE))
        _guess_shares(draft, 1, share, share, "oldest first")


def _guess_shares(draft: Draft, whole: int, validation: float, test: float, method: str) -> None:
    """Gives training the rest of the whole. A split that has a file of its own takes nothing."""
    held_out = [0 if draft.value("data.val_path") else validation, 0 if draft.value("data.test_path") else test]
    if any(held_out):
        draft.guess("data.split", [round(whole - sum(held_out), 3), *held_out], f"train, validation and test, {method}")


def training_share(draft: Draft) -> float:
    """Returns a share of each series' rows that is sure to be trained on."""
    split = draft.value("data.split")
    if holds_out_whole_series(draft):
        return 1.0
    is_fraction = isinstance(split, list) and bool(split) and isinstance(split[0], float)
    return min(split[0], LEAST_TRAINING_SHARE) if is_fraction else LEAST_TRAINING_SHARE


def _runs(values: np.ndarray) -> int:
    """Counts the stretches of equal values."""
    return int((values[1:] != values[:-1]).sum()) + 1


def _subject_column(draft: Draft, panel: Panel, labels: np.ndarray, names: list[str]) -> str | None:
    """Finds the column that says who was recorded: by its name, or else as the coarsest that has several labels each.

    Its values must each cover whole series, or in a table of one series one stretch of rows.
    """
    found = {}
    for name in [*draft.id_columns, *names]:
        column = panel.table.frame[name]
        codes, values = pd.factorize(column)
        if column.isna().any() or not _FEWEST_GROUPS <= len(values) <= panel.row_count / (2 * _LONG_RUN):
            continue
        if panel.series_count == 1:
            is_whole = _runs(codes) == len(values)
        else:
            is_whole = np.array_equal(codes, np.repeat(codes[panel.borders[:-1]], panel.lengths))
        is_named = bool(_SUBJECT.search(folded(name)))
        has_several_labels = is_whole and pd.Series(labels).groupby(codes).nunique().median() > 1
        is_id = name in draft.id_columns or (panel.series_count == 1 and len(values) > 2)
        if is_whole and (is_named or (has_several_labels and is_id)):
            found[name] = (not is_named, len(values))
    return min(found, key=found.__getitem__, default=None)


def guess_group(draft: Draft, panel: Panel, targets: list[str], names: list[str]) -> None:
    """Holds out whole subjects if labels come in long runs, where a split in time would miss some classes."""
    if draft.value("data.split_by") is not None or draft.value("data.group") is not None:
        return
    labels = panel.table.frame.groupby(targets, dropna=False).ngroup().to_numpy()
    if panel.row_count / _runs(labels) < _LONG_RUN:
        return
    subject = _subject_column(draft, panel, labels, [name for name in names if name not in targets])
    if subject is None:
        return
    is_one_label_each = pd.Series(labels).groupby(panel.table.frame[subject].to_numpy()).nunique().max() == 1
    if not (is_one_label_each and draft.id_columns == [subject]):  # those are stratified, which is better
        draft.guess("data.group", subject, "labels come in long runs, so whole subjects are held out")
