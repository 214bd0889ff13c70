"""What the host keeps of one model in training: a run's only one, or one of a sweep's."""

import contextlib
import copy
import dataclasses
from collections.abc import Iterator, Sequence

import numpy as np
from jaxtyping import Float

from rnnjax._src.base.host_arrays import blocks
from rnnjax._src.engine.schedules import PLATEAU_FACTOR
from rnnjax._src.engine.step import Hyper
from rnnjax._src.runtime.job import Job
from rnnjax._src.runtime.plan import Plan
from rnnjax._src.runtime.state import Arrays, HostState
from rnnjax._src.storage.history import Record
from rnnjax._src.storage.progress import Diverged, Progress, TrialFailure
from rnnjax._src.storage.snapshot import Snapshot


def require_finite(step: int, *groups: Arrays) -> None:
    """Raises `Diverged` if any of these arrays has a NaN or an infinity.

    A loss is computed before its update, so a finite one does not vouch for the state after it.
    """
    for group in groups:
        for array in group.values():
            if not all(np.isfinite(block).all() for block in blocks(array)):
                raise Diverged("the weights or their optimizer state are", step)


@dataclasses.dataclass(eq=False)
class TrialState:
    """One model's progress, history and best weights.

    Attributes:
        hyper: the seed, learning rate and other traced values that set it apart from the rest of its group.
        progress: its step, recent losses and best validation.
        records: one for each validation so far.
        best: the weights of its best validation.
        parked: its state while no loop has it on the devices. None before its first step, too.
        saved_step: the step of its latest checkpoint, or 0.
        plan: that of the loop that trained it last.
        failure: why it cannot go on.
        seconds: its share of the time of the loops that have trained it, by the parts of `Loop.seconds`.
    """

    hyper: Hyper
    progress: Progress = dataclasses.field(default_factory=Progress)
    records: list[Record] = dataclasses.field(default_factory=list)
    best: Arrays = dataclasses.field(default_factory=dict)
    parked: HostState | None = None
    saved_step: int = 0
    plan: Plan | None = None
    failure: TrialFailure | None = None
    seconds: dict[str, float] = dataclasses.field(default_factory=dict)

    @classmethod
    def restored(cls, hyper: Hyper, snapshot: Snapshot, records: Sequence[Record]) -> "TrialState":
        """Returns the trial as of a checkpoint. Records past that are dropped, since they will be made again."""
        groups = snapshot.groups
        return cls(
            hyper=hyper,
            progress=Progress(**snapshot.progress),
            records=[record for record in records if record["step"] <= snapshot.step],
            best=groups["best"],
            parked=HostState(params=groups["params"], optimizer=groups["optimizer"], carry=groups["carry"]),
            saved_step=snapshot.step,
        )

    def copy(self) -> "TrialState":
        """Returns a copy that training leaves alone. It shares the arrays, which are replaced and never changed."""
        return dataclasses.replace(self, progress=copy.copy(self.progress), records=list(self.records))

    def rewind(self, earlier: "TrialState") -> None:
        """Goes back to a `copy` of itself."""
        vars(self).update(vars(earlier))

    def snapshot(self, state: HostState) -> Snapshot:
        """Returns what a checkpoint holds, given the trial's state at its present step."""
        groups = {"params": state.params, "optimizer": state.optimizer, "best": self.best, "carry": state.carry}
        return Snapshot(step=self.progress.step, groups=groups, progress=dataclasses.asdict(self.progress))

    @property
    def step(self) -> int:
        """The updates whose losses have reached the host."""
        return self.progress.step

    @property
    def present_hyper(self) -> Hyper:
        """Its traced values, with what the plateaus so far have left of the learning rate."""
        if PLATEAU_FACTOR not in self.hyper.optimizer:
            return self.hyper
        factor = np.float32(self.progress.plateau_factor)
        return self.hyper._replace(optimizer={**self.hyper.optimizer, PLATEAU_FACTOR: factor})

    def drop_rate_on_plateau(self) -> bool:
        """Lowers the learning rate if that is due under the `plateau` schedule, and says whether it was."""
        values = self.hyper.optimizer
        stale = self.progress.stale
        if PLATEAU_FACTOR not in values or stale == 0 or stale % int(values["decay_patience"]):
            return False
        self.progress.plateau_factor *= float(values["decay_factor"])
        return True

    def finished(self, job: Job) -> bool:
        """Says whether it has done all its steps, or has stopped early."""
        return self.step >= job.steps or self.progress.stopped or self.progress.out_of_patience(job.patience)

    def training(self, job: Job) -> bool:
        """Says whether it has more to do."""
        return self.failure is None and not self.finished(job)

    def advance(self, figures: Float[np.ndarray, "updates figures"]) -> None:
        """Takes the losses of a dispatch."""
        with self.failing_alone():
            self.progress.advance(figures)

    @contextlib.contextmanager
    def failing_alone(self) -> Iterator[None]:
        """Records a `TrialFailure` as this trial's, so that the rest of its group goes on."""
        try:
            yield
        except TrialFailure as error:
            self.failure = error.with_traceback(None)  # whose frames would keep the group's arrays alive
