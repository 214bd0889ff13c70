"""Reads rows that need no splitting: those of JSON, of Arrow and pandas frames, and of Python's containers."""

import itertools
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping

from rnnjax._src.base.errors import DataError
from rnnjax._src.data.readers.delimiters import SAMPLE_TEXTS
from rnnjax._src.data.readers.dialect import RawTable, Row, RowTest
from rnnjax._src.data.readers.grid import require_modest_size
from rnnjax._src.data.readers.workbooks import cell_text

_MAX_NESTING = 50


class Objects:
    """Gives rows that are dicts, sequences of cells or lone values, as rows of text or as a table.

    Attributes:
        origin: what messages call the source.
        names: the names of the columns, if it has them. Those of dicts are known once there is a `sample`.
    """

    delimiter = None

    def __init__(
        self,
        origin: str,
        iterate: Callable[[], Iterable[object]],
        load: Callable[[], RawTable] | None = None,
        names: Row | None = None,
    ) -> None:
        """Takes a function that iterates over the rows, and one that gives them as a table."""
        self.origin = origin
        self.names = names
        self._iterate = iterate
        self._load = load

    @property
    def sample(self) -> list[Row]:
        first_rows = list(itertools.islice(self._iterate(), SAMPLE_TEXTS))
        dicts = [row for row in first_rows if isinstance(row, Mapping)]
        if dicts and len(dicts) == len(first_rows):
            self.names = list(dict.fromkeys(name for row in dicts for name in flatten(row)))
            require_modest_size(self.origin, len(self.names))
        return list(itertools.islice(self.rows(), SAMPLE_TEXTS))

    def rows(self, text_column: int | None = None, is_row: RowTest | None = None) -> Iterator[Row]:
        width = 0
        for number, row in enumerate(self._iterate()):
            if isinstance(row, Mapping):
                row = map(flatten(row).get, self.names or ())
            if isinstance(row, str) or not isinstance(row, Iterable):
                row = [row]
            cells = list(map(_as_text, row))
            width = width or len(cells)
            if len(cells) != width:
                raise DataError(
                    f"{self.origin}: row {number} has {len(cells)} cells, and the first {width}. Correct it."
                )
            yield cells

    def table(self, text_columns: Collection[str]) -> RawTable:
        if self._load is None:
            raise DataError(
                "a table is a file or a DataFrame, not a list or an array. For those use data.type: arrays."
            )
        return self._load()


def _as_text(value: object) -> str:
    """Returns a missing value as "", and a whole number without its ".0"."""
    if isinstance(value, str):
        return value if value.isascii() else cell_text(value)
    text = str(value)
    return "" if text in ("None", "nan", "<NA>") else text.removesuffix(".0")


def flatten(row: Mapping, prefix: str = "", depth: int = 0) -> dict[str, object]:
    """Names nested values with a dot, so that {"a": {"b": 1}} has the column "a.b"."""
    if depth > _MAX_NESTING:
        raise DataError(f"the field {prefix!r:.60} is nested over {_MAX_NESTING} deep, the limit. Flatten it.")
    flat = {}
    for name, value in row.items():
        if isinstance(value, Mapping):
            flat.update(flatten(value, f"{prefix}{name}.", depth + 1))
        else:
            flat[f"{prefix}{name}"] = value
    return flat
