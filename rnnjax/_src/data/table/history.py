"""Holds a table with its targets, so that a trained model can predict from any of its rows and be checked."""

import dataclasses

import numpy as np
import pandas as pd
from jaxtyping import Float, Int

from rnnjax._src.data.preprocessing import in_series_units
from rnnjax._src.data.schema import Schema, TargetSpec
from rnnjax._src.data.table.covariates import calendar_columns
from rnnjax._src.data.table.naive import NO_ROW, rows_before
from rnnjax._src.data.table.options import TableOptions
from rnnjax._src.data.table.panel import Panel, RowMask
from rnnjax._src.data.table.preparation import split_rows_of
from rnnjax._src.data.table.reading import ReadRows, read_new_data
from rnnjax._src.data.table.windows import EncodedTable

Origins = Int[np.ndarray, " origins"]  # for each prediction, the last row that the model reads
TargetRows = Int[np.ndarray, "origins steps"]


class History:
    """Encodes a panel as in training, and knows which rows each prediction is about.

    Attributes:
        panel: the rows.
        encoded: makes the examples.
        steps: the rows that one prediction is about: the horizon, or for a regression 1.
    """

    def __init__(
        self, options: TableOptions, schema: Schema, target_spec: TargetSpec, panel: Panel, train: RowMask | None = None
    ) -> None:
        self.panel = panel
        if train is None:
            train = np.zeros(panel.row_count, bool)
        self.encoded = EncodedTable(options, schema, target_spec, panel, train)
        self.steps = schema.horizon or 1
        self._schema = schema
        self._non_negative = target_spec.non_negative
        self._ahead = np.arange(1, self.steps + 1) if schema.horizon else np.zeros(1, int)
        self._series = panel.series_numbers()

    def series_of(self, rows: np.ndarray) -> np.ndarray:
        """Returns the number of each row's series."""
        return self._series[rows]

    def target_rows(self, origins: Origins) -> TargetRows:
        """Returns the rows that are predicted from each origin."""
        return origins[:, None] + self._ahead

    def origins(self, inside: RowMask | None = None) -> Origins:
        """Returns all origins, or those whose targets lie `inside`."""
        origins = self.encoded.origins()
        if inside is None:
            return origins
        return origins[inside[origins + self._ahead[0]] & inside[origins + self._ahead[-1]]]

    def rows_to_end(self, rows: np.ndarray) -> np.ndarray:
        """Counts the rows after each of these, up to the last of its series that has a target."""
        known = np.where(self.encoded.arrays["observed"].any(1), np.arange(self.panel.row_count), -1)
        return np.maximum.reduceat(known, self.panel.borders[:-1])[self._series[rows]] - rows

    def rounds(self, origins: Origins, stride: int) -> Int[np.ndarray, " origins"]:
        """Returns each origin's round of a backtest, or -1 if it is in none.

        A series' latest origin is in round 0, the one `stride` rows before it in round 1, and so on.
        """
        rounds, rest = np.divmod(self.rows_to_end(origins + self._ahead[-1]), stride)
        return np.where((rest == 0) & (rounds >= 0), rounds, -1)

    def before_round(self, number: int, stride: int) -> ReadRows:
        """Returns the rows that come before the targets of that round."""
        return self.rows(self.rows_to_end(np.arange(self.panel.row_count)) >= number * stride + self.steps)

    def rows(self, kept: RowMask) -> ReadRows:
        """Returns these rows as a source of data, without the columns of the calendar that reading added."""
        panel = self.panel.only(kept)
        added = list(calendar_columns(self._schema.calendar, panel.times[:1]))
        table = dataclasses.replace(panel.table, frame=panel.table.frame.drop(columns=added))
        return ReadRows(dataclasses.replace(panel, table=table), self._schema.time_columns)

    def truth(self, rows: np.ndarray) -> Float[np.ndarray, "... targets"]:
        """Returns the targets of these rows in original units, with NaN for gaps."""
        return np.stack([self.panel.table.numbers(name, "data.targets")[rows] for name in self._schema.targets], -1)

    def naive_error(self, origins: Origins) -> Float[np.ndarray, "origins targets"]:
        """Returns what MASE divides by, in original units, or NaN for a series that never changes."""
        targets = len(self._schema.targets)
        if not self._schema.horizon or self._schema.target_scaler is None:
            return np.ones((len(origins), targets))
        errors = self.encoded.arrays["naive_error"][origins, :targets] * self._schema.target_scaler.std
        return np.where(errors > 0, errors, np.nan)

    def naive_error_so_far(self, origins: Origins) -> Float[np.ndarray, "origins targets"]:
        """Returns the mean error of the naive forecast up to each origin, in original units, or else 1."""
        if not self._schema.horizon:
            return np.ones((len(origins), len(self._schema.targets)))
        truth = self.truth(np.arange(self.panel.row_count))
        season_before = self.encoded.season_before
        before = np.where(season_before == NO_ROW, rows_before(self.panel, 1), season_before)
        errors = pd.DataFrame(np.where(before[:, None] == NO_ROW, np.nan, np.abs(truth - truth[before])))
        totals = errors.fillna(0).groupby(self._series).cumsum().to_numpy()[origins]
        counts = errors.notna().groupby(self._series).cumsum().to_numpy()[origins]
        return np.where(totals > 0, totals / np.maximum(counts, 1), 1)

    def in_original_units(
        self, decoded: Float[np.ndarray, "origins steps columns"], origins: Origins
    ) -> Float[np.ndarray, "origins steps columns"]:
        """Undoes each series' own scale, if it has one."""
        arrays = self.encoded.arrays
        if "spread" not in arrays:
            return decoded
        rows = self.target_rows(origins).ravel()
        level, spread = (arrays[name][rows, None].astype(np.float64) for name in ("level", "spread"))
        by_row = decoded.reshape(len(rows), 1, decoded.shape[2])
        return in_series_units(by_row, level, spread, self._non_negative).reshape(decoded.shape)

    def times(self, rows: np.ndarray) -> pd.Index:
        """Returns the times of these rows, in the zone that they came in."""
        times = self.panel.times[rows]
        return times if self.panel.given_zone is None else times.tz_convert(self.panel.given_zone)

    def ticks(self) -> np.ndarray:
        """Returns each row's time as a number that means the same in any table."""
        times = self.panel.times
        return times.as_unit("us").asi8 if times.dtype.kind in "Mm" else times.to_numpy()


def own_histories(
    options: TableOptions, schema: Schema, target_spec: TargetSpec, given: object
) -> dict[str, tuple[History, RowMask]]:
    """Reads a run's own data again, and returns for each split its table and its rows there."""
    sources = options.sources(given)
    panels = {split: read_new_data(options, schema, source) for split, source in sources.items()}
    split_rows = split_rows_of(options, target_spec, panels["train"], options.shares(sources))
    shared = History(options, schema, target_spec, panels.pop("train"), split_rows["train"])
    histories = {split: (shared, rows) for split, rows in split_rows.items()}
    for split, panel in panels.items():
        histories[split] = (History(options, schema, target_spec, panel), np.ones(panel.row_count, bool))
    return histories
