"""Whole processes, with their time and peak memory. Memory is read from Linux's /proc."""

import contextlib
import json
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from benchmark.worker import CPU, environment


class Finished(NamedTuple):
    seconds: float
    output: str
    peak_bytes: int  # resident, less the pages of mapped files, with a sweep's workers; sampled
    resident_bytes: int  # the system's own high-water mark, mapped files included


def status_bytes(fields: str, pid: int | str = "self") -> int:
    return 1024 * sum(map(int, re.findall(rf"(?:{fields}):\s*(\d+)", Path(f"/proc/{pid}/status").read_text())))


def finished(arguments: list[str], **variables: str) -> Finished:
    settings = environment(**CPU, **variables)
    settings.pop("PYTHONDONTWRITEBYTECODE", None)  # an installed package has its bytecode
    began, peak, resident, output, errors = time.perf_counter(), 0, 0, None, ""
    pipe = subprocess.PIPE
    with subprocess.Popen([sys.executable, *arguments], env=settings, stdout=pipe, stderr=pipe, text=True) as process:
        while output is None:
            with contextlib.suppress(OSError, psutil.Error):
                resident = max(resident, status_bytes("VmHWM", process.pid))
                workers = psutil.Process(process.pid).children() if "sweep" in arguments else []
                pids = [process.pid, *(each.pid for each in workers)]
                peak = max(peak, sum(status_bytes("RssAnon|RssShmem", pid) for pid in pids))
            with contextlib.suppress(subprocess.TimeoutExpired):
                output, errors = process.communicate(timeout=0.1 if "sweep" in arguments else 0.02)
    if process.returncode:
        sys.exit(f"{' '.join(arguments)} failed:\n{errors}")
    return Finished(time.perf_counter() - began, output, peak, resident)


def trained(config: str, *overrides: str, command: str = "train", **variables: str) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        done = finished(["-m", "rnnjax", command, config, *overrides, "--out", folder, "--json"], **variables)
    measured = {"seconds": done.seconds, "peak_bytes": done.peak_bytes, "resident_bytes": done.resident_bytes}
    return json.loads(done.output) | measured
