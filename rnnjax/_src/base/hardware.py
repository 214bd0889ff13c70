"""Describes the processor of this machine, and the cores and memory that this process may use."""

import contextlib
import functools
import os
import platform
import sys

import psutil

from rnnjax._src.base import quotas

_CPU_FIELDS = ("vendor_id", "cpu family", "model", "flags", "Features", "CPU implementer", "CPU part")
_XLA_THREADS = "PJRT_NPROC"


def cpu_identity() -> str:
    """Returns text that is equal on two machines only if a native library built on one runs on the other.

    It is part of a cache key, since machines with different CPUs may share a home folder.
    """
    fields = []
    with contextlib.suppress(OSError), open("/proc/cpuinfo") as lines:
        for line in lines:
            if not line.strip():  # the end of the first core's entry
                break
            if line.partition(":")[0].strip() in _CPU_FIELDS:
                fields.append(line)
    return platform.machine() + ("".join(fields) or platform.node())


def allowed_cores() -> list[int]:
    """Lists the cores that this process may be scheduled on. It is empty where the system does not say."""
    if hasattr(os, "sched_getaffinity"):
        return sorted(os.sched_getaffinity(0))
    return []


def _visible_cores() -> int:
    return len(allowed_cores()) or os.cpu_count() or 1


@functools.cache
def _cpu_quota() -> int | None:
    return quotas.cpu_quota()


def cores() -> int:
    """Returns how many cores this process may keep busy: by its affinity, its container's quota, and XLA's threads."""
    threads = os.getenv(_XLA_THREADS, "")
    limits = [_visible_cores(), _cpu_quota(), int(threads) if threads.isdecimal() else None]
    return min(limit for limit in limits if limit)


def thread_variables(threads: int) -> dict[str, str]:
    """Returns the environment that holds XLA, BLAS and Arrow to that many threads. They size their pools only once."""
    return {_XLA_THREADS: str(threads), "OMP_NUM_THREADS": os.getenv("OMP_NUM_THREADS", str(threads))}


def hold_threads_to_quota() -> None:
    """Keeps the libraries that are yet to start from making a thread for each core that a quota only lets them see."""
    if cores() < _visible_cores():
        os.environ.update(thread_variables(cores()))


def free_host_bytes() -> int:
    """Returns the memory that is free on this machine, or in this process's container if that is less."""
    available = psutil.virtual_memory().available
    room = quotas.memory_room()
    return available if room is None else min(available, room)


def process_peak_bytes() -> int:
    """Returns the most memory that this process has held."""
    try:
        import resource
    except ImportError:  # Windows, where psutil knows the peak
        memory = psutil.Process().memory_info()
        return getattr(memory, "peak_wset", memory.rss)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
