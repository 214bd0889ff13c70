"""Where a worker's time goes. Whatever is not counted as something else is bookkeeping."""

import contextlib
import time
from collections.abc import Iterator


class Clock:
    def __init__(self) -> None:
        self.seconds = {"compile": 0.0, "train": 0.0, "evaluation": 0.0}
        self._began = time.perf_counter()

    @contextlib.contextmanager
    def counting(self, part: str) -> Iterator[None]:
        began = time.perf_counter()
        yield
        self.seconds[part] += time.perf_counter() - began

    def account(self) -> dict[str, float]:
        return self.seconds | {"bookkeeping": time.perf_counter() - self._began - sum(self.seconds.values())}
