"""Output heads for tasks that need more than a dense layer."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from rnnjax._src.nn.context import Context
from rnnjax._src.nn.layers.dense import Dense
from rnnjax._src.nn.noise import uniform
from rnnjax._src.ops.matmul import as_one_matrix, matmul


class TiedHead(nnx.Module):
    """Scores each token by its own embedding (weight tying), behind a linear map if the widths differ.

    Press and Wolf (2017), "Using the Output Embedding to Improve Language Models".
    """

    def __init__(self, inputs: int, rngs: nnx.Rngs, *, size: int, vocab: int) -> None:
        self.fit = None if inputs == size else Dense(inputs, size, "linear", rngs)
        self.b = nnx.Param(jnp.zeros(vocab, jnp.float32))

    def __call__(
        self, h: Float[Array, "... inputs"], table: Float[Array, "vocab size"], ctx: Context
    ) -> Float[Array, "... vocab"]:
        if self.fit is not None:
            h = self.fit.apply(h, ctx)
        # Embeddings start near 1, so without the scale the first logits would grow with the width.
        scaled = h * table.shape[1] ** -0.5
        return as_one_matrix(lambda rows: matmul(rows, table.T, ctx.dtype) + self.b[...], scaled)


class FutureHead(nnx.Module):
    """Forecasts with a dense layer, and corrects each step ahead by the inputs that are known for that step.

    The correction is linear in those inputs, plus a small MLP of them, of the state and of how far ahead the step is.

    Args:
        inputs: the width of the state.
        horizon: the number of steps ahead.
        known: the number of features that are known ahead.
        outputs_per_step: the number of outputs for each step ahead.
    """

    HIDDEN = 64

    def __init__(self, inputs: int, rngs: nnx.Rngs, *, horizon: int, known: int, outputs_per_step: int) -> None:
        self.past = Dense(inputs, horizon * outputs_per_step, "linear", rngs)
        self.direct = Dense(known, outputs_per_step, "linear", rngs)
        self.state = Dense(inputs, self.HIDDEN, "linear", rngs)
        self.known = Dense(known, self.HIDDEN, "linear", rngs)
        self.ahead = nnx.Param(uniform(rngs, (horizon, self.HIDDEN), self.HIDDEN))
        self.mixed = Dense(self.HIDDEN, outputs_per_step, "linear", rngs)

    def __call__(
        self, h: Float[Array, "batch origins inputs"], future: Float[Array, "batch origins horizon known"], ctx: Context
    ) -> Float[Array, "batch origins horizon outputs"]:
        hidden = jax.nn.gelu(self.state.apply(h, ctx)[:, :, None] + self.known.apply(future, ctx) + self.ahead[...])
        correction = self.direct.apply(future, ctx) + self.mixed.apply(hidden, ctx)
        return self.past.apply(h, ctx).reshape(correction.shape) + correction


class LinearPathHead(nnx.Module):
    """Adds a linear map of each target's own window to the forecast of another head. All targets share the map.

    It starts at zero. Lai et al. (2018), "Modeling Long- and Short-Term Temporal Patterns with Deep Neural Networks".

    Args:
        inner: builds the other head from the width of the state.
        window: the steps that the map reads.
        horizon: the steps that it gives.
    """

    def __init__(
        self, inputs: int, rngs: nnx.Rngs, *, inner: Callable[[int, nnx.Rngs], nnx.Module], window: int, horizon: int
    ) -> None:
        self.inner: Any = inner(inputs, rngs)
        self.linear = nnx.Param(jnp.zeros((window, horizon), jnp.float32))

    def __call__(
        self, past: Float[Array, "batch window targets"], ctx: Context
    ) -> Float[Array, "batch horizon targets"]:
        """Returns the linear part alone."""
        return matmul(past.swapaxes(1, 2), self.linear[...], ctx.dtype).swapaxes(1, 2)
