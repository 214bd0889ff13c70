"""A task joins data to a model: its head, loss, metrics, baselines and the way back to the user's units."""

from collections.abc import Mapping, Sequence
from typing import Generic, TypeVar

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float
from pydantic import model_validator

from rnnjax._src.data.examples import Batch
from rnnjax._src.data.schema import Goal, Schema
from rnnjax._src.nn.layer import Context, LayerSpec
from rnnjax._src.nn.model import Ends, Model
from rnnjax._src.nn.pooling import Pooling
from rnnjax._src.ops.sequence import Seq
from rnnjax._src.spec.base import Natural, Registry, Spec, invalid
from rnnjax._src.spec.errors import ConfigError

Output = Float[Array, "batch steps outputs"]  # scaled values, or logits
Metrics = dict[str, float]


class TaskSpec(Spec):
    type: str
    pool: Pooling = "last"

    def goal(self) -> Goal:
        raise NotImplementedError

    def build(self, schema: Schema, layers: Sequence[LayerSpec]) -> "Task":
        raise NotImplementedError


class LabelSpec(TaskSpec):
    """A task whose targets belong to the sequence or to each of its steps."""

    per_step: bool = False
    warmup: Natural = 0

    @model_validator(mode="after")
    def _options_apply(self) -> "LabelSpec":
        if self.warmup and not self.per_step:
            raise invalid("warmup leaves the first steps out of a loss on each step. Set per_step: true.", "warmup")
        if self.per_step and self.pool != "last":
            raise invalid("nothing is pooled with per_step: true. Remove pool.", "pool")
        return self

    def goal(self) -> Goal:
        return Goal.model_validate({"kind": self.type, "per_step": self.per_step, "warmup": self.warmup})

    def ends(self, schema: Schema, outputs: int, layers: Sequence[LayerSpec]) -> Ends:
        for layer in layers:
            if self.per_step and layer.time_stride() != 1:
                raise ConfigError(
                    f"model.{layer.name}.stride: task.per_step needs an output at every step. Use stride 1."
                )
        return Ends(schema.width, outputs, None if self.per_step else self.pool)


TASKS = Registry(TaskSpec)
SpecT = TypeVar("SpecT", bound=TaskSpec)


class Task(Generic[SpecT]):
    """Losses and metrics are sums, divided only at the end, so no split into batches or devices changes them."""

    def __init__(self, spec: SpecT, schema: Schema, ends: Ends) -> None:
        self.spec, self.schema, self.ends = spec, schema, ends
        self._warmup = spec.goal().warmup

    def forward(self, model: Model, batch: Batch, ctx: Context) -> Output:
        return model(Seq(batch.x, batch.lengths), None, ctx)[0].values

    def scored(self, batch: Batch) -> tuple[Array, Bool[Array, "batch steps targets"]]:
        """The targets, and which of them count."""
        assert batch.y is not None and batch.mask is not None
        steps = batch.mask.shape[1]
        return batch.y, batch.mask & (jnp.arange(steps) >= self._warmup)[:, None] if self._warmup else batch.mask

    def loss(self, output: Output, batch: Batch) -> tuple[Float[Array, ""], Float[Array, ""]]:
        """The summed loss and its weight."""
        raise NotImplementedError

    def sums(self, output: Output, batch: Batch) -> dict[str, Array]:
        total, weight = self.loss(output, batch)
        return {"loss": total, "weight": weight, "count": self.scored(batch)[1].any((1, 2)).sum()}

    def metrics(self, sums: Mapping[str, np.ndarray]) -> Metrics:
        return {"loss": float(sums["loss"] / max(float(sums["weight"]), 1)), "count": int(sums["count"])}

    def baselines(self, batch: Batch) -> dict[str, Output]:
        raise NotImplementedError

    def decode(self, output: np.ndarray, probabilities: bool) -> np.ndarray:
        """[examples, steps, columns] in original units or labels."""
        raise NotImplementedError

    def columns(self, probabilities: bool) -> list[str]:
        if probabilities:
            raise ConfigError("only a classification run has probabilities to give.")
        return self.schema.targets
