"""Worker processes: starts one for each slot of the machine, and notices when they end."""

import contextlib
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from rnnjax._src.base.cache import cache_dir
from rnnjax._src.base.errors import RnnjaxError, TrainingError
from rnnjax._src.base.log import only_errors
from rnnjax._src.config import register
from rnnjax._src.runtime.devices import find_devices
from rnnjax._src.sweep import handover
from rnnjax._src.sweep.cohort import WorkerConfig
from rnnjax._src.sweep.machine import WorkerSlot
from rnnjax._src.sweep.storage import storage_explained
from rnnjax._src.sweep.worker import Worker, open_study
from rnnjax._src.training.callbacks.signals import StopRequest

SAVE_GRACE_S = 60.0  # for a worker to end its dispatch and save its trials
_ERROR_STATUS = 3  # of a worker that has met an error of the whole sweep, and has added it to the file
# Before anything is imported: libraries size their thread pools then, and a worker must not outlive its sweep. The
# file with its config comes as its stdout, since every system can hand that on. What it prints goes to stderr.
_START = """
import os, signal, sys, threading
signal.signal(signal.SIGINT, signal.SIG_IGN)
threading.Thread(target=lambda: (os.read(0, 1), os._exit(1)), daemon=True).start()
descriptor = os.dup(1)
os.dup2(2, 1)
if sys.argv[2:]:
    os.sched_setaffinity(0, map(int, sys.argv[2:]))
from rnnjax._src.sweep.pool import serve
serve(descriptor, int(sys.argv[1]))
"""


def serve(descriptor: int, start: int) -> None:
    """Runs a worker process to its end. The arguments say where its sweep has left its config."""
    unpacker = handover.Unpacker(descriptor, start)
    register.restore(unpacker.load())  # first, since the config names these parts
    config: WorkerConfig = unpacker.load()
    try:
        if config.platform == "gpu" and find_devices("auto")[0].platform != "gpu":
            raise TrainingError("JAX finds no GPU in a worker. Run `rnnjax doctor`, or set execution.device: cpu.")
        with only_errors(), storage_explained(config.space.spec.storage), StopRequest() as stop:
            Worker(config, open_study(config), stop).run()
        status = 0 if stop.signal is None else 128 + stop.signal
    except RnnjaxError as error:
        os.lseek(descriptor, 0, os.SEEK_END)
        os.write(descriptor, f"{error}\0".encode(errors="backslashreplace"))
        status = _ERROR_STATUS
    os._exit(status)  # JAX is slow to shut down


class WorkerPool(contextlib.AbstractContextManager):
    """A sweep's worker processes. Making it raises if a part of the user's cannot be pickled."""

    def __init__(self, config: WorkerConfig, slots: list[WorkerSlot]) -> None:
        self._slots = slots
        self._processes: dict[int, subprocess.Popen[bytes]] = {}  # by the number of their slot
        self._file = tempfile.TemporaryFile(dir=cache_dir("data"))  # noqa: SIM115  (closed on exit)
        self._start = handover.pack([register.everything(), config], self._file)
        self._errors_start = self._file.tell()

    def fill(self) -> None:
        """Starts a worker in every free slot."""
        package_root = Path(__file__).parents[3]
        python_path = os.pathsep.join([str(package_root), *(folder or os.getcwd() for folder in sys.path)])
        for number, slot in enumerate(self._slots):
            if number in self._processes:
                continue
            arguments = [self._start, *slot.cores]
            self._processes[number] = subprocess.Popen(
                [sys.executable, "-c", _START, *map(str, arguments)],
                stdin=subprocess.PIPE,
                stdout=self._file,
                env={**os.environ, **slot.environment, "PYTHONPATH": python_path},
            )

    def deaths(self) -> list[int]:
        """Forgets the workers that have ended, and returns the exit status of each that left work undone."""
        statuses = []
        for number, process in list(self._processes.items()):
            status = process.poll()
            if status is None:
                continue
            del self._processes[number]
            process.communicate()
            if status == _ERROR_STATUS:
                errors = np.memmap(self._file, np.uint8, "r")[self._errors_start :].tobytes().decode()
                raise TrainingError(errors.partition("\0")[0].strip())
            if status != 0:
                statuses.append(status)
        return statuses

    @property
    def working(self) -> bool:
        """Whether any worker is running."""
        return bool(self._processes)

    def __exit__(self, *failure: object) -> None:
        """Asks the workers to save their trials and end, and kills those that take too long."""
        for process in self._processes.values():
            process.terminate()
        deadline = time.monotonic() + SAVE_GRACE_S
        for process in self._processes.values():
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(max(deadline - time.monotonic(), 0))
            process.kill()
            process.communicate()
        self._file.close()
