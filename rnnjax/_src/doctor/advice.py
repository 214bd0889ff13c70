"""Tries remedies on the real model and data, so that every piece of advice comes with a measured speed-up."""

import dataclasses
import math
import statistics
import time
from collections.abc import Callable
from typing import TypedDict

import jax
from flax import nnx

from rnnjax._src.base.errors import RnnjaxError
from rnnjax._src.base.log import held_notes, say
from rnnjax._src.config.root import Config
from rnnjax._src.config.sections import MeshSpec
from rnnjax._src.doctor.experiments import Benchmark
from rnnjax._src.doctor.remedies import Remedy, remedies
from rnnjax._src.doctor.verdict import LATENCY_SHARE, WORTH_ADVISING, Schedule, Timings, TriedRemedy, ranked_advice
from rnnjax._src.planner.heuristics import MAX_STEPS_PER_DISPATCH
from rnnjax._src.planner.memory import is_exhaustion
from rnnjax._src.planner.planner import Planner, time_plan
from rnnjax._src.runtime.job import Job
from rnnjax._src.tasks.task import Objective
from rnnjax._src.training.job import build_job

FEWEST_TRIED = 3
GROUP_TRIALS = 16
_GROUP_SAMPLE_S = 0.1
_LONGEST_GROUPED_UPDATE_S = 0.05

_WORTH_CONFIRMING = 1.05  # a smaller speed-up is not measured again
_LONGEST_CONFIRMED_UPDATE_S = 3
_LONGEST_REPEATED_UPDATE_S = 0.5


class RemedyTester:
    """Measures how much faster a run gets with each remedy.

    Args:
        benchmark: the run as it is configured.
        config: its config.
        config_with: reads that config again with more overrides.
        module: the user's own model, if there is one.
        objective: the user's own objective, if Python passed one.
    """

    def __init__(
        self,
        benchmark: Benchmark,
        *,
        config: Config,
        config_with: Callable[[list[str]], Config],
        module: nnx.Module | None,
        objective: Objective | None = None,
    ) -> None:
        self._benchmark = benchmark
        self._config = config
        self._config_with = config_with
        self._module = module
        self._objective = objective
        self._best_speedup = 1.0

    def try_remedies(self, timings: Timings, deadline: float) -> tuple[list[TriedRemedy], list[str]]:
        """Returns the remedies that were measured, and the descriptions of those for which no time was left.

        On a slow machine the measurements may use up the time, so it goes on past the deadline until one remedy
        helps or `FEWEST_TRIED` have not.
        """
        tried: list[TriedRemedy] = []
        untried = []
        for remedy in remedies(self._config, self._benchmark, timings):
            has_enough = len(tried) >= FEWEST_TRIED or bool(ranked_advice(tried, timings))
            if has_enough and time.monotonic() + 4 * timings.update > deadline:
                untried.append(remedy.about)
                continue
            say(f"trying: {remedy.about}...")
            speedup = self._speedup_if_it_runs(remedy, timings)
            if speedup is not None:
                tried.append(
                    TriedRemedy(
                        about=remedy.about,
                        overrides=remedy.overrides,
                        changes_results=remedy.changes_results,
                        speedup=round(speedup, 2),
                    )
                )
        return tried, untried

    def _speedup_if_it_runs(self, remedy: Remedy, timings: Timings) -> float | None:
        """Measures a remedy's speed-up, or returns None if it does not suit this model or runs out of memory."""
        try:
            with held_notes():
                return self._speedup(remedy, timings)
        except RnnjaxError:
            return None
        except jax.errors.JaxRuntimeError as error:
            if is_exhaustion(error):
                return None
            raise

    def _speedup(self, remedy: Remedy, before: Timings) -> float:
        """Measures the speed-up of training, evaluation and checkpoints together. A promising one is timed again."""
        config = self._config_with(remedy.overrides)
        dataset = self._benchmark.job.dataset
        # The speed does not depend on the weights' values, so a warm start's are not loaded.
        job = build_job(config, dataset, self._module, self._objective, inherits=False, has_callbacks=True)
        changed = Benchmark(job, config.execution)
        batch_ratio = job.batch / self._benchmark.job.batch
        update = changed.far_slower_than(batch_ratio * before.paced) or changed.update_seconds()
        source = before.source * batch_ratio
        after = dataclasses.replace(before, schedule=Schedule.of(job), update=update, source=source)

        speedup = before.running / after.running
        if speedup < _WORTH_CONFIRMING:
            return speedup
        if before.update < _LONGEST_CONFIRMED_UPDATE_S:
            may_be_top_advice = speedup >= self._best_speedup
            rounds = 3 if may_be_top_advice and before.update < _LONGEST_REPEATED_UPDATE_S else 1
            same_programs = self._has_same_programs(config, job)
            speedup = statistics.median(
                self._side_by_side(changed, before, after, same_programs) for _ in range(rounds)
            )
        self._best_speedup = max(self._best_speedup, speedup)
        return speedup

    def _has_same_programs(self, config: Config, job: Job) -> bool:
        """Says whether a changed config compiles to what the run has, as one with other intervals does."""
        original = self._benchmark.job
        return (
            config.model == self._config.model
            and config.execution == self._config.execution
            and job.batch == original.batch
            and job.bundle.precision == original.bundle.precision
        )

    def _side_by_side(self, changed: Benchmark, before: Timings, after: Timings, same_programs: bool) -> float:
        """Times the run without and with a remedy, one right after the other, since a machine's speed drifts."""
        old = dataclasses.replace(before, update=self._benchmark.update_seconds())
        new = dataclasses.replace(after, update=changed.update_seconds())
        if before.totals()["evaluation"] > 0.05 * min(after.running, before.running):
            old = dataclasses.replace(old, evaluation=self._benchmark.evaluation_seconds().validation)
            validation = old.evaluation if same_programs else changed.evaluation_seconds().validation
            new = dataclasses.replace(new, evaluation=validation)
        return old.running / new.running


class SweepGain(TypedDict):
    """The overrides that train many seeds as one group, and the speed-up of each run, as --json prints them."""

    overrides: list[str]
    speedup: float
    changes_results: bool


def as_sweep(benchmark: Benchmark, timings: Timings) -> SweepGain | None:
    """Measures what a small model gains when many seeds train as one group of a sweep. None if that is too little.

    It is kept apart from the advice, since it speeds up many runs and not this one.
    """
    if timings.latency_share < LATENCY_SHARE or timings.resident > _LONGEST_GROUPED_UPDATE_S:
        return None
    if benchmark.job.dataset.live or benchmark.plan.fsdp > 1 or benchmark.plan.embedding == "host":
        return None

    job = dataclasses.replace(benchmark.job, eval_every=MAX_STEPS_PER_DISPATCH)
    on_one_device = benchmark.execution.model_copy(update={"mesh": MeshSpec(data=1), "steps_per_dispatch": "auto"})
    try:
        planner = Planner(job, on_one_device, [benchmark.device])
        programs = planner.programs(planner.for_trials(GROUP_TRIALS))
        group_seconds = time_plan(job, programs, math.ceil(_GROUP_SAMPLE_S / GROUP_TRIALS / timings.resident))
    except RnnjaxError:
        return None
    speedup = round(GROUP_TRIALS * timings.long_dispatches / group_seconds, 2)
    if speedup < WORTH_ADVISING:
        return None
    overrides = [f"sweep.space.seed={{int: [0, {GROUP_TRIALS - 1}]}}", "sweep.sampler=grid"]
    return SweepGain(overrides=overrides, speedup=speedup, changes_results=True)
