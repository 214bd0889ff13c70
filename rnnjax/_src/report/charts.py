"""The charts of a run: its losses, its hidden states, and the lines that its task asks for."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from jaxtyping import Float

from rnnjax._src.report.page import ACCENT, MUTED, chart, tag
from rnnjax._src.tasks.report_section import LineChart

if TYPE_CHECKING:
    from matplotlib.axes import Axes

    from rnnjax._src.report.figures import Picture

Records = Sequence[Mapping[str, Any]]  # the lines of metrics.jsonl
_TRAINING_COLOUR = "#8a8f98"
_MOST_POINTS = 1000
_MOST_MARKED_POINTS = 40


def _legend(axes: "Axes", columns: int = 4) -> None:
    axes.legend(frameon=False, ncols=columns, loc="lower right", bbox_to_anchor=(1, 1))


def draw_curve(axes: "Axes", points: Sequence[tuple[int, float]], **style: Any) -> None:
    """Draws a value by update, and marks the points if they are few. `style` is as for `Axes.plot`."""
    steps, values = zip(*points, strict=True)
    axes.plot(steps, values, marker="." if len(points) < _MOST_MARKED_POINTS else "", **style)


def draw_losses(axes: "Axes", records: Records, best_step: int | None = None) -> None:
    """Draws the training loss, and the validation loss of those records that have one."""
    training = [(record["step"], record["train_loss"]) for record in records]
    validation = [(record["step"], record["val"]["loss"]) for record in records if "val" in record]
    for points, colour, label in ((training, _TRAINING_COLOUR, "training"), (validation, ACCENT, "validation")):
        if points:
            draw_curve(axes, points[:: len(points) // _MOST_POINTS + 1], color=colour, label=label)
    if best_step and len(axes.lines) > 1:
        axes.axvline(best_step, color=MUTED, ls=":", label="the weights that were kept")
    axes.set(xlabel="update", ylabel="loss", xlim=(0, None))
    if axes.lines:
        _legend(axes)


def loss_curves(records: Records, best_step: int | None) -> list[str]:
    """Returns the report's section on the losses."""
    parts = [tag("h2", "Loss")]
    with chart(parts, "training and validation loss", 3) as axes:
        draw_losses(axes, records, best_step)
    return parts


def line_chart(described: LineChart) -> str:
    """Draws a chart that a task has described, and returns it as HTML."""
    parts: list[str] = []
    with chart(parts, described.description, 3) as axes:
        for line in described.lines:
            marker = "." if line.dotted else ""
            axes.plot(line.x, line.y, color=line.colour or ACCENT, lw=line.width, marker=marker, label=line.label)
        for band in described.bands:
            colour = band.colour or ACCENT
            axes.fill_between(band.x, band.low, band.high, color=colour, alpha=0.18, lw=0, label=band.label)
        axes.set(xlabel=described.x_label, ylabel=described.y_label)
        if described.title:
            axes.set_title(described.title, loc="left", pad=22, fontsize=10, fontweight="bold")
        if described.y_from_zero:
            axes.set(ylim=(0, min(axes.get_ylim()[1], described.y_limit or np.inf)))
        if np.abs(axes.get_ylim()).max() >= 1e4:
            axes.yaxis.set_major_formatter(lambda value, _: f"{value:,.10g}")
        if described.integer_x:
            axes.locator_params(axis="x", integer=True)
        _legend(axes, columns=5 if len(described.lines) < 5 else 3)
    return parts[0]


def history_figure(records: Records, best_step: int | None) -> "Picture":
    """Draws the losses, and under them the gradient's norm where that was logged."""
    from rnnjax._src.report.figures import drawing

    norms = [(record["step"], record["grad_norm"]) for record in records if "grad_norm" in record]
    if not norms:
        with drawing(3) as figure:
            draw_losses(figure.subplots(), records, best_step)
        return figure
    with drawing(4.4) as figure:
        above, below = figure.subplots(2, height_ratios=[2, 1])
        draw_losses(above, records, best_step)
        draw_curve(below, norms, color=_TRAINING_COLOUR)
        below.set(xlabel="update", ylabel="gradient norm", xlim=above.get_xlim(), ylim=(0, None))
    return figure


def states_figure(
    states: Mapping[str, Float[np.ndarray, "time units"]], norms: Mapping[str, Float[np.ndarray, " time"]]
) -> "Picture":
    """Draws each cell's states over one sequence as a heat map, and under them the norms of their gradients."""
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
