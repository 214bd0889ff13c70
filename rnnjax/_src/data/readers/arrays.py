"""Reads x, y and lengths from a file of arrays, from a folder of .npy files, or from Python."""

import dataclasses
import functools
import os
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, TypeGuard

import numpy as np
from jaxtyping import Bool

from rnnjax._src.base.errors import DataError, suggest
from rnnjax._src.base.log import note
from rnnjax._src.data.readers.array_files import COLUMN_MAJOR_SUFFIXES, Loaders, opened_arrays
from rnnjax._src.data.readers.array_names import ARRAY_NAMES, choose_arrays, parse_name, splits_among
from rnnjax._src.data.readers.files import existing, has_suffix, is_path
from rnnjax._src.data.readers.python_arrays import as_array, as_padded


class Sequences(NamedTuple):
    """Holds padded sequences as they were read, neither checked nor scaled.

    Attributes:
        origin: how messages name the data, such as by its path.
        x: the inputs, [sequences, time, features] or [sequences, time].
        y: the targets, with one entry for each sequence.
        lengths: the steps of each sequence before its padding; None if none has any.
        ragged_y: whether y came as sequences of unequal lengths, and so has a target for each step.
        label_texts: y as a text file wrote it, where "01" is not "1".
        weights: the weight in the loss of each sequence, or of each of its steps.
        y_lengths: the labels in each row of y, where that has a length of its own.
    """

    origin: str
    x: np.ndarray
    y: np.ndarray | None = None
    lengths: np.ndarray | None = None
    ragged_y: bool = False
    label_texts: np.ndarray | None = None
    weights: np.ndarray | None = None
    y_lengths: np.ndarray | None = None

    def valid(self, rows: slice | np.ndarray = slice(None)) -> Bool[np.ndarray, "rows time"]:
        """Returns which steps of these sequences are not padding."""
        count, time = self.x.shape[:2]
        lengths = np.full(count, time) if self.lengths is None else self.lengths
        return np.arange(time) < lengths[rows, None]

    def arrays(self) -> list[np.ndarray]:
        """Returns the arrays that are there."""
        return [array for array in (self.x, self.y, self.lengths, self.weights, self.y_lengths) if array is not None]


Converter = Callable[[Mapping[str, object], str], Sequences]  # from the arrays by role, and their origin


@dataclasses.dataclass(frozen=True)
class StoredSplit:
    """Stands for the arrays of one split, such as `x_test` and `y_test`, in a file or a dict that may hold several."""

    source: object
    split: str


def stored_splits(source: object) -> list[str]:
    """Returns the splits that a file, a folder or a dict has arrays for."""
    if not is_path(source):
        return splits_among(list(map(str, source))) if isinstance(source, Mapping) else []
    with opened_arrays(existing(source)) as loaders:
        return splits_among(loaders)


def read_arrays(source: object, names: Mapping[str, str] | None = None, convert: Converter | None = None) -> Sequences:
    """Reads a path, a dict, (x, y), (x, y, lengths), a map-style dataset, or else x alone.

    `names` says what x, y and weights are called in a file or a dict. Files of the .npy format are mapped.
    `convert` takes the place of `sequences_of`.
    """
    convert = convert or sequences_of
    split = "test"  # what to score or predict, if there are several
    if isinstance(source, StoredSplit):
        split = source.split
        source = source.source
    if is_path(source):
        origin = os.fspath(source)
        with opened_arrays(existing(source)) as loaders:
            data = convert(_load(loaders, split, names or {}, origin), origin)
        return _sequences_first(data) if has_suffix(source, *COLUMN_MAJOR_SUFFIXES) else data

    if _is_map_style(source) or lists_examples(source):
        examples = [named_fields(source[index]) for index in range(len(source))]
        source = {name: [example.get(name) for example in examples] for name in next(iter(examples), ["x"])}
    named = named_fields(source)
    loaders = {str(name): functools.partial(named.get, name) for name in named}
    return convert(_load(loaders, split, names or {}, "data"), "data")


def named_fields(source: object) -> Mapping[str, object]:
    """Returns a dict as it is, and names the parts of (x,), (x, y) or (x, y, lengths). Anything else is x."""
    if isinstance(source, Mapping):
        return source
    if isinstance(source, tuple | list) and 0 < len(source) <= len(ARRAY_NAMES) and not np.isscalar(source[0]):
        return dict(zip(ARRAY_NAMES, source, strict=False))
    return {"x": source}


def lists_examples(source: object) -> TypeGuard[Sequence[object]]:
    """Returns whether `source` is a list of dicts or of (x, y). A tuple of plain numbers is a row of x."""
    first = source[0] if isinstance(source, list | tuple) and source else None
    if isinstance(first, tuple) and len(first) in (2, 3):
        return not np.isscalar(first[0])
    return isinstance(first, Mapping)


def as_inputs(source: object, features: int) -> object:
    """Marks a list of sequences to predict for as x, since one of two or three could be taken for (x, y)."""
    if isinstance(source, tuple | list) and source and not lists_examples(source):
        first, lengths = as_padded(source[0], "data[0]")
        if lengths is None and (first.ndim < 2 or first.shape[1:] == (features,)):
            return {"x": source}
    return source


def sequences_of(arrays: Mapping[str, object], origin: str) -> Sequences:
    """Converts x, y and lengths to NumPy arrays, and pads sequences of unequal lengths."""
    x, lengths = as_padded(arrays["x"], f"{origin}: x")
    if arrays.get("lengths") is not None:
        given = as_array(arrays["lengths"], f"{origin}: lengths")
        if lengths is not None and (given.shape != lengths.shape or (given > lengths).any()):
            raise DataError(f"{origin}: lengths does not fit the sequences in x, which have their own. Leave it out.")
        lengths = given
    weights = None
    if arrays.get("weights") is not None:
        weights, _ = as_padded(arrays["weights"], f"{origin}: the sample weights")
    if arrays.get("y") is None:
        return Sequences(origin=origin, x=x, lengths=lengths, weights=weights)

    y, y_lengths = as_padded(arrays["y"], f"{origin}: y")
    if y_lengths is not None and x.ndim > 1 and len(y) == len(x):
        steps = np.full(len(x), x.shape[1]) if lengths is None else lengths
        if not np.array_equal(y_lengths, steps):
            row = np.argmax(y_lengths != steps)
            raise DataError(
                f"{origin}: y[{row}] has {y_lengths[row]} steps, but x[{row}] has {steps[row]}. Match them."
            )
    return Sequences(origin=origin, x=x, y=y, lengths=lengths, ragged_y=y_lengths is not None, weights=weights)


def _is_map_style(source: object) -> TypeGuard[Sequence[object]]:
    has_items = hasattr(source, "__getitem__") and hasattr(source, "__len__")
    return has_items and not hasattr(source, "__iter__") and not hasattr(source, "__array__")


def _load(loaders: Loaders, split: str, names: Mapping[str, str], origin: str) -> dict[str, object]:
    """Loads x, y and lengths, of `split` or else of the last split if there are any, and says what it took."""
    splits = splits_among(loaders)
    if splits and split not in splits:
        split = splits[-1]
    chosen = choose_arrays(loaders, split if splits else None, names, origin)
    guessed = [f"{name!r} as {role}" for role, name in chosen.items() if name != names.get(role, role)]
    if guessed:
        note(f"{origin}: it is read with {' and '.join(guessed)}.")
    other_splits = set(splits) - {split}
    unused = [name for name in loaders if name not in chosen.values() and parse_name(name)[0] not in other_splits]
    if unused:
        hint = suggest(unused[0], ARRAY_NAMES)
        if "weight" in unused[0].lower():
            hint = f"To weigh the loss by it, set data.sample_weight: {unused[0]}."
        note(f"{origin}: the arrays {unused[:10]} are not used. {hint}")
    return {role: loaders[name]() for role, name in chosen.items()}


def _sequences_first(data: Sequences) -> Sequences:
    """Turns the arrays of MATLAB or Julia, whose sequences may be on the first axis or the last, as y shows."""
    x, y = data.x, data.y
    if y is not None and y.ndim == 2 and 1 in y.shape and len(x) > 1:
        y = y.ravel()
    if y is not None and y.ndim and x.ndim > 1 and len(y) != len(x):
        if len(x) != y.shape[-1] and x.shape[-1] in (len(y), y.shape[-1]):
            x = x.T
        if len(y) != len(x):
            y = y.T
    note(f"{data.origin}: x is read as {list(x.shape)}, with the axes sequences, time and features.")
    return data._replace(
        x=x,
        y=y,
        lengths=None if data.lengths is None else data.lengths.ravel(),
        weights=None if data.weights is None else _weights_by_sequence(data.weights, len(x)),
        y_lengths=None if data.y_lengths is None else data.y_lengths.ravel(),
    )


def _weights_by_sequence(weights: np.ndarray, count: int) -> np.ndarray:
    """Gives the weights of `count` sequences one axis if they are a row or a column, and else puts sequences first."""
    if weights.shape in ((1, count), (count, 1)):
        return weights.ravel()
    return weights if weights.shape[:1] == (count,) else weights.T
