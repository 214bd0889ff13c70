"""Scales each series by its own mean and deviation inside an exported model, as `data.scale_by: series` asks."""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from rnnjax._src.base.errors import ConfigError
from rnnjax._src.tasks.task import Task

Scaler = Float[Array, "batch 2 columns"]  # the mean and the deviation of `Schema.series_columns`


class SeriesScales:
    """Holds the scales of training. A series that has none takes them from the steps that it is given.

    Attributes:
        keys: the series of training, which the input "series" numbers. It is empty if the model needs no such input.
    """

    def __init__(self, task: Task) -> None:
        schema = task.schema
        self.keys = [] if task.ignores_scale else list(schema.series_scalers)
        scalers = schema.series_scalers.values()
        columns = len(schema.series_columns)
        # The last row is for a new series. A deviation of 0 stands for an unknown one.
        self._trained = np.array([*([each.mean, each.std] for each in scalers), np.zeros((2, columns))], np.float32)
        self._least_std = np.where(self._trained[:, 1] > 0, self._trained[:, 1], 1).min(0)
        if not np.isfinite(self._trained).all():
            raise ConfigError("a series is too large for a float32. Train on it in larger units.")

        # For each scaled column: whether it is among the features of x, and where. A column may be only a target.
        names = schema.series_columns
        self._is_input = np.array([name in schema.inputs for name in names])
        self._features = np.array([schema.inputs.index(name) if name in schema.inputs else 0 for name in names])
        # The inverse: for each feature of x, its scaled column, or one past the last if it has none.
        self._columns = np.full(schema.width, columns)
        self._columns[self._features[self._is_input]] = np.flatnonzero(self._is_input)

    def scaler(
        self,
        x: Float[Array, "batch time features"],
        known: Bool[Array, "batch time features"],
        series: Int[Array, " batch"] | None,
        earlier: Scaler | None,
    ) -> Scaler:
        """Returns each row's scale: that of training, or else the `earlier` one of its state, or else that of x."""
        values = x[..., self._features]
        known = known[..., self._features] & self._is_input
        count = jnp.maximum(known.astype(jnp.float32).sum(1, keepdims=True), 1)
        mean = jnp.where(known, values, 0).sum(1, keepdims=True) / count
        std = jnp.sqrt(jnp.square(jnp.where(known, values - mean, 0)).sum(1, keepdims=True) / count)
        rounding_error = 1e-6 * abs(mean)
        std_if_constant = jnp.maximum(self._least_std, rounding_error)
        scaler = jnp.concatenate([mean, jnp.where(std > rounding_error, std, std_if_constant)], axis=1)
        if earlier is not None:
            scaler = jnp.where(earlier[:, 1:] > 0, earlier, scaler)
        if series is None:
            return scaler
        new = len(self.keys)
        trained = jnp.asarray(self._trained)[jnp.where((series >= 0) & (series < new), series, new)]
        return jnp.where(trained[:, 1:] > 0, trained, scaler)

    def applied(self, scaler: Scaler, x: Float[Array, "batch time features"]) -> Float[Array, "batch time features"]:
        """Returns x with z-scores in place of those columns."""
        unchanged = jnp.broadcast_to(np.array([[0], [1]], np.float32), (scaler.shape[0], 2, 1))
        by_feature = jnp.concatenate([scaler, unchanged], axis=2)[..., self._columns]
        return (x - by_feature[:, :1]) / by_feature[:, 1:]
