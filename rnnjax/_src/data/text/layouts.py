"""Says how stored tokens become a batch. The two highest values of their dtype are marks, not tokens."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int, Shaped

from rnnjax._src.data.batching.examples import Batch, Buckets, Layout

_TARGET_DIGITS = 2


def storage_type(vocab: int) -> np.dtype:
    """Returns the smaller dtype that holds this many ids and the two marks."""
    if vocab <= 2**16 - 2:
        return np.dtype(np.uint16)
    return np.dtype(np.int32)


def border_mark(dtype: np.dtype) -> int:
    """Returns the value that stands between documents, and after each side of a pair."""
    return int(np.iinfo(dtype).max)


def stop_mark(dtype: np.dtype) -> int:
    """Returns the value that stands after the last token of a corpus."""
    return border_mark(dtype) - 1


@dataclasses.dataclass(frozen=True)
class CorpusLayout(Layout):
    """Takes a window of running text as x, and the same one token later as y. The state is reset at each border."""

    window: int
    end: int  # the id that a mark becomes
    carried: bool = False
    restart_every: int | None = None

    @property
    def span(self) -> int:
        return self.window + 1

    def assemble(self, rows: dict[str, Array]) -> Batch:
        stored = rows["tokens"]
        is_border = stored == border_mark(stored.dtype)
        is_past_end = stored == stop_mark(stored.dtype)
        tokens = jnp.where(is_border | is_past_end, self.end, stored.astype(jnp.int32))
        return Batch(
            x=tokens[:, :-1],
            lengths=None,
            y=tokens[:, 1:, None],
            mask=~is_past_end[:, 1:, None],
            resets=is_border[:, :-1],
        )


@dataclasses.dataclass(frozen=True)
class DocumentLayout(Layout):
    """Reads an example as its target in two digits, its tokens, and a border."""

    end: int  # the id that pads x
    labelled: bool
    buckets: Buckets = ()

    @property
    def span(self) -> int:
        longest_text, _ = self.buckets[-1]
        return _TARGET_DIGITS + longest_text

    def assemble(self, rows: dict[str, Array]) -> Batch:
        stored = rows["tokens"]
        x, lengths = _until_border(stored[:, _TARGET_DIGITS:], self.end)
        batch = Batch(x=x, lengths=jnp.maximum(lengths, 1))  # an empty text is read as one `end`
        if not self.labelled:
            return batch
        y = _from_digits(stored[:, :_TARGET_DIGITS])[:, None, None]
        return batch._replace(y=y, mask=jnp.ones(y.shape, bool))


@dataclasses.dataclass(frozen=True)
class PairLayout(Layout):
    """Reads an example as its source, a border, its target, and a border, which is predicted too."""

    end: int  # the id that pads x
    target_end: int | None  # the id that ends and pads y; None when predicting
    buckets: Buckets = ()

    @property
    def span(self) -> int:
        source_steps, target_steps = self.buckets[-1]
        return source_steps + 1 + target_steps

    def assemble(self, rows: dict[str, Array]) -> Batch:
        stored = rows["tokens"]
        source_steps, target_steps = self.buckets[-1]
        x, lengths = _until_border(stored[:, :source_steps], self.end)
        batch = Batch(x=x, lengths=jnp.maximum(lengths, 1))
        if self.target_end is None:
            return batch

        target_positions = lengths[:, None] + 1 + jnp.arange(target_steps)
        y, target_lengths = _until_border(jnp.take_along_axis(stored, target_positions, 1), self.target_end)
        mask = jnp.arange(target_steps) <= target_lengths[:, None]
        return batch._replace(y=y[..., None], mask=mask[..., None])


def _until_border(stored: Int[Array, "batch time"], end: int) -> tuple[Int[Array, "batch time"], Int[Array, " batch"]]:
    """Returns the tokens before the first border, padded with `end`, and their number."""
    inside = jnp.cumsum(stored == border_mark(stored.dtype), axis=1) == 0
    return jnp.where(inside, stored.astype(jnp.int32), end), inside.sum(1, dtype=jnp.int32)


def as_digits(targets: Shaped[np.ndarray, " count"]) -> Int[np.ndarray, "count 2"]:
    """Writes the bits of each float32 as two 16-bit digits, so that it can stand among the tokens."""
    bits = targets.astype(np.float32).view(np.uint32)
    return np.stack(np.divmod(bits, 2**16), axis=1).astype(np.int32)


def _from_digits(digits: Int[Array, "batch 2"]) -> Shaped[Array, " batch"]:
    digits = digits.astype(jnp.uint32)
    return jax.lax.bitcast_convert_type(digits[:, 0] << 16 | digits[:, 1], jnp.float32)
