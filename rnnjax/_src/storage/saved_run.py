"""Describes a run that can be resumed, from disk or from memory, and checks what may change when it is."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from rnnjax._src.base.errors import RunError
from rnnjax._src.base.log import note
from rnnjax._src.base.yaml_documents import format_key_path
from rnnjax._src.config.root import Config
from rnnjax._src.data.schema import Schema
from rnnjax._src.data.source import PATH_KEYS, Dataset
from rnnjax._src.runtime.behaviour import Behaviour, note_changed_code, note_unrecorded_code
from rnnjax._src.runtime.job import ModelBundle
from rnnjax._src.runtime.plan import Plan
from rnnjax._src.storage.history import Record
from rnnjax._src.storage.snapshot import Snapshot

_MAY_CHANGE = (
    "execution",
    # The data is known by its fingerprint, wherever it lies.
    *(f"data.{key}" for key in PATH_KEYS),
    "data.encoding",
    "train.steps",
    "train.epochs",
    "train.eval_every",
    "train.checkpoint_every",
    "train.patience",
    "train.refit",
    "train.init_from",
    "train.callbacks",
    "train.log_to",
)
# These change predictions, but no update.
DECODING_KEYS = ("task.beam", "task.length_penalty", "task.max_length", "task.threshold")


class Difference(NamedTuple):
    """A key whose value differs between two configs, with both values as text for a message."""

    key: str
    old: str
    new: str


def differences(old: Any, new: Any, path: tuple[str | int, ...] = ()) -> Iterator[Difference]:
    """Compares two config documents key by key, and their models layer by layer."""
    if isinstance(old, dict) and isinstance(new, dict):
        for key in old | new:
            yield from differences(old.get(key), new.get(key), (*path, key))
    elif path == ("model",) and len(old or ()) != len(new or ()):
        yield Difference(key="model", old=f"{len(old)} layers", new=f"{len(new)} layers")
    elif path == ("model",):
        for index, (old_layer, new_layer) in enumerate(zip(old, new, strict=True)):
            yield from differences(old_layer, new_layer, (*path, index))
    elif old != new and repr(old) != repr(new):  # a NaN is unequal to itself
        yield Difference(key=format_key_path(path), old=repr(old), new=repr(new))


def changes_of_result(before: Config, now: Config) -> list[Difference]:
    """Lists the differences between two configs, except in the run's length, intervals, paths and execution."""
    found = differences(before.model_dump(), now.model_dump())
    return [difference for difference in found if not difference.key.startswith(_MAY_CHANGE)]


@dataclasses.dataclass(frozen=True)
class SavedRun:
    """All that is needed to resume a run or to predict with it.

    Attributes:
        name: what messages call it, which is its directory if it has one.
        config: the config that it last trained with.
        schema: how its data was turned into the model's inputs and targets.
        fingerprint: a digest of that data's content.
        plan: the plan that it last trained under, unless that is lost.
        records: its history.
        latest: reads its latest intact checkpoint, or returns None if it has none.
        behaviour: gives what the user's own code computed when training began, or None if that was not recorded.
    """

    name: str
    config: Config
    schema: Schema
    fingerprint: str
    plan: Plan | None
    records: list[Record]
    latest: Callable[[], Snapshot | None]
    behaviour: Callable[[], Behaviour | None] = dict

    def in_memory(self) -> "SavedRun":
        """Reads the latest checkpoint now, so that the run outlives its directory."""
        snapshot = self.latest()
        return dataclasses.replace(self, name="this run", latest=lambda: snapshot)

    def require_same_data(self, dataset: Dataset, remedy: str) -> None:
        """Raises `RunError`, which ends in `remedy`, unless the run was trained on this data."""
        if dataset.fingerprint != self.fingerprint:
            raise RunError(f"{self.name} was trained on other data: the content has changed since. {remedy}")

    def note_changed_code(self, bundle: ModelBundle) -> None:
        """Says if the user's own code in this model does not compute what it did in training."""
        behaviour = self.behaviour()
        if behaviour is not None:
            note_changed_code(self.name, behaviour, bundle.network, bundle.task)
        else:
            note_unrecorded_code(self.name, bundle.network, bundle.precision)

    def require_same_run(self, config: Config) -> None:
        """Raises `RunError` unless the run can resume under this config."""
        for key, old, new in changes_of_result(self.config, config):
            if key not in DECODING_KEYS:
                raise RunError(
                    f"{self.name} cannot resume: {key} was {old} and is now {new}. Only the run's length, its "
                    "intervals, paths and execution may change. Restore it, or start a new run with train.init_from."
                )
        before = self.config.train
        length_changed = before.steps != config.train.steps or before.epochs != config.train.epochs
        if length_changed and config.optimizer.spans_the_run:
            note(f"the {config.optimizer.schedule} schedule now spans the new length, so the learning rate jumps.")

    def dataset_to_resume_on(self, dataset: Dataset) -> Dataset:
        """Returns the dataset to resume on. It must be the run's own, or an iterator that has moved on since."""
        if dataset.live and dataset.live.continuing and dataset.fingerprint != self.fingerprint:
            note(
                "this iterator does not begin as the first one did, so it is taken to go on from there. "
                "What was read ahead before and not trained on is skipped."
            )
            return dataset.live.continuing(self.schema)
        self.require_same_data(dataset, "Restore it, or train into a new directory.")
        if self.schema.vocab != dataset.schema.vocab:  # an older run counted the ids in the padding of live data
            return dataclasses.replace(dataset, schema=self.schema)
        return dataset
