"""The run directory: its files, its lock, and what may be resumed."""

import contextlib
import hashlib
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import filelock

from rnnjax._src.data.schema import Schema
from rnnjax._src.data.source import Dataset
from rnnjax._src.run import register
from rnnjax._src.run.config import Config
from rnnjax._src.run.devices import versions
from rnnjax._src.run.plan import Plan
from rnnjax._src.spec.documents import dump_yaml, spell
from rnnjax._src.spec.errors import RunError
from rnnjax._src.spec.files import write_atomically, write_json
from rnnjax._src.spec.notes import note

FORMAT_VERSION = 1
_LOCK = ".lock"
_BEFORE_META = {_LOCK, "config.yaml", "plan.json", "assets"}  # all that a start killed half way can leave
_MAY_CHANGE = (
    *("execution", "data.path", "data.val_path", "data.test_path"),  # the data is known by its fingerprint
    *("train.steps", "train.epochs", "train.eval_every", "train.checkpoint_every", "train.patience"),
)


class RunDirectory:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).expanduser()
        self.checkpoints = self.path / "checkpoints"
        self._schema = self.path / "assets" / "schema.json"

    @property
    def started(self) -> bool:
        return (self.path / "meta.json").exists()

    def _refuse_if_taken(self, resume: bool) -> None:
        if self.started:
            if not resume:
                raise RunError(f"{self.path} already holds a run. Go on with it by --resume, or choose another --out.")
        elif self.path.is_dir():
            names = {each.name for each in self.path.iterdir() if not each.name.endswith(".tmp")}
            if names and not (_LOCK in names and names <= _BEFORE_META):
                raise RunError(f"{self.path} has files in it, and no meta.json of a run. Choose a new or empty --out.")

    @contextlib.contextmanager
    def claimed(self, resume: bool) -> Iterator[None]:
        """Holds the lock, which the system releases if the process is killed."""
        existed = self.path.exists()
        lock = filelock.FileLock(self.path / _LOCK, timeout=0)
        try:
            self._refuse_if_taken(resume=True)
            self.path.mkdir(parents=True, exist_ok=True)
            lock.acquire()
        except filelock.Timeout:
            raise RunError(f"{self.path} is in use by another process. Wait for it, or choose another --out.") from None
        except OSError as error:
            raise RunError(f"{self.path}: cannot write a run there: {error.strerror}. Choose another --out.") from None
        try:
            self._refuse_if_taken(resume)
            yield
        finally:
            if not existed and os.listdir(self.path) == [_LOCK]:  # a run refused for its data leaves nothing behind
                (self.path / _LOCK).unlink()
                self.path.rmdir()
            lock.release()

    def record(self, config: Config, plan: Plan, dataset: Dataset) -> None:
        write_json(self.path / "plan.json", plan.model_dump())
        write_atomically(self.path / "config.yaml", dump_yaml(config.model_dump()))
        if not self.started:
            self._schema.parent.mkdir(exist_ok=True)
            write_json(self._schema, dataset.schema.model_dump())
            write_json(self._schema.with_name("guesses.json"), dataset.notes)
            meta = {
                "format_version": FORMAT_VERSION,
                "versions": versions(),
                "data_fingerprint": dataset.fingerprint,
                "schema_checksum": hashlib.sha256(self._schema.read_bytes()).hexdigest(),
                "registered": register.used_by(config.model_dump()),
            }
            write_json(self.path / "meta.json", meta)  # last: it is what makes the folder a run

    @contextlib.contextmanager
    def _reading(self, file: Path) -> Iterator[Path]:
        try:
            yield file
        except (OSError, ValueError, KeyError, TypeError) as error:
            reason = str(error).partition("\n")[0]
            raise RunError(f"{file} is missing or damaged ({reason}). Restore it from a copy.") from None

    def meta(self) -> dict[str, Any]:
        if not self.started:
            raise RunError(f"{self.path} is not a run: it has no meta.json. Name the directory that training wrote.")
        with self._reading(self.path / "meta.json") as file:
            meta = json.loads(file.read_text())
            if meta["format_version"] > FORMAT_VERSION:
                raise RunError(
                    f"{self.path} has format version {meta['format_version']}, and this rnnjax reads up to "
                    f"{FORMAT_VERSION}. Upgrade rnnjax."
                )
            absent = register.missing([register.Registered(*part) for part in meta["registered"]])
            return {"absent": absent, **{key: meta[key] for key in ("data_fingerprint", "schema_checksum")}}

    def config(self) -> Config:
        if absent := self.meta()["absent"]:
            parts = ", ".join(f"the {each.kind} {each.name!r} (registered in {each.module!r})" for each in absent)
            raise RunError(
                f"{self.path} needs {parts}. A run never imports code: import the module that calls rnnjax.register "
                "first, or on the command line pass --import MODULE."
            )
        with self._reading(self.path / "config.yaml") as file:
            return Config.load(file)

    def schema(self) -> Schema:
        with self._reading(self._schema) as file:
            content = file.read_bytes()
            if hashlib.sha256(content).hexdigest() != self.meta()["schema_checksum"]:
                raise ValueError("its checksum does not match meta.json")
            return Schema.model_validate(json.loads(content))

    def plan(self) -> Plan:
        with self._reading(self.path / "plan.json") as file:
            return Plan.model_validate(json.loads(file.read_text()))

    def summary(self, step: int) -> dict[str, Any] | None:
        """That of a run which finished at this step."""
        with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
            summary = json.loads((self.path / "summary.json").read_text())
            return summary if summary["steps"] == step else None
        return None

    def write_summary(self, summary: dict[str, Any]) -> None:
        write_json(self.path / "summary.json", summary)

    def require_same_data(self, dataset: Dataset, remedy: str) -> None:
        if dataset.fingerprint != self.meta()["data_fingerprint"]:
            raise RunError(f"{self.path} was trained on other data: the content has changed since. {remedy}")

    def require_same_run(self, config: Config) -> None:
        before = self.config()
        for key, old, new in differences(before.model_dump(), config.model_dump(), ()):
            if not key.startswith(_MAY_CHANGE):
                raise RunError(
                    f"{self.path} cannot resume: {key} was {old} and is now {new}. Only the run's length, its "
                    "intervals, paths and execution may change. Restore it, or train into a new directory."
                )
        longer = (before.train.steps, before.train.epochs) != (config.train.steps, config.train.epochs)
        if longer and config.optimizer.schedule != "constant":
            note(f"the {config.optimizer.schedule} schedule now spans the new length, so the learning rate jumps.")


def differences(old: Any, new: Any, path: tuple[Any, ...]) -> Iterator[tuple[str, str, str]]:
    if isinstance(old, dict) and isinstance(new, dict):
        for key in {**old, **new}:
            yield from differences(old.get(key), new.get(key), (*path, key))
    elif path == ("model",) and len(old or ()) != len(new or ()):
        yield "model", f"{len(old)} layers", f"{len(new)} layers"
    elif path == ("model",):
        for at, layers in enumerate(zip(old, new, strict=True)):
            yield from differences(*layers, (*path, at))
    elif old != new:
        yield spell(path), repr(old), repr(new)
