"""Finds or makes the rows that a forecast looks ahead to: their times, and the inputs that are known in advance."""

import dataclasses

import numpy as np
import pandas as pd
from jaxtyping import Int

from rnnjax._src.base.errors import DataError
from rnnjax._src.base.log import note
from rnnjax._src.base.wording import plural
from rnnjax._src.data.schema import Schema, Timetable
from rnnjax._src.data.table.calendar import as_numbers, find_frequency, months_in
from rnnjax._src.data.table.covariates import with_calendar
from rnnjax._src.data.table.panel import Panel
from rnnjax._src.data.table.timetable import fit_timetable, following

_COMPARED_ROWS = 200_000  # of all series together
_MOST_TIMETABLES = 40
_FEW_ROWS = 10  # which cannot show a frequency


def history_lengths(panel: Panel, targets: list[str], horizon: int, needs_rows: bool) -> Int[np.ndarray, " series"]:
    """Counts each series' rows up to its last target. If the model `needs_rows`, `horizon` more must follow."""
    table = panel.table
    measured = [name for name in targets if name in table.frame]
    history = np.maximum(panel.lengths - horizon * needs_rows, 0)
    if measured:
        present = np.any([table.labels(name, "data.inputs").present for name in measured], axis=0)
        history = np.maximum.reduceat(np.where(present, panel.positions() + 1, 0), panel.borders[:-1])
    if not needs_rows:
        history = np.where(history > 0, history, panel.lengths)  # a model may forecast from other columns alone
    rows_ahead = panel.lengths - history
    if needs_rows and (rows_ahead < horizon).any():
        series = (rows_ahead < horizon).argmax()
        raise DataError(
            f"{table.locate(panel.borders[series + 1] - 1)}: the model reads data.future_inputs for {horizon} rows "
            f"ahead, but {rows_ahead[series]} follow the last target. Add rows with the time and those inputs, and "
            "leave their targets empty."
        )
    if not needs_rows and rows_ahead.any():
        rows = plural(int(rows_ahead.sum()), "row")
        note(f"{table.origin}: the forecast starts after the last target, ahead of the {rows} without one.")
    return history


def _trained_timetable(panel: Panel, schema: Schema) -> Timetable | None:
    """Returns the timetable of training, and notes if these rows are spaced otherwise."""
    times = panel.longest_times()
    trained = schema.frequency
    found = find_frequency(times)
    if not trained or not isinstance(times, pd.DatetimeIndex):
        return None
    if len(times) > _FEW_ROWS and found and (months_in(found) or found) != (months_in(trained) or trained):
        note(f"{panel.table.origin}: these rows are spaced {found}, but the model was trained on {trained}.")
    if schema.timetable is None and len(times) <= _FEW_ROWS:  # a run may have stored only its frequency
        step = pd.DateOffset(months=months_in(trained)) if trained.endswith("months") else trained
        return fit_timetable(pd.date_range(end=times[-1], periods=20, freq=step, unit="us"))
    return schema.timetable


def continue_series(panel: Panel, trained: Timetable | None, steps: int) -> pd.Index:
    """Returns the `steps` times that follow each series, one series after another.

    Each goes on by what best predicts its latest rows: the `trained` timetable, that of a long series, or else its own
    usual step.
    """
    ticks = as_numbers(panel.times)
    last_rows = panel.borders[1:] - 1
    all_series = panel.series_numbers()
    rows_to_end = last_rows[all_series] - np.arange(panel.row_count)
    rows = np.flatnonzero((rows_to_end > 0) & (rows_to_end <= max(_COMPARED_ROWS // panel.series_count, 30)))
    rows = rows[ticks[rows + 1] > ticks[rows]]
    series = all_series[rows]
    gaps = ticks[rows + 1] - ticks[rows]

    def count_by_series(counted: np.ndarray) -> np.ndarray:
        return np.bincount(series, counted, panel.series_count)

    usual = pd.Series(gaps).groupby(series).quantile(0.5, interpolation="lower")
    default = usual.iloc[0] if len(usual) else 1
    if isinstance(panel.times, pd.DatetimeIndex) and not len(usual):
        default = pd.Timedelta(days=1) // pd.Timedelta(1, panel.times.unit)
    step = usual.reindex(range(panel.series_count), fill_value=default).to_numpy(ticks.dtype)
    future = ticks[last_rows, None] + step[:, None] * np.arange(1, steps + 1)
    misses = count_by_series(gaps != step[series]) + 0.5  # a timetable wins a tie
    strays = count_by_series(np.abs(gaps - step[series]) > 0.02 * step[series])

    untried = np.full(panel.series_count, panel.times.dtype.kind == "M" and panel.times.unit == "us")
    for attempt in range(_MOST_TIMETABLES):
        if not untried.any():
            break
        timetable = trained
        if attempt:
            longest = np.where(untried, panel.lengths, 0).argmax()
            timetable = fit_timetable(panel.times[panel.borders[longest] : panel.borders[longest + 1]])
            untried[longest] = False
        if timetable is None:
            continue
        missed = count_by_series(following(timetable, panel.times[rows], 1)[:, 0] != ticks[rows + 1])
        head_start = int(timetable is trained)  # a holiday among a few rows does not overturn the training's pattern
        better = missed - head_start < misses
        misses[better] = missed[better] - head_start
        strays[better] = missed[better] - head_start
        future[better] = following(timetable, panel.times[last_rows[better]], steps)
        untried &= misses > 0

    irregular = np.flatnonzero(strays > 0.4 * count_by_series(gaps > 0))
    if len(irregular):
        note(
            f"{panel.table.locate(last_rows[irregular[0]])}: the times up to here follow no clear pattern, so those "
            "of the forecast are a guess. To set them, add rows with the times and leave their targets empty."
        )
    return pd.Index(future.ravel(), dtype=panel.times.dtype if panel.times.dtype.kind in "Mm" else None)


def times_at(panel: Panel, schema: Schema, series: Int[np.ndarray, " n"], positions: Int[np.ndarray, " n"]) -> pd.Index:
    """Returns the times at these positions in these series, which may lie up to a horizon past their ends."""
    rows = panel.borders[series] + positions
    past_end = rows - panel.borders[series + 1]
    if (past_end < 0).all():
        return panel.times[rows]
    horizon = schema.horizon or 0
    times = panel.times.append(continue_series(panel, _trained_timetable(panel, schema), horizon))
    return times[np.where(past_end < 0, rows, panel.row_count + series * horizon + past_end)]


def with_future_rows(
    panel: Panel, schema: Schema, future_inputs: list[str], history: Int[np.ndarray, " series"]
) -> Panel:
    """Returns the first `history` rows of each series, and `horizon` more.

    Those repeat the last row of the history, but for the time, the calendar and the `future_inputs`.
    """
    extended = dataclasses.replace(panel, borders=np.r_[0, np.cumsum(history + (schema.horizon or 0))])
    series = extended.series_numbers()
    positions = extended.positions()
    rows = panel.borders[series] + positions
    times = times_at(panel, schema, series, positions)
    breaks = np.flatnonzero(np.isin(rows, panel.breaks) & (positions < history[series]))

    known = {name: panel.table.column(name, "data.future_inputs").array.take(rows) for name in future_inputs}
    last_of_history = panel.borders[series] + np.maximum(history[series] - 1, 0)
    table = dataclasses.replace(panel.table, frame=panel.table.frame.take(np.minimum(rows, last_of_history)))
    extended = dataclasses.replace(extended, table=table, times=times, breaks=breaks)
    return with_calendar(extended.with_columns(known), schema.calendar)
