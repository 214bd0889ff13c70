"""Reads what one example costs from the traced model, and estimates the time of an update from that."""

import dataclasses
import math
from collections.abc import Iterator

import jax
from jax.extend.core import Jaxpr, jaxprs_in_params
from jaxtyping import Array, PyTree

from rnnjax._src.base.hardware import cores
from rnnjax._src.data.batching.examples import Batch, Examples
from rnnjax._src.nn.context import Context, Execution
from rnnjax._src.ops.dispatch import KERNELS
from rnnjax._src.ops.kernel import REFERENCE_KERNEL, MatmulSize, Problem
from rnnjax._src.runtime.compilation import LruCache
from rnnjax._src.runtime.job import ModelBundle

# Typical speeds. They are constants and not measurements, so that a plan which follows from them is repeatable.
_CPU_FLOPS_PER_CORE = 60e9
_CPU_TIME_STEP_S = 1e-6
_CPU_PARAMETER_S = 3e-9
_CPU_FIXED_S = 1e-5
_GPU_FLOPS = 40e12
_GPU_PARAMETER_S = 2e-11
_GPU_FIXED_S = 1e-4
_RECOMPUTING_SLOWDOWN = 1.35  # of a second forward pass

_FLOPS_PER_PRODUCT = 6.0  # a multiplication and an addition, in one matmul forwards and two backwards
_ACTIVATION_BYTES_PER_RESULT = 3.5


@dataclasses.dataclass(frozen=True)
class Cost:
    """What it takes to train on one example.

    Attributes:
        problems: the shape and features of each recurrent layer for one example, by the layer's name.
        flops: the arithmetic of its matmuls, forwards and backwards.
        activation_bytes: roughly what is kept for its backward pass.
        parameters: the weights that an update touches, which leaves out a sparse table.
        time: its time steps.
    """

    problems: dict[str, Problem]
    flops: float
    activation_bytes: float
    parameters: int
    time: int

    @property
    def sequential_steps(self) -> int:
        """The steps of a cell that must run one after another in a forward pass."""
        return sum(_cell_steps(problem) for problem in self.problems.values())

    def weights_pass_seconds(self, platform: str) -> float:
        """Estimates the time to go over all the weights once, as applying or accumulating a gradient does."""
        return self.parameters * (_CPU_PARAMETER_S if platform == "cpu" else _GPU_PARAMETER_S)

    def step_seconds(self, platform: str, rows: int, micro_batches: int = 1, chunked: bool = False) -> float:
        """Estimates the time of a training step, to within a small factor.

        That is the arithmetic, which grows with the rows, plus a latency that each micro-batch pays whatever its size.

        Args:
            platform: "cpu", or any other for an accelerator.
            rows: the examples of the step on one accelerator, or on all the cores of a CPU.
            micro_batches: the parts in which they go through the model.
            chunked: whether the forward pass is computed again, in chunks of time.
        """
        if platform == "cpu":
            # Reading the weights again at every time step of another micro-batch costs as much as a few more rows.
            rereading_rows = 2 * (micro_batches - 1) * cores()
            arithmetic = (rows + rereading_rows) * self.flops / (_CPU_FLOPS_PER_CORE * cores())
            latency = self.sequential_steps * _CPU_TIME_STEP_S
            fixed = _CPU_FIXED_S
        else:
            arithmetic = rows * self.flops / _GPU_FLOPS
            latency = sum(_cell_steps(problem) * _gpu_step_seconds(problem) for problem in self.problems.values())
            fixed = _GPU_FIXED_S
        seconds = arithmetic + micro_batches * (latency + self.weights_pass_seconds(platform))
        if chunked:
            seconds *= _RECOMPUTING_SLOWDOWN
        return seconds + fixed


def _cell_steps(problem: Problem) -> int:
    return problem.time * problem.layers * problem.directions


def _gpu_step_seconds(problem: Problem) -> float:
    """Returns the least that a time step costs on a GPU, among the kernels that can run it there."""
    on_gpu = dataclasses.replace(problem, platform="gpu")
    cheapest_first = sorted(KERNELS.values(), key=lambda kernel: kernel.gpu_step_seconds)
    return next(kernel.gpu_step_seconds for kernel in cheapest_first if kernel.unsupported(on_gpu) is None)


def _matmuls(jaxpr: Jaxpr, trips: int = 1) -> Iterator[MatmulSize]:
    """Yields every matmul of a jaxpr that runs `trips` times. One inside a scan has the results of all its steps."""
    for equation in jaxpr.eqns:
        if equation.primitive.name == "dot_general":
            (contracted_axes, _), _ = equation.params["dimension_numbers"]
            left_shape = equation.invars[0].aval.shape  # type: ignore[attr-defined]
            result_shape = equation.outvars[0].aval.shape  # type: ignore[attr-defined]
            depth = math.prod(left_shape[axis] for axis in contracted_axes)
            yield MatmulSize(results=trips * math.prod(result_shape), depth=depth)
        for kernel in KERNELS.values():  # an RNN inside a user's module has already chosen its kernel
            hidden = kernel.matmul_inside(equation)
            if hidden is not None:
                yield MatmulSize(results=trips * hidden.results, depth=hidden.depth)
        for inner in jaxprs_in_params(equation.params):
            yield from _matmuls(inner, trips * equation.params.get("length", 1))


_RECENT_COSTS: LruCache[Cost] = LruCache()


def trace_cost(bundle: ModelBundle, examples: Examples) -> Cost:
    """Traces the model on one of these examples. That also finds wrong shapes, before anything is compiled."""
    shapes = tuple((name, array.shape[1:], array.dtype) for name, array in examples.arrays.items())
    return _RECENT_COSTS.get_or_make(bundle.identity, (examples.layout, shapes), lambda: _traced_cost(bundle, examples))


def _traced_cost(bundle: ModelBundle, examples: Examples) -> Cost:
    network = bundle.network
    task = bundle.task
    problems: dict[str, Problem] = {}

    def record_problem(layer: str, problem: Problem) -> str:
        problems[layer] = problem
        return REFERENCE_KERNEL  # whose matmuls are all in the jaxpr

    def forward(params: dict[str, Array], batch: Batch) -> PyTree:
        ctx = Context(
            keys=jax.random.split(jax.random.key(0), 1),
            rates=network.rates,
            dtype=bundle.precision,
            execution=Execution(kernel=record_problem),
        )
        if batch.mask is None:
            prediction, _ = task.predict(network.bind(params), batch, None, ctx)
            return prediction
        output, _ = task.forward(network.bind(params, ctx.keys), batch, None, ctx)
        task.check_output(output, batch)
        return task.loss(output, batch)

    example = examples.abstract_batch(1)
    matmuls = list(_matmuls(jax.make_jaxpr(forward)(network.shapes, example).jaxpr))
    results = sum(matmul.results for matmul in matmuls)
    products = sum(matmul.results * matmul.depth for matmul in matmuls)
    return Cost(
        problems=problems,
        flops=_FLOPS_PER_PRODUCT * products,
        activation_bytes=_ACTIVATION_BYTES_PER_RESULT * results + examples.bytes_per_example,
        parameters=sum(weight.size for name, weight in network.shapes.items() if name != network.sparse),
        time=max([example.time, *(problem.time for problem in problems.values())]),
    )
