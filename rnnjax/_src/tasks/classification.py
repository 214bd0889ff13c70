"""Predicting a class, by cross-entropy."""

from collections.abc import Mapping, Sequence
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from rnnjax._src.data.examples import Batch
from rnnjax._src.data.labels import UNSEEN
from rnnjax._src.data.schema import Schema
from rnnjax._src.nn.layer import LayerSpec
from rnnjax._src.tasks.task import TASKS, LabelSpec, Metrics, Output, Task


@TASKS.add("classification")
class ClassificationSpec(LabelSpec):
    loss: Literal["cross_entropy"] = "cross_entropy"

    def build(self, schema: Schema, layers: Sequence[LayerSpec]) -> Task:
        return Classification(self, schema, self.ends(schema, len(schema.classes or ()), layers))


class Classification(Task[ClassificationSpec]):
    def loss(self, output: Output, batch: Batch) -> tuple[Array, Array]:
        y, mask = self.scored(batch)
        mask &= y != UNSEEN  # its loss would be infinite; the accuracy still counts it as wrong
        chosen = mask & (y == jnp.arange(output.shape[-1]))
        return -jnp.where(chosen, jax.nn.log_softmax(output), 0).sum(), mask.sum().astype(jnp.float32)

    def sums(self, output: Output, batch: Batch) -> dict[str, Array]:
        y, mask = self.scored(batch)
        correct = mask & (output.argmax(-1, keepdims=True) == y)
        return {**super().sums(output, batch), "correct": correct.sum(), "labels": mask.sum()}

    def metrics(self, sums: Mapping[str, np.ndarray]) -> Metrics:
        return {**super().metrics(sums), "accuracy": float(sums["correct"] / max(float(sums["labels"]), 1))}

    def baselines(self, batch: Batch) -> dict[str, Output]:
        logits = jnp.log(jnp.array(self.schema.class_counts, jnp.float32))
        return {"majority": jnp.broadcast_to(logits, (*self.scored(batch)[0].shape[:2], len(logits)))}

    def decode(self, output: np.ndarray, probabilities: bool) -> np.ndarray:
        if not probabilities:
            return np.array(self.schema.classes)[output.argmax(-1, keepdims=True)]
        odds = np.exp(output - output.max(-1, keepdims=True))
        return odds / odds.sum(-1, keepdims=True)

    def columns(self, probabilities: bool) -> list[str]:
        return [f"p({label})" for label in self.schema.classes or ()] if probabilities else self.schema.targets
