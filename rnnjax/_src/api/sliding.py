"""Streams that keep a sliding window of inputs in place of a recurrent state, and the choice between the two."""

import numbers
from typing import Any

import jax
import numpy as np
from jaxtyping import Array

from rnnjax._src.api.streaming import Stream
from rnnjax._src.base.errors import ConfigError
from rnnjax._src.base.log import note
from rnnjax._src.data.batching.examples import Batch
from rnnjax._src.nn.model import ModelCarry
from rnnjax._src.nn.network import Params
from rnnjax._src.runtime.jax_scope import default_semantics
from rnnjax._src.runtime.job import ModelBundle
from rnnjax._src.tasks.latest import latest_output, latest_window


def _why_not_carry(bundle: ModelBundle) -> str | None:
    try:
        bundle.network.require_causal("a carried state")
    except ConfigError as error:
        return str(error).removesuffix(".")
    return bundle.task.why_not_carry()


def _slides_by_default(bundle: ModelBundle, carries: bool) -> bool:
    """Says whether a model that was trained on windows needs a sliding one, and so gets it by default."""
    task = bundle.task
    if task.fixed_window or task.schema.series_columns:
        return True
    return carries and bool(task.schema.future_features or _why_not_carry(bundle))


def _asked_steps(asked: bool | int, trained: int | None) -> int | None:
    if asked is False:
        return None
    if asked is True:
        if trained is None:
            raise ConfigError("window: this run was not trained on windows of a table. Give the number of steps.")
        return trained
    if not isinstance(asked, numbers.Integral) or asked < 1:
        raise ConfigError(f"window must be True, False or a number of steps, but is {asked!r}.")
    return int(asked)


def sliding_window(bundle: ModelBundle, trained: int | None, asked: bool | int | None, *, carries: bool) -> int | None:
    """Returns the steps of the sliding window of a stream or an export, or None if it has none.

    Args:
        bundle: the model.
        trained: the window that it was trained on, if any.
        asked: the user's `window` argument.
        carries: whether sequences arrive in pieces, so that without a window the state is carried.
    """
    task = bundle.task
    if asked is not None:
        steps = _asked_steps(asked, trained)
    else:
        steps = trained if trained and _slides_by_default(bundle, carries) else None

    if task.fixed_window and steps != trained:
        raise ConfigError(f"window: the model reads exactly {trained:,} steps. Leave the argument out.")
    if steps and (task.schema.carried or task.stream_decoder(1, False)):
        raise ConfigError(
            "window: this model reads a sequence from its start, and has no window. Leave the argument out."
        )
    if steps or not carries or task.why_not_stream():  # the caller reports that last one
        return steps
    reason = _why_not_carry(bundle)
    if reason:
        raise ConfigError(
            f"this run cannot stream or export with a carried state: {reason}. Or ask for a sliding window."
        )
    if trained and asked is None:
        note(
            f"the state is carried, but the model was trained on windows of {trained:,} steps, so after that many its "
            "results drift from those of predict. For a sliding window, pass window=True or --window."
        )
    return None


class SlidingStream(Stream):
    """Keeps each row's latest inputs, and runs the model on them from its initial state at every call."""

    _recent: np.ndarray  # the latest window of each row, which ends on the last step
    _counts: np.ndarray  # how many of those steps each row has had

    def __init__(self, *, window: int, **arguments: Any) -> None:
        super().__init__(**arguments)
        self._window = window
        self._compiled_window = jax.jit(self._on_window)

    def _first_carry(self) -> ModelCarry:
        self._recent = np.zeros((len(self._fresh), self._window, *self._held.shape[2:]), self._held.dtype)
        self._counts = np.zeros(len(self._fresh), np.int32)
        return {}

    def _outputs(self, x: np.ndarray) -> np.ndarray:
        self._counts[self._fresh] = 0
        self._fresh[:] = False
        if self._task.head_spec.pooling is not None:
            return self._slide(x, first=0)
        return np.concatenate([self._slide(x[:, step : step + 1], step) for step in range(x.shape[1])], axis=1)

    def _slide(self, x: np.ndarray, first: int) -> np.ndarray:
        """Moves the window over these steps of the chunk, and returns the output as of the last."""
        window = self._window
        self._recent = np.concatenate([self._recent, x], axis=1)[:, -window:]
        self._counts = np.minimum(self._counts + x.shape[1], window)
        x, lengths = self._recent, None
        if (self._counts < window).any():
            steps, lengths = latest_window(self._task, self._counts, window)
            x = x[np.arange(len(x))[:, None], steps + (window - self._counts)[:, None]]
        return np.asarray(self._compiled_window(self._params, x, lengths, self._fields_of_steps(first, 1)))

    @default_semantics()
    def _on_window(self, params: Params, x: Array, lengths: Array | None, batch_fields: dict[str, Any]) -> Array:
        return latest_output(self._task, self._network.bind(params), Batch(x, lengths, **batch_fields), self._ctx)
