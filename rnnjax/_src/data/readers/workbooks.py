"""Reads one sheet of an Excel workbook as rows of text."""

import contextlib
import datetime
import itertools
import json
import operator
import re
import zipfile
from collections.abc import Collection
from pathlib import Path

from rnnjax._src.base.errors import DataError, suggest
from rnnjax._src.base.log import note
from rnnjax._src.base.process import ignored_warnings
from rnnjax._src.base.text_files import require_modest_expansion
from rnnjax._src.data.readers.grid import NumberedRow, require_modest_size
from rnnjax._src.data.readers.headers import count_wanted

_NEAR_COLUMNS = 256  # among these an empty column keeps its place, since columns without a header go by number

Sheet = dict[int, dict[int, str]]  # the cells that hold something, by line and column


def cell_text(value: object) -> str:
    """Writes a value from a workbook or from JSON as it would stand in a CSV file."""
    if isinstance(value, datetime.datetime):  # a fraction of a day is seldom a whole number of seconds
        return (value + datetime.timedelta(microseconds=500)).isoformat(" ", "milliseconds")
    if isinstance(value, float) and re.fullmatch(r"-?\d+\.\d{3}", repr(value)):
        return f"{value!r}0"  # or it could be taken for thousands
    if isinstance(value, list | dict):
        return json.dumps(value)
    return str(value).encode(errors="replace").decode()  # JSON can hold half an emoji


def is_workbook(path: Path) -> bool:
    """Tells by its content whether a file is an Excel workbook, which is a zip archive with a folder `xl`."""
    with (
        contextlib.suppress(OSError, ValueError, NotImplementedError, zipfile.BadZipFile),
        zipfile.ZipFile(path) as file,
    ):
        return any(name.startswith("xl/") for name in file.namelist())
    return False


def _read_sheets(path: Path, only: str | None) -> dict[str, Sheet]:
    """Returns a workbook's sheets by title. If `only` names one, the others are left empty."""
    import openpyxl

    with zipfile.ZipFile(path) as archive:
        unpacked = sum(member.file_size for member in archive.infolist())
    require_modest_expansion(path, unpacked, path.stat().st_size, DataError)
    sheets: dict[str, Sheet] = {}
    with path.open("rb") as file, ignored_warnings():
        for sheet in openpyxl.load_workbook(file, read_only=True, data_only=True).worksheets:
            sheets[sheet.title] = {}
            if only not in (None, sheet.title):
                continue
            sheet.reset_dimensions()  # some programs write wrong ones
            for line, values in enumerate(sheet.iter_rows(values_only=True), 1):
                filled = itertools.compress(itertools.count(), map(operator.is_not, values, itertools.repeat(None)))
                if cells := {column: cell_text(values[column]) for column in filled if values[column] != ""}:
                    sheets[sheet.title][line] = cells
    return sheets


def read_sheet(path: Path, title: str | None, wanted: Collection[str]) -> list[NumberedRow]:
    """Returns the rows of a sheet: by default the one that names the most wanted columns, and of those the longest."""
    try:
        sheets = _read_sheets(path, title)
    except DataError:
        raise
    except Exception as error:  # a damaged workbook fails in many ways
        raise DataError(f"{path}: cannot read it as a workbook ({error!r:.200}). Save it again, or as CSV.") from None
    if title not in (None, *sheets) or not sheets:
        raise DataError(f"data.sheet: {path} has no sheet {title!r}. {suggest(title, sheets)}")

    def rank(title: str) -> tuple[int, int]:
        top_cells = [cell for line in range(1, 31) for cell in sheets[title].get(line, {}).values()]
        return count_wanted(top_cells, wanted), len(sheets[title])

    chosen = max(sheets, key=rank)
    if title is None and sum(map(bool, sheets.values())) > 1:
        note(f"{path}: of {len(sheets)} sheets, {chosen!r} is read. To choose another, set data.sheet.")
    sheet = sheets[chosen]
    used = {column for cells in sheet.values() for column in cells}
    last_near = max((column for column in used if column < _NEAR_COLUMNS), default=0)
    columns = sorted({*range(last_near), *used})
    require_modest_size(str(path), len(columns), len(sheet), filled=sum(map(len, sheet.values())))
    lines = sorted({*range(1, 100), *sheet})  # empty rows near the top set titles apart
    return [NumberedRow(line, [sheet.get(line, {}).get(column, "") for column in columns]) for line in lines]
