"""Kills at random moments, and two starts on one directory."""

import contextlib
import os
import random
import shutil
import signal
import subprocess
from pathlib import Path

from campaign.subjects import Subject, ended


def killed(subject: Subject, cold: bool, folder: Path, rng: random.Random) -> str:
    """With an empty cache, before the run has a plan; with a warm one, after the imports. A miss is drawn again."""
    out, cache = folder / "out", folder / "cache" if cold else None
    while True:
        process = subject.start(out, cache=cache)
        assert process.stderr
        cold or process.stderr.readline()
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(rng.uniform(0, subject.set_up_s if cold else subject.rest_s))
        if process.poll() is None:
            rng.choice([os.kill, os.killpg])(process.pid, signal.SIGKILL)  # alone, or with its workers and compiler
        if (end := ended(process)).status not in (0, -signal.SIGKILL):
            return subject.judged(end, out)
        if end.status and not (cold and (out / "meta.json").exists()):
            return subject.resumed(out, cache)
        shutil.rmtree(folder)
        folder.mkdir()


def started_twice(subject: Subject, folder: Path, rng: random.Random) -> str:
    more = ["--resume"] * rng.randrange(2)
    first, second = sorted(map(ended, [subject.start(folder / "out", *more) for _ in range(2)]))
    if second.fault or "in use by another process" not in second.errors:
        return f"FAILED: neither was refused: {second}"
    return subject.judged(first, folder / "out")
