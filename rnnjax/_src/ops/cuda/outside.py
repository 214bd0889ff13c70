"""Computes in JAX the parts of a pass that lie before and after its loop, for all rows and steps at once."""

import functools
from collections.abc import Callable, Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from rnnjax._src.ops.compiler.graph import Apply, Node, Number, Pieces, Product, Read, Reduce, ancestors
from rnnjax._src.ops.compiler.operations import OPERATIONS
from rnnjax._src.ops.compiler.program import Role, Tensor
from rnnjax._src.ops.cuda.division import Division, Written
from rnnjax._src.ops.cuda.precision import Precisions
from rnnjax._src.ops.native.loop import AnyCall

# The operations that `jax.lax` has under another name, or not at all.
_OTHER_OPERATIONS: dict[str, Callable[..., Array]] = {
    "where": lambda condition, chosen, other: jnp.where(condition != 0, chosen, other),
    "round_away": functools.partial(jax.lax.round, rounding_method=jax.lax.RoundingMethod.AWAY_FROM_ZERO),
    "round_to_even": functools.partial(jax.lax.round, rounding_method=jax.lax.RoundingMethod.TO_NEAREST_EVEN),
    "to_bfloat16": lambda x: x.astype(jnp.bfloat16),
}
IN_JAX = {name: _OTHER_OPERATIONS.get(name) or getattr(jax.lax, name) for name in OPERATIONS}
_REDUCTIONS: dict[str, Callable[..., Array]] = {"add": jnp.sum, "max": jnp.max, "min": jnp.min}

ByStep = Float[Array, "rows_or_steps steps_or_rows width"]  # the first two axes are in the order of the call


class _Run(NamedTuple):
    """Adjacent columns of an array that the kernel has written, or else all of a computed one.

    Attributes:
        is_cleared: it is known to be zero in the padding.
    """

    array: ByStep
    start: int
    stop: int
    is_cleared: bool

    def columns(self) -> ByStep:
        return self.array[..., self.start : self.stop]


class Outside:
    """Evaluates the nodes of one pass that are not the kernel's. A tensor that is not given is all zeros.

    Attributes:
        written: the kernel's results, which the caller puts here after the launch.
    """

    def __init__(
        self,
        division: Division,
        precisions: Precisions,
        given: Mapping[Tensor, Array],
        lengths: Int[Array, " batch"] | None,
        call: AnyCall,
    ) -> None:
        self.written: dict[Written, Array] = {}
        self._division = division
        self._precisions = precisions
        self._given = given
        self._lengths = lengths
        self._call = call
        self._leading = (call.time, call.batch) if call.time_axis == 0 else (call.batch, call.time)
        self._values: dict[Node, ByStep] = {}
        self._products: dict[Product, ByStep] = {}

    def computed(self, source: Product | Reduce) -> ByStep:
        """Returns a product or a reduction."""
        if isinstance(source, Reduce):
            return self._value(source)
        if source not in self._products:
            dtype, precision = self._precisions.matrices[source.matrix.index]
            matrix = self._given[source.matrix].astype(dtype)
            operand = _join([run.columns().astype(dtype) for run in self._runs(source.operand, dtype)])
            product = _matmul(_flat(operand), matrix.T if source.transposed else matrix, precision)
            self._products[source] = product.reshape(*self._leading, -1)
        return self._products[source]

    def joined(self, pieces: Pieces) -> ByStep:
        """Returns a joined vector, with zeros in the padding."""
        return _join([self._cleared(run).columns() for run in self._runs(pieces, "float32")])

    def outer_product(self, gradient: Tensor) -> Float[Array, "depth width"]:
        """Returns the gradient of a matrix, from one of its uses."""
        dtype, precision = self._precisions.matrices[gradient.index]
        left_pieces, right_pieces = self._division.flow.outer_products[gradient]
        left_runs = self._runs(left_pieces, dtype)
        if not all(_reads(_before_rounding(node), Role.INPUT) for node, _ in left_pieces):  # inputs come finite
            left_runs = list(map(self._cleared, left_runs))
        left = _flat(_join([run.columns().astype(dtype) for run in left_runs])).T
        parts = []
        for run in map(self._cleared, self._runs(right_pieces, dtype)):
            if 2 * (run.stop - run.start) > run.array.shape[-1]:  # the unused columns cost less than a copy of the rest
                parts.append(_matmul(left, _flat(run.array).astype(dtype), precision)[:, run.start : run.stop])
            else:
                parts.append(_matmul(left, _flat(run.columns()).astype(dtype), precision))
        return _join(parts)

    def _runs(self, pieces: Pieces, dtype: str) -> list[_Run]:
        """Finds the pieces of a joined vector. Those that lie side by side in one array become one run."""
        runs: list[_Run] = []
        for node, width in pieces:
            home = self._division.home(node, dtype)
            if home is None:
                value = jnp.broadcast_to(self._value(node), (*self._leading, width))
                runs.append(_Run(value, 0, width, self._is_cleared(node)))
                continue
            run = _Run(self.written[home.array], home.offset, home.offset + node.width, is_cleared=True)
            if node.width != width:
                run = _Run(jnp.broadcast_to(run.columns(), (*self._leading, width)), 0, width, is_cleared=True)
            if runs and runs[-1].array is run.array and runs[-1].stop == run.start:
                run = run._replace(start=runs.pop().start)
            runs.append(run)
        return runs

    def _is_cleared(self, node: Node) -> bool:
        """Says whether a node is known to be zero in the padding, which spares a mask its pass over memory."""
        node = _before_rounding(node)
        if isinstance(node, Read) and isinstance(node.source, Product):
            return all(self._division.is_in_loop(piece.node) for piece in node.source.operand)
        return _reads(node, Role.SAVED)

    def _cleared(self, run: _Run) -> _Run:
        """Puts zeros in the padding, as the kernel does by itself."""
        if self._lengths is None or run.is_cleared:
            return run
        times = jnp.expand_dims(jnp.arange(self._call.time), (1 - self._call.time_axis, 2))
        return run._replace(array=jnp.where(times < self._by_row(self._lengths[:, None]), run.array, 0))

    def _by_row(self, array: Array) -> Array:
        return jnp.expand_dims(array, self._call.time_axis)

    def _value(self, wanted: Node) -> ByStep:
        def needs_no_operand(node: Node) -> bool:
            return node in self._values or isinstance(node, Read) or self._division.is_in_loop(node)

        for node in ancestors([wanted], stop=needs_no_operand):
            if node not in self._values:
                value = self._evaluate(node).astype(jnp.float32)
                self._values[node] = jnp.broadcast_to(value, (*self._leading, node.width))
        return self._values[wanted]

    def _evaluate(self, node: Node) -> Array:
        home = self._division.home(node)
        if home is not None:
            return self.written[home.array][..., home.offset : home.offset + node.width]
        if isinstance(node, Number):
            return jnp.float32(node.value)
        if isinstance(node, Apply):
            return IN_JAX[node.operation](*jnp.broadcast_arrays(*(self._values[x] for x in node.operands)))
        if isinstance(node, Reduce):
            return _REDUCTIONS[node.operation](_join([self._values[x] for x in node.operands]), axis=-1, keepdims=True)

        assert isinstance(node, Read)
        if isinstance(node.source, Product):
            whole = self.computed(node.source)
        else:
            assert isinstance(node.source, Tensor)
            whole = self._given.get(node.source, jnp.zeros(node.source.width, jnp.float32))
            if node.source.role is Role.ROW_CONSTANT:
                whole = self._by_row(whole)
        return whole[..., node.offset : node.offset + node.width]


def _before_rounding(node: Node) -> Node:
    return node.operands[0] if isinstance(node, Apply) and node.operation == "to_bfloat16" else node


def _reads(node: Node, role: Role) -> bool:
    return isinstance(node, Read) and isinstance(node.source, Tensor) and node.source.role is role


def _join(arrays: list[Array]) -> Array:
    return jnp.concatenate(arrays, axis=-1)


def _flat(array: ByStep) -> Float[Array, "lines width"]:
    """Makes one axis of rows and steps. To contract two at once, XLA would copy the array."""
    return array.reshape(-1, array.shape[-1])


def _matmul(left: Array, right: Array, precision: jax.lax.PrecisionLike) -> Array:
    return jnp.matmul(left, right, precision=precision, preferred_element_type=jnp.float32)
