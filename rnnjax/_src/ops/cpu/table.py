"""Writes a program as the table of integers that the runtime reads. native/program.h has the same lists of fields."""

from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Int64

from rnnjax._src.base.arithmetic import round_up
from rnnjax._src.ops.compiler.program import (
    Buffer,
    Later,
    Lifetime,
    MatrixProduct,
    Phase,
    Program,
    Role,
    Slot,
    Stage,
    Tensor,
)
from rnnjax._src.ops.compiler.scheduling import buffers_of

NONE = -1
_BUFFER_KINDS = {Lifetime.STATE: 0, Lifetime.STEP: 1, Lifetime.CHUNK: 2, Lifetime.SUM: 3}
_IN_ARRAY, _LATER_IN_ARRAY, _IN_BUFFER, _NEXT_STATE = range(4)
_STAGE, _MATMUL, _OUTER_PRODUCT = range(3)


class Call(NamedTuple):
    """What a call has besides its program.

    Attributes:
        library: identifies the generated stages.
        time_axis: 0 or 1, in the inputs and the outputs.
        saves_by_step: what is saved for the backward pass has time as its first axis, and not the batch.
    """

    library: int
    threads: int
    batch: int
    time: int
    time_axis: int
    reverse: bool
    has_lengths: bool
    saves_by_step: bool = False

    def shape_of(self, tensor: Tensor) -> tuple[int, ...]:
        """Returns a tensor's shape in this call. That of a matrix lacks its depth."""
        if tensor.role in (Role.MATRIX, Role.CONSTANT):
            return (tensor.width,)
        if tensor.role not in (Role.INPUT, Role.OUTPUT, Role.SAVED):
            return (self.batch, tensor.width)
        if self._is_time_major(tensor):
            return (self.time, self.batch, tensor.width)
        return (self.batch, self.time, tensor.width)

    def strides_of(self, tensor: Tensor) -> tuple[int, int]:
        """Returns the floats from one row of a tensor to the next, and from one step to the next."""
        rank = len(self.shape_of(tensor))
        if rank == 1:
            return 0, 0
        if rank == 2:
            return tensor.width, 0
        if self._is_time_major(tensor):
            return tensor.width, self.batch * tensor.width
        return self.time * tensor.width, tensor.width

    def _is_time_major(self, tensor: Tensor) -> bool:
        if tensor.role is Role.SAVED:
            return self.saves_by_step
        return self.time_axis == 0


class Settings(NamedTuple):
    """The head of a table. native/program.h explains its fields."""

    library: int
    threads: int
    batch: int
    time: int
    reverse: int
    lengths: int
    result_rank: int
    weights: int
    recurrent_weights: int
    product_floats: int
    units: int
    widest_slot: int
    arrays: int
    buffers: int
    segments: int
    slots: int
    phases: int
    first_in_loop: int
    first_after_loop: int


class Table(NamedTuple):
    """A table, and the tensors that go with it as operands and results. The lengths are one more, last, operand."""

    integers: Int64[np.ndarray, " length"]
    operands: list[Tensor]
    results: list[Tensor]


def settings_of(integers: Int64[np.ndarray, " length"]) -> Settings:
    """Reads the head of a table."""
    return Settings._make(integers[: len(Settings._fields)].tolist())


def write_table(
    program: Program, first_stage: int, call: Call, given: Collection[Tensor], wanted: Iterable[Tensor]
) -> Table:
    """Writes the phases that the wanted results need. A tensor that they read and that is not given is all zeros.

    `first_stage` is the place of the program's first stage in its library.
    """
    results = list(wanted)
    phases = _needed_phases(program, results)
    writer = _Writer(list(dict.fromkeys(buffer for phase in phases for buffer in buffers_of(phase))))
    stage_numbers = {id(stage): first_stage + number for number, stage in enumerate(program.stages)}
    phase_rows = [writer.phase(phase, stage_numbers.get(id(phase), NONE)) for phase in phases]
    buffer_rows = list(map(writer.buffer, writer.buffers))

    operands = [tensor for tensor in writer.tensors if tensor in given]
    positions = {tensor: position for position, tensor in enumerate(operands)}
    first_result = len(operands) + 1 if call.has_lengths else len(operands)
    positions |= {tensor: position for position, tensor in enumerate(results, first_result)}
    array_rows = [(positions.get(tensor, NONE), tensor.width, *call.strides_of(tensor)) for tensor in writer.tensors]

    def count_in(section: list[Phase]) -> int:
        return sum(any(phase is member for member in section) for phase in phases)

    matmuls = [phase for phase in phases if isinstance(phase, MatrixProduct)]
    recurrent = [phase for phase in program.loop if isinstance(phase, MatrixProduct)]
    settings = Settings(
        library=call.library,
        threads=call.threads,
        batch=call.batch,
        time=call.time,
        reverse=call.reverse,
        lengths=len(operands) if call.has_lengths else NONE,
        result_rank=2 if results[0].role is Role.MATRIX else len(call.shape_of(results[0])),
        weights=sum(map(_multiply_adds, phases)),
        recurrent_weights=sum(map(_multiply_adds, recurrent)),
        product_floats=sum(matmul.product.width for matmul in matmuls),
        units=max((max(phase.product.segments) for phase in recurrent if program.is_separable), default=0),
        widest_slot=max([1, *(slot.width for phase in phases if isinstance(phase, Stage) for slot in phase.slots)]),
        arrays=len(array_rows),
        buffers=len(buffer_rows),
        segments=len(writer.segments),
        slots=len(writer.slot_rows),
        phases=len(phases),
        first_in_loop=count_in(program.before),
        first_after_loop=len(phases) - count_in(program.after),
    )
    rows = [settings, *array_rows, *buffer_rows, writer.segments, *writer.slot_rows, *phase_rows]
    fields = [field for row in rows for field in row]
    return Table(np.concatenate([fields, _packed(program.numbers)], dtype=np.int64), operands, results)


def _packed(numbers: Sequence[float]) -> Int64[np.ndarray, " pairs"]:
    """Returns the bits of the numbers in float32, two to an integer."""
    floats = np.zeros(round_up(len(numbers), 2), np.float32)
    floats[: len(numbers)] = numbers
    return floats.view(np.int64)


def _multiply_adds(phase: Phase) -> int:
    if isinstance(phase, Stage):
        return 0
    left, right = buffers_of(phase)
    return left.width * right.width


def _needed_phases(program: Program, wanted: Collection[Tensor]) -> list[Phase]:
    """Leaves out the phases that serve only unwanted results, such as the gradient of the data."""
    needed: set[Tensor | Later | Buffer] = set(wanted)
    needed |= {buffer for buffer in program.buffers if buffer.lifetime is Lifetime.STATE or buffer.final in wanted}
    kept = []
    for phase in reversed(program.phases):
        if isinstance(phase, Stage):
            written = [slot.place for slot in phase.slots if slot.is_written]
        else:
            written = [phase.product if isinstance(phase, MatrixProduct) else phase.gradient]
        if not needed.isdisjoint(written):
            kept.append(phase)
            needed.update(buffers_of(phase))
    return kept[::-1]


class _Writer:
    """Makes the rows of a table, and numbers the tensors as it meets them."""

    def __init__(self, buffers: list[Buffer]) -> None:
        self.buffers = buffers
        self.tensors: dict[Tensor, int] = {}
        self.segments: list[int] = []
        self.slot_rows: list[tuple[int, ...]] = []

    def _array(self, tensor: Tensor | None) -> int:
        if tensor is None:
            return NONE
        return self.tensors.setdefault(tensor, len(self.tensors))

    def buffer(self, buffer: Buffer) -> tuple[int, ...]:
        first_segment = len(self.segments)
        self.segments += buffer.segments
        arrays = (self._array(buffer.initial), self._array(buffer.final))
        return (_BUFFER_KINDS[buffer.lifetime], buffer.width, first_segment, len(buffer.segments), *arrays)

    def phase(self, phase: Phase, stage_number: int) -> tuple[int, ...]:
        first_slot = len(self.slot_rows)
        if isinstance(phase, Stage):
            self.slot_rows += map(self._slot, phase.slots)
            return (_STAGE, stage_number, first_slot, len(phase.slots), NONE, NONE, NONE, False)
        left, right = map(self.buffers.index, buffers_of(phase))
        if isinstance(phase, MatrixProduct):
            return (_MATMUL, NONE, first_slot, 0, left, right, self._array(phase.matrix), phase.transposed)
        return (_OUTER_PRODUCT, NONE, first_slot, 0, left, right, self._array(phase.gradient), False)

    def _slot(self, slot: Slot) -> tuple[int, ...]:
        run = (slot.offset, slot.width, slot.is_written)
        if isinstance(slot.place, Tensor):
            return (_IN_ARRAY, self._array(slot.place), *run, NONE)
        if isinstance(slot.place, Later):
            return (_LATER_IN_ARRAY, self._array(slot.place.tensor), *run, self._array(slot.place.beyond))
        is_next_state = slot.place.lifetime is Lifetime.STATE and slot.is_written
        return (_NEXT_STATE if is_next_state else _IN_BUFFER, self.buffers.index(slot.place), *run, NONE)
