"""`table`: windows over the rows of a CSV or Parquet file or a DataFrame.

The work is in the modules beside this one, imported on use so that other data types do not wait for pandas.
"""

from typing import Annotated, Any, ClassVar

from pydantic import AfterValidator, BeforeValidator, Field

from rnnjax._src.data.examples import Examples
from rnnjax._src.data.schema import Goal, Schema
from rnnjax._src.data.source import SOURCES, Dataset, FileSpec, Query
from rnnjax._src.spec.base import Count, invalid


def _listed(given: Any) -> Any:
    return given if isinstance(given, list) else [given]


def _distinct(names: list[str]) -> list[str]:
    for name in names:
        if names.count(name) > 1:
            raise invalid(f"{name!r} is named twice. Remove one.")
    return names


Column = Annotated[str, BeforeValidator(lambda name: str(name) if type(name) is int else name)]
Columns = Annotated[list[Column], BeforeValidator(_listed), AfterValidator(_distinct)]


@SOURCES.add("table")
class TableSpec(FileSpec):
    targets: Annotated[Columns, Field(min_length=1)]
    inputs: Columns | None = None
    categories: Columns = []  # noqa: RUF012
    time: Column | None = None
    time_format: str | None = None
    series: Column | None = None
    missing: Annotated[list[str | int | float], BeforeValidator(_listed)] = []  # noqa: RUF012
    window: Count = 32
    stride: Count = 1

    default_task: ClassVar[str] = "forecast"

    def prepare(self, goal: Goal, given: Any) -> Dataset:
        from rnnjax._src.data.table import windows

        return windows.prepare(self, goal, given)

    def labelled(self, schema: Schema, goal: Goal, source: Any) -> Examples:
        from rnnjax._src.data.table import windows

        return windows.all_windows(self, schema, goal, windows.read_series(self, schema, source))

    def query(self, schema: Schema, goal: Goal, source: Any, names: list[str]) -> Query:
        from rnnjax._src.data.table import queries

        return queries.query(self, schema, goal, source, names)
