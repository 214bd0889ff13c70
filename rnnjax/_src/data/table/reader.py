"""The one reader of tables, for training, evaluation and prediction: files and DataFrames to typed columns."""

import dataclasses
import os
import re
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from pyarrow import csv

from rnnjax._src.data.source import existing
from rnnjax._src.spec.errors import DataError, suggest

_GAPS = ("", "NA", "N/A", "n/a", "#N/A", "NaN", "nan", "null", "NULL", "?")
_SPELT_NUMBER = r"[\s$€£¥(+-]*\d[\d.,' ]*[\s$€£¥%)]*"


@dataclasses.dataclass(frozen=True)
class Table:
    origin: str
    frame: pd.DataFrame  # indexed by each row's position in the source, so that errors can name it after sorting
    first_line: int | None  # of the first row, where the source has lines
    missing: Sequence[str | float]

    def place(self, at: int) -> str:
        row = self.frame.index[at]
        return f"{self.origin}: row {row}" if self.first_line is None else f"{self.origin}:{row + self.first_line}"

    def column(self, name: str, key: str) -> pd.Series:
        """`key` is the config key that names the column."""
        if name not in self.frame:
            raise DataError(f"{key}: {self.origin} has no column {name!r}. {suggest(name, self.frame.columns)}")
        return self.frame[name]

    def _gaps(self, column: pd.Series) -> pd.Series:
        return column.isna() | column.astype(str).str.strip().isin([*_GAPS, *map(str, self.missing)])

    def numeric_share(self, name: str, rows: np.ndarray) -> float:
        """The share of the column's values, in the given rows, that are numbers."""
        column = self.frame[name]
        if pd.api.types.is_numeric_dtype(column):
            return 1.0
        if isinstance(column.dtype, pd.CategoricalDtype):
            return 0.0
        values = column[rows][~self._gaps(column[rows])]
        # "1.234,5" and "$5" count, so that they are refused as numbers and not quietly taken for categories.
        numbers = pd.to_numeric(values, errors="coerce").notna() | values.astype(str).str.fullmatch(_SPELT_NUMBER)
        return float(numbers.mean()) if len(values) else 1.0

    def numbers(self, name: str, key: str) -> np.ndarray:
        """float64, with NaN for gaps."""
        column = self.column(name, key)
        if column.dtype.kind in "Mm":
            raise DataError(f"{key}: column {name!r} of {self.origin} holds times, not numbers. Name it in data.time.")
        if not pd.api.types.is_numeric_dtype(column):
            gaps = self._gaps(column)
            parsed = pd.to_numeric(column.astype(object).mask(gaps), errors="coerce")
            for at in np.flatnonzero(parsed.isna() & ~gaps)[:1]:
                raise DataError(
                    f"{self.place(at)}: column {name!r}: cannot read {column.iloc[at]!r} as a number. If it marks a "
                    f"gap, set data.missing: [{column.iloc[at]!r}]. For a category, list the column in data.categories."
                )
            column = parsed
        values = column.to_numpy(np.float64, na_value=np.nan)
        markers = pd.to_numeric(pd.Series(list(self.missing), dtype=object), errors="coerce").to_numpy(np.float64)
        return np.where(np.isinf(values) | np.isin(values, markers), np.nan, values)

    def labels(self, name: str, key: str) -> tuple[np.ndarray, np.ndarray]:
        """Values as integers, booleans or text, and where they are present."""
        column = self.column(name, key).infer_objects()
        if pd.api.types.is_bool_dtype(column):
            return column.to_numpy(bool, na_value=False), column.notna().to_numpy()
        if pd.api.types.is_numeric_dtype(column):
            numbers = self.numbers(name, key)
            present = ~np.isnan(numbers)
            numbers = np.where(present, numbers, 0)
            return numbers.astype(np.int64) if (numbers == np.round(numbers)).all() else numbers, present
        return column.astype(str).str.strip().to_numpy(str, na_value=""), ~self._gaps(column).to_numpy()

    def categories(self, name: str) -> tuple[np.ndarray, np.ndarray]:
        """Values as text, and where they are present. The code 1 is "1", even where a gap has made it 1.0."""
        values, present = self.labels(name, "data.inputs")
        distinct, inverse = np.unique(values, return_inverse=True)
        return np.array([re.sub(r"^(-?\d+)\.0*$", r"\1", str(each)) for each in distinct])[inverse], present


def read_table(source: Any, text_columns: Collection[str], missing: Sequence[str | float]) -> Table:
    first_line = None
    if isinstance(source, str | os.PathLike):
        origin, path = os.fspath(source), existing(source)
        try:
            if path.is_dir() or path.suffix.lower() in (".parquet", ".pq"):
                frame = pd.read_parquet(path)
            else:
                frame, first_line = _read_csv(path, text_columns), 2
        except (pa.ArrowException, OSError, ValueError) as error:
            raise DataError(
                f"{origin}: cannot read it as a table: {str(error)[:300]!r}. It must be Parquet, or UTF-8 CSV with one "
                "header row and as many cells in every row."
            ) from None
    elif isinstance(source, pd.DataFrame | pd.Series):
        origin, frame = "the DataFrame", pd.DataFrame(source)
    else:
        raise DataError(
            f"a table is a file or a DataFrame, not {type(source).__name__}. For x and y use data.type: arrays."
        )
    named = [name for name in frame.index.names if name is not None and name not in frame.columns]
    if named:
        frame = frame.reset_index(named)
    elif isinstance(frame.index, pd.DatetimeIndex | pd.PeriodIndex) and not frame.index.name and "time" not in frame:
        frame = frame.reset_index(names="time")
    frame = frame.reset_index(drop=True).rename(columns=str)
    for name in frame.columns[frame.columns.duplicated()]:
        raise DataError(f"{origin}: two columns are named {name!r}. Rename one.")
    if first_line:  # as a spreadsheet leaves them: nothing but separators
        blank = (frame.isna() | frame.isin([""])).all(axis=1)
        frame = frame[~blank[::-1].cummin()[::-1]]
    if frame.empty:
        raise DataError(f"{origin}: the table has no rows.")
    periods = {name: frame[name].dt.to_timestamp() for name in frame if isinstance(frame[name].dtype, pd.PeriodDtype)}
    return Table(origin, frame.assign(**periods), first_line, missing)


def _read_csv(path: Path, text_columns: Collection[str]) -> pd.DataFrame:
    with pa.input_stream(path) as stream:
        header = stream.read(2**16).split(b"\n")[0]
    delimiter = max(",;\t", key=lambda each: header.count(each.encode()))
    table = csv.read_csv(
        path,
        parse_options=csv.ParseOptions(delimiter=delimiter, newlines_in_values=True),
        convert_options=csv.ConvertOptions(column_types=dict.fromkeys(text_columns, pa.string()), null_values=_GAPS),
    )
    for field in table.schema:
        if pa.types.is_binary(field.type):
            raise ValueError(f"column {field.name} is not UTF-8 text")
    return table.to_pandas(date_as_object=False)
