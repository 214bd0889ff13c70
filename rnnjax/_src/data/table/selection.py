"""Chooses a table's input columns, and sorts them into numeric and categorical ones."""

from typing import NamedTuple

import pandas as pd

from rnnjax._src.base.errors import DataError
from rnnjax._src.base.log import note
from rnnjax._src.data.readers.cell_rules import BLANK
from rnnjax._src.data.schema import TargetLayout, TargetSpec
from rnnjax._src.data.table.options import TableOptions
from rnnjax._src.data.table.screening import COUNTS_THE_ROWS, TrainingSample

MAX_GUESSED_LEVELS = 200  # a text column with more is a remark or an id, unless the config says it is a category
NO_EVENT = "(blank)"  # the level of a blank cell in a column of events


class Inputs(NamedTuple):
    """Names the columns that a model reads, as the fields of a `Schema` do."""

    numeric: list[str]
    categories: dict[str, list[str]]
    embedded: dict[str, int]
    blanks: dict[str, str | float]

    def features_of(self, columns: list[str]) -> list[int]:
        """Returns the places in x of the features that these columns become."""
        sources = list(self.numeric)
        for name, levels in self.categories.items():
            sources += [name] * (1 if name in self.embedded else len(levels))
        return [feature for feature, name in enumerate(sources) if name in columns]


def _without_useless(sample: TrainingSample, names: list[str], asked_for: list[str]) -> list[str]:
    """Leaves out the columns that would only mislead the model, unless the config asks for them, and says why."""
    reasons = {name: sample.why_useless(name) for name in names if name not in asked_for}
    useless = {name: reason for name, reason in reasons.items() if reason}
    if len(useless) == len(names):  # a counter is better than no input at all
        useless = {name: reason for name, reason in useless.items() if reason != COUNTS_THE_ROWS}
    for reason in dict.fromkeys(useless.values()):
        listed = ", ".join(repr(name) for name in useless if useless[name] == reason)
        note(f"{sample.table.origin}: not an input, since it {reason}: column {listed}. To use it, list data.inputs.")
    return [name for name in names if name not in useless]


def _measured_columns(
    options: TableOptions, target_spec: TargetSpec, sample: TrainingSample, time: list[str], known_ahead: list[str]
) -> list[str]:
    """Returns `data.inputs`, or else every useful column that has no other part to play."""
    hidden = options.targets
    if target_spec.layout is TargetLayout.FUTURE:  # a forecast reads its targets' history
        hidden = []
    if options.inputs is not None:
        for name in options.inputs:
            if name in hidden:
                raise DataError(f"data.inputs: {name!r} is the target, so the model would read its answer. Remove it.")
        return options.inputs
    taken = (*time, *options.id_columns, *hidden, options.sample_weight, options.group)
    names = [name for name in sample.table.frame if name not in taken or name in options.categorical]
    return _without_useless(sample, names, [*options.targets, *options.categorical, *options.static, *known_ahead])


def _training_levels(options: TableOptions, sample: TrainingSample, name: str) -> list[str]:
    """Returns the sorted levels that a categorical column has in training, or none if it is to be left out."""
    codes, texts, present = sample.panel.table.categories(name)
    seen_codes = pd.unique(codes[present & sample.train])
    levels = sorted(set(texts[seen_codes]))
    where = f"{sample.table.origin}: column {name!r}"
    declared = name in (*options.categorical, *options.id_columns)
    if len(levels) > MAX_GUESSED_LEVELS and not declared and name not in (*options.static, *options.future_inputs):
        note(f"{where} has {len(levels):,} different texts and is not an input. To use it, name it in data.embed.")
        return []
    if len({level.casefold() for level in levels}) < len(levels):
        note(f"{where} has categories that differ only in letter case. They stay apart.")
    if levels and not declared:
        note(f"{where} is read as {len(levels)} categories, such as {levels[0]!r}.")
    return levels


def _is_numeric(options: TableOptions, sample: TrainingSample, name: str) -> bool:
    if name in options.targets:
        return True
    return name not in (*options.categorical, *options.id_columns) and sample.table.numeric_share(name) >= 0.5


def _blank_is_no_event(options: TableOptions, sample: TrainingSample, name: str) -> bool:
    """Tells whether a column lists events, so that a blank cell means that none took place and is no gap."""
    table = sample.table
    rules = table.rules.get(name)
    if rules is None or BLANK in (*rules.missing, *rules.replace) or name in (*options.targets, *options.static):
        return False
    is_known_ahead = name in options.future_inputs
    if not _is_numeric(options, sample, name):
        found = table.categories(name)
        blank = table.reading_blanks_as({name: NO_EVENT}).categories(name).present & ~found.present
        has_one_level = len(set(found.texts[found.codes[found.present]])) == 1
        return bool(blank.any() and (is_known_ahead or has_one_level or blank.mean() > 1 / 4))
    blank = table.frame[name].isna().to_numpy()
    if not blank.any():
        return False
    events = pd.Series(table.numbers(name, "data.inputs")).dropna()
    if events.empty or (events == 0).any():
        return False
    if events.nunique() == 1:
        return bool(events.iloc[0] == 1 or blank.mean() > 1 / 4)
    # A level that is given now and then, such as a price, stays near its last value. The size of an event does not.
    return bool(is_known_ahead and blank.mean() > 1 / 2 and events.diff().var() > events.var())


def choose_inputs(
    options: TableOptions, target_spec: TargetSpec, sample: TrainingSample, time: list[str], known_ahead: list[str]
) -> Inputs:
    """Chooses the columns that the model reads. Those `known_ahead` and the static ones are always among them."""
    for key in ("targets", "inputs", "categories", "embed", "future_inputs"):
        for name in getattr(options, key) or ():
            sample.table.column(name, f"data.{key}")  # raises if there is none
    for name, key in options.columns_with_rules().items():
        sample.table.column(name, key)
    measured = _measured_columns(options, target_spec, sample, time, known_ahead)
    inputs = Inputs(numeric=[], categories={}, embedded={}, blanks={})
    for name in dict.fromkeys([*measured, *known_ahead, *options.static, *options.embed]):
        if _is_numeric(options, sample, name):
            inputs.numeric.append(name)
        elif levels := _training_levels(options, sample, name):
            inputs.categories[name] = levels
            if name in options.embed:
                inputs.embedded[name] = options.embed[name]
        else:
            continue
        if _blank_is_no_event(options, sample, name):
            inputs.blanks[name] = 0.0
            if name in inputs.categories:
                inputs.blanks[name] = NO_EVENT
                inputs.categories[name] = sorted({NO_EVENT, *inputs.categories[name]})
            note(
                f"{sample.table.origin}: column {name!r}: a blank cell is read as no event ({inputs.blanks[name]!r}). "
                f"If it is a gap, to be filled from the row before, set data.missing: {{{name!r}: ['']}}."
            )
    if not inputs.numeric and not inputs.categories:
        raise DataError(f"data.inputs: {sample.table.origin} has no column left to use as an input.")
    return inputs
