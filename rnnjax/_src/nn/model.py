"""A model: the layers of a config in order, with the task's pooling and output head."""

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
from flax import nnx
from jaxtyping import Array, Int, PyTree

from rnnjax._src.base.errors import ConfigError
from rnnjax._src.nn.cells import built_in  # noqa: F401  (each registers its layers)
from rnnjax._src.nn.context import Context, in_chunk
from rnnjax._src.nn.layer import Layer, LayerSpec
from rnnjax._src.nn.layers import conv, dropout, embedding, layer_norm  # noqa: F401  (each registers its layers)
from rnnjax._src.nn.layers.dense import Dense
from rnnjax._src.nn.layers.pooling import Pooled, Pooling, pool, pool_onwards
from rnnjax._src.nn.layers.recurrent import Recurrent
from rnnjax._src.nn.layers.user_module import UserModule
from rnnjax._src.nn.precision import call_rounded
from rnnjax._src.ops.chunks import scan_chunks
from rnnjax._src.ops.sequence import Seq

ModelCarry = Mapping[str, PyTree]  # the carry of each layer, by its name
_ChunkCarry = tuple[ModelCarry | None, Pooled | None]  # what goes from one chunk to the next in a model that pools


@dataclasses.dataclass(frozen=True)
class HeadSpec:
    """Says what a task needs at the two ends of the model.

    Attributes:
        inputs: the number of features going in, or the size of the vocabulary.
        outputs: the number of features coming out.
        pooling: how the steps become one vector, or None for an output at each step.
        head: builds the task's own head from the width of the last layer. With None, the head is a dense layer.
        head_layers: the layers inside that head, such as a decoder's.
        added: whether there is a head. With None there is, unless a user's module has the width of one.
        read_features: the places in x of the features going in, if those are not all of them.
    """

    inputs: int
    outputs: int
    pooling: Pooling | None
    head: Callable[[int, nnx.Rngs], Any] | None = None  # only its own task knows how to call such a head
    head_layers: Sequence[LayerSpec] = ()
    added: bool | None = None
    read_features: Sequence[int] | None = None


def _needs_whole_sequence(layer: Layer) -> bool:
    """Says whether running the layer in chunks of time would change its result."""
    if layer.mixes_time and not layer.causal:
        return True
    # Random streams and batch statistics change with every call.
    return bool(jax.tree.leaves(nnx.state(layer, nnx.Any(nnx.RngState, nnx.BatchStat))))


def _checked_result(name: str, layer: Layer, result: object) -> tuple[Seq, PyTree]:
    """Returns what a layer gave, or explains how a user's layer or cell breaks the contract."""
    if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[0], Seq)):
        raise ConfigError(f"model.{name}: a layer must return (seq.with_values(y), carry), with None for no carry.")
    seq, carry = result
    if seq.values.ndim != 3 or seq.values.shape[2] != layer.outputs:
        raise ConfigError(
            f"model.{name}: it must give [batch, time, {layer.outputs}], but gives {list(seq.values.shape)}. "
            "A cell gives `size` features a step; a layer sets `self.outputs` to how many it gives."
        )
    return seq, carry


class Stack(nnx.Module):
    """Holds named layers, each of which reads the one before.

    Attributes:
        by_name: the layers.
        names: their names, in order.
        inputs: the number of features that the first layer reads.
        outputs: the number of features that the last layer gives.
        strides: for each layer, the number of its input steps for each output step.
        users_layers: the names of the layers that a user wrote.
    """

    def __init__(self, specs: Sequence[LayerSpec], inputs: int, rngs: nnx.Rngs) -> None:
        layers: dict[str, Layer] = {}
        width = inputs
        for spec in specs:
            layers[spec.name] = spec.build(width, rngs)
            width = layers[spec.name].outputs
        self.by_name = nnx.data(layers)
        self.names = tuple(layers)
        self.inputs = inputs
        self.outputs = width
        self.strides = {spec.name: spec.time_stride() for spec in specs}
        self.users_layers = tuple(spec.name for spec in specs if spec.written_by_user)

    def layer(self, index: int) -> Any:
        """Returns the layer at that position, whose class the caller may know."""
        return self.by_name[self.names[index]]

    def mixing(self) -> list[int]:
        """Returns the positions of the layers that mix time steps."""
        return [index for index in range(len(self.names)) if self.layer(index).mixes_time]

    def needing_whole(self, stop: int | None = None) -> int:
        """Returns how many of the first layers must see whole sequences. The rest, up to `stop`, can run in chunks."""
        count = 0
        for index, name in enumerate(self.names[:stop]):
            if _needs_whole_sequence(self.by_name[name]):
                count = index + 1
        return count

    def run(self, part: slice, seq: Seq, carry: ModelCarry | None, ctx: Context) -> tuple[Seq, dict[str, PyTree]]:
        """Runs that slice of the layers, and returns its output and the new carry of each layer in it."""
        carried = {}
        for name in self.names[part]:
            layer_carry = None if carry is None else carry[name]
            with jax.named_scope(name):
                seq, carried[name] = self._run_layer(name, seq, layer_carry, ctx)
            if self.strides[name] > 1:
                ctx = dataclasses.replace(ctx, offset=ctx.offset // self.strides[name])
        return seq, carried

    def _run_layer(self, name: str, seq: Seq, carry: PyTree, ctx: Context) -> tuple[Seq, PyTree]:
        def call(layer: Layer) -> tuple[Seq, PyTree]:
            return _checked_result(name, layer, layer(seq, carry, ctx))

        if name in self.users_layers:
            return call_rounded(self.by_name[name], call, ctx.dtype)
        return call(self.by_name[name])

    def pooled(self, index: int, seq: Seq, carried: ModelCarry, how: Pooling) -> Seq:
        """Pools `seq`, the output of the layer at `index`, into one step."""
        layer = self.layer(index)
        if how == "last" and isinstance(layer, Recurrent):
            return Seq(layer.last_outputs(seq, carried[self.names[index]]))
        return Seq(pool(seq, how))


class Model(Stack):
    """Runs the layers of a config, pools their output if the task asks for that, and applies the head."""

    def __init__(self, specs: Sequence[LayerSpec], head_spec: HeadSpec, rngs: nnx.Rngs) -> None:
        super().__init__(specs, head_spec.inputs, rngs)
        self.pooling = head_spec.pooling
        added = head_spec.added
        if added is None:
            added = not (isinstance(self.layer(-1), UserModule) and self.outputs == head_spec.outputs)
        if head_spec.head is not None:
            self.head = head_spec.head(self.outputs, rngs)
        elif added:
            self.head = Dense(self.outputs, head_spec.outputs, "linear", rngs)
        else:
            self.head = None

    def __call__(self, seq: Seq, carry: ModelCarry | None, ctx: Context) -> tuple[Seq, ModelCarry]:
        """Returns the output and the new carry. A task that has a head of its own calls `features` instead."""
        seq, carried = self.features(seq, carry, ctx)
        if self.head is not None:
            with jax.named_scope("head"):
                seq, _ = self.head(seq, None, ctx)
        return seq, carried

    def features(self, seq: Seq, carry: ModelCarry | None, ctx: Context) -> tuple[Seq, ModelCarry]:
        """Returns what the head reads, which with pooling has one time step, and the new carry."""
        if self.pooling is None:
            return self.run(slice(ctx.execution.skipped, None), seq, carry, ctx)
        # Pool after the last layer that mixes time: what follows then runs once a sequence, not once a step.
        last = max(self.mixing(), default=len(self.names) - 1)
        seq, carried = self._run_and_pool(last, self.pooling, seq, carry, ctx)
        seq, carried_later = self.run(slice(last + 1, None), seq, carry, ctx)
        return seq, carried | carried_later

    def _run_and_pool(
        self, last: int, how: Pooling, seq: Seq, carry: ModelCarry | None, ctx: Context
    ) -> tuple[Seq, dict[str, PyTree]]:
        """Runs the layers up to and including `last`, and pools their output."""
        unchunked = last + 1
        if ctx.execution.chunks(seq):
            unchunked = self.needing_whole(last + 1)
        seq, carried = self.run(slice(unchunked), seq, carry, ctx)

        if ctx.execution.streaming:
            before = None if carry is None else carry["head"]
            carried["head"] = pool_onwards(seq, how, before)
            pooled, _ = carried["head"]
            return Seq(pooled), carried
        if unchunked > last:
            return self.pooled(last, seq, carried, how), carried
        seq, carried_later = self._run_and_pool_in_chunks(slice(unchunked, last + 1), how, seq, carry, ctx)
        return seq, carried | carried_later

    def _run_and_pool_in_chunks(
        self, part: slice, how: Pooling, seq: Seq, carry: ModelCarry | None, ctx: Context
    ) -> tuple[Seq, dict[str, PyTree]]:
        """Pools each chunk of time as it comes, so that the layers' whole output never exists."""

        def run_chunk(before: _ChunkCarry, chunk: Seq, _: None, start: Int[Array, ""]) -> tuple[_ChunkCarry, None]:
            carry_before, pooled_before = before
            chunk, carry_after = self.run(part, chunk, carry_before, in_chunk(ctx, start))
            pooled_after = pool_onwards(chunk._replace(resets=None), how, pooled_before)
            return (carry_after, pooled_after), None

        stride = math.prod(self.strides[name] for name in self.names[part.start :])
        (carried, (pooled, _)), _ = scan_chunks(
            run_chunk, (carry, None), seq, None, ctx.execution.time_chunk or 0, stride
        )
        return Seq(pooled), carried
