"""Writes the statements of a program's stages, given what each must compute and when."""

import enum
import itertools
from collections.abc import Callable, Mapping
from typing import NamedTuple

from rnnjax._src.ops.compiler.graph import Apply, Node, Number, Product, Read, Reduce, State
from rnnjax._src.ops.compiler.operations import CHEAP
from rnnjax._src.ops.compiler.program import (
    Block,
    Buffer,
    Compute,
    Constant,
    Finish,
    Gather,
    Later,
    Load,
    Slot,
    Stage,
    Statement,
    Store,
    Tensor,
)

# These numbers are written into the code. Any other may follow from a size or an option, and is passed at run time, so
# that one library serves every size of a cell.
_STRUCTURAL_NUMBERS = (0.0, 1.0, -1.0, 2.0, 0.5)
_ONCE = 0  # the width of a block that runs once for the row


class Section(enum.IntEnum):
    """The three lists of phases in a program."""

    BEFORE = 0
    LOOP = 1
    AFTER = 2


class When(NamedTuple):
    """A moment in a program. Later ones compare as greater.

    Attributes:
        stage: how many matmuls of the section must have run, one after the other.
        sweep: how many reductions of the stage must have ended, one after the other.
    """

    section: Section
    stage: int = 0
    sweep: int = 0


class _Place(NamedTuple):
    """Identifies a block: all that is computed at one moment on vectors of one width shares a loop."""

    when: When
    width: int


class _StageDraft:
    """A stage as it is being written."""

    def __init__(self) -> None:
        self.slots: dict[Slot, int] = {}
        self.reductions: dict[Reduce, int] = {}
        self.blocks: dict[tuple[int, int], list[Statement]] = {}  # by sweep and width
        self.variables = itertools.count()

    def slot(self, slot: Slot) -> int:
        return self.slots.setdefault(slot, len(self.slots))

    def finished(self) -> Stage:
        first_slot_of_width = {slot.width: index for slot, index in reversed(self.slots.items())}
        blocks = [
            Block(units=None if width == _ONCE else first_slot_of_width[width], statements=statements)
            for (_, width), statements in sorted(self.blocks.items())
        ]
        return Stage(list(self.slots), [reduction.operation for reduction in self.reductions], blocks)


class StageWriter:
    """Emits the code for values as they are asked for, which must be in the order of time.

    A vector is computed in the first loop that needs it. A later loop reads it from a temporary buffer, or computes it
    again if that is cheaper.

    Args:
        ready: the first moment at which each node can be computed.
        buffer_of: returns the buffer that holds a state or a product.
    """

    def __init__(self, ready: Mapping[Node, When], buffer_of: Callable[[State | Product], Buffer]) -> None:
        self.numbers: list[float] = []
        self._ready = ready
        self._buffer_of = buffer_of
        self._drafts: dict[tuple[Section, int], _StageDraft] = {}
        self._variables: dict[tuple[Node, object], int] = {}  # by the node and the scope in which it can be read
        self._home: dict[Node, _Place] = {}  # the first loop that computes each node
        self._temporaries: dict[Node, Buffer] = {}
        self._number_indices: dict[Number, int] = {}

    def stages(self) -> dict[tuple[Section, int], Stage]:
        """Returns the stages by their section and number."""
        return {key: draft.finished() for key, draft in self._drafts.items()}

    def store(self, when: When, node: Node, slot: Slot, adds: bool = False) -> None:
        """Records that a node is to be written to a slot, or added to it."""
        place = _Place(when, slot.width)
        value = self._variable(node, place)
        self._emit(place, Store(self._draft(when).slot(slot), value, adds))

    def reduce(self, node: Reduce) -> None:
        """Records that a reduction is accumulated in the sweep before the one that needs its result."""
        ready = self._ready[node]
        when = ready._replace(sweep=ready.sweep - 1)
        reductions = self._draft(when).reductions
        reductions[node] = len(reductions)
        for operand in node.operands:
            place = _Place(when, operand.width)
            self._emit(place, Gather(reductions[node], self._variable(operand, place)))

    def _draft(self, when: When) -> _StageDraft:
        return self._drafts.setdefault((when.section, when.stage), _StageDraft())

    def _emit(self, place: _Place, statement: Statement) -> None:
        self._draft(place.when).blocks.setdefault((place.when.sweep, place.width), []).append(statement)

    def _variable(self, node: Node, place: _Place) -> int:
        """Returns the variable that holds a node in a block, after emitting what it takes to have one."""
        scope: object = place
        if node.width == 1 and (place.width != 1 or isinstance(node, Number | Reduce)):
            scope = (place.when.section, place.when.stage)  # a scalar is set once, for the whole stage
            ready = self._ready[node]
            sweep = ready.sweep if (ready.section, ready.stage) == scope else 0
            place = _Place(place.when._replace(sweep=sweep), _ONCE)
        if (node, scope) not in self._variables:
            statement = self._statement_for(node, place)
            self._emit(place, statement)
            self._variables[node, scope] = statement.result
            if place.width != _ONCE:
                self._home.setdefault(node, place)
        return self._variables[node, scope]

    def _statement_for(self, node: Node, place: _Place) -> Load | Constant | Compute | Finish:
        draft = self._draft(place.when)
        if isinstance(node, Number):
            return Constant(next(draft.variables), node.value, self._index_in_numbers(node))
        if isinstance(node, Reduce) and node in draft.reductions:
            return Finish(next(draft.variables), draft.reductions[node])
        if isinstance(node, Apply) and (node not in self._home or place.width == _ONCE or _is_cheap(node)):
            operands = tuple(self._variable(operand, place) for operand in node.operands)
            return Compute(next(draft.variables), node.operation, operands)

        source, offset = self._in_memory(node, place.when)
        return Load(next(draft.variables), draft.slot(Slot(source, offset, place.width, is_written=False)))

    def _in_memory(self, node: Node, when: When) -> tuple[Tensor | Later | Buffer, int]:
        """Returns where a node can be read at that moment, and has it stored there if need be."""
        if isinstance(node, Read):
            if isinstance(node.source, Tensor | Later):
                return node.source, node.offset
            if isinstance(node.source, Product) or when.section is Section.LOOP:  # after the loop, a state has moved on
                return self._buffer_of(node.source), node.offset
        if node not in self._temporaries:
            temporary = self._temporaries[node] = Buffer(f"temporary{len(self._temporaries)}", node.width)
            computed = self._home[node].when if isinstance(node, Apply) else self._ready[node]
            self.store(computed, node, Slot(temporary, 0, node.width, is_written=True))
        return self._temporaries[node], 0

    def _index_in_numbers(self, number: Number) -> int | None:
        if number.value in _STRUCTURAL_NUMBERS:
            return None
        if number not in self._number_indices:
            self._number_indices[number] = len(self.numbers)
            self.numbers.append(number.value)
        return self._number_indices[number]


def _is_cheap(node: Apply) -> bool:
    return node.operation in CHEAP and all(isinstance(operand, Read) or operand.width == 1 for operand in node.operands)
