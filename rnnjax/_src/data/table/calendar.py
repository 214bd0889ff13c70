"""The spacing of times: finding it, counting in it, and continuing it."""

import re

import numpy as np
import pandas as pd
from pandas.tseries.frequencies import to_offset

_DAY = pd.Timedelta(days=1)
_MONTHS = "months"  # a frequency of ours: the same day of every nth month
_SAMPLED = 100_000
HOLIDAYS_IN_A_ROW = 4


def find_frequency(times: pd.Index) -> str | None:
    """The commonest spacing of one series' sorted dates."""
    if not isinstance(times, pd.DatetimeIndex) or len(times) < 2:
        return None
    times = times[:_SAMPLED].tz_localize(None)
    step = pd.Series(times).diff().mode()[0]
    if step >= 28 * _DAY and (months := int(pd.Series(times.year * 12 + times.month).diff().mode()[0])):
        if times.is_month_end.all():
            return f"{months}ME"
        if times.day.nunique() == 1:
            return f"{months}{_MONTHS}"
        if (times.day_of_week < 5).all() and (times.days_in_month - times.day < 5).all():
            return f"{months}BME"
        if (times.day_of_week < 5).all() and (times.day < 6).all():
            return f"{months}BMS"
    if step == _DAY and len(times) > 10 and (times.day_of_week < 5).all():
        return "B"
    return f"{step.days}D" if step.days > 1000 or step % _DAY == pd.Timedelta(0) else to_offset(step).freqstr


def _months(frequency: str | None) -> int:
    found = re.fullmatch(rf"(\d+)(?:B?ME|BMS|{_MONTHS})", frequency or "")
    return int(found[1]) if found else 0


def steps_between(times: pd.Index, frequency: str | None) -> np.ndarray:
    """From each time to the next, in steps of the calendar. A weekend or a holiday on trading days is no gap."""
    if not isinstance(times, pd.DatetimeIndex):
        steps = np.diff(times.to_numpy())
        forwards = steps[:_SAMPLED][steps[:_SAMPLED] > 0]
        return steps / (np.median(forwards) if len(forwards) else 1)
    if months := _months(frequency):
        return np.diff(times.year * 12 + times.month) / months
    if frequency == "B":
        days = times.tz_localize(None).to_numpy().astype("datetime64[D]")
        steps = np.busday_count(days[:-1], days[1:])
        return np.where(steps <= 1 + HOLIDAYS_IN_A_ROW, 1, steps)
    if (frequency or "1D").endswith("D"):  # any number of days, which a Timedelta could not hold
        return np.diff(times.asi8) / (_DAY / pd.Timedelta(1, times.unit)) / int((frequency or "1D")[:-1])
    return np.diff(times.asi8) / (pd.Timedelta(to_offset(frequency)) / pd.Timedelta(1, times.unit))


def season_of(frequency: str | None) -> int | None:
    """Steps in the shortest natural cycle: a day, a week or a year."""
    if frequency is None:
        return None
    if months := _months(frequency):
        cycle = 12 / months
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
