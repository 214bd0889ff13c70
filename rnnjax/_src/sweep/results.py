"""`Sweep`: what came of a sweep."""

import collections
import functools
import json
import math
import os
import statistics
from pathlib import Path
from typing import TYPE_CHECKING, Any

from flax import nnx

from rnnjax._src.api.contents import RunContents, read_run
from rnnjax._src.api.run import Run
from rnnjax._src.base.errors import RunError
from rnnjax._src.base.log import note
from rnnjax._src.report.page import card, table, tag
from rnnjax._src.sweep.directory import SweepDirectory
from rnnjax._src.sweep.space import sign_of
from rnnjax._src.sweep.study import TrialResult
from rnnjax._src.tasks.task import Objective

if TYPE_CHECKING:
    import pandas as pd

SHOWN_TRIALS = 10
_STATES_BEST_FIRST = ("complete", "pruned", "failed")
Trials = list[TrialResult]


def _setting(trial: TrialResult) -> str:
    """Returns a key that is the same for trials that differ only in a swept seed."""
    if "seed" in trial["params"]:
        return json.dumps({**trial["params"], "seed": None})
    return json.dumps(trial["id"])


def with_spread(trials: Trials, may_be_zero: bool) -> Trials:
    """Adds the mean and the standard deviation over seeds: a trial's repeats, and trials that differ only in seed.

    Without `may_be_zero`, seeds that all give one value are taken to have had no effect, and get no spread.
    """
    values_by_setting: dict[str, list[float]] = collections.defaultdict(list)
    for trial in trials:
        if trial["state"] == "complete":
            values_by_setting[_setting(trial)] += trial.get("values", [trial["value"]])
    spreads = {
        setting: {"seeds": len(values), "mean": statistics.fmean(values), "std": statistics.stdev(values)}
        for setting, values in values_by_setting.items()
        if len(values) > 1 and (may_be_zero or not math.isclose(min(values), max(values), rel_tol=1e-6))
    }
    return [trial | spreads.get(_setting(trial), {}) if trial["state"] == "complete" else trial for trial in trials]


def with_fold_means(trials: Trials, folds: int) -> Trials:
    """Adds the mean and the standard deviation over the folds, to each trial whose folds are all complete."""
    values_by_setting: dict[int, list[float]] = collections.defaultdict(list)
    for trial in trials:
        if trial["state"] == "complete":
            values_by_setting[trial["id"] // folds].append(trial["value"])
    spreads = {
        setting: {"folds": folds, "mean": statistics.fmean(values), "std": statistics.stdev(values)}
        for setting, values in values_by_setting.items()
        if len(values) == folds
    }
    return [trial | spreads.get(trial["id"] // folds, {}) for trial in trials]


def ranked(trials: Trials, sign: int) -> Trials:
    """Sorts trials: the complete ones, best first; then the pruned ones, longest lived first; then the failed ones.

    `sign` is 1 if a lower value is better, and -1 if a higher one is. A trial with all its folds goes by their mean.
    """

    def order(trial: TrialResult) -> tuple[int, float, bool, float]:
        share_trained = trial.get("share", 0) if trial["state"] == "pruned" else 0
        value = trial["mean"] if "folds" in trial else trial["value"]
        return _STATES_BEST_FIRST.index(trial["state"]), -share_trained, "folds" not in trial, sign * (value or 0)

    return sorted(trials, key=order)


def best_first(summary: dict[str, Any]) -> Trials:
    """Returns the trials of a sweep's summary in the order of their rank."""
    return ranked(summary["trials"], _stored_sign(summary))


def _stored_sign(summary: dict[str, Any]) -> int:
    """Returns the direction in which a sweep ranked its trials. The task that declares it may not be imported."""
    if "higher_is_better" in summary:
        return -1 if summary["higher_is_better"] else 1
    # An older summary shows it by the trial that it names as the best.
    values = {trial["value"] for trial in summary["trials"] if trial["state"] == "complete"}
    if len(values) > 1:
        return -1 if summary["best"]["value"] == max(values) else 1
    return sign_of(summary["metric"])


def as_row(trial: TrialResult) -> dict[str, object]:
    """Flattens a trial for a table. A parameter that is a list or a mapping becomes JSON."""
    row = {"id": trial["id"], "state": trial["state"], "value": trial["value"]}
    for key, value in trial["params"].items():
        row[key] = json.dumps(value) if isinstance(value, list | dict) else value
    return row | {key: trial[key] for key in ("mean", "std", "seeds", "folds", "steps", "reason") if key in trial}


def read_trial(folder: Path, model: nnx.Module | None, objective: Objective | None = None) -> RunContents:
    """Opens one of a sweep's kept runs."""
    try:
        return read_run(folder, model, objective)
    except RunError as error:
        raise RunError(f"{error} To open the sweep without that trial's weights, delete {folder}.") from None


class Sweep:
    """The ranked trials of a sweep and the runs of its best few, as `rnnjax.sweep` returns them.

    Attributes:
        summary: the dict that `rnnjax sweep --json` prints.
        runs: {trial id: Run} for the best few trials, best first.
        path: the sweep's directory, or None.
    """

    def __init__(self, summary: dict[str, Any], runs: dict[int, Run], path: Path | None) -> None:
        self.summary = summary
        self.runs = runs
        self.path = path

    @classmethod
    def load(
        cls, path: str | os.PathLike[str], *, model: nnx.Module | None = None, objective: Objective | None = None
    ) -> "Sweep":
        """Opens the directory of a finished sweep. `model` and `objective` are as for `rnnjax.load`."""
        directory = SweepDirectory(path)
        summary = directory.summary()
        runs = {}
        for trial in best_first(summary):
            folder = directory.trials / str(trial["id"])
            if folder.is_dir():
                runs[trial["id"]] = Run(read_trial(folder, model, objective))
            elif summary["best"] and trial["id"] == summary["best"]["id"]:
                note(f"there is no {folder}, so the best trial has no weights here.")
        return cls(summary, runs, directory.path)

    @property
    def best(self) -> dict[str, Any]:
        """The best complete trial: its "id", "params" and "value"."""
        return self.summary["best"]

    @functools.cached_property
    def results(self) -> "pd.DataFrame":
        """A row for each trial, best first."""
        import pandas as pd

        frame = pd.DataFrame(map(as_row, best_first(self.summary)))
        return frame.astype({name: "Int64" for name in ("seeds", "folds", "steps") if name in frame})

    def __repr__(self) -> str:
        best = "none complete"
        if self.best and "folds" in self.best:
            best = f"{self.summary['metric']} {self.best['mean']:.4g} over the folds of trial {self.best['id']}"
        elif self.best:
            best = f"{self.summary['metric']} {self.best['value']:.4g} in trial {self.best['id']}"
        return f"<rnnjax.Sweep: {len(self.summary['trials']):,} trials, {best}, {self.path or 'in memory'}>"

    def _repr_html_(self) -> str:
        heading = f"<p>{tag('strong', repr(self).strip('<>'))}</p>"
        leaders = table([as_row(trial) for trial in best_first(self.summary)[:SHOWN_TRIALS]])
        rest = tag("p", f"Trials {list(self.runs)} are in .runs, and .results lists them all.")
        return card([heading, leaders, rest])
