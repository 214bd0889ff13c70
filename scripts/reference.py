"""Writes rnnjax/config.schema.json and docs/config.md from the config classes. A test checks that both are current."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import rnnjax

ROOT = Path(__file__).parents[1]
Schema = dict[str, Any]
INTRODUCTION = """\
<!-- Written by scripts/reference.py from the docstrings of the config classes. -->
# Config reference

A config is a YAML file or a Python dict. Every key has a default except the data's own. An unknown key is an error that
gives the line and the nearest valid name.

```yaml
seed: 0   # of the initial weights and of dropout
data: {type: table, path: data/ETTh1.csv, time: date, targets: [OT], window: 96}
task: {type: forecast, horizon: 24}
model:
  - {type: lstm, size: 128, name: encoder}
  - {type: dropout, rate: 0.2}
optimizer: {type: adamw, lr: 1e-3, clip_norm: 1.0}
train: {batch_size: 64, steps: 500}
```

An override is `key=value`, with a YAML value: `optimizer.lr=3e-4`, `'data.split=[0.8, 0.2]'`. A layer is found by its
name or its place: `model.encoder.size=64`, `model.0.size=64`. Overriding `train.steps` drops `train.epochs`, and the
other way round.

For completion in an editor, write the JSON Schema beside your configs, and begin each with the line
`# yaml-language-server: $schema=rnnjax.schema.json`. With `--import`, it has [your own parts](custom.md) too.
The package also ships it, as `rnnjax/config.schema.json`.

```sh
rnnjax schema > rnnjax.schema.json
```
"""
MORE = {
    "data": "See [data](data.md), [tables](tables.md) and [text](text.md).",
    "model": "See [models](models.md) for the equations.",
    "execution": "See [performance](performance.md#the-planner) and [memory](memory.md) for how each is chosen.",
    "sweep": "See [sweeps](sweeps.md).",
}


def _alternatives(schema: Schema) -> list[Schema]:
    inner = [
        *schema.get("anyOf", ()),
        *(each for key in ("items", "additionalProperties") if (each := schema.get(key))),
    ]
    return [schema, *(found for each in inner if isinstance(each, dict) for found in _alternatives(each))]


def _rows(keys: Schema, prefix: str, definitions: Schema) -> Iterator[tuple[str, str, str]]:
    for key, schema in keys["properties"].items():
        forms = _alternatives(schema)
        choices = dict.fromkeys(value for each in forms for value in each.get("enum") or each.get("examples") or ())
        default = schema.get("default")
        shown = "" if default in (None, [], {}) else f"`{default if isinstance(default, str) else json.dumps(default)}`"
        listed = f"Values: {', '.join(f'`{each}`' for each in choices)}. " * bool(choices)
        yield (
            prefix + key,
            "required" if key in keys.get("required", ()) else shown,
            (listed + schema.get("description", "")).strip(),
        )
        for nested in (definitions[each["$ref"].rpartition("/")[2]] for each in forms if "$ref" in each):
            if "anyOf" not in nested:
                yield from _rows(nested, f"{prefix}{key}.{'KEY.' * ('additionalProperties' in schema)}", definitions)


def _table(columns: list[str], rows: list[tuple[str, ...]]) -> list[str]:
    lines = [columns, ["---"] * len(columns), *([f"`{key}`", *rest] for key, *rest in rows)]
    return ["", *(f"| {' | '.join(line)} |" for line in lines)]


def _owners(types: list[str], every: list[str]) -> str:
    others = [each for each in every if each not in types]
    if len(others) >= min(len(types), 3):
        return ", ".join(types)
    return f"all but {', '.join(others)}" if others else "all"


def _section(section: Schema, definitions: Schema) -> list[str]:
    """The keys that more types share come first."""
    if "anyOf" not in section:
        return _table(["key", "default", "meaning"], list(_rows(section, "", definitions)))
    every = section["properties"]["type"]["enum"]
    owners = dict.fromkeys(_rows(section, "", definitions), every)
    for kind in (definitions[each["$ref"].rpartition("/")[2]] for each in section["anyOf"]):
        for row in (row for row in _rows(kind, "", definitions) if row[0] != "type"):
            owners[row] = [*owners.get(row, ()), *kind["properties"]["type"]["enum"]]
    rows = sorted(owners, key=lambda row: (-len(owners[row]), every.index(owners[row][0])))
    return _table(
        ["key", "for", "default", "meaning"], [(row[0], _owners(owners[row], every), *row[1:]) for row in rows]
    )


def reference(schema: Schema) -> str:
    lines, definitions = [INTRODUCTION.rstrip()], schema["$defs"]
    for name, section in schema["properties"].items():
        for link in [each["$ref"] for each in _alternatives(section) if "$ref" in each]:
            lines += ["", f"## {name}", "", f"{section['description']} {MORE.get(name, '')}".strip()]
            lines += _section(definitions[link.rpartition("/")[2]], definitions)
    return "\n".join(lines) + "\n"


def generated() -> dict[Path, str]:
    schema = rnnjax.Config.model_json_schema()
    return {
        ROOT / "rnnjax" / "config.schema.json": json.dumps(schema, indent=1) + "\n",
        ROOT / "docs" / "config.md": reference(schema),
    }


if __name__ == "__main__":
    for path, text in generated().items():
        path.write_text(text)
