"""The compiled training program: all the updates of one dispatch."""

import dataclasses

import jax
import numpy as np
from jaxtyping import Array, Float

from rnnjax._src.engine.sharding import REPLICATED, ROWS, Placement
from rnnjax._src.engine.step import Hyper, TrainState
from rnnjax._src.runtime.compilation import Program
from rnnjax._src.runtime.host_table import abstract_arguments, compile_touched_ids, gather_rows, scatter_rows
from rnnjax._src.runtime.inputs import DeviceBlock, block_specs, training_loader
from rnnjax._src.runtime.job import Job
from rnnjax._src.runtime.programs import Programs
from rnnjax._src.runtime.state import group_hyper, zero_carry


@dataclasses.dataclass(frozen=True)
class Updater:
    """Runs the updates of a block in one dispatch. It donates the state, and does not wait for the result."""

    program: Program
    hyper: Hyper
    placement: Placement
    touched_ids: Program | None  # for a table on the host

    def __call__(
        self, state: TrainState, block: DeviceBlock
    ) -> tuple[TrainState, Float[Array, "... capacity figures"]]:
        """Returns the new state, and for each update the figures of `Learner.step`."""
        updates = np.int32(block.updates)
        if self.touched_ids is None:
            return self.program(state, self.hyper, block.arrays, block.starts, updates)
        ids = np.asarray(self.touched_ids(block.arrays, block.starts))
        with_rows = gather_rows(state, ids, self.placement)
        updated, figures = self.program(with_rows, self.hyper, block.arrays, block.starts, updates)
        return scatter_rows(state, updated, ids), figures

    def with_hyper(self, hyper: Hyper) -> "Updater":
        """Returns the same program with other traced values."""
        return dataclasses.replace(self, hyper=self.placement.put(hyper))


def compile_updater(programs: Programs, job: Job) -> Updater:
    """Compiles the training program of a job, for one trial or for the plan's group of them."""
    plan = programs.plan
    loader = training_loader(programs, job)
    layout = loader.examples.layout
    learner = dataclasses.replace(
        programs.learner(layout, plan.time_chunk),
        micro_batches=plan.micro_batches,
        epoch=loader.order.steps if layout.carried else 1,
        logs_norm=job.logs_norm,
    )

    shardings = programs.shardings.of_state()
    state = abstract_arguments(programs, shardings, loader)._replace(carry=zero_carry(programs, loader))
    state_specs = jax.tree.map(lambda sharding: sharding.spec, shardings)._replace(carry=ROWS)
    hyper = group_hyper(programs, job)
    arrays, starts = loader.abstract_block()
    arrays_spec, starts_spec = block_specs(plan)
    program = programs.compile(
        programs.trial_axis.vmap(learner.steps, (0, 0, None, None, None)),  # the trials share their batches
        name=("steps", layout, plan.time_chunk, learner.micro_batches, learner.epoch, learner.logs_norm),
        args=(state, hyper, arrays, starts, np.int32(1)),
        in_specs=(state_specs, REPLICATED, arrays_spec, starts_spec, REPLICATED),
        out_specs=(state_specs, REPLICATED),
        donate_first=True,
    )
    return Updater(
        program=program,
        hyper=programs.placement.put(hyper),
        placement=programs.placement,
        touched_ids=compile_touched_ids(programs, loader),
    )
