"""Checks and times every kernel on this machine's accelerator, beside PyTorch's cuDNN layers and Flax.

python scripts/gpu_check.py             # under 8 minutes; prints one table and writes gpu_check.json
python scripts/gpu_check.py --small     # one small shape, for a CPU or a first look

Exit status 1 means that a kernel gave a wrong result, failed or was left unchecked. A peer that fails is only reported.
"""

import argparse
import collections
import concurrent.futures
import contextlib
import itertools
import json
import math
import sys
import time
from pathlib import Path
from typing import Any, NamedTuple

from benchmark.features import WAYS
from benchmark.report import figure, markdown
from benchmark.worker import Worker
from benchmark.workloads import GATES, WORKLOADS

Result = dict[str, Any]
SMALL_WORKLOAD = "4x6x3x8x8"
MAX_PARALLEL = 12
SAMPLE_SECONDS = 0.1


class Candidate(NamedTuple):
    name: str
    function: str  # of benchmark.measure
    options: dict[str, Any]


def kernels_of(machine: Result) -> list[tuple[str, str, bool]]:
    """(name in the table, kernel, in CUDA graphs). cuDNN synchronises its stream, which a graph cannot capture."""
    ordered = sorted(
        machine["kernels"], key=lambda kernel: (kernel != "persistent", kernel != "cudnn", kernel == "autodiff")
    )
    graphs = {kernel: machine["platform"] == "gpu" and kernel not in ("cudnn", "fused") for kernel in ordered}
    return [(each + " + graphs" * on, each, on) for each in ordered for on in (False, True)[: 1 + graphs[each]]]


def candidates_of(machine: Result) -> list[Candidate]:
    """What matters most comes first, in case time runs out."""
    if machine["platform"] == "gpu":
        ways = itertools.product({"TF32": False, "fp16": True}.items(), (False, True))
        peers: dict[str, Result] = {
            f"PyTorch cuDNN {name}{' + graph' * graph}": {
                "library": "torch",
                "device": "cuda",
                "half": half,
                "graph": graph,
            }
            for (name, half), graph in ways
        }
    else:
        peers = {"PyTorch CPU": {"library": "torch"}}
    found = [Candidate(name, "peer", options) for name, options in {**peers, "Flax": {"library": "flax"}}.items()]
    ours = itertools.product(kernels_of(machine), ("float32", "bfloat16"))
    for (name, kernel, graphs), precision in sorted(
        ours, key=lambda way: way[1] != "float32" and way[0][1] != "persistent"
    ):
        options = {"kernel": kernel, "precision": precision, "cuda_graphs": graphs, "device": machine["platform"]}
        found.append(Candidate(f"{name} {precision}", "candidate", options))
    return found


class Pool(contextlib.AbstractContextManager):
    """Gives one answer for each request. A failure or a hang costs that answer alone."""

    def __init__(self, processes: int, deadline: float, patience: float) -> None:
        self._workers, self._deadline, self._patience = [Worker() for _ in range(processes)], deadline, patience

    def _ask(self, worker: Worker, request: Result) -> Result:
        if (left := self._deadline - time.monotonic()) < 1:
            return {"skipped": "out of time"}
        result = worker.ask(timeout=min(left, self._patience), **request)
        return {"skipped": "out of time"} if "error" in result and time.monotonic() >= self._deadline else result

    def answers(self, requests: list[Result], timed: bool = False) -> list[Result]:
        """Timed requests go in waves: every worker compiles one, and then they take turns with the device."""
        waiting, results = collections.deque(enumerate(requests)), {}

        def prepare(worker: Worker) -> int | None:
            with contextlib.suppress(IndexError):
                while True:
                    at, request = waiting.popleft()
                    results[at] = self._ask(worker, {**request, "seconds": 0} if timed else request)
                    if timed and not results[at]:
                        return at
            return None

        with concurrent.futures.ThreadPoolExecutor(len(self._workers)) as threads:
            while waiting:
                for worker, at in zip(self._workers, list(threads.map(prepare, self._workers)), strict=True):
                    if at is not None:
                        results[at] = self._ask(worker, {**requests[at], "seconds": SAMPLE_SECONDS})
        return [results[at] for at in range(len(requests))]

    def __exit__(self, *failure: Any) -> None:
        for worker in self._workers:
            worker.close()


def cell_text(result: Result) -> str:
    if "ms" not in result:
        return "FAILED" if "error" in result else "not run" if "skipped" in result else "-"
    peak = result.get("peak_bytes")
    return figure(result["ms"]) + (f" ({figure(peak / 2**20)})" if peak else "")


def conformance_text(results: list[Result]) -> str:
    ran = [each for each in results if "unsupported" not in each]
    passed = sum(not each for each in ran)
    return "-" if not ran else f"{passed}/{len(ran)}" + " FAILED" * any("error" in each for each in ran)


def sweep_text(sweep: Result) -> str:
    if "error" in sweep or "skipped" in sweep:
        return f"{cell_text(sweep)}: {sweep.get('error') or sweep['skipped']}"
    return (
        f"{sweep['trials']} trials of tiny in groups of {sweep['group_size']} take {sweep['wall_s']:.1f} s, "
        f"{sweep['train_s']:.2f} s of it training. One alone trains for {sweep['alone_train_s']:.2f} s."
    )


def table(timings: dict[str, dict[str, Result]], conformance: dict[str, dict[str, Result]]) -> str:
    rows = []
    fastest: dict[tuple[str, str], float] = {}
    for name, results in timings.items():
        checks = conformance.get(name.rpartition(" ")[0], {}).values()
        if all("unsupported" in result for result in results.values()) and not name.endswith("float32"):
            continue  # the float32 row still shows the kernel's conformance
        rows.append({"ms an update (peak MiB)": name, "conformance": conformance_text(list(checks))})
        rows[-1] |= {column: cell_text(result) for column, result in results.items()}
        side = "ours" if checks else name.partition(" ")[0]
        for column, result in results.items():
            if "ms" in result and not any("error" in each or "skipped" in each for each in checks):
                fastest[side, column] = min(result["ms"], fastest.get((side, column), math.inf))
    ratios = {
        column: f"{fastest['PyTorch', column] / ms:.2f}x"
        for (side, column), ms in fastest.items()
        if side == "ours" and ("PyTorch", column) in fastest
    }
    return markdown([*rows, {"ms an update (peak MiB)": "our best against PyTorch's", **ratios}])


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--small", action="store_true")
    parser.add_argument("--kernels", nargs="+", help="only these")
    parser.add_argument("--workloads", nargs="+", default=list(WORKLOADS), help="names, or BATCHxTIMExINPUTSxSIZE")
    parser.add_argument("--minutes", type=float, default=7.5, help="what does not fit is marked 'not run'")
    parser.add_argument("--json", type=Path, default=Path("gpu_check.json"))
    options, began = parser.parse_args(argv), time.monotonic()
    with Worker() as worker:
        machine = worker.ask("machine", timeout=120)
    if "error" in machine:
        sys.exit(f"JAX does not start: {machine['error']}")
    machine["kernels"] = [each for each in machine["kernels"] if each in (options.kernels or [each])]
    print(f"device: {machine['hardware']}" + ": no accelerator was found" * (machine["platform"] == "cpu"), flush=True)

    cases = machine["cases"][:: len(machine["cases"]) - 1 if options.small else 1]  # the first and the last, or all
    checks = {
        (name, case): {"function": "conformance", "kernel": kernel, "case": case, "cuda_graphs": graphs}
        for case, (name, kernel, graphs) in itertools.product(cases, kernels_of(machine))
    }
    shapes = list(itertools.product(GATES, [SMALL_WORKLOAD] if options.small else options.workloads))
    runs = {
        (each.name, f"{cell} {workload}"): {
            "function": each.function,
            "cell": cell,
            "workload": workload,
            **each.options,
        }
        for each, (cell, workload) in itertools.product(candidates_of(machine), shapes)
    }
    ways = list(WAYS)[: 1 if options.small else None]
    checks |= {("whole runs", way): {"function": "same_result", "way": way} for way in ways}
    processes = min(max(machine["cores"] * 3 // 4, 2), MAX_PARALLEL)
    with Pool(processes, began + 60 * options.minutes, patience=120) as pool:
        checked = pool.answers(list(checks.values()))
        (sweep,) = pool.answers([{"function": "fused_sweep", "small": options.small}])
        timed = pool.answers(list(runs.values()), timed=True)

    report: Result = {"machine": machine, "conformance": {}, "timings": {}, "sweep": sweep}
    report["seconds"] = time.monotonic() - began
    wrong = any("skipped" in result for result in (*checked, sweep)) or "error" in sweep
    for part, requests, results in (("conformance", checks, checked), ("timings", runs, timed)):
        for ((name, column), request), result in zip(requests.items(), results, strict=False):
            report[part].setdefault(name, {})[column] = result
            if "error" in result:
                print(f"{name}, {column}: {result['error']}", file=sys.stderr)
                wrong |= request["function"] != "peer"
    options.json.write_text(json.dumps(report, indent=2))
    print(table(report["timings"], report["conformance"]))
    agreeing = conformance_text(list(report["conformance"]["whole runs"].values()))
    print(f"Whole runs that equal a plain one ({', '.join(ways)}): {agreeing}")
    print(f"Fused sweep: {sweep_text(sweep)}")
    if missed := sum("skipped" in result for result in (*checked, *timed)):
        print(f"{missed} checks and timings were not run for lack of time. Run it again, with its cache now warm.")
    print(f"Took {report['seconds']:.0f} s. '-' is unsupported; every reason is in {options.json}.")
    return int(wrong)


if __name__ == "__main__":
    sys.exit(main())
