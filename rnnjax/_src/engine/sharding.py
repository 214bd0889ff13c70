"""Batches are sharded over the devices; the state is replicated, but for the carry of each row."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

DATA = "data"
REPLICATED, ROWS, SLOTS = P(), P(DATA), P(None, DATA)


class Placement:
    def __init__(self, devices: Sequence[jax.Device]) -> None:
        self.devices = list(devices)
        self.mesh = Mesh(np.array(devices), (DATA,), axis_types=(AxisType.Auto,))
        self.axis = DATA if len(devices) > 1 else None

    def sharding(self, specs: Any = REPLICATED) -> Any:
        return jax.tree.map(lambda spec: NamedSharding(self.mesh, spec), specs)

    def put(self, tree: Any, spec: Any = REPLICATED) -> Any:
        return jax.device_put(tree, self.sharding(spec))

    def jit(
        self, function: Callable[..., Any], in_specs: tuple[Any, ...], out_spec: Any = REPLICATED, **options: Any
    ) -> Any:
        """Runs `function` on each device's shard. Sums over devices are the function's own business."""
        if self.axis is not None:
            # With check_vma a replicated parameter's gradient would be summed in every micro-batch, and again by us.
            function = jax.shard_map(function, mesh=self.mesh, in_specs=in_specs, out_specs=out_spec, check_vma=False)
        in_shardings = tuple(map(self.sharding, in_specs))
        return jax.jit(function, in_shardings=in_shardings, out_shardings=self.sharding(out_spec), **options)
