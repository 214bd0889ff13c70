"""Forecasts from tables and arrays. Metrics are checked against NumPy on the run's own predictions."""

import numpy as np
import pandas as pd
import pytest
from helpers import assert_same_params, config, hourly, sequences

import rnnjax

TABLE = {"time": "date", "targets": ["heat", "load"], "window": 24, "split": [140, 20, 40]}


def forecast(frame, **task):
    return rnnjax.train(config(data=TABLE, task={"horizon": 3, **task}), data=frame)


def held_out_windows():
    """Returns the inputs and the targets of the test split. The targets' columns are in the other order."""
    values = hourly()[["load", "heat"]].to_numpy()
    spans = values[np.arange(160 - 24, 200 - 26)[:, None] + np.arange(27)]
    return spans[:, :24], spans[:, 24:, ::-1]


X, Y = held_out_windows()


@pytest.fixture(scope="module")
def plain():
    return forecast(hourly())


@pytest.fixture(scope="module")
def relative_mae():
    return forecast(hourly(), relative=True, loss="mae")


@pytest.fixture(scope="module")
def relative_per_column():
    return forecast(hourly(), relative=True, per_column=True)


@pytest.mark.parametrize(
    "trained",
    [
        pytest.param("plain", marks=pytest.mark.slow),
        pytest.param("relative_mae", marks=pytest.mark.slow),
        "relative_per_column",
    ],
)
def test_metrics_of_the_model_and_its_baselines_are_in_original_units(trained, request):
    run = request.getfixturevalue(trained)
    std = hourly()[["heat", "load"]][:140].std(ddof=0).to_numpy()
    naive_error = hourly()[["heat", "load"]][:140].diff(24).abs().mean().to_numpy()
    reported = {"model": run.summary["test"], **run.summary["baselines"]}
    predictions = {"model": run.predict(X), "last_value": X[:, -1:, ::-1], "seasonal": X[:, :3, ::-1]}
    predictions["window_mean"] = X.mean(1, keepdims=True)[..., ::-1]
    for name, predicted in predictions.items():
        errors = predicted - Y
        mse_scaled = np.square(errors / std).mean()
        expected = {
            "loss": np.abs(errors / std).mean() if run.config.task.loss == "mae" else mse_scaled,
            "count": 38,
            "mse": np.square(errors).mean(),
            "rmse": np.square(errors).mean() ** 0.5,
            "mae": np.abs(errors).mean(),
            "mse_scaled": mse_scaled,
            "mase": (np.abs(errors) / naive_error).mean(),
            "smape": (200 * np.abs(errors) / (np.abs(predicted) + np.abs(Y))).mean(),
        }
        assert reported[name] == pytest.approx(expected, rel=1e-4), name


def test_a_relative_forecast_follows_the_level(relative_per_column):
    predict = relative_per_column.predict
    np.testing.assert_allclose(predict(X + np.array([300, 0])), predict(X) + np.array([0, 300]), atol=1e-2)


def test_a_forecast_per_column_ignores_the_other_columns(relative_per_column):
    predict = relative_per_column.predict
    np.testing.assert_allclose(predict(X * np.array([2, 1]))[..., 0], predict(X)[..., 0], atol=1e-6)


def test_a_table_shorter_than_the_window_is_filled_with_its_first_row(relative_per_column):
    short = hourly()[:10]
    filled = short[["load", "heat"]].to_numpy()[np.arange(-14, 10).clip(min=0)]
    forecast = relative_per_column.predict(short)
    assert list(forecast["date"]) == list(hourly()["date"][10:13])
    np.testing.assert_allclose(forecast[["heat", "load"]], relative_per_column.predict(filled[None])[0], rtol=1e-6)


@pytest.mark.slow
def test_changing_test_rows_leaves_the_weights_unchanged(plain):
    changed = hourly()
    changed.loc[160:, "load"] *= 7
    assert_same_params(forecast(changed).params, plain.params)


@pytest.mark.slow
def test_a_forecast_continues_each_series_own_calendar():
    frame = pd.concat([hourly().assign(shop="b"), hourly(190, seed=1).assign(shop="a")])
    run = rnnjax.train(config(data={**TABLE, "series": "shop", "split": [1.0]}, task={"horizon": 3}), data=frame)
    found = run.predict(frame[["shop", "heat", "load", "date"]])
    assert list(found) == ["date", "shop", "heat", "load"]
    assert list(found["date"]) == [*hourly(193)["date"][190:], *hourly(203)["date"][200:]]
    last = hourly()[["load", "heat"]].to_numpy()[None, -24:]
    np.testing.assert_allclose(found[found["shop"] == "b"][["heat", "load"]], run.predict(last)[0], rtol=1e-5)
    assert len(run.predict(frame[:10])) == 3


@pytest.mark.slow
@pytest.mark.parametrize("scale", [True, False])
def test_a_forecast_of_another_quantity_is_scored_by_its_own_spread(scale):
    x = sequences(features=1)["x"]
    y = 5000 + 1000 * x[:, -3:, 0]
    run = rnnjax.train(config(data={"scale": scale}, task={"type": "forecast"}), data={"x": x, "y": y})
    test = run.summary["test"]
    assert test["mse_scaled"] == pytest.approx(test["mse"] / y[:28].var(), rel=1e-4)
    assert list(run.summary["baselines"]) == ["mean"]
    if scale:
        assert abs(run.predict(x).mean() - y.mean()) < y.std()


@pytest.mark.slow
def test_a_forecast_frame_has_a_column_for_each_quantile():
    task = {"horizon": 2, "loss": "quantile", "relative": True, "per_column": True}
    run = rnnjax.train(config(data={"targets": ["load", "heat"], "window": 4}, task=task), data=hourly())
    frame = run.predict(hourly())
    assert list(frame)[:5] == ["date", "load", "heat", "load_q0.1", "heat_q0.1"]
    for name, level in (("load", 500), ("heat", -3)):
        assert (frame[f"{name}_q0.1"] <= frame[name]).all()
        assert (frame[name] <= frame[f"{name}_q0.9"]).all()
        assert frame[name].equals(frame[f"{name}_q0.5"])
        assert abs(frame[name].mean() / level - 1) < 0.5
