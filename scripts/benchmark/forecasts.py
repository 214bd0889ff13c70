"""Scores the forecasts that `rnnjax init` sets up: on M4's hourly series, and on single series beside two peers."""

import argparse
import json
import statistics
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd

from benchmark import process
from benchmark.report import Rows, shown
from benchmark.worker import SCRIPTS, Result

M4_TRAIN = "data/m4_hourly_train.csv"
M4_TEST = "data/m4_hourly_test.csv"
M4_SEASON = 24
M4_HORIZON = 48
SEEDS = (0, 1, 2)
SINGLE_SERIES = {  # the target of each file
    "airline-passengers.csv": "Passengers",
    "daily-min-temperatures.csv": "Temp",
    "ETTh1.csv": "OT",
    "pollution.csv": "pm2.5",
    "AirQualityUCI.csv": "CO(GT)",
    "Google_Stock_Price_Train.csv": "Open",
    "AAPL_stock_data.csv": "Close",
}


def _rnnjax(*arguments: object, cache: Path) -> process.Finished:
    return process.finished(["-m", "rnnjax", *map(str, arguments)], RNNJAX_CACHE_DIR=str(cache))


def _by_series(frame: pd.DataFrame) -> list[np.ndarray]:
    return [rows.sort_values("ds")["y"].to_numpy() for _, rows in frame.groupby("unique_id")]


def m4_scores(forecast: np.ndarray, truth: np.ndarray, history: list[np.ndarray]) -> dict[str, float]:
    """Returns sMAPE and MASE as the competition defined them, for forecasts of shape [series, horizon]."""
    errors = np.abs(forecast - truth)
    scales = np.array([np.abs(values[M4_SEASON:] - values[:-M4_SEASON]).mean() for values in history])
    return {
        "sMAPE": float(np.mean(200 * errors / (np.abs(forecast) + np.abs(truth)))),
        "MASE": float(np.mean(errors / scales[:, None])),
    }


def m4(options: argparse.Namespace) -> Rows:
    """Runs the commands from the training file to a forecast with an empty cache, and scores that on the test file."""
    history = _by_series(pd.read_csv(M4_TRAIN))
    truth = np.array(_by_series(pd.read_csv(M4_TEST)))
    naive = np.array([np.resize(values[-M4_SEASON:], M4_HORIZON) for values in history])
    results = {"repeating the last day": [m4_scores(naive, truth, history) | {"s": 0.0}]}
    for way in ("rnnjax init", "configs/m4_hourly.yaml"):
        results[way] = []
        for seed in SEEDS:
            with tempfile.TemporaryDirectory() as name:
                folder = Path(name)
                config = SCRIPTS.parent / way
                commands: list[list[object]] = []
                if way == "rnnjax init":
                    config = folder / "m4.yaml"
                    commands.append(["init", M4_TRAIN, "--target", "y", "--horizon", M4_HORIZON, "-o", config])
                commands.append(["train", config, f"seed={seed}", "--out", folder / "run"])
                commands.append(["predict", folder / "run", M4_TRAIN, "-o", folder / "forecast.csv"])
                seconds = sum(_rnnjax(*command, cache=folder / "cache").seconds for command in commands)
                forecast = np.array(_by_series(pd.read_csv(folder / "forecast.csv")))
            results[way].append(m4_scores(forecast, truth, history) | {"s": seconds})

    formats = {"sMAPE": ".2f", "MASE": ".3f", "s": ".0f"}
    return shown(
        [
            {"M4 hourly": way}
            | {key: ", ".join(format(run[key], form) for run in runs) for key, form in formats.items()}
            for way, runs in results.items()
        ]
    )


def _peer_problem(config_file: Path, folder: Path) -> tuple[Path, np.ndarray]:
    """Writes the target and the split of a config for the peers. Returns that file, and the test's truth."""
    import rnnjax
    from rnnjax._src.training.job import prepare_data, target_spec_of

    config = rnnjax.Config.load(config_file)
    dataset = prepare_data(config, None)
    schema = dataset.schema
    test = dataset.splits["test"]
    assert schema.window and schema.horizon and schema.target_scaler and schema.target_inputs
    filled = (
        test.arrays["values"][:, schema.target_inputs[0]] * schema.target_scaler.std[0] + schema.target_scaler.mean[0]
    )
    first_targets = test.starts + schema.window
    problem = folder / "problem.npz"
    np.savez(
        problem,
        values=filled,
        first_validated=dataset.splits["val"].starts[0] + schema.window,
        first_targets=first_targets,
        window=schema.window,
        horizon=schema.horizon,
        season=min(target_spec_of(config).seasons_in(schema), default=1),
    )
    truth = np.where(test.arrays["observed"][:, 0], filled, np.nan)
    return problem, truth[first_targets[:, None] + np.arange(schema.horizon)]


def _peer(python: str, name: str, problem: Path, truth: np.ndarray, seed: int) -> Result:
    output = problem.with_name("forecast.npy")
    script = Path(__file__).with_name("forecast_peers.py")
    done = subprocess.run(
        [python, script, name, problem, output, str(seed)], capture_output=True, text=True, cwd=problem.parent
    )
    if done.returncode:
        raise SystemExit(f"{name} failed. Name a Python that has it with --forecast-python.\n{done.stderr[-2000:]}")
    rmse = float(np.sqrt(np.nanmean(np.square(np.load(output) - truth))))
    return {"rmse": rmse, "s": float(done.stdout.splitlines()[-1])}


def series(options: argparse.Namespace) -> Rows:
    """Sets the test RMSE of `init` and `train` beside that of AutoETS and neuralforecast, on the same targets."""
    rows = []
    for file, target in SINGLE_SERIES.items():
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            config = folder / "config.yaml"
            _rnnjax("init", f"data/{file}", "--target", target, "-o", config, cache=folder / "cache")
            ours = []
            for seed in SEEDS:
                done = _rnnjax(
                    "train", config, f"seed={seed}", "--out", folder / str(seed), "--json", cache=folder / "cache"
                )
                summary = json.loads(done.output)
                ours.append({"rmse": summary["test"]["rmse"], "s": done.seconds})
            problem, truth = _peer_problem(config, folder)
            results = {
                "rnnjax": ours,
                "AutoETS": [_peer(options.forecast_python, "ets", problem, truth, 0)],
                "neuralforecast": [_peer(options.forecast_python, "lstm", problem, truth, seed) for seed in SEEDS],
            }
        row = {"file": file, "best baseline": f"{min(scores['rmse'] for scores in summary['baselines'].values()):.4g}"}
        for way, runs in results.items():
            rmse, seconds = (statistics.fmean(run[key] for run in runs) for key in ("rmse", "s"))
            row[way] = f"{rmse:.4g} ({seconds:.0f} s)"
        rows.append(row)
    return shown(rows)
