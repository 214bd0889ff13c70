"""What a training run tells its user: the devices, the plan, where it resumes, and why it has ended early."""

import jax

from rnnjax._src.base.log import note, say
from rnnjax._src.base.wording import format_bytes
from rnnjax._src.config.sections import ExecutionSpec
from rnnjax._src.runtime import distributed
from rnnjax._src.runtime.devices import are_split_cores, describe, unused_gpu
from rnnjax._src.runtime.job import Job
from rnnjax._src.runtime.plan import Plan
from rnnjax._src.training.trial_state import TrialState


def announce_devices(devices: list[jax.Device], execution: ExecutionSpec) -> None:
    """Says which devices this process has, and whether a GPU goes unused."""
    say(f"device: {describe(devices[:1] if are_split_cores(devices) else devices)}")
    distributed.note_idle_gpus(devices)
    if execution.device == "auto":
        hint = unused_gpu(devices)
        if hint:
            note(str(hint))


def announce_plan(job: Job, plan: Plan, platform: str) -> None:
    """Says how large the data and the model are, and what the planner chose on a machine with this `platform`."""
    counts = []
    for split in ("train", "val", "test"):
        if split == "train" and job.dataset.live:
            counts.append("live")
        elif split in job.dataset.splits:
            counts.append(f"{len(job.dataset.splits[split]):,} {split}")
    parameters = sum(weight.size for weight in job.bundle.network.shapes.values())
    say(f"data: {', '.join(counts)} examples; model: {parameters:,} parameters")
    say(f"plan: {plan.label}, in {format_bytes(plan.memory['peak_bytes'])}; {plan.reason}")
    if plan.device != platform:
        note(f"this model trains faster on the CPU. To stay on the {platform}, set execution.device.")


def announce_resume(name: str, job: Job, trial: TrialState) -> None:
    """Says from where the run of that name goes on, or that it has nothing left to do."""
    if trial.step == 0:
        note(f"{name} has no checkpoint, so training starts from the beginning.")
    elif not trial.finished(job):
        say(f"resuming from step {trial.step:,}.")
    elif trial.step < job.steps:
        note(f"{name} had already finished: it stopped early. To go on, set train.patience higher or to null.")
    else:
        say(f"{name} had already finished.")


def announce_early_end(job: Job, trial: TrialState, *, data_ended: bool) -> None:
    """Says so if the end of the data, a callback or early stopping has ended training."""
    if data_ended:
        say(f"the data ended after step {trial.step:,} of {job.steps:,}.")
    elif trial.progress.stopped:
        say(f"a callback has stopped training at step {trial.step:,}.")
    elif trial.finished(job) and trial.step < job.steps:
        best_step = trial.progress.best_step
        say(f"stopped early: the validation {job.monitor.name} has not improved since step {best_step:,}.")
