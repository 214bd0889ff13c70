"""Fits a schema on training sequences, and encodes any sequences by it.

All of it takes sequences that have passed `check_inputs`, and works a chunk of rows at a time, since they may be
mapped from a file that is larger than memory.
"""

import dataclasses
from collections.abc import Iterator

import numpy as np
from jaxtyping import Float, Int

from rnnjax._src.base.errors import DataError
from rnnjax._src.base.host_arrays import allocate, chunks, fill_from_past
from rnnjax._src.base.log import note
from rnnjax._src.data.batching.examples import Examples, SequenceLayout
from rnnjax._src.data.labels import IGNORED, class_numbers, fit_classes
from rnnjax._src.data.preprocessing import Standardiser, note_far_values
from rnnjax._src.data.readers.arrays import Sequences
from rnnjax._src.data.schema import Scaler, Schema, TargetLayout, TargetSpec
from rnnjax._src.data.sequences.checks import Targets, check_targets, check_weights

RowNumbers = Int[np.ndarray, " rows"]

_MOST_TOKEN_IDS = 2**28  # an embedding this large takes 1 GiB for each feature
_MOST_DEVIATIONS = 1e17  # the squares of larger z-scores overflow float32


def fit_inputs(data: Sequences, train: RowNumbers, target_spec: TargetSpec) -> Schema:
    """Returns a schema with the scaler or the vocabulary of x, fitted on the sequences in `train`, and no targets."""
    if target_spec.tokens:
        vocab = target_spec.vocab or _count_token_ids(data)
        return Schema(inputs=[], input_scaler=Scaler.identity(0), vocab=vocab, targets=[])
    features = data.x.shape[2]
    valid_steps = (data.x[rows][data.valid(rows)] for rows in _in_chunks(train, data))
    names = [f"x{feature}" for feature in range(features)]
    return Schema(inputs=names, input_scaler=Scaler.fit(valid_steps, features), targets=[])


def fit_schema(
    data: Sequences, train: RowNumbers, target_spec: TargetSpec, *, scale_inputs: bool, scale_targets: bool
) -> Schema:
    """Fits the scalers and the classes on the sequences whose numbers are in `train`."""
    y = check_targets(data, target_spec)
    if not y.present[train].any():
        raise DataError(f"{data.origin}: the training split has no target. Check y and data.split.")

    schema = fit_inputs(data, train, target_spec)
    input_moments = schema.input_scaler

    assert data.y is not None
    targets = y.values.shape[2]
    leading_axes = 2 if target_spec.per_step else 1
    fields = {
        "input_scaler": input_moments if scale_inputs else input_moments.unscaled(),
        "targets": ["y"] if targets == 1 else [f"y{target}" for target in range(targets)],
        "target_shape": list(data.y.shape[leading_axes:]),
    }
    schema = schema.model_copy(update=fields)
    if target_spec.layout is TargetLayout.LABELS:
        classes, counts = fit_classes(y.values[train][y.present[train]], data.origin)
        return schema.model_copy(update={"classes": classes, "class_counts": counts})

    with_gaps = (np.where(y.present[rows], y.values[rows], np.nan) for rows in _in_chunks(train, data))
    target_moments = Scaler.fit((chunk.reshape(-1, targets) for chunk in with_gaps), targets)
    target_scaler = target_moments if scale_targets and not target_spec.binary else Scaler.identity(targets)
    schema = schema.model_copy(update={"target_scaler": target_scaler, "target_moments": target_moments})
    if target_spec.layout is not TargetLayout.FUTURE:
        return schema

    schema = schema.model_copy(update={"horizon": y.values.shape[1]})
    if _continues_inputs(input_moments, target_moments, data.origin):
        shared = input_moments if scale_targets else input_moments.unscaled()
        return schema.model_copy(
            update={"input_scaler": shared, "target_scaler": shared, "target_inputs": list(range(targets))}
        )
    return schema


def _count_token_ids(data: Sequences) -> int:
    """Returns the largest id outside the padding, plus one."""
    every_row = _in_chunks(np.arange(len(data.x)), data)
    largest = max(int(data.x[rows].max(where=data.valid(rows), initial=0)) for rows in every_row)
    if largest >= _MOST_TOKEN_IDS:
        raise DataError(
            f"{data.origin}: x has the token id {largest:,}, and an embedding has a row for every id below it. "
            "Number the tokens from 0, as numpy.unique(x, return_inverse=True) does. If it is padding, give lengths."
        )
    return largest + 1


def _in_chunks(rows: RowNumbers, data: Sequences) -> Iterator[RowNumbers]:
    return (rows[chunk] for chunk in chunks(len(rows), data.x[0].size))


def _continues_inputs(inputs: Scaler, targets: Scaler, origin: str) -> bool:
    """Guesses whether a forecast's y is the future of x: it must have as many columns, of a like level and spread."""
    if len(targets.mean) != len(inputs.mean):
        return False
    level_in_deviations = np.abs(inputs.scale(np.array(targets.mean)))
    spread_ratio = np.array(targets.std) / inputs.std
    if (level_in_deviations < 1).all() and (spread_ratio > 1 / 3).all() and (spread_ratio < 3).all():
        return True
    note(f"{origin}: y has another level or spread than x, so it is not taken to continue x.")
    return False


def encode_unlabelled(data: Sequences, schema: Schema) -> Examples:
    """Returns every sequence as an example without targets."""
    arrays = {"x": _encode_tokens(data, schema.vocab) if schema.vocab else _encode_numbers(data, schema)}
    if data.lengths is not None and (data.lengths < data.x.shape[1]).any():
        arrays["lengths"] = data.lengths
    layout = SequenceLayout(continues_inputs=schema.target_inputs is not None)
    return Examples(layout=layout, arrays=arrays, starts=np.arange(len(data.x)))


def encode_labelled(data: Sequences, schema: Schema, target_spec: TargetSpec) -> Examples:
    """Returns the sequences that have a target to score as examples. The arrays keep the rows of the others."""
    examples = encode_unlabelled(data, schema)
    y = check_targets(data, target_spec, schema.classes)
    encoded = _encode_targets(y, schema, data.origin)
    _note_missing_targets(data, y, schema, target_spec)

    scored = y.present[:, target_spec.warmup :].any((1, 2))
    arrays = {**examples.arrays, "y": encoded, "mask": y.present}
    if data.weights is not None:
        arrays["weights"] = check_weights(data, y)
    return dataclasses.replace(examples, arrays=arrays, starts=np.flatnonzero(scored))


def _note_missing_targets(data: Sequences, y: Targets, schema: Schema, target_spec: TargetSpec) -> None:
    expected = y.values.size
    if target_spec.per_step:  # padding is not missing
        expected = int(data.valid().sum()) * y.values.shape[2]
    missing = expected - int(y.present.sum())
    if missing and not target_spec.has_unscored_steps:
        ignored = schema.classes and (y.values[~y.present] == IGNORED).any()
        what = f"labels that are {IGNORED} or missing" if ignored else "missing values"
        note(f"{data.origin}: {missing:,} {what} in y are left out of the loss and the metrics.")


def _encode_tokens(data: Sequences, vocab: int) -> Int[np.ndarray, "sequences time"]:
    encoded = allocate(data.x.shape, np.int32)
    for rows in chunks(len(data.x), data.x[0].size):
        ids = np.where(data.valid(rows), data.x[rows], 0)
        outside = (ids < 0) | (ids >= vocab)
        if outside.any():
            row, step = np.argwhere(outside)[0]
            raise DataError(
                f"{data.origin}: x[{rows.start + row}, {step}] is {ids[row, step]}, outside the ids 0 to "
                f"{vocab - 1}. If it is padding, give lengths. Otherwise train with a larger vocab on the embedding."
            )
        encoded[rows] = ids
    return encoded


def _encode_numbers(data: Sequences, schema: Schema) -> Float[np.ndarray, "sequences time features"]:
    """Scales x, sets its padding to zero, and fills each gap from the step before."""
    x = data.x
    if x.shape[2] != len(schema.inputs):
        raise DataError(
            f"{data.origin}: x must be [N, time, {len(schema.inputs)}] as in training, but is {list(x.shape)}."
        )
    encoded = allocate(x.shape, np.float32)
    standardiser = Standardiser(schema.inputs, schema.input_scaler)
    gaps = 0
    for rows in chunks(len(x), x[0].size):
        valid = data.valid(rows)
        scaled = np.zeros(x[rows].shape, np.float32)
        scaled[valid] = standardiser(x[rows][valid])
        known = np.isfinite(scaled)
        if not known.all():
            gaps += int((~known).sum())
            scaled = fill_from_past(np.where(known, scaled, 0), known, axis=1)
        encoded[rows] = scaled
    note_far_values(data.origin, standardiser.far)
    if gaps:
        note(f"{data.origin}: {gaps:,} missing values in x are filled from the step before.")
    return encoded


def _encode_targets(y: Targets, schema: Schema, origin: str) -> Float[np.ndarray, "sequences steps targets"]:
    """Returns z-scores or class numbers, with zero where a target is absent."""
    count, steps, targets = y.values.shape
    if targets != len(schema.targets) or schema.horizon not in (None, steps):
        raise DataError(f"{origin}: each y must be {schema.target_shape} as in training, but is {[steps, targets]}.")
    encoded = allocate(y.values.shape, np.float32)
    if schema.target_scaler is not None:
        for rows in chunks(count, steps * targets):
            encoded[rows] = np.where(y.present[rows], schema.target_scaler.scale(y.values[rows]), 0)
            far = np.argwhere(np.abs(encoded[rows]) > _MOST_DEVIATIONS)
            if len(far):
                raise DataError(
                    f"{origin}: y[{rows.start + far[0, 0]}] holds {y.values[rows][tuple(far[0])]:g}, which is too far "
                    "from the training targets to be scored. If it marks a gap, write NaN in its place."
                )
    elif schema.classes is not None:
        encoded[:] = 0
        encoded[y.present] = class_numbers(y.values[y.present], schema.classes, origin)
    return encoded
