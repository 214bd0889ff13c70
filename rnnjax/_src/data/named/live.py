"""Reads the dicts that a grain dataset or an iterator gives, each an example or a batch, as training goes."""

import functools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np

from rnnjax._src.base.errors import DataError
from rnnjax._src.base.log import note
from rnnjax._src.data.batching.examples import Examples
from rnnjax._src.data.live.access import ElementReader, LiveOptions, encoded_batches, open_access
from rnnjax._src.data.live.elements import ORIGIN, is_from_grain, require_an_end
from rnnjax._src.data.named.examples import all_examples, digest_of, held_out_examples, row_count, schema_of
from rnnjax._src.data.named.reading import NamedArrays, as_named, require_equal_rows, shapes_of
from rnnjax._src.data.schema import Schema
from rnnjax._src.data.source import Dataset, Live

if TYPE_CHECKING:
    import grain


def prepare_live(options: LiveOptions, sources: Mapping[str, object], held_out: dict[str, NamedArrays]) -> Dataset:
    """Reads a sample of the training source, and leaves the rest unread. `held_out` has the splits passed apart."""
    reader = ElementReader(fields=_arrays_of, is_batch=functools.partial(_is_batch, sources["train"]))
    access = open_access(options, sources, reader)
    sample = _joined(access.sample, access.batched)
    schema = schema_of(sample)

    for split, elements in access.held_out():
        held_out[split] = _joined(elements, access.batched)
    examples = {split: held_out_examples(arrays, schema, f"the {split} data") for split, arrays in held_out.items()}
    examples["train"] = all_examples(sample)
    digest = digest_of({"train": sample, "epoch": {"elements": np.array([access.epoch_elements or 0])}, **held_out})
    batch = max(map(row_count, access.sample)) if access.batched else None

    def encode(group: list[NamedArrays]) -> Examples:
        return all_examples(_like(sample, _joined(group, access.batched)))

    def dataset(schema: Schema, sequel: bool = False) -> Dataset:
        """Returns the dataset. A `sequel` begins at the step where training goes on, and not at step 0."""
        batches = functools.partial(encoded_batches, access, encode, examples["train"].first(0), sequel=sequel)
        continuing = functools.partial(dataset, sequel=True) if access.single_pass else None
        live = Live(batches=batches, batch=batch, elements=access.epoch_elements, continuing=continuing)
        return Dataset(schema=schema, splits=examples, fingerprint=digest, live=live)

    return dataset(schema)


def read_whole(source: Iterable[object], batched: bool | None) -> NamedArrays:
    """Reads live data to its end, for scoring."""
    require_an_end(source)
    elements = list(_arrays_of(source))
    if batched is None:
        batched = bool(elements) and _is_batch(source, elements[0])
    return _joined(elements, batched)


def _arrays_of(elements: Iterable[object]) -> Iterator[NamedArrays]:
    """Yields copies of each element's arrays, since a producer may fill the same buffer again."""
    for element in elements:
        yield {name: np.array(array) for name, array in as_named(element, ORIGIN).items()}


def _is_batch(source: object, first: NamedArrays) -> bool:
    """Guesses whether an element is a batch: by its shapes if they tell, and else by what gives it."""
    first_axes = {array.shape[:1] for array in first.values()}
    if len(first_axes) > 1 or () in first_axes:
        return False
    is_batch = _has_batching(source) if is_from_grain(source) or is_from_grain(source, "IterDataset") else True
    guess, otherwise = ("a batch", "false") if is_batch else ("one example", "true")
    note(f"{ORIGIN}: an element like {shapes_of(first)} is taken for {guess}. If not, set data.batched: {otherwise}.")
    return is_batch


def _has_batching(dataset: "grain.MapDataset | grain.IterDataset") -> bool:
    """Returns whether a step of the pipeline batches. grain's classes for that are private, so names must tell."""
    return "Batch" in type(dataset).__name__ or any(map(_has_batching, dataset.parents))


def _joined(elements: Sequence[NamedArrays], batched: bool) -> NamedArrays:
    """Concatenates batches, or stacks examples."""
    if not elements:
        raise DataError(f"{ORIGIN}: it gives no example at all. If it is an iterator that is used up, pass a new one.")
    batches = elements if batched else [{name: array[None] for name, array in each.items()} for each in elements]
    for batch in batches:
        require_equal_rows(batch, ORIGIN)
    alike = [_like(batches[0], batch) for batch in batches]
    return {name: np.concatenate([batch[name] for batch in alike]) for name in batches[0]}


def _example_shapes(batch: NamedArrays) -> dict[str, list[int]]:
    return {name: list(array.shape[1:]) for name, array in batch.items()}


def _like(first: NamedArrays, batch: NamedArrays) -> NamedArrays:
    """Returns a batch in the types of the first, whose names and shapes it must have: one program reads them all."""
    wanted = _example_shapes(first)
    found = _example_shapes(batch)
    if found != wanted:
        raise DataError(
            f"{ORIGIN}: examples shaped {found} follow ones shaped {wanted}. Pad them to one length, and pass their "
            "lengths as another array. If an element is one example and not a batch, set data.batched: false."
        )
    for name, array in batch.items():
        if not np.can_cast(array.dtype, first[name].dtype, "same_kind"):
            raise DataError(f"{ORIGIN}: {name!r} was {first[name].dtype} at first, and is now {array.dtype}. Keep one.")
    return {name: array.astype(first[name].dtype, copy=False) for name, array in batch.items()}
