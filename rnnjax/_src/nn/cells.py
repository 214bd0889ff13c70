"""Cells: one step of a recurrence, with its parameters."""

import dataclasses
from typing import Any, Literal

import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from rnnjax._src.nn.layer import uniform
from rnnjax._src.ops import equations
from rnnjax._src.ops.equations import Carry, Equations, Weights


class Cell(nnx.Module):
    """One step of a recurrence. `lax.scan` over `step` defines the layer; masks, resets and stacking come with it.

    A subclass is built as `cls(inputs, size, rngs=rngs)` and returns `size` features a step.
    """

    def project(self, x: Float[Array, "batch time inputs"]) -> Any:
        """The work that does not depend on the state, for all steps at once. The input matmul belongs here."""
        return x

    def initial_carry(self, batch: int) -> Carry:
        """The state at the start of a sequence and after a reset. Every leaf leads with the batch axis."""
        raise NotImplementedError

    def step(self, carry: Carry, z_t: Any) -> tuple[Carry, Float[Array, "batch size"]]:
        raise NotImplementedError


class GatedCell(Cell):
    """A built-in cell: its equations live in `ops`, beside the kernels that compute them faster."""

    def __init__(self, formula: equations.Gated, inputs: int, size: int, rngs: nnx.Rngs) -> None:
        self.formula = formula
        self.w = nnx.Param(uniform(rngs, (inputs, formula.gates * size), size))
        self.u = nnx.Param(uniform(rngs, (size, formula.gates * size), size))
        self.b = nnx.Param(jnp.zeros(formula.gates * size, jnp.float32))

    def weights(self) -> Weights:
        return {"w": self.w[...], "u": self.u[...], "b": self.b[...]}

    def project(self, x: Array) -> Array:
        return self.formula.project(self.weights(), x, x.dtype)

    def initial_carry(self, batch: int) -> Carry:
        return self.formula.initial_carry(self.weights(), batch)

    def step(self, carry: Carry, z_t: Array) -> tuple[Carry, Array]:
        return self.formula.step(self.weights(), carry, z_t, None, z_t.dtype)


class LSTMCell(GatedCell):
    """Hochreiter and Schmidhuber (1997). The forget bias starts at 1, so that early gradients reach far back."""

    def __init__(self, inputs: int, size: int, *, rngs: nnx.Rngs) -> None:
        super().__init__(equations.LSTM(), inputs, size, rngs)
        self.b = nnx.Param(self.b[...].at[size : 2 * size].set(1.0))


class GRUCell(GatedCell):
    """Cho et al. (2014), with the reset gate applied after the recurrent matmul."""

    def __init__(self, inputs: int, size: int, *, rngs: nnx.Rngs) -> None:
        super().__init__(equations.GRU(), inputs, size, rngs)
        self.b_n = nnx.Param(jnp.zeros(size, jnp.float32))

    def weights(self) -> Weights:
        return {**super().weights(), "b_n": self.b_n[...]}


class ElmanCell(GatedCell):
    """Elman (1990)."""

    def __init__(self, inputs: int, size: int, *, activation: Literal["tanh", "relu"] = "tanh", rngs: nnx.Rngs) -> None:
        super().__init__(equations.Elman(activation), inputs, size, rngs)


CELLS: dict[str, type[Cell]] = {"lstm": LSTMCell, "gru": GRUCell, "rnn": ElmanCell}


@dataclasses.dataclass(frozen=True)
class ModuleEquations:
    """Any cell as equations on plain arrays: its state is the weights."""

    graph: nnx.GraphDef

    def _cell(self, weights: Weights) -> Cell:
        return nnx.merge(self.graph, weights, copy=True)

    def project(self, weights: Weights, x: Array, dtype: DTypeLike) -> Any:
        return self._cell(weights).project(x)

    def initial_carry(self, weights: Weights, batch: int) -> Carry:
        return self._cell(weights).initial_carry(batch)

    def step(self, weights: Weights, carry: Carry, z: Any, keep: Array | None, dtype: DTypeLike) -> tuple[Carry, Array]:
        return self._cell(weights).step(carry, z)


def equations_of(cell: Cell) -> tuple[Equations, Weights]:
    # The exact type decides: a subclass may have changed `step`, and must not inherit a kernel that ignores it.
    if isinstance(cell, GatedCell) and type(cell) in (LSTMCell, GRUCell, ElmanCell):
        return cell.formula, cell.weights()
    graph, state = nnx.split(cell)
    return ModuleEquations(graph), state
