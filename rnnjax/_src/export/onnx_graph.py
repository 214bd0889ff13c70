"""An ONNX graph in the making. Values are known by their names."""

import ast
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

_ARITHMETIC: dict[Any, str] = {ast.Add: "Add", ast.Sub: "Sub", ast.Mult: "Mul", ast.Pow: "Pow"}
_ARITHMETIC |= {"mod": "Mod", "max": "Max", "min": "Min"}


_SMALL = 64  # values


def element_type(dtype: Any) -> int:
    return onnx.TensorProto.STRING if np.dtype(dtype).kind in "UO" else helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


def declared(name: str, shape: Sequence[Any], dtype: Any) -> onnx.ValueInfoProto:
    sizes = [each if isinstance(each, int) else str(each) if str(each).isidentifier() else None for each in shape]
    return helper.make_tensor_value_info(name, element_type(dtype), sizes)


class Graph:
    """The body of a loop has the whole model as its `root`, which holds all constants and sizes."""

    def __init__(self, root: "Graph | None" = None) -> None:
        self.root: Graph = root.root if root else self
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[onnx.TensorProto] = []
        self.sizes: dict[str, str] = {}  # by expression, like "batch"; each is an int64 of shape [1]
        self.small: dict[str, np.ndarray] = {}  # the values of small constants, by name
        self._known: dict[Any, str] = {}
        self._numbers = itertools.count()

    def name(self, stem: str) -> str:
        return f"{stem}_{next(self.root._numbers)}"

    def many(self, kind: str, count: int, *inputs: str, **attributes: Any) -> list[str]:
        outputs = [self.name(kind) for _ in range(count)]
        self.nodes.append(helper.make_node(kind, inputs, outputs, **attributes))
        return outputs

    def op(self, kind: str, *inputs: str, **attributes: Any) -> str:
        key = (kind, inputs, repr(attributes))
        if key not in self._known:
            self._known[key] = self.many(kind, 1, *inputs, **attributes)[0]
        return self._known[key]

    def constant(self, value: Any, dtype: Any = None) -> str:
        array, root = np.asarray(value, dtype), self.root
        key = (array.dtype, array.shape, array.tobytes()) if array.size < _SMALL else object()
        if key not in root._known:
            root._known[key] = self.name("constant")
            root.small |= {root._known[key]: array} if array.size < _SMALL else {}
            stored = array.astype(object) if array.dtype.kind == "U" else array
            root.constants.append(numpy_helper.from_array(stored, root._known[key]))
        return root._known[key]

    def concatenate(self, values: Sequence[str], axis: int) -> str:
        return self.op("Concat", *values, axis=axis) if values[1:] else values[0]

    def cast(self, value: str, dtype: Any) -> str:
        if value in self.root.small:
            return self.constant(self.root.small[value].astype(dtype))
        return self.op("Cast", value, to=element_type(dtype))

    def integers(self, sizes: Sequence[Any]) -> str:
        """A list of numbers, of which any may be a symbolic size of JAX's."""
        if all(isinstance(each, int | np.integer) for each in sizes):
            return self.constant(sizes, np.int64)
        parts = [self.root._size(ast.parse(str(each).replace("^", "**"), mode="eval").body) for each in sizes]
        return self.root.concatenate(parts, 0)

    def _size(self, term: Any) -> str:
        if isinstance(term, ast.Constant):
            return self.integers([term.value])
        if isinstance(term, ast.Name):
            return self.sizes[term.id]
        if isinstance(term, ast.UnaryOp):
            return self.op("Neg", self._size(term.operand))
        if isinstance(term, ast.BinOp):
            return self.op(_ARITHMETIC[type(term.op)], self._size(term.left), self._size(term.right))
        a, b = map(self._size, term.args)
        if term.func.id == "floordiv":  # Div rounds towards zero
            return self.op("Div", self.op("Sub", a, self.op("Mod", a, b)), b)
        return self.op(_ARITHMETIC[term.func.id], a, b)

    def reshape(self, value: str, shape: Sequence[Any]) -> str:
        return self.op("Reshape", value, self.integers(shape), allowzero=1)

    def transpose(self, value: str, order: Sequence[int]) -> str:
        return value if list(order) == sorted(order) else self.op("Transpose", value, perm=list(map(int, order)))

    def along(self, kind: str, value: str, axes: Sequence[int], **attributes: Any) -> str:
        """Without axes, these operators would take all."""
        if kind == "Unsqueeze" and value in self.root.small:
            return self.constant(np.expand_dims(self.root.small[value], tuple(axes)))
        return self.op(kind, value, self.integers(axes), **attributes) if len(axes) else value
