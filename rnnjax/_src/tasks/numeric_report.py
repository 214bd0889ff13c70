"""The report's section for a task that predicts numbers: predictions against the truth, and errors by steps ahead."""

from collections.abc import Mapping

import numpy as np
from jaxtyping import Float

from rnnjax._src.tasks.report_section import (
    Band,
    Block,
    Comparison,
    Heading,
    Line,
    LineChart,
    Paragraph,
    SeriesView,
    Stretch,
    TableViews,
    TrainedRun,
)
from rnnjax._src.tasks.task import Task

_SHOWN_TARGETS = 3
_SHOWN_STEPS = 300
_TRUTH_COLOUR = "#1c1f24"
_FUTURE_COLOUR = "#c2362b"
_PREDICTIONS = Heading("Predictions against the truth")

Errors = Mapping[str, Float[np.ndarray, "predictions horizon targets"]]  # of "model" and of each baseline


def numeric_section(task: Task, run: TrainedRun) -> list[Block]:
    """Draws a table's series one by one, or else the first held-out examples."""
    views = run.table_views()
    if views is not None:
        return _table_section(task, views)
    compared = run.compare()
    return [] if compared is None else [*_array_section(task, run, compared), *compared.footnote()]


def _table_section(task: Task, views: TableViews) -> list[Block]:
    horizon = task.schema.horizon or 1
    caption = f"The end of {views.origin}"
    if horizon > 1:
        caption += f", with forecasts of {horizon} steps laid end to end"
    if len(views.series) > 1:
        caption += f". The series are ranked by their {task.scorecard().metrics[task.headline()].title}"
    if len(task.schema.targets) > _SHOWN_TARGETS:
        caption += f". These are the first {_SHOWN_TARGETS} of {len(task.schema.targets):,} targets"
    blocks: list[Block] = [_PREDICTIONS, Paragraph(f"{caption}.")]
    for view in views.series:
        for column in range(min(len(task.schema.targets), _SHOWN_TARGETS)):
            blocks.append(_series_chart(task, views, view, column))
    if task.headline() in ("mase", "rmsse"):  # there are many series
        scaled = {name: errors / views.naive_error for name, errors in views.errors.items()}
        return blocks + _error_by_step(task, scaled, metric="mase")
    return blocks + _error_by_step(task, views.errors, metric="rmse")


def _with_gaps(pieces: np.ndarray, gap: np.ndarray | float = np.nan) -> np.ndarray:
    """Lays pieces end to end, with a gap after each one that has several steps."""
    if pieces.shape[1] == 1:
        return pieces[:, 0]
    return np.concatenate([pieces, np.broadcast_to(gap, pieces[:, :1].shape)], axis=1).ravel()


def _line(stretch: Stretch, column: int, label: str, colour: str | None, width: float) -> Line:
    x = _with_gaps(stretch.times, stretch.times[:, -1:])
    return Line(
        label=label, x=x, y=_with_gaps(stretch.values[..., column]), colour=colour, width=width, dotted=len(x) < 3
    )


def _bands(stretch: Stretch, column: int, label: str, colour: str | None) -> list[Band]:
    if stretch.band is None:
        return []
    low, high = (_with_gaps(end[..., column]) for end in stretch.band)
    return [Band(label=label, x=_with_gaps(stretch.times, stretch.times[:, -1:]), low=low, high=high, colour=colour)]


def _series_chart(task: Task, views: TableViews, view: SeriesView, column: int) -> LineChart:
    target = task.schema.targets[column]
    baseline = task.scorecard().baseline(views.baseline_name)
    lines = [
        _line(view.truth, column, "truth", _TRUTH_COLOUR, 1.1),
        _line(view.model, column, "model", None, 1.3),
        _line(view.baseline, column, baseline.label, baseline.colour, 0.7),
    ]
    bands = _bands(view.model, column, views.band_label, None)
    if view.future is not None:
        lines.append(_line(view.future, column, "past the end", _FUTURE_COLOUR, 1.3))
        bands += _bands(view.future, column, "", _FUTURE_COLOUR)
    return LineChart(
        description=f"predictions of {target}" + (f", {view.title}" if view.title else ""),
        title=view.title,
        lines=lines,
        bands=bands,
        x_label=task.schema.time or "row",
        y_label=target[:40],
    )


def _array_section(task: Task, run: TrainedRun, compared: Comparison) -> list[Block]:
    horizon = task.schema.horizon or 1
    targets = task.schema.targets

    def decoded(output: np.ndarray) -> np.ndarray:
        return task.decode(output, False).reshape(-1, horizon, len(targets))

    truth = np.where(compared.mask.reshape(-1, horizon, len(targets)), decoded(compared.y), np.nan)
    predicted = {name: decoded(output) for name, output in {"model": compared.output, **compared.baselines}.items()}
    shown = np.flatnonzero(~np.isnan(truth).all((1, 2)))[: max(_SHOWN_STEPS // horizon, 1)]
    steps = 1.0 + np.arange(len(shown) * horizon).reshape(-1, horizon)
    drawn = [(truth, "truth", _TRUTH_COLOUR, 1.3), (predicted["model"], "model", None, 1.3)]
    best = task.scorecard().best_baseline(run.baseline_scores)
    if best is not None:
        baseline = task.scorecard().baseline(best)
        drawn.append((predicted[best], baseline.label, baseline.colour, 0.8))

    caption = f"The start of {compared.origin}"
    if horizon > 1:
        caption += f", as forecasts of {horizon} steps laid end to end"
    blocks: list[Block] = [_PREDICTIONS, Paragraph(f"{caption}.")]
    for column, target in enumerate(targets[:_SHOWN_TARGETS]):
        lines = [
            _line(Stretch(times=steps, values=values[shown]), column, label, colour, width)
            for values, label, colour, width in drawn
        ]
        blocks.append(
            LineChart(description=f"predictions of {target}", lines=lines, x_label="target", y_label=target[:40])
        )
    return blocks + _error_by_step(task, {name: values - truth for name, values in predicted.items()}, metric="rmse")


def _error_by_step(task: Task, errors: Errors, metric: str) -> list[Block]:
    """Draws the error of the model and of every baseline, at each step of a horizon that has several."""
    _, horizon, targets = errors["model"].shape
    if horizon == 1:
        return []
    scorecard = task.scorecard()
    y_label = scorecard.metrics[metric].title
    unit: float | list[float] = 1.0
    if metric == "rmse" and targets > 1 and task.schema.target_moments is not None:  # they have no common unit
        unit = task.schema.target_moments.std
        y_label = "RMSE of z-scores"

    power = 1 if metric == "mase" else 2
    lines = []
    for name, error in errors.items():
        scored = np.maximum(np.isfinite(error).sum((0, 2)), 1)
        by_step = (np.nansum(np.abs(error / unit) ** power, (0, 2)) / scored) ** (1 / power)
        label, colour = "model", None
        if name != "model":
            label, colour = scorecard.baseline(name).label, scorecard.baseline(name).colour
        lines.append(Line(label=label, x=np.arange(1, horizon + 1), y=by_step, colour=colour, dotted=horizon < 50))
    limit = 4 * lines[0].y.max() or np.inf
    above = [line.label for line in lines if line.y.min() > limit]
    chart = LineChart(
        description="error by steps ahead",
        lines=[line for line in lines if line.label not in above],
        x_label="steps ahead",
        y_label=y_label,
        integer_x=True,
        y_from_zero=True,
        y_limit=limit if np.isfinite(limit) else None,
    )
    remark = [Paragraph(f"These lie far above the chart: {'; '.join(above)}.")] if above else []
    return [Heading("Error by steps ahead"), chart, *remark]
