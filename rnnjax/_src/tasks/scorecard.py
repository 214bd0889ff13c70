"""How a task's scores are to be read: what each metric means, and which trivial predictions it is compared with."""

import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import Any, TypeGuard, TypeVar

import numpy as np

Score = TypeVar("Score", float, np.ndarray)


def is_finite(score: float | None) -> TypeGuard[float]:
    """Says whether a score can be compared. In a summary, one that came out as NaN or infinite is None."""
    return score is not None and math.isfinite(score)


@dataclasses.dataclass(frozen=True)
class Metric:
    """Describes one score. A metric's name has the same direction in every task that has it.

    Attributes:
        title: what the verdict calls it, at the start of a sentence.
        higher_is_better: its direction.
        is_share: it lies between 0 and 1, and is shown in percent.
        needs_decoding: it comes from what the model predicts for a whole split, so it is known only once training has
            ended, unless it is monitored.
    """

    title: str
    higher_is_better: bool = False
    is_share: bool = False
    needs_decoding: bool = False

    def as_error(self, value: Score) -> Score:
        """Returns a figure of which less is better."""
        if not self.higher_is_better:
            return value
        return 1 - value if self.is_share else -value


LOSS = Metric("Loss")
ACCURACY = Metric("Accuracy", higher_is_better=True, is_share=True)


@dataclasses.dataclass(frozen=True)
class Monitor:
    """Names the score by which validations are compared, and its direction."""

    name: str = "loss"
    higher_is_better: bool = False

    def prefers(self, scores: Mapping[str, float | None], others: Mapping[str, float | None]) -> bool:
        """Says whether `scores` are better than `others`. One that is missing or not finite is the worst."""
        return self._as_error(scores.get(self.name)) < self._as_error(others.get(self.name))

    def _as_error(self, value: float | None) -> float:
        if not is_finite(value):
            return math.inf
        return -value if self.higher_is_better else value


@dataclasses.dataclass(frozen=True)
class Baseline:
    """Describes a prediction that needs no model.

    Attributes:
        label: words that can stand before "gives 8.4", like "the training mean".
        colour: the colour of its line in a chart.
    """

    label: str
    colour: str = "#8a8f98"


@dataclasses.dataclass(frozen=True, kw_only=True)
class Scorecard:
    """All that a verdict or a table of scores needs to know of a task."""

    headline: str  # the metric by which the model is judged
    metrics: Mapping[str, Metric]
    baselines: Mapping[str, Baseline]
    fallback: str | None = None  # the metric to compare by where the baselines lack the headline
    remark: Callable[[Mapping[str, Any]], str] = lambda summary: ""  # gives a sentence that follows the verdict

    def comparable(self, scores: Mapping[str, Mapping[str, float | None]]) -> str:
        """Names the metric by which the model can be compared with a summary's "baselines"."""
        if self.fallback and scores and not any(self.headline in own for own in scores.values()):
            return self.fallback
        return self.headline

    def baseline(self, name: str) -> Baseline:
        """Returns a baseline's description. One that has none goes by its name."""
        return self.baselines.get(name, Baseline(name))

    def best_baseline(self, scores: Mapping[str, Mapping[str, float | None]]) -> str | None:
        """Names the baseline with the best headline metric among a summary's "baselines", if any has a finite one."""
        compared = self.comparable(scores)
        metric = self.metrics[compared]
        headlines = {name: own.get(compared) for name, own in scores.items()}
        errors = {name: metric.as_error(score) for name, score in headlines.items() if is_finite(score)}
        return min(errors, key=errors.__getitem__, default=None)
