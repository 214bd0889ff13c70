"""Lays a table out as streams for truncated backpropagation: series end to end, with a reset where each begins."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Int

from rnnjax._src.base.arithmetic import ceil_div
from rnnjax._src.base.host_arrays import allocate
from rnnjax._src.data.batching.examples import Examples
from rnnjax._src.data.table.layout import WindowLayout
from rnnjax._src.data.table.panel import Panel, RowMask

MAX_HELD_OUT_STREAMS = 256


class Streams(NamedTuple):
    """Holds the chunks of some streams, and for each row of the table its place among the steps of all chunks."""

    examples: Examples
    steps: Int[np.ndarray, " rows"]


def scored_origins(panel: Panel, inside: RowMask, horizon: int, warmup: int) -> RowMask:
    """Finds the rows from which a prediction is scored: those whose targets all lie `inside`."""
    positions = panel.positions()
    if not horizon:
        return inside & (positions >= warmup)
    ends_in_series = positions + horizon < panel.lengths[panel.series_numbers()]
    return ends_in_series & np.roll(inside, -1) & np.roll(inside, -horizon)


def _lay_out(
    lengths: Int[np.ndarray, " series"], window: int, max_streams: int
) -> tuple[Int[np.ndarray, " streams+1"], Int[np.ndarray, " series"]]:
    """Deals whole series out to streams, in order, and pads each stream to whole chunks of `window` steps.

    Returns:
        The chunks at which the streams begin and end, and the step at which each series begins.
    """
    used_so_far = np.cumsum(lengths > 0)
    used = max(int(used_so_far[-1]), 1)
    streams = min(used, max_streams)
    stream_of_series = np.maximum(used_so_far - 1, 0) * streams // used
    stream_steps = np.bincount(stream_of_series, lengths, streams).astype(np.int64)
    borders = np.cumsum([0, *(ceil_div(steps, window) for steps in stream_steps.tolist())])
    padding_before = borders[:-1] * window - (np.cumsum(stream_steps) - stream_steps)
    return borders, np.cumsum(lengths) - lengths + padding_before[stream_of_series]


def as_streams(
    layout: WindowLayout, arrays: dict[str, np.ndarray], panel: Panel, origins: RowMask, *, held_out: bool
) -> Streams:
    """Copies into streams the rows that the predictions from `origins` need.

    A series is read from its first row, scored or not. Held out, it stays in one stream, so its score is that of one
    pass. Training gets a single stream, which its loader divides by the batch size.
    """
    series = panel.series_numbers()
    positions = panel.positions()
    lengths = np.maximum.reduceat(np.where(origins, positions + layout.horizon + 1, 0), panel.borders[:-1])
    if held_out:  # no chunk then holds two series, so that each can be scored apart
        borders, first_steps = _lay_out(
            ceil_div(lengths, layout.window) * layout.window, layout.window, MAX_HELD_OUT_STREAMS
        )
    else:
        borders, first_steps = _lay_out(lengths, layout.window, 1)
    steps = first_steps[series] + positions

    columns = {**arrays, "first": positions == 0, "origin": origins}
    needed = positions < lengths[series]
    chunks = borders[-1]
    packed = {}
    for name, column in columns.items():
        packed[name] = allocate((chunks * layout.window + layout.horizon, *column.shape[1:]), column.dtype)
        packed[name][:] = 0
        packed[name][steps[needed]] = column[needed]

    starts = np.arange(chunks) * layout.window
    examples = Examples(layout=layout, arrays=packed, starts=starts, streams=borders if held_out else None)
    return Streams(examples=examples, steps=steps)
