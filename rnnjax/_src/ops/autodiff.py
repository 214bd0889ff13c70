"""The kernel that defines all others: `lax.scan` over a cell's step, differentiated by JAX in either mode."""

import functools

import jax

from rnnjax._src.ops.kernel import JaxKernel, Masks, Priority, Problem, StackCarry, StackResult, StackWeights
from rnnjax._src.ops.layerwise import Pass, PassResult, pass_by_pass
from rnnjax._src.ops.sequence import Seq
from rnnjax._src.ops.steps import layer_step, time_major_inputs


def scan_pass(problem: Problem, one_pass: Pass) -> PassResult:
    """Runs one layer in one direction."""
    step = layer_step(problem.cell, one_pass.weights, one_pass.keep, problem.dtype)
    inputs = time_major_inputs(problem.cell, one_pass, problem.dtype)
    carry, y = jax.lax.scan(step, one_pass.carry, inputs, reverse=one_pass.reverse)
    return y.swapaxes(0, 1), carry


class Autodiff(JaxKernel):
    """Scans the cell's own step and lets JAX differentiate it. It is the last resort, and never refuses."""

    priority = Priority(auto=0, cpu=0, accelerator=0)
    may_move_to_cpu = True
    needs_check = False  # it is the definition
    has_all_derivatives = True

    def unsupported(self, problem: Problem) -> str | None:
        return None

    def run(self, problem: Problem, weights: StackWeights, seq: Seq, carry: StackCarry, masks: Masks) -> StackResult:
        return pass_by_pass(functools.partial(scan_pass, problem), weights, seq, carry, masks)
