"""One model's training from end to end: claim the directory, plan, run the loop and score."""

import contextlib
import dataclasses
import functools
import os
import signal
import threading
import time
from collections.abc import Iterable, Iterator, Sequence

import jax
from flax import nnx

from rnnjax._src.api.announcements import announce_devices, announce_early_end, announce_plan, announce_resume
from rnnjax._src.api.contents import RunContents
from rnnjax._src.api.events import CallbackObserver, TrialCallbacks, UserCallback, callback_list
from rnnjax._src.api.failures import failures_explained, skippable
from rnnjax._src.api.predictor import Predictor
from rnnjax._src.base.errors import RunError
from rnnjax._src.base.log import note, only_errors, say
from rnnjax._src.base.notebook import is_interactive
from rnnjax._src.config.overrides import Overrides
from rnnjax._src.config.root import Config, ConfigSource, read_config
from rnnjax._src.data.source import PATH_KEYS, Dataset
from rnnjax._src.planner.peak import mesh_peak_flops
from rnnjax._src.planner.planner import Planner
from rnnjax._src.report.verdict import verdict
from rnnjax._src.runtime import distributed
from rnnjax._src.runtime.behaviour import behaviour_of
from rnnjax._src.runtime.devices import find_devices
from rnnjax._src.runtime.evaluation import held_out_scores
from rnnjax._src.runtime.jax_scope import jax_scope
from rnnjax._src.runtime.job import Job
from rnnjax._src.runtime.state import Arrays, fetch_params
from rnnjax._src.storage.run_directory import RunDirectory
from rnnjax._src.storage.saved_run import SavedRun, changes_of_result
from rnnjax._src.storage.snapshot import Snapshot
from rnnjax._src.tasks.task import Objective
from rnnjax._src.training.callbacks.checkpoints import RunCheckpoints
from rnnjax._src.training.callbacks.history import History
from rnnjax._src.training.callbacks.monitor import SpeedMonitor
from rnnjax._src.training.callbacks.profile import Profile
from rnnjax._src.training.callbacks.progress import ProgressDisplay
from rnnjax._src.training.callbacks.signals import StopOnSignal, StopRequest
from rnnjax._src.training.callbacks.tracking import Tracking
from rnnjax._src.training.callbacks.validation import Validation
from rnnjax._src.training.job import build_job, prepare_data, require_fit
from rnnjax._src.training.loop import Callback, Loop
from rnnjax._src.training.summary import Summary, peak_bytes, timing_summary, unscored_summary
from rnnjax._src.training.trackers import client_library
from rnnjax._src.training.tracking import RunLog, Trackers
from rnnjax._src.training.trial_state import TrialState, require_finite


@contextlib.contextmanager
def opened_session(
    source: ConfigSource,
    *,
    overrides: Overrides = (),
    data: object,
    model: nnx.Module | None,
    objective: Objective | None,
    callbacks: Iterable[UserCallback] = (),
    out: str | os.PathLike[str] | None,
    resume: bool,
    saved_run: SavedRun | None = None,
) -> Iterator["Session"]:
    """Gives a session that is ready to train, and holds its directory meanwhile.

    `saved_run` is a run in memory to go on with.
    """
    with contextlib.ExitStack() as stack:
        if not distributed.leads():
            stack.enter_context(only_errors())
        stack.enter_context(jax_scope())
        directory = None if out is None else RunDirectory(out)
        stack.enter_context(failures_explained(directory))
        stack.enter_context(distributed.lost_peer_explained())
        with distributed.failing_together():
            config = read_config(source, overrides, data, model, objective)
            passed_callbacks = callback_list(callbacks)
            if distributed.leads():
                for service in config.train.log_to:
                    client_library(service)  # a missing one is refused before any work is done
            if directory is not None:
                if distributed.leads():
                    stack.enter_context(directory.claimed(resume))
                if directory.started:
                    saved_run = directory.saved_run()
                elif resume:
                    note(f"{directory.path} holds no run to resume, so a new one starts there.")
        session = Session(
            config,
            data=data,
            model=model,
            objective=objective,
            callbacks=passed_callbacks,
            directory=directory,
            saved_run=saved_run,
        )
        with session.tracked():
            yield session


class Session:
    """A run while it trains. Making one prepares the data, chooses the plan and puts the state on the devices."""

    def __init__(
        self,
        config: Config,
        *,
        data: object,
        model: nnx.Module | None,
        objective: Objective | None = None,
        callbacks: Sequence[UserCallback] = (),
        directory: RunDirectory | None,
        saved_run: SavedRun | None,
    ) -> None:
        self._config = config
        self._data = data
        self._directory = directory
        self._written = directory if distributed.leads() else None  # the directory, in the one process that writes
        self._saved_run = saved_run
        self._interrupted = False  # at a prompt or by a callback's error, so the run is returned as it is
        self._passed_callbacks = callbacks
        self._user_callbacks = TrialCallbacks(config, callbacks)
        self._logs: list[RunLog] = []
        self._final_summary: Summary | None = None

        with distributed.failing_together():
            devices = find_devices(config.execution.device)
            announce_devices(devices, config.execution)
            self._job, self._trial = self._prepare(model, objective)
        self._predictor = Predictor(config, self._job.bundle)
        self._require_processes_alike(devices)
        self._plan(devices)
        if self._written:
            self._written.record(config, self._loop.programs.plan, self._job)
        if saved_run:
            announce_resume(saved_run.name, self._job, self._trial)

    def _prepare(self, model: nnx.Module | None, objective: Objective | None) -> tuple[Job, TrialState]:
        """Builds the job, and its one trial: a new one, or that of the latest checkpoint."""
        config = self._config
        saved_run = self._saved_run
        build = functools.partial(
            build_job, module=model, objective=objective, has_callbacks=bool(self._user_callbacks)
        )
        if saved_run is None:
            job = build(config, prepare_data(config, self._data))
            return job, TrialState(job.hyper)

        saved_run.require_same_run(config)
        dataset = saved_run.dataset_to_resume_on(prepare_data(config, self._data, saved_run.schema))
        snapshot = saved_run.latest()
        job = build(config, dataset, inherits=snapshot is None)
        if snapshot is None:
            return job, TrialState(job.hyper)
        if snapshot.step > job.steps:
            raise RunError(
                f"{saved_run.name} is at step {snapshot.step:,}, past the {job.steps:,} asked for. Raise train.steps."
            )
        require_fit(snapshot.groups["params"], job.bundle, "Restore the model's code, or train into a new directory.")
        saved_run.note_changed_code(job.bundle)
        trial = TrialState.restored(job.hyper, snapshot, saved_run.records)
        trial.progress.stopped = False  # a callback ends one call of training, and a resume asks for another
        return job, trial

    def _require_processes_alike(self, devices: list[jax.Device]) -> None:
        distributed.require_alike(
            {
                "their devices": [devices[0].platform, len(devices)],
                "their config": self._config.model_dump(mode="json", exclude={"data": PATH_KEYS}),
                "their data": self._job.dataset.fingerprint,
                "the run that they find": [self._directory is not None, bool(self._saved_run), self._trial.step],
            }
        )

    def _plan(self, devices: list[jax.Device]) -> None:
        """Chooses the plan, or takes the stored one, and makes the loop under it."""
        job = self._job
        saved_run = self._saved_run
        execution = self._config.execution
        began = time.perf_counter()
        planner = Planner(job, execution, devices)
        if saved_run and saved_run.plan and saved_run.config.execution == execution:
            plan = planner.resumed(saved_run.plan)
        else:
            plan = planner.choose()
        programs = planner.programs(plan)
        self._plan_s = time.perf_counter() - began - programs.compile_s

        announce_plan(job, plan, devices[0].platform)
        self._own_devices = [programs.placement.devices[index] for index in programs.placement.own]
        self._monitor = SpeedMonitor(
            update_flops=job.batch * planner.heuristics.cost.flops * job.dataset.splits["train"].computed_share,
            peak_flops=mesh_peak_flops(self._own_devices[0], job.bundle.precision, plan.devices, plan.processes),
            devices=self._own_devices,
        )
        self._loop = Loop(job, programs, [self._trial])

    @contextlib.contextmanager
    def tracked(self) -> Iterator[None]:
        """Keeps the run open in the services under `train.log_to`, and ends it there however training ends."""
        if not self._config.train.log_to or not distributed.leads():
            yield
            return
        directory = self._written
        ids = directory.tracking_ids() if directory else {}
        writing_ids = threading.Lock()

        def keep_id(service: str, run_id: str) -> None:
            with writing_ids, contextlib.suppress(OSError):  # or the retry would open the run a second time
                ids[service] = run_id
                if directory:
                    directory.write_tracking_ids(ids)

        with Trackers() as trackers:
            name = directory.path.absolute().name if directory else self._config.task.type
            self._logs = trackers.start(name, self._config, self._trial.records, dict(ids), keep_id)
            try:
                yield
            finally:
                failed = self._final_summary is None or self._user_callbacks.error is not None
                for log in self._logs:
                    log.finish(self._final_summary or {"steps": self._trial.step}, failed)

    def train(self, *, profile: bool) -> None:
        """Runs the loop to its end, or until a signal, which is passed on once the run is saved."""
        job = self._job
        trial = self._trial
        if trial.finished(job):
            return
        with StopRequest() as stop:
            self._loop.run(self._callbacks(stop, profile))
            # A launcher that sees one process end may kill the rest, so none goes before the checkpoint is whole.
            stop.share()
        if trial.failure:
            raise trial.failure
        if self._user_callbacks.error is not None:
            self._interrupted = True
            return
        announce_early_end(job, trial, data_ended=self._loop.data_ended)

        if stop.signal == signal.SIGINT and is_interactive() and trial.step:
            self._interrupted = not trial.finished(job)
            if self._interrupted:
                say(f"interrupted at step {trial.step:,}. run.train() goes on from there.")
            return
        if stop.signal is not None and self._directory and trial.step:
            say(f"interrupted: step {trial.step:,} is saved in {self._directory.path}. Continue with --resume.")
        stop.pass_on()

    def _callbacks(self, stop: StopRequest, profile: bool) -> list[Callback]:
        """Lists a run's callbacks. Validation comes before those that write or show its result."""
        observer = None
        if self._user_callbacks:
            observer = CallbackObserver({self._trial: self._user_callbacks}, self._predictor, in_sweep=False)
        callbacks: list[Callback] = [self._monitor, Validation(observer)]
        if self._logs:
            callbacks.append(Tracking(self._logs, self._trial))
        if self._written:
            callbacks.append(History(self._written.path, self._trial, self._monitor))
        if self._directory:
            callbacks.append(RunCheckpoints(self._directory.checkpoints))
        callbacks.append(ProgressDisplay(self._trial, self._monitor))
        if profile:
            callbacks.append(Profile(self._written.path / "profile" if self._written else None))
        callbacks.append(StopOnSignal(stop))
        return callbacks

    def finish(self) -> RunContents:
        """Scores the chosen weights, writes the summary, and returns the run."""
        params, snapshot = self._take_weights()
        require_finite(self._trial.step, params)
        contents = RunContents(
            predictor=self._predictor,
            params=params,
            summary=self._summary(params),
            saved_run=self._as_saved_run(snapshot),
            path=self._directory.path if self._directory else None,
            data=self._data,
            callbacks=self._passed_callbacks,
            callback_error=self._user_callbacks.error,
        )
        self._final_summary = contents.summary
        return contents

    @property
    def dataset(self) -> Dataset:
        """The data that it trains on."""
        return self._job.dataset

    def _take_weights(self) -> tuple[Arrays, Snapshot | None]:
        """Frees the devices' state, and returns the weights to predict with.

        Without a directory, only the `Run` can hold the last state, so that is returned too.
        """
        loop = self._loop
        trial = self._trial
        snapshot = None
        if self._directory is None:
            (state,) = loop.host_states(release=True)
            snapshot = trial.snapshot(state)
            params = snapshot.chosen
        elif trial.progress.last_is_best:
            (params,) = fetch_params(loop.programs, loop.state)
        else:
            params = trial.best
        del loop.state
        return params, snapshot

    def _summary(self, params: Arrays) -> Summary:
        """Returns the stored summary if nothing has changed, or else a new one, which is stored if it has scores."""
        loop = self._loop
        dataset = self._job.dataset
        stored = None
        if self._written and self._trial.step == loop.start:
            stored = self._written.summary(loop.start)
        if not self._interrupted:
            stored = distributed.exchange(stored)[0]
        decodes_anew = self._saved_run is not None and any(changes_of_result(self._saved_run.config, self._config))
        if stored is not None and not decodes_anew:
            return stored

        summary = unscored_summary(self._trial.progress, loop.programs.plan) | {"timing": self._timing()}
        if self._interrupted:
            return summary
        with skippable("scoring"):
            validated = summary["val"]
            summary |= held_out_scores(loop.programs, params, dataset.splits)
            monitor = self._job.monitor.name
            if validated and monitor in validated:  # one that a callback logs cannot be scored again
                summary["val"].setdefault(monitor, validated[monitor])
            summary["timing"] = stored["timing"] if stored else self._timing() | peak_bytes(self._own_devices[0])
            summary["verdict"] = verdict(summary, self._job.bundle.task.scorecard())
            if self._written:
                (self._written.path / "report.html").unlink(missing_ok=True)
                self._written.write_summary(summary)
        return summary

    def _timing(self) -> dict[str, float]:
        loop = self._loop
        timing = timing_summary(loop.seconds, compile_s=loop.programs.compile_s, updates=self._trial.step - loop.start)
        return {"plan_s": self._plan_s, **timing, **self._monitor.figures(loop)}

    def _as_saved_run(self, snapshot: Snapshot | None) -> SavedRun:
        """Describes the run as it now is, so that `Run.train` can go on with it."""
        dataset = self._job.dataset
        earlier = self._saved_run
        present_behaviour = functools.partial(behaviour_of, self._job.bundle.network, self._job.bundle.task)
        in_memory = SavedRun(
            name="this run",
            config=self._config,
            schema=dataset.schema,
            fingerprint=earlier.fingerprint if earlier else dataset.fingerprint,
            plan=self._loop.programs.plan,
            records=self._trial.records,
            latest=lambda: snapshot,
            behaviour=earlier.behaviour if earlier else present_behaviour,
        )
        if self._directory is None:
            return in_memory
        return dataclasses.replace(in_memory, name=str(self._directory.path), latest=self._directory.latest_reader())
