"""Chooses what the forward pass saves for the backward pass, which computes the rest again.

Memory is dearer than arithmetic, so it saves the fewest floats: a minimum cut between what cannot be computed again
(products and states) and what the backward pass reads. Among equal cuts it takes the last, which leaves least to redo.
For an LSTM that is the four gates and the old cell state, as one would choose by hand.
"""

import collections
import math
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from rnnjax._src.ops.compiler.graph import (
    Apply,
    Flow,
    Graph,
    Node,
    Piece,
    Product,
    Read,
    Reduce,
    State,
    ancestors,
    operands_of,
)
from rnnjax._src.ops.compiler.program import Later, Role, Tensor


class Separated(NamedTuple):
    """Two passes that share no node, and the tensor through which the first hands values to the second."""

    forward: Flow
    backward: Flow
    saved: Tensor | None


def separate(graph: Graph, forward: Flow, backward: Flow) -> Separated:
    """Makes the forward pass save what the backward one needs, and the backward pass read that."""
    backward = graph.substitute(backward, _signs_from_rectifiers(graph, forward))
    needed = _forward_nodes_read_by(backward)
    at_hand = _readable_from_outputs(graph, forward, ancestors(needed))
    cut = _minimum_cut(needed, at_hand)

    def is_stored(node: Node) -> bool:
        return node in at_hand or node in cut or isinstance(node, Reduce)  # a scalar is always worth saving

    saved_nodes = [node for node in ancestors(needed, stop=is_stored) if is_stored(node) and node not in at_hand]
    if not saved_nodes:
        return Separated(forward, graph.substitute(backward, at_hand), saved=None)

    saved_nodes.sort(key=lambda node: node.width == 1)  # scalars go last, so that they misalign no vector
    saved = Tensor(Role.SAVED, 0, sum(node.width for node in saved_nodes))
    reads = {}
    offset = 0
    for node in saved_nodes:
        reads[node] = graph.read(saved, offset, node.width)
        offset += node.width
    pieces = tuple(Piece(node, node.width) for node in saved_nodes)
    forward = forward._replace(outputs=forward.outputs | {saved: pieces})
    return Separated(forward, graph.substitute(backward, at_hand | reads), saved)


def _signs_from_rectifiers(graph: Graph, forward: Flow) -> dict[Node, Node]:
    """Maps x > 0 to relu(x) > 0 wherever the step computes relu(x), which is often at hand when x would be saved."""
    zero = graph.number(0)
    signs = {}
    for node in ancestors(forward.nodes()):
        if isinstance(node, Apply) and node.operation == "max" and node.operands[1] is zero:
            signs[graph.apply("gt", *node.operands)] = graph.apply("gt", node, zero)
    return signs


def _is_gradient(node: Node) -> bool:
    if not isinstance(node, Read):
        return False
    tensor = node.source.first if isinstance(node.source, State) else node.source
    return isinstance(tensor, Tensor) and tensor.is_gradient


def _forward_nodes_read_by(backward: Flow) -> list[Node]:
    """Finds the nodes that depend on no gradient, and that the backward pass uses directly."""
    from_gradient: set[Node] = set()
    for node in ancestors(backward.nodes()):
        if _is_gradient(node) or not from_gradient.isdisjoint(operands_of(node)):
            from_gradient.add(node)
    used = ancestors(backward.nodes(), stop=lambda node: node not in from_gradient)
    return [node for node in used if node not in from_gradient]


def _readable_from_outputs(graph: Graph, forward: Flow, nodes: Sequence[Node]) -> dict[Node, Node]:
    """Maps the nodes that the outputs already hold, at this step or at the one before, to reads of those."""
    reads = {}
    for output, pieces in forward.outputs.items():
        offset = 0
        for node, width in pieces:
            if _is_costly(node):
                reads[node] = graph.read(output, offset, node.width)
            offset += width

    output_of = {pieces: output for output, pieces in forward.outputs.items()}
    for node in nodes:
        if isinstance(node, Read) and isinstance(node.source, State):
            copy = output_of.get(forward.states[node.source])
            if copy is not None:
                reads[node] = graph.read(Later(copy, beyond=node.source.first), node.offset, node.width)
    return reads


def _is_transient(node: Node) -> bool:
    """Says whether a node exists only while the forward pass is at its step."""
    return isinstance(node, Read) and isinstance(node.source, Product | State)


def _is_costly(node: Node) -> bool:
    """Says whether the backward pass can have a node only if it is saved or computed again."""
    return isinstance(node, Apply) or _is_transient(node)


_Vertex = tuple[Node | None, str]
_SOURCE: _Vertex = (None, "source")
_SINK: _Vertex = (None, "sink")
_Capacities = Mapping[_Vertex, dict[_Vertex, float]]


def _minimum_cut(needed: Sequence[Node], at_hand: Collection[Node]) -> set[Node]:
    """Returns the narrowest set of nodes from which, with those at hand, the needed ones can be computed."""
    capacity: _Capacities = collections.defaultdict(dict)

    def connect(start: _Vertex, end: _Vertex, amount: float) -> None:
        capacity[start][end] = amount
        capacity[end].setdefault(start, 0)

    def is_free(node: Node) -> bool:
        return node in at_hand or not _is_costly(node)

    # A node is an edge from its "in" to its "out", and cutting that edge means saving the node.
    reached = ancestors(needed, stop=lambda node: is_free(node) or _is_transient(node))
    nodes = [node for node in reached if not is_free(node)]
    for node in nodes:
        connect((node, "in"), (node, "out"), node.width)
        if _is_transient(node):
            connect(_SOURCE, (node, "in"), math.inf)
        else:
            for operand in operands_of(node):
                connect((operand, "out"), (node, "in"), math.inf)
    for node in needed:
        connect((node, "out"), _SINK, math.inf)

    while True:
        toward_sink = _paths_to_sink(capacity)
        if _SOURCE not in toward_sink:
            return {node for node in nodes if (node, "out") in toward_sink and (node, "in") not in toward_sink}
        _send_flow(capacity, toward_sink)


def _paths_to_sink(capacity: _Capacities) -> dict[_Vertex, _Vertex]:
    """Maps each vertex from which more can flow to the sink to the next vertex on a shortest way there."""
    toward_sink = {_SINK: _SINK}
    waiting = collections.deque([_SINK])
    while waiting:
        end = waiting.popleft()
        for start in capacity[end]:
            if start not in toward_sink and capacity[start][end] > 0:
                toward_sink[start] = end
                waiting.append(start)
    return toward_sink


def _send_flow(capacity: _Capacities, toward_sink: Mapping[_Vertex, _Vertex]) -> None:
    """Sends as much as it can along the way from the source."""
    edges = []
    start = _SOURCE
    while start != _SINK:
        edges.append((start, toward_sink[start]))
        start = toward_sink[start]
    amount = min(capacity[start][end] for start, end in edges)
    for start, end in edges:
        capacity[start][end] -= amount
        capacity[end][start] += amount
