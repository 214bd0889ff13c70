"""Defines the data type `conll`: sentences with a tag for each token, in columns or as CoNLL-U."""

import dataclasses
import re
from collections.abc import Mapping
from typing import TYPE_CHECKING, Annotated, ClassVar

import numpy as np
from jaxtyping import Bool, Int
from pydantic import Field

from rnnjax._src.base.errors import ConfigError, DataError, suggest
from rnnjax._src.base.host_arrays import fingerprint
from rnnjax._src.base.log import note
from rnnjax._src.base.spec import Count, listed
from rnnjax._src.base.text_files import Encoding
from rnnjax._src.base.wording import plural
from rnnjax._src.data import splits
from rnnjax._src.data.batching.examples import Examples
from rnnjax._src.data.labels import class_numbers, fit_classes
from rnnjax._src.data.readers.conll import CONLLU_COLUMNS, TaggedText, read_tagged
from rnnjax._src.data.schema import Label, Scaler, Schema, TargetLayout, TargetSpec, Vocabulary
from rnnjax._src.data.source import SOURCES, Dataset, FileSpec, Predictions, Query, prediction_frame, require_examples
from rnnjax._src.data.text.tagged import Column, encode_sentences, fit_alphabet, fit_column, ids_of, in_buckets

if TYPE_CHECKING:
    import pandas as pd

ColumnName = int | str


@SOURCES.add("conll")
class ConllSpec(FileSpec):
    """Reads tagged sentences from files, or from lists in Python."""

    inputs: Annotated[list[ColumnName], Field(min_length=1), listed(ColumnName)] | None = None
    """The model reads these columns, each through an embedding of its own. They are counted from 0, or in CoNLL-U also
    named like `form`. The default is the word alone."""
    target: ColumnName | None = None
    """This column holds the tags. The default is the last, or in CoNLL-U `upos`."""
    lowercase: bool = False
    """If true, the first input column is converted to lower case. Its characters keep their case."""
    max_vocab: Count = 100_000
    """Each input column has at most this many ids. Rarer tokens share the id of the unknown token."""
    min_count: Count = 2
    """Tokens that occur fewer times than this in training share the id of the unknown token, which is thus trained."""
    encoding: Encoding | None = None
    """Files are read in this text encoding, like `cp1250`. By default it is detected."""

    scale: ClassVar[bool] = False  # type: ignore[misc]  # tokens have no scale, so this is no key
    target_layouts: ClassVar[tuple[TargetLayout, ...]] = (TargetLayout.LABELS,)
    usual_task: ClassVar[str] = "classification"
    usual_task_keys: ClassVar[Mapping[str, object]] = {"per_step": True}
    offers_characters: ClassVar[bool] = True
    holds_text: ClassVar[bool] = True

    def prepare(self, target_spec: TargetSpec, given: object) -> Dataset:
        if not target_spec.per_step or target_spec.binary or self.split_by == "class":
            raise ConfigError(
                "data.type: 'conll' has one tag for each token. Keep task.per_step, and remove task.multi_label and "
                "data.split_by: class."
            )
        sources = self.sources(given)
        texts = {split: _without_empty(read_tagged(source, self.encoding)) for split, source in sources.items()}
        main = texts["train"]
        shares = self.shares(sources)
        count = len(main.sentences)
        assigned = splits.of_examples(self.split_by, shares, count, "sentences", self.seed, fold=self.validation_fold)
        schema = target_spec.trained or self._fit_schema(
            main, np.repeat(assigned == splits.TRAIN, _lengths(main)), target_spec
        )

        examples = {split: _encode_labelled(text, schema) for split, text in texts.items()}
        content = fingerprint(array for part in examples.values() for array in part.arrays.values())
        whole = examples["train"]
        for split in shares:
            examples[split] = dataclasses.replace(whole, starts=whole.starts[assigned == splits.SPLITS.index(split)])
        require_examples(examples, f"There are {plural(count, 'sentence')} in all. Raise its share, or set it to 0.")
        examples["train"] = in_buckets(examples["train"])
        return Dataset(schema=schema, splits=examples, fingerprint=content)

    def labelled(self, schema: Schema, target_spec: TargetSpec, source: object) -> Examples:
        return _encode_labelled(_without_empty(read_tagged(source, self.encoding)), schema)

    def query(self, schema: Schema, target_spec: TargetSpec, source: object, names: list[str]) -> Query:
        text = read_tagged(source, self.encoding)
        columns = [_column(text, place) for place in _input_places(text, schema)]
        lengths = _lengths(text)
        encoded_lengths = lengths[lengths > 0]  # an empty sentence is no example, but keeps its place in the answer
        examples = encode_sentences(columns, encoded_lengths, None, schema)
        gives_tags = names == schema.targets

        def by_token(predicted: Predictions) -> np.ndarray:
            return predicted[np.arange(predicted.shape[1]) < encoded_lengths[:, None]]

        def as_lists(predicted: Predictions) -> list[object]:
            by_sentence = np.split(by_token(predicted), np.cumsum(lengths)[:-1])
            return [part[:, 0].tolist() if gives_tags else part for part in by_sentence]

        def as_frame(predicted: Predictions) -> "pd.DataFrame":
            keys = {"sentence": np.repeat(np.arange(len(lengths)), lengths)}
            cells = {_name_of(text, place): _column(text, place) for place in range(text.width)}
            return prediction_frame(by_token(predicted), names, keys | cells)

        def as_text(predicted: Predictions) -> str:
            return _with_tags(text, by_token(predicted)[:, 0].tolist(), schema)

        return Query(examples, as_lists, as_frame, as_text if gives_tags else None)

    def _places(self, text: TaggedText) -> tuple[list[int], int]:
        """Returns the places of the input columns, and that of the target."""
        usual_input, usual_target = ("form", "upos") if text.is_conllu else (0, -1)
        inputs = [_place_of(text, name, "data.inputs") for name in self.inputs or [usual_input]]
        target = _place_of(text, usual_target if self.target is None else self.target, "data.target")
        if target in inputs:
            raise DataError(
                f"data.inputs: column {target} of {text.origin} is the target, so the model would read its answer. "
                "Each line needs a word and, in another column, its tag."
            )
        return inputs, target

    def _fit_schema(self, text: TaggedText, is_train: Bool[np.ndarray, " tokens"], target_spec: TargetSpec) -> Schema:
        inputs, target = self._places(text)

        def training_cells(place: int) -> Column:
            return [cell for cell, in_training in zip(_column(text, place), is_train, strict=True) if in_training]

        tags = np.array(training_cells(target))
        classes, counts = _with_partner_tags(*fit_classes(tags, text.origin))
        numbers = class_numbers(tags, classes, text.origin)
        columns = [training_cells(place) for place in inputs]
        most_words = target_spec.vocab or self.max_vocab
        vocabularies = [
            fit_column(columns[0], lowercase=self.lowercase, max_size=most_words, min_count=self.min_count),
            *(
                fit_column(cells, lowercase=False, max_size=self.max_vocab, min_count=self.min_count)
                for cells in columns[1:]
            ),
        ]
        unused = [place for place in range(text.width) if place not in (*inputs, target)]
        if unused and self.inputs is None and not text.is_conllu:
            note(f"{text.origin}: the columns {unused} are not used. To read them too, list them in data.inputs.")
        return Schema(
            inputs=[],
            input_scaler=Scaler.identity(0),
            vocab=vocabularies[0].size,
            vocabulary=vocabularies[0],
            column_vocabularies=vocabularies[1:],
            alphabet=fit_alphabet(columns[0]) if target_spec.characters else None,
            columns=[_name_of(text, place) for place in range(text.width)],
            input_columns=inputs,
            target_column=target,
            targets=["tag"],
            target_shape=[],
            classes=classes,
            class_counts=counts,
            commonest_tags={
                _name_of(text, place): _commonest_tags(cells, vocabulary, numbers)
                for place, cells, vocabulary in zip(inputs, columns, vocabularies, strict=True)
            },
        )


def _without_empty(text: TaggedText) -> TaggedText:
    return text._replace(sentences=[sentence for sentence in text.sentences if sentence])


def _lengths(text: TaggedText) -> Int[np.ndarray, " sentences"]:
    return np.array([len(sentence) for sentence in text.sentences])


def _column(text: TaggedText, place: int) -> Column:
    return [token[place] for sentence in text.sentences for token in sentence]


def _name_of(text: TaggedText, place: int) -> str:
    return CONLLU_COLUMNS[place] if text.is_conllu else f"column_{place}"


def _place_of(text: TaggedText, name: ColumnName, key: str) -> int:
    """Returns the place of the column that the config names, by a number that may count from the end or by its name."""
    if isinstance(name, str):
        if text.is_conllu and name.lower() in CONLLU_COLUMNS:
            return CONLLU_COLUMNS.index(name.lower())
        hint = suggest(name, CONLLU_COLUMNS) if text.is_conllu else "Only CoNLL-U names its columns. Count from 0."
        raise DataError(f"{key}: {text.origin} has no column {name!r}. {hint}")
    if not -text.width <= name < text.width:
        raise DataError(f"{key}: {text.origin} has the columns 0 to {text.width - 1}, and no column {name}. Name one.")
    return name % text.width


def _with_partner_tags(classes: list[Label], counts: list[int]) -> tuple[list[Label], list[int]]:
    """Adds I-X where training has only B-X, and the other way round, so that held-out spans of X are scored whole.

    An added tag gets a count of 1, since the baseline takes the logarithm of each count.
    """
    count_of = {str(label): count for label, count in zip(classes, counts, strict=True)}
    if all(re.fullmatch(r"O|[BI]-.+", tag) for tag in count_of):
        for tag in set(count_of) - {"O"}:
            count_of.setdefault(("I" if tag[0] == "B" else "B") + tag[1:], 1)
    return [*sorted(count_of)], [count_of[tag] for tag in sorted(count_of)]


def _commonest_tags(cells: Column, vocabulary: Vocabulary, tags: Int[np.ndarray, " tokens"]) -> list[int]:
    """Returns the commonest class of each id. An id that training lacks gets the commonest of all."""
    pairs, counts = np.unique(np.stack([ids_of(cells, vocabulary), tags], axis=1), axis=0, return_counts=True)
    commonest = dict(pairs[np.argsort(counts, kind="stable")].tolist())  # the last entry of an id stays
    overall = int(np.bincount(tags).argmax())
    return [commonest.get(token_id, overall) for token_id in range(vocabulary.size)]


def _input_places(text: TaggedText, schema: Schema) -> list[int]:
    """Finds the inputs in new data: it has the columns of training, those without the target, or the inputs alone."""
    inputs = schema.input_columns
    assert schema.target_column is not None
    if text.width == len(schema.columns):
        return inputs
    if text.width == len(schema.columns) - 1:
        return [place - (place > schema.target_column) for place in inputs]
    if text.width == len(inputs):
        return list(range(len(inputs)))
    raise DataError(
        f"{text.origin}: a token has {plural(text.width, 'column')}, but the model reads the columns {inputs} of "
        f"{len(schema.columns)}. Give each token those, or all the columns of training."
    )


def _encode_labelled(text: TaggedText, schema: Schema) -> Examples:
    assert schema.target_column is not None
    if text.width != len(schema.columns):
        raise DataError(
            f"{text.origin}: a token has {plural(text.width, 'column')}, but in training it had {len(schema.columns)}. "
            "Give it the same ones, with its tag."
        )
    tags = class_numbers(np.array(_column(text, schema.target_column)), schema.classes or [], text.origin)
    return encode_sentences([_column(text, place) for place in schema.input_columns], _lengths(text), tags, schema)


def _with_tags(text: TaggedText, tags: list[str], schema: Schema) -> str:
    """Returns the file's lines with each token's tag as a last column. In CoNLL-U it fills the target's own column."""
    remaining = iter(tags)
    lines = []
    for line, is_token in text.lines or ():
        if is_token and text.is_conllu:
            cells = line.split("\t") if "\t" in line else line.split()
            cells[schema.target_column or 0] = next(remaining)
            line = "\t".join(cells)
        elif is_token:
            line = ("\t" if "\t" in line else " ").join([line.rstrip(), next(remaining)])
        lines.append(line + "\n")
    return "".join(lines)
