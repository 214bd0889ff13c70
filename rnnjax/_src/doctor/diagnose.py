"""Diagnoses one config in about a minute: it measures the run, names the bottleneck, and tries the remedies."""

import dataclasses
import time
from collections.abc import Callable
from typing import Any

from flax import nnx

from rnnjax._src.config.root import Config
from rnnjax._src.doctor import verdict
from rnnjax._src.doctor.advice import RemedyTester, as_sweep
from rnnjax._src.doctor.experiments import Benchmark
from rnnjax._src.doctor.measurements import measure_memory, measure_timings, measure_update
from rnnjax._src.ops.dispatch import KERNELS
from rnnjax._src.planner.memory_report import TooLarge
from rnnjax._src.planner.peak import mesh_peak_flops
from rnnjax._src.runtime.job import Job
from rnnjax._src.tasks.task import Objective

BUDGET_SECONDS = 55  # after this, only the likeliest few remedies are tried, until one helps


def diagnose(
    config: Config,
    job: Job,
    *,
    config_with: Callable[[list[str]], Config],
    module: nnx.Module | None,
    objective: Objective | None = None,
) -> dict[str, Any]:
    """Returns the findings on a run, as `rnnjax doctor --json` prints them.

    Args:
        config: the run's config.
        job: the job that was built from it.
        config_with: reads the config again with more overrides.
        module: the user's own model, if there is one.
        objective: the user's own objective, if Python passed one.
    """
    deadline = time.monotonic() + BUDGET_SECONDS
    try:
        benchmark = Benchmark(job, config.execution, autotuned=True, evaluates=True)
        tester = RemedyTester(benchmark, config=config, config_with=config_with, module=module, objective=objective)
        return _findings(benchmark, tester, deadline)
    except TooLarge as error:
        sentence = f"This run is bound by memory: it cannot start.\n{error}"
        return {"bottleneck": "memory", "verdict": sentence, "memory": error.needs, "advice": []}


def _findings(benchmark: Benchmark, tester: RemedyTester, deadline: float) -> dict[str, Any]:
    first_compile_s = benchmark.first_compile_seconds()
    timings = measure_timings(benchmark)
    update = measure_update(benchmark, timings)
    sweep = as_sweep(benchmark, timings)
    tried, untried = tester.try_remedies(timings, deadline)

    job = benchmark.job
    plan = benchmark.plan
    cost = benchmark.planner.heuristics.cost
    flops = job.batch * cost.flops * job.dataset.splits["train"].computed_share / timings.paced
    peak_share = flops / mesh_peak_flops(benchmark.device, job.bundle.precision, plan.devices, processes=1)
    return {
        "bottleneck": verdict.bottleneck(timings),
        "verdict": verdict.sentence(timings, peak_share, cost.sequential_steps),
        "plan": plan.model_dump() | {"label": plan.label},
        "variants": {
            layer: KERNELS[plan.kernels[layer]].variants(problem)
            for layer, problem in benchmark.planner.heuristics_of(plan).problems().items()
        },
        "shares": verdict.shares(timings),
        "update_ms": update.parts_ms,
        "layers_ms": update.layers_ms,
        "flops": flops,
        "ceiling_share": peak_share,
        "memory": measure_memory(benchmark),
        "expected_s": timings.duration,
        "first_compile_s": first_compile_s,
        "advice": verdict.ranked_advice(tried, timings),
        "as_sweep": sweep,
        "tried": tried,
        "untried": untried,
        "timings": dataclasses.asdict(timings),
    }
