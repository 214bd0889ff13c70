"""Defines what every data type provides, and the config keys that they share.

A data type is a `DataSpec` under `@SOURCES.add`. It knows the task only by its `TargetSpec`.
"""

import dataclasses
from collections.abc import Callable, Generator, Mapping
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, NamedTuple

import numpy as np
from jaxtyping import Float, Shaped
from numpy.typing import ArrayLike
from pydantic import Field, PlainValidator, model_validator

from rnnjax._src.base.errors import ConfigError, DataError
from rnnjax._src.base.spec import Natural, Registry, Seed, Spec, invalid
from rnnjax._src.data.batching.examples import Examples
from rnnjax._src.data.readers.cell_rules import CellRules
from rnnjax._src.data.readers.python_arrays import as_array, as_numbers
from rnnjax._src.data.schema import Schema, TargetLayout, TargetSpec
from rnnjax._src.data.splits import HELD_OUT, SPLITS, Fold, Shares, are_counts

if TYPE_CHECKING:
    import pandas as pd

Predictions = Shaped[np.ndarray, "examples steps targets"]
PATH_KEYS = {"path", "val_path", "test_path"}  # they say where the data lies, not what it is
_Scaled = bool | Literal["inputs", "targets"]


@dataclasses.dataclass(frozen=True)
class Live:
    """Describes training data that is read as training goes. The "train" split then holds only a sample of it.

    Attributes:
        batches: given the first step and the batch size, yields a batch for each step. It may end or block.
        batch: the batch size, where the source makes the batches itself.
        elements: the examples or batches in an epoch, if that is known.
        continuing: for an iterator, returns the dataset as the sequel of an earlier one that had the given schema.
    """

    batches: Callable[[int, int], Generator[Examples, None, None]]
    batch: int | None
    elements: int | None
    continuing: Callable[[Schema], "Dataset"] | None


@dataclasses.dataclass(frozen=True)
class Dataset:
    """Holds the data of a run, split and encoded.

    Attributes:
        schema: what was fitted on the training split.
        splits: the examples under "train", and under "val" and "test" where those were asked for.
        fingerprint: a digest of the content, by which a resumed run recognises its data.
        live: how to read on, if the training data is not all there yet.
        spans: each split's first and last time, where the data has times.
        notes: what was guessed or left out.
    """

    schema: Schema
    splits: dict[str, Examples]
    fingerprint: str
    live: Live | None = None
    spans: dict[str, list[str]] = dataclasses.field(default_factory=dict)
    notes: tuple[str, ...] = ()


class Query(NamedTuple):
    """Holds examples to predict, and the ways of handing their predictions back in the user's terms."""

    examples: Examples
    as_array: Callable[[Predictions], Any]  # an array, or a list of texts
    as_frame: Callable[[Predictions], "pd.DataFrame"]
    as_text: Callable[[Predictions], str] | None = None  # the content of a text file, where the data has such a form


def prediction_frame(values: np.ndarray, names: list[str], keys: Mapping[str, ArrayLike]) -> "pd.DataFrame":
    """Returns the predicted columns, after the `keys` that say what each row is for."""
    import pandas as pd

    frame = pd.DataFrame(values, columns=names)
    return pd.concat([pd.DataFrame(keys), frame], axis=1) if keys else frame


def row_query(
    examples: Examples, names: list[str], as_array: Callable[[Predictions], object], **keys: ArrayLike
) -> Query:
    """Returns the query for examples that have one prediction each. A frame shows the `keys` beside it."""
    return Query(examples, as_array, as_frame=lambda predicted: prediction_frame(predicted[:, 0], names, keys))


def one_per_example(schema: Schema, names: list[str]) -> Callable[[Predictions], np.ndarray]:
    """Returns `Query.as_array` for a single target: a value for each example, or a row of class probabilities."""
    if names == schema.targets:
        return lambda predicted: predicted[:, 0, 0]
    return lambda predicted: predicted[:, 0]


class Steps(NamedTuple):
    """Holds the next steps of some streams, for step-by-step inference."""

    x: Shaped[np.ndarray, "batch time ..."]  # token ids, or features in original units
    names: list[Any] | None = None  # the series id of each row, where the data has ids
    substituted: bool = False  # whether `DataSpec.input_rules` have been applied
    rows_ahead: int = 0  # so many last steps are still to come, and only their known-future features count
    series_scaler: Float[np.ndarray, "batch 2 columns"] | None = None  # the mean and deviation of `series_columns`


def _check_split(given: object) -> list[float] | None:
    if given is None:
        return None
    if (
        not isinstance(given, list)
        or not 1 <= len(given) <= len(SPLITS)
        or any(type(share) not in (int, float) for share in given)
    ):
        raise invalid(f"expected [train, validation, test] as fractions or counts, but got {given!r}.")
    if not given[0] > 0 or not all(share >= 0 for share in given):
        raise invalid(f"the training share must be above 0 and no share below it, but got {given}.")
    if not are_counts(dict(zip(SPLITS, given, strict=False))) and sum(given) > 1 + 1e-6:
        raise invalid(f"the fractions {given} add up to more than 1. Lower them, or give whole counts.")
    return given


def _check_scale(given: object) -> object:
    if not isinstance(given, bool) and given not in ("inputs", "targets"):
        raise invalid(f"expected true, false, 'inputs' or 'targets', but got {given!r}.")
    return given


class DataSpec(Spec):
    """Configures one type of data, and turns data of that type into examples.

    A subclass implements `prepare`, `labelled` and `query`, and sets these class attributes:

    Attributes:
        target_layouts: the kinds of target that it can provide, which decide the tasks that it serves.
        usual_task: the default of `task.type`.
        usual_task_keys: the defaults of further keys of the task.
        offers_characters: whether it can give the characters of each token too.
        holds_text: whether the inputs are tokens of its own making, so that the model needs an embedding.
        varies_in_length: whether its examples may differ in length, so that an ONNX export takes their lengths.
    """

    type: str
    """The type of the data decides how it is read. By default it follows from the task, the path or the Python object.
    """
    split: Annotated[Any, PlainValidator(_check_split, list[float] | None)] = None
    """The data is split into training, validation and test sets by these fractions or counts.

    `[1.0]` trains on everything. The default is `[0.7, 0.1, 0.2]`; it is `[0.85, 0.15]` with `test_path`, and `[1.0]`
    with `val_path`. By default a held-out split of text has at most 10,000 examples or 2,000,000 characters.
    """
    seed: Seed = 0
    """This random seed decides the split and the order of batches.

    It is separate from the model's seed, so that the trials of a sweep can share batches.
    """
    shuffle: bool = True
    """If true, the training examples are shuffled anew in each epoch."""
    scale: Annotated[_Scaled, PlainValidator(_check_scale, _Scaled)] = True
    """If true, inputs and targets are standardised to z-scores, by the training split's mean and standard deviation.

    `inputs` or `targets` standardises only those. In a forecast, a target's own past is scaled as the target is.
    """
    folds: Annotated[int, Field(ge=2, le=1000)] | None = None
    """For k-fold cross-validation, the training and validation shares are pooled and cut into this many folds.

    The test split stays as it is. A series that is split in time trains only on what comes before its fold.
    """
    fold: Natural = 0
    """With `folds`, this one is the validation split, counted from 0. A sweep over it ranks by the folds' mean."""

    target_layouts: ClassVar[tuple[TargetLayout, ...]] = (
        TargetLayout.NUMBERS,
        TargetLayout.LABELS,
        TargetLayout.FUTURE,
    )
    usual_task: ClassVar[str] = "regression"
    usual_task_keys: ClassVar[Mapping[str, object]] = {}
    offers_characters: ClassVar[bool] = False
    holds_text: ClassVar[bool] = False
    varies_in_length: ClassVar[bool] = False

    @model_validator(mode="after")
    def _fold_exists(self) -> "DataSpec":
        if self.fold and self.folds is None:
            raise invalid("fold names one of several folds. Set folds to their number.", "fold")
        if self.folds and self.fold >= self.folds:
            raise invalid(f"the {self.folds} folds are numbered from 0 to {self.folds - 1}. Name one of those.", "fold")
        return self

    @property
    def scales_inputs(self) -> bool:
        """Whether the inputs are standardised."""
        return self.scale in (True, "inputs")

    @property
    def scales_targets(self) -> bool:
        """Whether numeric targets are standardised."""
        return self.scale in (True, "targets")

    @property
    def validation_fold(self) -> Fold | None:
        """The fold to validate on, or None without cross-validation."""
        return Fold(number=self.fold, count=self.folds) if self.folds else None

    @classmethod
    def default_task(cls, keys: Mapping[str, object]) -> str:
        """Returns the default of `task.type`, given the keys of the `data` section as the user wrote them."""
        return cls.usual_task

    def prepare(self, target_spec: TargetSpec, given: object) -> Dataset:
        """Reads and splits the data, and fits the schema on the training part. `given` is data passed from Python."""
        raise NotImplementedError

    def labelled(self, schema: Schema, target_spec: TargetSpec, source: object) -> Examples:
        """Returns every example in new data with its targets, encoded as in training, for scoring."""
        raise NotImplementedError

    def query(self, schema: Schema, target_spec: TargetSpec, source: object, names: list[str]) -> Query:
        """Returns what to predict for new data, which need not have targets. `names` head the predicted columns."""
        raise NotImplementedError

    def as_table(self, given: object) -> "tuple[DataSpec, object] | None":
        """Returns the config of a table and what to pass as its data, or None if this data is no table."""
        return None

    def trained_window(self) -> int | None:
        """Returns the steps that the model reads for a prediction, if it learns on windows of longer series."""
        return None

    def input_rules(self, schema: Schema) -> list[CellRules]:
        """Returns the markers and replacements of each feature of x."""
        return [CellRules()] * len(schema.features)

    def steps(self, schema: Schema, chunk: object) -> Steps:
        """Reads the next steps of some streams. By default they must be an array of numbers or of token ids."""
        x = as_numbers(as_array(chunk, "stream: x"))
        if schema.vocab:
            if x.ndim != 2 or x.dtype.kind not in "iu" or not x.size or x.min() < 0 or x.max() >= schema.vocab:
                raise DataError(f"stream: pass token ids from 0 to {schema.vocab - 1}, as integers [batch, steps].")
            return Steps(x.astype(np.int32))

        if x.ndim == 2 and schema.width == 1:
            x = x[..., None]
        if x.ndim != 3 or x.shape[2] != schema.width or x.dtype.kind not in "fiub" or not x.size:
            raise DataError(f"stream: pass numbers [batch, steps, {schema.width}], not {x.dtype} {list(x.shape)}.")
        return Steps(x)


class FileSpec(DataSpec):
    """Configures data that comes from files, or from Python in their place."""

    path: str | None = None
    """The data is read from this path, relative to the working directory. Data passed from Python takes its place."""
    val_path: str | None = None
    """The validation set is read from this path, instead of being split off the training data."""
    test_path: str | None = None
    """The test set is read from this path, instead of being split off the training data."""
    split_by: Literal["auto", "time", "series", "class"] = "auto"
    """The split is made in order (`time`), at random by whole series (`series`), or stratified by class (`class`).

    `auto` chooses by the data and the task.
    """

    @model_validator(mode="after")
    def _one_source_per_split(self) -> "FileSpec":
        shares = dict(zip(SPLITS, self.split or [], strict=False))
        for split in HELD_OUT:
            if shares.get(split) and getattr(self, f"{split}_path"):
                raise invalid(f"{split}_path is set, so the {split} share in split must be 0 or left out.", "split")
        return self

    def sources(self, given: object) -> dict[str, Any]:
        """Returns the path or Python object of each split that has one of its own.

        The one under "train" is divided among the splits that have none.
        """
        named: dict[str, object] = {"train": self.path, "val": self.val_path, "test": self.test_path}
        if isinstance(given, Mapping) and "train" in given and set(given) <= set(SPLITS):
            named.update(given)
        elif given is not None:
            named["train"] = given
        if named["train"] is None:
            raise ConfigError("data.path: no data is named. Set it, or pass data= to rnnjax.train.")
        return {split: source for split, source in named.items() if source is not None}

    def shares(self, sources: Mapping[str, object], total: int = 1, most_held_out: int = 1) -> Shares:
        """Returns the share of the "train" source that goes to each split, without those that get none.

        Of `total` items, a held-out split takes at most `most_held_out`, unless `split` says otherwise.
        """
        wanted = self.split or _default_split(sources, total, most_held_out)
        shares = {split: share for split, share in zip(SPLITS, wanted, strict=False) if share}
        if self.folds:
            if "val" in sources:
                raise ConfigError(
                    "data.folds: each fold is a validation split. Leave out the separate validation data."
                )
            shares = {"train": shares["train"], "val": 0} | shares
        for split in HELD_OUT:
            if split in shares and split in sources:
                raise ConfigError(f"data.split: {split} data is passed separately, so its share must be 0 or left out.")
        return shares


def _default_split(sources: Mapping[str, object], total: int, most_held_out: int) -> list[float]:
    """Returns fractions, or counts where a fraction of `total` would be more than `most_held_out`."""
    if "val" in sources:
        return [1.0]
    fractions = [0.85, 0.15] if "test" in sources else [0.7, 0.1, 0.2]
    if max(fractions[1:]) * total <= most_held_out:
        return fractions
    held_out = [min(round(fraction * total), most_held_out) for fraction in fractions[1:]]
    return [total - sum(held_out), *held_out]


def require_examples(splits: Mapping[str, Examples], remedy: str) -> None:
    """Raises a `DataError` that ends with `remedy` if a split is empty."""
    for split, examples in splits.items():
        if not len(examples):
            raise DataError(f"data.split: the {split} split has no example with a target. {remedy}")


SOURCES = Registry(DataSpec)
