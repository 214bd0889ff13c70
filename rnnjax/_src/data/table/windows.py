"""From a table to the windows of each split."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from rnnjax._src.data import splits
from rnnjax._src.data.examples import Examples, WindowLayout
from rnnjax._src.data.schema import Goal, Schema
from rnnjax._src.data.source import Dataset, require_examples
from rnnjax._src.data.storage import fingerprint
from rnnjax._src.data.table.calendar import find_time_column
from rnnjax._src.data.table.encoding import encode, fit_schema, value_columns
from rnnjax._src.data.table.reader import read_table
from rnnjax._src.data.table.series import Series, order_rows
from rnnjax._src.spec.errors import DataError
from rnnjax._src.spec.notes import note

if TYPE_CHECKING:
    from rnnjax._src.data.table.spec import TableSpec


def read_series(spec: "TableSpec", schema: Schema, source: Any) -> Series:
    """New data, read as the training data was."""
    table = read_table(source, [*schema.categories, *filter(None, [spec.series])], spec.missing)
    return order_rows(table, schema.time, spec.series, schema.time_format)


def layout_of(spec: "TableSpec", schema: Schema, goal: Goal, labelled: bool) -> WindowLayout:
    columns = value_columns(schema, labelled)
    return WindowLayout(
        window=spec.window,
        horizon=schema.horizon or 0 if labelled else 0,
        per_step=goal.per_step,
        inputs=len(schema.inputs),
        levels=tuple(map(len, schema.categories.values())),
        targets=tuple(map(columns.index, schema.targets)) if labelled else (),
    )


def prepare(spec: "TableSpec", goal: Goal, given: Any) -> Dataset:
    if goal.tokens:
        raise DataError("model: an embedding needs token ids, and a table gives numbers. Remove the embedding.")
    sources = spec.sources(given)
    table = read_table(sources["train"], [*spec.categories, *filter(None, [spec.series])], spec.missing)
    time = spec.time
    if time is None and (
        time := find_time_column(table, [*spec.targets, *spec.categories, *(spec.inputs or ()), spec.series])
    ):
        note(f"{table.origin}: column {time!r} is taken as the time. Set data.time to choose another.")
    main, shares = order_rows(table, time, spec.series, spec.time_format), spec.shares(sources)
    assigned = _assign(spec, main, goal, shares)
    if not (assigned == 0).any():
        raise DataError(f"data.split: none of the {len(assigned):,} rows is left for training. Raise its share.")
    schema = fit_schema(spec, main, time, goal, assigned == 0)
    parts = {split: main if split == "train" else read_series(spec, schema, each) for split, each in sources.items()}
    examples = {split: all_windows(spec, schema, goal, part) for split, part in parts.items()}
    whole = examples["train"]
    # A window belongs where its targets lie. Its inputs may reach back over the border: they are past by then.
    first, stop = _scored_rows(spec, schema, goal)
    for split in shares:
        inside = assigned == splits.SPLITS.index(split)
        chosen = inside[whole.starts + first] & inside[whole.starts + stop - 1]
        examples[split] = Examples(whole.layout, whole.arrays, whole.starts[chosen])
    require_examples(
        examples,
        f"One example spans {stop} rows, the last {stop - first} of them in its split, and the longest series has "
        f"{main.lengths.max():,}. Lower data.window or task.horizon, or change the shares.",
    )
    return Dataset(schema, examples, fingerprint(each for part in parts.values() for each in _content(part, schema)))


def _content(series: Series, schema: Schema) -> Iterator[np.ndarray]:
    yield series.borders
    yield series.times.asi8 if isinstance(series.times, pd.DatetimeIndex) else series.times.to_numpy()
    for name in [*value_columns(schema, labelled=True), *schema.categories]:
        yield pd.util.hash_pandas_object(series.table.frame[name], index=False).to_numpy()


def _assign(spec: "TableSpec", series: Series, goal: Goal, shares: splits.Shares) -> np.ndarray:
    """The split of every row."""
    split_by = spec.split_by
    if split_by == "auto" and goal.kind != "forecast" and _one_target_a_series(spec, series):
        split_by = "class" if goal.kind == "classification" else "series"
        note("each series has one target value, which a split by time would give away, so whole series are held out.")
    if split_by in ("auto", "time"):
        what = "rows" if spec.series is None else "rows of each series"
        return np.concatenate([splits.in_order(shares, length, what) for length in series.lengths.tolist()])
    if spec.series is None:
        raise DataError(
            f"data.split_by: {spec.split_by!r} holds out whole series. Name their id column in data.series."
        )
    if split_by == "series":
        return np.repeat(splits.at_random(shares, len(series.lengths), "series", spec.seed), series.lengths)
    if goal.kind != "classification":
        raise DataError("data.split_by: 'class' needs task.type: classification. Use 'series' or 'time'.")
    last_labels = series.table.labels(spec.targets[0], "data.targets")[0][series.borders[1:] - 1]
    return np.repeat(splits.stratified(shares, last_labels, "series", spec.seed), series.lengths)


def _one_target_a_series(spec: "TableSpec", series: Series) -> bool:
    member = np.repeat(np.arange(len(series.lengths)), series.lengths)
    columns = (series.table.column(name, "data.targets").replace("", None) for name in spec.targets)
    return len(series.lengths) > 1 and all(column.groupby(member).nunique().max() <= 1 for column in columns)


def _scored_rows(spec: "TableSpec", schema: Schema, goal: Goal) -> tuple[int, int]:
    """The rows of an example whose targets count, from its start."""
    if schema.horizon:
        return spec.window, spec.window + schema.horizon
    goal.check_warmup(spec.window)
    return goal.warmup if goal.per_step else spec.window - 1, spec.window


def all_windows(spec: "TableSpec", schema: Schema, goal: Goal, series: Series) -> Examples:
    """Every window that lies within one series and has a target."""
    arrays, (first, stop) = encode(series, schema, labelled=True), _scored_rows(spec, schema, goal)
    origin, lengths = series.table.origin, series.lengths
    if lengths.max() < stop:
        raise DataError(
            f"{origin}: one example needs {stop:,} rows of a series, but the longest has {lengths.max():,}. "
            "Give more rows, or train with a lower data.window or task.horizon."
        )
    if short := int((lengths < stop).sum()):
        note(f"{origin}: {short:,} of {len(lengths):,} series are under {stop} rows, one example, and are not used.")
    position = series.positions()
    starts = np.flatnonzero((position + stop <= np.repeat(lengths, lengths)) & (position % spec.stride == 0))
    seen = np.r_[0, np.cumsum(arrays["observed"].any(1))]
    starts = starts[seen[starts + stop] > seen[starts + first]]
    return Examples(layout_of(spec, schema, goal, labelled=True), arrays, starts)
