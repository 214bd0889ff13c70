"""The programs for trials of one shape, and how many trials to fuse into one of them."""

import json
import math
from collections.abc import Iterator, Mapping
from pathlib import Path

from rnnjax._src.api.predictor import Predictor
from rnnjax._src.base.arithmetic import ceil_div
from rnnjax._src.base.files import verify_checksum, with_checksum, write_json
from rnnjax._src.base.spec import Spec
from rnnjax._src.config.sections import ExecutionSpec, MeshSpec
from rnnjax._src.ops.dispatch import KERNELS
from rnnjax._src.planner.cache import cache_file, remember
from rnnjax._src.planner.cost import Cost
from rnnjax._src.planner.memory import is_exhaustion
from rnnjax._src.planner.memory_report import TooLarge
from rnnjax._src.planner.planner import SAMPLE_SECONDS, Planner, time_plan
from rnnjax._src.runtime.devices import find_devices
from rnnjax._src.runtime.job import Job
from rnnjax._src.runtime.programs import Programs, ResidentData
from rnnjax._src.storage.format import DAMAGE

MAX_WIDTH = {"cpu": 64, "gpu": 1024}
WORK_OVER_OVERHEAD = 8
HOST_SECONDS = 1e-4  # an update's share of setting a group up and evaluating it
TIMING_SHARE = 0.1  # of a shape's expected time, for trying other widths
# A trial is short, and has no checkpoints, if both its share of its group's time and that time are less than these.
SHORT_TRIAL_S = 0.25
SHORT_GROUP_S = 10.0


def likely_width(cost: Cost, platform: str, rows: int) -> int:
    """Guesses how many trials to fuse.

    Fusing shares what an update costs whatever its size, so it pays until the arithmetic dwarfs that.
    """
    overhead = cost.step_seconds(platform, 0) - cost.weights_pass_seconds(platform)
    work = cost.step_seconds(platform, rows) - overhead
    wanted = WORK_OVER_OVERHEAD * (overhead + 2 * HOST_SECONDS) / work
    if wanted < 4:
        return 1
    return min(2 ** int(math.log2(wanted)), MAX_WIDTH.get(platform, MAX_WIDTH["gpu"]))


def packing(count: int, seconds: Mapping[int, float]) -> list[int]:
    """Returns the widths of the groups that train `count` models soonest, given an update's seconds at each width."""
    best = min(seconds, key=lambda width: seconds[width] / width)
    full_groups, rest = divmod(count, best)
    last = min(seconds, key=lambda width: ceil_div(rest, width) * seconds[width])
    return [best] * full_groups + [last] * ceil_div(rest, last)


def spans_devices(execution: ExecutionSpec) -> bool:
    """Says whether each trial asks for a mesh of several devices."""
    return execution.mesh.data > 1 or execution.mesh.fsdp > 1


class WidthTimings(Spec):
    """The measurements from which a shape's widths follow, and the widths that have followed.

    A width changes the rounding. So these are kept with the sweep, for a resume, and in the cache, for a repeat.
    """

    compile_s: float  # of the first width
    update_s: dict[int, float]  # by width
    widths: list[int]

    @classmethod
    def read(cls, file: Path) -> "WidthTimings | None":
        """Returns None if the file is absent or damaged, and the widths are then timed again."""
        try:
            return cls.model_validate(verify_checksum(json.loads(file.read_text())), strict=False)
        except DAMAGE:
            return None


class CompiledGroups:
    """Compiles and times a shape at a few widths, and packs trials into groups of those.

    Args:
        job: any trial of the shape.
        execution: the config's keys, with the worker's share of the memory.
        models: how many models of this shape the worker may have at once.
        updates: how many updates it expects to do on them all.
        width: `sweep.group_size`, if that is set.
        resident: the data on the device, which all shapes share.
        timings_file: where the sweep keeps this shape's `WidthTimings`.

    Attributes:
        predictor: what the callbacks of these trials predict with, once one has been called.
    """

    def __init__(
        self,
        job: Job,
        execution: ExecutionSpec,
        *,
        models: int,
        updates: float,
        width: int | None,
        resident: ResidentData,
        timings_file: Path,
    ) -> None:
        self.job = job
        self.predictor: Predictor | None = None
        self._resident = resident
        self._timings_file = timings_file
        self._programs: dict[int, Programs] = {}
        self._seconds: dict[int, float] = {}  # of an update, by each width in use
        self._measured: dict[int, float] = {}  # the same as it was timed, also for widths that are out of use
        self._one_compile_s = 0.0  # what compiling another width is expected to take

        devices = find_devices(execution.device)
        if not spans_devices(execution):
            execution = execution.model_copy(update={"mesh": MeshSpec(data=1)})
            devices = devices[:1]
        self._planner = Planner(job, execution, devices)
        vmappable = execution.kernel == "auto" or KERNELS[execution.kernel].vmappable
        decodes = job.bundle.task.needs_decoding(job.monitor.name)  # at every validation, which takes one model
        if spans_devices(execution) or execution.embedding == "host" or not vmappable or decodes:
            width = 1
        self._width_is_fixed = width is not None

        cost = self._planner.heuristics.cost
        self._cache_file = cache_file("widths", timings_file.name, cost, job.batch, models, round(updates))
        self._choose_widths(width, models, updates)

    def _choose_widths(self, fixed_width: int | None, models: int, updates: float) -> None:
        """Takes up the widths of the sweep that is resumed, or else starts from a guess and tries others."""
        resumed = WidthTimings.read(self._timings_file)
        earlier = resumed or WidthTimings.read(self._cache_file)
        if earlier:
            self._measured = dict(earlier.update_s)
        for resumed_width in resumed.widths if resumed else ():
            self._add(resumed_width)
        if resumed and self._seconds:
            self._one_compile_s = resumed.compile_s
            return

        heuristics = self._planner.heuristics
        wanted = fixed_width or min(likely_width(heuristics.cost, heuristics.platform, self.job.batch), models)
        first = self._add_widest(wanted)
        self._one_compile_s = earlier.compile_s if earlier else self.compile_s
        if not self._width_is_fixed:
            self._try_other_widths(first, models, budget_s=TIMING_SHARE * updates * self._seconds[first] / first)
        self._store_timings()

    @property
    def compile_s(self) -> float:
        """The seconds spent on compiling this shape, at all its widths."""
        return next(iter(self._programs.values())).compile_s

    def is_short(self, width: int) -> bool:
        """Says whether trials in groups of this width are over too soon to be worth a checkpoint."""
        group_s = self.job.steps * self._seconds[width]
        return group_s / width < SHORT_TRIAL_S and group_s < SHORT_GROUP_S

    def pack(self, count: int, updates: int, width: int | None = None) -> Iterator[Programs]:
        """Yields the programs of enough groups to take `count` models through that many updates.

        `width` is that of the group in which they were interrupted, and is kept if it can still run.
        """
        if width is not None and width in self._seconds:
            widths = [width] * ceil_div(count, width)
        else:
            self._add_narrower_if_it_pays(count, updates)
            widths = packing(count, self._seconds)
        return (self._programs[each_width] for each_width in widths)

    def has_width(self, width: int) -> bool:
        """Says whether groups of this width are in use."""
        return width in self._seconds

    def retire(self, width: int) -> None:
        """Gives up groups of this width or more, which have run out of memory, for good: a resume does without them.

        It raises if no narrower group is left, and not even one of a single trial can run.
        """
        narrower = {each: seconds for each, seconds in self._seconds.items() if each < width}
        if not narrower:
            half = self._add_widest(width // 2)
            narrower = {half: self._seconds[half]}
        self._seconds = narrower
        self._store_timings()

    def alone(self) -> Programs:
        """Returns the programs of a single trial, for decoding."""
        if 1 not in self._programs:
            self._compile(1)
        return self._programs[1]

    def _compile(self, width: int) -> bool:
        """Plans and compiles groups of this width, and returns False if they do not fit."""
        try:
            plan = self._planner.for_trials(width)
        except TooLarge:
            if width == 1:
                raise
            return False
        if width > 1 and plan.embedding == "host":
            return False
        self._programs[width] = self._planner.programs(plan).under(plan, self._resident)
        return True

    def _add(self, width: int) -> bool:
        """Compiles and times groups of this width, and returns False if they do not fit."""
        try:
            if not self._compile(width):
                return False
            if width not in self._measured:
                self._measured[width] = self._time_update(self._programs[width])
        except Exception as error:
            if width == 1 or not is_exhaustion(error):
                raise
            return False
        self._seconds[width] = self._measured[width] + HOST_SECONDS
        return True

    def _add_widest(self, width: int) -> int:
        """Halves a width until groups of it fit, and returns that."""
        while not self._add(width):
            width //= 2
        return width

    def _time_update(self, programs: Programs) -> float:
        width = programs.plan.trials
        guess = self._planner.heuristics.cost.step_seconds(programs.plan.device, width * self.job.batch)
        if width == 1 and guess > 1:  # too slow to be worth timing, and fusing would not help it
            return guess
        return time_plan(self.job, programs, math.ceil(SAMPLE_SECONDS / guess), samples=2)

    def _try_other_widths(self, first: int, models: int, budget_s: float) -> None:
        """Tries narrower and then wider groups, for as long as that helps and the budget lasts."""
        for factor in (1 / 4, 4):
            width = first
            while budget_s > self._one_compile_s:
                other = min(max(int(width * factor), 1), models)
                if other == width:
                    break
                budget_s -= self._one_compile_s
                if not self._add(other) or self._seconds[other] / other > self._seconds[width] / width:
                    break
                width = other

    def _add_narrower_if_it_pays(self, count: int, updates: int) -> None:
        """Gives a few survivors narrower groups, once the padding would cost more than compiling those."""
        if self._width_is_fixed or self._planner.heuristics.platform != "cpu":
            return
        rest = count - sum(packing(count, self._seconds)[:-1])
        narrowest = min(self._seconds)
        saving_s = updates * self._seconds[narrowest] * (1 - rest / narrowest)
        if saving_s > 2 * self._one_compile_s:
            self._add(max(2 ** int(math.log2(rest)) // 2, 1))
            self._store_timings()

    def _store_timings(self) -> None:
        timings = WidthTimings(compile_s=self._one_compile_s, update_s=self._measured, widths=list(self._seconds))
        document = with_checksum(timings.model_dump(mode="json"))
        self._timings_file.parent.mkdir(exist_ok=True)
        write_json(self._timings_file, document)
        remember(self._cache_file, document)
