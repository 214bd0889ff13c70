"""Builds the parts that a config describes, and hands each only what it needs."""

import dataclasses
from typing import Any

import numpy as np

from rnnjax._src.data.order import steps_per_epoch
from rnnjax._src.data.schema import Goal, Schema
from rnnjax._src.data.source import Dataset
from rnnjax._src.engine.optimizers import OptimizerSpec
from rnnjax._src.engine.step import Hyper
from rnnjax._src.nn.model import Network
from rnnjax._src.nn.stepwise import EmbeddingSpec
from rnnjax._src.run.config import Config
from rnnjax._src.spec.errors import ConfigError
from rnnjax._src.tasks.task import Task

DEFAULT_STEPS = 1000


@dataclasses.dataclass(frozen=True)
class Parts:
    """What predicting needs: no training data."""

    task: Task
    network: Network
    optimizer: OptimizerSpec
    precision: str


@dataclasses.dataclass(frozen=True)
class Job:
    parts: Parts
    dataset: Dataset
    hyper: Hyper
    batch: int
    steps: int
    eval_every: int
    checkpoint_every: int | None
    patience: int | None
    order_seed: int | None

    def learning_rate(self, step: int) -> float:
        return float(self.parts.optimizer.learning_rate(self.hyper.optimizer, step, np))


def goal_of(config: Config) -> Goal:
    for layer in config.model[1:]:
        if isinstance(layer, EmbeddingSpec):
            raise ConfigError(f"model.{layer.name}: an embedding reads token ids, so it must be the first layer.")
    goal, first = config.task.goal(), config.model[0]
    return goal.model_copy(update={"tokens": True, "vocab": first.vocab}) if isinstance(first, EmbeddingSpec) else goal


def build_parts(config: Config, schema: Schema) -> Parts:
    task = config.task.build(schema, config.model)
    return Parts(task, Network(config.model, task.ends), config.optimizer, config.train.precision)


def build_job(config: Config, data: Any) -> Job:
    dataset, train = config.data.prepare(goal_of(config), data), config.train
    if train.patience and "val" not in dataset.splits:
        raise ConfigError("train.patience: early stopping needs validation data. Give data.split a second share.")
    parts = build_parts(config, dataset.schema)
    batch = min(train.batch_size, len(dataset.splits["train"]))  # more would be padding
    epoch = steps_per_epoch(len(dataset.splits["train"]), batch)
    steps = train.epochs * epoch if train.epochs else train.steps or DEFAULT_STEPS
    if steps >= 2**31:
        raise ConfigError(f"train.epochs: that is {steps:,} steps, and a run counts at most {2**31 - 1:,}. Lower it.")
    hyper = Hyper(
        seed=np.uint32(config.seed),
        optimizer={key: np.float32(value) for key, value in config.optimizer.values(steps).items()},
        dropout={site: np.float32(rate) for site, rate in parts.network.rates.items()},
    )
    eval_every = train.eval_every or (epoch if train.epochs else min(max(epoch, 50), 500))
    order_seed = config.data.seed if config.data.shuffle else None
    return Job(parts, dataset, hyper, batch, steps, eval_every, train.checkpoint_every, train.patience, order_seed)
