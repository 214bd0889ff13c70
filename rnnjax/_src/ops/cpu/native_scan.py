"""Scans any step natively on a CPU: compiles it to C++, builds and checks the result, and calls that."""

import functools
from collections.abc import Hashable

from jaxtyping import Array, Int, PyTree

from rnnjax._src.base.hardware import cores
from rnnjax._src.ops.build import BuildError
from rnnjax._src.ops.compiler.compile import CompiledStep
from rnnjax._src.ops.compiler.hoisting import Step
from rnnjax._src.ops.compiler.jaxprs import UnsupportedError
from rnnjax._src.ops.compiler.lowering import is_lowered
from rnnjax._src.ops.cpu import library
from rnnjax._src.ops.cpu.calls import NativeLoop
from rnnjax._src.ops.cpu.printer import print_source
from rnnjax._src.ops.cpu.table import Call
from rnnjax._src.ops.native.agreement import Trial, disagreement
from rnnjax._src.ops.native.steps import ScanOptions, Understood, run_loop, understand

_TRIAL = Trial("cpu", tolerance=1e-3, draws=2, compiler_options={"xla_backend_optimization_level": 0})
_TRIAL_STEPS = 3


def generate(
    step: Step, carry: PyTree[Array], xs: PyTree[Array], time_axis: int, identity: Hashable = None
) -> Understood:
    """Compiles a step for a CPU, or raises an `UnsupportedError` that says why it cannot."""
    # As much of the work on the inputs as can be is compiled along with the step, which spares storing its results.
    return understand(step, carry, xs, time_axis, identity, may_stay=lambda _, equation: is_lowered(equation))


@functools.lru_cache(maxsize=64)
def source_of(compiled: CompiledStep) -> str:
    """Returns the C++ for a compiled step."""
    return print_source(compiled)


def native_scan(
    step: Step, carry: PyTree[Array], xs: PyTree[Array], lengths: Int[Array, " batch"] | None, options: ScanOptions
) -> tuple[PyTree[Array], PyTree[Array]]:
    """Does what `lax.scan` does, for a carry that leads with the batch. Past its length a row stands still and gives 0.

    Raises:
        UnsupportedError: the step cannot be compiled.
        BuildError: the runtime cannot be built on this machine.
    """
    traced, float_step, compiled, batch = generate(step, carry, xs, options.time_axis, options.identity)
    source = source_of(compiled)
    call = Call(
        library=library.id_of(source),
        threads=options.threads or cores(),
        batch=batch,
        time=options.time,
        time_axis=options.time_axis,
        reverse=options.reverse,
        has_lengths=lengths is not None,
        # Many rows of a step make one long run of memory. With few, threads would write to each other's pages.
        saves_by_step=batch >= 16,
    )
    loop = NativeLoop(float_step, compiled, call)
    build_and_check(source, loop)
    return run_loop(traced, loop, carry, lengths, options)


def build_and_check(source: str, loop: NativeLoop) -> None:
    """Builds the generated stages, and compares them with autodiff unless they have agreed before."""
    try:
        library.load_stages(source)
    except BuildError as error:
        if library.unavailable() is not None:
            raise
        raise UnsupportedError(f"its generated code was not built, since {error}") from None
    if library.has_agreed(source):
        return
    brief = loop.with_call(loop.call._replace(time=_TRIAL_STEPS, time_axis=0, has_lengths=False))
    fault = disagreement(brief, _TRIAL)
    if fault is not None:
        raise UnsupportedError(f"its compiled step does not agree with autodiff: {fault}. Please report this")
    library.remember_agreement(source)
