"""Finds which columns hold a text and its target, and reads those records a block at a time."""

import functools
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from rnnjax._src.base.errors import DataError, suggest
from rnnjax._src.base.log import note
from rnnjax._src.base.text_files import lines_of
from rnnjax._src.data.readers.dialect import Dialect, Prose, Row, is_number
from rnnjax._src.data.readers.files import PathName, existing
from rnnjax._src.data.readers.running_text import in_blocks
from rnnjax._src.data.schema import TextColumns

_RECORD_OVERHEAD = 16  # characters that each record counts for, so that a block of empty ones ends too
_MOST_KNOWN_LABELS = 10_000


class Block(NamedTuple):
    """Holds some records. A target is the empty string where there is none."""

    texts: list[str]
    targets: list[str]


class Roles(NamedTuple):
    """Says what a data type calls its two columns.

    Attributes:
        text_key: the config key that names the column of texts.
        target_key: the config key that names the column of targets.
        text_headers: the usual names of the first, likeliest first.
        target_headers: the usual names of the second.
        targets_are_labels: whether the targets are short labels, and not texts.
    """

    text_key: str
    target_key: str
    text_headers: tuple[str, ...]
    target_headers: tuple[str, ...]
    targets_are_labels: bool


DOCUMENTS = Roles(
    text_key="text",
    target_key="label",
    text_headers=("text", "sentence", "review", "document", "content", "message"),
    target_headers=("label", "class", "category", "sentiment", "target", "y"),
    targets_are_labels=True,
)
PAIRS = Roles(
    text_key="source",
    target_key="target",
    text_headers=("source", "src", "input", "x"),
    target_headers=("target", "tgt", "trg", "output", "y"),
    targets_are_labels=False,
)


def _in_blocks(records: Iterable[tuple[str, str]]) -> Iterator[Block]:
    for block in in_blocks(records, lambda record: len(record[0]) + len(record[1]) + _RECORD_OVERHEAD):
        yield Block(texts=[text for text, _ in block], targets=[target for _, target in block])


class Records:
    """Reads a text and its target from two columns of a file or a Python object, any number of times.

    `wanted` has what the config says, or what training found. Whatever is None in it is guessed, with a note.

    Attributes:
        origin: how messages name the source.
        columns: `wanted` with the guesses filled in, for reading further files alike.
    """

    def __init__(
        self, source: object, roles: Roles, wanted: TextColumns, labelled: bool = True, encoding: str | None = None
    ) -> None:
        from rnnjax._src.data.readers.formats import open_source  # which imports pandas

        prose = Prose([*roles.text_headers, *roles.target_headers], labelled, roles.targets_are_labels)
        dialect = Dialect(delimiter=wanted.delimiter, encoding=encoding, quotes=wanted.quotes, prose=prose)
        columns = [wanted.first, wanted.second] if labelled else [wanted.first]
        self._roles = roles
        self._rows = open_source(source, dialect, {name for name in columns if isinstance(name, str)})
        self.origin = self._rows.origin
        self._sample = self._rows.sample
        if not self._sample or not self._sample[0]:
            raise DataError(f"{self.origin}: there are no rows.")
        self._width = len(self._sample[0])
        self._text_column, self._target_column = self._choose_columns(wanted, labelled)

        self._known_labels: set[str] = set()
        if self._target_column is not None:
            self._known_labels = {row[self._target_column].strip() for row in self._sample} - {""}
        self.columns = wanted.model_copy(
            update={
                "delimiter": self._rows.delimiter,
                "first": self._name_of(self._text_column),
                "second": self._name_of(self._target_column),
            }
        )

    def blocks(self) -> Iterator[Block]:
        """Yields all the records."""
        labels_of_sample = set(self._known_labels)
        yield from _in_blocks(self._records())
        self._known_labels = labels_of_sample  # every pass must split the rows alike

    def _records(self) -> Iterator[tuple[str, str]]:
        text_column = self._text_column
        target_column = self._target_column
        are_labels = self._roles.targets_are_labels
        # Surplus delimiters belong to the text only if no other column is free text too.
        only_text_column = text_column if are_labels or self._width == 1 else None
        for cells in self._rows.rows(only_text_column, self._is_row):
            target = "" if target_column is None else cells[target_column]
            if are_labels:
                target = target.strip()
                if target and len(self._known_labels) < _MOST_KNOWN_LABELS:
                    self._known_labels.add(target)
            yield cells[text_column], target

    def _is_row(self, cells: Row) -> bool:
        """Returns whether a line inside a quoted cell looks like a row of its own.

        Text is full of commas but seldom holds a tab, so with commas a row must also have a likely label.
        """
        if not self._roles.targets_are_labels or self._target_column is None or self._rows.delimiter == "\t":
            return self._width > 1
        label = cells[self._target_column].strip()
        return label in self._known_labels or (is_number(label) and any(map(is_number, self._known_labels)))

    def _choose_columns(self, wanted: TextColumns, labelled: bool) -> tuple[int, int | None]:
        """Returns the column of the texts, and that of the targets if the rows are `labelled`."""
        roles = self._roles
        if labelled and self._width < 2:
            raise DataError(
                f"{self.origin}: a row needs a {roles.text_key} and a {roles.target_key}, but has one cell. "
                "Separate them with a tab, or set data.delimiter."
            )
        text = self._find_column(roles.text_key, wanted.first, roles.text_headers)
        target = None
        if labelled:
            target = self._find_column(roles.target_key, wanted.second, roles.target_headers)

        guessed = text is None or (labelled and target is None)
        if text is None:
            text = self._guess_column(taken=target, is_text=True)
        if labelled and target is None:
            target = self._guess_column(taken=text, is_text=False)
        if guessed and self._width > 1:
            self._note_guess(text, target)
        return text, target

    def _find_column(self, key: str, name: str | int | None, usual_names: Sequence[str]) -> int | None:
        """Returns the column that the config names, or else one with a usual name, or else None."""
        header = self._rows.names or []
        lowercase_header = [cell.lower() for cell in header]
        if isinstance(name, str):
            if name in header:
                return header.index(name)
            if name.lower() in lowercase_header:
                return lowercase_header.index(name.lower())
        if isinstance(name, int) and name < self._width:
            return name
        if name is not None and self._width > 1 and (header or isinstance(name, int)):
            choices = header or range(self._width)
            raise DataError(f"data.{key}: {self.origin} has no column {name!r}. {suggest(name, choices)}")
        for usual_name in usual_names:
            if usual_name in lowercase_header:
                return lowercase_header.index(usual_name)
        return None

    def _guess_column(self, taken: int | None, is_text: bool) -> int:
        """Guesses the column of the texts, or else that of the targets, among those that are not `taken`."""
        distinct = {column: {row[column] for row in self._sample} for column in range(self._width) if column != taken}

        def numbers_the_rows(column: int) -> bool:
            values = distinct[column]
            return self._width > 2 and len(values) == len(self._sample) and all(map(str.isdecimal, values))

        if not self._roles.targets_are_labels:  # of a pair, the source comes first and the target is the next text
            return min(distinct, key=numbers_the_rows)
        if is_text:
            return max(distinct, key=lambda column: sum(map(len, distinct[column])))
        # Labels are the least varied column that varies at all.
        return min(distinct, key=lambda column: (len(distinct[column]) < 2, len(distinct[column])))

    def _note_guess(self, text: int, target: int | None) -> None:
        roles = self._roles
        guess = f"column {self._name_of(text)!r} is taken as the {roles.text_key}"
        if target is not None:
            guess += f" and column {self._name_of(target)!r} is taken as the {roles.target_key}"
        if not self._rows.names:
            guess += ", with no header"
        note(f"{self.origin}: {guess}. To choose, set data.{roles.text_key} and data.{roles.target_key}.")

    def _name_of(self, column: int | None) -> str | int | None:
        """Returns a column's name, or its number if there is no header."""
        if column is None or not self._rows.names:
            return column
        return self._rows.names[column]


class AlignedFiles:
    """Reads records from two files, in which line n of the first is the source of line n of the second."""

    def __init__(self, sources: PathName, targets: PathName, encoding: str | None = None) -> None:
        self._lines = functools.partial(lines_of, encoding=encoding)
        self._sources = existing(sources)
        self._targets = existing(targets)
        self.origin = f"{sources} and {targets}"
        self.columns = TextColumns()

    def blocks(self) -> Iterator[Block]:
        """Yields all the records."""
        try:
            yield from _in_blocks(zip(self._lines(self._sources), self._lines(self._targets), strict=True))
        except DataError:
            raise
        except ValueError:  # from zip
            counts = [
                f"{path} has {sum(1 for _ in self._lines(path))} lines" for path in (self._sources, self._targets)
            ]
            raise DataError(
                f"{' and '.join(counts)}. Aligned files must have as many: find the line that one of them lacks."
            ) from None
