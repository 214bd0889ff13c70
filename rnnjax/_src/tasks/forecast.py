"""Forecasting: predicting the next `horizon` steps of the targets, all at once."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Annotated, Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float, Int
from pydantic import PlainValidator, model_validator

from rnnjax._src.base.errors import ConfigError, DataError
from rnnjax._src.base.log import note, note_once
from rnnjax._src.base.spec import Count, as_list, invalid
from rnnjax._src.data.batching.examples import Batch
from rnnjax._src.data.schema import Schema, TargetLayout, TargetSpec
from rnnjax._src.nn.context import Context, for_repeated_rows
from rnnjax._src.nn.layer import LayerSpec
from rnnjax._src.nn.layers.dense import Dense
from rnnjax._src.nn.layers.heads import FutureHead, LinearPathHead
from rnnjax._src.nn.layers.pooling import last_valid, pool
from rnnjax._src.nn.model import HeadSpec, Model, ModelCarry
from rnnjax._src.ops.sequence import Seq
from rnnjax._src.tasks.losses import symmetric_error
from rnnjax._src.tasks.regression import NumericSpec, Regression
from rnnjax._src.tasks.scorecard import Baseline, Metric
from rnnjax._src.tasks.specs import require_every_step
from rnnjax._src.tasks.task import TASKS, Metrics, Output, StartingValues, Task, tally
from rnnjax._src.tasks.window_scale import Normalise, rescaled


def _check_normalise(given: object) -> object:
    if not isinstance(given, bool) and given != "log":
        raise invalid(f"expected true, false or 'log', but got {given!r}.")
    return given


def _check_season(given: object) -> object:
    if given is None:
        return None
    seasons = as_list(given)
    are_steps = all(type(season) is int and 1 <= season < 2**31 for season in seasons)
    if not (are_steps and 1 <= len(seasons) <= 2 and seasons == sorted(set(seasons))):
        raise invalid(f"expected a number of steps, or a short and a long one like [24, 168], but got {given!r}.")
    return given


@TASKS.add("forecast")
class ForecastSpec(NumericSpec):
    """The config of a forecast."""

    target_layout: ClassVar[TargetLayout] = TargetLayout.FUTURE
    known_metrics: ClassVar[Mapping[str, Metric]] = {
        **NumericSpec.known_metrics,
        "mase": Metric("MASE"),
        "smape": Metric("sMAPE"),
        "rmsse": Metric("RMSSE"),
    }
    known_baselines: ClassVar[Mapping[str, Baseline]] = {
        "last_value": Baseline("repeating the last value", colour="#e8893a"),
        "seasonal": Baseline("repeating the last season", colour="#3a9e6e"),
        "long_seasonal": Baseline("repeating the last long season", colour="#1b8a99"),
        "window_mean": Baseline("the window's mean", colour="#a05cb5"),
        **NumericSpec.known_baselines,
    }
    head_keys: ClassVar[tuple[str, ...]] = (*NumericSpec.head_keys, "relative", "per_column", "normalise")

    horizon: Count | None = None
    """The model forecasts this many steps ahead, all at once. The default is 1 for a table, and the length of `y` for
    arrays.
    """
    relative: bool = False
    """The model forecasts changes: the window's last value is subtracted from the targets and their inputs, and added
    back to the forecast. This helps when the level drifts.
    """
    normalise: Annotated[Normalise, PlainValidator(_check_normalise, Normalise)] = False
    """Each window's targets are standardised by its own mean and deviation, and the forecast is scaled back (instance
    normalisation, or RevIN). `log` first takes logarithms, for positive data that varies in proportion to its level.
    With `relative`, the last value takes the place of the mean.
    """
    linear: bool = False
    """A trained linear map of each target's window is added to the forecast, so that the layers learn only what that
    leaves. It helps most with long windows and strong seasons.
    """
    per_column: bool = False
    """Each target is forecast from its own history through shared weights (channel independence), with only the static
    and known-future inputs beside it.
    """
    season: Annotated[Any, PlainValidator(_check_season, Count | list[Count] | None)] = None
    """The seasonal naive baseline repeats the last season of this many steps, and MASE goes by it. A second and longer
    one, as in `[24, 168]`, gets a baseline too. The default comes from the calendar, or else from the data.
    """

    @model_validator(mode="after")
    def _counts_are_no_changes(self) -> "ForecastSpec":
        if self.counts and self.relative:
            raise invalid("a count is predicted as a multiple of a mean. Use normalise: true instead.", "relative")
        return self

    def window_keys(self) -> list[str]:
        """Names the keys that are on and read each target's own history in a window."""
        return [key for key in ("relative", "normalise", "linear", "per_column") if getattr(self, key)]

    def target_spec(self) -> TargetSpec:
        seasons = tuple(as_list(self.season or []))
        return self.asking_for_numbers(TargetSpec(layout=self.target_layout, horizon=self.horizon, seasons=seasons))

    def starting_values(self, examples: int, span: int) -> StartingValues:
        if examples >= 100_000:  # which many short series soon have, and their shapes differ
            return StartingValues(size=128, batch_size=128)
        return super().starting_values(examples, span)

    def build(self, schema: Schema, layers: Sequence[LayerSpec]) -> Task:
        for key in self.window_keys():
            _require_windows_of_targets(schema, key)
        if self.normalise == "log" and _has_negative_targets(schema):
            raise DataError("task.normalise: a target is negative, and so has no logarithm. Use true in place of log.")

        horizon = schema.horizon or 1
        targets = len(schema.targets)
        if self.per_column:
            read = [*(schema.target_inputs or [])[:1], *schema.shared_features]
            outputs_per_step = self.outputs_per_target()
            if schema.width > targets + len(schema.shared_features):
                note("task.per_column: a target's past is read with only the static and known-future inputs beside it.")
        else:
            read = list(range(schema.width))
            outputs_per_step = targets * self.outputs_per_target()

        pooling = None if schema.carried else self.pool
        if schema.carried:
            require_every_step(layers, "data.carry")
        head: Callable[[int, nnx.Rngs], nnx.Module] | None = None
        if schema.future_features:
            known = len(schema.future_features)
            head = functools.partial(FutureHead, horizon=horizon, known=known, outputs_per_step=outputs_per_step)
        if self.linear:
            if schema.window is None:
                raise ConfigError("task.linear: it reads windows of one length from a table. Remove it for arrays.")
            inner = head or (lambda width, rngs: Dense(width, horizon * outputs_per_step, "linear", rngs))
            head = functools.partial(LinearPathHead, inner=inner, window=schema.window, horizon=horizon)
        head_spec = HeadSpec(
            inputs=len(read), outputs=horizon * outputs_per_step, pooling=pooling, head=head, read_features=read
        )
        return Forecast(self, schema, head_spec)


def _has_negative_targets(schema: Schema) -> bool:
    return schema.target_moments is not None and min(schema.target_moments.low, default=0) < 0


def _require_windows_of_targets(schema: Schema, key: str) -> None:
    """Refuses an option that reads each target's own history in a window, where the data has none."""
    if schema.target_inputs is None:
        raise ConfigError(
            f"task.{key}: this needs the targets' own past. List every target in data.inputs; "
            "for arrays, y must continue the columns of x."
        )
    if schema.carried:
        raise ConfigError(f"task.{key}: this works on separate windows. Turn it off, or data.carry.")


class Forecast(Regression[ForecastSpec]):
    """Puts out `horizon` steps of the targets.

    On streams there is a forecast from every step, and they lie one after another along the steps axis.
    """

    adds_up_over_time = True
    usual_baselines = ("seasonal", "last_value", "mean")

    def forward(self, model: Model, batch: Batch, carry: ModelCarry | None, ctx: Context) -> tuple[Output, ModelCarry]:
        spec = self.spec
        seq = Seq(batch.x, batch.lengths, batch.resets)
        targets = len(self.schema.targets)
        columns = np.array(self.schema.target_inputs or [], int)
        past = seq.values[..., columns] if spec.window_keys() else None
        usual: Array | np.ndarray = self._training_mean()
        scale = None
        if past is not None and (spec.relative or spec.normalise):
            window = seq.with_values(past)
            if spec.normalise:
                usual = pool(window, "mean")
            zero = self._zero(batch, self.schema.horizon or 1)
            last_zero = zero if zero.ndim == 1 else zero[:, -1:]
            past, scale = rescaled(window, last_zero, normalise=spec.normalise, relative=spec.relative)
            seq = seq.with_values(_with_columns(seq.values, columns, past))

        output, carry = self._head_output(model, seq, batch.future, carry, ctx)
        # Only predictions are on the window's scale, and not what a loss reads beside them.
        by_level = output.reshape(*output.shape[:2], -1, targets)
        predictions, further = jnp.split(by_level, [len(self._levels) or 1], axis=2)
        if spec.linear:
            predictions += model.head(past, ctx)[:, :, None]
        if scale is not None and not spec.counts:
            predictions = scale.undone(predictions)
        if further.shape[2]:
            predictions = jnp.concatenate([predictions, further], axis=2)
        output = predictions.reshape(output.shape)
        if spec.counts:
            output = self._as_counts(output, usual)
        return self._constrained(output, batch, ctx), carry

    def _head_output(
        self, model: Model, seq: Seq, future: Array | None, carry: ModelCarry | None, ctx: Context
    ) -> tuple[Output, ModelCarry]:
        """Runs the layers and the head, without the linear path of `task.linear`."""
        examples = seq.values.shape[0]
        targets = len(self.schema.targets)
        if self.spec.per_column:
            seq, future = self._row_for_each_target(seq, future, np.array(self.schema.target_inputs))
            ctx = for_repeated_rows(ctx, targets)

        if future is None and not self.spec.linear:
            seq, carry = model(seq, carry, ctx)
            output = seq.values
        else:
            seq, carry = model.features(seq, carry, ctx)
            head = model.head.inner if self.spec.linear else model.head
            output = head.apply(seq.values, ctx) if future is None else head(seq.values, future, ctx)

        if self.spec.per_column:
            output = jnp.moveaxis(output.reshape(examples, targets, -1), 1, 2)
        width = self.outputs_per_prediction * self.spec.outputs_per_target() * targets
        return output.reshape(examples, -1, width), carry

    def _row_for_each_target(
        self, seq: Seq, future: Array | None, columns: Int[np.ndarray, " targets"]
    ) -> tuple[Seq, Array | None]:
        """Turns each example into adjacent rows, which hold one target's history and the inputs that all share."""
        targets = len(columns)
        features = np.array([[column, *self.schema.shared_features] for column in columns])
        x = jnp.moveaxis(seq.values[..., features], 2, 1).reshape(seq.values.shape[0] * targets, -1, features.shape[1])
        repeat = functools.partial(jnp.repeat, repeats=targets, axis=0)
        lengths, resets, future = jax.tree.map(repeat, (seq.lengths, seq.resets, future))
        return Seq(x, lengths, resets), future

    @property
    def ignores_scale(self) -> bool:
        return bool(self.spec.normalise) and self.schema.series_columns == self.schema.targets

    @property
    def fixed_window(self) -> bool:
        return bool(self.spec.linear or self.spec.normalise) and self.schema.window is not None

    def seasons(self) -> tuple[int, ...]:
        return self.spec.target_spec().seasons_in(self.schema)

    def why_not_carry(self) -> str | None:
        for key in ("relative", "normalise", "linear"):
            if getattr(self.spec, key):
                return f"task.{key} reads the whole window anew for each forecast"
        return None

    def sums(self, output: Output, batch: Batch) -> dict[str, Array]:
        y, mask = self.scored(batch)
        predicted = self._point(output)
        terms = {"smape": (100 * symmetric_error(predicted, y, self._zero(batch, y.shape[1])), mask)}
        naive_error = self._naive_error(batch)
        if naive_error is not None:
            errors = abs(predicted - y) * (1 if batch.spread is None else batch.spread)
            mean_error, *root_mean_square = jnp.split(naive_error, naive_error.shape[2] // y.shape[2], axis=2)
            varies = mask & (mean_error > 0)
            terms["mase"] = (errors / mean_error, varies)
            if root_mean_square:
                terms["rmsse"] = (jnp.square(errors / root_mean_square[0]), varies)

        sums = super().sums(output, batch)
        for metric, (values, counted) in terms.items():
            part = jnp.where(counted, values, 0).sum((1, 2))
            whole = counted.sum((1, 2)).astype(jnp.float32)
            sums |= tally(metric, part, whole) | {metric: jnp.stack([part.sum(), whole.sum()])}
        return sums

    def _naive_error(self, batch: Batch) -> Array | None:
        """Returns what MASE divides by. An example from arrays has only its own window to take that from."""
        if batch.naive_error is not None or batch.history is None:
            return batch.naive_error
        history = batch.history
        season = min(self.seasons(), default=1)
        lag = season if season < history.shape[1] else 1
        if lag >= history.shape[1]:
            return None
        lengths = None if batch.lengths is None else jnp.maximum(batch.lengths - lag, 0)
        return pool(Seq(abs(history[:, lag:] - history[:, :-lag]), lengths), "mean")

    def metrics(self, sums: Mapping[str, np.ndarray]) -> Metrics:
        metrics = super().metrics(sums)
        for metric in ("mase", "rmsse", "smape"):
            if metric in sums:
                part, whole = sums[metric]
                metrics[metric] = float(self.from_tally(metric, part / whole)) if whole else math.nan
        return metrics

    def from_tally(self, metric: str, ratio: np.ndarray) -> np.ndarray:
        return np.sqrt(ratio) if metric == "rmsse" else super().from_tally(metric, ratio)

    def units(self, metric: str) -> dict[str, object]:
        units = super().units(metric)
        if metric in ("mase", "rmsse"):
            units["season"] = min(self.seasons(), default=1)
        return units

    def headline(self) -> str:
        if (self.schema.series_count or 1) == 1:
            return super().headline()
        # The largest series dominate a pooled error. Absolute errors would favour a forecast of 0 for rare demand.
        return "rmsse" if self.spec.counts and self.schema.window else "mase"

    def baselines(self, batch: Batch) -> dict[str, Output]:
        if batch.history is None:
            return super().baselines(batch)
        horizon = self.schema.horizon or 1
        if batch.window_mean is None:
            window = Seq(batch.history, batch.lengths)
            naive = {"last_value": last_valid(window), "window_mean": pool(window, "mean")}
        else:  # a stream has a forecast from every step
            naive = {"last_value": batch.history, "window_mean": batch.window_mean}
        naive = {name: jnp.repeat(values, horizon, axis=1) for name, values in naive.items()}
        for name, values in zip(("seasonal", "long_seasonal"), self._repeated_seasons(batch), strict=False):
            naive[name] = jnp.where(jnp.isnan(values), naive["last_value"], values)
        return naive | super().baselines(batch)

    def _repeated_seasons(self, batch: Batch) -> list[Output]:
        """Returns the seasonal naive forecast of each season, with NaN where the history is too short."""
        if batch.season_ago is not None:
            return jnp.split(batch.season_ago, batch.season_ago.shape[2] // len(self.schema.targets), axis=2)
        if batch.naive_error is not None or batch.history is None:  # a table, which has said why it has none
            return []
        examples, window, _ = batch.history.shape
        ends = jnp.full(examples, window) if batch.lengths is None else batch.lengths
        forecasts = []
        for season in self.seasons():
            if season > window:
                note_once(f"no baseline repeats the season of {season} steps, since x has only {window}.")
                break
            rows = (ends[:, None] - season + jnp.arange(self.schema.horizon or 1) % season)[..., None]
            forecasts.append(jnp.where(rows < 0, jnp.nan, jnp.take_along_axis(batch.history, rows.clip(min=0), axis=1)))
        return forecasts


def _with_columns(x: Float[Array, "batch time features"], columns: np.ndarray, new: Array) -> Array:
    """Replaces some features. It is a gather, which unlike a scatter can be exported."""
    places = np.arange(x.shape[2])
    places[columns] = x.shape[2] + np.arange(len(columns))
    return jnp.concatenate([x, new], axis=2)[..., places]
