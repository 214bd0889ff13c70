"""Splits a loop whose exponentials wait for one another into several loops.

A CPU overlaps the trips of a loop only while they are short. An LSTM's tanh(c) waits for its gates, and with both in
one loop the arithmetic units stand idle almost half the time.
"""

from collections.abc import Sequence
from typing import NamedTuple

from rnnjax._src.ops.compiler.program import Compute, Gather, Load, Statement, Store

_SLOW = frozenset(
    {"exp", "exp2", "expm1", "log", "log1p", "logistic", "tanh", "erf", "erfc", "sin", "cos", "atan", "pow"}
)
_LONGEST_TAIL = 8  # the quick operations that may follow the slow ones in their loop


class Hold(NamedTuple):
    """Keeps a variable for a later loop."""

    variable: int


class Recall(NamedTuple):
    """Reads a variable that an earlier loop has kept."""

    variable: int


Loop = list[Statement | Hold | Recall]


def split_loop(statements: Sequence[Statement]) -> list[Loop]:
    """Returns loops that together do what these statements do, in none of which a slow operation waits for another."""
    loop_of = _loop_numbers(statements)
    definitions = {statement.result: statement for statement in statements if isinstance(statement, Load | Compute)}
    loops: list[Loop] = [[] for _ in range(1 + max(loop_of.values(), default=0))]
    known: list[set[int]] = [set() for _ in loops]

    def provide(variable: int, number: int) -> None:
        """Makes a variable readable in the loop of that number."""
        is_set_for_the_row = variable not in definitions
        if is_set_for_the_row or variable in known[number]:
            return
        known[number].add(variable)
        home = loop_of.get(variable, number)  # what needs no slow operation is computed wherever it is used
        if home < number:
            provide(variable, home)
            if not any(isinstance(step, Hold) and step.variable == variable for step in loops[home]):
                loops[home].append(Hold(variable))
            loops[number].append(Recall(variable))
            return
        for operand in _operands(definitions[variable]):
            provide(operand, number)
        loops[number].append(definitions[variable])

    for statement in statements:
        if isinstance(statement, Store | Gather):
            number = loop_of.get(statement.value, 0)
            provide(statement.value, number)
            loops[number].append(statement)
    return loops


def _operands(statement: Statement) -> Sequence[int]:
    return statement.operands if isinstance(statement, Compute) else ()


def _loop_numbers(statements: Sequence[Statement]) -> dict[int, int]:
    """Numbers the loop of each variable that is slow or follows from a slow one."""
    computations = [statement for statement in statements if isinstance(statement, Compute)]
    loop_of: dict[int, int] = {}
    for computation in computations:
        operand_loops = [loop_of[operand] for operand in computation.operands if operand in loop_of]
        if computation.operation in _SLOW:
            loop_of[computation.result] = 1 + max(operand_loops, default=-1)
        elif operand_loops:
            loop_of[computation.result] = max(operand_loops)

    last = max(loop_of.values(), default=0)
    tail = [step.result for step in computations if loop_of.get(step.result) == last and step.operation not in _SLOW]
    if len(tail) > _LONGEST_TAIL:
        loop_of.update(dict.fromkeys(tail, last + 1))
    return loop_of
