"""A model as pure functions of flat parameters, which is all that the engine and checkpoints see."""

import copy
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Key

from rnnjax._src.base.errors import ConfigError, suggest
from rnnjax._src.nn.example_keys import give_example_keys
from rnnjax._src.nn.layer import Layer, LayerSpec
from rnnjax._src.nn.layers.dense import Dense
from rnnjax._src.nn.layers.embedding import EmbeddingSpec
from rnnjax._src.nn.layers.recurrent import Recurrent
from rnnjax._src.nn.layers.user_module import BoundModuleSpec, UserModule
from rnnjax._src.nn.model import HeadSpec, Model

Params = dict[str, Array]  # by flat names, like "encoder/layer0/w"
_UNNAMED = ("by_name", "by_user")  # attributes that only hold other modules, and stay out of the names


class _Leaf(NamedTuple):
    """One array of a module's state, with its flat name and the variable that holds it."""

    name: str
    variable: nnx.Variable
    array: Array  # or only its shape and type


def _leaves(state: nnx.State, *prefix: str) -> list[_Leaf]:
    """Names each array of a state, in the order of `jax.tree.leaves`."""
    leaves = []
    for path, variable in nnx.to_flat_state(state):
        parts = [str(part) for part in (*prefix, *path) if part not in _UNNAMED]
        for index, array in enumerate(jax.tree.leaves(variable)):
            # Of a variable that holds several arrays, all but the first are numbered.
            name = "/".join([*parts, str(index)] if index else parts)
            leaves.append(_Leaf(name=name, variable=variable, array=array))
    return leaves


def dropout_rates(specs: Sequence[LayerSpec], head_spec: HeadSpec) -> dict[str, float]:
    """Returns the dropout rates that are above 0, by "layer.key"."""
    layers = (*specs, *head_spec.head_layers)
    return {f"{spec.name}.{key}": rate for spec in layers for key, rate in spec.rates().items() if rate}


def _prefixes(name: str) -> set[str]:
    """Returns "a", "a/b" and "a/b/c" for "a/b/c"."""
    parts = name.split("/")
    return {"/".join(parts[: count + 1]) for count in range(len(parts))}


def _not_frozen(names: list[str], frozen: Sequence[str]) -> list[str]:
    """Returns the names that lie under no entry of `train.freeze`, and checks those entries."""
    prefixes = {prefix for name in names for prefix in _prefixes(name)}
    for entry in frozen:
        if entry not in prefixes:
            layers_first = sorted(prefixes, key=lambda prefix: (prefix.count("/"), prefix))
            raise ConfigError(f"train.freeze: the model has no weights under {entry!r}. {suggest(entry, layers_first)}")
    trained = [name for name in names if _prefixes(name).isdisjoint(frozen)]
    if frozen and not trained:
        raise ConfigError("train.freeze: nothing is left to train. Take a layer, or 'head', off the list.")
    return trained


def _is_bidirectional(layer: Layer) -> bool:
    return any(isinstance(part, Recurrent) and part.directions == 2 for _, part in nnx.iter_graph(layer))


class Network:
    """Turns a flat dict of arrays into a `Model` and back. It holds shapes, and no weights.

    Attributes:
        specs: the config of each layer.
        abstract_model: the model with shapes in place of arrays.
        rates: the dropout rates that are above 0, by "layer.key".
        shapes: every array that is stored, which is all but the random streams.
        trained: the names of those that are an `nnx.Param` and not frozen.
        statistics: the names of the batch statistics.
        sparse: the name of the table of a sparse embedding, or None.
        with_weights: the names of the layers that have weights, in order, and "head" if that has.
        takes_shards: the weights whose layer multiplies by their rows where those lie, so they need not be gathered.
    """

    def __init__(self, specs: Sequence[LayerSpec], head_spec: HeadSpec, frozen: Sequence[str] = ()) -> None:
        self.specs = tuple(specs)
        self.rates = dropout_rates(specs, head_spec)
        self._head_spec = head_spec
        self.abstract_model = nnx.eval_shape(lambda: Model(specs, head_spec, nnx.Rngs(0)))
        self._graph, state = nnx.split(self.abstract_model)
        self._leaves = _leaves(state)
        self._structure = jax.tree.structure(state)

        stored = [leaf for leaf in self._leaves if not isinstance(leaf.variable, nnx.RngState)]
        self.shapes = {leaf.name: jax.ShapeDtypeStruct(leaf.array.shape, leaf.array.dtype) for leaf in stored}
        self.trained = _not_frozen([leaf.name for leaf in stored if isinstance(leaf.variable, nnx.Param)], frozen)
        self.statistics = [leaf.name for leaf in stored if isinstance(leaf.variable, nnx.BatchStat)]

        self.sparse: str | None = None
        if isinstance(specs[0], EmbeddingSpec) and specs[0].sparse:
            self.sparse = f"{specs[0].name}/table"

        owners = {name.partition("/")[0] for name in self.shapes}
        in_order = [*(spec.name for spec in specs), "head"]
        self.with_weights = [name for name in in_order if name in owners]
        modules = {**self.abstract_model.by_name, "head": self.abstract_model.head}
        self.takes_shards = {f"{name}/w" for name, module in modules.items() if type(module) is Dense}

    def with_rates(self, specs: Sequence[LayerSpec], head_spec: HeadSpec) -> "Network":
        """Returns the network of layers that differ from these only in their dropout rates, without tracing them."""
        network = copy.copy(self)
        network.specs = tuple(specs)
        network.rates = dropout_rates(specs, head_spec)
        return network

    def given(self) -> Params:
        """Returns the present weights of a user's module, from which training starts."""
        params: Params = {}
        for spec in self.specs:
            if isinstance(spec, BoundModuleSpec) and spec.module is not None:
                leaves = _leaves(nnx.state(spec.module), spec.name)
                params |= {leaf.name: leaf.array for leaf in leaves if leaf.name in self.shapes}
        return params

    def may_draw(self) -> bool:
        """Says whether training may use random numbers: for dropout, zoneout, or in a user's own code."""
        parts = [part for _, part in nnx.iter_graph(self.abstract_model)]
        has_streams = any(isinstance(part, nnx.RngState) for part in parts)
        has_zoneout = any(isinstance(part, Recurrent) and part.zoneout for part in parts)
        # A user's layer or objective is handed the keys, where a plain module is not.
        gets_keys = any(isinstance(getattr(spec, "module", None), Layer) for spec in self.specs)
        gets_keys |= any(isinstance(spec, BoundModuleSpec) and spec.is_held for spec in self.specs)
        gets_keys |= any(spec.written_by_user and not isinstance(spec, BoundModuleSpec) for spec in self.specs)
        return bool(self.rates) or has_streams or has_zoneout or gets_keys

    def init(self, key: Key[Array, ""]) -> Params:
        """Draws the initial value of every stored array."""
        return self.read(Model(self.specs, self._head_spec, nnx.Rngs(key)), list(self.shapes))

    def read(self, model: Model, names: Sequence[str]) -> Params:
        """Returns the arrays of these names, as the model holds them now."""
        if not names:
            return {}
        arrays = {leaf.name: leaf.array for leaf in _leaves(nnx.state(model))}
        return {name: arrays[name] for name in names}

    def bind(
        self, params: Params, keys: Key[Array, " batch"] | None = None, update_key: Key[Array, ""] | None = None
    ) -> Model:
        """Returns the model with these weights.

        With a key for each example it is in training mode, and those seed the random streams of a user's own parts.
        `update_key` is as in `Context`.
        """
        arrays = []
        for index, leaf in enumerate(self._leaves):
            if isinstance(leaf.variable, nnx.RngKey):
                seed = jax.random.key(0) if keys is None else keys[0]
                arrays.append(jax.random.split(jax.random.fold_in(seed, index), leaf.array.shape))
            elif leaf.name in self.shapes:
                arrays.append(params[leaf.name])
            else:  # the counter of a random stream
                arrays.append(jnp.zeros(leaf.array.shape, leaf.array.dtype))

        model = nnx.merge(self._graph, jax.tree.unflatten(self._structure, arrays), copy=True)
        if keys is None:
            model.eval()
            return model
        model.train()
        give_example_keys(model, keys, update_key)
        return model

    def require_causal(self, purpose: str, carried: bool = True) -> None:
        """Raises if a layer reads future steps or, with `carried`, cannot pass its state from call to call."""
        for name, layer in self.abstract_model.by_name.items():
            if _is_bidirectional(layer):
                raise ConfigError(
                    f"model.{name}: a bidirectional layer reads the steps to come, which {purpose} does not have. "
                    "Train with bidirectional: false."
                )
            if carried and isinstance(layer, UserModule) and not {"carry", "resets"} <= set(layer.takes):
                raise ConfigError(
                    f"model: {purpose} carries the state from call to call. Let the module's __call__ take `carry` "
                    "and `resets` and return (y, carry), as rnnjax.RNN does, or train with data.carry: false."
                )
