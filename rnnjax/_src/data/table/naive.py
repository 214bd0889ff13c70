"""Prepares what a forecast's seasonal baselines and its MASE need of each series' whole history."""

import numpy as np
from jaxtyping import Float, Int

from rnnjax._src.data.schema import Schema
from rnnjax._src.data.table.panel import Panel, RowMask

Rows = Int[np.ndarray, " rows"]
NO_ROW = -1


def rows_before(panel: Panel, season: int, slots: Rows | None = None) -> Rows:
    """Returns the latest earlier row of the same series at the same place in the season, or `NO_ROW`.

    That place goes by the `slots` of `time_slots`, or without them by counting rows.
    """
    if slots is None:
        return np.where(panel.positions() >= season, np.arange(panel.row_count) - season, NO_ROW)
    places = panel.series_numbers() * season + slots % season
    order = np.argsort(places, kind="stable")
    before = np.full(panel.row_count, NO_ROW)
    before[order[1:]] = np.where(np.diff(places[order]) == 0, order[:-1], NO_ROW)
    return before


def values_at(values: Float[np.ndarray, " rows"], rows: Rows) -> Float[np.ndarray, " rows"]:
    """Returns the values of these rows, with NaN for `NO_ROW`."""
    return np.where(rows == NO_ROW, np.nan, values[rows])


def window_means(
    values: Float[np.ndarray, "rows targets"], panel: Panel, window: int
) -> Float[np.ndarray, "rows targets"]:
    """Returns the mean of the `window` rows that end at each row, or of as many as its series has by then."""
    sums = np.concatenate([np.zeros_like(values[:1]), np.cumsum(values, axis=0, dtype=np.float64)])
    stops = np.arange(panel.row_count) + 1
    counts = np.minimum(panel.positions() + 1, window)
    return ((sums[stops] - sums[stops - counts]) / counts[:, None]).astype(np.float32)


def naive_errors(
    panel: Panel, schema: Schema, train: RowMask, season_before: Rows, powers: tuple[int, ...]
) -> Float[np.ndarray, "rows powers*targets"]:
    """Returns for each row the mean error with which its series' training rows repeat the season before.

    A series whose training rows give no error goes by all its rows, and then by its changes from row to row. If it
    never changes, its error is 0. With the power 2, the mean is the root of the mean square.
    """
    assert schema.target_scaler is not None
    first_rows = panel.borders[:-1]
    means = np.zeros((panel.series_count, len(powers), len(schema.targets)), np.float32)
    for target, (name, std) in enumerate(zip(schema.targets, schema.target_scaler.std, strict=True)):
        values = panel.table.numbers(name, "data.targets") / std
        for before, rows in ((season_before, train), (season_before, True), (None, True)):
            lacking = means[:, 0, target] == 0
            if not lacking.any():
                break
            with np.errstate(over="ignore", invalid="ignore"):
                errors = np.abs(values - values_at(values, rows_before(panel, 1) if before is None else before))
                counted = rows & np.isfinite(errors)
                errors[~counted] = 0
                counts = np.maximum(np.add.reduceat(counted, first_rows), 1)
                for place, power in enumerate(powers):
                    mean = (np.add.reduceat(errors**power, first_rows) / counts) ** (1 / power)
                    means[lacking, place, target] = mean[lacking]
    return np.repeat(means.reshape(panel.series_count, -1), panel.lengths, axis=0)
