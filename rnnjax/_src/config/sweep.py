"""Defines the `sweep` section of a config: the search space, the sampler and the pruner."""

import json
import math
from collections.abc import Sequence
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, model_validator

from rnnjax._src.base.spec import Count, Natural, Seed, Spec, as_list, invalid
from rnnjax._src.config.sections import whole_as_int

FOLD = "data.fold"  # each setting of the other keys is trained once for every value of this one
DEFAULT_TRIALS = 32
MAX_TRIALS = 1_000_000
_MAX_DEFAULT_RUNGS = 3
_MIN_FINISHERS = 1.7  # the default number of rungs lets about two trials finish, or more

# These are named out here, since inside `Axis` the name `int` is a key.
_Range = Annotated[list[float], Field(min_length=2, max_length=2)]
_IntegerRange = Annotated[list[Annotated[int, BeforeValidator(whole_as_int)]], Field(min_length=2, max_length=2)]
_Step = Annotated[int, Field(ge=1), BeforeValidator(whole_as_int)]


class Axis(Spec):
    """An axis of the search space holds the values that one key can take: a list of choices, or a range."""

    choices: Annotated[list[Any], Field(min_length=1)] | None = None
    """The key takes one of these values. A bare list means the same."""
    uniform: _Range | None = None
    """The key is drawn uniformly from the range `[low, high]`, ends included."""
    log_uniform: _Range | None = None
    """The key is drawn from the range `[low, high]` on a logarithmic scale, ends included, as suits a learning rate."""
    int: _IntegerRange | None = None
    """The key takes whole numbers from the range `[low, high]`, ends included."""
    step: _Step | None = None
    """The values of an `int` range are this far apart. The default is 1."""
    points: Annotated[Count, Field(ge=2, le=MAX_TRIALS)] | None = None
    """A `uniform` or `log_uniform` range has this many evenly spaced values. A grid search needs it."""

    @model_validator(mode="after")
    def _one_kind(self) -> "Axis":
        kinds = [self.choices, self.uniform, self.log_uniform, self.int]
        if sum(kind is not None for kind in kinds) != 1:
            raise invalid("give a list of choices, or one of {uniform: [a, b]}, {log_uniform: [a, b]}, {int: [a, b]}.")
        return self

    @model_validator(mode="after")
    def _distinct_values(self) -> "Axis":
        if self.choices:
            distinct = {json.dumps(choice, default=str) for choice in self.choices}
            if len(distinct) < len(self.choices):
                raise invalid("a choice is given twice. To repeat trials, set sweep.seeds.")
            return self
        low, high = self.int or self.ends
        if low >= high or (self.log_uniform and low <= 0):
            raise invalid(f"a range goes from low to high, and log_uniform from above 0, but this is {[low, high]}.")
        if self.int and len(self.grid()) == 1:
            raise invalid(f"a step of {self.step} leaves only {low} of the range {self.int}. Lower the step.")
        return self

    @model_validator(mode="after")
    def _spacing_suits_kind(self) -> "Axis":
        if (self.step and not self.int) or (self.points and (self.int or self.choices)):
            raise invalid("step goes with int, and points with uniform or log_uniform.")
        return self

    @property
    def ends(self) -> list[Any]:
        """Every choice, or the lowest and the highest value of a range."""
        if self.int:
            return [self.int[0], self.grid()[-1]]
        return self.choices or self.uniform or self.log_uniform or []

    def grid(self) -> Sequence[Any]:
        """Returns every value of the axis, or none for a continuous range, which is one without `points`."""
        if self.int:
            return range(self.int[0], self.int[1] + 1, self.step or 1)
        if self.points is None:
            return self.choices or ()
        low, high = self.ends
        shares = [point / (self.points - 1) for point in range(self.points)]
        if self.log_uniform:
            values = [low * (high / low) ** share for share in shares]
        else:
            values = [low + (high - low) * share for share in shares]
        return [float(f"{value:.12g}") for value in values]  # 0.001, and not 0.0010000000000000002


def _as_axis(given: object) -> object:
    """Lets a bare list, or a single value, stand for `choices`."""
    if isinstance(given, dict | Axis):
        return given
    return {"choices": as_list(given)}


_WrittenAxis = Annotated[Axis, BeforeValidator(_as_axis, Axis | list[Any] | str | float | bool | None)]


class SweepSpec(Spec):
    """The `sweep` section describes a hyperparameter search."""

    space: Annotated[dict[str, _WrittenAxis], Field(min_length=1)]
    """The search space maps each key to vary, like `optimizer.lr`, to a list of choices or to a range."""
    trials: Annotated[int, Field(ge=1, le=MAX_TRIALS)] | None = None
    """The sweep runs this many trials. The default is 32, or for a grid search the whole grid. Fewer trials than a grid
    has points are drawn from all over it. With `data.fold` in the space, each runs once for every fold."""
    sampler: Literal["random", "grid", "tpe"] = "random"
    """The sampler chooses the trials by random search, grid search, or Bayesian optimization with a tree-structured
    Parzen estimator (`tpe`)."""
    seed: Seed = 0
    """This random seed determines which trials the sampler draws. The top-level `seed` determines their weights."""
    seeds: Annotated[int, Field(ge=1, le=1000)] = 1
    """Each trial is trained this many times, under `seed`, `seed + 1` and so on, and is ranked by the mean."""
    metric: str = "loss"
    """Trials are ranked by this validation metric, in its own direction. The default is `train.monitor`, or if that is
    the loss and a swept key changes its unit, a metric that all trials share."""
    pruner: Literal["none", "halving"] = "none"
    """`halving` stops the worse trials early, by asynchronous successive halving (ASHA)."""
    reduction: Annotated[int, Field(ge=2)] = 3
    """Under `halving`, one trial in this many survives each rung."""
    rungs: Annotated[int, Field(ge=1, le=8)] | None = None
    """Under `halving`, trials are compared and pruned at this many points of their training. The default is 1 to 3,
    depending on the number of trials."""
    keep: Natural = 3
    """This many of the best trials keep their weights, as ordinary runs."""
    workers: Count | None = None
    """This many worker processes train trials in parallel. By default there is one for each GPU, or for each group
    of GPUs that `execution.mesh` asks for, or for each core if the sweep is long enough."""
    group_size: Count | None = None
    """This many trials train together in one vmapped program. By default the number is chosen for speed and memory."""
    storage: Annotated[str | None, Field(repr=False)] = None
    """The study is kept in the database at this URL, so that several machines can share it. By default it is kept in a
    journal in the sweep's directory."""
    name: str | None = None
    """The study has this name in `storage`. By default the name follows from the config, so that the same config finds
    the same study."""

    @model_validator(mode="after")
    def _searchable(self) -> "SweepSpec":
        for key, axis in self.space.items():
            if key.partition(".")[0] == "sweep":
                raise invalid(f"space: {key} belongs to the sweep, not to a trial. Remove it.", "space")
            if key.startswith("train.") and key != "train.ema" and (axis.uniform or axis.log_uniform):
                raise invalid(f"space: {key} takes no fractions. Give a list, or {{int: [low, high]}}.", "space")
            if self.sampler == "grid" and not axis.grid():
                raise invalid(f"space: a grid needs a number of values for {key}. Add one, like points: 5.", "space")
        if FOLD in self.space and (self.sampler == "tpe" or self.pruner != "none" or not self.space[FOLD].grid()):
            raise invalid(
                f"space: settings are compared by their mean over {FOLD}, which needs a list of folds, the sampler "
                "random or grid, and pruner: none.",
                "space",
            )
        if self.count > MAX_TRIALS:
            raise invalid(f"the grid has {self.count:,} points. Set trials to at most {MAX_TRIALS:,}.", "space")
        return self

    @property
    def folds(self) -> int:
        """The number of consecutive trials that differ only in their fold."""
        return len(self.space[FOLD].grid()) if FOLD in self.space else 1

    @property
    def grid_size(self) -> int:
        """The number of points in the grid of all axes but the fold."""
        return math.prod(len(axis.grid()) for key, axis in self.space.items() if key != FOLD)

    @property
    def count(self) -> int:
        """The number of trials that the sweep runs."""
        if self.sampler == "grid" or list(self.space) == [FOLD]:
            return min(self.trials or self.grid_size, self.grid_size) * self.folds
        return (self.trials or DEFAULT_TRIALS) * self.folds

    def shares(self) -> list[float]:
        """Returns the share of its steps that a trial has done at each rung and at its end, like [1/9, 1/3, 1]."""
        if self.pruner == "none":
            return [1]
        rungs = self.rungs
        if rungs is None:
            affordable = int(math.log(self.count / _MIN_FINISHERS, self.reduction))
            rungs = min(max(affordable, 1), _MAX_DEFAULT_RUNGS)
        return [self.reduction**-rungs_left for rungs_left in range(rungs, -1, -1)]
