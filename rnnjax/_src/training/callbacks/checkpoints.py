"""When to save, which is one rule for runs and sweeps, and saving a run to its directory."""

import contextlib
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from rnnjax._src.runtime import distributed
from rnnjax._src.runtime.state import HostState
from rnnjax._src.training.loop import Callback, Loop
from rnnjax._src.training.trial_state import TrialState, require_finite

if TYPE_CHECKING:
    from rnnjax._src.storage.checkpoints import CheckpointWriter

CHECKPOINT_EVERY_S = 60.0
CHECKPOINT_SHARE = 0.05


class SaveTimer:
    """Says when to save by the clock: every `interval_s`, or less often if that would take over `share` of the time."""

    def __init__(self, interval_s: float, share: float) -> None:
        self._interval_s = interval_s
        self._share = share
        self._save_at = time.monotonic() + interval_s

    @property
    def due(self) -> bool:
        """Whether it is time to save."""
        return time.monotonic() > self._save_at

    @contextlib.contextmanager
    def saving(self) -> Iterator[None]:
        """Measures a save, and sets the time of the next one."""
        began = time.monotonic()
        yield
        self._save_at = began + max(self._interval_s, (time.monotonic() - began) / self._share)


class Checkpoints(Callback):
    """Saves the trials every `train.checkpoint_every` steps, or else by the timer. A subclass says where to."""

    def __init__(self, timer: SaveTimer) -> None:
        self._timer = timer

    def write(self, loop: Loop, states: dict[TrialState, HostState]) -> None:
        """Stores a checkpoint of each of these trials. The arrays may change once it returns."""
        raise NotImplementedError

    def borders(self, loop: Loop) -> Iterable[int]:
        every = loop.job.checkpoint_every
        return loop.multiples_of(every) if every else ()

    def after_dispatch(self, loop: Loop) -> None:
        every = loop.job.checkpoint_every
        due = loop.step % every == 0 if every else bool(distributed.largest(self._timer.due))
        if due:
            self.save(loop)

    def save(self, loop: Loop) -> None:
        """Saves the trials that have trained since their last checkpoint. One that has diverged fails instead."""
        unsaved = {place: trial for place, trial in loop.live_trials().items() if trial.step > trial.saved_step}
        if not unsaved:
            return
        with loop.timed("checkpoint"), self._timer.saving():
            host_states = loop.host_states()
            sound = {}
            for place, trial in unsaved.items():
                with trial.failing_alone():
                    require_finite(trial.step, host_states[place].params, host_states[place].optimizer)
                    sound[trial] = host_states[place]
                    trial.saved_step = trial.step
            self.write(loop, sound)


class RunCheckpoints(Checkpoints):
    """Saves a run through orbax, also when the loop ends. Every process collects the state, and the leader writes."""

    def __init__(self, folder: Path) -> None:
        super().__init__(SaveTimer(CHECKPOINT_EVERY_S, CHECKPOINT_SHARE))
        self._folder = folder
        self._writer: CheckpointWriter | None = None

    def attached(self, loop: Loop) -> contextlib.AbstractContextManager[object]:
        if not distributed.leads():
            return contextlib.nullcontext()
        from rnnjax._src.storage.checkpoints import CheckpointWriter  # orbax is slow to import

        self._writer = CheckpointWriter(self._folder, loop.start)
        return self._writer

    def after_dispatch(self, loop: Loop) -> None:
        if self._writer:
            with loop.timed("checkpoint"):
                self._writer.check()  # files are written in the background, where a full disk would go unnoticed
        super().after_dispatch(loop)

    def after_training(self, loop: Loop) -> None:
        self.save(loop)

    def write(self, loop: Loop, states: dict[TrialState, HostState]) -> None:
        if self._writer:
            for trial, state in states.items():
                self._writer.save(trial.snapshot(state))
