"""Describes what a checkpoint holds. It stands apart from `checkpoints.py`, whose orbax is slow to import."""

import dataclasses
from typing import Any

from rnnjax._src.engine.averaging import with_averages
from rnnjax._src.runtime.state import Arrays
from rnnjax._src.storage.progress import Progress

GROUPS = ("params", "optimizer", "best", "carry")  # the keys of `Snapshot.groups`


@dataclasses.dataclass(frozen=True)
class Snapshot:
    """All that a checkpoint holds of one model, on the host and in a form that does not depend on the plan.

    The best weights so far lie beside the latest state, so any single snapshot is enough to resume or to predict.

    Attributes:
        step: the number of updates done.
        groups: the arrays by group, and then by name. "params" has the latest weights, "optimizer" their optimizer
            state, "best" the weights of the best validation, and "carry" the recurrent state between batches. The
            last two may be empty.
        progress: the fields of the model's `Progress`.
    """

    step: int
    groups: dict[str, Arrays]
    progress: dict[str, Any]

    @property
    def chosen(self) -> Arrays:
        """The weights that the run predicts with: those of the best validation, or else the latest, as averaged."""
        if Progress(**self.progress).last_is_best:
            return with_averages(self.groups["params"], self.groups["optimizer"])
        return self.groups["best"]
