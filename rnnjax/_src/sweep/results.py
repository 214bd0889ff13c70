"""`Sweep`: what came of a sweep."""

import collections
import functools
import json
import statistics
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rnnjax._src.run.run import Run
from rnnjax._src.sweep.space import sign_of

if TYPE_CHECKING:
    import pandas as pd

Trials = list[dict[str, Any]]


def with_spread(trials: Trials) -> Trials:
    """Adds the mean and the standard deviation over seeds: a trial's repeats, and trials that differ only in seed."""

    def setting(trial: dict[str, Any]) -> str:
        return json.dumps({**trial["params"], "seed": None} if "seed" in trial["params"] else trial["id"])

    values: dict[str, list[float]] = collections.defaultdict(list)
    for trial in (each for each in trials if each["state"] == "complete"):
        values[setting(trial)] += trial.get("values", [trial["value"]])
    spreads = {
        key: {"seeds": len(each), "mean": statistics.fmean(each), "std": statistics.stdev(each)}
        for key, each in values.items()
        if len(each) > 1
    }
    return [each | spreads.get(setting(each), {}) if each["state"] == "complete" else each for each in trials]


def ranked(trials: Trials, metric: str) -> Trials:
    """Complete trials, best first; then pruned ones, the longest lived first; then failed ones."""

    def place(trial: dict[str, Any]) -> tuple[Any, ...]:
        rung = -trial.get("share", 0) if trial["state"] == "pruned" else 0
        return ["complete", "pruned", "failed"].index(trial["state"]), rung, sign_of(metric) * (trial["value"] or 0)

    return sorted(trials, key=place)


def flat(trial: dict[str, Any]) -> dict[str, Any]:
    params = {key: json.dumps(each) if isinstance(each, list | dict) else each for key, each in trial["params"].items()}
    more = {key: trial[key] for key in ("mean", "std", "seeds", "steps", "reason") if key in trial}
    return {"id": trial["id"], "state": trial["state"], "value": trial["value"], **params, **more}


class Sweep:
    """What `rnnjax.sweep` returns.

    Attributes:
        summary: the dict that `rnnjax sweep --json` prints.
        runs: {trial id: Run} for the best few trials, best first.
        path: the sweep's directory, or None.
    """

    def __init__(self, summary: dict[str, Any], runs: dict[int, Run], path: Path | None) -> None:
        self.summary, self.runs, self.path = summary, runs, path

    @property
    def best(self) -> dict[str, Any]:
        """The best complete trial: its "id", "params" and "value"."""
        return self.summary["best"]

    @functools.cached_property
    def results(self) -> "pd.DataFrame":
        """A row for each trial, best first."""
        import pandas as pd

        frame = pd.DataFrame(map(flat, ranked(self.summary["trials"], self.summary["metric"])))
        return frame.astype({name: "Int64" for name in ("seeds", "steps") if name in frame})

    def __repr__(self) -> str:
        best = f"{self.summary['metric']} {self.best['value']:.4g} in trial {self.best['id']}"
        return f"<rnnjax.Sweep: {len(self.summary['trials']):,} trials, {best}, {self.path or 'in memory'}>"
