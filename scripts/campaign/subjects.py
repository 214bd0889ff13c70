"""Defines the commands that faults befall, and judges what became of one."""

import dataclasses
import itertools
import json
import re
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
from benchmark.worker import CPU, environment

from rnnjax import Sweep, load
from rnnjax._src.storage.checkpoints import read_latest, saved_steps

# The good outcomes of a case. A bad one begins with "FAILED:" or "WRONG:".
SAME = "the unbroken result"
ROUNDED = "the same to rounding"
REFUSED = "refused by name"
OLDER = "the checkpoint before, with a note"
RESUMED = "the unbroken result, from what was saved"
BEGAN_AGAIN = "the unbroken result, with nothing saved yet"
GOOD = (SAME, ROUNDED, OLDER, REFUSED, RESUMED, BEGAN_AGAIN)
TIMEOUT_S = 600


class Ended(NamedTuple):
    """Holds a process's exit status, and what it wrote to stderr."""

    status: int
    errors: str

    @property
    def fault(self) -> str | None:
        """What is wrong with the way that it ended, whether or not it succeeded."""
        explained = self.status == 0 or (self.status in (1, 2) and "error: " in self.errors)
        if explained and "Traceback" not in self.errors:
            return None
        return f"status {self.status}: {self.errors[-1500:]}"


def started(*arguments: str | Path, cache: Path | None, **variables: str) -> "subprocess.Popen[str]":
    """Starts rnnjax in a session of its own, so that it can be killed with all its children."""
    settings = environment(**CPU, **variables) | {"RNNJAX_CACHE_DIR": str(cache or "")}
    command = [sys.executable, "-m", "rnnjax", *map(str, arguments)]
    return subprocess.Popen(
        command, env=settings, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True, start_new_session=True
    )


def ended(process: "subprocess.Popen[str]") -> Ended:
    errors = process.communicate(timeout=TIMEOUT_S)[1]
    return Ended(process.returncode, errors)


def result_of(folder: Path) -> dict[str, np.ndarray]:
    """Returns everything that must not depend on a fault: all of the state, the log and the scores."""
    if (folder / "sweep.json").exists():
        return _result_of_sweep(folder)
    run = load(folder)
    snapshot = read_latest(folder / "checkpoints")
    assert snapshot
    result = {}
    for group, arrays in snapshot.groups.items():
        for name, array in arrays.items():
            result[f"{group}/{name}"] = np.array(array)
    result["history"] = run.history.to_numpy()
    result["test"] = np.array([*(run.summary["test"] or {}).values()])
    return result


def _result_of_sweep(folder: Path) -> dict[str, np.ndarray]:
    sweep = Sweep.load(folder)
    result = {}
    for trial_id in sweep.runs:
        for name, array in result_of(folder / "trials" / str(trial_id)).items():
            result[f"{trial_id}/{name}"] = array
    result["trials"] = np.array([[trial["value"], *trial["params"].values()] for trial in sweep.summary["trials"]])
    return result


def _lines(file: Path) -> list[bytes]:
    """Returns the complete lines of a file that a kill may have cut short, or kept from being written."""
    return file.read_bytes().split(b"\n")[:-1] if file.exists() else []


def compared(ours: dict[str, np.ndarray], theirs: dict[str, np.ndarray], tolerance: float = 0) -> str:
    """Returns the outcome of comparing two results."""
    if ours.keys() != theirs.keys() or any(ours[name].shape != theirs[name].shape for name in ours):
        return "WRONG: other arrays"
    if all(np.array_equal(ours[name], theirs[name]) for name in ours):
        return SAME
    wrong = [name for name in ours if not np.allclose(ours[name], theirs[name], tolerance, tolerance)]
    return f"WRONG: {wrong[:3]}" if wrong else ROUNDED


@dataclasses.dataclass
class Subject:
    """A subject is a command with its config, and the result and the times that it has when nothing goes wrong."""

    command: str
    config: Path
    cache: Path  # warm
    set_up_s: float = 0.0  # with an empty cache, until it has a plan or its workers start
    rest_s: float = 0.0
    expected: dict[str, np.ndarray] = dataclasses.field(default_factory=dict)

    @property
    def unbroken(self) -> Path:
        return self.config.with_suffix("")

    def start(self, out: Path, *flags: str, cache: Path | None = None) -> "subprocess.Popen[str]":
        return started(self.command, self.config, "--out", out, *flags, cache=cache or self.cache)

    def run_unbroken(self) -> None:
        """Runs the command without a fault, which warms its cache, and records its result and its times."""
        began = time.monotonic()
        process = self.start(self.unbroken)
        said = list(itertools.takewhile(lambda line: not line.startswith(("plan:", "sweep:")), process.stderr or ()))
        self.set_up_s = time.monotonic() - began
        end = ended(process)
        if end.status:
            sys.exit("".join([*said, end.errors]))
        self.rest_s = time.monotonic() - began - self.set_up_s
        self.expected = result_of(self.unbroken)

    def resumed(self, out: Path, cache: Path | None) -> str:
        """Resumes the command, and returns the outcome.

        Starting again would give the same result, so it must also say that it continues from what was saved.
        """
        announcement = self._announcement_of_resuming(out)
        end = ended(self.start(out, "--resume", cache=cache))
        if announcement and not end.status and not re.search(announcement, end.errors):
            return f"FAILED: it did not say {announcement!r}: {end.errors}"
        outcome = self.judged(end, out)
        if outcome != SAME:
            return outcome
        return RESUMED if announcement else BEGAN_AGAIN

    def _announcement_of_resuming(self, out: Path) -> str | None:
        """Returns a pattern for what a resume must say about the work saved in `out`, or None if none is saved."""
        if self.command != "sweep":
            step = max(saved_steps(out / "checkpoints"), default=0)
            return f"resuming from step {step:,}\\.|had already finished" if step else None
        finished = sum(re.search(rb'"state":1\b', line) is not None for line in _lines(out / "journal.log"))
        if finished:
            return f"going on from {finished}/"
        unfinished = len(list(out.glob("checkpoints/[0-9]*.npz")))
        return f"resuming {unfinished} unfinished trial" if unfinished else None

    def judged(self, end: Ended, out: Path, tolerance: float = 0) -> str:
        """Returns the outcome of a process that should have written the unbroken result to `out`."""
        if end.status or end.fault:
            return f"FAILED: {end.fault or end.errors[-1500:]}"
        return compared(result_of(out), self.expected, tolerance)


def subjects(folder: Path, small: bool) -> dict[str, Subject]:
    """Writes the data and the configs of the subjects into the folder."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=(600, 16, 3)).astype(np.float32)
    np.savez(folder / "a.npz", x=x, y=x[:, -4:, 0].sum(1))
    words = np.array(["".join(letters) for letters in rng.choice(list("abcdefgh"), (300, 4))])
    (folder / "a.txt").write_text(" ".join(rng.choice(words, 200_000 if small else 3_000_000)))
    arrays = {"data": {"path": str(folder / "a.npz")}, "model": [{"type": "lstm", "size": 16}, {"type": "dropout"}]}
    rates = {"optimizer.lr": {"log_uniform": [1e-3, 1e-1]}}
    space = {**rates, "model.lstm.size": [8, 16]}
    split = [0.99, 0.005, 0.005]
    configs = {
        "training": arrays | {
            "optimizer": {"lr": 0.01, "schedule": "cosine", "clip_norm": 1.0},
            "train": {"batch_size": 16, "steps": 2000 if small else 8000, "eval_every": 100, "checkpoint_every": 250},
        },
        "cache": {
            "data": {"type": "text", "path": str(folder / "a.txt"), "tokenizer": "word", "window": 8, "split": split},
            "model": [{"type": "embedding", "size": 8}, {"type": "gru", "size": 8}],
            "train": {"batch_size": 8, "steps": 40, "checkpoint_every": 20},
        },
        "sweep": arrays | {
            "train": {"batch_size": 16, "steps": 200 if small else 1500},
            "sweep": {"trials": 8 if small else 48, "space": space, "group_size": 4, "workers": 2, "keep": 2},
        },
        "saving": arrays | {
            "train": {"batch_size": 16, "steps": 10_000, "checkpoint_every": 200},
            "sweep": {"trials": 4, "space": rates, "group_size": 2, "workers": 1, "keep": 1},
        },
    }  # fmt: skip
    found = {}
    for name, config in configs.items():
        (folder / f"{name}.yaml").write_text(json.dumps(config))
        command = "sweep" if name in ("sweep", "saving") else "train"
        found[name] = Subject(command=command, config=folder / f"{name}.yaml", cache=folder / f"{name}-cache")
    return found
