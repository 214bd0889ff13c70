"""Plans and keeps the compiled programs with which a trained run reads new data."""

from collections.abc import Hashable

import jax

from rnnjax._src.base.arithmetic import next_power_of_two
from rnnjax._src.base.host_arrays import MAPPED_ABOVE_BYTES
from rnnjax._src.base.log import note
from rnnjax._src.config.sections import ExecutionSpec
from rnnjax._src.data.batching.examples import Examples
from rnnjax._src.ops.dispatch import KERNELS
from rnnjax._src.ops.native.kernel import CompilingKernel
from rnnjax._src.planner.cost import trace_cost
from rnnjax._src.planner.heuristics import Heuristics
from rnnjax._src.planner.memory import EvalPasses, MemoryFitter, memory_limit
from rnnjax._src.planner.memory_report import TooLarge
from rnnjax._src.runtime.devices import find_devices
from rnnjax._src.runtime.job import ModelBundle
from rnnjax._src.runtime.programs import Programs

_KEPT_PROGRAMS = 16
_MOST_ROWS = 256  # in a batch


def portable_kernel(execution: ExecutionSpec) -> str | None:
    """Returns the kernel that a run's config names, unless that is one of the native ones, which `auto` takes anyway.

    Predictions and streams prefer it, so that `kernel: scan` keeps a run off native code after training too.
    """
    if execution.kernel == "auto" or isinstance(KERNELS[execution.kernel], CompilingKernel):
        return None
    return execution.kernel


class InferenceCache:
    """Makes a plan for each shape of new data, on one device of this machine, and keeps the latest few."""

    def __init__(self, bundle: ModelBundle, execution: ExecutionSpec) -> None:
        self._bundle = bundle
        self._execution = execution
        self._programs: dict[Hashable, Programs] = {}

    @property
    def device(self) -> jax.Device:
        """The device for inference: the best that this machine has, unless the run asked for the CPU."""
        return find_devices("cpu" if self._execution.device == "cpu" else "auto")[0]

    def programs_for(self, examples: Examples, passes: EvalPasses) -> Programs:
        """Returns programs planned by heuristics. Batches are powers of two, so few shapes are ever compiled."""
        rows = min(next_power_of_two(examples.side_by_side), _MOST_ROWS)
        shapes = tuple((name, array.shape[1:]) for name, array in examples.arrays.items())
        layouts = tuple((method, split.layout) for method, split in passes)
        key = (rows, shapes, layouts)
        programs = self._programs.get(key)
        if programs is not None:
            return programs

        try:
            programs = self._fitted(examples, passes, rows, self._execution.memory_limit)
        except TooLarge:  # the run may have been sharded over several devices, or had shorter sequences
            programs = self._fitted(examples, passes, rows, "auto")
            note("this does not fit in the run's execution.memory_limit, so it takes what is free.")
        # The dict is replaced and never changed, since other threads may be reading it.
        latest = [*self._programs.items(), (key, programs)][-_KEPT_PROGRAMS:]
        self._programs = dict(latest)
        return programs

    def _fitted(self, examples: Examples, passes: EvalPasses, rows: int, limit: str | int) -> Programs:
        """Plans batches of at most `rows` examples that fit in the memory limit."""
        device = self.device
        sparse = self._bundle.network.sparse
        on_host = False
        if sparse:
            table = self._bundle.network.shapes[sparse]
            on_host = table.size * table.dtype.itemsize > MAPPED_ABOVE_BYTES or self._execution.embedding == "host"
        execution = ExecutionSpec(residency="stream", memory_limit=limit, embedding="host" if on_host else "auto")
        cost = trace_cost(self._bundle, examples)
        heuristics = Heuristics(execution, cost, {"new": examples}, 1, [device], memory_limit(execution, device))
        kernel = portable_kernel(self._execution)
        plan = heuristics.plan(prefer=[kernel] if kernel else [])
        programs = Programs(self._bundle, plan.but(eval_batch=min(next_power_of_two(plan.eval_batch), rows)))
        return programs.under(MemoryFitter(heuristics, programs, passes).fit(programs.plan))
