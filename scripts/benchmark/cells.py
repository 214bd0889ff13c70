"""Times the cell compiler: the gallery and the built-in variants on `fused`, beside `autodiff` and PyTorch."""

import argparse
import math
import statistics
import sys
from collections.abc import Mapping, Sequence

from benchmark.report import Rows, figure, shown
from benchmark.worker import CPU, TUNED_ALLOCATOR, Worker

SHAPES = ("32x100x16x128", "4x2048x16x120", "512x32x32x64")  # batch, steps, inputs and units
GALLERY = ("my_lstm", "peephole_lstm", "layer_norm_lstm", "reset_first_gru", "lem", "cornn", "indrnn", "cfc", "lif")
CELLS = (*GALLERY, "slstm", "layer_norm", "projection")
PEERS = ("autodiff", "scan", "PyTorch", "torch.compile")

Contender = tuple[str, str]  # a cell, and the way in which it is computed


def side_by_side(
    contenders: Sequence[Contender],
    workers: Mapping[bool, Worker],
    options: argparse.Namespace,
    shapes: Sequence[str] = SHAPES,
) -> dict[Contender, list[float]]:
    """Returns each contender's median milliseconds on each shape, from rounds in which they take turns."""
    medians: dict[Contender, list[float]] = {contender: [] for contender in contenders}
    for shape in shapes:
        samples: dict[Contender, list[float]] = {contender: [] for contender in contenders}
        for _ in range(options.rounds):
            for cell, way in contenders:
                worker = workers["torch" in way.lower()]
                result = worker.ask("cell_gradient", cell=cell, workload=shape, way=way, seconds=options.seconds)
                if "error" in result:
                    print(f"{cell}, {way}, {shape}: {result['error']}", file=sys.stderr)
                samples[cell, way].append(result.get("ms", math.nan))
        for contender, values in samples.items():
            medians[contender].append(statistics.median(values))
    return medians


def _ratio(slower: Sequence[float], faster: Sequence[float]) -> str:
    """Writes the geometric mean of the ratios on the shapes, and then those ratios."""
    ratios = [a / b for a, b in zip(slower, faster, strict=True)]
    if not all(map(math.isfinite, ratios)):
        return "fails"
    each = ", ".join(f"{ratio:.0f}" if ratio >= 10 else f"{ratio:.2g}" for ratio in ratios)
    return f"{statistics.geometric_mean(ratios):.2f}x ({each})"


def cells(options: argparse.Namespace) -> Rows:
    """Shows how many times as fast as each peer the fused kernel is, for each cell."""
    rows = []
    with Worker(**CPU) as jax_worker, Worker(**CPU, **TUNED_ALLOCATOR) as torch_worker:
        for cell in options.gallery:
            ways = ["fused", *options.cell_peers]
            times = side_by_side([(cell, way) for way in ways], {False: jax_worker, True: torch_worker}, options)
            ours = times[cell, "fused"]
            against = {f"against {way}": _ratio(times[cell, way], ours) for way in options.cell_peers}
            rows.append({"cell": f"`{cell}`", "fused, ms": ", ".join(map(figure, ours)), **against})
            print(rows[-1], file=sys.stderr)
    return shown(rows)


_PAIRS: dict[str, tuple[Contender, Contender]] = {
    "the LSTM as a user's cell, over the built-in": (("my_lstm", "fused"), ("lstm", "fused")),
    "lax.scan, over rnnjax.scan": (("lstm", "lax.scan"), ("lstm", "rnnjax.scan")),
    "the LSTM in bfloat16, over float32": (("lstm", "bfloat16"), ("lstm", "fused")),
    "a user's LEM in bfloat16, over float32": (("lem", "bfloat16"), ("lem", "fused")),
    "the LSTM, over mingru": (("lstm", "fused"), ("mingru", "fused")),
    "mingru on sequential, over fused": (("mingru", "sequential"), ("mingru", "fused")),
    "lru on sequential, over fused": (("lru", "sequential"), ("lru", "fused")),
}


def pairs(options: argparse.Namespace) -> Rows:
    """Compares the times of ways that should cost about the same, or of which one should be well ahead."""
    rows = []
    with Worker(**CPU) as worker:
        for title, (first, second) in _PAIRS.items():
            times = side_by_side([first, second], {False: worker}, options)
            rows.append({"time of": title, "ratio": _ratio(times[first], times[second])})
            print(rows[-1], file=sys.stderr)
    return shown(rows)


def builds(options: argparse.Namespace) -> Rows:
    """Sets the seconds that a new cell's first run spends on the native kernel beside those that XLA needs without."""
    rows = []
    for cell in (name for name in options.gallery if name in GALLERY):
        with Worker(**CPU) as worker:
            spent = worker.ask("cell_build", cell=cell, workload=SHAPES[0])
        if "error" in spent:
            sys.exit(f"{cell}: {spent['error']}")
        titles = {"compiler_s": "generating", "cxx_s": "C++", "check_s": "checking", "xla_s": "XLA, on autodiff"}
        rows.append({"seconds for": f"`{cell}`", **{title: f"{spent[key]:.2f}" for key, title in titles.items()}})
    return shown(rows)
