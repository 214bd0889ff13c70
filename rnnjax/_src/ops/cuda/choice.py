"""Chooses the variant and the tile for a step, from its shapes and the card's limits alone."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from rnnjax._src.base.arithmetic import ceil_div
from rnnjax._src.ops.compiler.graph import Apply
from rnnjax._src.ops.compiler.jaxprs import UnsupportedError
from rnnjax._src.ops.cuda.cards import Card
from rnnjax._src.ops.cuda.driver import Launch
from rnnjax._src.ops.cuda.layout import MOST_REGISTERS, THREADS, Layout, Tile, lay_out
from rnnjax._src.ops.cuda.precision import MatrixPrecision, Precisions, all_in_bfloat16
from rnnjax._src.ops.cuda.rounds import Rounds
from rnnjax._src.ops.cuda.variants import Exchange, Multiply, Variant

_FIRST_WITH_TENSOR_CORES = 80  # for TF32 and bfloat16. Those of 7.5 take only float16, in which gradients underflow
_ROWS = (8, 16, 32)
_UNITS_PER_BLOCK = (8, 16, 24, 32, 48, 64, 96, 128)
_PORTABLE_CLUSTER = 8

# Guesses in clock cycles, from the instructions' documented rates. They only put the tiles that fit in an order.
_CYCLES_PER_ROUND = {Exchange.NONE: 100, Exchange.CLUSTER: 500, Exchange.GLOBAL: 3000}
_MULTIPLY_ADDS_PER_CYCLE = {Multiply.FMA: 48, Multiply.TF32: 256, Multiply.BF16: 512}
_RECEIVED_BYTES_PER_CYCLE = 24
_CYCLES_PER_OPERATION = 6
_CYCLES_PER_SHARED_FRAGMENT = 32
_CYCLES_PER_POST = 10  # each block adds to one counter

_WHY_EXCHANGE = {
    Exchange.NONE: "no block needs another",
    Exchange.GLOBAL: "{blocks} blocks share each row through global memory",
    Exchange.CLUSTER: "a cluster of {blocks} blocks shares each row",
}


class TooLargeError(UnsupportedError):
    """A step can be compiled, but is too large for the kernel on this card. The message says why, as a clause."""


class Choice(NamedTuple):
    """How both passes of a step run on a card.

    Attributes:
        groups: how many groups of blocks are launched for one model.
        waves: how many times the card is filled, one after the other.
        why: the reason, as a clause.
    """

    variant: Variant
    tile: Tile
    groups: int
    waves: int
    why: str

    def launch(self, layout: Layout) -> Launch:
        """Returns the launch of one pass."""
        exchange = self.variant.exchange
        return Launch(
            blocks=self.groups * self.tile.blocks,
            threads=THREADS,
            shared_bytes=layout.shared_bytes,
            cluster_size=self.tile.blocks if exchange is Exchange.CLUSTER else 1,
            cooperative=exchange is Exchange.GLOBAL,
        )


def choose(
    passes: Sequence[Rounds],
    precisions: Precisions,
    batch: int,
    card: Card,
    *,
    models: int = 1,
    variant: Variant | None = None,
) -> Choice:
    """Returns the quickest way to run the passes that the card can hold, for that many models side by side.

    Raises:
        UnsupportedError: there is none, or none of the given `variant`.
    """
    matrices = [precisions.matrices[product.matrix.index] for rounds in passes for product in rounds.reads]
    multiply, why_multiply = _choose_multiply(matrices, card, variant)
    pack = 2 if multiply is not Multiply.TF32 and all_in_bfloat16(matrices) else 1
    cycles: dict[Choice, float] = {}
    for exchange in list(Exchange) if variant is None else [variant.exchange]:
        for tile in _tiles(passes, exchange, pack):
            at_once = _groups_at_once(exchange, tile, card)
            layouts = [lay_out(rounds, exchange, tile) for rounds in passes]
            if not at_once or not all(_fits(layout, card) for layout in layouts):
                continue
            groups, waves = _groups_and_waves(exchange, ceil_div(batch, tile.rows), models, at_once)
            why_exchange = _WHY_EXCHANGE[exchange].format(blocks=tile.blocks)
            why = f"{why_multiply}, and {why_exchange}, for {tile.rows} rows at a time"
            choice = Choice(Variant(multiply, exchange), tile, groups, waves, why)
            cycles[choice] = waves * sum(
                _step_cycles(choice.variant, rounds, layout) for rounds, layout in zip(passes, layouts, strict=True)
            )
    if not cycles:
        as_variant = "" if variant is None else f" as the variant {variant}"
        raise TooLargeError(f"the {card} cannot hold its recurrent weights and its state on the chip{as_variant}")
    measured = [choice for choice in cycles if _is_measured(choice, passes)]
    return min(measured or cycles, key=lambda choice: cycles[choice])


def _choose_multiply(matrices: Sequence[MatrixPrecision], card: Card, variant: Variant | None) -> tuple[Multiply, str]:
    """Returns the fastest way to multiply that the step and the card allow, and the reason as a clause."""
    obstacles = {}
    if not all_in_bfloat16(matrices):
        obstacles[Multiply.BF16] = "the step does not multiply in bfloat16"
    if any(matrix.needs_full_float32 for matrix in matrices):
        obstacles[Multiply.TF32] = "the step asks for matmuls in full float32"
    if card.capability < _FIRST_WITH_TENSOR_CORES:
        obstacles[Multiply.TF32] = obstacles[Multiply.BF16] = "the card has no tensor cores for TF32 or bfloat16"

    if variant is not None:
        if variant.multiply in obstacles:
            raise UnsupportedError(f"the variant {variant} does not apply: {obstacles[variant.multiply]}")
        return variant.multiply, "the variant was asked for"
    if not matrices:
        return Multiply.FMA, "the loop has no matmul"
    if Multiply.BF16 not in obstacles:
        return Multiply.BF16, "the tensor cores multiply in bfloat16, as the step does"
    if Multiply.TF32 not in obstacles:
        return Multiply.TF32, "the tensor cores multiply in TF32"
    return Multiply.FMA, obstacles[Multiply.TF32]


def _tiles(passes: Sequence[Rounds], exchange: Exchange, pack: int) -> Iterator[Tile]:
    """Yields each tile that this exchange allows, whether or not a card can hold it."""
    for blocks, lanes in dict.fromkeys(_blocks_and_lanes(passes, exchange)):
        for rows in _ROWS:
            yield Tile(blocks, lanes, rows, pack)


def _blocks_and_lanes(passes: Sequence[Rounds], exchange: Exchange) -> Iterator[tuple[int, int]]:
    """Yields the ways to divide a row: among how many blocks, and among how many threads of each. Some may repeat."""
    widest = max(rounds.widest for rounds in passes)
    if exchange is Exchange.NONE:
        needs_whole_rows = any(rounds.messages for rounds in passes)
        blocks = 1 if needs_whole_rows else ceil_div(widest, 32)
        yield blocks, 32
        return
    for units in _UNITS_PER_BLOCK:
        lanes = next(lanes for lanes in (32, 16, 8) if units % lanes == 0)
        if exchange is Exchange.GLOBAL or lanes == 32:  # in a cluster, a whole warp sends each row
            yield max(ceil_div(widest, units), 2), lanes


def _groups_at_once(exchange: Exchange, tile: Tile, card: Card) -> int:
    """Counts the groups of blocks that the card runs at the same time, if each block fills a multiprocessor."""
    if exchange is Exchange.CLUSTER:
        return card.clusters_at_once(tile.blocks)
    if exchange is Exchange.GLOBAL:
        return card.multiprocessors // tile.blocks if card.cooperative else 0
    return max(card.multiprocessors // tile.blocks, 1)


def _fits(layout: Layout, card: Card) -> bool:
    has_registers = layout.registers <= MOST_REGISTERS and card.registers_per_multiprocessor >= MOST_REGISTERS * THREADS
    return has_registers and layout.shared_bytes <= card.shared_per_block


def _groups_and_waves(exchange: Exchange, tiles: int, models: int, at_once: int) -> tuple[int, int]:
    """Returns the `groups` and `waves` of a `Choice`. A cooperative launch has no more groups than run `at_once`."""
    if exchange is not Exchange.GLOBAL:
        return tiles, ceil_div(tiles * models, at_once)
    groups = min(tiles, at_once)
    return groups, ceil_div(tiles, groups) * ceil_div(models, at_once // groups)


def _step_cycles(variant: Variant, rounds: Rounds, layout: Layout) -> float:
    """Estimates the clock cycles that one block takes for one time step of a pass."""
    tile = layout.tile
    waits = sum(1 for messages in layout.rounds if messages)
    multiply_adds = sum(tile.rows * tile.pack * matmul.words * matmul.columns for matmul in layout.matmuls.values())
    operations = sum(tile.own_units(node.width) for node in rounds.division.nodes if isinstance(node, Apply))
    received_bytes = 0 if variant.exchange is Exchange.NONE else layout.received_bytes
    posts = tile.blocks if variant.exchange is Exchange.GLOBAL else 0
    in_shared = sum(matmul.fragments - matmul.in_registers for matmul in layout.matmuls.values())
    return (
        max(waits, 1) * (_CYCLES_PER_ROUND[variant.exchange] + posts * _CYCLES_PER_POST)
        + in_shared * _CYCLES_PER_SHARED_FRAGMENT
        + multiply_adds / _MULTIPLY_ADDS_PER_CYCLE[variant.multiply]
        + received_bytes / _RECEIVED_BYTES_PER_CYCLE
        + tile.own_rows * operations * _CYCLES_PER_OPERATION
    )


def _is_measured(choice: Choice, passes: Sequence[Rounds]) -> bool:
    """Says whether this is the cut that was timed on an H200, which goes before any guess: 32 units to a block."""
    blocks = ceil_div(max(rounds.widest for rounds in passes), 32)
    return (
        choice.variant.exchange is Exchange.CLUSTER
        and choice.variant.multiply is not Multiply.FMA
        and choice.tile.blocks == blocks <= _PORTABLE_CLUSTER
        and all(len(rounds.messages) == 1 for rounds in passes)
    )
