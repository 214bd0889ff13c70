"""`rnnjax.train`: from a config to a finished run."""

import os
from collections.abc import Iterable
from typing import Any

from flax import nnx

from rnnjax._src.api.events import UserCallback
from rnnjax._src.api.run import Run, trained_run
from rnnjax._src.api.training_call import train_run
from rnnjax._src.config.overrides import Overrides
from rnnjax._src.config.root import ConfigSource
from rnnjax._src.tasks.task import Objective


def train(
    config: ConfigSource,
    *,
    data: Any = None,
    model: nnx.Module | None = None,
    objective: Objective | None = None,
    callbacks: Iterable[UserCallback] = (),
    out: str | os.PathLike[str] | None = None,
    resume: bool = False,
    overrides: Overrides = (),
    profile: bool = False,
) -> Run:
    """Trains a model and scores the test split once, with the weights that were best on validation.

    Args:
        config: a YAML file, a dict, a `Config`, or "quickstart".
        data: in place of `data.path`: a DataFrame, {"x": ..., "y": ..., "lengths": ...}, or one of those under each
            of "train", "val" and "test". A grain dataset or an iterator of batches is read as training goes. For
            an objective, the dicts hold any arrays by name.
        model: an `nnx.Module` in place of the config's layers. Training starts from its weights and leaves it as it is.
        objective: `objective(model, batch, keys)` in place of the config's task. It gets a dict of arrays and a random
            key for each example, and returns a dict of values for each example. "loss" is minimised, "weight" weighs
            the examples if it is there, and the other entries are logged and scored.
        callbacks: functions that are called with an `Event` after each validation. If one raises, the run is saved
            first, and is also in the error's attribute `run`.
        out: the run directory. With None, nothing is written but caches.
        resume: go on from the last checkpoint in `out`, if there is one.
        overrides: like "optimizer.lr=0.01" or "model.encoder.size=64", or a dict like {"optimizer.lr": 0.01}.
        profile: write a JAX profiler trace of a few updates to `out`/profile.

    In a notebook or at a prompt, an interrupt returns the run as far as it has come, and `Run.train` goes on with it.
    In a script, Ctrl-C and SIGTERM save a checkpoint, then raise KeyboardInterrupt and SystemExit. After
    `jax.distributed.initialize`, all processes make the same call and train one model together.
    """
    contents = train_run(
        config,
        overrides=overrides,
        data=data,
        model=model,
        objective=objective,
        callbacks=callbacks,
        out=out,
        resume=resume,
        profile=profile,
    )
    return trained_run(contents)
