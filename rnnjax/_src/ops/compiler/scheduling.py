"""Cuts one pass at its matmuls into stages, and puts each phase before the loop over time, in it, or after it."""

import collections
import functools
import itertools
from collections.abc import Callable, Iterator

from rnnjax._src.ops.compiler.graph import Flow, Node, Pieces, Product, Read, Reduce, State, ancestors, operands_of
from rnnjax._src.ops.compiler.program import (
    Buffer,
    Lifetime,
    MatrixProduct,
    OuterProduct,
    Phase,
    Program,
    Slot,
    Stage,
    Tensor,
)
from rnnjax._src.ops.compiler.stages import Section, StageWriter, When

_START = When(Section.BEFORE)
_LOOP_START = When(Section.LOOP)


def schedule(flow: Flow) -> Program:
    """Returns the program that computes a flow."""
    return _Scheduler(flow).program()


def _products_among(nodes: list[Node]) -> list[Product]:
    sources = (node.source for node in nodes if isinstance(node, Read))
    return list(dict.fromkeys(source for source in sources if isinstance(source, Product)))


class _Scheduler:
    """Plans all work as early as it can be done. Only the filling of an operand waits for its matmul's section."""

    def __init__(self, flow: Flow) -> None:
        self._flow = flow
        self._nodes = ancestors(flow.nodes())
        next_states = [node for pieces in flow.states.values() for node, _ in pieces]
        self._recurrent_products = set(_products_among(ancestors(next_states)))
        self._ready: dict[Node, When] = {}
        for node in self._nodes:
            self._ready[node] = self._first_moment(node)

        self._buffers: dict[State | Product | Pieces, Buffer] = {}
        self._writer = StageWriter(self._ready, self._buffers.__getitem__)
        self._jobs: list[tuple[When, Callable[[], None]]] = []
        self._matmuls: dict[tuple[Section, int], list[Phase]] = collections.defaultdict(list)

    def _first_moment(self, node: Node) -> When:
        if isinstance(node, Read) and isinstance(node.source, Product):
            return self._after_matmul(node.source)
        if isinstance(node, Read) and isinstance(node.source, State):
            return _LOOP_START
        ready = max((self._ready[operand] for operand in operands_of(node)), default=_START)
        if isinstance(node, Reduce):
            return ready._replace(sweep=ready.sweep + 1)
        return ready

    def _after_matmul(self, product: Product) -> When:
        ready = max(self._ready[node] for node, _ in product.operand)
        if ready.section is Section.BEFORE:
            return _next_stage(ready, Section.BEFORE)
        return _next_stage(ready, Section.LOOP if product in self._recurrent_products else Section.AFTER)

    def program(self) -> Program:
        self._plan_states_and_results()
        self._plan_matmuls()
        for node in self._nodes:
            if isinstance(node, Reduce):
                ready = self._ready[node]
                self._jobs.append((ready._replace(sweep=ready.sweep - 1), functools.partial(self._writer.reduce, node)))
        for _, job in sorted(self._jobs, key=lambda pair: pair[0]):
            job()

        stages = self._writer.stages()
        sections: dict[Section, list[Phase]] = {section: [] for section in Section}
        for key in sorted({*stages, *self._matmuls}):
            sections[key[0]] += self._matmuls[key]
            if key in stages:
                sections[key[0]].append(stages[key])
        return _finish(sections, self._writer.numbers)

    def _write(self, place: Tensor | Buffer, pieces: Pieces, not_before: When, adds: bool = False) -> None:
        """Plans to store a joined vector. Only pieces that need no state are held back until `not_before`."""
        offset = 0
        for node, width in pieces:
            when = self._ready[node]
            if when.section is Section.BEFORE:
                when = max(when, not_before)
            slot = Slot(place, offset, width, is_written=True)
            self._jobs.append((when, functools.partial(self._writer.store, when, node, slot, adds)))
            offset += width

    def _plan_states_and_results(self) -> None:
        for number, (state, pieces) in enumerate(self._flow.states.items()):
            buffer = Buffer(f"state{number}", state.first.width, Lifetime.STATE, initial=state.first, final=state.last)
            self._buffers[state] = buffer
            self._write(buffer, pieces, _LOOP_START)
        for tensor, pieces in self._flow.outputs.items():
            self._write(tensor, pieces, _LOOP_START)
        for tensor, pieces in self._flow.sums.items():
            self._write(Buffer(tensor.name, tensor.width, Lifetime.SUM, final=tensor), pieces, _LOOP_START, adds=True)

    def _plan_matmuls(self) -> None:
        numbers = itertools.count()

        def operand(pieces: Pieces, section: Section) -> Buffer:
            if pieces not in self._buffers:
                self._buffers[pieces] = Buffer(f"operand{next(numbers)}", sum(width for _, width in pieces))
                self._write(self._buffers[pieces], pieces, When(section))
            return self._buffers[pieces]

        for number, product in enumerate(sorted(_products_among(self._nodes), key=self._after_matmul)):
            when = self._after_matmul(product)
            result = self._buffers[product] = Buffer(f"product{number}", product.width)
            phase = MatrixProduct(operand(product.operand, when.section), product.matrix, product.transposed, result)
            self._matmuls[when.section, when.stage].append(phase)
        for gradient, (left, right) in self._flow.outer_products.items():
            when = _next_stage(max(self._ready[node] for node, _ in (*left, *right)), Section.AFTER)
            outer = OuterProduct(operand(left, Section.AFTER), operand(right, Section.AFTER), gradient)
            self._matmuls[when.section, when.stage].append(outer)


def _next_stage(ready: When, section: Section) -> When:
    """Returns the moment after a matmul in that section, whose operand is ready at the given one."""
    return When(section, stage=ready.stage + 1 if ready.section is section else 1)


def buffers_of(phase: Phase) -> Iterator[Buffer]:
    """Yields the buffers that a phase touches."""
    if isinstance(phase, Stage):
        yield from (slot.place for slot in phase.slots if isinstance(slot.place, Buffer))
    else:
        yield from (field for field in phase if isinstance(field, Buffer))


def _finish(sections: dict[Section, list[Phase]], numbers: list[float]) -> Program:
    """Gives each buffer its lifetime and its segments, now that all its uses are known."""
    phases = [phase for section in Section for phase in sections[section]]
    buffers = list(dict.fromkeys(buffer for phase in phases for buffer in buffers_of(phase)))
    for phase in (*sections[Section.BEFORE], *sections[Section.AFTER]):
        for buffer in buffers_of(phase):
            if buffer.lifetime is Lifetime.STEP:
                buffer.lifetime = Lifetime.CHUNK

    stages = [phase for phase in phases if isinstance(phase, Stage)]
    is_separable = not any(stage.reductions for stage in stages)
    slots = collections.defaultdict(list)
    for slot in itertools.chain.from_iterable(stage.slots for stage in stages):
        slots[slot.place].append(slot)
    for buffer in buffers:
        runs = {(slot.offset, slot.offset + slot.width) for slot in slots[buffer]}
        borders = sorted({0, buffer.width, *itertools.chain.from_iterable(runs)})
        buffer.segments = tuple(stop - start for start, stop in itertools.pairwise(borders))
        is_separable &= runs <= set(itertools.pairwise(borders))
    return Program(
        before=sections[Section.BEFORE],
        loop=sections[Section.LOOP],
        after=sections[Section.AFTER],
        buffers=buffers,
        numbers=numbers,
        is_separable=is_separable,
    )
