"""Regression: predicting numbers. The loss is taken on z-scores, and the metrics are in original units."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Annotated, ClassVar, TypeVar

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float
from pydantic import Field, model_validator

from rnnjax._src.base.errors import ConfigError, DataError
from rnnjax._src.base.spec import invalid
from rnnjax._src.data.batching.examples import Batch
from rnnjax._src.data.schema import Scaler, Schema, TargetLayout, TargetSpec
from rnnjax._src.nn.context import Context
from rnnjax._src.nn.layer import LayerSpec
from rnnjax._src.nn.model import HeadSpec, Model, ModelCarry
from rnnjax._src.tasks import counts
from rnnjax._src.tasks.losses import (
    COUNT_LOSSES,
    NUMERIC,
    REGISTERED,
    NumericLossName,
    find_loss,
    pinball,
    symmetric_error,
    weighted_sum,
)
from rnnjax._src.tasks.metrics import Comparands
from rnnjax._src.tasks.numeric_report import numeric_section
from rnnjax._src.tasks.report_section import Block, TrainedRun
from rnnjax._src.tasks.scorecard import Baseline, Metric
from rnnjax._src.tasks.specs import LabelSpec, PooledSpec
from rnnjax._src.tasks.task import TASKS, AnyArray, Metrics, Output, StartingValues, Task, mean, tally


class NumericSpec(PooledSpec):
    """The config keys of every task that predicts numbers."""

    known_metrics: ClassVar[Mapping[str, Metric]] = {
        "mse": Metric("MSE"),
        "rmse": Metric("RMSE"),
        "mae": Metric("MAE"),
        "mse_scaled": Metric("MSE on z-scores"),
        "coverage": Metric("Coverage", higher_is_better=True, is_share=True),
        "width": Metric("Interval width"),
    }
    known_baselines: ClassVar[Mapping[str, Baseline]] = {"mean": Baseline("the training mean")}
    head_keys: ClassVar[tuple[str, ...]] = ("quantiles",)

    loss: NumericLossName = "mse"
    """Training minimises this loss, taken on z-scores. `smape` weighs an error by the size of its value. `poisson` and
    `negative_binomial` are likelihoods for counts and intermittent demand. It may also be a loss that you have
    registered."""
    quantiles: Annotated[list[Annotated[float, Field(gt=0, lt=1)]], Field(min_length=1)] | None = None
    """The model predicts these quantiles, which give prediction intervals. They imply `loss: quantile`, whose default
    is `[0.1, 0.9]`. The median is always added. With a loss for counts, they are those of its distribution.
    """
    non_negative: bool = False
    """A prediction below 0 becomes 0. That holds for validation too, and does not change any update."""

    @model_validator(mode="before")
    @classmethod
    def _quantiles_imply_their_loss(cls, given: object) -> object:
        if isinstance(given, dict) and given.get("quantiles"):
            return {"loss": "quantile", **given}
        return given

    @model_validator(mode="after")
    def _quantiles_have_their_loss(self) -> "NumericSpec":
        if self.quantiles and self.loss != "quantile" and not self.counts:
            raise invalid("quantiles are learnt by loss: quantile. Set that, or remove them.", "loss")
        return self

    @property
    def counts(self) -> bool:
        """Whether the loss is the likelihood of counts."""
        return self.loss in COUNT_LOSSES and self.loss not in REGISTERED  # a user's loss of the same name wins

    def asking_for_numbers(self, target_spec: TargetSpec) -> TargetSpec:
        """Marks the targets as counts or as non-negative, where these keys say so."""
        return target_spec.model_copy(update={"counts": self.counts, "non_negative": self.non_negative or self.counts})

    def levels(self) -> list[float]:
        """Returns the quantiles to give, in order. The median is always among them."""
        if self.loss != "quantile" and not self.quantiles:
            return []
        return sorted({0.5, *(self.quantiles or (0.1, 0.9))})

    def outputs_per_target(self) -> int:
        if self.counts:
            return 1 if self.loss == "poisson" else 2
        return len(self.levels()) or 1


@TASKS.add("regression")
class RegressionSpec(LabelSpec, NumericSpec):
    """The config of a regression, for a whole sequence or for each of its steps."""

    target_layout: ClassVar[TargetLayout] = TargetLayout.NUMBERS

    def target_spec(self) -> TargetSpec:
        return self.asking_for_numbers(super().target_spec())

    def build(self, schema: Schema, layers: Sequence[LayerSpec]) -> Task:
        outputs = len(schema.targets) * self.outputs_per_target()
        return Regression(self, schema, self.head_spec(schema, outputs, layers))

    def starting_values(self, examples: int, span: int) -> StartingValues:
        return dataclasses.replace(super().starting_values(examples, span), bidirectional=True)


SpecT = TypeVar("SpecT", bound=NumericSpec)


class Regression(Task[SpecT]):
    """Puts out the z-score of each target, or several quantiles of it.

    With quantiles, the last axis of an output holds all targets at the lowest level, then all at the next. A model
    without a head may likewise give a registered loss further numbers after the predictions, such as their variances.
    For counts the z-score is that of the mean, and a negative binomial's dispersions follow it.
    """

    adds_up_over_time = True
    predicts_numbers = True
    usual_baselines: tuple[str, ...] = ("mean",)

    def __init__(self, spec: SpecT, schema: Schema, head_spec: HeadSpec) -> None:
        super().__init__(spec, schema, head_spec)
        assert schema.target_scaler is not None and schema.target_moments is not None
        self._scaler: Scaler = schema.target_scaler
        self._mean, self._std = np.array(self._scaler.mean), np.array(self._scaler.std)
        self._moments: Scaler = schema.target_moments
        self._levels = [] if spec.counts else spec.levels()  # those that are learnt
        self._non_negative = spec.target_spec().non_negative
        if spec.levels():
            self.distribution = "quantiles"
        if spec.counts and schema.series_columns:
            raise ConfigError(
                f"task.loss: {spec.loss} reads the counts as they are. Remove data.scale_by; task.normalise: true "
                "puts large and small series on one scale."
            )
        if spec.counts and min(self._moments.low, default=0) < 0:
            raise DataError(f"task.loss: {spec.loss} is for counts, but a target is negative. Choose another loss.")

    def read_without_head(self, outputs: int) -> None:
        if self.registered_loss and outputs % self.head_spec.outputs == 0:
            self.outputs_per_prediction = outputs // self.head_spec.outputs
        else:
            super().read_without_head(outputs)

    def forward(self, model: Model, batch: Batch, carry: ModelCarry | None, ctx: Context) -> tuple[Output, ModelCarry]:
        output, carry = super().forward(model, batch, carry, ctx)
        if self.spec.counts:
            output = self._as_counts(output, self._training_mean())
        return self._constrained(output, batch, ctx), carry

    def _training_mean(self) -> Float[np.ndarray, " targets"]:
        return self._scaler.scale(np.array(self._moments.mean))

    def _zero(self, batch: Batch, steps: int) -> Array:
        """Returns the z-score that stands for 0, in a shape that broadcasts to [batch, steps, targets]."""
        zero = jnp.asarray(self._scaler.scale(np.zeros(len(self.schema.targets))))
        if batch.spread is None or batch.level is None:
            return zero
        zero = (zero - batch.level) / batch.spread
        if zero.shape[1] in (1, steps):
            return zero
        return jnp.repeat(zero, steps // zero.shape[1], axis=1)

    def _as_counts(self, output: Output, usual: Array | np.ndarray) -> Output:
        """Turns a head's output into the distribution of counts, whose mean is a multiple of the z-score `usual`."""
        targets = len(self.schema.targets)
        zero = self._scaler.scale(np.zeros(targets))
        base = jnp.maximum(usual - zero, 0) + (counts.LEAST_BASE / np.array(self._scaler.std)).astype(np.float32)
        expected = zero + base * counts.positive_factor(output[..., :targets])
        if self.spec.outputs_per_target() == 1:
            return expected
        return jnp.concatenate([expected, counts.as_dispersion(output[..., targets:])], axis=-1)

    def _constrained(self, output: Output, batch: Batch, ctx: Context) -> Output:
        """Puts quantiles in order, and raises predictions to 0 if they may not be negative."""
        output = self._uncrossed(output)
        if not self.spec.non_negative or ctx.training:  # in training it would leave a low prediction no gradient
            return output
        zero = self._zero(batch, output.shape[1])
        floor = zero - 3e-7 * abs(zero)  # a hair lower, so that decoding, which clips again, gives exactly 0
        predicted = len(self._levels) or 1
        targets = len(self.schema.targets)
        raised = jnp.maximum(output[..., : predicted * targets], jnp.tile(floor, predicted))
        if raised.shape == output.shape:
            return raised
        return jnp.concatenate([raised, output[..., predicted * targets :]], axis=-1)

    def _by_level(self, output: AnyArray) -> AnyArray:
        """Splits the last axis into [targets, levels]. A point prediction, like a baseline's, has one level."""
        return output.reshape(*output.shape[:-1], -1, len(self.schema.targets)).swapaxes(-1, -2)

    def _uncrossed(self, output: Output) -> Output:
        """Sorts each target's quantiles, so that a lower one never lies above a higher one."""
        if not self._levels:
            return output
        return jnp.sort(self._by_level(output)).swapaxes(2, 3).reshape(output.shape)

    def _point(self, output: AnyArray) -> AnyArray:
        """Returns one prediction for each target, which among quantiles is the median."""
        levels = self._by_level(output)
        if levels.shape[-1] == 1 or not self._levels:
            return levels[..., 0]
        return levels[..., self._levels.index(0.5)]

    def loss(self, output: Output, batch: Batch) -> tuple[Array, Array]:
        y, mask = self.scored(batch)
        if self._levels:
            losses = pinball(self._by_level(output), y, jnp.array(self._levels))
        elif self.spec.counts:
            expected, count = (self._unscaled(z_scores).clip(min=0) for z_scores in (self._point(output), y))
            losses = counts.negative_log_likelihood(expected, self._dispersion(output), count)
        elif self.spec.loss == "smape" and self.registered_loss is None:
            losses = symmetric_error(output, y, self._zero(batch, y.shape[1]))
        else:  # masked before as well as after, or a loss undefined at a gap would spoil the gradient
            losses = find_loss(self.spec.loss, NUMERIC)(self._without_gaps(output, y, mask), y)
        return weighted_sum(losses, mask, batch.weights)

    def _unscaled(self, z_scores: AnyArray) -> AnyArray:
        return z_scores * self._std + self._mean

    def _dispersion(self, output: AnyArray) -> AnyArray | None:
        return None if self.spec.outputs_per_target() == 1 else output[..., len(self.schema.targets) :]

    def _without_gaps(self, output: Output, y: Array, mask: Array) -> Output:
        """Predicts each missing target exactly, and sets the further outputs there to 1, which any scale may be."""
        if self.outputs_per_prediction == 1:
            return jnp.where(mask, output, y)
        predictions, further = jnp.split(output, [y.shape[-1]], axis=-1)
        further = jnp.where(jnp.tile(mask, self.outputs_per_prediction - 1), further, 1)
        return jnp.concatenate([jnp.where(mask, predictions, y), further], axis=-1)

    def sums(self, output: Output, batch: Batch) -> dict[str, Array]:
        y, mask = self.scored(batch)
        errors = jnp.where(mask, self._point(output) - y, 0)
        spread = 1 if batch.spread is None else batch.spread
        terms = {"scaled": jnp.square(errors), "squared": jnp.square(errors * spread), "absolute": abs(errors * spread)}
        levels = self._by_level(output)
        if self._levels and levels.shape[-1] > 1:
            low = levels[..., 0]
            high = levels[..., -1]
            terms["covered"] = mask & (low <= y) & (y <= high)
            terms["width"] = jnp.where(mask, (high - low) * spread, 0)
        sums = {name: values.sum((0, 1)) for name, values in terms.items()}
        sums["values"] = mask.sum().astype(jnp.float32)
        sums |= self._tallies(terms, mask)
        read_by_loss = self.spec.outputs_per_target() if self.spec.counts else self.outputs_per_prediction
        if levels.shape[-1] < read_by_loss:  # a baseline lacks what the loss reads beside the prediction
            return sums | self.registered_sums(output, batch)
        return super().sums(output, batch) | sums

    def _tallies(self, terms: Mapping[str, Array], mask: Array) -> dict[str, Array]:
        """Tallies errors in units of the largest target's deviation, since their squares could overflow."""
        std = np.array(self._scaler.std)
        values = mask.sum((1, 2))

        def by_example(term: str, weights: np.ndarray) -> Array:
            return (terms[term].sum(1) * weights.astype(np.float32)).sum(1)

        tallies = tally("rmse", by_example("squared", (std / std.max()) ** 2), values)
        tallies |= tally("mae", by_example("absolute", std / std.max()), values)
        if self.headline() == "mse_scaled":
            tallies |= tally("mse_scaled", by_example("scaled", (std / self._moments.std) ** 2), values)
        return tallies

    def from_tally(self, metric: str, ratio: np.ndarray) -> np.ndarray:
        if metric == "rmse":
            return np.sqrt(ratio) * max(self._scaler.std)
        return ratio * max(self._scaler.std) if metric == "mae" else ratio

    def comparands(self, output: Output, batch: Batch) -> Comparands:
        """Returns the point predictions and the targets, both in original units."""
        y, mask = self.scored(batch)

        def unscaled(z_scores: Array) -> Array:
            if batch.spread is not None and batch.level is not None:
                z_scores = z_scores * batch.spread + batch.level
            return self._unscaled(z_scores)

        return Comparands(predicted=unscaled(self._point(output)), target=unscaled(y), mask=mask)

    def metrics(self, sums: Mapping[str, np.ndarray]) -> Metrics:
        std = np.array(self._scaler.std)
        values = sums["values"]
        metrics = super().metrics(sums)
        metrics["mse"] = mean(sums["squared"] @ std**2, values)
        metrics["rmse"] = metrics["mse"] ** 0.5
        metrics["mae"] = mean(sums["absolute"] @ std, values)
        metrics["mse_scaled"] = mean(sums["scaled"] @ (std / self._moments.std) ** 2, values)
        if "covered" in sums:
            metrics["coverage"] = mean(sums["covered"].sum(), values)
            metrics["width"] = mean(sums["width"] @ std, values)
        return metrics

    def units(self, metric: str) -> dict[str, object]:
        units = super().units(metric)
        if metric in ("loss", "coverage", "width"):
            units["quantiles"] = self._levels
        if metric in ("loss", "mse_scaled"):
            units["scaled by series"] = bool(self.schema.series_columns)
        if metric == "loss":
            units["scaled"] = self._scaler != self._scaler.unscaled()
        return units

    def headline(self) -> str:
        # Several targets have no common unit.
        return "rmse" if len(self.schema.targets) == 1 else "mse_scaled"

    def baselines(self, batch: Batch) -> dict[str, Output]:
        y, _ = self.scored(batch)
        return {"mean": jnp.broadcast_to(self._training_mean(), y.shape)}

    def decode_numbers(self, output: AnyArray, distribution: bool) -> AnyArray:
        """Returns the point predictions, and with `distribution` all quantiles after them."""
        if distribution and self.spec.counts:
            expected = np.asarray(self.decode_numbers(output, False))
            dispersion = self._dispersion(np.asarray(output))
            return np.concatenate([expected, counts.quantiles(expected, dispersion, self.spec.levels())], -1)  # type: ignore
        scaled = self._point(output)
        if distribution and isinstance(output, np.ndarray):
            scaled = np.concatenate([scaled, output], -1)
        elif distribution:
            scaled = jnp.concatenate([scaled, output], -1)
        by_target = scaled.reshape(*scaled.shape[:2], -1, len(self.schema.targets))
        decoded = self._unscaled(by_target).reshape(scaled.shape)
        if self._non_negative and not self.schema.series_columns:  # those are still each series' z-scores
            return decoded.clip(min=0)
        return decoded

    def why_not_export(self, distribution: bool) -> str | None:
        if distribution and self.spec.counts:
            return "the quantiles of counts are found by a search, which is not exported. The mean is, without them"
        return super().why_not_export(distribution)

    def columns(self, distribution: bool) -> list[str]:
        targets = self.schema.targets
        if not distribution:
            return list(targets)
        return [*targets, *(f"{name}_q{level:g}" for level in self.spec.levels() for name in targets)]

    def distribution_array(self, columns: AnyArray) -> AnyArray:
        """Drops the point predictions, and returns the quantiles as [..., targets, levels]."""
        return self._by_level(columns[..., len(self.schema.targets) :])

    def report_section(self, run: TrainedRun) -> list[Block]:
        return numeric_section(self, run)
