"""Takes a stream's single steps in native code, where the cell compiler can compile the whole model's step."""

from collections.abc import Callable

import jax
import numpy as np
from jaxtyping import Array

from rnnjax._src.base.column_scales import ColumnScales
from rnnjax._src.nn.model import ModelCarry
from rnnjax._src.ops.build import BuildError
from rnnjax._src.ops.compiler.jaxprs import UnsupportedError
from rnnjax._src.ops.cpu.stepper import Stepper

Forward = Callable[[Array, ModelCarry], tuple[Array, ModelCarry]]


class DirectSteps:
    """Runs a model on one step of a fixed batch at a time. Each call overwrites the arrays of the one before."""

    def __init__(self, forward: Forward, carry: ModelCarry, x: np.ndarray) -> None:
        def step(carry: ModelCarry, x: Array) -> tuple[ModelCarry, Array]:
            with jax.disable_jit():  # which unrolls each layer's scan over its one step
                output, carry = forward(x, carry)
            return carry, output

        self._stepper = Stepper(step, carry, x)
        self._raw_type: np.dtype | None = None
        self._scale_and_step: Callable[[], bool] = lambda: False  # until `accept_raw`
        self.carry: ModelCarry = self._stepper.carry
        self.x = self._stepper.x
        self.output = self._stepper.output

    def __reduce__(self) -> tuple[Callable[[], None], tuple[()]]:
        """Becomes None in a copy of a stream, which then goes on in JAX: native code holds these arrays' addresses."""
        return type(None), ()

    def step(self, x: np.ndarray, carry: ModelCarry) -> None:
        """Takes a step from z-scores and any carry."""
        if carry is not self.carry:
            jax.tree.map(np.copyto, self.carry, carry)
        self.x[...] = x
        self._stepper.take_step()

    def accept_raw(self, dtype: np.dtype, scales: ColumnScales) -> None:
        """Lets `step_from_raw` take arrays of this type, and tells it how to scale them."""
        if dtype is not self._raw_type:
            self._scale_and_step = self._stepper.scaling_step(scales)
            self._raw_type = dtype

    def step_from_raw(self, chunk: object) -> bool:
        """Takes a step from `self.carry` and says whether it has.

        It declines a chunk of another type or shape, or with a value that is NaN or outside its column's range.
        """
        if type(chunk) is not np.ndarray or chunk.dtype is not self._raw_type or chunk.shape != self.x.shape:
            return False
        self._stepper.raw[...] = chunk
        return self._scale_and_step()


def direct_steps(forward: Forward, carry: ModelCarry, x: np.ndarray) -> DirectSteps | None:
    """Compiles a model's step for inputs like `x`, or returns None if it has to be left to JAX."""
    try:
        return DirectSteps(forward, carry, x)
    except (UnsupportedError, BuildError):
        return None
