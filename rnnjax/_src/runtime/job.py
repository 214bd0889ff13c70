"""A model with its task and optimizer, and a job: that model with the data and the length to train it on."""

import dataclasses
import functools

import jax
import numpy as np

from rnnjax._src.data.source import Dataset
from rnnjax._src.engine.optimizers import OptimizerSpec
from rnnjax._src.engine.step import Hyper, initial_optimizer_state
from rnnjax._src.nn.network import Network
from rnnjax._src.runtime.behaviour import Behaviour, behaviour_of
from rnnjax._src.tasks.scorecard import Monitor
from rnnjax._src.tasks.task import Task


@dataclasses.dataclass(frozen=True)
class ModelBundle:
    """All that defines a model but its weights. It holds no data, so it is enough to predict with."""

    task: Task
    network: Network
    optimizer: OptimizerSpec
    precision: str  # of the matmuls' operands
    averages: bool = False  # a moving average of the weights is kept, and takes their place outside training
    identity: str | None = None  # equal for bundles that can share compiled programs; None if none may be shared

    @functools.cached_property
    def optimizer_shapes(self) -> dict[str, jax.ShapeDtypeStruct]:
        """The shapes of the optimizer's state, by name."""
        trained = {name: self.network.shapes[name] for name in self.network.trained}
        return jax.eval_shape(
            functools.partial(initial_optimizer_state, self.optimizer, averages=self.averages), trained
        )


@dataclasses.dataclass(frozen=True, kw_only=True)
class Job:
    """What to train, on what and for how long. A `Plan` says how."""

    bundle: ModelBundle
    dataset: Dataset
    hyper: Hyper
    batch: int  # examples an update
    steps: int
    eval_every: int
    checkpoint_every: int | None  # None saves by the clock
    patience: int | None  # None never stops early
    monitor: Monitor  # what picks the best weights, and what patience and plateaus go by
    order_seed: int | None  # None does not shuffle
    logs_norm: bool  # each update also reports its gradient's norm
    inherited: dict[str, np.ndarray]  # weights from another run, to start from

    @functools.cached_property
    def behaviour(self) -> Behaviour:
        """What the user's own code in the model computes, as a run stores it."""
        example = self.dataset.splits["train"].abstract_batch(1)
        return behaviour_of(self.bundle.network, self.bundle.task, example.x.shape[1])
