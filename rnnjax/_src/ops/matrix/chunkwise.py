"""Computes a matrix state by matmuls within chunks of steps, and holds the state only between chunks.

Within a chunk that starts from S, let r_t = S_(t-1)ᵀ a_t. The state after step t is S, decayed, plus every k_s v_sᵀ and
b_s r_sᵀ up to t, each decayed from its own step on. The r follow from one unit-triangular system.

Decays are only ever multiplied, never divided or put through a logarithm. So no gate can overflow, and a reset is a
decay of 0.

Yang et al. (2024), "Parallelizing Linear Transformers with the Delta Rule over Sequence Length".
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from rnnjax._src.base.arithmetic import ceil_div, next_power_of_two
from rnnjax._src.ops.kernel import JaxKernel, Masks, Priority, Problem, StackCarry, StackResult, StackWeights
from rnnjax._src.ops.layerwise import pass_by_pass
from rnnjax._src.ops.matrix.equations import Matrix
from rnnjax._src.ops.matrix.passes import MatrixPass
from rnnjax._src.ops.matrix.recurrence import Coefficients, Reads, State
from rnnjax._src.ops.sequence import Seq

CHUNK = 32  # a power of two

ByStep = Float[Array, "... steps features"]
ByPair = Float[Array, "... steps steps"]  # a row is the later step of a pair

_matmul = functools.partial(jnp.matmul, precision="highest")  # a GPU would otherwise round the state to TF32


class _Products(NamedTuple):
    """For each step, the product of the decays before it and of those after it, within its block of steps."""

    before: ByStep
    after: ByStep


def _block_sizes(steps: int) -> list[int]:
    return [2**level for level in range(steps.bit_length() - 1)]


def _across_border(steps: int, block: int) -> Bool[np.ndarray, "steps steps"]:
    """Marks the pairs of steps that lie in the two halves of one block of twice this size."""
    later, earlier = np.indices((steps, steps)) // block
    return (later % 2 == 1) & (earlier == later - 1)


def _products(decay: ByStep) -> list[_Products]:
    """Returns the products within blocks of 1, 2, 4 and so on up to all steps."""
    *leading, steps, width = decay.shape
    levels = [_Products(jnp.ones_like(decay), jnp.ones_like(decay))]
    totals = decay
    for block in _block_sizes(steps):
        first, second = jnp.split(totals.reshape(*leading, -1, 2, 1, width), 2, axis=-3)
        one = jnp.ones_like(first)
        before, after = (array.reshape(*leading, -1, 2, block, width) for array in levels[-1])
        before *= jnp.concatenate([one, first], axis=-3)
        after *= jnp.concatenate([second, one], axis=-3)
        levels.append(_Products(before.reshape(decay.shape), after.reshape(decay.shape)))
        totals = first * second
    return levels


def _decayed_pairs(later: ByStep, earlier: ByStep, levels: list[_Products]) -> ByPair:
    """Returns the dot product of each step with each one before it, under the decays between the two.

    Those decays are split at the largest border of blocks that lies between the steps, which makes this a few matmuls.
    """
    steps = later.shape[-2]
    has_one_decay = levels[0].before.shape[-1] == 1
    pairs = jnp.zeros((*later.shape[:-1], steps), later.dtype)
    for block, (before, after) in zip(_block_sizes(steps), levels, strict=False):
        across = before * after.mT if has_one_decay else _matmul(later * before, (earlier * after).mT)
        pairs = jnp.where(_across_border(steps, block), across, pairs)
    return pairs * _matmul(later, earlier.mT) if has_one_decay else pairs


@jax.custom_jvp
def _inverse_of_identity_minus(lower: ByPair) -> ByPair:
    """Inverts I - L for a strictly lower triangular L, in blocks of doubling size.

    A product of powers of L would lose all precision on repeated keys, and XLA's batched solve can hang on a CPU.
    """
    steps = lower.shape[-1]
    inverse = jnp.eye(steps, dtype=lower.dtype) + jnp.where(_across_border(steps, 1), lower, 0)
    for block in _block_sizes(steps)[1:]:
        inverse += _matmul(_matmul(inverse, jnp.where(_across_border(steps, block), lower, 0)), inverse)
    return inverse


@_inverse_of_identity_minus.defjvp
def _inverse_jvp(primals: tuple[ByPair], tangents: tuple[ByPair]) -> tuple[ByPair, ByPair]:
    inverse = _inverse_of_identity_minus(*primals)
    return inverse, _matmul(_matmul(inverse, tangents[0]), inverse)


def _one_chunk(state: State, chunk: Coefficients) -> tuple[State, ByStep]:
    """Takes the steps of a chunk, whose coefficients are [batch, heads, steps, features]."""
    q, k, v, decay, a, b = chunk
    levels = _products(decay)
    before, after = levels[-1]
    writes = [(k, v)]
    if a is not None and b is not None:
        known = _matmul(a * before, state) + _matmul(_decayed_pairs(a, k, levels), v)
        writes.append((b, _matmul(_inverse_of_identity_minus(_decayed_pairs(a, b, levels)), known)))

    decayed_q = q * decay  # a query reads after its own step's decay
    reads = _matmul(decayed_q * before, state)
    new = (before * decay)[..., -1, :, None] * state
    for keys, values in writes:
        own_step = (q * keys).sum(-1, keepdims=True) * values
        reads += _matmul(_decayed_pairs(decayed_q, keys, levels), values) + own_step
        new += _matmul((keys * after).mT, values)
    return new, reads


def chunkwise(coefficients: Coefficients, start: State) -> tuple[Reads, State]:
    """Returns what each step reads, and the last state."""
    batch, time, heads, _ = coefficients.q.shape
    steps = min(CHUNK, next_power_of_two(time))
    chunks = ceil_div(time, steps)

    def by_chunk(array: Array, filler: float = 0) -> Float[Array, "chunks batch heads steps features"]:
        padded = jnp.pad(array, ((0, 0), (0, chunks * steps - time), (0, 0), (0, 0)), constant_values=filler)
        return padded.reshape(batch, chunks, steps, heads, -1).transpose(1, 0, 3, 2, 4)

    in_chunks = jax.tree.map(by_chunk, coefficients)._replace(decay=by_chunk(coefficients.decay, filler=1))
    last, reads = jax.lax.scan(jax.checkpoint(_one_chunk, prevent_cse=False), start, in_chunks)
    return reads.transpose(1, 0, 3, 2, 4).reshape(batch, chunks * steps, heads, -1)[:, :time], last


class _ChunkwisePass(MatrixPass):
    def recurrence(self, coefficients: Coefficients, start: State) -> tuple[Reads, State]:
        return chunkwise(coefficients, start)


class Chunkwise(JaxKernel):
    """Runs matrix-state cells on any device."""

    priority = Priority(auto=28, cpu=78, accelerator=90)
    gpu_step_seconds = 5e-6  # a chunk's launches are shared by its steps

    def unsupported(self, problem: Problem) -> str | None:
        if not isinstance(problem.cell, Matrix):
            return "it runs only matrix-state cells, such as deltanet"
        return None

    def run(self, problem: Problem, weights: StackWeights, seq: Seq, carry: StackCarry, masks: Masks) -> StackResult:
        assert isinstance(problem.cell, Matrix)
        return pass_by_pass(_ChunkwisePass(problem.cell, problem.dtype), weights, seq, carry, masks)
