"""Truncated backpropagation through time: the state is carried from one window of a series to the next."""

import numpy as np
import pandas as pd
import pytest
from helpers import assert_same_params, config, hourly, sentences

import rnnjax
from rnnjax import ConfigError, DataError
from rnnjax._src.api.contents import read_run

TEXT = sentences(40)
CONV = {"type": "conv1d", "size": 4, "width": 3}
PANEL = pd.concat([hourly(rows, seed).assign(id=seed) for seed, rows in enumerate([70, 45, 58])], ignore_index=True)
TEXT_CONFIG = config(
    data={"type": "text", "window": 40, "split": [1.0], "restart_every": 5},  # an epoch of under 12 steps
    model=[{"type": "embedding", "size": 4}, CONV, {"type": "lstm", "size": 5, "recurrent_dropout": 0.2}],
    optimizer={"type": "sgd", "lr": 0.5},
    train={"batch_size": 3},
)


@pytest.fixture(scope="module")
def unbroken():
    return rnnjax.train(TEXT_CONFIG, data=TEXT)


@pytest.mark.slow
@pytest.mark.parametrize(
    "overrides, tolerance",
    [([], 0), (["execution={mesh: {data: 2}, micro_batch: 1, residency: stream}"], 1e-5)],
    ids=["same plan", "divided batch"],
)
def test_the_carry_survives_a_resume(unbroken, overrides, tolerance, tmp_path):
    rnnjax.train(TEXT_CONFIG, data=TEXT, out=tmp_path, overrides=["train.steps=3"])
    resumed = rnnjax.train(TEXT_CONFIG, data=TEXT, out=tmp_path, resume=True, overrides=overrides)
    assert_same_params(resumed.params, unbroken.params, tolerance)


@pytest.mark.slow
def test_chunks_with_resets_give_the_loss_of_each_document_alone(tmp_path):
    frozen = config(
        data={"type": "text", "window": 7},
        model=[{"type": "embedding", "size": 4}, CONV, {"type": "gru", "size": 5}],
        optimizer={"lr": 0.0},
        train={"batch_size": 1, "steps": 1},
    )
    run = rnnjax.train(frozen, data={"train": TEXT, "val": TEXT[:9]}, out=tmp_path)
    tokenizer = read_run(tmp_path).predictor.bundle.task.tokenizer
    stream = run.stream(probabilities=True)
    nats = []
    for text in TEXT[:9]:
        ids = np.r_[tokenizer.end, tokenizer.encode([text]).ids, tokenizer.end]
        stream.reset()
        nats += list(-np.log(stream(ids[None, :-1])[0, np.arange(len(ids) - 1), ids[1:]]))
    assert run.summary["val"]["count"] == len(nats) - 1  # nothing is known to follow the last document
    assert run.summary["val"]["loss"] == pytest.approx(np.mean(nats[:-1]), abs=1e-5)


@pytest.mark.slow
def test_training_carries_the_state_until_a_restart():
    def loss_of_last_window(**keys):
        settings = config(data={"type": "text", "window": 6, **keys}, optimizer={"lr": 0.0}, train={"batch_size": 1})
        return rnnjax.train(settings, data={"train": [TEXT[0] * 9], "val": TEXT[:1]}).summary["train_loss"]

    restarted = loss_of_last_window(restart_every=11)
    assert restarted == pytest.approx(loss_of_last_window(carry=False, shuffle=False), abs=1e-6)
    assert restarted != pytest.approx(loss_of_last_window(restart_every=None), abs=1e-4)


@pytest.mark.slow
def test_the_carry_holds_what_a_window_cannot():
    def validation_loss(carry):
        settings = config(
            data={"type": "text", "window": 5, "split": [0.9, 0.1], "carry": carry},
            model=[{"type": "lstm", "size": 24}],
            optimizer={"lr": 0.02, "clip_norm": 1.0, "schedule": "cosine"},
            train={"steps": 400, "eval_every": 400},
        )
        return rnnjax.train(settings, data=["aabaac" * 1200]).summary["val"]["loss"]

    assert validation_loss(carry=True) < validation_loss(carry=False) / 2


@pytest.fixture(scope="module")
def table_run():
    data = {"targets": ["load"], "inputs": ["heat"], "series": "id", "window": 8, "carry": True, "split": [0.7, 0.3]}
    task = {"type": "regression", "per_step": True, "warmup": 2}
    return rnnjax.train(config(data=data, task=task, model=[CONV, {"type": "lstm", "size": 5}]), data=PANEL)


@pytest.fixture(scope="module")
def one_pass(table_run):
    """The prediction for each row of the panel, from reading each series whole."""
    stream = table_run.stream()
    passes = []
    for _, series in PANEL.groupby("id"):
        heat = np.pad(
            series["heat"], (0, 128 - len(series))
        )  # one length compiles once, and later steps count for none
        stream.reset()
        passes.append(stream(heat[None, :, None])[0, : len(series), 0])
    return np.concatenate(passes)


def test_a_table_in_chunks_is_predicted_as_in_one_pass(table_run, one_pass):
    np.testing.assert_allclose(table_run.predict(PANEL)["load"], one_pass, rtol=1e-5)


def test_a_table_in_chunks_is_scored_as_in_one_pass(table_run, one_pass):
    series = PANEL.groupby("id")
    held_out = series.cumcount() >= np.floor(0.7 * series["id"].transform("size") + 0.5 + 1e-9)
    errors = (one_pass - PANEL["load"])[held_out]
    assert table_run.summary["val"]["count"] == len(errors)
    assert table_run.summary["val"]["mse"] == pytest.approx(np.mean(errors**2), rel=1e-4)


@pytest.mark.slow
def test_the_warmup_is_left_out_once_for_each_series(table_run):
    assert table_run.evaluate(PANEL)["test"]["count"] == len(PANEL) - 3 * 2


def panel_forecast(*, carry, window):
    data = {"targets": ["load"], "series": "id", "window": window, "carry": carry, "split": [0.7, 0.3]}
    return rnnjax.train(config(data=data, task={"horizon": 3, "season": 2}), data=PANEL)


@pytest.fixture(scope="module")
def carried_forecast():
    return panel_forecast(carry=True, window=5)


@pytest.mark.slow
def test_a_carried_forecast_has_the_targets_and_baselines_of_windows(carried_forecast):
    for name, metrics in panel_forecast(carry=False, window=5).summary["baselines"].items():
        assert carried_forecast.summary["baselines"][name] == pytest.approx(metrics, rel=1e-4)


@pytest.mark.slow
def test_a_stream_of_rows_ends_in_the_carried_forecast(carried_forecast):
    series = PANEL[PANEL["id"] == 2]
    stream = carried_forecast.stream()
    stream(series[:20])
    np.testing.assert_allclose(
        stream(series[20:])[0, -1, :, 0], carried_forecast.predict(PANEL)["load"][-3:], rtol=1e-5
    )
    with pytest.raises(DataError, match=r"holds the series \[2\], but got \[0\]"):
        stream(PANEL[:5])


@pytest.mark.parametrize(
    "keys, data",
    [({"type": "text", "carry": False}, TEXT), ({"targets": ["load"], "carry": True}, hourly())],
    ids=["language model", "carried table"],
)
def test_a_model_that_reads_ahead_is_refused(keys, data):
    with pytest.raises(ConfigError, match="bidirectional"):
        rnnjax.train(config(model=[{"type": "gru", "size": 3, "bidirectional": True}], data=keys), data=data)
