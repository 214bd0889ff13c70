"""A table that has been read gives its columns as numbers, labels or categories, and knows each row's source."""

import dataclasses
import re
import unicodedata
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
from jaxtyping import Bool, Float, Int, Real, Shaped

from rnnjax._src.base.errors import DataError, suggest
from rnnjax._src.base.host_arrays import chunks, release_pages
from rnnjax._src.data.readers.cell_rules import BLANK, CellRules, substitute, substitutions
from rnnjax._src.data.readers.numerals import GAPS, Numerals
from rnnjax._src.data.readers.text_type import TEXT
from rnnjax._src.data.schema import is_measurement

LINES_PER_FILE = 2**40  # a row's index is its file's number times this, plus its line
_LONGEST_FIXED_LABEL = 32  # text of a fixed width sorts faster, but makes every row as long as the longest


class Labels(NamedTuple):
    """Holds a column's values as integers, floats, booleans or text, and says where a value is present."""

    values: Shaped[np.ndarray, " rows"]
    present: Bool[np.ndarray, " rows"]


class Categories(NamedTuple):
    """Holds a code for each row of a column and the text of each code, and says where a value is present."""

    codes: Int[np.ndarray, " rows"]
    texts: Shaped[np.ndarray, " codes"]
    present: Bool[np.ndarray, " rows"]


def cells_of(column: pd.Series) -> pa.Array:
    """Returns a column as one Arrow array of text."""
    cells = pa.array(column.astype(TEXT), pa.large_string(), from_pandas=True)
    if isinstance(cells, pa.ChunkedArray):
        return cells.combine_chunks()
    return cells


def _float_copy(column: pd.Series) -> Float[np.ndarray, " rows"]:
    if column.dtype == np.float64:
        stored = column.to_numpy()
    else:
        stored = column.astype("Float64").to_numpy(np.float64, na_value=np.nan)
    values = np.array(stored)
    release_pages(stored)
    return values


def _stored_type(column: pd.Series) -> np.dtype:
    """Returns the NumPy type of a column's values, also where pandas holds them as nullable, Arrow or categories."""
    dtype = column.dtype
    if isinstance(dtype, pd.CategoricalDtype):
        dtype = dtype.categories.dtype
    dtype = getattr(dtype, "numpy_dtype", dtype)
    return dtype if isinstance(dtype, np.dtype) else np.dtype(object)


def category_text(text: str) -> str:
    """Writes a category the same whatever type a reader gave it: 1 is "1", even where it has become 1.0."""
    if text.lower() in ("true", "false"):
        return text.capitalize()
    return re.sub(r"^(-?\d+)\.0*$", r"\1", text)


@dataclasses.dataclass(frozen=True)
class Table:
    """Holds the columns of a file or a DataFrame, and converts them with errors that name the line at fault.

    A method's `key` is the config key that names the column, which an error starts with.

    Attributes:
        origin: what messages call the table, such as its path.
        frame: the columns, indexed by each row's place in the source, so that errors can name it after sorting.
        files: the files that the rows came from, or none where the source has no lines.
        rules: the markers and replacements of each of the user's own columns. One that is added later has none.
        decimal: the decimal mark of a column that does not show its own.
    """

    origin: str
    frame: pd.DataFrame
    files: Sequence[str]
    rules: Mapping[str, CellRules] = dataclasses.field(default_factory=dict)
    decimal: str = "."

    def locate(self, row: int | np.integer) -> str:
        """Says where the row at this position came from, like "prices.csv:412"."""
        file, line = divmod(int(self.frame.index[row]), LINES_PER_FILE)
        if self.files:
            return f"{self.files[file]}:{line}"
        return f"{self.origin}: row {line}"

    def column(self, name: str, key: str) -> pd.Series:
        """Returns a column as it is stored, or raises an error that suggests the nearest name."""
        if name not in self.frame:
            raise DataError(f"{key}: {self.origin} has no column {name!r}. {suggest(name, self.frame.columns)}")
        return self.frame[name]

    def take(self, rows: Int[np.ndarray, " chosen"]) -> "Table":
        """Copies the rows at these positions, a column at a time, so that a mapped table is never all in memory."""
        columns = {}
        for name, column in self.frame.items():
            columns[name] = column.array.take(rows)
            may_be_mapped = column.dtype.kind in "fM" and isinstance(column.dtype, np.dtype)
            if may_be_mapped:
                release_pages(column.to_numpy())
        return dataclasses.replace(self, frame=pd.DataFrame(columns, self.frame.index.take(rows), copy=False))

    def numeric_share(self, name: str) -> float:
        """Returns the share of numbers among a column's cells that are not gaps."""
        column = self.frame[name]
        if pd.api.types.is_numeric_dtype(column):
            return 1.0
        if isinstance(column.dtype, pd.CategoricalDtype):
            return 0.0
        numerals = self.numerals(name)
        if numerals.gaps.all():
            return 1.0
        return float(numerals.numbers[~numerals.gaps].mean())

    def rules_of(self, name: str) -> CellRules:
        return self.rules.get(name, CellRules())

    def reading_blanks_as(self, blanks: Mapping[str, str | float]) -> "Table":
        """Returns the table in which the blank cells of these columns stand for these values."""
        rules = dict(self.rules)
        for name, value in blanks.items():
            rules[name] = dataclasses.replace(rules[name], replace={**rules[name].replace, BLANK: value})
        return dataclasses.replace(self, rules=rules)

    def numbers(self, name: str, key: str) -> Float[np.ndarray, " rows"]:
        """Returns a column as a new float64 array, with its cells replaced, and NaN for gaps and infinities."""
        rules = self.rules_of(name)
        if rules.renames_numbers:
            raise DataError(
                f"data.replace: column {name!r} holds numbers. To give them names, list it in data.categories."
            )
        return self._numbers(name, key, rules)

    def time_numbers(self, name: str) -> Float[np.ndarray, " rows"]:
        """Returns a column of `data.time` as `numbers` does, but replaces no cell, since the hour 0 is no gap."""
        return self._numbers(name, "data.time", CellRules())

    def _numbers(self, name: str, key: str, rules: CellRules) -> Float[np.ndarray, " rows"]:
        column = self.column(name, key)
        if column.dtype.kind in "Mm":
            raise DataError(f"{key}: column {name!r} of {self.origin} holds times, not numbers. Name it in data.time.")
        values = _float_copy(column) if pd.api.types.is_numeric_dtype(column) else self._parse_numbers(name)
        pairs = substitutions([rules], _stored_type(column))
        for rows in chunks(len(values), 32):
            values[rows] = substitute(values[rows], pairs)
            values[rows][~is_measurement(values[rows])] = np.nan
        return values

    def labels(self, name: str, key: str) -> Labels:
        """Returns a column as class labels. Numbers become integers if all of them are whole."""
        column = self.column(name, key).infer_objects()
        if pd.api.types.is_bool_dtype(column):
            return Labels(values=column.to_numpy(bool, na_value=False), present=column.notna().to_numpy())
        if pd.api.types.is_numeric_dtype(column) and not self.rules_of(name).renames_numbers:
            numbers = self.numbers(name, key)
            present = ~np.isnan(numbers)
            if pd.api.types.is_integer_dtype(column) and not self.rules_of(name).replace:  # a float has fewer digits
                return Labels(values=np.where(present, column.to_numpy(np.int64, na_value=0), 0), present=present)
            numbers = np.where(present, numbers, 0)
            if (numbers == np.round(numbers)).all():
                numbers = numbers.astype(np.int64)
            return Labels(values=numbers, present=present)
        codes, texts, present = self._factorize(name, column, str)
        if max(map(len, texts)) <= _LONGEST_FIXED_LABEL:
            texts = texts.astype(str)
        return Labels(values=texts[codes], present=present)

    def categories(self, name: str) -> Categories:
        """Returns a column as categories. Two codes may have the same text."""
        column = self.column(name, "data.inputs")
        if pd.api.types.is_numeric_dtype(column) and not pd.api.types.is_bool_dtype(column):
            numbers = self._numbers(name, "data.inputs", CellRules(missing=self.rules_of(name).missing))
            found = self._factorize(name, pd.Series(numbers), category_text)
            is_marked = np.isnan(numbers) & ~np.isnan(_float_copy(column))
            return found._replace(present=found.present & ~is_marked)
        return self._factorize(name, column, category_text)

    def numerals(self, name: str, rows: slice = slice(None)) -> Numerals:
        """Examines a column of text. A cell that has a rule counts as a gap there."""
        return Numerals.of(cells_of(self.frame[name].iloc[rows]), list(self.rules_of(name).for_texts()))

    def parsed(self, name: str, numerals: Numerals, decimal: str) -> Real[np.ndarray, " rows"]:
        """Returns the numbers of a column of text, with those that replace a text."""
        values = numerals.values(decimal)
        replaced = self.rules_of(name).for_texts()
        if not replaced or not numerals.gaps.any():
            return values
        values = values.astype(np.float64)
        values[numerals.gaps] = self.frame[name][numerals.gaps].astype(TEXT).str.strip().map(replaced)
        return values

    def _parse_numbers(self, name: str) -> Float[np.ndarray, " rows"]:
        numerals = self.numerals(name)
        decimal = numerals.evident_decimal() or self.decimal
        unreadable = ~numerals.valid[decimal] & ~numerals.gaps
        if unreadable.any():
            row = unreadable.argmax()
            cell = self.frame[name].iloc[row]
            if numerals.numbers[row]:
                remedy = f"The decimal mark of this column is {decimal!r}. Correct the cell, or set data.decimal."
            else:
                remedy = (
                    f"If it marks a gap, set data.missing: [{cell!r}]. If it stands for a number, give that in "
                    f"data.replace: {{{cell!r}: ...}}. For a category, list the column in data.categories."
                )
            raise DataError(f"{self.locate(row)}: column {name!r}: cannot read {cell!r} as a number. {remedy}")
        return self.parsed(name, numerals, decimal).astype(np.float64)

    def _factorize(self, name: str, column: pd.Series, spelling: Callable[[str], str]) -> Categories:
        """Numbers a column's distinct cells, and writes each in its usual `spelling` or as what replaces it."""
        codes, distinct = pd.factorize(column)
        cells = [*(unicodedata.normalize("NFC", str(value).strip()) for value in distinct), BLANK]  # a gap is code -1
        rules = self.rules_of(name)
        markers = {category_text(str(marker)) for marker in rules.missing}
        replace = {category_text(cell): str(new) for cell, new in rules.replace.items()}
        texts = []
        present = []
        for cell in cells:
            key = category_text(cell)
            if key not in replace and key not in markers and cell in (*GAPS, "<NA>"):
                key = BLANK
            texts.append(spelling(replace.get(key, cell)))
            present.append(key not in markers and replace.get(key, key) != BLANK)
        return Categories(codes=codes, texts=np.array(texts, object), present=np.array(present)[codes])
