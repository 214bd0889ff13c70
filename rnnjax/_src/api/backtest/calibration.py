"""Learns from validation data how large a run's errors usually are, for intervals and for standardised residuals."""

import numpy as np
from jaxtyping import Float, Int

from rnnjax._src.api.backtest.rolling import ByOrigin, Splits, predict_from, sampled
from rnnjax._src.api.contents import RunContents
from rnnjax._src.base.log import note
from rnnjax._src.base.spec import Spec
from rnnjax._src.data.table.history import History, Origins

_PRIOR_ROWS = 24  # the weight, in validation rows, of the guess that a series errs as its naive forecast suggests
_QUANTILES = np.linspace(0, 1, 2001)


class Calibration(Spec):
    """Describes a run's residuals on validation data. A run directory stores it, so that it needs no training data.

    The deviation of a residual is the product of its series' and its step's.

    Attributes:
        steps: the updates that the run had done.
        by_series: the mean absolute residual of each target, by a series' key.
        of_naive: the mean ratio of a residual to its series' naive error, which gives that of a new series.
        by_step: for each step ahead and each target, the root mean square of the residuals over `by_series`.
        sizes: evenly spaced quantiles of the absolute standardised residuals.
        last_times: under "train" and "val", the last time that each series has in that split.
    """

    steps: int
    by_series: dict[str, list[float]]
    of_naive: list[float]
    by_step: list[list[float]]
    sizes: list[float]
    last_times: dict[str, dict[str, int | float]]

    def deviations(self, history: History, origins: Origins) -> Float[np.ndarray, "origins steps targets"]:
        """Returns the standard deviation of a residual. That of a new series goes by its past alone."""
        unknown = [np.nan] * len(self.of_naive)
        by_series = np.array([self.by_series.get(key, unknown) for key in history.panel.series_keys()])
        usual = by_series[history.series_of(origins)]
        if np.isnan(usual).any():
            usual = np.where(np.isnan(usual), history.naive_error_so_far(origins) * self.of_naive, usual)
        return usual[:, None] * self.by_step

    def size_below(self, share: float) -> float:
        """Returns the standardised residual that this share of those of validation stay within."""
        return float(np.interp(share, np.linspace(0, 1, len(self.sizes)), self.sizes))

    def splits_of(self, history: History, rows: Int[np.ndarray, " rows"]) -> np.ndarray:
        """Names for each row the split that its series and its time belong to. All that is later is "test"."""
        splits = np.full(len(rows), "test", object)
        ticks = history.ticks()[rows]
        for split in ("val", "train"):
            last = np.array([self.last_times.get(split, {}).get(key, -np.inf) for key in history.panel.series_keys()])
            splits[ticks <= last[history.series_of(rows)]] = split
        return splits


def _last_times(history: History, inside: np.ndarray) -> dict[str, int | float]:
    """Returns the last time that each series has among the rows `inside`, if it has any."""
    last_rows = np.maximum.reduceat(np.where(inside, np.arange(len(inside)), -1), history.panel.borders[:-1])
    pairs = zip(history.panel.series_keys(), history.ticks()[last_rows].tolist(), last_rows, strict=True)
    return {key: tick for key, tick, row in pairs if row >= 0}


def _mean(values: np.ndarray, axis: int | tuple[int, ...]) -> np.ndarray:
    """Averages the values that are no gaps. Where that gives nothing above 0, so nothing to divide by, it returns 1."""
    means = np.nansum(values, axis) / np.maximum(np.isfinite(values).sum(axis), 1)
    return np.where(np.isfinite(means) & (means > 0), means, 1)


def _usual_residuals(
    residuals: ByOrigin,
    series: Int[np.ndarray, " origins"],
    rows_in_split: Int[np.ndarray, " series"],
    *,
    naive: Float[np.ndarray, "series targets"],
    of_naive: Float[np.ndarray, " targets"],
) -> Float[np.ndarray, "series targets"]:
    """Returns each series' mean absolute residual, shrunk towards `of_naive` times its naive error.

    The fewer rows a series has in the split, the more that prior counts.
    """
    naive = np.where(np.isnan(naive), np.fmin.reduce(naive, initial=1), naive)  # a constant series gets the smallest
    totals = np.zeros(naive.shape)
    counts = np.zeros(naive.shape)
    np.add.at(totals, series, np.nansum(residuals, 1))
    np.add.at(counts, series, np.isfinite(residuals).sum(1))
    # Neighbouring forecasts share their targets, so the evidence is the rows and not the residuals.
    rows = np.minimum(counts, rows_in_split[:, None])
    measured = rows * totals / np.maximum(counts, 1)
    prior = _PRIOR_ROWS * of_naive * naive
    return (measured + prior) / (rows + _PRIOR_ROWS)


def calibrate(run: RunContents, splits: Splits) -> Calibration:
    """Measures the residuals on the validation split, or if there is none on the test split or else on training."""
    split = next(split for split in ("val", "test", "train") if split in splits)
    if split != "val":
        note(f"the run has no validation split, so its intervals and its threshold come from the {split} split.")
    history, inside = splits[split]
    predicted = predict_from(run, history, sampled(history, history.origins(inside)))
    residuals = np.abs(predicted.truth - predicted.model)
    series = history.series_of(predicted.origins)
    naive = history.naive_error(history.panel.borders[:-1])
    of_naive = _mean(residuals / naive[series, None], (0, 1))
    rows_in_split = np.add.reduceat(inside, history.panel.borders[:-1])
    usual = _usual_residuals(residuals, series, rows_in_split, naive=naive, of_naive=of_naive)

    relative = residuals / usual[series, None]
    by_step = np.sqrt(_mean(np.square(relative), 0))
    standardised = relative / by_step
    return Calibration(
        steps=run.summary["steps"],
        by_series=dict(zip(history.panel.series_keys(), usual.tolist(), strict=True)),
        of_naive=of_naive.tolist(),
        by_step=by_step.tolist(),
        sizes=np.nan_to_num(np.nanquantile(standardised, _QUANTILES)).round(5).tolist(),
        last_times={name: _last_times(*splits[name]) for name in ("train", "val") if name in splits},
    )
