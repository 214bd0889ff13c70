"""Predicting the next `horizon` steps of the targets, all at once."""

from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np

from rnnjax._src.data.examples import Batch
from rnnjax._src.data.schema import Goal, Schema
from rnnjax._src.nn.layer import Context, LayerSpec
from rnnjax._src.nn.model import Ends, Model
from rnnjax._src.nn.pooling import last_valid
from rnnjax._src.ops.sequence import Seq
from rnnjax._src.spec.base import Count
from rnnjax._src.spec.errors import ConfigError
from rnnjax._src.spec.notes import note, note_once
from rnnjax._src.tasks.regression import NumericSpec, Regression
from rnnjax._src.tasks.task import TASKS, Output, Task


@TASKS.add("forecast")
class ForecastSpec(NumericSpec):
    horizon: Count | None = None  # 1 for a table; that of y for arrays
    relative: bool = False
    per_column: bool = False
    season: Count | None = None  # of the seasonal baseline; from the calendar by default

    def goal(self) -> Goal:
        return Goal(kind="forecast", horizon=self.horizon)

    def build(self, schema: Schema, layers: Sequence[LayerSpec]) -> Task:
        horizon, targets = schema.horizon or 1, len(schema.targets)
        for key in ("relative", "per_column"):
            if getattr(self, key) and schema.target_inputs is None:
                raise ConfigError(
                    f"task.{key}: this needs the targets' own past. List every target in data.inputs; "
                    "for arrays, y must continue the columns of x."
                )
        if not self.per_column:
            return Forecast(self, schema, Ends(schema.width, horizon * targets, self.pool))
        if schema.width > targets:
            note("task.per_column: each target is forecast from its own past alone, so the other inputs are not used.")
        return Forecast(self, schema, Ends(1, horizon, self.pool))


class Forecast(Regression[ForecastSpec]):
    def forward(self, model: Model, batch: Batch, ctx: Context) -> Output:
        x, lengths, columns = batch.x, batch.lengths, np.array(self.schema.target_inputs or [], int)
        examples, targets = len(x), len(self.schema.targets)
        if self.spec.relative:
            # Taking the last value off the inputs too makes the model blind to the level, which may drift.
            last = last_valid(Seq(x, lengths))
            x = x - last * np.isin(np.arange(x.shape[2]), columns)
        if self.spec.per_column:
            x = x[..., columns].swapaxes(1, 2).reshape(examples * targets, -1, 1)
            lengths = None if lengths is None else jnp.repeat(lengths, targets)
            output = super().forward(model, Batch(x, lengths), ctx.repeated(targets))
            output = output.reshape(examples, targets, -1).swapaxes(1, 2)
        else:
            output = super().forward(model, Batch(x, lengths), ctx).reshape(examples, -1, targets)
        return output + last[..., columns] if self.spec.relative else output

    def baselines(self, batch: Batch) -> dict[str, Output]:
        if batch.history is None:
            return super().baselines(batch)
        examples, window, _ = batch.history.shape
        ends = (jnp.full(examples, window) if batch.lengths is None else batch.lengths)[:, None]
        ahead = jnp.arange(self.schema.horizon or 1)

        def repeat_last(steps: int) -> Output:
            rows = jnp.maximum(ends - steps + ahead % steps, 0)
            return jnp.take_along_axis(batch.history, rows[..., None], axis=1)  # type: ignore[arg-type]

        found = {"last_value": repeat_last(1)}
        season = self.spec.season or self.schema.season
        if season and season <= window:
            found["seasonal"] = repeat_last(season)
        elif season:
            note_once(
                f"there is no seasonal baseline: the season, {season} steps, is longer than the window, {window}."
            )
        return {**found, **super().baselines(batch)}
