"""Adds up a split's errors by series and by block of time, for each series' scores and for the verdict's interval."""

import math
import statistics
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, Int

from rnnjax._src.data.batching.examples import PADDING, Examples, SeriesIndex, series_name
from rnnjax._src.tasks.scorecard import Metric
from rnnjax._src.tasks.task import Task

_RESAMPLES = 1000
_FEWEST_SERIES = 8  # that are resampled whole
_FEWEST_BLOCKS = 4
_MOST_BLOCKS = 20
_MOST_GROUPS = 500  # more series are resampled in so many fixed groups
_WORST_GAIN = -1000.0  # stands in where a resample leaves the baseline without any error

Totals = Float[np.ndarray, "rows 2 parts"]  # numerators and denominators, as `task.tally` makes them
ByMetric = dict[str, Totals]
_WHOLE_SERIES = "series"


class _Blocks(NamedTuple):
    """How a split is cut up. Each series has `per_series` blocks, and each of those is one row of the totals."""

    series_keys: list[str]
    per_series: int
    row_of_example: Int[np.ndarray, " examples"]
    resampled: str  # what the bootstrap draws, in the verdict's words


def _blocks_of_examples(count: int, has_classes: bool) -> _Blocks:
    """Cuts up examples that belong to no series, as if they were one."""
    blocks = min(count, _MOST_BLOCKS)
    places = np.arange(count)
    # Neighbours may be overlapping windows and so stay together, but classes often come sorted and so are dealt out.
    rows = places % blocks if has_classes else places * blocks // count
    return _Blocks(series_keys=[""], per_series=blocks, row_of_example=rows, resampled="blocks of examples")


def _blocks_of_series(index: SeriesIndex, starts: Int[np.ndarray, " examples"]) -> _Blocks:
    """Keeps each series whole if there are enough to resample, and else cuts them all into blocks of time."""
    present, firsts, series, lengths = np.unique(
        index.series_at(starts), return_index=True, return_inverse=True, return_counts=True
    )
    if len(present) >= _FEWEST_SERIES:
        resampled = _WHOLE_SERIES
        blocks = 1
    else:
        resampled = "blocks of time"
        blocks = int(np.clip(lengths.max() // index.reach, 1, _MOST_BLOCKS))
    place_in_series = np.arange(len(starts)) - firsts[series]
    block = place_in_series * blocks // lengths[series]
    keys = [index.keys[number] for number in present]
    return _Blocks(series_keys=keys, per_series=blocks, row_of_example=series * blocks + block, resampled=resampled)


class Tallies:
    """Holds the tallies of the model and of each baseline, with a row for each block of each series."""

    def __init__(self, task: Task, examples: Examples) -> None:
        self._task = task
        self._model: ByMetric = {}
        self._baselines: dict[str, ByMetric] = {}
        if examples.series is None:
            self._blocks = _blocks_of_examples(len(examples), has_classes=bool(task.schema.classes))
        else:
            self._blocks = _blocks_of_series(examples.series, examples.starts)

    def add(self, indices: Int[np.ndarray, " batch"], model: ByMetric, baselines: Mapping[str, ByMetric]) -> None:
        """Adds the tallies of a batch, whose rows hold these examples."""
        is_example = indices != PADDING
        rows = self._blocks.row_of_example[indices[is_example]]
        row_count = len(self._blocks.series_keys) * self._blocks.per_series

        def add_to(totals: ByMetric, of_batch: ByMetric) -> None:
            for metric, by_example in of_batch.items():
                if metric not in totals:
                    totals[metric] = np.zeros((row_count, *by_example.shape[1:]))
                np.add.at(totals[metric], rows, by_example[is_example])

        add_to(self._model, model)
        for name, of_batch in baselines.items():
            add_to(self._baselines.setdefault(name, {}), of_batch)

    def comparison(self, baseline_scores: Mapping[str, Mapping[str, float | None]]) -> dict[str, Any]:
        """Returns a summary's entries "gain" and "series", as far as the task and the data have them."""
        scorecard = self._task.scorecard()
        metric = scorecard.comparable(baseline_scores)
        baseline = scorecard.best_baseline(baseline_scores)
        if baseline is None or metric not in self._model:
            return {}
        ours = self._model[metric]
        theirs = self._baselines[baseline][metric]
        gain: dict[str, Any] = {"metric": metric, "baseline": baseline, **self._interval(metric, ours, theirs)}
        if len(self._blocks.series_keys) == 1:
            return {"gain": gain}

        by_series = {name: self._series_scores(name, totals) for name, totals in self._model.items()}
        by_series["baseline"] = self._series_scores(metric, theirs)
        if not scorecard.metrics[metric].is_share:  # a series may hold one class, which the baseline then always gets
            gain |= _series_won(by_series[metric], by_series["baseline"])
        rows = np.stack(list(by_series.values()), axis=1).tolist()
        series = {
            series_name(key): dict(zip(by_series, row, strict=True))
            for key, row in zip(self._blocks.series_keys, rows, strict=True)
        }
        return {"gain": gain, "series": series}

    def _series_scores(self, metric: str, totals: Totals) -> Float[np.ndarray, " series"]:
        """Returns the metric of each series, from the sum of its blocks."""
        by_block = totals.reshape(len(self._blocks.series_keys), self._blocks.per_series, *totals.shape[1:])
        return self._scores(metric, by_block.sum(1))

    def _scores(self, metric: str, totals: Totals) -> Float[np.ndarray, " rows"]:
        """Returns the metric of each row, or NaN where nothing counts."""
        part = totals[:, 0]
        whole = totals[:, 1]
        with np.errstate(invalid="ignore", over="ignore"):
            ratios = part / np.where(whole > 0, whole, 1)
            return self._task.from_tally(metric, ratios.sum(1) / (whole > 0).sum(1))

    def _interval(self, metric: str, ours: Totals, theirs: Totals) -> dict[str, object]:
        """Returns a 95% interval of the gain by a paired bootstrap, whose ends are None for too little data."""
        used = np.flatnonzero(ours[:, 1].any(1))  # the rows in which anything counts
        # The same block of all series is one unit, since series often move together.
        unit_of_row = used if self._blocks.resampled == _WHOLE_SERIES else used % self._blocks.per_series
        units, unit_numbers = np.unique(unit_of_row, return_inverse=True)
        described = {"resampled": self._blocks.resampled, "count": len(units)}
        if len(units) < _FEWEST_BLOCKS:
            return {"low": None, "high": None, **described}

        groups = min(len(units), _MOST_GROUPS)
        draws = np.random.default_rng(0).multinomial(groups, np.full(groups, 1 / groups), _RESAMPLES)

        def resampled(totals: Totals) -> Float[np.ndarray, " resamples"]:
            by_group = np.zeros((groups, *totals.shape[1:]))
            np.add.at(by_group, unit_numbers % groups, totals[used])
            with np.errstate(invalid="ignore"):
                return self._scores(metric, np.einsum("rg,g...->r...", draws, by_group))

        gains = _gains(self._task.scorecard().metrics[metric], resampled(ours), resampled(theirs))
        tail = _tail(groups)
        low, high = np.quantile(gains, [tail, 1 - tail]).tolist()
        return {"low": low, "high": high, **described}


def _series_won(ours: Float[np.ndarray, " series"], theirs: Float[np.ndarray, " series"]) -> dict[str, float]:
    """Returns how many series the baseline has an error for, and the share of those on which the model's is lower."""
    compared = int(np.isfinite(theirs).sum())
    return {"series_compared": compared, "series_won": float((ours < theirs).sum() / max(compared, 1))}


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
