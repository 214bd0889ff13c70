"""Times rnnjax beside PyTorch, Flax and Keras on this machine's CPU. Needs the `peers` extra and an idle machine.

python scripts/bench.py                          # updates, start-up and the parallel cell
python scripts/bench.py updates --workloads long 64x128x32x256 --cells gru
python scripts/bench.py streaming --page         # also writes the result into docs/benchmarks.md

That page describes every part. `accuracy`, `m4` and `series` need the data from scripts/fetch_data.py.
"""

import argparse
import contextlib
import json
import shlex
import statistics
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from benchmark import (
    causes,
    cells,
    forecasts,
    language_model,
    large_data,
    latency,
    matrix_cells,
    page,
    process,
    resuming,
    scale,
    streaming,
    sweeps,
    transcription,
)
from benchmark.report import Rows, draw_chart, figure, markdown, shown
from benchmark.worker import CPU, SCRIPTS, TUNED_ALLOCATOR, Result, Worker
from benchmark.workloads import GATES, WORKLOADS, Workload


class Contender(NamedTuple):
    """A contender is one column of the table of updates."""

    measurement: str  # a function of benchmark.measure
    arguments: dict[str, Any]
    variables: dict[str, str]  # of its process's environment


CONTENDERS = {
    "rnnjax": Contender("trainer", {}, {}),
    "rnnjax scan": Contender("trainer", {"kernel": "scan", "as_command": True}, {}),
    "PyTorch": Contender("peer", {"library": "torch"}, {}),
    "PyTorch tuned": Contender("peer", {"library": "torch"}, TUNED_ALLOCATOR),
    "Flax": Contender("peer", {"library": "flax"}, {}),
    "Keras": Contender("peer", {"library": "keras"}, {}),
}
ACCURACY = {
    "etth1": "mse_scaled",
    "japanese_vowels": "accuracy",
    "mnist1d": "accuracy",
    "cmapss": "rmse",
    "adding": "mse",
    "shakespeare": "loss",
    "shakespeare_mingru": "loss",
    "shakespeare_mamba2": "loss",
    "parity": "accuracy",
    "ptb": "perplexity",
    "g2p": "sequence_error",
    "conll2000": "span_f1",
    "jsb": "loss",
    "digits_ctc": "token_error",
}
STARTUP_UPDATES = 20_000


def _medians(samples: dict[str, list[float]]) -> dict[str, float]:
    return {name: statistics.median(values) for name, values in samples.items() if values}


def updates(options: argparse.Namespace) -> list[Result]:
    """Times a training update of each cell and workload, in rnnjax and in its peers."""
    results = []
    with contextlib.ExitStack() as stack:
        names = [name for name in CONTENDERS if name == "rnnjax" or name in options.against]
        workers = {name: stack.enter_context(Worker(**CPU, **CONTENDERS[name].variables)) for name in names}
        for cell in options.cells:
            for workload in options.workloads:
                results.append(_time_update(workers, cell, workload, options))
                print(_row(results[-1]), file=sys.stderr)
    print(markdown([_row(result) for result in results]) + "\n")
    print(f"Matmul ceiling: {statistics.median(result['ceiling'] for result in results):.0f} GFLOP/s.")
    for cell in options.cells:
        _print_against_flax(results, cell)
    return results


def _time_update(workers: dict[str, Worker], cell: str, workload: str, options: argparse.Namespace) -> Result:
    """Times one update in every contender. A peer that fails is removed from `workers`.

    The contenders take turns, so that a slow minute of the machine falls on all of them.
    """
    samples: dict[str, list[float]] = {name: [] for name in workers}
    ceilings = []
    for _ in range(options.rounds):
        ceilings.append(workers["rnnjax"].ask("ceiling")["gflops"])
        for name, worker in list(workers.items()):
            measurement, arguments, _ = CONTENDERS[name]
            answer = worker.ask(measurement, workload=workload, cell=cell, seconds=options.seconds, **arguments)
            if "error" not in answer:
                samples[name].append(answer["ms"])
            elif name == "rnnjax":
                sys.exit(f"rnnjax failed on {cell} {workload}: {answer['error']}")
            else:
                print(f"{name} is left out from here on: {answer['error']}", file=sys.stderr)
                del workers[name]
    ceiling = statistics.median(ceilings)
    return {"cell": cell, "workload": workload, "ms": _medians(samples), "samples": samples, "ceiling": ceiling}


def _row(result: Result) -> dict[str, str]:
    ms = result["ms"]
    row = {"cell": result["cell"].upper(), "workload": result["workload"], **{name: figure(ms[name]) for name in ms}}
    peers = [ms[name] for name in ms if not name.startswith("rnnjax")]
    if peers:
        row["speed-up"] = f"{min(peers) / ms['rnnjax']:.2f}x"
    gflops = Workload.named(result["workload"]).flops(result["cell"]) / ms["rnnjax"] / 1e6
    return {**row, "of ceiling": f"{gflops / result['ceiling']:.0%}"}


def _print_against_flax(results: list[Result], cell: str) -> None:
    times = [result["ms"] for result in results if result["cell"] == cell]
    for ours in ("rnnjax", "rnnjax scan"):
        ratios = [ms["Flax"] / ms[ours] for ms in times if ours in ms and "Flax" in ms]
        if ratios:
            mean = statistics.geometric_mean(ratios)
            print(f"{cell.upper()}, {ours} against Flax: geometric mean {mean:.2f}x, lowest {min(ratios):.2f}x.")


def parallel(options: argparse.Namespace) -> dict[str, float]:
    """Times minGRU, under each of its kernels, against our own GRU on `long`."""
    ways = {"gru": {"cell": "gru"}}
    for kernel in ("sequential", "chunked", "associative"):
        ways[f"mingru {kernel}"] = {"cell": "mingru", "kernel": kernel}
    samples: dict[str, list[float]] = {name: [] for name in ways}
    with Worker(**CPU) as worker:
        for _ in range(options.rounds):
            for name, way in ways.items():
                answer = worker.ask("trainer", timeout=None, workload="long", seconds=options.seconds, **way)
                samples[name].append(answer["ms"])
    ms = _medians(samples)
    shown([{"long": name, "ms": figure(ms[name]), "speed-up": f"{ms['gru'] / ms[name]:.2f}x"} for name in ms])
    return ms


def startup(options: argparse.Namespace) -> dict[str, float]:
    """Times `tiny` from the shell: imports, compilation, training and, for rnnjax, its run directory."""
    loop = "from benchmark import peers, workloads; peers.torch_peer(workloads.WORKLOADS['tiny'], 'lstm').run({})"
    samples: dict[str, list[float]] = {"rnnjax, empty cache": [], "rnnjax": [], "PyTorch": []}
    for _ in range(min(options.rounds, 3)):
        with tempfile.TemporaryDirectory() as folder:
            tiny = WORKLOADS["tiny"]
            config = large_data.written(tiny.config("lstm", STARTUP_UPDATES), Path(folder), tiny.training_data())
            for name in ("rnnjax, empty cache", "rnnjax"):
                command = ["-m", "rnnjax", "train", config, "--out", f"{folder}/{name}"]
                samples[name].append(process.finished(command, RNNJAX_CACHE_DIR=f"{folder}/cache").seconds)
        samples["PyTorch"].append(process.finished(["-c", loop.format(STARTUP_UPDATES)]).seconds)
    seconds = _medians(samples)
    title = f"tiny, {STARTUP_UPDATES:,} updates"
    shown([{title: name, "s": figure(s), "of PyTorch": f"{s / seconds['PyTorch']:.2f}"} for name, s in seconds.items()])
    return seconds


def accuracy(options: argparse.Namespace) -> Result:
    """Trains the shipped configs on their public data from an empty cache, and sets their scores beside baselines."""
    results = {}
    rows = []
    for name in options.configs:
        with tempfile.TemporaryDirectory() as cache:
            summary = process.trained(str(SCRIPTS.parent / "configs" / f"{name}.yaml"), RNNJAX_CACHE_DIR=cache)
        results[name] = summary
        metric = ACCURACY[name]
        split = "test" if summary["test"] else "val"
        baselines = ", ".join(
            f"`{key}` {metrics[metric]:.4g}" for key, metrics in summary["baselines"].items() if metric in metrics
        )
        rows.append(
            {
                "config": f"`{name}`",
                "metric": f"`{metric}`",
                "score": f"{summary[split][metric]:.4g}",
                "split": split,
                "examples": f"{summary[split]['count']:,}",
                "baselines": baselines,
                "s": f"{summary['seconds']:,.0f}",
            }
        )
        print(rows[-1], file=sys.stderr)
    shown(rows)
    return results


def _cold_and_warm(title: str, generate: Callable[[Path], dict[str, Any]], warm: dict[str, list[str]]) -> Result:
    """Times a run that has to prepare its data, then the `warm` runs, by their overrides, that find it cached."""
    with tempfile.TemporaryDirectory() as folder:
        config = large_data.written(generate(Path(folder)), Path(folder))
        runs = {"empty cache": [], **warm}
        results = {
            name: process.trained(config, *overrides, RNNJAX_CACHE_DIR=f"{folder}/cache")
            for name, overrides in runs.items()
        }
    rows = [
        {
            title: name,
            "s": f"{run['seconds']:.0f}",
            "peak GB": f"{run['peak_bytes'] / 1e9:.2f}",
            "input wait": f"{run['timing']['input_wait_s'] / run['timing']['train_s']:.2%}",
            "test accuracy": f"{run['test']['accuracy']:.3f}",
        }
        for name, run in results.items()
    ]
    shown(rows)
    return results


def corpus(options: argparse.Namespace) -> Result:
    return _cold_and_warm("1 GB of pairs", lambda folder: large_data.pair_corpus(folder, 10**9), {})


def images(options: argparse.Namespace) -> Result:
    warm = {"cached": [], "cached, streamed": ["execution.residency=stream"]}
    return _cold_and_warm("20,000 images", lambda folder: large_data.image_folder(folder, 20_000), warm)


def table(options: argparse.Namespace) -> Rows:
    """Times reading 1 GB of CSV beside pyarrow. Each is timed inside its process, after the imports."""
    timed = "import time; {}; began = time.perf_counter(); {}; print(time.perf_counter() - began)"
    ours = "import rnnjax, rnnjax._src.data.table.preparation; from rnnjax._src.training import job; rnnjax.Config"
    with tempfile.TemporaryDirectory() as folder:
        config = large_data.written(large_data.large_table(Path(folder), 10**9), Path(folder))
        prepare = timed.format(ours, f"job.prepare_data(rnnjax.Config.load({config!r}), None)")
        ways = {
            "pyarrow's read_csv": timed.format("from pyarrow import csv", f"csv.read_csv('{folder}/table.csv')"),
            "rnnjax, empty cache": prepare,
            "rnnjax, cached": prepare,
        }
        runs: dict[str, list[process.Finished]] = {name: [] for name in ways}
        for _ in range(min(options.rounds, 3)):
            with tempfile.TemporaryDirectory() as cache:
                for name, code in ways.items():
                    runs[name].append(process.finished(["-c", code], RNNJAX_CACHE_DIR=cache))
    seconds = {name: statistics.median(float(run.output) for run in runs[name]) for name in ways}
    peaks = {name: max(run.resident_bytes for run in runs[name]) for name in ways}
    return shown(
        [{"1 GB of CSV": name, "s": figure(seconds[name]), "peak GB": f"{peaks[name] / 1e9:.2f}"} for name in ways]
    )


PARTS: dict[str, Callable[[argparse.Namespace], object]] = {
    "updates": updates,
    "startup": startup,
    "latency": latency.latency,
    "parallel": parallel,
    "cells": cells.cells,
    "pairs": cells.pairs,
    "builds": cells.builds,
    "matrix": matrix_cells.matrix,
    "lengths": matrix_cells.lengths,
    "streaming": streaming.streaming,
    "language": language_model.language,
    "transcription": transcription.transcription,
    "accuracy": accuracy,
    "m4": forecasts.m4,
    "series": forecasts.series,
    "corpus": corpus,
    "images": images,
    "table": table,
    "limits": scale.limits,
    "memory": scale.memory,
    "embedding": scale.embedding,
    "shards": scale.shards,
    "growth": scale.growth,
    "fused": sweeps.fused,
    "many": sweeps.many,
    "halving": sweeps.halving,
    "resumed": resuming.resumed,
    "causes": causes.causes,
}


def _is_workload(name: str) -> bool:
    numbers = name.split("x")
    return name in WORKLOADS or (len(numbers) >= 4 and all(map(str.isdecimal, numbers)))


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"any of {', '.join(PARTS)}")
    parser.add_argument(
        "--workloads", nargs="+", default=list(WORKLOADS), help="names, or BATCHxTIMExINPUTSxSIZE[x...]"
    )
    parser.add_argument("--cells", nargs="+", default=list(GATES), choices=GATES)
    parser.add_argument("--against", nargs="*", default=list(CONTENDERS), choices=CONTENDERS)
    parser.add_argument("--gallery", nargs="+", default=list(cells.CELLS), choices=cells.CELLS, help="for cells")
    parser.add_argument("--cell-peers", nargs="*", default=list(cells.PEERS), choices=cells.PEERS, help="for cells")
    parser.add_argument("--configs", nargs="+", default=list(ACCURACY), choices=ACCURACY, help="for accuracy")
    parser.add_argument("--peer-trials", type=int, default=sweeps.TRIALS, help="for fused; fewer are scaled up")
    parser.add_argument("--sweep-seconds", type=float, default=35, help="for resumed: about how long a sweep trains")
    parser.add_argument("--causes", nargs="+", default=list(causes.CAUSES), choices=causes.CAUSES, metavar="CAUSE")
    parser.add_argument(
        "--forecast-python", default=sys.executable, help="for series: a Python with statsforecast and neuralforecast"
    )
    parser.add_argument("--rounds", type=int, default=5, help="samples behind each median")
    parser.add_argument("--seconds", type=float, default=1.5, help="the least length of a sample")
    parser.add_argument("--json", type=Path, default=Path("bench.json"))
    parser.add_argument("--page", action="store_true", help="write the results into docs/benchmarks.md")
    parser.add_argument("--chart", type=Path, help="write a chart of the updates to this image")
    return parser


def _command(part: str, options: argparse.Namespace) -> str:
    """Returns the command that measures a part in the same way. It leaves out the paths of this machine."""
    words = ["python scripts/bench.py", part]
    for name, value in vars(options).items():
        if name not in ("parts", "page", "json", "chart", "forecast_python") and value != _parser().get_default(name):
            words.append(f"--{name.replace('_', '-')} {shlex.join(value) if isinstance(value, list) else value}")
    return " ".join(words)


def _parse_options() -> argparse.Namespace:
    parser = _parser()
    options = parser.parse_args()
    for part in options.parts:
        if part not in PARTS:
            parser.error(f"unknown part {part!r}: choose from {', '.join(PARTS)}")
    for workload in options.workloads:
        if not _is_workload(workload):
            parser.error(
                f"unknown workload {workload!r}: choose from {', '.join(WORKLOADS)}, or write like 64x128x32x256"
            )
    return options


def main() -> None:
    options = _parse_options()
    with Worker(**CPU) as worker:
        machine = worker.ask("machine")
    if "error" in machine:
        sys.exit(f"rnnjax does not start: {machine['error']}")
    versions = ", ".join(f"{library} {version}" for library, version in machine["versions"].items())
    print(f"{machine['hardware']}; {versions}\n")
    results: Result = {"machine": machine}
    for part in options.parts or ["updates", "startup", "parallel"]:
        caption = f"`{_command(part, options)}`, on {machine['hardware']}, with jax {machine['versions']['jax']}."
        with page.written_to_page(part, caption) if options.page else contextlib.nullcontext():
            results[part] = PARTS[part](options)
        options.json.write_text(json.dumps(results, indent=2))
    if options.chart and "updates" in results:
        draw_chart(results["updates"], machine["hardware"], options.chart)


if __name__ == "__main__":
    main()
