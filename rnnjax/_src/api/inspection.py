"""Looking inside a model: each cell's outputs, and the gradient that reaches its state, at every time step.

Every cell is given a probe, which is zeros that change nothing. One backward pass with respect to the probes then
brings out both.
"""

import dataclasses
from typing import TYPE_CHECKING, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, PyTree

from rnnjax._src.base.arithmetic import ceil_div
from rnnjax._src.base.errors import ConfigError
from rnnjax._src.base.log import note
from rnnjax._src.data.batching.examples import Batch, Examples, gather
from rnnjax._src.nn.context import Context
from rnnjax._src.nn.layers.recurrent import in_place_of_kernels
from rnnjax._src.nn.network import Params
from rnnjax._src.ops.dispatch import run_stack
from rnnjax._src.ops.equations import Carry, Equations
from rnnjax._src.ops.kernel import REFERENCE_KERNEL, Masks, Problem, StackCarry, StackWeights
from rnnjax._src.ops.sequence import Seq
from rnnjax._src.report.charts import states_figure
from rnnjax._src.runtime.job import ModelBundle

if TYPE_CHECKING:
    from rnnjax._src.report.figures import Picture

_MOST_EXAMPLES = 256
_MOST_PROBE_BYTES = 64 * 2**20  # a probe has a whole state for each step, which is large for a matrix state

_Valid = dict[str, Bool[Array, "batch time"] | None]  # the steps inside each sequence, by cell


@dataclasses.dataclass(frozen=True, repr=False)
class Inspection:
    """The hidden states and gradients that `Run.inspect` finds, by cell, like "encoder/layer0".

    Both are zero past a sequence's length.

    Attributes:
        states: what each cell puts out.
        gradient_norms: the norm of the last prediction's gradient with respect to the whole state that enters each
            step. That prediction is the highest logit, or the sum of the outputs as z-scores.
    """

    states: dict[str, Float[np.ndarray, "batch time size"]]
    gradient_norms: dict[str, Float[np.ndarray, "batch time"]]

    def plot(self, example: int = 0) -> "Picture":
        """Draws one sequence's states and its gradient norms, as a matplotlib figure."""
        states = {name: values[example] for name, values in self.states.items()}
        norms = {name: values[example] for name, values in self.gradient_norms.items()}
        return states_figure(states, norms)

    def __repr__(self) -> str:
        cells = ", ".join(f"{name} {list(values.shape)}" for name, values in self.states.items())
        return f"<rnnjax.Inspection: {cells}>"

    def _repr_png_(self) -> bytes:
        return self.plot()._repr_png_()


class _Probe(NamedTuple):
    """Zeros for every step of one cell. Their gradients are that of the cell's state, and the cell's output."""

    nudges: PyTree  # added to the state
    slot: Float[Array, "batch time size"]


@jax.custom_vjp
def _expose(y: Array, slot: Array) -> Array:
    """Passes y on, and hands it out as the gradient of `slot`: nothing else leaves a stack from its middle."""
    return y


_expose.defvjp(lambda y, slot: (y, y), lambda y, cotangent: (cotangent, y))


@dataclasses.dataclass(frozen=True)
class _ProbedCell:
    """A cell's equations, whose weights are a pair of the cell's own and a probe."""

    inner: Equations

    def project(self, weights: PyTree, x: Array, dtype: DTypeLike) -> PyTree:
        own, probe = weights
        return self.inner.project(own, x, dtype), probe

    def initial_carry(self, weights: PyTree, batch: int) -> Carry:
        own, _ = weights
        return self.inner.initial_carry(own, batch)

    def step(self, weights: PyTree, carry: Carry, z: PyTree, keep: PyTree, dtype: DTypeLike) -> tuple[Carry, Array]:
        own, _ = weights
        projected, probe = z
        nudged = jax.tree.map(lambda state, nudge: state + nudge.astype(state.dtype), carry, probe.nudges)
        carry, y = self.inner.step(own, nudged, projected, keep, dtype)
        return carry, _expose(y, probe.slot)


class _Recorder:
    """Stands in for the kernels during one pass of the model, and notes each cell that runs.

    Attributes:
        valid: the steps that each cell has read.
        blanks: after `run_plain`, a probe of the right shapes for each cell, in the order in which they ran.
        anchors: after `run_probed`, zeros to add to the result. An output that nothing reads would otherwise have
            no gradient by which to be handed out.
    """

    def __init__(self, probes: dict[str, _Probe]) -> None:
        self._probes = probes
        self.valid: _Valid = {}
        self.blanks: dict[str, _Probe] = {}
        self.anchors: list[Array] = []

    def _name_cells(self, name: str, problem: Problem, seq: Seq) -> list[list[str]]:
        """Names a stack's cells by layer and direction. A layer that runs as several stacks numbers them on."""
        first = sum(cell.startswith(f"{name}/") and not cell.endswith("_reverse") for cell in self.valid)
        suffixes = ("", "_reverse")[: problem.directions]
        names = [[f"{name}/layer{first + index}{suffix}" for suffix in suffixes] for index in range(problem.layers)]
        self.valid.update({cell: seq.valid() for layer in names for cell in layer})
        return names

    def run_plain(
        self, name: str, problem: Problem, weights: StackWeights, seq: Seq, carry: StackCarry | None, masks: Masks
    ) -> tuple[Array, StackCarry]:
        names = self._name_cells(name, problem, seq)
        y, carry = run_stack(REFERENCE_KERNEL, problem, weights, seq, carry, masks)

        def zeros_for_every_step(state: Array) -> Array:
            return jnp.zeros((*y.shape[:2], *state.shape[1:]), jnp.result_type(state, 0.0))

        slot = y[..., : y.shape[2] // problem.directions]
        for cells, states in zip(names, carry, strict=True):
            for cell, state in zip(cells, states, strict=True):
                self.blanks[cell] = _Probe(nudges=jax.tree.map(zeros_for_every_step, state), slot=slot)
        return y, carry

    def run_probed(
        self, name: str, problem: Problem, weights: StackWeights, seq: Seq, carry: StackCarry | None, masks: Masks
    ) -> tuple[Array, StackCarry]:
        with_probes = []
        for cells, layer in zip(self._name_cells(name, problem, seq), weights, strict=True):
            with_probes.append(tuple((own, self._probes[cell]) for cell, own in zip(cells, layer, strict=True)))
        probed = dataclasses.replace(problem, cell=_ProbedCell(problem.cell))
        y, carry = run_stack(REFERENCE_KERNEL, probed, tuple(with_probes), seq, carry, masks)
        self.anchors.append(0 * y.sum())
        return y, carry


def first_batch(examples: Examples) -> Batch:
    """Gathers as many of the first examples as are inspected."""
    if len(examples) > _MOST_EXAMPLES:
        note(f"only the first {_MOST_EXAMPLES} of {len(examples):,} examples are inspected.")
    arrays, starts = examples.excerpt(examples.starts[None, :_MOST_EXAMPLES], 1)
    return gather(examples.layout, jax.tree.map(jnp.asarray, arrays), jnp.asarray(starts[0]))


def inspect(bundle: ModelBundle, params: Params, batch: Batch, ctx: Context) -> Inspection:
    """Runs the model forward and backward with a probe in every cell, on as many rows at a time as suit the probes."""

    def last_prediction(rows: Batch) -> Array:
        return bundle.task.last_prediction(bundle.network.bind(params), rows, ctx)

    cells: list[str] = []

    def blank_probes(rows: Batch) -> dict[str, _Probe]:
        recorder = _Recorder({})
        with in_place_of_kernels(recorder.run_plain):
            last_prediction(rows)
        cells[:] = recorder.blanks  # a pytree's keys come back sorted
        return recorder.blanks

    def probed_prediction(probes: dict[str, _Probe], rows: Batch) -> tuple[Array, _Valid]:
        recorder = _Recorder(probes)
        with in_place_of_kernels(recorder.run_probed):
            prediction = last_prediction(rows)
        return prediction + sum(recorder.anchors), recorder.valid

    shapes = jax.eval_shape(blank_probes, batch)
    if not shapes:
        raise ConfigError("this model has no recurrent layer of rnnjax's, so there is no hidden state to inspect.")
    examples = len(batch.x)
    probe_bytes = sum(like.size * like.dtype.itemsize for like in jax.tree.leaves(shapes))
    parts = min(ceil_div(probe_bytes, _MOST_PROBE_BYTES), examples)
    gradients_of = jax.jit(jax.grad(probed_prediction, has_aux=True))

    def inspect_rows(places: np.ndarray) -> Inspection:
        rows = jax.tree.map(lambda array: array[places], batch)
        probes = jax.tree.map(lambda like: np.zeros(like.shape, like.dtype), jax.eval_shape(blank_probes, rows))
        gradients, valid = jax.device_get(gradients_of(probes, rows))
        states = {}
        norms = {}
        for cell in cells:
            state_gradients, y = gradients[cell]
            states[cell] = y if valid[cell] is None else np.where(valid[cell][..., None], y, 0)
            norms[cell] = _norm_by_step(state_gradients)
        return Inspection(states=states, gradient_norms=norms)

    found = [inspect_rows(places) for places in np.array_split(np.arange(examples), parts)]
    return Inspection(
        states={cell: np.concatenate([part.states[cell] for part in found]) for cell in cells},
        gradient_norms={cell: np.concatenate([part.gradient_norms[cell] for part in found]) for cell in cells},
    )


def _norm_by_step(gradients: PyTree) -> Float[np.ndarray, "batch time"]:
    """Returns the norm over all arrays of a state, which may be complex."""
    flat = [np.abs(leaf).reshape(*leaf.shape[:2], -1).astype(np.float64) for leaf in jax.tree.leaves(gradients)]
    return np.linalg.norm(np.concatenate(flat, axis=-1), axis=-1)
