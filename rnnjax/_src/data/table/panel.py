"""Puts a table in order as a panel of time series: each series' rows together, oldest first."""

import dataclasses
import datetime
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
from jaxtyping import Bool, Int, Real

from rnnjax._src.base.errors import DataError
from rnnjax._src.base.log import note
from rnnjax._src.base.wording import plural
from rnnjax._src.data.readers.columns import Table
from rnnjax._src.data.table.calendar import as_numbers, find_frequency, steps_between
from rnnjax._src.data.table.time_parsing import read_times

RowMask = Bool[np.ndarray, " rows"]
_RECURRING_GAPS = 10  # so many long gaps may be nights or closed days
GAP_STEPS = 1.5  # times that are further apart have a step missing between them


@dataclasses.dataclass(frozen=True)
class Panel:
    """Holds one or more time series in a table, each series' rows together and oldest first.

    Attributes:
        table: the rows, in that order.
        borders: series n is the rows from `borders[n]` up to `borders[n + 1]`.
        times: each row's time, or its number within its series if there is no time column.
        date_order: the order of day, month and year in the file, if it had to be found.
        ids: each series' id, if columns give them. An id in several columns is a tuple.
        breaks: the rows that follow a gap too long for a window to span.
        given_zone: the zone that the times came in, if they were converted to that of training.
    """

    table: Table
    borders: Int[np.ndarray, " series+1"]
    times: pd.Index
    date_order: str | None = None
    ids: pd.Index | None = None
    breaks: Int[np.ndarray, " breaks"] = dataclasses.field(default_factory=lambda: np.empty(0, int))
    given_zone: datetime.tzinfo | None = None

    @property
    def lengths(self) -> Int[np.ndarray, " series"]:
        return np.diff(self.borders)

    @property
    def row_count(self) -> int:
        return int(self.borders[-1])

    @property
    def series_count(self) -> int:
        return len(self.borders) - 1

    def series_numbers(self) -> Int[np.ndarray, " rows"]:
        """Returns the number of each row's series."""
        return np.repeat(np.arange(self.series_count), self.lengths)

    def positions(self) -> Int[np.ndarray, " rows"]:
        """Returns each row's number within its series."""
        if self.series_count == 1:
            return np.arange(self.row_count)
        return np.arange(self.row_count) - np.repeat(self.borders[:-1], self.lengths)

    def series_keys(self) -> list[str]:
        """Returns the text under which a run stores facts of each series. It is the same for the ids 1 and 1.0."""
        if self.ids is None:
            return [""] * self.series_count
        parts = (self.ids.get_level_values(level).tolist() for level in range(self.ids.nlevels))
        return ["\t".join(str(part).removesuffix(".0") for part in series_id) for series_id in zip(*parts, strict=True)]

    def only(self, kept: RowMask) -> "Panel":
        """Returns the panel of these rows alone, without the series that have none of them."""
        if kept.all():
            return self
        rows = np.flatnonzero(kept)
        lengths = np.add.reduceat(kept, self.borders[:-1])
        return dataclasses.replace(
            self,
            table=self.table.take(rows),
            borders=np.r_[0, np.cumsum(lengths[lengths > 0])],
            times=self.times[rows],
            ids=None if self.ids is None else self.ids[lengths > 0],
            breaks=np.flatnonzero(np.isin(rows, self.breaks)),
        )

    def longest_times(self) -> pd.Index:
        """Returns the times of the longest series."""
        longest = self.lengths.argmax()
        return self.times[self.borders[longest] : self.borders[longest + 1]]

    def time_zone(self) -> str:
        """Returns the zone of the times, like "Europe/Oslo" or "-05:00", or "" if they have none."""
        return getattr(pa.array(self.times[:1]).type, "tz", None) or ""

    def split_at_breaks(self) -> "Panel":
        """Makes each stretch between long gaps a series of its own."""
        borders = np.union1d(self.borders, self.breaks)
        return dataclasses.replace(self, borders=borders, ids=None, breaks=self.breaks[:0])

    def with_columns(self, columns: dict[str, np.ndarray | pd.api.extensions.ExtensionArray]) -> "Panel":
        """Adds these columns, or replaces those of the same names."""
        if not columns:
            return self
        table = dataclasses.replace(self.table, frame=self.table.frame.assign(**columns))
        return dataclasses.replace(self, table=table)


class Ordering(NamedTuple):
    """Says how to put a table's rows in order. `date_order` is the one of training, and the rest are config keys."""

    time: Sequence[str]
    series: Sequence[str] = ()
    time_format: str | None = None
    date_order: str | None = None
    duplicates: str = "error"


def _is_plain_integer(text: str) -> bool:
    return text.isdecimal() and len(text) < 19 and str(int(text)) == text


def _number_ids(table: Table, name: str) -> tuple[Int[np.ndarray, " rows"], pd.Index]:
    """Returns a number for each cell of one id column, and the sorted ids that the numbers stand for."""
    column = table.column(name, "data.series")
    empty = np.flatnonzero(column.isna() | (column == ""))
    if len(empty):
        raise DataError(
            f"{table.locate(empty[0])}: column {name!r} is empty, so the row belongs to no series. Fill it in."
        )
    codes, ids = pd.factorize(column)
    texts = list(map(str, ids))
    # Short before long sorts 2 before 10, whether a file holds them as text or a DataFrame as numbers.
    order = sorted(range(len(ids)), key=lambda code: (len(texts[code]), texts[code]))
    if table.files and all(map(_is_plain_integer, texts)):
        ids = ids.astype(np.int64)
    return np.argsort(order)[codes], ids[order].rename(name)


def _number_series(table: Table, names: Sequence[str]) -> tuple[Int[np.ndarray, " rows"], pd.Index]:
    """Returns the number of each row's series, and the sorted ids that the numbers stand for."""
    codes, levels = zip(*(_number_ids(table, name) for name in names), strict=True)
    if len(names) == 1:
        return codes[0], levels[0]
    series = pd.Series(codes[0]).groupby(list(codes)).ngroup().to_numpy()
    _, first_rows = np.unique(series, return_index=True)
    return series, pd.MultiIndex(levels, [column[first_rows] for column in codes], names=names)


def _is_in_order(series: Int[np.ndarray, " rows"], ticks: Real[np.ndarray, " rows"]) -> bool:
    starts_series = series[1:] > series[:-1]
    goes_forward = (series[1:] == series[:-1]) & (ticks[1:] > ticks[:-1])
    return bool((starts_series | goes_forward).all())


def _rows_differ(
    table: Table, these: Int[np.ndarray, " pairs"], those: Int[np.ndarray, " pairs"]
) -> Bool[np.ndarray, " pairs"]:
    left = table.take(these).frame.reset_index(drop=True)
    right = table.take(those).frame.reset_index(drop=True)
    same = (left == right).fillna(False) | (left.isna() & right.isna())
    return ~same.all(axis=1).to_numpy()


def _drop_duplicates(
    table: Table,
    times: pd.Index,
    order: Int[np.ndarray, " rows"],
    repeats: Int[np.ndarray, " repeats"],
    ordering: Ordering,
) -> Int[np.ndarray, " kept"]:
    """Leaves out repeated rows. `repeats` are the places in `order` whose time is also that of the next."""
    differ = _rows_differ(table, order[repeats], order[repeats + 1])
    example = repeats[differ.argmax()]  # the first whose rows differ, or else the first
    earlier, later = order[example : example + 2]
    fault = f"{table.locate(later)}: the time {times[earlier]} is also at {table.locate(earlier)}"
    if differ.any() and ordering.duplicates == "error":
        raise DataError(
            f"{fault}, with other values ({len(repeats):,} repeats in all). If columns tell series apart, name them "
            "all in data.series (or 'file'). Otherwise data.duplicates: all keeps every row, in the file's order."
        )
    if ordering.duplicates == "all":
        note(f"{fault}. Of {len(repeats):,} such repeats, the {differ.sum():,} with other values are kept.")
        return np.delete(order, repeats[~differ] + 1)
    note(f"{fault}. {len(repeats):,} such repeats in all are left out.")
    if ordering.duplicates == "last":
        return np.delete(order, repeats)
    return np.delete(order, repeats + 1)


def _sort_rows(
    table: Table, series: Int[np.ndarray, " rows"], times: pd.Index, ordering: Ordering
) -> Int[np.ndarray, " kept"]:
    """Returns the rows to keep, by series and then by time."""
    ticks = as_numbers(times)
    order = np.lexsort((ticks, series))
    same_series = np.diff(series[order]) == 0
    if (np.diff(order)[same_series] < 0).any():
        note(f"{table.origin}: the rows were not in order of {ordering.time[0]!r}; they are used oldest first.")
    repeats = np.flatnonzero(same_series & (np.diff(ticks[order]) == 0))
    if len(repeats):
        return _drop_duplicates(table, times, order, repeats, ordering)
    return order


def order_rows(table: Table, ordering: Ordering) -> Panel:
    """Groups a table's rows by series and sorts them by time. A table that is already in order is not copied."""
    series = np.zeros(len(table.frame), np.int8)
    ids = None
    if ordering.series:
        series, ids = _number_series(table, ordering.series)
    times = pd.RangeIndex(len(table.frame))
    date_order = None
    if ordering.time:
        times, date_order = read_times(table, ordering.time, ordering.time_format, ordering.date_order)

    if not _is_in_order(series, as_numbers(times)):
        order = _sort_rows(table, series, times, ordering)
        table = table.take(order)
        times = times[order]
        series = series[order]
    borders = np.r_[0, np.flatnonzero(series[1:] != series[:-1]) + 1, len(series)]
    panel = Panel(table=table, borders=borders, times=times, date_order=date_order, ids=ids)
    if ordering.time:
        return panel
    return dataclasses.replace(panel, times=pd.Index(panel.positions()))


def _count_windows(borders: Int[np.ndarray, " series+1"], span: int) -> int:
    return int(np.maximum(np.diff(borders) - span + 1, 0).sum())


def _breaks_recur(panel: Panel, breaks: Int[np.ndarray, " breaks"], span: int) -> bool:
    """Tells whether there are so many breaks that they would cost over half of all windows."""
    if len(breaks) < _RECURRING_GAPS:
        return False
    return 2 * _count_windows(np.union1d(panel.borders, breaks), span) < _count_windows(panel.borders, span)


def with_breaks(panel: Panel, max_gap: int, span: int) -> Panel:
    """Reports the gaps in time, and marks those of over `max_gap` steps as breaks. An example has `span` rows."""
    steps = steps_between(panel.times, find_frequency(panel.longest_times()))
    after_gaps = np.setdiff1d(np.flatnonzero(steps > GAP_STEPS) + 1, panel.borders)
    if not len(after_gaps):
        return panel
    gap_steps = steps[after_gaps - 1]
    breaks = after_gaps[gap_steps > max_gap + GAP_STEPS]
    if not len(breaks):
        effect = f"None is over {max_gap:,} steps (data.max_gap), so windows span them."
    elif _breaks_recur(panel, breaks, span):
        effect = "They recur, as nights or closed days do, so windows span them."
        breaks = breaks[:0]
    else:
        effect = f"Windows do not span the {len(breaks):,} of over {max_gap:,} steps (data.max_gap)."
    row = after_gaps[gap_steps.argmax()]
    note(
        f"{panel.table.locate(row)}: the time jumps from {panel.times[row - 1]} to {panel.times[row]} "
        f"(the longest of {plural(len(after_gaps), 'gap')}). {effect}"
    )
    return dataclasses.replace(panel, breaks=breaks)
