"""Lists the arrays of one launch, in the order in which the kernel takes them."""

import enum
from collections.abc import Collection
from typing import NamedTuple

from rnnjax._src.ops.compiler.graph import Node, Product, Read, Reduce, State
from rnnjax._src.ops.compiler.program import Role, Tensor
from rnnjax._src.ops.cuda.division import Written, width_of
from rnnjax._src.ops.cuda.precision import Precisions
from rnnjax._src.ops.cuda.rounds import Rounds


class Sums(enum.Enum):
    """Stands for the array that gets all that the kernel adds up over time."""

    ALL = "sums"


# A product or a reduction is one that XLA has computed beforehand.
Operand = Tensor | Product | Reduce
Result = Written | State | Sums


class Parameter(NamedTuple):
    """An array as the generated code knows it. `name` is an identifier in C++, and never comes from the user."""

    name: str
    width: int
    dtype: str = "float32"


class Parameters:
    """The operands and results of one pass. A tensor that is not `given` is all zeros, and is left out."""

    def __init__(self, rounds: Rounds, precisions: Precisions, given: Collection[Tensor]) -> None:
        division = rounds.division
        read: list[Operand] = [product.matrix for product in rounds.reads]
        read += [state.first for state in division.flow.states]
        for node in division.nodes:
            if division.comes_from_xla(node):
                read.append(source_from_xla(node))
            elif isinstance(node, Read) and isinstance(node.source, Tensor):
                read.append(node.source)

        self.operands: dict[Operand, Parameter] = {}
        for number, source in enumerate(dict.fromkeys(read)):
            if not isinstance(source, Tensor):
                self.operands[source] = Parameter(f"computed{number}", source.width)
            elif source in given:
                dtype = precisions.saved if source.role is Role.SAVED else "float32"
                self.operands[source] = Parameter(source.name, source.width, dtype)

        self.results: dict[Result, Parameter] = {}
        for number, array in enumerate(division.written):
            name = f"for_xla{number}" if array.tensor is None else array.tensor.name
            self.results[array] = Parameter(name, array.width, array.dtype)
        for state in division.last_states:
            self.results[state] = Parameter(state.last.name, state.last.width)
        if division.summed:
            self.results[Sums.ALL] = Parameter("sums", width_of(division.summed))


def source_from_xla(node: Node) -> Product | Reduce:
    """Returns what XLA computes for a node that comes from it."""
    source = node.source if isinstance(node, Read) else node
    assert isinstance(source, Product | Reduce)
    return source
