"""Guesses the settings of a forecast from its training rows: seasons, window, scaling, loss and patches."""

import contextlib
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from rnnjax._src.base.errors import DataError
from rnnjax._src.base.spec import as_list
from rnnjax._src.base.wording import list_some
from rnnjax._src.cli.init.draft import Draft
from rnnjax._src.cli.init.splits import guess_split, training_share, usual_length
from rnnjax._src.data.table.calendar import find_frequency, season_of
from rnnjax._src.data.table.covariates import choose_cycles
from rnnjax._src.data.table.panel import Panel, RowMask
from rnnjax._src.data.table.seasons import Series, find_seasons, sampled_series
from rnnjax._src.data.table.timetable import fit_timetable, season_of_timetable
from rnnjax._src.tasks.losses import COUNT_LOSSES

USUAL_WINDOW = 32
_LONGEST_SHORT_SEASON = 300  # of which a window holds two or more
_LONGEST_WINDOW = 1400
_LONGEST_UNPATCHED = 72
_MANY_SERIES = 5
_MANY_TARGETS = 3
# A level drifts when values a horizon apart, or for an input one step apart, are correlated above these.
_DRIFTING_TARGET = 0.8
_DRIFTING_INPUT = 0.98
_DICKEY_FULLER = 20.7  # the 1% critical value of their test for a unit root, by the coefficient


class _Traits(NamedTuple):
    """Describes the targets of a forecast."""

    samples: list[list[Series]]  # of each target's training rows
    is_many: bool  # there are many series, or ones of very different sizes
    is_seasonal: bool  # a season fits into the window
    drifts: bool
    lowest: float  # in any row


def guess_forecast(draft: Draft, panel: Panel, train: RowMask, targets: list[str], inputs: list[str]) -> None:
    """Guesses the keys of `data` and `task` that a forecast has. `inputs` are the columns that tell something."""
    samples = [sampled_series(panel, name, train) for name in targets[:10]]
    frequency = find_frequency(panel.longest_times())
    of_calendar = season_of_timetable(fit_timetable(panel.longest_times())) or season_of(frequency)
    seasons = _guess_seasons(draft, samples[0], of_calendar)
    horizon = _guess_horizon(draft, usual_length(panel), of_calendar or min(seasons, default=None))
    guess_split(draft, panel, horizon)
    # One series has too few examples to learn from a long window of many columns.
    reads_only_targets = set(inputs) <= set(targets)
    in_window = seasons if reads_only_targets or panel.series_count >= _MANY_SERIES else seasons[:1]
    window = _guess_window(draft, panel, horizon, in_window, of_calendar)
    if frequency != "B":
        with contextlib.suppress(DataError):  # there are no dates, or no cycle repeats
            draft.guess("data.calendar", choose_cycles(True, panel, train), "these cycles repeat in the training rows")

    lowest = min(np.fmin.reduce(panel.table.numbers(name, "data.targets")) for name in targets)
    traits = _Traits(
        samples=samples,
        is_many=panel.series_count >= _MANY_SERIES or _differ_in_size(samples[0]),
        is_seasonal=any(season <= window for season in seasons),
        drifts=all(_of_most(sample, lambda series: _drifts(series, horizon)) for sample in samples),
        lowest=lowest,
    )
    _guess_loss(draft, traits, seasons, several_series=panel.series_count > 1)
    reads_targets = draft.value("data.inputs") is None or set(targets) <= set(draft.columns("data.inputs"))
    if draft.value("data.carry") or not reads_targets:
        return  # the rest reads the targets' own past in a window
    _guess_window_scale(draft, traits, window)
    if traits.drifts and not traits.is_many:
        _leave_out_drifting_inputs(draft, panel, train, targets, inputs)
    if len(targets) >= _MANY_TARGETS and reads_only_targets:
        draft.guess("task.per_column", True, "each target is then an example of its own")


def _models_counts(draft: Draft) -> bool:
    return draft.value("task.loss") in COUNT_LOSSES


def _guess_loss(draft: Draft, traits: _Traits, seasons: list[int], several_series: bool) -> None:
    """Guesses the loss, what it is scaled by, and whether a forecast may be negative."""
    allows_counts = not (draft.value("task.relative") or draft.value("data.scale_by") == "series")
    if allows_counts and traits.lowest >= 0 and all(map(_are_counts, traits.samples)):
        _guess_count_loss(draft, traits.samples[0], seasons)
    if _models_counts(draft):
        return
    if traits.lowest >= 0:
        draft.guess("task.non_negative", True, "no value is negative, so no forecast will be")
    if traits.is_many and draft.value("data.scale") in (None, True):
        draft.guess("data.scale_by", "series", "each series then weighs alike in the loss")
    if several_series and not draft.value("task.quantiles"):
        draft.guess("task.loss", "mae", "several series are judged by MASE, which is an absolute error")


def _guess_window_scale(draft: Draft, traits: _Traits, window: int) -> None:
    """Guesses how each window is scaled, and whether a linear map reads it too."""
    counts = _models_counts(draft)
    if traits.is_many or (traits.drifts and (traits.is_seasonal or counts)):
        in_proportion = traits.is_many or all(_varies_with_level(sample, window) for sample in traits.samples)
        if traits.lowest > 0 and in_proportion and not counts:
            draft.guess("task.normalise", "log", "the values are positive, so each window is read by its own ratios")
        else:
            draft.guess("task.normalise", True, "levels differ, so each window is put on a scale of its own")
    elif traits.drifts:
        draft.guess("task.relative", True, "the level drifts, so the model predicts the change from the last value")
    if traits.is_seasonal or (traits.is_many and not counts):
        draft.guess("task.linear", True, "a linear map of the window gives the model seasons and trends to start from")


def _guess_seasons(draft: Draft, sample: Sequence[Series], of_calendar: int | None) -> list[int]:
    """Returns the seasons that the data has. The config names them if they are not just the calendar's."""
    given = draft.value("task.season")
    if given is not None:
        return [season for season in as_list(given) if isinstance(season, int) and season > 1]
    seasons = find_seasons(sample)
    if seasons and seasons != [of_calendar]:
        draft.guess("task.season", seasons if len(seasons) > 1 else seasons[0], "the values repeat after so many steps")
    return seasons


def _guess_horizon(draft: Draft, rows: int, season: int | None) -> int:
    """Looks one season ahead, as far as series of so many `rows` allow."""
    if season and (5 * season > rows or season > _LONGEST_SHORT_SEASON):
        season = None
    horizon = max(min(season or 10, rows // 12, 48), 1)
    draft.guess("task.horizon", horizon, "one season ahead" if horizon == season else f"modest for {rows:,} rows")
    chosen = draft.value("task.horizon")  # the user may have set another
    return chosen if isinstance(chosen, int) else horizon


def _guess_window(draft: Draft, panel: Panel, horizon: int, seasons: list[int], of_calendar: int | None) -> int:
    """Looks back a few short seasons or two long ones, but leaves the shorter series enough windows to train on."""
    rows = usual_length(panel, quantile=0.25)
    longest = int(training_share(draft) * rows) - horizon
    if panel.series_count >= _MANY_SERIES:
        longest = min(int(0.6 * longest), _LONGEST_WINDOW)
    else:
        longest = min(longest, rows // 4, _LONGEST_WINDOW)

    usable = [season for season in [*seasons, of_calendar] if season and season <= min(longest, _LONGEST_SHORT_SEASON)]
    if not usable:
        window = max(min(max(USUAL_WINDOW, 2 * horizon), longest), 2)
        draft.guess("data.window", window, "no season that fits was found")
    else:
        season = usable[0]
        wanted = max(28 // season * season, 2 * season, 2 * horizon)
        if len(seasons) > 1 and seasons[0] == season and seasons[1] + season <= longest:
            wanted = max(wanted, 2 * seasons[1])
        cycles = max(min(wanted, longest) // season, 1)
        draft.guess("data.window", cycles * season, f"{cycles} x the season of {season} steps")
    chosen = draft.value("data.window")
    return chosen if isinstance(chosen, int) else USUAL_WINDOW


def _are_counts(sample: Sequence[Series]) -> bool:
    """Tells whether values are whole numbers, and so small or so often 0 that being whole matters."""
    if not sample:
        return False
    values = np.concatenate(sample)
    is_whole = values.max() > 0 and (values[values > 0] % 1 == 0).mean() > 0.7  # gaps have been interpolated
    return bool(is_whole and ((values == 0).mean() >= 0.1 or np.median(values) < 10))


def _guess_count_loss(draft: Draft, sample: Sequence[Series], seasons: list[int]) -> None:
    lag = min(seasons, default=1)
    changes = [series[lag:] - series[:-lag] for series in sample]
    # A Poisson count's variance is its mean, so a difference of two has twice that.
    dispersion = np.square(np.concatenate(changes)).mean() / (2 * np.concatenate(sample).mean())
    if dispersion > 1.3:
        draft.guess("task.loss", "negative_binomial", "the values are counts that vary more than Poisson counts would")
    else:
        draft.guess("task.loss", "poisson", "the values are small counts")


def _differ_in_size(sample: Sequence[Series]) -> bool:
    spreads = [series.std() for series in sample]
    return bool(spreads) and bool(np.quantile(spreads, 0.9) > 5 * np.quantile(spreads, 0.1) > 0)


def _of_most(sample: Sequence[Series], holds: Callable[[pd.Series], bool]) -> bool:
    """Tells whether something holds for most of the series that vary."""
    varying = [pd.Series(series) for series in sample if len(np.unique(series)) > 3]
    with np.errstate(invalid="ignore", divide="ignore"):
        return 2 * sum(map(holds, varying)) > len(varying)


def _drifts(series: pd.Series, horizon: int) -> bool:
    """Tells whether a level moves like a trend or a random walk, and does not come back within the horizon."""
    persistence = series.autocorr()
    may_be_a_random_walk = len(series) * (1 - persistence) < _DICKEY_FULLER and persistence > _DRIFTING_TARGET
    return may_be_a_random_walk or (len(series) > horizon + 2 and series.autocorr(horizon) > _DRIFTING_TARGET)


def _varies_with_level(sample: Sequence[Series], window: int) -> bool:
    """Tells whether windows vary more where their level is higher, as growth by percentages makes them."""
    if not sample:
        return False
    windows = np.concatenate([series[: len(series) // window * window].reshape(-1, window) for series in sample])
    with np.errstate(invalid="ignore", divide="ignore"):
        return len(windows) > 2 and pd.Series(windows.mean(1)).corr(pd.Series(windows.std(1))) > 0.8


def _leave_out_drifting_inputs(
    draft: Draft, panel: Panel, train: RowMask, targets: list[str], inputs: list[str]
) -> None:
    """Lists `data.inputs` without the columns whose level drifts.

    Only the targets are taken off their level, so such an input would leave the range of training.
    """
    numeric = [name for name in inputs if name not in targets and panel.table.numeric_share(name) == 1]
    samples = {name: sampled_series(panel, name, train) for name in numeric}
    drifting = [name for name in numeric if _of_most(samples[name], lambda series: series.autocorr() > _DRIFTING_INPUT)]
    if drifting:
        kept = [name for name in dict.fromkeys([*targets, *inputs]) if name not in drifting]
        draft.guess("data.inputs", kept, f"without {list_some(drifting)}, whose level drifts too")


def patch_steps(window: int, seasons: Sequence[int]) -> int:
    """Returns how many steps of a window become one step of the recurrent layer, which is 1 in a short window.

    A patch divides the window, into about 14. One that is a season or a part of one is preferred.
    """
    if window <= _LONGEST_UNPATCHED:
        return 1
    divisors = [steps for steps in range(1, window // 6 + 1) if window % steps == 0]
    in_phase = [steps for steps in divisors if steps > 1 and any(season % steps == 0 for season in seasons[:1])]
    return min(in_phase or divisors, key=lambda steps: abs(np.log(window / steps / 14)))
