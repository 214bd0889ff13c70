"""A sweep's directory, and what may go on in it."""

import contextlib
import hashlib
import json
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import filelock

from rnnjax._src.run.config import Config
from rnnjax._src.run.devices import versions
from rnnjax._src.run.directory import FORMAT_VERSION, differences
from rnnjax._src.run.sweep_spec import SweepSpec
from rnnjax._src.spec.documents import dump_yaml
from rnnjax._src.spec.errors import RunError, without_passwords
from rnnjax._src.spec.files import write_atomically, write_json

_FREE_KEYS = {"workers", "group_size", "storage", "name", "keep"}


def identity_of(config: Config, spec: SweepSpec, fingerprint: str) -> dict[str, Any]:
    """What decides the trials and their results. Defaults stay out, so that a later version may add keys."""
    paths = {"path", "val_path", "test_path"}
    run = config.model_dump(mode="json", exclude={"execution": True, "data": paths}, exclude_defaults=True)
    free = _FREE_KEYS | ({"trials"} if spec.sampler != "grid" else set())
    search = spec.model_dump(mode="json", exclude=free, exclude_defaults=True)
    return {**run, "sweep": {**search, "keys": list(spec.space)}, "the data's content": fingerprint[:16]}


def study_name(spec: SweepSpec, identity: dict[str, Any]) -> str:
    """In a database, the same command finds the same study."""
    digest = hashlib.sha256(json.dumps(identity, sort_keys=True).encode()).hexdigest()[:12]
    return (spec.name or f"rnnjax-{digest}") if spec.storage else "sweep"


def require_same(place: Any, before: dict[str, Any], now: dict[str, Any]) -> None:
    for key, old, new in differences(before, now, ()):
        raise RunError(
            f"{place} holds another sweep: {key} was {old.replace('None', 'the default')} and is now "
            f"{new.replace('None', 'the default')}. Restore it, or start a new sweep."
        )


class SweepDirectory:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).expanduser()
        self.trials, self._meta = self.path / "trials", self.path / "sweep.json"

    def refuse_if_taken(self, resume: bool) -> None:
        if self._meta.exists():
            if not resume:
                raise RunError(
                    f"{self.path} already holds a sweep. Go on with it by --resume, or choose another --out."
                )
        elif self.path.is_dir() and any(not each.name.startswith(".") for each in self.path.iterdir()):
            raise RunError(f"{self.path} has files in it, and no sweep.json. Choose a new or empty --out.")

    @contextlib.contextmanager
    def claimed(self, spec: SweepSpec, identity: dict[str, Any], document: dict[str, Any]) -> Iterator[None]:
        """Machines that share a database may share the directory too."""
        with contextlib.ExitStack() as stack:
            try:
                self.path.mkdir(parents=True, exist_ok=True)
                stack.enter_context(filelock.FileLock(self.path / ".lock", timeout=-1 if spec.storage else 0))
            except filelock.Timeout:
                raise RunError(f"{self.path} is in use by another process. Wait, or choose another --out.") from None
            except OSError as error:
                raise RunError(f"{self.path}: cannot write there: {error.strerror}. Choose another --out.") from None
            self._record(identity | {"sweep.storage": "a database" if spec.storage else "its journal"})
            shown = document | {"sweep": document["sweep"] | {"storage": without_passwords(spec.storage or "") or None}}
            write_atomically(self.path / "config.yaml", dump_yaml(shown))
            if spec.storage:
                stack.close()
            else:
                for unfinished in self.trials.glob(".*"):
                    shutil.rmtree(unfinished, ignore_errors=True)
            yield

    def _record(self, identity: dict[str, Any]) -> None:
        if not self._meta.exists():
            return write_json(
                self._meta, {"format_version": FORMAT_VERSION, "versions": versions(), "identity": identity}
            )
        try:
            meta = json.loads(self._meta.read_text())
            newer, before = meta["format_version"] > FORMAT_VERSION, meta["identity"]
        except (OSError, ValueError, KeyError, TypeError):
            raise RunError(f"{self._meta} is damaged. Restore it from a copy.") from None
        if newer:
            raise RunError(f"{self.path} has the newer format version {meta['format_version']}. Upgrade rnnjax.")
        require_same(self.path, before, identity)
