"""Makes the examples of each split from a panel: sliding windows, or with `carry` the chunks of streams."""

import dataclasses
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Int

from rnnjax._src.base.errors import DataError
from rnnjax._src.base.log import note
from rnnjax._src.data.batching.examples import Examples, SeriesIndex
from rnnjax._src.data.labels import require_binary
from rnnjax._src.data.preprocessing import as_weights
from rnnjax._src.data.schema import Schema, TargetSpec
from rnnjax._src.data.table.features import encode, value_columns
from rnnjax._src.data.table.layout import WindowLayout
from rnnjax._src.data.table.naive import NO_ROW, naive_errors, rows_before, values_at, window_means
from rnnjax._src.data.table.options import TableOptions
from rnnjax._src.data.table.panel import Panel, RowMask
from rnnjax._src.data.table.scales import series_scales
from rnnjax._src.data.table.slots import time_slots
from rnnjax._src.data.table.streams import Streams, as_streams, scored_origins


class ScoredRows(NamedTuple):
    """Says which rows of an example, counted from its start, hold targets that count. It ends at `stop`."""

    first: int
    stop: int


def scored_rows(options: TableOptions, schema: Schema, target_spec: TargetSpec) -> ScoredRows:
    """Finds the scored rows of a window, or those of the first prediction in a stream."""
    if options.carry and schema.horizon:
        return ScoredRows(first=1, stop=1 + schema.horizon)
    if options.carry:
        return ScoredRows(first=target_spec.warmup, stop=target_spec.warmup + 1)
    if schema.horizon:
        return ScoredRows(first=options.window, stop=options.window + schema.horizon)
    target_spec.check_warmup(options.window)
    if target_spec.per_step:
        return ScoredRows(first=target_spec.warmup, stop=options.window)
    return ScoredRows(first=options.window - 1, stop=options.window)


def window_layout(options: TableOptions, schema: Schema, target_spec: TargetSpec, *, labelled: bool) -> WindowLayout:
    """Describes the examples: `labelled` ones to train on or to score, or else ones to predict."""
    horizon = 0
    if labelled or schema.future_features:
        horizon = schema.horizon or 0
    targets: tuple[int, ...] = ()
    if labelled:
        targets = tuple(map(value_columns(schema, labelled).index, schema.targets))
    return WindowLayout(
        window=options.window,
        horizon=horizon,
        per_step=target_spec.per_step,
        inputs=len(schema.inputs),
        levels=tuple(0 if name in schema.embedded else len(levels) for name, levels in schema.categories.items()),
        targets=targets,
        future=tuple(schema.future_features),
        carried=options.carry,
    )


def _check_lengths(panel: Panel, span: int) -> None:
    """Raises if no series has the `span` rows of an example, and notes those that do not."""
    origin = panel.table.origin
    lengths = panel.lengths
    if lengths.max() < span:
        raise DataError(
            f"{origin}: one example needs {span:,} rows of a series, but the longest has {lengths.max():,}. "
            "Give more rows, or train with a lower data.window or task.horizon."
        )
    short = int((lengths < span).sum())
    if short:
        note(f"{origin}: {short:,} of {len(lengths):,} series or stretches are under {span} rows, and are not used.")


def _window_starts(
    panel: Panel, observed: Bool[np.ndarray, "rows targets"], scored: ScoredRows, stride: int
) -> Int[np.ndarray, " windows"]:
    """Returns the first row of every window that lies within one series and has a target."""
    counts = np.maximum((panel.lengths - scored.stop) // stride + 1, 0)
    starts = np.arange(counts.sum()) * stride
    starts += np.repeat(panel.borders[:-1] - (np.cumsum(counts) - counts) * stride, counts)
    if observed.all():
        return starts
    observed_before = np.r_[0, np.cumsum(observed.any(1))]
    return starts[observed_before[starts + scored.stop] > observed_before[starts + scored.first]]


def _weights(panel: Panel, name: str, observed: Bool[np.ndarray, "rows targets"]) -> dict[str, np.ndarray]:
    """Returns the array "weights" from that column, or nothing for held-out data without it."""
    table = panel.table
    if name not in table.frame:
        note(f"{table.origin}: there is no column {name!r}, so every target there has the weight 1.")
        return {}
    weights = table.numbers(name, "data.sample_weight")[:, None]
    return {"weights": as_weights(weights, observed.any(1, keepdims=True), f"{table.origin}: column {name!r}")}


def _require_counts(panel: Panel, name: str) -> None:
    is_negative = panel.table.numbers(name, "data.targets") < 0
    if is_negative.any():
        raise DataError(
            f"{panel.table.locate(is_negative.argmax())}: column {name!r} is negative, which a count cannot be. If "
            "that marks a gap, name it in data.missing. Otherwise choose another task.loss."
        )


class EncodedTable:
    """Encodes a panel with its targets, and makes examples of any of its rows.

    An example belongs where its targets lie. Its inputs may reach back into another split, since they are known by
    the time of its targets.

    Attributes:
        panel: the rows.
        arrays: the encoded rows, as `layout` describes them.
        layout: how they become a batch.
        season_before: in a forecast, the row that the seasonal naive forecast repeats at each row.
    """

    def __init__(
        self, options: TableOptions, schema: Schema, target_spec: TargetSpec, panel: Panel, train: RowMask
    ) -> None:
        for name in schema.targets:
            if target_spec.binary:
                values = panel.table.numbers(name, "data.targets")
                require_binary(values, ~np.isnan(values), f"{panel.table.origin}: column {name!r}")
            if target_spec.counts:
                _require_counts(panel, name)
        self.panel = panel
        self._options = options
        self._warmup = target_spec.warmup
        self._scored = scored_rows(options, schema, target_spec)
        self._stretches = panel.split_at_breaks()
        self._scales = None
        if schema.series_columns:
            self._scales = series_scales(panel, schema, np.ones(panel.row_count, bool), options.window, scoring=True)

        self.layout = window_layout(options, schema, target_spec, labelled=True)
        self.arrays = encode(panel, schema, self._scales, labelled=True)
        if options.sample_weight is not None:
            self.arrays |= _weights(panel, options.sample_weight, self.arrays["observed"])
        if schema.horizon:
            self._add_naive_forecasts(schema, target_spec, train)
        _check_lengths(self._stretches, self._scored.stop)

    def _add_naive_forecasts(self, schema: Schema, target_spec: TargetSpec, train: RowMask) -> None:
        seasons = target_spec.seasons_in(schema)
        slots = time_slots(self.panel) if seasons else None
        panel = self._stretches if slots is None else self.panel  # by time, a season can be followed across any gap
        values = self.arrays["values"]
        targets = self.layout.targets
        before = {season: rows_before(panel, season, slots) for season in seasons or (1,)}
        self.season_before = before[min(before)]
        powers = (1, 2) if target_spec.counts else (1,)
        self.arrays["naive_error"] = naive_errors(self.panel, schema, train, self.season_before, powers)
        if self.layout.carried:
            self.arrays["window_mean"] = window_means(values[:, list(targets)], self._stretches, self.layout.window)

        repeated = tuple(season for season in seasons if (before[season] != NO_ROW).any())
        for season in sorted({*seasons} - {*repeated}):
            note(f"{panel.table.origin}: no series is longer than {season} steps, so no baseline repeats those.")
        self.layout = dataclasses.replace(self.layout, seasons=repeated)
        if repeated:
            columns = [values_at(values[:, column], before[season]) for season in repeated for column in targets]
            self.arrays["season_ago"] = np.stack(columns, axis=1)
        if repeated and slots is not None:
            self.arrays["phases"] = (slots[:, None] % repeated).astype(np.int32)

    def examples_of(self, split_rows: Mapping[str, RowMask]) -> dict[str, Examples]:
        """Makes the examples of each split from the rows that belong to it."""
        if self.layout.carried:
            return {
                split: self._streams(self._stream_origins(inside), held_out=split != "train").examples
                for split, inside in split_rows.items()
            }
        scored = self._scored
        starts = _window_starts(self._stretches, self.arrays["observed"], scored, self._options.stride)
        return {
            split: self._windows(starts[inside[starts + scored.first] & inside[starts + scored.stop - 1]])
            for split, inside in split_rows.items()
        }

    def origins(self) -> Int[np.ndarray, " origins"]:
        """Returns every row from which a prediction can be scored. It is the last one that the model reads."""
        if self.layout.carried:
            return np.flatnonzero(self._stream_origins(np.ones(self.panel.row_count, bool)))
        return _window_starts(self._stretches, self.arrays["observed"], self._scored, 1) + self.layout.window - 1

    def examples_at(self, origins: Int[np.ndarray, " origins"]) -> tuple[Examples, Int[np.ndarray, " origins"]]:
        """Returns examples that predict from these rows, and the place of each among all their predictions."""
        window = self.layout.window
        if self.layout.carried:
            examples, steps = self._streams(np.isin(np.arange(self.panel.row_count), origins), held_out=True)
            return examples, steps[origins]
        predictions = window if self.layout.per_step else 1  # of one example, of which the last is wanted
        return self._windows(origins - window + 1), (np.arange(len(origins)) + 1) * predictions - 1

    def _stream_origins(self, inside: RowMask) -> RowMask:
        if self._scales is not None:  # where a series is scaled by its own first window, that window must not be scored
            inside = inside & (self._stretches.positions() >= self.layout.window)
        return scored_origins(self._stretches, inside, self.layout.horizon, self._warmup)

    def _windows(self, starts: Int[np.ndarray, " count"]) -> Examples:
        series = self._index(self.panel.borders[:-1], self._options.stride)
        return Examples(layout=self.layout, arrays=self.arrays, starts=starts, series=series)

    def _streams(self, origins: RowMask, *, held_out: bool) -> Streams:
        examples, steps = as_streams(self.layout, self.arrays, self._stretches, origins, held_out=held_out)
        series = self._index(steps[self.panel.borders[:-1]], self.layout.window)
        return Streams(dataclasses.replace(examples, series=series), steps)

    def _index(self, first_rows: Int[np.ndarray, " series"], stride: int) -> SeriesIndex:
        shared_rows = self.layout.horizon or self.layout.window
        return SeriesIndex(first_rows=first_rows, keys=self.panel.series_keys(), reach=max(shared_rows / stride, 1))


def held_out_examples(options: TableOptions, schema: Schema, target_spec: TargetSpec, panel: Panel) -> Examples:
    """Makes every example of a panel that is only scored, and not trained on."""
    every_row = np.ones(panel.row_count, bool)
    return EncodedTable(options, schema, target_spec, panel, ~every_row).examples_of({"test": every_row})["test"]
