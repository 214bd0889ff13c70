"""Kills processes at random moments and at delicate ones, and starts two on one directory."""

import contextlib
import os
import random
import shutil
import signal
import subprocess
import time
from collections.abc import Callable
from pathlib import Path

import psutil

from campaign.subjects import Subject, ended


def killed(subject: Subject, cold: bool, folder: Path, rng: random.Random) -> str:
    """Kills the subject, and resumes it. A kill that misses its moment is drawn again.

    With an empty (`cold`) cache the kill comes before the run has a plan, and with a warm one after the imports.
    """
    out = folder / "out"
    cache = folder / "cache" if cold else None
    while True:
        process = subject.start(out, cache=cache)
        assert process.stderr
        if not cold:
            process.stderr.readline()  # its first line comes after the imports
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(rng.uniform(0, subject.set_up_s if cold else subject.rest_s))
        if process.poll() is None:
            rng.choice([os.kill, os.killpg])(process.pid, signal.SIGKILL)  # alone, or with its workers and compiler
        end = ended(process)
        if end.status not in (0, -signal.SIGKILL):
            return subject.judged(end, out)
        if end.status and not (cold and (out / "meta.json").exists()):
            return subject.resumed(out, cache)
        shutil.rmtree(folder)
        folder.mkdir()


def _kill_when(process: "subprocess.Popen[str]", is_due: Callable[[], bool], rng: random.Random) -> bool:
    """Kills a process, alone or with its children, as soon as `is_due`. Returns False if it has ended before that."""
    while process.poll() is None:
        if is_due():
            rng.choice([os.kill, os.killpg])(process.pid, signal.SIGKILL)
            ended(process)
            return True
        time.sleep(0.001)
    return False


def killed_while_building(subject: Subject, folder: Path, rng: random.Random) -> str:
    """Kills the subject while the C++ compiler is in one of its phases, and resumes it with that cache."""
    out, cache = folder / "out", folder / "cache"
    process = subject.start(out, cache=cache)
    phase = rng.choice([("cc1plus", "clang"), ("as", "clang"), ("collect2", "ld")])

    def is_building() -> bool:
        with contextlib.suppress(psutil.Error):  # a child may end at any moment
            return any(child.name().startswith(phase) for child in psutil.Process(process.pid).children(recursive=True))
        return False

    if not _kill_when(process, is_building, rng):
        return f"FAILED: {phase[0]} was never seen running"
    return subject.resumed(out, cache)


def killed_while_saving(subject: Subject, folder: Path, rng: random.Random) -> str:
    """Kills a sweep while it writes one of its first checkpoints, and resumes it."""
    out = folder / "out"
    partial_files: set[Path] = set()
    count = rng.randint(1, 12)

    def is_saving() -> bool:
        partial_files.update(out.glob("checkpoints/.*.tmp"))
        return len(partial_files) >= count

    if not _kill_when(subject.start(out), is_saving, rng):
        return f"FAILED: only {len(partial_files)} checkpoints were seen being written"
    return subject.resumed(out, None)


def started_twice(subject: Subject, folder: Path, rng: random.Random) -> str:
    """Starts the subject twice at once. One must be refused, and the other must give the unbroken result."""
    flags = ["--resume"] if rng.randrange(2) else []
    first, second = sorted(map(ended, [subject.start(folder / "out", *flags) for _ in range(2)]))
    if second.fault or "in use by another process" not in second.errors:
        return f"FAILED: neither was refused: {second}"
    return subject.judged(first, folder / "out")
