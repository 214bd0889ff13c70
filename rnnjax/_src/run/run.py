"""`Run`: a trained model with what it needs to read new data."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from rnnjax._src.data.examples import Examples
from rnnjax._src.data.source import Query
from rnnjax._src.run.assembly import Parts, build_parts, goal_of
from rnnjax._src.run.checkpoints import Arrays, read_latest
from rnnjax._src.run.compile_cache import persistent_compilation
from rnnjax._src.run.config import Config, ExecutionSpec
from rnnjax._src.run.cost import trace_cost
from rnnjax._src.run.devices import find_devices
from rnnjax._src.run.directory import RunDirectory
from rnnjax._src.run.programs import Programs
from rnnjax._src.run.progress import Progress
from rnnjax._src.run.rules import Rules
from rnnjax._src.spec.errors import DataError, RunError
from rnnjax._src.spec.notes import note

_KEPT_PROGRAMS = 16


def held_out_scores(programs: Programs, params: Arrays, splits: Mapping[str, Examples]) -> dict[str, Any]:
    """The baselines are those of the test split, or of the validation split when there is no test."""
    scores: dict[str, Any] = {"val": None, "test": None, "baselines": {}}
    for split in ("val", "test"):
        if split in splits:
            scores[split], scores["baselines"] = programs.score(params, splits[split])  # type: ignore[arg-type]
    return scores


class Run:
    """What `rnnjax.train` and `rnnjax.load` return.

    Attributes:
        config: the run's `Config`, with its defaults filled in.
        params: {"layer/...": array}: the weights that were best on validation, or the last without validation.
        summary: the dict that `rnnjax train --json` prints.
        path: the run directory, or None.
    """

    def __init__(
        self, config: Config, parts: Parts, params: Arrays, summary: dict[str, Any], directory: RunDirectory | None
    ) -> None:
        self.config, self.params, self.summary = config, params, summary
        self.path: Path | None = directory.path if directory else None
        self._parts, self._directory = parts, directory
        self._programs: dict[Any, Programs] = {}

    def __repr__(self) -> str:
        return f"<rnnjax.Run: {self.config.task.type}, {self.summary['steps']:,} steps, {self.path or 'in memory'}>"

    def predict(self, data: Any, *, lengths: Any = None, probabilities: bool = False) -> Any:
        """Predictions in original units. An array in gives an array shaped like y; a file or DataFrame, a DataFrame.

        A forecast from a table is the `horizon` rows past the end of each series, with the time column first.
        `lengths` goes with a padded array. With `probabilities`, a classifier gives one column per class.
        """
        as_frame = isinstance(data, str | os.PathLike) or hasattr(data, "iloc")
        if lengths is not None:
            if as_frame or isinstance(data, Mapping):
                raise DataError("lengths= goes with an array. In a file or a dict, name them 'lengths' beside 'x'.")
            data = {"x": data, "lengths": lengths}
        query, predicted = self._predict(data, probabilities)
        return query.as_frame(predicted) if as_frame else query.as_array(predicted)

    def _predict(self, data: Any, probabilities: bool) -> tuple[Query, np.ndarray]:
        task = self._parts.task
        query = self.config.data.query(task.schema, goal_of(self.config), data, task.columns(probabilities))
        with persistent_compilation():
            output = self._programs_for(query.examples).predict(self.params, query.examples)  # type: ignore[arg-type]
        return query, task.decode(output, probabilities)

    def evaluate(self, data: Any = None) -> dict[str, Any]:
        """{"val", "test", "baselines"} on the run's own splits, or with every example in `data` as the test."""
        spec, goal = self.config.data, goal_of(self.config)
        if data is None:
            dataset = spec.prepare(goal, None)
            if self._directory:
                self._directory.require_same_data(dataset, "To score it as new data, pass it with --data.")
            splits = {split: each for split, each in dataset.splits.items() if split != "train"}
        else:
            splits = {"test": spec.labelled(self._parts.task.schema, goal, data)}
        if not any(map(len, splits.values())):
            raise DataError(
                "there is no held-out example with a target to score. Pass a file that has some with --data."
            )
        with persistent_compilation():
            return held_out_scores(self._programs_for(max(splits.values(), key=len)), self.params, splits)

    def _programs_for(self, examples: Examples) -> Programs:
        """By rule, on whatever this machine has. Batches are powers of two, so few shapes are ever compiled."""
        rows = min(1 << (len(examples) - 1).bit_length(), 256)
        key = (examples.layout, rows, *((name, each.shape[1:]) for name, each in examples.arrays.items()))
        if key not in self._programs:
            if len(self._programs) == _KEPT_PROGRAMS:
                del self._programs[next(iter(self._programs))]
            devices = find_devices("cpu" if self.config.execution.device == "cpu" else "auto")[:1]
            cost = trace_cost(self._parts, examples)
            plan = Rules(ExecutionSpec(residency="stream"), cost, {"new": examples}, 1, devices).plan()
            rounded = min(1 << (plan.eval_batch - 1).bit_length(), rows)
            self._programs[key] = Programs(self._parts, plan.model_copy(update={"eval_batch": rounded}))
        return self._programs[key]


def load(path: str | os.PathLike[str]) -> Run:
    """Opens a run directory. It may have been moved, and its training data need not be there."""
    directory = RunDirectory(path)
    config = directory.config()
    parts, snapshot = build_parts(config, directory.schema()), read_latest(directory.checkpoints)
    if snapshot is None:
        raise RunError(f"{directory.path} has no checkpoint yet. Train on with --resume.")
    progress = Progress(**snapshot.progress)
    params = snapshot.groups["params" if progress.last_is_best else "best"]
    if {name: each.shape for name, each in params.items()} != {
        name: each.shape for name, each in parts.network.shapes.items()
    }:
        raise RunError(
            f"{directory.path}: the model in config.yaml does not fit the saved weights. Undo the edit to it."
        )
    summary = directory.summary(snapshot.step)
    if summary is None:
        note(f"{directory.path} is not finished; these are its weights as of step {snapshot.step:,}.")
        plan = directory.plan()
        unscored: dict[str, Any] = {"test": None, "baselines": {}, "timing": {}}
        summary = {**progress.summary(), "device": plan.device, "plan": plan.model_dump(), **unscored}
    return Run(config, parts, params, summary, directory)
