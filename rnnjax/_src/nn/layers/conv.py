"""A causal, strided convolution over time."""

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Shaped

from rnnjax._src.base.arithmetic import ceil_div
from rnnjax._src.base.log import note_once
from rnnjax._src.base.spec import Count
from rnnjax._src.nn.context import Context
from rnnjax._src.nn.layer import LAYERS, Activation, Layer, LayerSpec, activate
from rnnjax._src.nn.noise import uniform
from rnnjax._src.ops.matmul import matmul
from rnnjax._src.ops.sequence import Seq

LatestInputs = Float[Array, "batch history inputs"]  # the carry


def _pad_time(x: Shaped[Array, "batch time ..."], before: int, after: int) -> Shaped[Array, "batch padded ..."]:
    """Pads the time axis with zeros.

    `jnp.pad` cannot tell that `after` is not negative when the length is symbolic, as in an export.
    """
    padding = [(0, 0, 0)] * x.ndim
    padding[1] = (before, after, 0)
    return jax.lax.pad(x, jnp.zeros((), x.dtype), padding)


class Conv1D(Layer):
    """Convolves over time without reading ahead.

    Output j reads the `width` steps that end at step (j + 1) * stride - 1, with zeros outside the sequence, so a length
    n becomes ceil(n / stride). The carry is the latest inputs, so chunks that are multiples of the stride give the same
    result as one pass. No tap reads across a reset.
    """

    causal = True

    def __init__(self, inputs: int, spec: "Conv1DSpec", rngs: nnx.Rngs) -> None:
        self.outputs = spec.size
        self.activation = spec.activation
        self.width = spec.width or max(3, spec.stride)
        self.stride = spec.stride
        self.blocks = ceil_div(self.width, self.stride)  # of `stride` steps each, that one output reaches into
        self.w = nnx.Param(uniform(rngs, (self.width, inputs, spec.size), self.width * inputs))
        self.b = nnx.Param(jnp.zeros(spec.size, jnp.float32))

    def __call__(self, seq: Seq, carry: LatestInputs | None, ctx: Context) -> tuple[Seq, LatestInputs]:
        x, lengths, resets = seq.cleared()
        batch, time, inputs = x.shape
        history = (self.blocks - 1) * self.stride
        # Not `round_up`: JAX must be able to reason about this when `time` is symbolic.
        tail = (time + self.stride - 1) // self.stride * self.stride - time
        if carry is None:
            padded = _pad_time(x, history, tail)
        else:
            padded = _pad_time(jnp.concatenate([carry, x], axis=1), 0, tail)
        patches = self._patches(padded)

        ends = jnp.full(batch, time) if lengths is None else lengths
        latest_steps = (ends[:, None] + jnp.arange(history))[..., None]
        # A stream's native step can have a slice, but no lookup.
        carry = padded[:, time : time + history] if lengths is None else jnp.take_along_axis(padded, latest_steps, 1)

        if resets is not None:
            # Steps between two resets form a segment. Whatever lies in an earlier segment than the newest step is zero.
            segments = jnp.cumsum(_pad_time(resets, history, tail), axis=1)[..., None]
            tap_segments = self._patches(segments)
            patches = jnp.where(tap_segments == tap_segments[:, :, -1:], patches, 0)
            carry_segments = jnp.take_along_axis(segments, latest_steps, axis=1)
            carry = jnp.where(carry_segments == segments[:, -1:], carry, 0)
            resets = _pad_time(resets, 0, tail).reshape(batch, -1, self.stride).any(-1)

        flat = patches.reshape(batch, -1, self.width * inputs)
        y = activate(self.activation, matmul(flat, self.w[...].reshape(-1, self.outputs), ctx.dtype) + self.b[...])
        if lengths is not None:
            lengths = ceil_div(lengths, self.stride)
        return Seq(y, lengths, resets), carry

    def _patches(self, padded: Shaped[Array, "batch time dim"]) -> Shaped[Array, "batch steps width dim"]:
        """Returns the steps that each output reads.

        The gradient of shifted slices and one matmul needs neither a scatter nor XLA's slow CPU convolution.
        """
        blocks = padded.reshape(padded.shape[0], -1, self.stride, padded.shape[-1])
        steps = blocks.shape[1] - self.blocks + 1
        shifted = [blocks[:, first : first + steps] for first in range(self.blocks)]
        return jnp.concatenate(shifted, axis=2)[:, :, -self.width :]


@LAYERS.add("conv1d")
class Conv1DSpec(LayerSpec):
    """Configures a causal convolution over time."""

    size: Count = 64
    """The convolution gives this many output channels at each step."""
    width: Count | None = None
    """Each output reads this many input steps (the kernel size). It defaults to the stride, and to at least 3."""
    stride: Count = 1
    """The convolution gives one output for this many input steps, which downsamples the sequence."""
    activation: Activation = "linear"
    """This nonlinearity is applied to the layer's output."""

    def build(self, inputs: int, rngs: nnx.Rngs) -> Layer:
        if self.width and self.width < self.stride:
            note_once(f"{self.name}: its width is below its stride, so it skips steps, and may skip the newest.")
        return Conv1D(inputs, self, rngs)

    def time_stride(self) -> int:
        return self.stride
