"""`rnnjax init` looks at a data file and writes a config that trains as it stands."""

import contextlib
import copy
import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any, cast

from rnnjax._src.base.errors import ConfigError, DataError, suggest
from rnnjax._src.base.files import write_output
from rnnjax._src.base.log import held_notes
from rnnjax._src.base.yaml_documents import parse_yaml
from rnnjax._src.cli.init.draft import Draft, name_or_number, one_or_list
from rnnjax._src.cli.init.forecasts import patch_steps
from rnnjax._src.cli.init.sequences import guess_sequences, guess_tsf, guess_wide, is_arff_of_sequences
from rnnjax._src.cli.init.tables import guess_order, guess_table
from rnnjax._src.cli.init.tagged import guess_tagged, is_tagged_text
from rnnjax._src.config.defaults import data_type
from rnnjax._src.config.overrides import apply_override
from rnnjax._src.config.root import Config, read_config
from rnnjax._src.data.readers.columns import Table
from rnnjax._src.data.readers.delimited import Delimited
from rnnjax._src.data.readers.dialect import Dialect
from rnnjax._src.data.readers.files import files_of, has_suffix
from rnnjax._src.data.readers.grid import folded
from rnnjax._src.data.readers.row_blocks import TooManyCellsError
from rnnjax._src.data.readers.table import read_table
from rnnjax._src.data.readers.wide import to_long
from rnnjax._src.data.schema import TargetLayout
from rnnjax._src.data.source import Dataset
from rnnjax._src.data.table.reading import request_of
from rnnjax._src.data.table.spec import TableSpec
from rnnjax._src.data.table.times import find_time_columns
from rnnjax._src.tasks.task import StartingValues
from rnnjax._src.training.job import build_job, prepare_data

_TABLE_SUFFIXES = {".csv", ".tsv", ".xlsx", ".parquet", ".feather", ".arrow", ".jsonl", ".json", ".arff"}
_KEYS_OF_TABLES_ALONE = ("header", "decimal", "sheet", "missing", "replace")
_KEYS_OF_TEXTS_ALONE = ("text", "label", "source", "target", "tokenizer")
_SAMPLED_ROWS = 1000


def init(
    file: str,
    *,
    targets: list[str],
    output: str | None,
    overrides: Sequence[str],
    task: str | None,
    series: str | None,
    horizon: int | None,
) -> dict[str, Any]:
    """Writes a config for this file, and returns what `rnnjax init --json` prints. What is None is guessed."""
    path = _config_path(file, output)
    draft = Draft({"data": {"path": file}})
    for key, value in {"task.type": task, "data.series": series, "task.horizon": horizon}.items():
        if value is not None:
            draft.guess(key, value)
    for override in overrides:
        if override.startswith(("data.", "task.")):  # these steer the guesses
            apply_override(draft.document, override)

    with held_notes() as notes:
        _guess_data(draft, file, targets)
        config = read_config(draft.document, (), None)
        draft.guess("task.type", config.task.type, "the usual task for such data")
        dataset = prepare_data(config, None)
        _guess_training(draft, config, dataset)
        for override in overrides:
            apply_override(draft.document, override)
        text = draft.text()
        build_job(read_config(parse_yaml(text, str(path)), (), None), dataset)  # so that no bad config is written
    write_output(path, text)
    return {"output": str(path), "config": draft.document, "guesses": [*draft.guesses(), *notes]}


def _config_path(file: str, output: str | None) -> Path:
    """Returns where to write the config, which by default is named after the data."""
    first = Path(file) if Path(file).is_dir() else files_of(file)[0]
    name = first.name.partition(".")[0] or "config"
    path = Path(output or f"{name}.yaml")
    if path.exists():
        raise ConfigError(f"{path} already exists. Remove it, or choose another name with -o.")
    return path


def _guess_data(draft: Draft, file: str, targets: list[str]) -> None:
    """Fills in the `data` section, and the task where the data suggests one."""
    table_is_meant = not is_arff_of_sequences(file) if has_suffix(file, ".arff") else bool(targets)
    kind = draft.value("data.type") or data_type(file, None, table_is_meant)
    if kind == "conll" or (kind == "table" and is_tagged_text(draft, file)):
        guess_tagged(draft, file, targets)
    elif kind in ("arrays", "ucr", "images"):
        draft.guess("data.type", kind, "from the file's name")
        guess_sequences(draft, file)
    elif has_suffix(file, ".tsf"):
        guess_tsf(draft, file)
        _guess_columns(draft, file, targets or ["value"])
    elif draft.target_layout is TargetLayout.NEXT_TOKEN or not (targets or _looks_like_a_table(file)):
        draft.guess("data.type", "text", "no target is named, so the model learns to continue the text")
        characters = sum(path.stat().st_size for path in files_of(file))
        draft.guess("data.window", min(max(characters // 400, 8), 128), "characters between updates")
    else:
        _guess_columns(draft, file, targets)


def _looks_like_a_table(file: str) -> bool:
    """Says whether a file has a table's suffix, or cells of which at least half are numbers or dates."""
    first = files_of(file)[0]
    if any(folded(suffix) in _TABLE_SUFFIXES for suffix in first.suffixes):
        return True
    with contextlib.suppress(DataError), held_notes():
        typed = Delimited(first, Dialect(), ()).layout.typed
        return 2 * typed.sum() >= len(typed)
    return False


def _guess_columns(draft: Draft, file: str, targets: list[str]) -> None:
    """Reads a file of rows, and takes it for a table of measurements or for one of texts."""
    if draft.value("data.wide"):
        draft.guess("data.series", "series")
        draft.guess("data.time", "time")
    keys = {key: value for key, value in draft.document["data"].items() if key not in _KEYS_OF_TEXTS_ALONE}
    config = read_config({"data": {**keys, "type": "table", "targets": targets or ["?"]}}, (), None)
    spec = cast(TableSpec, config.data)
    try:
        table = read_table(file, dataclasses.replace(request_of(spec), match_names=False))
    except TooManyCellsError:
        # Text is full of commas, which are no fault once it is known to be text.
        if targets and _reads_as_text(draft, targets[0]):
            _guess_text(draft, None, targets[0], None)
            return
        raise
    if spec.wide:
        table = to_long(table, request_of(spec).wanted)
        targets = ["value"]
    elif draft.target_layout in (None, TargetLayout.FUTURE) and guess_wide(draft, table, targets):
        _guess_columns(draft, file, [])
        return
    if not targets:
        raise ConfigError(f"name the column to predict with --target. {suggest('', table.frame.columns)}")
    if targets[0].isdecimal() and targets[0] not in table.frame and "header" not in keys:
        draft.guess("data.header", False, "the target is given by its number")
        _guess_columns(draft, file, targets)
        return

    targets = [_column_name(table, name, "--target") for name in targets]
    if spec.series:
        draft.document["data"]["series"] = one_or_list(_series_names(table, spec.id_columns))
    text_column = _text_column(table, targets[0], draft.target_layout)
    if text_column is not None:
        _guess_text(draft, table, targets[0], text_column)
    else:
        draft.guess("data.type", "table")
        draft.guess("data.targets", targets)
        guess_table(draft, guess_order(draft, table, targets), targets)


def _column_name(table: Table, name: str, flag: str) -> str:
    """Returns the table's own name for a column, which the user may have typed in another case."""
    if name not in table.frame:
        by_folded_name = {folded(column): column for column in table.frame}
        name = by_folded_name.get(folded(name), name)
    return table.column(name, flag).name


def _series_names(table: Table, names: list[str]) -> list[str]:
    """Returns the table's own names for the id columns, which `--series` may have joined with commas."""
    if len(names) == 1 and names[0] not in table.frame:
        names = names[0].split(",")
    return [_column_name(table, name, "--series") for name in names]


def _is_prose(table: Table, name: str) -> bool:
    """Says whether a column holds free text, and not numbers or a few labels."""
    cells = table.frame[name][:_SAMPLED_ROWS].dropna()
    return cells.dtype.kind == "O" and cells.nunique() > max(len(cells) / 4, 20) and table.numeric_share(name) < 0.5


def _mean_spaces(table: Table, name: str) -> float:
    """Counts the gaps between words in an average cell of a column."""
    return table.frame[name][:_SAMPLED_ROWS].str.count(r"\s+").mean()


def _text_column(table: Table, target: str, layout: TargetLayout | None) -> str | None:
    """Names the column of texts from which to predict the target, or returns None if this is no table of texts."""
    frame = table.frame
    others = [name for name in frame if name != target]
    prose = [name for name in others if _is_prose(table, name)]
    prose.sort(key=lambda name: -frame[name][:_SAMPLED_ROWS].str.len().mean())
    times = find_time_columns(table, [target])
    texts = [name for name in prose if name not in times]
    if not texts or layout in (TargetLayout.FUTURE, TargetLayout.NUMBERS):
        return None

    numbers = [name for name in others if frame[name].dtype.kind == "f"]
    has_sentences = _mean_spaces(table, texts[0]) >= 2
    if (times or numbers) and not has_sentences:
        return None
    has_few_labels = frame[target].nunique() <= max(len(frame) // 20, min(len(frame) // 4, 10))
    if _is_prose(table, target) or (has_few_labels and len(numbers) < 2):
        return texts[0]
    return None


def _guess_text(draft: Draft, table: Table | None, target: str, text_column: str | None) -> None:
    """Describes pairs of texts, or texts with labels. Without a table, their reader finds the column of texts."""
    if draft.value("task.type") is None:
        are_pairs = table is not None and _is_prose(table, target)
    else:
        are_pairs = draft.target_layout is TargetLayout.TEXT
    if are_pairs:
        draft.guess("data.type", "pairs", "the target is text that goes with another text")
        if table is not None and text_column is not None and _mean_spaces(table, text_column) < 0.5:
            draft.guess("data.tokenizer", "char", "the sources are single words")
        text_key = "data.source"
        target_key = "data.target"
    else:
        draft.guess("data.type", "documents", "each row is a text with a label")
        text_key = "data.text"
        target_key = "data.label"
    for key in _KEYS_OF_TABLES_ALONE:
        draft.document["data"].pop(key, None)
    if text_column is not None:
        draft.guess(text_key, name_or_number(text_column), "the column with the most text")
    draft.guess(target_key, name_or_number(target))


def _reads_as_text(draft: Draft, target: str) -> bool:
    """Tries the reader of texts on a file that is no table, and says whether it finds sentences and few labels."""
    attempt = copy.deepcopy(draft)
    _guess_text(attempt, None, target, None)
    with contextlib.suppress(DataError, ConfigError), held_notes():
        dataset = prepare_data(read_config(attempt.document, (), None), None)
        examples = dataset.splits["train"]
        has_sentences = examples.abstract_batch(1).x.shape[1] >= 5
        return has_sentences and len(dataset.schema.classes or ()) < len(examples) / 10
    return False


def _guess_model(draft: Draft, config: Config, dataset: Dataset, start: StartingValues) -> None:
    """Fills in one recurrent layer, and before it a layer of patches if a forecast's window is long."""
    encoder: dict[str, object] = {"type": "gru", "size": start.size, "name": "encoder"}
    if draft.value("data.type") != "table":  # the examples are whole sequences, not windows on the past
        if start.bidirectional and not draft.value("data.next_step"):
            encoder["bidirectional"] = True
        for key, (value, reason) in start.whole_sequence_keys.items():
            draft.guess(f"task.{key}", value, reason)

    patch = 1
    if _is_forecast(draft):
        patch = patch_steps(config.data.trained_window() or 1, config.task.target_spec().seasons_in(dataset.schema))
    reason = f"sized for {len(dataset.splits['train']):,} training examples"
    if patch == 1:
        draft.guess("model", [encoder], reason)
    else:
        patches = {"type": "conv1d", "size": start.size, "stride": patch, "activation": "relu", "name": "patches"}
        draft.guess("model", [patches, encoder], f"{reason}, and reading the window in patches of {patch} steps")


def _is_forecast(draft: Draft) -> bool:
    return draft.value("data.type") == "table" and draft.target_layout is TargetLayout.FUTURE


def _guess_training(draft: Draft, config: Config, dataset: Dataset) -> None:
    """Fills in the model, the optimizer and the length of training, from the task's starting values."""
    examples = len(dataset.splits["train"])
    start = config.task.starting_values(examples, dataset.splits["train"].layout.span)
    _guess_model(draft, config, dataset, start)
    learning_rate = 0.003 if start.size > 32 else 0.01
    draft.guess("optimizer", {"type": "adamw", "lr": learning_rate, "schedule": "cosine", "clip_norm": 1.0})

    thirty_epochs = round(30 * examples / start.batch_size, -2)
    steps = int(min(max(thirty_epochs, 500), start.most_steps))
    train: dict[str, object] = {"batch_size": start.batch_size, "steps": steps, "eval_every": steps // 20}
    if "val" not in dataset.splits:
        draft.guess("train", train)
    elif _is_forecast(draft):
        reason = "it stops early once validation no longer improves, and then trains again on all rows"
        draft.guess("train", train | {"patience": 6, "refit": True}, reason)
    else:
        draft.guess("train", train | {"patience": 6}, "it stops early once validation no longer improves")
