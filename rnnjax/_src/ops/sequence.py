"""A padded batch of sequences, as every layer and kernel sees it."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Int, Shaped


class Seq(NamedTuple):
    """`lengths` counts the valid steps of each row. Where `resets` is true, a new sequence starts at that step."""

    values: Shaped[Array, "batch time ..."]
    lengths: Int[Array, " batch"] | None = None
    resets: Bool[Array, "batch time"] | None = None

    def valid(self) -> Bool[Array, "batch time"] | None:
        """True inside each row's length; None when nothing is padded."""
        if self.lengths is None:
            return None
        return jnp.arange(self.values.shape[1]) < self.lengths[:, None]

    def with_values(self, values: Shaped[Array, "batch time ..."]) -> "Seq":
        return self._replace(values=values)

    def cleared(self) -> "Seq":
        """Zeroes the padding and drops the resets in it, so that not even a NaN there reaches a gradient."""
        valid = self.valid()
        if valid is None:
            return self
        values = jnp.where(valid[..., None], self.values, 0)
        return Seq(values, self.lengths, None if self.resets is None else self.resets & valid)
