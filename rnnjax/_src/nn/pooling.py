"""From a sequence to one vector, ignoring the padding."""

from typing import Literal

import jax.numpy as jnp
from jaxtyping import Array, Float

from rnnjax._src.ops.sequence import Seq

Pooling = Literal["last", "mean", "max"]


def last_valid(seq: Seq) -> Float[Array, "batch 1 dim"]:
    if seq.lengths is None:
        return seq.values[:, -1:]
    return jnp.take_along_axis(seq.values, jnp.maximum(seq.lengths - 1, 0)[:, None, None], axis=1)


def pool(seq: Seq, how: Pooling) -> Float[Array, "batch 1 dim"]:
    x, valid = seq.values, seq.valid()
    if how == "last":
        return last_valid(seq)
    if valid is None:
        return x.mean(1, keepdims=True) if how == "mean" else x.max(1, keepdims=True)
    steps = valid.sum(1)[:, None, None]
    if how == "mean":
        return jnp.where(valid[..., None], x, 0).sum(1, keepdims=True) / jnp.maximum(steps, 1)
    return jnp.where(steps > 0, jnp.where(valid[..., None], x, -jnp.inf).max(1, keepdims=True), 0)
