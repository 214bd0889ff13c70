"""Checks and times one kernel, for the GPU check. Each function runs inside a worker process."""

import contextlib
import dataclasses
import functools
import importlib
import math
import os
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from benchmark.peers import program_bytes
from benchmark.worker import SCRIPTS, Result
from benchmark.workloads import Workload

if TYPE_CHECKING:
    from rnnjax._src.runtime.job import Job
    from rnnjax._src.runtime.programs import Programs

EMULATED_CARD = "GPU_CHECK_EMULATED_CARD"  # the environment variable that names one of the known cards
HARMLESS_REFUSALS = ("needs an NVIDIA GPU", "too large", "does not apply", "a linear cell", "a matrix state")


@contextlib.contextmanager
def _variant_in_force(name: str | None) -> Iterator[None]:
    """Makes `persistent` take the variant of that name, if one is given, and on the emulator, if that is asked for."""
    from rnnjax._src.ops.cuda.cards import KNOWN_CARDS
    from rnnjax._src.ops.cuda.variants import VARIANTS, forced

    with contextlib.ExitStack() as stack:
        if os.getenv(EMULATED_CARD):
            sys.path.append(str(SCRIPTS.parent / "tests"))
            emulation = importlib.import_module("ops.cuda.emulation")
            stack.enter_context(emulation.emulated(KNOWN_CARDS[os.environ[EMULATED_CARD]]))
        if name is not None:
            stack.enter_context(forced({str(variant): variant for variant in VARIANTS}[name]))
        yield


def _refusal(kernel: str, reason: str) -> Result:
    """Tells a kernel that does not apply from one that was turned down because it does not build or is wrong."""
    if kernel == "persistent" and not any(words in reason for words in HARMLESS_REFUSALS):
        return {"error": reason}
    return {"unsupported": reason}


@functools.lru_cache(maxsize=1)
def _warm_candidate(workload: str, cell: str, variant: str | None, **options: Any) -> tuple["Job", "Programs"]:
    import examples.gallery  # noqa: F401  (registers the cells)
    from rnnjax._src.config.root import Config
    from rnnjax._src.planner.planner import Planner, time_plan
    from rnnjax._src.runtime.devices import find_devices
    from rnnjax._src.runtime.jax_scope import jax_scope
    from rnnjax._src.runtime.programs import Programs
    from rnnjax._src.training.job import build_job, prepare_data

    shape = Workload.named(workload)
    config = Config.load(shape.config(cell, 1000, mesh={"data": 1}, **options))
    job = build_job(config, prepare_data(config, shape.data()))
    planner = Planner(job, config.execution, find_devices(config.execution.device))
    programs = Programs(job.bundle, planner.heuristics.plan())
    with jax_scope():
        time_plan(job, programs, 1, samples=1)
    return job, programs


def candidate(workload: str, cell: str, seconds: float, variant: str | None = None, **options: Any) -> Result:
    """Times one kernel in the trainer's own program, and gives its memory. With 0 seconds it only warms up."""
    from rnnjax._src.base.errors import ConfigError
    from rnnjax._src.planner.planner import time_plan
    from rnnjax._src.runtime.update import compile_updater

    with _variant_in_force(variant):
        try:
            job, programs = _warm_candidate(workload, cell, variant, **options)
        except ConfigError as error:
            return _refusal(options["kernel"], str(error))
        if not seconds:
            return {}
        update_s = time_plan(job, programs, 1, samples=1)
        if update_s <= seconds:  # there is time for a better measurement
            update_s = time_plan(job, programs, math.ceil(seconds / 3 / update_s))
        return {"ms": 1e3 * update_s, "peak_bytes": program_bytes(compile_updater(programs, job).program.compiled)}


def conformance(
    kernel: str, case: str, cuda_graphs: bool, variant: str | None = None, dtype: str | None = None
) -> Result:
    """Checks a kernel against the reference on one case, perhaps in another type. An empty result means agreement."""
    import jax

    from rnnjax._src.nn.conformance_cases import CASES, MATRIX_CASES
    from rnnjax._src.ops.conformance import disagreement
    from rnnjax._src.ops.cuda.graphs import CUDA_GRAPH_OPTIONS
    from rnnjax._src.ops.dispatch import KERNELS

    listed = (CASES | MATRIX_CASES)[case]
    problem = dataclasses.replace(listed, platform=jax.default_backend(), dtype=dtype or listed.dtype)
    with _variant_in_force(variant):
        reason = KERNELS[kernel].unsupported(problem)
        if reason:
            return _refusal(kernel, reason)
        fault = disagreement(kernel, problem, compiler_options=CUDA_GRAPH_OPTIONS if cuda_graphs else None)
    return {"error": fault} if fault else {}
