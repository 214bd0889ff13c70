"""A sweep's report.html."""

import inspect
import json
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import numpy as np
import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution

from rnnjax._src.base.arithmetic import ceil_div
from rnnjax._src.base.process import ignored_warnings
from rnnjax._src.config.sweep import Axis, SweepSpec
from rnnjax._src.report.page import ACCENT, MUTED, chart, format_value, page, table, tag
from rnnjax._src.sweep.leaderboard import tally
from rnnjax._src.sweep.results import Trials, as_row, ranked

if TYPE_CHECKING:
    from matplotlib.axes import Axes

LISTED_TRIALS = 20
DRAWN_TRIALS = 300
WEIGHED_TRIALS = 2000  # for the importance of parameters
LABELLED_CHOICES = 12
Item = TypeVar("Item")


def _evenly(items: list[Item], most: int) -> list[Item]:
    """Returns at most that many items, evenly spaced from the first."""
    return items[:: ceil_div(len(items), most)]


class _Column(NamedTuple):
    """One key of the space as a vertical axis from 0 to 1."""

    heights: np.ndarray  # of each trial's value
    labels: list[tuple[float, str]]  # where to write what


def _column(axis: Axis, values: list[Any]) -> _Column:
    if axis.choices:
        gaps = max(len(axis.choices) - 1, 1)
        height_of = {json.dumps(choice): number / gaps for number, choice in enumerate(axis.choices)}
        labelled = _evenly(axis.choices, LABELLED_CHOICES)
        return _Column(
            heights=np.array([height_of[json.dumps(value)] for value in values]),
            labels=[(height_of[json.dumps(choice)], format_value(choice)[:24]) for choice in labelled],
        )
    scale = np.log if axis.log_uniform else np.asarray
    low, high = scale(axis.ends)
    return _Column(
        heights=(scale(values) - low) / ((high - low) or 1),
        labels=[(height, format_value(end)) for height, end in enumerate(axis.ends)],
    )


def importance(spec: SweepSpec, trials: Trials) -> dict[str, float]:
    """Says how much each key sets the best trials apart, by PED-ANOVA on their ranks, so that pruned ones count too."""
    trials = _evenly(trials, WEIGHED_TRIALS)
    heights: dict[str, list[float]] = {}
    distributions: dict[str, BaseDistribution] = {}
    for key, axis in spec.space.items():
        heights[key] = _column(axis, [trial["params"][key] for trial in trials]).heights.clip(0, 1).tolist()
        distinct = sorted(set(heights[key]))
        if axis.choices or len(distinct) < 3:
            distributions[key] = CategoricalDistribution(distinct)
        else:
            distributions[key] = FloatDistribution(0, 1)

    study = optuna.create_study()
    for rank in range(len(trials)):
        params = {key: column[rank] for key, column in heights.items()}
        study.add_trial(optuna.trial.create_trial(params=params, distributions=distributions, value=rank))
    best_share = max(0.1, min(4 / len(trials), 0.5))
    ped_anova = optuna.importance.PedAnovaImportanceEvaluator
    keyword = "target_quantile"
    if keyword not in inspect.signature(ped_anova).parameters:
        keyword = "baseline_quantile"  # its name in Optuna 4.3
    options: dict[str, Any] = {keyword: best_share}
    with ignored_warnings():  # it is marked as experimental, and warns of few trials
        evaluator = ped_anova(**options)
        return optuna.importance.get_param_importances(study, evaluator=evaluator)


def _draw_curves(axes: "Axes", trials: Trials, metric: str) -> None:
    """Draws the trials' validation curves, the best five in colour."""
    for trial in _evenly(trials, DRAWN_TRIALS):
        steps, scores = zip(*trial["curve"], strict=True)
        axes.plot(steps, scores, color=MUTED, lw=0.6, marker=".", markevery=[-1], ms=3)
    for trial in trials[:5]:
        steps, scores = zip(*trial["curve"], strict=True)
        axes.plot(steps, scores, lw=1.5, marker=".", label=f"trial {trial['id']}")

    values = np.array([value for trial in trials for _, value in trial["curve"]])
    low = values.min()
    usual = np.quantile(values, 0.9)
    high = min(values.max(), 3 * usual) if usual > 0 else values.max()
    if low > 0 and high > 20 * low:
        axes.set(yscale="log")
        axes.yaxis.set_major_formatter("{x:g}")
        axes.yaxis.set_minor_formatter("")
    if high < values.max():  # a few wild trials would flatten the rest
        axes.set_ylim(low - 0.2 * abs(low), high)
    axes.set(xlabel="update", ylabel=f"validation {metric}")
    axes.legend(frameon=False, loc="upper left", bbox_to_anchor=(1, 1))


def _draw_coordinates(axes: "Axes", trials: Trials, spec: SweepSpec) -> None:
    """Draws each trial as a line through its parameters to its rank."""
    shown = trials[:10]
    if len(trials) > 10:
        shown += _evenly(trials[10:], DRAWN_TRIALS)
    columns = [_column(axis, [trial["params"][key] for trial in shown]) for key, axis in spec.space.items()]
    rank_of = {trial["id"]: rank for rank, trial in enumerate(trials)}
    rank_heights = 1 - np.array([rank_of[trial["id"]] for trial in shown]) / max(len(trials) - 1, 1)
    columns.append(_Column(heights=rank_heights, labels=[(0, "worst"), (1, "best")]))

    lines = np.array([column.heights for column in columns])
    highlighted = min(max(len(shown) // 5, 1), 10)
    axes.plot(lines[:, highlighted:], color=MUTED, lw=0.5, alpha=0.6)
    axes.plot(lines[:, :highlighted], color=ACCENT, lw=1.2)
    backdrop = {"fc": "w", "ec": "none", "alpha": 0.8, "pad": 1}
    for position, column in enumerate(columns):
        axes.axvline(position, color="#555", lw=0.8)
        for height, label in column.labels:
            axes.text(position + 0.02, height, label, va="center", bbox=backdrop)
    axes.set_xticks(range(len(columns)), [*spec.space, "rank"])
    axes.set_yticks([])
    axes.spines[:].set_visible(False)


def sweep_page(name: str, spec: SweepSpec, trials: Trials, curve_metric: str, sign: int) -> str:
    """Returns the page's HTML. `curve_metric` is what the trials' curves hold, and `sign` is as for `ranked`."""
    best_first = ranked(trials, sign)
    scored = [trial for trial in best_first if trial["state"] != "failed"]
    failed = [trial for trial in best_first if trial["state"] == "failed"]
    counts = tally([trial["state"] for trial in trials], spec.count)

    parts = [tag("p", f"{counts}. The value is the validation {spec.metric}.")]
    if scored:
        parts += [tag("h2", "Best trials"), table([as_row(trial) for trial in scored[:LISTED_TRIALS]])]
        parts.append(tag("h2", "Curves"))
        with chart(parts, "validation curves") as axes:
            _draw_curves(axes, scored, curve_metric)
        parts += [tag("h2", "Parallel coordinates"), tag("p", "A line is a trial, and the best are blue.")]
        with chart(parts, "parallel coordinates") as axes:
            _draw_coordinates(axes, best_first, spec)
    if len(scored) >= 4:
        weights = importance(spec, best_first)
        parts += [tag("h2", "Parameter importance"), tag("p", "How much each key sets the best trials apart.")]
        with chart(parts, "parameter importance", 0.7 + 0.35 * len(weights)) as axes:
            bars = axes.barh(list(weights)[::-1], list(weights.values())[::-1], color=ACCENT)
            axes.bar_label(bars, fmt=" %.2f")
    if failed:
        parts += [tag("h2", "Failed trials"), table([as_row(trial) for trial in failed[:LISTED_TRIALS]])]
    return page(f"Sweep {name}", parts)
