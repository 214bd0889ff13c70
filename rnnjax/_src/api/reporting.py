"""Writes a finished run's report.html: the verdict, the task's section, the model, losses, data and cost."""

import contextlib
import datetime
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from jaxtyping import PyTree

from rnnjax._src.api.contents import RunContents
from rnnjax._src.base.errors import DataError
from rnnjax._src.base.files import write_atomically
from rnnjax._src.base.log import held_notes
from rnnjax._src.base.spec import Spec
from rnnjax._src.base.wording import format_bytes, list_some, plural
from rnnjax._src.data.batching.examples import Examples
from rnnjax._src.data.schema import Schema
from rnnjax._src.data.source import Dataset
from rnnjax._src.planner.memory_report import TooLarge
from rnnjax._src.report.cards import SPLIT_NAMES, scores_table
from rnnjax._src.report.charts import loss_curves
from rnnjax._src.report.page import page, table, tag
from rnnjax._src.report.sections import render_section
from rnnjax._src.storage.run_directory import RunDirectory
from rnnjax._src.tasks.report_section import Comparison, TableViews
from rnnjax._src.tasks.sampling import Sampling
from rnnjax._src.training.summary import Summary

_LISTED_COLUMNS = 30
COMPARED_VALUES = 2**20  # the most targets, times their classes, that a report brings to the host


def write_report(run: RunContents, dataset: Dataset, folder: Path) -> None:
    """Writes report.html into the run's folder."""
    summary = run.summary
    task = run.predictor.bundle.task
    parts = [f"<p>{tag('strong', summary['verdict'])}</p>", scores_table(summary, task.scorecard())]
    with held_notes(), contextlib.suppress(TooLarge):  # a model that needs several devices
        parts += render_section(task.report_section(_ReportedRun(run, dataset)))
    parts += _model_section(run)
    if run.saved_run.records:
        parts += loss_curves(run.saved_run.records, summary["best_step"])
    parts += [tag("h2", "Data"), _splits_table(dataset), *(tag("p", text) for text in dataset.notes)]
    parts += [tag("h2", "Time and memory"), _cost_table(summary)]
    write_atomically(folder / "report.html", page(f"Run {folder.absolute().name}", parts))


class _ReportedRun:
    """Answers what a task asks of its run, as `tasks.report_section.TrainedRun` describes."""

    def __init__(self, run: RunContents, dataset: Dataset) -> None:
        self._run = run
        self._predictor = run.predictor
        self._params = run.params
        self._dataset = dataset
        self._split = "test" if "test" in dataset.splits else "val"
        self.held_out: Examples | None = dataset.splits.get(self._split)
        self.summary: Mapping[str, Any] = run.summary
        self.baseline_scores: Mapping[str, Mapping[str, float]] = run.summary["baselines"]

    def predict(self, examples: Examples) -> PyTree:
        return self._predictor.outputs(self._params, examples)

    def compare(self) -> Comparison | None:
        examples = self.held_out
        if examples is None:
            return None
        targets = examples.abstract_batch(1).y
        assert targets is not None
        values_per_example = targets.size * max(len(self._dataset.schema.classes or ()), 1)
        first = examples.first(max(COMPARED_VALUES // values_per_example, 1))
        output, baselines, y, mask = self._predictor.outputs(self._params, first, "compare")

        origin = f"the {SPLIT_NAMES[self._split]} split"
        if self._split in self._dataset.spans:
            origin += f", from {self._dataset.spans[self._split][0]}"
        return Comparison(output=output, baselines=baselines, y=y, mask=mask, origin=origin, held_out=len(examples))

    def table_views(self) -> TableViews | None:
        """Also stores the calibration that it makes on the way, so that a backtest needs no training data."""
        run = self._run
        if not self._dataset.schema.columns or run.predictor.config.data.as_table(run.data) is None:
            return None
        from rnnjax._src.api.backtest import calibration, rolling, views  # which import pandas

        try:
            splits = rolling.read_splits(run)
        except DataError:  # the file has gone or changed since training began
            return None
        usual_errors = calibration.calibrate(run, splits)
        assert run.path is not None
        RunDirectory(run.path).write_calibration(usual_errors.model_dump())
        return views.table_views(run, splits, usual_errors)

    def generate(self, *, length: int, seed: int, sampling: Sampling) -> str:
        return self._predictor.generate(self._params, "", length=length, seed=seed, sampling=sampling)


def _model_section(run: RunContents) -> list[str]:
    """Describes what the model reads and predicts, and its layers with their weights."""
    bundle = run.predictor.bundle
    schema = bundle.task.schema
    parts = [tag("h2", "Model"), tag("p", _inputs_and_targets(schema, run.predictor.config.data.trained_window()))]
    task_keys = _settings(bundle.task.spec)
    if task_keys:
        parts.append(tag("p", f"The task is {bundle.task.spec.type}, with {task_keys}."))
    settings = {spec.name: {"type": spec.type, "settings": _settings(spec)} for spec in run.predictor.config.model}
    rows = []
    for name in dict.fromkeys([*(spec.name for spec in bundle.network.specs), *bundle.network.with_weights]):
        sizes = [like.size for weight, like in bundle.network.shapes.items() if weight.partition("/")[0] == name]
        rows.append(
            {"layer": name, "type": "", "settings": "", **settings.get(name, {}), "parameters": f"{sum(sizes):,}"}
        )
    parts.append(table(rows))
    if run.refitted:
        refit = run.summary["refit"]
        remark = (
            "The scores are those of a model that has seen no held-out row. Predictions come from a second one, "
            f"trained on all {refit['examples']:,} examples for {refit['steps']:,} updates."
        )
        parts.append(tag("p", remark))
    return parts


def _settings(spec: Spec) -> str:
    """Lists a layer's size, and the keys that are not at their defaults."""
    shown = spec.model_dump(mode="json", include={"size"})
    shown |= spec.model_dump(mode="json", exclude={"type", "name"}, exclude_defaults=True)
    return ", ".join(f"{key}: {value if isinstance(value, str) else json.dumps(value)}" for key, value in shown.items())


def _inputs_and_targets(schema: Schema, window: int | None) -> str:
    if schema.arrays:
        return f"It reads the arrays {list_some(list(schema.arrays))}."
    if schema.vocab:
        return f"It reads tokens from a vocabulary of {schema.vocab:,}."
    if not schema.columns:
        return f"It reads {plural(schema.width, 'feature')} at each step."
    inputs = list(schema.inputs)
    for name, levels in schema.categories.items():
        inputs.append(f"{name} ({len(levels):,} categories{', embedded' if name in schema.embedded else ''})")
    rows = f"the latest {plural(window, 'row')}" if window else "all rows so far"
    ahead = f"the next {plural(schema.horizon, 'step')} of " if schema.horizon else ""
    text = f"It predicts {ahead}{_joined(schema.targets)} from {rows} of {_joined(inputs)}."
    if schema.future_features:
        known = [schema.features[place] for place in schema.future_features]
        text += f" It also reads {_joined(known)} for the steps ahead."
    return text


def _joined(names: list[str]) -> str:
    rest = f" and {len(names) - _LISTED_COLUMNS:,} more" if len(names) > _LISTED_COLUMNS else ""
    return ", ".join(names[:_LISTED_COLUMNS]) + rest


def _splits_table(dataset: Dataset) -> str:
    rows = []
    for split, name in SPLIT_NAMES.items():
        if split not in dataset.splits or (split == "train" and dataset.live):
            continue
        row = {"split": name, "examples": f"{len(dataset.splits[split]):,}"}
        if split in dataset.spans:
            row["from"], row["to"] = dataset.spans[split]
        rows.append(row)
    return table(rows)


def _cost_table(summary: Summary) -> str:
    timing = summary["timing"]
    row = {
        "device": summary["plan"]["hardware"],
        "updates": f"{summary['steps']:,}",
        "training": _duration(timing.get("train_s", 0)),
        "compiling": _duration(timing.get("compile_s", 0)),
        "validating": _duration(timing.get("evaluation_s", 0)),
        "planned memory": format_bytes(summary["plan"]["memory"]["peak_bytes"]),
    }
    for holder in ("process", "device"):
        peak = timing.get(f"{holder}_peak_bytes")
        if peak:
            row[f"{holder} peak"] = format_bytes(peak)
    return table([row])


def _duration(seconds: float) -> str:
    if seconds < 99.5:  # which two digits hold without an exponent
        return f"{seconds:.2g} s"
    return str(datetime.timedelta(seconds=round(seconds)))
