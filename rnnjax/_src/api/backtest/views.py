"""Chooses a few held-out series of a table for the report, and gathers their truth, predictions and forecast."""

import numpy as np
import pandas as pd

from rnnjax._src.api.backtest.calibration import Calibration
from rnnjax._src.api.backtest.rolling import Predicted, Splits, predict_from, sampled
from rnnjax._src.api.backtest.table import USUAL_LEVEL, band_of, baseline_to_show
from rnnjax._src.api.contents import RunContents
from rnnjax._src.base.errors import DataError
from rnnjax._src.data.batching.examples import series_name
from rnnjax._src.data.table.history import History
from rnnjax._src.report.cards import SPLIT_NAMES
from rnnjax._src.report.verdict import format_score
from rnnjax._src.tasks.report_section import SeriesView, Stretch, TableViews
from rnnjax._src.tasks.scorecard import is_finite

_SHOWN_HORIZONS = 5
_FEWEST_SHOWN_ROWS = 120


def table_views(run: RunContents, splits: Splits, calibration: Calibration) -> TableViews | None:
    """Returns what the report draws of the test split, or else of the validation split, or None without either."""
    split = next((split for split in ("test", "val") if split in splits), None)
    if split is None:
        return None
    history, inside = splits[split]
    origins = history.origins(inside)
    series = history.series_of(origins)
    titles = _chosen_series(run, history, np.unique(series))
    shown = {number: _end_to_end(origins[series == number], history.steps) for number in titles}

    sample = sampled(history, origins)
    predicted = predict_from(run, history, np.union1d(sample, np.concatenate(list(shown.values()))))
    baseline = baseline_to_show(run, predicted)
    views = []
    for number, title in titles.items():
        of_series = predicted.only(np.isin(predicted.origins, shown[number]))
        views.append(_view(run, history, calibration, of_series, baseline, title))
    predicted = predicted.only(np.isin(predicted.origins, sample))
    return TableViews(
        origin=f"the {SPLIT_NAMES[split]} split",
        series=views,
        baseline_name=baseline,
        band_label=f"{USUAL_LEVEL:.0%} interval" if predicted.band is None else "outer quantiles",
        errors={
            name: values - predicted.truth for name, values in {"model": predicted.model, **predicted.baselines}.items()
        },
        naive_error=history.naive_error(sample)[:, None],
    )


def _chosen_series(run: RunContents, history: History, scored: np.ndarray) -> dict[int, str]:
    """Returns the numbers of the best, the median and the worst series, each with its title."""
    task = run.predictor.bundle.task
    metric = task.headline()
    keys = history.panel.series_keys()
    names = {number: series_name(keys[number]) for number in scored.tolist()}
    scores = {number: run.summary.get("series", {}).get(name, {}).get(metric) for number, name in names.items()}
    ranked = sorted((number for number in scores if is_finite(scores[number])), key=scores.__getitem__)
    if len(ranked) < 2:
        return dict(list(names.items())[:1])
    meaning = task.scorecard().metrics[metric]
    places = {ranked[0]: "best", ranked[len(ranked) // 2]: "median", ranked[-1]: "worst"}
    return {
        number: f"{names[number][:60]}: the {place} series, {meaning.title} {format_score(meaning, scores[number])}"
        for number, place in places.items()
    }


def _end_to_end(origins: np.ndarray, steps: int) -> np.ndarray:
    """Picks the latest of one series' origins whose predictions do not overlap."""
    back = origins[-1] - origins
    return origins[(back % steps == 0) & (back < max(_SHOWN_HORIZONS * steps, _FEWEST_SHOWN_ROWS))]


def _plotted(times: pd.Index) -> np.ndarray:
    """Returns dates on their local clock, durations in seconds, and numbers as they are."""
    if isinstance(times, pd.DatetimeIndex):
        return times.tz_localize(None).to_numpy()
    return np.asarray(times.total_seconds() if isinstance(times, pd.TimedeltaIndex) else times, float)


def _view(
    run: RunContents, history: History, calibration: Calibration, predicted: Predicted, baseline: str, title: str
) -> SeriesView:
    rows = history.target_rows(predicted.origins)
    number = int(history.series_of(predicted.origins[0]))
    first_row = history.panel.borders[number]
    truth_rows = np.arange(max(rows[0, 0] - 2 * history.steps, first_row), rows[-1, -1] + 1)
    times = _plotted(history.times(rows.ravel())).reshape(rows.shape)
    deviations = calibration.deviations(history, predicted.origins)
    band = band_of(run, predicted.model, predicted.band, deviations, calibration)
    reaches_the_end = history.rows_to_end(rows[-1, -1]) <= history.steps
    rows_of_series = history.panel.series_numbers() == number
    return SeriesView(
        title=title,
        truth=Stretch(times=_plotted(history.times(truth_rows))[None], values=history.truth(truth_rows)[None]),
        model=Stretch(times=times, values=predicted.model, band=band),
        baseline=Stretch(times=times, values=predicted.baselines[baseline]),
        future=_future(run, history.rows(rows_of_series), deviations[-1], calibration) if reaches_the_end else None,
    )


def _future(run: RunContents, series: object, deviations: np.ndarray, calibration: Calibration) -> Stretch | None:
    """Returns the forecast past the end of one series, unless that lacks the inputs that are known ahead."""
    final = run.final
    task = final.predictor.bundle.task
    if not task.schema.horizon:
        return None
    distribution = task.distribution is not None
    try:
        query, decoded = final.predictor.predict(final.params, series, distribution)
    except DataError:
        return None
    values = query.as_array(decoded)
    forecast = values[..., : len(task.schema.targets)]
    quantiles = None
    if distribution:
        by_level = task.distribution_array(values)
        quantiles = (by_level[..., 0], by_level[..., -1])
    times = _plotted(pd.Index(query.as_frame(decoded).iloc[:, 0]))
    return Stretch(times=times[None], values=forecast, band=band_of(run, forecast, quantiles, deviations, calibration))
