"""Looks after the process that rnnjax is a guest in: its global settings under threads, and JAX after a fork."""

import contextlib
import functools
import os
import sys
import threading
import warnings
from collections.abc import Callable, Iterator

from rnnjax._src.base.errors import RunError

Setting = Callable[[], contextlib.AbstractContextManager[object]]


def shared_by_threads(setting: Setting) -> Setting:
    """Lets threads share a context that changes a global: the first in changes it, and the last out restores it.

    If each thread saved and restored the global, a later one would save, and in the end restore, the changed value.
    """
    lock = threading.Lock()
    entered = contextlib.ExitStack()
    users = 0

    @functools.wraps(setting, updated=())
    @contextlib.contextmanager
    def shared() -> Iterator[None]:
        nonlocal users
        with lock:
            if users == 0:
                entered.enter_context(setting())
            users += 1
        try:
            yield
        finally:
            with lock:
                users -= 1
                if users == 0:
                    entered.close()

    return shared


# pandas and others call `catch_warnings` too. Inside this context, what their threads leave behind is undone as well.
warning_filters_restored = shared_by_threads(warnings.catch_warnings)


@contextlib.contextmanager
def ignored_warnings(pattern: str = "") -> Iterator[None]:
    """Hides the warnings whose message starts with this regular expression."""
    with warning_filters_restored(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", pattern)
        yield


_forked_from_running_jax = False


def _after_fork() -> None:
    global _forked_from_running_jax
    # JAX has no public way to ask, and its private function takes a lock that a lost thread may hold.
    _forked_from_running_jax = bool(getattr(sys.modules.get("jax._src.xla_bridge"), "_backends", None))


if hasattr(os, "register_at_fork"):  # Windows has no fork
    os.register_at_fork(after_in_child=_after_fork)


def require_working_jax() -> None:
    """Raises `RunError` in a process that was forked after JAX started. It lacks JAX's threads, and would hang."""
    if _forked_from_running_jax:
        raise RunError(
            "this process was forked after JAX had started, and JAX cannot compute in such a process. Start workers "
            "with multiprocessing.get_context('spawn'), or fork first and call rnnjax.load in each worker."
        )
