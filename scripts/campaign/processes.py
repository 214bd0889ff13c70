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
    """A moment after the end is drawn again. With a warm cache, the imports are over first."""
    out, cache = folder / "out", folder / "cache" if cold else None
    while True:
        process = subject.start(out, cache=cache)
        assert process.stderr
        cold or process.stderr.readline()
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(rng.uniform(0, subject.seconds))
        if process.poll() is None:
            rng.choice([os.kill, os.killpg])(process.pid, signal.SIGKILL)  # alone, or with its workers and compiler
        if (end := ended(process)).status == -signal.SIGKILL:
            return subject.judged(ended(subject.start(out, "--resume", cache=cache)), out)
        if end.status:
            return subject.judged(end, out)
        shutil.rmtree(folder)
        folder.mkdir()


def started_twice(subject: Subject, folder: Path, rng: random.Random) -> str:
    """One must be refused, unless both may resume and the other has already finished."""
    more = ["--resume"] * rng.randrange(2)
    first, second = sorted(map(ended, [subject.start(folder / "out", *more) for _ in range(2)]))
    if second.fault or (second.status != 2 and not more):
        return f"FAILED: {second.fault or 'neither was refused'}"
    return subject.judged(first, folder / "out")
