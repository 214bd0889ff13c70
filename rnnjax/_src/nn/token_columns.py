"""The embedding of tokens that have several columns, such as a word and its part of speech, or characters."""

from collections.abc import Sequence

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from rnnjax._src.nn.cells.gru import GRUCell
from rnnjax._src.nn.context import Context
from rnnjax._src.nn.layer import Layer
from rnnjax._src.nn.layers.embedding import Embedding, EmbeddingSpec
from rnnjax._src.nn.layers.recurrent import Recurrent
from rnnjax._src.ops.sequence import Seq

_LETTER_SIZE = 16


class Spelling(nnx.Module):
    """Encodes each word by its characters, whose ids are padded with 0.

    Lample et al. (2016), "Neural Architectures for Named Entity Recognition".
    """

    def __init__(self, name: str, alphabet: int, size: int, rngs: nnx.Rngs) -> None:
        self.letters = Embedding(name, alphabet, _LETTER_SIZE, rngs)
        self.gru = Recurrent(name, GRUCell, _LETTER_SIZE, size, layers=1, bidirectional=True, rngs=rngs)

    def __call__(self, ids: Int[Array, "batch time letters"], ctx: Context) -> Float[Array, "batch time features"]:
        words = ids.reshape(-1, ids.shape[2])
        seq, _ = self.letters(Seq(words, jnp.maximum((words != 0).sum(1), 1)), None, ctx)
        seq, carry = self.gru(seq, None, ctx)
        return self.gru.last_outputs(seq, carry).reshape(*ids.shape[:2], -1)


class TokenColumns(Embedding):
    """Joins the vectors of each token's columns and of its spelling. Its own table is that of the first column."""

    def __init__(self, spec: "TokenColumnsSpec", vocab: int, rngs: nnx.Rngs) -> None:
        super().__init__(spec.name, vocab, spec.size, rngs)
        self.columns = nnx.List(
            [Embedding(f"{spec.name}.column", rows, spec.column_size, rngs) for rows in spec.column_rows]
        )
        spelling = None
        if spec.alphabet:
            spelling = Spelling(f"{spec.name}.characters", spec.alphabet, spec.characters, rngs)
        self.spelling = spelling
        self.outputs = spec.size + len(spec.column_rows) * spec.column_size + 2 * spec.characters

    def __call__(self, seq: Seq, carry: None, ctx: Context) -> tuple[Seq, None]:
        ids = seq.values
        words, _ = super().__call__(seq.with_values(ids[..., 0]), None, ctx)
        parts = [words.values]
        parts += [column.table[...][ids[..., place]] for place, column in enumerate(self.columns, 1)]
        if self.spelling is not None:
            parts.append(self.spelling(ids[..., 1 + len(self.columns) :], ctx))
        return seq.with_values(jnp.concatenate(parts, axis=-1)), None


class TokenColumnsSpec(EmbeddingSpec):
    """Joins an embedding's config with the sizes of the data's vocabularies."""

    column_rows: Sequence[int]  # of the columns after the first
    alphabet: int  # or 0 if the characters are not read

    def build(self, inputs: int, rngs: nnx.Rngs) -> Layer:
        return TokenColumns(self, inputs, rngs)
