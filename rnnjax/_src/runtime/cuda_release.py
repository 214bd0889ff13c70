"""Says which of JAX's CUDA releases suits this machine's card and driver, and how to install it."""

import importlib.util
import re
import subprocess
from typing import NamedTuple


class System(NamedTuple):
    """A card's compute capability, as 86 for 8.6, and its driver's major version."""

    capability: int
    driver: int


LEAST = {13: System(capability=75, driver=580), 12: System(capability=52, driver=525)}  # by the version of CUDA


def _shown_system() -> System | None:
    """Asks nvidia-smi, which comes with the driver, about the least capable card."""
    query = ["nvidia-smi", "--query-gpu=compute_cap,driver_version", "--format=csv,noheader"]
    try:
        answer = subprocess.run(query, capture_output=True, text=True, errors="replace", timeout=10).stdout
    except (OSError, subprocess.SubprocessError):
        return None
    cards = re.findall(r"^(\d+)\.(\d), (\d+)", answer, re.MULTILINE)
    return min((System(int(major + minor), int(driver)) for major, minor, driver in cards), default=None)


def installed_releases() -> list[int]:
    """Lists the versions of CUDA for which JAX's plugin is installed."""
    return [release for release in LEAST if importlib.util.find_spec(f"jax_cuda{release}_plugin")]


def remedy() -> str:
    """Says what would let JAX use an NVIDIA GPU that it does not find."""
    system = _shown_system()
    if system is None:
        return (
            'pip install "jax[cuda13]" for compute capability 7.5 and driver 580 or newer, '
            'or else "jax[cuda12]", which needs 5.2 and 525'
        )
    if system.capability < LEAST[12].capability:
        return "change it for a card of compute capability 5.2 or more, since JAX runs on no older one"
    if system.driver < LEAST[12].driver:
        return f"update the driver from {system.driver} to 525 or newer"

    suitable = [
        release
        for release, least in LEAST.items()
        if system.capability >= least.capability and system.driver >= least.driver
    ]
    installed = installed_releases()
    if installed and set(installed) <= set(suitable):
        return "keep other CUDA libraries off LD_LIBRARY_PATH"
    if 13 in suitable:
        return 'pip install "jax[cuda13]"'
    install = 'pip install "jax[cuda12]" (CUDA 13 needs compute capability 7.5 and driver 580)'
    if 13 in installed:
        return f"pip uninstall jax-cuda13-plugin jax-cuda13-pjrt, and {install}"
    return install
