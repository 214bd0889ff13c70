"""Trains a finished run's model again from the start, on all rows and for the number of steps that was best."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from rnnjax._src.api.contents import RunContents
from rnnjax._src.api.session import opened_session
from rnnjax._src.base.log import held_notes, note, say
from rnnjax._src.config.root import read_config
from rnnjax._src.data.source import Dataset
from rnnjax._src.data.splits import SPLITS
from rnnjax._src.runtime import distributed
from rnnjax._src.storage.run_directory import RunDirectory
from rnnjax._src.training.job import prepare_data

_KEYS_OF_HELD_OUT_DATA = ("val_path", "test_path", "folds", "fold")
_KEYS_OF_VALIDATION = ("epochs", "patience", "monitor", "monitor_mode", "callbacks", "log_to", "refit")


def _config_on_all_rows(run: RunContents) -> dict[str, Any]:
    document = run.predictor.config.model_dump()
    document["data"] = {key: value for key, value in document["data"].items() if key not in _KEYS_OF_HELD_OUT_DATA}
    document["data"]["split"] = [1.0]
    document["train"] = {key: value for key, value in document["train"].items() if key not in _KEYS_OF_VALIDATION}
    document["train"]["steps"] = run.summary["best_step"]
    optimizer = document["optimizer"]
    if optimizer["schedule"] == "plateau":  # which needs validation data, so the rate falls as far, but smoothly
        rates = [record["lr"] for record in run.saved_run.records if record["step"] <= run.summary["best_step"]]
        optimizer |= {"schedule": "exponential", "final_lr_fraction": min(rates[-1] / max(rates), 1.0)}
    return document


def train_again(run: RunContents, data: object, out: Path | None) -> RunContents:
    """Trains a new model like this run's on all of `data`, or goes on with one that was begun in `out`."""
    with opened_session(
        _config_on_all_rows(run),
        data=data,
        model=run.module,
        objective=run.passed_objective,
        out=out,
        resume=out is not None and RunDirectory(out).started,
    ) as session:
        session.train(profile=False)
        refitted = session.finish()
    if "verdict" not in refitted.summary:  # a person at a prompt has stopped it
        raise KeyboardInterrupt
    return refitted


def with_refit(run: RunContents, dataset: Dataset) -> RunContents:
    """Does what `train.refit` asks of a run that has been scored, and records that in its summary."""
    data = run.data
    if isinstance(data, Mapping) and "train" in data and set(data) <= set(SPLITS):
        data = data["train"]
    examples = 0
    if not dataset.live:
        with held_notes():
            examples = len(prepare_data(read_config(_config_on_all_rows(run), (), data), data).splits["train"])
    if examples <= len(dataset.splits["train"]):
        note("train.refit: data.split has held nothing back from the training data, so there is nothing to add.")
        return _recorded(run, None)

    steps = run.summary["best_step"]
    say(f"refit: training again on all {examples:,} examples, for the best number of steps, {steps:,}.")
    with held_notes():  # the first model has given the same
        refitted = train_again(run, data, RunDirectory(run.path).refit(steps).path if run.path else None)
    return dataclasses.replace(_recorded(run, {"steps": steps, "examples": examples}), refitted=refitted)


def _recorded(run: RunContents, refit: dict[str, int] | None) -> RunContents:
    summary = {**run.summary, "refit": refit}
    if run.path and distributed.leads() and summary != run.summary:
        directory = RunDirectory(run.path)
        (run.path / "report.html").unlink(missing_ok=True)
        directory.write_summary(summary)
        directory.remove_other_refits(kept=directory.refit_of(summary))
    return dataclasses.replace(run, summary=summary)


def without_refit(run: RunContents) -> RunContents:
    """Takes a refit out of the summary of a run whose config no longer asks for one."""
    return _recorded(run, None) if run.summary.get("refit") else run
