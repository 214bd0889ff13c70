"""Reads a config's file and those that it `extends`, and remembers where each key was written."""

import glob
import os
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from rnnjax._src.base.errors import ConfigError, suggest
from rnnjax._src.base.files import user_path
from rnnjax._src.base.text_files import read_text
from rnnjax._src.base.yaml_documents import MAX_CHARACTERS, Document, KeyPath, line_of, parse_yaml, plain
from rnnjax._src.config.overrides import Change, extend

# A wheel carries the built-in configs inside the package; a checkout has them at its top.
_BUILT_IN_FOLDERS = (Path(__file__).parents[1] / "configs", Path(__file__).parents[3] / "configs")
_BESIDE_STORED_CONFIGS = ("meta.json", "sweep.json")
_LONGEST_CHAIN = 100


class _Origin(NamedTuple):
    """Says where a config came from, for its errors."""

    name: str
    text: str | None = None  # None unless it came from a file
    file: Path | None = None

    def place_of(self, path: KeyPath) -> str:
        return self.name if self.text is None else f"{self.name}:{line_of(self.text, path)}"


class WrittenConfig(NamedTuple):
    """A config as dicts and lists, merged over all that it extends.

    Attributes:
        document: the keys, which may be changed without changing the source.
        base: where the config at the end of the chain came from.
        changes: the keys that the others set, the latest last.
    """

    document: Document
    base: _Origin
    changes: list[tuple[Change, _Origin]]

    def place_of(self, path: KeyPath) -> str:
        """Returns the file and the line of the key at `path`, or for a section those of its latest change."""
        for change, origin in reversed(self.changes):
            if path[: len(change.path)] == change.path:
                return origin.place_of(change.written + path[len(change.path) :])
            if change.path[: len(path)] == path:
                return origin.place_of(change.written)
        return self.base.place_of(path)


def read_written(source: Mapping[str, object] | str | os.PathLike[str]) -> WrittenConfig:
    """Reads a dict, a YAML file or "quickstart"."""
    if isinstance(source, str | os.PathLike):
        chain = [_read_file(source, folder=None, place=None)]
    else:
        chain = [(_as_mapping(plain(source, "config"), "config"), _Origin("config"))]

    while (parent := _read_parent(*chain[-1])) is not None:
        _refuse_cycle([origin for _, origin in chain], parent[1])
        chain.append(parent)

    document, base = chain.pop()
    changes = []
    for own, origin in reversed(chain):
        _refuse_steps_with_epochs(own, origin)
        changes += [(change, origin) for change in extend(document, own, origin.place_of)]
    return WrittenConfig(document, base, changes)


def _refuse_steps_with_epochs(own: Document, origin: _Origin) -> None:
    """Refuses a config that sets both. Merging would keep only the later one, and so hide the fault from validation."""
    train = own.get("train")
    if isinstance(train, dict) and train.get("steps") and train.get("epochs"):
        raise ConfigError(f"{origin.place_of(('train', 'epochs'))}: train: steps and epochs are both set. Keep one.")


def _read_parent(document: Document, origin: _Origin) -> tuple[Document, _Origin] | None:
    """Takes `extends` out of a config, and reads the one that it names."""
    name = document.pop("extends", None)
    if name is None:
        return None
    place = f"{origin.place_of(('extends',))}: extends"
    if not isinstance(name, str) or not name:
        raise ConfigError(f"{place}: expected the path of one config file, but got {name!r:.60}.")
    return _read_file(name, folder=origin.file.parent if origin.file else None, place=place)


def _refuse_cycle(chain: list[_Origin], parent: _Origin) -> None:
    assert parent.file is not None
    is_seen = any(origin.file and os.path.samefile(origin.file, parent.file) for origin in chain)
    if is_seen or len(chain) > _LONGEST_CHAIN:
        names = " extends ".join(origin.name for origin in (*chain, parent))
        raise ConfigError(f"{chain[-1].place_of(('extends',))}: extends: this is a cycle: {names}. Remove one link.")


def _read_file(source: str | os.PathLike[str], folder: Path | None, place: str | None) -> tuple[Document, _Origin]:
    """Reads the file that `source` names, relative to `folder`. `place` is that of the `extends` that names it."""
    path = user_path(source, "the config")
    name = os.fspath(source)
    if folder is not None:
        path = folder / path
        name = str(path)
    if not os.path.isfile(path) and str(source) == "quickstart":  # a user's file of that name wins
        candidates = [built_in / "quickstart.yaml" for built_in in _BUILT_IN_FOLDERS]
        path = next(file for file in candidates if file.is_file())
        name = "quickstart"
    if not os.path.exists(path):
        neighbours = glob.glob(os.path.join(glob.escape(os.path.dirname(path)), "*.y*ml"))
        missing = f"{name}: no such config file. {suggest(name, ['quickstart', *neighbours])}"
        raise ConfigError(f"{place}: {missing}" if place else missing)

    limit = MAX_CHARACTERS
    if any((path.parent / meta).is_file() for meta in _BESIDE_STORED_CONFIGS):  # it may come from a large dict
        limit = max(os.path.getsize(path), limit)
    text = read_text(path, ConfigError, limit)
    return _as_mapping(parse_yaml(text, name), name), _Origin(name, text, path)


def _as_mapping(document: object, name: str) -> Document:
    if not isinstance(document, dict):
        raise ConfigError(f"{name}: a config is a mapping with keys like data, task and model, not {document!r:.60}.")
    return document
