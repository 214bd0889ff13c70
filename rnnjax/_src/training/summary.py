"""The entries of a run's summary that training itself provides."""

from collections.abc import Mapping
from typing import Any

import jax

from rnnjax._src.base.hardware import process_peak_bytes
from rnnjax._src.runtime.plan import Plan
from rnnjax._src.storage.progress import Progress

Summary = dict[str, Any]  # as stored in summary.json


def unscored_summary(progress: Progress, plan: Plan | None) -> Summary:
    """Returns the summary of a run whose test split has not been scored."""
    return {
        **progress.summary(),
        "device": plan.device if plan else None,
        "plan": plan.model_dump() if plan else {},
        "test": None,
        "baselines": {},
        "timing": {},
    }


def timing_summary(seconds: Mapping[str, float], *, compile_s: float, updates: int) -> dict[str, float]:
    """Returns the summary's "timing", from the parts of `Loop.seconds` and the updates that they were spent on."""
    return {
        "compile_s": compile_s,
        **{f"{part}_s": taken for part, taken in seconds.items()},
        "step_ms": 1e3 * seconds["train"] / max(updates, 1),
    }


def peak_bytes(device: jax.Device) -> dict[str, int]:
    """Returns the most memory that this process has held, and the device too where that keeps count."""
    peaks = {"process_peak_bytes": process_peak_bytes()}
    stats = device.memory_stats()
    if stats:
        peaks["device_peak_bytes"] = stats["peak_bytes_in_use"]
    return peaks
