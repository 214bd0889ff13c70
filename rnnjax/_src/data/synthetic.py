"""Defines the data type `synthetic`: generated data, for trying rnnjax with no file at hand."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Annotated, ClassVar, Literal

import numpy as np
from pydantic import Field, model_validator

from rnnjax._src.base.errors import ConfigError
from rnnjax._src.base.log import note
from rnnjax._src.base.spec import Count, invalid
from rnnjax._src.data import algorithmic
from rnnjax._src.data.arrays import ArraysSpec
from rnnjax._src.data.batching.examples import Examples
from rnnjax._src.data.schema import Schema, TargetLayout, TargetSpec
from rnnjax._src.data.source import SOURCES, Dataset, DataSpec, Query, Steps
from rnnjax._src.data.table.spec import TableSpec

if TYPE_CHECKING:
    import pandas as pd

_LAYOUT_OF_KIND = {
    "series": TargetLayout.FUTURE,
    "adding": TargetLayout.NUMBERS,
    "parity": TargetLayout.LABELS,
    "modular": TargetLayout.LABELS,
    "recall": TargetLayout.LABELS,
}
_TASK_OF_LAYOUT = {TargetLayout.NUMBERS: "regression", TargetLayout.LABELS: "classification"}
_TEST_SEQUENCES = 1000
_MODULUS = 5


@SOURCES.add("synthetic")
class SyntheticSpec(DataSpec):
    """Generates a table or arrays, and leaves the rest to the data type that reads those."""

    kind: Literal["series", "adding", "parity", "modular", "recall"] = "series"
    """`series` generates an hourly time series to forecast, and `adding` the adding problem, a test of long memory.
    `parity`, `modular` arithmetic and associative `recall` are sequences of token ids to classify."""
    rows: Count = 6000
    """The series has this many rows, or a problem this many sequences. Those of tokens have 1,000 more as a test."""
    noise: Annotated[float, Field(ge=0)] = 0.1
    """Gaussian noise with this standard deviation is added to the `series`."""
    window: Count = 72
    """The model reads this many steps for each prediction. Sequences of tokens have any length up to this."""
    test_window: Count | None = None
    """The test sequences of tokens have this many steps. The default is four times `window`."""
    symbols: Annotated[int, Field(ge=2)] | None = None
    """This is the modulus of `modular`, by default 5, or the number of keys and of values in `recall`, by default as
    many as the longest sequence has pairs."""

    target_layouts: ClassVar[tuple[TargetLayout, ...]] = tuple(dict.fromkeys(_LAYOUT_OF_KIND.values()))
    usual_task: ClassVar[str] = "forecast"

    @model_validator(mode="after")
    def _keys_suit_the_kind(self) -> "SyntheticSpec":
        has_tokens = _LAYOUT_OF_KIND[self.kind] is TargetLayout.LABELS
        if self.test_window and not has_tokens:
            raise invalid(f"the kind {self.kind!r} has no longer test sequences. Leave out test_window.", "test_window")
        if self.symbols and not has_tokens:
            raise invalid(f"the kind {self.kind!r} has no tokens. Leave out symbols.", "symbols")
        if has_tokens and self.split and len(self.split) > 2 and self.split[2]:
            raise invalid("the test sequences are generated apart. Leave the third share out of split.", "split")
        if self.kind == "modular" and self.window < 3:
            raise invalid("two numbers and the operation between them take 3 steps. Raise window.", "window")
        return self

    @classmethod
    def default_task(cls, keys: Mapping[str, object]) -> str:
        layout = _LAYOUT_OF_KIND.get(str(keys.get("kind")), TargetLayout.FUTURE)
        return _TASK_OF_LAYOUT.get(layout, cls.usual_task)

    def prepare(self, target_spec: TargetSpec, given: object) -> Dataset:
        if given is not None:
            raise ConfigError("data.type: 'synthetic' makes its own data. To train on yours, use 'table' or 'arrays'.")
        if target_spec.layout is not _LAYOUT_OF_KIND[self.kind]:
            task = self.default_task(dict(self))
            raise ConfigError(f"task.type: the synthetic data {self.kind!r} is made for {task!r}. Use that.")

        random = np.random.RandomState(self.seed)  # NumPy promises that this generator's numbers never change
        if self.kind == "adding":
            return self._delegate().prepare(target_spec, _adding_problem(random, self.rows, self.window))
        if self.kind == "series":
            return self._delegate().prepare(target_spec, _hourly_series(random, self.rows, self.noise))
        return self._prepare_tokens(random, target_spec)

    def _prepare_tokens(self, random: np.random.RandomState, target_spec: TargetSpec) -> Dataset:
        """Generates short sequences to train and validate on, and long ones as the test."""
        per_step = target_spec.per_step
        test_steps = self.test_window or 4 * self.window
        longest = max(test_steps, self.window)
        train = self._problems(random, random.randint(1, self.window + 1, self.rows), longest, per_step)
        test = self._problems(random, np.full(_TEST_SEQUENCES, test_steps), longest, per_step)
        if self.kind != "recall" and test.lengths[0] > self.window:
            test.y[:, : self.window] = np.nan  # up to there, a test sequence is like those of training

        def as_arrays(problems: algorithmic.Problems) -> dict[str, np.ndarray]:
            x, y, lengths, _ = problems
            return {"x": x, "y": y if per_step else y[np.arange(len(y)), lengths - 1].astype(int), "lengths": lengths}

        target_spec = target_spec.model_copy(update={"has_unscored_steps": True})
        if target_spec.tokens:  # a small training set may lack the highest ids
            target_spec = target_spec.model_copy(update={"vocab": target_spec.vocab or train.ids})
        elif train.ids > 2:
            note(f"the token ids of {self.kind!r} are read as numbers. Begin the model with an embedding.")
        return self._delegate().prepare(target_spec, {"train": as_arrays(train), "test": as_arrays(test)})

    def _problems(
        self, random: np.random.RandomState, steps: np.ndarray, longest: int, per_step: bool
    ) -> algorithmic.Problems:
        if self.kind == "parity":
            return algorithmic.parity(random, steps)
        if self.kind == "modular":
            return algorithmic.modular_arithmetic(random, steps, self.symbols or _MODULUS)
        pairs = int(algorithmic.recall_pairs(np.array(longest), many_queries=per_step))
        if self.symbols and self.symbols < pairs:
            raise ConfigError(
                f"data.symbols: the longest sequences have {longest} steps, and so {pairs} different keys. "
                "Raise it, or lower data.test_window, which is four times data.window by default."
            )
        return algorithmic.associative_recall(random, steps, self.symbols or max(pairs, 2), many_queries=per_step)

    def labelled(self, schema: Schema, target_spec: TargetSpec, source: object) -> Examples:
        return self._delegate().labelled(schema, target_spec, source)

    def query(self, schema: Schema, target_spec: TargetSpec, source: object, names: list[str]) -> Query:
        return self._delegate().query(schema, target_spec, source, names)

    def steps(self, schema: Schema, chunk: object) -> Steps:
        return self._delegate().steps(schema, chunk)

    def as_table(self, given: object) -> tuple[DataSpec, object] | None:
        if self.kind != "series":
            return None
        return self._delegate(), _hourly_series(np.random.RandomState(self.seed), self.rows, self.noise)

    def trained_window(self) -> int | None:
        return self._delegate().trained_window()

    def _delegate(self) -> DataSpec:
        """Returns the config of the data type that reads what is generated."""
        shared = self.model_dump(include={"split", "seed", "shuffle", "scale", "folds", "fold"})
        if self.kind != "series":
            return ArraysSpec(type="arrays", **shared)
        return TableSpec(type="table", time=["time"], targets=["value"], window=self.window, **shared)


def _adding_problem(random: np.random.RandomState, count: int, steps: int) -> dict[str, np.ndarray]:
    """Generates the adding problem of Hochreiter and Schmidhuber (1997).

    Each step has a uniform number and a marker. One step in each half is marked, and the target is the sum of those
    two numbers.
    """
    x = np.zeros((count, steps, 2), np.float32)
    x[..., 0] = random.uniform(size=(count, steps))
    half = steps // 2
    for first, stop in ((0, max(half, 1)), (half, steps)):
        marked = random.randint(first, stop, count)
        x[np.arange(count), marked, 1] = 1
    return {"x": x, "y": x.prod(2).sum(1)}


def _hourly_series(random: np.random.RandomState, rows: int, noise_std: float) -> "pd.DataFrame":
    """Generates a table with the columns `time` and `value`: a daily cycle, a slower one, and noise."""
    import pandas as pd

    angle = 2 * np.pi * np.arange(rows)
    noise = random.normal(0, noise_std, rows)
    value = 10 + np.sin(angle / 24) + 0.4 * np.sin(angle / 12) + 0.7 * np.sin(angle / 61) + noise
    return pd.DataFrame({"time": pd.date_range("2024-01-01", periods=rows, freq="h"), "value": value})
