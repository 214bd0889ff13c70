"""Progress on stderr: a bar on a terminal, plain lines elsewhere."""

import contextlib
import datetime
import logging
import sys
import time
from collections.abc import Callable
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

from rnnjax._src.spec.notes import logger, say

LINE_EVERY_S = 5.0
_FIGURES = {"input_wait_share": "wait {:.0%}", "ceiling_share": "ceiling {:.0%}", "gpu_utilisation": "GPU {:.0%}"}


class Display(contextlib.AbstractContextManager):
    def __init__(self, start: int, steps: int, batch: int, figures: Callable[[], dict[str, float]]) -> None:
        self._start, self._steps, self._batch, self._figures = start, steps, batch, figures
        self._began = self._shown = time.perf_counter()
        self._bar = None
        if sys.stderr.isatty() and logger.isEnabledFor(logging.INFO):
            columns = BarColumn(bar_width=None), TextColumn("{task.description}", markup=False)
            self._bar = Progress(*columns, console=Console(stderr=True), refresh_per_second=4, redirect_stdout=False)
            self._task = self._bar.add_task("", total=steps, completed=start)
            self._bar.start()

    def update(self, step: int, loss: float, val_loss: float | None, last: bool) -> None:
        now = time.perf_counter()
        if not last and now - self._shown < (LINE_EVERY_S if self._bar is None else 0.1):
            return
        self._shown, rate = now, (step - self._start) / (now - self._began)
        left = datetime.timedelta(seconds=round((self._steps - step) / rate))
        val = "" if val_loss is None else f"  val {val_loss:.4g}"
        line = f"step {step:,}/{self._steps:,}  loss {loss:.4g}{val}  {rate * self._batch:,.0f} examples/s  {left} left"
        line += f"  ({', '.join(_FIGURES[name].format(share) for name, share in self._figures().items())})"
        if self._bar is None:
            say(line)
        else:
            self._bar.update(self._task, completed=step, description=line)

    def __exit__(self, *failure: Any) -> None:
        if self._bar is not None:
            self._bar.stop()
