"""Stores examples of unequal length end to end: what `documents` and `pairs` have in common.

The stored arrays are `tokens`, which holds every example in turn, and three with a row for each example:

- `starts`: where it begins in `tokens`.
- `steps`: the lengths of its x and its y, which decide its bucket.
- `split`: the place of its split in SPLITS.
"""

import dataclasses
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Annotated, Literal

import numpy as np
from jaxtyping import Int
from pydantic import Field

from rnnjax._src.base.spec import Natural
from rnnjax._src.data.batching.buckets import bucket_numbers, choose_buckets, single_bucket
from rnnjax._src.data.batching.examples import Examples
from rnnjax._src.data.prepared import Prepared, Writer
from rnnjax._src.data.schema import TextColumns
from rnnjax._src.data.splits import SPLITS, TRAIN, Assignment
from rnnjax._src.data.text.layouts import (
    DocumentLayout,
    PairLayout,
    border_mark,
)
from rnnjax._src.data.text.records import Block
from rnnjax._src.data.text.spec import TextSpec
from rnnjax._src.data.text.tokenizer import Ragged

MOST_HELD_OUT = 10_000  # examples in a held-out split, by default

ColumnKey = str | Natural | None
AssignedBlock = tuple[Block, Assignment]  # some records, and the split of each


class RaggedSpec(TextSpec):
    """Configures text that comes as records, each with a text and its target."""

    delimiter: Annotated[str, Field(min_length=1, max_length=1)] | None = None
    """This character separates the cells of a CSV file. By default it is detected."""
    quotes: Literal["auto", "trust", "text"] = "auto"
    """This decides how quotes in delimited text are read.

    `auto` ignores a quote that would swallow the rows below it, `trust` believes every properly quoted cell, and
    `text` takes every quote for an ordinary character.
    """

    def columns(self, text: str | int | None, target: str | int | None) -> TextColumns:
        """Returns what the config says about a file's columns."""
        return TextColumns(delimiter=self.delimiter, first=text, second=target, quotes=self.quotes)


def target_name(columns: TextColumns, default: str) -> str:
    """Returns the header of the target's column, or `default` if it has none."""
    if isinstance(columns.second, str):
        return columns.second
    return default


def divided(blocks: Iterable[Block], assigned: Assignment) -> Iterator[AssignedBlock]:
    """Yields each block with its part of `assigned`, which has the split of every record."""
    first = 0
    for block in blocks:
        stop = first + len(block.texts)
        yield block, assigned[first:stop]
        first = stop


def all_in(blocks: Iterable[Block], split: str) -> Iterator[AssignedBlock]:
    """Yields each block with all its records assigned to one split."""
    for block in blocks:
        yield block, np.full(len(block.texts), SPLITS.index(split), np.int8)


def training_records(blocks: Iterable[Block], assigned: Assignment) -> Iterator[Block]:
    """Yields each block less the records that are not for training."""
    for block, split in divided(blocks, assigned):
        yield select(block, (split == TRAIN).tolist())


def select(block: Block, chosen: Sequence[object]) -> Block:
    """Returns the records for which `chosen` is true."""
    return Block(
        texts=list(itertools.compress(block.texts, chosen)), targets=list(itertools.compress(block.targets, chosen))
    )


def borders(count: int, dtype: np.dtype) -> Ragged:
    """Returns one border mark for each of `count` examples."""
    return Ragged.of_rows(np.full((count, 1), border_mark(dtype)))


def write_examples(
    writer: Writer, parts: Sequence[Ragged], steps: Int[np.ndarray, "count 2"], split: Assignment, dtype: np.dtype
) -> None:
    """Appends examples, each made of its sequence from each of the `parts` in turn."""
    sizes = np.sum([part.lengths for part in parts], axis=0)
    starts = np.cumsum(sizes) - sizes
    tokens = np.empty(sizes.sum(), dtype)
    part_starts = starts
    for part in parts:
        tokens[np.repeat(part_starts, part.lengths) + part.positions()] = part.ids
        part_starts = part_starts + part.lengths

    writer.append("starts", starts + writer.rows("tokens"))
    writer.append("tokens", tokens)
    writer.append("steps", steps.astype(np.int32))
    writer.append("split", split)


def examples_by_split(
    stored: Prepared, layout: DocumentLayout | PairLayout, split_names: Sequence[str]
) -> dict[str, Examples]:
    """Returns the stored examples of each of these splits, which all share one array of tokens."""
    choose = choose_buckets if "train" in split_names else single_bucket  # only training repays compiling several
    layout = dataclasses.replace(layout, buckets=choose(np.asarray(stored.arrays["steps"])))
    arrays = {"tokens": stored.arrays["tokens"]}
    examples = {}
    for split in split_names:
        chosen = np.asarray(stored.arrays["split"]) == SPLITS.index(split)
        examples[split] = Examples(
            layout=layout,
            arrays=arrays,
            starts=np.asarray(stored.arrays["starts"][chosen]),
            buckets=bucket_numbers(stored.arrays["steps"][chosen], layout.buckets),
        )
    return examples
