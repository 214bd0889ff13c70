"""The gated recurrent unit, with the reset gate applied after the recurrent matmul, as in PyTorch and cuDNN.

    r = sigmoid(x W_r + h U_r + b[r])
    z = sigmoid(x W_z + h U_z + b[z])
    n = tanh(x W_n + b[n] + r (h U_n + b_n))
    h' = (1 - z) n + z h

Cho et al. (2014), "Learning Phrase Representations using RNN Encoder-Decoder for Statistical Machine Translation".
"""

import dataclasses
from typing import ClassVar

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array

from rnnjax._src.nn.cell import BuiltInCell
from rnnjax._src.nn.cells.initializers import RecurrentInit, gated_weights
from rnnjax._src.nn.cells.specs import RecurrentMatrixSpec, ZoneoutSpec
from rnnjax._src.nn.layer import LAYERS
from rnnjax._src.ops.classic import Classic
from rnnjax._src.ops.equations import Carry, Gated, Weights


@dataclasses.dataclass(frozen=True)
class GRU(Gated):
    """The equations of the GRU. The gates stand in the order r, z, n."""

    gates: ClassVar[int] = 3
    classic: ClassVar[Classic] = Classic.GRU

    def step(
        self, weights: Weights, carry: Carry, z: Array, keep: Array | None, dtype: DTypeLike
    ) -> tuple[Carry, Array]:
        x_r, x_z, x_n = jnp.split(z, 3, axis=-1)
        h_r, h_z, h_n = jnp.split(self.recurrent(weights, carry, keep, dtype), 3, axis=-1)
        reset = jax.nn.sigmoid(x_r + h_r)
        update = jax.nn.sigmoid(x_z + h_z)
        candidate = jnp.tanh(x_n + reset * (h_n + weights["b_n"]))
        h = candidate + update * (carry - candidate)
        return h, h


class GRUCell(BuiltInCell, built_in=True):
    """A GRU with its weights."""

    def __init__(self, inputs: int, size: int, *, recurrent_init: RecurrentInit = "uniform", rngs: nnx.Rngs) -> None:
        weights = gated_weights(rngs, inputs, size, biases=[0, 0, 0], recurrent_init=recurrent_init)
        super().__init__(GRU(), **weights, b_n=jnp.zeros(size, jnp.float32))


@LAYERS.add("gru")
class GRUSpec(RecurrentMatrixSpec, ZoneoutSpec):
    """The config keys of a stack of GRU layers."""

    cell_class = GRUCell
    parallel_counterpart = "mingru"
