"""Trains a cohort, the trials that a worker has claimed together: rung by rung, in fused groups of one shape."""

import collections
import dataclasses
import hashlib
import itertools
import math
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

from rnnjax._src.api.events import CallbackObserver, TrialCallbacks
from rnnjax._src.api.predictor import Predictor
from rnnjax._src.base.arithmetic import ceil_div
from rnnjax._src.config.root import Config
from rnnjax._src.runtime.devices import describe, find_devices
from rnnjax._src.runtime.evaluation import held_out_scores
from rnnjax._src.runtime.job import Job
from rnnjax._src.runtime.programs import Programs, ResidentData
from rnnjax._src.sweep.checkpoints import CheckpointFolder, TrialCheckpoints, TrialFile
from rnnjax._src.sweep.clock import Clock
from rnnjax._src.sweep.compiled_groups import CompiledGroups
from rnnjax._src.sweep.endings import Endings
from rnnjax._src.sweep.group import train_group
from rnnjax._src.sweep.space import Space
from rnnjax._src.sweep.study import Study
from rnnjax._src.sweep.trial import Failure, Trial
from rnnjax._src.training.callbacks.signals import StopOnSignal, StopRequest
from rnnjax._src.training.job import hyper_of, rates_of
from rnnjax._src.training.loop import Callback, Loop
from rnnjax._src.training.tracking import Trackers
from rnnjax._src.training.trial_state import TrialState

KEPT_SHAPES = 24
PATIENCE_REPACKS = 8  # how often in a run the places of trials that stopped early are given to others

Member = tuple[Trial, TrialState]  # a model in a group, and the trial that it is a repeat of


@dataclasses.dataclass(frozen=True, kw_only=True)
class WorkerConfig:
    """All that a worker is told of its sweep."""

    space: Space
    folder: Path
    study_name: str
    platform: str
    workers: int
    memory_share: int | None  # where workers share a device and no limit is set

    @property
    def journal(self) -> Path:
        """The file that holds the study, unless a database does."""
        return self.folder / "journal.log"


class Stopped(Exception):
    """A signal has ended the cohort's training, and its trials are saved."""


class _Notify(Callback):
    """Calls a function after each dispatch, so that the sweep can draw its leaderboard while it also trains."""

    def __init__(self, function: Callable[[], None]) -> None:
        self._function = function

    def after_dispatch(self, loop: Loop) -> None:
        self._function()


class CohortTrainer:
    """Trains one cohort after another, and keeps the compiled shapes between them.

    Attributes:
        trackers: the services to which ended trials are sent. Its context must be left once training is over.
    """

    def __init__(
        self, config: WorkerConfig, study: Study, clock: Clock, stop: StopRequest, on_dispatch: Callable[[], None]
    ) -> None:
        self._config = config
        self._space = config.space
        self._spec = study.spec
        self._study = study
        self._clock = clock
        self._stop = stop
        self._notify = _Notify(on_dispatch)
        self._needs_decoding = config.space.needs_decoding
        self._training_metric = "loss" if self._needs_decoding else self._spec.metric
        self._folder = CheckpointFolder(config.folder)
        self._checkpoints = TrialCheckpoints()
        self._endings = Endings(
            study, config.folder / "trials", self._checkpoints, self._training_metric, self._send_to_trackers
        )
        self.trackers = Trackers()
        self._shapes: dict[str, CompiledGroups | Failure] = {}  # the last used comes last
        self._resident: ResidentData = {}

    @property
    def share_trained(self) -> float:
        """The share of its steps that an average trial trains before it is pruned or complete."""
        rungs = itertools.pairwise([0, *self._spec.shares()])
        return sum((end - begin) / self._spec.reduction**number for number, (begin, end) in enumerate(rungs))

    def train(self, trials: list[Trial]) -> None:
        """Trains until each trial is told to the study, or raises `Stopped`. It empties `trials`.

        No list here keeps a trial that has ended, so that its arrays are freed once it is told.
        """
        cohort_size = len(trials)
        by_shape: dict[str, list[Trial]] = collections.defaultdict(list)
        for trial in trials:
            shape = self._space.shape_of(trial.config)
            by_shape[f"{shape}, alone" if trial.claim.alone else shape].append(trial)
        trials.clear()

        for previous_share, share in itertools.pairwise([0, *self._spec.shares()]):
            for key, alike in by_shape.items():
                if alike:
                    groups = self._compiled(key, alike, len(alike) / cohort_size)
                    self._train_to_rung(groups, alike, previous_share, share)
            if share < 1:
                self._prune(list(by_shape.values()), share)
            self._endings.tell()

    def _compiled(self, key: str, trials: list[Trial], share_of_cohort: float) -> CompiledGroups | Failure:
        """Returns the programs of these trials' shape, or the reason why it has none."""
        self._stop_if_asked()
        groups = self._shapes.pop(key, None)
        if groups is None:
            try:
                with self._clock.counting("compile"):
                    groups = self._compile(key, trials, share_of_cohort)
            except Exception as error:
                groups = Failure.of(error)
        self._shapes[key] = groups
        if len(self._shapes) > KEPT_SHAPES:
            del self._shapes[next(iter(self._shapes))]
        return groups

    def _compile(self, key: str, trials: list[Trial], share_of_cohort: float) -> CompiledGroups:
        spec = self._spec
        config = trials[0].config
        execution = config.execution
        if self._config.memory_share and execution.memory_limit == "auto":
            execution = execution.model_copy(update={"memory_limit": self._config.memory_share})
        if self._space.varies_data:
            self._resident = {}
        job = self._space.job(config)
        models_in_sweep = share_of_cohort * spec.count * spec.seeds / self._config.workers
        timed_under = (key, spec.group_size, spec.count, describe(find_devices(execution.device)[:1]))
        digest = hashlib.sha256(repr(timed_under).encode()).hexdigest()[:16]
        return CompiledGroups(
            job,
            execution,
            models=len(trials) * spec.seeds,
            updates=models_in_sweep * job.steps * self.share_trained,
            width=1 if trials[0].claim.alone else spec.group_size,
            resident=self._resident,
            timings_file=self._folder.path / f"widths-{digest}.json",
        )

    def _train_to_rung(
        self, groups: CompiledGroups | Failure, trials: list[Trial], previous_share: float, share: float
    ) -> None:
        """Trains trials of one shape up to that share of their steps, and takes those that end out of `trials`."""
        if isinstance(groups, Failure):
            for trial in trials:
                trial.error = groups
                self._endings.add(trial, "failed")
            trials.clear()
            return

        job = groups.job
        for trial in trials:
            if trial.job is None:
                self._start(trial, groups)
        self._take_ended(groups, trials, list(trials))  # a checkpoint may be of a trial's last step
        start = _rung_step(job, previous_share) if previous_share else 0
        for begin, end in _stretches(job, start, _rung_step(job, share)):
            self._train_stretch(groups, trials, begin, end)

    def _train_stretch(self, groups: CompiledGroups, trials: list[Trial], begin: int, end: int) -> None:
        """Takes every model to the step `end`. After a group has run out of memory, the rest are packed anew."""
        for programs, members in self._packed(groups, trials, begin, end):
            self._train_members(groups, programs, members, end)
            self._take_ended(groups, trials, [trial for trial, _ in members])
            self._stop_if_asked()
            if not groups.has_width(programs.plan.trials):
                self._train_stretch(groups, trials, begin, end)
                return

    def _start(self, trial: Trial, groups: CompiledGroups) -> None:
        """Gives a trial a model for each seed: that of its checkpoint, or a new one."""
        job = groups.job
        rates = rates_of(trial.config, job.dataset.schema) if job.hyper.dropout else {}
        hyper = hyper_of(trial.config, job.steps, {site: rates.get(site, 0) for site in job.hyper.dropout})
        trial.job = job
        trial.compile_s = groups.compile_s
        for number in range(self._spec.seeds):
            config = _under_seed(trial.config, number)
            seeded = hyper._replace(seed=np.uint32(config.seed))
            trial.callbacks.append(TrialCallbacks(config, self._space.callbacks))
            repeat = None
            if trial.claim.reclaimed:
                file = self._file(trial, number)
                repeat = file.read(seeded)
                if repeat:
                    self._checkpoints.track(repeat, file)
            trial.repeats.append(repeat or TrialState(seeded))

    def _file(self, trial: Trial, number: int) -> TrialFile:
        owner = {"study": self._config.study_name, "params": trial.claim.params}
        return self._folder.file(trial.claim.id, number, owner)

    def _packed(
        self, groups: CompiledGroups, trials: list[Trial], begin: int, end: int
    ) -> Iterator[tuple[Programs, list[Member]]]:
        """Yields the groups that take every model to the step `end`.

        A group shares its batches, so its models must be at one step. That is `begin`, except after an interruption.
        """
        waiting: dict[tuple[int, int | None], collections.deque[Member]] = collections.defaultdict(collections.deque)
        for trial in trials:
            for repeat in trial.repeats:
                if repeat.training(groups.job) and repeat.step < end:
                    interrupted_width = repeat.plan.trials if repeat.plan and repeat.step != begin else None
                    waiting[repeat.step, interrupted_width].append((trial, repeat))

        for (step, width), members in waiting.items():
            with self._clock.counting("compile"):
                packed = groups.pack(len(members), end - step, width)
            for programs in packed:
                size = min(programs.plan.trials, len(members))
                yield programs, [members.popleft() for _ in range(size)]

    def _train_members(self, groups: CompiledGroups, programs: Programs, members: list[Member], until: int) -> None:
        """Trains one group. An error fails its trials and no others, unless a narrower group may still have room."""
        callbacks: list[Callback] = [self._notify, StopOnSignal(self._stop)]
        if not groups.is_short(programs.plan.trials):
            callbacks.insert(0, self._checkpoints)
            for trial, repeat in members:
                self._checkpoints.track(repeat, self._file(trial, trial.repeats.index(repeat)))
        repeats = [repeat for _, repeat in members]
        before = [repeat.copy() for repeat in repeats] if programs.plan.trials > 1 else []
        compiled_before = groups.compile_s
        try:
            seconds = train_group(repeats, groups.job, programs, until, callbacks, _observer(groups, members))
        except Exception as error:
            failure = Failure.of(error)
        else:
            self._clock.seconds["compile"] += groups.compile_s - compiled_before
            self._clock.seconds["train"] += seconds["train"]
            self._clock.seconds["evaluation"] += seconds["evaluation"]
            for trial, _ in members:
                trial.compile_s = groups.compile_s
            return

        # This is outside the handler, whose error keeps the group's arrays on the device.
        if failure.out_of_memory and before:
            for (trial, repeat), earlier in zip(members, before, strict=True):
                repeat.rewind(earlier)
                trial.regrouped = True
            try:
                with self._clock.counting("compile"):
                    groups.retire(programs.plan.trials)
                return
            except Exception as error:
                failure = Failure.of(error)
        for trial, _ in members:
            trial.error = trial.error or failure

    def _take_ended(self, groups: CompiledGroups, trials: list[Trial], candidates: list[Trial]) -> None:
        """Moves those of the candidates that are complete or have failed from `trials` to the endings."""
        for trial in dict.fromkeys(candidates):
            if trial.training or trial not in trials:
                continue
            trials.remove(trial)
            trial.require_score(self._training_metric)
            if self._needs_decoding and not trial.failure:
                with self._clock.counting("evaluation"):
                    trial.decoded = [self._decoded_value(groups, repeat) for repeat in trial.repeats]
            self._endings.add(trial, "failed" if trial.failure else "complete")
        self._endings.tell_if_due()

    def _decoded_value(self, groups: CompiledGroups, repeat: TrialState) -> float:
        assert repeat.parked
        params = repeat.snapshot(repeat.parked).chosen
        scores = held_out_scores(groups.alone(), params, {"val": groups.job.dataset.splits["val"]})
        return scores["val"][self._spec.metric]

    def _prune(self, by_shape: list[list[Trial]], share: float) -> None:
        """Ends the trials that are not among the best at this rung, and takes them out of their lists."""
        # Trials that need decoding are pruned by their loss, of which less must win whatever the study's direction.
        sign = self._study.sign if self._needs_decoding else 1
        judged = [trial for alike in by_shape for trial in alike if not _is_past_rung(trial, share)]
        if not judged:
            return
        for trial in judged:
            trial.require_score(self._training_metric)
        values = [
            (trial.claim, sign * math.fsum(trial.values(self._training_metric)) / len(trial.repeats))
            for trial in judged
            if not trial.failure
        ]
        survivors = self._study.survivors(values, share) if values else set()
        pruned = [trial for trial in judged if trial.claim.id not in survivors]
        for trial in pruned:
            self._endings.add(trial, "failed" if trial.failure else "pruned")
        gone = set(pruned)
        for alike in by_shape:
            alike[:] = [trial for trial in alike if trial not in gone]

    def _send_to_trackers(self, trial: Trial) -> None:
        """Logs each repeat of an ended trial as a run of its own."""
        if not trial.config.train.log_to:
            return
        for number, repeat in enumerate(trial.repeats):
            config = _under_seed(trial.config, number)
            name = f"{self._config.folder.name}/{trial.claim.id}"
            if len(trial.repeats) > 1:
                name += f", seed {config.seed}"
            summary = repeat.progress.summary() if repeat.records else {"steps": repeat.step}
            for log in self.trackers.start(name, config, repeat.records, earlier_ids={}):
                log.finish(summary, failed=trial.failure is not None)

    def _stop_if_asked(self) -> None:
        """After a signal, saves all that would otherwise be lost, and raises `Stopped`."""
        if self._stop.signal is not None:
            self._endings.tell()
            self._checkpoints.save_parked()
            raise Stopped


def _under_seed(config: Config, repeat: int) -> Config:
    """Returns the config of one of a trial's repeats."""
    return config.model_copy(update={"seed": (config.seed + repeat) % 2**32}) if repeat else config


def _observer(groups: CompiledGroups, members: list[Member]) -> CallbackObserver | None:
    """Returns what calls the callbacks of a group's trials, if they have any."""
    callbacks = {repeat: trial.callbacks[trial.repeats.index(repeat)] for trial, repeat in members}
    if not any(callbacks.values()):
        return None
    if groups.predictor is None:
        first_trial, _ = members[0]
        groups.predictor = Predictor(first_trial.config, groups.job.bundle)
    return CallbackObserver(callbacks, groups.predictor, in_sweep=True)


def _rung_step(job: Job, share: float) -> int:
    return max(round(share * job.steps), 1)


def _is_past_rung(trial: Trial, share: float) -> bool:
    """Says whether a trial was promoted from this rung before the sweep was interrupted."""
    assert trial.job
    rung = _rung_step(trial.job, share)
    return any(repeat.step > rung for repeat in trial.repeats)


def _stretches(job: Job, start: int, stop: int) -> Iterator[tuple[int, int]]:
    """Cuts the way to a rung into stretches, between which the trials are packed anew."""
    borders = []
    if job.patience:
        validations = ceil_div(job.steps, job.eval_every)
        stride = job.eval_every * ceil_div(validations, PATIENCE_REPACKS)
        borders = [border for border in range(stride, stop, stride) if border > start]
    return itertools.pairwise([start, *borders, stop])
