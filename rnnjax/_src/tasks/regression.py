"""Predicting numbers. The loss is taken on z-scores; the metrics are in original units."""

from collections.abc import Mapping, Sequence
from typing import Literal, TypeVar

import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array

from rnnjax._src.data.examples import Batch
from rnnjax._src.data.schema import Scaler, Schema
from rnnjax._src.nn.layer import LayerSpec
from rnnjax._src.tasks.task import TASKS, LabelSpec, Metrics, Output, Task, TaskSpec

_LOSSES = {"mse": jnp.square, "mae": jnp.abs, "huber": optax.huber_loss}


class NumericSpec(TaskSpec):
    loss: Literal["mse", "mae", "huber"] = "mse"


SpecT = TypeVar("SpecT", bound=NumericSpec)


class Regression(Task[SpecT]):
    @property
    def _scaler(self) -> Scaler:
        assert self.schema.target_scaler is not None
        return self.schema.target_scaler

    @property
    def _moments(self) -> Scaler:
        assert self.schema.target_moments is not None
        return self.schema.target_moments

    def _errors(self, output: Output, batch: Batch) -> tuple[Array, Array]:
        y, mask = self.scored(batch)
        return jnp.where(mask, output - y, 0), mask

    def loss(self, output: Output, batch: Batch) -> tuple[Array, Array]:
        errors, mask = self._errors(output, batch)
        return _LOSSES[self.spec.loss](errors).sum(), mask.sum().astype(jnp.float32)

    def sums(self, output: Output, batch: Batch) -> dict[str, Array]:
        errors = self._errors(output, batch)[0]
        by_target = {"squared": jnp.square(errors).sum((0, 1)), "absolute": jnp.abs(errors).sum((0, 1))}
        return {**super().sums(output, batch), **by_target}

    def metrics(self, sums: Mapping[str, np.ndarray]) -> Metrics:
        std, values = np.array(self._scaler.std), max(float(sums["weight"]), 1)
        mse = float(sums["squared"] @ std**2 / values)
        return {
            **super().metrics(sums),
            "mse": mse,
            "rmse": mse**0.5,
            "mae": float(sums["absolute"] @ std / values),
            "mse_scaled": float(sums["squared"] @ (std / self._moments.std) ** 2 / values),
        }

    def baselines(self, batch: Batch) -> dict[str, Output]:
        return {"mean": jnp.broadcast_to(self._scaler.scale(np.array(self._moments.mean)), self.scored(batch)[0].shape)}

    def decode(self, output: np.ndarray, probabilities: bool) -> np.ndarray:
        return self._scaler.unscale(output)


@TASKS.add("regression")
class RegressionSpec(LabelSpec, NumericSpec):
    def build(self, schema: Schema, layers: Sequence[LayerSpec]) -> Task:
        return Regression(self, schema, self.ends(schema, len(schema.targets), layers))
