"""Random numbers of which any part can be drawn without the rest."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.extend.random import threefry2x32_p
from jaxtyping import Array

_HASHED_ABOVE = 2**22  # values


def _to_unit(bits: Array) -> Array:
    return jax.lax.bitcast_convert_type(bits >> 9 | 0x3F800000, jnp.float32) - 1


def unit_noise(key: Array, shape: tuple[int, ...], skipped: Any = 0) -> Array:
    """What `jax.random.uniform` gives after its first `skipped` rows."""
    places = jnp.arange(math.prod(shape), dtype=jnp.uint32) + jnp.uint32(skipped) * math.prod(shape[1:])
    bits = threefry2x32_p.bind(*jax.random.key_data(key)[-2:], jnp.zeros_like(places), places)
    return _to_unit(bits[0] ^ bits[1]).reshape(shape)


def _mix(x: Array) -> Array:
    """The MurmurHash3 finaliser."""
    x = (x ^ x >> 16) * jnp.uint32(0x85EBCA6B)
    x = (x ^ x >> 13) * jnp.uint32(0xC2B2AE35)
    return x ^ x >> 16


def uniform(rngs: nnx.Rngs, shape: tuple[int, ...], fan: int) -> Array:
    """Uniform within 1 / sqrt(fan), as in PyTorch, so that its learning rates carry over."""
    bound, key = fan**-0.5, rngs.params()
    if math.prod(shape) <= _HASHED_ABOVE:
        # Drawn flat: XLA compiles the generator several times faster for one axis.
        return jax.random.uniform(key, (math.prod(shape),), jnp.float32, -bound, bound).reshape(shape)
    # JAX's generator needs several times the array's memory. A hash of each place needs none, and any device can
    # compute its own shard.
    salts, bits = jax.random.bits(key, (len(shape),), jnp.uint32), jnp.uint32(0)
    for axis, salt in enumerate(salts):
        bits = _mix(bits + _mix(jax.lax.broadcasted_iota(jnp.uint32, shape, axis) + salt))
    return (2 * _to_unit(bits) - 1) * bound
