"""The one pure training step, and its counterparts for scoring and predicting."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from rnnjax._src.data.examples import Layout, gather
from rnnjax._src.engine.optimizers import OptimizerSpec
from rnnjax._src.nn.layer import Context
from rnnjax._src.nn.model import Network, Params
from rnnjax._src.tasks.task import Output, Task

_INIT, _DROPOUT = 0, 1  # the two streams of the seed


class State(NamedTuple):
    step: Int[Array, ""]
    params: Params
    optimizer: dict[str, Array]


class Hyper(NamedTuple):
    """Everything that is traced: trials that differ only here share one compiled program."""

    seed: Any
    optimizer: dict[str, Any]
    dropout: dict[str, Any]


@dataclasses.dataclass(frozen=True)
class Learner:
    network: Network
    task: Task
    optimizer: OptimizerSpec
    layout: Layout
    ctx: Context
    micro_batches: int = 1
    axis: str | None = None  # the mesh axis over which batches are sharded

    def init(self, hyper: Hyper) -> State:
        params = self.network.init(_stream(hyper, _INIT))
        return State(jnp.zeros((), jnp.int32), params, self.optimizer.init(params))

    def loss(
        self, params: Params, hyper: Hyper, arrays: dict[str, Array], starts: Int[Array, " batch"], keys: Array
    ) -> tuple[Array, Array]:
        batch = gather(self.layout, arrays, starts)
        ctx = dataclasses.replace(self.ctx, keys=keys, rates=hyper.dropout)
        return self.task.loss(self.task.forward(self.network.bind(params), batch, ctx), batch)

    def step(
        self, state: State, hyper: Hyper, arrays: dict[str, Array], starts: Int[Array, " batch"]
    ) -> tuple[State, Float[Array, " 2"]]:
        """One update on this device's part of a batch. Also returns the whole batch's summed loss and its weight."""
        # An example's key depends on its place in the whole batch, however the batch is divided.
        places = jnp.arange(len(starts)) + (0 if self.axis is None else jax.lax.axis_index(self.axis) * len(starts))
        key = jax.random.fold_in(_stream(hyper, _DROPOUT), state.step)
        keys = jax.vmap(lambda place: jax.random.fold_in(key, place))(places)

        def gradients(part: tuple[Array, Array]) -> Any:
            return jax.value_and_grad(self.loss, has_aux=True)(state.params, hyper, arrays, *part)

        if self.micro_batches == 1:
            sums = gradients((starts, keys))
        else:
            zeros = ((jnp.float32(0), jnp.float32(0)), jax.tree.map(jnp.zeros_like, state.params))
            parts = (starts.reshape(self.micro_batches, -1), keys.reshape(self.micro_batches, -1))
            sums, _ = jax.lax.scan(
                lambda so_far, part: (jax.tree.map(jnp.add, so_far, gradients(part)), None), zeros, parts
            )
        (total, weight), grads = self._over_devices(sums)
        grads = jax.tree.map(lambda grad: grad / jnp.maximum(weight, 1), grads)
        params, optimizer = self.optimizer.update(hyper.optimizer, state.step, grads, state.optimizer, state.params)
        return State(state.step + 1, params, optimizer), jnp.stack([total, weight])

    def steps(
        self, state: State, hyper: Hyper, arrays: dict[str, Array], starts: Int[Array, "capacity batch"], updates: Array
    ) -> tuple[State, Float[Array, "capacity 2"]]:
        """`updates` is traced, so a short last dispatch needs no program of its own."""

        def body(at: Array, carried: tuple[State, Array]) -> tuple[State, Array]:
            state, loss = self.step(carried[0], hyper, arrays, starts[at])
            return state, carried[1].at[at].set(loss)

        return jax.lax.fori_loop(0, updates, body, (state, jnp.zeros((len(starts), 2), jnp.float32)))

    def predict(self, params: Params, arrays: dict[str, Array], starts: Int[Array, "1 batch"]) -> Output:
        return self.task.forward(self.network.bind(params), gather(self.layout, arrays, starts[0]), self.ctx)

    def score(self, params: Params, arrays: dict[str, Array], starts: Int[Array, "1 batch"]) -> Any:
        """The sums of the model, and of each baseline on the same targets."""
        batch = gather(self.layout, arrays, starts[0])
        baselines = {name: self.task.sums(output, batch) for name, output in self.task.baselines(batch).items()}
        return self._over_devices((self.task.sums(self.predict(params, arrays, starts), batch), baselines))

    def _over_devices(self, sums: Any) -> Any:
        return sums if self.axis is None else jax.lax.psum(sums, self.axis)


def _stream(hyper: Hyper, which: int) -> Array:
    # Named, so that a user's choice of default generator cannot change a stored run.
    return jax.random.fold_in(jax.random.key(hyper.seed, impl="threefry2x32"), which)
