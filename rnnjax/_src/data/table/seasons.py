"""Finds the seasons of time series from their values, so that it also works where the time is a plain number.

A period is a season if the series' departures from their moving average repeat with it. That is an analysis of
variance by the position in the cycle, which a trend or a random walk does not pass.
"""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Float

from rnnjax._src.data.table.panel import Panel, RowMask
from rnnjax._src.data.table.slots import time_slots

Series = Float[np.ndarray, " time"]

# Of quarters, days, months, hours, weeks and parts of an hour. A peak of the autocorrelation can miss them by a step.
_USUAL_PERIODS = (4, 5, 7, 12, 24, 48, 52, 96, 144, 168, 288, 336, 365, 672, 1008, 1440)
_LONGEST_PERIOD = 2016
_SAMPLED_SERIES = 60
_SAMPLED_ROWS = 60_000  # of all series together
_FEWEST_CYCLES = 2.5
_PEAKS = 4  # so many of an autocorrelation's peaks are tried
_USUAL_PERIOD_BONUS = 1.25  # multiplies the evidence for one of `_USUAL_PERIODS`
_LEAST_SHARE = 0.02  # a season explains at least this share of the variance
_HARMONICS = 4  # a period that fits into a season at most so many times is a part of its shape


def sampled_series(panel: Panel, name: str, train: RowMask) -> list[Series]:
    """Returns the latest training values of some series from all over the panel, with their gaps interpolated."""
    values = panel.table.numbers(name, "data.targets")
    trained = np.flatnonzero(np.logical_or.reduceat(train, panel.borders[:-1]))
    chosen = trained[np.unique(np.linspace(0, len(trained) - 1, _SAMPLED_SERIES).astype(int))]
    slots = time_slots(panel)
    sample = []
    for number in chosen:
        rows = slice(panel.borders[number], panel.borders[number + 1])
        known = np.flatnonzero(train[rows] & np.isfinite(values[rows]))[-max(_SAMPLED_ROWS // len(chosen), 3000) :]
        if len(known) < 2:
            continue
        steps = known
        if slots is not None and np.ptp(slots[rows][known]) < 3 * len(known):  # or it would be mostly interpolation
            steps = slots[rows][known]
        sample.append(np.interp(np.arange(steps[0], steps[-1] + 1), steps, values[rows][known]))
    return sample


def find_seasons(sample: Sequence[Series]) -> list[int]:
    """Returns no season, one, or a short and a long one, each as its number of steps."""
    sample = [_standardised(series) for series in sample if len(series) >= 8 and np.ptp(series) > 0]
    if not sample:
        return []
    longest = min(int(np.median([len(series) for series in sample]) / _FEWEST_CYCLES), _LONGEST_PERIOD)
    found: list[int] = []
    for _ in range(3):
        period = _clearest_period(sample, longest, found)
        if period is None:
            break
        found.append(period)
        sample = [series - _profile(_without_trend(series, period), period, len(series)) for series in sample]
    seasons = [period for period in found if not any(_is_harmonic(period, other) for other in found)]
    return sorted(seasons[:2])


def _is_harmonic(period: int, season: int) -> bool:
    return period < season <= _HARMONICS * period and season % period == 0


def _standardised(series: Series) -> Series:
    """Takes off the straight trend, scales the rest to a deviation of 1, and clips what lies far out."""
    steps = np.arange(len(series))
    series = series / np.abs(series).max()
    rest = series - np.polyval(np.polyfit(steps, series, 1), steps)
    if rest.std() < 1e-9:  # a straight line, of which only rounding is left
        return np.zeros(len(series))
    return np.clip(rest / rest.std(), -4, 4)


def _clearest_period(sample: Sequence[Series], longest: int, found: Sequence[int]) -> int | None:
    """Returns the period with the strongest evidence, if that is more than chance would give."""
    peaks = {*_autocorrelation_peaks(sample, longest), *_autocorrelation_peaks(list(map(np.diff, sample)), longest)}
    beside_peaks = {peak + shift for peak in peaks for shift in (-2, -1, 1, 2) if peak > 15 * abs(shift)}
    multiples = {round(peak / season) * season for peak in peaks for season in found if peak > season}
    candidates = [
        period
        for period in sorted({*peaks, *beside_peaks, *multiples, *_USUAL_PERIODS})
        if all(_can_join(period, season) for season in found)
    ]
    evidence = {period: _f_ratio(sample, period) for period in candidates if period <= longest}
    likely = [period for period in evidence if evidence[period] > _ratio_by_chance(period, len(sample))]
    scores = {period: evidence[period] * (_USUAL_PERIOD_BONUS if period in _USUAL_PERIODS else 1) for period in likely}
    return max(scores, key=scores.__getitem__, default=None)


def _can_join(period: int, season: int) -> bool:
    """Says whether both can be seasons of one series. A season whose shape changes leaves false ones behind."""
    short, long = sorted((period, season))
    return long >= 2 * short and (long % short == 0 or {short, long} <= set(_USUAL_PERIODS))


def _ratio_by_chance(period: int, series_count: int) -> float:
    """Returns an F-ratio that noise and random walks seldom reach. It is lower for the mean of many series."""
    return 1 + (5.5 + 10 / (period - 1)) / series_count**0.3


def _autocorrelation_peaks(sample: Sequence[Series], longest: int) -> list[int]:
    """Returns the lags of the highest peaks of the mean autocorrelation."""
    correlation = np.zeros(longest + 2)
    for series in sample:
        size = 1 << (len(series) + longest + 2).bit_length()
        covariance = np.fft.irfft(np.abs(np.fft.rfft(series, size)) ** 2)[: longest + 2]
        correlation += covariance / (covariance[0] or 1)
    lags = np.arange(2, longest + 1)
    peaks = lags[(correlation[lags] > correlation[lags - 1]) & (correlation[lags] >= correlation[lags + 1])]
    return peaks[np.argsort(-correlation[peaks])[:_PEAKS]].tolist()


def _without_trend(series: Series, period: int) -> Series:
    """Subtracts the mean of one period around each step. Near the ends that is the first or the last period."""
    period = min(period, len(series))
    sums = np.r_[0, np.cumsum(series)]
    means = (sums[period:] - sums[:-period]) / period
    return series - np.pad(means, (period // 2, (period - 1) // 2), mode="edge")


def _profile(series: Series, period: int, steps: int) -> Series:
    """Returns for each of so many steps the mean of the series at that position in the cycle."""
    positions = np.arange(len(series)) % period
    return (np.bincount(positions, series) / np.bincount(positions))[np.arange(steps) % period]


def _f_ratio(sample: Sequence[Series], period: int) -> float:
    """Returns the variance between the positions in the cycle over that within them, or 0 if it is slight."""
    between = within = between_freedom = within_freedom = 0.0
    for series in sample:
        if len(series) >= 2 * period:
            rest = _without_trend(series, period)
            profile = _profile(rest, period, len(rest))
            between += profile.var() * len(rest)
            within += np.square(rest - profile).sum()
            between_freedom += period - 1
            within_freedom += len(rest) - period
    if not within_freedom:
        return 0.0
    within += 0.01 * between  # without any noise, a multiple of the season could win by rounding
    by_chance = within / within_freedom * between_freedom
    is_slight = between - by_chance < _LEAST_SHARE * (between + within) or between < 1e-3 * within_freedom
    return 0.0 if is_slight else between / by_chance
