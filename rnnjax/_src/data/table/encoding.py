"""Choosing a table's input columns, fitting their scales on training rows, and turning them into arrays."""

from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from rnnjax._src.data.labels import class_numbers, fit_classes
from rnnjax._src.data.schema import Goal, Scaler, Schema
from rnnjax._src.data.storage import allocate, fill_from_past
from rnnjax._src.data.table.calendar import find_frequency, season_of
from rnnjax._src.data.table.covariates import calendar_columns
from rnnjax._src.data.table.reader import Table
from rnnjax._src.data.table.scales import Scales, fit_series
from rnnjax._src.data.table.series import Series
from rnnjax._src.spec.errors import DataError
from rnnjax._src.spec.notes import note

if TYPE_CHECKING:
    from rnnjax._src.data.table.spec import TableSpec

GAP_CODE = -2
MAX_GUESSED_LEVELS = 200  # a text column with more is a remark or an id, unless the config says it is a category


def _input_columns(spec: "TableSpec", table: Table, time: str | None, goal: Goal) -> list[str]:
    for key in ("targets", "inputs", "categories", "future_inputs"):
        for name in getattr(spec, key) or ():
            table.column(name, f"data.{key}")
    hidden = [] if goal.kind == "forecast" else spec.targets
    if spec.inputs is not None:
        for name in set(spec.inputs) & set(hidden):
            raise DataError(f"data.inputs: {name!r} is the target, so the model would read its answer. Remove it.")
        return spec.inputs
    names = [name for name in table.frame if name not in (time, spec.series, *hidden) or name in spec.categories]
    for name in list(names):
        what = "times" if table.frame[name].dtype.kind in "Mm" else "an index" if name in ("", "Unnamed: 0") else None
        if what:
            note(f"{table.origin}: column {name!r} holds {what} and is not an input.")
            names.remove(name)
    return names


def _sort_columns(
    spec: "TableSpec", table: Table, names: list[str], train: np.ndarray
) -> tuple[list[str], dict[str, list[str]]]:
    numeric, categories = [], {}
    for name in names:
        listed = name in (*spec.categories, spec.series)
        if name in spec.targets or (not listed and table.numeric_share(name, train) >= 0.5):
            numeric.append(name)
            continue
        values, present = table.categories(name)
        levels = np.unique(values[present & train]).tolist()
        if len(levels) > MAX_GUESSED_LEVELS and not listed and name not in (*spec.static, *spec.future_inputs):
            note(f"{table.origin}: column {name!r} has {len(levels):,} different texts and is not an input. "
                 "To use it, list it in data.categories.")  # fmt: skip
        elif levels:
            categories[name] = levels
            if not listed:
                note(f"{table.origin}: column {name!r} is read as {len(levels)} categories, such as {levels[0]!r}.")
    if not numeric and not categories:
        raise DataError(f"data.inputs: {table.origin} has no column left to use as an input.")
    return numeric, categories


def _fit_scaler(table: Table, names: list[str], key: str, train: np.ndarray) -> Scaler:
    fitted = []
    for name in names:
        values = table.numbers(name, key)[train]
        if np.isnan(values).all():
            raise DataError(f"{key}: column {name!r} of {table.origin} is empty in every training row. Leave it out.")
        fitted.append(Scaler.fit([values[:, None]], 1))
    return Scaler(mean=[each.mean[0] for each in fitted], std=[each.std[0] for each in fitted])


def _places(names: list[str], inputs: list[str], categories: dict[str, list[str]]) -> list[int]:
    """Of the columns' features in x."""
    features = [*inputs, *(name for name, levels in categories.items() for _ in levels)]
    return [at for at, name in enumerate(features) if name in names]


def _unless_own(scaler: Scaler, names: list[str], own: list[str]) -> Scaler:
    """Columns that are scaled series by series need no more."""
    return Scaler(
        mean=[0.0 if name in own else mean for name, mean in zip(names, scaler.mean, strict=True)],
        std=[1.0 if name in own else std for name, std in zip(names, scaler.std, strict=True)],
    )


def fit_schema(
    spec: "TableSpec", series: Series, time: str | None, goal: Goal, train: np.ndarray, cycles: list[str]
) -> Schema:
    table, ahead = series.table, [*spec.future_inputs, *calendar_columns(cycles, series.times[:1])]
    names = list(dict.fromkeys([*_input_columns(spec, table, time, goal), *ahead, *spec.static]))
    inputs, categories = _sort_columns(spec, table, names, train)
    fields: dict[str, Any] = {"shared_features": _places([*ahead, *spec.static], inputs, categories)}
    own: list[str] = []
    if spec.scale_by == "series":
        own = [name for name in dict.fromkeys([*spec.targets, *inputs]) if name not in (*ahead, *spec.static)]
        fields.update(series_columns=own, series_scalers=fit_series(series, own, train))
    if goal.kind == "classification":
        if len(spec.targets) != 1:
            raise DataError(f"data.targets: classification takes one label column, but {spec.targets} are named.")
        labels, present = table.labels(spec.targets[0], "data.targets")
        fields["classes"], fields["class_counts"] = fit_classes(labels[present & train], table.origin)
    else:
        fitted = _unless_own(_fit_scaler(table, spec.targets, "data.targets", train), spec.targets, own)
        scaler = fitted if spec.scale else Scaler.identity(len(spec.targets))
        fields.update(target_scaler=scaler, target_moments=fitted)
    if goal.kind == "forecast":
        fields.update(horizon=goal.horizon or 1, future_features=_places(ahead, inputs, categories))
        if set(spec.targets) <= set(inputs):
            fields["target_inputs"] = [inputs.index(name) for name in spec.targets]
    input_scaler = _unless_own(_fit_scaler(table, inputs, "data.inputs", train), inputs, own)
    frequency = find_frequency(series.longest_times())
    return Schema(
        inputs=inputs,
        input_scaler=input_scaler if spec.scale else Scaler.identity(len(inputs)),
        categories=categories,
        targets=spec.targets,
        time=time,
        time_format=series.time_format,
        frequency=frequency,
        season=season_of(frequency),
        calendar=cycles,
        carried=spec.carry,
        **fields,
    )


def value_columns(schema: Schema, labelled: bool) -> list[str]:
    """The columns of the `values` array. A target that is also an input is stored once."""
    return list(dict.fromkeys([*schema.inputs, *(schema.targets if labelled else ())]))


def encode(
    series: Series, schema: Schema, labelled: bool, scales: Scales | None, fill: bool = True
) -> dict[str, np.ndarray]:
    """Without `fill`, a gap is NaN or GAP_CODE."""
    table, rows, member = series.table, int(series.borders[-1]), series.members()
    first_rows = series.positions() == 0
    columns = value_columns(schema, labelled)
    arrays = {"values": allocate((rows, len(columns)), np.float32)}
    observed, gaps = {}, {}

    def filled(name: str, values: np.ndarray, known: np.ndarray, unknown: float) -> np.ndarray:
        # A series that starts with a gap has no past of its own, and must not borrow the series before it.
        observed[name] = known
        if known.all() or not fill:
            return values
        gaps[name] = int((~known).sum())
        return fill_from_past(np.where(known, values, unknown), known | first_rows, axis=0)

    for at, name in enumerate(columns):
        if scales is not None and name in schema.series_columns:
            mean, std = (each[member, schema.series_columns.index(name)] for each in scales)
            values = (table.numbers(name, "data.inputs") - mean) / std
        elif name in schema.inputs:
            values = schema.input_scaler.pick([at]).scale(table.numbers(name, "data.inputs"))
        elif schema.target_scaler is not None:
            values = schema.target_scaler.pick([schema.targets.index(name)]).scale(table.numbers(name, "data.targets"))
        else:
            labels, present = table.labels(name, "data.targets")
            values = np.full(rows, np.nan)
            values[present] = class_numbers(labels[present], schema.classes or [], table.origin)
        arrays["values"][:, at] = filled(name, values, np.isfinite(values), 0)
    if schema.categories:
        arrays["codes"] = allocate((rows, len(schema.categories)), np.int32)
    for at, (name, levels) in enumerate(schema.categories.items()):
        labels, present = table.categories(name)
        codes = pd.Index(levels).get_indexer(labels)
        if len(unseen := np.unique(labels[present & (codes < 0)])):
            note(f"{table.origin}: column {name!r}: {unseen.tolist()[:10]} were not in training; they get no category.")
        arrays["codes"][:, at] = filled(name, np.where(present, codes, GAP_CODE), present, -1)
    if labelled:
        arrays["observed"] = np.stack([observed[name] for name in schema.targets], axis=1)
        if scales is not None:  # the targets come first among the series' columns
            arrays["spread"] = scales.std[member, : len(schema.targets)].astype(np.float32)
    if gaps:
        counts = ", ".join(f"{count:,} in {name!r}" for name, count in gaps.items())
        note(f"{table.origin}: missing values: {counts}. Inputs are filled from the past; targets are not scored.")
    return arrays
