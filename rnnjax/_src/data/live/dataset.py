"""Fits a schema on a sample of live data, and encodes the rest by it, batch by batch, as training asks."""

import dataclasses
import functools
from collections.abc import Mapping

import numpy as np

from rnnjax._src.base.errors import DataError
from rnnjax._src.base.host_arrays import fingerprint
from rnnjax._src.base.log import held_notes, note_once
from rnnjax._src.data.batching.examples import Examples
from rnnjax._src.data.labels import UNSEEN
from rnnjax._src.data.live.access import ElementReader, LiveOptions, encoded_batches, open_access
from rnnjax._src.data.live.elements import ORIGIN, Fields, join, looks_like_batch, without_empty
from rnnjax._src.data.readers.arrays import Sequences
from rnnjax._src.data.schema import Schema, TargetSpec
from rnnjax._src.data.sequences.checks import check_inputs
from rnnjax._src.data.sequences.encoding import encode_labelled, fit_schema
from rnnjax._src.data.source import Dataset, Live, require_examples


def prepare_live(options: LiveOptions, target_spec: TargetSpec, sources: Mapping[str, object]) -> Dataset:
    """Reads a sample of the training source and all the held-out data, and leaves the rest unread."""
    access = open_access(options, sources, ElementReader(fields=without_empty, is_batch=looks_like_batch))
    as_read = join(access.sample, access.batched, options.max_length, target_spec.per_step)
    sample = check_inputs(as_read, target_spec)

    held_out = {split: options.read(source) for split, source in sources.items() if split != "train"}
    for split, elements in access.held_out():
        held_out[split] = join(elements, access.batched, per_step=target_spec.per_step)

    content = [array for part in (sample, *held_out.values()) for array in part.arrays()]
    digest = fingerprint([np.array([access.epoch_elements or 0]), *content])
    steps = sample.x.shape[1]  # to which every training batch is padded
    batch = max(len(element["x"]) for element in access.sample) if access.batched else None

    def dataset(schema: Schema, sequel: bool = False) -> Dataset:
        """Encodes the data by `schema`. A `sequel` begins at the step where training goes on, and not at step 0."""
        examples = {
            split: encode_labelled(check_inputs(part, target_spec), schema, target_spec)
            for split, part in held_out.items()
        }
        examples["train"] = _encode(as_read, schema, target_spec)
        require_examples(examples, "Check y.")

        def encode(group: list[Fields]) -> Examples:
            return _encode(join(group, access.batched, steps, target_spec.per_step), schema, target_spec)

        batches = functools.partial(encoded_batches, access, encode, examples["train"].first(0), sequel=sequel)
        continuing = functools.partial(dataset, sequel=True) if access.single_pass else None
        live = Live(batches=batches, batch=batch, elements=access.epoch_elements, continuing=continuing)
        return Dataset(schema=schema, splits=examples, fingerprint=digest, live=live)

    schema = fit_schema(
        sample,
        np.arange(len(sample.x)),
        target_spec,
        scale_inputs=options.scales_inputs,
        scale_targets=options.scales_targets,
    )
    return dataset(schema.model_copy(update={"flat_inputs": as_read.x.ndim == 2}))


def _encode(joined: Sequences, schema: Schema, target_spec: TargetSpec) -> Examples:
    """Encodes training sequences, always with their lengths, so that every batch has the same arrays."""
    data = check_inputs(joined, target_spec)
    with held_notes() as notes:  # or they would be said for every batch
        examples = encode_labelled(data, schema, target_spec)
    if schema.classes and (examples.arrays["y"] == UNSEEN).any():
        raise DataError(
            f"{ORIGIN}: a label is not among {schema.classes[:20]}, the classes of the first examples. "
            "Shuffle the source, or raise data.sample."
        )
    if any("missing" in message for message in notes):
        note_once(f"{ORIGIN}: gaps in x are filled from the step before; gaps in y and labels of -100 are not scored.")
    assert data.lengths is not None
    return dataclasses.replace(examples, arrays={**examples.arrays, "lengths": data.lengths})
