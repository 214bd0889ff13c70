"""Evaluates the equations of a step on symbolic arrays, which builds the graph of a single row."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn

from rnnjax._src.ops.compiler import operations
from rnnjax._src.ops.compiler.float_step import STORED_TYPES
from rnnjax._src.ops.compiler.graph import Node, Number
from rnnjax._src.ops.compiler.jaxprs import (
    CUSTOM_CALLS,
    PLAIN_CALLS,
    Equation,
    Function,
    Literal,
    UnsupportedError,
    Value,
    called_jaxpr,
)
from rnnjax._src.ops.compiler.program import Tensor
from rnnjax._src.ops.compiler.shapes import MIXES_ROWS, SHAPE_RULES, common_batch_axis, reshaped
from rnnjax._src.ops.compiler.symbolic import MOST_PIECES, Addresses, AddressSpace, RefusalError, Symbolic, compact

_COMPLEX = ("complex", "real", "imag", "conj")
_PARTWISE = ("add", "add_any", "sub", "neg", "select_n", "reduce_sum", "convert_element_type", *SHAPE_RULES)
_KNOWN = {
    *operations.FLOAT_RULES,
    *operations.BOOL_RULES,
    *operations.REDUCTIONS,
    *SHAPE_RULES,
    *_COMPLEX,
    "convert_element_type",
    "dot_general",
}
# A gradient that has been summed over the batch may only go through these, since the sum can as well come after them.
_LINEAR = ("add", "add_any", "sub", "neg", "mul", "div", "select_n", "convert_element_type")
_NOT_COMPILED = "is not an operation that is compiled"


class Complex(NamedTuple):
    """A complex array, as two real ones."""

    real: Symbolic
    imag: Symbolic


Lowered = Symbolic | Complex | Tensor  # a tensor stands for a matrix


def is_lowered(equation: Equation) -> bool:
    """Says whether an equation's primitive and types are such as can be lowered. Its shapes may still prevent that."""
    values = [value for value in (*equation.inputs, *equation.outputs) if not isinstance(value, Literal)]
    return all(value.aval.dtype.name in STORED_TYPES for value in values) and _is_known(equation.source)


def require_known(equations: Sequence[Equation]) -> None:
    """Refuses a step with an unknown operation. Left to its derivative, the error would name a less familiar one."""
    for equation in equations:
        if not _is_known(equation.source):
            raise UnsupportedError(f"{equation.describe()} {_NOT_COMPILED}")


def _is_known(source: JaxprEqn) -> bool:
    if source.primitive.name in PLAIN_CALLS | CUSTOM_CALLS:
        return all(map(_is_known, called_jaxpr(source).eqns))
    return source.primitive.name in _KNOWN


def lower(
    space: AddressSpace, function: Function, arguments: Sequence[Lowered], forward: set[Value], optional: set[Value]
) -> list[Symbolic]:
    """Returns the results of a function whose calls are all inlined.

    `forward` are the values of the forward pass, which unlike gradients must not be summed over the batch. `optional`
    are the gradients that JAX would not compute at all if the loss made no use of an output. The kernel is given zeros
    then, which must stay zeros where the derivative is infinite, as a norm's is at 0.
    """
    lowering = _Lowering(space)
    known: dict[Value, Lowered] = dict(zip(function.inputs, arguments, strict=True))

    def read(value: Value) -> Lowered:
        if isinstance(value, Literal):
            return lowering.literal(value)
        if value not in known:
            raise RefusalError("reads an array that its own code closes over; pass that in as an argument")
        return known[value]

    for equation in function.equations:
        try:
            results = lowering.evaluate(equation, list(map(read, equation.inputs)))
            if equation.outputs[0] in forward and _is_summed(results[0]):
                raise RefusalError(MIXES_ROWS)
            if equation.name in ("mul", "div") and not any(isinstance(x, Literal) for x in equation.inputs):
                for gradient in (value for value in equation.inputs if value in optional):
                    results = [lowering.keep_zeros(read(gradient), results[0])]
        except RefusalError as refusal:
            raise UnsupportedError(f"{equation.describe()} {refusal}") from None
        known.update(zip(equation.outputs, results, strict=True))
    return list(map(read, function.outputs))  # type: ignore[arg-type]


def _is_summed(result: Lowered) -> bool:
    return (result.real if isinstance(result, Complex) else result).is_summed  # type: ignore[union-attr]


class _Lowering:
    """Lowers equations into a graph, with one rule for each kind of primitive."""

    def __init__(self, space: AddressSpace) -> None:
        self._space = space
        self._graph = space.graph

    def literal(self, literal: Literal) -> Lowered:
        number = np.asarray(literal.number).item()
        if isinstance(number, complex):
            return Complex(Symbolic(self._space.of_number(number.real)), Symbolic(self._space.of_number(number.imag)))
        return Symbolic(self._space.of_number(number))

    def evaluate(self, equation: Equation, operands: Sequence[Lowered]) -> Sequence[Lowered]:
        if equation.name not in _KNOWN:
            raise RefusalError(_NOT_COMPILED)
        dtype = equation.outputs[0].aval.dtype
        if dtype.name not in STORED_TYPES and not jnp.issubdtype(dtype, jnp.signedinteger):
            raise RefusalError(f"gives {dtype.name}, which is not compiled")
        if any(value.aval.size == 0 for value in equation.outputs) and equation.name not in SHAPE_RULES:
            raise RefusalError("gives an empty array")
        if dtype == jnp.complex64 or any(isinstance(operand, Complex) for operand in operands):
            return self._on_complex(equation, operands)
        if isinstance(operands[-1], Tensor):
            return [self._matmul(equation, *operands)]  # type: ignore[arg-type]
        return self._on_real(equation, operands)  # type: ignore[arg-type]

    def keep_zeros(self, factor: Lowered, product: Lowered) -> Lowered:
        """Returns the product, but 0 wherever this factor of it is."""
        if not isinstance(factor, Symbolic) or not isinstance(product, Symbolic):
            return product
        zero = Symbolic(self._space.of_number(0))
        return self._apply("where", self._apply("eq", factor, zero), zero, product)

    def _on_real(self, equation: Equation, operands: Sequence[Symbolic]) -> list[Symbolic]:
        name = equation.name
        parameters = equation.source.params
        if name in SHAPE_RULES:
            return SHAPE_RULES[name](self._space, parameters, *operands)

        if name in operations.REDUCTIONS:
            result = self._reduce(operations.REDUCTIONS[name], operands[0], parameters["axes"])
        elif name == "dot_general":
            result = self._product_of_rows(equation, *operands)
        elif name == "convert_element_type":
            result = self._convert(equation, operands[0])
        else:
            rule = _rules_for(equation.inputs[-1]).get(name)
            if rule is None:
                raise RefusalError(f"is not compiled for {equation.inputs[-1].aval.dtype.name}")
            if name not in _LINEAR and any(operand.is_summed for operand in operands):
                raise RefusalError(MIXES_ROWS)
            result = self._map(functools.partial(rule, self._graph, parameters), *operands)
        if equation.outputs[0].aval.dtype == jnp.bfloat16:
            result = self._apply("to_bfloat16", result)
        return [result]

    def _map(self, function: Callable[..., Node], *operands: Symbolic) -> Symbolic:
        batch_axis = common_batch_axis(self._space, operands)
        addresses = self._space.map(function, [operand.addresses for operand in operands])
        return Symbolic(addresses, batch_axis, any(operand.is_summed for operand in operands))

    def _apply(self, operation: str, *operands: Symbolic) -> Symbolic:
        return self._map(functools.partial(self._graph.apply, operation), *operands)

    def _convert(self, equation: Equation, x: Symbolic) -> Symbolic:
        old = equation.inputs[0].aval.dtype
        new = equation.outputs[0].aval.dtype
        if new == jnp.bool_:
            return self._apply("ne", x, Symbolic(self._space.of_number(0)))
        if jnp.issubdtype(new, jnp.integer) and jnp.issubdtype(old, jnp.floating):
            raise RefusalError("turns floats into integers")
        return x

    def _reduce(self, operation: str, x: Symbolic, axes: Sequence[int]) -> Symbolic:
        if operation != "add" and (x.is_summed or x.batch_axis in axes):
            raise RefusalError(MIXES_ROWS)
        # Vectors lie along the last axis that is not the batch. It goes last, so that the others are added as vectors.
        features = [axis for axis, length in enumerate(x.addresses.shape) if axis != x.batch_axis and length > 1]
        addresses = x.addresses
        for axis in sorted(axes, key=lambda axis: (axis != x.batch_axis, axis)):
            if axis == x.batch_axis:
                addresses = addresses.take([0], axis)
            elif axis in features[:-1]:
                addresses = self._combine_vectors(operation, addresses, axis)
            elif axis in features:
                addresses = self._reduce_vectors(operation, addresses, axis)

        shape = [length for axis, length in enumerate(addresses.shape) if axis not in axes]
        if x.batch_axis in axes:
            return Symbolic(addresses.reshape(shape), batch_axis=None, is_summed=True)
        return reshaped(x._replace(addresses=addresses), shape)

    def _combine_vectors(self, operation: str, addresses: Addresses, axis: int) -> Addresses:
        if addresses.shape[axis] > MOST_PIECES:
            raise RefusalError(f"combines more than {MOST_PIECES} vectors in each row")
        combine = functools.partial(self._graph.apply, operation)
        vectors = np.split(addresses, addresses.shape[axis], axis)
        return functools.reduce(lambda a, b: self._space.map(combine, [a, b]), vectors)

    def _reduce_vectors(self, operation: str, addresses: Addresses, axis: int) -> Addresses:
        def reduce(vector: Addresses) -> Addresses:
            return self._space.of_node(self._graph.reduce(operation, self._space.pieces(vector)), 1)

        return self._for_each_vector(reduce, addresses, axis)

    def _for_each_vector(
        self, function: Callable[[Addresses], Addresses], addresses: Addresses, axis: int
    ) -> Addresses:
        """Replaces each vector that lies along an axis. Vectors that repeat, as the rows do, are taken once."""
        whole = np.moveaxis(addresses, axis, -1)
        small = compact(whole)
        small = np.broadcast_to(small, (*small.shape[:-1], whole.shape[-1]))
        vectors = small.reshape(-1, whole.shape[-1])
        if len(vectors) > MOST_PIECES:
            raise RefusalError(f"takes more than {MOST_PIECES} vectors in each row")
        results = np.stack([function(vector) for vector in vectors]).reshape(*small.shape[:-1], -1)
        return np.moveaxis(np.broadcast_to(results, (*whole.shape[:-1], results.shape[-1])), -1, axis)

    def _matmul(self, equation: Equation, operand: Symbolic, matrix: Tensor) -> Symbolic:
        """Lowers [..., depth] times a matrix, as `FloatStep` writes it, or times its transpose, as JAX does."""
        ((along,), (matrix_axis,)), _ = equation.source.params["dimension_numbers"]
        if along == operand.batch_axis:
            raise RefusalError(MIXES_ROWS)
        width = equation.outputs[0].aval.shape[-1]

        def multiply(vector: Addresses) -> Addresses:
            product = self._graph.product(self._space.pieces(vector), matrix, transposed=matrix_axis == 1, width=width)
            return self._space.of_source(product, width)

        return operand._replace(addresses=self._for_each_vector(multiply, operand.addresses, along))

    def _product_of_rows(self, equation: Equation, left: Symbolic, right: Symbolic) -> Symbolic:
        """Lowers a `dot_general` without a weight, such as an inner product in each row, as a product and a sum."""
        (left_sum, right_sum), (left_shared, right_shared) = equation.source.params["dimension_numbers"]
        left_free = [axis for axis in range(left.addresses.ndim) if axis not in (*left_sum, *left_shared)]
        right_free = [axis for axis in range(right.addresses.ndim) if axis not in (*right_sum, *right_shared)]

        def aligned(x: Symbolic, order: Sequence[int], gap_at: int, gap: int) -> Symbolic:
            (x,) = SHAPE_RULES["transpose"](self._space, {"permutation": order}, x)
            shape = x.addresses.shape
            return reshaped(x, (*shape[:gap_at], *[1] * gap, *shape[gap_at:]))

        shared = len(left_shared)
        left = aligned(left, (*left_shared, *left_free, *left_sum), shared + len(left_free), len(right_free))
        right = aligned(right, (*right_shared, *right_free, *right_sum), shared, len(left_free))
        kept = equation.outputs[0].aval.ndim
        return self._reduce("add", self._apply("mul", left, right), range(kept, kept + len(left_sum)))

    def _on_complex(self, equation: Equation, operands: Sequence[Lowered]) -> Sequence[Lowered]:
        name = equation.name
        if name == "complex":
            axis = common_batch_axis(self._space, operands)  # type: ignore[arg-type]
            both = np.broadcast_arrays(*(operand.addresses for operand in operands))  # type: ignore[union-attr]
            return [Complex(Symbolic(both[0], axis), Symbolic(both[1], axis))]
        if name == "convert_element_type":
            return [self._convert_complex(equation, operands[0])]
        # An operand that is not complex is a condition or a position, and goes with both parts.
        pairs: Sequence[Complex] = [x if isinstance(x, Complex) else Complex(x, x) for x in operands]  # type: ignore
        a = pairs[0]
        if name in ("real", "imag"):
            return [getattr(a, name)]
        if name == "conj":
            return [Complex(a.real, self._apply("neg", a.imag))]
        if name == "mul":
            b = pairs[1]
            real = self._apply("sub", self._apply("mul", a.real, b.real), self._apply("mul", a.imag, b.imag))
            imag = self._apply("add", self._apply("mul", a.real, b.imag), self._apply("mul", a.imag, b.real))
            return [Complex(real, imag)]
        if name not in _PARTWISE:
            raise RefusalError("is not compiled for complex numbers")
        reals = self._on_real(equation, [pair.real for pair in pairs])
        imags = self._on_real(equation, [pair.imag for pair in pairs])
        return list(map(Complex, reals, imags))

    def _convert_complex(self, equation: Equation, x: Lowered) -> Lowered:
        if isinstance(x, Symbolic):
            return Complex(x, x._replace(addresses=np.broadcast_to(self._space.of_number(0), x.addresses.shape)))
        assert isinstance(x, Complex)
        if equation.outputs[0].aval.dtype == jnp.complex64:
            return x
        return self._on_real(equation, [x.real])[0]


def _rules_for(operand: Value) -> Mapping[str, operations.Rule]:
    if operand.aval.dtype == jnp.bool_:
        return operations.BOOL_RULES
    if jnp.issubdtype(operand.aval.dtype, jnp.integer):
        return operations.INTEGER_RULES
    return operations.FLOAT_RULES


def is_zero(node: Node) -> bool:
    """Says whether a node is the literal 0."""
    return isinstance(node, Number) and node.value == 0
