"""Sweeps as whole processes, from an empty cache of compiled programs."""

import argparse
import concurrent.futures
import os
import tempfile
import time
from pathlib import Path
from typing import Any

from benchmark import large_data, process
from benchmark.report import Rows, figure, shown
from benchmark.worker import SCRIPTS
from benchmark.workloads import WORKLOADS, Workload

TRIALS, UPDATES, HELD_OUT = 256, 2000, 100
SPACE = {"optimizer.lr": {"log_uniform": [1e-4, 1e-2], "points": 32}, "seed": list(range(TRIALS // 32))}
_TORCH = """
import os; os.sched_setaffinity(0, [{core}])
import torch; torch.set_num_threads(1)
from benchmark import peers, workloads
for _ in range({trials}): peers.torch_peer(workloads.WORKLOADS['tiny'], 'lstm').run({updates})
"""
_LOOP = """
import rnnjax
for at in range({trials}): rnnjax.train({config!r}, overrides=[f'seed={{at}}', f'optimizer.lr={{1e-4 * (1 + at)}}'])
"""


def tiny_sweep(**keys: Any) -> tuple[dict[str, Any], Any]:
    data, config = WORKLOADS["tiny"].training_data(), WORKLOADS["tiny"].config("lstm", UPDATES)
    config["data"]["split"] = [len(data["x"]) - HELD_OUT, HELD_OUT]
    return config | {"sweep": {"sampler": "grid", "space": SPACE, **keys}}, data


def _swept(config: str, *overrides: str) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as cache:
        return process.trained(config, *overrides, command="sweep", RNNJAX_CACHE_DIR=cache)


def fused(options: argparse.Namespace) -> Rows:
    """The peers do `--peer-trials` trials. The rate for all is worked out from that and their start-up."""
    cores, trials = sorted(os.sched_getaffinity(0)), options.peer_trials

    def in_torch(count: int) -> float:
        began, scripts = (
            time.perf_counter(),
            (_TORCH.format(core=at, trials=count // len(cores), updates=UPDATES) for at in cores),
        )
        with concurrent.futures.ThreadPoolExecutor(len(cores)) as pool:
            list(pool.map(lambda script: process.finished(["-c", script]), scripts))
        return time.perf_counter() - began

    def in_a_loop(count: int) -> float:
        return process.finished(["-c", _LOOP.format(trials=count, config=config)]).seconds

    with tempfile.TemporaryDirectory() as folder:
        settings, data = tiny_sweep()
        config = large_data.written(settings, Path(folder), data)
        seconds = {"rnnjax sweep": _swept(config)["seconds"]}
        in_a_loop(1)  # compiles
        for name, run in {"rnnjax.train in a loop": in_a_loop, "PyTorch, a process for each core": in_torch}.items():
            few, more = run(len(cores)), run(trials)
            seconds[name] = more + (TRIALS - trials) * (more - few) / (trials - len(cores))
    return shown(
        [
            {f"{TRIALS} trials of tiny": name, "s": figure(s), "trials an hour": figure(3600 * TRIALS / s)}
            | {"the sweep is": f"{s / seconds['rnnjax sweep']:.1f}x"}
            for name, s in seconds.items()
        ]
    )


def many(options: argparse.Namespace) -> Rows:
    space = {**SPACE, "seed": {"int": [0, 999]}, "train.batch_size": [8, 16, 32], "model.lstm.size": [16, 32]}
    config = {
        "model": [{"type": "lstm"}],
        "train": {"steps": 2000},
        "sweep": {"pruner": "halving", "space": space | {"optimizer.lr": {"log_uniform": [1e-4, 1e-1]}}},
    }
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        file = large_data.written(config, Path(folder), Workload(2000, 16, 4, ()).data())
        for trials in (2000, 10_000):
            done = _swept(file, f"sweep.trials={trials}")
            worked = sum(s for part, s in done["timing"].items() if part != "wall_s")
            rows.append(
                {
                    "trials": f"{len(done['trials']):,}",
                    "s": figure(done["seconds"]),
                    **{part: f"{done['timing'][f'{part}_s'] / worked:.0%}" for part in ("compile", "bookkeeping")},
                    "peak GB, all processes": f"{done['peak_bytes'] / 1e9:.2f}",
                }
            )
    return shown(rows)


def halving(options: argparse.Namespace) -> Rows:
    config = str(SCRIPTS.parent / "configs" / "mnist1d_sweep.yaml")
    runs = {pruner: _swept(config, f"sweep.pruner={pruner}") for pruner in ("none", "halving")}
    return shown(
        [
            {"MNIST-1D, pruner": name, "best validation accuracy": f"{each['best']['value']:.2%}"}
            | {"s": figure(each["seconds"]), "share": f"{each['seconds'] / runs['none']['seconds']:.2f}"}
            for name, each in runs.items()
        ]
    )
