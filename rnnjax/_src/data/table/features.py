"""Encodes a table's columns as the arrays from which batches are gathered: scaled, numbered and without gaps."""

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float, Int, Real

from rnnjax._src.base.host_arrays import allocate, chunks, fill_from_past, in_threads, release_pages
from rnnjax._src.base.log import note
from rnnjax._src.data.labels import class_numbers
from rnnjax._src.data.preprocessing import Standardiser, note_far_values
from rnnjax._src.data.readers.columns import Table
from rnnjax._src.data.schema import Scaler, Schema
from rnnjax._src.data.table.panel import Panel, RowMask
from rnnjax._src.data.table.scales import SeriesScales, far_in_series

_NO_LEVEL = -1  # the code of a category that training did not see, whose one-hot features are all zero
_COLUMN_GROUP_BYTES = 200 * 2**20


def value_columns(schema: Schema, labelled: bool) -> list[str]:
    """Lists the columns of the `values` array. A target that is also an input is stored once."""
    if labelled:
        return list(dict.fromkeys([*schema.inputs, *schema.targets]))
    return list(schema.inputs)


def fits_in_an_array(schema: Schema) -> bool:
    """Tells whether all that the model reads is plain numbers: no categories, dates, series ids or rows to come."""
    return not (schema.categories or schema.calendar or schema.future_features or schema.series_columns)


def level_numbers(table: Table, name: str, levels: list[str]) -> tuple[Int[np.ndarray, " rows"], RowMask]:
    """Returns the place of each row's category among the `levels` of training, and whether the row has one."""
    codes, texts, present = table.categories(name)
    numbers = pd.Index(levels).get_indexer(texts)[codes]
    unseen = sorted(set(texts[np.unique(codes[present & (numbers == _NO_LEVEL)])]))
    if unseen:
        note(f"{table.origin}: column {name!r}: {unseen[:10]!r:.400} were not in training; they get no category.")
    return numbers, present


class _Encoder:
    """Encodes the columns of one panel, and keeps track of their gaps as it goes.

    Attributes:
        observed: for each target that has been encoded, the rows in which it is present.
        filled_counts: for each column that had gaps, how many were filled.
        far: for each column with a value far outside its range in training, the words that describe it.
    """

    def __init__(self, panel: Panel, schema: Schema, scales: SeriesScales | None) -> None:
        self.observed: dict[str, RowMask] = {}
        self.filled_counts: dict[str, int] = {}
        self.far: dict[str, str] = {}
        self._panel = panel
        self._table = panel.table
        self._rows = panel.row_count
        self._schema = schema
        self._scales = scales
        self._starts_series = np.zeros(self._rows, bool)
        self._starts_series[panel.borders[:-1][panel.lengths > 0]] = True

    def values(self, names: list[str]) -> Float[np.ndarray, "rows columns"]:
        """Encodes the numeric inputs and the targets."""
        values = allocate((self._rows, len(names)), np.float32)
        # Columns are written in groups, since one alone would be a pass over the whole array.
        group_size = max(_COLUMN_GROUP_BYTES // (4 * self._rows), 1)
        for first in range(0, len(names), group_size):
            group = slice(first, first + group_size)
            self._write_columns(names[group], values[:, group])
            release_pages(values)
        return values

    def codes(self) -> Int[np.ndarray, "rows categories"]:
        """Encodes the categorical inputs, each as the number of its level."""
        codes = allocate((self._rows, len(self._schema.categories)), np.int32)
        for column, (name, levels) in enumerate(self._schema.categories.items()):
            numbers, present = level_numbers(self._table, name, levels)
            codes[:, column] = self._fill_gaps(name, numbers, present, _NO_LEVEL)
        return codes

    def _write_columns(self, names: list[str], out: Float[np.ndarray, "rows columns"]) -> None:
        columns = in_threads(self._value_column, names, self._rows)
        for rows in chunks(self._rows, 32 * len(columns)):
            out[rows] = np.stack([column[rows] for column in columns], axis=1)

    def _value_column(self, name: str) -> Float[np.ndarray, " rows"]:
        values = self._scale(name)
        return self._fill_gaps(name, values, np.isfinite(values), 0).astype(np.float32, copy=False)

    def _scale(self, name: str) -> Float[np.ndarray, " rows"]:
        """Returns a column's z-scores, or its class numbers, with NaN for gaps."""
        table = self._table
        schema = self._schema
        if self._scales is not None and name in schema.series_columns:
            return self._scale_by_series(name, self._scales)
        if name in schema.inputs:
            return self._standardise(name, "data.inputs", schema.input_scaler.pick([schema.inputs.index(name)]))
        if schema.target_scaler is not None:
            return self._standardise(name, "data.targets", schema.target_scaler.pick([schema.targets.index(name)]))
        labels, present = table.labels(name, "data.targets")
        classes = np.full(self._rows, np.nan)
        classes[present] = class_numbers(labels[present], schema.classes or [], table.origin)
        return classes

    def _standardise(self, name: str, key: str, scaler: Scaler) -> Float[np.ndarray, " rows"]:
        values = self._table.numbers(name, key)
        standardiser = Standardiser([name], scaler)
        scaled = np.concatenate([standardiser(values[rows, None]) for rows in chunks(self._rows, 32)])
        if name in self._schema.columns:  # a calendar feature has no range to leave
            self.far |= standardiser.far
        return scaled[:, 0]

    def _scale_by_series(self, name: str, scales: SeriesScales) -> Float[np.ndarray, " rows"]:
        self.far |= far_in_series(self._panel, self._schema, scales, name)
        own = (self._panel.series_numbers(), self._schema.series_columns.index(name))
        with np.errstate(over="ignore"):
            scaled = (self._table.numbers(name, "data.inputs") - scales.mean[own]) / scales.std[own]
            return (scaled * (self._panel.positions() >= scales.start[own])).astype(np.float32)

    def _fill_gaps(
        self, name: str, values: Real[np.ndarray, " rows"], present: RowMask, default: int
    ) -> Real[np.ndarray, " rows"]:
        """Fills each gap with the latest value of its series, or with `default` if there is none yet."""
        if name in self._schema.targets:
            self.observed[name] = present
        if present.all():
            return values
        self.filled_counts[name] = int((~present).sum())
        # A series that starts with a gap has no past of its own, and must not borrow from the series before it.
        return fill_from_past(np.where(present, values, default), present | self._starts_series, axis=0)


def _target_scales(panel: Panel, schema: Schema, scales: SeriesScales) -> dict[str, np.ndarray]:
    """Returns the arrays "spread" and "level" for predicting: the scale of each row's series."""
    own = (panel.series_numbers(), slice(len(schema.targets)))  # the targets come first among the scaled columns
    with np.errstate(over="ignore"):
        return {"spread": scales.std[own].astype(np.float32), "level": scales.mean[own].astype(np.float32)}


def _scored_target_scales(
    panel: Panel, schema: Schema, scales: SeriesScales, observed: Bool[np.ndarray, "rows targets"]
) -> dict[str, np.ndarray]:
    """Returns the arrays "spread" and "level" for scoring, and "observed" without the rows that set a scale.

    In the flat rows before a series begins, the level is the target's own value, since its z-score is 0.
    """
    own = (panel.series_numbers(), slice(len(schema.targets)))
    is_flat = panel.positions()[:, None] < scales.start[own]
    spread = np.where(is_flat, np.minimum(scales.std[own], 1), scales.std[own]).astype(np.float32)
    raw = np.stack([panel.table.numbers(name, "data.targets") for name in schema.targets], axis=1)
    with np.errstate(over="ignore"):
        level = np.where(is_flat, np.nan_to_num(raw), scales.mean[own]).astype(np.float32)
    is_scored = is_flat | (panel.positions()[:, None] >= scales.stop[own])
    return {"spread": spread, "level": level, "observed": observed & is_scored}


def encode(panel: Panel, schema: Schema, scales: SeriesScales | None, *, labelled: bool) -> dict[str, np.ndarray]:
    """Returns the arrays that `WindowLayout` describes, with one row for each row of the panel.

    Args:
        panel: the rows to encode.
        schema: what training learnt of the columns.
        scales: each series' own scale, if the schema has `series_columns`.
        labelled: whether the targets are encoded too.
    """
    encoder = _Encoder(panel, schema, scales)
    columns = value_columns(schema, labelled)
    arrays = {"values": encoder.values(columns)}
    if schema.categories:
        arrays["codes"] = encoder.codes()
    if labelled:
        arrays["observed"] = np.stack([encoder.observed[name] for name in schema.targets], axis=1)
        if scales is not None:
            arrays |= _scored_target_scales(panel, schema, scales, arrays["observed"])
    elif scales is not None:
        arrays |= _target_scales(panel, schema, scales)

    note_far_values(panel.table.origin, {name: encoder.far[name] for name in columns if name in encoder.far})
    filled = encoder.filled_counts
    if filled:
        counts = ", ".join(f"{filled[name]:,} in {name!r}" for name in (*columns, *schema.categories) if name in filled)
        note(
            f"{panel.table.origin}: missing values: {counts}. Inputs are filled from the past; targets are not scored."
        )
    return arrays
