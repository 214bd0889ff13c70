"""Says whether a model is any better than a trivial prediction, and how sure that is."""

import math
from collections.abc import Mapping
from typing import Any

from rnnjax._src.report.page import format_value
from rnnjax._src.tasks.scorecard import Metric, Scorecard, is_finite

_TIE = 0.01  # a gain of less than this share of the baseline's error is none
_FEW_EXAMPLES = 30


def verdict(summary: Mapping[str, Any], scorecard: Scorecard) -> str:
    """Compares the model with its best baseline by the task's headline metric, on the last held-out split."""
    scores = summary["test"] or summary["val"]
    if not scores:
        return "Nothing was held out, so nothing shows whether the model beats a trivial guess. Give data.split a test."
    metric = scorecard.metrics[scorecard.headline]
    ours = scores[scorecard.headline]
    where = "on the test split" if summary["test"] else "on validation data, which also chose the weights"
    if not is_finite(ours):
        return (
            f"{metric.title} is not finite (NaN or infinite) {where}, so the model does not beat any baseline. Look "
            "there for extreme values, such as a marker of gaps, which data.missing can name."
        )
    sentence = f"{metric.title} {format_score(metric, ours)} {where}"

    baseline = scorecard.best_baseline(summary["baselines"])
    if baseline is None:
        sentence += "; there is no baseline to compare it with."
    else:
        compared = scorecard.comparable(summary["baselines"])
        if compared != scorecard.headline:
            metric = scorecard.metrics[compared]
            ours = scores[compared] if is_finite(scores[compared]) else math.inf
            sentence += f", which needs outputs that no baseline has. {metric.title} {format_score(metric, ours)}"
        theirs = summary["baselines"][baseline][compared]
        label = scorecard.baseline(baseline).label
        gain = summary.get("gain") or {}
        outcome = _outcome(metric, ours, theirs, gain)
        sentence += f"; {label} gives {format_score(metric, theirs)}: the model {outcome}.{_evidence(metric, summary)}"
    if scores["count"] < _FEW_EXAMPLES:
        sentence += f" That is from only {scores['count']} examples."
    return f"{sentence} {scorecard.remark(summary)}".rstrip()


def format_score(metric: Metric, value: float | None) -> str:
    """Writes a score as every page and table does, with a share in percent."""
    if value is None:
        return "not finite"
    if metric.is_share:
        return f"{value:.1%}"
    return format_value(float(value))


def _evidence(metric: Metric, summary: Mapping[str, Any]) -> str:
    """Returns the sentences on the gain's interval and on the share of series won, each after a space."""
    gain = summary.get("gain")
    if not gain:
        return ""
    if not (is_finite(gain["low"]) and is_finite(gain["high"])):
        evidence = " The split is too short to tell that from chance."
    else:
        low, high = (f"{100 * gain[end]:,.1f}" for end in ("low", "high"))
        ends = f"{low} to {high} points" if metric.is_share else f"{low}% to {high}%"
        evidence = f" The gain's 95% interval is {ends}, by a bootstrap over {gain['count']:,} {gain['resampled']}."
    if "series_won" in gain:
        evidence += f" It wins on {gain['series_won']:.0%} of the {gain['series_compared']:,} series."
    return evidence


def _outcome(metric: Metric, ours: float, theirs: float, gain: Mapping[str, Any]) -> str:
    our_error = metric.as_error(ours)
    their_error = metric.as_error(theirs)
    may_be_chance = is_finite(gain.get("low")) and is_finite(gain.get("high")) and gain["low"] <= 0 <= gain["high"]
    if our_error >= their_error and may_be_chance:
        return "does not beat it, though the difference may be chance, which is a tie"
    if our_error >= their_error:
        return "does not beat it"
    if may_be_chance or their_error - our_error < _TIE * abs(their_error):
        return "only ties it"
    if metric.is_share or metric.higher_is_better or our_error < 0:  # only an error above 0 shrinks by a share
        return "beats it"
    return f"beats it by {min(1 - our_error / their_error, 0.99):.0%}"
