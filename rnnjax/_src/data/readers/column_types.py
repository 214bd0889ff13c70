"""Turns a table's columns of text into numbers and booleans, and finds out the decimal mark of each."""

import dataclasses
import re
from collections.abc import Collection

import pandas as pd
import pyarrow as pa

from rnnjax._src.base.errors import DataError
from rnnjax._src.base.log import note
from rnnjax._src.data.readers.columns import Table, category_text, cells_of
from rnnjax._src.data.readers.numerals import GAPS, Numerals
from rnnjax._src.data.readers.text_type import TEXT

_PROBED_ROWS = 2000
_CODE = re.compile(r"0\d+|\d{16,}")  # as a number it would lose its zeros, or digits


@dataclasses.dataclass(frozen=True)
class DecimalHints:
    """Holds what is known of a table's decimal mark before its columns are examined.

    Attributes:
        configured: the mark that the config sets, which overrides all else.
        earlier: the mark of the training data, or of an earlier file of the same table.
        parsed: the mark of the columns that the file's reader has already made numbers.
        delimiter: the file's delimiter. A semicolon suggests a decimal comma, and a comma speaks against one.
    """

    configured: str | None
    earlier: str | None
    parsed: str | None
    delimiter: str | None


def _decimal_of(table: Table, name: str, numerals: Numerals, evident: set[str], hints: DecimalHints) -> str:
    """Returns a column's decimal mark: the one that its cells show, or else the one `evident` in the other columns."""
    own = hints.configured or numerals.evident_decimal()
    if own:
        return own
    if len(evident) == 1:
        return next(iter(evident))

    column = table.frame[name]
    commas = numerals.ambiguous(",")
    if hints.delimiter != "," and hints.earlier and (commas.any() or hints.delimiter == ";"):
        return hints.earlier
    if hints.delimiter == "," and commas.any():
        if not (numerals.numbers & ~commas).any():
            row = commas.argmax()
            note(
                f"{table.locate(row)}: column {name!r}: the comma in {column.iloc[row]!r} is read as a "
                "thousands separator. If it is a decimal mark, set data.decimal: ','."
            )
        return "."

    # 1.250 may well be a whole number beside semicolons or a euro sign, or beside 987 where commas are no delimiter.
    points = numerals.ambiguous(".")
    beside_whole_numbers = hints.delimiter not in (",", None) and (numerals.numbers & ~points).any()
    ambiguous = commas
    if not evident and (hints.delimiter == ";" or beside_whole_numbers or "€" in numerals.currencies):
        ambiguous = commas | points
    if ambiguous.any():
        row = ambiguous.argmax()
        raise DataError(
            f"{table.locate(row)}: column {name!r}: {column.iloc[row]!r} can be a fraction or thousands, "
            "and no other cell shows which. Set data.decimal to ',' or '.'."
        )
    return "."


def _as_booleans(column: pd.Series, probe: pa.Array) -> pd.Series | None:
    """Converts a column whose every cell is true, false or a gap. A `probe` of its cells rules most others out."""
    words = {str(cell).lower() for cell in probe.unique().to_pylist() if cell not in GAPS}
    if not words <= {"true", "false", "none"}:
        return None
    lowered = column.astype(TEXT).str.lower()
    if not (lowered.isin(["true", "false"]) | column.isna() | column.isin(GAPS)).all():
        return None
    return lowered.map({"true": True, "false": False}).astype("boolean")


def _examine(table: Table, text_columns: Collection[str]) -> tuple[dict[str, Numerals], dict[str, pd.Series]]:
    """Returns the numerals of the text columns that hold mostly numbers, and the columns that hold booleans."""
    numeric = {}
    booleans = {}
    for name, column in table.frame.items():
        if column.dtype.kind != "O" or isinstance(column.dtype, pd.CategoricalDtype) or name in text_columns:
            continue
        probed = slice(None, None, len(column) // _PROBED_ROWS + 1)
        if table.numerals(name, probed).numbers_make_up(0.25):
            numerals = table.numerals(name)
            if numerals.numbers_make_up(0.5):
                numeric[name] = numerals
            continue
        converted = _as_booleans(column, cells_of(column.iloc[probed]))
        if converted is not None:
            booleans[name] = converted
    return numeric, booleans


def with_typed_columns(table: Table, text_columns: Collection[str], hints: DecimalHints) -> Table:
    """Converts each column of text whose every cell is a number or a gap, and likewise for booleans.

    `text_columns` are left as they are.
    """
    numeric, converted = _examine(table, text_columns)
    evident = set(filter(None, [hints.parsed, *(numerals.evident_decimal() for numerals in numeric.values())]))
    used = {hints.parsed}
    for name, numerals in numeric.items():
        decimal = _decimal_of(table, name, numerals, evident, hints)
        used.add(decimal)
        if len(numerals.currencies) > 1:
            note(f"{table.origin}: column {name!r} mixes {' and '.join(numerals.currencies)}, which are not converted.")
        if (numerals.valid[decimal] | numerals.gaps).all():
            converted[name] = pd.Series(table.parsed(name, numerals, decimal), table.frame.index)

    table_decimal = "."
    if "," in used and ("," in evident or hints.configured or hints.earlier):
        table_decimal = ","
        if not hints.configured:
            note(f"{table.origin}: numbers are read with a decimal comma.")
    frame = pd.DataFrame({name: converted.get(name, column) for name, column in table.frame.items()}, copy=False)
    return dataclasses.replace(table, frame=frame, decimal=table_decimal)


def with_typed_labels(table: Table, name: str, decimal: str | None) -> Table:
    """Converts a column of labels like any other, unless they are codes such as 01, or two would become one."""
    column = table.column(name, "data.targets")
    hints = DecimalHints(configured=decimal, earlier=table.decimal, parsed=None, delimiter=None)
    typed = with_typed_columns(dataclasses.replace(table, frame=column.to_frame()), (), hints)
    if column.dtype.kind == "O" and typed.frame[name].dtype.kind in "fi":
        numbers, present = typed.labels(name, "data.targets")
        spellings = {category_text(str(cell).strip().lstrip("+")) for cell in column[present].unique()}
        if any(map(_CODE.fullmatch, spellings)) or len(spellings) > len(pd.unique(numbers[present])):
            note(f"{table.origin}: column {name!r}: labels such as {min(spellings)!r} are codes, and are kept as text.")
            return table
    return dataclasses.replace(table, frame=table.frame.assign(**{name: typed.frame[name]}))
