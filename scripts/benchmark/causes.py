"""Plants a cause of slowness, asks the doctor, and then follows its advice in a real run."""

import argparse
import logging
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

from benchmark.report import Rows, shown
from benchmark.worker import CPU, Worker
from benchmark.workloads import WORKLOADS, Workload

SMALL = Workload(32, 32, 8, (64,))


class Cause(NamedTuple):
    verdict: str
    workload: Workload
    steps: int
    overrides: tuple[str, ...] = ()
    delay: float = 0.0  # of a live source, for each batch


CAUSES = {
    "a slow source": Cause("input", SMALL, 300, delay=0.02),
    "one update a dispatch on tiny": Cause("dispatch", WORKLOADS["tiny"], 8000, ("execution.steps_per_dispatch=1",)),
    "long": Cause("latency", WORKLOADS["long"], 60),
    "long, at batch 1": Cause("latency", WORKLOADS["long"], 100, ("train.batch_size=1",)),
    "wide": Cause("compute", WORKLOADS["wide"], 5),
    "evaluation every step": Cause("evaluation", SMALL, 500, ("train.eval_every=1", "data.split=[0.8, 0.2]")),
    "a checkpoint every step": Cause("checkpoint", SMALL, 100, ("train.checkpoint_every=1",)),
    "a tight memory limit": Cause("memory", WORKLOADS["long"], 25, ("execution.memory_limit=12MiB",)),
    "a run too short to repay compilation": Cause("compile", SMALL, 5),
}


def _data(cause: Cause) -> Any:
    def batches() -> Iterator[Any]:
        batch = cause.workload.data()
        while True:
            time.sleep(cause.delay)
            yield batch

    return (
        batches()
        if cause.delay
        else cause.workload.data(batches=max(2, 2000 // cause.workload.batch // (1 + cause.workload.time // 100)))
    )


def planted(name: str) -> dict[str, Any]:
    import rnnjax

    logging.getLogger("rnnjax").setLevel(logging.ERROR)
    cause = CAUSES[name]
    config, began = cause.workload.config("lstm", cause.steps), time.perf_counter()
    found = rnnjax.doctor(config, data=_data(cause), overrides=cause.overrides).summary
    found["seconds"] = time.perf_counter() - began

    def seconds(*more: str) -> float:
        with tempfile.TemporaryDirectory() as out:
            timing = rnnjax.train(config, data=_data(cause), out=out, overrides=[*cause.overrides, *more]).summary[
                "timing"
            ]
        return timing["train_s"] + timing["evaluation_s"] + timing["checkpoint_s"]

    for advice in found["advice"][:1]:
        found["real"] = statistics.median(seconds() / seconds(*advice["overrides"]) for _ in range(3))
    return found


def causes(options: argparse.Namespace) -> Rows:
    rows = []
    for name in options.causes:
        with Worker(**CPU) as worker:
            found = worker.ask("planted", name=name)
        if "error" in found:
            raise SystemExit(f"{name}: {found['error']}")
        verdict = found["bottleneck"] + f", not {CAUSES[name].verdict}" * (found["bottleneck"] != CAUSES[name].verdict)
        row = {"planted": name, "verdict": verdict, "s": f"{found['seconds']:.0f}", "top advice": "none"}
        for advice in found["advice"][:1]:
            row |= {
                "top advice": advice["about"],
                "promised": f"{advice['speedup']:.2f}x",
                "real": f"{found['real']:.2f}x",
            }
        rows.append(row)
        print(row, found.get("timings"), file=sys.stderr)
    return shown(rows)
