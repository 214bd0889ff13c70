"""Time columns: reading them, finding their spacing, and continuing them."""

import warnings
from collections.abc import Collection

import numpy as np
import pandas as pd
from pandas.tseries.api import guess_datetime_format
from pandas.tseries.frequencies import to_offset

from rnnjax._src.data.table.reader import Table
from rnnjax._src.spec.errors import DataError
from rnnjax._src.spec.notes import note

_DAY = pd.Timedelta(days=1)
_DATE_START = r"\s*(?:\d{4}[-/]\d\d?(?:$|[-/])|\d\d?[-/.]\d\d?[-/.]\d{4})"
_MONTHS = "months"  # a frequency of ours: the same day of every nth month


def find_time_column(table: Table, taken: Collection[str | None]) -> str | None:
    """The first column of dates, or of text that looks like dates, among those with no other part to play."""
    for name, column in table.frame.items():
        sample = column.dropna()[:100].astype(str)
        written = column.dtype.kind == "O" and len(sample) and sample.str.match(_DATE_START).all()
        if name not in taken and (column.dtype.kind == "M" or written):
            return name
    return None


def read_times(table: Table, name: str, time_format: str | None) -> tuple[pd.Index, str | None]:
    """Dates or plain numbers, and the format that read the dates if one was needed."""
    column = table.column(name, "data.time")
    numbers = None if column.dtype.kind == "M" else pd.to_numeric(column, errors="coerce")
    eight_digits = time_format is None and numbers is not None and numbers.between(1900_01_01, 2199_12_31).all()
    if eight_digits and pd.to_datetime(column.astype(str), format="%Y%m%d", errors="coerce").notna().all():
        note(f"{table.origin}: column {name!r} is read as dates written YYYYMMDD.")
        time_format = "%Y%m%d"
    if numbers is None:
        times = column
    elif time_format is None and numbers.notna().all():
        times = numbers
    else:
        times, time_format = _parse_dates(
            column.astype(str).str.strip(), time_format, f"{table.origin}: column {name!r}"
        )
    for at in np.flatnonzero(times.isna())[:1]:
        cell = "an empty cell" if pd.isna(column.iloc[at]) else repr(str(column.iloc[at]))
        raise DataError(
            f"{table.place(at)}: column {name!r}: cannot read {cell} as a time. "
            "Correct it, or set data.time_format, like '%d/%m/%Y %H:%M'."
        )
    return pd.Index(times), time_format


def _parse_dates(text: pd.Series, time_format: str | None, place: str) -> tuple[pd.Series, str | None]:
    def parse(pattern: str) -> pd.Series:
        try:
            return pd.to_datetime(text, format=pattern, errors="coerce")
        except ValueError:
            try:  # mixed offsets, as around a change to summer time: all take that of the latest
                universal = pd.to_datetime(text, format=pattern, errors="coerce", utc=True)
                return universal.dt.tz_convert(pd.to_datetime(text[universal.idxmax()], format=pattern).tz)
            except ValueError as error:
                raise DataError(f"data.time_format: {error}.") from None

    if time_format is not None and (parsed := parse(time_format)).notna().any():
        return parsed, time_format
    if (parsed := parse("ISO8601")).notna().any():
        return parsed, None
    with warnings.catch_warnings(action="ignore"):
        guesses = {guess_datetime_format(str(text.iloc[0]), dayfirst=first) for first in (False, True)}
    readings = {pattern: parse(pattern) for pattern in sorted(filter(None, guesses)) if not pattern.startswith("%Y/%d")}
    if len(readings) == 2 and all(each.notna().all() for each in readings.values()):
        raise DataError(
            f"{place}: dates like {text.iloc[0]!r} can be read day first or month first. "
            f"Set data.time_format to {' or '.join(map(repr, readings))}."
        )
    best = max(readings, key=lambda pattern: readings[pattern].count(), default=None)
    return readings.get(best, parsed), best


def find_frequency(times: pd.Index) -> str | None:
    """The commonest spacing of one series' sorted dates."""
    if not isinstance(times, pd.DatetimeIndex) or len(times) < 2:
        return None
    step = pd.Series(times).diff().mode()[0]
    if step >= 28 * _DAY and (times.is_month_end.all() or times.day.nunique() == 1):
        months = int(pd.Series(times.year * 12 + times.month).diff().mode()[0])
        return f"{months}{'ME' if times.is_month_end.all() else _MONTHS}"
    if step == _DAY and len(times) > 10 and (times.day_of_week < 5).all():
        return "B"
    return f"{step.days}D" if step % _DAY == pd.Timedelta(0) else to_offset(step).freqstr


def season_of(frequency: str | None) -> int | None:
    """Steps in the shortest natural cycle: a day, a week or a year."""
    if frequency is None:
        return None
    if frequency.endswith(("ME", _MONTHS)):
        cycle = 12 / int(frequency.removesuffix("ME").removesuffix(_MONTHS))
    elif frequency[-1] in "BD":
        cycle = {"B": 5, "1D": 7, "7D": 52}.get(frequency, 0)
    else:
        cycle = _DAY / pd.Timedelta(to_offset(frequency))
    return int(cycle) if cycle > 1 and cycle == int(cycle) else None


def continue_times(times: pd.Index, frequency: str | None, steps: int) -> pd.Index:
    """The `steps` times after the last of one series."""
    if not isinstance(times, pd.DatetimeIndex):
        step = pd.Series(np.diff(times)).mode()[0] if len(times) > 1 else 1
        return pd.Index(times[-1] + step * np.arange(1, steps + 1))
    frequency = frequency or find_frequency(times) or "1D"
    if frequency.endswith(_MONTHS):
        offset = pd.DateOffset(months=int(frequency.removesuffix(_MONTHS)))
    else:
        offset = to_offset(frequency)
    return pd.DatetimeIndex([times[-1] + offset * ahead for ahead in range(1, steps + 1)])
