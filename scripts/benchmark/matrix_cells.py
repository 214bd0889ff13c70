"""Times the gradient of each matrix-state cell, beside autodiff, a chunkwise version in PyTorch and our LSTM."""

import argparse

from benchmark.cells import side_by_side
from benchmark.report import Rows, figure, shown
from benchmark.worker import CPU, TUNED_ALLOCATOR, Worker
from benchmark.workloads import MATRIX_CELLS

SHAPES = ("8x512x128x128", "2x2048x256x256")  # batch, steps, inputs and units; there are four heads
SHORT_AND_LONG = ("2x2048x128x128", "2x20480x128x128")
KERNELS = ("fused", "chunkwise")


def matrix(options: argparse.Namespace) -> Rows:
    """Shows the milliseconds of each way, and how many times as fast as each of the others `fused` is."""
    rows = []
    with Worker(**CPU) as jax_worker, Worker(**CPU, **TUNED_ALLOCATOR) as torch_worker:
        for cell in MATRIX_CELLS:
            others = {way: (cell, way) for way in ("chunkwise", "autodiff", "PyTorch")} | {"LSTM": ("lstm", "fused")}
            contenders = [(cell, "fused"), *others.values()]
            times = side_by_side(contenders, {False: jax_worker, True: torch_worker}, options, SHAPES)
            row = {"cell": f"`{cell}`", "fused, ms": ", ".join(map(figure, times[cell, "fused"]))}
            for name, other in others.items():
                pairs = zip(times[other], times[cell, "fused"], strict=True)
                row[f"against {name}"] = ", ".join(f"{theirs / ours:.2f}x" for theirs, ours in pairs)
            rows.append(row)
    return shown(rows)


def lengths(options: argparse.Namespace) -> Rows:
    """Shows by what factors time and memory grow at ten times the length."""
    rows = []
    for cell in MATRIX_CELLS:
        row = {"ten times the length": f"`{cell}`"}
        with Worker(**CPU) as worker:
            times = side_by_side([(cell, kernel) for kernel in KERNELS], {False: worker}, options, SHORT_AND_LONG)
            for kernel in KERNELS:
                short_ms, long_ms = times[cell, kernel]
                short, long = (worker.ask("cell_memory", cell=cell, workload=one, way=kernel) for one in SHORT_AND_LONG)
                row[f"{kernel}: time"] = f"{long_ms / short_ms:.1f}x"
                row[f"{kernel}: memory"] = f"{long['bytes'] / short['bytes']:.1f}x"
        rows.append(row)
    return shown(rows)
