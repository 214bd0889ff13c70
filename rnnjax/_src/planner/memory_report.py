"""Explains why no plan fits into the memory, and lists what would help."""

from collections.abc import Iterator
from typing import NamedTuple

import jax

from rnnjax._src.base.arithmetic import ceil_div
from rnnjax._src.base.errors import ConfigError
from rnnjax._src.base.wording import format_bytes
from rnnjax._src.nn.layers.embedding import EmbeddingSpec
from rnnjax._src.planner.heuristics import Heuristics
from rnnjax._src.runtime.device_memory import free_bytes, ways_to_more_memory
from rnnjax._src.runtime.job import ModelBundle

_KEYS_THAT_SAVE_MEMORY = ("micro_batch", "time_chunk", "residency", "steps_per_dispatch", "embedding")


class Footprint(NamedTuple):
    """The memory that a plan needs, by part. It is that of one device, or of all the CPU devices of a process."""

    parameter_bytes: int
    optimizer_bytes: int
    data_bytes: int
    activation_bytes: int = 0  # and gradients, and all else that lasts only while a program runs

    @property
    def total(self) -> int:
        """The bytes of all parts together."""
        return sum(self)

    def as_dict(self) -> dict[str, int]:
        """Returns the parts and their total, as `Plan.memory` holds them."""
        return self._asdict() | {"peak_bytes": self.total}


class TooLarge(ConfigError):
    """No plan fits into the memory. `needs` has the bytes of the smallest one, and the limit."""

    needs: dict[str, int]


def too_large(smallest: Footprint, heuristics: Heuristics, bundle: ModelBundle, *, training: bool) -> TooLarge:
    """Makes the error for a job whose smallest plan does not fit. Some remedies are only for `training`."""
    available = "is free" if heuristics.execution.memory_limit == "auto" else "is allowed"
    rows = {
        "parameters": smallest.parameter_bytes,
        "optimizer state": smallest.optimizer_bytes,
        "data": smallest.data_bytes,
        "activations and gradients": smallest.activation_bytes,
        "total": smallest.total,
    }
    lines = [
        f"execution.memory_limit: no plan fits. {format_bytes(heuristics.memory)} {available} "
        f"on the {heuristics.platform}, and the smallest plan needs:",
        *(f"  {name:<26}{format_bytes(size):>10}" for name, size in rows.items()),
        "What would help:",
        *(f"  - {remedy}" for remedy in _remedies(smallest, heuristics, bundle, training)),
    ]
    error = TooLarge("\n".join(lines))
    error.needs = smallest.as_dict() | {"limit_bytes": heuristics.memory}
    return error


def _remedies(needs: Footprint, heuristics: Heuristics, bundle: ModelBundle, training: bool) -> Iterator[str]:
    """Yields the ways to get more memory, and then ways to shrink each part that is over a quarter of the need."""
    execution = heuristics.execution
    if execution.memory_limit == "auto":
        own_devices = [device for device in heuristics.devices if device.process_index == jax.process_index()]
        yield from ways_to_more_memory(min(own_devices, key=free_bytes))
        yield "free some memory, or set execution.memory_limit if more can be had than is free now"
    else:
        with_a_tenth_to_spare = ceil_div(11 * needs.total, 10)
        mebibytes = max(ceil_div(with_a_tenth_to_spare, 2**20), 1)
        yield f"execution.memory_limit={mebibytes}MiB, if there is that much"

    quarter = needs.total / 4
    if training:
        for key in _KEYS_THAT_SAVE_MEMORY:
            if getattr(execution, key) != "auto":
                yield f"execution.{key}=auto"
        if needs.data_bytes > quarter:
            yield "a smaller train.batch_size, since a batch's inputs are on the device as a whole"
    if needs.parameter_bytes + needs.optimizer_bytes > quarter:
        yield from _remedies_for_weights(needs, heuristics, bundle, training)
    if needs.activation_bytes > quarter and heuristics.cost.time > 1:
        yield f"shorter sequences than {heuristics.cost.time:,} steps, or a strided conv1d as the first layer"


def _remedies_for_weights(
    needs: Footprint, heuristics: Heuristics, bundle: ModelBundle, training: bool
) -> Iterator[str]:
    shapes = bundle.network.shapes
    largest = max(shapes, key=lambda name: shapes[name].size)
    if training:
        first = bundle.network.specs[0]
        if isinstance(first, EmbeddingSpec) and not first.sparse and largest == f"{first.name}/table":
            yield f"model.{first.name}.sparse=true, so that the table has no gradient and can stay on the host"
        if heuristics.platform != "cpu" or heuristics.processes > 1:  # a CPU's devices share one memory
            yield "execution.mesh.fsdp=N, which shards the parameters and their optimizer state over N devices"
    if needs.optimizer_bytes > 1.5 * needs.parameter_bytes:
        yield "optimizer.type=adagrad or rmsprop, whose state is half as large, or sgd, which has none"
    yield f"a smaller model: its largest array is {largest}, {list(shapes[largest].shape)}"
