"""Measures what a notebook's user waits for: the import, and a second run that differs in one traced value."""

import argparse
import statistics
import time

import numpy as np

from benchmark import process
from benchmark.report import Rows, figure, shown
from benchmark.worker import CPU, Worker

UPDATES = 100
CHANGES = {"learning rate": "optimizer.lr={}e-3", "seed": "seed={}", "dropout rate": "model.dropout.rate=0.1{}"}
IMPORTS = {"ours": "import rnnjax; rnnjax.train", "the stack": "import jax, flax.nnx, optax"}


def second_runs(rounds: int) -> dict[str, dict[str, float]]:
    """Returns, for each change to a first run, the median seconds of a whole further run and of its updates."""
    import rnnjax

    x = np.random.default_rng(0).normal(size=(2000, 32, 8)).astype(np.float32)
    data = {"x": x, "y": x[:, -5:, 0].sum(1)}
    config = {"model": [{"type": "lstm", "size": 64}, {"type": "dropout", "rate": 0.1}], "train": {"steps": UPDATES}}
    rnnjax.train(config, data=data)

    medians = {}
    for name, override in CHANGES.items():
        whole, updates = [], []
        for number in range(2, 2 + rounds):
            began = time.perf_counter()
            run = rnnjax.train(config, data=data, overrides=[override.format(number)])
            whole.append(time.perf_counter() - began)
            updates.append(run.summary["timing"]["train_s"])
        medians[name] = {"whole": statistics.median(whole), "updates": statistics.median(updates)}
    return medians


def _import_seconds(statement: str) -> float:
    timed = f"import time; began = time.perf_counter(); {statement}; print(time.perf_counter() - began)"
    return float(process.finished(["-c", timed]).output)


def _row(waited_for: str, seconds: float, beside: str, other_seconds: float) -> dict[str, str]:
    return {
        "waiting for": waited_for,
        "s": figure(seconds),
        "beside": f"{beside}, {figure(other_seconds)} s",
        "ratio": f"{seconds / other_seconds:.2f}",
    }


def latency(options: argparse.Namespace) -> Rows:
    """Sets the import beside that of JAX, Flax and optax, and a second run beside its own updates."""
    for statement in IMPORTS.values():
        _import_seconds(statement)  # this writes any missing bytecode
    turns = [[_import_seconds(statement) for statement in IMPORTS.values()] for _ in range(options.rounds)]
    ours, stack = map(statistics.median, zip(*turns, strict=True))
    rows = [_row(f"`{IMPORTS['ours']}`", ours, f"`{IMPORTS['the stack']}`", stack)]

    with Worker(**CPU) as worker:
        found = worker.ask("second_runs", rounds=options.rounds)
    if "error" in found:
        raise SystemExit(found["error"])
    for name in CHANGES:
        rows.append(
            _row(f"a second run with another {name}", found[name]["whole"], "its updates", found[name]["updates"])
        )
    return shown(rows)
