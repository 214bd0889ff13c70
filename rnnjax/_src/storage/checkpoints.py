"""Writes and reads checkpoints through orbax: asynchronous, checksummed, and made of flat names and plain arrays.

A checkpoint is a folder, named for its step, that holds:

    manifest/    the step, the host's `Progress`, and a checksum of each array
    arrays/      the arrays, in orbax's format
    large/       those that are too large to copy, or empty, as .npy files
    files.json   a digest of each file, so that damage is named even where orbax would not notice it
"""

import contextlib
import hashlib
import json
import shutil
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from types import TracebackType

import numpy as np
import orbax.checkpoint as ocp

from rnnjax._src.base.errors import RunError, TrainingError
from rnnjax._src.base.files import plain_alias, verify_checksum, with_checksum, write_json
from rnnjax._src.base.host_arrays import fingerprint, is_large
from rnnjax._src.base.log import note
from rnnjax._src.base.wording import first_line
from rnnjax._src.runtime.state import Arrays
from rnnjax._src.storage.orbax_support import (
    NpyHandler,
    NpySave,
    restore_arrays,
    single_process_options,
    wait_for_abandoned_work,
    without_tracebacks,
)
from rnnjax._src.storage.snapshot import GROUPS, Snapshot

KEPT = 2  # the latest, and one to fall back on
_DIGESTS = "files.json"
_STARTING_A_SAVE = threading.Lock()  # orbax tells saves apart by one counter for the whole process
_ESCAPED_DOT = "%2E"
_FULL_DISK_WORDS = ("No space left", "quota exceeded", "ENOSPC")


def _flattened(groups: dict[str, Arrays]) -> Arrays:
    """Names each array "group.name". Dots are escaped and slashes become dots, as orbax makes folders of keys."""
    arrays = {}
    for group, members in groups.items():
        for name, array in members.items():
            if array.size or group != "carry":  # an empty carry is made again from its shape
                dotted = name.replace(".", _ESCAPED_DOT).replace("/", ".")
                arrays[f"{group}.{dotted}"] = array
    return arrays


def _grouped(arrays: Arrays) -> dict[str, Arrays]:
    """Undoes `_flattened`."""
    groups: dict[str, Arrays] = {group: {} for group in GROUPS}
    for flat_name, array in arrays.items():
        group, _, name = flat_name.partition(".")
        groups[group][name.replace(".", "/").replace(_ESCAPED_DOT, ".")] = array
    return groups


def _checksums(arrays: Arrays) -> dict[str, str]:
    """Returns a checksum of each array, as orbax silently restores a flipped bit as a wrong value."""
    return {name: fingerprint([np.atleast_1d(array)]) for name, array in arrays.items()}


def _file_digests(checkpoint: Path) -> dict[str, str]:
    """Returns the SHA-256 of a checkpoint's files. An .npy file has none, as its array's checksum covers it."""
    digests = {}
    for path in checkpoint.rglob("*"):
        if path.is_file() and _DIGESTS not in path.name and path.suffix != ".npy":
            with path.open("rb") as file:
                digests[path.relative_to(checkpoint).as_posix()] = hashlib.file_digest(file, "sha256").hexdigest()
    return digests


def _verify_files(checkpoint: Path) -> None:
    """Raises `ValueError` if a file differs from its stored digest."""
    stored = checkpoint / _DIGESTS
    if not stored.exists():  # a kill may have come before it; the arrays' own checksums then stand alone
        return
    found = _file_digests(checkpoint)
    for name, digest in json.loads(stored.read_text()).items():
        if found.get(name) != digest:
            raise ValueError(f"{name} has changed")


def _read(folder: Path, step: int) -> Snapshot:
    checkpoint = folder / str(step)
    _verify_files(checkpoint)
    manifest = verify_checksum(json.loads((checkpoint / "manifest" / "metadata").read_text()))
    arrays = NpyHandler().restore(checkpoint / "large")
    small = [name for name in manifest["checksums"] if name not in arrays]
    if small:
        arrays |= restore_arrays(checkpoint / "arrays", small)
    if manifest["step"] != step or manifest["checksums"] != _checksums(arrays):
        raise ValueError("its checksums do not match")
    return Snapshot(step=step, groups=_grouped(arrays), progress=manifest["progress"])


def saved_steps(folder: Path) -> list[int]:
    """Lists the steps that have a checkpoint, intact or not, from the oldest."""
    return sorted(int(path.name) for path in folder.glob("*") if path.name.isdecimal())


def read_latest(folder: Path) -> Snapshot | None:
    """Reads the newest checkpoint that is intact. Returns None if there is none at all, and raises if all are bad."""
    steps = saved_steps(folder)
    if not steps:
        return None
    for step in reversed(steps):
        try:
            with without_tracebacks():
                return _read(folder.absolute(), step)
        except Exception as error:  # damage surfaces as almost any type
            reason = first_line(error, 120) or type(error).__name__
            note(f"the checkpoint {folder / str(step)} is damaged ({reason}); trying the one before it.")
    raise RunError(f"{folder}: every checkpoint is damaged: {steps}. Restore a copy, or train into a new directory.")


class CheckpointWriter(contextlib.AbstractContextManager):
    """Saves snapshots in the background and keeps the last `KEPT`. Leaving its context waits for the last one.

    The first checkpoint is read back, so that a run which could not be opened stops there and not at its end.

    Args:
        folder: where the checkpoints are.
        start: the step of the checkpoint that the run resumes from, or 0.
    """

    def __init__(self, folder: Path, start: int) -> None:
        self._folder = folder.absolute()
        self._pending_step: int | None = None  # saved or being saved, and still without its file digests
        self._has_read_back = False
        self._set_aside_damaged(start)
        self._remove_partial()
        options = ocp.CheckpointManagerOptions(
            preservation_policy=ocp.checkpoint_managers.LatestN(KEPT),
            multiprocessing_options=single_process_options(),
            async_options=ocp.AsyncOptions(create_directories_asynchronously=False),
            create=False,
        )
        with contextlib.ExitStack() as stack, self._failure_explained():
            stack.enter_context(without_tracebacks())
            self._folder.mkdir(exist_ok=True)
            self._manager = ocp.CheckpointManager(stack.enter_context(plain_alias(self._folder)), options=options)
            self._stack = stack.pop_all()

    def save(self, snapshot: Snapshot) -> None:
        """Returns once the arrays may change, while files are still being written. A later call raises a failure."""
        arrays = _flattened(snapshot.groups)
        manifest = with_checksum(
            {"step": snapshot.step, "progress": snapshot.progress, "checksums": _checksums(arrays)}
        )
        # orbax cannot save an empty array.
        large = {name: array for name, array in arrays.items() if is_large(array) or not array.size}
        small = {name: np.array(array) for name, array in arrays.items() if name not in large}

        items: dict[str, ocp.args.CheckpointArgs] = {"manifest": ocp.args.JsonSave(manifest)}
        if small:
            items["arrays"] = ocp.args.StandardSave(small)
        if large:
            items["large"] = NpySave(large)
        with self._failure_explained():
            self._complete_pending()
            with _STARTING_A_SAVE:
                self._manager.save(snapshot.step, args=ocp.args.Composite(**items), force=True)
        self._pending_step = snapshot.step

    def finish(self) -> None:
        """Waits until the last checkpoint is whole on the disk."""
        with self._failure_explained():
            self._complete_pending()

    def check(self) -> None:
        """Raises a failure of the writing in the background, or completes a checkpoint that it is done with."""
        with self._failure_explained():
            self._manager.check_for_errors()
            if not self._manager.is_saving_in_progress():
                self._complete_pending()

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        with self._stack:
            try:
                # Unless the manager is closed, the last save is lost, silently.
                with self._failure_explained(), contextlib.closing(self._manager):
                    self._complete_pending()
            except TrainingError:
                if error is None:  # or it would hide the error that ended the run
                    raise
            finally:
                self._remove_partial()

    def _complete_pending(self) -> None:
        """Waits for the last save, and writes the digests of its files."""
        if self._pending_step is None:
            return
        step = self._pending_step
        checkpoint = self._folder / str(step)
        self._pending_step = None
        self._manager.wait_until_finished()
        write_json(checkpoint / _DIGESTS, _file_digests(checkpoint))
        if not self._has_read_back:
            self._read_back(step)

    def _read_back(self, step: int) -> None:
        self._has_read_back = True
        try:
            _read(self._folder, step)
        except Exception as error:  # damage surfaces as almost any type
            self._set_aside_damaged(step - 1)
            raise TrainingError(
                f"{self._folder / str(step)}: this checkpoint was written, but cannot be read back "
                f"({first_line(error, 120)}). Train into a directory with a plain name, or on another disk."
            ) from error

    def _set_aside_damaged(self, start: int) -> None:
        """Moves away the checkpoints past `start`. They are damaged, and orbax would not save at or below them."""
        for step in saved_steps(self._folder):
            if step > start:
                (self._folder / str(step)).rename(self._folder.parent / f"damaged-checkpoint-{step}-{int(time.time())}")

    def _remove_partial(self) -> None:
        for partial in self._folder.glob("*.orbax-checkpoint-tmp*"):
            shutil.rmtree(partial, ignore_errors=True)

    @contextlib.contextmanager
    def _failure_explained(self) -> Iterator[None]:
        try:
            yield
        except TrainingError:
            raise
        except Exception as error:  # tensorstore reports a full disk as a ValueError
            wait_for_abandoned_work()
            reason = first_line(error)
            if any(words in str(error) for words in _FULL_DISK_WORDS):
                reason = "no space left on the disk"
            raise TrainingError(
                f"{self._folder}: cannot write a checkpoint: {reason}. Make room, then resume."
            ) from error
