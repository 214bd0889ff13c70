"""Records what training learnt about the data. Stored with the run, it is all that is needed to encode new data."""

import enum
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Literal, TypeVar

import numpy as np
from jaxtyping import Float

from rnnjax._src.base.errors import ConfigError
from rnnjax._src.base.spec import Spec

if TYPE_CHECKING:
    import jax

Label = str | bool | int | float
AnyArray = TypeVar("AnyArray", np.ndarray, "jax.Array")

# The sizes of what programs write where they have no value: netCDF's fill value, the largest float32 and float64.
NO_DATA = ((9.969e36, 9.97e36), (3.4e38, 3.403e38), (1.797e308, np.inf))


def is_measurement(values: AnyArray) -> AnyArray:
    """Tells which values are finite and not `NO_DATA`, on the host or in a traced function."""
    xp = values.__array_namespace__()
    measured = xp.isfinite(values)
    if values.dtype.kind != "f" or values.dtype.itemsize < 4:
        return measured
    size = abs(values)
    if isinstance(size, np.ndarray) and not (size >= NO_DATA[0][0]).any():
        return measured
    largest = float(np.finfo(values.dtype).max)
    for lowest, highest in NO_DATA:
        if lowest < largest:
            measured &= (size < lowest) | (size > min(highest, largest))
    return measured


class TargetLayout(enum.Enum):
    """Says what a task's targets are, and how they line up with the inputs. Data knows a task by this alone."""

    NUMBERS = "numbers"  # for each sequence, or for each of its steps
    LABELS = "labels"  # one class for each sequence, or for each of its steps
    FUTURE = "future"  # the numbers of the `horizon` steps that follow the input
    NEXT_TOKEN = "next token"  # the input itself, one step later
    TEXT = "text"  # a sequence of tokens with a length of its own
    TRANSCRIPT = "transcript"  # a sequence of labels with a length of its own, for an input of numbers
    NAMED = "named"  # none that rnnjax knows of: an objective reads the user's arrays by name


class TargetSpec(Spec):
    """Says what the task and the model ask of the data.

    Attributes:
        layout: the kind of target.
        horizon: the steps to forecast, or None to leave that to the data.
        seasons: the steps that the seasonal baselines repeat, or none to leave that to the data.
        counts: whether the targets are counts, which cannot be negative.
        non_negative: whether no prediction may be negative.
        per_step: whether every step has a target, and not only the sequence as a whole.
        warmup: with `per_step`, the first steps that are not scored.
        has_unscored_steps: whether some steps have no target by design, so that they need no note.
        tokens: whether the model starts with an embedding, and so reads token ids.
        vocab: the size of that embedding, if the config sets it.
        characters: whether that embedding also reads the characters of each word.
        binary: whether the numbers are labels of 0 and 1, which are not scaled.
        trained: the schema that the model has been trained with, if its own data is prepared again.
    """

    layout: TargetLayout
    horizon: int | None = None
    seasons: tuple[int, ...] = ()
    counts: bool = False
    non_negative: bool = False
    per_step: bool = False
    warmup: int = 0
    has_unscored_steps: bool = False
    tokens: bool = False
    vocab: int | None = None
    characters: bool = False
    binary: bool = False
    trained: "Schema | None" = None

    def seasons_in(self, schema: "Schema") -> tuple[int, ...]:
        """Returns no season, one, or a short and a long one: the config's, or else those of the training data."""
        return self.seasons or tuple(season for season in (schema.season, schema.long_season) if season)

    def check_warmup(self, steps: int) -> None:
        """Raises a `ConfigError` if the warm-up covers all of an example's steps."""
        if self.warmup >= steps:
            raise ConfigError(f"task.warmup: {self.warmup} leaves none of the {steps} steps to score. Lower it.")


class Scaler(Spec):
    """Standardises each column to z-scores. It may also know each column's lowest and highest value in training."""

    mean: list[float]
    std: list[float]
    low: list[float] = []  # noqa: RUF012
    high: list[float] = []  # noqa: RUF012

    @classmethod
    def identity(cls, columns: int) -> "Scaler":
        """Returns the scaler that leaves values as they are."""
        return cls(mean=[0.0] * columns, std=[1.0] * columns)

    @classmethod
    def fit(cls, chunks: Iterable[Float[np.ndarray, "rows columns"]], columns: int) -> "Scaler":
        """Merges the chunks' moments (Chan et al., 1979) in float64, ignoring values that are no measurements."""
        count = np.zeros(columns)
        mean = np.zeros(columns)
        squares = np.zeros(columns)  # the sum of squared distances from the mean
        low = np.full(columns, np.inf)
        high = np.full(columns, -np.inf)
        unit = np.ones(columns)  # of the moments: a power of two near the largest value, so that no square overflows
        for chunk in chunks:
            finite = is_measurement(chunk)
            values = np.where(finite, chunk, np.nan).astype(np.float64, copy=False)
            low = np.fmin(low, np.fmin.reduce(values, initial=np.inf))
            high = np.fmax(high, np.fmax.reduce(values, initial=-np.inf))
            new_unit = 2.0 ** (np.frexp(np.fmax(np.fmax(-low, high), 1e-300))[1] - 1)
            mean *= unit / new_unit
            squares = squares * (unit / new_unit) * (unit / new_unit)
            unit = new_unit
            values[~finite] = 0
            values /= unit
            chunk_count = finite.sum(0)
            chunk_mean = values.sum(0) / np.maximum(chunk_count, 1)
            chunk_squares = np.square((values - chunk_mean) * finite).sum(0)

            shift = chunk_mean - mean
            chunk_share = chunk_count / np.maximum(count + chunk_count, 1)
            squares += chunk_squares + shift**2 * count * chunk_share
            mean += shift * chunk_share
            count += chunk_count
        std = np.sqrt(squares / np.maximum(count, 1))
        # Rounding gives a constant column a tiny deviation, which must not be blown up to 1.
        varies = std > 1e-11 * np.abs(mean)
        return cls(
            mean=(mean * unit).tolist(),
            std=np.where(varies, std * unit, 1.0).tolist(),
            low=np.where(count, low, 0.0).tolist(),
            high=np.where(count, high, 0.0).tolist(),
        )

    def unscaled(self) -> "Scaler":
        """Returns the scaler that knows the same ranges, but leaves values as they are."""
        return self.model_copy(update={"mean": [0.0] * len(self.mean), "std": [1.0] * len(self.std)})

    def pick(self, columns: Sequence[int]) -> "Scaler":
        """Returns the scaler of these columns alone."""
        return Scaler(**{field: [values[column] for column in columns] for field, values in self if values})

    def scale(self, values: Float[np.ndarray, "... columns"]) -> Float[np.ndarray, "... columns"]:
        """Returns z-scores, computed in float64 and then rounded to float32."""
        return ((values - np.array(self.mean)) / np.array(self.std)).astype(np.float32)


# A vocabulary of characters or words begins with two special ids.
END_ID = 0
UNKNOWN_ID = 1
SPECIAL_IDS = 2


class Vocabulary(Spec):
    """Holds all that is needed to rebuild a tokenizer."""

    kind: Literal["byte", "char", "word", "whitespace", "file"]
    tokens: list[str] = []  # noqa: RUF012  (the characters or words, most frequent first)
    lowercase: bool = False
    definition: str | None = None  # the content of a `tokenizers` JSON file

    @property
    def size(self) -> int:
        """The number of ids of a vocabulary that lists its tokens: those, after `SPECIAL_IDS`."""
        return SPECIAL_IDS + len(self.tokens)


class TextColumns(Spec):
    """Says where a file of records holds its text and its target, and how its cells are separated.

    A column is given by name under a header, or else by number from 0. What is None is still to be found out.
    """

    delimiter: str | None = None
    first: str | int | None = None  # the column of the text
    second: str | int | None = None  # the column of its label or its target text
    quotes: Literal["auto", "trust", "text"] = "auto"


PixelMode = Literal["L", "RGB", "F"]  # Pillow's names for 8-bit grey, 8-bit colour and 32-bit float grey


class Picture(Spec):
    """Says how an image becomes a sequence of rows: in which mode its pixels are, and how many make a row."""

    mode: PixelMode
    columns: int


class Timetable(Spec):
    """Describes the times at which a series has rows, as slots in a cycle that repeats.

    Attributes:
        cycle: how a day's place in the cycle is counted, as `table/timetable.py` names it.
        length: the days or months in the cycle, or the microseconds between rows at a fixed step.
        slots: for each slot, its day's place times the microseconds in a day, plus its time of day.
    """

    cycle: str
    length: int
    slots: list[int]


class ArrayForm(Spec):
    """Describes one of the arrays that an objective reads: its type, the shape of an example, and its range."""

    shape: list[int]
    dtype: str
    low: float
    high: float


class Schema(Spec):
    """Describes the inputs and targets of a run, as fitted on its training split.

    It is stored as JSON, so the names and the order of its fields are fixed. A data type sets those that apply to it.
    """

    # Inputs

    inputs: list[str]
    """The names of the numeric inputs."""
    input_scaler: Scaler
    """The scaler of the numeric inputs."""
    categories: dict[str, list[str]] = {}  # noqa: RUF012
    """The levels of each categorical input. They are one-hot encoded, after the numeric inputs."""
    embedded: dict[str, int] = {}  # noqa: RUF012
    """The size of the embedding of each of those that has one. Its one feature is its level's number, from 1."""
    blanks: dict[str, str | float] = {}  # noqa: RUF012
    """What a blank cell stands for, in each column of events. In any other column it is a gap."""
    vocab: int | None = None
    """The number of token ids, when the inputs are tokens."""

    # Targets

    targets: list[str]
    """The names of the targets."""
    target_scaler: Scaler | None = None
    """The scaler of numeric targets."""
    target_moments: Scaler | None = None
    """The mean and deviation of the training targets, whether or not they are what scales them."""
    target_inputs: list[int] | None = None
    """In a forecast, where the targets stand among the inputs, if all do."""
    target_shape: list[int] | None = None
    """The shape of one example's or one step's y, as the user gave it."""
    horizon: int | None = None
    """The steps that a forecast predicts."""
    classes: list[Label] | None = None
    """The class labels, sorted. A class's number is its place here."""
    class_counts: list[int] | None = None
    """How often each class, or each target token, occurs in the training split."""

    # How the training table was read, so that new ones are read alike

    time: str | None = None
    """The name under which times are shown."""
    time_columns: list[str] = []  # noqa: RUF012
    """The columns that together give a row's time."""
    date_order: str | None = None
    """The order of day, month and year in its dates."""
    decimal: str | None = None
    """The decimal mark in its numbers."""
    columns: list[str] = []  # noqa: RUF012
    """The columns of the training file."""
    frequency: str | None = None
    """The spacing of its rows."""
    season: int | None = None
    """The steps in one season, as they follow from that spacing, or else from a forecast's first target."""
    long_season: int | None = None
    """The steps in a second and longer season of that target."""
    series_count: int | None = None
    """The number of series in it."""
    timetable: Timetable | None = None
    """The pattern of its dates, if they have one."""
    time_zone: str | None = None
    """The zone of its clock, or "" for times without one. With None, each table keeps its own, or its latest offset."""

    # The form of an example

    steps: int | None = None
    """The steps of a training example, where a user's module must be traced on one."""
    window: int | None = None
    """The rows of a table that make one example."""
    carried: bool = False
    """Whether a table was trained on as streams, with the state carried from each window to the next."""
    flat_inputs: bool = False
    """Whether x came as [N, T], without a features axis."""

    # A table's covariates

    calendar: list[str] = []  # noqa: RUF012
    """The calendar cycles that are added as inputs."""
    future_features: list[int] = []  # noqa: RUF012
    """The places in x of the inputs that are known ahead."""
    shared_features: list[int] = []  # noqa: RUF012
    """The places in x of the inputs that are known ahead or static."""
    series_columns: list[str] = []  # noqa: RUF012
    """The columns that are scaled series by series, and not by the scalers above."""
    series_scalers: dict[str, Scaler] = {}  # noqa: RUF012
    """The scaler of those columns, by series id. A deviation of 0 says that training gave the series no scale."""

    # Text

    vocabulary: Vocabulary | None = None
    """The tokenizer of the inputs."""
    target_vocabulary: Vocabulary | None = None
    """The tokenizer of the target side of pairs."""
    text_columns: TextColumns | None = None
    """Where the training file had its text and its target."""
    documents: int | None = None
    """The number of documents in a training corpus, or of transcripts in the training split."""
    longest_target: int | None = None
    """The tokens in the longest training target of pairs."""

    # Tagged text. `vocabulary` is that of its first input column

    input_columns: list[int] = []  # noqa: RUF012
    """The places of the input columns in the training file."""
    target_column: int | None = None
    """The place of the tags there."""
    column_vocabularies: list[Vocabulary] = []  # noqa: RUF012
    """The tokens of each input column after the first."""
    alphabet: Vocabulary | None = None
    """The characters of the first column, if the model reads them."""
    commonest_tags: dict[str, list[int]] = {}  # noqa: RUF012
    """For each input column by name, the class that each of its ids has most often in training."""

    # Images

    picture: Picture | None = None
    """The form to which every image is converted."""

    # An objective's data

    arrays: dict[str, ArrayForm] = {}  # noqa: RUF012
    """The user's arrays, by name."""

    def as_fingerprinted(self) -> dict[str, object]:
        """Returns the fields that the fingerprint of text data covers.

        Stored runs are resumed by that fingerprint, so a new field must be excluded here.
        """
        ranges = {"low", "high"}
        of_tagged_text = ("input_columns", "target_column", "column_vocabularies", "alphabet", "commonest_tags")
        of_tables = ("blanks", "timetable", "time_zone", "embedded", "long_season", "series_count", "window")
        excluded = dict.fromkeys(("arrays", *of_tables, *of_tagged_text), True)
        return self.model_dump(
            exclude=excluded | {"input_scaler": ranges, "target_scaler": ranges, "target_moments": ranges}
        )

    @property
    def features(self) -> list[str]:
        """Returns the name of each feature of x."""
        features = list(self.inputs)
        for name, levels in self.categories.items():
            features += [name] if name in self.embedded else [f"{name}={level}" for level in levels]
        return features

    @property
    def has_token_columns(self) -> bool:
        """Tells whether x has a last axis with each token's columns and characters, and not one id for each."""
        return bool(self.column_vocabularies or self.alphabet)

    @property
    def knows_ranges(self) -> bool:
        """Tells whether the training range of every numeric input is known. Some stored runs lack it."""
        return bool(self.input_scaler.low)

    @property
    def feature_scaler(self) -> Scaler:
        """Returns the scaler of all features of x, which leaves those of categories as they are."""
        of_categories = self.features[len(self.inputs) :]
        highest = [float(len(self.categories[name])) if name in self.embedded else 1.0 for name in of_categories]
        zeros = [0.0] * len(highest)
        fills = {"mean": zeros, "std": [1.0] * len(highest), "low": zeros, "high": highest}
        padded = {field: [*values, *fills[field]] for field, values in self.input_scaler}
        return Scaler(**{field: values for field, values in padded.items() if len(values) == self.width})

    @property
    def width(self) -> int:
        """Returns the number of features in a step of x, or the size of the vocabulary if x holds tokens."""
        if self.vocab:
            return self.vocab
        widths = (1 if name in self.embedded else len(levels) for name, levels in self.categories.items())
        return len(self.inputs) + sum(widths)
