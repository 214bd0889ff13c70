"""Guesses the task for whole sequences, and recognises the files that hold a series on each row."""

import re
from typing import cast

import numpy as np

from rnnjax._src.base.errors import DataError
from rnnjax._src.base.log import held_notes
from rnnjax._src.base.text_files import read_text
from rnnjax._src.cli.init.draft import Draft
from rnnjax._src.config.root import read_config
from rnnjax._src.data.arrays import ArraysSpec
from rnnjax._src.data.readers.arff import read_arff
from rnnjax._src.data.readers.arrays import Sequences
from rnnjax._src.data.readers.columns import Table
from rnnjax._src.data.readers.files import existing
from rnnjax._src.data.readers.wide import id_column, looks_wide, step_columns
from rnnjax._src.data.schema import TargetLayout
from rnnjax._src.data.sequences.spec import SequenceSpec
from rnnjax._src.data.table.times import find_time_columns

_MOST_CLASSES = 100


def guess_sequences(draft: Draft, file: str) -> None:
    """Guesses the task from the shape and the values of y. Images have only one task."""
    with held_notes():  # preparing the data says them
        spec = read_config({"data": dict(draft.document["data"])}, (), None).data
        if not isinstance(spec, SequenceSpec):
            return
        source = spec.sources(None)["train"]
        if isinstance(spec, ArraysSpec) and _has_transcripts(draft, spec, source):
            draft.guess("task.type", "ctc", "y holds sequences of labels with lengths of their own")
            return
        data = spec.read(source)
    if data.x.ndim < 2:
        return
    if data.y is None and spec.type == "arrays" and draft.value("data.y") is None and not file.endswith(".npy"):
        draft.guess("data.next_step", True, "there is no y, so the model predicts each step from those before it")
        draft.guess("task.per_step", True)
        if data.x.ndim == 3 and _are_many_labels(data.x):
            draft.guess("task.type", "classification")
            draft.guess("task.multi_label", True, "x holds only 0s and 1s")
        draft.guess("task.type", "regression")
    if data.y is None:
        return

    per_step = data.y.shape[:2] == data.x.shape[:2]
    has_label_axis = data.y.ndim == (3 if per_step else 2)
    if draft.target_layout in (None, TargetLayout.LABELS) and has_label_axis and _are_many_labels(data.y):
        draft.guess("task.type", "classification")
        draft.guess("task.multi_label", True, "y holds a 0 or a 1 for each of several labels")
        if per_step:
            draft.guess("task.per_step", True, "y has as many steps as x")
    if draft.value("task.type") is None:
        task = "classification" if _are_labels(data, per_step) else "regression"
        draft.guess("task.type", task, "from the values of y")
        if per_step:
            draft.guess("task.per_step", True, "y has as many steps as x")


def _has_transcripts(draft: Draft, spec: ArraysSpec, source: object) -> bool:
    """Says whether the task is CTC, or else none is chosen and y has other lengths than x."""
    if draft.target_layout is not None:
        return draft.target_layout is TargetLayout.TRANSCRIPT
    data = spec.read_transcribed(source)
    if data.y is None or data.x.ndim < 2:
        return False
    if data.y_lengths is None:
        return data.y.shape[:2] != data.x.shape[:2] and _are_padded_labels(data.y)
    most_classes = min(_MOST_CLASSES, len(data.y) / 4)
    has_names_of_classes = data.y.dtype.kind == "U" and len(np.unique(data.y, axis=0)) <= most_classes
    return not has_names_of_classes and not np.array_equal(data.y_lengths, data.valid().sum(1))


def _are_padded_labels(y: np.ndarray) -> bool:
    """Says whether y has rows of whole numbers or texts, some of which end in a run of -1, -100 or empty texts."""
    if y.ndim != 2 or y.dtype.kind not in "iU":
        return False
    is_padding = y == "" if y.dtype.kind == "U" else y < 0
    is_marked = y.dtype.kind == "U" or np.isin(y[is_padding], (-1, -100)).all()
    return bool(is_marked and is_padding.any() and (is_padding[:, 1:] >= is_padding[:, :-1]).all())


def _are_many_labels(values: np.ndarray) -> bool:
    """Says whether the last axis holds several 0s and 1s, of which more than one is 1 somewhere."""
    if values.dtype.kind not in "fiub" or values.shape[-1] < 2:
        return False
    return bool(np.isin(values[np.isfinite(values)], (0, 1)).all() and (np.nansum(values, axis=-1) > 1).any())


def _are_labels(data: Sequences, per_step: bool) -> bool:
    """Says whether each target is one boolean, text or whole number, of which there are few."""
    y = cast(np.ndarray, data.y)
    if y.size != np.prod(y.shape[: 2 if per_step else 1]):
        return False
    if y.dtype.kind not in "fiu":
        return True
    values = y[data.valid()] if per_step and data.lengths is not None and data.lengths.shape == y.shape[:1] else y
    distinct = np.unique(values[np.isfinite(values)])
    if y.dtype.kind != "f":
        return len(distinct) <= _MOST_CLASSES or data.label_texts is not None
    # MATLAB keeps labels as floats, and so does any array with a gap.
    return bool((distinct % 1 == 0).all()) and len(distinct) <= min(_MOST_CLASSES, values.size / 4)


def is_arff_of_sequences(file: str) -> bool:
    """Says whether an ARFF file is like those of the UEA and UCR archives: numbered steps or channels, then a label."""
    frame = read_arff(existing(file)).iloc[:, :-1]
    patterns = {re.sub(r"\d+", "#", name) for name in frame}
    return len(patterns) == 1 and (frame.shape[1] > 1 or frame.dtypes.iloc[0] == np.dtype(object))


def guess_tsf(draft: Draft, file: str) -> None:
    """Describes the long table that a .tsf file is read as, with the horizon that it names."""
    draft.guess("data.type", "table")
    draft.guess("data.series", "series_name")
    draft.guess("data.time", "time")
    draft.guess("task.type", "forecast", "a .tsf file holds series to forecast")
    horizon = re.search(r"^@horizon\s+(\d{1,6})\s*$", read_text(existing(file), DataError), re.MULTILINE)
    if horizon and draft.target_layout is TargetLayout.FUTURE:
        draft.guess("task.horizon", int(horizon[1]), "the file names it")


def guess_wide(draft: Draft, table: Table, targets: list[str]) -> bool:
    """Sets `data.wide` if the table has a series on each row and no other column is the target, and says if so."""
    if draft.value("data.wide") is not None or draft.value("data.time") is not None:
        return False
    steps = step_columns(table)
    if any(name in table.frame and name not in steps for name in targets) or not looks_wide(table):
        return False
    if find_time_columns(table, steps):
        return False
    draft.guess("data.wide", True, f"each row is a series, with its steps in the columns {steps[0]} to {steps[-1]}")
    draft.guess("data.series", id_column(table, steps) or "series")
    draft.guess("task.type", "forecast", "the rows are series, so each is continued")
    return True
