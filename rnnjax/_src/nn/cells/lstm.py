"""The long short-term memory, with layer normalization and a projection as options.

    i, f, g, o = x W + h U + b
    c' = sigmoid(f) c + sigmoid(i) tanh(g)
    h' = sigmoid(o) tanh(c')

Hochreiter and Schmidhuber (1997), "Long Short-Term Memory".
The forget gate: Gers, Schmidhuber and Cummins (2000), "Learning to Forget: Continual Prediction with LSTM".
`layer_norm`: Ba, Kiros and Hinton (2016), "Layer Normalization".
`projection`: Sak, Senior and Beaufays (2014), "Long Short-Term Memory Recurrent Neural Network Architectures for Large
Scale Acoustic Modeling".
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import ClassVar

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array

from rnnjax._src.base.spec import Count
from rnnjax._src.nn.cell import BuiltInCell, Cell
from rnnjax._src.nn.cells.initializers import RecurrentInit, gated_weights
from rnnjax._src.nn.cells.specs import ForgetGateSpec, ZoneoutSpec
from rnnjax._src.nn.layer import LAYERS
from rnnjax._src.nn.noise import uniform
from rnnjax._src.ops.classic import Classic
from rnnjax._src.ops.equations import Carry, Gated, Weights
from rnnjax._src.ops.matmul import matmul
from rnnjax._src.ops.normalization import standardize


@dataclasses.dataclass(frozen=True)
class LSTM(Gated):
    """The equations of the plain LSTM. The carry is (h, c)."""

    gates: ClassVar[int] = 4
    classic: ClassVar[Classic] = Classic.LSTM

    def initial_carry(self, weights: Weights, batch: int) -> Carry:
        zeros = super().initial_carry(weights, batch)
        return zeros, zeros

    def step(
        self, weights: Weights, carry: Carry, z: Array, keep: Array | None, dtype: DTypeLike
    ) -> tuple[Carry, Array]:
        h, c = carry
        i, f, g, o = jnp.split(z + self.recurrent(weights, h, keep, dtype), 4, axis=-1)
        c = jax.nn.sigmoid(f) * c + jax.nn.sigmoid(i) * jnp.tanh(g)
        h = self.output(weights, o, c, dtype)
        return (h, c), h

    def output(self, weights: Weights, o: Array, c: Array, dtype: DTypeLike) -> Array:
        """Computes h from the output gate and the new cell state."""
        return jax.nn.sigmoid(o) * jnp.tanh(c)


@dataclasses.dataclass(frozen=True)
class ExtendedLSTM(LSTM):
    """An LSTM that normalises x W, h U and c, or projects h through `p`, or both."""

    layer_norm: bool
    projected: bool

    def initial_carry(self, weights: Weights, batch: int) -> Carry:
        h, _ = super().initial_carry(weights, batch)
        size = len(weights["b"]) // self.gates  # a projection makes h narrower than c
        return h, jnp.zeros((batch, size), h.dtype)

    def project(self, weights: Weights, x: Array, dtype: DTypeLike) -> Array:
        if not self.layer_norm:
            return super().project(weights, x, dtype)
        return standardize(matmul(x, weights["w"], dtype)) * weights["scale_x"] + weights["b"]

    def recurrent(self, weights: Weights, h: Array, keep: Array | None, dtype: DTypeLike) -> Array:
        from_h = super().recurrent(weights, h, keep, dtype)
        if self.layer_norm:
            from_h = standardize(from_h) * weights["scale_h"]
        return from_h

    def output(self, weights: Weights, o: Array, c: Array, dtype: DTypeLike) -> Array:
        if self.layer_norm:
            c = standardize(c) * weights["scale_c"] + weights["b_c"]
        h = super().output(weights, o, c, dtype)
        if self.projected:
            h = matmul(h, weights["p"], dtype)
        return h


class LSTMCell(BuiltInCell, built_in=True):
    """An LSTM with its weights. By default the forget bias starts at 1, so that early gradients reach far back."""

    def __init__(
        self,
        inputs: int,
        size: int,
        *,
        layer_norm: bool = False,
        projection: int | None = None,
        forget_bias: float = 1.0,
        recurrent_init: RecurrentInit = "uniform",
        rngs: nnx.Rngs,
    ) -> None:
        weights = gated_weights(
            rngs, inputs, size, biases=[0, forget_bias, 0, 0], recurrent_init=recurrent_init, state_size=projection
        )
        if projection:
            weights["p"] = uniform(rngs, (size, projection), size)
        if layer_norm:
            weights["scale_x"] = jnp.ones(4 * size, jnp.float32)
            weights["scale_h"] = jnp.ones(4 * size, jnp.float32)
            weights["scale_c"] = jnp.ones(size, jnp.float32)
            weights["b_c"] = jnp.zeros(size, jnp.float32)

        equations = LSTM()
        if layer_norm or projection:
            equations = ExtendedLSTM(layer_norm=layer_norm, projected=bool(projection))
        super().__init__(equations, **weights)


@LAYERS.add("lstm")
class LSTMSpec(ForgetGateSpec, ZoneoutSpec):
    """The config keys of a stack of LSTM layers."""

    cell_class = LSTMCell
    parallel_counterpart = "minlstm"

    layer_norm: bool = False
    """Layer normalization is applied to the gates and to the cell state."""
    projection: Count | None = None
    """The output and the recurrent state are projected down to this many features, like `proj_size` in PyTorch."""

    def cell(self) -> Callable[..., Cell]:
        return functools.partial(super().cell(), layer_norm=self.layer_norm, projection=self.projection)

    def output_width(self) -> int:
        return self.projection or self.size
