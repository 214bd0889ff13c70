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


def pool(seq: Seq, how: Pooling, bidirectional: bool = False) -> Float[Array, "batch 1 dim"]:
    x, valid = seq.values, seq.valid()
    if how == "last":
        if not bidirectional:
            return last_valid(seq)
        # The backward half has seen the whole sequence at the first step, not at the last.
        half = x.shape[-1] // 2
        return jnp.concatenate([last_valid(seq)[..., :half], x[:, :1, half:]], axis=-1)
    if valid is None:
        return x.mean(1, keepdims=True) if how == "mean" else x.max(1, keepdims=True)
    steps = valid.sum(1)[:, None, None]
    if how == "mean":
        return jnp.where(valid[..., None], x, 0).sum(1, keepdims=True) / jnp.maximum(steps, 1)
    return jnp.where(steps > 0, jnp.where(valid[..., None], x, -jnp.inf).max(1, keepdims=True), 0)
