"""Lists the changes to a config that are worth trying, the likeliest to help first."""

import json
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax

from rnnjax._src.base.arithmetic import ceil_div
from rnnjax._src.config.root import Config
from rnnjax._src.doctor.experiments import Benchmark
from rnnjax._src.doctor.verdict import Timings, shares
from rnnjax._src.nn.cells.specs import StackSpec
from rnnjax._src.nn.layer import LayerSpec
from rnnjax._src.ops.dispatch import KERNELS
from rnnjax._src.runtime.job import Job

STRIDE = 4
OTHER_KERNELS = 2
_LEFT_TO_THE_PLANNER = (
    "steps_per_dispatch",
    "memory_limit",
    "kernel",
    "micro_batch",
    "time_chunk",
    "residency",
    "cuda_graphs",
    "embedding",
)
_CAUSE_OF_SETTING = {"steps_per_dispatch": "dispatch", "memory_limit": "memory", "residency": "input"}
_KEYS_OF_EVERY_CELL = ("name", "size", "layers", "bidirectional", "dropout")

LayerConfig = dict[str, Any]
Shares = dict[str, float]  # of the run's time, by cause


class Remedy(NamedTuple):
    """A change that may speed a run up.

    Attributes:
        about: its description.
        overrides: those that make it.
        saving: a guess at the share of the run's time that it saves. It only orders the remedies that are tried.
        changes_results: whether the model differs.
    """

    about: str
    overrides: list[str]
    saving: float
    changes_results: bool = False


def remedies(config: Config, benchmark: Benchmark, timings: Timings) -> list[Remedy]:
    """Lists the remedies that suit this run, by how much of its measured time each may save."""
    share_of = shares(timings)
    suited = [
        *_longer_intervals(benchmark.job, timings),
        *_other_execution(benchmark, share_of),
        *_larger_batch(config, benchmark.job, share_of),
        *_other_models(config, benchmark, share_of),
        *_other_kernels(benchmark, share_of),
        _other_precision(config, benchmark, share_of),
    ]
    return sorted(suited, key=lambda remedy: -remedy.saving)


def _on_device(share_of: Shares) -> float:
    """Returns the share of the run that goes to computing updates."""
    return share_of["latency"] + share_of["compute"] + share_of["memory"]


def _in_small_steps(share_of: Shares) -> float:
    """Returns the share of the run that goes to starting work, whatever the size of that work."""
    return share_of["latency"] + share_of["dispatch"]


def _longer_intervals(job: Job, timings: Timings) -> Iterator[Remedy]:
    """Yields rarer checkpoints, rarer validations, and both, where they take over a twentieth of the time."""
    share_of = shares(timings)
    rarer_saves = None
    if share_of["checkpoint"] > 0.05 and job.checkpoint_every:
        rarer_saves = Remedy("save once a minute", ["train.checkpoint_every=null"], share_of["checkpoint"])
        yield rarer_saves
    if share_of["evaluation"] > 0.05:
        every = max(_validation_interval(timings), min(100, job.steps))
        changes_results = "val" in job.dataset.splits  # the updates are the same, but the best is picked among fewer
        rarer_validations = Remedy(
            "validate less often", [f"train.eval_every={every}"], share_of["evaluation"], changes_results
        )
        yield rarer_validations
        if rarer_saves:
            overrides = rarer_saves.overrides + rarer_validations.overrides
            saving = rarer_saves.saving + rarer_validations.saving
            yield Remedy("save and validate less often", overrides, saving, changes_results)


def _validation_interval(timings: Timings) -> int:
    """Returns the power of ten of updates that makes validation at most a hundredth of the time."""
    updates = int(100 * (timings.evaluation + timings.update) / timings.long_dispatches)
    digits = len(str(updates))
    return min(10**digits, timings.schedule.steps)


def _other_execution(benchmark: Benchmark, share_of: Shares) -> Iterator[Remedy]:
    """Yields changes under `execution`, none of which changes the result."""
    execution = benchmark.execution
    plan = benchmark.plan
    set_by_user = [key for key in _LEFT_TO_THE_PLANNER if getattr(execution, key) != "auto"]
    savings = {key: _cost_of_setting(key, share_of) for key in set_by_user}
    for key in set_by_user:
        yield Remedy(f"leave {key} to the planner", [f"execution.{key}=auto"], savings[key])
    if len(set_by_user) > 1:
        yield Remedy(
            "leave all of these to the planner", [f"execution.{key}=auto" for key in set_by_user], max(savings.values())
        )
    if plan.device != "cpu":
        yield Remedy("train on the CPU", ["execution.device=cpu"], _in_small_steps(share_of) / 2)
    elif execution.device == "cpu" and jax.default_backend() != "cpu":
        yield Remedy("train on the accelerator", [f"execution.device={jax.default_backend()}"], share_of["compute"])
    if plan.residency == "stream" and execution.residency == "auto" and share_of["input"] > 0.1:
        yield Remedy("keep the data on the device", ["execution.residency=device"], share_of["input"])
    if plan.device == "gpu" and not plan.cuda_graphs:
        yield Remedy("capture the update in CUDA graphs", ["execution.cuda_graphs=true"], _in_small_steps(share_of) / 2)


def _cost_of_setting(key: str, share_of: Shares) -> float:
    """Guesses the share of the run that is lost because the user has set this key under `execution`."""
    if key in _CAUSE_OF_SETTING:
        return share_of[_CAUSE_OF_SETTING[key]]
    return _on_device(share_of) / 2


def _larger_batch(config: Config, job: Job, share_of: Shares) -> Iterator[Remedy]:
    live = job.dataset.live
    if live and live.batch:  # the source makes its own batches
        return
    if not live and len(job.dataset.splits["train"]) < 2 * job.batch:
        return
    overrides = [f"train.batch_size={2 * job.batch}"]
    if not config.train.epochs:
        overrides.append(f"train.steps={ceil_div(job.steps, 2)}")
    yield Remedy("twice the batch, in half the updates", overrides, _in_small_steps(share_of) / 2, changes_results=True)


def _other_models(config: Config, benchmark: Benchmark, share_of: Shares) -> Iterator[Remedy]:
    """Yields models with fewer sequential steps: a shorter sequence, or cells that run in parallel over time."""
    layers = [{"type": spec.type} | spec.model_dump(exclude_defaults=True) for spec in config.model]
    recurrent = [index for index, spec in enumerate(config.model) if isinstance(spec, StackSpec)]
    if recurrent and _may_be_shortened(benchmark):
        shortened = list(layers)
        shortened.insert(recurrent[0], {"type": "conv1d", "name": "shortener", "size": 32, "stride": STRIDE})
        about = f"a strided conv1d in front, for 1/{STRIDE} of the steps"
        yield Remedy(about, [_model_override(shortened)], (1 - 1 / STRIDE) * _on_device(share_of), changes_results=True)

    parallel = [_with_parallel_cell(spec, layer) for spec, layer in zip(config.model, layers, strict=True)]
    if parallel != layers:
        yield Remedy("a parallel cell", [_model_override(parallel)], _on_device(share_of) / 3, changes_results=True)


def _may_be_shortened(benchmark: Benchmark) -> bool:
    """Says whether the sequences are long, and each is pooled into one answer, which needs no particular step."""
    job = benchmark.job
    if not job.bundle.task.head_spec.pooling or job.dataset.splits["train"].layout.carried:
        return False
    problems = benchmark.planner.heuristics.cost.problems
    return max(problem.time for problem in problems.values()) >= 8 * STRIDE


def _with_parallel_cell(spec: LayerSpec, layer: LayerConfig) -> LayerConfig:
    if not isinstance(spec, StackSpec) or spec.parallel_counterpart is None:
        return layer
    kept = {key: layer[key] for key in _KEYS_OF_EVERY_CELL if key in layer}
    return {"type": spec.parallel_counterpart, **kept}


def _model_override(layers: list[LayerConfig]) -> str:
    return f"model={json.dumps(layers)}"


def _other_kernels(benchmark: Benchmark, share_of: Shares) -> Iterator[Remedy]:
    """Yields the planner's next candidates on this device, among those in which one kernel runs every layer."""
    if benchmark.execution.kernel != "auto":
        return
    chosen = benchmark.plan
    names = dict.fromkeys(plan.kernel for plan in benchmark.planner.candidates() if plan.device == chosen.device)
    others = [name for name in names if name in KERNELS and name != chosen.kernel]
    for name in others[:OTHER_KERNELS]:
        yield Remedy(f"the {name} kernel", [f"execution.kernel={name}"], _on_device(share_of) / 20)


def _other_precision(config: Config, benchmark: Benchmark, share_of: Shares) -> Remedy:
    """Returns the other of the two precisions. bfloat16 tends to be the faster on an accelerator, and not on a CPU."""
    precision = "bfloat16" if config.train.precision == "float32" else "float32"
    faster = "float32" if benchmark.plan.device == "cpu" else "bfloat16"
    saving = share_of["compute"] / 2 if precision == faster else 0.0
    return Remedy(f"multiply in {precision}", [f"train.precision={precision}"], saving, changes_results=True)
