"""Turns the elements of a grain dataset or an iterator, each an example or a batch, into padded `Sequences`."""

import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal, TypeGuard

import numpy as np

from rnnjax._src.base.errors import DataError
from rnnjax._src.base.log import note_once
from rnnjax._src.data.readers.array_names import ARRAY_NAMES
from rnnjax._src.data.readers.arrays import Sequences, lists_examples, named_fields, sequences_of
from rnnjax._src.data.readers.files import is_path
from rnnjax._src.data.readers.python_arrays import common_type

ORIGIN = "the data"  # how messages name live data, which has no path
_MOST_INDEXED = 10**8  # a longer dataset is taken to be endless: repeat().batch(n) has a length, of 2**63 / n

Fields = dict[str, np.ndarray]  # "x", and perhaps "y" and "lengths"


def is_live(source: object) -> TypeGuard[Iterable[object]]:
    """Returns whether `source` yields examples or batches, as opposed to being a path or whole arrays."""
    if isinstance(source, list | tuple):
        return lists_examples(source)
    if is_path(source) or isinstance(source, Mapping) or hasattr(source, "__array__"):
        return False
    return isinstance(source, Iterable)


def is_from_grain(source: object, kind: Literal["MapDataset", "IterDataset"] = "MapDataset") -> TypeGuard[Any]:
    """Tells whether `source` is that kind of grain dataset. None can exist until grain is imported, which is slow."""
    return "grain" in sys.modules and isinstance(source, getattr(sys.modules["grain"], kind))


def is_indexed(source: object) -> bool:
    """Returns whether `source` is a `grain.MapDataset` that ends, and so can be read in any order."""
    return is_from_grain(source) and len(source) <= _MOST_INDEXED


def _fields_of(element: object) -> Fields:
    """Returns the arrays of an element by name. They are copies, since a producer may fill the same buffer again."""
    named = named_fields(element)
    if "x" not in named or np.isscalar(named["x"]):
        found = f"the keys {list(element)}" if isinstance(element, Mapping) else type(element).__name__
        raise DataError(
            f"{ORIGIN}: each element must be (x, y), or a dict of x, y and perhaps lengths, but got {found}."
        )
    data = sequences_of({role: named[role] for role in ARRAY_NAMES if role in named}, ORIGIN)
    fields = {"x": np.array(data.x)}
    if "y" in named:  # even if it is None, which is a missing label
        fields["y"] = np.array(data.y)
    if data.lengths is not None:
        fields["lengths"] = np.array(data.lengths)
    return fields


def without_empty(elements: Iterable[object]) -> Iterator[Fields]:
    """Yields the arrays of each element, but passes over one with nothing in it, as a filter may leave."""
    for fields in map(_fields_of, elements):
        if fields["x"].shape[:1] == (0,):
            note_once(f"{ORIGIN}: elements whose x is empty are left out.")
        else:
            yield fields


def looks_like_batch(fields: Fields) -> bool:
    """Guesses from its shapes whether an element is a batch, and not one example."""
    x = fields["x"]
    if x.ndim == 3 or ("lengths" in fields and fields["lengths"].size > 1):
        return True
    holds_token_rows = x.ndim == 2 and x.dtype.kind in "iu"
    return holds_token_rows and "y" in fields and fields["y"].shape[:1] == x.shape[:1]


def require_an_end(source: Iterable[object]) -> None:
    """Refuses a dataset that is known to be endless."""
    if is_from_grain(source) and not is_indexed(source):
        raise DataError(f"{ORIGIN}: a dataset to score or predict must end. Remove its repeat().")


def read_whole(source: Iterable[object], batched: bool | None) -> Sequences:
    """Reads live data to its end, for scoring or prediction."""
    require_an_end(source)
    elements = list(without_empty(source))
    if batched is None:
        batched = bool(elements) and looks_like_batch(elements[0])
    return join(elements, batched)


def join(
    elements: Sequence[Fields], batched: bool, steps: int | None = None, per_step: bool | None = None
) -> Sequences:
    """Pads elements to one length and concatenates them.

    Args:
        elements: examples, or batches if `batched`.
        steps: the length to pad to; by default that of the longest.
        per_step: whether y runs over time, and so is padded too. By default it does if its lengths differ.
    """
    batches = elements if batched else [{name: array[None] for name, array in each.items()} for each in elements]
    if not batches or any(batch["x"].ndim < 2 for batch in batches):
        raise DataError(f"{ORIGIN}: it gives no sequence. Each x must be [time, features], or a batch of such.")
    longest = max(batch["x"].shape[1] for batch in batches)
    if steps is None:
        steps = longest
    if longest > steps:
        raise DataError(
            f"{ORIGIN}: a sequence has {longest} steps, but there is room for {steps}. Raise data.max_length."
        )
    if per_step is None:
        per_step = len({batch["y"].shape[1:2] for batch in batches if "y" in batch}) > 1

    for batch in batches:
        if per_step and "y" in batch and batch["y"].shape[1:2] < (_lengths_of(batch).max(),):
            raise DataError(f"{ORIGIN}: a y has fewer steps than its x. Give each step a target, or NaN for none.")

    try:
        x = np.concatenate([_pad_time(batch["x"], steps) for batch in batches])
        lengths = np.concatenate([_lengths_of(batch) for batch in batches])
        y = None
        if "y" in batches[0]:
            targets = [batch["y"] for batch in batches]
            if per_step:
                targets = [_pad_time(array, steps) for array in targets]
            y = np.concatenate(targets, dtype=common_type(targets))
    except (ValueError, KeyError) as error:
        raise DataError(f"{ORIGIN}: its elements may differ only in their number of steps: {error}.") from None
    return Sequences(origin=ORIGIN, x=x, y=y, lengths=lengths)


def _lengths_of(batch: Fields) -> np.ndarray:
    if "lengths" in batch:
        return batch["lengths"]
    count, time = batch["x"].shape[:2]
    return np.full(count, time)


def _pad_time(array: np.ndarray, steps: int) -> np.ndarray:
    if array.ndim < 2 or array.shape[1] >= steps:
        return array
    widths = [(0, 0) for _ in array.shape]
    widths[1] = (0, steps - array.shape[1])
    return np.pad(array, widths)
