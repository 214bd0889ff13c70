"""The record of a run as it goes: metrics.jsonl and TensorBoard."""

import contextlib
import json
from pathlib import Path
from typing import Any

from rnnjax._src.run import tensorboard
from rnnjax._src.spec.files import write_atomically


class History:
    """Goes on from `start`: what a killed run logged past its last checkpoint will be logged again."""

    def __init__(self, folder: Path, start: int) -> None:
        self._lines = folder / "metrics.jsonl"
        kept = []
        for line in self._lines.read_bytes().splitlines() if self._lines.exists() else []:
            with contextlib.suppress(ValueError, KeyError, TypeError):  # a line cut short
                if json.loads(line)["step"] <= start:
                    kept.append(line + b"\n")
        write_atomically(self._lines, b"".join(kept))
        self._events = tensorboard.start_events(folder / "tensorboard", start + 1)

    def add(self, record: dict[str, Any], speeds: dict[str, float]) -> None:
        """Speeds stay out of metrics.jsonl, which is the same however often a run is repeated or resumed."""
        with self._lines.open("a") as file:
            file.write(json.dumps(record) + "\n")
        values = {"train/loss": record["train_loss"], "train/lr": record["lr"]}
        values |= {f"train/{name}": value for name, value in speeds.items()}
        values |= {f"val/{name}": value for name, value in record.get("val", {}).items() if name != "count"}
        with self._events.open("ab") as events:
            events.write(tensorboard.scalars(record["step"], values))
