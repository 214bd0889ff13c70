"""Which windows of new data to predict, and the dated rows that their predictions become."""

import dataclasses
import os
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from rnnjax._src.data.arrays import read_arrays
from rnnjax._src.data.examples import Examples
from rnnjax._src.data.schema import Goal, Schema
from rnnjax._src.data.source import Query
from rnnjax._src.data.table.calendar import continue_times, find_frequency
from rnnjax._src.data.table.encoding import encode
from rnnjax._src.data.table.reader import read_table
from rnnjax._src.data.table.series import Series
from rnnjax._src.data.table.windows import layout_of, read_series
from rnnjax._src.spec.errors import DataError
from rnnjax._src.spec.notes import note

if TYPE_CHECKING:
    from rnnjax._src.data.table.spec import TableSpec


def query(spec: "TableSpec", schema: Schema, goal: Goal, source: Any, names: list[str]) -> Query:
    if isinstance(source, str | os.PathLike | pd.DataFrame | pd.Series):
        series = read_series(spec, schema, source)
    else:
        series = _windows_as_series(spec, schema, source)
    origin, lengths, window = series.table.origin, series.lengths, spec.window
    long_enough = lengths >= window
    if not long_enough.any():
        raise DataError(
            f"{origin}: the model reads {window:,} rows of a series, but there are {lengths.max():,}. Give more."
        )
    if series.ids is not None and not long_enough.all():
        short = series.ids[~long_enough].tolist()
        note(f"{origin}: {len(short):,} series have fewer than {window:,} rows and get no prediction: {short[:10]}.")
    position = series.positions()
    ends = series.borders[1:][long_enough] if schema.horizon else np.flatnonzero(position >= window - 1) + 1
    examples = Examples(layout_of(spec, schema, goal, labelled=False), encode(series, schema, False), ends - window)

    def as_array(predicted: np.ndarray) -> np.ndarray:
        predicted = predicted if schema.horizon or goal.per_step else predicted[:, 0]
        return predicted[..., 0] if schema.classes and names == schema.targets else predicted

    def as_frame(predicted: np.ndarray) -> pd.DataFrame:
        if schema.horizon:
            times = _future_times(series, schema, long_enough)
            member = np.repeat(np.flatnonzero(long_enough), schema.horizon)
            values = predicted.reshape(-1, len(names))
        else:
            # Each row takes the window that ends on it; per step, a series' first window also covers the rows before.
            steps = predicted.shape[1]
            example, step = np.nonzero((np.arange(steps) == steps - 1) | (position[examples.starts] == 0)[:, None])
            rows = ends[example] - steps + step
            times, member = series.times[rows], np.searchsorted(series.borders, rows, side="right") - 1
            values = predicted[example, step]
        keys = {schema.time or "step": times}
        if series.ids is not None:
            keys[str(spec.series)] = series.ids[member]
        return pd.concat([pd.DataFrame(keys), pd.DataFrame(values, columns=names)], axis=1)

    return Query(examples, as_array, as_frame)


def _future_times(series: Series, schema: Schema, wanted: np.ndarray) -> pd.Index:
    frequency, times = schema.frequency, series.longest_times()
    # A few rows cannot tell trading days from days, so the training calendar stands unless these rows contradict it.
    if len(times) > 10 and (own := find_frequency(times)) != frequency:
        note(f"{series.table.origin}: these rows are spaced {own}, but the model was trained on {frequency}.")
        frequency = own
    spans = [span for span, chosen in zip(series.spans(), wanted, strict=True) if chosen]
    futures = [continue_times(series.times[span], frequency, schema.horizon or 0) for span in spans]
    return futures[0].append(futures[1:])


def _windows_as_series(spec: "TableSpec", schema: Schema, source: Any) -> Series:
    """Ready-made windows, in original units, as so many short series."""
    _, x, _, lengths = read_arrays(source)
    if schema.categories or lengths is not None:
        raise DataError("this run reads tables with categories or without lengths. Pass a DataFrame or a file.")
    if x.shape[1:] != (spec.window, len(schema.inputs)) or x.dtype.kind not in "fiub":
        raise DataError(
            f"x must be numbers of shape [N, {spec.window}, {len(schema.inputs)}], with the columns {schema.inputs}, "
            f"but is {x.dtype} {list(x.shape)}."
        )
    table = read_table(pd.DataFrame(x.reshape(-1, x.shape[2]), columns=schema.inputs), [], spec.missing)
    borders = np.arange(len(x) + 1) * spec.window
    return Series(dataclasses.replace(table, origin="x"), borders, pd.RangeIndex(borders[-1]), None, None)
