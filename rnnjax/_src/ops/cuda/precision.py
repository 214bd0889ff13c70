"""Reads from a step how exactly it wants its matmuls computed, and decides how exactly its activations are saved."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp

from rnnjax._src.ops.compiler.float_step import FloatStep
from rnnjax._src.ops.compiler.graph import Apply, Read, ancestors
from rnnjax._src.ops.compiler.hoisting import Matmul
from rnnjax._src.ops.cuda.saving import Flows

_Preset = jax.lax.DotAlgorithmPreset
# These ask for no more than TF32 gives. Any other, such as F32_F32_F32 or TF32_TF32_F32_X3, gets full float32.
_MET_BY_TF32 = (
    *(jax.lax.Precision.DEFAULT, jax.lax.Precision.HIGH, _Preset.DEFAULT, _Preset.TF32_TF32_F32),
    *(_Preset.BF16_BF16_BF16, _Preset.BF16_BF16_F32, _Preset.F16_F16_F16, _Preset.F16_F16_F32),
)
# The operations whose result jumps, so that a rounded operand can change it by far more than the rounding.
_JUMPING = ("eq", "ne", "lt", "le", "gt", "ge", "sign", "rem", "floor", "ceil", "round_away", "round_to_even")


class MatrixPrecision(NamedTuple):
    """The type in which a step multiplies by one matrix, and the `precision` that it gives `dot_general`."""

    dtype: str
    precision: jax.lax.PrecisionLike

    @property
    def needs_full_float32(self) -> bool:
        settings = self.precision if type(self.precision) is tuple else (self.precision,)
        return self.dtype == "float32" and not all(setting in _MET_BY_TF32 for setting in settings)


class Precisions(NamedTuple):
    """All that is to be known about the rounding in a step.

    Attributes:
        matrices: how it multiplies by each matrix, by the matrix's index.
        saved: the type in which the forward pass saves values for the backward one.
        repeatable: the backward pass compares values that it computes again, so they must come out the same.
    """

    matrices: tuple[MatrixPrecision, ...]
    saved: str
    repeatable: bool


def precisions_of(step: FloatStep, flows: Flows) -> Precisions:
    """Returns a step's precisions. One that multiplies only in bfloat16 saves in it, unless a branch could flip."""
    matrices = tuple(map(_precision_of, step.matmul_of_matrix))
    nodes = ancestors(flows.backward.nodes())
    compared = ancestors(node for node in nodes if isinstance(node, Apply) and node.operation in _JUMPING)
    # A flag such as a reset is compared too, but is only an input, and so is exact.
    compares_saved = any(isinstance(node, Read) and node.source in flows.saved for node in compared)
    compares_products = any(isinstance(node, Apply) and node.operation == "mul" for node in compared)

    saved = "bfloat16" if all_in_bfloat16(matrices) and not compares_saved else "float32"
    return Precisions(matrices, saved, repeatable=compares_saved or compares_products)


def all_in_bfloat16(matrices: Sequence[MatrixPrecision]) -> bool:
    """Says whether there are matmuls, and all of them are in bfloat16."""
    return bool(matrices) and all(matrix.dtype == "bfloat16" for matrix in matrices)


def _precision_of(matmul: Matmul) -> MatrixPrecision:
    in_bfloat16 = all(value.aval.dtype == jnp.bfloat16 for value in matmul.equation.inputs)
    precision = matmul.equation.source.params["precision"] or jax.lax.Precision.DEFAULT
    return MatrixPrecision("bfloat16" if in_bfloat16 else "float32", precision)
