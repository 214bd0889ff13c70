"""Turns class labels into class numbers. Only training labels make the classes."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Bool, Int, Shaped

from rnnjax._src.base.errors import DataError
from rnnjax._src.base.log import note
from rnnjax._src.data.readers.python_arrays import as_numbers, gaps_in
from rnnjax._src.data.schema import Label

UNSEEN = -1  # the number of a class that training did not have
IGNORED = -100  # PyTorch's label for a place that is not scored


def read_labels(
    y: np.ndarray, valid: Bool[np.ndarray, "..."], classes: list[Label] | None, origin: str
) -> tuple[np.ndarray, Bool[np.ndarray, "..."]]:
    """Returns an array of labels as numbers or text, and which of the `valid` places have one.

    None, NaN, empty text and IGNORED mark a missing label, unless they are among the `classes` of training.
    """
    # In an array of strings, NumPy writes a NaN as text. An array of objects can tell the two apart.
    blanks = ["", "nan", "<NA>"] if y.dtype.kind in "US" else [""]
    if y.dtype == object and gaps_in(y).any():
        y = as_numbers(y)
    if y.dtype == object:
        y = np.where(gaps_in(y), "", y)
    if y.dtype.kind in "OS":
        texts = [
            label.decode(errors="backslashreplace") if isinstance(label, bytes) else str(label) for label in y.flat
        ]
        y = np.reshape(texts, y.shape)
    if y.dtype.kind == "U":
        return y, valid & ~np.isin(y, [blank for blank in blanks if blank not in (classes or ())])
    if y.dtype.kind not in "fiub":
        raise DataError(f"{origin}: y holds {y.dtype}, but labels must be numbers or text.")

    present = valid & np.isfinite(y)
    ignored_is_class = _is_a_scale(np.unique(y[present])) if classes is None else IGNORED in classes
    return y, present & ((y != IGNORED) | ignored_is_class)


def _is_a_scale(distinct: Shaped[np.ndarray, " labels"]) -> bool:
    """Tells whether -100 would be a level among these labels: beside other negative ones, or as in -100, 0 and 100."""
    return bool((distinct < 0).sum() > 1) or (100 in distinct and 99 not in distinct)


def require_binary(values: np.ndarray, present: Bool[np.ndarray, "..."], place: str) -> None:
    """Refuses the targets of multi-label classification unless those that are `present` are 0 or 1."""
    is_other = present & (values != 0) & (values != 1)
    if is_other.any():
        raise DataError(
            f"{place} holds {values[is_other][0]:g}, but task.multi_label needs a 0 or a 1 for each label. Write NaN "
            "for one that is not known."
        )


def fit_classes(labels: Shaped[np.ndarray, " count"], origin: str) -> tuple[list[Label], list[int]]:
    """Returns the sorted classes, and how often each occurs."""
    if labels.dtype.kind == "f":
        fractional = labels[labels != np.round(labels)]
        if len(fractional):
            raise DataError(
                f"{origin}: {fractional[0]:g} is not a class label. For numbers, set task.type: regression."
            )
    classes, counts = np.unique(labels, return_counts=True)
    if len(classes) < 2:
        raise DataError(
            f"{origin}: the training split has only the classes {classes.tolist()}, and two are needed. "
            "Check the labels and data.split."
        )
    return classes.tolist(), counts.tolist()


def class_numbers(labels: Shaped[np.ndarray, " count"], classes: list[Label], origin: str) -> Int[np.ndarray, " count"]:
    """Returns the place of each label in `classes`. One that is not there is UNSEEN, with a note."""
    # One file may read the label 1 as a number and another, which also has words, as text.
    number_of: dict[Label, int] = {}
    for number, label in enumerate(classes):
        number_of[str(label)] = number
        number_of[label] = number

    distinct, inverse = np.unique(labels, return_inverse=True)
    numbers = np.array(
        [number_of.get(label, number_of.get(str(label), UNSEEN)) for label in distinct.tolist()], np.int32
    )
    unseen = distinct[numbers == UNSEEN]
    if len(unseen):
        note(f"{origin}: the classes {unseen.tolist()[:10]} were not in training; they count as errors.")
    return numbers[inverse]


def join_labels(labels: Sequence[Label], classes: Sequence[Label]) -> str:
    """Writes a sequence of labels as one text: without spaces if every class is a single character."""
    are_characters = all(isinstance(label, str) and len(label) == 1 for label in classes)
    return ("" if are_characters else " ").join(map(str, labels))
