"""Recognises numbers that stand for dates: digits like 20210131, weeks, Unix time, and a spreadsheet's day numbers."""

import re
from typing import NamedTuple

import numpy as np
import pandas as pd

from rnnjax._src.base.errors import DataError
from rnnjax._src.data.readers.dates import US_WEEKS, week_starts
from rnnjax._src.data.readers.grid import folded
from rnnjax._src.data.readers.text_type import TEXT
from rnnjax._src.data.table.calendar import rank_by_regularity

# Formats by the number of digits. A day or a month that comes first may have lost its leading zero.
_YEAR_FIRST = {6: "%Y%m", 8: "%Y%m%d", 10: "%Y%m%d%H", 12: "%Y%m%d%H%M", 14: "%Y%m%d%H%M%S"}
_OTHER_ORDERS = {6: ("%y%m%d", "%d%m%y"), 7: ("%d%m%Y", "%m%d%Y"), 8: ("%d%m%Y", "%m%d%Y")}
_UNITS_IN_A_SECOND = {"s": 1, "ms": 1e3, "us": 1e6, "ns": 1e9}
_FIRST_UNIX_SECOND = 1e8  # 1973
_LAST_UNIX_SECOND = 4.2e9  # 2103


class NumericDates(NamedTuple):
    """Holds the dates that some numbers stand for, and the words in which a note says how they were read."""

    dates: pd.Series
    description: str
    order: str | None = None  # what new data must be read by, if it cannot show that itself


def is_called_a_date(name: str) -> bool:
    return re.search("date|datum", folded(name)) is not None


def _all_whole(numbers: pd.Series) -> bool:
    return bool((numbers.dropna() % 1 == 0).all())


def _year_first(numbers: pd.Series) -> NumericDates | None:
    """Reads numbers like 202101, 20210131 or 202101311800."""
    lowest = str(int(numbers.min()))
    highest = str(int(numbers.max()))
    time_format = _YEAR_FIRST.get(len(lowest))
    if time_format is None or len(highest) != len(lowest):
        return None
    if not ("1900" <= lowest[:4] <= highest[:4] < "2200" and _all_whole(numbers)):
        return None
    dates = pd.to_datetime(numbers.astype("Int64").astype(TEXT), format=time_format, errors="coerce")
    if dates.count() < numbers.count():
        return None
    return NumericDates(dates, f"dates written {time_format}")


def _year_and_week(numbers: pd.Series, name: str, trained_order: str | None) -> NumericDates | None:
    """Reads numbers like 202153, where the name, the training data or a step to the next year shows them as weeks."""
    if not (190_000 <= numbers.min() <= numbers.max() < 220_000 and _all_whole(numbers)):
        return None
    years, weeks = divmod(numbers.astype(float), 100)
    is_evident = re.search("week|wk|woche", folded(name)) or (weeks.max() > 12 and years.nunique() > 1)
    if weeks.max() > 54 or not (is_evident or trained_order in ("ISO weeks", US_WEEKS)):
        return None
    starts, numbering = week_starts(years, weeks, trained_order)
    return NumericDates(starts, "a year and its week", numbering or "ISO weeks")


def _in_other_orders(numbers: pd.Series, name: str) -> NumericDates | None:
    """Reads numbers like 31012021, 210131 or 2015.01, in the format that spaces them most evenly."""
    digits = len(str(int(numbers.max())))
    whole = _all_whole(numbers)
    formats: tuple[str, ...]
    if whole and digits in _OTHER_ORDERS:
        formats = _OTHER_ORDERS[digits]
        padded_digits = digits + digits % 2
        text = numbers.map(lambda number: f"{number:0{padded_digits}.0f}")
    elif not whole and digits == 4:
        formats = ("%Y.%m",)
        text = numbers.map("{:.2f}".format)
    else:
        return None

    candidates = {}
    for time_format in formats:
        dates = pd.to_datetime(text, format=time_format, errors="coerce")
        if dates.count() == numbers.count():
            candidates[time_format] = dates
    if not candidates:
        return None
    ranked, is_clear = rank_by_regularity(candidates)
    if not is_clear:
        raise DataError(
            f"column {name!r}: its dates can be read in two ways. "
            f"Set data.time_format to {ranked[0]!r} or {ranked[1]!r}."
        )
    return NumericDates(candidates[ranked[0]], f"dates written {ranked[0]}")


def numbers_as_dates(numbers: pd.Series, name: str, trained_order: str | None = None) -> NumericDates | None:
    """Returns the dates that the numbers of the column `name` stand for, or None if they seem to be plain numbers."""
    lowest = numbers.min()
    highest = numbers.max()
    if not (np.isfinite([lowest, highest]).all() and lowest > 0):
        return None
    found = _year_and_week(numbers, name, trained_order) or _year_first(numbers)
    if found is None and is_called_a_date(name):
        found = _in_other_orders(numbers, name)
    if found is not None:
        return found
    for unit, in_a_second in _UNITS_IN_A_SECOND.items():
        if _FIRST_UNIX_SECOND <= lowest / in_a_second <= highest / in_a_second <= _LAST_UNIX_SECOND:
            return NumericDates(pd.to_datetime(numbers, unit=unit).dt.round("us"), f"Unix time in {unit}")
    if 10_000 < lowest <= highest < 80_000 and "date" in folded(name):
        dates = pd.to_datetime(numbers, unit="D", origin="1899-12-30").dt.round("s")
        return NumericDates(dates, "a spreadsheet's day numbers")
    return None
