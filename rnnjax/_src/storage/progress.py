"""Tracks a model's step, recent losses and best validation on the host."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from jaxtyping import Float

from rnnjax._src.base.errors import TrainingError
from rnnjax._src.base.files import with_nulls
from rnnjax._src.storage.history import Record
from rnnjax._src.tasks.scorecard import Monitor
from rnnjax._src.tasks.task import Metrics, mean

RECENT = 100  # the most updates over which the training loss is averaged

# The columns of an update's figures. The gradient's norm is there only in a run that logs it.
_SUMMED_LOSS = 0
_WEIGHT = 1
_GRAD_NORM = 2
_LARGEST = float(np.finfo(np.float32).max)


class TrialFailure(TrainingError):
    """One model cannot go on, while the others of its group can. `reason` says why in one line."""

    reason: str


class Diverged(TrialFailure):
    """A loss or a weight has become NaN or infinite. `what` names it with its verb, like "the loss is"."""

    def __init__(self, what: str, step: int) -> None:
        fault = f"{what} not finite (NaN or infinite) at step {step:,}"
        self.reason = f"diverged: {fault}"
        super().__init__(f"{fault}. Start a new run with a lower optimizer.lr, or with optimizer.clip_norm.")


@dataclasses.dataclass
class Progress:
    """What the host knows of a run. It is saved in each checkpoint, so a resumed run decides as an unbroken one does.

    Attributes:
        step: the number of updates done.
        recent: the figures of the last `RECENT` updates, as `StepFigures` orders them.
        best_step: the step of the best regular validation.
        best: the metrics of that validation.
        stale: the regular validations since the best, for early stopping.
        closing: the validation of a last step that falls between two regular ones. It is kept apart so that it does
            not count once the run is made longer, as it would not have in a run that was longer from the start.
        monitor: the name of the score that chose `best`.
        higher_is_better: its direction.
        plateau_factor: what the `plateau` schedule has left of the learning rate.
        stopped: whether a callback has ended training.
    """

    step: int = 0
    recent: list[list[float]] = dataclasses.field(default_factory=list)
    best_step: int | None = None
    best: Metrics | None = None
    stale: int = 0
    closing: Metrics | None = None
    monitor: str = "loss"
    higher_is_better: bool = False
    plateau_factor: float = 1.0
    stopped: bool = False

    def advance(self, figures: Float[np.ndarray, "updates figures"]) -> None:
        """Takes the figures of some updates. If a loss is not finite, raises `Diverged` and stays where it was."""
        finite = np.isfinite(figures[:, _SUMMED_LOSS])
        if not finite.all():
            first_bad = int(np.argmin(finite))
            raise Diverged("the loss is", self.step + first_bad + 1)
        self.step += len(figures)
        # The gradient's norm may overflow while the loss is finite, and JSON can store no infinity.
        latest = np.nan_to_num(figures[-RECENT:], nan=_LARGEST, posinf=_LARGEST, neginf=-_LARGEST)
        if self.recent and len(self.recent[-1]) != figures.shape[1]:  # a resumed objective may have other entries
            self.recent = []
        self.recent = (self.recent + latest.tolist())[-RECENT:]
        self.closing = None

    @property
    def train_loss(self) -> float:
        """The mean loss of the latest updates."""
        sums = self._latest_figures().sum(0)
        return mean(sums[_SUMMED_LOSS], sums[_WEIGHT])

    def _latest_figures(self) -> Float[np.ndarray, "updates figures"]:
        """Returns the figures of the last tenth of the updates so far, and at most of the last `RECENT`."""
        updates = max(self.step // 10, 1)
        return np.array(self.recent[-updates:])

    def record(self, lr: float, val: Metrics | None, logged_names: Sequence[str] = ()) -> Record:
        """Returns this step's line of the history, with None for a score that is not finite.

        `logged_names` name the last columns of the figures. It raises `Diverged` if the validation loss is not finite.
        """
        if val and not math.isfinite(val["loss"]):
            raise Diverged("the validation loss is", self.step)
        record: Record = {"step": self.step, "train_loss": self.train_loss, "lr": lr}
        figures = self._latest_figures()
        first_logged = figures.shape[1] - len(logged_names)
        if first_logged > _GRAD_NORM:
            record["grad_norm"] = float(figures[:, _GRAD_NORM].mean())
        for column, name in enumerate(logged_names, first_logged):
            record[f"train_{name}"] = mean(figures[:, column].sum(), figures[:, _WEIGHT].sum())
        if val:
            record["val"] = with_nulls(val)
        return record

    def out_of_patience(self, patience: int | None) -> bool:
        """Says whether the run should stop early."""
        return patience is not None and self.stale >= patience

    def validated(self, metrics: Metrics, regular: bool, monitor: Monitor) -> bool:
        """Takes a validation, and says whether its weights are now the best. One that is not `regular` is `closing`."""
        self.monitor = monitor.name
        self.higher_is_better = monitor.higher_is_better
        if not regular:
            self.closing = metrics
            return False
        if self._beats_best(metrics):
            self.best = metrics
            self.best_step = self.step
            self.stale = 0
            return True
        self.stale += 1
        return False

    def _beats_best(self, metrics: Metrics) -> bool:
        return self.best is None or Monitor(self.monitor, self.higher_is_better).prefers(metrics, self.best)

    @property
    def last_is_best(self) -> bool:
        """Whether to predict with the latest weights, and not with those of the best regular validation."""
        if self.best is None:
            return True
        return self.closing is not None and self._beats_best(self.closing)

    def summary(self) -> dict[str, Any]:
        """Returns the entries of a run's summary that follow from its progress."""
        if self.last_is_best:
            return {"steps": self.step, "best_step": self.step, "train_loss": self.train_loss, "val": self.closing}
        return {"steps": self.step, "best_step": self.best_step, "train_loss": self.train_loss, "val": self.best}
