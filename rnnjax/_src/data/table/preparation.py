"""Prepares a table for training: reads it, splits its rows, fits the schema and makes the examples."""

import dataclasses

import numpy as np
import pandas as pd
from jaxtyping import Int

from rnnjax._src.base.errors import ConfigError, DataError
from rnnjax._src.base.host_arrays import fingerprint, in_threads
from rnnjax._src.base.log import note
from rnnjax._src.data import splits
from rnnjax._src.data.readers.column_types import with_typed_labels
from rnnjax._src.data.schema import Schema, TargetLayout, TargetSpec
from rnnjax._src.data.source import Dataset, require_examples
from rnnjax._src.data.table.calendar import as_numbers
from rnnjax._src.data.table.covariates import choose_cycles, with_calendar, with_static
from rnnjax._src.data.table.features import value_columns
from rnnjax._src.data.table.fitting import fit_schema
from rnnjax._src.data.table.options import TableOptions
from rnnjax._src.data.table.panel import Panel, RowMask
from rnnjax._src.data.table.reading import read_new_data, read_training_data
from rnnjax._src.data.table.windows import EncodedTable, held_out_examples, scored_rows


def _require_suitable_task(options: TableOptions, target_spec: TargetSpec) -> None:
    if target_spec.tokens:
        raise DataError(
            "model: an embedding layer needs token ids, and a table gives numbers. Remove it; data.embed embeds a "
            "table's categories."
        )
    if target_spec.layout is TargetLayout.FUTURE:
        return
    if options.future_inputs:
        raise ConfigError("data.future_inputs: only a forecast looks ahead. List these columns in data.inputs.")
    if options.scale_by == "series":
        raise ConfigError("data.scale_by: a new series is scaled by its targets' past, which only a forecast has.")
    if options.carry and not target_spec.per_step:
        raise ConfigError("data.carry: a stream has a target on every row. Set task.per_step: true.")


def _has_one_target_per_series(panel: Panel, targets: list[str]) -> bool:
    if panel.series_count == 1:
        return False
    series = panel.series_numbers()
    columns = (panel.table.labels(name, "data.targets") for name in targets)
    return not any(
        pd.Series(values[present]).groupby(series[present]).nunique().max() > 1 for values, present in columns
    )


def _split_method(options: TableOptions, target_spec: TargetSpec, panel: Panel) -> str:
    """Returns `data.split_by`, with "auto" resolved."""
    if options.split_by != "auto":
        return options.split_by
    if target_spec.layout is TargetLayout.FUTURE or not _has_one_target_per_series(panel, options.targets):
        return "time"
    note("each series has one target value, which a split by time would give away, so whole series are held out.")
    return "class" if target_spec.layout is TargetLayout.LABELS else "series"


def _assign_groups(options: TableOptions, panel: Panel, shares: splits.Shares) -> Int[np.ndarray, " rows"]:
    """Deals whole groups out to the splits. The shares count groups."""
    assert options.group is not None
    panel.table.column(options.group, "data.group")  # raises if there is none
    codes, texts, present = panel.table.categories(options.group)
    first_rows = panel.borders[:-1]
    strays = ~present | (codes != np.repeat(codes[first_rows], panel.lengths))
    if strays.any():
        raise DataError(
            f"{panel.table.locate(strays.argmax())}: column {options.group!r} is empty here, or changes within a "
            "series. Fill it in, or add it to data.series."
        )
    groups, group_of_series = np.unique(np.asarray(texts[codes[first_rows]], str), return_inverse=True)
    assigned = splits.at_random(shares, len(groups), "groups", options.seed, options.validation_fold)
    for split in shares:
        if splits.SPLITS.index(split) not in assigned:
            raise DataError(
                f"data.split: none of the {len(groups)} groups in {options.group!r} is left for the {split} split. "
                "Give the numbers of groups, like [3, 1, 1]."
            )
    return np.repeat(assigned[group_of_series], panel.lengths)


def _assign_splits(
    options: TableOptions, target_spec: TargetSpec, panel: Panel, shares: splits.Shares
) -> Int[np.ndarray, " rows"]:
    """Returns the place in `SPLITS` of each row's split."""
    if options.group is not None:
        return _assign_groups(options, panel, shares)
    method = _split_method(options, target_spec, panel)
    fold = options.validation_fold
    if method == "time":
        what = "rows" if options.series is None else "rows of each series"
        by_length = {length: splits.in_time(shares, length, what, fold) for length in np.unique(panel.lengths).tolist()}
        return np.concatenate([by_length[length] for length in panel.lengths.tolist()])
    if options.series is None:
        raise DataError(f"data.split_by: {method!r} holds out whole series. Name their id column in data.series.")
    if method == "series":
        return np.repeat(splits.at_random(shares, panel.series_count, "series", options.seed, fold), panel.lengths)
    if target_spec.layout is not TargetLayout.LABELS:
        raise DataError("data.split_by: 'class' needs task.type: classification. Use 'series' or 'time'.")
    last_labels = panel.table.labels(options.targets[0], "data.targets").values[panel.borders[1:] - 1]
    return np.repeat(splits.stratified(shares, last_labels, "series", options.seed, fold), panel.lengths)


def split_rows_of(
    options: TableOptions, target_spec: TargetSpec, panel: Panel, shares: splits.Shares
) -> dict[str, RowMask]:
    """Returns the rows of each split that has a share."""
    assigned = _assign_splits(options, target_spec, panel, shares)
    split_rows = {split: assigned == splits.SPLITS.index(split) for split in shares}
    if not split_rows["train"].any():
        raise DataError(f"data.split: none of the {len(assigned):,} rows is left for training. Raise its share.")
    return split_rows


def _read(options: TableOptions, target_spec: TargetSpec, source: object) -> tuple[Panel, list[str]]:
    """Reads the table to train on. Its labels become numbers only where that loses nothing."""
    name = options.targets[0]
    if target_spec.layout is not TargetLayout.LABELS or name in options.categories:
        return read_training_data(options, source, target_spec.horizon or 0)
    panel, time = read_training_data(options.model_copy(update={"categories": [*options.categories, name]}), source, 0)
    return dataclasses.replace(panel, table=with_typed_labels(panel.table, name, options.decimal)), time


def _digests(panel: Panel, schema: Schema, weights: str | None) -> list[str]:
    """Returns digests of a panel's order and of the columns in use. They do not depend on how a file writes them."""

    def digest(name: str) -> str:
        if name in schema.categories or (schema.classes and name in schema.targets):
            codes, texts, present = panel.table.categories(name)
            return fingerprint([texts, np.where(present, codes, -1).astype(np.int32)])
        values = panel.table.numbers(name, "data.inputs")
        values[np.isnan(values)] = np.nan  # NaN has many bit patterns
        return fingerprint([values])

    names = [name for name in (*value_columns(schema, labelled=True), *schema.categories) if name in schema.columns]
    if weights is not None and weights in panel.table.frame:
        names.append(weights)
    return [fingerprint([panel.borders, as_numbers(panel.times)]), *in_threads(digest, names, panel.row_count)]


def _first_and_last(times: pd.Index) -> list[str]:
    return list(pd.Index([times.min(), times.max()]).astype(str))


def prepare(options: TableOptions, target_spec: TargetSpec, given: object) -> Dataset:
    """Makes a dataset from the table that the config names, or from the one `given` in Python."""
    _require_suitable_task(options, target_spec)
    sources = options.sources(given)
    schema = target_spec.trained
    if schema is None:
        panel, time = _read(options, target_spec, sources["train"])
    else:
        panel, time = read_new_data(options, schema, sources["train"]), schema.time_columns
    if options.sample_weight is not None:
        panel.table.column(options.sample_weight, "data.sample_weight")  # raises if there is none
    split_rows = split_rows_of(options, target_spec, panel, options.shares(sources))
    if schema is None:
        cycles = choose_cycles(options.calendar, panel, split_rows["train"])
        panel = with_calendar(with_static(panel, options.static), cycles)
        schema = fit_schema(options, target_spec, panel, split_rows["train"], time, cycles)
        panel = dataclasses.replace(panel, table=panel.table.reading_blanks_as(schema.blanks))

    # Validation and test data may have tables of their own.
    separate = {split: read_new_data(options, schema, source) for split, source in sources.items() if split != "train"}
    examples = {split: held_out_examples(options, schema, target_spec, other) for split, other in separate.items()}
    examples |= EncodedTable(options, schema, target_spec, panel, split_rows["train"]).examples_of(split_rows)
    first, stop = scored_rows(options, schema, target_spec)
    require_examples(
        examples,
        f"One example spans {stop} rows, the last {stop - first} of them in its split, and the longest series has "
        f"{panel.lengths.max():,}. Lower data.window or task.horizon, or change the shares.",
    )

    spans = {}
    if time:
        spans = {split: _first_and_last(panel.times[rows]) for split, rows in split_rows.items()}
        spans |= {split: _first_and_last(other.times) for split, other in separate.items()}
    content = fingerprint(
        np.array(_digests(table, schema, options.sample_weight)) for table in (panel, *separate.values())
    )
    return Dataset(schema=schema, splits=examples, fingerprint=content, spans=spans)
