"""Forecasts one series with statsforecast's AutoETS or neuralforecast's LSTM, and prints the seconds that it took.

It is a program of its own, since those libraries need an older pandas: forecast_peers.py ets|lstm PROBLEM OUT SEED
"""

import sys
import time
from collections.abc import Mapping

import numpy as np

_LONGEST_ETS_SEASON = 24  # it ignores a longer one, with a warning
_ETS_HISTORY = 2000  # the rows over which its state is brought up to each origin

Problem = Mapping[str, np.ndarray]


def ets(problem: Problem, seed: int) -> np.ndarray:
    """Fits once to the rows before the test, and forecasts from every origin with those parameters."""
    from statsforecast.models import AutoETS

    values = problem["values"].astype(float)
    season = int(problem["season"])
    model = AutoETS(season_length=season if season <= _LONGEST_ETS_SEASON else 1)
    model.fit(values[: problem["first_targets"][0]])
    forecasts = []
    for first in problem["first_targets"]:
        start = max(first - _ETS_HISTORY, 0) // model.season_length * model.season_length  # in the fitted phase
        forecasts.append(model.forward(values[start:first], int(problem["horizon"]))["mean"])
    return np.array(forecasts)


def lstm(problem: Problem, seed: int) -> np.ndarray:
    """Trains with the library's defaults, our window and early stopping on our validation rows."""
    import pandas as pd
    from neuralforecast import NeuralForecast
    from neuralforecast.models import LSTM

    values = problem["values"]
    horizon = int(problem["horizon"])
    first_tested = int(problem["first_targets"][0])
    model = LSTM(
        h=horizon,
        input_size=int(problem["window"]),
        early_stop_patience_steps=3,
        random_seed=seed,
        enable_progress_bar=False,
        logger=False,
    )
    frame = NeuralForecast([model], freq=1).cross_validation(
        pd.DataFrame({"unique_id": 0, "ds": np.arange(len(values)), "y": values}),
        val_size=first_tested - int(problem["first_validated"]),
        test_size=len(values) - first_tested,
        n_windows=None,
    )
    by_origin = frame.sort_values(["cutoff", "ds"])["LSTM"].to_numpy().reshape(-1, horizon)
    return by_origin[problem["first_targets"] - first_tested]


def main() -> None:
    began = time.perf_counter()
    name, problem, output, seed = sys.argv[1:]
    np.save(output, {"ets": ets, "lstm": lstm}[name](dict(np.load(problem)), int(seed)))
    print(time.perf_counter() - began)


if __name__ == "__main__":
    main()
