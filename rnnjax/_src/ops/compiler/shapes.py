"""The primitives that only move elements about, on symbolic arrays. Each follows the batch axis, and must keep it."""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from rnnjax._src.ops.compiler.graph import Number
from rnnjax._src.ops.compiler.symbolic import Addresses, AddressSpace, RefusalError, Symbolic

Parameters = Mapping[str, Any]  # of a JAX equation
# Maps (the address space, the equation's parameters, its operands) to its results.
Rule = Callable[..., list[Symbolic]]

MIXES_ROWS = "reaches across the rows of the batch"


def common_batch_axis(space: AddressSpace, arrays: Sequence[Symbolic]) -> int | None:
    """Returns the batch axis of arrays that are to be combined, and refuses them if it is not the same in all."""
    axis = next((array.batch_axis for array in arrays if array.batch_axis is not None), None)
    if axis is not None:
        for array in arrays:
            if array.is_summed:
                raise RefusalError(MIXES_ROWS)
            space.along(array, axis)
    return axis


def _moved(array: Symbolic, addresses: Addresses, new_axis: Callable[[int], int] = lambda axis: axis) -> Symbolic:
    """Returns the array with its elements moved. `new_axis` says where the batch axis has gone."""
    if array.batch_axis is None:
        return array._replace(addresses=addresses)
    axis = new_axis(array.batch_axis)
    if addresses.shape[axis] != array.addresses.shape[array.batch_axis]:
        raise RefusalError(MIXES_ROWS)
    return array._replace(addresses=addresses, batch_axis=axis)


def _keep_off_the_batch(array: Symbolic, axes: Sequence[int]) -> None:
    if array.batch_axis in axes:
        raise RefusalError(MIXES_ROWS)


def _broadcast(space: AddressSpace, parameters: Parameters, x: Symbolic) -> list[Symbolic]:
    kept = parameters["broadcast_dimensions"]
    shape = parameters["shape"]
    expanded = np.expand_dims(x.addresses, [axis for axis in range(len(shape)) if axis not in kept])
    return [_moved(x, np.broadcast_to(expanded, shape), lambda axis: kept[axis])]


def _transpose(space: AddressSpace, parameters: Parameters, x: Symbolic) -> list[Symbolic]:
    order = list(parameters["permutation"])
    return [_moved(x, x.addresses.transpose(order), order.index)]


def reshaped(x: Symbolic, shape: Sequence[int]) -> Symbolic:
    """Reshapes an array, whose batch axis must come out as an axis again."""

    def new_axis(axis: int) -> int:
        before = math.prod(x.addresses.shape[:axis])
        for candidate, length in enumerate(shape):
            if math.prod(shape[:candidate]) == before and length == x.addresses.shape[axis]:
                return candidate
        raise RefusalError("merges the batch axis with another")

    return _moved(x, x.addresses.reshape(shape), new_axis)


def _reshape(space: AddressSpace, parameters: Parameters, x: Symbolic) -> list[Symbolic]:
    if parameters["dimensions"] is not None:
        (x,) = _transpose(space, {"permutation": parameters["dimensions"]}, x)
    return [reshaped(x, parameters["new_sizes"])]


def _squeeze(space: AddressSpace, parameters: Parameters, x: Symbolic) -> list[Symbolic]:
    return [reshaped(x, x.addresses.squeeze(tuple(parameters["dimensions"])).shape)]


def _window(x: Symbolic, starts: Sequence[int], stops: Sequence[int], strides: Sequence[int] | None = None) -> Symbolic:
    index = tuple(map(slice, starts, stops, strides or itertools.repeat(1)))
    return _moved(x, np.asarray(x.addresses[index]))


def _slice(space: AddressSpace, parameters: Parameters, x: Symbolic) -> list[Symbolic]:
    return [_window(x, parameters["start_indices"], parameters["limit_indices"], parameters["strides"])]


def _fixed_starts(
    space: AddressSpace, starts: Sequence[Symbolic], shape: Sequence[int], sizes: Sequence[int]
) -> list[int]:
    """Returns where a dynamic slice starts, which must be written in the code."""
    fixed = []
    for start, length, size in zip(starts, shape, sizes, strict=True):
        ((node, _),) = space.pieces(start.addresses)
        if not isinstance(node, Number):
            raise RefusalError("takes a position that is computed")
        fixed.append(min(max(int(node.value), 0), length - size))
    return fixed


def _dynamic_slice(space: AddressSpace, parameters: Parameters, x: Symbolic, *starts: Symbolic) -> list[Symbolic]:
    sizes = parameters["slice_sizes"]
    fixed = _fixed_starts(space, starts, x.addresses.shape, sizes)
    return [_window(x, fixed, np.add(fixed, sizes).tolist())]


def _dynamic_update_slice(
    space: AddressSpace, parameters: Parameters, x: Symbolic, update: Symbolic, *starts: Symbolic
) -> list[Symbolic]:
    axis = common_batch_axis(space, [x, update])
    sizes = update.addresses.shape
    if axis is not None and sizes[axis] != x.addresses.shape[axis]:
        raise RefusalError(MIXES_ROWS)
    addresses = x.addresses.copy()
    fixed = _fixed_starts(space, starts, addresses.shape, sizes)
    addresses[tuple(map(slice, fixed, np.add(fixed, sizes)))] = update.addresses
    return [Symbolic(addresses, axis, x.is_summed or update.is_summed)]


def _split(space: AddressSpace, parameters: Parameters, x: Symbolic) -> list[Symbolic]:
    parts = np.split(x.addresses, np.cumsum(parameters["sizes"])[:-1], parameters["axis"])
    return [_moved(x, part) for part in parts]


def _unstack(space: AddressSpace, parameters: Parameters, x: Symbolic) -> list[Symbolic]:
    along = parameters["axis"]
    _keep_off_the_batch(x, [along])
    parts = np.moveaxis(x.addresses, along, 0)

    def new_axis(axis: int) -> int:
        return axis - 1 if axis > along else axis

    return [_moved(x, parts[index, ...], new_axis) for index in range(len(parts))]


def _joined(space: AddressSpace, arrays: Sequence[Symbolic]) -> Symbolic:
    """Returns an array like the first, with the batch axis and the summing that all of them together have."""
    return Symbolic(arrays[0].addresses, common_batch_axis(space, arrays), any(array.is_summed for array in arrays))


def _concatenate(space: AddressSpace, parameters: Parameters, *arrays: Symbolic) -> list[Symbolic]:
    addresses = np.concatenate([array.addresses for array in arrays], parameters["dimension"])
    return [_moved(_joined(space, arrays), addresses)]


def _stack(space: AddressSpace, parameters: Parameters, *arrays: Symbolic) -> list[Symbolic]:
    along = parameters["axis"]
    addresses = np.stack([array.addresses for array in arrays], along)
    return [_moved(_joined(space, arrays), addresses, lambda axis: axis + 1 if axis >= along else axis)]


def _tile(space: AddressSpace, parameters: Parameters, x: Symbolic) -> list[Symbolic]:
    return [_moved(x, np.tile(x.addresses, parameters["reps"]))]


def _reverse(space: AddressSpace, parameters: Parameters, x: Symbolic) -> list[Symbolic]:
    _keep_off_the_batch(x, parameters["dimensions"])
    return [_moved(x, np.flip(x.addresses, tuple(parameters["dimensions"])))]


def _pad(space: AddressSpace, parameters: Parameters, x: Symbolic, filler: Symbolic) -> list[Symbolic]:
    addresses = x.addresses
    for axis, (low, high, between) in enumerate(parameters["padding_config"]):
        if (low, high, between) == (0, 0, 0):
            continue
        _keep_off_the_batch(x, [axis])
        along = np.moveaxis(addresses, axis, -1)
        places = low + np.arange(along.shape[-1]) * (between + 1)
        length = low + along.shape[-1] + max(along.shape[-1] - 1, 0) * between + high
        inside = (places >= 0) & (places < length)  # negative padding cuts elements off
        padded = np.full((*along.shape[:-1], length), filler.addresses)
        padded[..., places[inside]] = along[..., inside]
        addresses = np.moveaxis(padded, -1, axis)
    return [_moved(x, addresses)]


def _identity(space: AddressSpace, parameters: Parameters, *arrays: Symbolic) -> list[Symbolic]:
    return list(arrays)


# JAX has already taken `stop_gradient` into account when a step is lowered.
_IDENTITIES = ("copy", "name", "optimization_barrier", "stage", "stop_gradient")
_PLACEMENTS = ("pvary", "reshard", "sharding_constraint")

SHAPE_RULES: dict[str, Rule] = {
    "broadcast_in_dim": _broadcast,
    "concatenate": _concatenate,
    "dynamic_slice": _dynamic_slice,
    "dynamic_update_slice": _dynamic_update_slice,
    "pad": _pad,
    "reshape": _reshape,
    "rev": _reverse,
    "slice": _slice,
    "split": _split,
    "squeeze": _squeeze,
    "stack": _stack,
    "tile": _tile,
    "transpose": _transpose,
    "unstack": _unstack,
    **dict.fromkeys((*_IDENTITIES, *_PLACEMENTS), _identity),
}
