"""Runs short timed experiments on a job's real programs and data. None of them touches a run."""

import contextlib
import dataclasses
import functools
import itertools
import math
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np

from rnnjax._src.base.arithmetic import ceil_div
from rnnjax._src.base.cache import cache_dir
from rnnjax._src.base.cache_size import TEMPORARY_PREFIX
from rnnjax._src.config.sections import ExecutionSpec
from rnnjax._src.planner.planner import Planner
from rnnjax._src.runtime.devices import find_devices
from rnnjax._src.runtime.evaluation import compile_eval, score
from rnnjax._src.runtime.inputs import DeviceBlock, dispatch_capacity, place_block, training_blocks, training_loader
from rnnjax._src.runtime.job import Job
from rnnjax._src.runtime.programs import Programs
from rnnjax._src.runtime.state import fetch_state, init_state
from rnnjax._src.runtime.update import compile_updater
from rnnjax._src.storage.checkpoints import CheckpointWriter
from rnnjax._src.storage.progress import Progress
from rnnjax._src.training.loop import Callback, Loop
from rnnjax._src.training.trial_state import TrialState, require_finite

SAMPLE_SECONDS = 1.0
DISPATCH_SECONDS = 0.25  # a longer one is no faster
PIPELINED_BELOW_S = 0.05  # a longer dispatch gains nothing by being queued, and would be waited for at the end
MOST_DISPATCHES = 100_000
AUTOTUNED_SECONDS = 150  # autotuning takes a twentieth of a run's time, so a longer run is planned as one this long


def median_seconds(work: Callable[[], object], seconds: float = 0.3, most: int = 200) -> float:
    """Times a function for about `seconds`, or `most` calls. The first call does not count, unless it is very long."""

    def timed() -> float:
        began = time.perf_counter()
        jax.block_until_ready(work())
        return time.perf_counter() - began

    first = timed()
    if first >= 10 * SAMPLE_SECONDS:
        return first
    taken = [timed()]
    while len(taken) < most - 1 and sum(taken) < seconds:
        taken.append(timed())
    return statistics.median(taken)


class _Rehearsal(TrialState):
    """A trial that is only timed. It never diverges, as a model that is given one batch again and again well may."""

    def advance(self, figures: np.ndarray) -> None:
        super().advance(np.nan_to_num(figures))


class _Mark(NamedTuple):
    """The time at which the losses up to a step had arrived."""

    time: float
    step: int


class _Stopwatch(Callback):
    """Notes when each dispatch's losses arrive, and stops the loop once it has a sample.

    Args:
        pipelined: whether to leave a dispatch queued, as the loop does by itself.
        drained_every: the steps after which a run would wait for the device, to validate or to save.
    """

    def __init__(self, *, pipelined: bool, drained_every: int | None) -> None:
        self._pipelined = pipelined
        self._drained_every = drained_every
        self._dispatched = 0
        self._marks: list[_Mark] = []

    def after_dispatch(self, loop: Loop) -> None:
        every = self._drained_every
        if not self._pipelined or (every and loop.step // every > self._dispatched // every):
            loop.wait()
        self._dispatched = loop.step

        marks = self._marks
        step = loop.trials[0].step
        if step > (marks[-1].step if marks else 0):
            marks.append(_Mark(time=time.perf_counter(), step=step))
            sample_s = SAMPLE_SECONDS if len(marks) > 3 else 2 * SAMPLE_SECONDS
            if marks[-1].time - marks[0].time > sample_s:
                loop.stop()

    def update_seconds(self) -> float:
        """Returns the median seconds of an update, over about eight parts of the sample after its first dispatch."""
        borders = self._marks[:: max(len(self._marks) // 8, 1)]
        return statistics.median(
            (end.time - begin.time) / (end.step - begin.step) for begin, end in itertools.pairwise(borders)
        )


class PipelineSeconds(NamedTuple):
    """The time to gather one update's input on the host, and the time to transfer it to the device."""

    gathering: float
    transfer: float


class EvaluationSeconds(NamedTuple):
    """The time of one validation, and that of scoring all held-out splits when the run ends."""

    validation: float
    final_scores: float


class CheckpointSeconds(NamedTuple):
    """How long training waits for a checkpoint, and how long it takes until its files are whole."""

    waited: float
    written: float


class Benchmark:
    """A job under its plan, ready to be timed. Each experiment has a state of its own, so only one is ever in memory.

    Args:
        job: what to time.
        execution: the config's keys.
        autotuned: choose the plan by timing, as a real run of this length would. Otherwise the heuristics choose it.
        evaluates: also fit the plan to the held-out splits.
    """

    def __init__(self, job: Job, execution: ExecutionSpec, *, autotuned: bool = False, evaluates: bool = False) -> None:
        self.job = job
        self.execution = execution
        devices = find_devices(execution.device)
        self.planner = Planner(dataclasses.replace(job, steps=1), execution, devices)
        if autotuned:
            steps = min(job.steps, math.ceil(AUTOTUNED_SECONDS / self.planner.heuristics.step_seconds))
            self.planner = Planner(dataclasses.replace(job, steps=steps), execution, devices)
        self.programs: Programs = self.planner.programs(self.planner.choose(evaluates=evaluates))
        self.plan = self.programs.plan

    @property
    def device(self) -> jax.Device:
        """The first device of the plan."""
        return self.programs.placement.devices[0]

    @property
    def updates_a_dispatch(self) -> int:
        """How many updates a dispatch of the real run has."""
        job = self.job
        return min(dispatch_capacity(self.plan, job), job.checkpoint_every or job.steps, job.steps)

    @functools.cached_property
    def _rough_seconds(self) -> float:
        """One update, timed just well enough to size the other experiments."""
        state = jax.block_until_ready(init_state(self.programs, self.job))
        update = compile_updater(self.programs, self.job)
        with training_blocks(self.programs, self.job, [0, 1], rehearsal=True) as blocks:
            block = next(blocks)
        fastest = math.inf
        for _ in range(3):
            began = time.perf_counter()
            state, _ = jax.block_until_ready(update(state, block))
            fastest = min(fastest, time.perf_counter() - began)
            if fastest > DISPATCH_SECONDS:
                break
        return fastest

    def far_slower_than(self, seconds: float) -> float | None:
        """Returns an update's rough time if it is far above `seconds`, and None if it is worth measuring in full."""
        if self._rough_seconds > max(1.6 * seconds, DISPATCH_SECONDS):
            return self._rough_seconds
        return None

    def _updates_to_time(self, most: int) -> int:
        """Returns how many updates a timed dispatch has."""
        enough = int(DISPATCH_SECONDS / self._rough_seconds)
        return max(min(most, dispatch_capacity(self.plan, self.job), enough), 1)

    def _pace(self, blocks: Iterator[DeviceBlock], updates: int, drained_every: int | None = None) -> float:
        """Returns the seconds of an update in the trainer's own loop, on blocks of that many updates."""
        endless = dataclasses.replace(self.job, steps=MOST_DISPATCHES * updates)
        stopwatch = _Stopwatch(pipelined=updates * self._rough_seconds < PIPELINED_BELOW_S, drained_every=drained_every)
        Loop(endless, self.programs, [_Rehearsal(self.job.hyper)]).run_on(blocks, [stopwatch])
        return stopwatch.update_seconds()

    def update_seconds(self, most: int | None = None) -> float:
        """Times an update with its input pipeline. The first examples of live data stand in for the rest.

        With `most`, dispatches have up to that many updates, and no validation or checkpoint holds them up.
        """
        job = self.job
        updates = self._updates_to_time(most or self.updates_a_dispatch)
        drained_every = None if most else min(job.eval_every, job.checkpoint_every or job.eval_every)
        borders = range(0, MOST_DISPATCHES * updates, updates)
        with training_blocks(self.programs, job, borders, rehearsal=True) as blocks:
            return self._pace(blocks, updates, drained_every)

    def resident_seconds(self) -> float:
        """Times an update on batches that are already on the device."""
        updates = self._updates_to_time(dispatch_capacity(self.plan, self.job))
        with training_blocks(self.programs, self.job, [0, updates], rehearsal=True) as blocks:
            return self._pace(itertools.repeat(next(blocks)), updates)

    def pipeline_seconds(self) -> PipelineSeconds:
        """Times one update's input: gathering it alone, and its transfer to the device alone."""
        loader = training_loader(self.programs, self.job)
        updates = self._updates_to_time(self.updates_a_dispatch)
        first_steps = itertools.count(0, updates)

        def gather() -> None:
            first = next(first_steps)
            loader.block(first, first + updates)

        block = loader.block(0, updates)
        gathering = median_seconds(gather, 0.2)
        transfer = median_seconds(lambda: place_block(self.programs, loader.examples, block), 0.1)
        return PipelineSeconds(gathering=gathering / updates, transfer=transfer / updates)

    def source_seconds(self) -> float:
        """Times one batch of a live source, past those that were read to set the run up."""
        job = self.job
        if job.dataset.live is None:
            return 0.0
        replayed = ceil_div(len(job.dataset.splits["train"]), job.batch)
        marks = [time.perf_counter()]
        with contextlib.closing(job.dataset.live.batches(0, job.batch)) as batches:  # type: ignore[type-var]
            for number, _ in enumerate(batches):
                if number < replayed:
                    marks.clear()
                marks.append(time.perf_counter())
                sample_s = (2 if len(marks) > 16 else 8) * SAMPLE_SECONDS
                if marks[-1] - marks[0] > sample_s or len(marks) > 2000:
                    break
        return (marks[-1] - marks[0]) / max(len(marks) - 1, 1)

    def evaluation_seconds(self) -> EvaluationSeconds:
        """Times one validation, and the scores at the end. A large split is timed on its first batches."""
        params = init_state(self.programs, self.job).params
        seconds = {"val": 0.0, "test": 0.0}
        for split in seconds.keys() & self.job.dataset.splits.keys():
            whole = self.job.dataset.splits[split]
            most = max(self.plan.devices * self.plan.eval_batch, int(3 * self.job.batch / self._rough_seconds))
            part = whole.first(most)
            taken = median_seconds(functools.partial(score, self.programs, params, part))
            seconds[split] = taken * len(whole) / len(part)
        return EvaluationSeconds(validation=seconds["val"], final_scores=sum(seconds.values()))

    def checkpoint_seconds(self) -> CheckpointSeconds:
        """Times a few checkpoints in a temporary folder. The first does not count."""
        state = init_state(self.programs, self.job)
        waits: list[float] = []
        totals: list[float] = []
        with (
            tempfile.TemporaryDirectory(prefix=TEMPORARY_PREFIX, dir=cache_dir("doctor")) as folder,
            CheckpointWriter(Path(folder), start=0) as writer,
        ):
            while len(waits) < 2 or (sum(totals) < 2 * SAMPLE_SECONDS and len(waits) < 12):
                began = time.perf_counter()
                (on_host,) = fetch_state(self.programs, self.job, state)
                require_finite(0, on_host.params, on_host.optimizer)
                best = on_host.params if "val" in self.job.dataset.splits else {}
                trial = TrialState(self.job.hyper, progress=Progress(step=len(waits) + 1), best=best)
                writer.save(trial.snapshot(on_host))
                waits.append(time.perf_counter() - began)
                writer.finish()
                totals.append(time.perf_counter() - began)
        return CheckpointSeconds(waited=statistics.median(waits[1:]), written=statistics.median(totals[1:]))

    def first_compile_seconds(self) -> float:
        """Returns the time that has gone into compiling so far. Before any experiment, that is what planning took."""
        return _seconds_until_compiled(self.programs)

    def compile_seconds(self) -> float:
        """Times the compiling of the next run, now that the cache is warm: tracing, lowering and loading."""
        programs = Programs(dataclasses.replace(self.job.bundle, identity=None), self.plan)  # as in a new process
        jax.clear_caches()
        init_state(programs, self.job)
        compile_updater(programs, self.job)
        for split, examples in self.job.dataset.splits.items():
            if split != "train":
                compile_eval(programs, "score", examples)
        return _seconds_until_compiled(programs)


def _seconds_until_compiled(programs: Programs) -> float:
    """Returns the time spent on compiling, with the programs that XLA is still working on in the background."""
    programs.wait_until_compiled()
    return programs.compile_s
