"""Fits a table's schema to its training rows: the inputs, their scalers, the classes and the calendar."""

import dataclasses
from typing import Any

import numpy as np

from rnnjax._src.base.errors import DataError
from rnnjax._src.base.host_arrays import chunks, in_threads
from rnnjax._src.base.log import note
from rnnjax._src.base.wording import list_some
from rnnjax._src.data.labels import fit_classes
from rnnjax._src.data.readers.columns import Table
from rnnjax._src.data.schema import Scaler, Schema, TargetLayout, TargetSpec
from rnnjax._src.data.table.calendar import find_frequency, season_of
from rnnjax._src.data.table.covariates import calendar_columns
from rnnjax._src.data.table.options import TableOptions
from rnnjax._src.data.table.panel import Panel, RowMask
from rnnjax._src.data.table.scales import fit_series_scalers
from rnnjax._src.data.table.screening import TrainingSample
from rnnjax._src.data.table.seasons import find_seasons, sampled_series
from rnnjax._src.data.table.selection import Inputs, choose_inputs
from rnnjax._src.data.table.times import time_name
from rnnjax._src.data.table.timetable import fit_timetable, season_of_timetable

SchemaFields = dict[str, Any]  # keyword arguments of `Schema`
_MUTING_DEVIATION = 1e30  # under which every z-score is as good as 0


def _note_suspected_markers(sample: TrainingSample, names: list[str]) -> None:
    found = sample.suspected_markers(list(dict.fromkeys(names)))
    for marker in dict.fromkeys(marker for markers in found.values() for marker in markers):
        columns = [name for name, markers in found.items() if marker in markers]
        note(
            f"{sample.table.origin}: {marker} looks like a mark for a gap in {list_some(columns)}, but is read as a "
            f"number. If it is one, set data.missing: [{marker}], or for one column {{{columns[0]!r}: [{marker}]}}."
        )


def _is_scaled(options: TableOptions, name: str) -> bool:
    """Says whether an input is standardised. One that is also a target is stored once, and so goes as a target."""
    return options.scales_targets if name in options.targets else options.scales_inputs


def _fit_scaler(table: Table, names: list[str], key: str, train: RowMask, unscaled: list[str]) -> Scaler:
    """Fits z-scores to the training rows of the columns that the config's `key` names, but for the `unscaled` ones."""

    def fit_column(name: str) -> Scaler:
        values = table.numbers(name, key)[train]
        if np.isnan(values).all():
            raise DataError(f"{key}: column {name!r} of {table.origin} is empty in every training row. Leave it out.")
        scaler = Scaler.fit((values[rows, None] for rows in chunks(len(values), 64)), 1)
        if name in unscaled:
            return scaler.unscaled()
        return scaler

    scalers = in_threads(fit_column, names, len(train))
    return Scaler(**{field: [getattr(scaler, field)[0] for scaler in scalers] for field in Scaler.model_fields})


def _ignoring_constants(table: Table, names: list[str], scaler: Scaler, spared: list[str]) -> Scaler:
    """Mutes the inputs that are constant in training: their weights stay random, so a change would only add noise."""
    constant = [name for name in _constant(names, scaler) if name in table.rules and name not in spared]
    if constant:
        note(f"{table.origin}: the model ignores {list_some(constant)}, which is constant in training.")
    std = [_MUTING_DEVIATION if name in constant else std for name, std in zip(names, scaler.std, strict=True)]
    return scaler.model_copy(update={"std": std})


def _constant(names: list[str], scaler: Scaler) -> list[str]:
    return [name for name, low, high in zip(names, scaler.low, scaler.high, strict=True) if low == high]


def _class_fields(options: TableOptions, table: Table, train: RowMask) -> SchemaFields:
    if len(options.targets) != 1:
        raise DataError(
            f"data.targets: classification takes one label column, but {options.targets} are named. "
            "For a 0 or a 1 in each, set task.multi_label: true."
        )
    labels, present = table.labels(options.targets[0], "data.targets")
    classes, counts = fit_classes(labels[present & train], table.origin)
    return {"classes": classes, "class_counts": counts}


def _numeric_target_fields(
    options: TableOptions, target_spec: TargetSpec, table: Table, train: RowMask, scaled_by_series: list[str]
) -> SchemaFields:
    moments = _fit_scaler(table, options.targets, "data.targets", train, scaled_by_series)
    for name in _constant(options.targets, moments):
        note(f"{table.origin}: the target {name!r} is constant in training, so nothing can be learnt of it.")
    scaler = moments if options.scales_targets and not target_spec.binary else moments.unscaled()
    return {"target_scaler": scaler, "target_moments": moments}


def _forecast_fields(targets: list[str], horizon: int, inputs: Inputs, known_ahead: list[str]) -> SchemaFields:
    fields: SchemaFields = {"horizon": horizon, "future_features": inputs.features_of(known_ahead)}
    if set(targets) <= set(inputs.numeric):
        fields["target_inputs"] = [inputs.numeric.index(name) for name in targets]
    return fields


def fit_schema(
    options: TableOptions, target_spec: TargetSpec, panel: Panel, train: RowMask, time: list[str], cycles: list[str]
) -> Schema:
    """Learns from the `train` rows all that is needed to encode this table, and new data like it.

    The panel was ordered by the columns `time`, and already has the calendar features of `cycles`.
    """
    table = panel.table
    known_ahead = [*options.future_inputs, *calendar_columns(cycles, panel.times[:1])]
    covariates = [*known_ahead, *options.static]
    sample = TrainingSample.of(panel, train)
    inputs = choose_inputs(options, target_spec, sample, time, known_ahead)
    table = table.reading_blanks_as(inputs.blanks)
    panel = dataclasses.replace(panel, table=table)
    has_labels = target_spec.layout is TargetLayout.LABELS
    _note_suspected_markers(sample, inputs.numeric if has_labels else [*inputs.numeric, *options.targets])

    fields: SchemaFields = {}
    scaled_by_series = []
    if options.scale_by == "series":
        numeric = dict.fromkeys([*options.targets, *inputs.numeric])
        scaled_by_series = [name for name in numeric if name not in covariates]
        fields["series_columns"] = scaled_by_series
        fields["series_scalers"] = fit_series_scalers(panel, scaled_by_series, options.targets, train, options.window)
    if has_labels:
        fields |= _class_fields(options, table, train)
    else:
        fields |= _numeric_target_fields(options, target_spec, table, train, scaled_by_series)
    if target_spec.layout is TargetLayout.FUTURE:
        fields |= _forecast_fields(options.targets, target_spec.horizon or 1, inputs, known_ahead)

    unscaled = [name for name in inputs.numeric if name in scaled_by_series or not _is_scaled(options, name)]
    input_scaler = _fit_scaler(table, inputs.numeric, "data.inputs", train, unscaled)
    input_scaler = _ignoring_constants(table, inputs.numeric, input_scaler, [*options.targets, *unscaled])
    timetable = fit_timetable(panel.longest_times())
    frequency = find_frequency(panel.longest_times()[: max(int(train.sum()), 2)])
    season = season_of_timetable(timetable) or season_of(frequency)
    long_season = None
    if target_spec.layout is TargetLayout.FUTURE and not (season or target_spec.seasons):
        found = find_seasons(sampled_series(panel, options.targets[0], train))
        season = found[0] if found else None
        long_season = found[1] if len(found) > 1 else None
    return Schema(
        inputs=inputs.numeric,
        input_scaler=input_scaler,
        categories=inputs.categories,
        embedded=inputs.embedded,
        blanks=inputs.blanks,
        shared_features=inputs.features_of(covariates),
        targets=options.targets,
        time=time_name(time),
        time_columns=time,
        date_order=panel.date_order,
        decimal=table.decimal,
        columns=[name for name in table.frame if name not in known_ahead or name in options.future_inputs],
        frequency=frequency,
        season=season,
        long_season=long_season,
        series_count=panel.series_count,
        window=options.window,
        timetable=timetable,
        time_zone=panel.time_zone(),
        calendar=cycles,
        carried=options.carry,
        **fields,
    )
