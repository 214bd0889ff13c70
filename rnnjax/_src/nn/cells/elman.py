"""The simple recurrent network, which a config calls `rnn`.

    h' = activation(x W + h U + b)

Elman (1990), "Finding Structure in Time".
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import ClassVar, Literal

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array

from rnnjax._src.nn.cell import BuiltInCell, Cell
from rnnjax._src.nn.cells.initializers import RecurrentInit, gated_weights
from rnnjax._src.nn.cells.specs import RecurrentMatrixSpec, ZoneoutSpec
from rnnjax._src.nn.layer import LAYERS
from rnnjax._src.ops.classic import Classic
from rnnjax._src.ops.equations import Carry, Gated, Weights


@dataclasses.dataclass(frozen=True)
class Elman(Gated):
    """The equations of the Elman cell."""

    gates: ClassVar[int] = 1
    activation: Literal["tanh", "relu"] = "tanh"

    @property
    def classic(self) -> Classic:
        """Which of the classic recurrences this is."""
        if self.activation == "tanh":
            return Classic.TANH
        return Classic.RELU

    def step(
        self, weights: Weights, carry: Carry, z: Array, keep: Array | None, dtype: DTypeLike
    ) -> tuple[Carry, Array]:
        total = z + self.recurrent(weights, carry, keep, dtype)
        h = jnp.tanh(total) if self.activation == "tanh" else jax.nn.relu(total)
        return h, h


class ElmanCell(BuiltInCell, built_in=True):
    """An Elman cell with its weights."""

    def __init__(
        self,
        inputs: int,
        size: int,
        *,
        activation: Literal["tanh", "relu"] = "tanh",
        recurrent_init: RecurrentInit = "uniform",
        rngs: nnx.Rngs,
    ) -> None:
        weights = gated_weights(rngs, inputs, size, biases=[0], recurrent_init=recurrent_init)
        super().__init__(Elman(activation), **weights)


@LAYERS.add("rnn")
class ElmanSpec(RecurrentMatrixSpec, ZoneoutSpec):
    """The config keys of a stack of Elman layers."""

    cell_class = ElmanCell
    parallel_counterpart = "mingru"

    activation: Literal["tanh", "relu"] = "tanh"
    """This nonlinearity is applied to the hidden state at each step."""

    def cell(self) -> Callable[..., Cell]:
        return functools.partial(super().cell(), activation=self.activation)
