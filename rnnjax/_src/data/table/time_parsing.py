"""Reads a table's time from the column, or the several columns, that hold it."""

import contextlib
import re
import warnings
from collections.abc import Sequence

import numpy as np
import pandas as pd
import pyarrow as pa
from jaxtyping import Float

from rnnjax._src.base.errors import DataError
from rnnjax._src.base.log import note
from rnnjax._src.base.process import warning_filters_restored
from rnnjax._src.data.readers.columns import Table
from rnnjax._src.data.readers.dates import parse_in_every_order, week_starts, with_century
from rnnjax._src.data.readers.text_type import TEXT
from rnnjax._src.data.readers.zones import in_own_zone
from rnnjax._src.data.table.calendar import rank_by_regularity
from rnnjax._src.data.table.numeric_dates import numbers_as_dates
from rnnjax._src.data.table.times import (
    FIELDS,
    columns_by_field,
    holds_clock_times,
    holds_durations,
    holds_written_dates,
)

# The times, with NaT where one cannot be read, and the order of their fields, like "%d-%m-%Y", if it had to be found.
Parsed = tuple[pd.Series, str | None]


def _choose_order(candidates: dict[str, pd.Series], trained_order: str | None, example: str, where: str) -> str:
    """Chooses among orders of day, month and year that read equally many dates, of which `example` is the first."""
    first = next(iter(candidates))
    if all(times.equals(candidates[first]) for times in candidates.values()):
        return first
    for order in candidates:
        if trained_order and order.lower() == trained_order.lower():
            return order

    ranked, is_clear = rank_by_regularity(candidates)
    separator = next(iter(re.findall(r"[-/.]", str(example))), "-")
    formats = {order: repr(order.replace("-", separator)) for order in candidates}
    if not is_clear:
        raise DataError(
            f"{where}: dates like {example!r} can be read day first or month first. "
            f"Set data.time_format to {' or '.join(formats.values())}."
        )
    note(f"{where}: dates are read as {formats[ranked[0]]}, which spaces them evenly. If not, set data.time_format.")
    return ranked[0]


def _parse_with_format(text: pd.Series, time_format: str) -> pd.Series:
    try:
        times = pd.to_datetime(text, format=time_format, errors="coerce", utc="%z" in time_format)
    except (ValueError, re.error) as error:
        raise DataError(f"data.time_format: {error}.") from None
    if not time_format.endswith("%z"):
        return times
    local = pd.to_datetime(text, format=time_format.removesuffix("%z"), errors="coerce", exact=False)
    return in_own_zone(local, local - times.dt.tz_localize(None))


def _parse_text(text: pd.Series, time_format: str | None, trained_order: str | None, where: str) -> Parsed:
    """Parses written dates: by the given format, as ISO 8601, or in the order of fields that reads the most."""
    if time_format is not None:
        formatted = _parse_with_format(text, time_format)
        if formatted.notna().all():
            return formatted, None
    if re.match(r"\d{4}-\d\d-\d\d", str(text.iloc[0])):
        # Mixed offsets are an error in pandas 3, and a warning in pandas 2.
        with (
            contextlib.suppress(ValueError, FutureWarning),
            warning_filters_restored(),
            warnings.catch_warnings(action="error", category=FutureWarning),
        ):
            return pd.to_datetime(text, format="ISO8601"), None

    by_order = parse_in_every_order(text)
    most_read = max((times.count() for times in by_order.values()), default=0)
    if time_format is not None:
        # A format that does not fit every cell, as when it leaves out the clock, still settles the order.
        order = "-".join(re.findall("%[dmyY]", time_format))
        if order in by_order:
            return by_order[order], order
        if formatted.count() >= most_read:
            return formatted, None
    candidates = {order: times for order, times in by_order.items() if times.count() == most_read}
    if not candidates:
        return pd.Series(pd.NaT, text.index), None
    order = _choose_order(candidates, trained_order, text.iloc[0], where)
    return candidates[order], order


def _parse_numbers(table: Table, name: str, trained_order: str | None) -> Parsed:
    """Returns the dates that a column of numbers stands for, or else the numbers, as integers if they are whole."""
    numbers = table.frame[name]
    if numbers.dtype.kind not in "iu" or numbers.hasnans:
        numbers = pd.Series(table.time_numbers(name), numbers.index)
    found = numbers_as_dates(numbers, name, trained_order)
    if found is not None:
        note(f"{table.origin}: column {name!r} is read as {found.description}.")
        return found.dates, found.order
    if (numbers % 1 == 0).all():
        return numbers.astype(np.int64), None
    return numbers, None


def _parse_column(table: Table, name: str, time_format: str | None, trained_order: str | None) -> Parsed:
    column = table.frame[name]
    if column.dtype.kind in "Mm":
        if isinstance(column.dtype, pd.ArrowDtype):
            column = pa.array(column).to_pandas(date_as_object=False).set_axis(column.index)
        return column, None
    if time_format is None and holds_durations(column):
        return pd.to_timedelta(column, errors="coerce"), None
    if time_format is None and not holds_written_dates(column) and table.numeric_share(name) > 0.5:
        return _parse_numbers(table, name, trained_order)
    text = column.astype(TEXT).str.strip()
    if time_format is not None and column.dtype.kind in "iu":  # a leading zero was lost
        text = text.str.zfill(text.str.len().max())
    if time_format is None and holds_clock_times(column):
        text = "1970-01-01 " + text
    return _parse_text(text, time_format, trained_order, f"{table.origin}: column {name!r}")


def _join_date_and_clock(date: pd.Series, clock: pd.Series) -> pd.Series:
    if date.dtype.kind == "M":
        day = date.dt.strftime("%Y-%m-%d")
    else:
        day = date.astype(TEXT).str.replace(r"(\.0|[ T]00:00\S*)$", "", regex=True)
    return day + " " + clock.astype(TEXT).str.strip()


def _hours_as_durations(hours: Float[np.ndarray, " rows"]) -> pd.TimedeltaIndex:
    """Converts hours of the day. If any is above 24, they are written like 0130 for half past one."""
    if np.nanmax(hours) > 24:
        return pd.to_timedelta(hours // 100 * 60 + hours % 100, unit="min")
    return pd.to_timedelta(60 * hours, unit="min")


def _add_time_of_day(days: pd.Series, table: Table, names: Sequence[str]) -> pd.Series:
    """Adds the column of hours that `names` starts with, and those of minutes and seconds if they follow."""
    if table.frame[names[0]].dtype.kind == "m":
        return days + _parse_column(table, names[0], None, None)[0]
    times = days + _hours_as_durations(table.time_numbers(names[0]))
    for name, unit in zip(names[1:], ("min", "s"), strict=False):
        times = times + pd.to_timedelta(table.time_numbers(name), unit=unit)
    return times


def _parse_field(table: Table, name: str, field: str) -> pd.Series:
    """Reads one field of the time as numbers, even if it is written like "March" or "Q3"."""
    column = table.frame[name]
    if table.numeric_share(name) >= 0.5:
        return pd.Series(table.time_numbers(name), column.index)
    if field == "month":
        return pd.to_datetime(column.astype(TEXT).str[:3], format="%b", errors="coerce").dt.month
    return pd.to_numeric(column.astype(TEXT).str.lstrip("QqWw"), errors="coerce")


def _parse_fields(table: Table, names: Sequence[str], trained_order: str | None) -> Parsed:
    """Builds dates from a column for each field. They are known by their names, or else go from the year down."""
    columns = columns_by_field(names)
    if len(columns) != len(names):
        columns = dict(zip(FIELDS, names, strict=False))
    fields = {field: _parse_field(table, name, field) for field, name in columns.items()}
    if "year" not in fields:
        raise DataError(f"data.time: {list(names)} has no year. List a date and a clock, or year, month, day, hour.")

    fields["year"] = with_century(fields["year"])
    days = {"month": 3 * fields.get("quarter", 1) - 2, "day": 1}
    days |= {field: fields[field] for field in ("year", "month", "day") if field in fields}
    times = pd.to_datetime(pd.DataFrame(days), errors="coerce")
    numbering = None
    if "week" in fields:
        times, numbering = week_starts(fields["year"], fields["week"], trained_order)
    if "yearday" in fields:
        times = times + pd.to_timedelta(fields["yearday"] - 1, unit="D")
    if "hour" in fields:
        clock = [columns[field] for field in ("hour", "minute", "second") if field in columns]
        times = _add_time_of_day(times, table, clock)
    return times, numbering


def _require_all_read(times: pd.Series, table: Table, names: Sequence[str]) -> None:
    unread = np.flatnonzero(times.isna())
    if not len(unread):
        return
    cells = [table.frame[name].iloc[unread[0]] for name in names]
    text = " ".join(str(cell) for cell in cells if not pd.isna(cell)).strip()
    if text:
        fault = f"cannot read {text!r} as a time. Correct it, or set data.time_format, like '%d/%m/%Y %H:%M'"
    else:
        fault = "the time is empty. Fill it in, or remove the row"
    raise DataError(
        f"{table.locate(unread[0])}: column {names[0]!r}: {fault}. "
        "With data.time: [], rows are taken in the file's order."
    )


def read_times(
    table: Table, names: Sequence[str], time_format: str | None, trained_order: str | None = None
) -> tuple[pd.Index, str | None]:
    """Returns each row's time, as a date or a plain number, and the order of the dates' fields if it had to be found.

    Args:
        table: the rows.
        names: the columns that hold the time: one, a date and a time of day, or fields from the year down.
        time_format: the format that the config gives.
        trained_order: the order of day and month in training, which settles a file too short to show its own.
    """
    first, *others = (table.column(name, "data.time") for name in names)
    if others and holds_clock_times(others[0]):
        text = _join_date_and_clock(first, others[0])
        times, order = _parse_text(text, time_format, trained_order, f"{table.origin}: column {names[0]!r}")
    else:
        times, order = _parse_column(table, names[0], time_format, trained_order)
        if others and times.dtype.kind == "M":
            times = _add_time_of_day(times, table, names[1:])
        elif others:
            times, order = _parse_fields(table, names, trained_order)
    _require_all_read(times, table, names)

    index = pd.Index(times)
    # Every format of a file gives the same unit, so that the same times have the same fingerprint.
    if index.dtype.kind in "Mm" and (index.unit != "ns" or not (index.asi8[:1000] % 1000).any()):
        index = index.as_unit("us")
    return index, order
