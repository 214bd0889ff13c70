"""The scores of each series, the baselines from the whole history, and the interval of the gain."""

from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from helpers import config, sequences, shops

import rnnjax
from rnnjax._src.data.batching.examples import Examples, SeriesIndex
from rnnjax._src.report.verdict import verdict
from rnnjax._src.tasks.scorecard import Metric, Scorecard
from rnnjax._src.tasks.tallies import Tallies

FRAME = shops(9)
VALUES = FRAME["load"].to_numpy().reshape(9, 120)
ORIGINS = np.arange(95, 117)  # the last rows before the test's targets
TRUTH = VALUES[:, ORIGINS[:, None] + np.arange(1, 4)]
NAIVE_ERROR = np.abs(VALUES[:, 24:84] - VALUES[:, :60]).mean(1)
DATA = {"targets": "load", "inputs": ["load"], "series": "shop", "window": 6}


@pytest.fixture(
    scope="module",
    params=[
        {"scale_by": "series"},
        pytest.param({}, marks=pytest.mark.slow),
        pytest.param({"carry": True, "scale_by": "series"}, marks=pytest.mark.slow),
    ],
    ids=["by series", "one scale", "carry"],
)
def run(request):
    return rnnjax.train(config(data=DATA | request.param, task={"horizon": 3}), data=FRAME)


def mase(forecast):
    return np.abs(forecast - TRUTH).mean((1, 2)) / NAIVE_ERROR


def test_baselines_read_the_whole_history_though_the_window_is_shorter_than_the_season(run):
    forecasts = {
        "seasonal": VALUES[:, ORIGINS[:, None] + np.arange(1, 4) - 24],
        "window_mean": VALUES[:, ORIGINS[:, None] - np.arange(6)].mean(2, keepdims=True),
        "last_value": VALUES[:, ORIGINS, None],
    }
    for name, forecast in forecasts.items():
        scores = run.summary["baselines"][name]
        assert scores["mase"] == pytest.approx(mase(forecast).mean(), rel=1e-3), name
        assert scores["smape"] == pytest.approx((200 * abs(forecast - TRUTH) / (forecast + TRUTH)).mean(), rel=1e-3)


def test_each_series_has_the_scores_of_its_own_forecasts(run):
    rows = np.arange(len(FRAME)) % 120
    forecast = np.stack([run.predict(FRAME[rows <= origin])["load"].to_numpy().reshape(9, 3) for origin in ORIGINS], 1)
    series = run.summary["series"]
    assert list(series) == [f"s{number}" for number in range(9)]
    np.testing.assert_allclose([scores["mase"] for scores in series.values()], mase(forecast), rtol=1e-3)
    rmse = np.sqrt(np.square(forecast - TRUTH).mean((1, 2)))
    np.testing.assert_allclose([scores["rmse"] for scores in series.values()], rmse, rtol=1e-3)
    won = np.mean([scores["mase"] < scores["baseline"] for scores in series.values()])
    assert run.summary["verdict"].startswith("MASE")
    assert f"over 9 series. It wins on {won:.0%} of the 9 series." in run.summary["verdict"]


@pytest.mark.slow
def test_the_gain_is_the_same_on_any_devices_and_in_any_batches():
    one = rnnjax.train(config(data=DATA, task={"horizon": 3}), data=FRAME).summary
    execution = {"mesh": {"data": 4}, "residency": "stream"}
    four = rnnjax.train(config(data=DATA, task={"horizon": 3}, execution=execution), data=FRAME).summary
    for key in ("low", "high", "series_won"):
        assert four["gain"][key] == pytest.approx(one["gain"][key], rel=1e-3)


@pytest.mark.slow
def test_arrays_take_the_scale_of_mase_from_their_own_window():
    whole = sequences(time=9, features=1)["x"]
    x, y = whole[:, :7], whole[:, 7:]
    run = rnnjax.train(config(task={"type": "forecast", "season": 2}), data={"x": x, "y": y})
    expected = (abs(run.predict(x) - y) / abs(x[:, 2:] - x[:, :-2]).mean(1, keepdims=True))[32:].mean()
    assert run.summary["test"]["mase"] == pytest.approx(expected, rel=1e-4)


SCORECARD = Scorecard(headline="mae", metrics={"mae": Metric("MAE")}, baselines={})
TASK = SimpleNamespace(scorecard=lambda: SCORECARD, from_tally=lambda _, ratio: ratio)


def judged(ours, theirs, reach=1):
    """Returns the summary of a model and a baseline with these absolute errors, as [series, examples]."""
    index = SeriesIndex(np.arange(len(ours)) * ours.shape[1], list(map(str, range(len(ours)))), reach)
    tallies = Tallies(TASK, Examples(layout=None, arrays={}, starts=np.arange(ours.size), series=index))
    model, guess = ({"mae": np.stack([e.ravel(), np.ones(e.size)], 1)[..., None]} for e in (ours, theirs))
    tallies.add(np.arange(ours.size), model, {"guess": guess})
    summary = {"val": None, "test": {"mae": ours.mean(), "count": 99}, "baselines": {"guess": {"mae": theirs.mean()}}}
    return summary | tallies.comparison(summary["baselines"])


@pytest.mark.parametrize("series, examples", [(1, 60), (1, 400), (10, 30), (60, 10)])
def test_the_interval_holds_the_true_gain_about_19_times_in_20(series, examples):
    rng = np.random.default_rng(0)

    def errors(size):  # ten neighbours share one error, as overlapping forecasts do
        return size * rng.gamma(9, 1, (series, examples // 10)).repeat(10, axis=1)

    gains = [judged(errors(0.8), errors(1), reach=10)["gain"] for _ in range(150)]
    assert 0.87 <= np.mean([gain["low"] <= 0.2 <= gain["high"] for gain in gains]) <= 0.995


def test_a_gain_from_one_lucky_series_is_a_tie():
    theirs = np.ones((10, 5))
    ours = np.r_[np.full((1, 5), 0.1), np.full((9, 5), 1.02)]
    assert "the model only ties it. The gain's 95% interval is -2.0% to" in verdict(judged(ours, theirs), SCORECARD)
    assert "It wins on 10% of the 10 series." in verdict(judged(ours, theirs), SCORECARD)
    assert "beats it by 10%." in verdict(judged(0.9 * theirs, theirs), SCORECARD)


def test_a_split_of_under_four_horizons_gets_no_interval():
    summary = judged(np.ones((1, 30)), np.full((1, 30), 2.0), reach=12)
    assert summary["gain"]["low"] is None
    assert "too short to tell that from chance" in verdict(summary, SCORECARD)


def test_an_interval_holds_a_loss_of_any_size():
    gain = judged(np.full((10, 5), 60.0), np.ones((10, 5)))["gain"]
    assert gain["low"] == gain["high"] == -59


@pytest.mark.parametrize("carry", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_the_seasonal_baseline_goes_by_time_where_rows_are_absent_and_reads_no_row_past_the_origin(carry):
    rng = np.random.default_rng(0)
    days = np.flatnonzero((rng.uniform(size=200) > 0.15) & (np.arange(200) // 12 != 14))
    frame = pd.DataFrame({"day": days, "y": 100 * (days % 7) + days / 10})
    data = {"targets": "y", "time": "day", "window": 4, "carry": carry}
    run = rnnjax.train(config(data=data, task={"horizon": 9}), data=frame)
    assert run.summary["gain"]["baseline"] == "seasonal"
    for row in run.backtest(frame, stride=1).query("origin > 30").itertuples():
        known = frame[(days <= row.origin) & (days % 7 == row.day % 7)]
        assert row.baseline == pytest.approx(known["y"].iloc[-1], abs=1e-3)


@pytest.mark.slow
def test_a_series_of_zeros_is_forecast_exactly_and_left_out_of_the_share_won():
    frame = FRAME.assign(load=FRAME["load"].where(FRAME["shop"] != "s0", 0))
    task = {"horizon": 3, "normalise": True}
    summary = rnnjax.train(config(data=DATA | {"scale_by": "series"}, task=task), data=frame).summary
    assert (summary["series"]["s0"]["smape"], summary["series"]["s0"]["mase"]) == (0, None)
    assert summary["verdict"].endswith("of the 8 series.")
