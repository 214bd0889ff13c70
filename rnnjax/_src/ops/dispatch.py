"""The one door to the kernels: picks one by name or by rule, and runs it."""

from jaxtyping import Array

from rnnjax._src.ops.autodiff import Autodiff
from rnnjax._src.ops.kernel import Kernel, Masks, Problem, StackCarry, StackWeights
from rnnjax._src.ops.sequence import Seq
from rnnjax._src.spec.errors import ConfigError, suggest

KERNELS: dict[str, Kernel] = {"autodiff": Autodiff()}


def choose_kernel(name: str, problem: Problem) -> str:
    """Resolves `auto` by rule. A kernel asked for by name must be able to run."""
    if name == "auto":
        return next(each for each in ("autodiff",) if KERNELS[each].unsupported(problem) is None)
    if name not in KERNELS:
        raise ConfigError(f"unknown kernel {name!r}. {suggest(name, ['auto', *KERNELS])}")
    reason = KERNELS[name].unsupported(problem)
    if reason is not None:
        raise ConfigError(f"kernel {name!r} cannot run here: {reason}. Use 'auto' to have one chosen that can.")
    return name


def run_stack(
    name: str, problem: Problem, weights: StackWeights, seq: Seq, carry: StackCarry | None, masks: Masks
) -> tuple[Array, StackCarry]:
    if carry is None:
        carry = tuple(tuple(problem.cell.initial_carry(each, problem.batch) for each in layer) for layer in weights)
    return KERNELS[choose_kernel(name, problem)].run(problem, weights, seq.cleared(), carry, masks)
