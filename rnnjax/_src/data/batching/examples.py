"""Stores examples once and gathers them by index. One gather serves data on the device and data streamed to it."""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, Shaped

PADDING = -1  # the row number of a slot that holds no example
T = TypeVar("T")
Buckets = tuple[tuple[int, int], ...]  # the steps of x and of y in each, shortest first


class Batch(NamedTuple):
    """Holds the inputs and targets of one update, or of one step of evaluation.

    Targets always have a steps axis: the horizon, the time steps, both in one, or 1. A class is one target.

    Attributes:
        x: the scaled features, or the token ids, of each step.
        lengths: the steps of each row of `x` before its padding; None if no row has any.
        y: the scaled targets, class numbers or token ids; None when predicting.
        mask: false where a target is missing or padding, and in a slot that holds no example.
        history: in a forecast, the values of the targets inside the window.
        resets: true at the steps where a new series or document begins, so that the state starts afresh.
        future: in a forecast, the inputs that are known ahead, for each step from which one is made.
        spread: one unit of `y` in the original units, where each series has its own scale.
        level: what a `y` of 0 stands for there.
        season_ago: in a forecast from a table, `y` as of the last known season, with NaN where there is none. It has
            the targets of the short season, and then those of any long one.
        window_mean: in a forecast on streams, the mean of the targets in the window that ends at each step.
        naive_error: the mean error of the seasonal naive forecast in each series' training rows, in units of
            `y` times `spread`. MASE divides by it. For counts, the root of its mean square follows on the last axis.
        offset: in a chunk of time, the number of steps before it.
        weights: the sample weight of each step's targets, if the user gives any.
        named: for an objective, the user's arrays by name. `x` then holds only each example's number in its split.
    """

    x: Shaped[Array, "batch time ..."]
    lengths: Int[Array, " batch"] | None
    y: Shaped[Array, "batch steps targets"] | None = None
    mask: Bool[Array, "batch steps targets"] | None = None
    history: Float[Array, "batch time targets"] | None = None
    resets: Bool[Array, "batch time"] | None = None
    future: Float[Array, "batch origins horizon features"] | None = None
    spread: Float[Array, "batch steps targets"] | None = None
    season_ago: Float[Array, "batch steps seasons*targets"] | None = None
    window_mean: Float[Array, "batch time targets"] | None = None
    naive_error: Float[Array, "batch steps _"] | None = None
    offset: Int[Array, ""] | None = None
    level: Float[Array, "batch steps targets"] | None = None
    weights: Float[Array, "batch steps 1"] | None = None
    named: dict[str, Shaped[Array, "batch ..."]] | None = None

    @property
    def time(self) -> int:
        """The steps of an example. Of the user's own arrays, the longest second axis is taken for time."""
        return max(array.shape[1] for array in (self.x, *(self.named or {}).values()) if array.ndim > 1)


class Layout:
    """Says how stored arrays become a batch. An example is `span` consecutive rows of every array.

    Compiled programs are looked up by their layout, so a subclass is a frozen dataclass.

    Attributes:
        carried: whether the examples are the chunks of streams, with the state going from each to the next.
        restart_every: the number of chunks after which training resets a stream's state, even within a document.
        buckets: the steps of x and of y to which a batch may be cut, shortest first.
    """

    carried: bool = False
    restart_every: int | None = None
    buckets: Buckets = ()

    @property
    def span(self) -> int:
        return 1

    def assemble(self, rows: dict[str, Shaped[Array, "batch span ..."]]) -> Batch:
        """Makes a batch of the rows of each example, by the name of their array. It runs on the device."""
        raise NotImplementedError


def gather(layout: Layout, arrays: dict[str, Array], starts: Int[Array, " batch"]) -> Batch:
    """Returns the batch of the examples that begin at the rows `starts`. A slot with PADDING is masked out."""
    first_rows = jnp.maximum(starts, 0)
    is_example = starts != PADDING

    def take(array: Array) -> Array:
        if array.ndim == 1 and layout.span > 1:  # tokens, whose last example may be shorter than the span
            return jnp.take(array, first_rows[:, None] + jnp.arange(layout.span), mode="clip")
        return jax.vmap(lambda start: jax.lax.dynamic_slice_in_dim(array, start, layout.span))(first_rows)

    batch = layout.assemble({name: take(array) for name, array in arrays.items()})
    if layout.buckets and batch.lengths is not None:  # an empty slot must not call for a longer bucket
        batch = batch._replace(lengths=jnp.where(is_example, batch.lengths, 1))
    if batch.mask is not None:
        batch = batch._replace(mask=batch.mask & is_example[:, None, None])
    return batch


def in_shortest_bucket(layout: Layout, batch: Batch, function: Callable[[Batch], T], axis: str | None = None) -> T:
    """Calls `function` on the batch less most of its padding. All buckets are branches of one compiled program.

    Devices along the mesh's `axis` take the same branch, as they must if `function` lets them communicate.
    """
    if len(layout.buckets) < 2 or batch.lengths is None:
        return function(batch)

    def call_in_bucket(input_steps: int, target_steps: int) -> T:
        y, mask = jax.tree.map(lambda array: array[:, :target_steps], (batch.y, batch.mask))
        return function(batch._replace(x=batch.x[:, :input_steps], y=y, mask=mask))

    longest_input = batch.lengths.max()
    longest_target = 0 if batch.mask is None else batch.mask.sum((1, 2)).max()
    needed = jnp.array([longest_input, longest_target])
    if axis:
        needed = jax.lax.pmax(needed, axis)
    too_short = (np.array(layout.buckets) < needed).any(1)
    return jax.lax.switch(too_short.sum(), [functools.partial(call_in_bucket, *bucket) for bucket in layout.buckets])


class SeriesIndex(NamedTuple):
    """Says to which series of a table each stored row belongs.

    Attributes:
        first_rows: the stored row at which each series begins.
        keys: the id of each, as `Panel.series_keys` writes it.
        reach: how many consecutive examples share targets or inputs, so that their errors are alike.
    """

    first_rows: Int[np.ndarray, " series"]
    keys: list[str]
    reach: float

    def series_at(self, rows: Int[np.ndarray, " n"]) -> Int[np.ndarray, " n"]:
        """Returns the number of each row's series."""
        return np.searchsorted(self.first_rows, rows, side="right") - 1


def series_name(key: str) -> str:
    """Writes a series' key for a reader."""
    return key.replace("\t", ", ")


@dataclasses.dataclass(frozen=True, eq=False)
class Examples:
    """Holds the examples of one split, on the host.

    Attributes:
        layout: how the rows of an example become part of a batch.
        arrays: the stored rows, by name. Splits of one file share them.
        starts: the first row of each example.
        buckets: the place in `layout.buckets` of each example. A batch is drawn mostly from one bucket.
        streams: the examples at which held-out streams begin and end. Training cuts its own by the batch size.
        references: returns the right answers to each example, as text.
        series: for examples from a table, the series that they come from. Within one they are in order of time.
    """

    layout: Layout
    arrays: dict[str, np.ndarray]
    starts: Int[np.ndarray, " count"]
    buckets: Int[np.ndarray, " count"] | None = None
    streams: Int[np.ndarray, " borders"] | None = None
    references: Callable[[], list[list[str]]] | None = None
    series: SeriesIndex | None = None

    def __len__(self) -> int:
        return len(self.starts)

    @property
    def side_by_side(self) -> int:
        """Returns the most examples that can share a batch: all of them, or one from each stream."""
        if self.streams is None:
            return len(self)
        return len(self.streams) - 1

    @property
    def computed_share(self) -> float:
        """Returns the share of the longest bucket's steps that the bucket of an average example has."""
        if self.buckets is None:
            return 1.0
        steps = np.array(self.layout.buckets).sum(1)
        return float(steps[self.buckets].mean() / steps[-1])

    @property
    def bytes_per_example(self) -> int:
        """Returns the stored size of one example."""
        return sum(array[:1].nbytes for array in self.arrays.values()) * self.layout.span

    def first(self, most: int) -> "Examples":
        """Returns the first `most` examples. A stream that runs past them is cut short."""
        if len(self) <= most:
            return self
        kept = dataclasses.replace(self, starts=self.starts[:most])
        if self.streams is not None:
            kept = dataclasses.replace(kept, streams=np.r_[self.streams[self.streams < most], most])
        if self.buckets is not None:
            kept = dataclasses.replace(kept, buckets=self.buckets[:most])
        return kept

    def abstract_batch(self, rows: int) -> Batch:
        """Returns the shapes and dtypes of a batch of this many rows."""
        arrays = {
            name: jax.ShapeDtypeStruct((self.layout.span, *array.shape[1:]), array.dtype)
            for name, array in self.arrays.items()
        }
        return jax.eval_shape(functools.partial(gather, self.layout), arrays, np.zeros(rows, np.int32))

    def excerpt(
        self, starts: Int[np.ndarray, "updates batch"], shards: int
    ) -> tuple[dict[str, np.ndarray], Int[np.ndarray, "updates batch"]]:
        """Copies out just these examples, each shard's together, and renumbers `starts` within each shard's part."""
        updates = len(starts)
        span = self.layout.span
        by_shard = starts.reshape(updates, shards, -1).swapaxes(0, 1)
        rows = (np.maximum(by_shard, 0)[..., None] + np.arange(span)).ravel()
        arrays = {name: np.take(array, rows, axis=0, mode="clip") for name, array in self.arrays.items()}

        starts_in_one_shard = np.arange(by_shard[0].size).reshape(updates, -1) * span
        renumbered = np.tile(starts_in_one_shard, (1, shards))
        return arrays, np.where(starts == PADDING, PADDING, renumbered)


@dataclasses.dataclass(frozen=True)
class SequenceLayout(Layout):
    """Stores each example as one row of `x`, and of `lengths`, `y` and `mask` where those are present."""

    continues_inputs: bool = False  # whether y is a forecast of the inputs themselves
    buckets: Buckets = ()

    def assemble(self, rows: dict[str, Array]) -> Batch:
        row = {name: array[:, 0] for name, array in rows.items()}
        history = row["x"] if self.continues_inputs else None
        return Batch(
            x=row["x"],
            lengths=row.get("lengths"),
            y=row.get("y"),
            mask=row.get("mask"),
            history=history,
            weights=row.get("weights"),
        )
