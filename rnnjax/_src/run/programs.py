"""A plan put into effect: the compiled programs, and the data placed for them."""

import contextlib
import functools
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Array

from rnnjax._src.data.examples import Examples, Layout
from rnnjax._src.data.order import steps_per_epoch
from rnnjax._src.data.pipeline import Feed, Load
from rnnjax._src.engine.sharding import REPLICATED, ROWS, SLOTS, Placement
from rnnjax._src.engine.step import Hyper, Learner, State
from rnnjax._src.nn.layer import Context
from rnnjax._src.nn.model import Params
from rnnjax._src.ops.cuda_graphs import CUDA_GRAPH_OPTIONS
from rnnjax._src.run.assembly import Job, Parts
from rnnjax._src.run.plan import Plan
from rnnjax._src.tasks.task import Metrics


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
        self, method: str, layout: Layout, args: Any, specs: Any, out: Any = REPLICATED, **options: Any
    ) -> Any:
        key = (method, layout, *(leaf.shape for leaf in jax.tree.leaves(args)))
        if key not in self._compiled:
            began = time.perf_counter()
            if self.plan.cuda_graphs:
                options["compiler_options"] = CUDA_GRAPH_OPTIONS
            jitted = self.placement.jit(getattr(self._learner(layout), method), specs, out, **options)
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

    def init(self, job: Job) -> State:
        hyper = self.placement.put(job.hyper)
        return self._program("init", job.dataset.splits["train"].layout, (hyper,), (REPLICATED,))(hyper)

    def capacity(self, job: Job) -> int:
        """The most updates in a dispatch, which never runs past an evaluation."""
        return min(self.plan.steps_per_dispatch, job.eval_every)

    def _training_feed(self, job: Job) -> Feed:
        plan = self.plan
        slots = plan.devices * plan.micro_batches * plan.micro_batch
        examples = job.dataset.splits["train"]
        return Feed(examples, job.batch, slots, self.capacity(job), plan.devices, self._streamed, job.order_seed)

    def training_loads(
        self, job: Job, borders: Sequence[int] | np.ndarray
    ) -> contextlib.AbstractContextManager[Iterator[Placed]]:
        feed = self._training_feed(job)
        return feed.loads(borders, functools.partial(self._place, feed.examples))

    def updater(self, job: Job, state: State) -> Updater:
        feed = self._training_feed(job)
        hyper: Hyper = self.placement.put(job.hyper)
        _, arrays, starts = self._place(feed.examples, feed.load(0, 1))
        specs = (REPLICATED, REPLICATED, *self._data_specs, REPLICATED)
        args = (state, hyper, arrays, starts, np.int32(1))
        return Updater(self._program("steps", feed.examples.layout, args, specs, donate_argnums=0), hyper)

    def _over_batches(self, method: str, params: Params, examples: Examples, out: Any) -> Iterator[Any]:
        """Results on the host, each fetched while the next batch runs."""
        slots = self.plan.devices * self.plan.eval_batch
        feed = Feed(examples, slots, slots, shards=self.plan.devices, streamed=self._streamed)
        params, pending = self.placement.put(params), None
        with feed.loads(
            range(steps_per_epoch(len(examples), slots) + 1), functools.partial(self._place, examples)
        ) as loads:
            for _, arrays, starts in loads:
                args = (params, arrays, starts)
                result = self._program(method, examples.layout, args, (REPLICATED, *self._data_specs), out)(*args)
                if pending is not None:
                    yield jax.device_get(pending)
                pending = result
        yield jax.device_get(pending)

    def score(self, params: Params, examples: Examples) -> tuple[Metrics, dict[str, Metrics]]:
        """The model's metrics, and each baseline's."""
        batches = list(self._over_batches("score", params, examples, REPLICATED))
        model, baselines = jax.tree.map(lambda *sums: np.sum(sums, axis=0, dtype=np.float64), *batches)
        return self.parts.task.metrics(model), {name: self.parts.task.metrics(each) for name, each in baselines.items()}

    def predict(self, params: Params, examples: Examples) -> np.ndarray:
        return np.concatenate(list(self._over_batches("predict", params, examples, ROWS)))[: len(examples)]
