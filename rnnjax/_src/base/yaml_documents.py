"""Reads and writes YAML documents, and says on which line a validation error lies.

`origin` is what an error calls the document: the name of its file, or the override that it came from.
"""

import io
import os
import re
import sys
from collections.abc import Mapping, Sequence
from typing import Any

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails
from ruamel.yaml import YAML
from ruamel.yaml.composer import Composer
from ruamel.yaml.events import AliasEvent
from ruamel.yaml.nodes import MappingNode, Node, ScalarNode, SequenceNode
from ruamel.yaml.representer import RepresenterError, SafeRepresenter

from rnnjax._src.base.errors import ConfigError, suggest

Document = dict[str, Any]  # a config as it is written, before validation
KeyPath = tuple[str | int, ...]  # the keys and list indices that lead to a value, like ("model", 0, "size")
MAX_REPEATED = 100_000  # values; aliases and merge keys can make a short file expand without bound
MAX_DEPTH = 50
MAX_CHARACTERS = 2**18
_CHARACTERS_PER_VALUE = 100  # a long text counts as several values


class _OverLimit(Exception):
    """A document repeats too many values, or is nested too deep."""

    def explained(self, origin: str) -> ConfigError:
        return ConfigError(
            f"{origin}: a config holds at most {MAX_REPEATED:,} repeated values, nested at most {MAX_DEPTH} deep."
        )


class _LimitedComposer(Composer):
    """Counts what each alias stands for as the text is parsed, so that the limits hold before anything is expanded."""

    def __init__(self, loader: YAML) -> None:
        super().__init__(loader)
        self._nesting = 0
        self._values = 0  # so far, with the aliases expanded
        self._repeated = 0  # those of them that came from aliases
        self._values_of: dict[int, int] = {}  # by the id of a node that has an anchor

    def compose_node(self, parent: Node | None, index: Node | int | None) -> Node:
        if self.parser.check_event(AliasEvent):
            node = super().compose_node(parent, index)
            values = self._values_of.get(id(node), MAX_REPEATED + 1)  # an unfinished node contains itself
            self._values += values
            self._repeated += values
            if self._repeated > MAX_REPEATED:
                raise _OverLimit
            return node

        if self._nesting > MAX_DEPTH:
            raise _OverLimit
        values_before = self._values
        self._nesting += 1
        node = super().compose_node(parent, index)
        self._nesting -= 1
        self._values += 1
        if isinstance(node, ScalarNode):
            self._values += len(node.value) // _CHARACTERS_PER_VALUE
        if node.anchor is not None:
            self._values_of[id(node)] = self._values - values_before
        return node


class _EscapingRepresenter(SafeRepresenter):
    """Writes text with line breaks or control characters in double quotes, the only style that keeps them all."""

    def represent_scalar(self, tag: Any, value: Any, style: Any = None, anchor: Any = None) -> Any:
        return super().represent_scalar(tag, value, style if value.isprintable() else '"', anchor)


def _yaml() -> YAML:
    # The pure parser follows YAML 1.2: 1e-3 is a number, `no` is text, and a repeated key is an error.
    yaml = YAML(typ="safe", pure=True)
    yaml.Composer = _LimitedComposer  # type: ignore[assignment]
    yaml.Representer = _EscapingRepresenter
    yaml.default_flow_style = None
    yaml.representer.sort_base_mapping_type_on_output = False
    return yaml


def parse_yaml(text: str, origin: str) -> Any:
    """Parses YAML into dicts, lists and scalars. Whatever is wrong with it is a `ConfigError`."""
    try:
        document = _yaml().load(text)
    except _OverLimit as error:
        raise error.explained(origin) from None
    except Exception as error:  # a tag or a directive that does not suit its value raises almost any type
        mark = getattr(error, "problem_mark", None)
        place = f"{origin}:{mark.line + 1}" if mark else origin
        raise ConfigError(f"{place}: not valid YAML: {getattr(error, 'problem', None) or error}.") from None
    return plain(document, origin)


def dump_yaml(document: object) -> str:
    """Writes a document as YAML that `parse_yaml` reads back as it was, with its keys in their own order."""
    yaml = _yaml()
    yaml.width = sys.maxsize  # a text that is folded over lines does not always come back the same
    text = io.StringIO()
    try:
        yaml.dump(document, text)
    except RepresenterError as error:
        raise ConfigError(
            f"config: {error}. A config that is stored holds only numbers, text, lists and dicts."
        ) from None
    return text.getvalue()


def plain(document: object, origin: str) -> Any:
    """Returns a deep copy made of dicts, lists and Python scalars, as strict validation wants them.

    Only what the copy repeats is limited, so whatever is copied once can be copied again.
    """
    containers: dict[int, object] = {}  # those that have been copied; they are held so that no id is used again
    repeated = 0

    def copy(value: object, depth: int) -> object:
        nonlocal repeated
        if isinstance(value, BaseModel):
            value = value.model_dump()
        if hasattr(value, "tolist"):  # NumPy's arrays and scalars
            value = value.tolist()
        if isinstance(value, os.PathLike):
            return os.fspath(value)
        if isinstance(value, Mapping | list | tuple):
            if id(value) in containers:
                repeated += len(value)
            containers[id(value)] = value
        if repeated > MAX_REPEATED or depth > MAX_DEPTH:
            raise _OverLimit().explained(origin)
        if isinstance(value, Mapping):
            return {_plain_key(key): copy(item, depth + 1) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [copy(item, depth + 1) for item in value]
        return value

    return copy(document, 0)


def _plain_key(key: object) -> object:
    return key.item() if hasattr(key, "item") else key  # as `dict(zip(np.unique(y), weights))` has NumPy's scalars


def format_key_path(path: Sequence[str | int]) -> str:
    """Writes a path as messages show it, like `model[0].size`."""
    return "".join(f"[{key}]" if isinstance(key, int) else f".{key}" for key in path).lstrip(".")


def line_of(text: str, path: KeyPath) -> int:
    """Returns the line, counted from 1, of the deepest key of `path` that the document has."""
    node = _yaml().compose(text)
    line = 0
    for key in path:
        child = _child(node, key)
        if child is None:
            break
        line, node = child
    return line + 1


def _child(node: Node, key: str | int) -> tuple[int, Node] | None:
    """Returns the line on which a key or a list's item begins, and its value. Returns None if there is none."""
    if isinstance(node, MappingNode):
        if key == 0:  # one layer stands for a list of it
            return node.start_mark.line, node
        for key_node, value_node in node.value:
            if key_node.value == key:
                return key_node.start_mark.line, value_node
    if isinstance(node, SequenceNode) and isinstance(key, int) and key < len(node.value):
        item = node.value[key]
        return item.start_mark.line, item
    return None


def explain(error: ValidationError) -> list[tuple[KeyPath, str]]:
    """Returns, for each fault, the key at fault and a sentence that starts with its place."""
    faults = []
    for fault in error.errors():
        path = tuple(fault["loc"])
        message = _message(fault)
        if path:
            message = f"{format_key_path(path)}: {message}"
        if fault["type"] == "rnnjax" and fault["ctx"]["key"]:
            path += (fault["ctx"]["key"],)
        faults.append((path, message))
    return faults


def _message(fault: ErrorDetails) -> str:
    """Rewords one of pydantic's errors for someone who writes YAML."""
    given = fault["input"]
    if fault["type"] == "rnnjax":  # from `spec.invalid`
        return fault["ctx"]["message"]
    if fault["type"] == "missing":
        return "this key is required. Add it."
    if fault["type"] == "literal_error":
        choices = re.findall(r"'([^']*)'", fault["ctx"]["expected"])
        return f"{given!r} is not allowed. {suggest(given, choices)}"
    if fault["type"] == "model_type":
        return f"expected keys and values, but got {given!r}."
    return f"{fault['msg'].replace('Input should', 'it should')}, but is {given!r}."
