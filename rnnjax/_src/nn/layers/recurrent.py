"""A stack of recurrent layers, in one direction or both."""

import contextlib
import contextvars
import dataclasses
from collections.abc import Callable, Iterator

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Key

from rnnjax._src.base.errors import ConfigError
from rnnjax._src.base.log import note_once
from rnnjax._src.nn.cell import Cell, ModuleEquations, check_matrix_output, equations_of
from rnnjax._src.nn.context import Context, step_masks, weight_mask
from rnnjax._src.nn.layer import Layer
from rnnjax._src.nn.layers.pooling import last_valid
from rnnjax._src.nn.random_cells import RandomEquations, Rows, drawing_methods, for_each_example, without_stream_keys
from rnnjax._src.ops.chunks import run_stack_in_chunks
from rnnjax._src.ops.dispatch import run_stack
from rnnjax._src.ops.equations import Equations, Gated, Weights
from rnnjax._src.ops.kernel import REFERENCE_KERNEL, ArrayTypes, Masks, Problem, StackCarry, StackResult, StackWeights
from rnnjax._src.ops.linear.equations import Linear
from rnnjax._src.ops.matrix.equations import Matrix
from rnnjax._src.ops.sequence import Seq
from rnnjax._src.ops.zoneout import Zoneout, ZoneoutNoise

# Takes the arguments of `run_stack`, but with the layer's name in place of a kernel's.
StandIn = Callable[[str, Problem, StackWeights, Seq, StackCarry | None, Masks], StackResult]
_stand_in: contextvars.ContextVar[StandIn | None] = contextvars.ContextVar("stand_in", default=None)


@contextlib.contextmanager
def in_place_of_kernels(stand_in: StandIn) -> Iterator[None]:
    """Has every recurrent layer that is traced inside the block call `stand_in` in place of its kernel.

    It is a context variable because a `Context` would not reach an `RNN` in a user's module.
    """
    token = _stand_in.set(stand_in)
    try:
        yield
    finally:
        _stand_in.reset(token)


def _run(kernel: str, problem: Problem, weights: StackWeights, rows: Rows, chunk: int | None) -> StackResult:
    """Runs a stack on whole sequences, or on `chunk` steps at a time."""
    if chunk is None:
        return run_stack(kernel, problem, weights, *rows)
    return run_stack_in_chunks(kernel, problem, weights, *rows, chunk)


def _step_noise(keys: Key[Array, " batch"], keep: Array | None, ctx: Context) -> ZoneoutNoise:
    """Returns what lets a cell draw anew at each step: a key for each example, and where the call starts."""
    key_data = jax.random.key_data(keys)[:, -2:]
    first = jnp.full(len(keys), ctx.offset)
    return ZoneoutNoise(keep=keep, keys=key_data, first=first, direction=jnp.ones(len(keys), jnp.int32))


class Recurrent(Layer):
    """Stacks cells of one kind, draws their dropout masks, and hands the whole stack to a kernel.

    It holds its cells as `layer0`, `layer0_reverse`, `layer1` and so on, which are their names in a checkpoint.

    Args:
        name: the layer's name, by which a `Context` knows its dropout rates and its kernel.
        make_cell: makes one cell from `(inputs, size, rngs=rngs)`.
        inputs: features per step going in.
        size: units in each cell.
        layers: how many layers to stack.
        bidirectional: also run each layer backwards.
        rngs: draws the initial weights.
        width: the features that a cell puts out, where that is not its size.
        zoneout: the rate of zoneout.
        dropout_per_sequence: the dropout between layers keeps one mask for all steps of a sequence.
    """

    def __init__(
        self,
        name: str,
        make_cell: Callable[..., Cell],
        inputs: int,
        size: int,
        layers: int,
        bidirectional: bool,
        rngs: nnx.Rngs,
        width: int | None = None,
        zoneout: float = 0.0,
        dropout_per_sequence: bool = False,
    ) -> None:
        self.name = name
        self.inputs = inputs
        self.size = size
        self.width = width or size
        self.zoneout = zoneout
        self.dropout_per_sequence = dropout_per_sequence
        self.depth = layers
        self.directions = 2 if bidirectional else 1
        self.causal = not bidirectional
        self.outputs = self.width * self.directions

        layer_inputs = inputs
        for cell_names in self._cell_names():
            for cell_name in cell_names:
                setattr(self, cell_name, make_cell(layer_inputs, size, rngs=rngs))
            layer_inputs = self.outputs
        check_matrix_output(self.cells()[0][0], inputs, self.width)

    def _cell_names(self) -> list[tuple[str, ...]]:
        return [(f"layer{layer}", f"layer{layer}_reverse")[: self.directions] for layer in range(self.depth)]

    def cells(self) -> list[list[Cell]]:
        """Returns the cells, indexed [layer][direction]."""
        return [[getattr(self, cell_name) for cell_name in cell_names] for cell_names in self._cell_names()]

    def last_outputs(self, seq: Seq, carry: StackCarry) -> Float[Array, "batch 1 outputs"]:
        """Returns each direction's output where its pass ends: going backwards, that is the first step."""
        equations, _ = equations_of(self.cells()[-1][0])
        if isinstance(equations, Gated):
            # The carry holds it, and then the gradient of all the other outputs need not be written out as zeros.
            final_h = [jax.tree.leaves(pass_carry)[0] for pass_carry in carry[-1]]
            return jnp.concatenate(final_h, axis=-1)[:, None]
        forwards = last_valid(seq)[..., : self.width]
        backwards = seq.values[:, :1, self.width :]
        return jnp.concatenate([forwards, backwards], axis=-1)

    def __call__(self, seq: Seq, carry: StackCarry | None, ctx: Context) -> tuple[Seq, StackCarry]:
        equations, weights = self._equations_and_weights()
        self._check_regularisers(equations, ctx)
        if ctx.drops(f"{self.name}.weight_dropout"):
            weights = self._with_dropped_weights(weights, ctx)
        masks = Masks(between=self._between_masks(seq.values.shape[1], ctx), recurrent=self._recurrent_masks(ctx))
        if self.zoneout:
            equations = Zoneout(equations, self.zoneout)

        problem = self._problem(equations, weights, seq, masks, ctx)
        kernel = ctx.execution.kernel(self.name, problem)
        chunk = ctx.execution.time_chunk if ctx.execution.chunks(seq) else None
        stand_in = _stand_in.get()
        if stand_in is not None:
            if not self.drawing_methods():
                weights = without_stream_keys(weights)
            y, carry = stand_in(self.name, problem, weights, seq, carry, masks)
        elif self.drawing_methods():
            y, carry = self._run_random_cells(kernel, problem, weights, (seq, carry, masks), chunk, ctx)
        else:
            y, carry = _run(kernel, problem, weights, (seq, carry, masks), chunk)
        return seq.with_values(y), carry

    def _check_regularisers(self, equations: Equations, ctx: Context) -> None:
        """Refuses a kind of dropout, or zoneout, that this cell has no place for."""
        if ctx.drops(f"{self.name}.weight_dropout") and not isinstance(equations, Gated):
            raise ConfigError(
                f"{self.name}: weight_dropout needs a built-in cell with recurrent weights, like lstm. Set it to 0."
            )
        if ctx.drops(f"{self.name}.recurrent_dropout") and isinstance(equations, Linear | Matrix):
            raise ConfigError(f"{self.name}: recurrent_dropout needs a cell with a recurrent matmul. Set it to 0.")
        if self.zoneout and isinstance(equations, Matrix):
            raise ConfigError(
                f"{self.name}: zoneout mixes the units of a vector, and this state is a matrix. Set it to 0."
            )

    def drawing_methods(self) -> set[str]:
        """Names the methods of a user's cell that draw random numbers in its present mode."""
        return drawing_methods(self.cells()[0][0], self.inputs)

    def _run_random_cells(
        self, kernel: str, problem: Problem, weights: StackWeights, rows: Rows, chunk: int | None, ctx: Context
    ) -> StackResult:
        """Runs cells that draw random numbers, with a new draw for each example and step."""
        seq, carry, masks = rows
        cell = self.cells()[0][0]
        what = f"the cell {type(cell).__name__} draws random numbers"
        if kernel != REFERENCE_KERNEL:
            note_once(
                f"{what}, and while it does it runs on the {REFERENCE_KERNEL} kernel, not on {kernel}. "
                "The layer's own dropout, recurrent_dropout and zoneout keep the fast kernels."
            )
        if chunk is not None and "project" in self.drawing_methods():
            note_once(f"{what} for whole sequences, so execution.time_chunk cannot cut it. Draw them in `step`.")
            chunk = None
        equations: Equations = ModuleEquations(nnx.graphdef(cell))
        if self.zoneout:
            equations = Zoneout(equations, self.zoneout)
        equations = RandomEquations(equations, draws_zoneout=bool(self.zoneout) and ctx.training)
        if not ctx.training:
            note_once(f"{what} outside training too. There it gets one fixed key, so that predictions repeat.")
            fixed_key = jax.random.key(0, impl="threefry2x32")
            ctx = dataclasses.replace(ctx, keys=jnp.broadcast_to(fixed_key, (problem.batch,)))

        def noise(layer: int, direction: int) -> ZoneoutNoise:
            keep = masks.keep(layer, direction)
            if isinstance(keep, ZoneoutNoise):
                keep = keep.keep
            return _step_noise(ctx.keys_for(f"{self.name}.cell", 2 * layer + direction), keep, ctx)

        noises = tuple(
            tuple(noise(layer, direction) for direction in range(self.directions)) for layer in range(self.depth)
        )
        problem = dataclasses.replace(problem, cell=equations)
        return for_each_example(
            lambda weights, rows: _run(REFERENCE_KERNEL, problem, weights, rows, chunk),
            weights,
            (seq, carry, masks._replace(recurrent=noises)),
        )

    def _equations_and_weights(self) -> tuple[Equations, StackWeights]:
        """Returns the first cell's equations, which stand for all, and every cell's weights."""
        split = [[equations_of(cell) for cell in layer] for layer in self.cells()]
        equations, _ = split[0][0]
        return equations, tuple(tuple(weights for _, weights in layer) for layer in split)

    def _with_dropped_weights(self, weights: StackWeights, ctx: Context) -> StackWeights:
        """Applies DropConnect to each recurrent matrix. It happens before the kernel, so it suits them all.

        Merity, Keskar and Socher (2018), "Regularizing and Optimizing LSTM Language Models".
        """

        def dropped(own: Weights, draw: int) -> Weights:
            return own | {"u": own["u"] * weight_mask(ctx, f"{self.name}.weight_dropout", own["u"].shape, draw)}

        return tuple(
            tuple(dropped(own, 2 * layer + direction) for direction, own in enumerate(directions))
            for layer, directions in enumerate(weights)
        )

    def _problem(self, equations: Equations, weights: StackWeights, seq: Seq, masks: Masks, ctx: Context) -> Problem:
        return Problem(
            cell=equations,
            batch=seq.values.shape[0],
            time=seq.values.shape[1],
            inputs=self.inputs,
            size=self.size,
            layers=self.depth,
            directions=self.directions,
            dtype=ctx.dtype,
            platform=ctx.execution.platform,
            lengths=seq.lengths is not None,
            resets=seq.resets is not None,
            dropout=masks.between is not None,
            recurrent_dropout=masks.recurrent is not None,
            sharded=ctx.execution.sharded,
            types=ArrayTypes.of(weights, masks),
        )

    def _between_masks(self, time: int, ctx: Context) -> tuple[Array, ...] | None:
        site = f"{self.name}.dropout"
        if self.depth == 1 or not ctx.drops(site):
            return None
        return tuple(
            step_masks(ctx, site, (time, self.outputs), layer, per_sequence=self.dropout_per_sequence)
            for layer in range(self.depth - 1)
        )

    def _recurrent_masks(self, ctx: Context) -> tuple[tuple[Array | ZoneoutNoise | None, ...], ...] | None:
        """Draws the recurrent dropout and the zoneout of each layer and direction, if there is either."""
        site = f"{self.name}.recurrent_dropout"
        if not ctx.drops(site) and not (self.zoneout and ctx.training):
            return None

        def noise(draw: int) -> Array | ZoneoutNoise | None:
            keep = None
            if ctx.drops(site):
                keep = ctx.mask(site, (self.width,), draw)
            if not self.zoneout:
                return keep
            return _step_noise(ctx.keys_for(f"{self.name}.zoneout", draw), keep, ctx)

        return tuple(
            tuple(noise(2 * layer + direction) for direction in range(self.directions)) for layer in range(self.depth)
        )
