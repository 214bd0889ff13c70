"""Claims, writes and reads a run directory.

These are the files that it deals with:

    meta.json       versions, checksums and the first config. It is written last, and makes the folder a run
    config.yaml     the config in effect
    plan.json       how the run is computed
    assets/         the data's schema, the guesses that were made in reading it, and the usual errors
    metrics.jsonl   the history
    checkpoints/    a folder for each kept step
    summary.json    the scores of a finished run
    refit/<steps>/  under train.refit, the run on all rows, in a directory like this one
    tracking.json   its id in each service under train.log_to
"""

import contextlib
import functools
import hashlib
import json
import os
import shutil
from collections.abc import Callable, Iterator
from typing import Any

from rnnjax._src.base.errors import ConfigError, RunError
from rnnjax._src.base.files import user_path, verify_checksum, with_checksum, with_nulls, write_atomically, write_json
from rnnjax._src.base.log import note
from rnnjax._src.base.yaml_documents import dump_yaml, parse_yaml
from rnnjax._src.config import register
from rnnjax._src.config.root import Config
from rnnjax._src.data.schema import Schema
from rnnjax._src.runtime.job import Job
from rnnjax._src.runtime.plan import Plan
from rnnjax._src.storage.format import DAMAGE, LOCK, damage_explained, locked, read_meta, write_meta
from rnnjax._src.storage.history import read_records
from rnnjax._src.storage.saved_run import DECODING_KEYS, SavedRun, changes_of_result
from rnnjax._src.storage.snapshot import Snapshot

_WRITTEN_BEFORE_META = {LOCK, "config.yaml", "plan.json", "assets"}  # all that a start killed half way can leave


def _require_readable(config: Config, config_yaml: str) -> None:
    """Raises `ConfigError` unless the text gives this config again."""
    changes = changes_of_result(config, Config.load(parse_yaml(config_yaml, "config")))
    if changes:
        key, given, read = changes[0]
        raise ConfigError(f"{key}: {given:.60} cannot be stored, as it reads back as {read:.60}. Give another value.")


class RunDirectory:
    """The directory of one run, which need not exist yet.

    Attributes:
        path: the directory.
        checkpoints: its folder of checkpoints.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = user_path(path, "the directory of a run")
        self.checkpoints = self.path / "checkpoints"
        self._schema_file = self.path / "assets" / "schema.json"

    @property
    def started(self) -> bool:
        """Whether it holds a run."""
        return os.path.exists(self.path / "meta.json")

    @contextlib.contextmanager
    def claimed(self, resume: bool) -> Iterator[None]:
        """Makes the directory and locks it for this process. One that holds a run is refused unless `resume`."""
        existed = os.path.exists(self.path)
        self._refuse_other_files()  # first, so that no lock file is left among them
        with locked(self.path, "run"):
            try:
                if self.started and not resume:
                    raise RunError(
                        f"{self.path} already holds a run. Pass --resume to continue it, or choose another --out."
                    )
                self._refuse_other_files()
                yield
            finally:
                if not existed and os.listdir(self.path) == [LOCK]:  # a run refused for its data leaves nothing behind
                    (self.path / LOCK).unlink()
                    self.path.rmdir()

    def _refuse_other_files(self) -> None:
        """Raises `RunError` if the directory has files that are not those of a run."""
        if self.started or not os.path.isdir(self.path):
            return
        names = {path.name for path in self.path.iterdir() if not path.name.endswith(".tmp")}
        left_by_killed_start = LOCK in names and names <= _WRITTEN_BEFORE_META
        if names and not left_by_killed_start:
            raise RunError(f"{self.path} has files in it, and no meta.json of a run. Choose a new or empty --out.")

    def record(self, config: Config, plan: Plan, job: Job) -> None:
        """Writes the config and the plan and, for a new run, all that identifies it, its data and its code.

        The config and the schema are read back, so that no run trains which could not be opened.
        """
        config_yaml = dump_yaml(config.model_dump())
        _require_readable(config, config_yaml)
        write_json(self.path / "plan.json", with_checksum(plan.model_dump()))
        write_atomically(self.path / "config.yaml", config_yaml)
        if self.started:
            return

        dataset = job.dataset
        self._schema_file.parent.mkdir(exist_ok=True)
        write_json(self._schema_file, dataset.schema.model_dump())
        write_json(self._schema_file.with_name("guesses.json"), dataset.notes)
        facts = {
            "data_fingerprint": dataset.fingerprint,
            "schema_checksum": hashlib.sha256(self._schema_file.read_bytes()).hexdigest(),
            "registered": register.used_by(config.model_dump()),
            "behaviour": job.behaviour,
            "first_config": config_yaml,  # as YAML, whose keys need not be text
        }
        self._read_schema(facts)
        write_meta(self.path / "meta.json", facts)  # last: it is what makes the folder a run

    def saved_run(self) -> SavedRun:
        """Reads and verifies all but the checkpoints, which are read on demand."""
        meta = self._read_meta()
        self._require_registered_parts(meta)
        return SavedRun(
            name=str(self.path),
            config=self._read_config(meta),
            schema=self._read_schema(meta),
            fingerprint=meta["data_fingerprint"],
            plan=self._read_plan(),
            records=read_records(self.path),
            latest=self.latest_reader(),
            behaviour=lambda: meta.get("behaviour"),
        )

    def latest_reader(self) -> Callable[[], Snapshot | None]:
        """Returns a function that reads the latest intact checkpoint, wherever the working directory is by then."""
        from rnnjax._src.storage.checkpoints import read_latest  # orbax is slow to import

        return functools.partial(read_latest, self.checkpoints.absolute())

    def summary(self, step: int) -> dict[str, Any] | None:
        """Returns the stored summary, if it is that of a run which finished at this step."""
        summary = self.latest_summary()
        return summary if summary and summary["steps"] == step else None

    def latest_summary(self) -> dict[str, Any] | None:
        """Returns the summary from when the run last finished, if it has."""
        summary = self._read_optional("summary.json", "so its test scores are gone until --resume computes them again")
        return with_nulls(summary)  # the first release stored NaN

    def refit(self, steps: int) -> "RunDirectory":
        """Returns the directory of the run that is trained on all rows for so many steps."""
        return RunDirectory(self.path / "refit" / str(steps))

    def refit_of(self, summary: dict[str, Any] | None) -> "RunDirectory | None":
        """Returns the directory of the finished refit that a summary of this run names, if it names one."""
        return self.refit(summary["refit"]["steps"]) if summary and summary.get("refit") else None

    def remove_other_refits(self, kept: "RunDirectory | None") -> None:
        """Removes the refits that belong to earlier lengths of this run."""
        for folder in (self.path / "refit").glob("*"):
            if kept is None or folder != kept.path:
                shutil.rmtree(folder, ignore_errors=True)

    @property
    def is_in_sweep(self) -> bool:
        """Whether it is one of a sweep's kept runs."""
        return (self.path.absolute().parent.parent / "sweep.json").exists()

    def calibration(self) -> dict[str, Any] | None:
        """Returns what was stored of the residuals on validation data, if anything."""
        return self._read_optional("assets/calibration.json", "so the usual errors are measured again")

    def write_calibration(self, calibration: dict[str, Any]) -> None:
        """Stores the residuals on validation data, for `calibration` to read."""
        write_json(self.path / "assets" / "calibration.json", with_checksum(calibration))

    def tracking_ids(self) -> dict[str, str]:
        """Returns the run's id in each service that it has been logged to."""
        return self._read_optional("tracking.json", "so the run is logged as a new one") or {}

    def write_tracking_ids(self, ids: dict[str, str]) -> None:
        """Stores the run's id in each service, so that a resume goes on logging to the same runs."""
        write_json(self.path / "tracking.json", with_checksum(ids))

    def config_document(self) -> dict[str, Any]:
        """Returns the stored config as plain values. Unlike `saved_run`, it needs none of the user's own parts."""
        self._read_meta()
        file = self.path / "config.yaml"
        with damage_explained(file):
            document = dict(parse_yaml(file.read_text(), str(file)))
        try:
            return Config.load(document).model_dump()  # with the defaults of keys that are newer than the run
        except ConfigError:
            return document

    def write_summary(self, summary: dict[str, Any]) -> None:
        """Stores the summary of a finished run."""
        write_json(self.path / "summary.json", with_checksum(summary))

    def _read_meta(self) -> dict[str, Any]:
        if os.path.exists(self.path / "sweep.json"):
            raise RunError(
                f"{self.path} is a sweep. Name one of the runs in {self.path / 'trials'}, or open all of it with "
                "rnnjax.Sweep.load."
            )
        if not self.started:
            raise RunError(f"{self.path} is not a run: it has no meta.json. Name the directory that training wrote.")
        return read_meta(self.path / "meta.json")

    def _require_registered_parts(self, meta: dict[str, Any]) -> None:
        """Raises `RunError` if the run uses a part of the user's own that this process has not registered."""
        used = [register.Registered(kind=kind, name=name, module=module) for kind, name, module in meta["registered"]]
        absent = register.missing(used)
        if absent:
            parts = ", ".join(f"the {part.kind} {part.name!r} (registered in {part.module!r})" for part in absent)
            raise RunError(
                f"{self.path} needs {parts}. A run never imports code: import the module that calls rnnjax.register "
                "first, or on the command line pass --import MODULE."
            )

    def _read_config(self, meta: dict[str, Any]) -> Config:
        """Reads config.yaml, which must still describe the run that was started."""
        file = self.path / "config.yaml"
        with damage_explained(file):
            if file.read_bytes() == meta["first_config"].encode():
                return Config.load(parse_yaml(meta["first_config"], str(file)))
            config = Config.load(file)
            first_config = Config.load(parse_yaml(meta["first_config"], "meta.json"))
        for key, old, new in changes_of_result(first_config, config):
            if key not in DECODING_KEYS:
                raise RunError(
                    f"{file} is damaged or was edited: {key} was {old} in training and is now {new}. Undo that."
                )
            note(f"{file}: {key} was {old} at first, and is now {new}.")
        return config

    def _read_schema(self, meta: dict[str, Any]) -> Schema:
        with damage_explained(self._schema_file):
            content = self._schema_file.read_bytes()
            if hashlib.sha256(content).hexdigest() != meta["schema_checksum"]:
                raise ValueError("its checksum does not match meta.json")
            return Schema.model_validate(json.loads(content))

    def _read_plan(self) -> Plan | None:
        document = self._read_optional("plan.json", "so the run is planned again")
        return Plan.model_validate(document) if document else None

    def _read_optional(self, name: str, consequence: str) -> dict[str, Any] | None:
        """Reads a checksummed file that a run can do without. Returns None if it is missing or damaged."""
        try:
            return verify_checksum(json.loads((self.path / name).read_text()))
        except FileNotFoundError:
            return None
        except DAMAGE:
            note(f"{self.path / name} is damaged, {consequence}.")
            return None
