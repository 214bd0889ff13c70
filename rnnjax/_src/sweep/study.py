"""The study as workers share it: who has which trial, and what came of it. Workers talk through nothing else."""

import contextlib
import math
import os
import socket
import statistics
import time
import uuid
from collections.abc import Sequence
from typing import Any, NamedTuple, TypedDict

import optuna
import psutil
from optuna.exceptions import UpdateFinishedTrialError
from optuna.trial import FrozenTrial, TrialState

from rnnjax._src.config.sweep import SweepSpec
from rnnjax._src.sweep.search import Search
from rnnjax._src.sweep.storage import Store

SILENT_SECONDS = 90  # after this long, a worker on another machine counts as dead
STATES = {"complete": TrialState.COMPLETE, "pruned": TrialState.PRUNED, "failed": TrialState.FAIL}
_STATE_NAMES = {state: name for name, state in STATES.items()}
# Optuna cannot reopen a finished trial. So one that has run out of memory stays running there, with this attribute.
_OUT_OF_MEMORY = "out_of_memory"

TrialResult = dict[str, Any]  # an entry of the summary's "trials": "id", "state", "params", "value" and more


class Claim(NamedTuple):
    """A trial that this worker has taken."""

    handle: optuna.Trial
    id: int
    params: dict[str, Any]
    reclaimed: bool  # from a worker that has died or stopped, so it may have a checkpoint
    alone: bool = False  # it has run out of memory before, so it shares no group


class Ending(NamedTuple):
    """How a trial ended: one of `STATES`, what `Trial.result` gives, and whether it failed for lack of memory."""

    claim: Claim
    state: str
    result: TrialResult
    out_of_memory: bool = False


class WorkerRecord(TypedDict):
    """What a worker tells the study of itself."""

    host: str
    pid: int
    born: float  # when its process started, since a pid may be used again
    seen: float
    ended: bool
    seconds: dict[str, float]  # as `Clock.account` gives them


def _is_alive(worker: WorkerRecord) -> bool:
    if worker["ended"]:
        return False
    if worker["host"] != socket.gethostname():
        return time.time() - worker["seen"] < SILENT_SECONDS
    try:
        process = psutil.Process(worker["pid"])
        return abs(process.create_time() - worker["born"]) < 2 and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False


def _state_of(trial: FrozenTrial) -> str | None:
    """Returns one of `STATES`, or None for a trial that has not ended."""
    if not trial.state.is_finished() and trial.user_attrs.get(_OUT_OF_MEMORY):
        return "failed"
    return _STATE_NAMES.get(trial.state)


class Study:
    """One worker's view of a sweep's Optuna study.

    Attributes:
        spec: the config's `sweep` section.
        store: where the study is kept.
        sign: 1 if a lower value is better, and -1 if a higher one is.
        count: how many trials the sweep has in all.
    """

    def __init__(self, spec: SweepSpec, store: Store, name: str, sign: int) -> None:
        self.spec = spec
        self.store = store
        self.sign = sign
        self.count = spec.count
        self._search = Search(spec)
        self._worker_id = f"worker {uuid.uuid4().hex[:12]}"
        with store.together():
            self.optuna_study = optuna.create_study(
                storage=store.storage,
                study_name=name,
                direction="minimize" if self.sign > 0 else "maximize",
                load_if_exists=True,
            )

    def _trials(self) -> list[FrozenTrial]:
        # Machines that ask at the same moment may leave a few past the count, which nobody runs.
        return self.optuna_study.get_trials(deepcopy=False)[: self.count]

    def workers(self) -> dict[str, WorkerRecord]:
        """Returns every worker that has ever signed in, by its id."""
        return {key: value for key, value in self.optuna_study.user_attrs.items() if key.startswith("worker ")}

    def sign_in(self, seconds: dict[str, float], ended: bool = False) -> None:
        """Records that this worker lives, or that it has ended, and where its time has gone."""
        record = WorkerRecord(
            host=socket.gethostname(),
            pid=os.getpid(),
            born=psutil.Process().create_time(),
            seen=time.time(),
            ended=ended,
            seconds=dict(seconds),
        )
        self.optuna_study.set_user_attr(self._worker_id, record)

    def _orphans(self, trials: list[FrozenTrial]) -> list[FrozenTrial]:
        """Returns the unfinished trials that no living worker has."""
        alive = {worker_id for worker_id, worker in self.workers().items() if _is_alive(worker)}
        unfinished = [trial for trial in trials if _state_of(trial) is None]
        return [trial for trial in unfinished if trial.user_attrs.get("worker") not in alive]

    def has_work(self) -> bool:
        """Says whether there is a trial to claim."""
        trials = self._trials()
        return len(trials) < self.count or bool(self._orphans(trials))

    def claim(self, most: int) -> list[Claim]:
        """Takes up to `most` trials: those that one dead worker has left, or else new ones.

        The two kinds are not mixed, so that a resumed cohort is compared and packed as the interrupted one was.
        """
        with self.store.together():
            return self._claim_orphans(most) or self._claim_new(most)

    def _claim_orphans(self, most: int) -> list[Claim]:
        orphans = self._orphans(self._trials())
        if not orphans:
            return []
        dead_worker = orphans[0].user_attrs.get("worker")
        cohort = [trial for trial in orphans if trial.user_attrs.get("worker") == dead_worker]
        claims = []
        for trial in cohort[:most]:
            with contextlib.suppress(UpdateFinishedTrialError):
                claims.append(self._taken(optuna.Trial(self.optuna_study, trial._trial_id), reclaimed=True))
        if self.spec.storage:  # a database has no lock: of two that take one, the later keeps it
            time.sleep(1)
            trials = self._trials()
            claims = [claim for claim in claims if trials[claim.id].user_attrs["worker"] == self._worker_id]
        return claims

    def _claim_new(self, most: int) -> list[Claim]:
        claims = []
        for _ in range(min(most, self.count - len(self._trials()))):
            handle = self.optuna_study.ask()
            if handle.number >= self.count:
                break
            claims.append(self._taken(handle, reclaimed=False))
        return claims

    def _taken(self, handle: optuna.Trial, *, reclaimed: bool) -> Claim:
        handle.set_user_attr("worker", self._worker_id)
        self.optuna_study.sampler = self._search.sampler(handle.number)
        params = self._search.suggested(handle)
        alone = reclaimed and _OUT_OF_MEMORY in handle.user_attrs
        return Claim(handle=handle, id=handle.number, params=params, reclaimed=reclaimed, alone=alone)

    def survivors(self, scored: Sequence[tuple[Claim, float]], share: float) -> set[int]:
        """Records values at a rung, and returns the ids of the best of all that have reached it, on any worker."""
        rung = round(10**6 * share)  # Optuna wants a whole number, and trials may differ in their steps
        with self.store.together():
            for claim, value in scored:
                with contextlib.suppress(UpdateFinishedTrialError):
                    self.store.storage.set_trial_intermediate_value(claim.handle._trial_id, rung, value)
            reached = [trial for trial in self._trials() if rung in trial.intermediate_values]
        reached.sort(key=lambda trial: self.sign * trial.intermediate_values[rung])
        promoted = math.ceil(len(reached) / self.spec.reduction)
        return {trial.number for trial in reached[:promoted]}

    def tell(self, endings: Sequence[Ending]) -> None:
        """Records how trials ended. One that another machine has ended meanwhile keeps that result."""
        with self.store.together():
            for claim, state, result, out_of_memory in endings:
                with contextlib.suppress(UpdateFinishedTrialError):
                    claim.handle.set_user_attr("result", result)
                    if out_of_memory:
                        claim.handle.set_user_attr(_OUT_OF_MEMORY, True)
                        continue
                    value = result["value"] if state == "complete" else None
                    self.optuna_study.tell(claim.handle, value, STATES[state], skip_if_finished=True)

    def out_of_memory(self) -> list[FrozenTrial]:
        """Returns the trials that have failed for lack of memory."""
        return [trial for trial in self._trials() if _state_of(trial) and not trial.state.is_finished()]

    def reopen_out_of_memory(self) -> int:
        """Lets workers claim the trials again that failed for lack of memory, and returns how many there are."""
        with self.store.together():
            failed = self.out_of_memory()
            for trial in failed:
                with contextlib.suppress(UpdateFinishedTrialError):
                    self.store.storage.set_trial_user_attr(trial._trial_id, "worker", None)
                    self.store.storage.set_trial_user_attr(trial._trial_id, _OUT_OF_MEMORY, False)
        return len(failed)

    def leaders(self, untold: Sequence[tuple[int, float]] = ()) -> list[int]:
        """Returns the ids of the complete trials, best first. `untold` adds the ids and values of more."""
        values = {trial.number: trial.values[0] for trial in self._trials() if trial.state == TrialState.COMPLETE}
        values |= dict(untold)

        def order(number: int) -> tuple[bool, float, int]:
            of_folds = [values[other] for other in self._folds_of(number) if other in values]
            return len(of_folds) < self.spec.folds, self.sign * statistics.fmean(of_folds), number

        return sorted(values, key=order)

    def worth_keeping(self, untold: Sequence[tuple[int, float]] = ()) -> list[int]:
        """Returns the ids of the best `sweep.keep` trials, and of those whose rank waits for their other folds."""
        leaders = self.leaders(untold)
        kept = leaders[: self.spec.keep]
        if self.spec.folds == 1 or not kept:
            return kept
        ended = {number for number, state in enumerate(self.states()) if state} | set(leaders)
        return kept + [number for number in leaders if not ended.issuperset(self._folds_of(number))]

    def _folds_of(self, number: int) -> range:
        """Returns the ids of the trials that differ from this one at most in their fold."""
        first = number - number % self.spec.folds
        return range(first, first + self.spec.folds)

    def states(self) -> list[str | None]:
        """Returns each trial's state by its id, with None for one that has not ended."""
        return [_state_of(trial) for trial in self._trials()]

    def results(self, ids: Sequence[int] | None = None) -> list[TrialResult]:
        """Returns the results of the trials that have ended, among these or among all."""
        trials = self._trials()
        if ids is not None:
            trials = [trials[number] for number in ids]
        return [
            {"id": trial.number, "state": _state_of(trial), "params": self._search.decoded(trial.params)}
            | trial.user_attrs["result"]
            for trial in trials
            if _state_of(trial) is not None
        ]
