"""A JAX profiler trace of the run itself."""

import contextlib
from collections.abc import Iterable, Iterator
from pathlib import Path

import jax

from rnnjax._src.base.files import plain_alias
from rnnjax._src.base.log import say
from rnnjax._src.training.loop import Callback, Loop

PROFILE_BORDERS = (2, 4, 6, 8)  # steps after the start; the first dispatch is left out of the trace


class Profile(Callback):
    """Traces a few short dispatches near the start. With no folder, it only cuts the dispatches as the leader does."""

    def __init__(self, folder: Path | None) -> None:
        self._folder = folder
        self._tracing = False
        self._aliases = contextlib.ExitStack()

    def borders(self, loop: Loop) -> Iterable[int]:
        return [loop.start + offset for offset in PROFILE_BORDERS if loop.start + offset < loop.until]

    @contextlib.contextmanager
    def attached(self, loop: Loop) -> Iterator[None]:
        if not self.borders(loop):  # the run is too short to leave its first dispatch out
            self._start_trace()
        try:
            yield
        finally:
            with self._aliases:
                self._stop_trace()

    def after_dispatch(self, loop: Loop) -> None:
        trained = loop.step - loop.start
        if self._tracing and trained >= PROFILE_BORDERS[-1]:
            loop.wait()
            self._stop_trace()
        elif self._folder and not self._tracing and trained >= PROFILE_BORDERS[0]:
            loop.wait()
            self._start_trace()

    def _start_trace(self) -> None:
        if self._folder:
            options = jax.profiler.ProfileOptions()
            options.python_tracer_level = 0
            self._folder.mkdir(exist_ok=True)
            alias = self._aliases.enter_context(plain_alias(self._folder))  # the profiler needs a path in UTF-8
            jax.profiler.start_trace(alias, create_perfetto_trace=True, profiler_options=options)
            self._tracing = True

    def _stop_trace(self) -> None:
        if self._tracing:
            jax.profiler.stop_trace()
            say(f"a profile is in {self._folder}. Open it with xprof, or its perfetto_trace.json.gz with Perfetto.")
            self._folder = None  # so that no second trace starts
            self._tracing = False
