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


def rescaled(
    window: Seq, zero: Array, *, normalise: Normalise, relative: bool
) -> tuple[Float[Array, "batch time targets"], WindowScale]:
    """Returns windows of z-scores on their own scales. `zero` is the z-score that stands for 0."""
    origin = None
    if normalise == "log":
        sizes = jnp.maximum(window.values - zero, 0)
        offset = _LOG_OFFSET * pool(window.with_values(sizes), "mean") + _TINY
        window = window.with_values(jnp.log(sizes + offset))
        origin = zero - offset

    last = last_valid(window)
    changes = window.with_values(window.values - last)  # a flat window then has exactly no spread
    if not normalise:
        return changes.values, WindowScale(centre=last, spread=None, origin=None)
    mean_change = pool(changes, "mean")
    spread = jnp.sqrt(pool(changes.with_values(jnp.square(changes.values - mean_change)), "mean") + _TINY**2)
    if relative:
        return changes.values / spread, WindowScale(centre=last, spread=spread, origin=origin)
    return (changes.values - mean_change) / spread, WindowScale(centre=last + mean_change, spread=spread, origin=origin)
