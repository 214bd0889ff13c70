"""Chooses the windows of new data to predict, and turns their predictions into arrays or dated rows."""

import dataclasses

import numpy as np
import pandas as pd
from jaxtyping import Bool, Int, Shaped

from rnnjax._src.base.errors import DataError
from rnnjax._src.base.log import note
from rnnjax._src.data.batching.examples import Examples
from rnnjax._src.data.preprocessing import in_series_units, window_steps
from rnnjax._src.data.readers.arrays import as_inputs, read_arrays
from rnnjax._src.data.readers.files import is_frame, is_path
from rnnjax._src.data.readers.table import read_table
from rnnjax._src.data.schema import Schema, TargetSpec
from rnnjax._src.data.source import Predictions, prediction_frame
from rnnjax._src.data.table.features import encode, fits_in_an_array
from rnnjax._src.data.table.future_rows import history_lengths, times_at, with_future_rows
from rnnjax._src.data.table.layout import WindowLayout
from rnnjax._src.data.table.options import TableOptions
from rnnjax._src.data.table.panel import Panel
from rnnjax._src.data.table.reading import ReadRows, read_new_data, request_of
from rnnjax._src.data.table.scales import series_scales
from rnnjax._src.data.table.streams import as_streams
from rnnjax._src.data.table.windows import window_layout


class TableQuery:
    """Finds what to predict in new data: a forecast from the end of each series, or else a value for every window.

    Attributes:
        examples: the windows, or the chunks of streams, to predict.
        names: the names of the predicted columns.
        panel: the rows that were read.
        from_array: whether they came as an array of ready-made windows.
        long_enough: whether each series has rows enough for a prediction.
        window: the rows that a prediction needs.
        ends: for each prediction, the row after the last that it read.
        scales: each series' own scale, if it has one.
        stream_steps: with `carry`, each row's place among the steps of all chunks.
    """

    def __init__(
        self, options: TableOptions, schema: Schema, target_spec: TargetSpec, source: object, names: list[str]
    ) -> None:
        self.options = options
        self.schema = schema
        self.target_spec = target_spec
        self.names = names
        self.window = 1 if options.carry else options.window
        self.from_array = not (is_path(source) or is_frame(source) or isinstance(source, ReadRows))
        read = _panel_from_array if self.from_array else read_new_data
        panel = read(options, schema, source)

        history = panel.lengths
        if schema.horizon and not self.from_array:
            history = history_lengths(panel, options.targets, schema.horizon, needs_rows=bool(options.future_inputs))
        self.long_enough = _find_long_enough(panel, history, 1 if schema.horizon else self.window)
        self.scales = None
        if schema.series_columns:
            is_history = panel.positions() < history[panel.series_numbers()]
            self.scales = series_scales(panel, schema, is_history, options.window, scoring=False)
        if schema.future_features:
            panel = with_future_rows(panel, schema, options.future_inputs, history)
        self.panel = panel

        if schema.horizon:
            self.ends = (panel.borders[:-1] + history)[self.long_enough]
        else:
            self.ends = np.flatnonzero(panel.positions() >= self.window - 1) + 1
        lengths = history[self.long_enough]
        _note_windows_across_breaks(
            panel, self.ends, np.minimum(lengths, self.window) if schema.horizon else self.window
        )

        layout = window_layout(options, schema, target_spec, labelled=False)
        arrays = encode(panel, schema, self.scales, labelled=False)
        self.stream_steps = None
        if options.carry:
            origins = np.isin(np.arange(panel.row_count), self.ends - 1)
            self.examples, self.stream_steps = as_streams(layout, arrays, panel, origins, held_out=True)
        elif schema.horizon and (lengths < self.window).any():
            self.examples = self._filled_windows(layout, arrays, lengths)
        else:
            self.examples = Examples(layout=layout, arrays=arrays, starts=self.ends - self.window)

    def _filled_windows(
        self, layout: WindowLayout, arrays: dict[str, np.ndarray], lengths: Int[np.ndarray, " series"]
    ) -> Examples:
        """Copies out each series' last window, with the start of a short series repeated to fill it."""
        note(
            f"{self.panel.table.origin}: the history of {(lengths < self.window).sum():,} series is shorter than the "
            f"window of {self.window:,} rows, so its start is repeated to fill that. More rows give a better forecast."
        )
        steps = window_steps(lengths, self.window, self.target_spec.seasons_in(self.schema))
        ahead = lengths[:, None] + np.arange(layout.horizon)
        rows = ((self.ends - lengths)[:, None] + np.concatenate([steps, ahead], axis=1)).ravel()
        copied = {name: array[rows] for name, array in arrays.items()}
        return Examples(layout=layout, arrays=copied, starts=np.arange(len(lengths)) * layout.span)

    def as_array(self, predicted: Predictions) -> np.ndarray:
        """Returns the predictions without an axis of steps if the task has none, and labels without one of names."""
        predicted = self._select_and_unscale(predicted)
        if self.options.carry and self.target_spec.per_step and self.from_array:
            predicted = predicted.reshape(self.panel.series_count, -1, len(self.names))
        if not (self.schema.horizon or self.target_spec.per_step):
            predicted = predicted[:, 0]
        if self.schema.classes and self.names == self.schema.targets:
            return predicted[..., 0]
        return predicted

    def as_frame(self, predicted: Predictions) -> pd.DataFrame:
        """Returns a row for each predicted step, with its time and its series."""
        predicted = self._select_and_unscale(predicted)
        if self.schema.horizon:
            return self._forecast_frame(predicted, self.schema.horizon)
        return self._row_frame(predicted)

    def _select_and_unscale(self, predicted: Predictions) -> Predictions:
        """Picks the wanted predictions out of a stream's, and undoes each series' own scale."""
        if self.stream_steps is not None:
            by_step = predicted.reshape(-1, self.schema.horizon or 1, len(self.names))
            predicted = by_step[self.stream_steps[self.ends - 1]]
        if self.scales is not None:
            own = (self.long_enough, None, slice(len(self.schema.targets)))
            mean, std = self.scales.mean[own], self.scales.std[own]
            predicted = in_series_units(predicted, mean, std, self.target_spec.non_negative)
        return predicted

    def _forecast_frame(self, predicted: Predictions, horizon: int) -> pd.DataFrame:
        series = np.repeat(np.flatnonzero(self.long_enough), horizon)
        positions = (self.ends[:, None] + np.arange(horizon)).ravel() - self.panel.borders[series]
        times = times_at(self.panel, self.schema, series, positions)
        return self._frame(times, series, predicted.reshape(-1, len(self.names)))

    def _row_frame(self, predicted: Predictions) -> pd.DataFrame:
        """Gives each row the window that ends on it. Per step, a series' first window also covers the rows before."""
        steps = predicted.shape[1]
        is_last_step = np.arange(steps) == steps - 1
        is_first_window = self.panel.positions()[self.ends - self.window] == 0
        example, step = np.nonzero(is_last_step | is_first_window[:, None])
        rows = self.ends[example] - steps + step
        series = np.searchsorted(self.panel.borders, rows, side="right") - 1
        return self._frame(self.panel.times[rows], series, predicted[example, step])

    def _frame(
        self, times: pd.Index, series: Int[np.ndarray, " rows"], values: Shaped[np.ndarray, "rows names"]
    ) -> pd.DataFrame:
        ids = {}
        if self.panel.ids is not None:
            ids = {name: self.panel.ids.get_level_values(name)[series] for name in self.options.id_columns}
        time_name = self.schema.time or "step"
        while time_name in (*self.names, *ids):
            time_name += "_"
        if self.panel.given_zone is not None:
            times = times.tz_convert(self.panel.given_zone)
        return prediction_frame(values, self.names, {time_name: times, **ids})


def _panel_from_array(options: TableOptions, schema: Schema, source: object) -> Panel:
    """Takes ready-made windows, in original units, as so many short series."""
    given = read_arrays(as_inputs(source, len(schema.inputs)))
    x = given.x
    if not fits_in_an_array(schema) or given.lengths is not None:
        raise DataError("this run reads more of a table than a plain array holds. Pass a DataFrame or a file.")
    window = options.window
    if options.carry and x.ndim > 1:  # a stream may have any length
        window = x.shape[1]
    if x.shape[1:] != (window, len(schema.inputs)) or x.dtype.kind not in "fiub":
        raise DataError(
            f"x must be numbers of shape [N, {options.window}, {len(schema.inputs)}], "
            f"with the columns {schema.inputs}, but is {x.dtype} {list(x.shape)}."
        )
    frame = pd.DataFrame(x.reshape(-1, x.shape[2]), columns=schema.inputs)
    table = dataclasses.replace(read_table(frame, request_of(options, schema)), origin="x")
    return Panel(table=table, borders=np.arange(len(x) + 1) * window, times=pd.RangeIndex(len(frame)))


def _find_long_enough(panel: Panel, history: Int[np.ndarray, " series"], window: int) -> Bool[np.ndarray, " series"]:
    """Finds the series whose history fills a window. It is an error if none does."""
    origin = panel.table.origin
    long_enough = history >= window
    if not long_enough.any():
        raise DataError(
            f"{origin}: the model reads {window:,} rows of a series, but there are {history.max():,}. "
            f"Add the {window - history.max():,} rows before them."
        )
    if panel.ids is not None and not long_enough.all():
        short = panel.ids[~long_enough].tolist()
        note(f"{origin}: {len(short):,} series have fewer than {window:,} rows and get no prediction: {short[:10]}.")
    return long_enough


def _note_windows_across_breaks(panel: Panel, ends: Int[np.ndarray, " predictions"], window: int | np.ndarray) -> None:
    across = np.searchsorted(panel.breaks, ends - window, "right") < np.searchsorted(panel.breaks, ends)
    if across.any():
        origin = panel.table.origin
        note(f"{origin}: {across.sum():,} of the predictions read across a long gap, which training never did.")
