"""What one example costs, read from the traced model. Tracing also finds wrong shapes, before any compilation."""

import dataclasses
import math
from collections.abc import Iterator
from typing import Any

import jax
import jax.extend
import numpy as np

from rnnjax._src.data.examples import Examples, gather
from rnnjax._src.nn.layer import Context
from rnnjax._src.ops.kernel import Problem
from rnnjax._src.ops.native import cores
from rnnjax._src.run.assembly import Parts


@dataclasses.dataclass(frozen=True)
class Cost:
    problems: dict[str, Problem]  # by recurrent layer, for one example
    flops: float  # of an example's matmuls, forwards and backwards
    activation_bytes: float  # kept for an example's backward pass, roughly
    parameters: int

    def step_seconds(self, platform: str, rows: int) -> float:
        """A guess, good to a small factor. It uses no clock, so a plan that follows from it is repeatable."""
        sequential = sum(each.time * each.layers * each.directions for each in self.problems.values())
        if platform == "cpu":
            return rows * self.flops / (60e9 * cores()) + sequential * 1e-6 + self.parameters * 3e-9 + 1e-5
        return rows * self.flops / 20e12 + sequential * 2e-5 + 1e-4


def _matmuls(jaxpr: Any, trips: int = 1) -> Iterator[tuple[int, int]]:
    """The number of results and the contracted length of every matmul."""
    for equation in jaxpr.eqns:
        if equation.primitive.name == "dot_general":
            contracted = equation.params["dimension_numbers"][0][0]
            depth = math.prod(equation.invars[0].aval.shape[axis] for axis in contracted)
            yield trips * equation.outvars[0].aval.size, depth
        for inner in jax.extend.core.jaxprs_in_params(equation.params):
            yield from _matmuls(inner, trips * equation.params.get("length", 1))


def trace_cost(parts: Parts, examples: Examples) -> Cost:
    problems: dict[str, Problem] = {}

    def record(layer: str, problem: Problem) -> str:
        problems[layer] = problem
        return "autodiff"

    def forward(params: Any, arrays: Any) -> Any:
        ctx = Context(jax.random.split(jax.random.key(0), 1), parts.network.rates, parts.precision, kernel=record)
        batch = gather(examples.layout, arrays, np.zeros(1, np.int32))  # type: ignore[arg-type]
        output = parts.task.forward(parts.network.bind(params), batch, ctx)
        return output if batch.y is None else parts.task.loss(output, batch)

    span = examples.layout.span
    arrays = {name: jax.ShapeDtypeStruct((span, *each.shape[1:]), each.dtype) for name, each in examples.arrays.items()}
    matmuls = list(_matmuls(jax.make_jaxpr(forward)(parts.network.shapes, arrays).jaxpr))
    return Cost(
        problems,
        flops=6.0 * sum(results * depth for results, depth in matmuls),
        activation_bytes=3.5 * sum(results for results, _ in matmuls) + examples.bytes_each,
        parameters=sum(each.size for each in parts.network.shapes.values()),
    )
