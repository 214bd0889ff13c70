"""A run and its model as a notebook shows them."""

from collections.abc import Mapping, Sequence
from typing import Any

from rnnjax._src.report.page import card, folded, table, tag
from rnnjax._src.report.verdict import BASELINES

SPLIT_NAMES = {"train": "training", "val": "validation", "test": "test"}


def score_rows(summary: Mapping[str, Any]) -> list[dict[str, Any]]:
    rows = [{"": f"the model, {SPLIT_NAMES[split]}", **summary[split]} for split in ("val", "test") if summary[split]]
    return rows + [{"": BASELINES[name], **each} for name, each in summary["baselines"].items()]


def weights_table(arrays: Mapping[str, Any], trained: Sequence[str]) -> str:
    """A row for each part that has weights."""
    parts: dict[str, list[str]] = {}
    for name in arrays:
        parts.setdefault(name.rpartition("/")[0], []).append(name)
    return table(
        [
            {
                "part": part + " (frozen)" * (not set(names) & set(trained)),
                "weights": ", ".join(f"{name.rpartition('/')[2]} {list(arrays[name].shape)}" for name in names),
                "parameters": f"{sum(arrays[name].size for name in names):,}",
            }
            for part, names in parts.items()
        ]
    )


def run_card(title: str, summary: Mapping[str, Any], weights: str, config: str) -> str:
    verdict = summary.get("verdict", "It is not finished: run.train() goes on, and run.evaluate() scores it as it is.")
    parts = [f"<p>{tag('strong', title)}</p>", tag("p", verdict), table(score_rows(summary))]
    return card([*parts, folded("Model", [weights]), folded("Config", [tag("pre", config)])])
