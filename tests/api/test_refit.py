"""`train.refit` predicts with a model of all rows, and scores with one that has seen no held-out row."""

import shutil

import numpy as np
import pandas as pd
import pytest
from helpers import assert_same_params, config, hourly, sequences

import rnnjax
from rnnjax._src.api import refit
from rnnjax._src.cli.main import main

SLOW = pytest.mark.slow
DATA = {"targets": "load", "window": 6}
SETTINGS = config(data=DATA, task={"horizon": 2}, optimizer={"lr": 0.5, "schedule": "cosine"}, train={"refit": True})


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return rnnjax.train(SETTINGS, data=hourly(), out=tmp_path_factory.mktemp("refit"))


def test_the_weights_are_those_of_a_run_on_all_rows_for_the_best_steps(run):
    overrides = {"data.split": [1.0], "train.steps": run.summary["best_step"], "train.refit": False}
    whole = rnnjax.train(SETTINGS, data=hourly(), overrides=overrides)
    assert run.summary["refit"] == {"steps": run.summary["best_step"], "examples": 193}
    for opened in (run, rnnjax.load(run.path)):
        assert_same_params(opened.params, whole.params)
    pd.testing.assert_frame_equal(run.predict(hourly()), whole.predict(hourly()))


@SLOW
def test_the_scores_and_the_backtest_are_those_of_a_run_without_it(run):
    plain = rnnjax.train(SETTINGS, data=hourly(), overrides={"train.refit": False})
    assert run.summary["test"] == plain.summary["test"]
    assert run.evaluate()["test"] == pytest.approx(plain.summary["test"], rel=1e-5)
    pd.testing.assert_frame_equal(run.backtest(hourly()), plain.backtest(hourly()))


@SLOW
def test_the_command_line_and_a_warm_start_use_the_refitted_weights(run, tmp_path):
    hourly().to_csv(tmp_path / "a.csv", index=False)
    assert main(["predict", str(run.path), str(tmp_path / "a.csv"), "-o", str(tmp_path / "out.csv")]) == 0
    np.testing.assert_allclose(pd.read_csv(tmp_path / "out.csv")["load"], run.predict(hourly())["load"], rtol=1e-6)
    overrides = {"train.init_from": str(run.path), "train.freeze": ["encoder"], "train.refit": False}
    tuned = rnnjax.train(SETTINGS, data=hourly(), overrides=overrides)
    np.testing.assert_array_equal(tuned.params["encoder/layer0/w"], run.params["encoder/layer0/w"])


@SLOW
def test_a_run_that_was_stopped_in_its_refit_says_so_and_a_resume_finishes_it(run, tmp_path, monkeypatch, capsys):
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(refit, "_recorded", lambda *_: exit(143))
        rnnjax.train(SETTINGS, data=hourly(), out=tmp_path)
    assert "refit" not in rnnjax.load(tmp_path).summary
    assert "has not been refitted yet" in capsys.readouterr().err
    assert_same_params(rnnjax.train(SETTINGS, data=hourly(), out=tmp_path, resume=True).params, run.params)
    assert_same_params(rnnjax.load(tmp_path).params, run.params)


@SLOW
def test_training_on_replaces_the_refit_and_turning_it_off_removes_it(tmp_path):
    first = rnnjax.train(SETTINGS, data=hourly(), out=tmp_path, overrides={"optimizer": {"lr": 0.01}})
    longer = first.train(more_steps=8)
    assert [folder.name for folder in (tmp_path / "refit").iterdir()] == ["20"]
    plain = longer.train(overrides={"train.refit": False})
    assert not list((tmp_path / "refit").iterdir())
    assert_same_params(rnnjax.load(tmp_path).params, plain.params)


@SLOW
def test_a_lost_refit_is_named_and_is_made_again(run, tmp_path):
    copy = shutil.copytree(run.path, tmp_path / "run")
    shutil.rmtree(copy / "refit")
    with pytest.raises(rnnjax.RunError, match=r"the refitted model .* cannot be opened.*--resume"):
        rnnjax.load(copy)
    assert_same_params(rnnjax.train(SETTINGS, data=hourly(), out=copy, resume=True).params, run.params)


@SLOW
def test_arrays_are_refitted_also_under_a_plateau_schedule_and_a_monitor():
    train = {"refit": True, "monitor": "mae", "patience": 2}
    run = rnnjax.train(config(optimizer={"schedule": "plateau"}, train=train), data=sequences())
    assert run.summary["refit"]["examples"] == 40


@SLOW
def test_with_nothing_held_back_there_is_no_refit(capsys):
    run = rnnjax.train(SETTINGS, data={"train": hourly(), "val": hourly(seed=1)})
    assert run.summary["refit"] is None
    assert "nothing to add" in capsys.readouterr().err
