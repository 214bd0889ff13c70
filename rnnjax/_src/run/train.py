"""`rnnjax.train`: from a config to a finished run."""

import contextlib
import os
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import jax

from rnnjax._src.data.source import Dataset
from rnnjax._src.report.verdict import verdict
from rnnjax._src.run import team
from rnnjax._src.run.assembly import Job, build_job, prepare_data
from rnnjax._src.run.ceiling import mesh_ceiling
from rnnjax._src.run.checkpoints import CheckpointWriter, Snapshot, read_latest, saved_steps
from rnnjax._src.run.compile_cache import persistent_compilation
from rnnjax._src.run.config import Config, ConfigSource, read_config
from rnnjax._src.run.devices import are_split_cores, describe, find_devices, unused_gpu
from rnnjax._src.run.directory import RunDirectory
from rnnjax._src.run.history import History
from rnnjax._src.run.loop import Loop
from rnnjax._src.run.memory import is_exhaustion
from rnnjax._src.run.memory_report import spell_bytes
from rnnjax._src.run.plan import Plan
from rnnjax._src.run.planner import Planner
from rnnjax._src.run.reporting import peak_bytes, write_report
from rnnjax._src.run.run import Run, held_out_scores
from rnnjax._src.run.signals import StopRequest
from rnnjax._src.run.watch import Profile, Watch
from rnnjax._src.spec.errors import ConfigError, RunError, TrainingError
from rnnjax._src.spec.notes import note, only_errors, say


def train(
    config: ConfigSource,
    *,
    data: Any = None,
    model: Any = None,
    out: str | os.PathLike[str] | None = None,
    resume: bool = False,
    overrides: Sequence[str] = (),
    profile: bool = False,
) -> Run:
    """Trains a model and scores the test split once, with the weights that were best on validation.

    Args:
        config: a YAML file, a dict, a `Config`, or "quickstart".
        data: in place of `data.path`: a DataFrame, {"x": ..., "y": ..., "lengths": ...}, or one of those under each
            of "train", "val" and "test". A grain dataset or an iterator of batches is read as training goes.
        model: an `nnx.Module` in place of the config's layers. Training starts from its weights and leaves it as it is.
        out: the run directory. With None, nothing is written but caches.
        resume: go on from the last checkpoint in `out`, if there is one.
        overrides: like "optimizer.lr=0.01" or "model.encoder.size=64".
        profile: write a JAX profiler trace of a few updates to `out`/profile.

    Ctrl-C and SIGTERM save a checkpoint, then raise KeyboardInterrupt and SystemExit. After
    `jax.distributed.initialize`, all processes make the same call and train one model together.
    """
    with contextlib.ExitStack() as stack:
        stack.enter_context(only_errors() if not team.leads() else contextlib.nullcontext())
        stack.enter_context(persistent_compilation())
        directory = None if out is None else RunDirectory(out)
        stack.enter_context(_failures_explained(directory))
        stack.enter_context(team.lost_peer_explained())
        with team.failing_together():
            config = read_config(config, overrides, data, model)
            if (resume or profile) and directory is None:
                raise ConfigError(f"{'resume' if resume else 'profile'}=True needs out=, the directory of the run.")
            if directory and team.leads():
                stack.enter_context(directory.claimed(resume))
        return _train(config, data, model, directory, resume, profile)


@contextlib.contextmanager
def _failures_explained(directory: RunDirectory | None) -> Iterator[None]:
    try:
        yield
    except jax.errors.JaxRuntimeError as error:
        if not is_exhaustion(error):
            raise
        raise TrainingError(
            f"the device ran out of memory ({str(error).splitlines()[0]}). Another program may have taken some since "
            "the run was planned. Set a lower execution.memory_limit, which does not change the result."
        ) from error
    except (OSError, TrainingError) as error:
        if directory is None:
            raise
        failure = str(error)
        if isinstance(error, OSError):
            failure = f"{error.filename or directory.path}: cannot write: {error.strerror}. Make room, then resume."
        for step in saved_steps(directory.checkpoints)[-1:]:
            failure += f" The last good checkpoint is {directory.checkpoints / str(step)}."
        raise TrainingError(failure) from error


def _prepare(config: Config, data: Any, model: Any, earlier: RunDirectory | None) -> tuple[Job, Snapshot | None]:
    if earlier is None:
        return build_job(config, data, model), None
    earlier.require_same_run(config)
    job = build_job(config, _as_before(prepare_data(config, data), earlier), model)
    snapshot = read_latest(earlier.checkpoints)
    if snapshot and snapshot.step > job.steps:
        raise RunError(
            f"{earlier.path} is at step {snapshot.step:,}, past the {job.steps:,} asked for. Raise train.steps."
        )
    return job, snapshot


def _train(config: Config, data: Any, model: Any, directory: RunDirectory | None, resume: bool, profile: bool) -> Run:
    earlier, written = directory if directory and directory.started else None, directory if team.leads() else None
    with team.failing_together():
        devices = find_devices(config.execution.device)
        say(f"device: {describe(devices[:1] if are_split_cores(devices) else devices)}")
        if config.execution.device == "auto" and (hint := unused_gpu(devices)):
            note(hint)
        if resume and directory and not earlier:
            note(f"{directory.path} holds no run to resume, so a new one starts there.")
        job, snapshot = _prepare(config, data, model, earlier)
        stored = earlier.plan() if earlier and earlier.config().execution == config.execution else None
    team.require_alike(
        {
            "their devices": [devices[0].platform, len(devices)],
            "their config": config.model_dump(mode="json", exclude={"data": {"path", "val_path", "test_path"}}),
            "their data": job.dataset.fingerprint,
            "the run that they find": [bool(directory), bool(earlier), snapshot and snapshot.step],
        }
    )
    began, planner = time.perf_counter(), Planner(job, config.execution, devices)
    plan = planner.resumed(stored) if stored else planner.choose()
    programs = planner.programs(plan)
    plan_s = time.perf_counter() - began - programs.compile_s
    _announce(job, plan)
    if plan.device != devices[0].platform:
        note(f"this model trains faster on the CPU. To stay on the {devices[0].platform}, set execution.device.")

    own = [programs.placement.devices[at] for at in programs.placement.own]
    ceiling = mesh_ceiling(own[0], job.parts.precision, plan.devices, plan.processes)
    loop = Loop(job, programs, snapshot, Watch(job.batch * planner.rules.cost.flops, ceiling, own))
    del snapshot, planner  # they hold arrays and programs that training has no use for
    if written:
        written.record(config, plan, job.dataset)
    if earlier:
        say(f"{earlier.path} had already finished." if loop.finished else f"resuming from step {loop.start:,}.")
    if not loop.finished:
        _run_to_the_end(loop, directory, written.path / "profile" if written and profile else None)
    params = loop.chosen_params()
    loop.require_finite(params)
    summary = written.summary(loop.start) if written and loop.progress.step == loop.start else None
    if (summary := team.exchange(summary)[0]) is None:
        scores = held_out_scores(loop.programs, params, job.dataset.splits)
        summary = {
            **loop.progress.summary(),
            "device": plan.device,
            "plan": plan.model_dump(),
            **scores,
            "timing": _timing(loop, plan_s) | peak_bytes(own[0]),
        }
        summary["verdict"] = verdict(summary, len(job.dataset.schema.targets))
        if written:
            (written.path / "report.html").unlink(missing_ok=True)
            written.write_summary(summary)
    run = Run(config, job.parts, params, summary, directory)
    if written and not (written.path / "report.html").exists():
        write_report(run, job.dataset, written.path)
    say(summary["verdict"])
    return run


def _as_before(dataset: Dataset, earlier: RunDirectory) -> Dataset:
    if dataset.live and dataset.live.continuing and dataset.fingerprint != earlier.meta()["data_fingerprint"]:
        note("this iterator does not begin as the first one did, so it is taken to go on from there.")
        return dataset.live.continuing(earlier.schema())
    earlier.require_same_data(dataset, "Restore it, or train into a new directory.")
    return dataset


def _announce(job: Job, plan: Plan) -> None:
    counts = ", ".join(
        "live" if split == "train" and job.dataset.live else f"{len(job.dataset.splits[split]):,} {split}"
        for split in ("train", "val", "test")
        if split in job.dataset.splits
    )
    parameters = sum(each.size for each in job.parts.network.shapes.values())
    say(f"data: {counts} examples; model: {parameters:,} parameters")
    say(f"plan: {plan.label}, in {spell_bytes(plan.memory['peak_bytes'])}; {plan.reason}")


def _run_to_the_end(loop: Loop, directory: RunDirectory | None, traces: Path | None) -> None:
    with StopRequest() as stop, Profile(traces, loop.start, loop.job.steps) as profile:
        if directory is None or not team.leads():
            loop.run(stop, None, None, saves=directory is not None, profile=profile)
        else:
            with CheckpointWriter(directory.checkpoints, loop.start) as writer:
                loop.run(stop, History(directory.path, loop.start), writer, saves=True, profile=profile)
        # A launcher that sees one process end may kill the rest, so none goes before the checkpoint is whole.
        stop.signal = next(filter(None, team.exchange(stop.signal)), None)
    if stop.signal is not None and directory and loop.progress.step:
        say(f"interrupted: step {loop.progress.step:,} is saved in {directory.path}. Go on with --resume.")
    stop.pass_on()


def _timing(loop: Loop, plan_s: float) -> dict[str, float]:
    seconds = {f"{part}_s": taken for part, taken in loop.seconds.items()}
    step_ms = 1e3 * loop.seconds["train"] / max(loop.progress.step - loop.start, 1)
    return {"plan_s": plan_s, "compile_s": loop.programs.compile_s, **seconds, "step_ms": step_ms, **loop.figures()}
