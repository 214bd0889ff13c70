"""What the host knows of a run. It is saved in each checkpoint, so a resumed run decides as an unbroken one does."""

import dataclasses
from typing import Any

import numpy as np

from rnnjax._src.tasks.task import Metrics, mean

RECENT = 100


@dataclasses.dataclass
class Progress:
    step: int = 0
    recent: list[list[float]] = dataclasses.field(default_factory=list)  # [summed loss, weight] of the last updates
    best_step: int | None = None
    best: Metrics | None = None
    stale: int = 0  # evaluations since the best
    # The validation of a last step that falls between two regular ones. It is kept apart so that it does not count
    # once the run is made longer, as it would not have in a run that was longer from the start.
    closing: Metrics | None = None

    def advance(self, losses: np.ndarray) -> None:
        self.step += len(losses)
        self.recent = (self.recent + losses[-RECENT:].tolist())[-RECENT:]
        self.closing = None

    @property
    def train_loss(self) -> float:
        """Over the last tenth of the updates so far, and at most the last RECENT."""
        total, weight = np.sum(self.recent[-max(self.step // 10, 1) :], axis=0)
        return mean(total, weight)

    def out_of_patience(self, patience: int | None) -> bool:
        return patience is not None and self.stale >= patience

    def validated(self, metrics: Metrics, regular: bool) -> bool:
        """Takes an evaluation, and says whether its weights are now the best."""
        if not regular:
            self.closing = metrics
            return False
        improved = self.best is None or metrics["loss"] < self.best["loss"]
        self.stale = 0 if improved else self.stale + 1
        if improved:
            self.best, self.best_step = metrics, self.step
        return improved

    @property
    def last_is_best(self) -> bool:
        return self.best is None or (self.closing is not None and self.closing["loss"] < self.best["loss"])

    def summary(self) -> dict[str, Any]:
        val, step = (self.closing, self.step) if self.last_is_best else (self.best, self.best_step)
        return {"steps": self.step, "best_step": step, "train_loss": self.train_loss, "val": val}
