"""Runs a user's cell that draws random numbers, such as one with an `nnx.Dropout` in its step.

A kernel sees a cell as a pure function, whose random streams would never move on. So each example runs alone under
`jax.vmap`, with streams that are seeded from its own key and from the position of the step in its sequence.
"""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Int, Key, PyTree

from rnnjax._src.base.log import note_once
from rnnjax._src.nn.cell import Cell
from rnnjax._src.ops.equations import Carry, Equations, Projected, Weights
from rnnjax._src.ops.kernel import Masks, StackCarry, StackResult, StackWeights
from rnnjax._src.ops.placement import on_local_rows
from rnnjax._src.ops.sequence import Seq
from rnnjax._src.ops.zoneout import ZoneoutNoise

Rows = tuple[Seq, StackCarry | None, Masks]  # all that leads with the batch axis

# What is folded into an example's key for each method. The steps count up from the last.
_FOR_INITIAL_CARRY = 0
_FOR_PROJECT = 1
_FOR_FIRST_STEP = 2


def drawing_methods(cell: Cell, inputs: int) -> set[str]:
    """Names the cell's methods that draw random numbers in its present mode, training or evaluation.

    It also says if they change a variable, since that change is lost.
    """
    graph, state = nnx.split(cell)
    if all(isinstance(variable, nnx.Param) for _, variable in nnx.to_flat_state(state)):
        return set()
    drawing, changed = _effects.eval_shape(graph, inputs, state)
    if changed:
        note_once(
            f"the cell {type(cell).__name__} changes {', '.join(changed)} as it runs, and only its carry is kept from "
            "step to step. Put such state in the carry, and use nnx.LayerNorm in place of nnx.BatchNorm."
        )
    return set(drawing)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _effects(graph: nnx.GraphDef[Cell], inputs: int, state: nnx.State) -> tuple[dict[str, None], dict[str, None]]:
    """Traces the cell, and returns the names of the methods that draw and of the variables that change.

    The names are the keys of dicts, because a jitted function can return strings only as the structure of a pytree.
    It is jitted only so that JAX caches the trace.
    """
    cell = nnx.merge(graph, state, copy=True)
    variables = {path: part for path, part in nnx.iter_graph(cell) if isinstance(part, nnx.Variable)}
    drawing: dict[str, None] = {}
    changed: dict[str, None] = {}

    def watched(method: str, *arguments: object) -> Projected:
        before = {path: variable.get_raw_value() for path, variable in variables.items()}
        result = getattr(cell, method)(*arguments)
        for path, variable in variables.items():
            if variable.get_raw_value() is before[path] or isinstance(variable, nnx.Param):
                continue
            if isinstance(variable, nnx.RngState):
                drawing[method] = None
            else:
                changed[".".join(map(str, path))] = None
        return result

    batch = 2
    projected = watched("project", jnp.zeros((batch, 1, inputs)))
    watched("step", watched("initial_carry", batch), jax.tree.map(lambda leaf: leaf[:, 0], projected))
    return drawing, changed


def _with_stream_keys(weights: Weights, new_key: Callable[[int, Array], Array]) -> Weights:
    """Replaces the key of each random stream among the weights by `new_key(its number, its key)`."""
    leaves, structure = jax.tree.flatten(weights)
    streams = [index for index, leaf in enumerate(leaves) if jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)]
    for number, index in enumerate(streams):
        leaves[index] = new_key(number, leaves[index])
    return jax.tree.unflatten(structure, leaves)


def without_stream_keys(weights: Weights) -> Weights:
    """Puts plain zeros in place of the keys of a cell that draws nothing, since an ONNX file cannot hold a key."""
    return _with_stream_keys(weights, lambda _, key: jnp.zeros((*key.shape, 2), jnp.uint32))


def _seeded(weights: Weights, seed: Key[Array, ""]) -> Weights:
    """Starts every stream anew from the seed, wherever it stood."""

    def restarted(part: object) -> object:
        if isinstance(part, nnx.RngCount):
            return jax.tree.map(jnp.zeros_like, part)
        return part

    weights = jax.tree.map(restarted, weights, is_leaf=lambda part: isinstance(part, nnx.RngCount))
    return _with_stream_keys(weights, lambda number, key: jax.random.split(jax.random.fold_in(seed, number), key.shape))


def _folded(weights: Weights, purpose: Int[Array, ""] | int) -> Weights:
    fold_each = jax.vmap(lambda key: jax.random.fold_in(key, purpose))
    return _with_stream_keys(weights, lambda _, key: fold_each(key.ravel()).reshape(key.shape))


@dataclasses.dataclass(frozen=True)
class RandomEquations:
    """Gives each method of a cell, and each of its steps, streams of its own. It runs under `for_each_example`."""

    inner: Equations
    draws_zoneout: bool = False

    def initial_carry(self, weights: Weights, batch: int) -> Carry:
        return self.inner.initial_carry(_folded(weights, _FOR_INITIAL_CARRY), batch)

    def project(self, weights: Weights, x: Array, dtype: DTypeLike) -> tuple[Projected, Int[Array, "batch time"]]:
        projected = self.inner.project(_folded(weights, _FOR_PROJECT), x, dtype)
        return projected, jnp.broadcast_to(jnp.arange(x.shape[1]), x.shape[:2])

    def step(
        self, weights: Weights, carry: Carry, z: Projected, keep: ZoneoutNoise | Array | None, dtype: DTypeLike
    ) -> tuple[Carry, Array]:
        assert isinstance(keep, ZoneoutNoise)
        inner_z, steps = z
        positions = keep.first + keep.direction * steps
        inner_keep: PyTree[Array] = keep if self.draws_zoneout else keep.keep
        return self.inner.step(_folded(weights, _FOR_FIRST_STEP + positions[0]), carry, inner_z, inner_keep, dtype)


def for_each_example(
    run: Callable[[StackWeights, Rows], StackResult], weights: StackWeights, rows: Rows
) -> StackResult:
    """Runs a stack on each example alone, with its streams seeded from that example's noise in `Masks.recurrent`."""

    def run_seeded(weights: StackWeights, rows: Rows) -> StackResult:
        _, _, masks = rows

        def seeded_cell(layer: int, direction: int) -> Weights:
            seed = jax.random.wrap_key_data(masks.keep(layer, direction).keys[0], impl="threefry2x32")
            return _seeded(weights[layer][direction], seed)

        directions = range(len(weights[0]))
        seeded = tuple(
            tuple(seeded_cell(layer, direction) for direction in directions) for layer in range(len(weights))
        )
        return run(seeded, rows)

    def run_each(weights: StackWeights, rows: Rows) -> StackResult:
        batches_of_one = jax.tree.map(lambda array: array[:, None], rows)
        result = jax.vmap(run_seeded, in_axes=(None, 0))(weights, batches_of_one)
        return jax.tree.map(lambda array: array[:, 0], result)

    # Batch normalisation needs the examples together, so they share the first one's streams.
    _, state = weights[0][0]
    normalises = any(isinstance(variable, nnx.BatchStat) for _, variable in nnx.to_flat_state(state))
    return on_local_rows(run_seeded if normalises else run_each, weights, rows)
