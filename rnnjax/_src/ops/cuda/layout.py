"""Works out where one pass keeps its weights and its messages under a tile, and how much memory that takes.

The sizes are those of the structs in native/messages.cuh. Each generated source asserts that the two agree.
"""

import dataclasses
from collections.abc import Iterable
from typing import NamedTuple

from rnnjax._src.base.arithmetic import ceil_div, round_up
from rnnjax._src.ops.compiler.graph import Apply, Node, Number, Product, Read, Reduce, State
from rnnjax._src.ops.compiler.program import Role, Tensor
from rnnjax._src.ops.cuda.division import width_of
from rnnjax._src.ops.cuda.rounds import Message, Rounds
from rnnjax._src.ops.cuda.variants import Exchange

THREADS = 256
MOST_REGISTERS = 255  # of a thread
_WARPS = THREADS // 32
_WORD_BYTES = 4
_FRAGMENT_WORDS = 4
_SLAB = 16  # the columns that a warp multiplies at once, and the words of depth
_LEAST_SPLIT_WORDS = 64
_ROUND_BYTES = 16
_COUNTER_BYTES = 128
_FIXED_REGISTERS = 52  # for addresses and for the sums of a matmul
_MOST_FRAGMENTS_IN_REGISTERS = 40


class Tile(NamedTuple):
    """How the work is cut: a group of `blocks` takes `rows` through time, with `lanes` threads of a block to a row.

    Attributes:
        pack: the numbers in a 32-bit word of the weights and of a matmul's operand, which is 2 for bfloat16.
    """

    blocks: int
    lanes: int
    rows: int
    pack: int = 1

    def own_units(self, width: int) -> int:
        """Returns how many units of a vector one thread has."""
        return ceil_div(width, self.blocks * self.lanes)

    def block_units(self, widths: Iterable[int]) -> int:
        """Returns how many units of a joined vector one block has, with its padding."""
        return self.lanes * sum(map(self.own_units, widths))

    @property
    def own_rows(self) -> int:
        """The rows that one thread has."""
        return max(1, self.rows * self.lanes // THREADS)


class MatmulLayout(NamedTuple):
    """One block's share of a matrix, as `Weights` in native/multiply.cuh takes it.

    Attributes:
        scatters: the blocks send each other terms of the product, and not the operand.
        words: the depth of the share in 32-bit words, with its padding.
        columns: the width of the share, with its padding.
        splits: the parts into which the depth is cut, so that more warps have work.
        in_registers: how many of a thread's `fragments` are in registers. The rest are in shared memory.
    """

    scatters: bool
    words: int
    columns: int
    splits: int
    in_registers: int = 0

    @property
    def fragments(self) -> int:
        """How many fragments of four words a thread has."""
        own_tasks = ceil_div(self.columns // _SLAB * self.splits, _WARPS)
        return own_tasks * self.words // self.splits // 8


class _MessageFloats(NamedTuple):
    """The memory of a message apart from any weights, counted in floats.

    Attributes:
        inbox: what a block receives in one step.
        is_same_for_all: every block receives the same.
        private: further shared memory.
    """

    inbox: int
    is_same_for_all: bool = True
    private: int = 0


@dataclasses.dataclass(frozen=True)
class Layout:
    """One pass under one tile.

    Attributes:
        rounds: the messages of each round, without the reductions that need none since one block has whole rows.
        registers: an estimate of those that a thread needs apart from the weights.
        global_bytes: the scratch memory of one group of blocks, if they exchange through global memory.
        received_bytes: what a block receives in one step.
    """

    tile: Tile
    rounds: list[list[Message]]
    matmuls: dict[Product, MatmulLayout]
    registers: int
    shared_bytes: int
    global_bytes: int
    received_bytes: int


def lay_out(rounds: Rounds, exchange: Exchange, tile: Tile) -> Layout:
    """Lays a pass out. The weights go into registers as far as there is room, and the rest into shared memory."""
    registers = _FIXED_REGISTERS + _registers_for_values(rounds, tile)
    room = min(max(MOST_REGISTERS - registers, 0) // _FRAGMENT_WORDS, _MOST_FRAGMENTS_IN_REGISTERS)
    matmuls = {}
    shared_bytes = _ROUND_BYTES * max(len(rounds.messages), 1)
    for product, reads in rounds.reads.items():
        matmul = _lay_out_matmul(product, reads, tile)
        matmul = matmuls[product] = matmul._replace(in_registers=min(room, matmul.fragments))
        room -= matmul.in_registers
        shared_bytes += _WORD_BYTES * _FRAGMENT_WORDS * max((matmul.fragments - matmul.in_registers) * THREADS, 1)

    sent = [
        [message for message in messages if tile.blocks > 1 or not isinstance(message, Reduce)]
        for messages in rounds.messages
    ]
    global_bytes = _COUNTER_BYTES
    received_bytes = 0
    for message in (message for messages in sent for message in messages):
        floats = _floats_of(message, rounds, matmuls, tile)
        has_one_side = exchange is Exchange.GLOBAL or (exchange is Exchange.NONE and isinstance(message, Product))
        sides = 1 if has_one_side else 2
        shared_bytes += _WORD_BYTES * (sides * floats.inbox + floats.private)
        global_bytes += _WORD_BYTES * 2 * floats.inbox * (1 if floats.is_same_for_all else tile.blocks)
        received_bytes += _WORD_BYTES * floats.inbox
    return Layout(tile, sent, matmuls, registers, shared_bytes, global_bytes, received_bytes)


def _lay_out_matmul(product: Product, reads: list[Read], tile: Tile) -> MatmulLayout:
    """Lays out a block's share of a matrix. The blocks exchange the operand or the product, whichever is smaller."""
    own_operand = tile.block_units(piece.width for piece in product.operand)
    own_product = tile.block_units(read.width for read in reads)
    # The terms of a product travel as float32, however the operand is packed.
    if tile.blocks > 1 and product.width * tile.pack < width_of(product.operand):
        words = round_up(own_operand // tile.pack, _SLAB)
        return MatmulLayout(scatters=True, words=words, columns=round_up(tile.blocks * own_product, _SLAB), splits=1)
    words = tile.blocks * own_operand // tile.pack
    columns = round_up(own_product, _SLAB)

    def split_into(splits: int) -> MatmulLayout:
        return MatmulLayout(scatters=False, words=round_up(words, _SLAB * splits), columns=columns, splits=splits)

    most_splits = max(1, min(_WARPS, words // _LEAST_SPLIT_WORDS))
    for_idle_warps = split_into(max(1, min(_WARPS * _SLAB // columns, most_splits)))
    if for_idle_warps.fragments <= _MOST_FRAGMENTS_IN_REGISTERS:
        return for_idle_warps
    # Where room is short, more splits are worth their additions if they load the warps more evenly.
    return min(map(split_into, range(1, most_splits + 1)), key=lambda matmul: matmul.fragments + matmul.splits)


def _floats_of(message: Message, rounds: Rounds, matmuls: dict[Product, MatmulLayout], tile: Tile) -> _MessageFloats:
    if isinstance(message, Reduce):
        return _MessageFloats(inbox=tile.rows * tile.blocks)
    if isinstance(message, State):
        pieces = rounds.division.flow.states[message]
        return _MessageFloats(inbox=tile.rows * tile.blocks * tile.block_units(piece.width for piece in pieces))
    matmul = matmuls[message]
    operand = tile.rows * _row_stride(matmul.words)
    if not matmul.scatters:
        return _MessageFloats(inbox=operand, private=matmul.splits * _row_pairs_floats(tile.rows, matmul.columns))
    own_product = tile.block_units(read.width for read in rounds.reads[message])
    terms = tile.blocks * _row_pairs_floats(tile.rows, own_product)
    return _MessageFloats(inbox=terms, is_same_for_all=False, private=2 * operand)


def _row_stride(words: int) -> int:
    """Returns `kRowStride` of native/multiply.cuh: an operand's row, padded against bank conflicts."""
    return words + 16 if words % 32 == 0 else words


def _row_pairs_floats(rows: int, columns: int) -> int:
    """Returns `RowPairs::kFloats` of native/multiply.cuh: a product with its rows interleaved in twos, and padded."""
    stride = 2 * columns + 8 if columns % 16 == 0 else 2 * columns
    return rows // 2 * stride


def is_constant(node: Node) -> bool:
    """Says whether a node reads a vector that is the same for all rows and steps."""
    return isinstance(node, Read) and isinstance(node.source, Tensor) and node.source.role is Role.CONSTANT


def is_fetched(node: Node, rounds: Rounds) -> bool:
    """Says whether a node is read from an array at every step."""
    if rounds.division.comes_from_xla(node):
        return True
    if not isinstance(node, Read) or isinstance(node.source, State | Product):
        return False
    return not (isinstance(node.source, Tensor) and node.source.role in (Role.CONSTANT, Role.ROW_CONSTANT))


def _registers_for_values(rounds: Rounds, tile: Tile) -> int:
    """Counts what lives through a matmul: states, sums, constants, two steps' inputs, and what later rounds read."""
    division = rounds.division
    for_each_row = [piece.width for pieces in division.flow.states.values() for piece in pieces]
    for_all_rows = [piece.width for piece in division.summed]
    kept: dict[Node, None] = {}
    for node in division.nodes:
        if is_constant(node):
            for_all_rows.append(node.width)
        elif is_fetched(node, rounds):
            for_each_row += [node.width] * 2
        elif isinstance(node, Read) and isinstance(node.source, Tensor):
            for_each_row.append(node.width)
        elif isinstance(node, Apply):
            earlier = [x for x in node.operands if 0 < rounds.waits_before[x] < rounds.waits_before[node]]
            kept.update(dict.fromkeys(x for x in earlier if not isinstance(x, Number)))
    for_each_row += [node.width for node in kept][::2]  # they do not all live at the same time
    return tile.own_rows * sum(map(tile.own_units, for_each_row)) + sum(map(tile.own_units, for_all_rows))
