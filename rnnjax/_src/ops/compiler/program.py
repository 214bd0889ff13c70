"""What the compiler gives a printer: a recurrence as matmuls, and the stages of elementwise work between them.

A program describes one row of the batch, and no device. Steps are taken in chunks. The phases `before` the loop need no
state, and so take a whole chunk at once; those in the `loop` take one step at a time; and those `after` it feed no
state, and take a whole chunk again.
"""

import dataclasses
import enum
from typing import NamedTuple


class Role(enum.Enum):
    """Says what an array of a call is, and with that what axes it has."""

    MATRIX = "matrix"  # [depth, width]
    CONSTANT = "constant"  # [width], such as a bias
    ROW_CONSTANT = "row_constant"  # [batch, width], such as a dropout mask
    INPUT = "input"  # these three have a row for each example and step
    OUTPUT = "output"
    SAVED = "saved"
    FIRST_STATE = "first_state"  # these two are [batch, width]
    LAST_STATE = "last_state"


@dataclasses.dataclass(frozen=True)
class Tensor:
    """An operand or a result of a call, or the gradient of one.

    Attributes:
        index: which of those with this role it is.
        width: its floats in one row.
        use: for a matrix that multiplies several vectors of each row, which of those products the gradient is from.
    """

    role: Role
    index: int
    width: int
    is_gradient: bool = False
    use: int = 0

    def gradient(self, use: int = 0) -> "Tensor":
        return dataclasses.replace(self, is_gradient=True, use=use)

    @property
    def name(self) -> str:
        prefix = "d_" if self.is_gradient else ""
        return f"{prefix}{self.role.value}{self.index}"


class Later(NamedTuple):
    """Stands for `tensor` at the next step in the order of travel, or for `beyond` where a row has no next step.

    This is how the backward pass finds a state that is also an output, without its being saved.
    """

    tensor: Tensor
    beyond: Tensor


class Lifetime(enum.Enum):
    """Says for how long a buffer holds a value."""

    STATE = enum.auto()  # from one step to the next
    STEP = enum.auto()
    CHUNK = enum.auto()
    SUM = enum.auto()  # it adds up over all rows and steps


@dataclasses.dataclass(eq=False)
class Buffer:
    """Scratch memory, with `width` floats for each row.

    Attributes:
        segments: the widths of the pieces in which stages read and write it.
        initial: what a state starts from.
        final: what gets the last state, or the sum.
    """

    name: str
    width: int
    lifetime: Lifetime = Lifetime.STEP
    segments: tuple[int, ...] = ()
    initial: Tensor | None = None
    final: Tensor | None = None


class Slot(NamedTuple):
    """A run of floats that a stage reads or writes.

    Attributes:
        width: 0 for a single float that a stage uses for all its units.
        is_written: a state's slot is then the next step's.
    """

    place: Tensor | Later | Buffer
    offset: int
    width: int
    is_written: bool


# ---- Statements. Their results and operands are the numbers of a stage's variables, each of which is set once. ----


class Load(NamedTuple):
    """Reads a slot."""

    result: int
    slot: int


class Constant(NamedTuple):
    """Gives a number. With `index_in_numbers` it is read from the program's `numbers`, and is not in the code."""

    result: int
    value: float
    index_in_numbers: int | None


class Compute(NamedTuple):
    """Applies one of `operations.OPERATIONS`."""

    result: int
    operation: str
    operands: tuple[int, ...]


class Store(NamedTuple):
    """Writes a slot, or adds to it."""

    slot: int
    value: int
    adds: bool


class Gather(NamedTuple):
    """Takes a value into one of the stage's reductions."""

    reduction: int
    value: int


class Finish(NamedTuple):
    """Gives the result of a reduction."""

    result: int
    reduction: int


Statement = Load | Constant | Compute | Store | Gather | Finish


class Block(NamedTuple):
    """Statements that run for each unit of the slot `units`, or, if that is None, once for the row.

    Variables that are set once for the row can be read in all later blocks of the stage.
    """

    units: int | None
    statements: list[Statement]


# ---- Phases ----


class Stage(NamedTuple):
    """Elementwise work and reductions on one row. `reductions` has the operation of each: add, max or min."""

    slots: list[Slot]
    reductions: list[str]
    blocks: list[Block]


class MatrixProduct(NamedTuple):
    """Multiplies every row of `operand` by a matrix or its transpose."""

    operand: Buffer
    matrix: Tensor
    transposed: bool
    product: Buffer


class OuterProduct(NamedTuple):
    """Adds up transpose(left) times right over all rows and steps, which is the gradient of a matrix."""

    left: Buffer
    right: Buffer
    gradient: Tensor


Phase = Stage | MatrixProduct | OuterProduct


@dataclasses.dataclass(frozen=True, eq=False)
class Program:
    """One pass over time.

    Attributes:
        is_separable: between two matmuls every unit is computed from that unit alone, so threads may share a row.
    """

    before: list[Phase]
    loop: list[Phase]
    after: list[Phase]
    buffers: list[Buffer]
    numbers: list[float]
    is_separable: bool

    @property
    def phases(self) -> list[Phase]:
        return [*self.before, *self.loop, *self.after]

    @property
    def stages(self) -> list[Stage]:
        return [phase for phase in self.phases if isinstance(phase, Stage)]
