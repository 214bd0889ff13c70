"""A model under a plan: its mesh, its shardings, and the programs that have been compiled for it."""

import time
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Array, PyTree

from rnnjax._src.data.batching.examples import Layout
from rnnjax._src.engine.sharding import Placement
from rnnjax._src.engine.step import Learner
from rnnjax._src.nn.context import Context, Execution
from rnnjax._src.ops.cuda.graphs import CUDA_GRAPH_OPTIONS
from rnnjax._src.runtime.compilation import (
    RECENT_COMPILATIONS,
    Compilation,
    Program,
    StartedCompilations,
    start_compiling,
)
from rnnjax._src.runtime.devices import mesh_devices
from rnnjax._src.runtime.job import ModelBundle
from rnnjax._src.runtime.plan import Plan
from rnnjax._src.runtime.shardings import StateShardings
from rnnjax._src.runtime.trial_axis import TrialAxis

# Data that stays on the devices, by the id of its host arrays. Those are held too, so that their id is not reused.
ResidentData = dict[int, tuple[dict[str, np.ndarray], dict[str, Array]]]


class MemoryUse(NamedTuple):
    """What XLA says that a compiled program needs on each device, in bytes."""

    temporary: int
    outputs: int
    aliased: int  # of the outputs, those that reuse a donated argument


def memory_use(program: Program) -> MemoryUse:
    """Reads XLA's analysis of a program."""
    analysis = program.compiled.memory_analysis()
    assert analysis is not None  # every backend that we run on has one
    return MemoryUse(
        temporary=analysis.temp_size_in_bytes,
        outputs=analysis.output_size_in_bytes,
        aliased=analysis.alias_size_in_bytes,
    )


class Programs:
    """Compiles a model's programs for the devices of a plan.

    Each program is compiled once, ahead of time and from shapes alone, so its memory is known before it runs. The
    programs themselves are defined beside their use, in `state.py`, `update.py` and `evaluation.py`.
    """

    def __init__(
        self,
        bundle: ModelBundle,
        plan: Plan,
        *,
        started: StartedCompilations | None = None,
        resident: ResidentData | None = None,
    ) -> None:
        self.bundle = bundle
        self.plan = plan
        self.trial_axis = TrialAxis(plan.trials)
        self.shardings = StateShardings(bundle, plan)
        self.placement = Placement(mesh_devices(plan.device, plan.processes)[: plan.devices], plan.fsdp)
        self.resident: ResidentData = {} if resident is None else resident
        self._started = started or StartedCompilations()

    def under(self, plan: Plan, resident: ResidentData | None = None) -> "Programs":
        """Returns the same model under another plan, with what is already compiled.

        Those that are given the same `resident` also share one copy of the data on the devices.
        """
        return Programs(self.bundle, plan, started=self._started, resident=resident)

    @property
    def compile_s(self) -> float:
        """The seconds spent on compiling so far, under this plan and those that `under` gives."""
        return self._started.seconds

    def wait_until_compiled(self) -> None:
        """Waits for every program that has been started, so that `compile_s` counts all of them."""
        for compilation in self._started.by_key.values():
            Program(compilation, self._started).wait()

    def learner(self, layout: Layout, time_chunk: int | None = None) -> Learner:
        """Returns the pure functions of the model, with the plan's kernels and shardings."""
        plan = self.plan
        execution = Execution(
            platform=plan.device,
            sharded=plan.devices > 1,
            kernel=lambda layer, problem: plan.kernels[layer],
            time_chunk=time_chunk,
        )
        return Learner(
            network=self.bundle.network,
            task=self.bundle.task,
            optimizer=self.bundle.optimizer,
            layout=layout,
            ctx=Context(dtype=self.bundle.precision, execution=execution),
            devices=self.shardings.devices,
            table=self.shardings.table,
            averages=self.bundle.averages,
        )

    def compile(
        self,
        function: Callable[..., PyTree],
        *,
        name: Hashable,
        args: tuple[PyTree, ...],
        in_specs: tuple[PyTree, ...],
        out_specs: PyTree,
        by_shard: bool = True,
        donate_first: bool = False,
    ) -> Program:
        """Starts compiling a function for arguments of these shapes, unless this or a recent run has done so.

        Args:
            function: what to compile.
            name: all that tells this function from others with the same plan and shapes.
            args: arrays or their shapes.
            in_specs: the `PartitionSpec`s of the arguments.
            out_specs: the `PartitionSpec`s of the results.
            by_shard: the function sees one device's shards, and does its own sums over devices.
            donate_first: the results may reuse the memory of the first argument.
        """
        plan = self.plan
        shapes = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype), args)
        placed_by = (plan.device, plan.devices, plan.fsdp, plan.residency, plan.embedding, plan.cuda_graphs)
        leaves, structure = jax.tree.flatten(shapes)
        key = (name, placed_by, tuple(plan.kernels.values()), tuple(leaves), structure)

        def start() -> Compilation:
            options: dict[str, Any] = {}
            if donate_first:
                options["donate_argnums"] = 0
            if plan.cuda_graphs:
                options["compiler_options"] = CUDA_GRAPH_OPTIONS
            return start_compiling(
                self.placement.jit(function, in_specs, out_specs, by_shard, **options).lower(*shapes)
            )

        if key not in self._started.by_key:
            began = time.perf_counter()
            self._started.by_key[key] = RECENT_COMPILATIONS.get_or_make(
                self.bundle.identity, (key, plan.processes), start
            )
            self._started.seconds += time.perf_counter() - began
        return Program(self._started.by_key[key], self._started)
