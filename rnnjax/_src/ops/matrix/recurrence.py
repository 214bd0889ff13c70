"""The one recurrence of all matrix-state cells, diagonal plus rank one. For each head, with S of [keys, values]:

    S' = (diag(decay) + b aᵀ) S + k vᵀ
    o = S'ᵀ q

It is computed in float32 whatever the precision of a run, since an error in the state would stay there.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

State = Float[Array, "batch heads keys values"]
Reads = Float[Array, "batch time heads values"]


class Coefficients(NamedTuple):
    """What one step or many do to the state. `a` and `b` are None together, where there is no term of rank one."""

    q: Float[Array, "... heads keys"]
    k: Float[Array, "... heads keys"]
    v: Float[Array, "... heads values"]
    decay: Float[Array, "... heads keys_or_1"]
    a: Float[Array, "... heads keys"] | None = None
    b: Float[Array, "... heads keys"] | None = None

    def forgetting_at(self, resets: Bool[Array, "..."] | None) -> "Coefficients":
        """Returns coefficients under which each step with a reset starts from a state of zeros."""
        if resets is None:
            return self
        is_reset = resets[..., None, None]
        a = None if self.a is None else jnp.where(is_reset, 0, self.a)
        return self._replace(decay=jnp.where(is_reset, 0, self.decay), a=a)

    def idle_outside(self, valid: Bool[Array, "batch time"] | None) -> "Coefficients":
        """Returns coefficients under which each step that is not valid passes the state on as it is."""
        if valid is None:
            return self
        is_valid = valid[..., None, None]
        zeroed: Coefficients = jax.tree.map(lambda array: jnp.where(is_valid, array, 0), self)
        return zeroed._replace(decay=jnp.where(is_valid, self.decay, 1))


def _read(state: State, key: Float[Array, "batch heads keys"]) -> Float[Array, "batch heads values"]:
    return jnp.einsum("bhk,bhkv->bhv", key, state, precision="highest")


def advance(state: State, step: Coefficients) -> tuple[State, Float[Array, "batch heads values"]]:
    """Takes one step. This is the definition."""
    new = step.decay[..., None] * state + step.k[..., None] * step.v[..., None, :]
    if step.a is not None and step.b is not None:
        new += step.b[..., None] * _read(state, step.a)[..., None, :]
    return new, _read(new, step.q)


def stepwise(coefficients: Coefficients, start: State) -> tuple[Reads, State]:
    """Takes one step after another. Its gradient holds a state for each."""
    last, reads = jax.lax.scan(advance, start, jax.tree.map(lambda array: array.swapaxes(0, 1), coefficients))
    return reads.swapaxes(0, 1), last
