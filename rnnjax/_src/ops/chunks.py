"""Rematerialisation over time: only the carry at each chunk's border is kept, and the rest is computed again."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int, Shaped

from rnnjax._src.ops.dispatch import KERNELS, run_stack
from rnnjax._src.ops.kernel import Masks, Problem, StackCarry, StackWeights, resets_backwards
from rnnjax._src.ops.sequence import Seq
from rnnjax._src.ops.variant_equations import ZoneoutNoise

# (carry, the chunk, the same steps of other arrays, the chunk's first step) to (carry, outputs over time)
Body = Callable[[Any, Seq, Any, Any], tuple[Any, Any]]


def scan_chunks(body: Body, carry: Any, seq: Seq, beside: Any, size: int, stride: int = 1) -> tuple[Any, Any]:
    """The second axis of each array in `beside` is a multiple of time. Chunks start at multiples of `stride`.

    The first chunk stands outside the loop, so `carry` may be None. It is the short one, so nothing is padded.
    """
    time, size = seq.values.shape[1], max(size // stride, 1) * stride
    even = time - time % stride if time > size else time
    first = even % size or size
    count, arrays = (even - first) // size, (seq.values, seq.resets, beside)

    def between(start: int, stop: int) -> Any:
        return jax.tree.map(lambda a: a[:, start * (a.shape[1] // time) : stop * (a.shape[1] // time)], arrays)

    def chunk(carry: Any, inputs: tuple[Any, Any]) -> tuple[Any, Any]:
        start, (values, resets, others) = inputs
        lengths = None if seq.lengths is None else jnp.clip(seq.lengths - start, 0, values.shape[1])
        return body(carry, Seq(values, lengths, resets), others, start)

    carry, outputs = jax.checkpoint(chunk)(carry, (0, between(0, first)))
    pieces = [outputs]
    if count:
        stacked = jax.tree.map(
            lambda a: a.reshape(len(a), count, -1, *a.shape[2:]).swapaxes(0, 1), between(first, even)
        )
        inputs = (jnp.arange(first, even, size), stacked)
        carry, outputs = jax.lax.scan(jax.checkpoint(chunk, prevent_cse=False), carry, inputs)
        pieces.append(jax.tree.map(lambda a: a.swapaxes(0, 1).reshape(a.shape[1], -1, *a.shape[3:]), outputs))
    if even < time:
        carry, outputs = chunk(carry, (even, between(even, time)))
        pieces.append(outputs)
    return carry, jax.tree.map(lambda *parts: jnp.concatenate(parts, axis=1), *pieces)


@jax.custom_vjp
def reverse_valid(x: Shaped[Array, "batch time ..."], lengths: Int[Array, " batch"] | None) -> Array:
    """Reverses each row within its length. That is its own transpose, so the gradient needs no scatter."""
    if lengths is None:
        return x[:, ::-1]
    steps = jnp.arange(x.shape[1])
    return jax.vmap(lambda row, length: row[jnp.where(steps < length, length - 1 - steps, steps)])(x, lengths)


reverse_valid.defvjp(
    lambda x, lengths: (reverse_valid(x, lengths), lengths), lambda lengths, d: (reverse_valid(d, lengths), None)
)


def run_stack_in_chunks(
    name: str, problem: Problem, weights: StackWeights, seq: Seq, carry: StackCarry | None, masks: Masks, size: int
) -> tuple[Array, StackCarry]:
    """`run_stack` for a stack that needs whole sequences: each layer's outputs are kept, but not its gates."""
    seq, final = seq.cleared(), []
    for index, layer in enumerate(weights):
        if index and masks.between is not None:
            seq = seq.with_values(seq.values * masks.between[index - 1])
        single = dataclasses.replace(problem, inputs=seq.values.shape[2], layers=1, directions=1, dropout=False)
        run = functools.partial(_one_way, "auto" if KERNELS[name].unsupported(single) else name, single, seq, size)
        passes = [
            run(each, carry and carry[index][back], masks.recurrent and masks.recurrent[index][back], bool(back))
            for back, each in enumerate(layer)
        ]
        outputs, carries = zip(*passes, strict=True)
        seq = seq.with_values(jnp.concatenate(outputs, axis=-1))
        final.append(carries)
    return seq.values, tuple(final)


def _one_way(
    name: str, problem: Problem, seq: Seq, size: int, weights: Any, carry: Any, keep: Any, back: bool
) -> tuple[Array, Any]:
    if back:
        turned = jax.tree.map(lambda a: reverse_valid(a, seq.lengths), (seq.values, resets_backwards(seq.resets)))
        seq = Seq(turned[0], seq.lengths, turned[1])
        if isinstance(keep, ZoneoutNoise):
            keep = keep.from_step((problem.time if seq.lengths is None else seq.lengths) - 1, turn=True)

    def body(carry: Any, part: Seq, _: None, start: Any) -> tuple[Any, Array]:
        noise: Any = keep.from_step(start) if isinstance(keep, ZoneoutNoise) else keep
        masks = Masks(recurrent=None if noise is None else ((noise,),))
        shorter = dataclasses.replace(problem, time=part.values.shape[1])
        y, carry = run_stack(name, shorter, ((weights,),), part, carry, masks)
        return carry, y

    ((carry,),), y = scan_chunks(body, None if carry is None else ((carry,),), seq, None, size)
    return reverse_valid(y, seq.lengths) if back else y, carry
