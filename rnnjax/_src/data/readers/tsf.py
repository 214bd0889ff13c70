"""Reads the `.tsf` format of the Monash forecasting archive as a long table, with a row for each step of each series.

Tags such as `@attribute series_name string` and `@frequency monthly` come first. Each line after `@data` is a series:
its attributes and then its values, separated by colons, with commas between the values and `?` for a gap.
"""

import re
from pathlib import Path

import numpy as np
import pandas as pd

from rnnjax._src.base.errors import DataError
from rnnjax._src.base.log import note
from rnnjax._src.base.text_files import read_text

_MONTHS = {"yearly": 12, "quarterly": 3, "monthly": 1}
_SECONDS = {"weekly": 604_800, "daily": 86_400, "hourly": 3600, "half_hourly": 1800, "minutely": 60}
_SECONDS_IN_UNIT = {"hours": 3600, "minutes": 60, "seconds": 1}


def read_tsf(path: Path, encoding: str | None = None) -> pd.DataFrame:
    """Returns the columns `series_name`, `time` and `value`, and the other attributes of each series."""
    types: dict[str, str] = {}
    frequency = ""
    rows, series = [], []
    lines = read_text(path, DataError, encoding=encoding).split("\n")
    for number, line in enumerate(map(str.strip, lines), 1):
        try:
            if line.lower().startswith("@attribute"):
                _, name, types[name] = line.split()
            elif line.lower().startswith("@frequency"):
                frequency = line.lower().split()[-1]
            elif line and line[0] not in "#@":
                *cells, values = line.split(":")
                if len(cells) != len(types):
                    raise ValueError(f"it has {len(cells)} attributes, and the header names {len(types)}")
                rows.append([_attribute(cell, kind) for cell, kind in zip(cells, types.values(), strict=True)])
                series.append(np.array(values.replace("?", "nan").split(","), float))
        except ValueError as error:
            raise DataError(f"{path}:{number}: cannot read this line as .tsf: {error!s:.200}. Correct it.") from None
    if not series:
        raise DataError(f"{path}: there are no series in this file.")

    attributes = pd.DataFrame(rows, columns=list(types))
    if "series_name" not in attributes:
        attributes["series_name"] = np.arange(1, len(series) + 1)
    frame = attributes.iloc[np.repeat(np.arange(len(series)), list(map(len, series)))]
    time = frame.groupby(level=0).cumcount().to_numpy()
    starts = [name for name, kind in types.items() if kind == "date"][:1]
    if starts:
        time = _dates(frame[starts[0]].to_numpy("datetime64[s]"), time, frequency, path)
    return frame.drop(columns=starts).reset_index(drop=True).assign(time=time, value=np.concatenate(series))


def _attribute(cell: str, kind: str) -> object:
    if kind == "date":  # colons separate the attributes, so a time is written 08-30-00
        return np.datetime64(re.sub(r" (\d\d)-(\d\d)-(\d\d)$", r" \1:\2:\3", cell), "s")
    return float(cell) if kind == "numeric" else cell


def _dates(starts: np.ndarray, steps: np.ndarray, frequency: str, path: Path) -> np.ndarray:
    """Returns the date so many steps after each start, or the steps themselves if the frequency is not known."""
    if frequency in _MONTHS:
        first = starts.astype("datetime64[M]")
        months = first + steps * np.timedelta64(_MONTHS[frequency], "M")
        last_days = (months + np.timedelta64(1, "M")).astype(starts.dtype) - np.timedelta64(1, "D")
        ends_month = (starts + np.timedelta64(1, "D")).astype(first.dtype) > first
        return np.where(ends_month, last_days, np.minimum(months + (starts - first), last_days))
    if frequency in _SECONDS:
        return starts + steps * np.timedelta64(_SECONDS[frequency], "s")
    if counted := re.fullmatch(r"([1-9]\d{0,3})_(hours|minutes|seconds)", frequency):
        return starts + steps * np.timedelta64(int(counted[1]) * _SECONDS_IN_UNIT[counted[2]], "s")
    note(f"{path}: the frequency {frequency!r} is not known, so the steps are numbered and not dated.")
    return steps
