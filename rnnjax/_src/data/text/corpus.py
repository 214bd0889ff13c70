"""Defines the data type `text`: running text for a language model.

Each split is stored as one array of tokens, with a border mark before each document and a stop mark at the end.
"""

import itertools
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Annotated, ClassVar

import numpy as np
from jaxtyping import Int
from pydantic import Field

from rnnjax._src.base.errors import ConfigError, DataError
from rnnjax._src.base.log import note
from rnnjax._src.base.spec import Count
from rnnjax._src.data import splits
from rnnjax._src.data.batching.examples import Examples
from rnnjax._src.data.batching.order import even_borders
from rnnjax._src.data.prepared import Facts, Writer, prepared
from rnnjax._src.data.readers.files import files_of, is_path
from rnnjax._src.data.readers.running_text import Piece, in_blocks, pieces_of
from rnnjax._src.data.schema import Schema, TargetLayout, TargetSpec
from rnnjax._src.data.source import SOURCES, Dataset, Query, require_examples
from rnnjax._src.data.text.layouts import CorpusLayout, border_mark, stop_mark, storage_type
from rnnjax._src.data.text.spec import TextSpec, TokenizerName, text_schema, tokenizer_of
from rnnjax._src.data.text.tokenizer import Tokenizer

MOST_HELD_OUT = 2_000_000  # characters in a held-out split, by default

# Held-out text is cut into streams by its own size, so that its score does not depend on the batch.
_MOST_HELD_OUT_STREAMS = 256
_LEAST_STREAM_TOKENS = 2048

_WHITE_SPACE = re.compile(r"\s")


@SOURCES.add("text")
class CorpusSpec(TextSpec):
    """Reads running text from a file, a folder, a pattern or a list of strings."""

    tokenizer: TokenizerName = "char"
    window: Count = 128
    """Truncated backpropagation through time stops the gradient after this many tokens, the length of a window."""
    separator: Annotated[str, Field(min_length=1)] | None = None
    """This string separates two documents in a file. By default each file is one document."""
    carry: bool = True
    """If true, the hidden state is carried from each window to the next, as in a stateful RNN.

    If false, the windows are shuffled and each starts from a fresh state.
    """
    restart_every: Count | None = 32
    """In training, the carried state is reset after this many windows; null never resets it within a document.

    A model that training never shows a fresh state writes rubbish after a short prompt.
    """

    scale: ClassVar[bool] = False  # type: ignore[misc]  # tokens have no scale, so this is no key
    target_layouts: ClassVar[tuple[TargetLayout, ...]] = (TargetLayout.NEXT_TOKEN,)
    usual_task: ClassVar[str] = "language_model"

    def prepare(self, target_spec: TargetSpec, given: object) -> Dataset:
        if self.split_by not in ("auto", "time"):
            raise ConfigError("data.split_by: running text is cut in order. Remove the key, or give val_path.")
        if self.folds:
            raise ConfigError("data.folds: running text is not cut into folds. Sweep data.path and data.val_path.")
        stored = self.cached(self._build, target_spec, given)
        schema = Schema.model_validate(stored.facts)
        examples = {
            split: self._windows(schema, tokens, held_out=split != "train") for split, tokens in stored.arrays.items()
        }
        require_examples(examples, "Check that the text is not empty, and raise the share or set it to 0.")
        return Dataset(schema=schema, splits=examples, fingerprint=stored.fingerprint)

    def labelled(self, schema: Schema, target_spec: TargetSpec, source: object) -> Examples:
        def build(writer: Writer) -> Facts:
            _write_split(writer, "test", self._pieces(source), tokenizer_of(schema.vocabulary))
            return {}

        return self._windows(schema, prepared(build).arrays["test"], held_out=True)

    def query(self, schema: Schema, target_spec: TargetSpec, source: object, names: list[str]) -> Query:
        raise ConfigError(
            "a language model writes with `generate`, scores a text with `eval --data`, and gives the odds of each "
            "next token through run.stream(probabilities=True)."
        )

    def _build(self, sources: Mapping[str, object], target_spec: TargetSpec, writer: Writer) -> Facts:
        main = sources["train"]
        characters = sum(len(text) for text, _ in self._pieces(main))
        shares = self.shares(sources, characters, MOST_HELD_OUT)
        borders = [0, *itertools.accumulate(splits.sizes(shares, characters, "characters"))]
        character_ranges = dict(zip(splits.SPLITS, itertools.pairwise(borders), strict=True))

        def pieces_of_split(split: str) -> Iterator[Piece]:
            if split not in shares:
                return self._pieces(sources[split])
            first, stop = character_ranges[split]
            return self._pieces_between(main, first, stop)

        training_texts = ([text for text, _ in block] for block in _in_blocks(pieces_of_split("train")))
        tokenizer = self.fit_tokenizer(self.tokenizer, training_texts, target_spec.vocab)
        counts = {}
        for split in {**shares, **sources}:
            counts[split] = _write_split(writer, split, pieces_of_split(split), tokenizer).tolist()
        documents = counts["train"][tokenizer.end]
        return text_schema(tokenizer, "token", class_counts=counts["train"], documents=documents).as_fingerprinted()

    def _pieces(self, source: object) -> Iterator[Piece]:
        """Yields all the text of a source."""
        if is_path(source):
            for file in files_of(source):
                yield from pieces_of(file, self.separator, self.tokenizer == "byte", self.encoding)
        elif isinstance(source, list | tuple) and all(isinstance(text, str) for text in source):
            for text in source:
                documents = text.split(self.separator) if self.separator else [text]
                for document in documents:
                    yield document, True
        else:
            raise DataError(f"text is a path, or a list of strings with one for each document, not {source!r:.60}.")

    def _pieces_between(self, source: object, first: int, stop: int) -> Iterator[Piece]:
        """Yields the text of a source from the character `first` up to `stop`."""
        offset = 0
        for text, ends_document in self._pieces(source):
            if offset > stop:
                return
            yield (
                text[self._token_border(text, first - offset) : self._token_border(text, stop - offset)],
                ends_document,
            )
            offset += len(text)

    def _token_border(self, text: str, position: int) -> int:
        """Returns `position`, moved on to the end of a word where a token may be longer than a character."""
        if position <= 0:
            return 0
        if position >= len(text) or self.tokenizer in ("byte", "char"):
            return position
        space = _WHITE_SPACE.search(text, position)
        return space.start() if space else len(text)

    def _windows(self, schema: Schema, tokens: Int[np.ndarray, " total"], held_out: bool) -> Examples:
        """Cuts the stored tokens of a split into adjacent windows."""
        targets = max(len(tokens) - 2, 0)  # all but the first border and the stop mark
        window = max(min(self.window, targets), 1)
        starts = np.arange(0, targets, window)
        streams = None
        if held_out and self.carry:
            stream_count = min(targets // _LEAST_STREAM_TOKENS, _MOST_HELD_OUT_STREAMS, len(starts))
            streams = even_borders(len(starts), max(stream_count, 1))
        layout = CorpusLayout(
            window=window,
            end=tokenizer_of(schema.vocabulary).end,
            carried=self.carry,
            restart_every=self.restart_every,
        )
        return Examples(layout=layout, arrays={"tokens": tokens}, starts=starts, streams=streams)


def _in_blocks(pieces: Iterable[Piece]) -> Iterator[list[Piece]]:
    return in_blocks(pieces, lambda piece: len(piece[0]) + 1)


def _write_split(
    writer: Writer, split: str, pieces: Iterable[Piece], tokenizer: Tokenizer
) -> Int[np.ndarray, " vocab"]:
    """Tokenises and stores a split. Returns how often each token occurs, with the borders counted as `end`."""
    dtype = storage_type(tokenizer.size)
    counts = np.zeros(tokenizer.size, np.int64)
    needs_border = True  # a document without tokens gets none
    for block in _in_blocks(pieces):
        ids, lengths = tokenizer.encode([text for text, _ in block])
        borders = []
        position = 0
        for length, (_, ends_document) in zip(lengths.tolist(), block, strict=True):
            if needs_border and length:
                borders.append(position)
                needs_border = False
            if ends_document:
                needs_border = True
            position += length
        counts += np.bincount(ids, minlength=tokenizer.size)
        counts[tokenizer.end] += len(borders)
        writer.append(split, np.insert(ids.astype(dtype), borders, border_mark(dtype)))
    writer.append(split, np.array([stop_mark(dtype)], dtype))

    unknown = int(counts[tokenizer.unknown].sum())
    if unknown:
        note(
            f"the {split} text: {unknown:,} of {int(counts.sum()):,} tokens are not in the training vocabulary, "
            "and share one id."
        )
    return counts
