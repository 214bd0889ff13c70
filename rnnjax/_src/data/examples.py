"""Examples are stored once and gathered by index. One gather serves data on the device and data streamed to it."""

import dataclasses
from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, Shaped

PADDING = -1  # the row number of a slot that holds no example


class Batch(NamedTuple):
    """Targets always have a steps axis: the horizon, the time steps, or 1. A class is one target."""

    x: Shaped[Array, "batch time ..."]
    lengths: Int[Array, " batch"] | None
    y: Shaped[Array, "batch steps targets"] | None = None
    mask: Bool[Array, "batch steps targets"] | None = None  # false where a target is missing or padding
    history: Float[Array, "batch time targets"] | None = None  # a forecast's targets inside the window


class Layout(Protocol):
    """How stored arrays become a batch. An example is `span` consecutive rows of every array."""

    @property
    def span(self) -> int: ...

    def assemble(self, rows: dict[str, Shaped[Array, "batch span ..."]]) -> Batch: ...


def gather(layout: Layout, arrays: dict[str, Array], starts: Int[Array, " batch"]) -> Batch:
    def take(array: Array) -> Array:
        return jax.vmap(lambda start: jax.lax.dynamic_slice_in_dim(array, start, layout.span))(jnp.maximum(starts, 0))

    batch = layout.assemble({name: take(array) for name, array in arrays.items()})
    if batch.mask is None:
        return batch
    return batch._replace(mask=batch.mask & (starts != PADDING)[:, None, None])


@dataclasses.dataclass(frozen=True, eq=False)
class Examples:
    """One split. Splits of one file share its `arrays`."""

    layout: Layout
    arrays: dict[str, np.ndarray]
    starts: Int[np.ndarray, " count"]

    def __len__(self) -> int:
        return len(self.starts)

    @property
    def bytes_each(self) -> int:
        return sum(array[:1].nbytes for array in self.arrays.values()) * self.layout.span

    def excerpt(
        self, starts: Int[np.ndarray, "updates batch"], shards: int
    ) -> tuple[dict[str, np.ndarray], Int[np.ndarray, "updates batch"]]:
        """Copies out just these examples, each shard's together, and renumbers `starts` within each shard's part."""
        updates, span = len(starts), self.layout.span
        by_shard = starts.reshape(updates, shards, -1).swapaxes(0, 1)
        rows = (np.maximum(by_shard, 0)[..., None] + np.arange(span)).ravel()
        local = np.tile(np.arange(by_shard[0].size).reshape(updates, -1) * span, (1, shards))
        arrays = {name: np.take(array, rows, axis=0) for name, array in self.arrays.items()}
        return arrays, np.where(starts == PADDING, PADDING, local)


@dataclasses.dataclass(frozen=True)
class SequenceLayout:
    """One row per example: `x`, and where present `lengths`, `y` and `mask`."""

    continues_inputs: bool = False  # a forecast of the inputs themselves
    span: int = 1

    def assemble(self, rows: dict[str, Array]) -> Batch:
        row = {name: array[:, 0] for name, array in rows.items()}
        history = row["x"] if self.continues_inputs else None
        return Batch(row["x"], row.get("lengths"), row.get("y"), row.get("mask"), history)


@dataclasses.dataclass(frozen=True)
class WindowLayout:
    """One row per time step. `values` holds the numeric inputs, then other targets; `codes` the categories."""

    window: int
    horizon: int  # 0 unless targets follow the window
    per_step: bool
    inputs: int
    levels: tuple[int, ...]
    targets: tuple[int, ...]  # columns of `values`; none when predicting

    @property
    def span(self) -> int:
        return self.window + self.horizon

    def assemble(self, rows: dict[str, Array]) -> Batch:
        values = rows["values"]
        one_hots = [jax.nn.one_hot(rows["codes"][..., at], n, dtype=values.dtype) for at, n in enumerate(self.levels)]
        x = jnp.concatenate([values[..., : self.inputs], *one_hots], axis=-1)[:, : self.window]
        if not self.targets:
            return Batch(x, None)
        y = jnp.stack([values[..., column] for column in self.targets], axis=-1)
        first = self.window if self.horizon else 0 if self.per_step else self.window - 1
        history = y[:, : self.window] if self.horizon else None
        return Batch(x, None, y[:, first:], rows["observed"][:, first:], history)
