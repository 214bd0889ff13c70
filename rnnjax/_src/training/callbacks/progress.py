"""Shows a run's progress: a bar on a terminal, a live plot in a notebook, and plain lines elsewhere."""

import base64
import contextlib
import datetime
import logging
import sys
import time
from collections.abc import Iterator

from rnnjax._src.base.log import logger, say
from rnnjax._src.base.notebook import NotebookOutput, in_notebook
from rnnjax._src.report.charts import draw_losses
from rnnjax._src.storage.history import Record
from rnnjax._src.training.callbacks.monitor import SpeedMonitor
from rnnjax._src.training.loop import Callback, Loop
from rnnjax._src.training.trial_state import TrialState

LINE_EVERY_S = 5.0
BAR_EVERY_S = 0.1
DRAWING_SHARE = 0.05  # of the time, at most
PLOTTED_POINTS = 500
_FIGURES = {"input_wait_share": "wait {:.0%}", "ceiling_share": "ceiling {:.0%}", "gpu_utilisation": "GPU {:.0%}"}


class _Lines:
    """A plain line now and then, for a log file. The other two views have the same methods."""

    def __init__(self) -> None:
        self.interval_s = LINE_EVERY_S

    def add_loss(self, step: int, loss: float) -> None:
        """Takes the loss after each dispatch, shown or not."""

    def show(self, step: int, line: str) -> None:
        say(line)

    def close(self) -> None:
        """Gives the screen back."""


class _Bar(_Lines):
    """A bar on a terminal."""

    def __init__(self, start: int, steps: int) -> None:
        import rich.console  # only a terminal needs it
        import rich.progress

        self.interval_s = BAR_EVERY_S
        self._bar = rich.progress.Progress(
            rich.progress.BarColumn(bar_width=None),
            rich.progress.TextColumn("{task.description}", markup=False),
            console=rich.console.Console(stderr=True),
            refresh_per_second=4,
            redirect_stdout=False,
        )
        self._task = self._bar.add_task("", total=steps, completed=start)
        self._bar.start()

    def show(self, step: int, line: str) -> None:
        self._bar.update(self._task, completed=step, description=line)

    def close(self) -> None:
        self._bar.stop()


class _LivePlot(_Lines):
    """The losses in a notebook's cell. `records` is the trial's history, which grows as the run goes."""

    def __init__(self, steps: int, records: list[Record]) -> None:
        self.interval_s = 0.0
        self._steps = steps
        self._records = records
        self._output = NotebookOutput()
        self._points: dict[int, Record] = {}  # the latest loss in each of PLOTTED_POINTS stretches of the run

    def add_loss(self, step: int, loss: float) -> None:
        self._points[PLOTTED_POINTS * step // self._steps] = {"step": step, "train_loss": loss}

    def show(self, step: int, line: str) -> None:
        from rnnjax._src.report.figures import drawing  # matplotlib takes a while to import

        began = time.perf_counter()
        with drawing(3) as figure:
            axes = figure.subplots()
            draw_losses(axes, sorted([*self._points.values(), *self._records], key=lambda record: record["step"]))
            axes.set_xlim(0, self._steps)
            figure.suptitle(line, x=0.01, ha="left", fontsize=9)
        self._output.show({"image/png": base64.b64encode(figure._repr_png_()).decode(), "text/plain": line})
        self.interval_s = (time.perf_counter() - began) / DRAWING_SHARE


class ProgressDisplay(Callback):
    """Shows a trial's step, losses and speed, and the time that is left."""

    def __init__(self, trial: TrialState, monitor: SpeedMonitor) -> None:
        self._trial = trial
        self._monitor = monitor
        self._view = _Lines()
        self._began = self._shown_at = time.perf_counter()
        self._shown_step = trial.step

    @contextlib.contextmanager
    def attached(self, loop: Loop) -> Iterator[None]:
        self._began = self._shown_at = time.perf_counter()
        if logger.isEnabledFor(logging.INFO):
            if in_notebook():
                self._view = _LivePlot(loop.until, self._trial.records)
            elif sys.stderr.isatty():
                self._view = _Bar(loop.start, loop.until)
        with contextlib.closing(self._view):
            yield

    def after_dispatch(self, loop: Loop) -> None:
        if self._trial.step > loop.start:
            self._view.add_loss(self._trial.step, self._trial.progress.train_loss)
            if time.perf_counter() - self._shown_at >= self._view.interval_s:
                self._show(loop)

    def after_training(self, loop: Loop) -> None:
        if self._trial.step > self._shown_step and self._trial.failure is None:
            self._show(loop)

    def _show(self, loop: Loop) -> None:
        trial = self._trial
        self._shown_at = time.perf_counter()
        self._shown_step = trial.step
        steps_per_s = (trial.step - loop.start) / (self._shown_at - self._began)
        left = datetime.timedelta(seconds=round((loop.until - trial.step) / steps_per_s))
        shares = ", ".join(_FIGURES[name].format(share) for name, share in self._monitor.figures(loop).items())

        parts = [f"step {trial.step:,}/{loop.until:,}", f"loss {trial.progress.train_loss:.4g}"]
        if trial.records and "val" in trial.records[-1]:
            parts.append(f"val {trial.records[-1]['val']['loss']:.4g}")
        parts += [f"{steps_per_s * loop.job.batch:,.0f} examples/s", f"{left} left", f"({shares})"]
        self._view.show(trial.step, "  ".join(parts))
