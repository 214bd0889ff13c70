"""Reads a table as the config says, and puts its rows in order: for training, or as new data for a trained run."""

import dataclasses
import datetime
import functools

import pandas as pd

from rnnjax._src.base.log import note
from rnnjax._src.data.readers.columns import Table
from rnnjax._src.data.readers.dialect import Dialect
from rnnjax._src.data.readers.table import Request, read_table
from rnnjax._src.data.readers.wide import looks_wide, to_long
from rnnjax._src.data.schema import Schema
from rnnjax._src.data.table.covariates import with_calendar, with_static
from rnnjax._src.data.table.options import TableOptions
from rnnjax._src.data.table.panel import Ordering, Panel, order_rows, with_breaks
from rnnjax._src.data.table.times import find_time_columns, note_possible_times


@dataclasses.dataclass(frozen=True)
class ReadRows:
    """Stands for a file or a DataFrame where some of its rows, which are already read and in order, are used again."""

    panel: Panel
    time_columns: list[str]


def request_of(options: TableOptions, schema: Schema | None = None) -> Request:
    """Tells the reader what the config says of a table, and with a `schema` also what training found."""
    series = options.id_columns
    named = [
        *options.targets,
        *(options.inputs or ()),
        *options.categorical,
        *(options.time or ()),
        *options.future_inputs,
        *options.static,
        *series,
        *options.columns_with_rules(),
    ]
    if options.sample_weight is not None:
        named.append(options.sample_weight)
    if options.group is not None:
        named.append(options.group)
    rules = functools.partial(options.cell_rules, schema)
    dialect = Dialect(
        delimiter=options.delimiter,
        decimal=options.decimal,
        encoding=options.encoding,
        header=options.header,
        sheet=options.sheet,
    )
    if schema is None:
        return Request(wanted=named, as_text=[*options.categorical, *series], rules=rules, dialect=dialect)
    text_labels = schema.targets if schema.classes and isinstance(schema.classes[0], str) else []
    return Request(
        wanted=[*schema.inputs, *schema.categories, *schema.time_columns, *named],
        as_text=[*schema.categories, *series, *text_labels],
        rules=rules,
        dialect=dialect,
        columns=schema.columns,
        decimal=schema.decimal,
    )


def _read_rows(options: TableOptions, source: object, request: Request) -> Table:
    table = read_table(source, request)
    return to_long(table, request.wanted) if options.wide else table


def _taken_as_time(table: Table, names: list[str]) -> str:
    return f"{table.origin}: column {' + '.join(map(repr, names))} is taken as the time."


def _put_in_order(options: TableOptions, table: Table, time: list[str], date_order: str | None, horizon: int) -> Panel:
    ordering = Ordering(
        time=time,
        series=options.id_columns,
        time_format=options.time_format,
        date_order=date_order,
        duplicates=options.duplicates,
    )
    panel = order_rows(table, ordering)
    if not time:
        return panel
    max_gap = options.max_gap
    if max_gap is None:
        max_gap = max(options.window // 2, 3)
    return with_breaks(panel, max_gap, span=options.window + horizon)


def read_training_data(options: TableOptions, source: object, horizon: int) -> tuple[Panel, list[str]]:
    """Returns the table to train on, and the columns that hold its time. It has no covariates yet."""
    if isinstance(source, ReadRows):
        return source.panel, source.time_columns
    table = _read_rows(options, source, request_of(options))
    time = options.time
    if time is None:
        taken = [*options.targets, *options.categorical, *(options.inputs or ()), *options.id_columns]
        time = find_time_columns(table, taken, options.id_columns)
        if time:
            note(f"{_taken_as_time(table, time)} Set data.time to choose another.")
        else:
            note_possible_times(table, [*options.targets, *options.id_columns], options.id_columns)
    if horizon and not time and looks_wide(table):
        note(f"{table.origin}: if each row is a series, set data.wide: true and no data.targets.")
    return _put_in_order(options, table, time, date_order=None, horizon=horizon), time


def _on_training_clock(panel: Panel, options: TableOptions, schema: Schema, is_text: bool) -> Panel:
    """Converts times to the zone of training, whose local hours and days the model has learnt."""
    times = panel.times
    if not isinstance(times, pd.DatetimeIndex) or times.tz is None or schema.time_zone == "":
        return panel
    latest = times.max()
    if schema.time_zone is None:
        if not is_text:
            return panel
        offset = datetime.timedelta(0) if "%z" in (options.time_format or "") else latest.utcoffset()
        return dataclasses.replace(panel, times=times.tz_convert(datetime.timezone(offset)))
    shift = abs(latest.tz_convert(schema.time_zone).utcoffset() - latest.utcoffset())
    # Where training saw one offset, another an hour away is the same clock in summer or in winter.
    is_other_season = schema.time_zone[0] in "+-" and shift <= datetime.timedelta(hours=1) and str(times.tz) != "UTC"
    if is_other_season or (not shift and len(set(times[-1000:].time)) == 1):
        return panel
    if shift and schema.calendar:
        note(f"{panel.table.origin}: calendar features go by the clock of training, which is {schema.time_zone}.")
    return dataclasses.replace(panel, times=times.tz_convert(schema.time_zone), given_zone=times.tz)


def read_new_data(options: TableOptions, schema: Schema, source: object) -> Panel:
    """Reads a table as the training data was read, and adds its covariates."""
    if isinstance(source, ReadRows):
        return with_calendar(source.panel, schema.calendar)
    table = _read_rows(options, source, request_of(options, schema))
    time = schema.time_columns
    if not set(time) <= set(table.frame):  # the same times may be joined, split or named otherwise
        taken = [*schema.inputs, *schema.targets, *schema.categories, *options.id_columns]
        found = find_time_columns(table, taken, options.id_columns)
        if found:
            note(_taken_as_time(table, found))
            time = found
    panel = _put_in_order(options, table, time, date_order=schema.date_order, horizon=schema.horizon or 0)
    panel = _on_training_clock(panel, options, schema, is_text=bool(time) and table.frame[time[0]].dtype.kind != "M")
    return with_calendar(with_static(panel, options.static), schema.calendar)
