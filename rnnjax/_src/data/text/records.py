"""Records of a text and its target, from delimited text, JSON Lines, Parquet or Python, a block at a time."""

import itertools
import json
import os
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from rnnjax._src.data.schema import TextColumns
from rnnjax._src.data.source import existing
from rnnjax._src.data.text.delimited import Splitter
from rnnjax._src.data.text.reading import BLOCK, is_path, lines_of
from rnnjax._src.spec.errors import DataError, suggest
from rnnjax._src.spec.notes import note

Key = str | int | None
Block = tuple[list[str], list[str]]  # texts, and their targets or empty strings
_SAMPLE = 1000
_FASTTEXT = "__label__"


class Roles(NamedTuple):
    """The two config keys that name columns, and the headers that are taken for each."""

    keys: tuple[str, str]
    headers: tuple[tuple[str, ...], tuple[str, ...]]
    labels: bool


DOCUMENTS = Roles(
    ("text", "label"),
    (
        ("text", "sentence", "review", "document", "content", "message"),
        ("label", "class", "category", "sentiment", "target", "y"),
    ),
    labels=True,
)
PAIRS = Roles(
    ("source", "target"), (("source", "src", "input", "x"), ("target", "tgt", "trg", "output", "y")), labels=False
)


def in_blocks(records: Iterable[tuple[str, str]]) -> Iterator[Block]:
    texts, targets, size = [], [], 0
    for text, target in records:
        texts.append(text)
        targets.append(target)
        if (size := size + len(text) + len(target) + 16) >= BLOCK:
            yield texts, targets
            texts, targets, size = [], [], 0
    if texts:
        yield texts, targets


def _as_text(cell: Any) -> str:
    if isinstance(cell, str):
        return cell
    return "" if str(cell) in ("None", "nan", "<NA>") else str(cell).removesuffix(".0")


def is_number(text: str) -> bool:
    try:
        return abs(float(text)) < float("inf")
    except ValueError:
        return False


class Records:
    """`wanted` has what the config says, or what training found; whatever is None is guessed and said."""

    def __init__(self, source: Any, roles: Roles, wanted: TextColumns, labelled: bool = True) -> None:
        self._source, self._roles, self._labelled = source, roles, labelled
        self.origin = os.fspath(source) if is_path(source) else "data"
        self._splitter: Splitter | None = None
        self._path = existing(source) if is_path(source) else None
        self._suffix = Path(self.origin.lower().removesuffix(".gz")).suffix
        header: list[str] | None
        if self._path is None or self._suffix in (".parquet", ".pq", ".jsonl", ".ndjson"):
            header, rows = self._structured()
            sample = [list(map(_as_text, row)) for row in itertools.islice(rows, _SAMPLE)]
        else:
            header, sample = self._sniff(
                list(itertools.islice(filter(str.strip, lines_of(self._path)), _SAMPLE)), wanted
            )
        if not sample:
            raise DataError(f"{self.origin}: there are no rows.")
        self._header, self._width = header, len(sample[0])
        self._first, self._second = self._choose(sample, wanted)
        self._labels = (
            {row[self._second].strip() for row in sample} if roles.labels and self._second is not None else set()
        )

    @property
    def columns(self) -> TextColumns:
        first, second = (
            at if at is None or not self._header else self._header[at] for at in (self._first, self._second)
        )
        return TextColumns(delimiter=self._splitter.delimiter if self._splitter else None, first=first, second=second)

    def _structured(self) -> tuple[list[str] | None, Iterator[Sequence[Any]]]:
        source = self._source
        if self._path is not None:
            rows = self._parquet(self._path) if self._suffix in (".parquet", ".pq") else self._json_lines(self._path)
            first = next(rows, {})
            return list(first), (
                [row.get(name) for name in first] for row in itertools.chain([first] if first else [], rows)
            )
        if hasattr(source, "itertuples") or isinstance(source, Mapping):
            if len({len(source[name]) for name in source}) > 1:
                counts = ", ".join(f"{len(source[name]):,} in {name!r}" for name in source)
                raise DataError(f"data: the columns must be equally long, but there are {counts}.")
            return list(map(str, source)), zip(*(source[name] for name in source), strict=True)
        if not hasattr(source, "__len__"):
            raise DataError(f"data: pass a file, a DataFrame, a dict of columns or a list of rows, not {source!r:.60}.")
        return None, ([row] if isinstance(row, str) else row for row in source)

    def _parquet(self, path: Path) -> Iterator[dict[str, Any]]:
        import pyarrow as pa
        from pyarrow import parquet

        try:
            for batch in parquet.ParquetFile(path).iter_batches(_SAMPLE):
                yield from batch.to_pylist()
        except (pa.ArrowException, OSError) as error:
            raise DataError(f"{self.origin}: cannot read it as Parquet: {error}") from None

    def _json_lines(self, path: Path) -> Iterator[dict[str, Any]]:
        for number, line in enumerate(lines_of(path), 1):
            try:
                yield from [{**json.loads(line)}] if line.strip() else []
            except (ValueError, TypeError, RecursionError):
                raise DataError(f"{self.origin}:{number}: each line must be one JSON object. Correct it.") from None

    def _sniff(self, lines: list[str], wanted: TextColumns) -> tuple[list[str] | None, list[list[str]]]:
        if not lines:
            return None, []
        delimiter = self._delimiter(lines, wanted)
        if delimiter is None:
            alone = lines[0].strip() == wanted.first
            return [lines[0].strip()] if alone else None, [[line] for line in lines[alone:]]
        splitter = self._splitter = Splitter(delimiter)
        if delimiter == " ":
            return None, [splitter.literally(line, 2, 1) for line in lines]
        rows = [cells for line in lines if (cells := splitter.strictly(line)) is not None] or [
            lines[0].split(delimiter)
        ]
        top = [cell.strip() for cell in splitter.strictly(lines[0]) or ()]
        named = any(cell in (wanted.first, wanted.second) for cell in top) or (
            len(top) > 0
            and sum(cell.lower() in itertools.chain(*self._roles.headers) for cell in top) >= min(len(top), 2)
        )
        width = len(top) if named else min((len(row) for row in rows if len(row) > 1), default=1)
        # Taking quotes at their word may lose rows of the sample, but lets no line inside a cell pass for a row.
        rows = [
            cells for _, cells, _ in splitter.records(lines, width, None, lambda cells: False) if len(cells) == width
        ] or [[""] * width]
        if named or (len(top) == width > 1 and self._roles.labels and self._tops_labels(rows)):
            return top, rows[1:] or rows
        return None, rows

    def _delimiter(self, lines: list[str], wanted: TextColumns) -> str | None:
        """None when each line is one text."""
        if lines[0].startswith(_FASTTEXT):
            return " "
        if not self._labelled and self._suffix not in (".csv", ".tsv"):  # plain lines may well hold commas
            headed = wanted.delimiter and wanted.first in lines[0].split(wanted.delimiter)
            return (
                wanted.delimiter
                if headed or (wanted.delimiter == "\t" and all("\t" in each for each in lines))
                else None
            )
        shares = {each: sum(each in line for line in lines) for each in "\t,;|" if each in lines[0]}
        if wanted.delimiter and wanted.delimiter in lines[0] and (wanted.delimiter != " " or not shares):
            return wanted.delimiter
        if shares:
            return "\t" if "\t" in shares else max(shares, key=lambda each: shares[each])
        return "," if self._suffix == ".csv" else None

    @staticmethod
    def _tops_labels(rows: list[list[str]]) -> bool:
        """Whether the first row is a header: some column repeats itself, or holds numbers, but not in that row."""
        for top, *rest in zip(*rows, strict=True):
            counts = Counter(rest)
            apart = len(rest) > 3 and top not in counts and not is_number(top)
            if apart and (all(map(is_number, counts)) or (min(counts.values()) > 1 and len(top) < 40)):
                return True
        return False

    def _find(self, key: str, name: Key, usual: Sequence[str]) -> int | None:
        header = self._header or []
        if name in header:
            return header.index(str(name))
        if isinstance(name, int) and name < self._width:
            return name
        if name is not None and self._width > 1 and (header or isinstance(name, int)):
            choices = header or range(self._width)
            raise DataError(f"data.{key}: {self.origin} has no column {name!r}. {suggest(name, choices)}")
        return next((at for each in usual for at, cell in enumerate(header) if cell.lower() == each), None)

    def _choose(self, sample: list[list[str]], wanted: TextColumns) -> tuple[int, int | None]:
        keys, headers = self._roles.keys, self._roles.headers
        first = self._find(keys[0], wanted.first, headers[0])
        second = self._find(keys[1], wanted.second, headers[1]) if self._labelled else None
        if self._labelled and self._width < 2:
            raise DataError(
                f"{self.origin}: a row needs a {keys[0]} and a {keys[1]}, but has one cell. "
                "Part them with a tab, or set data.delimiter."
            )
        guessed = first is None or second is None
        cells = [[row[at] for row in sample if len(row) > at] for at in range(self._width)]
        if first is None:
            free = [at for at in range(self._width) if at != second]
            first = max(free, key=lambda at: sum(map(len, set(cells[at])))) if self._roles.labels else free[0]
        if second is None and self._labelled:
            free = [at for at in range(self._width) if at != first]
            second = min(free, key=lambda at: len(set(cells[at]))) if self._roles.labels else free[0]
        if guessed and self._labelled:
            names = [repr(self._header[at]) if self._header else f"{at}" for at in (first, second or 0)]
            note(
                f"{self.origin}: column {names[0]} is taken as the {keys[0]} and {names[1]} as the {keys[1]}"
                f"{'' if self._header else ', with no header'}. To choose, set data.{keys[0]} and data.{keys[1]}."
            )
        return first, second

    def _is_row(self, cells: list[str]) -> bool:
        """Text is full of commas but seldom holds a tab, so with commas a row must also have a likely label."""
        if not self._roles.labels or self._second is None or self.columns.delimiter == "\t":
            return True
        label = cells[self._second].strip()
        return label in self._labels - {""} or (is_number(label) and any(map(is_number, self._labels)))

    def _delimited(self, lines: Iterator[str], splitter: Splitter) -> Iterator[Sequence[str]]:
        free = self._first if self._roles.labels or self._width == 1 else None
        records, stray = splitter.records(lines, self._width, free, self._is_row), []
        for number, cells, literal in itertools.islice(records, bool(self._header), None):
            if len(cells) != self._width:
                raise DataError(
                    f"{self.origin}:{number}: expected {self._width} cells parted by {splitter.delimiter!r}, but found "
                    f"{len(cells)}. Correct the line, or set data.delimiter."
                )
            if literal:
                stray.append(number)
            elif self._roles.labels and self._second is not None and len(self._labels) < 10 * _SAMPLE:
                self._labels.add(cells[self._second].strip())
            yield cells
        if stray:
            note(f"{self.origin}:{stray[0]}: a stray quote is kept as text ({len(stray):,} such lines in all).")

    def blocks(self) -> Iterator[Block]:
        first, second = self._first, self._second
        rows: Iterable[Sequence[Any]]
        if self._path is None or self._suffix in (".parquet", ".pq", ".jsonl", ".ndjson"):
            rows = self._structured()[1]
        elif self._splitter is None:
            rows = ([line] for line in itertools.islice(lines_of(self._path), bool(self._header), None))
        else:
            rows = self._delimited(lines_of(self._path), self._splitter)
        pairs = ((_as_text(row[first]), "" if second is None else _as_text(row[second])) for row in rows)
        if self._roles.labels:
            pairs = ((text, label.strip().removeprefix(_FASTTEXT)) for text, label in pairs)
        return in_blocks(pairs)
