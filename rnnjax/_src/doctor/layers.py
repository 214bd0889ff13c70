"""Compiles and times the parts of an update alone: the forward pass, the optimizer, and each layer."""

import dataclasses
import functools
import math
import time
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PyTree

from rnnjax._src.data.batching.examples import Batch, Examples, gather
from rnnjax._src.doctor.experiments import Benchmark, median_seconds
from rnnjax._src.ops.sequence import Seq
from rnnjax._src.runtime.state import init_state

Params = dict[str, Array]

_LOOP_SECONDS = 0.05
_MOST_TRIPS = 2000


def _looped_seconds(function: Callable[..., PyTree], *args: PyTree) -> float:
    """Times a function in a loop on the device, so that the time of a dispatch does not count."""

    def body(_: Array, carried: PyTree) -> PyTree:
        args, _ = jax.lax.optimization_barrier(carried)  # keeps the work inside the loop
        return args, function(*args)

    @jax.jit
    def loop(args: PyTree, trips: int) -> PyTree:
        blank = jax.tree.map(lambda leaf: jnp.zeros(leaf.shape, leaf.dtype), jax.eval_shape(function, *args))
        _, result = jax.lax.fori_loop(0, trips, body, (args, blank))
        return result

    rough_seconds = median_seconds(lambda: loop(args, 1), most=2)
    trips = min(math.ceil(_LOOP_SECONDS / rough_seconds), _MOST_TRIPS)
    return median_seconds(lambda: loop(args, trips), seconds=0.15) / trips


def _first_batch(examples: Examples, rows: int, device: jax.Device) -> Batch:
    arrays, starts = examples.excerpt(examples.starts.take(range(rows), mode="wrap")[None], 1)
    arrays, starts = jax.device_put((arrays, starts[0]), device)
    return jax.jit(functools.partial(gather, examples.layout))(arrays, starts)


class UpdateParts:
    """Times the parts of an update on one micro-batch and one device, and scales each to a whole update.

    That device must have all the weights, so the plan may have neither shards nor a table on the host.
    """

    def __init__(self, benchmark: Benchmark) -> None:
        job = benchmark.job
        plan = benchmark.plan
        network = job.bundle.network
        examples = job.dataset.splits["train"]
        self._job = job
        self._plan = plan
        self._network = network
        self._device = benchmark.device

        state = init_state(benchmark.programs, job)._replace(carry={})
        self._state = jax.tree.map(lambda array: array.addressable_shards[0].data, state)
        self._dense_params = {name: self._state.params[name] for name in network.trained if name != network.sparse}
        self._batch = _first_batch(examples, plan.micro_batch, self._device)
        self._keys = jax.random.split(jax.random.key(0), plan.micro_batch)
        ctx = benchmark.programs.learner(examples.layout, plan.time_chunk).ctx
        self._ctx = dataclasses.replace(ctx, keys=self._keys, rates=network.rates)

    def forward_seconds(self) -> float:
        """Times the model and its loss, without a gradient."""
        task = self._job.bundle.task

        def forward(params: Params, batch: Batch) -> PyTree:
            loss, _ = task.measured(task.loss, self._network.bind(params, self._keys), batch, None, self._ctx)
            return loss

        return self._plan.micro_batches * _looped_seconds(forward, self._state.params, self._batch)

    def optimizer_seconds(self) -> float:
        """Times the optimizer on all trained weights but a sparse table. The weights stand in for their gradients."""
        job = self._job
        sparse = self._network.sparse
        moments = self._state.optimizer
        if sparse:
            moments = {name: array for name, array in moments.items() if job.bundle.optimizer.owner(name) != sparse}

        def update(params: Params, moments: Params) -> PyTree:
            return job.bundle.optimizer.update(job.hyper.optimizer, self._state.step, params, moments, params)

        return _looped_seconds(update, self._dense_params, moments)

    def layer_seconds(self, deadline: float) -> dict[str, float]:
        """Times each layer forwards and backwards, on one chunk of time, until `time.monotonic` passes the deadline."""
        model = self._network.bind(self._state.params)
        if self._batch.named is not None:  # only the objective knows how to call its module
            return {}
        all_steps = self._batch.x.shape[1]
        steps = min(self._plan.time_chunk or all_steps, all_steps)
        chunks = all_steps / steps
        inputs = self._batch.x[:, :steps]

        seconds = {}
        for index, name in enumerate(model.names):
            if time.monotonic() > deadline:
                break
            once, (rows, output_steps, features) = self._time_layer(index, name, inputs)
            seconds[name] = self._plan.micro_batches * chunks * once
            if model.pooling and index == max(model.mixing(), default=-1):  # the layers after it see one pooled step
                output_steps = 1
                chunks = 1
            inputs = jnp.full((rows, output_steps, features), 0.1, device=self._device)
        return seconds

    def _time_layer(self, index: int, name: str, inputs: Array) -> tuple[float, tuple[int, ...]]:
        """Returns the seconds of one layer's gradient on these inputs, and the shape of its outputs."""
        ctx = dataclasses.replace(self._ctx, execution=dataclasses.replace(self._ctx.execution, time_chunk=None))
        own = {key: array for key, array in self._dense_params.items() if key.startswith(f"{name}/")}
        others = {key: array for key, array in self._state.params.items() if key not in own}

        def outputs(own: Params, inputs: Array, others: Params) -> Float[Array, "batch time features"]:
            model = self._network.bind(others | own, self._keys)
            seq, _ = model.run(slice(index, index + 1), Seq(inputs), None, ctx)
            return seq.values

        def loss(own: Params, inputs: Array, others: Params) -> Float[Array, ""]:
            return jnp.square(outputs(own, inputs, others)).sum()

        gradient = jax.value_and_grad(loss, argnums=(0, 1) if index else 0)  # the data itself has no gradient
        return _looped_seconds(gradient, own, inputs, others), jax.eval_shape(outputs, own, inputs, others).shape
