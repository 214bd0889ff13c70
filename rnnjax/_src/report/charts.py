"""The pictures of a run, from plain arrays."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from rnnjax._src.report.page import ACCENT, MUTED, chart, table, tag
from rnnjax._src.report.verdict import BASELINES

if TYPE_CHECKING:
    from matplotlib.figure import Figure

SHOWN_STEPS, SHOWN_TARGETS, SHOWN_CLASSES = 300, 3, 30
_COLOURS = {"model": ACCENT, "last_value": "#e8893a", "seasonal": "#3a9e6e", "mean": "#8a8f98"}


def _legend(axes: Any) -> None:
    axes.legend(frameon=False, ncols=4, loc="lower right", bbox_to_anchor=(1, 1))


def draw_losses(axes: Any, records: Sequence[Mapping[str, Any]], best_step: int | None = None) -> None:
    """Not every record need have a validation."""
    for label, colour, points in (
        ("training", "#8a8f98", [(each["step"], each["train_loss"]) for each in records]),
        ("validation", ACCENT, [(each["step"], each["val"]["loss"]) for each in records if "val" in each]),
    ):
        if points := points[:: len(points) // 1000 + 1]:
            axes.plot(*zip(*points, strict=True), color=colour, marker="." if len(points) < 40 else "", label=label)
    if best_step and len(axes.lines) > 1:
        axes.axvline(best_step, color=MUTED, ls=":", label="the weights that were kept")
    axes.set(xlabel="update", ylabel="loss", xlim=(0, None))
    if axes.lines:
        _legend(axes)


def loss_curves(records: Sequence[Mapping[str, Any]], best_step: int | None) -> list[str]:
    parts = [tag("h2", "Loss")]
    with chart(parts, "training and validation loss", 3) as axes:
        draw_losses(axes, records, best_step)
    return parts


def history_figure(records: Sequence[Mapping[str, Any]], best_step: int | None) -> "Figure":
    from rnnjax._src.report.figures import drawing

    norms = [(each["step"], each["grad_norm"]) for each in records if "grad_norm" in each]
    with drawing(4.4 if norms else 3) as figure:
        axes = figure.subplots(1 + bool(norms), squeeze=False, height_ratios=[2, 1][: 1 + bool(norms)])[:, 0]
        draw_losses(axes[0], records, best_step)
        if norms:
            axes[1].plot(*zip(*norms, strict=True), color="#8a8f98", marker="." if len(norms) < 40 else "")
            axes[1].set(xlabel="update", ylabel="gradient norm", xlim=axes[0].get_xlim(), ylim=(0, None))
    return figure


def states_figure(states: Mapping[str, np.ndarray], norms: Mapping[str, np.ndarray]) -> "Figure":
    """Of one sequence: states are [time, units], and norms [time]."""
    from rnnjax._src.report.figures import drawing

    with drawing(2.2 + 1.5 * len(states)) as figure:
        *above, below = figure.subplots(len(states) + 1)
        for axes, (name, values) in zip(above, states.items(), strict=True):
            bound = float(np.abs(values).max()) or 1
            image = axes.imshow(
                values.T, aspect="auto", cmap="RdBu_r", vmin=-bound, vmax=bound, interpolation="nearest"
            )
            axes.set_title(name, loc="left", fontsize=9)
            axes.set(ylabel="unit")
            figure.colorbar(image, pad=0.01)
            below.plot(np.where(norms[name] > 0, norms[name], np.nan), label=name)
        below.set(xlabel="time step", ylabel="gradient norm", yscale="log")
        below.set_xlim(-0.5, max(map(len, norms.values())) - 0.5)
        below.yaxis.set_major_formatter("{x:g}")
        below.yaxis.set_minor_formatter("")
        _legend(below)
    return figure


def against_truth(
    truth: np.ndarray, lines: Mapping[str, np.ndarray], names: Sequence[str], about: str, horizon: int
) -> list[str]:
    """Arrays are [steps, targets], with NaN where nothing is scored. Each forecast is a line of its own."""
    parts = [tag("h2", "Predictions against the truth"), tag("p", about)]
    steps = np.arange(1, min(len(truth), SHOWN_STEPS) + 1)
    cuts = np.arange(horizon, len(steps) * (horizon > 1), horizon)
    for at, name in enumerate(names[:SHOWN_TARGETS]):
        with chart(parts, f"predictions of {name}", 3) as axes:
            axes.plot(steps, truth[: len(steps), at], color="#1c1f24", lw=1.3, label="truth")
            for label, values in lines.items():
                x, y = (np.insert(each.astype(float), cuts, np.nan) for each in (steps, values[: len(steps), at]))
                axes.plot(
                    x, y, color=_COLOURS[label], lw=1.3 if label == "model" else 0.8, label=BASELINES.get(label, label)
                )
            axes.set(xlabel="step", ylabel=name[:40])
            _legend(axes)
    return parts


def error_by_step(errors: Mapping[str, np.ndarray], unit: str) -> list[str]:
    parts = [tag("h2", "Error by steps ahead")]
    with chart(parts, "error by steps ahead", 3) as axes:
        for label, values in errors.items():
            dots = "." if len(values) < 50 else ""
            axes.plot(
                np.arange(1, len(values) + 1),
                values,
                color=_COLOURS[label],
                marker=dots,
                label=BASELINES.get(label, label),
            )
        axes.set(xlabel="steps ahead", ylabel=unit, ylim=(0, None))
        axes.xaxis.get_major_locator().set_params(integer=True)
        _legend(axes)
    return parts


def confusion(truth: np.ndarray, predicted: np.ndarray, classes: Sequence[Any]) -> list[str]:
    """Class numbers; a true class that training did not see is negative."""
    common = np.sort(np.argsort(-np.bincount(truth[truth >= 0], minlength=len(classes)), kind="stable")[:SHOWN_CLASSES])
    groups = {f"{classes[at]} ": [at] for at in common}
    groups["(others)"] = np.setdiff1d(np.arange(-1, len(classes)), common).tolist()
    guessed = {name: np.isin(predicted, each) for name, each in groups.items() if name[-1] == " " or len(each) > 1}
    rows = [
        {"true class": name, **{other: int(hits[real].sum()) for other, hits in guessed.items()}}
        for name, each in groups.items()
        if (real := np.isin(truth, each)).any()
    ]
    return [
        tag("h2", "Confusion matrix"),
        tag("p", "A row is a true class, and a column a predicted one."),
        table(rows),
    ]
