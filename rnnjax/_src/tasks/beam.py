"""Beam search as one compiled loop. A beam of 1 is greedy decoding."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

Advance = Callable[[Int[Array, " rows"], Any], tuple[Float[Array, "rows vocab"], Any]]


class _Beams(NamedTuple):
    at: Array
    tokens: Int[Array, "batch beam limit"]
    scores: Float[Array, "batch beam"]
    ended: Bool[Array, "batch beam"]
    carry: Any


def beam_search(
    advance: Advance, batch: int, beam: int, limit: int, end: int, length_penalty: float
) -> Int[Array, "batch limit"]:
    """The best sequence for each example, filled up with `end`, which also starts it.

    `advance(tokens, carry)` gives the log-probabilities of the next token, for `beam` adjacent rows an example.
    Its first carry is None. The best has the highest log-probability / length ** length_penalty.
    """

    def extend(beams: _Beams) -> _Beams:
        last = beams.tokens[:, :, jnp.maximum(beams.at - 1, 0)]
        odds, carry = advance(last.ravel(), beams.carry)
        vocab = odds.shape[-1]
        stay = jnp.where(jnp.arange(vocab) == end, 0, -jnp.inf)
        totals = beams.scores[..., None] + jnp.where(beams.ended[..., None], stay, odds.reshape(batch, beam, vocab))
        totals = totals.reshape(batch, -1)
        scores, chosen = (
            (totals.max(1)[:, None], totals.argmax(1)[:, None]) if beam == 1 else jax.lax.top_k(totals, beam)
        )
        parent, token = jnp.divmod(chosen.astype(jnp.int32), vocab)
        tokens = beams.tokens
        if beam > 1:
            rows = (parent + beam * jnp.arange(batch)[:, None]).ravel()
            tokens, carry = jnp.take_along_axis(tokens, parent[..., None], 1), jax.tree.map(lambda a: a[rows], carry)
        ended = (token == end) | (scores == -jnp.inf)
        return _Beams(beams.at + 1, tokens.at[:, :, beams.at].set(token), scores, ended, carry)

    scores = jnp.broadcast_to(jnp.where(jnp.arange(beam) == 0, 0, -jnp.inf).astype(jnp.float32), (batch, beam))
    first = _Beams(jnp.int32(0), jnp.full((batch, beam, limit), end, jnp.int32), scores, scores > 0, None)
    beams = jax.lax.while_loop(lambda beams: (beams.at < limit) & ~beams.ended.all(), extend, extend(first))
    ranks = beams.scores / jnp.minimum((beams.tokens != end).sum(-1) + 1, limit) ** length_penalty
    return beams.tokens[jnp.arange(batch), ranks.argmax(1)]
