"""Changes a config before it is validated: by overrides like `optimizer.lr=0.01`, or by merging another into it."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from rnnjax._src.base.errors import ConfigError, suggest
from rnnjax._src.base.log import note
from rnnjax._src.base.spec import Registry
from rnnjax._src.base.yaml_documents import Document, KeyPath, parse_yaml, plain
from rnnjax._src.config.defaults import default_model, layer_list
from rnnjax._src.data.source import SOURCES
from rnnjax._src.engine.optimizers import OPTIMIZERS
from rnnjax._src.nn.layer import LAYERS, LayerSpec, layer_names
from rnnjax._src.nn.layers.user_module import OwnModelSpec
from rnnjax._src.tasks.task import TASKS

_HOW_TO_WRITE = "write it as key=value, like optimizer.lr=0.01."
# An override says how long to train in either unit, so it takes the place of the other one.
_REPLACES: dict[KeyPath, str] = {("train", "steps"): "epochs", ("train", "epochs"): "steps"}
_ALWAYS_PRESENT = ("data", "task", "model", "optimizer", "train", "execution")
_TYPED_SECTIONS: dict[str, Registry[Any]] = {"data": SOURCES, "task": TASKS, "optimizer": OPTIMIZERS}

Override = str | Mapping[str, Any]
Overrides = Sequence[Override] | Mapping[str, Any]


class Change(NamedTuple):
    """A key that was set: its path in the config, and as it was written, where a layer may go by its name."""

    path: KeyPath
    written: KeyPath


def override_list(overrides: Overrides) -> list[Override]:
    """Returns overrides as a list. A bare string is one override, and not a sequence of letters."""
    is_many = isinstance(overrides, Iterable) and not isinstance(overrides, str | Mapping)
    listed: list[Any] = list(overrides) if is_many else [overrides]
    if not all(isinstance(override, str | Mapping) for override in listed):
        raise ConfigError(
            f"overrides must be a list like ['optimizer.lr=0.01'] or a dict like {{'optimizer.lr': 0.01}}, but is "
            f"{overrides!r:.60}."
        )
    return listed


def apply_overrides(document: Document, overrides: Overrides) -> dict[KeyPath, str]:
    """Applies overrides in place, and returns for the path of each key what an error calls its override."""
    places = {}
    for override in override_list(overrides):
        if isinstance(override, str):
            places[apply_override(document, override)] = f"override {override!r}"
            continue
        for key, value in plain(override, "overrides").items():
            places |= _apply_value(document, str(key), value)
    return places


def _apply_value(document: Document, key: str, value: object) -> dict[KeyPath, str]:
    origin = f"override {key!r}"
    return {change.path: origin for change in merge(document, _split_key(key), value, lambda _: origin)}


def apply_override(document: Document, override: str) -> KeyPath:
    """Applies one `key=value`, whose value is YAML, in place. Returns the path of the key."""
    origin = f"override {override!r}"
    key, equals, text = override.partition("=")
    if not equals:
        raise ConfigError(f"{origin}: {_HOW_TO_WRITE}")
    return set_key(document, key, parse_yaml(text, origin), origin)


def merge(document: Document, names: list[str], value: object, place_of: Callable[[KeyPath], str]) -> list[Change]:
    """Sets the key that `names` lead to in place. A section changes only the keys that it has, at any depth.

    `place_of` says where a key was written, for an error.
    """
    place = place_of(tuple(names))
    if not (isinstance(value, dict) and _is_section(names, value)):
        return [Change(path=_set_path(document, list(names), value, place), written=tuple(names))]
    if len(names) == 1 and "type" in value:
        _drop_keys_of_other_type(document, names[0], value["type"], place)
    return [change for key, item in value.items() for change in merge(document, [*names, str(key)], item, place_of)]


def extend(document: Document, own: Document, place_of: Callable[[KeyPath], str]) -> list[Change]:
    """Merges the keys of a config into the `document` that it extends, in place."""
    changes = []
    for key, value in own.items():
        if value is None and key in _ALWAYS_PRESENT:  # a heading whose keys are all commented out
            continue
        changes += merge(document, _split_key(str(key)), value, place_of)
    for change in changes:  # an axis that is set to null leaves the search space
        if change.path[:2] == ("sweep", "space") and len(change.path) == 3:
            space = document["sweep"]["space"]
            if space.get(change.path[2]) is None:
                space.pop(change.path[2], None)
    return changes


def _is_section(names: list[str], value: Document) -> bool:
    """Tells a section, which is merged, from a value that happens to be a mapping, which is replaced whole."""
    if names[:1] == ["model"]:  # layers are reached by name, as in `model: {encoder: {size: 64}}`
        return len(names) == 2 or (len(names) == 1 and "type" not in value)
    return len(names) == 1 or names in (["execution", "mesh"], ["sweep", "space"])


def _drop_keys_of_other_type(document: Document, section: str, new_type: object, place: str) -> None:
    """Removes the keys that a section's new type does not have, such as SGD's momentum under Adam."""
    keys = document.get(section)
    spec = _TYPED_SECTIONS[section].classes.get(str(new_type)) if section in _TYPED_SECTIONS else None
    if spec is None or not isinstance(keys, dict) or keys.get("type") == new_type:
        return
    old_spec = _TYPED_SECTIONS[section].classes.get(str(keys.get("type")))
    foreign = [key for key in keys if key not in spec.model_fields and old_spec and key in old_spec.model_fields]
    for key in foreign:
        del keys[key]
    if foreign:
        note(f"{place}: {new_type!r} has no {', '.join(foreign)}, so that is left out of {section}.")


def set_key(document: Document, key: str, value: object, origin: str) -> KeyPath:
    """Sets a key like `model.encoder.size` in place, and creates the sections on the way. Returns its path."""
    return _set_path(document, _split_key(key), value, origin)


def _set_path(document: Document, names: list[str], value: object, origin: str) -> KeyPath:
    """Sets the key that `names` lead to, after writing out the short forms of `model` and `optimizer`."""
    if not names:
        raise ConfigError(f"{origin}: {_HOW_TO_WRITE}")
    if names[0] == "model":
        document["model"] = layer_list(document.get("model", default_model(document)))
        if len(names) == 2 and _is_key_of_only_model(document["model"], names[1]):
            names.insert(1, "0")
    if names[0] == "optimizer" and isinstance(document.get("optimizer"), str):
        document["optimizer"] = {"type": document["optimizer"]}
    if names == ["optimizer"] and isinstance(value, str):  # a name alone sets the type, and keeps the other keys
        names.append("type")

    parent: Any = document
    path: KeyPath = (names[0],)
    for name in names[1:]:
        if isinstance(parent, dict) and parent.get(path[-1]) is None:
            parent[path[-1]] = {}
        parent = parent[path[-1]]
        path += (_subscript(parent, path, name, origin),)
    parent[path[-1]] = value

    if path in _REPLACES and value is not None:
        parent.pop(_REPLACES[path], None)
    return path


def _is_key_of_only_model(layers: object, name: str) -> bool:
    """Says whether `model.NAME` means an option of a registered model, which is the only entry there."""
    if not isinstance(layers, list) or len(layers) != 1 or not isinstance(layers[0], dict):
        return False
    spec = LAYERS.classes.get(str(layers[0].get("type")), LayerSpec)
    return issubclass(spec, OwnModelSpec) and name not in (*layer_names(layers), "0")


def _split_key(key: str) -> list[str]:
    """Splits a key at its dots and brackets, so that `model[0].size` and `model.0.size` are the same."""
    names = re.findall(r"[^.\[\]\s]+", key)
    if names[:2] == ["sweep", "space"] and names[2:]:  # the keys of a search space have dots of their own
        return ["sweep", "space", ".".join(names[2:])]
    return names


def _subscript(parent: object, path: KeyPath, name: str, origin: str) -> str | int:
    """Returns the key or the index that `name` stands for in `parent`, which is the value at `path`."""
    if isinstance(parent, dict):
        return name
    if not isinstance(parent, list):
        raise ConfigError(f"{origin}: {path[-1]} is the single value {parent!r}, so it has no key {name!r}.")
    layers = layer_names(parent) if path == ("model",) else []
    if name in layers:
        return layers.index(name)
    if name.isdecimal() and int(name) < len(parent):
        return int(name)
    raise ConfigError(f"{origin}: {path[-1]} has no {name!r}. {suggest(name, layers or range(len(parent)))}")
