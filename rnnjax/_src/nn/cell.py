"""What a cell is, and how any cell becomes equations on plain arrays for the kernels."""

import dataclasses
from collections.abc import Mapping
from typing import ClassVar

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import ArrayLike, DTypeLike
from jaxtyping import Array, Float

from rnnjax._src.base.errors import ConfigError
from rnnjax._src.nn.precision import with_rounded_matmuls
from rnnjax._src.ops.equations import Carry, Equations, Projected, Weights
from rnnjax._src.ops.linear.equations import Linear
from rnnjax._src.ops.matrix.equations import Features, Matrix
from rnnjax._src.ops.matrix.recurrence import Coefficients, advance
from rnnjax._src.ops.state_dropout import step_with_dropped_state


class Cell(nnx.Module):
    """One step of a recurrence. `lax.scan` over `step` defines the layer; masks, resets and stacking come with it.

    A subclass is built as `cls(inputs, size, rngs=rngs)` and returns `size` features a step. On a CPU, its
    `project` and `step` are compiled into a native kernel.
    """

    def project(self, x: Float[Array, "batch time inputs"]) -> Projected:
        """Does the work that does not depend on the state, for all steps at once. The input matmul belongs here.

        It may return any pytree whose leaves lead with [batch, time]. By default it returns `x`.
        """
        return x

    def initial_carry(self, batch: int) -> Carry:
        """Returns the state at the start of a sequence and after a reset. Every leaf leads with the batch axis."""
        raise NotImplementedError

    def step(self, carry: Carry, z_t: Projected) -> tuple[Carry, Float[Array, "batch size"]]:
        """Returns the new carry and the output, given one step of what `project` returned."""
        raise NotImplementedError


class LinearCell(Cell):
    """A cell of the form h_t = a_t h_(t-1) + b_t from a state of zeros, so that it can run as a parallel scan.

    A subclass sets `self.size` and writes `coefficients`, and `output` if that is not the state.
    """

    size: int

    def coefficients(self, x: Float[Array, "... inputs"]) -> tuple[Float[Array, "... size"], Float[Array, "... size"]]:
        """Returns (a, b) for each step of x, from that step alone."""
        raise NotImplementedError

    def output(self, h: Float[Array, "... size"], x: Float[Array, "... inputs"]) -> Float[Array, "... size"]:
        """Maps each step's state and input to its output. By default that is the state."""
        return h

    def project(self, x: Array) -> Projected:
        a, b = jnp.broadcast_arrays(*self.coefficients(x))
        return a, b, x

    def initial_carry(self, batch: int) -> Carry:
        return jnp.zeros((batch, self.size))

    def step(self, carry: Carry, z_t: Projected) -> tuple[Carry, Array]:
        a, b, x = z_t
        h = a * carry + b
        return h, self.output(h, x)


class MatrixCell(Cell):
    """A cell whose state is a matrix for each head, so that it can run on the kernels of DeltaNet and Mamba-2.

    From zeros, each step makes S = (diag(decay) + b aᵀ) S + k vᵀ, and reads Sᵀ q. A subclass sets `self.state_shape` to
    (heads, keys, values) and writes `coefficients`, and `output` if that is not the heads' reads side by side.
    """

    state_shape: tuple[int, int, int]

    def coefficients(self, x: Float[Array, "... inputs"]) -> Mapping[str, ArrayLike]:
        """Returns "q", "k" and "v" for each step of x, from that step alone, and perhaps "decay", or "a" with "b".

        "v" is [..., heads, values], and the others are [..., heads, keys]. Any axis may be of length 1, and a constant
        may be a number or [heads, keys]. So a "decay" of [..., heads, 1] is one for all keys. It is 1 by default.
        """
        raise NotImplementedError

    def output(
        self, reads: Float[Array, "... heads values"], x: Float[Array, "... inputs"]
    ) -> Float[Array, "... size"]:
        """Maps each step's reads and input to its output."""
        return reads.reshape(*reads.shape[:-2], -1)

    def project(self, x: Array) -> Projected:
        return _checked_coefficients(self, x), x

    def initial_carry(self, batch: int) -> Carry:
        return jnp.zeros((batch, *_checked_state_shape(self))), {}

    def step(self, carry: Carry, z_t: Projected) -> tuple[Carry, Array]:
        coefficients, x = z_t
        state, reads = advance(carry[0], coefficients)
        return (state, {}), self.output(reads, x)


def _checked_state_shape(cell: MatrixCell) -> tuple[int, int, int]:
    shape = getattr(cell, "state_shape", None)
    if not isinstance(shape, tuple | list) or len(shape) != 3 or min(shape) < 1:
        raise ConfigError(
            f"{type(cell).__name__}.__init__ must set self.state_shape to (heads, keys, values), each at least 1, "
            f"but it is {shape!r}."
        )
    heads, keys, values = shape
    return heads, keys, values


def _checked_coefficients(cell: MatrixCell, x: Float[Array, "... inputs"]) -> Coefficients:
    """Returns a user's coefficients in their full shapes, or says how they break the contract."""
    given = cell.coefficients(x)
    method = f"{type(cell).__name__}.coefficients"
    names = set(given) if isinstance(given, Mapping) else set()
    if names - {"decay"} not in ({"q", "k", "v"}, {"q", "k", "v", "a", "b"}):
        raise ConfigError(
            f"{method} must return a dict of q, k and v, perhaps with decay, and with both or neither of a and b."
        )
    heads, keys, values = _checked_state_shape(cell)
    full = {}
    for name, value in {"decay": 1.0, **given}.items():
        array = jnp.asarray(value, jnp.promote_types(x.dtype, jnp.float32))
        width = values if name == "v" else keys
        if name == "decay" and array.shape[-1:] in ((), (1,)):  # one decay for all keys
            width = 1
        shape = (*x.shape[:-1], heads, width)
        # With other numbers of axes, the heads could be taken for the keys, or one of x's axes for the heads.
        has_clear_axes = array.size == 1 or array.ndim in (2, len(shape))
        broadcasts = all(own in (1, wanted) for own, wanted in zip(array.shape[::-1], shape[::-1], strict=False))
        if not (has_clear_axes and broadcasts):
            raise ConfigError(
                f"{method}: {name!r} is {list(array.shape)}, but for an x of {list(x.shape)} and the state_shape "
                f"{cell.state_shape} it must broadcast to {list(shape)}. Give it an axis for the heads, and after "
                "that one for the keys or values, which may be of length 1."
            )
        full[name] = jnp.broadcast_to(array, shape)
    return Coefficients(**full)


class BuiltInCell(Cell):
    """A cell that is a set of named weights and the `Equations` that read them, which kernels can recognise.

    Only a class that is declared with `built_in=True` hands its equations to the kernels. Its subclasses may have
    changed the recurrence, so they run their own `step`.
    """

    exact_types: ClassVar[set[type]] = set()

    def __init_subclass__(cls, built_in: bool = False, **options: bool) -> None:
        super().__init_subclass__(**options)
        if built_in:
            cls.exact_types.add(cls)

    def __init__(self, formula: Equations, **weights: Array) -> None:
        self.formula = formula
        self.weight_names = tuple(weights)
        for name, value in weights.items():
            setattr(self, name, nnx.Param(value))

    def weights(self) -> dict[str, Array]:
        """Returns the weights as plain arrays, by name."""
        return {name: getattr(self, name)[...] for name in self.weight_names}

    def project(self, x: Array) -> Projected:
        return self.formula.project(self.weights(), x, x.dtype)

    def initial_carry(self, batch: int) -> Carry:
        return self.formula.initial_carry(self.weights(), batch)

    def step(self, carry: Carry, z_t: Projected) -> tuple[Carry, Array]:
        weights = self.weights()
        return self.formula.step(weights, carry, z_t, None, weights[self.weight_names[0]].dtype)


@dataclasses.dataclass(frozen=True)
class ModuleEquations:
    """Presents a cell's own methods as equations. Their weights are what `nnx.split` makes of the module.

    The graph travels with the weights because the cells of one stack may differ in it, by the width of their inputs.
    """

    graph: nnx.GraphDef[Cell]  # tells the equations of one kind of cell from another's

    def _cell(self, weights: Weights) -> Cell:
        return nnx.merge(*weights, copy=True)

    def initial_carry(self, weights: Weights, batch: int) -> Carry:
        return self._cell(weights).initial_carry(batch)

    def project(self, weights: Weights, x: Array, dtype: DTypeLike) -> Projected:
        return with_rounded_matmuls(lambda: self._cell(weights).project(x), dtype)

    def step(
        self, weights: Weights, carry: Carry, z: Projected, keep: Array | None, dtype: DTypeLike
    ) -> tuple[Carry, Array]:
        def step(carry: Carry, z: Projected) -> tuple[Carry, Array]:
            return self._cell(weights).step(carry, z)

        if keep is None:
            return with_rounded_matmuls(lambda: step(carry, z), dtype)
        return with_rounded_matmuls(lambda: step_with_dropped_state(step, carry, z, keep), dtype)


@dataclasses.dataclass(frozen=True)
class LinearModuleEquations(Linear):
    """Presents a `LinearCell` as linear equations, which the parallel scans can run."""

    graph: nnx.GraphDef[LinearCell]

    def _cell(self, weights: Weights) -> LinearCell:
        return nnx.merge(*weights, copy=True)

    def initial_carry(self, weights: Weights, batch: int) -> Carry:
        return self._cell(weights).initial_carry(batch)

    def coefficients(self, weights: Weights, x: Array, dtype: DTypeLike) -> tuple[Array, Array]:
        a, b, _ = with_rounded_matmuls(lambda: self._cell(weights).project(x), dtype)
        return a, b

    def output(self, weights: Weights, h: Array, x: Array, dtype: DTypeLike) -> Array:
        return with_rounded_matmuls(lambda: self._cell(weights).output(h, x), dtype)


@dataclasses.dataclass(frozen=True)
class MatrixModuleEquations(Matrix):
    """Presents a `MatrixCell` as the equations of a matrix state, which its kernels can run."""

    graph: nnx.GraphDef[MatrixCell]
    shape: tuple[int, int, int]

    def _cell(self, weights: Weights) -> MatrixCell:
        return nnx.merge(*weights, copy=True)

    def state_shape(self, weights: Weights) -> tuple[int, int, int]:
        return self.shape

    def features(self, weights: Weights, x: Array, dtype: DTypeLike) -> Features:
        coefficients, _ = with_rounded_matmuls(lambda: self._cell(weights).project(x), dtype)
        return Features(convolved={}, direct=coefficients._asdict())

    def coefficients(self, weights: Weights, features: dict[str, Array], dtype: DTypeLike) -> Coefficients:
        return Coefficients(**features)

    def output(self, weights: Weights, reads: Array, v: Array, x: Array, dtype: DTypeLike) -> Array:
        return with_rounded_matmuls(lambda: self._cell(weights).output(reads, x), dtype)


def _keeps_the_recurrence_of(base: type[Cell], cell: Cell) -> bool:
    methods = ("project", "initial_carry", "step")
    return all(getattr(type(cell), name) is getattr(base, name) for name in methods)


def check_matrix_output(cell: Cell, inputs: int, size: int) -> None:
    """Refuses a `MatrixCell` whose output is not `size` wide, which is easy to miss since `state_shape` sets it."""
    if not (isinstance(cell, MatrixCell) and _keeps_the_recurrence_of(MatrixCell, cell)):
        return
    heads, _, values = _checked_state_shape(cell)
    graph, state = nnx.split(cell)
    batch = 2

    def output(state: nnx.State) -> Array:
        return nnx.merge(graph, state, copy=True).output(jnp.zeros((batch, heads, values)), jnp.zeros((batch, inputs)))

    shape = jax.eval_shape(output, state).shape
    if shape != (batch, size):
        raise ConfigError(
            f"{type(cell).__name__} must give {size} features a step, its size, but gives "
            f"{list(shape[1:])}. Make heads times values in its state_shape {cell.state_shape} equal the size, "
            "or define output(reads, x) to map the reads to that many features."
        )


def equations_of(cell: Cell) -> tuple[Equations, Weights]:
    """Splits a cell into what a kernel takes: hashable equations, and their weights.

    A subclass may have changed the recurrence, and must not inherit a kernel that ignores that.
    """
    if isinstance(cell, BuiltInCell) and type(cell) in cell.exact_types:
        return cell.formula, cell.weights()
    if isinstance(cell, LinearCell) and _keeps_the_recurrence_of(LinearCell, cell):
        linear_graph, state = nnx.split(cell)
        return LinearModuleEquations(linear_graph), (linear_graph, state)
    if isinstance(cell, MatrixCell) and _keeps_the_recurrence_of(MatrixCell, cell):
        matrix_graph, state = nnx.split(cell)
        return MatrixModuleEquations(matrix_graph, _checked_state_shape(cell)), (matrix_graph, state)
    graph, state = nnx.split(cell)
    return ModuleEquations(graph), (graph, state)
