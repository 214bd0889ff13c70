"""Takes single steps of any recurrence by calling the runtime directly, since one call into JAX costs more than a step.

All arrays are made once, and native/stepper.h keeps their addresses. The caller writes to them, and reads from them.
"""

import ctypes
import functools
import math
from collections.abc import Callable, Mapping

import jax
import numpy as np
from jaxtyping import ArrayLike, Float, PyTree

from rnnjax._src.base.arithmetic import round_up
from rnnjax._src.base.column_scales import ColumnScales
from rnnjax._src.ops.compiler.hoisting import Step, compute_hoisted
from rnnjax._src.ops.compiler.jaxprs import UnsupportedError
from rnnjax._src.ops.compiler.program import Role, Tensor
from rnnjax._src.ops.cpu import library
from rnnjax._src.ops.cpu.calls import NativeLoop
from rnnjax._src.ops.cpu.native_scan import build_and_check, generate, source_of
from rnnjax._src.ops.cpu.table import Call, Table, write_table
from rnnjax._src.ops.native.steps import Understood

_ALIGNMENT = 128
_MOST_MULTIPLY_ADDS = 4_000_000  # a larger step gains more from XLA's threads than it loses by the call


class _Scaling(ctypes.Structure):
    """The struct `Scaling` of native/stepper.h, field by field."""

    _fields_ = (
        ("count", ctypes.c_int64),
        *((name, ctypes.c_void_p) for name in ("raw", *ColumnScales._fields, "scaled")),
    )


class Stepper:
    """Holds a compiled step with its weights, and the arrays that it works on.

    Attributes:
        x: the next input.
        raw: the next input before scaling, for `scaling_step`.
        carry: the state, which each step updates in place.
        output: the output of the latest step.
        take_step: takes one step from `x`.

    Raises:
        UnsupportedError: the step cannot be taken in this way.
        BuildError: the runtime cannot be built on this machine.
    """

    def __init__(self, step: Step, carry: PyTree[np.ndarray], x: Float[np.ndarray, "batch ..."]) -> None:
        understood = generate(step, carry, x[None], time_axis=0)
        _require_suitable(understood)
        call = _build_for_one_step(understood)

        self.x = np.zeros(x.shape, np.float32)
        self.raw = np.zeros(x.shape, np.float64)
        self.carry = jax.tree.map(_own_copy, carry)
        (self.output,) = (np.zeros(value.aval.shape, np.float32) for value in understood.step.body.outputs)

        compiled = understood.compiled
        states = jax.tree.leaves(self.carry)
        given = _weights_of(understood) | dict(zip(compiled.first_states, states, strict=True))
        given[compiled.inputs[0]] = self.x
        wanted = dict(zip(compiled.last_states, states, strict=True))
        wanted[compiled.outputs[0]] = self.output

        # The runtime has only the addresses of these three, so they must live as long as this object.
        self._arrays = given | wanted
        _require_sizes(self._arrays, call)
        self._table = write_table(compiled.forward, 0, call, given, wanted)
        self._memory = _prepare_memory(self._table, self._arrays)
        self.take_step = functools.partial(library.runtime().rnnjax_take_step, _aligned_start(self._memory))

    def scaling_step(self, scales: ColumnScales) -> Callable[[], bool]:
        """Returns a function that scales `raw` into `x` and takes a step.

        If a value is NaN or outside its column's range, the function changes nothing and returns false.
        """
        self._scales = [np.array(np.broadcast_to(column, self.x.shape), np.float64, order="C") for column in scales]
        arrays: list[np.ndarray] = [self.raw, *self._scales, self.x]
        addresses = [array.ctypes.data for array in arrays]
        scaling = ctypes.byref(_Scaling(self.x.size, *addresses))
        return functools.partial(library.runtime().rnnjax_scale_and_take_step, _aligned_start(self._memory), scaling)


def _require_suitable(understood: Understood) -> None:
    """Raises an `UnsupportedError` for a step that has been compiled, but is not to be taken outside JAX."""
    body = understood.step.body
    if body.inputs != understood.traced.inputs:
        raise UnsupportedError("it does work on its input that cannot be compiled")
    if any(value.aval.dtype != np.float32 for value in (*body.inputs, *body.carry, *body.outputs)):
        raise UnsupportedError("its input, state and output are not all float32")
    uses = zip(understood.step.types.matrices, understood.compiled.matrix_uses, strict=True)
    if understood.batch * sum(matrix.size * count for matrix, count in uses) > _MOST_MULTIPLY_ADDS:
        raise UnsupportedError("it is too large for one thread")


def _build_for_one_step(understood: Understood) -> Call:
    """Builds and checks a step's stages, and returns the call that takes a single step on one thread."""
    source = source_of(understood.compiled)
    call = Call(
        library=library.id_of(source),
        threads=1,
        batch=understood.batch,
        time=1,
        time_axis=0,
        reverse=False,
        has_lengths=False,
    )
    build_and_check(source, NativeLoop(understood.step, understood.compiled, call))
    return call


def _weights_of(understood: Understood) -> dict[Tensor, np.ndarray]:
    """Computes the matrices and the constants of a step, and returns copies of them on the host."""
    traced, step, compiled, _ = understood
    arguments = jax.jit(lambda: step.arguments(compute_hoisted(traced, step.body), carry=[]))()
    arrays = map(_own_copy, [*arguments.matrices, *arguments.constants])
    return dict(zip([*compiled.matrices, *compiled.constants], arrays, strict=True))


def _require_sizes(arrays: Mapping[Tensor, np.ndarray], call: Call) -> None:
    """Raises an `UnsupportedError` unless each array has the size that native code trusts it to have."""
    for tensor, array in arrays.items():
        if tensor.role is not Role.MATRIX and array.size != math.prod(call.shape_of(tensor)):
            raise UnsupportedError(f"its {tensor.name} does not have a row for each example")


def _prepare_memory(table: Table, arrays: Mapping[Tensor, np.ndarray]) -> np.ndarray:
    """Returns a block of memory in which the runtime has laid out its scratch and packed the weights."""
    tensors = [*table.operands, *table.results]
    addresses = (ctypes.c_void_p * len(tensors))(*(arrays[tensor].ctypes.data for tensor in tensors))
    prepare = library.runtime().rnnjax_prepare_steps
    prepare.restype = ctypes.c_int64
    integers = ctypes.c_void_p(table.integers.ctypes.data)
    size = prepare(integers, addresses, None, ctypes.c_int64(0))  # without memory, it only counts the bytes
    memory = np.zeros(size + _ALIGNMENT, np.uint8)
    prepare(integers, addresses, _aligned_start(memory), ctypes.c_int64(size))
    return memory


def _own_copy(array: ArrayLike) -> np.ndarray:
    return np.array(array, order="C")


def _aligned_start(memory: np.ndarray) -> ctypes.c_void_p:
    return ctypes.c_void_p(round_up(memory.ctypes.data, _ALIGNMENT))
