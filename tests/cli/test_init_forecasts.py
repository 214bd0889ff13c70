"""What `rnnjax init` chooses for a forecast, and for a sensor log."""

import numpy as np
import pandas as pd
import pytest
from data.table.test_groups import sensor_log

import rnnjax
from rnnjax._src.cli.init.command import init

RNG = np.random.default_rng(0)


@pytest.fixture(autouse=True)
def seeded():
    RNG.bit_generator.state = np.random.default_rng(0).bit_generator.state


def long_table(values):
    """Lays [series, rows] out with a whole number as the time."""
    series, rows = values.shape
    ids = np.repeat([f"s{number}" for number in range(series)], rows)
    return pd.DataFrame({"unique_id": ids, "ds": np.tile(np.arange(1, rows + 1), series), "y": values.ravel()})


def seasonal(series, rows, *periods):
    waves = sum(np.sin(2 * np.pi * np.arange(rows) / period) for period in periods)
    return 10 ** RNG.uniform(0, 5, (series, 1)) * (4 + waves + RNG.normal(0, 0.2, (series, rows)))


@pytest.fixture
def guessed(tmp_path):
    def guess(frame, *overrides, target="y", horizon=None):
        frame.to_csv(tmp_path / "a.csv", index=False)
        (tmp_path / "a.yaml").unlink(missing_ok=True)
        output = str(tmp_path / "a.yaml")
        init(
            str(tmp_path / "a.csv"),
            targets=[target],
            output=output,
            overrides=overrides,
            task=None,
            series=None,
            horizon=horizon,
        )
        return rnnjax.Config.load(output)

    return guess


def test_many_positive_series_get_their_seasons_patches_and_a_scale_free_model(guessed):
    config = guessed(long_table(seasonal(25, 800, 18, 126)), horizon=30)
    task = config.task
    assert (task.season, task.normalise, task.loss, task.linear, task.non_negative) == (
        [18, 126],
        "log",
        "mae",
        True,
        True,
    )
    assert config.data.window % 18 == 0
    assert config.data.window > 126
    assert 18 % config.model[0].stride == 0 < config.model[0].stride - 1
    assert config.train.refit


def test_series_with_negative_values_are_neither_clipped_nor_logged(guessed):
    values = seasonal(8, 200, 7)
    values[3, -1] = -1  # in the test split
    task = guessed(long_table(values)).task
    assert (task.normalise, task.non_negative) == (True, False)


def test_a_random_walk_has_no_season_and_is_forecast_by_its_changes(guessed):
    task = guessed(long_table(RNG.normal(size=(1, 600)).cumsum(1)).drop(columns="unique_id")).task
    assert (task.season, task.relative, task.normalise, task.linear) == (None, True, False, False)


@pytest.mark.parametrize("spread, loss", [(1e-3, "poisson"), (2, "negative_binomial")])
def test_rare_demand_gets_a_likelihood_of_counts(spread, loss, guessed):
    config = guessed(long_table(RNG.poisson(RNG.gamma(1 / spread, spread * 0.8, (10, 300)))))
    assert (config.task.loss, config.data.scale_by) == (loss, "all")


@pytest.mark.parametrize("rows, horizon", [(16, 6), (60, 18), (130, 24)])
def test_short_dated_series_leave_room_for_the_horizon(rows, horizon, guessed):
    frame = long_table(seasonal(30, rows, 12))
    frame["ds"] = np.tile(pd.date_range("2001-01-01", periods=rows, freq="MS"), 30)
    assert guessed(frame, horizon=horizon).data.window + horizon <= rows


@pytest.mark.parametrize(
    "override", ["data.carry=true", "task.quantiles=[0.1]", "task.relative=true", "data.scale=false"]
)
def test_the_users_own_keys_are_not_contradicted(override, guessed):
    key, _, value = override.partition("=")
    section, name = key.split(".")
    config = guessed(long_table(RNG.poisson(2, (8, 200))), override)
    assert str(getattr(getattr(config, section), name)).lower() == value


def test_a_category_with_many_values_is_embedded_and_a_remark_is_not(guessed):
    frame = long_table(seasonal(1, 6000, 7)).drop(columns="unique_id")
    frame["seller"] = [f"v{number}" for number in RNG.integers(0, 250, 6000)]
    frame["remark"] = [f"r{number}" for number in RNG.integers(0, 10**6, 6000)]
    frame["weather"] = RNG.choice(["sun", "rain"], 6000)
    assert list(guessed(frame).data.embed) == ["seller"]


def long_runs():
    return sensor_log().loc[lambda frame: frame.index.repeat(3)].reset_index(drop=True)


@pytest.mark.parametrize(
    "arrange, group",
    [
        (lambda log: log.assign(t=log.groupby("session").cumcount()), "subject"),
        (lambda log: log.assign(t=log.index).drop(columns="session"), "subject"),
        (lambda log: log.drop(columns=["t", "session"]).rename(columns={"subject": "k"}), "k"),
    ],
    ids=["times restart", "one clock", "no time and no telling name"],
)
def test_labels_in_long_runs_hold_out_whole_subjects(arrange, group, guessed):
    data = guessed(arrange(long_runs()), target="activity").data
    assert (data.group, data.split) == (group, [4, 1, 1])


def test_labels_that_change_all_the_time_are_split_in_time(guessed):
    log = long_runs().assign(t=lambda log: log.index)
    assert guessed(log.assign(activity=RNG.permutation(log["activity"])), target="activity").data.group is None


@pytest.mark.slow
def test_what_init_writes_beats_the_seasonal_forecast_on_most_series_and_can_be_deployed(guessed, tmp_path):
    frame = long_table(seasonal(12, 300, 10))
    run = rnnjax.train(guessed(frame), overrides={"train.steps": 300, "train.eval_every": 100})
    assert run.summary["gain"]["series_won"] > 0.9
    forecast = run.predict(frame)["y"].to_numpy().reshape(12, -1, 1)
    np.testing.assert_allclose(run.stream()(frame), forecast, rtol=1e-4)
    assert list(run.export(tmp_path / "m.onnx")["inputs"]) == ["x"]


@pytest.mark.parametrize("short", [6, 40])
def test_very_short_series_do_not_shorten_the_window_of_the_others(short, guessed):
    stubs = long_table(seasonal(short, 10, 7)).assign(unique_id=lambda frame: "new " + frame["unique_id"])
    assert guessed(pd.concat([long_table(seasonal(14, 400, 7)), stubs]), horizon=14).data.window == 28


@pytest.mark.parametrize("series, rows, horizon", [(10, 48, 12), (5, 30, 12), (1, 72, 18)])
def test_a_few_short_series_get_a_split_that_holds_the_horizon(series, rows, horizon, guessed):
    assert len(guessed(long_table(seasonal(series, rows, 12)), horizon=horizon).data.split) == 3


def test_a_test_file_takes_no_share_of_the_split(guessed, tmp_path):
    long_table(seasonal(2, 100, 7)).to_csv(tmp_path / "test.csv", index=False)
    assert guessed(long_table(seasonal(2, 200, 7)), f"data.test_path={tmp_path / 'test.csv'}").data.split == [
        0.85,
        0.15,
        0,
    ]


def test_zeros_rule_out_logarithms_and_decimals_rule_out_counts(guessed):
    values = seasonal(8, 200, 7)
    values[:, -30:] = 0
    assert guessed(long_table(values * (RNG.uniform(size=values.shape) < 0.1))).task.loss == "mae"
    assert guessed(long_table(values)).task.normalise is True


def test_a_season_is_found_though_rows_are_absent(guessed):
    assert guessed(long_table(seasonal(1, 500, 7)).sample(frac=0.85, random_state=0).sort_index()).task.season == 7


def test_two_subjects_are_one_to_train_on_and_one_to_test(guessed):
    log = long_runs().query("subject < 'p2'").assign(t=lambda log: log.index).drop(columns="session")
    assert guessed(log, target="activity").data.split == [1, 0, 1]


@pytest.mark.parametrize("key", ["sample_weight", "group"])
def test_a_column_with_another_part_to_play_is_not_listed_as_an_input(key, guessed):
    frame = long_table(RNG.normal(size=(4, 600)).cumsum(1))
    frame["drifting"] = np.tile(np.linspace(0, 9, 600), 4)
    frame["other"] = RNG.uniform(1, 2, len(frame)) if key == "sample_weight" else np.tile(np.repeat([1, 2], 600), 2)
    assert guessed(frame, "data.series=unique_id", f"data.{key}=other").data.inputs == ["y"]
