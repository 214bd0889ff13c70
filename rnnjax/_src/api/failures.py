"""Explains a full device or disk during training, and lets an interrupt at a prompt skip the work after it."""

import contextlib
import os
from collections.abc import Iterator

import jax

from rnnjax._src.base.errors import TrainingError
from rnnjax._src.base.log import say
from rnnjax._src.base.notebook import is_interactive
from rnnjax._src.planner.memory import is_exhaustion
from rnnjax._src.runtime.device_memory import PREALLOCATE
from rnnjax._src.storage.run_directory import RunDirectory


@contextlib.contextmanager
def failures_explained(directory: RunDirectory | None) -> Iterator[None]:
    """Turns a full device or disk into an error with a remedy, and names the checkpoint that survives a failure."""
    try:
        yield
    except jax.errors.JaxRuntimeError as error:
        if not is_exhaustion(error):
            raise
        remedy = "Set a lower execution.memory_limit, which does not change the result."
        if os.getenv(PREALLOCATE) == "false":
            remedy += f" Starting Python with {PREALLOCATE}=true keeps the memory in one piece, which may also do."
        raise TrainingError(
            f"the device ran out of memory ({str(error).splitlines()[0]}). Another program may have taken some since "
            f"the run was planned. {remedy}"
        ) from error
    except (OSError, TrainingError) as error:
        if directory is None:
            raise
        message = str(error)
        if isinstance(error, OSError):
            message = f"{error.filename or directory.path}: cannot write: {error.strerror}. Make room, then resume."
        from rnnjax._src.storage.checkpoints import saved_steps  # orbax is slow to import

        steps = saved_steps(directory.checkpoints)
        if steps:
            message += f" The last good checkpoint is {directory.checkpoints / str(steps[-1])}."
        raise TrainingError(message) from error


@contextlib.contextmanager
def skippable(work: str) -> Iterator[None]:
    """Lets a person at a prompt interrupt this work without losing the trained run."""
    try:
        yield
    except KeyboardInterrupt:
        if not is_interactive():
            raise
        say(f"interrupted in {work}, which run.train() would finish.")
