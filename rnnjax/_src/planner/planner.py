"""Chooses a job's plan: by heuristics, or by autotuning when the run is long enough to repay it."""

import dataclasses
import math
import statistics
import time
from pathlib import Path

import jax

from rnnjax._src.base.errors import ConfigError
from rnnjax._src.base.log import note, say
from rnnjax._src.config.sections import ExecutionSpec, MeshSpec
from rnnjax._src.ops.dispatch import KERNELS
from rnnjax._src.planner.autotune import BUDGET_SHARE, Autotuner
from rnnjax._src.planner.cache import cache_file, recall_winner, remember_winner
from rnnjax._src.planner.checks import KernelChecker
from rnnjax._src.planner.cost import trace_cost
from rnnjax._src.planner.device_count import by_device_count, candidates_on, count_by_rule, with_other_counts
from rnnjax._src.planner.heuristics import Heuristics
from rnnjax._src.planner.memory import MemoryFitter, eval_passes_of, memory_limit
from rnnjax._src.planner.memory_report import TooLarge
from rnnjax._src.runtime import distributed
from rnnjax._src.runtime.devices import find_devices, mesh_devices
from rnnjax._src.runtime.inputs import dispatch_capacity, training_blocks
from rnnjax._src.runtime.job import Job
from rnnjax._src.runtime.plan import Plan
from rnnjax._src.runtime.programs import Programs
from rnnjax._src.runtime.state import init_state
from rnnjax._src.runtime.update import compile_updater

SAMPLE_SECONDS = 0.03  # the length of a timed dispatch
SAMPLES = 3
COMPILE_GUESS_S = 1.5
FEWEST_WORTH_TIMING = 3  # autotuning starts only if its budget pays for this many candidates
LIVE_STEPS_PER_DISPATCH = 8


class Planner:
    """Chooses the device, the kernels and the sizes for a job, by heuristics or by timing the candidates.

    Args:
        job: what to train, and for how long.
        execution: the config's keys. The planner decides those that are "auto".
        devices: the devices of this process. Beside an accelerator, the planner may also try the CPU.

    Attributes:
        heuristics: the job's heuristics and cost model, on as many of those devices as it takes by rule.
    """

    def __init__(self, job: Job, execution: ExecutionSpec, devices: list[jax.Device]) -> None:
        if job.dataset.live:
            execution = _for_live_data(execution)
        self._job = job
        self._execution = execution
        self._programs: Programs | None = None

        platform = devices[0].platform
        processes = distributed.size()
        limits = [memory_limit(execution, device) for device in devices]
        if processes > 1:
            limits = [min(distributed.exchange(min(limits)))]
        on_all = Heuristics(
            execution=execution,
            cost=trace_cost(job.bundle, job.dataset.splits["train"]),
            splits=job.dataset.splits,
            batch=job.batch,
            devices=devices if processes == 1 else mesh_devices(platform, processes),
            memory=min(limits),
            processes=processes,
        )
        self._by_count = by_device_count(on_all, limits)
        self.heuristics = self._by_count[count_by_rule(self._by_count)]
        self._on_cpu: Heuristics | None = None
        own_devices = {platform: devices[0]}
        cpu = _rival_cpu(self.heuristics)
        if cpu is not None:
            own_devices["cpu"] = cpu
            self._on_cpu = dataclasses.replace(self.heuristics, devices=[cpu], memory=memory_limit(execution, cpu))
        self._checker = KernelChecker(self.heuristics_of, own_devices)

    def heuristics_of(self, plan: Plan) -> Heuristics:
        """Returns the job's heuristics on a plan's devices."""
        if self._on_cpu is not None and plan.device == "cpu":
            return self._on_cpu
        return self._by_count.get(plan.devices, self.heuristics)

    def choose(self, *, evaluates: bool = True) -> Plan:
        """Returns the plan for a new run. Unless it `evaluates`, only its training is fitted to the memory."""
        try:
            plan = self._fastest() if self.heuristics.processes == 1 else self._leaders_default()
            return self.fitted(plan.but(out_of=self._out_of(plan)), evaluates=evaluates)
        except TooLarge:
            if self.heuristics.shards == self._most_devices:
                raise
        self.heuristics = self._by_count[self._most_devices]  # each then holds less of a batch
        return self.choose(evaluates=evaluates)

    def resumed(self, stored: Plan) -> Plan:
        """Returns the stored plan if it can still run, since another would round differently, or else a new one.

        A run that has been given more devices than it had is planned anew too, so that it may use them.
        """
        has_more_devices = (self._out_of(stored) or 0) > (stored.out_of or 0)
        can_run = not has_more_devices and self._is_still_a_candidate(stored)
        if all(distributed.exchange(can_run)):
            return self.fitted(stored)
        note(f"the stored plan ({stored.label}, {stored.hardware}) cannot run here. Results will differ by rounding.")
        return self.choose()

    def for_trials(self, trials: int) -> Plan:
        """Returns the default plan for a sweep's group of that many trials. Nothing is timed."""
        plans = [plan for plan in self.heuristics.candidates() if trials == 1 or _is_vmappable(plan)]
        if not plans:
            raise ConfigError(
                f"execution.kernel: {self._execution.kernel} cannot train a group of trials. Set sweep.group_size: 1."
            )
        plan = self._checker.from_first_sound(plans)[0]
        # The trials share the room of one model's evaluation, down to the rows that they take in training.
        eval_batch = min(plan.eval_batch, max(plan.eval_batch // trials, plan.micro_batch))
        return self.fitted(plan.but(trials=trials, eval_batch=eval_batch, reason="by rule, in a sweep"))

    def programs(self, plan: Plan) -> Programs:
        """Returns the job's programs under a plan, with whatever planning has already compiled."""
        if self._programs is None:
            self._programs = Programs(self._job.bundle, plan)
        return self._programs.under(plan)

    def candidates(self) -> list[Plan]:
        """Lists the plans on the devices that the rule takes, the default first. Last is the CPU's, if it may run."""
        elsewhere = [] if self._on_cpu is None else [self._on_cpu.plan()]
        return _distinct([*self.heuristics.candidates(), *elsewhere])

    @property
    def _most_devices(self) -> int:
        return max(self._by_count)

    def _out_of(self, plan: Plan) -> int | None:
        """Returns how many devices the plan could have had, if it leaves some out that the config allows."""
        if plan.device == self.heuristics.platform and plan.devices in self._by_count.keys() - {self._most_devices}:
            return self._most_devices
        return None

    def fitted(self, plan: Plan, *, evaluates: bool = True, prefer_chunks: bool = False) -> Plan:
        """Fits a plan into its device's memory, or raises `TooLarge`."""
        fitter = MemoryFitter(
            heuristics=self.heuristics_of(plan),
            programs=self.programs(plan),
            eval_passes=eval_passes_of(self._job.dataset.splits) if evaluates else (),
            job=self._job,
        )
        return fitter.fit(plan, prefer_chunks=prefer_chunks)

    def _is_still_a_candidate(self, stored: Plan) -> bool:
        """Says whether some candidate has the hardware, the kernels and the processes of a stored plan."""
        return any(
            plan.hardware == stored.hardware and plan.kernels == stored.kernels and plan.processes == stored.processes
            for plan in candidates_on(self.heuristics_of(stored))
        )

    def _leaders_default(self) -> Plan:
        """Gives every process the default plan of the first.

        Nothing is timed, since a candidate that failed in one process would leave the others waiting.
        """
        with distributed.failing_together():
            own = self._checker.from_first_sound(self.candidates())[0]
        plan = Plan.model_validate(distributed.exchange(own.model_dump())[0])
        with distributed.failing_together():
            if plan.kernels != own.kernels:
                raise ConfigError(
                    f"process 0 would use the kernel {plan.kernel}, and this one {own.kernel}. Install the same "
                    "compilers everywhere, or set execution.kernel: scan."
                )
        return plan.but(reason="by rule, as in every run on several processes")

    def _fastest(self) -> Plan:
        """Returns the default plan for a short run. For a long one, returns the winner of a timing, new or cached."""
        candidates = self.candidates()
        plans = self._checker.from_first_sound([plan for plan in candidates if plan.device == self.heuristics.platform])
        rival = candidates[-1]  # the CPU's plan, if it may be chosen
        should_time_plans = self._repays_timing(plans)
        should_time_rival = self._repays_rival(plans[0], rival)
        if not should_time_plans and not should_time_rival:
            # The cache is not read either, so that a short run always repeats itself.
            return self._explained(plans[0], seconds={})

        plans = self._within_memory(plans)
        if should_time_plans:
            plans = _distinct(with_other_counts(plans, self._by_count, self.heuristics))
        autotuner = Autotuner(
            steps=self._job.steps,
            measure=self._measure,
            estimate_timing=self._estimate_timing,
            clock=time.perf_counter,
            untimed=len(plans) - 1,
        )
        file = self._winner_file([*plans, rival], should_time_plans)
        cached = recall_winner(file, [*plans, rival], self._job.steps)
        if cached is not None:
            return cached

        ways = len(plans) if should_time_plans else 1
        if should_time_rival:
            ways += 1
        say(f"timing up to {ways} ways to run this model...")
        best = plans[0]
        if should_time_plans:
            best = autotuner.fastest(plans)
        if should_time_rival:
            best = autotuner.faster_of(best, rival)
        best = self._explained(best, autotuner.seconds)
        if autotuner.seconds:
            remember_winner(file, best, steps=self._job.steps, timed_all=not autotuner.untimed)
        return best

    @property
    def _expected_seconds(self) -> float:
        """The estimated time of the whole run."""
        return self._job.steps * self.heuristics.step_seconds

    def _repays_timing(self, plans: list[Plan]) -> bool:
        """Says whether the run is long enough for its budget to time a few of these plans."""
        budget = BUDGET_SHARE * self._expected_seconds
        has_choice = len(plans) > 1 or len(self._by_count) > 1
        return has_choice and budget >= FEWEST_WORTH_TIMING * self._estimate_timing(plans[0])

    def _repays_rival(self, default: Plan, rival: Plan) -> bool:
        """Says whether to time another device. That is outside the budget: the time that it promises to save pays."""
        if rival.device == default.device:
            return False
        saving = self._job.steps * (self.heuristics.step_seconds - self.heuristics_of(rival).step_seconds)
        return saving > self._estimate_timing(default) + self._estimate_timing(rival)

    def _within_memory(self, plans: list[Plan]) -> list[Plan]:
        """Gives all plans the sizes of the first, if that has to shrink. Chunks of time then become a candidate."""
        first = self.fitted(plans[0], evaluates=False)
        if first.label == plans[0].label:
            return plans
        shrunk = [first]
        if not first.time_chunk:
            shrunk.append(self.fitted(plans[0], evaluates=False, prefer_chunks=True))
        sizes = first.model_dump(include={"micro_batch", "micro_batches", "time_chunk"})
        shrunk += [plan.but(**sizes) for plan in plans if plan.devices == first.devices]
        return _distinct(shrunk)

    def _winner_file(self, plans: list[Plan], should_time_plans: bool) -> Path:
        """Returns the cache's file for a timing of these plans. It depends on shapes, and not on values."""
        job = self._job
        cost = self.heuristics.cost
        return cache_file(
            "plan",
            [(plan.label, plan.hardware) for plan in plans],
            cost.problems,
            cost.flops,
            sorted((name, weight.shape) for name, weight in job.bundle.network.shapes.items()),
            job.batch,
            job.bundle.optimizer.type,
            self._execution,
            should_time_plans,
        )

    def _estimate_timing(self, plan: Plan) -> float:
        """Guesses how long `_measure` takes: a compilation, a first dispatch, and the samples."""
        return COMPILE_GUESS_S + (SAMPLES + 1) * max(self.heuristics_of(plan).step_seconds, SAMPLE_SECONDS)

    def _measure(self, plan: Plan) -> float | None:
        """Checks, fits and times a plan. Returns its seconds an update, or None if it is wrong, too large or fails."""
        fault = self._checker.fault(plan)
        if fault is None:
            updates = math.ceil(SAMPLE_SECONDS / self.heuristics_of(plan).step_seconds)
            try:
                return time_plan(self._job, self.programs(self.fitted(plan, evaluates=False)), updates)
            except TooLarge:
                return None
            except Exception as error:  # a path that is new to a device can fail in any way, and there are others
                message, _, _ = str(error).partition("\n")
                fault = f"{plan.label} fails: {type(error).__name__}: {message}"
        note(f"{fault}, so it is not used.")
        return None

    def _explained(self, best: Plan, seconds: dict[str, float]) -> Plan:
        """Adds to the chosen plan the reason for it, and the timings of all candidates."""
        step_ms = {label: round(taken * 1e3, 4) for label, taken in seconds.items()}
        if len(step_ms) > 1:
            others = {label: ms for label, ms in step_ms.items() if label != best.label}
            runner_up = min(others, key=lambda label: others[label])
            reason = f"timed: {step_ms[best.label]:.3g} ms a step, against {others[runner_up]:.3g} ms for {runner_up}"
        elif step_ms:
            reason = f"timed: {step_ms.get(best.label, math.nan):.3g} ms a step; no other way could be timed"
        elif self._execution.kernel != "auto":
            reason = "asked for in execution.kernel"
        else:
            expected = max(self._expected_seconds, 1)
            reason = f"by rule: a run of about {expected:.0f} s is too short to repay timing the alternatives"
        most = self._out_of(best)
        if most and len(step_ms) < 2:
            reason += f"; all {most} devices would gain little, by estimate (execution.mesh.data={most} takes them)"
        return best.but(reason=reason, step_ms=step_ms)


def time_plan(job: Job, programs: Programs, updates: int, samples: int = SAMPLES) -> float:
    """Returns the median seconds an update of the real program on real batches, with a state of its own.

    It times `samples` dispatches of up to that many `updates`, after one that does not count.
    """
    state = init_state(programs, job)
    update = compile_updater(programs, job)
    updates = min(updates, dispatch_capacity(programs.plan, job))
    borders = range(0, (samples + 2) * updates, updates)
    taken = []
    with training_blocks(programs, job, borders, rehearsal=True) as blocks:
        for block in blocks:
            began = time.perf_counter()
            state, _ = jax.block_until_ready(update(state, block))
            taken.append((time.perf_counter() - began) / updates)
    return statistics.median(taken[1:])


def _distinct(plans: list[Plan]) -> list[Plan]:
    """Keeps the last plan of each label, in the order in which the labels first appear."""
    return list({plan.label: plan for plan in plans}.values())


def _is_vmappable(plan: Plan) -> bool:
    return all(KERNELS[name].vmappable for name in plan.kernels.values())


def _for_live_data(execution: ExecutionSpec) -> ExecutionSpec:
    """Settles the keys that an iterator or a grain dataset leaves no choice in."""
    if execution.residency == "device":
        raise ConfigError("execution.residency: a grain dataset or an iterator is always streamed. Set it to auto.")
    updates = execution.steps_per_dispatch
    if distributed.size() > 1:
        updates = 1  # a block takes the batches that are ready, and processes could not agree on those
    elif updates == "auto":
        updates = LIVE_STEPS_PER_DISPATCH
    return execution.model_copy(update={"residency": "stream", "steps_per_dispatch": updates})


def _rival_cpu(heuristics: Heuristics) -> jax.Device | None:
    """Returns the CPU, if the run is on an accelerator and nothing in its config ties it there."""
    execution = heuristics.execution
    if heuristics.platform == "cpu" or execution.device != "auto" or execution.cuda_graphs is True:
        return None
    if execution.kernel != "auto" and not KERNELS[execution.kernel].may_move_to_cpu:
        return None
    if execution.mesh != MeshSpec() or heuristics.processes > 1:
        return None
    try:
        return find_devices("cpu")[0]
    except ConfigError:  # JAX_PLATFORMS may leave the CPU out
        return None
