"""Defines the data type `documents`: a text and its label or number on each line or row."""

from collections.abc import Iterable, Iterator, Mapping
from typing import ClassVar

import numpy as np

from rnnjax._src.base.errors import ConfigError, DataError
from rnnjax._src.base.log import note
from rnnjax._src.base.spec import Count
from rnnjax._src.data import splits
from rnnjax._src.data.batching.examples import Examples
from rnnjax._src.data.labels import class_numbers, fit_classes
from rnnjax._src.data.prepared import Facts, Prepared, Writer, prepared
from rnnjax._src.data.readers.dialect import is_number
from rnnjax._src.data.schema import Scaler, Schema, TargetLayout, TargetSpec
from rnnjax._src.data.source import SOURCES, Dataset, Query, one_per_example, require_examples, row_query
from rnnjax._src.data.text import ragged
from rnnjax._src.data.text.layouts import DocumentLayout, as_digits, storage_type
from rnnjax._src.data.text.records import DOCUMENTS, Block, Records
from rnnjax._src.data.text.spec import text_schema, tokenizer_of
from rnnjax._src.data.text.tokenizer import Ragged

_LONGEST_INTEGER = 18  # characters that are sure to fit in an int64


@SOURCES.add("documents")
class DocumentsSpec(ragged.RaggedSpec):
    """Reads texts to classify, or to predict a number for."""

    text: ragged.ColumnKey = None
    """The text is read from this column, given by name or by number from 0. By default the column is guessed."""
    label: ragged.ColumnKey = None
    """The label is read from this column, given by name or by number from 0. By default the column is guessed."""
    max_length: Count = 512
    """Longer texts are truncated to this many tokens."""
    min_count: Count = 2
    """Characters or words that occur fewer times than this in training share the id of the unknown token.

    The default is above 1 so that training meets that id.
    """

    target_layouts: ClassVar[tuple[TargetLayout, ...]] = (TargetLayout.LABELS, TargetLayout.NUMBERS)
    usual_task: ClassVar[str] = "classification"
    varies_in_length: ClassVar[bool] = True

    def prepare(self, target_spec: TargetSpec, given: object) -> Dataset:
        if target_spec.per_step:
            raise ConfigError(
                "task.per_step: a document has one label. For a label on each token, use data.type: arrays."
            )
        if target_spec.binary:
            raise ConfigError("task.multi_label: a document has one label. Pass token ids and labels as arrays.")
        stored = self.cached(self._build, target_spec, given)
        schema = Schema.model_validate(stored.facts["schema"])
        examples = _examples_of(stored, schema, stored.facts["splits"], labelled=True)
        require_examples(examples, "Raise its share, or set it to 0.")
        return Dataset(schema=schema, splits=examples, fingerprint=stored.fingerprint)

    def labelled(self, schema: Schema, target_spec: TargetSpec, source: object) -> Examples:
        return self._encode_new(schema, source, labelled=True)

    def query(self, schema: Schema, target_spec: TargetSpec, source: object, names: list[str]) -> Query:
        examples = self._encode_new(schema, source, labelled=False)
        return row_query(examples, names, one_per_example(schema, names))

    def _build(self, sources: Mapping[str, object], target_spec: TargetSpec, writer: Writer) -> Facts:
        """Reads the training source three times: for its labels, for its vocabulary, and to write it."""
        main = Records(sources["train"], DOCUMENTS, self.columns(self.text, self.label), encoding=self.encoding)
        label_texts = [label for block in _labelled_blocks(main) for label in block.targets]
        numeric = target_spec.layout is TargetLayout.NUMBERS
        labels = _parse_numbers(label_texts, main.origin) if numeric else _parse_classes(label_texts)

        shares = self.shares(sources, len(labels), ragged.MOST_HELD_OUT)
        classes = None if numeric else labels
        assigned = splits.of_examples(
            self.split_by, shares, len(labels), "documents", self.seed, classes, self.validation_fold
        )

        target_fields = self._fit_targets(labels[assigned == splits.TRAIN], numeric, main.origin)
        training_texts = (block.texts for block in ragged.training_records(_labelled_blocks(main), assigned))
        tokenizer = self.fit_tokenizer(self.tokenizer, training_texts, target_spec.vocab)
        target = ragged.target_name(main.columns, default="label")
        schema = text_schema(tokenizer, target, text_columns=main.columns, **target_fields)

        self._write(writer, ragged.divided(_labelled_blocks(main), assigned), schema, main.origin)
        for split in splits.HELD_OUT:
            if split in sources:
                records = Records(sources[split], DOCUMENTS, main.columns, encoding=self.encoding)
                self._write(writer, ragged.all_in(_labelled_blocks(records), split), schema, records.origin)
        return {"schema": schema.as_fingerprinted(), "splits": list({**shares, **sources})}

    def _fit_targets(self, labels: np.ndarray, numeric: bool, origin: str) -> dict[str, object]:
        """Returns the schema's fields that describe these training labels."""
        if numeric:
            moments = Scaler.fit([labels[:, None]], 1)
            return {"target_moments": moments, "target_scaler": moments if self.scales_targets else Scaler.identity(1)}
        classes, counts = fit_classes(labels, origin)
        return {"classes": classes, "class_counts": counts}

    def _write(self, writer: Writer, blocks: Iterable[ragged.AssignedBlock], schema: Schema, origin: str) -> None:
        """Tokenises documents and appends them in the form that `DocumentLayout` reads."""
        tokenizer = tokenizer_of(schema.vocabulary)
        dtype = storage_type(tokenizer.size)
        truncated = 0
        for block, split in blocks:
            used = split != splits.UNUSED
            targets = _encode_labels(block.targets, schema, origin)[used]
            whole = tokenizer.encode(block.texts)
            tokens = whole.select(used, self.max_length)
            truncated += int((whole.lengths[used] > self.max_length).sum())

            parts = [Ragged.of_rows(as_digits(targets)), tokens, ragged.borders(len(targets), dtype)]
            steps = np.stack([tokens.lengths, np.ones_like(tokens.lengths)], axis=1)
            ragged.write_examples(writer, parts, steps, split[used], dtype)
        if truncated:
            note(
                f"{origin}: {truncated:,} texts are cut to their first {self.max_length:,} tokens. "
                "data.max_length sets that."
            )

    def _encode_new(self, schema: Schema, source: object, labelled: bool) -> Examples:
        assert schema.text_columns is not None
        records = Records(source, DOCUMENTS, schema.text_columns, labelled, self.encoding)
        blocks = _labelled_blocks(records) if labelled else records.blocks()

        def build(writer: Writer) -> Facts:
            self._write(writer, ragged.all_in(blocks, "test"), schema, records.origin)
            return {}

        return _examples_of(prepared(build), schema, ["test"], labelled)["test"]


def _examples_of(stored: Prepared, schema: Schema, split_names: list[str], labelled: bool) -> dict[str, Examples]:
    layout = DocumentLayout(end=tokenizer_of(schema.vocabulary).end, labelled=labelled)
    return ragged.examples_by_split(stored, layout, split_names)


def _labelled_blocks(records: Records) -> Iterator[Block]:
    """Yields the records that have a label, and then notes those without a label or a text."""
    without_label = 0
    without_text = 0
    for block in records.blocks():
        without_label += block.targets.count("")
        without_text += block.texts.count("")
        yield ragged.select(block, block.targets)
    if without_label:
        note(f"{records.origin}: {without_label:,} rows have no label and are left out.")
    if without_text:
        note(f"{records.origin}: {without_text:,} rows have no text.")


def _encode_labels(labels: list[str], schema: Schema, origin: str) -> np.ndarray:
    """Returns z-scores or class numbers, or zeros for texts to predict."""
    if not any(labels):
        return np.zeros(len(labels))
    if schema.target_scaler is not None:
        return schema.target_scaler.scale(_parse_numbers(labels, origin))
    return class_numbers(np.array(labels, object), schema.classes or [], origin)


def _parse_numbers(labels: list[str], origin: str) -> np.ndarray:
    for label in labels:
        if not is_number(label):
            raise DataError(
                f"{origin}: the label {label!r:.60} is not a number. For classes, set task.type: classification."
            )
    return np.array(list(map(float, labels)))


def _parse_classes(labels: list[str]) -> np.ndarray:
    """Returns booleans or integers where all the labels are written as such, and else the strings."""
    distinct = set(labels)
    if distinct <= {"True", "False"}:
        return np.array([label == "True" for label in labels], bool)
    if all(map(_is_plain_integer, distinct)):
        return np.array(list(map(int, labels)), np.int64)
    return np.array(labels, object)


def _is_plain_integer(text: str) -> bool:
    """Returns whether an integer would be written back as this very text, which "007" would not."""
    return len(text) <= _LONGEST_INTEGER and text.removeprefix("-").isdecimal() and str(int(text)) == text
