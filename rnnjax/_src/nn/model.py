"""The layers of a config in order, with the task's pooling and output head."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import jax
from flax import nnx
from jaxtyping import Array

from rnnjax._src.nn import conv, recurrent_specs  # noqa: F401  (each registers its layers)
from rnnjax._src.nn.layer import Context, Layer, LayerSpec
from rnnjax._src.nn.pooling import Pooling, pool
from rnnjax._src.nn.recurrent import Recurrent
from rnnjax._src.nn.stepwise import Dense
from rnnjax._src.ops.sequence import Seq

Params = dict[str, Array]  # flat: "encoder/layer0/w"
ModelCarry = Mapping[str, Any]  # by layer name


@dataclasses.dataclass(frozen=True)
class Ends:
    """What a task asks of the model: the width going in (or the vocabulary), coming out, and how to pool."""

    inputs: int
    outputs: int
    pooling: Pooling | None  # None for one output per step


class Model(nnx.Module):
    def __init__(self, specs: Sequence[LayerSpec], ends: Ends, rngs: nnx.Rngs) -> None:
        width = ends.inputs
        layers: list[Layer] = []
        for spec in specs:
            layers.append(spec.build(width, rngs))
            width = layers[-1].outputs
        self.layers = nnx.List([*layers, Dense(width, ends.outputs, "linear", rngs)])
        self.names = (*(spec.name for spec in specs), "head")
        self.pooling = ends.pooling
        # Pool after the last layer that mixes time: what follows then runs once a sequence, not once a step.
        self.pool_after = max((at for at, layer in enumerate(layers) if layer.mixes_time), default=len(layers) - 1)

    def __call__(self, seq: Seq, carry: ModelCarry | None, ctx: Context) -> tuple[Seq, ModelCarry]:
        """With pooling, the result has one time step."""
        carried = {}
        for at, (name, layer) in enumerate(zip(self.names, self.layers, strict=True)):
            with jax.named_scope(name):
                seq, carried[name] = layer(seq, None if carry is None else carry[name], ctx)
            if self.pooling is not None and at == self.pool_after:
                if self.pooling == "last" and isinstance(layer, Recurrent):
                    seq = Seq(layer.last_outputs(seq, carried[name]))
                else:
                    seq = Seq(pool(seq, self.pooling))
        return seq, carried


class Network:
    """A model as two pure functions of flat parameters, which is all that the engine and checkpoints see."""

    def __init__(self, specs: Sequence[LayerSpec], ends: Ends) -> None:
        self._specs, self._ends = tuple(specs), ends
        self.rates = {f"{spec.name}.{key}": rate for spec in specs for key, rate in spec.rates().items() if rate}
        self._graph, state = nnx.split(nnx.eval_shape(lambda: Model(specs, ends, nnx.Rngs(0))))
        names = [*(spec.name for spec in specs), "head"]
        self._names = [
            "/".join([names[int(str(path[1]))], *map(str, path[2:])]) for path, _ in nnx.to_flat_state(state)
        ]
        leaves, self._structure = jax.tree.flatten(state)
        self.shapes = {
            name: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype) for name, leaf in zip(self._names, leaves, strict=True)
        }

    def init(self, key: Array) -> Params:
        state = nnx.state(Model(self._specs, self._ends, nnx.Rngs(key)))
        return dict(zip(self._names, jax.tree.leaves(state), strict=True))

    def bind(self, params: Params) -> Model:
        return nnx.merge(
            self._graph, jax.tree.unflatten(self._structure, [params[name] for name in self._names]), copy=True
        )
