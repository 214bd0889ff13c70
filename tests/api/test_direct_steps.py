"""A stream takes single steps in native code, and they equal `predict` whatever comes between them."""

import copy

import numpy as np
import pytest
from helpers import config, sequences
from hypothesis import given, settings
from hypothesis import strategies as st

import rnnjax
from rnnjax._src.api import streaming
from rnnjax._src.ops.cpu import library

slow = pytest.mark.slow
TIME = 9


def per_step_run(untrained, model, offset=0.0, **sections):
    x = sequences(time=TIME)["x"].astype(np.float64) + offset
    run = untrained(config(task={"per_step": True}, model=model, **sections), {"x": x, "y": x[..., 0] - offset})
    return run, x[:3].copy()


def step_by_step(stream, x):
    return np.concatenate([stream(x[:, step : step + 1]) for step in range(x.shape[1])], axis=1)


@pytest.fixture
def calls_into_jax(monkeypatch):
    calls = []
    run = streaming.Stream._run
    monkeypatch.setattr(streaming.Stream, "_run", lambda *arguments: calls.append(1) or run(*arguments))
    return calls


@pytest.mark.parametrize("rows", [1, pytest.param(3, marks=slow)])
@pytest.mark.parametrize(
    "model",
    [
        [{"type": "lstm", "size": 19, "layers": 2}],
        pytest.param([{"type": "gru", "size": 70}, {"type": "dense", "size": 5}], marks=slow),
        pytest.param([{"type": "conv1d", "size": 4}, {"type": "mingru", "size": 4, "residual": True}], marks=slow),
        pytest.param([{"type": "lstm", "size": 6, "layer_norm": True, "zoneout": 0.2}], marks=slow),
    ],
    ids=["lstm", "gru", "conv", "layer_norm"],
)
def test_only_the_first_step_calls_jax(model, rows, untrained, calls_into_jax):
    run, x = per_step_run(untrained, model, offset=1e9)  # float32 could not hold these inputs
    found = step_by_step(run.stream(), x[:rows])
    assert len(calls_into_jax) == 1
    np.testing.assert_allclose(found, run.predict(x[:rows]), atol=1e-4)


@slow
@pytest.mark.parametrize("cell", ["lru", "gla"])
def test_a_step_that_is_not_compiled_gives_the_same_results(cell, untrained):
    run, x = per_step_run(untrained, [{"type": cell, "size": 8}])
    np.testing.assert_allclose(step_by_step(run.stream(), x), run.predict(x), atol=1e-4)


def test_gaps_far_values_resets_and_longer_chunks_may_come_between_native_steps(untrained):
    run, clean = per_step_run(untrained, [{"type": "lstm", "size": 19, "layers": 2}])
    stream = run.stream()

    @settings(max_examples=25, deadline=None, derandomize=True)
    @given(
        sizes=st.lists(st.sampled_from([1, 1, 1, 2]), min_size=TIME, max_size=TIME),
        odd=st.dictionaries(st.integers(1, TIME - 1), st.sampled_from([np.nan, np.inf, 30.0])),
        reset_before=st.integers(1, TIME),
        dtype=st.sampled_from([np.float32, np.float64]),
    )
    def check(sizes, odd, reset_before, dtype):
        x = clean.astype(dtype)
        for step, value in odd.items():
            x[0, step, 1] = value
        stream.reset()
        found, done, restart = [], 0, 0
        for call, size in enumerate(sizes):
            if done < TIME:
                if call == reset_before:
                    stream.reset([2])
                    restart = done
                found.append(stream(x[:, done : done + size]))
                done += size
        found = np.concatenate(found, axis=1)
        np.testing.assert_allclose(found[:2], run.predict(x)[:2], atol=1e-4)
        from_restart = run.predict(np.roll(x, -restart, axis=1))[2, : TIME - restart]
        np.testing.assert_allclose(found[2, restart:], from_restart, atol=1e-4)

    check()

    stream.reset()
    step_by_step(stream, clean[:, :4])
    forks = [copy.deepcopy(stream), copy.copy(stream)]
    with pytest.raises(rnnjax.DataError, match="holds 3 sequences"):
        stream(clean[:1, 4:5])
    for each in (stream, *forks):
        np.testing.assert_allclose(step_by_step(each, clean[:, 4:]), run.predict(clean)[:, 4:], atol=1e-4)


@pytest.mark.parametrize("window", [False, 4])
@pytest.mark.parametrize("kernel", ["scan", pytest.param("autodiff", marks=slow)])
def test_streams_and_predictions_build_nothing_where_the_config_names_a_portable_kernel(
    kernel, window, untrained, monkeypatch
):
    run, x = per_step_run(untrained, [{"type": "gru", "size": 3}], execution={"kernel": kernel})
    with monkeypatch.context() as patch:
        for name in ("runtime", "unavailable", "load_stages"):
            patch.setattr(library, name, lambda *_: pytest.fail("native code was asked for"))
        stream = run.stream(window=window)
        found = np.concatenate([stream(x[:, :2]), step_by_step(stream, x[:, 2:4])], axis=1)
        np.testing.assert_allclose(found, run.predict(x[:, :4]), atol=1e-4)


@slow
def test_a_named_kernel_that_this_machine_lacks_does_not_stop_a_stream(untrained):
    run, x = per_step_run(untrained, [{"type": "gru", "size": 3}], execution={"kernel": "cudnn"})
    np.testing.assert_allclose(run.stream()(x), run.predict(x), atol=1e-4)
