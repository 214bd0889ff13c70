"""Adds up a split's errors by series and by block of time, for each series' scores and for the verdict's interval."""

import math
import statistics
from collections.abc import Mapping
from typing import Any

import numpy as np
from jaxtyping import Float, Int

from rnnjax._src.data.batching.examples import PADDING, Examples, series_name
from rnnjax._src.tasks.scorecard import Metric
from rnnjax._src.tasks.task import Task

_RESAMPLES = 1000
_FEWEST_SERIES = 8  # that are resampled whole
_FEWEST_BLOCKS = 4
_MOST_BLOCKS = 20
_MOST_GROUPS = 500  # more series are resampled in so many fixed groups
_WORST_GAIN = -1000.0  # stands in where a resample leaves the baseline without any error

ByMetric = dict[str, Float[np.ndarray, "rows 2 parts"]]  # numerators and denominators, as `task.tally` makes them


class Tallies:
    """Holds the tallies of the model and of each baseline, with a row for each block of each series."""

    def __init__(self, task: Task, examples: Examples) -> None:
        self._task = task
        self._model: ByMetric = {}
        self._baselines: dict[str, ByMetric] = {}
        count = len(examples)
        index = examples.series
        if index is None:
            self._keys = [""]
            self._resampled = "blocks of examples"
            self._blocks = min(count, _MOST_BLOCKS)
            # Neighbours may be overlapping windows and so stay together, but classes often come sorted.
            places = np.arange(count)
            self._row_of_example = places % self._blocks if task.schema.classes else places * self._blocks // count
            return

        present, firsts, series, lengths = np.unique(
            index.series_at(examples.starts), return_index=True, return_inverse=True, return_counts=True
        )
        self._keys = [index.keys[number] for number in present]
        if len(present) >= _FEWEST_SERIES:
            self._resampled = "series"
            self._blocks = 1
        else:
            self._resampled = "blocks of time"
            self._blocks = int(np.clip(lengths.max() // index.reach, 1, _MOST_BLOCKS))
        block = (np.arange(count) - firsts[series]) * self._blocks // lengths[series]
        self._row_of_example = series * self._blocks + block

    def add(self, indices: Int[np.ndarray, " batch"], model: ByMetric, baselines: Mapping[str, ByMetric]) -> None:
        """Adds the tallies of a batch, whose rows hold these examples."""
        is_example = indices != PADDING
        rows = self._row_of_example[indices[is_example]]
        pairs = [(self._model, model), *((self._baselines.setdefault(name, {}), baselines[name]) for name in baselines)]
        for totals, by_metric in pairs:
            for metric, by_example in by_metric.items():
                if metric not in totals:
                    totals[metric] = np.zeros((len(self._keys) * self._blocks, *by_example.shape[1:]))
                np.add.at(totals[metric], rows, by_example[is_example])

    def comparison(self, baseline_scores: Mapping[str, Mapping[str, float | None]]) -> dict[str, Any]:
        """Returns a summary's entries "gain" and "series", as far as the task and the data have them."""
        scorecard = self._task.scorecard()
        name = scorecard.comparable(baseline_scores)
        rival = scorecard.best_baseline(baseline_scores)
        if rival is None or name not in self._model:
            return {}
        ours = self._model[name]
        theirs = self._baselines[rival][name]
        gain: dict[str, Any] = {"metric": name, "baseline": rival, **self._interval(name, ours, theirs)}
        if len(self._keys) == 1:
            return {"gain": gain}

        by_series = {metric: self._scores(metric, self._by_series(totals)) for metric, totals in self._model.items()}
        by_series["baseline"] = self._scores(name, self._by_series(theirs))
        if not scorecard.metrics[name].is_share:  # a series may hold one class, which the baseline then always gets
            wins = by_series[name] < by_series["baseline"]
            gain["series_compared"] = int(np.isfinite(by_series["baseline"]).sum())
            gain["series_won"] = float(wins.sum() / max(gain["series_compared"], 1))
        rows = np.stack(list(by_series.values()), axis=1).tolist()
        series = {
            series_name(key): dict(zip(by_series, row, strict=True)) for key, row in zip(self._keys, rows, strict=True)
        }
        return {"gain": gain, "series": series}

    def _by_series(self, totals: np.ndarray) -> Float[np.ndarray, "series 2 parts"]:
        return totals.reshape(len(self._keys), self._blocks, *totals.shape[1:]).sum(1)

    def _scores(self, metric: str, totals: Float[np.ndarray, "rows 2 parts"]) -> Float[np.ndarray, " rows"]:
        """Returns the metric of each row, or NaN where nothing counts."""
        part = totals[:, 0]
        whole = totals[:, 1]
        with np.errstate(invalid="ignore", over="ignore"):
            ratios = part / np.where(whole > 0, whole, 1)
            return self._task.from_tally(metric, ratios.sum(1) / (whole > 0).sum(1))

    def _interval(self, name: str, ours: np.ndarray, theirs: np.ndarray) -> dict[str, object]:
        """Returns a 95% interval of the gain by a paired bootstrap, whose ends are None for too little data."""
        used = np.flatnonzero(ours[:, 1].any(1))
        units, group = np.unique(used if self._resampled == "series" else used % self._blocks, return_inverse=True)
        described = {"resampled": self._resampled, "count": len(units)}
        if len(units) < _FEWEST_BLOCKS:
            return {"low": None, "high": None, **described}

        groups = min(len(units), _MOST_GROUPS)
        draws = np.random.default_rng(0).multinomial(groups, np.full(groups, 1 / groups), _RESAMPLES)

        def resampled(totals: np.ndarray) -> Float[np.ndarray, " resamples"]:
            by_group = np.zeros((groups, *totals.shape[1:]))
            np.add.at(by_group, group % groups, totals[used])
            with np.errstate(invalid="ignore"):
                return self._scores(name, np.einsum("rg,g...->r...", draws, by_group))

        gains = _gains(self._task.scorecard().metrics[name], resampled(ours), resampled(theirs))
        tail = _tail(groups)
        low, high = np.quantile(gains, [tail, 1 - tail]).tolist()
        return {"low": low, "high": high, **described}


def _gains(metric: Metric, ours: np.ndarray, theirs: np.ndarray) -> np.ndarray:
    """Returns by how much a share rises, or by what part of itself an error falls."""
    if metric.is_share:
        return metric.as_error(theirs) - metric.as_error(ours)
    with np.errstate(divide="ignore", invalid="ignore"):
        return np.nan_to_num(1 - ours / theirs, neginf=_WORST_GAIN)


def _tail(groups: int) -> float:
    """Returns the share to cut off at each end for a 95% interval.

    A bootstrap of few groups is too narrow, so this is Hesterberg's expanded percentile interval (2015).
    """
    freedom = groups - 1
    student = 1.96 + 2.4 / freedom + 3.5 / freedom**2  # the 97.5% quantile of Student's t, to 1%
    return statistics.NormalDist().cdf(-student * math.sqrt(groups / freedom))
