"""JAX's primitives as ONNX operators. Translating the traced model spares each layer a second implementation."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.extend
import numpy as np
from onnx import helper

from rnnjax._src.export.onnx_graph import Graph, declared

Rule = Callable[..., Any]  # (graph, equation, *inputs) to the name of each output
RULES: dict[str, Rule] = {}  # by the name of a primitive, or of a jitted function that is translated as a whole
_CALLS = ("jit", "closed_call", "custom_jvp_call", "custom_vjp_call", "checkpoint", "remat2")
_SAME_AS = {
    **{name: name.title() for name in "add sub mul div neg abs max min exp log tanh sqrt erf sin cos sign".split()},  # noqa: SIM905
    **{name: name.title() for name in ("floor", "ceil", "pow", "and", "or", "not", "xor")},
    **{
        "logistic": "Sigmoid",
        "eq": "Equal",
        "lt": "Less",
        "le": "LessOrEqual",
        "gt": "Greater",
        "ge": "GreaterOrEqual",
    },
}
_END = 2**62


class Untranslatable(Exception):
    """`scopes` are the named scopes around it, outermost first."""

    def __init__(self, what: str) -> None:
        super().__init__(what)
        self.scopes: list[str] = []


def translate(graph: Graph, program: Any, inputs: Sequence[str]) -> list[str]:
    jaxpr, consts = getattr(program, "jaxpr", program), getattr(program, "consts", ())
    names = dict(zip((*jaxpr.constvars, *jaxpr.invars), (*map(graph.constant, consts), *inputs), strict=True))

    def read(atom: Any) -> str:
        return graph.constant(atom.val, atom.aval.dtype) if hasattr(atom, "val") else names[atom]

    for equation in _needed(jaxpr):
        try:
            outputs = _rule_for(equation)(graph, equation, *map(read, equation.invars))
        except Untranslatable as error:
            error.scopes[:0] = str(equation.source_info.name_stack).split("/")
            raise
        names.update(zip(equation.outvars, [outputs] if isinstance(outputs, str) else outputs, strict=True))
    return list(map(read, jaxpr.outvars))


def _needed(jaxpr: Any) -> list[Any]:
    wanted, needed = set(map(id, jaxpr.outvars)), []
    for equation in reversed(jaxpr.eqns):
        if wanted.intersection(map(id, equation.outvars)):
            wanted.update(map(id, equation.invars))
            needed.append(equation)
    return needed[::-1]


def _rule_for(equation: Any) -> Rule:
    name = equation.primitive.name
    if name in _CALLS:
        (inner,) = jax.extend.core.jaxprs_in_params(equation.params)
        inner = equation.params.get("jaxpr") or equation.params.get("call_jaxpr") or inner
        return RULES.get(f"jit {equation.params.get('name')}") or (lambda g, e, *inputs: translate(g, inner, inputs))
    for each in (*equation.invars, *equation.outvars):
        if not jax.dtypes.issubdtype(each.aval.dtype, np.number) and each.aval.dtype != bool:
            raise Untranslatable(f"values of the type {each.aval.dtype}")
        if each.aval.dtype.kind == "c":
            raise Untranslatable("complex numbers")
    if name not in RULES:
        raise Untranslatable(f"the operation {name!r}")
    return RULES[name]


def rule(*names: str) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(names, function))
        return function

    return register


def _out(equation: Any) -> Any:
    return equation.outvars[0].aval


def _number(graph: Graph, equation: Any, value: float) -> str:
    return graph.constant(value, _out(equation).dtype)


def _reduced(kind: str) -> Rule:
    def reduce(g: Graph, e: Any, x: str) -> str:
        if _out(e).dtype == bool:
            return g.cast(g.along(kind, g.cast(x, np.int32), e.params["axes"], keepdims=0), bool)
        return g.along(kind, x, e.params["axes"], keepdims=0)

    return reduce


RULES |= {name: lambda g, e, *x, kind=kind: g.op(kind, *x) for name, kind in _SAME_AS.items()}
RULES |= dict.fromkeys(("stop_gradient", "copy", "pvary", "pcast"), lambda g, e, *x: x)
RULES |= {f"reduce_{name}": _reduced(f"Reduce{name.title()}") for name in ("sum", "max", "min", "prod")}
RULES |= {
    "reduce_or": _reduced("ReduceMax"),
    "reduce_and": _reduced("ReduceMin"),
    "ne": lambda g, e, a, b: g.op("Not", g.op("Equal", a, b)),
    "rem": lambda g, e, a, b: g.op("Mod", a, b, fmod=1),
    "square": lambda g, e, x: g.op("Mul", x, x),
    "rsqrt": lambda g, e, x: g.op("Reciprocal", g.op("Sqrt", x)),
    "integer_pow": lambda g, e, x: g.op("Pow", x, _number(g, e, e.params["y"])),
    "log1p": lambda g, e, x: g.op("Log", g.op("Add", x, _number(g, e, 1))),
    "erfc": lambda g, e, x: g.op("Sub", _number(g, e, 1), g.op("Erf", x)),
    "is_finite": lambda g, e, x: g.op("Not", g.op("Or", g.op("IsNaN", x), g.op("IsInf", x))),
    "clamp": lambda g, e, low, x, high: g.op("Min", g.op("Max", x, low), high),
    "convert_element_type": lambda g, e, x: x if e.invars[0].aval.dtype == _out(e).dtype else g.cast(x, _out(e).dtype),
    "dim_as_value": lambda g, e: g.cast(g.reshape(g.integers([e.params["dim"]]), ()), _out(e).dtype),
    "reshape": lambda g, e, x: g.reshape(g.transpose(x, e.params["dimensions"] or ()), _out(e).shape),
    "squeeze": lambda g, e, x: g.along("Squeeze", x, e.params["dimensions"]),
    "transpose": lambda g, e, x: g.transpose(x, e.params["permutation"]),
    "tile": lambda g, e, x: g.op("Tile", x, g.integers(e.params["reps"])),
    "concatenate": lambda g, e, *x: g.concatenate(x, e.params["dimension"]),
    "stack": lambda g, e, *x: g.concatenate(
        [g.along("Unsqueeze", each, [e.params["axis"]]) for each in x], e.params["axis"]
    ),
    "unstack": lambda g, e, x: [
        g.op("Gather", x, g.constant(at, np.int64), axis=e.params["axis"]) for at in range(len(e.outvars))
    ],
    "split": lambda g, e, x: g.many("Split", len(e.outvars), x, g.integers(e.params["sizes"]), axis=e.params["axis"]),
    "argmax": lambda g, e, x: g.cast(g.op("ArgMax", x, axis=e.params["axes"][0], keepdims=0), _out(e).dtype),
    "cumsum": lambda g, e, x: g.op(
        "CumSum", x, g.constant(e.params["axis"], np.int64), reverse=int(e.params["reverse"])
    ),
}


@rule("expm1")
def _expm1(g: Graph, e: Any, x: str) -> str:
    """As tanh(x / 2) (exp(x) + 1), which loses no digits near 0."""
    return g.op("Mul", g.op("Tanh", g.op("Mul", x, _number(g, e, 0.5))), g.op("Add", g.op("Exp", x), _number(g, e, 1)))


@rule("select_n")
def _select(g: Graph, e: Any, which: str, *cases: str) -> str:
    if e.invars[0].aval.dtype != bool:
        raise Untranslatable("a choice by number")
    if _out(e).dtype == bool:  # onnxruntime has no Where for them
        return g.op("Or", g.op("And", which, cases[1]), g.op("And", g.op("Not", which), cases[0]))
    return g.op("Where", which, cases[1], cases[0])


def _spread(g: Graph, x: str, sizes: Sequence[Any], axes: Sequence[int], shape: Sequence[Any]) -> str:
    x = g.along("Unsqueeze", x, [axis for axis in range(len(shape)) if axis not in axes])
    own = dict(zip(axes, sizes, strict=True))
    return (
        x if all(own.get(axis, 1) == size for axis, size in enumerate(shape)) else g.op("Expand", x, g.integers(shape))
    )


@rule("broadcast_in_dim")
def _broadcast(g: Graph, e: Any, x: str) -> str:
    return _spread(g, x, e.invars[0].aval.shape, e.params["broadcast_dimensions"], _out(e).shape)


@rule("iota")
def _iota(g: Graph, e: Any) -> str:
    axis, shape = e.params["dimension"], _out(e).shape
    steps = g.op("Range", g.constant(0, np.int64), g.reshape(g.integers([shape[axis]]), ()), g.constant(1, np.int64))
    return _spread(g, g.cast(steps, _out(e).dtype), [shape[axis]], [axis], shape)


@rule("slice")
def _slice(g: Graph, e: Any, x: str) -> str:
    starts, stops, strides = (e.params[key] for key in ("start_indices", "limit_indices", "strides"))
    return g.op("Slice", x, *map(g.integers, (starts, stops, range(len(starts)), strides or [1] * len(starts))))


@rule("rev")
def _reverse(g: Graph, e: Any, x: str) -> str:
    axes = e.params["dimensions"]
    return g.op("Slice", x, *map(g.integers, ([-1] * len(axes), [-_END] * len(axes), axes, [-1] * len(axes))))


def _window(g: Graph, x: str, first: str, sizes: Sequence[Any]) -> str:
    """It is moved to lie inside x."""
    first = g.op("Max", g.op("Min", first, g.op("Sub", g.op("Shape", x), g.integers(sizes))), g.integers([0]))
    return g.op("Slice", x, first, g.op("Add", first, g.integers(sizes)))


@rule("dynamic_slice")
def _dynamic_slice(g: Graph, e: Any, x: str, *starts: str) -> str:
    first = g.op("Concat", *(g.reshape(g.cast(each, np.int64), [1]) for each in starts), axis=0)
    return _window(g, x, first, e.params["slice_sizes"])


@rule("pad")
def _pad(g: Graph, e: Any, x: str, value: str) -> str:
    before, after, between = zip(*e.params["padding_config"], strict=True)
    if any(between):
        raise Untranslatable("padding between steps")
    if _out(e).dtype == bool:
        return g.cast(g.op("Pad", g.cast(x, np.int32), g.integers([*before, *after]), g.cast(value, np.int32)), bool)
    return g.op("Pad", x, g.integers([*before, *after]), value)


@rule("dot_general")
def _dot(g: Graph, e: Any, a: str, b: str) -> str:
    (summed, shared), ranks = e.params["dimension_numbers"], [each.aval.ndim for each in e.invars]
    if (tuple(summed[0]), tuple(summed[1]), ranks[1]) == ((ranks[0] - 1,), (0,), 2) and not shared[0]:
        return g.op("MatMul", a, b)
    left, right = list("abcdefghijklm"[: ranks[0]]), list("nopqrstuvwxyz"[: ranks[1]])
    for ours, theirs in zip((*summed[0], *shared[0]), (*summed[1], *shared[1]), strict=True):
        right[theirs] = left[ours]
    result = [*(left[at] for at in shared[0]), *(each for each in left + right if (left + right).count(each) == 1)]
    return g.op("Einsum", a, b, equation=f"{''.join(left)},{''.join(right)}->{''.join(result)}")


@rule("sort")
def _sort(g: Graph, e: Any, x: str, *more: str) -> str:
    if more:
        raise Untranslatable("sorting by keys")
    axis = e.params["dimension"]
    return g.many("TopK", 2, x, g.integers([_out(e).shape[axis]]), axis=axis, largest=0)[0]


@rule("gather")
def _gather(g: Graph, e: Any, x: str, index: str) -> str:
    """One slice of a free axis; or indexing by arrays, where every other axis is taken whole."""
    numbers, sizes = e.params["dimension_numbers"], e.params["slice_sizes"]
    shape, places = e.invars[0].aval.shape, range(e.invars[1].aval.ndim - 1)
    shared, indexed = list(numbers.operand_batching_dims), list(numbers.start_index_map)
    if not places and index in g.root.small:
        begins = dict(zip(indexed, g.root.small[index].tolist(), strict=True))
        for axis in (axis for axis, size in enumerate(sizes) if size != shape[axis]):
            start = begins.get(axis, 0)
            x = g.op("Slice", x, *map(g.integers, ([start], [start + sizes[axis]], [axis])))
        return g.along("Squeeze", x, numbers.collapsed_slice_dims)
    if not places:
        starts = g.op("Concat", g.cast(index, np.int64), g.integers([0]), axis=0)
        first = g.op(
            "Gather", starts, g.integers([indexed.index(at) if at in indexed else -1 for at in range(len(shape))])
        )
        return g.reshape(_window(g, x, first, sizes), _out(e).shape)
    whole = [axis for axis in range(len(shape)) if axis not in (*shared, *numbers.collapsed_slice_dims)]
    if set(indexed) != set(numbers.collapsed_slice_dims) or any(sizes[axis] != shape[axis] for axis in whole):
        raise Untranslatable("this kind of indexing")
    order = [
        *numbers.start_indices_batching_dims,
        *(at for at in places if at not in numbers.start_indices_batching_dims),
    ]
    x, index = g.transpose(x, shared + indexed + whole), g.cast(g.transpose(index, [*order, len(places)]), np.int64)
    if len(indexed) == 1 and not shared:
        found = g.op("Gather", x, g.along("Squeeze", index, [-1]), axis=0)
    else:
        found = g.op("GatherND", x, index, batch_dims=len(shared))
    others = [axis for axis in range(_out(e).ndim) if axis not in numbers.offset_dims]
    return g.transpose(found, np.argsort([*(others[at] for at in order), *numbers.offset_dims]).tolist())


@rule("scan")
def _scan(g: Graph, e: Any, *inputs: str) -> list[str]:
    program = e.params["jaxpr"]
    inner = getattr(program, "jaxpr", program)
    # What is scanned over has one axis more outside. The carry stands last among the other inputs.
    scanned = sum(a.aval.ndim > b.aval.ndim for a, b in zip(e.invars, inner.invars, strict=True))
    stacked = sum(a.aval.ndim > b.aval.ndim for a, b in zip(e.outvars, inner.outvars, strict=True))
    fixed = len(inputs) - scanned - (len(e.outvars) - stacked)
    if not scanned:
        raise Untranslatable("a loop over no array")
    body, own = Graph(g), [g.name("step") for _ in inputs[fixed:]]
    results = [body.many("Identity", 1, each)[0] for each in translate(body, program, [*inputs[:fixed], *own])]
    ends = [
        [declared(name, each.aval.shape, each.aval.dtype) for name, each in zip(*pair, strict=True)]
        for pair in ((own, inner.invars[fixed:]), (results, inner.outvars))
    ]
    way = int(e.params["reverse"])
    ways = {"scan_input_directions": [way] * scanned} | ({"scan_output_directions": [way] * stacked} if stacked else {})
    loop = helper.make_graph(body.nodes, g.name("loop"), *ends)
    return g.many("Scan", len(results), *inputs[fixed:], body=loop, num_scan_inputs=scanned, **ways)
