"""`rnnjax.sweep`: from a config with a space to ranked trials."""

import contextlib
import os
import pickle
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from flax import nnx

from rnnjax._src.api.events import UserCallback, callback_list
from rnnjax._src.base.cache import cache_dir
from rnnjax._src.base.cache_size import TEMPORARY_PREFIX, keep_cache_within_limit
from rnnjax._src.base.errors import ConfigError, DataError, RunError, TrainingError
from rnnjax._src.base.log import note, say
from rnnjax._src.base.notebook import is_interactive
from rnnjax._src.base.wording import plural
from rnnjax._src.config.overrides import Overrides
from rnnjax._src.config.root import Config, ConfigSource, read_document
from rnnjax._src.config.sweep import SweepSpec
from rnnjax._src.runtime.device_memory import without_preallocation
from rnnjax._src.runtime.devices import describe, find_devices
from rnnjax._src.runtime.jax_scope import default_semantics
from rnnjax._src.sweep.checkpoints import CheckpointFolder
from rnnjax._src.sweep.cohort import WorkerConfig
from rnnjax._src.sweep.conclusion import conclude
from rnnjax._src.sweep.directory import Identity, SweepDirectory, identity_of, require_same, study_name
from rnnjax._src.sweep.leaderboard import Leaderboard, tally
from rnnjax._src.sweep.machine import WorkerSlot, allot, open_machine
from rnnjax._src.sweep.pool import WorkerPool
from rnnjax._src.sweep.results import Sweep
from rnnjax._src.sweep.space import Space
from rnnjax._src.sweep.storage import require_intact, storage_explained
from rnnjax._src.sweep.study import Study
from rnnjax._src.sweep.worker import Worker, open_study
from rnnjax._src.tasks.task import Objective
from rnnjax._src.training.callbacks.signals import StopRequest
from rnnjax._src.training.trackers import client_library

POLL_SECONDS = 0.05
POLLS_BETWEEN_CLAIMS = 20  # looking for work reads every trial, so it is done less often than polling
FRUITLESS_DEATHS = 3  # for each worker, with no trial finished in between


def sweep(
    config: ConfigSource,
    *,
    data: Any = None,
    model: nnx.Module | None = None,
    objective: Objective | None = None,
    callbacks: Iterable[UserCallback] = (),
    out: str | os.PathLike[str] | None = None,
    resume: bool = False,
    overrides: Overrides = (),
) -> Sweep:
    """Trains the trials of the config's `sweep` section, and ranks them on validation data.

    The arguments are those of `rnnjax.train`. With `resume`, finished trials stay and the others go on from their
    last checkpoints. In a notebook, an interrupt returns the trials that have ended. Callbacks run in the process
    that trains their trial, and one that raises fails only that trial.
    """
    return run_sweep(
        config,
        data=data,
        model=model,
        objective=objective,
        callbacks=callbacks,
        out=out,
        resume=resume,
        overrides=overrides,
        owns_process=False,
    )


@default_semantics()
def run_sweep(
    config: ConfigSource,
    *,
    data: Any = None,
    model: nnx.Module | None = None,
    objective: Objective | None = None,
    callbacks: Iterable[UserCallback] = (),
    out: str | os.PathLike[str] | None,
    resume: bool,
    overrides: Overrides,
    owns_process: bool,
) -> Sweep:
    """Does the work of `sweep`. If it `owns_process`, nothing runs after it, so it may keep JAX from opening GPUs."""
    began = time.perf_counter()
    settings, document = read_document(config, overrides, data, model, objective)
    passed_callbacks = callback_list(callbacks)
    for service in settings.train.log_to:
        client_library(service)
    spec = settings.sweep
    if spec is None:
        raise ConfigError("sweep.space: there is nothing to vary. Add one, like {optimizer.lr: [0.001, 0.01]}.")
    if resume and out is None:
        raise ConfigError("resume=True needs out=, the directory of the sweep.")

    keep_cache_within_limit()
    with contextlib.ExitStack() as stack:
        stack.enter_context(without_preallocation())  # or this process would take most of a worker's GPU
        stack.enter_context(storage_explained(spec.storage))
        directory = SweepDirectory(
            out or stack.enter_context(tempfile.TemporaryDirectory(prefix=TEMPORARY_PREFIX, dir=cache_dir("sweeps")))
        )
        directory.refuse_if_taken(resume or bool(spec.storage))
        machine = open_machine(settings.execution.device, owns_process=owns_process)
        space, identity = _space_and_identity(
            directory, spec, document, settings, data=data, model=model, objective=objective, callbacks=passed_callbacks
        )
        spec = space.spec
        allotment = allot(space, machine)
        stack.enter_context(directory.claimed(spec, identity, document, space.jobs_with_own_code()))
        worker_config = WorkerConfig(
            space=space,
            folder=directory.path.absolute(),
            study_name=study_name(spec, identity),
            platform=allotment.platform,
            workers=allotment.workers,
            memory_share=allotment.memory_share,
        )
        study = stack.enter_context(_opened(worker_config, identity))

        if (spec.trials or 0) * spec.folds > spec.count:
            note(f"the grid has only {spec.grid_size:,} points, so that is the number of trials.")
        say(f"sweep: {spec.count:,} trials, {plural(allotment.workers, 'worker')}, on {allotment.hardware}")
        _take_up_earlier_work(directory, study)
        with StopRequest() as stop, Leaderboard(study) as leaderboard:
            _work(worker_config, study, allotment.slots, stop, leaderboard.update)
            if stop.signal and out:
                say(f"interrupted: the trials so far are saved in {directory.path}. Continue with --resume.")
            try:
                stop.pass_on()
            except KeyboardInterrupt:
                if not (is_interactive() and study.leaders()):
                    raise
                say(f"interrupted at {tally(study.states(), spec.count)}.")
        return conclude(space, directory, study, time.perf_counter() - began, keeps_files=out is not None)


def _space_and_identity(
    directory: SweepDirectory,
    spec: SweepSpec,
    document: dict[str, Any],
    settings: Config,
    *,
    data: object,
    model: nnx.Module | None,
    objective: Objective | None,
    callbacks: Sequence[UserCallback],
) -> tuple[Space, Identity]:
    """Builds the search space. A sweep that the directory already holds keeps its metric and its view of the data."""
    ranked_by = directory.metric()
    if ranked_by is not None and "metric" not in spec.model_fields_set:
        spec = spec.model_copy(update={"metric": ranked_by})  # which marks it as chosen
    space = Space(spec, document, settings, data, model, directory.kept_runs(), objective, callbacks)
    spec = space.spec
    identity = identity_of(settings, spec, space.fingerprint)
    if directory.holds_other_data(identity) and getattr(settings.data, "time", []) is None:
        # The sweep may have begun under a version that found no time in this table, and kept the file's order.
        in_file_order = document | {"data": {**document.get("data", {}), "time": []}}
        with contextlib.suppress(DataError):
            space = Space(spec, in_file_order, settings, data, model, (), objective, callbacks)
            identity = identity_of(settings, spec, space.fingerprint)
    return space, identity


@contextlib.contextmanager
def _opened(config: WorkerConfig, identity: Identity) -> Iterator[Study]:
    """Opens the study, and refuses one that belongs to another sweep."""
    require_intact(config.journal)
    study = open_study(config)
    with contextlib.closing(study.store):
        stored = study.optuna_study
        if "identity" not in stored.user_attrs:
            stored.set_user_attr("identity", identity)
        require_same(f"the study {config.study_name!r}", stored.user_attrs["identity"], identity)
        most = stored.user_attrs.get("trials", 0)
        if most > study.count:
            settings = most // study.spec.folds
            raise RunError(f"this sweep has {most:,} trials, and fewer would hide some. Set sweep.trials={settings}.")
        stored.set_user_attr("trials", study.count)
        yield study


def _take_up_earlier_work(directory: SweepDirectory, study: Study) -> None:
    """Says what a resumed sweep goes on from, and removes what no longer holds."""
    reopened = study.reopen_out_of_memory()
    if reopened:
        say(f"trying {plural(reopened, 'trial')} again that ran out of memory.")
    states = study.states()
    if any(states):
        say(f"going on from {tally(states, study.count)}.")
    if _ended(study) < study.count:
        (directory.path / "summary.json").unlink(missing_ok=True)

    checkpoints = CheckpointFolder(directory.path)
    if not study.spec.storage:  # or another machine may be writing one
        checkpoints.remove_partial_files()
    unfinished = {number for number, state in enumerate(states) if state is None}
    resumed = unfinished & checkpoints.intact_trials()
    if resumed:
        say(f"resuming {plural(len(resumed), 'unfinished trial')} from checkpoints.")


def _ended(study: Study) -> int:
    return sum(state is not None for state in study.states())


def _work(
    config: WorkerConfig, study: Study, slots: list[WorkerSlot], stop: StopRequest, draw: Callable[[], None]
) -> None:
    """Returns when every trial has ended, here or on another machine, or once a signal has had the trials saved."""
    if slots and study.has_work():
        try:
            pool = WorkerPool(config, slots)
        except (pickle.PicklingError, TypeError) as error:
            device = describe(find_devices(config.space.execution.device)[:1])
            note(f"this process works alone, on {device}, since a part of yours cannot be sent to others: {error}.")
        else:
            with pool:
                _supervise(pool, config, study, stop, draw)
            return

    while stop.signal is None and _ended(study) < study.count:
        if study.has_work():
            Worker(config, study, stop, draw).run()
        else:
            time.sleep(1)  # the rest is with other machines
        draw()


def _supervise(
    pool: WorkerPool, config: WorkerConfig, study: Study, stop: StopRequest, draw: Callable[[], None]
) -> None:
    """Keeps the pool full for as long as there is work, replacing workers that die."""
    deaths = 0
    ended = _ended(study)
    while ended < study.count or pool.working:
        if study.has_work():
            pool.fill()
        for _ in range(POLLS_BETWEEN_CLAIMS):
            draw()
            if stop.signal is not None:
                return
            for status in pool.deaths():
                deaths += 1
                if deaths > FRUITLESS_DEATHS * config.workers:
                    raise TrainingError(
                        f"workers keep dying (status {status}), perhaps for lack of memory. Lower sweep.workers "
                        "or execution.memory_limit, then resume."
                    )
                note(f"a worker ended with status {status}. Its unfinished trials go on from their last checkpoints.")
            if pool.working:
                time.sleep(POLL_SECONDS)

        ended_before = ended
        ended = _ended(study)
        if ended > ended_before:
            deaths = 0
        if not pool.working and ended < study.count and not study.has_work():
            time.sleep(1)  # the rest is with other machines
