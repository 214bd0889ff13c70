"""The page and the picture that compare runs, with their curves overlaid."""

import io
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from rnnjax._src.base.arithmetic import ceil_div
from rnnjax._src.base.log import printable
from rnnjax._src.report.charts import Records, draw_curve
from rnnjax._src.report.page import image, page, table, tag

if TYPE_CHECKING:
    from rnnjax._src.report.figures import Picture

Histories = Sequence[tuple[str, Records]]  # each run's name and records
_MOST_CHARTS = 12
_LONGEST_LABEL = 40
_COLOURS = 10  # in matplotlib's cycle; further runs are told apart by the style of their lines
_LINE_STYLES = ("-", "--", ":", "-.")


def _values(record: Mapping[str, Any]) -> dict[str, float | None]:
    """Returns a record's values under their names in `Run.history`, those of validation first."""
    validation = {f"val_{name}": value for name, value in record.get("val", {}).items() if name != "count"}
    return validation | {name: value for name, value in record.items() if name not in ("step", "val")}


def _curves_figure(histories: Histories) -> "Picture":
    """Draws a chart for each value in the histories, with a line for each run that has it."""
    from matplotlib.lines import Line2D

    from rnnjax._src.report.figures import drawing

    points = [[(record["step"], _values(record)) for record in records] for _, records in histories]
    found = [name for run in points for _, values in run for name in values]
    losses = ["val_loss", "train_loss"] if "val_loss" in found else ["train_loss"]
    names = list(dict.fromkeys([*losses, *found]))[:_MOST_CHARTS]
    styles: list[dict[str, Any]] = [
        {"color": f"C{number % _COLOURS}", "linestyle": _LINE_STYLES[number // _COLOURS % len(_LINE_STYLES)]}
        for number in range(len(histories))
    ]
    rows = ceil_div(len(names), 2)
    with drawing(2.4 * rows + 0.25 * ceil_div(len(histories), 3)) as figure:
        for place, name in enumerate(names, 1):
            axes = figure.add_subplot(rows, 2, place)
            for run, style in zip(points, styles, strict=True):
                curve = [(step, value) for step, values in run if (value := values.get(name)) is not None]
                if curve:
                    draw_curve(axes, curve, **style)
            axes.set(xlabel="update", ylabel=printable(name), xlim=(0, None))
        labels = [printable(name[-_LONGEST_LABEL:]) for name, _ in histories]
        handles = [Line2D([], [], **style) for style in styles]
        figure.legend(handles, labels, loc="outside upper left", ncols=3, frameon=False)
    return figure


def curves_picture(histories: Histories, file_format: str) -> bytes:
    """Returns the overlaid curves as a "png" or an "svg"."""
    from rnnjax._src.report.figures import styled

    content = io.BytesIO()
    with styled():
        _curves_figure(histories).savefig(content, format=file_format, dpi=130)
    return content.getvalue()


def comparison_page(rows: Sequence[Mapping[str, object]], histories: Histories) -> str:
    """Returns the HTML of the table and the curves."""
    curves = image(curves_picture(histories, "svg"), "the curves of all runs")
    explanation = tag(
        "p", "Only the config keys that differ are shown. The scores are those of each run's best weights."
    )
    return page("Runs compared", [explanation, table(rows), tag("h2", "Curves"), curves])
