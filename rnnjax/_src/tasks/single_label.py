"""Classification with one class for a sequence, or for each of its steps, by cross-entropy."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from rnnjax._src.base.errors import ConfigError
from rnnjax._src.base.wording import list_some
from rnnjax._src.data.batching.examples import Batch
from rnnjax._src.data.labels import UNSEEN
from rnnjax._src.data.schema import Label, Schema
from rnnjax._src.nn.model import HeadSpec
from rnnjax._src.tasks.class_scores import Counts, Ranking, scores_table
from rnnjax._src.tasks.classifier_keys import ClassifierKeys
from rnnjax._src.tasks.logits import constant_logits, decode_logits
from rnnjax._src.tasks.losses import weighted_sum
from rnnjax._src.tasks.report_section import Block, Comparison, Heading, Line, LineChart, Paragraph, Table, TrainedRun
from rnnjax._src.tasks.scorecard import Baseline, Scorecard
from rnnjax._src.tasks.task import AnyArray, Metrics, Outcome, Output, Task, mean, tally

SHOWN_CLASSES = 30  # in a report


class Classification(Task[ClassifierKeys]):
    """Puts out a logit for each class.

    With imbalanced classes, class weights or a threshold it is judged by its mean recall, which a constant answer
    cannot win.
    """

    adds_up_over_time = True
    distribution = "probabilities"

    def __init__(self, spec: ClassifierKeys, schema: Schema, head_spec: HeadSpec) -> None:
        super().__init__(spec, schema, head_spec)
        self.classes = schema.classes or []
        self._loss = spec.loss_function()
        self._weights = spec.weights(schema)
        counts = np.array(schema.class_counts)
        self._is_imbalanced = bool(2 * counts.max() >= counts.sum() and counts.max() >= 2 * counts.min())
        self._positive = int(counts.argmin()) if self._is_imbalanced else 1  # of two classes
        self.reads_whole_splits = len(self.classes) == 2
        if spec.threshold != 0.5 and len(self.classes) != 2:
            raise ConfigError(
                f"task.threshold: it separates two classes, but there are {len(self.classes)}. Remove it."
            )

    def loss(self, output: Output, batch: Batch) -> tuple[Array, Array]:
        y, mask = self.scored(batch)
        y = y[..., 0]
        mask = mask[..., 0] & (y != UNSEEN)  # its loss would be infinite; the accuracy still counts it as wrong
        labels = jnp.where(mask, y, 0).astype(jnp.int32)
        weights = None if batch.weights is None else batch.weights[..., 0]
        if self._weights is not None:
            class_weights = jnp.asarray(self._weights)[labels]
            weights = class_weights if weights is None else weights * class_weights
        return weighted_sum(self._loss(output, labels), mask, weights)

    def _at_threshold(self, logits: AnyArray) -> AnyArray:
        """Shifts the logits so that the largest is that of the class to predict."""
        if self.spec.threshold == 0.5:
            return logits
        return logits - (self.spec.threshold_logit * (np.arange(2) == self._positive)).astype(np.float32)

    def chosen(self, output: Output, batch: Batch) -> Int[Array, "batch steps"]:
        """Returns the class that is predicted for each target."""
        return self._at_threshold(output).argmax(-1)

    def sums(self, output: Output, batch: Batch) -> dict[str, Array]:
        chosen = self.chosen(output, batch)
        return super().sums(output, batch) | self.label_sums(chosen, batch) | self._tally(chosen, batch)

    def _tally(self, chosen: Int[Array, "batch steps"], batch: Batch) -> dict[str, Array]:
        y, mask = self.scored(batch)
        is_right = mask & (chosen[..., None] == y)
        if self.headline() == "mean_recall":
            is_true = mask & (y == jnp.arange(len(self.classes)))
            return tally("mean_recall", (is_true & is_right).sum(1), is_true.sum(1))
        return tally("accuracy", is_right.sum((1, 2)), mask.sum((1, 2)))

    def label_sums(self, chosen: Int[Array, "batch steps"], batch: Batch) -> dict[str, Array]:
        """Counts the right and the wrong predictions of each class."""
        y, mask = self.scored(batch)
        classes = jnp.arange(len(self.classes))
        is_true = mask & (y == classes)
        is_predicted = mask & (chosen[..., None] == classes)
        by_class = {"correct": is_true & is_predicted, "predicted": is_predicted, "by_class": is_true}
        return {name: cases.sum((0, 1)) for name, cases in by_class.items()} | {"labels": mask.sum()}

    def metrics(self, sums: Mapping[str, np.ndarray]) -> Metrics:
        counts = _counts_of(sums)
        recalls = counts.recall()[counts.true > 0]
        return super().metrics(sums) | {
            "accuracy": mean(counts.correct.sum(), sums["labels"]),
            "mean_recall": mean(recalls.sum(), len(recalls)),
            "macro_precision": counts.macro(counts.precision()),
            "macro_f1": counts.macro(counts.f1()),
        }

    def _log_odds(self, output: np.ndarray, outcome: Outcome | Comparison) -> tuple[np.ndarray, np.ndarray]:
        """Returns for each target that counts the log-odds of the positive class, and whether it is of that class."""
        counted = outcome.mask[..., 0]
        logits = output[counted].astype(np.float64)
        return logits[:, self._positive] - logits[:, 1 - self._positive], outcome.y[counted][:, 0] == self._positive

    def split_metrics(self, output: np.ndarray, outcome: Outcome) -> Metrics:
        ranking = Ranking(*self._log_odds(output, outcome))
        if not ranking.has_both_classes:
            return {"roc_auc": math.nan, "average_precision": math.nan}
        return {"roc_auc": ranking.roc_auc(), "average_precision": ranking.average_precision()}

    def breakdown(self, sums: Mapping[str, np.ndarray], outcomes: Mapping[str, Outcome]) -> dict[str, object]:
        entries: dict[str, object] = {"classes": _counts_of(sums).by_class([*self.classes, "(unseen)"])}
        if "val" not in outcomes:
            return entries
        on_validation = Ranking(*self._log_odds(outcomes["val"].output, outcomes["val"]))
        if not on_validation.has_both_classes:
            return entries
        cut = on_validation.best_cut()
        last = outcomes.get("test", outcomes["val"])
        log_odds, is_positive = self._log_odds(last.output, last)
        counts = Counts((is_positive & (log_odds > cut)).sum(), (log_odds > cut).sum(), is_positive.sum())
        entries["threshold"] = {
            "class": self.classes[self._positive],
            "probability": float(np.exp(-np.logaddexp(0, -cut))),
            "precision": float(counts.precision()),
            "recall": float(counts.recall()),
            "f1": float(counts.f1()),
        }
        return entries

    def units(self, metric: str) -> dict[str, object]:
        units = super().units(metric) | {"classes": self.schema.classes}
        if metric == "loss":
            units["class weights"] = self.spec.class_weights
            units["label smoothing"] = self.spec.label_smoothing
        return units

    def headline(self) -> str:
        favours_a_class = self._weights is not None or self.spec.threshold != 0.5
        return "mean_recall" if self._is_imbalanced or favours_a_class else "accuracy"

    def scorecard(self) -> Scorecard:
        return dataclasses.replace(super().scorecard(), remark=self._remark)

    def _remark(self, summary: Mapping[str, Any]) -> str:
        on_threshold = _threshold_remark(summary) if self._is_imbalanced else ""
        return f"{self._absent_classes(summary)} {on_threshold}".strip()

    def _absent_classes(self, summary: Mapping[str, Any]) -> str:
        """Says which classes of training the scored split lacks, and what that does to the baseline."""
        counts = {name: scores["count"] for name, scores in summary.get("classes", {}).items()}
        absent = [label for label in self.classes if not counts.get(str(label))]
        if not absent or not counts:
            return ""
        split = "test" if summary["test"] else "validation"
        remark = (
            f"The {split} split lacks {len(absent):,} of the {len(self.classes):,} classes of "
            f"training, so it says nothing of {list_some(absent)}."
        )
        if self.classes[int(np.argmax(self.schema.class_counts or 0))] in absent:
            commonest_share = max(counts.values()) / sum(counts.values())
            remark += (
                " That includes the baseline's answer, so the baseline is no test of the model: always giving the "
                f"split's own commonest class would be right {commonest_share:.1%} of the time."
            )
        if self.schema.columns:
            remark += " To hold out whole subjects, name their column in data.group."
        return remark

    def baselines(self, batch: Batch) -> dict[str, Output]:
        return {"majority": constant_logits(np.log(np.array(self.schema.class_counts)), batch)}

    def decode_numbers(self, output: AnyArray, distribution: bool) -> AnyArray:
        return decode_logits(output if distribution else self._at_threshold(output), distribution)

    def columns(self, distribution: bool) -> list[str]:
        if distribution:
            return [f"p({label})" for label in self.classes]
        return self.schema.targets

    def report_section(self, run: TrainedRun) -> list[Block]:
        compared = run.compare()
        if compared is None:
            return []
        truth = compared.y[compared.mask].astype(int)
        predicted = self.decode_numbers(compared.output, False)[compared.mask]
        blocks: list[Block] = []
        if run.summary.get("classes"):
            blocks += [Heading("Scores by class"), scores_table("class", run.summary["classes"], SHOWN_CLASSES)]
        blocks += [
            Heading("Confusion matrix"),
            Paragraph("A row is a true class, and a column a predicted one. The shade is a cell's share of its row."),
            confusion_matrix(truth, predicted, self.classes),
        ]
        if self.reads_whole_splits:
            blocks += self._roc_section(run, compared)
        return [*blocks, *compared.footnote()]

    def _roc_section(self, run: TrainedRun, compared: Comparison) -> list[Block]:
        ranking = Ranking(*self._log_odds(compared.output, compared))
        if not ranking.has_both_classes:
            return []
        false_rates, true_rates = ranking.roc_curve()
        lines = [
            Line(label="model", x=false_rates, y=true_rates),
            Line(label="chance", x=np.array([0, 1]), y=np.array([0.0, 1.0]), colour=Baseline.colour, width=0.8),
        ]
        chart = LineChart(
            description="ROC curve", lines=lines, x_label="false positive rate", y_label="true positive rate"
        )
        caption = f"The positive class is {self.classes[self._positive]!r}. {_threshold_remark(run.summary)}"
        return [Heading("ROC curve"), Paragraph(caption.rstrip()), chart]


def _counts_of(sums: Mapping[str, np.ndarray]) -> Counts:
    """Returns the counts of each class, and last those of all classes together that training did not have."""
    unseen = max(float(sums["labels"] - sums["by_class"].sum()), 0)
    return Counts(
        correct=np.append(sums["correct"], 0),
        predicted=np.append(sums["predicted"], 0),
        true=np.append(sums["by_class"], unseen),
    )


def _threshold_remark(summary: Mapping[str, Any]) -> str:
    """Says what the threshold that was chosen on validation data gives, if there is one."""
    found = summary.get("threshold")
    if not found:
        return ""
    return (
        f"With task.threshold: {found['probability']:.4g}, which has the best F1 on validation data, "
        f"{found['class']!r} gets a recall of {found['recall']:.1%} at a precision of {found['precision']:.1%}."
    )


def confusion_matrix(
    truth: Int[np.ndarray, " targets"], predicted: Int[np.ndarray, " targets"], classes: Sequence[Label]
) -> Table:
    """Counts each pair of a true and a predicted class. Rare classes share one row and one column.

    Classes are given by their places. A true class that training did not see is negative.
    """
    counts = np.bincount(truth[truth >= 0], minlength=len(classes))
    common = np.sort(np.argsort(-counts, kind="stable")[:SHOWN_CLASSES])
    # The space keeps a class apart from our own headings, whatever it is called.
    groups = {f"{classes[place]} ": [place] for place in common}
    columns = {name: np.isin(predicted, places) for name, places in groups.items()}
    groups["(others)"] = np.setdiff1d(np.arange(-1, len(classes)), common).tolist()
    if len(common) < len(classes):
        columns["(others)"] = np.isin(predicted, groups["(others)"])

    rows = []
    for name, places in groups.items():
        in_row = np.isin(truth, places)
        if in_row.any():
            cells = {heading: int(in_column[in_row].sum()) for heading, in_column in columns.items()}
            rows.append({"true class": name, **cells})
    return Table(rows, shaded=True)
