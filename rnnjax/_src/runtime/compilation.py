"""Compiles programs in the background, and keeps the latest of them for later runs in this process."""

import collections
import concurrent.futures
import dataclasses
import threading
import time
from collections.abc import Callable, Hashable
from typing import Any, Generic, TypeVar

import jax
from jax.stages import Compiled, Lowered
from jaxtyping import PyTree

KEPT = 24  # values in each `LruCache`. A run has about four programs

Value = TypeVar("Value")
_ALL_CACHES: list["LruCache[Any]"] = []


class LruCache(Generic[Value]):
    """Keeps values for later runs in this process, and forgets those used longest ago. Threads may share it."""

    def __init__(self) -> None:
        _ALL_CACHES.append(self)
        self._values: collections.OrderedDict[Hashable, Value] = collections.OrderedDict()
        self._lock = threading.Lock()

    def get_or_make(self, identity: str | None, key: Hashable, make: Callable[[], Value]) -> Value:
        """Returns what was made for a model of that `ModelBundle.identity` and that key, or makes it.

        Nothing is kept for a model without an identity. JAX's settings are part of the key, as they shape a trace.
        """
        if identity is None:
            return make()
        key = (identity, key, repr(jax.config.values))
        with self._lock:
            if key in self._values:
                self._values.move_to_end(key)
                return self._values[key]
        value = make()
        with self._lock:
            self._values[key] = value
            while len(self._values) > KEPT:
                self._values.popitem(last=False)
        return value

    def discard(self, value: Value) -> None:
        """Forgets one value."""
        with self._lock:
            for key in [key for key, kept in self._values.items() if kept is value]:
                del self._values[key]

    def clear(self) -> None:
        """Forgets all values."""
        with self._lock:
            self._values.clear()


def forget_recent_runs() -> None:
    """Empties every `LruCache`, so that the next run traces its model anew. Tests need that around a patch."""
    for cache in _ALL_CACHES:
        cache.clear()


Compilation = concurrent.futures.Future[Compiled]
RECENT_COMPILATIONS: LruCache[Compilation] = LruCache()


def start_compiling(lowered: Lowered) -> Compilation:
    """Has XLA compile in a thread of its own, so that the next program can be traced meanwhile."""
    compilation: Compilation = concurrent.futures.Future()

    def work() -> None:
        try:
            compilation.set_result(lowered.compile())
        except Exception as error:  # it is raised where the program is first used
            compilation.set_exception(error)

    threading.Thread(target=work, name="rnnjax-compile").start()
    return compilation


@dataclasses.dataclass
class StartedCompilations:
    """All that one model has started to compile under any of its plans, and the seconds spent on tracing and waiting.

    It forgets nothing, and lasts only as long as the model's `Programs` do.
    """

    by_key: dict[Hashable, Compilation] = dataclasses.field(default_factory=dict)
    seconds: float = 0.0


class Program:
    """A program that XLA may still be compiling. Its first use waits for that."""

    def __init__(self, compilation: Compilation, started: StartedCompilations) -> None:
        self._compilation = compilation
        self._started = started

    def wait(self) -> None:
        """Waits until XLA is done, and counts that time as compiling."""
        if not self._compilation.done():
            began = time.perf_counter()
            concurrent.futures.wait([self._compilation])
            self._started.seconds += time.perf_counter() - began

    @property
    def compiled(self) -> Compiled:
        """The compiled program. If compiling has failed, this raises its error, and a later run tries again."""
        self.wait()
        if self._compilation.exception() is not None:
            RECENT_COMPILATIONS.discard(self._compilation)
        return self._compilation.result()

    def __call__(self, *arguments: PyTree) -> PyTree:
        return self.compiled(*arguments)
