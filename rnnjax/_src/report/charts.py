"""The pictures of a run's report, from plain arrays."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from rnnjax._src.report.page import ACCENT, MUTED, chart, table, tag
from rnnjax._src.report.verdict import BASELINES

SHOWN_STEPS, SHOWN_TARGETS, SHOWN_CLASSES = 300, 3, 30
_COLOURS = {"model": ACCENT, "last_value": "#e8893a", "seasonal": "#3a9e6e", "mean": "#8a8f98"}


def _legend(axes: Any) -> None:
    axes.legend(frameon=False, ncols=4, loc="lower right", bbox_to_anchor=(1, 1))


def loss_curves(records: Sequence[Mapping[str, Any]], best_step: int | None) -> list[str]:
    parts, records = [tag("h2", "Loss")], records[:: len(records) // 1000 + 1]
    with chart(parts, "training and validation loss", 3) as axes:
        steps, dots = [each["step"] for each in records], "." if len(records) < 40 else ""
        axes.plot(steps, [each["train_loss"] for each in records], color="#8a8f98", marker=dots, label="training")
        if "val" in records[0]:
            axes.plot(steps, [each["val"]["loss"] for each in records], color=ACCENT, marker=dots, label="validation")
            axes.axvline(best_step, color=MUTED, ls=":", label="the weights that were kept")
        axes.set(xlabel="update", ylabel="loss", xlim=(0, None))
        _legend(axes)
    return parts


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
