"""What every run notices about its own speed."""

import contextlib
import statistics
import time
from collections.abc import Iterator, Sequence

import jax

from rnnjax._src.base.log import note
from rnnjax._src.runtime import nvml
from rnnjax._src.training.loop import Callback, Loop

STARVED_SHARE = 0.2
SETTLED_S = 1.0  # of training; before that, the wait for the first block weighs too much
SAMPLE_EVERY_S = 1.0
_COMPILE_EVENT = "/jax/core/compile/backend_compile_duration"


class SpeedMonitor(Callback):
    """Measures how well the devices are used, and warns of a slow input and of code that compiles again and again.

    Args:
        update_flops: the arithmetic of one update.
        peak_flops: the most FLOP/s that the run's devices can do together.
        devices: those of this process, for the GPU's utilisation.
    """

    def __init__(self, *, update_flops: float, peak_flops: float, devices: Sequence[jax.Device]) -> None:
        self._update_flops = update_flops
        self._peak_flops = peak_flops
        self._devices = devices
        self._utilisations: list[float] = []
        self._sample_at = time.monotonic() + SAMPLE_EVERY_S
        self._compiled: set[str] = set()
        self._warned: set[str] = set()

    def figures(self, loop: Loop) -> dict[str, float]:
        """Returns shares of the time spent training so far, by their names in the summary and in TensorBoard."""
        train_s = loop.seconds["train"] or 1
        updates = loop.trials[0].step - loop.start
        figures = {
            "input_wait_share": loop.seconds["input_wait"] / train_s,
            "ceiling_share": self._update_flops * updates / train_s / self._peak_flops,
        }
        if self._utilisations:
            figures["gpu_utilisation"] = statistics.fmean(self._utilisations)
        return figures

    @contextlib.contextmanager
    def attached(self, loop: Loop) -> Iterator[None]:
        if loop.programs.plan.processes > 1:  # their exchanges compile once for each size of message
            yield
            return

        def listener(event: str, duration_secs: float, **details: str | int) -> None:
            # During a validation, a callback that predicts or samples compiles programs of its own.
            if event == _COMPILE_EVENT and not loop.evaluating:
                self._note_second_compilation(str(details.get("fun_name")), duration_secs)

        jax.monitoring.register_event_duration_secs_listener(listener)
        try:
            yield
        finally:
            jax.monitoring.unregister_event_duration_listener(listener)

    def after_dispatch(self, loop: Loop) -> None:
        now = time.monotonic()
        if now > self._sample_at:
            self._sample_at = now + SAMPLE_EVERY_S
            utilisation = nvml.utilisation(self._devices)
            if utilisation is not None:
                self._utilisations.append(utilisation)

        if loop.seconds["train"] > SETTLED_S:
            waiting = loop.seconds["input_wait"] / loop.seconds["train"]
            if waiting > STARVED_SHARE:
                self._warn_once(
                    "input", f"training waits for its input {waiting:.0%} of the time. `rnnjax doctor` says why."
                )

    def _note_second_compilation(self, name: str, duration_secs: float) -> None:
        """Warns of a function that is compiled again. Ours are compiled once, but a user's data source may not be."""
        if name in self._compiled:
            self._warn_once(
                "compile",
                f"{name} was compiled again during training ({duration_secs:.2g} s). "
                "Give it arrays of one shape, or use NumPy there.",
            )
        self._compiled.add(name)

    def _warn_once(self, subject: str, message: str) -> None:
        if subject not in self._warned:
            self._warned.add(subject)
            note(message)
