"""Gives each series a scale of its own, so that large and small ones weigh alike.

A series that is new, or whose training rows say nothing of its size, is scaled by its values from where they begin.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from rnnjax._src.base.log import note
from rnnjax._src.base.wording import list_some
from rnnjax._src.data.preprocessing import describe_far, is_far
from rnnjax._src.data.schema import Scaler, Schema
from rnnjax._src.data.table.panel import Panel, RowMask

_UNKNOWN = 0.0  # the deviation that is stored where a series' training rows give no scale
_FEWEST_VALUES = 5  # a series with fewer in training gets no scale from them, unless it has no more rows


class SeriesScales(NamedTuple):
    """Holds each series' scale in each of `Schema.series_columns`.

    Attributes:
        mean: the mean.
        std: the standard deviation.
        start: the first row to which they apply. The rows before it are flat or empty, and have a z-score of 0.
        stop: the row after those that set them, which are therefore not scored. It is 0 if they come from training.
    """

    mean: Float[np.ndarray, "series columns"]
    std: Float[np.ndarray, "series columns"]
    start: Int[np.ndarray, "series columns"]
    stop: Int[np.ndarray, "series columns"]


class _Column:
    """Holds one column of a panel, with NaN in the rows that do not count, and reduces it series by series."""

    def __init__(self, panel: Panel, name: str, chosen: RowMask) -> None:
        self.values = np.where(chosen, panel.table.numbers(name, "data.inputs"), np.nan)
        self.present = ~np.isnan(self.values)
        self.series = panel.series_numbers()
        self.positions = panel.positions()
        self.first_rows = panel.borders[:-1]
        self._lengths = panel.lengths

    def count(self, rows: RowMask | bool = True) -> Int[np.ndarray, " series"]:
        return np.add.reduceat(rows & self.present, self.first_rows)

    def moments(self, rows: RowMask | bool = True) -> tuple[Float[np.ndarray, " series"], Float[np.ndarray, " series"]]:
        """Returns each series' mean and deviation in these rows. The deviation is `_UNKNOWN` where nothing varies."""
        rows = rows & self.present
        count = np.maximum(self.count(rows), 1)
        mean = np.add.reduceat(np.where(rows, self.values / count[self.series], 0), self.first_rows)
        distances = np.where(rows, np.abs(self.values - mean[self.series]), 0)
        std = np.hypot.reduceat(distances, self.first_rows) / np.sqrt(count)  # a square could overflow
        return mean, np.where(std > 1e-11 * np.abs(mean), std, _UNKNOWN)

    def _first(self, rows: RowMask) -> Int[np.ndarray, " series"]:
        """Returns the position of each series' first chosen row, or its length if it has none."""
        return np.minimum.reduceat(np.where(rows, self.positions, self._lengths[self.series]), self.first_rows)

    def start(self, window: int) -> Int[np.ndarray, " series"]:
        """Finds where each series begins: after its leading gaps, and after a flat stretch of `window` values."""
        first = self._first(self.present)
        level = np.append(self.values, np.nan)[self.first_rows + first]
        change = self._first(self.present & (self.values != level[self.series]))
        begins_flat = (self.count(self.positions < change[self.series]) >= window) & (change < self._lengths)
        return np.where(begins_flat, change, first)


def _launches_late(column: _Column, window: int) -> Bool[np.ndarray, " series"]:
    """Finds the series that are flat in most rows and then jump, so that the flat rows would set their scale."""
    begun = column.positions >= column.start(window)[column.series]
    mean_before, _ = column.moments(~begun)
    mean_after, std_after = column.moments(begun)
    jumps = np.abs(mean_after - mean_before) > 3 * std_after
    return jumps & (2 * column.count(begun) < column.count())


def fit_series_scalers(
    panel: Panel, names: list[str], targets: list[str], train: RowMask, window: int
) -> dict[str, Scaler]:
    """Fits a scaler of these columns to the training rows of each series that has any."""
    trained_rows = np.bincount(panel.series_numbers()[train], minlength=panel.series_count)
    mean, std, low, high = np.zeros((4, panel.series_count, len(names)))
    for index, name in enumerate(names):
        column = _Column(panel, name, train)
        mean[:, index], std[:, index] = column.moments()
        starts_late = column.count() < np.minimum(trained_rows, _FEWEST_VALUES)
        if name in targets:
            starts_late |= _launches_late(column, window)
        std[starts_late, index] = _UNKNOWN
        low[:, index] = np.nan_to_num(np.fmin.reduceat(column.values, column.first_rows))
        high[:, index] = np.nan_to_num(np.fmax.reduceat(column.values, column.first_rows))
    fields = zip(panel.series_keys(), mean.tolist(), std.tolist(), low.tolist(), high.tolist(), strict=True)
    scalers = {key: Scaler(mean=means, std=stds, low=lows, high=highs) for key, means, stds, lows, highs in fields}
    return {key: scaler for (key, scaler), rows in zip(scalers.items(), trained_rows, strict=True) if rows}


def series_scales(panel: Panel, schema: Schema, history: RowMask, window: int, scoring: bool) -> SeriesScales:
    """Returns each series' scale from training, or for a series without one, from the rows of its `history`.

    For `scoring`, only the first `window` of those rows set the scale, so that later ones can be scored fairly.
    """
    keys = np.array(panel.series_keys(), object)
    columns = len(schema.series_columns)
    unknown = Scaler(mean=[0.0] * columns, std=[_UNKNOWN] * columns)
    scalers = [schema.series_scalers.get(key, unknown) for key in keys]
    mean = np.array([scaler.mean for scaler in scalers])
    std = np.array([scaler.std for scaler in scalers])
    if not schema.knows_ranges:  # the first release stored a deviation of 1 where a target had none
        of_targets = std[:, : len(schema.targets)]
        of_targets[of_targets == 1] = _UNKNOWN
    scales = SeriesScales(mean=mean, std=std, start=np.zeros(std.shape, int), stop=np.zeros(std.shape, int))

    is_new = np.array([scaler is unknown for scaler in scalers])
    origin = panel.table.origin
    if is_new.any():
        note(f"{origin}: the series {list_some(keys[is_new].tolist())} are new and are scaled by their own past.")
    for index in np.flatnonzero((std == _UNKNOWN).any(0)):
        name = schema.series_columns[index]
        unfitted = std[:, index] == _UNKNOWN
        column = _Column(panel, name, history)
        start = np.where(unfitted, column.start(window), 0)
        since_start = column.positions - start[column.series]
        own_mean, own_std = column.moments((since_start >= 0) & ((since_start < window) | (not scoring)))
        own_std = np.where(own_std == _UNKNOWN, column.moments()[1], own_std)
        # A series that is flat throughout gets a small deviation, so that its forecast stays near its level.
        least = min([1.0, *(scaler.std[index] or 1.0 for scaler in schema.series_scalers.values())])
        scales.start[:, index] = start
        scales.stop[unfitted, index] = start[unfitted] + window
        mean[unfitted, index] = own_mean[unfitted]
        std[unfitted, index] = np.where(own_std == _UNKNOWN, least, own_std)[unfitted]
        if (unfitted & ~is_new).any():
            note(
                f"{origin}: column {name!r} of the series {list_some(keys[unfitted & ~is_new].tolist())} is constant "
                "in training or starts late, so it is scaled by its own values from where they begin."
            )
    return scales


def far_in_series(panel: Panel, schema: Schema, scales: SeriesScales, name: str) -> dict[str, str]:
    """Describes, as `Standardiser.far` does, the first value that lies far outside its series' range in training."""
    index = schema.series_columns.index(name)
    column = _Column(panel, name, scales.stop[panel.series_numbers(), index] == 0)
    extremes = [reduce.reduceat(column.values, column.first_rows).tolist() for reduce in (np.fmin, np.fmax)]
    for key, *values in zip(panel.series_keys(), *extremes, strict=True):
        scaler = schema.series_scalers.get(key)
        if scaler is not None and scaler.low:
            low, high = scaler.low[index], scaler.high[index]
            for value in values:  # among many short series, some leave a narrower margin by chance
                if is_far(value, low, high, widths=4):
                    return {name: f"of the series {key!r} {describe_far(value, low, high)}"}
    return {}
