"""A worker claims one cohort of trials after another, until the study has none left."""

import contextlib
import threading
from collections.abc import Callable, Iterator

from rnnjax._src.base.arithmetic import ceil_div
from rnnjax._src.base.errors import ConfigError
from rnnjax._src.base.hardware import free_host_bytes
from rnnjax._src.base.log import held_notes
from rnnjax._src.runtime.devices import find_devices
from rnnjax._src.runtime.jax_scope import jax_scope
from rnnjax._src.sweep.clock import Clock
from rnnjax._src.sweep.cohort import CohortTrainer, Stopped, WorkerConfig
from rnnjax._src.sweep.compiled_groups import likely_width
from rnnjax._src.sweep.storage import Store
from rnnjax._src.sweep.study import SILENT_SECONDS, Claim, Ending, Study
from rnnjax._src.sweep.trial import Trial
from rnnjax._src.training.callbacks.signals import StopRequest

COHORT_SECONDS = 30
MAX_COHORT = 2048
BYTES_PER_PARAMETER = 16  # of a parked model: its weights, its best weights and two moments, in float32


def open_study(config: WorkerConfig) -> Study:
    """Opens the sweep's study, in its database or in the journal of its folder."""
    spec = config.space.spec
    return Study(spec, Store(spec.storage, config.journal), config.study_name, config.space.sign)


class Worker:
    """Does a sweep's training, in a process of its own or in the sweep's.

    Args:
        config: the sweep.
        study: where it claims trials and tells their results.
        stop: on a signal, it saves its trials and returns.
        on_dispatch: is called between dispatches.
    """

    def __init__(
        self, config: WorkerConfig, study: Study, stop: StopRequest, on_dispatch: Callable[[], None] = lambda: None
    ) -> None:
        self._config = config
        self._study = study
        self._stop = stop
        self._clock = Clock()
        self._trainer = CohortTrainer(config, study, self._clock, stop, on_dispatch)
        self._trial_seconds = config.space.trial_seconds * self._trainer.share_trained  # a guess, until measured

    def run(self) -> None:
        """Works until no trial is left to claim, or until a signal."""
        with self._trainer.trackers, jax_scope(), held_notes(), self._signed_in(), contextlib.suppress(Stopped):
            while self._stop.signal is None:
                claims = self._study.claim(self._cohort_size())
                if not claims:
                    return
                trained_before = self._clock.seconds["train"]
                self._trainer.train(self._trials_of(claims))
                if not claims[0].reclaimed:  # those had a part of their work behind them
                    self._trial_seconds = max(self._clock.seconds["train"] - trained_before, 1e-3) / len(claims)

    def _trials_of(self, claims: list[Claim]) -> list[Trial]:
        """Builds each claim's config. One that is invalid, inside a range whose ends are valid, fails at once."""
        trials = []
        for claim in claims:
            try:
                trials.append(Trial(claim, self._config.space.config(claim.params)))
            except ConfigError as error:
                self._study.tell([Ending(claim, "failed", {"value": None, "reason": str(error)})])
        return trials

    @contextlib.contextmanager
    def _signed_in(self) -> Iterator[None]:
        """Tells the study that this worker lives, again and again where other machines cannot see its process."""
        left = threading.Event()

        def beat() -> None:
            # Never beside a journal, whose two locks this thread would take in the other order.
            while self._study.spec.storage and not left.wait(SILENT_SECONDS / 6):
                with contextlib.suppress(Exception):  # the main thread reports a storage that stays away
                    self._study.sign_in(self._clock.account())

        self._study.sign_in({})
        heartbeat = threading.Thread(target=beat, name="rnnjax-heartbeat", daemon=True)
        heartbeat.start()
        try:
            yield
        finally:
            left.set()
            heartbeat.join()
            self._study.sign_in(self._clock.account(), ended=True)

    def _cohort_size(self) -> int:
        """Returns enough to fill groups and to compare, but not so many that others go idle or the host fills up."""
        spec = self._study.spec
        space = self._config.space
        workers = self._config.workers
        shares = spec.shares()

        platform = find_devices(space.execution.device)[0].platform
        width = spec.group_size or likely_width(space.largest, platform, space.batch)
        to_fill_groups = ceil_div(width, spec.seeds)
        if width > 1:
            to_fill_groups *= space.shapes
        if len(shares) > 1:  # so that the survivors of the first rung fill them too
            to_fill_groups *= spec.reduction
        to_compare = 2 * round(1 / shares[0]) - 1
        wanted = max(to_fill_groups, to_compare, int(COHORT_SECONDS / self._trial_seconds))

        # With a database, the number of machines is not known.
        fair_share = ceil_div(spec.count, 4 * workers if spec.storage else workers)
        if spec.sampler == "tpe":  # it learns only from trials that have ended
            fair_share = ceil_div(fair_share, 6)

        room = free_host_bytes() // (4 * workers)
        fitting = room // (spec.seeds * BYTES_PER_PARAMETER * max(space.largest.parameters, 1))
        return max(min(wanted, fair_share, fitting, MAX_COHORT), 1)
