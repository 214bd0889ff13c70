"""Random inputs on which to check a kernel."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PyTree

from rnnjax._src.ops.classic import Classic, classic_kind, require_classic
from rnnjax._src.ops.kernel import Masks, Problem
from rnnjax._src.ops.linear.equations import LinearProbe

_KEEP_RATE = 0.8
_RESET_RATE = 0.25


class Primals(NamedTuple):
    """The inputs of a stack that have a gradient."""

    weights: PyTree[np.ndarray]
    x: PyTree[np.ndarray]
    carry: PyTree[np.ndarray]


class Sample(NamedTuple):
    """All the inputs of one call of a stack and of its backward pass."""

    primals: Primals
    lengths: PyTree[np.ndarray]  # or None, as `resets` may be
    resets: PyTree[np.ndarray]
    masks: PyTree[np.ndarray]  # a `Masks`
    cotangents: PyTree[np.ndarray]  # on the outputs and on the final carry


def draw_sample(problem: Problem, seed: int = 0) -> Sample:
    """Draws NumPy inputs for a problem. With lengths, the first row is full, the last is empty, and padding is NaN."""
    return _Sampler(problem, seed).sample()


def _step_types(problem: Problem, layer: int) -> tuple[PyTree[jax.ShapeDtypeStruct], jax.ShapeDtypeStruct]:
    """Returns the types of a layer's carry, and of the first layer's output at one step."""
    assert problem.types is not None
    cell = problem.cell

    def take_a_step(weights: PyTree[jax.Array]) -> tuple[PyTree[jax.Array], jax.Array]:
        first = weights[0][0]
        projected = cell.project(first, jnp.zeros((problem.batch, 1, problem.inputs)), problem.dtype)
        z = jax.tree.map(lambda leaf: leaf[:, 0], projected)
        _, y = cell.step(first, cell.initial_carry(first, problem.batch), z, None, problem.dtype)
        return cell.initial_carry(weights[layer][0], problem.batch), y

    return jax.eval_shape(take_a_step, problem.types.weights())


class _Sampler:
    """Draws the arrays of a sample from one stream of random numbers."""

    def __init__(self, problem: Problem, seed: int) -> None:
        self._problem = problem
        self._width = problem.size
        if problem.types is not None:
            self._width = _step_types(problem, layer=0)[1].shape[1]
        self._outputs = self._width * problem.directions
        self._rng = np.random.default_rng(seed)
        self._dtype = "float64" if problem.dtype == "float64" else "float32"

    def sample(self) -> Sample:
        problem = self._problem
        steps = (problem.batch, problem.time)
        x = self._normal(*steps, problem.inputs)
        lengths = None
        if problem.lengths:
            lengths = np.linspace(problem.time, 0, problem.batch).round().astype(np.int32)
            x[np.arange(problem.time) >= lengths[:, None]] = np.nan
        between: PyTree[np.ndarray] = tuple(self._mask(*steps, self._outputs) for _ in range(problem.layers - 1))
        primals = Primals(weights=self._for_each_pass(self._weights), x=x, carry=self._for_each_pass(self._carry))

        resets = None
        if problem.resets:
            resets = self._rng.random(steps) < _RESET_RATE
        masks = Masks()
        if problem.dropout and between:
            masks = masks._replace(between=between)
        if problem.recurrent_dropout:
            masks = masks._replace(recurrent=self._for_each_pass(lambda layer: self._mask(problem.batch, self._width)))
        cotangents = (self._normal(*steps, self._outputs), self._for_each_pass(self._carry))
        return Sample(primals=primals, lengths=lengths, resets=resets, masks=masks, cotangents=cotangents)

    def _normal(self, *shape: int, scale: float = 1) -> np.ndarray:
        return (scale * self._rng.standard_normal(shape)).astype(self._dtype)

    def _mask(self, *shape: int) -> np.ndarray:
        return ((self._rng.random(shape) < _KEEP_RATE) / _KEEP_RATE).astype(self._dtype)

    def _for_each_pass(self, draw: Callable[[int], PyTree[np.ndarray]]) -> PyTree[np.ndarray]:
        """Calls `draw(layer)` for each layer and direction."""
        directions = range(self._problem.directions)
        return tuple(tuple(draw(layer) for _ in directions) for layer in range(self._problem.layers))

    def _weights(self, layer: int) -> PyTree[np.ndarray]:
        if self._problem.types is None:
            return self._known_weights(layer)

        def draw(like: jax.ShapeDtypeStruct) -> np.ndarray:
            depth = like.shape[-2] if like.ndim > 1 else 4  # a vector, such as a bias, gets a scale of a half
            return self._normal(*like.shape, scale=depth**-0.5)

        return jax.tree.map(draw, self._problem.types.weights()[layer][0])

    def _known_weights(self, layer: int) -> dict[str, np.ndarray]:
        cell = self._problem.cell
        size = self._problem.size
        inputs = self._outputs if layer else self._problem.inputs
        is_linear = isinstance(cell, LinearProbe)
        gates = 2 if is_linear else require_classic(cell).gates
        w = self._normal(inputs, gates * size, scale=inputs**-0.5)
        u = self._normal(size, gates * size, scale=size**-0.5)
        b = self._normal(gates * size)
        if is_linear:
            return {"w": w, "b": b}
        if classic_kind(cell) is Classic.RELU:  # keeps clear of the kink, where rounding alone would flip a gradient
            return {"w": w / 10, "u": u / 10, "b": np.resize(np.array([3, -3], self._dtype), size)}
        if classic_kind(cell) is Classic.GRU:
            return {"w": w, "u": u, "b": b, "b_n": self._normal(size)}
        return {"w": w, "u": u, "b": b}

    def _carry(self, layer: int) -> PyTree[np.ndarray]:
        if self._problem.types is not None:  # positive, since a cell may divide by its state
            carry, _ = _step_types(self._problem, layer)
            return jax.tree.map(lambda like: self._rng.uniform(0.5, 1, like.shape).astype(like.dtype), carry)
        shape = (self._problem.batch, self._problem.size)
        if classic_kind(self._problem.cell) is Classic.LSTM:
            return self._normal(*shape), self._normal(*shape)
        return self._normal(*shape)
