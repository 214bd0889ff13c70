"""Results as text."""

from collections.abc import Mapping
from typing import Any


def score_table(scores: Mapping[str, Any]) -> str:
    """The model on each held-out split, and under it the baselines on the same targets."""
    rows = {split: scores[split] for split in ("val", "test") if scores[split]}
    if not rows:
        return "Nothing was held out, so there are no scores."
    rows |= {f"  {name}": metrics for name, metrics in scores["baselines"].items()}
    columns = [*(name for name in next(iter(rows.values())) if name != "count"), "count"]
    widths = {name: max(len(name) + 2, 12) for name in columns}
    lines = [" " * 12 + "".join(name.rjust(widths[name]) for name in columns)]
    for label, metrics in rows.items():
        cells = {name: format(value, "," if name == "count" else ".4g") for name, value in metrics.items()}
        lines.append(f"{label:<12}" + "".join(cells.get(name, "").rjust(widths[name]) for name in columns))
    return "\n".join(lines)
