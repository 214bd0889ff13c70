"""Puts each window of a forecast's targets on a scale of its own, and takes the forecast back from it.

Kim et al. (2022), "Reversible Instance Normalization for Accurate Time-Series Forecasting against Distribution Shift".
"""

from typing import Literal, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float

from rnnjax._src.nn.layers.pooling import last_valid, pool
from rnnjax._src.ops.sequence import Seq

Normalise = bool | Literal["log"]
PerWindow = Float[Array, "batch 1 targets"]

_LOG_OFFSET = 0.01  # of the window's mean, added before the logarithm so that a 0 has one
_LARGEST_LOG_RATIO = 15.0  # of a forecast to its window's centre
_TINY = 1e-12


class WindowScale(NamedTuple):
    """Describes the scale of each window and target.

    Attributes:
        centre: what is subtracted: the mean, or the last value.
        spread: what the rest is divided by, or None.
        origin: for logarithms, the value that is subtracted before they are taken. Otherwise None.
    """

    centre: PerWindow
    spread: PerWindow | None
    origin: PerWindow | None

    def undone(
        self, forecast: Float[Array, "batch horizon levels targets"]
    ) -> Float[Array, "batch horizon levels targets"]:
        """Takes a forecast back to the scale that its window came in."""
        if self.spread is not None:
            forecast = forecast * self.spread[:, None]
        if self.origin is None:
            return forecast + self.centre[:, None]
        return jnp.exp(jnp.minimum(forecast, _LARGEST_LOG_RATIO) + self.centre[:, None]) + self.origin[:, None]


def _without_outages(window: Seq, rounding: Array) -> Float[Array, "batch time targets"]:
    """Replaces each value of 0 or less that a positive one follows by the mean of the positive ones.

    In positive data it is an outage or a stock-out, and its logarithm would outweigh all the rest of its window.
    """
    sizes = jnp.maximum(window.cleared().values, 0)
    is_positive = (sizes > rounding).astype(jnp.float32)
    positives_so_far = jnp.cumsum(is_positive, axis=1)
    positives = positives_so_far[:, -1:]
    is_outage = (is_positive == 0) & (positives_so_far < positives)
    return jnp.where(is_outage, sizes.sum(1, keepdims=True) / jnp.maximum(positives, 1), sizes)


def rescaled(
    window: Seq, zero: Array, *, normalise: Normalise, relative: bool
) -> tuple[Float[Array, "batch time targets"], WindowScale]:
    """Returns windows of z-scores on their own scales. `zero` is the z-score that stands for 0."""
    origin = None
    if normalise == "log":
        sizes = _without_outages(window.with_values(window.values - zero), rounding=1e-6 * abs(zero))
        offset = _LOG_OFFSET * pool(window.with_values(sizes), "mean") + _TINY
        window = window.with_values(jnp.log(sizes + offset))
        origin = zero - offset

    last = last_valid(window)
    changes = window.with_values(window.values - last)  # a flat window then has exactly no spread
    if not normalise:
        return changes.values, WindowScale(centre=last, spread=None, origin=None)
    mean_change = pool(changes, "mean")
    variance = pool(changes.with_values(jnp.square(changes.values - mean_change)), "mean")
    divisor = jnp.sqrt(variance + _TINY**2)
    spread = jnp.where(variance > 0, divisor, 0)  # so that a flat window is continued exactly
    if relative:
        return changes.values / divisor, WindowScale(centre=last, spread=spread, origin=origin)
    standardised = (changes.values - mean_change) / divisor
    return standardised, WindowScale(centre=last + mean_change, spread=spread, origin=origin)
