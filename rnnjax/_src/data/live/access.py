"""Reads live data in one of two ways: from the front, or by index.

Both take a `sample` to fit the schema on, say whether the elements are `batched`, and yield the elements of each
update from `groups`. Only an indexed source knows its `epoch_elements` and has parts that are `held_out`.
"""

import contextlib
import itertools
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from jaxtyping import Int

from rnnjax._src.base.arithmetic import ceil_div
from rnnjax._src.base.errors import DataError
from rnnjax._src.base.log import note
from rnnjax._src.base.spec import Count
from rnnjax._src.data import splits
from rnnjax._src.data.batching.examples import PADDING, Examples
from rnnjax._src.data.batching.order import batch_indices, permute
from rnnjax._src.data.live.elements import ORIGIN, Fields, is_from_grain, is_indexed, is_live
from rnnjax._src.data.sequences.spec import SequenceSpec

if TYPE_CHECKING:
    import grain

_SAMPLED_EXAMPLES = 1000
_MOST_SAMPLED_BATCHES = 32  # of a source that training must wait for


class LiveOptions(SequenceSpec):
    """Adds the config keys that apply to live data alone."""

    sample: Count | None = None
    """For a grain dataset or an iterator, scales and classes are fitted on this many examples.

    The default is 1,000, or 32 batches if that is less.
    """
    max_length: Count | None = None
    """For a grain dataset or an iterator, sequences are padded to this many steps.

    The default is the longest in the sample.
    """
    batched: bool | None = None
    """For a grain dataset or an iterator, this says whether an element is a whole batch or one example.

    By default the shapes decide.
    """


class ElementReader(NamedTuple):
    """Knows what the elements of a source hold."""

    fields: Callable[[Iterable[object]], Iterator[Fields]]  # yields the arrays of each element
    is_batch: Callable[[Fields], bool]  # guesses that from the first


class SequentialAccess:
    """Reads a source from the front. At its end it starts over, unless it is an iterator, which has a `single_pass`."""

    epoch_elements: int | None = None

    def __init__(self, source: Iterable[object], options: LiveOptions, reader: ElementReader) -> None:
        self.single_pass = isinstance(source, Iterator)
        self._unread = reader.fields(source) if self.single_pass else _repeat(source, reader)
        if getattr(source, "gi_running", False):
            raise DataError(
                f"{ORIGIN}: an earlier run still waits for this generator. Let it answer, or pass a new one."
            )
        first = next(self._unread, None)
        if first is None:
            raise DataError(
                f"{ORIGIN}: it gives no sequence at all. If it is an iterator that is used up, pass a new one."
            )

        self.batched = reader.is_batch(first) if options.batched is None else options.batched
        wanted = _sampled_elements(first, self.batched, options)
        if self.batched and options.sample is None:
            wanted = min(wanted, _MOST_SAMPLED_BATCHES)
        self.sample = [first, *itertools.islice(self._unread, wanted - 1)]

    def held_out(self) -> Iterator[tuple[str, list[Fields]]]:
        """Yields nothing, since such a source cannot be split."""
        return iter(())

    def groups(self, first_step: int, size: int) -> Iterator[list[Fields]]:
        """Yields `size` elements at a time, after reading past those of the updates before `first_step`."""
        elements = itertools.islice(itertools.chain(self.sample, self._unread), first_step * size, None)
        while group := list(itertools.islice(elements, size)):
            yield group


class IndexedAccess:
    """Reads a `grain.MapDataset` that ends. It is split and shuffled like arrays, and resumes without reading ahead."""

    single_pass = False

    def __init__(
        self, source: "grain.MapDataset", options: LiveOptions, shares: splits.Shares, reader: ElementReader
    ) -> None:
        self._reader = reader
        self._source = source
        self._shuffle_seed = options.seed if options.shuffle else None
        assigned = splits.of_examples(
            options.split_by, shares, len(source), "elements", options.seed, fold=options.validation_fold
        )
        self._indices = {split: np.flatnonzero(assigned == splits.SPLITS.index(split)) for split in shares}

        train = self._indices["train"]
        self.epoch_elements = len(train)
        most_sampled = min(len(train), options.sample or _SAMPLED_EXAMPLES)
        candidates = train[permute(np.arange(most_sampled), len(train), options.seed)]
        first = next(self._elements_at(candidates), None)
        if options.batched is None:
            self.batched = first is not None and reader.is_batch(first)
        else:
            self.batched = options.batched
        self.sample = self._read(candidates[: _sampled_elements(first, self.batched, options)])

    def held_out(self) -> Iterator[tuple[str, list[Fields]]]:
        """Yields the name and the elements of each held-out split that has any."""
        for split, indices in self._indices.items():
            if split != "train" and len(indices):
                yield split, self._read(indices)

    def groups(self, first_step: int, size: int) -> Iterator[list[Fields]]:
        """Yields the `size` elements of each update from `first_step` on, which threads read ahead."""
        train = self._indices["train"]

        def group_of(step: int) -> list[Fields]:
            chosen = batch_indices(np.array([step]), len(train), size, self._shuffle_seed)[0]
            return self._read(train[chosen[chosen != PADDING]])

        import grain

        by_step = _read_ahead(grain.MapDataset.range(first_step, 2**31).map(group_of))
        with contextlib.closing(iter(by_step)) as groups:
            yield from groups

    def _read(self, indices: Int[np.ndarray, " count"]) -> list[Fields]:
        """Returns the elements at these indices, less those that the dataset filters out."""
        return list(self._elements_at(indices))

    def _elements_at(self, indices: Int[np.ndarray, " count"]) -> Iterator[Fields]:
        elements = (self._source[index] for index in indices.tolist())
        return self._reader.fields(element for element in elements if element is not None)


Access = IndexedAccess | SequentialAccess


def open_access(options: LiveOptions, sources: Mapping[str, object], reader: ElementReader) -> Access:
    """Opens the training source in the way that it allows."""
    # With no `split`, nothing is held out: a dataset that repeats or augments would leak into its own test.
    shares = options.shares(sources) if options.split or options.folds else {"train": 1.0}
    source = sources["train"]
    if is_from_grain(source) and is_indexed(source):
        return IndexedAccess(source, options, shares, reader)

    assert is_live(source)
    access = SequentialAccess(source, options, reader)
    if len(shares) > 1:
        note('data.split is not applied to an iterator. To validate, pass data={"train": ..., "val": ...}.')
    return access


def encoded_batches(
    access: Access,
    encode: Callable[[list[Fields]], Examples],
    empty: Examples,
    first_step: int,
    size: int,
    *,
    sequel: bool,
) -> Generator[Examples, None, None]:
    """Yields the batch of each update from `first_step` on.

    Args:
        access: the training source.
        encode: makes one batch of the elements of an update.
        empty: the batch of an update for which a filter has left nothing.
        first_step: the step at which training begins or goes on.
        size: the most examples in a batch.
        sequel: whether the source itself begins at `first_step`, so that nothing is skipped.
    """
    skipped_steps = 0 if sequel else first_step
    for group in access.groups(skipped_steps, 1 if access.batched else size):
        batch = encode(group) if group else empty
        if len(batch) > size:
            raise DataError(f"{ORIGIN}: a batch of {len(batch)} follows batches of {size}. They may not grow.")
        yield batch


def _sampled_elements(first: Fields | None, batched: bool, options: LiveOptions) -> int:
    """Returns how many elements like `first` hold the examples of the sample."""
    examples = options.sample or _SAMPLED_EXAMPLES
    if not batched or first is None:
        return examples
    return ceil_div(examples, len(next(iter(first.values()))))


def _read_ahead(dataset: "grain.MapDataset") -> "grain.IterDataset":
    import grain

    return dataset.to_iter_dataset(grain.ReadOptions(num_threads=4, prefetch_buffer_size=8))


def _repeat(source: Iterable[object], reader: ElementReader) -> Iterator[Fields]:
    """Iterates over `source` again and again, until a pass gives nothing."""
    while True:
        elements = iter(_read_ahead(source) if is_from_grain(source) else source)
        try:
            filled = reader.fields(elements)
            first = next(filled, None)
            if first is None:
                return
            yield first
            yield from filled
        finally:
            if hasattr(elements, "close"):
                elements.close()  # ends grain's threads and processes
