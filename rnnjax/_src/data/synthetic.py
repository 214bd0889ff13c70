"""`synthetic`: a generated hourly series, for trying rnnjax with no file at hand."""

from typing import Annotated, Any, ClassVar

import numpy as np
from pydantic import Field

from rnnjax._src.data.examples import Examples
from rnnjax._src.data.schema import Goal, Schema
from rnnjax._src.data.source import SOURCES, Dataset, DataSpec, Query
from rnnjax._src.data.table.spec import TableSpec
from rnnjax._src.spec.base import Count
from rnnjax._src.spec.errors import ConfigError


@SOURCES.add("synthetic")
class SyntheticSpec(DataSpec):
    """A table with the columns `time` and `value`: a daily cycle, a slower one out of step with it, and noise."""

    rows: Count = 6000
    noise: Annotated[float, Field(ge=0)] = 0.1
    window: Count = 72

    default_task: ClassVar[str] = "forecast"

    def _table(self) -> TableSpec:
        shared = self.model_dump(exclude={"type", "rows", "noise"})
        return TableSpec(type="table", time="time", targets=["value"], **shared)

    def prepare(self, goal: Goal, given: Any) -> Dataset:
        import pandas as pd

        if given is not None:
            raise ConfigError("data.type: 'synthetic' makes its own data. To train on yours, use 'table' or 'arrays'.")
        if goal.kind != "forecast":
            raise ConfigError("task.type: the synthetic series has only a future to predict. Use 'forecast'.")
        turns = 2 * np.pi * np.arange(self.rows)
        noise = np.random.RandomState(self.seed).normal(0, self.noise, self.rows)  # this stream never changes
        value = 10 + np.sin(turns / 24) + 0.4 * np.sin(turns / 12) + 0.7 * np.sin(turns / 61) + noise
        frame = pd.DataFrame({"time": pd.date_range("2024-01-01", periods=self.rows, freq="h"), "value": value})
        return self._table().prepare(goal, frame)

    def labelled(self, schema: Schema, goal: Goal, source: Any) -> Examples:
        return self._table().labelled(schema, goal, source)

    def query(self, schema: Schema, goal: Goal, source: Any, names: list[str]) -> Query:
        return self._table().query(schema, goal, source, names)
