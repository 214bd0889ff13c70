"""The scalar LSTM of xLSTM, whose input gate is exponential. It has one head here, and a sigmoid forget gate.

    i, f, g, o = x W + h U + b
    c' = sigmoid(f) c + exp(i) tanh(g)
    n' = sigmoid(f) n + exp(i)
    h' = sigmoid(o) c' / n'

Beck et al. (2024), "xLSTM: Extended Long Short-Term Memory".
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
from rnnjax._src.nn.cells.specs import ForgetGateSpec
from rnnjax._src.nn.layer import LAYERS
from rnnjax._src.ops.equations import Carry, Gated, Weights


@dataclasses.dataclass(frozen=True)
class SLSTM(Gated):
    """The equations of the sLSTM.

    The carry is (h, c, n, m): c and n are held divided by exp(m), which keeps them finite and n at least 1.
    """

    gates: ClassVar[int] = 4

    def initial_carry(self, weights: Weights, batch: int) -> Carry:
        zeros = super().initial_carry(weights, batch)
        return zeros, zeros, zeros, zeros - 1e30

    def step(
        self, weights: Weights, carry: Carry, z: Array, keep: Array | None, dtype: DTypeLike
    ) -> tuple[Carry, Array]:
        h, c, n, m = carry
        i, f, g, o = jnp.split(z + self.recurrent(weights, h, keep, dtype), 4, axis=-1)
        log_forget = jax.nn.log_sigmoid(f) + m
        m = jnp.maximum(log_forget, i)
        forget_gate = jnp.exp(log_forget - m)
        input_gate = jnp.exp(i - m)
        c = forget_gate * c + input_gate * jnp.tanh(g)
        n = forget_gate * n + input_gate
        h = jax.nn.sigmoid(o) * c / n
        return (h, c, n, m), h


class SLSTMCell(BuiltInCell, built_in=True):
    """An sLSTM with its weights."""

    def __init__(
        self,
        inputs: int,
        size: int,
        *,
        forget_bias: float = 1.0,
        recurrent_init: RecurrentInit = "uniform",
        rngs: nnx.Rngs,
    ) -> None:
        weights = gated_weights(rngs, inputs, size, biases=[0, forget_bias, 0, 0], recurrent_init=recurrent_init)
        super().__init__(SLSTM(), **weights)


@LAYERS.add("slstm")
class SLSTMSpec(ForgetGateSpec):
    """The config keys of a stack of sLSTM layers."""

    cell_class = SLSTMCell
    parallel_counterpart = "minlstm"
