"""Precision, recall, F1 and the scores of a ranking, on the host. They are defined as scikit-learn defines them."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from rnnjax._src.tasks.report_section import Table


def _shares(part: np.ndarray, whole: np.ndarray) -> np.ndarray:
    """Divides counts. A share of nothing is 0."""
    return part / np.maximum(whole, 1)


class Counts(NamedTuple):
    """For each class, how often it was predicted rightly, predicted at all, and true."""

    correct: np.ndarray
    predicted: np.ndarray
    true: np.ndarray

    def precision(self) -> np.ndarray:
        return _shares(self.correct, self.predicted)

    def recall(self) -> np.ndarray:
        return _shares(self.correct, self.true)

    def f1(self) -> np.ndarray:
        return _shares(2 * self.correct, self.predicted + self.true)

    def pooled(self) -> "Counts":
        """Adds up all classes, for a micro average."""
        return Counts(*(np.sum(counts) for counts in self))

    def macro(self, scores: np.ndarray) -> float:
        """Averages over the classes that are true or predicted at least once."""
        occurs = self.predicted + self.true > 0
        return float(scores[occurs].mean()) if occurs.any() else 0.0

    def by_class(self, names: Sequence[object]) -> dict[str, dict[str, float]]:
        """Returns the scores and the number of true cases of each class that occurs, for a summary."""
        rows = zip(names, self.precision(), self.recall(), self.f1(), self.true, self.predicted, strict=True)
        return {
            str(name): {"precision": float(precision), "recall": float(recall), "f1": float(f1), "count": int(true)}
            for name, precision, recall, f1, true, predicted in rows
            if true or predicted
        }


def scores_table(heading: str, by_class: dict[str, dict[str, float]], most: int) -> Table:
    """Shows what `Counts.by_class` gave, for the `most` commonest classes."""
    commonest = sorted(by_class, key=lambda name: -by_class[name]["count"])[:most]
    rows = []
    for name, scores in by_class.items():
        if name in commonest:
            shares = {score: f"{value:.1%}" for score, value in scores.items() if score != "count"}
            rows.append({heading: name, **shares, "count": f"{scores['count']:,}"})
    return Table(rows)


class Ranking:
    """Cases in falling order of their score, with the true and false positives above each distinct score."""

    def __init__(self, scores: Float[np.ndarray, " cases"], is_positive: Bool[np.ndarray, " cases"]) -> None:
        order = np.argsort(-scores, kind="stable")
        last_of_each = np.flatnonzero(np.r_[np.diff(scores[order]) != 0, True][: len(order)])
        self.scores = scores[order][last_of_each]
        self.true_positives = np.cumsum(is_positive[order])[last_of_each]
        self.false_positives = last_of_each + 1 - self.true_positives
        self._positives = int(is_positive.sum())
        self._negatives = len(order) - self._positives

    @property
    def has_both_classes(self) -> bool:
        """Whether its scores are defined."""
        return bool(self._positives and self._negatives) and bool(np.isfinite(self.scores).all())

    def roc_curve(self) -> tuple[np.ndarray, np.ndarray]:
        """Returns the false and the true positive rates, from (0, 0) to (1, 1)."""
        return np.r_[0, self.false_positives] / self._negatives, np.r_[0, self.true_positives] / self._positives

    def roc_auc(self) -> float:
        false_rates, true_rates = self.roc_curve()
        return float(np.trapezoid(true_rates, false_rates))

    def average_precision(self) -> float:
        precision = self.true_positives / (self.true_positives + self.false_positives)
        return float(np.diff(self.true_positives, prepend=0) @ precision / self._positives)

    def best_cut(self) -> float:
        """Returns the score above which calling cases positive gives the best F1. It lies midway between two cases."""
        f1 = 2 * self.true_positives / (self.true_positives + self.false_positives + self._positives)
        best = int(np.argmax(f1))
        next_lower = self.scores[best + 1] if best + 1 < len(self.scores) else self.scores[best] - 1
        return float((self.scores[best] + next_lower) / 2)
