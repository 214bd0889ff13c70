"""Sequence to sequence: from one text to another. The config's model is the encoder, and the head is the decoder."""

import dataclasses
import functools
import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Annotated, ClassVar, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int
from pydantic import BeforeValidator, Field, SerializeAsAny

from rnnjax._src.base.errors import ConfigError
from rnnjax._src.base.spec import Count
from rnnjax._src.data.batching.examples import Batch
from rnnjax._src.data.schema import Schema, TargetLayout
from rnnjax._src.nn.cells.specs import StackSpec
from rnnjax._src.nn.context import Context, in_chunk, step_by_step
from rnnjax._src.nn.decoder import Decoder, Memory, Scoring
from rnnjax._src.nn.layer import LAYERS, LayerSpec, named
from rnnjax._src.nn.layers.embedding import EmbeddingSpec
from rnnjax._src.nn.model import HeadSpec, Model, ModelCarry
from rnnjax._src.ops.sequence import Seq
from rnnjax._src.tasks.beam import beam_search
from rnnjax._src.tasks.chunked import Remainder
from rnnjax._src.tasks.report_section import Block, Heading, Table, TrainedRun
from rnnjax._src.tasks.scorecard import Metric
from rnnjax._src.tasks.specs import require_every_step
from rnnjax._src.tasks.task import TASKS, Metrics, Output, StartingValues, Task, TokenAxis
from rnnjax._src.tasks.tokens import TokenSpec, TokenTask

_SHOWN_SAMPLES = 8


def _named_decoder_layers(given: object) -> object:
    """Lets one layer stand for a list of it, and names the layers that have no name."""
    return named([given] if isinstance(given, dict) else given, "decoder_")


_DecoderLayers = Annotated[
    list[Annotated[SerializeAsAny[LayerSpec], LAYERS.validator]],
    Field(min_length=1),
    BeforeValidator(_named_decoder_layers, LayerSpec | list[LayerSpec]),
]


@TASKS.add("seq2seq")
class Seq2SeqSpec(TokenSpec):
    """The config of an encoder-decoder model."""

    target_layout: ClassVar[TargetLayout] = TargetLayout.TEXT
    known_metrics: ClassVar[Mapping[str, Metric]] = {
        **TokenSpec.known_metrics,
        "bleu": Metric("BLEU", higher_is_better=True, needs_decoding=True),
        "sequence_error": Metric("Sequence error", is_share=True, needs_decoding=True),
    }
    head_keys: ClassVar[tuple[str, ...]] = ("attention", "bridge")
    default_data_type: ClassVar[str | None] = "pairs"
    default_layer: ClassVar[Mapping[str, object]] = {"type": "lstm", "bidirectional": True}

    attention: Scoring = "dot"
    """The decoder scores the encoder's outputs with this kind of attention."""
    bridge: Literal["learned", "zero"] = "learned"
    """A `learned` bridge is a dense layer that hands the decoder a summary of the source. With `zero` the decoder
    starts from nothing, and sees the source only through attention.
    """
    decoder: _DecoderLayers | None = None
    """The decoder has these layers, written as under `model`, and is trained with teacher forcing. The default is a
    copy of the model's last recurrent layer, in one direction.
    """
    beam: Annotated[int, Field(ge=1, le=256)] = 1
    """Beam search keeps this many candidates while it decodes. A width of 1 is greedy decoding."""
    length_penalty: Annotated[float, Field(ge=0)] = 0.0
    """Beam search picks the candidate with the highest log-probability / length^penalty, so a higher penalty favours
    longer outputs.
    """
    max_length: Count | None = None
    """The decoder writes at most this many tokens. The default is a quarter more than the longest training target."""

    def without_layers(self) -> "Seq2SeqSpec":
        return self.model_copy(update={"decoder": None})

    def build(self, schema: Schema, layers: Sequence[LayerSpec]) -> Task:
        if self.bridge == "zero" and self.attention == "none":
            raise ConfigError("task.bridge: with neither a bridge nor attention, the decoder sees no source. Keep one.")
        specs = self._decoder_layers(layers)
        _check_decoder(layers, specs)
        vocab = len(schema.class_counts or ())
        head = functools.partial(
            Decoder, specs=specs, vocab=vocab, scoring=self.attention, bridged=self.bridge == "learned"
        )
        head_spec = HeadSpec(inputs=schema.width, outputs=vocab, pooling=None, head=head, head_layers=specs)
        return Seq2Seq(self, schema, head_spec)

    def starting_values(self, examples: int, span: int) -> StartingValues:
        usual = super().starting_values(examples, span)
        return dataclasses.replace(usual, size=max(usual.size, 128), bidirectional=True)

    def _decoder_layers(self, encoder: Sequence[LayerSpec]) -> list[LayerSpec]:
        """Returns the decoder's layers, an embedding first. What the config leaves out follows the encoder."""
        layers = list(self.decoder or ())
        if not layers:
            recurrent = [layer for layer in encoder if isinstance(layer, StackSpec)]
            if not recurrent:
                raise ConfigError("task.decoder: the model has no recurrent layer to copy. Give the decoder's layers.")
            layers = [recurrent[-1].model_copy(update={"name": "decoder", "bidirectional": False})]
        if isinstance(layers[0], EmbeddingSpec):
            return layers
        embedding = EmbeddingSpec(type="embedding", name="decoder_embedding")
        if isinstance(encoder[0], EmbeddingSpec):
            embedding = embedding.model_copy(update={"size": encoder[0].size})
        return [embedding, *layers]


def _check_decoder(encoder: Sequence[LayerSpec], decoder: Sequence[LayerSpec]) -> None:
    """Refuses layers that a decoder, which writes one token at a time, cannot have."""
    names = [layer.name for layer in (*encoder, *decoder)]
    for layer in decoder:
        if names.count(layer.name) > 1:
            raise ConfigError(f"task.decoder: two layers are named {layer.name!r}. Rename one.")
        if getattr(layer, "bidirectional", False) or (isinstance(layer, EmbeddingSpec) and layer is not decoder[0]):
            raise ConfigError(f"task.decoder: {layer.name} can be neither bidirectional nor a second embedding.")
        if isinstance(layer, EmbeddingSpec) and layer.sparse:
            raise ConfigError("task.decoder: only the model's own embedding can be sparse. Remove the key here.")
    require_every_step(decoder, "a decoder")


class Seq2Seq(TokenTask[Seq2SeqSpec]):
    """Trains a decoder with teacher forcing, and predicts by beam search."""

    adds_up_over_time = True

    def _encode(self, model: Model, batch: Batch, ctx: Context) -> Memory:
        """Runs the encoder, and returns what the decoder attends to and starts from."""
        last_mixing = max(model.mixing(), default=0)
        stepwise = slice(last_mixing + 1, None)
        mixed, carried = model.run(slice(last_mixing + 1), Seq(batch.x, batch.lengths), None, ctx)
        pooled = model.pooled(last_mixing, mixed, carried, "last")
        encoded, _ = model.run(stepwise, mixed, None, ctx)
        summary, _ = model.run(stepwise, pooled, None, ctx)
        return model.head.remember(encoded, summary, ctx)

    def _decoder_inputs(self, batch: Batch) -> Seq:
        """Returns the right token before each target, for teacher forcing. The end token also starts a text."""
        y, mask = self.scored_tokens(batch)
        return Seq(jnp.pad(y[:, :-1], ((0, 0), (1, 0)), constant_values=self.tokenizer.end), mask.sum(1))

    def forward(self, model: Model, batch: Batch, carry: ModelCarry | None, ctx: Context) -> tuple[Output, ModelCarry]:
        logits, _ = model.head(self._decoder_inputs(batch), self._encode(model, batch, ctx), None, ctx)
        return logits, {}

    def remainder(self, model: Model, batch: Batch, carry: ModelCarry | None, ctx: Context) -> Remainder | None:
        if model.head.needing_whole():
            return None
        inputs = self._decoder_inputs(batch)
        if not ctx.execution.chunks(inputs):
            return None
        memory = self._encode(model, batch, ctx)

        def forward(chunk: Batch, carry: ModelCarry | None, start: Array) -> tuple[Output, ModelCarry]:
            return model.head(Seq(chunk.x, chunk.lengths), memory, carry, in_chunk(ctx, start))

        return Remainder(forward=forward, batch=batch._replace(x=inputs.values, lengths=inputs.lengths), carried={})

    def predict(self, model: Model, batch: Batch, carry: ModelCarry | None, ctx: Context) -> tuple[Array, ModelCarry]:
        beam = self.spec.beam
        memory = jax.tree.map(lambda array: jnp.repeat(array, beam, axis=0), self._encode(model, batch, ctx))
        banned = np.isin(np.arange(self.tokenizer.size), self.tokenizer.unknown)

        def advance(tokens: Int[Array, " rows"], carry: ModelCarry | None) -> tuple[Array, ModelCarry | None]:
            logits, carry = model.head(Seq(tokens[:, None]), memory, carry, step_by_step(ctx))
            return jnp.where(banned, -jnp.inf, jax.nn.log_softmax(logits[:, 0])), carry

        tokens = beam_search(
            advance,
            batch=len(batch.x),
            beam=beam,
            limit=self.spec.max_length or (self.schema.longest_target or 0) * 5 // 4 + 2,
            end=self.tokenizer.end,
            length_penalty=self.spec.length_penalty,
        )
        return tokens, {}

    def last_prediction(self, model: Model, batch: Batch, ctx: Context) -> Float[Array, ""]:
        """Returns the highest logit of the first token to be written, summed over the examples."""
        one_token = (len(batch.x), 1, 1)
        batch = batch._replace(y=jnp.zeros(one_token, int), mask=jnp.ones(one_token, bool))
        logits, _ = self.forward(model, batch, None, ctx)
        return logits.max(-1).sum()

    def _texts(self, output: Int[np.ndarray, "examples limit"]) -> list[str]:
        return [self.tokenizer.decode(row[row != self.tokenizer.end]) for row in output]

    def decode(self, output: np.ndarray, distribution: bool) -> np.ndarray:
        return np.array(self._texts(output), object)[:, None, None]

    def text_metrics(self, output: np.ndarray, references: list[list[str]]) -> Metrics:
        from sacrebleu.metrics import BLEU

        written = self._texts(output)
        canonical = self.tokenizer.canonical
        wrong = [canonical(text) not in map(canonical, right) for text, right in zip(written, references, strict=True)]
        # sacreBLEU takes every example's first reference, then every second one, with None where there is none.
        by_rank = [list(texts) for texts in itertools.zip_longest(*references)]
        bleu = BLEU(lowercase=self.tokenizer.vocabulary.lowercase, force=True).corpus_score(written, by_rank)
        return {"bleu": float(bleu.score), "sequence_error": float(np.mean(wrong))}

    def report_section(self, run: TrainedRun) -> list[Block]:
        examples = run.held_out
        if examples is None or examples.references is None:
            return []
        written = self._texts(run.predict(examples.first(_SHOWN_SAMPLES)))
        pairs = zip(written, examples.references(), strict=False)
        rows = [{"written": text, "right": " | ".join(right)} for text, right in pairs]
        return [Heading("Text samples"), Table(rows)]

    def why_not_stream(self) -> str | None:
        return "a seq2seq model reads its whole source before it writes"

    def why_not_export(self, distribution: bool) -> str | None:
        return "seq2seq decodes by a search, which is not exported"

    def token_axes(self, weights: Iterable[str]) -> list[TokenAxis]:
        axes = [TokenAxis("head/out/w", 1, "target_vocabulary"), TokenAxis("head/out/b", 0, "target_vocabulary")]
        for name in weights:
            if name.startswith("head/") and name.endswith("/table"):
                axes.append(TokenAxis(name, 0, "target_vocabulary"))
        return axes
