"""Builds a config key by key, and writes it as YAML with the reason for each guess."""

import dataclasses
import json
from typing import Any

from rnnjax._src.base.log import printable
from rnnjax._src.base.spec import as_list
from rnnjax._src.data.schema import TargetLayout
from rnnjax._src.tasks.task import TASKS

_YAML_KEYWORDS = ("true", "false", "null", "yes", "no", "on", "off")
_BLOCK_SECTIONS = ("data", "task")  # these come first, with a line for each key


def _escape(character: str) -> str:
    if character.isprintable():
        return character
    return f"\\U{ord(character):08x}"


def _flow(value: object) -> str:
    """Writes a value as one line of YAML. Text is quoted unless it is a plain word, so no name can become syntax."""
    if isinstance(value, dict):
        entries = [f"{_flow(key)}: {_flow(item)}" for key, item in value.items()]
        return "{" + ", ".join(entries) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(_flow, value)) + "]"
    if isinstance(value, str) and value.isascii() and value.isidentifier() and value.lower() not in _YAML_KEYWORDS:
        return value
    return "".join(map(_escape, json.dumps(value, ensure_ascii=False)))


def one_or_list(names: list[str]) -> str | list[str]:
    """Writes columns as a user would: a single one without a list around it."""
    return names[0] if len(names) == 1 else names


def name_or_number(column: str) -> str | int:
    """Writes a column that is named by its number as that number."""
    return int(column) if column.isdecimal() else column


@dataclasses.dataclass
class Draft:
    """Holds a config in the making. A key is written "section" or "section.key".

    Attributes:
        document: the config so far.
        reasons: why each guessed key has its value.
    """

    document: dict[str, Any] = dataclasses.field(default_factory=dict)
    reasons: dict[str, str] = dataclasses.field(default_factory=dict)

    @property
    def target_layout(self) -> TargetLayout | None:
        """The layout of the targets, if a task has been chosen. Reading the config reports an unknown task."""
        spec = TASKS.classes.get(str(self.value("task.type")))
        return spec.target_layout if spec else None

    @property
    def id_columns(self) -> list[str]:
        """The columns that tell series apart, as `TableOptions.id_columns` has them."""
        return self.columns("data.group" if self.value("data.series") is None else "data.series")

    def columns(self, key: str) -> list[str]:
        """Returns the columns that a key names, of which there are none if it is not set."""
        names = self.value(key)
        return [] if names is None else [str(name) for name in as_list(names)]

    def guess(self, key: str, value: object, reason: str = "") -> None:
        """Sets a key, unless the user or an earlier guess has set it."""
        section, _, name = key.partition(".")
        if name:
            holder = self.document.setdefault(section, {})
        else:
            holder = self.document
            name = section
        if name in holder:
            return
        holder[name] = value
        if reason:
            self.reasons[key] = reason

    def value(self, key: str) -> Any:
        """Returns a whole section, or the value of a key in one, which is None if the key is not set."""
        section, _, name = key.partition(".")
        if not name:
            return self.document[section]
        return self.document.get(section, {}).get(name)

    def guesses(self) -> list[str]:
        """Returns a line for each guess that has a reason."""
        return [f"{key}: {_flow(self.value(key))}: {reason}" for key, reason in self.reasons.items()]

    def text(self) -> str:
        """Writes the config as YAML, with each reason as a comment."""
        sections = [section for section in _BLOCK_SECTIONS if section in self.document]
        sections += [section for section in self.document if section not in _BLOCK_SECTIONS]
        lines = ["# Written by rnnjax init. A comment marks a guess."]
        for section in sections:
            lines += self._section_lines(section)
        return "\n".join(lines) + "\n"

    def _section_lines(self, section: str) -> list[str]:
        content = self.document[section]
        if section in _BLOCK_SECTIONS:
            keys = [self._commented(f"  {key}: {_flow(value)}", f"{section}.{key}") for key, value in content.items()]
            return [f"{section}:", *keys]
        if isinstance(content, list):
            items = [f"  - {_flow(item)}" for item in content]
            return [self._commented(f"{section}:", section), *items]
        return [self._commented(f"{section}: {_flow(content)}", section)]

    def _commented(self, line: str, key: str) -> str:
        reason = printable(" ".join(self.reasons.get(key, "").split()))
        if not reason:
            return line
        return f"{line}  # {reason}"
