"""Results as a Markdown table and as a chart."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

Rows = list[dict[str, str]]


def figure(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:#.3g}"


def markdown(rows: Sequence[Mapping[str, str]]) -> str:
    columns = list(dict.fromkeys(name for row in rows for name in row))
    cells = [columns, *([row.get(name, "") for name in columns] for row in rows)]
    widths = [max(len(line[at]) for line in cells) for at in range(len(columns))]
    cells.insert(1, ["-" * width for width in widths])
    return "\n".join("| " + " | ".join(map(str.ljust, line, widths)) + " |" for line in cells)


def shown(rows: Rows) -> Rows:
    print("\n" + markdown(rows), flush=True)
    return rows


def draw_chart(results: Sequence[Mapping[str, Any]], hardware: str, path: Path) -> None:
    import numpy as np
    from matplotlib.figure import Figure

    bars = {"rnnjax": "#1f5fbf", "PyTorch": "#e8893a", "Flax": "#8a8f98", "Keras": "#c3c7cd"}
    cells = list(dict.fromkeys(each["cell"] for each in results))
    chart = Figure(figsize=(5.5 * len(cells), 3.8), layout="constrained")
    for axes, cell in zip(chart.subplots(1, len(cells), squeeze=False)[0], cells, strict=True):
        rows = [each for each in results if each["cell"] == cell]
        for at, (name, colour) in enumerate(bars.items()):
            times = [
                min((ms for key, ms in row["ms"].items() if key.removesuffix(" tuned") == name), default=np.nan)
                for row in rows
            ]
            relative = [ms / row["ms"]["rnnjax"] for ms, row in zip(times, rows, strict=True)]
            drawn = axes.bar(np.arange(len(rows)) + (at - 1.5) * 0.21, relative, 0.2, label=name, color=colour)
            axes.bar_label(drawn, fmt=lambda ratio: f"{ratio:.{int(ratio < 10)}f}", fontsize=7)
        axes.set(yscale="log", title=cell.upper(), ylabel="time per update, rnnjax = 1 (lower is faster)")
        axes.set_ylim(bottom=0.5)
        axes.yaxis.set_major_formatter("{x:g}")
        axes.set_xticks(range(len(rows)), [row["workload"] for row in rows])
        axes.spines[["top", "right"]].set_visible(False)
        axes.legend(frameon=False, loc="upper center")
    chart.suptitle(hardware, fontsize=10)
    chart.savefig(path, dpi=110)
