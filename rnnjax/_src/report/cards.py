"""A run's scores and weights as tables, and the card that shows them in a notebook."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax

from rnnjax._src.report.page import card, folded, table, tag
from rnnjax._src.report.verdict import format_score
from rnnjax._src.tasks.scorecard import Metric, Scorecard

SPLIT_NAMES = {"train": "training", "val": "validation", "test": "test"}
_UNFINISHED = "It is not finished: run.train() goes on, and run.evaluate() scores it as it is."


def scores_table(summary: Mapping[str, Any], scorecard: Scorecard) -> str:
    """Returns a table with a row for each metric, and a column for each held-out split and each baseline."""
    columns = {f"the model, {SPLIT_NAMES[split]}": summary[split] for split in ("val", "test") if summary[split]}
    columns |= {scorecard.baseline(name).label: scores for name, scores in summary["baselines"].items()}
    rows: dict[str, dict[str, object]] = {}
    for heading, scores in columns.items():
        for metric, value in scores.items():
            meaning = scorecard.metrics.get(metric, Metric(metric))
            rows.setdefault(metric, {"": metric, **dict.fromkeys(columns)})
            rows[metric][heading] = f"{value:,}" if metric == "count" else format_score(meaning, value)
    in_order = sorted(rows, key=lambda metric: (metric != scorecard.headline, metric == "count"))
    return table([rows[metric] for metric in in_order])


def weights_table(shapes: Mapping[str, jax.ShapeDtypeStruct], trained: Sequence[str]) -> str:
    """Returns a table with a row for each part of the model that has weights."""
    parts: dict[str, list[str]] = {}
    for name in shapes:
        parts.setdefault(name.rpartition("/")[0], []).append(name)
    rows = []
    for part, names in parts.items():
        is_frozen = set(names).isdisjoint(trained)
        rows.append(
            {
                "part": f"{part} (frozen)" if is_frozen else part,
                "weights": ", ".join(f"{name.rpartition('/')[2]} {list(shapes[name].shape)}" for name in names),
                "parameters": f"{sum(shapes[name].size for name in names):,}",
            }
        )
    return table(rows)


def run_card(*, title: str, summary: Mapping[str, Any], scorecard: Scorecard, weights: str, config: str) -> str:
    """Returns a run's card. `weights` is HTML, and `config` is text."""
    return card(
        [
            f"<p>{tag('strong', title)}</p>",
            tag("p", summary.get("verdict", _UNFINISHED)),
            scores_table(summary, scorecard),
            folded("Model", [weights]),
            folded("Config", [tag("pre", config)]),
        ]
    )
