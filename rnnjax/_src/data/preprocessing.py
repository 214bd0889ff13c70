"""Turns raw numbers into the model's inputs. Training, `predict`, streams and exports all take these steps.

A value is first substituted as its column's `CellRules` say, then becomes a gap if it is no measurement, and is then
standardised. Whoever knows the steps before it fills the gaps.
"""

from collections.abc import Mapping, Sequence

import numpy as np
from jaxtyping import Bool, Float, Real

from rnnjax._src.base.column_scales import ColumnScales
from rnnjax._src.base.errors import DataError
from rnnjax._src.base.log import note
from rnnjax._src.base.wording import list_some
from rnnjax._src.data.schema import AnyArray, Scaler, is_measurement

_ORDINARY = 1e15  # no value up to this size is taken for a gap, or overflows as a z-score
Numbers = Real[np.ndarray, "..."] | float


def is_far(values: Numbers, low: Numbers, high: Numbers, widths: int = 1) -> Bool[np.ndarray, "..."]:
    """Tells which values lie outside a range by more than so many times its width."""
    margin = widths * (high - low) + 1e-6 * np.abs(high)  # a float32 of a constant is not far from it
    return np.logical_or(values < low - margin, values > high + margin)


def describe_far(value: float, low: float, high: float) -> str:
    """Describes a value that `is_far`, in words that follow its column's name."""
    return f"has {value:,.7g}, far outside its range in training ({low:,.7g} to {high:,.7g})"


class Standardiser:
    """Gives the z-scores of some columns, and watches for values that lie far outside their range in training.

    Attributes:
        far: for each column that has had such a value, the words that describe it.
    """

    def __init__(self, names: Sequence[str], scaler: Scaler) -> None:
        self.far: dict[str, str] = {}
        self._names = names
        self._scaler = scaler
        self._mean = np.array(scaler.mean)
        self._std = np.array(scaler.std)
        self._low = np.array(scaler.low or np.full(len(names), -np.inf))
        self._high = np.array(scaler.high or np.full(len(names), np.inf))
        low, high = np.clip([self._low, self._high], -_ORDINARY, _ORDINARY)
        self._lowest = low - (high - low)
        self._highest = high + (high - low)

    @property
    def ordinary(self) -> ColumnScales:
        """The range of values that need no care but scaling, and that scaling."""
        return ColumnScales(self._lowest, self._highest, self._mean, self._std)

    def __call__(self, values: Real[np.ndarray, "... columns"]) -> Float[np.ndarray, "... columns"]:
        """Returns float32 z-scores, with NaN for gaps."""
        # Most steps of a stream have no gap and nothing far. Counting is quicker than `all`.
        if np.count_nonzero((self._lowest <= values) & (values <= self._highest)) == values.size:
            return ((values - self._mean) / self._std).astype(np.float32)
        with np.errstate(over="ignore"):
            measured = is_measurement(values)
            far = measured & is_far(values, self._low, self._high)
            scaled = self._scaler.scale(values)
        for column in np.flatnonzero(far.reshape(-1, len(self._names)).any(0)).tolist():
            first = values[..., column][far[..., column]][0]
            self.far.setdefault(self._names[column], describe_far(first, self._low[column], self._high[column]))
        return np.where(measured & np.isfinite(scaled), scaled, np.nan)


def in_series_units(z_scores: AnyArray, mean: AnyArray, std: AnyArray, non_negative: bool) -> AnyArray:
    """Undoes each series' own scale, whose `mean` and `std` are [examples, 1, targets].

    The predictions are [examples, steps, columns], where each quantile repeats the targets.
    """
    by_target = z_scores.reshape(*z_scores.shape[:2], -1, mean.shape[-1])
    values = (by_target * std[:, :, None] + mean[:, :, None]).reshape(z_scores.shape)
    return values.clip(min=0) if non_negative else values


def window_steps(count: AnyArray, window: int, seasons: Sequence[int]) -> AnyArray:
    """Returns which of each series' `count` steps fill its latest window, as [series, window].

    A series that is shorter goes back by repeating its first season, the longest one that it has whole, or else its
    first step.
    """
    xp = count.__array_namespace__()
    steps = count[:, None] + np.arange(-window, 0)
    period = xp.ones_like(count)
    for season in sorted(seasons):
        period = xp.where(count >= season, season, period)
    return xp.where(steps < 0, steps % period[:, None], steps)


def as_weights(
    weights: Real[np.ndarray, "..."], used: Bool[np.ndarray, "..."] | np.bool_, place: str
) -> Float[np.ndarray, "..."]:
    """Checks the sample weights that are `used`, and sets the others to 0. `place` names them in an error."""
    weights = np.where(used, weights, 0)
    is_valid = (weights >= 0) & (weights <= _ORDINARY)
    if not is_valid.all():
        raise DataError(
            f"{place}: a sample weight must be a number of at least 0, but one is {weights[~is_valid][0]:g}. To leave "
            "a target out, give it 0."
        )
    if used.any() and not weights.any():
        raise DataError(f"{place}: every sample weight is 0, so nothing would count. Check data.sample_weight.")
    return weights.astype(np.float32)


def note_far_values(origin: str, far: Mapping[str, str]) -> None:
    """Names, in one note, the columns of `Standardiser.far`."""
    if not far:
        return
    first, *others = far
    also = f" Likewise {list_some(others)}." if others else ""
    note(
        f"{origin}: column {first!r} {far[first]}.{also} The model has learnt nothing of such values. "
        "Check the units, and that none is a mark for a gap."
    )
