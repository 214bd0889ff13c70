"""Runs a model on the latest window of a sequence alone, for streams and exports that slide one."""

from rnnjax._src.data.batching.examples import Batch
from rnnjax._src.data.preprocessing import window_steps
from rnnjax._src.nn.context import Context
from rnnjax._src.nn.layers.pooling import last_valid
from rnnjax._src.nn.model import Model
from rnnjax._src.ops.sequence import Seq
from rnnjax._src.tasks.task import AnyArray, Output, Task


def latest_window(task: Task, count: AnyArray, window: int) -> tuple[AnyArray, AnyArray | None]:
    """Returns which of each row's `count` steps the model reads, as [rows, window], and how many of those count.

    A forecast fills a window that is not yet full, as `predict` does. Any other task reads what there is.
    """
    if task.schema.horizon:
        return window_steps(count, window, task.seasons()), None
    xp = count.__array_namespace__()
    steps = xp.maximum(count - window, 0)[:, None] + xp.arange(window)
    return xp.minimum(steps, count[:, None] - 1), xp.minimum(count, window)


def latest_output(task: Task, model: Model, batch: Batch, ctx: Context) -> Output:
    """Returns the output as of each window's last step."""
    output, _ = task.forward(model, batch, None, ctx)
    return output if task.head_spec.pooling else last_valid(Seq(output, batch.lengths))
