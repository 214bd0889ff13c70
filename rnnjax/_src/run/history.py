"""The record of a run as it goes: metrics.jsonl and TensorBoard."""

import contextlib
import json
from pathlib import Path
from typing import Any

from rnnjax._src.run import tensorboard
from rnnjax._src.spec.files import write_atomically


def read_records(folder: Path) -> list[dict[str, Any]]:
    file, records = folder / "metrics.jsonl", []
    for line in file.read_bytes().splitlines() if file.exists() else []:
        with contextlib.suppress(ValueError, KeyError, TypeError):  # a line cut short
            record = json.loads(line)
            records.append(record | {"step": int(record["step"]), "train_loss": float(record["train_loss"])})
    return records


class History:
    """Goes on from `start`: what a killed run logged past its last checkpoint will be logged again."""

    def __init__(self, folder: Path, start: int) -> None:
        self._lines = folder / "metrics.jsonl"
        kept = [json.dumps(each) + "\n" for each in read_records(folder) if each["step"] <= start]
        write_atomically(self._lines, "".join(kept))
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
