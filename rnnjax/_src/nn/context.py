"""What a layer is told about one call. `Context` is public, so what only rnnjax needs is kept out of it."""

import dataclasses
import zlib
from collections.abc import Callable, Mapping

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, Key

from rnnjax._src.nn.noise import noise_at, unit_noise
from rnnjax._src.ops.kernel import REFERENCE_KERNEL, Problem
from rnnjax._src.ops.sequence import Seq

Scalar = Float[Array, ""] | np.floating | float  # a number that may be traced


@dataclasses.dataclass(frozen=True, kw_only=True)
class Execution:
    """How a call is computed, as the planner and the model set it. None of it changes the mathematics of a step.

    Attributes:
        platform: the kind of device on which the call runs.
        sharded: whether the batch is split across devices.
        streaming: whether calls continue each other, so that pooling covers the earlier ones too.
        kernel: names the kernel for a recurrent layer, given the layer's name and its shapes.
        time_chunk: for gradient checkpointing, the most steps whose activations are held at once.
        skipped: inside a chunk of time, the number of layers that have already run on the whole sequence.
    """

    platform: str = "cpu"
    sharded: bool = False
    streaming: bool = False
    kernel: Callable[[str, Problem], str] = lambda layer, problem: "auto"
    time_chunk: int | None = None
    skipped: int = 0

    def chunks(self, seq: Seq) -> bool:
        """Says whether the sequence is too long to hold its activations, and must run in chunks of time."""
        return self.time_chunk is not None and seq.values.shape[1] > self.time_chunk


@dataclasses.dataclass(frozen=True)
class Context:
    """Tells a layer how to run one call: whether it is training, with which random keys, and in what precision.

    rnnjax hands one to every `Layer`. To call a layer yourself, pass `Context()` for inference, or
    `Context(keys=jax.random.split(key, batch))` for training.

    Attributes:
        keys: a random key for each example, or None outside training. Since each example has its own, splitting a
            batch into micro-batches or across devices does not change what is drawn.
        rates: the dropout rates by site, such as "encoder.dropout". A site that is absent drops nothing. The rates
            may be traced, so that trials which differ in them share a compiled program.
        dtype: the type to which the operands of matmuls are rounded, from `train.precision`.
        offset: inside a chunk of time, the number of steps before the chunk. It may be traced.
        execution: rnnjax's own settings for this call. They are private, and may change in any release.
        update_key: a random key that all examples of an update share, on every device and in every micro-batch.

    Examples:
        >>> ctx = Context(keys=jax.random.split(jax.random.key(0), 4), rates={"mine": 0.5})
        >>> ctx.drops("mine"), ctx.mask("mine", (10, 3)).shape
        (True, (4, 10, 3))
    """

    keys: Key[Array, " batch"] | None = None
    rates: Mapping[str, Scalar] = dataclasses.field(default_factory=dict)
    dtype: str = "float32"
    offset: Int[Array, ""] | int = 0
    execution: Execution = dataclasses.field(default_factory=Execution)
    update_key: Key[Array, ""] | None = None

    @property
    def training(self) -> bool:
        """Says whether this call is part of a training step. Only then are there random keys."""
        return self.keys is not None

    def drops(self, site: str) -> bool:
        """Says whether dropout is on at this site: in training, and with a rate for it."""
        return self.training and site in self.rates

    def keys_for(self, site: str, draw: int = 0) -> Key[Array, " batch"]:
        """Returns a key for each example that no other site or draw gets. It needs `training`."""
        return jax.vmap(lambda key: _salted(key, site, draw))(self.keys)

    def mask(self, site: str, shape: tuple[int, ...], draw: int = 0) -> Float[Array, "batch ..."]:
        """Draws a dropout mask of `shape` for each example, scaled so that its mean is 1. It needs `drops(site)`.

        If `shape` has several axes, the first is time, and a chunk gets its own part of the whole sequence's mask.
        """
        steps_before = self.offset if len(shape) > 1 else 0
        noise = jax.vmap(lambda key: unit_noise(key, shape, steps_before))(self.keys_for(site, draw))
        return _as_mask(noise, self.rates[site])

    def branch(self, number: int) -> "Context":
        """Returns the context for one of several parts that share a layer's name and rates, but not its masks."""
        if not self.training:
            return self
        update_key = _salted(_shared_key(self), "branch", number)
        return dataclasses.replace(self, keys=self.keys_for("branch", number), update_key=update_key)


def _salted(key: Key[Array, ""], site: str, draw: int) -> Key[Array, ""]:
    return jax.random.fold_in(key, jnp.uint32(zlib.crc32(f"{site}/{draw}".encode())))


def _shared_key(ctx: Context) -> Key[Array, ""]:
    """Returns the key of the whole update. Outside the trainer, the first example's stands in for it."""
    assert ctx.keys is not None
    return ctx.keys[0] if ctx.update_key is None else ctx.update_key


def _as_mask(noise: Float[Array, "..."], rate: Scalar) -> Float[Array, "..."]:
    kept = 1 - rate
    return (noise < kept).astype(jnp.float32) / kept


def step_masks(
    ctx: Context, site: str, shape: tuple[int, ...], draw: int = 0, *, per_sequence: bool
) -> Float[Array, "batch time features"]:
    """Draws a dropout mask of [time, features] for each example. `per_sequence` makes all its steps alike."""
    if not per_sequence:
        return ctx.mask(site, shape, draw)
    one_step = ctx.mask(site, shape[1:], draw)
    return jnp.broadcast_to(one_step[:, None], (len(one_step), *shape))


def token_mask(ctx: Context, site: str, ids: Int[Array, "batch time"]) -> Float[Array, "batch time"]:
    """Draws a dropout mask in which an example keeps or loses every occurrence of a token together."""
    return _as_mask(jax.vmap(noise_at)(ctx.keys_for(site), ids), ctx.rates[site])


def weight_mask(ctx: Context, site: str, shape: tuple[int, ...], draw: int) -> Float[Array, "..."]:
    """Draws a dropout mask for a weight, which all examples of the update share."""
    return _as_mask(unit_noise(_salted(_shared_key(ctx), site, draw), shape), ctx.rates[site])


def in_chunk(ctx: Context, offset: Int[Array, ""] | int, skipped: int = 0) -> Context:
    """Returns the context inside the chunk that starts at step `offset`, which is not split again."""
    execution = dataclasses.replace(ctx.execution, time_chunk=None, skipped=skipped)
    return dataclasses.replace(ctx, offset=offset, execution=execution)


def step_by_step(ctx: Context) -> Context:
    """Returns the context for calling the model on one step at a time, where no kernel's set-up pays off."""
    execution = dataclasses.replace(ctx.execution, kernel=lambda layer, problem: REFERENCE_KERNEL)
    return dataclasses.replace(ctx, execution=execution)


def for_repeated_rows(ctx: Context, times: int) -> Context:
    """Returns the context for a batch in which every example has become `times` adjacent rows."""
    if ctx.keys is None:
        return ctx
    keys = jax.vmap(lambda key: jax.random.split(key, times))(ctx.keys)
    return dataclasses.replace(ctx, keys=keys.ravel())
