"""Chooses how to read rows from a file or a Python object. Tables, documents and pairs all start here."""

import contextlib
import itertools
import json
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sized
from pathlib import Path

import pandas as pd
import pyarrow as pa

from rnnjax._src.base.errors import DataError
from rnnjax._src.base.text_files import first_bytes, lines_of, read_text, text_chunks
from rnnjax._src.data.readers import workbooks
from rnnjax._src.data.readers.arff import read_arff
from rnnjax._src.data.readers.delimited import Delimited
from rnnjax._src.data.readers.delimiters import SAMPLE_ROWS, SAMPLE_TEXTS
from rnnjax._src.data.readers.files import existing, has_suffix, is_arrow, is_path
from rnnjax._src.data.readers.footers import without_footer
from rnnjax._src.data.readers.grid import is_blank, require_modest_size
from rnnjax._src.data.readers.layout import find_layout
from rnnjax._src.data.readers.objects import Objects, flatten
from rnnjax._src.data.readers.request import Dialect, RawTable, Row
from rnnjax._src.data.readers.row_blocks import Oddities, join_blocks, regular_rows
from rnnjax._src.data.readers.text_type import TEXT
from rnnjax._src.data.readers.tsf import read_tsf

Source = Delimited | Objects

_JSON_START = re.compile(r'\s*(?:\[\s*)?\{\s*"')
_ARROW_START = b"ARROW1\0"
_ARROW_STREAM_START = b"\xff\xff\xff\xff"
_FASTTEXT_PREFIX = "__label__"


def open_source(source: object, dialect: Dialect, wanted: Collection[str]) -> Source:
    """Opens a file, a pandas or Arrow frame, a dict of columns or a list of rows. `wanted` are names to look for."""
    if is_path(source):
        return _open_file(existing(source), dialect, wanted)
    if isinstance(source, pd.DataFrame | pd.Series):
        return _open_frame("the DataFrame", source)
    if is_arrow(source):
        return _open_arrow_frame(source)
    if isinstance(source, Mapping):
        if len(set(map(len, source.values()))) > 1:
            counts = ", ".join(f"{len(column):,} in {name!r}" for name, column in source.items())
            raise DataError(f"data: the columns must be equally long, but there are {counts}.")
        return Objects("data", lambda: zip(*source.values(), strict=True), names=list(map(str, source)))
    if isinstance(source, Sized) and isinstance(source, Iterable):
        return Objects("data", lambda: source)
    raise DataError(f"data: expected a file or a DataFrame, not {source!r:.60}. Collect a lazy frame first.")


def _open_file(path: Path, dialect: Dialect, wanted: Collection[str]) -> Source:
    """Opens a file in the format that its content shows. A folder holds Parquet files."""
    if has_suffix(path, ".arff", ".tsf"):
        return _open_frame(str(path), read_arff(path) if has_suffix(path, ".arff") else read_tsf(path))
    if workbooks.is_workbook(path):
        return _open_workbook(path, dialect, wanted)
    start = b"PAR1" if path.is_dir() else first_bytes(path, DataError)
    if start.startswith((b"PAR1", _ARROW_START, _ARROW_STREAM_START)):
        return _open_arrow_file(path, start)

    head = next(text_chunks(path, DataError, dialect.encoding), "")
    is_json = _JSON_START.match(head) or ("{" in head and has_suffix(path, ".jsonl", ".ndjson"))
    if is_json and not (dialect.prose and has_suffix(path, ".txt", ".csv", ".tsv", ".src")):
        return _open_json(path, dialect.encoding, has_lines=not head.lstrip().startswith("["))
    if dialect.prose and head.lstrip().startswith(_FASTTEXT_PREFIX):
        return Objects(str(path), lambda: _fasttext_rows(path, dialect.encoding), names=["label", "text"])
    if dialect.prose and not dialect.prose.has_targets and not has_suffix(path, ".csv", ".tsv"):
        lines = list(filter(str.strip, head.splitlines())) or [""]
        has_header = not set(wanted).isdisjoint(lines[0].split(dialect.delimiter or "\n"))
        has_tabs = dialect.delimiter == "\t" and 2 * sum("\t" in line for line in lines) >= len(lines)
        if not (has_tabs or (has_header and dialect.delimiter)):  # each line is a text, commas and all
            names = [lines[0].strip()] if has_header else None
            return Objects(
                str(path), lambda: itertools.islice(lines_of(path, dialect.encoding), has_header, None), names=names
            )
    return Delimited(path, dialect, wanted)


def _fasttext_rows(path: Path, encoding: str | None) -> Iterator[Row]:
    """Yields the label and the text of each line, which is `__label__NAME` and then the text."""
    for number, line in enumerate(lines_of(path, encoding), 1):
        if line.strip():
            label, text, *_ = [*line.split(maxsplit=1), ""]
            if not label.startswith(_FASTTEXT_PREFIX) or text.startswith(_FASTTEXT_PREFIX):
                raise DataError(f"{path}:{number}: a line must begin with exactly one {_FASTTEXT_PREFIX}. Correct it.")
            yield [label.removeprefix(_FASTTEXT_PREFIX), text]


def _open_workbook(path: Path, dialect: Dialect, wanted: Collection[str]) -> Objects:
    origin = str(path)
    rows = workbooks.read_sheet(path, dialect.sheet, wanted)
    if dialect.prose:
        rows = [row for row in rows if not is_blank(row.cells)]
    layout = find_layout(rows[:SAMPLE_ROWS], wanted, dialect, origin, "\t")
    data = rows[layout.first_row :]

    def load() -> RawTable:
        oddities = Oddities(origin)
        kept = regular_rows(without_footer(data, layout, origin), layout, oddities)
        oddities.note()
        columns = [pa.chunked_array([cells], pa.string()) for cells in zip(*(row.cells for row in kept), strict=True)]
        blocks = [(columns, [row.line for row in kept])] if kept else []
        return RawTable(join_blocks(blocks, layout), has_header=layout.names is not None)

    return Objects(origin, lambda: (row.cells for row in data), load, layout.names)


def _json_records(path: Path, encoding: str | None, has_lines: bool) -> Iterator[tuple[int, dict[str, object]]]:
    """Yields each object of JSON Lines with its line, or each one of a JSON array with its place."""
    line = 1
    try:
        if has_lines:
            for line, text in enumerate(lines_of(path, encoding), 1):
                if text.strip():
                    yield line, _require_object(json.loads(text))
        else:
            yield from enumerate(map(_require_object, json.loads(read_text(path, DataError, encoding=encoding))))
    except DataError:
        raise
    except (ValueError, RecursionError) as error:
        line += getattr(error, "lineno", 1) - 1
        fault = getattr(error, "msg", error)
        raise DataError(f"{path}:{line}: not valid JSON Lines: {fault}. Write one object on each line.") from None


def _require_object(record: object) -> dict[str, object]:
    if not isinstance(record, dict):
        raise ValueError(f"the record {record!r:.30} is not an object")
    return record


def _open_json(path: Path, encoding: str | None, has_lines: bool) -> Objects:
    def load() -> RawTable:
        records: dict[int, dict[str, object]] = {}
        names: set[str] = set()
        filled = 0
        for line, record in _json_records(path, encoding, has_lines):
            flat = flatten(record)
            names.update(flat)
            filled += len(flat)
            require_modest_size(str(path), len(names), len(records), filled)
            if len(names) == 1 or any(value not in (None, "") for value in flat.values()):
                records[line] = record
        try:
            frame = pd.json_normalize(list(records.values())).set_axis(list(records))
            # pandas 3 has done this already, and pandas 2 leaves text as objects.
            frame = frame.astype({name: TEXT for name in frame if pd.api.types.infer_dtype(frame[name]) == "string"})
        except (ValueError, OverflowError) as error:
            raise DataError(f"{path}: cannot read its values: {error!r:.200}. Correct them.") from None
        mixed = [name for name in frame if frame[name].dtype == object]
        texts = {name: frame[name].map(workbooks.cell_text, na_action="ignore").astype(TEXT) for name in mixed}
        return RawTable(frame.assign(**texts), has_lines=has_lines)

    return Objects(str(path), lambda: (record for _, record in _json_records(path, encoding, has_lines)), load)


@contextlib.contextmanager
def _arrow_batches(path: Path, start: bytes) -> Iterator[pa.RecordBatchReader]:
    """Opens a Parquet, Feather or Arrow file, or a folder of Parquet files."""
    from pyarrow import dataset, parquet

    try:
        with contextlib.ExitStack() as stack:
            if path.is_dir():
                partitioning = dataset.HivePartitioning.discover(infer_dictionary=True)
                batches = dataset.dataset(path, partitioning=partitioning).scanner().to_reader()
            elif start.startswith(b"PAR1"):
                table = parquet.ParquetFile(stack.enter_context(path.open("rb")))
                batches = pa.RecordBatchReader.from_batches(table.schema_arrow, table.iter_batches())
            elif start.startswith(_ARROW_STREAM_START):
                batches = pa.ipc.open_stream(stack.enter_context(path.open("rb")))
            else:
                file = pa.ipc.open_file(stack.enter_context(path.open("rb")))
                parts = map(file.get_batch, range(file.num_record_batches))
                batches = pa.RecordBatchReader.from_batches(file.schema, parts)
            require_modest_size(str(path), len(batches.schema))
            yield pa.RecordBatchReader.from_batches(batches.schema, map(_validated, batches))
    except DataError:
        raise
    except Exception as error:  # a damaged file fails in many ways
        raise DataError(f"{path}: cannot read it as Parquet or Arrow: {str(error)[:300]!r}.") from None


def _validated(batch: pa.RecordBatch) -> pa.RecordBatch:
    batch.validate(full=True)  # pyarrow trusts the offsets in a file, and damaged ones would crash the process
    return batch


def _arrow_rows(batches: Iterable[pa.RecordBatch]) -> Iterator[object]:
    for batch in batches:
        for first in range(0, len(batch), SAMPLE_TEXTS):
            yield from batch.slice(first, SAMPLE_TEXTS).to_pylist()


def _open_arrow_file(path: Path, start: bytes) -> Objects:
    def iterate() -> Iterator[object]:
        with _arrow_batches(path, start) as batches:
            yield from _arrow_rows(batches)

    def load() -> RawTable:
        with _arrow_batches(path, start) as batches:
            return _from_frame(batches.read_all().to_pandas())

    return Objects(str(path), iterate, load)


def _open_arrow_frame(source: object) -> Objects:
    """Opens a frame or a column of polars, or of any other library that hands over Arrow data."""
    try:
        cells = pa.chunked_array(source)
        if isinstance(source, pa.Table):  # which may know of a pandas index
            table = source
        elif pa.types.is_struct(cells.type):
            table = pa.Table.from_struct_array(cells)
        else:
            table = pa.table({getattr(source, "name", None) or "0": cells})
    except (pa.ArrowException, TypeError) as error:
        raise DataError(f"data: cannot read the {type(source).__name__}: {str(error)[:300]!r}.") from None
    return Objects("the DataFrame", lambda: _arrow_rows(table.to_batches()), lambda: _from_frame(table.to_pandas()))


def _open_frame(origin: str, source: pd.DataFrame | pd.Series) -> Objects:
    frame = pd.DataFrame(source)
    names = [str(name) for name in frame] if isinstance(source, pd.DataFrame) else None
    return Objects(origin, lambda: frame.itertuples(index=False, name=None), lambda: _from_frame(frame), names)


def _from_frame(frame: pd.DataFrame) -> RawTable:
    """Takes a DataFrame as a table. An index that has a name, or that holds times, becomes a column."""
    columns = frame.columns
    if isinstance(columns, pd.MultiIndex):  # its names join the levels that tell the columns apart
        levels = [level for level in range(columns.nlevels) if columns.get_level_values(level).nunique() > 1] or [0]
        frame = frame.set_axis([" ".join(str(name[level]) for level in levels) for name in columns], axis=1)
    named_levels = [name for name in frame.index.names if name is not None and name not in frame.columns]
    if named_levels:
        frame = frame.reset_index(named_levels)
    elif (
        (frame.index.dtype.kind in "Mm" or isinstance(frame.index, pd.PeriodIndex))
        and not frame.index.name
        and "time" not in frame
    ):
        frame = frame.reset_index(names="time")
    return RawTable(frame.reset_index(drop=True), has_lines=False)
