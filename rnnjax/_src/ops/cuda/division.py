"""Divides one pass of a compiled step between the kernel and XLA.

The kernel gets only the loop over time: what follows from a state and leads to the next one, and the elementwise work
around that. Every other matmul is XLA's, for all steps at once, before the launch or after it.
"""

import dataclasses
import itertools
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from rnnjax._src.ops.compiler.graph import (
    Flow,
    Node,
    Piece,
    Pieces,
    Product,
    Read,
    Reduce,
    State,
    ancestors,
    operands_of,
)
from rnnjax._src.ops.compiler.program import Role, Tensor
from rnnjax._src.ops.compiler.stages import Section
from rnnjax._src.ops.cuda.precision import Precisions


@dataclasses.dataclass(frozen=True, eq=False)
class Written:
    """An array to which the kernel writes a joined vector at every step. Without a `tensor`, it is only for XLA."""

    pieces: Pieces
    dtype: str
    tensor: Tensor | None = None

    @property
    def width(self) -> int:
        return width_of(self.pieces)


class Home(NamedTuple):
    """Where XLA finds a node that the kernel has computed."""

    array: Written
    offset: int


def width_of(pieces: Pieces) -> int:
    """Returns the width of a joined vector."""
    return sum(piece.width for piece in pieces)


def with_offsets(pieces: Pieces) -> Iterator[tuple[int, Piece]]:
    """Yields each piece of a joined vector after the index at which it starts."""
    return zip(itertools.accumulate((piece.width for piece in pieces), initial=0), pieces, strict=False)


class Division:
    """What the kernel must do for the wanted results of a pass. Nothing that they do not need is in it.

    Attributes:
        flow: the part of the pass that is needed.
        written: the arrays that the kernel writes at every step.
        last_states: the states whose last value is wanted.
        summed: what it adds up over time. It writes all of that into one array, with a row for each example.
        nodes: all that it reads or computes, operands first.
    """

    def __init__(self, flow: Flow, wanted: Collection[Tensor], precisions: Precisions) -> None:
        self.flow = _needed_part(flow, wanted)
        self._precisions = precisions
        self._sections = _sections(self.flow)
        self.last_states = [state for state in self.flow.states if state.last in wanted]
        terms = (node for pieces in self.flow.sums.values() for node, _ in pieces)
        self.summed = _whole(filter(self.is_in_loop, terms))

        self.written: list[Written] = []
        self._homes: dict[tuple[Node, str], Home] = {}
        for tensor, pieces in self.flow.outputs.items():
            if max(self._sections[node] for node, _ in pieces) is Section.LOOP:
                self._write(Written(pieces, precisions.saved if tensor.role is Role.SAVED else "float32", tensor))
        self._write_what_xla_reads()

        vectors = [*self.flow.states.values(), *(array.pieces for array in self.written), self.summed]
        self.nodes = ancestors((node for pieces in vectors for node, _ in pieces), stop=self.comes_from_xla)

    def is_in_loop(self, node: Node) -> bool:
        """Says whether only the kernel can compute a node."""
        return self._sections[node] is Section.LOOP

    def comes_from_xla(self, node: Node) -> bool:
        """Says whether a node is the result of a matmul or a reduction that needs no state."""
        return self._sections[node] is Section.BEFORE and (isinstance(node, Reduce) or product_of(node) is not None)

    def home(self, node: Node, dtype: str = "float32") -> Home | None:
        """Finds a node among the kernel's results, with at least the precision of that type."""
        if not self.is_in_loop(node):
            return None
        return self._homes.get((node, dtype)) or self._homes.get((node, "float32"))

    def _write(self, array: Written) -> None:
        self.written.append(array)
        for offset, piece in with_offsets(array.pieces):
            self._homes.setdefault((piece.node, array.dtype), Home(array, offset))

    def _write_what_xla_reads(self) -> None:
        """Has the kernel write what XLA reads, each node once. A matmul's operand gets one array, to spare a join."""
        flow = self.flow
        from_kernel = {array.tensor for array in self.written}
        roots = [node for tensor, pieces in flow.outputs.items() if tensor not in from_kernel for node, _ in pieces]
        roots += [node for pieces in flow.sums.values() for node, _ in pieces if not self.is_in_loop(node)]
        factors = [(pieces, gradient) for gradient, pair in flow.outer_products.items() for pieces in pair]
        nodes = ancestors([*roots, *(node for pieces, _ in factors for node, _ in pieces)], stop=self.is_in_loop)
        outside = [node for node in nodes if not self.is_in_loop(node)]

        def write_missing(needed: Sequence[Node], dtype: str) -> None:
            missing = _whole(node for node in needed if self.is_in_loop(node) and self.home(node, dtype) is None)
            if missing:
                self._write(Written(missing, dtype))

        elementwise = [operand for node in outside if product_of(node) is None for operand in operands_of(node)]
        write_missing([*roots, *elementwise], "float32")
        operands = [(product.operand, product.matrix) for product in map(product_of, outside) if product]
        for pieces, matrix in (*operands, *factors):
            write_missing([node for node, _ in pieces], self._precisions.matrices[matrix.index].dtype)


def product_of(node: Node) -> Product | None:
    """Returns the product that a node reads, if it reads one."""
    if isinstance(node, Read) and isinstance(node.source, Product):
        return node.source
    return None


def _whole(nodes: Iterator[Node]) -> Pieces:
    """Joins the distinct ones of some nodes."""
    return tuple(Piece(node, node.width) for node in dict.fromkeys(nodes))


def _needed_part(flow: Flow, wanted: Collection[Tensor]) -> Flow:
    """Returns the wanted results of a pass, with every state that they read directly or through another state."""
    needed = Flow(
        states={state: pieces for state, pieces in flow.states.items() if state.last in wanted},
        outputs={tensor: pieces for tensor, pieces in flow.outputs.items() if tensor in wanted},
        sums={tensor: pieces for tensor, pieces in flow.sums.items() if tensor in wanted},
        outer_products={tensor: pair for tensor, pair in flow.outer_products.items() if tensor in wanted},
    )
    while True:
        sources = {node.source for node in ancestors(needed.nodes()) if isinstance(node, Read)}
        states = {state: pieces for state, pieces in flow.states.items() if state in sources or state in needed.states}
        if len(states) == len(needed.states):
            return needed
        needed = needed._replace(states=states)


def _sections(flow: Flow) -> dict[Node, Section]:
    """Says for each node whether it needs no state, belongs to the loop, or follows a matmul that feeds no state."""
    recurrent = set(map(product_of, ancestors(node for pieces in flow.states.values() for node, _ in pieces)))
    sections: dict[Node, Section] = {}
    for node in ancestors(flow.nodes()):
        section = max((sections[operand] for operand in operands_of(node)), default=Section.BEFORE)
        product = product_of(node)
        if isinstance(node, Read) and isinstance(node.source, State):
            section = Section.LOOP
        elif product is not None and product not in recurrent and section is Section.LOOP:
            section = Section.AFTER
        sections[node] = section
    return sections
