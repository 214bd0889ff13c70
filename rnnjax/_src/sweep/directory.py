"""Claims, writes and reads a sweep's directory, and checks that a resume continues the same sweep."""

import contextlib
import hashlib
import json
import os
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from rnnjax._src.base.errors import RunError, without_passwords
from rnnjax._src.base.files import user_path, verify_checksum, with_checksum, write_atomically, write_json
from rnnjax._src.base.log import held_notes
from rnnjax._src.base.yaml_documents import dump_yaml
from rnnjax._src.config.root import Config
from rnnjax._src.config.sweep import SweepSpec
from rnnjax._src.data.source import PATH_KEYS
from rnnjax._src.runtime.behaviour import note_changed_code
from rnnjax._src.runtime.job import Job
from rnnjax._src.storage.format import DAMAGE, locked, read_meta, write_meta
from rnnjax._src.storage.run_directory import RunDirectory
from rnnjax._src.storage.saved_run import SavedRun, differences

_FREE_KEYS = {"workers", "group_size", "storage", "name", "keep"}  # of `sweep`; a resume may change them
_CONTENT = "the data's content"
Identity = dict[str, Any]  # JSON


def identity_of(config: Config, spec: SweepSpec, fingerprint: str) -> Identity:
    """Returns all that decides the trials and their results. Defaults stay out, so a later version may add keys."""
    run = config.model_dump(mode="json", exclude={"execution": True, "data": PATH_KEYS}, exclude_defaults=True)
    if "log_to" in run.get("train", {}):
        del run["train"]["log_to"]
    free = set(_FREE_KEYS)
    if spec.sampler != "grid":  # whose points depend on how many are drawn
        free.add("trials")
    search = spec.model_dump(mode="json", exclude=free, exclude_defaults=True)
    return {**run, "sweep": {**search, "keys": list(spec.space)}, _CONTENT: fingerprint[:16]}


def study_name(spec: SweepSpec, identity: Identity) -> str:
    """Names the study, so that in a database the same command finds the same one."""
    if not spec.storage:
        return "sweep"
    digest = hashlib.sha256(json.dumps(identity, sort_keys=True).encode()).hexdigest()[:12]
    return spec.name or f"rnnjax-{digest}"


def require_same(place: str | Path, before: Identity, now: Identity) -> None:
    """Refuses to go on with a directory or a study that belongs to another sweep."""
    # The data is known by its content, however that is encoded.
    difference = next((found for found in differences(before, now) if found.key != "data.encoding"), None)
    if difference is not None:
        key, old, new = difference
        raise RunError(
            f"{place} holds another sweep: {key} was {old.replace('None', 'the default')} and is now "
            f"{new.replace('None', 'the default')}. Restore it, or start a new sweep."
        )


class SweepDirectory:
    """The folder that a sweep writes to.

    Attributes:
        path: the folder.
        trials: the folder of the kept runs.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = user_path(path, "the directory of a sweep")
        self.trials = self.path / "trials"
        self._meta = self.path / "sweep.json"

    def refuse_if_taken(self, resume: bool) -> None:
        """Refuses a folder with other files in it, or one with a sweep that is not to be resumed."""
        if self._meta.exists():
            if not resume:
                raise RunError(
                    f"{self.path} already holds a sweep. Continue it with --resume, or choose another --out."
                )
        elif self.path.is_dir() and any(not file.name.startswith(".") for file in self.path.iterdir()):
            raise RunError(f"{self.path} has files in it, and no sweep.json. Choose a new or empty --out.")

    def metric(self) -> str | None:
        """Returns the metric that ranks the trials of the folder's sweep, if it already holds one."""
        return read_meta(self._meta)["identity"]["sweep"].get("metric", "loss") if self._meta.exists() else None

    @contextlib.contextmanager
    def claimed(
        self, spec: SweepSpec, identity: Identity, document: dict[str, Any], jobs: Iterable[Job]
    ) -> Iterator[None]:
        """Records the sweep in the folder and holds its lock. Machines that share a database share the folder too.

        `jobs` have the user's own code, whose behaviour is recorded or compared with the record.
        """
        with contextlib.ExitStack() as lock:
            lock.enter_context(locked(self.path, "sweep", wait=bool(spec.storage)))
            self._record(identity | {"sweep.storage": "a database" if spec.storage else "its journal"}, jobs)
            masked_url = without_passwords(spec.storage) if spec.storage else None
            shown = document | {"sweep": document["sweep"] | {"storage": masked_url}}
            write_atomically(self.path / "config.yaml", dump_yaml(shown))
            if spec.storage:
                lock.close()
            else:
                for half_written in self.trials.glob(".*"):
                    shutil.rmtree(half_written, ignore_errors=True)
            yield

    def kept_runs(self) -> list[SavedRun]:
        """Returns the runs that the sweep has kept so far. A damaged one is left out here, and named when it ends."""
        runs = []
        for folder in self.trials.glob("[0-9]*"):
            with contextlib.suppress(RunError), held_notes():
                runs.append(RunDirectory(folder).saved_run())
        return runs

    def holds_other_data(self, identity: Identity) -> bool:
        """Tells whether the folder has a sweep whose data differs from this one's."""
        return self._meta.exists() and read_meta(self._meta)["identity"][_CONTENT] != identity[_CONTENT]

    def _record(self, identity: Identity, jobs: Iterable[Job]) -> None:
        if not self._meta.exists():
            write_meta(self._meta, {"identity": identity, "behaviour": [job.behaviour for job in jobs]})
            return
        meta = read_meta(self._meta)
        require_same(self.path, meta["identity"], identity)
        for behaviour, job in zip(meta.get("behaviour", ()), jobs, strict=False):
            note_changed_code(str(self.path), behaviour, job.bundle.network, job.bundle.task)

    def write_summary(self, summary: dict[str, Any]) -> None:
        """Stores the summary of a finished sweep."""
        write_json(self.path / "summary.json", with_checksum(summary))

    def summary(self) -> dict[str, Any]:
        """Reads the summary of a finished sweep."""
        if not self._meta.exists():
            raise RunError(f"{self.path} is not a sweep: it has no sweep.json. Name the directory that one wrote.")
        read_meta(self._meta)  # refuses a newer format
        try:
            return verify_checksum(json.loads((self.path / "summary.json").read_text()))
        except DAMAGE:
            raise RunError(
                f"{self.path / 'summary.json'} is missing or damaged. Run the sweep again with --resume, which keeps "
                "the finished trials."
            ) from None
