"""Whatever reads a window of a table gives the same in a stream, in ONNX and in StableHLO as in `predict`."""

import jax
import numpy as np
import onnxruntime
import pandas as pd
import pytest
from export.test_export import untrained
from helpers import sequences, shops

import rnnjax
from rnnjax._src.data.table.covariates import calendar_columns

SLOW = pytest.mark.slow
ROWS = 40
TRAINING = shops(3, 120).assign(price=lambda f: np.cos(f.index), kind=lambda f: (f.index % 5).map("k{}".format))
NEW = TRAINING.groupby("shop").head(ROWS + 2).copy()
NEW.loc[[17, 30], "heat"] = np.nan
TABLE = {"targets": "load", "series": "shop", "window": 12, "inputs": ["load", "heat"]}
PATCHED = [{"type": "conv1d", "size": 4, "stride": 4}, {"type": "gru", "size": 4}]
PLAIN = [{"type": "gru", "size": 4}]

CASES = [
    pytest.param(
        {"scale_by": "series", "calendar": ["hour"], "inputs": ["load"]},
        {"normalise": "log", "linear": True, "non_negative": True, "season": 4},
        PATCHED,
        id="as init writes",
    ),
    pytest.param({"scale_by": "series"}, {"non_negative": True}, PLAIN, id="by series", marks=SLOW),
    pytest.param({}, {"relative": True}, PLAIN, id="relative", marks=SLOW),
    pytest.param({}, {}, PATCHED, id="plain", marks=SLOW),
    pytest.param({"future_inputs": ["price"], "embed": {"kind": 2}}, {}, PLAIN, id="covariates", marks=SLOW),
    pytest.param({}, {"loss": "negative_binomial", "normalise": True}, PLAIN, id="counts", marks=SLOW),
]


def forecaster(data, task, model):
    return untrained(model, TRAINING, keys=TABLE | data, task={"horizon": 2, **task})


def rows(first, stop, run=None):
    """Returns these rows of each series, and for a run that reads them the two to come, without their targets."""
    position = NEW.groupby("shop").cumcount()
    ahead = 2 if run and run.config.data.future_inputs else 0
    return NEW.assign(load=NEW["load"].where(position < stop))[(position >= first) & (position < stop + ahead)]


def predicted(run, stop):
    return run.predict(rows(0, stop, run))["load"].to_numpy().reshape(3, 2, 1)


def tensors(written, first, stop):
    """Returns the inputs of an export for these rows."""

    def features(frame, names):
        frame = frame.assign(**calendar_columns(["hour"], pd.DatetimeIndex(frame["date"])))
        frame["kind"] = frame["kind"].str[1].astype(int) + 1
        return frame[names].to_numpy("f4").reshape(3, -1, len(names))

    inputs = {"x": features(rows(first, stop), written["features"])}
    if "future" in written["inputs"]:
        inputs["future"] = features(rows(stop, stop + 2), written["future_features"])
    if "series" in written["inputs"]:
        inputs["series"] = np.array([written["series"].index(f"s{number}") for number in range(3)])
    return inputs


PIECES = [(0, 3), (3, 9), (9, 10), (10, 17), (17, 18), (18, ROWS)]


def assert_close(ours, theirs):
    np.testing.assert_allclose(ours, theirs, rtol=3e-4, atol=0.02)


@pytest.mark.parametrize("data, task, model", CASES)
def test_a_sliding_stream_and_a_stateful_export_equal_predict_from_the_first_rows_on(data, task, model, tmp_path):
    run = forecaster(data, task, model)
    stream = run.stream(window=True)
    written = run.export(tmp_path / "m.onnx", state=True, window=True)
    session = onnxruntime.InferenceSession(tmp_path / "m.onnx")
    state = {}
    for first, stop in PIECES:
        expected = predicted(run, stop)
        assert_close(stream(rows(first, stop, run)), expected)
        y, *after = session.run(None, tensors(written, first, stop) | state)
        state = dict(zip([name.replace("next.", "state.") for name in written["outputs"]][1:], after, strict=True))
        assert_close(y, expected)


@SLOW
@pytest.mark.parametrize("data, task, model", CASES)
def test_an_export_without_state_reads_the_latest_window_of_any_history(data, task, model, tmp_path):
    run = forecaster(data, task, model)
    written = run.export(tmp_path / "m.onnx", window=True)
    run.export(tmp_path / "m.stablehlo", window=True)
    exported = jax.export.deserialize(bytearray((tmp_path / "m.stablehlo").read_bytes()))
    for stop in (5, 12, ROWS):
        inputs = tensors(written, 0, stop)
        assert_close(onnxruntime.InferenceSession(tmp_path / "m.onnx").run(None, inputs)[0], predicted(run, stop))
        assert_close(exported.call(*inputs.values()), predicted(run, stop))


@SLOW
def test_a_new_series_is_scaled_by_the_rows_that_it_first_shows(tmp_path):
    run = forecaster({"scale_by": "series"}, {}, PLAIN)
    new = rows(0, 20).assign(shop=lambda frame: "new " + frame["shop"])
    expected = run.predict(new)["load"].to_numpy().reshape(3, 2, 1)
    assert_close(run.stream()(new), expected)
    inputs = tensors(run.export(tmp_path / "m.onnx"), 0, 20) | {"series": np.full(3, -1)}
    assert_close(onnxruntime.InferenceSession(tmp_path / "m.onnx").run(None, inputs)[0], expected)


@SLOW
def test_a_model_of_streams_carries_its_state_with_a_calendar_and_a_scale_for_each_series(tmp_path):
    run = forecaster({"carry": True, "scale_by": "series", "calendar": ["hour"]}, {"non_negative": True}, PLAIN)
    stream = run.stream()
    written = run.export(tmp_path / "m.onnx", state=True)
    session = onnxruntime.InferenceSession(tmp_path / "m.onnx")
    state = {}
    for first, stop in PIECES:
        each_step = stream(rows(first, stop))
        assert_close(each_step[:, -1], predicted(run, stop))
        assert_close(each_step[:, 0], predicted(run, first + 1))
        y, *after = session.run(None, tensors(written, first, stop) | state)
        state = dict(zip([name.replace("next.", "state.") for name in written["outputs"]][1:], after, strict=True))
        assert_close(y, predicted(run, stop))


@pytest.mark.parametrize("per_step", [False, pytest.param(True, marks=SLOW)])
def test_a_classifier_of_windows_says_that_a_carried_state_drifts_and_slides_exactly(per_step, capsys):
    keys = {"targets": "kind", "series": "shop", "window": 6, "inputs": ["load", "heat"]}
    run = untrained(PLAIN, TRAINING, keys=keys, task={"type": "classification", "per_step": per_step})
    expected = run.predict(rows(0, ROWS), probabilities=True).iloc[:, 2:].to_numpy().reshape(3, -1, 5)
    capsys.readouterr()
    sliding = run.stream(probabilities=True, window=True)
    run.stream(window=False)
    assert "drift" not in capsys.readouterr().err
    run.stream()
    assert "the state is carried, but the model was trained on windows of 6 steps" in capsys.readouterr().err

    found = np.concatenate([sliding(rows(step, step + 1)).reshape(3, 1, 5) for step in range(ROWS)], axis=1)
    np.testing.assert_allclose(found[:, -expected.shape[1] :], expected, atol=1e-5)
    sliding.reset([1])
    assert np.abs(sliding(rows(0, 1)).reshape(3, 5) - found[:, 0]).max(1).argmin() == 1


@SLOW
def test_a_bidirectional_model_of_arrays_slides_a_window_of_a_given_length():
    run = untrained([{"type": "gru", "size": 3, "bidirectional": True}])
    x = sequences(2, 15)["x"]
    stream = run.stream(window=6)
    np.testing.assert_allclose(stream(x[:, :4]), run.predict(x[:, :4]), rtol=1e-5)
    np.testing.assert_allclose(stream(x[:, 4:]), run.predict(x[:, -6:]), rtol=1e-5)


@pytest.mark.parametrize(
    "data, task, window, words",
    [
        ({}, {"relative": True}, False, "task.relative reads the whole window anew"),
        ({}, {"linear": True}, 5, "reads exactly 12 steps"),
        ({"carry": True}, {}, 5, "has no window"),
        ({}, {}, 0, "window must be"),
    ],
)
def test_a_window_that_the_model_cannot_have_is_refused(data, task, window, words):
    with pytest.raises(rnnjax.ConfigError, match=words):
        forecaster(data, task, PLAIN).stream(window=window)
