"""A backtest's rows are what `predict` would have given at the time."""

import numpy as np
import pandas as pd
import pytest
from helpers import config, hourly, sequences, shops

import rnnjax
from rnnjax._src.cli.main import main

DRAWS_REPORTS = True
SLOW = pytest.mark.slow
FRAME = shops()
DATA = {"targets": "load", "series": "shop", "window": 8, "scale_by": "series", "calendar": ["hour"]}


def forecast(data=None, task=None, frame=FRAME, out=None):
    return rnnjax.train(config(data=DATA | (data or {}), task={"horizon": 3, **(task or {})}), data=frame, out=out)


@pytest.fixture(scope="module")
def run():
    return forecast()


def assert_equals_predict(run, table, frame=FRAME):
    for origin in table["origin"].unique()[[0, -1]]:
        rows = table[table["origin"] == origin]
        then = run.predict(frame[frame["date"] <= origin])
        assert list(rows["date"]) == list(then["date"])
        np.testing.assert_allclose(rows["forecast"], then["load"], rtol=1e-4)


def test_a_row_for_each_series_origin_and_step_holds_the_forecast_of_the_time(run):
    table = run.backtest(FRAME)
    assert " ".join(table) == "shop date origin step split truth forecast baseline residual lower upper score anomaly"
    assert table.groupby(["shop", "origin", "step"]).size().eq(1).all()
    assert (table["date"] - table["origin"] == pd.to_timedelta(table["step"], "h")).all()
    assert_equals_predict(run, table)

    known = FRAME.assign(before=FRAME.groupby("shop")["load"].shift(24)).merge(table, on=["shop", "date"])
    assert len(known) == 3 * 111
    assert list(known["truth"]) == list(known["load"])
    assert list(known["residual"]) == list(known["truth"] - known["forecast"])
    np.testing.assert_allclose(known.dropna()["baseline"], known.dropna()["before"], rtol=1e-5)
    assert table.groupby("split")["date"].max().to_dict() == dict(
        zip(("train", "val", "test"), FRAME["date"][[83, 95, 119]], strict=True)
    )


def test_the_stride_counts_back_from_the_last_target(run):
    padded = pd.concat([FRAME, hourly(125)[120:].assign(shop="s0", load=np.nan)])
    table = run.backtest(padded, stride=5, last=2)
    assert list(table["origin"].unique()) == list(FRAME["date"][[111, 116]])
    assert len(table) == 3 * 2 * 3


def test_the_interval_and_the_threshold_hold_their_shares_of_validation_data(run):
    table = run.backtest(FRAME, stride=1, level=0.7, false_alarms=0.1)
    table = table.groupby(["shop", "origin"]).filter(lambda rows: (rows["split"] == "val").all())
    assert table["truth"].between(table["lower"], table["upper"]).mean() == pytest.approx(0.7, abs=0.02)
    assert table["anomaly"].mean() == pytest.approx(0.1, abs=0.02)
    assert np.square(table["score"]).mean() == pytest.approx(1, rel=1e-3)


def test_a_spike_in_the_smallest_series_has_the_highest_score(run):
    spiked = FRAME.copy()
    spiked.loc[119, "load"] += 600  # less than the usual error of the largest
    table = run.backtest(spiked)
    assert table.loc[table["score"].idxmax(), ["shop", "date", "anomaly"]].tolist() == ["s0", FRAME["date"][119], True]


@pytest.mark.parametrize(
    "options", [{"stride": 0}, {"last": 1.5}, {"level": 80}, {"false_alarms": 0}, {"stride": True}]
)
def test_a_bad_argument_is_named(run, options):
    with pytest.raises(rnnjax.ConfigError, match=f"{next(iter(options))} must be"):
        run.backtest(FRAME, **options)


def test_a_run_on_arrays_says_what_a_backtest_needs(untrained):
    with pytest.raises(rnnjax.ConfigError, match="needs a forecast or a regression that was trained on a table"):
        untrained(config(), sequences()).backtest(FRAME)


@SLOW
@pytest.mark.parametrize("data", [{"carry": True}, {"scale_by": "all", "stride": 2}], ids=["carry", "one scale"])
def test_other_kinds_of_forecast_equal_predict_too(data):
    run = forecast(data, {"quantiles": [0.1, 0.9]})
    table = run.backtest(FRAME)
    assert_equals_predict(run, table)
    last = table[table["origin"] == table["origin"].max()]
    np.testing.assert_allclose(
        last["upper"], run.predict(FRAME[FRAME["date"] <= table["origin"].max()])["load_q0.9"], rtol=1e-4
    )


@SLOW
def test_a_refitted_backtest_equals_training_on_the_rows_before_each_origin(run):
    table = run.backtest(FRAME, refit=True, last=2)
    assert table["origin"].nunique() == 2
    for origin, rows in table.groupby("origin"):
        past = FRAME[FRAME["date"] <= origin]
        overrides = {"data.split": [1.0], "train.steps": run.summary["best_step"]}
        then = rnnjax.train(run.config, data=past, overrides=overrides).predict(past)
        np.testing.assert_allclose(rows["forecast"], then["load"], rtol=1e-4)


@SLOW
@pytest.mark.parametrize("per_step", [False, True])
def test_a_regression_has_a_residual_for_each_row_and_each_target(per_step):
    frame = hourly().assign(step=np.arange(200) % 7, wind=np.arange(200) % 5).rename(columns={"date": "origin"})
    data = {"targets": ["load", "step"], "window": 4}
    run = rnnjax.train(config(data=data, task={"type": "regression", "per_step": per_step}), data=frame)
    table = run.backtest(frame)
    assert list(table["origin_"]) == list(frame["origin"][3:])
    assert list(table["step_truth"]) == list(frame["step"][3:])
    np.testing.assert_allclose(table["load_forecast"], run.predict(frame)["load"][-197:], rtol=1e-5)


@SLOW
def test_the_command_needs_no_training_data_and_gives_the_same_table(run, tmp_path, capsys):
    forecast(out=tmp_path / "run")
    FRAME[FRAME["date"] > FRAME["date"][90]].to_csv(tmp_path / "new.csv", index=False)
    assert (
        main(
            [
                "backtest",
                str(tmp_path / "run"),
                str(tmp_path / "new.csv"),
                "--last",
                "4",
                "-o",
                str(tmp_path / "out.parquet"),
            ]
        )
        == 0
    )
    columns = ["forecast", "lower", "score"]
    np.testing.assert_allclose(
        pd.read_parquet(tmp_path / "out.parquet")[columns], run.backtest(FRAME, last=4)[columns], rtol=1e-4, atol=1e-4
    )

    (tmp_path / "run" / "assets" / "calibration.json").unlink()
    pd.testing.assert_frame_equal(rnnjax.load(tmp_path / "run").backtest(FRAME), run.backtest(FRAME), rtol=1e-4)
    assert "this data is split as that was" in capsys.readouterr().err


def test_no_column_of_a_new_series_depends_on_its_future(run):
    new = hourly(seed=9).assign(shop="new")
    changed = new.assign(load=new["load"].where(new.index < 190, 50 * new["load"]))
    before, after = (run.backtest(frame)[:-12] for frame in (new, changed))
    pd.testing.assert_frame_equal(before, after)
