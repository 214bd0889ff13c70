"""Checks a plan's kernels against the float64 reference, before they are trusted on a kind of device."""

import dataclasses
from collections.abc import Callable, Mapping

import jax

from rnnjax._src.base.errors import ConfigError
from rnnjax._src.base.log import note
from rnnjax._src.ops.conformance import quick_disagreement
from rnnjax._src.ops.cuda.graphs import CUDA_GRAPH_OPTIONS
from rnnjax._src.ops.dispatch import KERNELS
from rnnjax._src.ops.kernel import Problem
from rnnjax._src.planner.cache import cache_file, remember
from rnnjax._src.planner.heuristics import Heuristics
from rnnjax._src.runtime.plan import Plan


class KernelChecker:
    """Finds the plans of one job whose kernels compute wrongly here.

    Args:
        heuristics: gives the job's heuristics on a plan's devices.
        devices: a device of this process on each platform that the job may run on.
    """

    def __init__(self, heuristics: Callable[[Plan], Heuristics], devices: Mapping[str, jax.Device]) -> None:
        self._heuristics = heuristics
        self._devices = devices
        self._faults: dict[str, str | None] = {}  # by the plan's label

    def fault(self, plan: Plan) -> str | None:
        """Says how one of the plan's kernels fails its check, or returns None if all pass."""
        if plan.label not in self._faults:
            self._faults[plan.label] = self._first_fault(plan)
        return self._faults[plan.label]

    def from_first_sound(self, plans: list[Plan]) -> list[Plan]:
        """Drops the first plan, and all with the same kernels, until the first passes. The rest are not yet checked."""
        while True:
            fault = self.fault(plans[0])
            if fault is None:
                return plans
            plans = [plan for plan in plans if plan.kernels != plans[0].kernels]
            if not plans:
                raise ConfigError(f"execution: {fault}. Set execution.kernel and cuda_graphs to auto, and report it.")
            note(f"{fault}, so it is not used.")

    def _first_fault(self, plan: Plan) -> str | None:
        for layer, problem in self._heuristics(plan).problems().items():
            name = plan.kernels[layer]
            disagreement = _check(name, problem, plan, self._devices[plan.device])
            if disagreement is not None:
                checked = f"{name} with CUDA graphs" if plan.cuda_graphs else name
                return f"{checked} fails its check on {plan.hardware}: {disagreement}"
        return None


def _check(name: str, problem: Problem, plan: Plan, device: jax.Device) -> str | None:
    """Says how a kernel differs from the reference, if it does.

    A pass is remembered for this kind of device, this build and the problem's features, whatever its sizes.
    """
    kernel = KERNELS[name]
    if not kernel.needs_check and not plan.cuda_graphs:
        return None
    features = dataclasses.replace(problem, batch=1, time=1, inputs=1, size=1, layers=min(problem.layers, 2))
    file = cache_file("checked", device.device_kind, name, kernel.build_id(problem), features, plan.cuda_graphs)
    if file.exists():
        return None
    disagreement = quick_disagreement(name, problem, device, CUDA_GRAPH_OPTIONS if plan.cuda_graphs else None)
    if disagreement is None:
        remember(file, {"kernel": name, "device": plan.hardware})
    return disagreement
