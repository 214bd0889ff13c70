"""Fine-tuning with `train.init_from`: chooses the weights of another run that a new one starts from."""

from collections.abc import Mapping

import jax
import numpy as np

from rnnjax._src.base.errors import ConfigError, RunError
from rnnjax._src.base.log import note, say
from rnnjax._src.config.root import Config
from rnnjax._src.data.schema import Schema, Vocabulary
from rnnjax._src.nn.category_embedding import LAYER_NAME
from rnnjax._src.nn.network import Network
from rnnjax._src.runtime.job import ModelBundle
from rnnjax._src.runtime.state import Arrays
from rnnjax._src.storage.run_directory import RunDirectory
from rnnjax._src.storage.saved_run import SavedRun
from rnnjax._src.tasks.task import TokenAxis

_Shaped = Mapping[str, np.ndarray | jax.ShapeDtypeStruct]  # weights by name, or only their shapes


def warm_start_weights(config: Config, bundle: ModelBundle) -> Arrays:
    """Returns the weights to start from: whole layers, matched by name.

    A layer that has the name of a saved one but another form is an error, except for the head, which starts afresh.
    """
    path = config.train.init_from
    if path is None:
        return {}
    source, saved = _read_source(path)
    schema = bundle.task.schema
    _compare_inputs(schema, source.schema)
    if not _head_means_the_same(config, schema, source):
        saved = {name: array for name, array in saved.items() if not name.startswith("head/")}
    for weight, axis, vocabulary in _token_axes(config, bundle):
        if weight in saved:
            old = getattr(source.schema, vocabulary)
            saved[weight] = _match_tokens(saved[weight], axis, old=old, new=getattr(schema, vocabulary))
    _match_columns(saved, bundle, source.schema)
    _match_levels(saved, schema, source.schema)

    fresh = _fresh_layers(bundle.network, saved, source, path)
    taken = {name: saved[name] for name in bundle.network.shapes if _layer_of(name) not in fresh}
    if not taken:
        names = [layer.name for layer in source.config.model]
        raise ConfigError(f"train.init_from: no layer has the name of one in {path}. Those are {names}.")
    for name in config.train.freeze:
        if _layer_of(name) in fresh:
            raise ConfigError(
                f"train.freeze: {name!r} gets no weights from {path}, so it would stay random. Take it off."
            )
    if fresh:
        say(f"starting from the weights of {path}, but afresh in {fresh}.")
    else:
        say(f"starting from the weights of {path}.")
    return taken


def _layer_of(weight: str) -> str:
    return weight.partition("/")[0]


def _read_source(path: str) -> tuple[SavedRun, Arrays]:
    """Opens the other run, and returns it with the weights that it predicts with."""
    try:
        directory = RunDirectory(path)
        source = (directory.refit_of(directory.latest_summary()) or directory).saved_run()
        snapshot = source.latest()
        if snapshot is None:
            raise RunError(f"{path} has no checkpoint yet. Train it first.")
    except RunError as error:
        raise RunError(f"train.init_from: {error}") from None
    return source, dict(snapshot.chosen)


def _is_reordered(new: list[str], old: list[str]) -> bool:
    return new != old and sorted(new) == sorted(old)


def _compare_inputs(new: Schema, old: Schema) -> None:
    """Refuses the same columns in another order, and notes any other difference in the inputs."""
    ours = new.features
    theirs = old.features
    if _is_reordered(ours, theirs):
        raise ConfigError(
            f"train.init_from: that run reads its columns in another order. Set data.inputs: {old.inputs}."
        )
    if len(ours) != len(theirs) and ours and theirs:
        note(f"train.init_from: the two runs differ in the inputs {sorted({*ours} ^ {*theirs})[:10]}.")
    if not new.vocabulary and new.vocab and old.vocab and new.vocab < old.vocab:
        note(
            f"train.init_from: that run has {old.vocab:,} ids. To keep its embedding, give this one vocab: {old.vocab}."
        )
    if ours != theirs and len(ours) == len(theirs):
        pairs = [f"{name!r} for {was!r}" for name, was in zip(ours, theirs, strict=True) if name != was]
        note(f"train.init_from: the inputs are matched by their place: {', '.join(pairs[:10])}.")


def _head_means_the_same(config: Config, schema: Schema, source: SavedRun) -> bool:
    """Says whether each output of the saved head stands for what the same output of the new one does."""
    if _is_reordered(schema.targets, source.schema.targets):
        return False
    return _meaning_of_head(config, schema) == _meaning_of_head(source.config, source.schema)


def _meaning_of_head(config: Config, schema: Schema) -> dict[str, object]:
    vocabulary = schema.target_vocabulary or schema.vocabulary
    return {
        "task": config.task.model_dump(include={"type", *config.task.head_keys}),
        "classes": schema.classes,
        "horizon": schema.horizon,
        "targets": len(schema.targets),
        "tokenizer": vocabulary.kind if vocabulary else None,
    }


def _token_axes(config: Config, bundle: ModelBundle) -> list[TokenAxis]:
    """Lists the axes that run over tokens: that of the text's embedding, and those of the task's head."""
    axes = bundle.task.token_axes(bundle.network.shapes)
    if config.data.holds_text:
        return [TokenAxis(f"{bundle.network.specs[0].name}/table", 0, "vocabulary"), *axes]
    return axes


def _match_columns(saved: Arrays, bundle: ModelBundle, old: Schema) -> None:
    """Matches the tokens of the further columns and the characters of tagged text, in place."""
    new = bundle.task.schema
    layer = bundle.network.specs[0].name
    pairs = zip(old.column_vocabularies, new.column_vocabularies, strict=False)
    tables = {f"{layer}/columns/{number}/table": pair for number, pair in enumerate(pairs)}
    if old.alphabet and new.alphabet:
        tables[f"{layer}/spelling/letters/table"] = (old.alphabet, new.alphabet)
    for weight, (was, now) in tables.items():
        if weight in saved:
            saved[weight] = _match_tokens(saved[weight], 0, old=was, new=now)


def _match_levels(saved: Arrays, new: Schema, old: Schema) -> None:
    """Lets each level of an embedded category keep its vector, in place. A new level starts at the mean."""
    for number, name in enumerate(old.embedded):
        weight = f"{LAYER_NAME}/tables/{number}"
        if weight in saved and name in new.embedded and len(saved[weight]) == len(old.categories[name]):
            was, now = (Vocabulary(kind="word", tokens=schema.categories[name]) for schema in (old, new))
            saved[weight] = _match_tokens(saved[weight], 0, old=was, new=now)


def _match_tokens(array: np.ndarray, axis: int, *, old: Vocabulary | None, new: Vocabulary) -> np.ndarray:
    """Reorders an axis so that each token keeps its own entry under its new id. A new token starts at the mean."""
    if old is None or (old.kind, old.definition) != (new.kind, new.definition):
        raise ConfigError("train.init_from: that run has another tokenizer. Use the same, or rename the embedding.")
    if not new.tokens:
        return array
    specials = array.shape[axis] - len(old.tokens)
    old_ids = {token: token_id for token_id, token in enumerate(old.tokens, specials)}
    with_mean_last = np.concatenate([array, array.mean(axis, keepdims=True)], axis)
    return with_mean_last.take([*range(specials), *(old_ids.get(token, -1) for token in new.tokens)], axis)


def _fresh_layers(network: Network, saved: Arrays, source: SavedRun, path: str) -> list[str]:
    """Lists the layers that get no saved weights, in order."""
    old_types = {layer.name: layer.type for layer in source.config.model}
    new_types = {layer.name: layer.type for layer in network.specs}
    fresh: list[str] = []
    follows_fresh = False
    for layer in network.with_weights:
        old_weights = _weights_of(layer, saved)
        if layer in old_types and old_types[layer] != new_types[layer]:
            difference: str | None = f"its type was {old_types[layer]} and is now {new_types[layer]}"
        else:
            difference = first_difference_in_shape(old_weights, _weights_of(layer, network.shapes))
        if difference and old_weights and layer != "head":
            raise ConfigError(
                f"train.init_from: the layer {layer!r} does not fit that of {path}: {difference}. Restore it, or give "
                "it another name to start it afresh."
            )
        if difference or (layer == "head" and follows_fresh):  # such a head would read other features
            fresh.append(layer)
        follows_fresh = layer in fresh
    return fresh


def _weights_of(layer: str, weights: _Shaped) -> _Shaped:
    return {name: weight for name, weight in weights.items() if name.startswith(f"{layer}/")}


def first_difference_in_shape(old: _Shaped, new: _Shaped) -> str | None:
    """Describes the first weight that only one side has, or that has another shape. Returns None if all agree."""
    for name in {**new, **old}:
        was = list(old[name].shape) if name in old else "absent"
        now = list(new[name].shape) if name in new else "absent"
        if was != now:
            return f"{name} was {was} and is now {now}"
    return None
