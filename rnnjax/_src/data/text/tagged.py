"""Encodes tagged text: fits a vocabulary to each input column, and stores the sentences end to end."""

import dataclasses
from collections import Counter
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from rnnjax._src.data.batching.buckets import bucket_numbers, choose_buckets, single_bucket
from rnnjax._src.data.batching.examples import Batch, Buckets, Examples, Layout
from rnnjax._src.data.schema import END_ID, UNKNOWN_ID, Schema, Vocabulary
from rnnjax._src.data.text.tokenizer import ids_by_token, most_frequent

LETTERS = 12  # the characters read of a word; a longer one loses its middle

Column = list[str]  # one cell for each token of all sentences


@dataclasses.dataclass(frozen=True)
class SentenceLayout(Layout):
    """Stores a row for each token. The stored arrays are:

    ids: its id in each input column, and then its characters' if the model reads those.
    left: the number of tokens from it to the end of its sentence.
    tags: its class. This array is absent when predicting.
    """

    buckets: Buckets = ()

    @property
    def span(self) -> int:
        longest, _ = self.buckets[-1]
        return longest

    def assemble(self, rows: dict[str, Array]) -> Batch:
        lengths = rows["left"][:, 0]
        inside = (jnp.arange(self.span) < lengths[:, None])[..., None]
        x = jnp.where(inside, rows["ids"], END_ID)
        batch = Batch(x=x[..., 0] if x.shape[2] == 1 else x, lengths=lengths)
        if "tags" not in rows:
            return batch
        return batch._replace(y=rows["tags"][..., None], mask=inside)


def fit_column(cells: Column, *, lowercase: bool, max_size: int, min_count: int) -> Vocabulary:
    """Returns the vocabulary of a column's training cells."""
    counts = Counter(cell.lower() for cell in cells) if lowercase else Counter(cells)
    return Vocabulary(kind="whitespace", tokens=most_frequent(counts, max_size, min_count), lowercase=lowercase)


def fit_alphabet(words: Column) -> Vocabulary:
    """Returns the characters of the training words, with their letter case."""
    return Vocabulary(kind="char", tokens=sorted(set("".join(words))))


def ids_of(cells: Column, vocabulary: Vocabulary) -> Int[np.ndarray, " tokens"]:
    """Returns the id of each cell, or the unknown token's for one that the vocabulary lacks."""
    ids = ids_by_token(vocabulary)
    return np.array([ids.get(cell.lower() if vocabulary.lowercase else cell, UNKNOWN_ID) for cell in cells], np.int32)


def _letters_of(words: Column, alphabet: Vocabulary) -> Int[np.ndarray, "tokens letters"]:
    """Returns the ids of each word's characters, padded to LETTERS. Each distinct word is looked up once."""
    ids = ids_by_token(alphabet)
    place_of = {word: place for place, word in enumerate(dict.fromkeys(words))}
    letters = np.full((len(place_of), LETTERS), END_ID, np.int32)
    for word, place in place_of.items():
        if len(word) > LETTERS:
            word = word[: LETTERS // 2] + word[-LETTERS // 2 :]
        letters[place, : len(word)] = [ids.get(letter, UNKNOWN_ID) for letter in word]
    return letters[[place_of[word] for word in words]]


def encode_sentences(
    columns: Sequence[Column],
    lengths: Int[np.ndarray, " sentences"],
    tags: Int[np.ndarray, " tokens"] | None,
    schema: Schema,
) -> Examples:
    """Returns the sentences as examples in one bucket, from the cells of their input columns."""
    assert schema.vocabulary is not None
    vocabularies = [schema.vocabulary, *schema.column_vocabularies]
    ids = np.stack([ids_of(cells, vocabulary) for cells, vocabulary in zip(columns, vocabularies, strict=True)], axis=1)
    if schema.alphabet is not None:
        ids = np.concatenate([ids, _letters_of(columns[0], schema.alphabet)], axis=1)
    ends = np.cumsum(lengths)
    arrays = {"ids": ids, "left": (np.repeat(ends, lengths) - np.arange(len(ids))).astype(np.int32)}
    if tags is not None:
        arrays["tags"] = tags

    longest = max(int(lengths.max()), 2)
    buckets = single_bucket(np.array([[longest, longest]])) if tags is None else ((longest, longest),)
    layout = SentenceLayout(buckets=buckets)
    # An example is a whole span of rows, so the last sentence needs some after it.
    padded = {
        name: np.concatenate([array, np.zeros((layout.span, *array.shape[1:]), array.dtype)])
        for name, array in arrays.items()
    }
    return Examples(layout=layout, arrays=padded, starts=ends - lengths)


def in_buckets(examples: Examples) -> Examples:
    """Sorts the sentences into buckets by their length, from which training draws its batches."""
    lengths = np.maximum(examples.arrays["left"][examples.starts], 2)
    steps = np.stack([lengths, lengths], axis=1)
    buckets = choose_buckets(steps)
    return dataclasses.replace(examples, layout=SentenceLayout(buckets=buckets), buckets=bucket_numbers(steps, buckets))
