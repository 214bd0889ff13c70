"""Turns text into token ids and back, many texts at a time."""

import functools
import itertools
import sys
from collections import Counter
from collections.abc import Iterable, Sequence, Sized
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Int

from rnnjax._src.data.readers.tokenizer_file import library_tokenizer, read_definition
from rnnjax._src.data.schema import END_ID, SPECIAL_IDS, UNKNOWN_ID, Vocabulary
from rnnjax._src.data.text.words import join_words, split_words

WORD_KINDS = ("word", "whitespace")
KINDS = ("byte", "char", *WORD_KINDS)  # any other name is the path of a `tokenizers` file

_MOST_COUNTED_WORDS = 2_000_000  # beyond this the rarer half of the words is forgotten, which bounds the memory


class Ragged(NamedTuple):
    """Holds sequences of unequal length end to end."""

    ids: Int[np.ndarray, " total"]
    lengths: Int[np.ndarray, " count"]

    @classmethod
    def of_rows(cls, rows: Int[np.ndarray, "count length"]) -> "Ragged":
        """Returns the rows of a matrix as sequences."""
        return cls(ids=rows.ravel(), lengths=np.full(len(rows), rows.shape[1]))

    def positions(self) -> Int[np.ndarray, " total"]:
        """Returns the position of each token within its sequence."""
        return _positions(self.lengths)

    def select(self, chosen: Bool[np.ndarray, " count"], most: int) -> "Ragged":
        """Returns the first `most` tokens of the chosen sequences."""
        kept = np.repeat(chosen, self.lengths) & (self.positions() < most)
        return Ragged(ids=self.ids[kept], lengths=np.minimum(self.lengths[chosen], most))


class Tokenizer:
    """Encodes and decodes text by a vocabulary.

    Attributes:
        vocabulary: what it was built from.
        size: the number of ids.
        end: the id that begins and ends a document. For bytes it is 255, which UTF-8 never holds.
        unknown: the ids that stand for any token outside the vocabulary: one or none.
    """

    def __init__(self, vocabulary: Vocabulary) -> None:
        self.vocabulary = vocabulary
        self._kind = vocabulary.kind
        self.unknown: list[int] = []
        if self._kind == "byte":
            self.end = 255
            self.size = 256
        elif vocabulary.definition is not None:
            self._library = library_tokenizer(vocabulary.definition)
            self.end = max(self._library.get_vocab().values(), default=0) + 1
            self.size = self.end + 1
        else:
            self.end = END_ID
            self.size = vocabulary.size
            self.unknown = [UNKNOWN_ID]

    def encode(self, texts: Sequence[str]) -> Ragged:
        """Returns the ids of each text, without `end`."""
        if self.vocabulary.lowercase:
            texts = [text.lower() for text in texts]
        if self._kind == "byte":
            encoded = [text.encode(errors="surrogateescape") for text in texts]
            return Ragged(ids=np.frombuffer(b"".join(encoded), np.uint8).astype(np.int32), lengths=_lengths(encoded))
        if self._kind == "char":
            return Ragged(ids=self._id_of_code_point[_code_points(texts)], lengths=_lengths(texts))
        if self._kind == "file":
            rows = [encoding.ids for encoding in self._library.encode_batch(list(texts), add_special_tokens=False)]
            return Ragged(ids=np.fromiter(itertools.chain.from_iterable(rows), np.int32), lengths=_lengths(rows))
        return self._encode_words(texts)

    def decode(self, ids: Iterable[int]) -> str:
        """Returns the text of some ids, without `end`, and with U+FFFD for an unknown token."""
        kept = [int(token_id) for token_id in ids if token_id != self.end]
        if self._kind == "byte":
            return bytes(kept).decode(errors="replace")
        if self._kind == "file":
            return self._library.decode(kept)
        known = self.vocabulary.tokens
        tokens = [known[token_id - SPECIAL_IDS] if token_id >= SPECIAL_IDS else "\ufffd" for token_id in kept]
        if self._kind == "char":
            return "".join(tokens)
        return join_words(tokens)

    def canonical(self, text: str) -> str:
        """Returns the text less the spacing and letter case that this tokenizer does not keep."""
        if self._kind == "file":
            return self.decode(self.encode([text]).ids)
        if self.vocabulary.lowercase:
            text = text.lower()
        if self._kind in WORD_KINDS:
            text = " ".join(text.split())
        return text

    def _encode_words(self, texts: Sequence[str]) -> Ragged:
        """Looks up the tokens of each distinct word once, and copies their ids to wherever it occurs."""
        words = split_words(texts, punctuation_apart=self._kind == "word")
        distinct_ids = np.array(
            [self._id_of_token.get(token, UNKNOWN_ID) for tokens in words.distinct for token in tokens], np.int32
        )
        distinct_sizes = _lengths(words.distinct)
        distinct_starts = np.cumsum(distinct_sizes) - distinct_sizes

        sizes = distinct_sizes[words.occurrences]
        ids = distinct_ids[np.repeat(distinct_starts[words.occurrences], sizes) + _positions(sizes)]
        tokens_before_word = np.r_[0, np.cumsum(sizes)]
        return Ragged(ids=ids, lengths=np.diff(tokens_before_word[words.text_borders]))

    @functools.cached_property
    def _id_of_token(self) -> dict[str, int]:
        return ids_by_token(self.vocabulary)

    @functools.cached_property
    def _id_of_code_point(self) -> Int[np.ndarray, " code_points"]:
        table = np.full(sys.maxunicode + 1, UNKNOWN_ID, np.int32)
        table[list(map(ord, self._id_of_token))] = list(self._id_of_token.values())
        return table


def ids_by_token(vocabulary: Vocabulary) -> dict[str, int]:
    """Returns the id of each token that a vocabulary lists. They follow the special ids."""
    return {token: token_id for token_id, token in enumerate(vocabulary.tokens, SPECIAL_IDS)}


def fit_vocabulary(
    name: str, blocks: Iterable[Sequence[str]], lowercase: bool, max_size: int, min_count: int
) -> Vocabulary:
    """Returns the vocabulary of the tokenizer `name`, with at most `max_size` ids if it is one that we count.

    `blocks` is the training text. It is read only where there is something to count.
    """
    if name == "byte":
        return Vocabulary(kind="byte", lowercase=lowercase)
    if name not in KINDS:
        return Vocabulary(kind="file", lowercase=lowercase, definition=read_definition(name))

    if lowercase:
        blocks = ([text.lower() for text in texts] for texts in blocks)
    if name == "char":
        tokens = most_frequent(_count_characters(blocks), max_size, min_count)
        return Vocabulary(kind="char", tokens=tokens, lowercase=lowercase)
    tokens = most_frequent(_count_words(blocks, punctuation_apart=name == "word"), max_size, min_count)
    return Vocabulary(kind="word" if name == "word" else "whitespace", tokens=tokens, lowercase=lowercase)


def _count_characters(blocks: Iterable[Sequence[str]]) -> Counter[str]:
    counts: Counter[str] = Counter()
    for texts in blocks:
        by_code_point = np.bincount(_code_points(texts))
        counts.update({chr(point): int(by_code_point[point]) for point in np.flatnonzero(by_code_point)})
    return counts


def _count_words(blocks: Iterable[Sequence[str]], *, punctuation_apart: bool) -> Counter[str]:
    counts: Counter[str] = Counter()
    for texts in blocks:
        words = split_words(texts, punctuation_apart=punctuation_apart)
        for tokens, count in zip(words.distinct, np.bincount(words.occurrences).tolist(), strict=True):
            for token in tokens:
                counts[token] += count
        if len(counts) > _MOST_COUNTED_WORDS:
            counts = Counter(dict(counts.most_common(_MOST_COUNTED_WORDS // 2)))
    return counts


def most_frequent(counts: Counter[str], max_size: int, min_count: int) -> list[str]:
    """Returns the tokens that fit beside the special ids, by falling count and then in alphabetical order."""
    frequent = [token for token in counts if counts[token] >= min_count]
    frequent.sort(key=lambda token: (-counts[token], token))
    return frequent[: max(max_size - SPECIAL_IDS, 1)]


def _code_points(texts: Sequence[str]) -> Int[np.ndarray, " total"]:
    return np.frombuffer("".join(texts).encode("utf-32-le", "surrogatepass"), "<u4")


def _lengths(sequences: Sequence[Sized]) -> Int[np.ndarray, " count"]:
    return np.fromiter(map(len, sequences), np.int64, len(sequences))


def _positions(lengths: Int[np.ndarray, " count"]) -> Int[np.ndarray, " total"]:
    """Counts from 0 up to each length in turn, so that [2, 3] gives [0, 1, 0, 1, 2]."""
    starts = np.cumsum(lengths) - lengths
    return np.arange(lengths.sum()) - np.repeat(starts, lengths)
