"""Checkpoints of a sweep's unfinished trials.

Each seed of a trial has one .npz file, which is replaced whole and removed when the trial ends. An orbax checkpoint
takes far longer to write, and a group has up to a thousand trials to save at once.
"""

import contextlib
import dataclasses
import json
import shutil
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from rnnjax._src.base.files import atomic_file
from rnnjax._src.base.log import note
from rnnjax._src.engine.step import Hyper
from rnnjax._src.runtime.plan import Plan
from rnnjax._src.runtime.state import Arrays, HostState
from rnnjax._src.storage.format import DAMAGE
from rnnjax._src.storage.snapshot import GROUPS, Snapshot
from rnnjax._src.training.callbacks.checkpoints import Checkpoints, SaveTimer
from rnnjax._src.training.loop import Loop
from rnnjax._src.training.trial_state import TrialState

# Far more often than a run, since a save is cheap and a kill costs every trial in the making its work.
TRIAL_CHECKPOINT_EVERY_S = 3.0
TRIAL_CHECKPOINT_SHARE = 0.02
_FACTS = "facts"  # the one member of a file that is JSON, and not a part of the state
_ZIP_DAMAGE = (*DAMAGE, zipfile.BadZipFile, EOFError, RuntimeError)  # the last for a flipped flag or method


@dataclasses.dataclass(frozen=True)
class TrialFile:
    """The checkpoint of one seed of one trial.

    Attributes:
        path: where it is, if it exists.
        owner: the study's name and the trial's parameters. A file of another trial with this id is passed over.
    """

    path: Path
    owner: Mapping[str, Any]

    def write(self, trial: TrialState, state: HostState, seconds: Mapping[str, float]) -> None:
        """Stores the trial as of its present step. The zip format keeps a checksum of each array."""
        snapshot = trial.snapshot(state)
        arrays = {
            f"{group}/{name}": array for group, members in snapshot.groups.items() for name, array in members.items()
        }
        facts = {
            "owner": self.owner,
            "progress": snapshot.progress,
            "records": trial.records,
            "plan": trial.plan.model_dump() if trial.plan else None,
            "seconds": seconds,
            "dtypes": {name: array.dtype.name for name, array in arrays.items()},  # .npy has no name for bfloat16
        }
        members: dict[str, Any] = {_FACTS: np.array(json.dumps(facts).encode()), **arrays}
        self.path.parent.mkdir(exist_ok=True)
        with atomic_file(self.path) as file:
            np.savez(file, **members)

    def read(self, hyper: Hyper) -> TrialState | None:
        """Returns the trial as it was stored, or None if it has no intact checkpoint."""
        try:
            facts, groups = _read(self.path)
        except _ZIP_DAMAGE:
            return None
        if facts["owner"] != json.loads(json.dumps(self.owner)):
            return None
        snapshot = Snapshot(step=facts["progress"]["step"], groups=groups, progress=facts["progress"])
        trial = TrialState.restored(hyper, snapshot, facts["records"])
        trial.plan = Plan.model_validate(facts["plan"])
        trial.seconds = facts["seconds"]
        return trial


def _read(path: Path) -> tuple[dict[str, Any], dict[str, Arrays]]:
    """Returns a file's facts, and its arrays by group. Raises one of `_ZIP_DAMAGE` if anything is amiss."""
    groups: dict[str, Arrays] = {group: {} for group in GROUPS}
    with path.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
        if archive.zip is None or archive.zip.testzip() is not None:
            raise ValueError("a checksum does not match")
        facts = json.loads(archive[_FACTS].item())
        for member, dtype in facts["dtypes"].items():
            group, _, name = member.partition("/")
            groups[group][name] = archive[member].view(dtype)
    return facts, groups


class CheckpointFolder:
    """The folder `checkpoints` of a sweep. It exists only while the sweep is unfinished."""

    def __init__(self, sweep_path: Path) -> None:
        self.path = sweep_path / "checkpoints"

    def file(self, trial_id: int, repeat: int, owner: Mapping[str, Any]) -> TrialFile:
        """Returns the checkpoint of a trial under the `repeat`-th of its seeds."""
        return TrialFile(self.path / f"{trial_id}-{repeat}.npz", owner)

    def intact_trials(self) -> set[int]:
        """Returns the ids of the trials that have a checkpoint, and names each file that is damaged."""
        ids = set()
        for path in sorted(self.path.glob("[0-9]*.npz")):
            try:
                _read(path)
                ids.add(int(path.stem.partition("-")[0]))
            except FileNotFoundError:  # another machine has just ended that trial
                pass
            except _ZIP_DAMAGE:
                note(f"the checkpoint {path} is damaged, so that trial starts again from its first step.")
        return ids

    def remove_partial_files(self) -> None:
        """Removes what a kill left half written. No worker may be running."""
        for path in self.path.glob(".*.tmp"):
            with contextlib.suppress(OSError):
                path.unlink()

    def remove(self) -> None:
        """Removes the folder, once every trial has ended."""
        shutil.rmtree(self.path, ignore_errors=True)


class TrialCheckpoints(Checkpoints):
    """Saves a worker's trials: the group in the loop, and with it those that wait on the host for their next rung."""

    def __init__(self) -> None:
        super().__init__(SaveTimer(TRIAL_CHECKPOINT_EVERY_S, TRIAL_CHECKPOINT_SHARE))
        self._files: dict[TrialState, TrialFile] = {}

    def track(self, trial: TrialState, file: TrialFile) -> None:
        """Saves this trial to that file from now on."""
        self._files[trial] = file

    def forget(self, trial: TrialState) -> None:
        """Removes the checkpoint of a trial whose result is in the study."""
        file = self._files.pop(trial, None)
        if file:
            file.path.unlink(missing_ok=True)

    def write(self, loop: Loop, states: dict[TrialState, HostState]) -> None:
        for trial, state in states.items():
            self._files[trial].write(trial, state, loop.seconds_of(trial))
        self.save_parked()

    def save_parked(self) -> None:
        """Saves the trials on the host that have trained since their last checkpoint."""
        for trial, file in self._files.items():
            if trial.parked is None or trial.failure or trial.step == trial.saved_step:
                continue
            file.write(trial, trial.parked, trial.seconds)
            trial.saved_step = trial.step
