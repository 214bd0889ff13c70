"""`table`: windows over the rows of a file or a DataFrame.

The work is in the modules beside this one, imported on use so that other data types do not wait for pandas.
"""

import io
from typing import Annotated, Any, ClassVar, Literal

from pydantic import AfterValidator, BeforeValidator, Field, PlainValidator, model_validator

from rnnjax._src.data.examples import Examples
from rnnjax._src.data.schema import Goal, Schema
from rnnjax._src.data.source import SOURCES, Dataset, FileSpec, Query, Steps
from rnnjax._src.spec.base import Count, Natural, invalid
from rnnjax._src.spec.errors import suggest


def _listed(given: Any) -> Any:
    return given if isinstance(given, list) else [given]


def _distinct(names: list[str]) -> list[str]:
    for name in names:
        if names.count(name) > 1:
            raise invalid(f"{name!r} is named twice. Remove one.")
    return names


def _check_calendar(given: Any) -> Any:
    known = ("hour", "weekday", "day", "month")
    for name in () if type(given) is bool else _listed(given):
        if name not in known:
            raise invalid(f"expected true, false or a list of features, but got {name!r}. {suggest(name, known)}")
    return given if type(given) is bool else _listed(given)


def _check_encoding(name: str) -> str:
    try:
        io.TextIOWrapper(io.BytesIO(), name)
    except (LookupError, ValueError):
        raise invalid(f"unknown encoding {name!r}. Name one of Python's, like cp1250 or shift_jis.") from None
    return name


def _check_header(given: Any) -> Any:
    if not (given is None or given is False or (type(given) is int and given > 0)):
        raise invalid(f"expected the header's line, from 1, or false for none, but got {given!r}.")
    return given


Column = Annotated[str, BeforeValidator(lambda name: str(name) if type(name) is int else name)]
Columns = Annotated[list[Column], BeforeValidator(_listed), AfterValidator(_distinct)]


@SOURCES.add("table")
class TableSpec(FileSpec):
    targets: Annotated[Columns, Field(min_length=1)]
    inputs: Columns | None = None
    categories: Columns = []  # noqa: RUF012
    time: Annotated[list[Column], BeforeValidator(_listed), Field(max_length=6)] | None = None  # [] for none
    time_format: str | None = None
    series: Column | None = None
    missing: Annotated[list[str | int | float], BeforeValidator(_listed)] = []  # noqa: RUF012
    delimiter: Annotated[str, Field(pattern=r"^[\t -!#-/:-@\\^_|~]$")] | None = None
    decimal: Literal[".", ","] | None = None
    encoding: Annotated[str, AfterValidator(_check_encoding)] | None = None
    header: Annotated[Any, PlainValidator(_check_header)] = None
    sheet: Column | None = None
    duplicates: Literal["error", "first", "last"] = "error"
    max_gap: Natural | None = None
    window: Count = 32
    stride: Count = 1
    future_inputs: Columns = []  # noqa: RUF012
    static: Columns = []  # noqa: RUF012
    calendar: Annotated[Any, PlainValidator(_check_calendar)] = False
    scale_by: Literal["all", "series"] = "all"
    carry: bool = False

    tasks: ClassVar[tuple[str, ...]] = ("forecast", "regression", "classification")

    @model_validator(mode="after")
    def _keys_agree(self) -> "TableSpec":
        for key in ("future_inputs", "static"):
            for name in set(getattr(self, key)) & set(self.targets):
                raise invalid(f"{name!r} is a target, so the model would read its answer. Remove it from {key}.", key)
        if self.carry and self.stride != 1:
            raise invalid("with carry, each window starts where the last one ended. Remove stride.", "stride")
        if self.scale_by == "series" and not self.scale:
            raise invalid("scale_by: series needs scale: true.", "scale_by")
        return self

    def prepare(self, goal: Goal, given: Any) -> Dataset:
        from rnnjax._src.data.table import cached

        return cached.prepare(self, goal, given)

    def labelled(self, schema: Schema, goal: Goal, source: Any) -> Examples:
        from rnnjax._src.data.table import windows

        return windows.held_out(self, schema, goal, windows.read_series(self, schema, source))

    def query(self, schema: Schema, goal: Goal, source: Any, names: list[str]) -> Query:
        from rnnjax._src.data.table import queries

        return queries.query(self, schema, goal, source, names)

    def steps(self, schema: Schema, chunk: Any) -> Steps:
        from rnnjax._src.data.table import queries

        return queries.steps(self, schema, chunk) if queries.is_table(schema, chunk) else super().steps(schema, chunk)
