"""The fused CPU kernel: any cell's step is compiled to C++, and each layer and direction is one call of that."""

import dataclasses
import functools
import math

import jax
from jax.extend.core import JaxprEqn

from rnnjax._src.base.errors import ConfigError
from rnnjax._src.base.hardware import cores
from rnnjax._src.ops.autodiff import scan_pass
from rnnjax._src.ops.build import BuildError
from rnnjax._src.ops.compiler.jaxprs import UnsupportedError
from rnnjax._src.ops.cpu import library, matrix, matrix_pass, toolchain
from rnnjax._src.ops.cpu.matrix_pass import NativeMatrixPass
from rnnjax._src.ops.cpu.native_scan import generate, native_scan, source_of
from rnnjax._src.ops.cpu.table import settings_of
from rnnjax._src.ops.equations import Equations
from rnnjax._src.ops.kernel import (
    CpuTile,
    MatmulSize,
    Noteworthy,
    Priority,
    Problem,
)
from rnnjax._src.ops.layerwise import Pass, PassResult
from rnnjax._src.ops.matrix.equations import Matrix
from rnnjax._src.ops.native.kernel import (
    CompilingKernel,
    as_scan,
    cannot_compile,
    identity_of,
    trace_passes,
    why_not_compiled,
)
from rnnjax._src.ops.native.steps import ScanOptions


@functools.partial(jax.jit, static_argnums=(0, 1, 2))  # so that layers of one shape share the compiler's work
def _run_pass(cell: Equations, dtype: str, options: ScanOptions, one_pass: Pass) -> PassResult:
    step, xs = as_scan(cell, dtype, one_pass)
    options = options._replace(identity=identity_of(cell, dtype, one_pass))
    carry, y = native_scan(step, one_pass.carry, xs, one_pass.lengths, options)
    return y, carry


@dataclasses.dataclass(frozen=True)
class Fused(CompilingKernel):
    """Runs any cell whose step can be compiled, on a CPU. Matrix-state cells share one loop over their state.

    `threads` is how many ways the work may be split, by default one for each core. It fixes the order of every sum.
    """

    threads: int | None = None

    priority = Priority(auto=40, cpu=80, accelerator=None)
    capture_obstacle = None  # it never meets a graph, since it runs only on a CPU
    has_own_threads = True
    needs_shard_map = False  # its loop splits the rows by itself
    # It tiles for the cache by itself, and only wants its buffers kept modest.
    cpu_tile = CpuTile(activation_bytes=16 * 2**20, min_rows_per_core=96)

    def unsupported(self, problem: Problem) -> str | None:
        if problem.platform != "cpu":
            return "it needs a CPU"
        reason = why_not_compiled(problem)
        if reason is not None:
            return reason
        if isinstance(problem.cell, Matrix):
            return library.unavailable() or matrix.unavailable()
        if problem.types is None:
            return library.unavailable()
        several_rows = dataclasses.replace(problem, batch=max(problem.batch, 2))  # with one, no step could mix them
        return _compiler_refusal(self, several_rows) or library.unavailable()

    def run_pass(self, problem: Problem, one_pass: Pass) -> PassResult:
        if isinstance(problem.cell, Matrix):
            return NativeMatrixPass(problem.cell, problem.dtype, self.threads or cores(), problem.by_name)(one_pass)
        time = one_pass.x.shape[1]
        options = ScanOptions(
            time, time_axis=1, reverse=one_pass.reverse, threads=self.threads, only_native=problem.by_name
        )
        return _run_pass(problem.cell, problem.dtype, options, one_pass)

    def generated_sources(self, problem: Problem) -> list[str]:
        sources: list[str] = []

        def print_pass(one_pass: Pass) -> PassResult:
            if isinstance(problem.cell, Matrix):
                parts, result = matrix_pass.generated_sources(problem.cell, problem.dtype, one_pass)
                sources.extend(parts)
                return result
            step, xs = as_scan(problem.cell, problem.dtype, one_pass)
            sources.append(source_of(generate(step, one_pass.carry, xs, time_axis=1).compiled))
            return scan_pass(problem, one_pass)

        try:
            trace_passes(problem, print_pass)
        except UnsupportedError as error:
            raise ConfigError(f"{cannot_compile(error)}.") from None
        return list(dict.fromkeys(sources))

    def scratch_bytes(self, problem: Problem, rows: int) -> int:
        if isinstance(problem.cell, Matrix) and problem.types is not None:
            return matrix.scratch_bytes(problem.cell.state_shape(problem.types.weights()[0][0]), rows)
        weights = 4 * problem.size * (problem.inputs + problem.size)  # an LSTM's, if the cell's own are not known
        if problem.types is not None:
            passes = [one_pass for layer in problem.types.weights() for one_pass in layer]
            weights = max(sum(math.prod(leaf.shape) for leaf in jax.tree.leaves(one_pass)) for one_pass in passes)
        return 2 * 4 * weights * min(cores(), rows)  # each thread has its own packed weights and gradient, in float32

    def build_id(self, problem: Problem) -> str:
        return toolchain.recipe().identity()

    def matmul_inside(self, equation: JaxprEqn) -> MatmulSize | None:
        if equation.params.get("target_name") != library.TARGET:
            return None
        settings = settings_of(dict(equation.params["attributes"])["table"].val)
        results = settings.batch * settings.time * settings.product_floats
        return MatmulSize(results=results, depth=settings.weights // max(settings.product_floats, 1))


@functools.lru_cache(maxsize=256)
def _compiler_refusal(kernel: Fused, problem: Problem) -> str | None:
    """Compiles, builds and checks the problem's cell, and says why that fails, if it does."""
    try:
        trace_passes(problem, functools.partial(kernel.run_pass, problem))
    except UnsupportedError as error:
        return Noteworthy(cannot_compile(error))
    except BuildError as error:
        return str(error)
    return None
