"""The one pure training step, and its counterparts for scoring and predicting."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Float, Int, Key, PyTree

from rnnjax._src.data.batching.examples import PADDING, Batch, Layout, gather, in_shortest_bucket
from rnnjax._src.engine.averaging import DECAY, first_averages, next_averages
from rnnjax._src.engine.optimizers import OptimizerSpec, OptimizerState
from rnnjax._src.engine.schedules import Values
from rnnjax._src.engine.sharding import Devices
from rnnjax._src.engine.sparse import Ids, SparseTable
from rnnjax._src.nn.context import Context, Scalar, step_by_step
from rnnjax._src.nn.model import ModelCarry
from rnnjax._src.nn.network import Network, Params
from rnnjax._src.ops.placement import FSDP
from rnnjax._src.tasks.task import TALLY, Task

# The random streams of a seed.
_INIT = 0
_DROPOUT = 1
_WEIGHT_DROPOUT = 2

Result = TypeVar("Result")


class TrainState(NamedTuple):
    """Holds everything that an update changes."""

    step: Int[Array, ""]
    params: Params
    optimizer: OptimizerState
    carry: ModelCarry  # of the stream in each row of the batch; empty unless the data is laid out in streams


class Hyper(NamedTuple):
    """Holds the hyperparameters that are traced. Trials that differ only in these share one compiled program."""

    seed: ArrayLike
    optimizer: Values
    dropout: Mapping[str, Scalar]  # as `Context.rates`


class EvalBatch(NamedTuple):
    """Describes one batch or micro-batch before it is gathered from the stored arrays."""

    arrays: dict[str, Array]
    starts: Int[Array, "1 batch"]  # the first row of each example, or PADDING
    carry: ModelCarry
    fresh: Bool[Array, "..."]  # whether its streams begin here: for all rows, or for each


class BatchSums(NamedTuple):
    """Holds what a micro-batch adds to an update. Each field adds up over micro-batches and devices."""

    loss: Float[Array, ""]
    weight: Float[Array, ""]  # what the loss is to be divided by
    grads: Params  # of the summed loss
    statistics: Params  # the new batch statistics
    logged: dict[str, Float[Array, ""]]  # the task's further sums


class StepFigures(NamedTuple):
    """Holds what one update reports of its whole batch.

    The host gets them as a row of numbers in this order, and checkpoints store such rows in `Progress.recent`, so the
    order is part of the stored format.
    """

    loss: Float[Array, ""]  # summed
    weight: Float[Array, ""]  # what the loss is to be divided by
    grad_norm: Float[Array, ""] | None  # before clipping; None unless `Learner.logs_norm`
    logged: list[Float[Array, ""]]  # summed, in the order of `Task.logged_names`

    def as_row(self) -> Float[Array, " figures"]:
        """Returns the numbers in one array."""
        return jnp.array(jax.tree.leaves(self), jnp.float32)


def restarted(batch: Batch, fresh: Bool[Array, "..."]) -> Batch:
    """Sets a reset on the first step of the `fresh` rows. Zeroing the carry would not do: a cell may start anywhere."""
    resets = jnp.broadcast_to(fresh, batch.x.shape[:1])[:, None] & (jnp.arange(batch.x.shape[1]) == 0)
    if batch.resets is not None:
        resets = batch.resets | resets
    return batch._replace(resets=resets)


def blank_carry(network: Network, task: Task, batch: Batch, ctx: Context) -> ModelCarry:
    """Returns zeros on the host, shaped like the carry for such a batch. A reset must follow."""

    def carry_after(params: Params, batch: Batch) -> ModelCarry:
        _, carry = task.forward(network.bind(params), batch, None, step_by_step(ctx))
        return carry

    shapes = jax.eval_shape(carry_after, network.shapes, batch)
    return jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), shapes)


def initial_optimizer_state(optimizer: OptimizerSpec, trained: Params, *, averages: bool) -> OptimizerState:
    """Returns the optimizer's state before the first update, with the weights' moving `averages` if they are kept."""
    return optimizer.init(trained) | (first_averages(trained) if averages else {})


def _take_tallies(sums: dict[str, Array]) -> dict[str, Array]:
    """Removes the entries that have a row for each example from a task's sums, and returns them by metric."""
    return {name.removeprefix(TALLY): sums.pop(name) for name in list(sums) if name.startswith(TALLY)}


def _stream_key(hyper: Hyper, stream: int) -> Key[Array, ""]:
    # The generator is named, so that a user's choice of the default one cannot change a stored run.
    return jax.random.fold_in(jax.random.key(hyper.seed, impl="threefry2x32"), stream)


@dataclasses.dataclass(frozen=True)
class Learner:
    """Offers the pure functions that initialise, train, score and run a model, as one device sees them.

    Attributes:
        layout: how stored arrays become a batch.
        ctx: the plan's precision, kernels and chunks of time. A training step adds its keys and dropout rates.
        micro_batches: for gradient accumulation, the number of parts in which a device runs its share of a batch.
        devices: the collective operations across the mesh.
        table: the sparse embedding, if the model has one.
        epoch: the number of steps after which the streams of training begin again.
        logs_norm: whether each update also reports its gradient's norm.
        averages: whether it keeps a moving average of the weights.
    """

    network: Network
    task: Task
    optimizer: OptimizerSpec
    layout: Layout
    ctx: Context
    micro_batches: int = 1
    devices: Devices = dataclasses.field(default_factory=Devices)
    table: SparseTable | None = None
    epoch: int = 1
    logs_norm: bool = False
    averages: bool = False

    # Training.

    def init(self, hyper: Hyper, given: Params | None = None) -> TrainState:
        """Returns the state before the first update, with random weights in place of those that are not `given`."""
        params = self.network.init(_stream_key(hyper, _INIT)) | (given or {})
        if self.table and self.table.name in self.network.trained:  # no update may ever reach some of its rows
            params |= self.optimizer.bounded(hyper.optimizer, {self.table.name: params[self.table.name]})
        optimizer_state = initial_optimizer_state(self.optimizer, self._trained(params), averages=self.averages)
        return TrainState(step=jnp.zeros((), jnp.int32), params=params, optimizer=optimizer_state, carry={})

    def steps(
        self,
        state: TrainState,
        hyper: Hyper,
        arrays: dict[str, Array],
        starts: Int[Array, "capacity batch"],
        updates: Int[Array, ""],
    ) -> tuple[TrainState, Float[Array, "capacity figures"]]:
        """Makes an update for each of the first `updates` batches, and returns a row of `StepFigures` for each.

        `updates` is traced, so a short last dispatch needs no program of its own.
        """

        def body(index: Int[Array, ""], carried: tuple[TrainState, Array]) -> tuple[TrainState, Array]:
            state, rows = carried
            state, row = self.step(state, hyper, arrays, starts[index])
            return state, rows.at[index].set(row)

        columns = 2 + int(self.logs_norm) + len(self.task.logged_names)  # as in `StepFigures`
        return jax.lax.fori_loop(0, updates, body, (state, jnp.zeros((len(starts), columns), jnp.float32)))

    def step(
        self, state: TrainState, hyper: Hyper, arrays: dict[str, Array], starts: Int[Array, " batch"]
    ) -> tuple[TrainState, Float[Array, " figures"]]:
        """Makes one update from this device's part of a batch, and returns the row of its `StepFigures`."""
        # An example's key depends on its position in the whole batch, however the batch is divided.
        positions = jnp.arange(len(starts)) + self.devices.index() * len(starts)
        step_key = jax.random.fold_in(_stream_key(hyper, _DROPOUT), state.step)
        keys = jax.vmap(lambda position: jax.random.fold_in(step_key, position))(positions)

        params, ids = self._model_params(state.params, arrays, starts[None])
        fresh = self._fresh_streams(state.step, positions)
        update_key = jax.random.fold_in(_stream_key(hyper, _WEIGHT_DROPOUT), state.step)

        def sums_of(starts: Array, keys: Array, fresh: Array, carry: ModelCarry) -> tuple[BatchSums, ModelCarry]:
            micro_batch = EvalBatch(arrays=arrays, starts=starts[None], carry=carry, fresh=fresh)
            ctx = dataclasses.replace(self.ctx, keys=keys, update_key=update_key, rates=hyper.dropout)
            return self._loss_and_gradients(params, ids, micro_batch, ctx)

        if self.micro_batches == 1:
            sums, carry = sums_of(starts, keys, fresh, state.carry)
        else:
            sums, carry = self._accumulated(sums_of, params, (starts, keys, fresh, state.carry))

        loss, weight, statistics, logged = self.devices.summed((sums.loss, sums.weight, sums.statistics, sums.logged))
        grads = self.devices.summed_gradients(sums.grads)
        grads = jax.tree.map(lambda grad: (grad / jnp.where(weight > 0, weight, 1)).astype(grad.dtype), grads)
        trained, optimizer_state = self._updated(state, hyper, grads, params, ids)
        if self.averages:
            optimizer_state |= next_averages(state.optimizer, trained, hyper.optimizer[DECAY], state.step + 1)
        statistics = {name: total / (self.devices.count * self.micro_batches) for name, total in statistics.items()}

        grad_norm = self.devices.norm(grads) if self.logs_norm else None
        in_order = [logged[name] for name in self.task.logged_names]
        figures = StepFigures(loss=loss, weight=weight, grad_norm=grad_norm, logged=in_order).as_row()
        new_params = state.params | trained | statistics
        return TrainState(step=state.step + 1, params=new_params, optimizer=optimizer_state, carry=carry), figures

    def _trained(self, params: Params) -> Params:
        return {name: params[name] for name in self.network.trained}

    def _fresh_streams(self, step: Int[Array, ""], positions: Int[Array, " batch"]) -> Bool[Array, " batch"]:
        """Says which rows of the batch forget their carry at this step."""
        fresh = jnp.full(len(positions), step % self.epoch == 0)
        if self.layout.restart_every:  # in turn, so that every update sees about as many fresh starts
            fresh |= (step + positions) % self.layout.restart_every == 0
        return fresh

    def _loss_and_gradients(
        self, params: Params, ids: Ids | None, micro_batch: EvalBatch, ctx: Context
    ) -> tuple[BatchSums, ModelCarry]:
        """Runs the forward and the backward pass of one micro-batch."""

        def measure(output: Array, batch: Batch) -> PyTree:
            return self.task.loss(output, batch), self.task.logged(output, batch)

        def summed_loss(trained: Params, batch: Batch, carry: ModelCarry | None) -> tuple[Array, PyTree]:
            model = self.network.bind(params | trained, ctx.keys, ctx.update_key)
            ((loss, weight), logged), carry = self.task.measured(measure, model, batch, carry, ctx)
            return loss, (weight, self.network.read(model, self.network.statistics), logged, carry)

        def sums(batch: Batch, carry: ModelCarry | None) -> tuple[BatchSums, ModelCarry]:
            with_gradients = jax.value_and_grad(summed_loss, has_aux=True)
            (loss, (weight, statistics, logged, new_carry)), grads = with_gradients(self._trained(params), batch, carry)
            return BatchSums(loss=loss, weight=weight, grads=grads, statistics=statistics, logged=logged), new_carry

        return self._on_batch(sums, micro_batch, ids)

    def _accumulated(
        self, sums_of: Callable[..., tuple[BatchSums, ModelCarry]], params: Params, by_row: tuple[PyTree, ...]
    ) -> tuple[BatchSums, ModelCarry]:
        """Accumulates gradients: splits the arguments `by_row` into micro-batches, and adds up `sums_of` each."""
        like = BatchSums(
            loss=jnp.float32(0),
            weight=jnp.float32(0),
            grads=self._trained(params),
            statistics={name: params[name] for name in self.network.statistics},
            logged=dict.fromkeys(self.task.logged_names, jnp.float32(0)),
        )
        zeros = jax.tree.map(jnp.zeros_like, like)
        batch = len(by_row[0])

        def split(array: Array) -> Array:
            return array.reshape(self.micro_batches, batch // self.micro_batches, *array.shape[1:])

        def add(so_far: BatchSums, arguments: tuple[PyTree, ...]) -> tuple[BatchSums, ModelCarry]:
            sums, carry = sums_of(*arguments)
            return jax.tree.map(jnp.add, so_far, sums), carry

        sums, carries = jax.lax.scan(add, zeros, jax.tree.map(split, by_row))
        return sums, jax.tree.map(lambda array: array.reshape(batch, *array.shape[2:]), carries)

    @jax.named_scope("optimizer")
    def _updated(
        self, state: TrainState, hyper: Hyper, grads: Params, params: Params, ids: Ids | None
    ) -> tuple[Params, OptimizerState]:
        """Clips the mean gradients, and returns the trained weights and the optimizer's state after the update."""
        table = self.table
        grads = self.optimizer.clipped(hyper.optimizer, grads, self.devices.norm)
        dense_grads = {name: grad for name, grad in grads.items() if table is None or name != table.name}
        dense_params = {name: state.params[name] for name in dense_grads}
        trained, moments = self.optimizer.update(
            hyper.optimizer, state.step, dense_grads, state.optimizer, dense_params
        )
        if table is None or ids is None or table.name not in grads:
            return trained, moments
        new_table, table_moments = self._updated_table(table, ids, state, hyper, grads[table.name], params[table.name])
        return trained | {table.name: new_table}, moments | table_moments

    def _updated_table(
        self,
        table: SparseTable,
        ids: Ids,
        state: TrainState,
        hyper: Hyper,
        grad: Float[Array, "rows size"],
        rows: Float[Array, "rows size"],
    ) -> tuple[Float[Array, "vocab size"], OptimizerState]:
        """Updates only the touched rows of a sparse embedding and of its moments."""
        moment_names = [name for name in state.optimizer if self.optimizer.owner(name) == table.name]
        before = state.optimizer | {name: table.own_rows(state.optimizer[name], ids) for name in moment_names}
        values = self.optimizer.for_sparse_rows(hyper.optimizer, state.step)
        updated, after = self.optimizer.update(values, state.step, {table.name: grad}, before, {table.name: rows})
        moments = {name: table.with_rows(state.optimizer[name], ids, after[name]) for name in moment_names}
        return table.with_rows(state.params[table.name], ids, updated[table.name]), moments

    # Evaluation.

    def predict(self, stored: Params, eval_batch: EvalBatch) -> tuple[Array, ModelCarry]:
        """Returns the model's raw outputs, and the new carry."""
        params, ids = self._model_params(stored, eval_batch.arrays, eval_batch.starts)

        def outputs(batch: Batch, carry: ModelCarry | None) -> tuple[Array, ModelCarry]:
            return self.task.predict(self.network.bind(params), batch, carry, self.ctx)

        return self._on_batch(outputs, eval_batch, ids)

    def compare(self, stored: Params, eval_batch: EvalBatch) -> tuple[PyTree, ModelCarry]:
        """Returns (the model's outputs, each baseline's, the targets, which of those count), and the new carry."""
        output, carry = self.predict(stored, eval_batch)
        batch = gather(self.layout, eval_batch.arrays, eval_batch.starts[0])
        baselines = self.task.baselines(batch)
        targets, mask = self.task.scored(batch)
        return (output, baselines, targets, mask), carry

    def score(self, stored: Params, eval_batch: EvalBatch) -> tuple[PyTree, ModelCarry]:
        """Returns (the batch's sums, each example's tallies), and the new carry.

        The sums are (the model's, each baseline's on the same targets, the count of examples), and the tallies are
        (the model's, each baseline's).
        """
        task = self.task
        params, ids = self._model_params(stored, eval_batch.arrays, eval_batch.starts)

        def measure(output: Array, batch: Batch) -> PyTree:
            model_sums = task.sums(output, batch)
            baseline_sums = {name: task.sums(baseline, batch) for name, baseline in task.baselines(batch).items()}
            return model_sums, baseline_sums

        def sums(batch: Batch, carry: ModelCarry | None) -> tuple[PyTree, ModelCarry]:
            model = self.network.bind(params)
            (model_sums, baseline_sums), new_carry = task.measured(measure, model, batch, carry, self.ctx)
            return (model_sums, baseline_sums, task.count(batch)), new_carry

        (model_sums, baseline_sums, count), carry = self._on_batch(sums, eval_batch, ids)
        tallies = (_take_tallies(model_sums), {name: _take_tallies(own) for name, own in baseline_sums.items()})
        return (self.devices.summed((model_sums, baseline_sums, count)), tallies), carry

    # From stored weights and arrays to what the model reads.

    def touched(self, arrays: dict[str, Array], starts: Int[Array, "1 batch"]) -> Ids | None:
        """Returns the rows of the sparse embedding that a batch reads, or None without one."""
        if self.table is None:
            return None
        return self.table.touched(gather(self.layout, arrays, starts[0]), starts[0] != PADDING, self.devices)

    def _model_params(
        self, stored: Params, arrays: dict[str, Array], starts: Int[Array, "1 batch"]
    ) -> tuple[Params, Ids | None]:
        """Returns the weights as the model reads them, and the rows to which a sparse table is reduced."""
        params = self.devices.whole(stored)
        ids = self.touched(arrays, starts)
        if self.table and ids is not None:
            params[self.table.name] = self.table.rows(stored[self.table.name], ids)
        return params, ids

    def _on_batch(
        self,
        function: Callable[[Batch, ModelCarry | None], tuple[Result, ModelCarry]],
        source: EvalBatch,
        ids: Ids | None,
    ) -> tuple[Result, ModelCarry]:
        """Gathers the batch and calls `function(batch, carry)`. The new carry is dropped unless the data is streams."""
        with jax.named_scope("gather"):
            batch = gather(self.layout, source.arrays, source.starts[0])
        if self.table and ids is not None:
            batch = self.table.renumbered(batch, ids)
        if self.layout.carried:
            return function(restarted(batch, source.fresh), source.carry)
        # A layer that uses its weights in shards talks to the other devices, so all must take the same bucket.
        axis = FSDP if self.devices.in_shards else None
        return in_shortest_bucket(self.layout, batch, lambda batch: function(batch, None)[0], axis), {}
