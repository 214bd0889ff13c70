"""The public surface, as one line for each thing that a program may rely on. Run it to write surface.txt again."""

import argparse
import inspect
import json
from pathlib import Path

import rnnjax
from rnnjax._src.cli.main import _parsers

FILE = Path(__file__).with_name("surface.txt")


def _arguments(name, function):
    for at, each in enumerate(inspect.signature(function).parameters.values()):
        place = "keyword" if each.kind in (each.KEYWORD_ONLY, each.VAR_KEYWORD) else f"position {at}"
        yield f"{name}({each.name}): {place}, {'required' if each.default is each.empty else repr(each.default)}"


def python():
    for name in rnnjax.__all__:
        part = getattr(rnnjax, name)
        yield f"rnnjax.{name}"
        if not inspect.isclass(part):
            yield from _arguments(f"rnnjax.{name}", part)
            continue
        yield from (
            f"rnnjax.{name} is a {each.__name__}"
            for each in part.__mro__[1:]
            if each is ValueError or issubclass(each, rnnjax.RnnjaxError)
        )
        called = ("__call__", *["__init__"] * (name == "RNN"))
        for member in (each for each in vars(part) if each in called or not each.startswith(("_", "model_config"))):
            yield f"rnnjax.{name}.{member}"
            if callable(function := getattr(part, member)) and member != "model_json_schema":
                yield from _arguments(f"rnnjax.{name}.{member}", function)


def flags():
    for command, parser in _parsers()[1].items():
        places = [each for each in parser._actions if not each.option_strings]
        for each in (each for each in parser._actions if not isinstance(each, argparse._HelpAction)):
            for flag in each.option_strings or [f"argument {places.index(each)}"]:
                value = "a switch" if each.nargs == 0 else f"takes {each.nargs or 1}"
                required = each.required and each.nargs != "*"
                yield f"rnnjax {command} {flag}: {value}, {'required' if required else repr(each.default)}"
                yield from (f"rnnjax {command} {flag} {choice}" for choice in each.choices or ())


def keys(schema, definitions, path="config"):
    if "$ref" in schema:
        schema = definitions[schema["$ref"].rpartition("/")[2]]
    yield from (f"{path} = {each}" for each in schema.get("enum", schema.get("examples", ())))
    own = schema.get("properties", {})
    for kind in own["type"]["enum"] if "type" in own and "anyOf" not in schema else [None]:
        for key, each in own.items():
            place = f"{path}{f'[{kind}]' * bool(kind)}.{key}"
            if key == "decoder":  # its layers are those of `model`
                each = {"default": each["default"]}
            if not (kind and key == "type"):
                yield f"{place}: {'required' if key in schema.get('required', ()) else json.dumps(each.get('default'))}"
                yield from keys(each, definitions, place)
    for each in (*schema.get("anyOf", ()), schema.get("items"), schema.get("additionalProperties")):
        yield from keys(each, definitions, path) if isinstance(each, dict) else ()


def surface():
    schema = rnnjax.Config.model_json_schema()
    return sorted({*python(), *flags(), *keys(schema, schema["$defs"])})


if __name__ == "__main__":
    FILE.write_text("\n".join(surface()) + "\n")
