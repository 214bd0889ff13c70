"""Sequences whose y is a transcript: a sequence of labels with a length of its own, as CTC reads it.

The stored y has one step more than the longest transcript, and its mask is true for one step more than each has. An
empty transcript can thus be told from a slot without an example.
"""

import dataclasses
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING

import numpy as np
from jaxtyping import Bool, Int

from rnnjax._src.base.errors import ConfigError, DataError
from rnnjax._src.base.host_arrays import fingerprint
from rnnjax._src.data import splits
from rnnjax._src.data.batching.buckets import bucket_numbers, choose_buckets
from rnnjax._src.data.batching.examples import Examples, SequenceLayout
from rnnjax._src.data.labels import class_numbers, fit_classes, join_labels, read_labels
from rnnjax._src.data.preprocessing import as_weights
from rnnjax._src.data.readers.arrays import Sequences, sequences_of
from rnnjax._src.data.readers.python_arrays import as_array, as_numbers, as_padded
from rnnjax._src.data.schema import Label, Schema, TargetSpec
from rnnjax._src.data.sequences.checks import check_inputs
from rnnjax._src.data.sequences.encoding import encode_unlabelled, fit_inputs
from rnnjax._src.data.source import Dataset, FileSpec, Predictions, Query, prediction_frame, require_examples

if TYPE_CHECKING:
    import pandas as pd


def transcribed_of(arrays: Mapping[str, object], origin: str) -> Sequences:
    """Makes `Sequences` of named arrays whose y has lengths of its own. A text is the sequence of its characters."""
    data = sequences_of({role: array for role, array in arrays.items() if role != "y"}, origin)
    given = arrays.get("y")
    if given is None:
        return data
    if isinstance(given, list | tuple | np.ndarray) or hasattr(given, "to_list"):
        rows = list(given)  # type: ignore[call-overload]
        if rows and all(isinstance(row, str | bytes) for row in rows):
            given = [list(row.decode(errors="replace") if isinstance(row, bytes) else row) for row in rows]
    y, y_lengths = as_padded(given, f"{origin}: y")
    if arrays.get("y_lengths") is not None:
        y_lengths = as_array(arrays["y_lengths"], f"{origin}: y_lengths")
    return data._replace(y=y, y_lengths=y_lengths)


def _labels_of(data: Sequences, classes: list[Label] | None) -> tuple[np.ndarray, Bool[np.ndarray, "sequences most"]]:
    """Checks y, and returns it with the places that hold a label.

    Without `y_lengths`, a row ends at its first NaN, empty text or negative number.
    """
    origin = data.origin
    if data.y is None:
        raise DataError(f"{origin}: there are no labels. Add them as 'y', with their numbers as 'y_lengths'.")
    if data.y.ndim != 2 or len(data.y) != len(data.x):
        raise DataError(
            f"{origin}: y must be [{len(data.x)}, labels], a row for each sequence, but is {list(data.y.shape)}."
        )
    count, most = data.y.shape
    lengths = data.y_lengths
    inside = np.ones(data.y.shape, bool)
    if lengths is not None:
        if lengths.shape != (count,) or not np.isin(lengths, np.arange(most + 1)).all():
            raise DataError(
                f"{origin}: y_lengths must be {count} whole numbers from 0 to {most}, the second axis of y."
            )
        inside = np.arange(most) < lengths[:, None]

    y, present = read_labels(data.y, inside, classes, origin)
    if lengths is None:
        if y.dtype.kind in "fi":
            present &= y >= 0
        inside = np.arange(most) < present.sum(1, keepdims=True)
    if (present != inside).any():
        row, place = np.argwhere(present != inside)[0]
        raise DataError(f"{origin}: y[{row}, {place}] is missing, but a transcript can have no gap. Remove that row.")
    return y, present


def encode_transcribed(data: Sequences, schema: Schema, target_spec: TargetSpec) -> Examples:
    """Returns every sequence as an example with its labels."""
    data = check_inputs(data, target_spec)
    y, present = _labels_of(data, schema.classes)
    count, most = y.shape
    numbers = np.zeros((count, max(most, 1) + 1, 1), np.int32)
    numbers[:, :most, 0][present] = class_numbers(y[present], schema.classes or [], data.origin)
    mask = np.arange(numbers.shape[1]) <= present.sum(1, keepdims=True)

    examples = encode_unlabelled(data, schema)
    arrays = {**examples.arrays, "lengths": data.valid().sum(1, np.int32), "y": numbers, "mask": mask[..., None]}
    if data.weights is not None:
        weights = as_numbers(data.weights)
        if weights.shape != (count,) or weights.dtype.kind not in "fiub":
            raise DataError(f"{data.origin}: sample weights must be {count} numbers, but are {list(weights.shape)}.")
        arrays["weights"] = as_weights(weights, np.True_, data.origin)[:, None, None]
    return dataclasses.replace(examples, arrays=arrays)


def _fit_schema(data: Sequences, train: Int[np.ndarray, " rows"], target_spec: TargetSpec, scale: bool) -> Schema:
    checked = check_inputs(data, target_spec)
    y, present = _labels_of(checked, None)
    classes, counts = fit_classes(y[train][present[train]], data.origin)
    schema = fit_inputs(checked, train, target_spec)
    fields = {
        "input_scaler": schema.input_scaler if scale else schema.input_scaler.unscaled(),
        "flat_inputs": data.x.ndim == 2,
        "targets": ["y"],
        "classes": classes,
        "class_counts": counts,
        "documents": len(train),
    }
    return schema.model_copy(update=fields)


def _in_buckets(examples: Examples) -> Examples:
    """Sorts the examples into buckets by their frames and labels, unless one bucket would hold them all."""
    arrays = examples.arrays
    target_steps = np.maximum(arrays["mask"][examples.starts].sum((1, 2)), 2)
    steps = np.stack([arrays["lengths"][examples.starts], target_steps], axis=1)
    buckets = choose_buckets(steps)
    if len(buckets) == 1:
        return examples
    return dataclasses.replace(examples, layout=SequenceLayout(buckets=buckets), buckets=bucket_numbers(steps, buckets))


def prepare_transcribed(
    options: FileSpec, target_spec: TargetSpec, sources: Mapping[str, object], read: Callable[[object], Sequences]
) -> Dataset:
    """Reads and splits the sequences: in order, or with `split_by: series` at random."""
    if options.split_by == "class":
        raise ConfigError("data.split_by: 'class' needs one class label a sequence. Use 'series' or 'time'.")
    parts = {split: read(source) for split, source in sources.items()}
    count = len(check_inputs(parts["train"], target_spec).x)
    shares = options.shares(sources)
    split_by = "time" if options.split_by == "auto" else options.split_by
    assigned = splits.of_examples(split_by, shares, count, "sequences", options.seed, fold=options.validation_fold)
    train = np.flatnonzero(assigned == splits.TRAIN)
    schema = target_spec.trained or _fit_schema(parts["train"], train, target_spec, options.scales_inputs)

    examples = {split: encode_transcribed(part, schema, target_spec) for split, part in parts.items()}
    whole = examples["train"]
    for split in shares:
        examples[split] = dataclasses.replace(whole, starts=np.flatnonzero(assigned == splits.SPLITS.index(split)))
    require_examples(examples, f"There are {count:,} in all. Raise its share, or set it to 0.")
    examples["train"] = _in_buckets(examples["train"])
    content = [array for part in parts.values() for array in part.arrays()]
    return Dataset(schema=schema, splits=examples, fingerprint=fingerprint(content))


def transcript_query(data: Sequences, schema: Schema, target_spec: TargetSpec, names: list[str]) -> Query:
    """Returns the query for each sequence's list of labels, or with other `names` for each frame's probabilities."""
    examples = encode_unlabelled(check_inputs(data, target_spec), schema)

    def frames(predicted: Predictions) -> "pd.DataFrame":
        sequence, frame = np.nonzero(predicted.any(-1))
        return prediction_frame(predicted[sequence, frame], names, {"sequence": sequence, "frame": frame})

    if names != schema.targets:
        return Query(examples, as_array=lambda predicted: predicted, as_frame=frames)

    def texts(predicted: Predictions) -> list[str]:
        return [join_labels(labels, schema.classes or ()) for labels in predicted[:, 0, 0]]

    return Query(
        examples,
        as_array=lambda predicted: predicted[:, 0, 0].tolist(),
        as_frame=lambda predicted: prediction_frame(np.array(texts(predicted), object)[:, None], names, {}),
        as_text=lambda predicted: "".join(" ".join(text.splitlines()) + "\n" for text in texts(predicted)),
    )
