"""Reads files and DataFrames into typed columns. It is the one reader of tables, for training and prediction alike."""

import collections
import dataclasses
import os
from collections.abc import Callable, Collection, Sequence
from pathlib import Path

import pandas as pd
import pyarrow as pa

from rnnjax._src.base.errors import DataError
from rnnjax._src.base.log import note, recorded_notes
from rnnjax._src.data.readers.cell_rules import CellRules
from rnnjax._src.data.readers.column_types import DecimalHints, with_typed_columns
from rnnjax._src.data.readers.columns import LINES_PER_FILE, Table
from rnnjax._src.data.readers.dialect import Dialect, RawTable
from rnnjax._src.data.readers.files import files_of, is_path
from rnnjax._src.data.readers.formats import open_source
from rnnjax._src.data.readers.grid import folded, tidy

FILE_COLUMN = "file"  # each row's file name, for a config that asks for it


@dataclasses.dataclass(frozen=True)
class Request:
    """Holds what the config says of a table, and for new data also what the training run found.

    Attributes:
        wanted: the names of the columns that are asked for.
        as_text: the columns that stay text even if they hold numbers.
        rules: gives the markers and replacements of a column, by its name.
        dialect: how the file is written, as far as the config says.
        columns: the names of the training data's columns, for a file without a header.
        decimal: the training data's decimal mark.
        match_names: whether a column takes the name in `wanted` that differs from its own only in case or spacing.
    """

    wanted: Collection[str] = ()
    as_text: Collection[str] = ()
    rules: Callable[[str], CellRules] = lambda name: CellRules()
    dialect: Dialect = dataclasses.field(default_factory=Dialect)
    columns: Sequence[str] = ()
    decimal: str | None = None
    match_names: bool = True


def _paths_of(source: str | os.PathLike[str]) -> list[Path]:
    """Lists the paths to read one by one. A folder of Parquet files is one path, since pyarrow reads it as a whole."""
    files = files_of(source)
    path = Path(os.path.expanduser(source))
    if path.is_dir() and any(file.suffix == ".parquet" for file in files):
        return [path]
    return files


def _columns_to_keep(raw: RawTable) -> list[int]:
    """Returns the positions of the columns that have a name or a value."""
    kept = []
    for position, (label, column) in enumerate(raw.frame.items()):
        name = tidy(str(label))
        has_name = raw.has_header and name and not name.startswith("Unnamed: ")
        if has_name or not (column.isna() | (column == "")).all():
            kept.append(position)
    if kept and not raw.has_header:  # an empty column in the middle keeps its number
        return list(range(kept[0], kept[-1] + 1))
    return kept


def _names_without_header(count: int, origin: str, request: Request) -> list[str]:
    """Returns the training data's names if there are as many, or else numbers from 0."""
    if len(request.columns) != count:
        return [str(position) for position in range(count)]
    if count and request.columns[0] != "0":
        note(f"{origin}: its columns are taken to be those of training, in the same order.")
    return list(request.columns)


def _match_names(names: list[str], wanted: Collection[str]) -> list[str]:
    """Gives a column the wanted name that differs from its own only in case or spacing, unless two columns would."""
    absent = {folded(name): name for name in wanted if name not in names}
    counts = collections.Counter(map(folded, names))
    matches = {key: name for key, name in absent.items() if counts[key] == 1}
    return [matches.get(folded(name), name) for name in names]


def _named_columns(raw: RawTable, origin: str, request: Request) -> pd.DataFrame:
    """Returns the columns under their final names, without the nameless ones that hold nothing."""
    frame = raw.frame
    kept = _columns_to_keep(raw)
    if len(kept) < frame.shape[1]:
        frame = frame.iloc[:, kept]
    if raw.has_header:
        names = [tidy(str(label)) for label in frame.columns]
    else:
        names = _names_without_header(len(kept), origin, request)
    if request.match_names:
        names = _match_names(names, request.wanted)
    frame = frame.copy(deep=False)  # in pandas 2, `set_axis` and `assign` would copy every column
    frame.columns = [name or f"Unnamed: {position}" for position, name in enumerate(names)]
    repeated = frame.columns[frame.columns.duplicated()]
    if len(repeated):
        raise DataError(f"{origin}: two columns are named {repeated[0]!r}. Rename one.")
    return frame


def _table_of(source: object, request: Request) -> Table:
    """Reads one file or DataFrame, and names and types its columns."""
    with recorded_notes():  # a file may be read twice
        opened = open_source(source, request.dialect, request.wanted)
        raw = opened.table(request.as_text)
    origin = opened.origin
    frame = _named_columns(raw, origin, request)
    if frame.empty:
        raise DataError(f"{origin}: the table has no rows.")
    periods = {name: frame[name].dt.to_timestamp() for name in frame if isinstance(frame[name].dtype, pd.PeriodDtype)}
    if periods:
        frame = frame.assign(**periods)

    rules = {name: request.rules(name) for name in frame}
    table = Table(origin=origin, frame=frame, files=[origin] if raw.has_lines else [], rules=rules)
    hints = DecimalHints(
        configured=request.dialect.decimal, earlier=request.decimal, parsed=raw.decimal, delimiter=raw.delimiter
    )
    try:
        return with_typed_columns(table, request.as_text, hints)
    except (pa.ArrowException, UnicodeError) as error:
        raise DataError(f"{origin}: cannot read its cells: {str(error)[:200]!r}.") from None


def _concatenate(origin: str, tables: list[Table]) -> Table:
    """Joins the tables of several files, which must have the same columns."""
    first = tables[0]
    for other in tables[1:]:
        unshared = set(first.frame) ^ set(other.frame)
        if unshared:
            raise DataError(
                f"{first.origin} and {other.origin} differ in the column {min(unshared)!r}. Narrow the pattern."
            )
    frames = [table.frame.set_axis(table.frame.index + number * LINES_PER_FILE) for number, table in enumerate(tables)]
    return dataclasses.replace(first, origin=origin, frame=pd.concat(frames), files=[table.origin for table in tables])


def read_table(source: object, request: Request) -> Table:
    """Reads a file, a folder, the files that match a pattern, or a pandas or Arrow frame as one table."""
    if not is_path(source):
        return _table_of(source, request)
    tables = []
    for path in _paths_of(source):
        table = _table_of(path, request)
        if FILE_COLUMN in request.wanted and FILE_COLUMN not in table.frame:
            table.frame[FILE_COLUMN] = path.name
        tables.append(table)
        # The next files follow this one in their names, and in a decimal comma.
        request = dataclasses.replace(request, wanted=[*request.wanted, *table.frame])
        if table.decimal == "," and not request.decimal:
            request = dataclasses.replace(request, decimal=",")
    if len(tables) == 1:
        return tables[0]
    return _concatenate(os.fspath(source), tables)
