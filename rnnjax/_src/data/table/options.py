"""Declares the config keys of `table` data, and checks their values."""

import math
from typing import Annotated, Any, Literal, get_args

from pydantic import AfterValidator, BeforeValidator, Field, PlainValidator, model_validator

from rnnjax._src.base.errors import suggest
from rnnjax._src.base.spec import Count, Natural, as_list, invalid, listed
from rnnjax._src.base.text_files import Encoding
from rnnjax._src.data.readers.cell_rules import BLANK, CellRules
from rnnjax._src.data.schema import Schema
from rnnjax._src.data.source import FileSpec

Cycle = Literal["hour", "weekday", "day", "month"]


def _number_as_name(name: object) -> object:
    """Lets a column of a file without a header be named by its number."""
    return str(name) if type(name) is int else name


def _check_distinct(names: list[str]) -> list[str]:
    for name in names:
        if names.count(name) > 1:
            raise invalid(f"{name!r} is named twice. Remove one.")
    return names


def _check_series(given: object) -> str | list[str] | None:
    if given is None or given == []:
        return None
    names = [str(name) for name in as_list(given) if type(name) in (str, int)]
    if len(names) != len(as_list(given)):
        raise invalid(f"expected the name of a column, or a list of names, but got {given!r}.")
    return names[0] if len(names) == 1 else _check_distinct(names)


def _check_calendar(given: object) -> bool | list[Cycle]:
    if isinstance(given, bool):
        return given
    names = as_list(given)
    known = get_args(Cycle)
    for name in names:
        if name not in known:
            raise invalid(f"expected true, false or a list of features, but got {name!r}. {suggest(name, known)}")
    return names


def _check_header(given: object) -> object:
    is_line = type(given) is int and given > 0
    if not (is_line or given is None or given is False):
        raise invalid(f"expected the header's line, from 1, or false for none, but got {given!r}.")
    return given


Cell = str | int | float
Markers = list[Cell] | dict[str, list[Cell]]
Replacements = dict[str, Cell | dict[str, Cell]]


def _check_cell(given: object) -> Cell:
    if isinstance(given, str) or (isinstance(given, int | float) and type(given) is not bool and math.isfinite(given)):
        return given
    raise invalid(f"expected a number or a text, but got {given!r}. Put quotes around it if it is a text.")


def _check_missing(given: object) -> Markers:
    if isinstance(given, dict):
        return {str(name): list(map(_check_cell, as_list(markers))) for name, markers in given.items()}
    return list(map(_check_cell, as_list(given)))


def _check_replace(given: object) -> Replacements:
    if not isinstance(given, dict):
        raise invalid(f"expected cells with what each stands for, like {{'<1': 0.5}}, but got {given!r}.")
    checked: Replacements = {}
    for key, value in given.items():
        if isinstance(value, dict):
            checked[str(key)] = {str(_check_cell(cell)): _check_cell(new) for cell, new in value.items()}
        else:
            checked[str(_check_cell(key))] = _check_cell(value)
    return checked


Column = Annotated[str, BeforeValidator(_number_as_name, str | int)]
Columns = Annotated[list[Column], listed(str | int), AfterValidator(_check_distinct)]


class TableOptions(FileSpec):
    """Holds the config keys of `table` data, from which the modules that read and encode a table take settings."""

    targets: Annotated[Columns, Field(min_length=1)]
    """The model learns to predict these columns."""
    inputs: Columns | None = None
    """The model reads these columns as its input features.

    By default it reads every other column that tells it something, and in a forecast the targets too.
    """
    categories: Columns = []  # noqa: RUF012
    """These columns are categorical and are one-hot encoded even if they hold numbers. Text columns always are."""
    embed: dict[Column, Count] = {}  # noqa: RUF012
    """These categorical columns get a trained embedding of so many features, like `{store: 8}`, in place of one
    feature for each value. The `series` column may be one of them."""
    time: Annotated[list[Column], listed(str | int), Field(max_length=6)] | None = None
    """This column holds the timestamps or numbers that order the rows. By default it is the first column of dates.

    Give a list like `[Date, Time]` or `[year, month, day]` for a time in several columns, or `[]` to keep the order of
    the file.
    """
    time_format: str | None = None
    """Dates are parsed with this `strptime` format, like `'%d/%m/%Y %H:%M'`. By default the format is guessed."""
    series: Annotated[Any, PlainValidator(_check_series, str | int | list[str | int] | None)] = None
    """This id column, or a list like `[store, item]`, tells the series apart in a table of many (panel data)."""
    group: Column | None = None
    """All rows with the same value in this column, such as a subject or a patient, go to the same split.

    Each series must lie within one group. Without `series`, each group is a series.
    """
    wide: bool = False
    """If true, the table has a series on each row and a column for each step.

    It is read as the columns `series`, `time` and `value`. These are the defaults of `series`, `time` and `targets`.
    """
    missing: Annotated[Markers, PlainValidator(_check_missing, Cell | list[Cell] | dict[str, Cell | list[Cell]])] = []  # noqa: RUF012
    """These values, such as `[-200, 'n.v.']`, mark a missing value, as empty cells, `NA` and `NaN` always do.

    A mapping like `{rain: [-1], co: [-200]}` gives each column its own.
    """
    replace: Annotated[Replacements, PlainValidator(_check_replace, Replacements)] = {}  # noqa: RUF012
    """These cells are read as other values, like `{'<1': 0.5}`, or in one column alone `{rain: {trace: 0.05}}`.

    The cell `''` stands for every blank one.
    """
    delimiter: Annotated[str, Field(pattern=r"^[\t -!#-/:-@\\^_|~]$")] | None = None
    """This character separates the cells of a CSV file. By default it is detected."""
    decimal: Literal[".", ","] | None = None
    """Numbers in the file are written with this decimal separator. By default it is detected."""
    encoding: Encoding | None = None
    """The file is read in this text encoding, like `cp1250`. By default it is detected."""
    header: Annotated[Any, PlainValidator(_check_header, Count | Literal[False] | None)] = None
    """The column names stand on this line, counted from 1, and `false` means no header. By default it is detected."""
    sheet: Column | None = None
    """This sheet of an Excel workbook is read. By default it is the one that has the most of the named columns."""
    duplicates: Literal["error", "first", "last", "all"] = "error"
    """Different rows with the same timestamp are an error, unless this says to keep the `first`, `last` or `all`."""
    max_gap: Natural | None = None
    """A window may span a gap of at most this many missing time steps.

    The default is half the window, and at least 3.
    """
    window: Count = 32
    """The model reads this many consecutive rows at a time. It is the sequence length, or lookback."""
    stride: Count = 1
    """The sliding window moves this many rows from one example to the next."""
    future_inputs: Columns = []  # noqa: RUF012
    """These columns are known in advance (future covariates), so the model also reads them for the rows to forecast."""
    static: Columns = []  # noqa: RUF012
    """These columns have one value for each series (static covariates). The `series` column may be one of them."""
    calendar: Annotated[Any, PlainValidator(_check_calendar, bool | Cycle | list[Cycle])] = False
    """The listed cycles are added to the inputs as calendar features; `day` is the day of the month.

    With `true`, they are those of `hour`, `weekday` and `month` that vary from row to row and repeat in training.
    """
    scale_by: Literal["all", "series"] = "all"
    """In a forecast, `series` normalises each series by its own mean and deviation, where `all` shares one scale."""
    sample_weight: str | None = None
    """This column weighs the loss of each row's targets. It is no input, unless `inputs` lists it."""
    carry: bool = False
    """The hidden state is carried from each window to the next, which makes a stateful RNN.

    The gradient stops between windows: this is truncated backpropagation through time (TBPTT).
    """

    @property
    def id_columns(self) -> list[str]:
        """Returns the columns that tell series apart, of which a table of one series has none."""
        series = self.group if self.series is None else self.series
        return [] if series is None else as_list(series)

    @property
    def categorical(self) -> list[str]:
        """Returns the columns that the config declares to be categories, one-hot or embedded."""
        return [*self.categories, *self.embed]

    def columns_with_rules(self) -> dict[str, str]:
        """Returns the columns that have markers or replacements of their own, each with the key that names it."""
        named = {name: "data.replace" for name, value in self.replace.items() if isinstance(value, dict)}
        if isinstance(self.missing, dict):
            named |= dict.fromkeys(self.missing, "data.missing")
        return named

    def cell_rules(self, schema: Schema | None, name: str) -> CellRules:
        """Returns the rules of a column of the user's. Those for all columns spare the series id."""
        is_measured = name not in (*self.id_columns, self.group)
        missing: list[Cell] = []
        replace: dict[str, str | float] = {}
        if schema is not None and name in schema.blanks:
            replace[BLANK] = schema.blanks[name]
        if isinstance(self.missing, dict):
            missing = self.missing.get(name, [])
        elif is_measured:
            missing = self.missing
        if is_measured:
            replace |= {cell: new for cell, new in self.replace.items() if not isinstance(new, dict)}
        own = self.replace.get(name)
        if isinstance(own, dict):
            replace |= own
        return CellRules(missing=missing, replace=replace)

    def input_rules(self, schema: Schema) -> list[CellRules]:
        own = set(schema.inputs) & set(schema.columns)
        return [self.cell_rules(schema, name) if name in own else CellRules() for name in schema.features]

    @model_validator(mode="after")
    def _keys_agree(self) -> "TableOptions":
        for key in ("future_inputs", "static", "embed"):
            for name in getattr(self, key):
                if name in self.targets:
                    raise invalid(
                        f"{name!r} is a target, so the model would read its answer. Remove it from {key}.", key
                    )
        for name in self.embed:
            if name in self.future_inputs:
                raise invalid(f"{name!r} is known ahead, and such a category is always one-hot. Remove it.", "embed")
        if self.group is not None and self.split_by not in ("auto", "series"):
            raise invalid("with data.group, whole groups are held out at random. Remove split_by.", "split_by")
        if self.group in self.targets:
            raise invalid(f"{self.group!r} is a target, so no split would have the values of another.", "group")
        if self.carry and self.stride != 1:
            raise invalid("with carry, each window starts where the last one ended. Remove stride.", "stride")
        if self.scale_by == "series" and self.scale is not True:
            raise invalid("scale_by: series needs scale: true.", "scale_by")
        return self
