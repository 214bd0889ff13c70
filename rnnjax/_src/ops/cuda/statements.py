"""Writes the statements of one pass: what it does at the start of a tile, in each step, and at the end.

Work that the next state does not depend on should not delay it. So a value is computed only when it is needed,
and stores and fetches stand between a round's sending and its wait, while the messages travel.
"""

import math
from collections.abc import Iterator

import numpy as np

from rnnjax._src.ops.compiler.graph import Apply, Node, Number, Piece, Pieces, Product, Read, Reduce, State, ancestors
from rnnjax._src.ops.compiler.program import Tensor
from rnnjax._src.ops.cuda.division import with_offsets
from rnnjax._src.ops.cuda.layout import Layout, is_constant, is_fetched
from rnnjax._src.ops.cuda.parameters import Operand, Parameters, Sums, source_from_xla
from rnnjax._src.ops.cuda.rounds import Message, Rounds

ELEMENTS = {"float32": "float", "bfloat16": "Bfloat16"}

_MESSAGE_NAMES = {Product: "product", Reduce: "reduction", State: "whole"}


class Statements:
    """The lines of C++ for one pass.

    Attributes:
        message_names: the name of the member that carries each message.
        members: the declarations of all that lives from one step to the next.
        start: what it does before a tile's first step.
        step: what it does in each step.
        finish: what it does after a tile's last step.
    """

    def __init__(self, rounds: Rounds, parameters: Parameters, layout: Layout) -> None:
        self._rounds = rounds
        self._division = rounds.division
        self._parameters = parameters
        self._layout = layout
        messages = [message for messages in layout.rounds for message in messages]
        self.message_names = {
            message: f"{_MESSAGE_NAMES[type(message)]}{number}" for number, message in enumerate(messages)
        }
        self.members: list[str] = []
        self.start: list[str] = []
        self.step: list[str] = []
        self.finish: list[str] = []

        self._variables: dict[Node, str] = {}
        self._state_names: dict[tuple[State, int], str] = {}
        self._fetches: list[str] = []
        self._has_fetched = False
        self._write_step()

    def _write_step(self) -> None:
        self._declare_states()
        last = len(self._layout.rounds)
        delayed: list[str] = []  # the stores that follow a step's last round, which wait for the next step's first
        place_of_fetches = 0
        self._has_fetched = last == 0
        for number, messages in enumerate(self._layout.rounds):
            self._send(number, messages)
            self._store_and_add(number)
            if number == 0:
                place_of_fetches = len(self.step)
                self._has_fetched = True
            self._receive(number, messages)

        self._store_and_add(last, delayed if last else None)
        new_states = {
            self._state_names[state, offset]: self._piece(piece)
            for state, pieces in self._division.flow.states.items()
            for offset, piece in with_offsets(pieces)
        }
        self.step += [f"tile.advance({name}, {value}, step);" for name, value in new_states.items()]

        stores = [f"  {store}, step - 1);" for store in delayed]
        if stores:
            stores = ["if (step > 0) {", *stores, "}"]
        self.step[place_of_fetches:place_of_fetches] = [*stores, *self._fetches]
        self.finish += [f"{store}, tile.steps() - 1);" for store in delayed]

    def _member(self, kind: str, width: int, first_value: str | None = None) -> str:
        """Declares a vector that lives from one step to the next, and returns its name."""
        name = f"{kind}{len(self.members)}"
        self.members.append(f"Values<{width}> {name};")
        if first_value is not None:
            self.start.append(f"{name} = {first_value};")
        return name

    def _loaded(self, method: str, source: Operand, offset: int, width: int) -> str:
        """Returns the expression that loads a run of an operand once, or zeros if it is not given."""
        if source not in self._parameters.operands:
            return f"repeat<{width}>(0)"
        return f"tile.{method}<{width}>(a.{self._parameters.operands[source].name}, {offset})"

    def _declare_states(self) -> None:
        for state, pieces in self._division.flow.states.items():
            for offset, piece in with_offsets(pieces):
                name = self._member("state", piece.width, self._loaded("load_rows", state.first, offset, piece.width))
                self._state_names[state, offset] = name
                if state in self._parameters.results:
                    self.finish.append(f"tile.store_rows(a.{self._parameters.results[state].name}, {offset}, {name});")

    # ---- Rounds ----

    def _send(self, number: int, messages: list[Message]) -> None:
        for message in messages:
            name = self.message_names[message]
            if isinstance(message, Reduce):
                operand = self._reduced_in_block(message)
                self.step.append(f"{name}.put({operand});")
                continue
            for position, value in self._values_to_send(message):
                self.step.append(f"{name}.put({position}, {value});")
        self._multiply(messages, scatters=True, before=["__syncthreads();"], after=[])
        if messages:
            received = " + ".join(f"{self.message_names[message].capitalize()}::kBytes" for message in messages)
            self.step.append(f"link.post(shared.round{number}, {received});")

    def _values_to_send(self, message: Product | State) -> Iterator[tuple[int, str]]:
        """Yields each piece of a message, after its position among a block's own units."""
        pieces: Pieces = message.operand if isinstance(message, Product) else self._division.flow.states[message]
        position = 0
        for offset, piece in with_offsets(pieces):
            yield position, self._piece(piece) if isinstance(message, Product) else self._state_names[message, offset]
            position += self._layout.tile.block_units([piece.width])

    def _receive(self, number: int, messages: list[Message]) -> None:
        if not messages:
            return
        self.step.append(f"link.wait(shared.round{number});")
        self.step += [f"{self.message_names[message]}.collect();" for message in messages]
        self.step.append("link.end_round();")
        self._multiply(messages, scatters=False, before=[], after=["__syncthreads();"])
        # All is read at once, since the senders are free to overwrite it as soon as this thread has sent again.
        for node in self._division.nodes:
            if self._rounds.waits_before[node] == number + 1 and self._rounds.message_for(node) in messages:
                self._variable(node)
        self.step.append("")

    def _multiply(self, messages: list[Message], scatters: bool, before: list[str], after: list[str]) -> None:
        products = [message for message in messages if isinstance(message, Product)]
        names = [self.message_names[one] for one in products if self._layout.matmuls[one].scatters == scatters]
        if names:
            self.step += [*before, *(f"{name}.multiply();" for name in names), *after]

    def _reduced_in_block(self, reduction: Reduce) -> str:
        return f"reduce_in_block<op::{reduction.operation}>({', '.join(map(self._variable, reduction.operands))})"

    def _store_and_add(self, waits: int, delayed: list[str] | None = None) -> None:
        """Stores and adds up what is known after that many waits. With `delayed`, a store is only made ready there."""
        for array in self._division.written:
            for offset, piece in with_offsets(array.pieces):
                if self._rounds.waits_before[piece.node] != waits:
                    continue
                store = f"tile.store(a.{self._parameters.results[array].name}, {offset}"
                value = self._piece(piece)
                if delayed is None:
                    self.step.append(f"{store}, {value}, step);")
                else:
                    name = self._member("delayed", piece.width)
                    self.step.append(f"{name} = {value};")
                    delayed.append(f"{store}, {name}")
        for offset, piece in with_offsets(self._division.summed):
            if self._rounds.waits_before[piece.node] == waits:
                name = self._member("sum", piece.width, f"repeat<{piece.width}>(0)")
                value = self._piece(piece)
                self.step.append(f"tile.add({name}, {value}, step);")
                self.finish.append(f"tile.store_rows(a.{self._parameters.results[Sums.ALL].name}, {offset}, {name});")

    # ---- Values ----

    def _piece(self, piece: Piece) -> str:
        variable = self._variable(piece.node)
        return variable if piece.node.width == piece.width else f"widen<{piece.width}>({variable})"

    def _variable(self, wanted: Node) -> str:
        """Returns the variable that holds a node, after writing all that it takes to have one."""

        def needs_no_operand(node: Node) -> bool:
            return node in self._variables or self._division.comes_from_xla(node)

        for node in ancestors([wanted], stop=needs_no_operand):
            if node not in self._variables:
                expression = self._expression(node)
                self._variables[node] = f"v{len(self._variables)}"
                self.step.append(f"const auto {self._variables[node]} = {expression};")
        return self._variables[wanted]

    def _expression(self, node: Node) -> str:
        if is_fetched(node, self._rounds):
            return self._fetched(node)
        if isinstance(node, Number):
            return f"repeat<1>({_literal(node.value)})"
        if isinstance(node, Apply):
            return f"apply<op::{node.operation}, {node.width}>({', '.join(map(self._variable, node.operands))})"
        if isinstance(node, Reduce):
            return f"{self.message_names[node]}.get()" if node in self.message_names else self._reduced_in_block(node)

        assert isinstance(node, Read)
        source = node.source
        if isinstance(source, Product):
            reads = self._rounds.reads[source]
            position = self._layout.tile.block_units(read.width for read in reads[: reads.index(node)])
            return f"{self.message_names[source]}.get<{node.width}>({position})"
        if isinstance(source, State):
            if self._rounds.message_for(node) is None:
                return self._state_names[source, node.offset]
            return f"{self.message_names[source]}.get<{node.width}>({node.offset})"
        assert isinstance(source, Tensor)
        method = "load_constant" if is_constant(node) else "load_rows"
        return self._member("constant", node.width, self._loaded(method, source, node.offset, node.width))

    def _fetched(self, node: Node) -> str:
        """Declares an input, and has it fetched one step ahead, or two if a step needs it before it fetches."""
        source = node.source if isinstance(node, Read) else source_from_xla(node)
        assert isinstance(source, Operand)
        array = self._parameters.operands.get(source)
        if array is None:
            return f"repeat<{node.width}>(0)"

        name = f"input{len(self.members)}"
        self.members.append(f"Input<{node.width}, {ELEMENTS[array.dtype]}> {name};")
        fetch = f"{name}.fetch(tile, a.{array.name}, {node.offset if isinstance(node, Read) else 0}"
        ahead = 1 if self._has_fetched else 2
        self.start += [f"{fetch}, {step});" for step in range(ahead)]
        self._fetches.append(f"{fetch}, step + {ahead});")
        return f"{name}.values"


def _literal(value: float) -> str:
    if math.isfinite(value):
        return f"{value!r}f"
    return f"__uint_as_float({np.float32(value).view(np.uint32):#x})"
