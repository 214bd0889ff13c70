"""A padded batch of sequences, as every layer and kernel sees it."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int, Shaped


class Seq(NamedTuple):
    """A batch of sequences, padded at the end to one length, as a `Layer` takes and returns it.

    It is a named tuple of arrays, so it passes through `jax.jit`, `jax.grad` and `jax.vmap`.

    Attributes:
        values: [batch, time, features]. What lies past a row's length is padding, and must not affect a result.
        lengths: [batch], the number of valid steps in each row, or None if every row is full.
        resets: [batch, time], true at each step where a new sequence starts within a row, or None if none does.

    Examples:
        >>> seq = Seq(jnp.ones((2, 3, 4)), lengths=jnp.array([3, 1]))
        >>> seq.valid().tolist()
        [[True, True, True], [True, False, False]]
        >>> seq.with_values(2 * seq.values).lengths.tolist()
        [3, 1]
    """

    values: Shaped[Array, "batch time ..."]
    lengths: Int[Array, " batch"] | None = None
    resets: Bool[Array, "batch time"] | None = None

    def valid(self) -> Bool[Array, "batch time"] | None:
        """Returns a mask that is true inside each row's length, or None if nothing is padded."""
        if self.lengths is None:
            return None
        return jnp.arange(self.values.shape[1]) < self.lengths[:, None]

    def with_values(self, values: Shaped[Array, "batch time ..."]) -> "Seq":
        """Returns new values with the same lengths and resets, which is how a layer hands on its output."""
        return self._replace(values=values)

    def cleared(self) -> "Seq":
        """Zeroes the padding and drops the resets in it, so that not even a NaN there reaches a gradient."""
        valid = self.valid()
        if valid is None:
            return self
        values = jnp.where(valid[..., None], self.values, 0)
        if self.resets is None:
            return Seq(values, self.lengths)
        return Seq(values, self.lengths, self.resets & valid)


@jax.custom_vjp
def reverse_valid(
    x: Shaped[Array, "batch time ..."], lengths: Int[Array, " batch"] | None
) -> Shaped[Array, "batch time ..."]:
    """Reverses each row within its length. That is its own transpose, so the gradient needs no scatter."""
    if lengths is None:
        return x[:, ::-1]
    steps = jnp.arange(x.shape[1])

    def reverse_row(row: Array, length: Array) -> Array:
        return row[jnp.where(steps < length, length - 1 - steps, steps)]

    return jax.vmap(reverse_row)(x, lengths)


def _reverse_valid_forward(x: Array, lengths: Array | None) -> tuple[Array, Array | None]:
    return reverse_valid(x, lengths), lengths


def _reverse_valid_backward(lengths: Array | None, d_reversed: Array) -> tuple[Array, None]:
    return reverse_valid(d_reversed, lengths), None


reverse_valid.defvjp(_reverse_valid_forward, _reverse_valid_backward)
