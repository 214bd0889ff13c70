"""Lists a config's values under the keys by which an override would set them."""

from collections.abc import Mapping
from typing import Any


def flat_keys(document: Mapping[str, Any], *, layers_by_name: bool = True) -> dict[str, Any]:
    """Flattens a dumped config, as in {"model.encoder.size": 64}. Layers go by name, or else by their position."""
    flat: dict[str, Any] = {}

    def add(prefix: str, value: object) -> None:
        if isinstance(value, Mapping) and value:
            for key, item in value.items():
                add(f"{prefix}.{key}", item)
        else:
            flat[prefix] = value

    for section, keys in document.items():
        if section != "model":
            add(section, keys)
            continue
        for position, layer in enumerate(keys):
            label = layer["name"] if layers_by_name else position
            add(f"model.{label}", {key: value for key, value in layer.items() if key != "name"})
    return flat
