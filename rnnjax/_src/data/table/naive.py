"""Prepares what a forecast's seasonal baselines and its MASE need of each series' whole history."""

import numpy as np
from jaxtyping import Float

from rnnjax._src.data.schema import Schema
from rnnjax._src.data.table.panel import Panel, RowMask


def _earlier(values: Float[np.ndarray, " rows"], panel: Panel, steps: int) -> Float[np.ndarray, " rows"]:
    """Returns the value so many rows before in the same series, or NaN."""
    return np.where(panel.positions() >= steps, np.roll(values, steps), np.nan)


def seasons_ago(
    values: Float[np.ndarray, "rows columns"], targets: tuple[int, ...], panel: Panel, seasons: tuple[int, ...]
) -> Float[np.ndarray, "rows seasons*targets"]:
    """Returns the columns `targets` of the encoded values as of one season before, for each season."""
    return np.stack([_earlier(values[:, column], panel, season) for season in seasons for column in targets], axis=1)


def window_means(
    values: Float[np.ndarray, "rows targets"], panel: Panel, window: int
) -> Float[np.ndarray, "rows targets"]:
    """Returns the mean of the `window` rows that end at each row, or of as many as its series has by then."""
    sums = np.concatenate([np.zeros_like(values[:1]), np.cumsum(values, axis=0, dtype=np.float64)])
    stops = np.arange(panel.row_count) + 1
    counts = np.minimum(panel.positions() + 1, window)
    return ((sums[stops] - sums[stops - counts]) / counts[:, None]).astype(np.float32)


def naive_errors(
    panel: Panel, schema: Schema, train: RowMask, season: int, powers: tuple[int, ...]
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
        for steps, rows in ((season, train), (season, True), (1, True)):
            lacking = means[:, 0, target] == 0
            if not lacking.any():
                break
            with np.errstate(over="ignore", invalid="ignore"):
                errors = np.abs(values - _earlier(values, panel, steps))
                counted = rows & np.isfinite(errors)
                errors[~counted] = 0
                counts = np.maximum(np.add.reduceat(counted, first_rows), 1)
                for place, power in enumerate(powers):
                    mean = (np.add.reduceat(errors**power, first_rows) / counts) ** (1 / power)
                    means[lacking, place, target] = mean[lacking]
    return np.repeat(means.reshape(panel.series_count, -1), panel.lengths, axis=0)
