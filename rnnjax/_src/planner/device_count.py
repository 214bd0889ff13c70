"""Says over how many of its devices a run may spread a batch, and how many it takes when nothing is timed."""

import dataclasses
import math
from collections.abc import Mapping, Sequence

from rnnjax._src.base.errors import ConfigError
from rnnjax._src.config.sections import MeshSpec
from rnnjax._src.planner.heuristics import Heuristics
from rnnjax._src.runtime.devices import are_split_cores
from rnnjax._src.runtime.plan import Plan

# Guesses for cards that talk over PCIe. Like the cost model's, they are constants so that a plan is repeatable.
_EXCHANGE_LATENCY_S = 1e-4
_EXCHANGE_BYTES_PER_S = 10e9
WORTHWHILE_SPEED_UP = 1.15  # over fewer devices, by the estimate


def by_device_count(heuristics: Heuristics, limits: Sequence[int]) -> dict[int, Heuristics]:
    """Returns the heuristics for each number of devices that the config allows: 1, 2, 4 and so on, and all.

    Args:
        heuristics: those for all devices.
        limits: the memory that each of them may use. A plan has to fit the smallest among its own.
    """
    most = heuristics.shards
    if heuristics.execution.mesh != MeshSpec() or heuristics.processes > 1 or are_split_cores(heuristics.devices):
        return {most: dataclasses.replace(heuristics, memory=min(limits[:most]))}
    counts = [2**power for power in range((most - 1).bit_length())]
    return {
        count: dataclasses.replace(heuristics, devices=heuristics.devices[:count], memory=min(limits[:count]))
        for count in (*counts, most)
    }


def count_by_rule(choices: Mapping[int, Heuristics]) -> int:
    """Returns the fewest accelerators that are about as fast as any number. A CPU's devices are the user's doing."""
    most = max(choices)
    if choices[most].platform == "cpu":
        return most
    seconds = {count: _update_seconds(heuristics) for count, heuristics in choices.items()}
    return min(count for count in choices if seconds[count] <= WORTHWHILE_SPEED_UP * min(seconds.values()))


def _update_seconds(heuristics: Heuristics) -> float:
    """Estimates an update, with the micro-batches that the memory forces and the all-reduce of the gradient."""
    cost = heuristics.cost
    micro_batches = math.ceil(heuristics.rows * cost.activation_bytes / max(heuristics.memory, 1))
    seconds = cost.step_seconds(heuristics.platform, heuristics.rows, micro_batches)
    if heuristics.shards == 1:
        return seconds
    gradient_bytes = 4 * cost.parameters
    sent_bytes = 2 * gradient_bytes * (1 - 1 / heuristics.shards)  # by each device of a ring
    return seconds + _EXCHANGE_LATENCY_S + sent_bytes / _EXCHANGE_BYTES_PER_S


def candidates_on(heuristics: Heuristics) -> list[Plan]:
    """Lists the plans on some devices. There are none if the kernel that the config names cannot run on those."""
    try:
        return list(heuristics.candidates())
    except ConfigError:
        return []


def with_other_counts(plans: list[Plan], choices: Mapping[int, Heuristics], chosen: Heuristics) -> list[Plan]:
    """Adds the plans on other numbers of devices to those on the `chosen` ones. Some may be the same.

    The order settles the number of devices first: after the default come its kernels on all devices, on one, and on
    the numbers in between. Plans with other kernels follow.
    """
    most, *fewer = sorted(choices, reverse=True)
    others = [choices[count] for count in (most, *reversed(fewer)) if choices[count] is not chosen]
    more = [plan for heuristics in others for plan in candidates_on(heuristics)]
    default, *alternatives = plans
    like_default: dict[int, Plan] = {}
    for plan in more:
        if plan.kernels == default.kernels:
            like_default.setdefault(plan.devices, plan)
    return [default, *like_default.values(), *alternatives, *more]
