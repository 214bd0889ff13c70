"""Does the work of `Run.backtest`: chooses the origins, refits if asked, and lays the result out as a table."""

import jax
import numpy as np
import pandas as pd

from rnnjax._src.api.arguments import require_count, require_share
from rnnjax._src.api.backtest.calibration import Calibration, calibrate
from rnnjax._src.api.backtest.rolling import Predicted, predict_from, read_history, read_splits
from rnnjax._src.api.contents import RunContents
from rnnjax._src.api.refit import train_again
from rnnjax._src.base.errors import ConfigError, DataError
from rnnjax._src.base.log import held_notes, note, only_errors, say
from rnnjax._src.data.table.history import History
from rnnjax._src.storage.run_directory import RunDirectory

USUAL_LEVEL = 0.8
_REFITTED_ORIGINS = 3


def backtest(
    run: RunContents,
    data: object,
    *,
    stride: int | None,
    last: int | None,
    refit: bool,
    level: float | None,
    false_alarms: float,
) -> pd.DataFrame:
    """Returns the table that `Run.backtest` describes."""
    if stride is not None:
        require_count("stride", stride)
    if last is not None:
        require_count("last", last)
    if level is not None:
        require_share("level", level)
    require_share("false_alarms", false_alarms)
    if data is None:
        raise DataError("there is no data to backtest on. Pass a DataFrame or the path of a file.")
    history = read_history(run, data)
    calibration = _calibration_of(run, data)
    stride = stride or history.steps
    if refit:
        last = last or _REFITTED_ORIGINS

    origins = history.origins()
    rounds = history.rounds(origins, stride)
    chosen = (rounds >= 0) & (rounds < (last or np.inf))
    if not chosen.any():
        raise DataError(
            f"{history.panel.table.origin}: no window is followed by targets. Give more rows, or a stride of 1."
        )
    if refit:
        predicted = _refitted_predictions(run, history, origins[chosen], rounds[chosen], stride)
    else:
        predicted = predict_from(run, history, origins[chosen])

    splits = calibration.splits_of(history, history.target_rows(predicted.origins).ravel())
    if refit:
        splits[:] = "test"
    elif (splits == "train").any():
        note(
            f"{(splits == 'train').mean():.0%} of these rows were trained on, so their errors flatter the model. The "
            "column 'split' marks them."
        )
    values = _values(run, history, predicted, calibration, level, false_alarms)
    return _frame(run, history, predicted, splits, values)


def _calibration_of(run: RunContents, data: object) -> Calibration:
    """Returns the stored calibration, or makes one from the run's own data, or if that is gone from `data`."""
    stored = RunDirectory(run.path).calibration() if run.path else None
    if stored and stored["steps"] == run.summary["steps"]:
        return Calibration.model_validate(stored)
    try:
        with held_notes():
            splits = read_splits(run)
    except (ConfigError, DataError):
        note("the run's own data is not at hand, so this data is split as that was, to measure the usual errors.")
        with held_notes():
            splits = read_splits(run, substitute=data)
    return calibrate(run, splits)


def _refitted_predictions(
    run: RunContents, history: History, origins: np.ndarray, rounds: np.ndarray, stride: int
) -> Predicted:
    """Trains a new model for each round of origins, on the rows before its targets alone."""
    every_row = history.rows(np.ones(history.panel.row_count, bool))
    parts = []
    if history.panel.times.dtype.kind == "M" and len(np.unique(history.ticks()[origins[rounds == rounds.min()]])) > 1:
        note(
            "the series end on different dates, and each is cut at its own origin. So the model for one that ends "
            "early has trained on later rows of the others. To rule that out, cut the table at one date."
        )
    earliest_first = np.unique(rounds)[::-1].tolist()
    for done, number in enumerate(earliest_first):
        say(f"backtest: training for origin {done + 1} of {len(earliest_first)}.")
        with only_errors(), held_notes():
            try:
                refitted = train_again(run, history.before_round(number, stride), out=None)
            except DataError as error:
                raise DataError(f"refitting {number + 1} origins back: {error} Or backtest fewer, with last.") from None
            parts.append(predict_from(refitted, read_history(refitted, every_row), origins[rounds == number]))
    shared = set.intersection(*(set(part.baselines) for part in parts))  # an early model may have found no season
    parts = [part._replace(baselines={name: part.baselines[name] for name in shared}) for part in parts]
    joined = jax.tree.map(lambda *arrays: np.concatenate(arrays), *parts)
    return joined.only(np.argsort(joined.origins))


def _values(
    run: RunContents,
    history: History,
    predicted: Predicted,
    calibration: Calibration,
    level: float | None,
    false_alarms: float,
) -> dict[str, np.ndarray]:
    """Returns the columns that each target has, as [origins, steps, targets]."""
    deviations = calibration.deviations(history, predicted.origins)
    lower, upper = band_of(run, predicted.model, predicted.band, deviations, calibration, level)
    residual = predicted.truth - predicted.model
    score = residual / deviations
    return {
        "truth": predicted.truth,
        "forecast": predicted.model,
        "baseline": predicted.baselines[baseline_to_show(run, predicted)],
        "residual": residual,
        "lower": lower,
        "upper": upper,
        "score": score,
        "anomaly": np.abs(score) > calibration.size_below(1 - false_alarms),
    }


def baseline_to_show(run: RunContents, predicted: Predicted) -> str:
    """Names the baseline that the verdict compares with, or without a verdict the usual one."""
    task = run.predictor.bundle.task
    best = task.scorecard().best_baseline(run.summary["baselines"])
    return next(name for name in (best, *task.usual_baselines) if name in predicted.baselines)


def band_of(
    run: RunContents,
    forecast: np.ndarray,
    quantiles: tuple[np.ndarray, np.ndarray] | None,
    deviations: np.ndarray,
    calibration: Calibration,
    level: float | None = None,
) -> tuple[np.ndarray, np.ndarray]:
    """Returns the interval of a forecast: the model's own quantiles, unless it has none or a `level` is asked for."""
    if quantiles is not None and level is None:
        return quantiles
    half_width = calibration.size_below(level or USUAL_LEVEL) * deviations
    lower = forecast - half_width
    if run.predictor.config.task.target_spec().non_negative:
        lower = lower.clip(min=0)
    return lower, forecast + half_width


def _frame(
    run: RunContents, history: History, predicted: Predicted, splits: np.ndarray, values: dict[str, np.ndarray]
) -> pd.DataFrame:
    schema = run.predictor.bundle.task.schema
    rows = history.target_rows(predicted.origins).ravel()
    origins = np.repeat(predicted.origins, history.steps)
    results: dict[str, object] = {"origin": history.times(origins), "step": rows - origins, "split": splits}
    for column, target in enumerate(schema.targets):
        prefix = f"{target}_" if len(schema.targets) > 1 else ""
        results |= {prefix + name: array[..., column].ravel() for name, array in values.items()}

    keys = {}
    ids = history.panel.ids
    by_name = [] if ids is None else [(name, ids.get_level_values(name)[history.series_of(rows)]) for name in ids.names]
    for name, column in [*by_name, (schema.time or "time", history.times(rows))]:
        while name in results or name in keys:
            name += "_"
        keys[name] = column
    return pd.DataFrame(keys | results)
