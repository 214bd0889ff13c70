"""The fused CPU kernel: each layer and direction is one call into fused.cc, and its gradient is another."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero
from jaxtyping import Array

from rnnjax._src.ops import native
from rnnjax._src.ops.equations import GRU, LSTM, Carry, Elman, Equations
from rnnjax._src.ops.kernel import LayerResult, Masks, Pass, Problem, StackCarry, StackWeights, layer_by_layer
from rnnjax._src.ops.placement import vary_together
from rnnjax._src.ops.sequence import Seq

# Each cell's number in fused.cc, and how many vectors of its size it saves for each step.
_CELLS: dict[Equations, tuple[int, int]] = {LSTM(): (0, 5), GRU(): (1, 4), Elman("tanh"): (2, 1), Elman("relu"): (3, 1)}

Shape = tuple[int, ...] | None
Outputs = tuple[Array, Array, Array | None]  # y and the last h and c


class _Settings(NamedTuple):
    cell: Equations
    reverse: bool
    threads: int


class _Operands(NamedTuple):
    """In the order of `Arrays` in fused.cc."""

    x: Array
    w: Array
    u: Array
    b: Array
    b_n: Array | None
    h0: Array
    c0: Array | None
    lengths: Array | None
    resets: Array | None
    keep: Array | None


def _call(
    settings: _Settings, operands: _Operands, more: Sequence[Array | None], results: Sequence[Shape]
) -> list[Any]:
    """An absent operand or an unwanted result crosses the border as an empty array."""
    arrays = [jnp.zeros(0, jnp.float32) if each is None else each for each in (*operands, *more)]
    types = [jax.ShapeDtypeStruct(shape or (0,), jnp.float32) for shape in results]
    numbers = (_CELLS[settings.cell][0], settings.reverse, settings.threads, *operands.x.shape, operands.u.shape[0])
    call = jax.ffi.ffi_call(native.TARGET, types, vmap_method="expand_dims")
    outputs, _ = vary_together((call(*vary_together(arrays), settings=np.array(numbers, np.int64)), arrays))
    return [None if shape is None else output for shape, output in zip(results, outputs, strict=True)]


def _shape(array: Array | None) -> Shape:
    return None if array is None else array.shape


def _forward(settings: _Settings, operands: _Operands, *, save: bool) -> tuple[Outputs, Array | None]:
    steps, size = operands.x.shape[:2], operands.u.shape[0]
    saved_shape = (*steps, _CELLS[settings.cell][1] * size) if save else None
    y, saved, h, c = _call(
        settings, operands, (), [(*steps, size), saved_shape, operands.h0.shape, _shape(operands.c0)]
    )
    return (y, h, c), saved


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _layer(settings: _Settings, operands: _Operands) -> Outputs:
    return _forward(settings, operands, save=False)[0]


def _layer_forward(settings: _Settings, primals: Any) -> tuple[Outputs, Any]:
    operands = _Operands._make(None if each is None else each.value for each in primals)
    outputs, saved = _forward(settings, operands, save=True)
    # Residuals must be arrays, so whether x needs a gradient travels in their structure.
    return outputs, (operands, outputs[0], saved, () if primals.x.perturbed else None)


def _layer_backward(settings: _Settings, residuals: Any, cotangents: Any) -> tuple[_Operands]:
    operands, y, saved, wants_dx = residuals
    dy, dh, dc = (None if isinstance(each, SymbolicZero) else each for each in cotangents)
    shapes = [None if wants_dx is None else operands.x.shape, *map(_shape, operands[1:7])]
    gradients = _call(settings, operands, (y, saved, dh, dc, dy), shapes)
    return (_Operands._make([*gradients, None, None, None]),)


_layer.defvjp(_layer_forward, _layer_backward, symbolic_zeros=True)


def _run_pass(settings: _Settings, job: Pass) -> tuple[Array, Carry]:
    def floats(array: Array | None, *shape: int) -> Any:
        # The C++ side trusts every shape and type, so a wrong one must fail here.
        return None if array is None else jnp.broadcast_to(jnp.asarray(array, jnp.float32), shape)

    (batch, time, inputs), size = job.x.shape, job.weights["u"].shape[0]
    is_lstm, is_gru = type(settings.cell) is LSTM, type(settings.cell) is GRU
    width = size * (4 if is_lstm else 3 if is_gru else 1)
    for name, shape in (("w", (inputs, width)), ("u", (size, width))):
        if job.weights[name].shape != shape:
            raise TypeError(f"weight {name!r} has shape {job.weights[name].shape}, but this input needs {shape}")
    h0, c0 = job.carry if is_lstm else (job.carry, None)
    operands = _Operands(
        x=floats(job.x, batch, time, inputs),
        w=floats(job.weights["w"], inputs, width),
        u=floats(job.weights["u"], size, width),
        b=floats(job.weights["b"], width),
        b_n=floats(job.weights["b_n"] if is_gru else None, size),
        h0=floats(h0, batch, size),
        c0=floats(c0, batch, size),
        lengths=None if job.lengths is None else jnp.broadcast_to(job.lengths, (batch,)).astype(jnp.int32),
        resets=None if job.resets is None else jnp.broadcast_to(job.resets, (batch, time)).astype(bool),
        keep=floats(job.keep, batch, size),
    )
    y, h, c = _layer(settings, vary_together(operands))
    return y, (h, c) if is_lstm else h


@dataclasses.dataclass(frozen=True)
class Fused:
    """LSTM, GRU and Elman in float32 on a CPU. Reverse mode only, and first derivatives only.

    `threads` is how many ways the work may be cut, by default one for each core. It fixes the order of every sum.
    """

    threads: int | None = None

    def unsupported(self, problem: Problem) -> str | None:
        if problem.platform != "cpu":
            return "it needs a CPU"
        if type(problem.cell) not in (LSTM, GRU, Elman):
            return "it runs only LSTM, GRU and Elman cells"
        if problem.dtype != "float32":
            return "it computes only in float32"
        if 0 in (problem.batch, problem.time, problem.inputs, problem.size):
            return "it needs arrays that are not empty"
        return native.unavailable()

    def run(
        self, problem: Problem, weights: StackWeights, seq: Seq, carry: StackCarry, masks: Masks
    ) -> tuple[Array, StackCarry]:
        native.unavailable()  # registers the handler, for a caller that did not ask `unsupported` first
        threads = self.threads or native.cores()

        def run_layer(passes: list[Pass]) -> LayerResult:
            return [_run_pass(_Settings(problem.cell, bool(back), threads), job) for back, job in enumerate(passes)]

        return layer_by_layer(run_layer, weights, seq, carry, masks)
