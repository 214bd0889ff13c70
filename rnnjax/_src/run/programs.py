"""A plan put into effect: the compiled programs, and the data placed for them."""

import contextlib
import dataclasses
import functools
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Array

from rnnjax._src.data.examples import PADDING, Examples, Layout
from rnnjax._src.data.live_feed import live_loads
from rnnjax._src.data.order import Order
from rnnjax._src.data.pipeline import Feed, Load
from rnnjax._src.engine.sharding import REPLICATED, ROWS, SLOTS, Placement
from rnnjax._src.engine.step import Hyper, Learner, Reading, State, blank_carry
from rnnjax._src.nn.layer import Context
from rnnjax._src.nn.model import ModelCarry
from rnnjax._src.nn.network import Params
from rnnjax._src.ops.cuda_graphs import CUDA_GRAPH_OPTIONS
from rnnjax._src.run.assembly import Job, Parts
from rnnjax._src.run.plan import Plan
from rnnjax._src.tasks.task import Metrics

STATE: Any = State(REPLICATED, REPLICATED, REPLICATED, ROWS)  # type: ignore[arg-type]


class Placed(NamedTuple):
    updates: int
    arrays: dict[str, Array]
    starts: Array


class Updater(NamedTuple):
    """Runs a load's updates in one dispatch. It donates the state and does not wait."""

    program: Any
    hyper: Hyper

    def __call__(self, state: State, load: Placed) -> tuple[State, Array]:
        return self.program(state, self.hyper, load.arrays, load.starts, np.int32(load.updates))


class Programs:
    """Each program is compiled once per shape, ahead of its first call, so that compile time is counted apart."""

    def __init__(self, parts: Parts, plan: Plan) -> None:
        self.parts, self.plan = parts, plan
        self.placement = Placement(jax.local_devices(backend=plan.device)[: plan.devices])
        self.compile_s = 0.0
        self._streamed = plan.residency == "stream"
        self._data_specs = (ROWS if self._streamed else REPLICATED, SLOTS)
        self._compiled: dict[Any, Callable[..., Any]] = {}
        self._resident: dict[int, tuple[dict[str, np.ndarray], dict[str, Array]]] = {}

    def _learner(self, layout: Layout) -> Learner:
        parts, plan = self.parts, self.plan
        ctx = Context(
            dtype=parts.precision,
            platform=plan.device,
            sharded=plan.devices > 1,
            kernel=lambda layer, problem: plan.kernels[layer],
        )
        return Learner(parts.network, parts.task, parts.optimizer, layout, ctx, plan.micro_batches, self.placement.axis)

    def _program(
        self, method: str, layout: Layout, args: Any, specs: Any, out: Any, epoch: int = 1, **options: Any
    ) -> Any:
        key = (method, layout, *((leaf.shape, leaf.dtype) for leaf in jax.tree.leaves(args)))
        if key not in self._compiled:
            began = time.perf_counter()
            if self.plan.cuda_graphs:
                options["compiler_options"] = CUDA_GRAPH_OPTIONS
            learner = dataclasses.replace(self._learner(layout), epoch=epoch)
            jitted = self.placement.jit(getattr(learner, method), specs, out, **options)
            self._compiled[key] = jitted.lower(*args).compile()
            self.compile_s += time.perf_counter() - began
        return self._compiled[key]

    def _place(self, examples: Examples, load: Load) -> Placed:
        starts = self.placement.put(load.starts, SLOTS)
        if load.arrays is not None:
            return Placed(load.updates, self.placement.put(load.arrays, ROWS), starts)
        if id(examples.arrays) not in self._resident:  # holding the host's arrays keeps their id from being reused
            self._resident[id(examples.arrays)] = (examples.arrays, self.placement.put(examples.arrays))
        return Placed(load.updates, self._resident[id(examples.arrays)][1], starts)

    def blank_carry(self, examples: Examples, slots: int) -> ModelCarry:
        if not examples.layout.carried:
            return {}
        ctx = self._learner(examples.layout).ctx
        return blank_carry(self.parts.network, self.parts.task, examples.outline(slots), ctx)

    def training_carry(self, job: Job) -> ModelCarry:
        return self.blank_carry(job.dataset.splits["train"], self._training_feed(job).slots)

    def init(self, job: Job) -> State:
        args = self.placement.put((job.hyper, job.parts.network.given()))
        layout = job.dataset.splits["train"].layout
        state = self._program("init", layout, args, (REPLICATED, REPLICATED), REPLICATED)(*args)
        return state._replace(carry=self.placement.put(self.training_carry(job), ROWS))

    def capacity(self, job: Job) -> int:
        """The most updates in a dispatch, which never runs past an evaluation."""
        return min(self.plan.steps_per_dispatch, job.eval_every)

    def _training_feed(self, job: Job) -> Feed:
        plan = self.plan
        slots = plan.devices * plan.micro_batches * plan.micro_batch
        examples = job.dataset.splits["train"]
        return Feed(examples, job.batch, slots, self.capacity(job), plan.devices, self._streamed, job.order_seed)

    def training_loads(
        self, job: Job, borders: Sequence[int] | np.ndarray, rehearsal: bool = False
    ) -> contextlib.AbstractContextManager[Iterator[Placed]]:
        """A rehearsal uses up no live data."""
        feed = self._training_feed(job)
        place = functools.partial(self._place, feed.examples)
        if job.dataset.live and not rehearsal:
            return live_loads(job.dataset.live, feed, borders, place)
        return feed.loads(borders, place)

    def updater(self, job: Job, state: State) -> Updater:
        feed = self._training_feed(job)
        hyper: Hyper = self.placement.put(job.hyper)
        layout = feed.examples.layout
        _, arrays, starts = self._place(feed.examples, feed.load_of(feed.examples, np.zeros((0, feed.batch), int)))
        specs = (STATE, REPLICATED, *self._data_specs, REPLICATED)
        args, epoch = (state, hyper, arrays, starts, np.int32(1)), feed.order.steps if layout.carried else 1
        return Updater(self._program("steps", layout, args, specs, (STATE, REPLICATED), epoch, donate_argnums=0), hyper)

    def _over_batches(self, method: str, params: Params, examples: Examples, out: Any) -> tuple[list[Any], Order]:
        """Results on the host, each fetched while the next batch runs."""
        slots = self.plan.devices * self.plan.eval_batch
        feed = Feed(examples, slots, slots, shards=self.plan.devices, streamed=self._streamed)
        params, carry = self.placement.put(params), self.placement.put(self.blank_carry(examples, slots), ROWS)
        results: list[Any] = []
        specs = (REPLICATED, Reading(*self._data_specs, ROWS, REPLICATED))  # type: ignore[arg-type]
        with feed.loads(range(feed.order.steps + 1), functools.partial(self._place, examples)) as loads:
            for step, (_, arrays, starts) in enumerate(loads):
                args = (params, Reading(arrays, starts, carry, np.bool_(feed.order.starts_streams(step))))  # type: ignore[arg-type]
                result, carry = self._program(method, examples.layout, args, specs, (out, ROWS))(*args)
                results[-1:] = [*jax.device_get(results[-1:]), result]
        return jax.device_get(results), feed.order

    def score(self, params: Params, examples: Examples) -> tuple[Metrics, dict[str, Metrics]]:
        """The model's metrics, and each baseline's."""
        batches, _ = self._over_batches("score", params, examples, REPLICATED)
        model, baselines = jax.tree.map(lambda *sums: np.sum(sums, axis=0, dtype=np.float64), *batches)
        return self.parts.task.metrics(model), {name: self.parts.task.metrics(each) for name, each in baselines.items()}

    def predict(self, params: Params, examples: Examples) -> np.ndarray:
        batches, order = self._over_batches("predict", params, examples, ROWS)
        index = order.indices(np.arange(order.steps)).ravel()
        return np.concatenate(batches)[np.argsort(np.where(index == PADDING, len(index), index))[: len(examples)]]
