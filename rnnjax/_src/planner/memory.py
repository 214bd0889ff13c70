"""Fits a plan into the memory there is, with XLA's analysis of each compiled program as the judge.

A run's memory has two parts. The weights, the optimizer's state and the data are held throughout, and their size
follows from their shapes. What they leave is the room for the activations of the one program that runs at a time.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence

import jax
import numpy as np
from jaxtyping import PyTree

from rnnjax._src.base.arithmetic import ceil_div
from rnnjax._src.config.sections import ExecutionSpec, parse_bytes
from rnnjax._src.data.batching.examples import Examples
from rnnjax._src.data.batching.loader import BLOCKS_AHEAD, Loader
from rnnjax._src.ops.dispatch import KERNELS
from rnnjax._src.planner.heuristics import Heuristics
from rnnjax._src.planner.memory_report import Footprint, too_large
from rnnjax._src.planner.size_search import Sizes, SizeSearch
from rnnjax._src.runtime import distributed
from rnnjax._src.runtime.compilation import Program
from rnnjax._src.runtime.device_memory import free_bytes
from rnnjax._src.runtime.evaluation import EvalMethod, compile_eval
from rnnjax._src.runtime.inputs import eval_loader, training_loader
from rnnjax._src.runtime.job import Job
from rnnjax._src.runtime.plan import Plan
from rnnjax._src.runtime.programs import Programs, memory_use
from rnnjax._src.runtime.state import compile_init, zero_carry
from rnnjax._src.runtime.update import compile_updater

FREE_SHARE = 0.9  # the rest is for fragmentation and the libraries' own buffers
KEPT_BY_MALLOC = 32 * 2**20  # glibc keeps a smaller buffer once freed, and dispatches wander between threads

EvalPasses = Sequence[tuple[EvalMethod, Examples]]  # which program will run, and on what
_LARGEST_COMPILED_BYTES = 2**50  # XLA ends the process when a size overflows its integers


def eval_passes_of(splits: Mapping[str, Examples]) -> EvalPasses:
    """Lists the passes that score the held-out splits. One with reference texts is also decoded."""
    held_out = [examples for split, examples in splits.items() if split != "train"]
    scored: list[tuple[EvalMethod, Examples]] = [("score", examples) for examples in held_out]
    return scored + [("predict", examples) for examples in held_out if examples.references]


def memory_limit(execution: ExecutionSpec, device: jax.Device) -> int:
    """Returns the bytes that a run may use on a device: `execution.memory_limit`, or most of what is free."""
    if execution.memory_limit == "auto":
        return int(FREE_SHARE * free_bytes(device))
    return parse_bytes(execution.memory_limit)


def is_exhaustion(error: Exception) -> bool:
    """Says whether an error means that the device or the host ran out of memory."""
    if isinstance(error, MemoryError):
        return True
    return "RESOURCE_EXHAUSTED" in str(error) or "out of memory" in str(error).lower()


def memory_copies(plan: Plan) -> int:
    """Returns how many of the plan's devices share one memory limit, as the CPU devices of a process do."""
    return plan.devices // plan.processes if plan.device == "cpu" else 1


def _tree_bytes(tree: PyTree) -> int:
    return sum(math.prod(leaf.shape) * np.dtype(leaf.dtype).itemsize for leaf in jax.tree.leaves(tree))


def _streamed_bytes(loader: Loader) -> int:
    """Returns the bytes of the blocks that a loader has on each device at one time."""
    if not loader.streamed:
        return 0
    blocks = 2  # one is in use, and the next is queued or being put together
    if loader.read_ahead:
        blocks += BLOCKS_AHEAD
    return blocks * _tree_bytes(loader.abstract_block()) // loader.shards


@dataclasses.dataclass(frozen=True)
class MemoryFitter:
    """Changes a plan as little as it must to fit into `heuristics.memory`.

    Attributes:
        heuristics: the job's cost model, memory limit and config.
        programs: the model. Whatever is compiled here stays in its cache.
        eval_passes: the scoring and predicting that must fit.
        job: the training that must fit, or None for a model that is already trained.
    """

    heuristics: Heuristics
    programs: Programs
    eval_passes: EvalPasses = ()
    job: Job | None = None

    def fit(self, plan: Plan, *, prefer_chunks: bool = False) -> Plan:
        """Returns `plan` if it fits, or else the fastest that does by the cost model, with its `memory` filled in.

        Args:
            plan: where to start.
            prefer_chunks: leave the cost of recomputing out of the choice, which favours chunks of time.

        Raises:
            TooLarge: if nothing fits.
        """
        least_working = 0  # the smallest working memory there is, once a search has failed
        for candidate in self._placements(plan):
            held = self._held(candidate)
            room = self.heuristics.memory - held.total
            if room <= least_working:
                continue
            candidate, working = self._fit_programs(candidate, room, prefer_chunks)
            if working <= room:
                return candidate.but(memory=held._replace(activation_bytes=working).as_dict())
            least_working = working

        # There was never any room to search in, but the error must give a figure.
        if not least_working and held.total < _LARGEST_COMPILED_BYTES:
            if self.job is None:
                _, least_working = self._fit_evaluation(candidate, room=0)
            else:
                _, least_working = self._fit_training(self.job, candidate, room=0, prefer_chunks=False)
        smallest = held._replace(activation_bytes=least_working)
        raise too_large(smallest, self.heuristics, self.programs.bundle, training=self.job is not None)

    def _placements(self, plan: Plan) -> Iterator[Plan]:
        """Yields the plan and then other ways to hold its state and data, each smaller and slower than the last."""
        execution = self.heuristics.execution
        has_table_to_move = bool(self.programs.bundle.network.sparse) and plan.device != "cpu"
        may_change = {
            "residency": execution.residency == "auto",
            "steps_per_dispatch": execution.steps_per_dispatch == "auto",
            "embedding": execution.embedding == "auto" and has_table_to_move,
            "read_ahead": True,
        }
        savings: list[dict[str, object]] = [
            {"residency": "stream"},
            {"residency": "stream", "steps_per_dispatch": 1},
            {"embedding": "host"},
            {"residency": "stream", "steps_per_dispatch": 1, "read_ahead": False},
        ]
        yield plan
        for changes in savings:
            changed = plan.but(**{key: value for key, value in changes.items() if may_change[key]})
            if self._held(changed).total < self._held(plan).total:
                plan = changed
                yield plan

    def _held(self, plan: Plan) -> Footprint:
        """Counts what stays in memory for the whole run."""
        programs = self.programs.under(plan)
        parameters = sum(sharding.device_bytes for sharding in programs.shardings.params.values())
        optimizer = 0
        data = 0
        if plan.residency == "device":
            data += _tree_bytes(self.heuristics.data_arrays())
        if self.job is not None:
            optimizer += sum(sharding.device_bytes for sharding in programs.shardings.optimizer.values())
            data += _streamed_bytes(training_loader(programs, self.job))
        copies = memory_copies(plan)
        return Footprint(
            parameter_bytes=copies * parameters, optimizer_bytes=copies * optimizer, data_bytes=copies * data
        )

    def _fit_programs(self, plan: Plan, room: int, prefer_chunks: bool) -> tuple[Plan, int]:
        """Fits training and then evaluation. They never run at once, so the larger need is the plan's."""
        training = 0
        if self.job is not None:
            plan, training = self._fit_training(self.job, plan, room, prefer_chunks)
        if training > room:
            return plan, training
        plan, evaluation = self._fit_evaluation(plan, room)
        return plan, max(training, evaluation)

    def _fit_training(self, job: Job, plan: Plan, room: int, prefer_chunks: bool) -> tuple[Plan, int]:
        """Returns the plan with a micro-batch and a chunk that fit, or else the smallest, and the bytes they need."""
        device_rows = ceil_div(job.batch, plan.devices)  # a plan may leave some of the heuristics' devices out
        wanted = Sizes(rows=plan.micro_batch, steps=plan.time_chunk)

        def sized(sizes: Sizes) -> Plan:
            return plan.with_rows(device_rows, most=sizes.rows).but(time_chunk=sizes.steps)

        def compile_and_measure(sizes: Sizes) -> int:
            programs = self.programs.under(sized(sizes))
            update = compile_updater(programs, job)
            if sizes == wanted:  # most plans fit as they are, so the run will need these very programs
                self._start_other_compilations(programs, job)
            carry = zero_carry(programs, training_loader(programs, job))
            needed = self._working_bytes(update.program, plan) + _tree_bytes(carry) // plan.devices
            if update.touched_ids:  # with a table on the host, the program is also handed the rows that it touches
                needed += memory_use(update.program).aliased
            return needed

        def seconds(sizes: Sizes) -> float:
            chunked = sizes.steps is not None and not prefer_chunks
            return self.heuristics.cost.step_seconds(plan.device, device_rows, sized(sizes).micro_batches, chunked)

        search = SizeSearch(
            heuristics=self.heuristics,
            copies=memory_copies(plan) * plan.trials,
            rows_may_shrink=self.heuristics.execution.micro_batch == "auto",
            needed_bytes=functools.partial(self._needed_bytes, plan, compile_and_measure),
            slowness=seconds,
        )
        sizes, needed = search.fit(wanted, room)
        return sized(sizes), needed

    def _start_other_compilations(self, programs: Programs, job: Job) -> None:
        """Starts compiling the initialisation and the eval passes, so that XLA works on them beside the update."""
        compile_init(programs, job)
        for method, examples in self.eval_passes:
            compile_eval(programs, method, examples)

    def _fit_evaluation(self, plan: Plan, room: int) -> tuple[Plan, int]:
        """Returns the plan with sizes that fit every eval pass, or else the smallest, and the bytes they need."""
        if not self.eval_passes:
            return plan, 0

        def sized(sizes: Sizes) -> Plan:
            return plan.but(eval_batch=sizes.rows, eval_chunk=sizes.steps)

        def compile_and_measure(sizes: Sizes) -> int:
            programs = self.programs.under(sized(sizes))
            needs = []
            for method, examples in self.eval_passes:
                working = self._working_bytes(compile_eval(programs, method, examples), plan)
                needs.append(working + _streamed_bytes(eval_loader(programs, examples)))
            return max(needs)

        search = SizeSearch(
            heuristics=self.heuristics,
            copies=memory_copies(plan) * plan.trials,
            rows_may_shrink=True,
            needed_bytes=functools.partial(self._needed_bytes, plan, compile_and_measure),
            slowness=lambda sizes: -sizes.rows,  # nothing is computed twice here, so more rows are always faster
        )
        sizes, needed = search.fit(Sizes(rows=plan.eval_batch, steps=plan.eval_chunk), room)
        return sized(sizes), needed

    def _needed_bytes(self, plan: Plan, compile_and_measure: Callable[[Sizes], int], sizes: Sizes) -> int:
        """Returns what these sizes take of the limit. All processes get the same answer, so that they search alike.

        `compile_and_measure` compiles the programs for some sizes, and returns the bytes that they need on one device.
        """
        try:
            needed = memory_copies(plan) * compile_and_measure(sizes)
        except jax.errors.JaxRuntimeError as error:  # compiling for a GPU runs matmuls, which take memory too
            if not is_exhaustion(error):
                raise
            needed = 2 * self.heuristics.memory
        if plan.processes > 1:
            return max(distributed.exchange(needed))
        return needed

    def _working_bytes(self, program: Program, plan: Plan) -> int:
        """Returns what a running program needs: temporaries, two sets of results, and what XLA does not see."""
        use = memory_use(program)
        needed = use.temporary + 2 * (use.outputs - use.aliased)
        if plan.device == "cpu" and use.temporary < KEPT_BY_MALLOC:
            needed += 2 * use.temporary
        scratches = [
            KERNELS[plan.kernels[layer]].scratch_bytes(problem, plan.micro_batch)
            for layer, problem in self.heuristics.cost.problems.items()
        ]
        return needed + max(scratches, default=0)
