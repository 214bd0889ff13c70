"""Registers `table`, the data type of windows over the rows of a file or a DataFrame.

The work is in the modules beside this one, imported on use so that other data types do not wait for pandas.
"""

from typing import ClassVar

from rnnjax._src.data.batching.examples import Examples
from rnnjax._src.data.schema import Schema, TargetLayout, TargetSpec
from rnnjax._src.data.source import SOURCES, Dataset, DataSpec, Query, Steps
from rnnjax._src.data.table.options import TableOptions


@SOURCES.add("table")
class TableSpec(TableOptions):
    """Trains on sliding windows over the rows of a table: CSV, Excel, JSON Lines, Parquet or a DataFrame."""

    target_layouts: ClassVar[tuple[TargetLayout, ...]] = (
        TargetLayout.FUTURE,
        TargetLayout.NUMBERS,
        TargetLayout.LABELS,
    )
    usual_task: ClassVar[str] = "forecast"  # the default of task.type

    def prepare(self, target_spec: TargetSpec, given: object) -> Dataset:
        from rnnjax._src.data.table import cached

        if target_spec.trained is not None and target_spec.trained.knows_ranges:
            # Fitting gives that schema again, and the cache holds the result. An older one had other guesses.
            target_spec = target_spec.model_copy(update={"trained": None})
        return cached.prepare(self, target_spec, given)

    def labelled(self, schema: Schema, target_spec: TargetSpec, source: object) -> Examples:
        from rnnjax._src.data.table import reading, windows

        return windows.held_out_examples(self, schema, target_spec, reading.read_new_data(self, schema, source))

    def query(self, schema: Schema, target_spec: TargetSpec, source: object, names: list[str]) -> Query:
        from rnnjax._src.data.table import queries

        found = queries.TableQuery(self, schema, target_spec, source, names)
        return Query(examples=found.examples, as_array=found.as_array, as_frame=found.as_frame)

    def as_table(self, given: object) -> tuple[DataSpec, object]:
        return self, given

    def trained_window(self) -> int | None:
        return None if self.carry else self.window

    def steps(self, schema: Schema, chunk: object) -> Steps:
        from rnnjax._src.data.table import chunks

        if chunks.is_table(schema, chunk):
            return chunks.read_chunk(self, schema, chunk)
        return super().steps(schema, chunk)
