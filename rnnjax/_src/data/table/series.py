"""A table put in order: each series' rows together, oldest first."""

import dataclasses
import itertools
from collections.abc import Iterator

import numpy as np
import pandas as pd

from rnnjax._src.data.table.calendar import find_frequency, read_times
from rnnjax._src.data.table.reader import Table
from rnnjax._src.spec.errors import DataError
from rnnjax._src.spec.notes import note


@dataclasses.dataclass(frozen=True)
class Series:
    table: Table
    borders: np.ndarray  # series n is rows borders[n] to borders[n + 1]
    times: pd.Index  # row numbers within each series when there is no time column
    time_format: str | None
    ids: pd.Index | None  # one a series

    @property
    def lengths(self) -> np.ndarray:
        return np.diff(self.borders)

    def spans(self) -> Iterator[slice]:
        return itertools.starmap(slice, itertools.pairwise(self.borders.tolist()))

    def members(self) -> np.ndarray:
        """The number of each row's series."""
        return np.repeat(np.arange(len(self.lengths)), self.lengths)

    def positions(self) -> np.ndarray:
        """Each row's number within its series."""
        return np.arange(self.borders[-1]) - np.repeat(self.borders[:-1], self.lengths)

    def longest_times(self) -> pd.Index:
        at = self.lengths.argmax()
        return self.times[self.borders[at] : self.borders[at + 1]]


def order_rows(table: Table, time: str | None, series: str | None, time_format: str | None) -> Series:
    rows = len(table.frame)
    member, ids = (np.zeros(rows, int), None) if series is None else _number_series(table, series)
    times, time_format = (pd.RangeIndex(rows), None) if time is None else read_times(table, time, time_format)
    clock = times.asi8 if isinstance(times, pd.DatetimeIndex) else times.to_numpy()
    order = np.lexsort((clock, member))
    within = np.diff(member[order]) == 0
    if (np.diff(order)[within] < 0).any():
        note(f"{table.origin}: the rows were not in order of {time!r}; they are used oldest first.")
    for at in np.flatnonzero(within & (np.diff(clock[order]) == 0))[:1]:
        remedy = "Remove one." if series else "Remove one, or name the column that tells series apart in data.series."
        raise DataError(
            f"{table.place(order[at + 1])}: the time {times[order[at]]} is also at {table.place(order[at])}. {remedy}"
        )
    table = dataclasses.replace(table, frame=table.frame.take(order))
    if time is not None and within.any():
        _note_jumps(table, times[order], np.where(within, np.diff(clock[order]), np.nan))
    ordered = Series(table, np.r_[0, np.flatnonzero(~within) + 1, rows], times[order], time_format, ids)
    return ordered if time is not None else dataclasses.replace(ordered, times=pd.Index(ordered.positions()))


def _note_jumps(table: Table, times: pd.Index, steps: np.ndarray) -> None:
    """`steps` leads from each row to the next, and is NaN between series."""
    trading_days = find_frequency(times[: np.argmax(np.isnan(np.r_[steps, np.nan])) + 1]) == "B"
    jumps = np.flatnonzero(steps > (4.5 if trading_days else 1.5) * np.nanmedian(steps))
    if len(jumps):
        note(
            f"{table.place(jumps[0] + 1)}: the time jumps from {times[jumps[0]]} to {times[jumps[0] + 1]} "
            f"({len(jumps):,} such jumps in all). Rows count as consecutive steps all the same."
        )


def _number_series(table: Table, name: str) -> tuple[np.ndarray, pd.Index]:
    column = table.column(name, "data.series")
    for at in np.flatnonzero(column.isna() | (column.astype(str) == ""))[:1]:
        raise DataError(f"{table.place(at)}: column {name!r} is empty, so the row belongs to no series. Fill it in.")
    member, ids = pd.factorize(column)
    text = [str(each) for each in ids]
    # Short before long sorts 2 before 10, whether a file holds them as text or a DataFrame as numbers.
    order = sorted(range(len(ids)), key=lambda at: (len(text[at]), text[at]))
    if table.first_line and all(each.isdecimal() and len(each) < 19 and str(int(each)) == each for each in text):
        ids = ids.astype(np.int64)
    return np.argsort(order)[member], ids[order]
