"""Checks what needs no config: what is installed, what it can do, and what is wrong with it."""

import os
import platform
from collections.abc import Iterator
from typing import Any, TypedDict

import jax

from rnnjax._src.base.cache import cache_dir, cache_root
from rnnjax._src.base.log import held_notes
from rnnjax._src.doctor import gpu_kernel
from rnnjax._src.nn.cells.gla import GLA
from rnnjax._src.nn.cells.lstm import LSTM
from rnnjax._src.nn.cells.mingru import MinGRU
from rnnjax._src.ops.cpu import library, toolchain
from rnnjax._src.ops.cuda.driver import ordinals
from rnnjax._src.ops.dispatch import KERNELS
from rnnjax._src.ops.kernel import Problem
from rnnjax._src.planner.peak import measure_bandwidth, peak_flops
from rnnjax._src.runtime import nvml
from rnnjax._src.runtime.device_memory import free_bytes
from rnnjax._src.runtime.devices import are_split_cores, describe, unused_gpu, versions

_SETTINGS = ("JAX_PLATFORMS", "JAX_NUM_CPU_DEVICES", "XLA_FLAGS", "CUDA_VISIBLE_DEVICES", "CXX")
_SAMPLE_SIZE = 64  # the units of the layers that kernels are asked about
_SAMPLE_MATRIX_CELL = GLA(heads=4, key_size=8, value_size=_SAMPLE_SIZE // 4, conv=0)


class InstallationProblem(TypedDict):
    """Something that is wrong with the installation, and how to fix it, as --json prints it."""

    problem: str
    fix: str


def _kernel_obstacles(device_platform: str) -> dict[str, str | None]:
    """Says for each kernel why it cannot run here. None means that it can run some common model."""
    samples = [
        Problem(
            cell=cell,
            batch=8,
            time=16,
            inputs=8,
            size=_SAMPLE_SIZE,
            layers=2,
            directions=directions,
            platform=device_platform,
        )
        for cell, directions in ((LSTM(), 1), (LSTM(), 2), (MinGRU(), 1), (_SAMPLE_MATRIX_CELL, 1))
    ]
    obstacles = {}
    for name, kernel in KERNELS.items():
        runs_one = any(kernel.unsupported(sample) is None for sample in samples)
        obstacles[name] = None if runs_one else kernel.unsupported(samples[0])
    return obstacles


def _problems(devices: list[jax.Device]) -> Iterator[InstallationProblem]:
    """Yields what keeps runs from being as fast as this machine allows."""
    gpu = unused_gpu(devices)
    if gpu:
        yield InstallationProblem(problem=gpu.problem, fix=gpu.remedy)

    reason = library.unavailable()
    if reason:
        yield InstallationProblem(problem=f"the fused CPU kernel is off, because {reason}", fix=toolchain.REMEDY)

    reason = gpu_kernel.why_off()
    if reason:
        fix = "Until that is fixed the slower scan runs; docs/gpu.md says what the kernel needs."
        yield InstallationProblem(problem=f"the persistent GPU kernel is off, because {reason}", fix=fix)

    if ordinals() and nvml.driver_version() is None:
        yield InstallationProblem(problem="GPU utilisation cannot be read", fix="pip install nvidia-ml-py")
    if cache_dir("plans").parent != cache_root():
        problem = "the cache cannot be written, so every run compiles anew"
        yield InstallationProblem(problem=problem, fix="Set RNNJAX_CACHE_DIR.")


def _versions_with_driver() -> dict[str, str]:
    driver = nvml.driver_version()
    if driver:
        return versions() | {"driver": driver}
    return versions()


def check_installation() -> dict[str, Any]:
    """Returns the findings on the installation, with the first device's peak speeds measured afresh."""
    devices = jax.local_devices()
    with held_notes():  # each is among the problems
        problems = list(_problems(devices))
        kernels = _kernel_obstacles(devices[0].platform)
        card = gpu_kernel.describe_card()
    return {
        "system": platform.platform(),
        "versions": _versions_with_driver(),
        "settings": {name: os.environ[name] for name in _SETTINGS if name in os.environ},
        "devices": describe(devices[:1] if are_split_cores(devices) else devices),
        "free_bytes": free_bytes(devices[0]),
        "matmul_flops": peak_flops(devices[0], afresh=True),
        "memory_bytes_per_s": measure_bandwidth(devices[0]),
        "kernels": kernels,
        "card": card,
        "problems": problems,
    }
