"""Reading text, and writing files so that a crash or a full disk leaves the old content or the new."""

import codecs
import json
import os
import uuid
from pathlib import Path
from typing import Any


def write_atomically(path: Path, content: str | bytes) -> None:
    temporary = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.tmp")
    try:
        with temporary.open("wb") as file:
            file.write(content.encode() if isinstance(content, str) else content)
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def write_json(path: Path, document: Any) -> None:
    write_atomically(path, json.dumps(document, indent=2) + "\n")


def read_text(path: Path, fault: type[Exception]) -> str:
    """UTF-8, or UTF-16 where a byte order mark says so."""
    try:
        content = path.read_bytes()
        return content.decode("utf-16" if content.startswith((codecs.BOM_LE, codecs.BOM_BE)) else "utf-8-sig")
    except OSError as error:
        raise fault(f"{path}: cannot read it: {error.strerror}.") from None
    except UnicodeDecodeError as error:
        line = content[: error.start].count(b"\n") + 1
        raise fault(f"{path}:{line}: this is not UTF-8 text. Save it as UTF-8.") from None
