"""Adapts orbax to our checkpoints: any path, one writer among several processes, quiet failures, and large arrays."""

import contextlib
import dataclasses
import logging
import sys
import time
from collections.abc import Iterable, Iterator
from pathlib import Path

import jax
import numpy as np
import orbax.checkpoint as ocp
import tensorstore
from etils import epath

from rnnjax._src.base.files import plain_alias
from rnnjax._src.base.host_arrays import write_npy
from rnnjax._src.base.process import shared_by_threads
from rnnjax._src.runtime.state import Arrays

_ABANDONED_S = 0.2


class NpyHandler(ocp.CheckpointHandler):
    """Stores arrays as .npy files. orbax's own handler would copy them whole, twice over, to write or read them."""

    def save(self, directory: epath.Path, args: "NpySave") -> None:
        """Blocks until the files are written, so that the arrays need no copy."""
        Path(directory).mkdir(parents=True, exist_ok=True)
        for name, array in args.arrays.items():
            with open(Path(directory, f"{name}.npy"), "wb") as file:
                write_npy(file, array)

    def restore(self, directory: epath.PathLike, args: object = None) -> Arrays:
        """Maps the files into memory, read-only."""
        files = Path(directory).glob("*.npy")
        return {file.stem: np.asarray(np.load(file, mmap_mode="r", allow_pickle=False)) for file in files}


@ocp.args.register_with_handler(NpyHandler, for_save=True, for_restore=True)
@dataclasses.dataclass
class NpySave(ocp.args.CheckpointArgs):
    """Asks orbax to save these arrays through `NpyHandler`."""

    arrays: Arrays


def single_process_options() -> ocp.options.MultiprocessingOptions:
    """Keeps orbax from waiting for a run's other processes, as each reads by itself and only one writes."""
    if jax.process_count() == 1:
        return ocp.options.MultiprocessingOptions()
    own = jax.process_index()
    return ocp.options.MultiprocessingOptions(
        primary_host=own, active_processes={own}, barrier_sync_key_prefix=f"rnnjax{own}"
    )


@shared_by_threads
@contextlib.contextmanager
def without_tracebacks() -> Iterator[None]:
    """Silences the tracebacks that orbax prints about failures, which we report in one line.

    It logs one for each failure that it also raises. It then abandons its other reads or writes, and each of those
    prints one too, when it finds its event loop closed.
    """
    earlier_hook = sys.unraisablehook

    def hook(unraisable: "sys.UnraisableHookArgs") -> None:
        if str(unraisable.exc_value) != "Event loop is closed":
            earlier_hook(unraisable)

    loggers = [logging.getLogger("absl"), logging.getLogger("asyncio")]
    earlier_levels = [logger.level for logger in loggers]
    sys.unraisablehook = hook
    for logger in loggers:
        logger.setLevel(logging.CRITICAL)
    try:
        yield
    finally:
        sys.unraisablehook = earlier_hook
        for logger, level in zip(loggers, earlier_levels, strict=True):
            logger.setLevel(level)


def wait_for_abandoned_work() -> None:
    """Gives what orbax has abandoned after a failure the time to end while `without_tracebacks` lasts."""
    for name in ("absl", "asyncio", "concurrent.futures"):  # on a busy machine, some of it takes longer still
        logging.getLogger(name).addFilter(_is_not_about_a_store)
    time.sleep(_ABANDONED_S)


def _is_not_about_a_store(record: logging.LogRecord) -> bool:
    """Drops the report of an abandoned write's error, which may come as late as the program's exit."""
    error = record.exc_info[1] if record.exc_info else None
    return "tensorstore_spec" not in f"{record.getMessage()} {error}"


def restore_arrays(folder: Path, names: Iterable[str]) -> Arrays:
    """Reads the arrays that `ocp.args.StandardSave` wrote, which have these names."""
    with plain_alias(folder) as alias:
        if not (alias / "manifest.ocdbt").exists():
            return _restore_unmerged(alias, names)
        handler = ocp.StandardCheckpointHandler(multiprocessing_options=single_process_options())
        with contextlib.closing(handler):
            try:
                arrays = handler.restore(epath.Path(alias))
            except Exception:
                wait_for_abandoned_work()
                raise
    return {name: np.asarray(array) for name, array in arrays.items()}


def _restore_unmerged(folder: Path, names: Iterable[str]) -> Arrays:
    """Reads arrays from the store of the process that wrote them.

    The first release gave orbax paths with `[ ]`, under which it wrote that store but no index that points to it.
    """
    store = {"driver": "ocdbt", "base": {"driver": "file", "path": f"{folder}/ocdbt.process_0/"}}
    arrays = {}
    for name in names:
        stored = tensorstore.open({"driver": "zarr", "kvstore": store, "path": name}, read=True).result()
        arrays[name] = stored.read().result()
    return arrays
