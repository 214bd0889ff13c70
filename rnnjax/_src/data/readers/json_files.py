"""Reads JSON Lines, or a JSON array of objects, with a row for each object and a column for each of its fields."""

import json
from collections.abc import Iterator
from pathlib import Path

import pandas as pd

from rnnjax._src.base.errors import DataError
from rnnjax._src.base.text_files import lines_of, read_text
from rnnjax._src.data.readers.dialect import RawTable
from rnnjax._src.data.readers.grid import require_modest_size
from rnnjax._src.data.readers.objects import Objects, flatten
from rnnjax._src.data.readers.text_type import TEXT
from rnnjax._src.data.readers.workbooks import cell_text


def open_json(path: Path, encoding: str | None, has_lines: bool) -> Objects:
    """Opens a file that has an object on each line if `has_lines`, and else one array of objects."""
    return Objects(
        str(path),
        iterate=lambda: (record for _, record in _json_records(path, encoding, has_lines)),
        load=lambda: _json_table(path, encoding, has_lines),
    )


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


def _json_table(path: Path, encoding: str | None, has_lines: bool) -> RawTable:
    """Reads all records as a table, without the empty ones unless it has a single column."""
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
    texts = {name: frame[name].map(cell_text, na_action="ignore").astype(TEXT) for name in mixed}
    return RawTable(frame.assign(**texts), has_lines=has_lines)
