"""Measurements that hold for as long as the machine and the libraries stay the same."""

import contextlib
import hashlib
from pathlib import Path
from typing import Any

from rnnjax._src.ops.libraries import cpu_identity
from rnnjax._src.run.devices import versions
from rnnjax._src.spec.cache import cache_dir
from rnnjax._src.spec.files import write_json


def cache_file(kind: str, *facts: Any) -> Path:
    key = hashlib.sha256(repr((facts, versions(), cpu_identity())).encode()).hexdigest()[:32]
    return cache_dir("plans") / f"{kind}-{key}.json"


def remember(file: Path, document: Any) -> None:
    with contextlib.suppress(OSError):  # a full cache only costs time
        write_json(file, document)
