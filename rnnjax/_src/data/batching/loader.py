"""Loads blocks of batches. Those that bring their own rows are read ahead of their use, through grain.

One element of the pipeline serves a whole dispatch: an element for each example would be 100 times slower.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, TypeVar

import jax
import numpy as np
from jaxtyping import Int

from rnnjax._src.data.batching.examples import PADDING, Examples
from rnnjax._src.data.batching.order import Order, order_of

T = TypeVar("T")
BLOCKS_AHEAD = 2  # grain's default would hold 500 blocks in memory


class BatchBlock(NamedTuple):
    """Holds the input of one dispatch. Rows of `starts` past `updates` are padding, so every block has one shape."""

    updates: int
    starts: Int[np.ndarray, "capacity slots"]
    arrays: dict[str, np.ndarray] | None  # None when `starts` points into arrays that are already on the device


@dataclasses.dataclass(frozen=True)
class Loader:
    """Makes the blocks of batches of one split.

    Attributes:
        examples: the split.
        batch: the examples in one update.
        slots: the batch size, padded to divide into shards and micro-batches.
        capacity: the most updates in one block.
        shards: the parts into which a batch is divided among devices.
        streamed: whether each block brings its own rows, instead of pointing into arrays on the device.
        seed: the seed of the shuffle, or None to keep the examples in order.
        own: the adjacent shards that this process loads; by default all.
        read_ahead: whether a thread prepares the next streamed blocks.
    """

    examples: Examples
    batch: int
    slots: int
    capacity: int = 1
    shards: int = 1
    streamed: bool = False
    seed: int | None = None
    own: Sequence[int] | None = None
    read_ahead: bool = True

    @functools.cached_property
    def order(self) -> Order:
        return order_of(self.examples, self.batch, self.seed)

    def block(self, first: int, stop: int) -> BatchBlock:
        """Returns the block of the steps from `first` up to `stop`."""
        return self.block_of(self.examples, self.order.indices(np.arange(first, stop)))

    def block_of(self, examples: Examples, index: Int[np.ndarray, "updates batch"]) -> BatchBlock:
        """Returns this process's part of the block in which each slot holds the example that `index` names."""
        updates = len(index)
        starts = np.full((self.capacity, self.slots), PADDING)
        starts[:updates, : self.batch] = np.where(index == PADDING, PADDING, examples.starts[index])

        own_shards = self.own or range(self.shards)
        slots_per_shard = self.slots // self.shards
        starts = starts[:, own_shards[0] * slots_per_shard : (own_shards[-1] + 1) * slots_per_shard]
        arrays = None
        if self.streamed:
            arrays, starts = examples.excerpt(starts, len(own_shards))
        return BatchBlock(updates=updates, starts=starts.astype(np.int32), arrays=arrays)

    def abstract_block(self) -> tuple[dict[str, jax.ShapeDtypeStruct], jax.ShapeDtypeStruct]:
        """Returns the shapes of the arrays and of the starts that a dispatch takes, over all processes."""
        streamed_rows = self.capacity * self.slots * self.examples.layout.span
        arrays = {}
        for name, array in self.examples.arrays.items():
            rows = streamed_rows if self.streamed else len(array)
            arrays[name] = jax.ShapeDtypeStruct((rows, *array.shape[1:]), jax.dtypes.canonicalize_dtype(array.dtype))
        return arrays, jax.ShapeDtypeStruct((self.capacity, self.slots), np.int32)

    @contextlib.contextmanager
    def blocks(self, borders: Sequence[int] | np.ndarray, place: Callable[[BatchBlock], T]) -> Iterator[Iterator[T]]:
        """Provides a block from each border to the next, which `place` puts on the devices a little before its use."""

        def placed_block(number: int) -> T:
            return place(self.block(borders[number], borders[number + 1]))

        count = len(borders) - 1
        if count == 1 or not (self.streamed and self.read_ahead):  # indices alone are made while the device works
            yield map(placed_block, range(count))
            return

        import grain  # it takes a while to import

        options = grain.ReadOptions(num_threads=1, prefetch_buffer_size=BLOCKS_AHEAD)
        dataset = grain.MapDataset.range(count).map(placed_block).to_iter_dataset(options)
        with contextlib.closing(iter(dataset)) as iterator:
            yield iterator
