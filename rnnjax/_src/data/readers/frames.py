"""Reads rows that already have typed columns: frames of pandas or Arrow, and Parquet, Feather and Arrow files."""

import contextlib
from collections.abc import Iterable, Iterator
from pathlib import Path

import pandas as pd
import pyarrow as pa

from rnnjax._src.base.errors import DataError
from rnnjax._src.data.readers.delimiters import SAMPLE_TEXTS
from rnnjax._src.data.readers.dialect import RawTable
from rnnjax._src.data.readers.grid import require_modest_size
from rnnjax._src.data.readers.objects import Objects

PARQUET_START = b"PAR1"
_ARROW_FILE_START = b"ARROW1\0"
_ARROW_STREAM_START = b"\xff\xff\xff\xff"
ARROW_STARTS = (PARQUET_START, _ARROW_FILE_START, _ARROW_STREAM_START)  # the first bytes of the files read here


@contextlib.contextmanager
def _arrow_batches(path: Path, start: bytes) -> Iterator[pa.RecordBatchReader]:
    """Opens a Parquet, Feather or Arrow file, or a folder of Parquet files."""
    from pyarrow import dataset, parquet

    try:
        with contextlib.ExitStack() as stack:
            if path.is_dir():
                partitioning = dataset.HivePartitioning.discover(infer_dictionary=True)
                batches = dataset.dataset(path, partitioning=partitioning).scanner().to_reader()
            elif start.startswith(PARQUET_START):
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


def open_arrow_file(path: Path, start: bytes) -> Objects:
    """Opens a file that begins with `start`, one of ARROW_STARTS, or a folder of Parquet files."""

    def iterate() -> Iterator[object]:
        with _arrow_batches(path, start) as batches:
            yield from _arrow_rows(batches)

    def load() -> RawTable:
        with _arrow_batches(path, start) as batches:
            return _from_frame(batches.read_all().to_pandas())

    return Objects(str(path), iterate, load)


def open_arrow_frame(source: object) -> Objects:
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


def open_frame(origin: str, source: pd.DataFrame | pd.Series) -> Objects:
    """Opens a pandas frame or column, which messages call `origin`."""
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
    is_indexed_by_time = frame.index.dtype.kind in "Mm" or isinstance(frame.index, pd.PeriodIndex)
    if named_levels:
        frame = frame.reset_index(named_levels)
    elif is_indexed_by_time and not frame.index.name and "time" not in frame:
        frame = frame.reset_index(names="time")
    return RawTable(frame.reset_index(drop=True), has_lines=False)
