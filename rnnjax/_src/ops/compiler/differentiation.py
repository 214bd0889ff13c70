"""Has JAX differentiate a step, and lowers the step and its derivative into one graph.

JAX is not asked for the gradients of the matrices. A zero is added to each product, and the gradient of that zero is
the product's. A matrix's gradient is then an outer product, which a kernel can take for many steps at once.
"""

import collections
import itertools
from collections.abc import Hashable, Mapping, Sequence
from typing import Generic, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import ShapedArray
from jaxtyping import Array

from rnnjax._src.ops.compiler.float_step import Arguments, FloatStep, Leaf, float_types
from rnnjax._src.ops.compiler.graph import Flow, Graph, Piece, Pieces, Read, Source, State, ancestors
from rnnjax._src.ops.compiler.jaxprs import CUSTOM_CALLS, PLAIN_CALLS, UnsupportedError, following, needed_for, trace
from rnnjax._src.ops.compiler.lowering import Lowered, is_zero, lower, require_known
from rnnjax._src.ops.compiler.program import Role, Tensor
from rnnjax._src.ops.compiler.symbolic import AddressSpace, RefusalError, Symbolic, VariesByRowError, source_key
from rnnjax._src.ops.placement import vary_together

_MOST_RECUTS = 3


class _Results(NamedTuple, Generic[Leaf]):
    """What a step and its derivative give. `operands` and `d_products` have an entry for each matrix."""

    carry: list[Leaf]
    outputs: list[Leaf]
    operands: list[Leaf]
    d_products: list[Leaf]
    d_constants: list[Leaf]  # of the trained ones
    d_carry: list[Leaf]
    d_inputs: list[Leaf]


class Passes(NamedTuple):
    """The two passes of a step in one graph, in which the backward one still reads the forward one's own nodes."""

    graph: Graph
    forward: Flow
    backward: Flow
    matrices: list[Tensor]
    constants: list[Tensor]
    inputs: list[Tensor]


def _with_derivative(
    step: FloatStep, arguments: Arguments, cotangents: tuple[list[Array], list[Array]]
) -> _Results[Array]:
    """Takes a step and pulls the cotangents back through it. The taps are the zeros that are added to the products."""
    trained = [number for number, is_trained in enumerate(step.trained) if is_trained]

    def tapped(
        taps: list[Array], values: list[Array], carry: list[Array], inputs: list[Array]
    ) -> tuple[tuple[list[Array], list[Array]], list[Array]]:
        constants = list(arguments.constants)
        for number, value in zip(trained, values, strict=True):
            constants[number] = value
        operands = []

        def multiply(matrix: int, operand: Array) -> Array:
            operands.append(operand)
            axes = (((operand.ndim - 1,), (0,)), ((), ()))
            return jax.lax.dot_general(operand, arguments.matrices[matrix], axes) + taps[matrix]

        return step(Arguments(arguments.matrices, constants, carry, inputs), multiply), operands

    taps, _ = vary_together(([jnp.zeros(shape, jnp.float32) for shape in step.product_shapes], arguments))
    values = [arguments.constants[number] for number in trained]
    results, pull_back, operands = jax.vjp(tapped, taps, values, arguments.carry, arguments.inputs, has_aux=True)
    carry, outputs = results
    d_products, d_constants, d_carry, d_inputs = pull_back(cotangents)
    return _Results(carry, outputs, operands, d_products, d_constants, d_carry, d_inputs)


def differentiate(step: FloatStep, batch: int) -> Passes:
    """Returns the forward and the backward pass of a step whose carry leads with `batch` rows."""
    lowerer = _Lowerer(step, batch)
    first = passes = lowerer.lower(cuts={})
    # Where a source is read both whole and in slices, as under a layer norm, what follows from it would be computed
    # and saved twice. Cutting it at all those places mends that, unless each cut leads to more, as a shift's do.
    for _ in range(_MOST_RECUTS):
        cuts = _cuts_if_reads_overlap(passes)
        if cuts is None:
            return passes
        try:
            passes = lowerer.lower(cuts)
        except UnsupportedError:
            break
    return first


def treats_rows_alike(step: FloatStep, rows: int) -> bool:
    """Says whether a step can be compiled, and takes nothing but its inputs from the position of a row."""
    passes = _Lowerer(step, rows).lower(cuts={})
    return all(tensor.role is Role.CONSTANT for tensor in passes.constants)


def _cuts_if_reads_overlap(passes: Passes) -> dict[Hashable, set[int]] | None:
    """Returns the borders of all reads of each source, or None if no border lies inside another read."""
    reads = [node for node in ancestors([*passes.forward.nodes(), *passes.backward.nodes()]) if isinstance(node, Read)]
    cuts: dict[Hashable, set[int]] = collections.defaultdict(set)
    for read in reads:
        cuts[source_key(read.source)].update((read.offset, read.offset + read.width))
    for read in reads:
        if any(read.offset < cut < read.offset + read.width for cut in cuts[source_key(read.source)]):
            return cuts
    return None


class _Lowerer:
    """Traces a step with its derivative once, and lowers that as often as it takes."""

    def __init__(self, step: FloatStep, batch: int) -> None:
        self._step = step
        self._batch = batch
        self._output_types = float_types(step.body.outputs)
        require_known(step.body.equations)
        for like in (*step.types.carry, *self._output_types):
            if not self._has_rows(like):
                raise UnsupportedError(_why_no_rows(step, like, batch))
        cotangents = (float_types(step.body.new_carry), self._output_types)
        try:
            self._function = trace(
                lambda *arguments: _with_derivative(step, *arguments),
                step.types,
                cotangents,
                inlined=PLAIN_CALLS | CUSTOM_CALLS,
            )
        except (ValueError, NotImplementedError) as error:  # as for a primitive that has no derivative
            raise UnsupportedError(f"JAX cannot differentiate it in reverse mode ({str(error)[:60]})") from None
        forward_outputs = self._function.outputs[: len(step.types.carry) + len(self._output_types)]
        equations = needed_for(forward_outputs, self._function.equations)
        self._forward_values = {value for equation in equations for value in equation.outputs}
        self._row_constants: set[int] = set()

        first_d_output = len(self._function.inputs) - len(self._output_types)
        d_carry = self._function.inputs[first_d_output - len(step.types.carry) : first_d_output]
        d_outputs = self._function.inputs[first_d_output:]
        self._from_outputs_alone = following(d_outputs, self._function) - following(d_carry, self._function)

    def _has_rows(self, like: ShapedArray) -> bool:
        return like.shape[:1] == (self._batch,)

    def lower(self, cuts: Mapping[Hashable, set[int]]) -> Passes:
        """Lowers the step. A constant is taken to be the same for all rows until its use shows otherwise."""
        while True:
            try:
                return self._lower_once(AddressSpace(Graph(), cuts))
            except VariesByRowError as error:
                self._row_constants |= self._constants_with_rows(error)
            except RefusalError as refusal:
                raise UnsupportedError(f"a result of its step {refusal}") from None

    def _constants_with_rows(self, error: VariesByRowError) -> set[int]:
        """Returns the indices of the constants behind the error that can be taken to have a row for each example."""
        sources = [node.source for node in ancestors(error.nodes) if isinstance(node, Read)]
        constants = {source.index for source in sources if isinstance(source, Tensor) and source.role is Role.CONSTANT}
        found = {index for index in constants if self._has_rows(self._step.types.constants[index])}
        if not found:
            raise UnsupportedError("it uses a constant that differs from row to row, and does not lead with the batch")
        return found

    def _tensors(self, role: Role, types: Sequence[ShapedArray]) -> list[Tensor]:
        """Returns a tensor for each array, as wide as one row of it. An input without rows is whole in every row."""
        widths = [like.size // self._batch if self._has_rows(like) else like.size for like in types]
        return [Tensor(role, index, width) for index, width in enumerate(widths)]

    def _constant_tensors(self) -> list[Tensor]:
        tensors = []
        for index, like in enumerate(self._step.types.constants):
            if index in self._row_constants:
                tensors.append(Tensor(Role.ROW_CONSTANT, index, like.size // self._batch))
            else:
                tensors.append(Tensor(Role.CONSTANT, index, like.size))
        return tensors

    def _lower_once(self, space: AddressSpace) -> Passes:
        types = self._step.types
        matrices = [Tensor(Role.MATRIX, index, like.shape[1]) for index, like in enumerate(types.matrices)]
        constants = self._constant_tensors()
        inputs = self._tensors(Role.INPUT, types.inputs)
        outputs = self._tensors(Role.OUTPUT, self._output_types)
        firsts = self._tensors(Role.FIRST_STATE, types.carry)
        lasts = self._tensors(Role.LAST_STATE, types.carry)
        states = list(map(State, firsts, lasts))
        d_states = [State(last.gradient(), first.gradient()) for first, last in states]
        d_outputs = [output.gradient() for output in outputs]
        results = self._evaluate(space, matrices, [*constants, *states, *inputs, *d_states, *d_outputs])

        def vector(array: Symbolic, has_rows: bool = True) -> Pieces:
            return space.pieces(space.one_row(array, 0) if has_rows else array.addresses)

        forward = Flow(
            states=dict(zip(states, map(vector, results.carry), strict=True)),
            outputs=dict(zip(outputs, map(vector, results.outputs), strict=True)),
            sums={},
            outer_products={},
        )
        next_d_states = dict(zip(d_states, map(vector, results.d_carry), strict=True))
        backward = Flow(states=next_d_states, outputs={}, sums={}, outer_products={})
        for tensor, like, gradient in zip(inputs, types.inputs, results.d_inputs, strict=True):
            backward.outputs[tensor.gradient()] = vector(gradient, self._has_rows(like))
        trained = itertools.compress(constants, self._step.trained)
        for tensor, gradient in zip(trained, results.d_constants, strict=True):
            if tensor.role is Role.CONSTANT:
                backward.sums[tensor.gradient()] = vector(gradient, has_rows=False)
            else:
                _sum_over_time(space, backward, tensor.gradient(), vector(gradient))
        for matrix, operand, d_product in zip(matrices, results.operands, results.d_products, strict=True):
            _add_outer_products(space, backward, matrix, operand, d_product)
        return Passes(space.graph, forward, backward, matrices, constants, inputs)

    def _evaluate(
        self, space: AddressSpace, matrices: Sequence[Tensor], sources: Sequence[Source]
    ) -> _Results[Symbolic]:
        """Evaluates the step and its derivative symbolically. `sources` are all other arguments, in their order."""
        types = self._step.types
        likes = [*types.constants, *types.carry, *types.inputs, *types.carry, *self._output_types]
        arrays = [self._argument(space, source, like) for source, like in zip(sources, likes, strict=True)]
        arguments: list[Lowered] = [*matrices, *arrays]
        lowered = lower(space, self._function, arguments, self._forward_values, self._from_outputs_alone)
        results: _Results[Symbolic] = jax.tree.unflatten(self._function.structure, lowered)
        return results

    def _argument(self, space: AddressSpace, source: Source, like: ShapedArray) -> Symbolic:
        """Returns the symbolic array that reads a source."""
        is_shared = isinstance(source, Tensor) and source.role is Role.CONSTANT
        if is_shared or not self._has_rows(like) or self._batch == 1:
            return Symbolic(space.of_source(source, like.size).reshape(like.shape))
        row = space.of_source(source, like.size // self._batch).reshape(like.shape[1:])
        return Symbolic(np.broadcast_to(row, like.shape), batch_axis=0)


def _sum_over_time(space: AddressSpace, backward: Flow, gradient: Tensor, terms: Pieces) -> None:
    """Adds a state that starts at zero and sums the terms of each row."""
    state = State(first=gradient.gradient(use=1), last=gradient)  # no call gives `first`, so it is all zeros
    totals = []
    offset = 0
    for node, width in terms:
        totals.append(Piece(space.graph.apply("add", space.graph.read(state, offset, width), node), width))
        offset += width
    backward.states[state] = tuple(totals)


def _add_outer_products(
    space: AddressSpace, backward: Flow, matrix: Tensor, operand: Symbolic, d_product: Symbolic
) -> None:
    """Adds the gradient of a matrix, with one outer product for each vector of a row that it multiplies."""
    pair = [operand.addresses, d_product.addresses]
    batch_axis = d_product.batch_axis if operand.batch_axis is None else operand.batch_axis
    if batch_axis is not None:
        pair = [space.one_row(operand, batch_axis), space.one_row(d_product, batch_axis)]
    lefts, rights = (addresses.reshape(-1, addresses.shape[-1]) for addresses in pair)
    vectors = [(space.pieces(left), space.pieces(right)) for left, right in zip(lefts, rights, strict=True)]
    nonzero = [(left, right) for left, right in vectors if not all(is_zero(node) for node, _ in right)]
    for use, vectors_of_use in enumerate(nonzero):
        backward.outer_products[matrix.gradient(use)] = vectors_of_use


def _why_no_rows(step: FloatStep, like: ShapedArray, batch: int) -> str:
    shape = list(like.shape)
    results = (*step.body.new_carry, *step.body.outputs)
    for equation in step.body.equations:
        if any(value in results and value.aval.shape == like.shape for value in equation.outputs):
            return (
                f"{equation.describe()} gives a result of shape {shape}, which does not lead with the batch of {batch}"
            )
    return f"it has a carry or an output of shape {shape}, which does not lead with the batch of {batch}"
