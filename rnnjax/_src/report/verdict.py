"""One sentence on whether a model is any better than doing nothing."""

from collections.abc import Mapping
from typing import Any

BASELINES = {
    "last_value": "repeating the last value",
    "seasonal": "repeating the last season",
    "mean": "the training mean",
    "majority": "the commonest class",
    "unigram": "guessing by token frequency",
}
TIE = 0.01  # a smaller gain, of the baseline's error, is none


def metric_of(scores: Mapping[str, Any], targets: int) -> tuple[str, str]:
    """Its key and its name. Several targets have no common unit."""
    if "perplexity" in scores:
        return "perplexity", "Perplexity"
    if "rmse" in scores:
        return ("rmse", "RMSE") if targets == 1 else ("mse_scaled", "MSE on z-scores")
    return ("mean_recall", "Mean recall") if "mean_recall" in scores else ("accuracy", "Accuracy")


def _error(scores: Mapping[str, Any], key: str) -> float:
    return 1 - scores[key] if key in ("accuracy", "mean_recall") else scores[key]


def best_baseline(summary: Mapping[str, Any], key: str) -> str:
    return min(summary["baselines"], key=lambda name: _error(summary["baselines"][name], key))


def verdict(summary: Mapping[str, Any], targets: int) -> str:
    if not (scores := summary["test"] or summary["val"]):
        return "Nothing was held out, so nothing shows whether the model beats a trivial guess. Give data.split a test."
    key, name = metric_of(scores, targets)
    rival = best_baseline(summary, key)
    theirs, shares = summary["baselines"][rival], key in ("accuracy", "mean_recall")
    ours, trivial = _error(scores, key), _error(theirs, key)
    outcome = "does not beat it" if ours >= trivial else "only ties it" if ours > (1 - TIE) * trivial else "beats it"
    if outcome == "beats it" and not shares:
        outcome += f" by {min(1 - ours / trivial, 0.99):.0%}"
    figures = [
        format(each[key], ".1%" if shares else ",.0f" if each[key] >= 1000 else ".4g") for each in (scores, theirs)
    ]
    where = "on the test split" if summary["test"] else "on validation data, which also chose the weights"
    few = f" That is from only {scores['count']} examples." * (scores["count"] < 30)
    return f"{name} {figures[0]} {where}; {BASELINES[rival]} gives {figures[1]}: the model {outcome}.{few}"
