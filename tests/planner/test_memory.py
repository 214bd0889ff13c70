"""Chunks of time, and plans fitted to a limit."""

import math
import re

import jax
import numpy as np
import pandas as pd
import pytest
from helpers import assert_same_params, config, hourly, sentences, sequences

import rnnjax
from rnnjax._src.config.root import read_config
from rnnjax._src.planner.memory import MemoryFitter
from rnnjax._src.planner.planner import Planner
from rnnjax._src.runtime.evaluation import compile_eval
from rnnjax._src.runtime.update import compile_updater
from rnnjax._src.training.job import build_job, prepare_data

RAGGED = {**sequences(20, 11), "lengths": np.resize([11, 2, 7, 10], 20)}
NOISY = {"size": 4, "layers": 2, "dropout": 0.2, "recurrent_dropout": 0.2, "zoneout": 0.2}
WORDS = sentences(20, most=9)
CASES = {
    "strides and pooling": (
        {
            "model": [{"type": "conv1d", "size": 3, "stride": 2}, {"type": "gru", **NOISY}, {"type": "dropout"}],
            "task": {"pool": "mean"},
        },
        RAGGED,
    ),
    "both directions, then a parallel cell, at each step": (
        {
            "model": [{"type": "lstm", **NOISY, "layers": 1, "bidirectional": True}, {"type": "mingru", "size": 4}],
            "task": {"per_step": True, "warmup": 4},
        },
        {**RAGGED, "y": RAGGED["x"][..., 0]},
    ),
    "a tied language model with a carry": (
        {
            "data": {"type": "text", "window": 11},
            "model": [{"type": "embedding", "size": 4}, {"type": "lstm", "size": 4}],
            "task": {"tied": True},
        },
        " ".join(WORDS),
    ),
    "a forecast with a carry": (
        {"data": {"targets": ["load"], "window": 8, "carry": True}, "task": {"horizon": 2}},
        hourly(),
    ),
    "seq2seq": (
        {"data": {"type": "pairs"}, "model": [{"type": "embedding", "size": 4}, {"type": "gru", "size": 4}]},
        pd.DataFrame({"source": WORDS, "target": WORDS[::-1]}),
    ),
}
QUICK_CASE = "a forecast with a carry"


def trained(sections, data, **execution):
    train = {"batch_size": 4, "steps": 4}
    settings = config(**sections, optimizer={"type": "sgd", "lr": 0.1}, train=train, execution=execution)
    return rnnjax.train(settings, data=data)


@pytest.mark.parametrize(
    "case", [QUICK_CASE, *(pytest.param(case, marks=pytest.mark.slow) for case in CASES if case != QUICK_CASE)]
)
def test_chunks_of_time_change_results_by_rounding_only(case, tmp_path):
    sections, data = CASES[case]
    if isinstance(data, str):
        (tmp_path / "text.txt").write_text(data)
        data = tmp_path / "text.txt"
    whole = trained(sections, data)
    chunked = trained(sections, data, time_chunk=4)
    assert_same_params(chunked.params, whole.params, 2e-6)
    assert chunked.summary["test"] == pytest.approx(whole.summary["test"], rel=1e-5)


def planner_for(settings, data):
    settings = read_config(settings, [], data)
    job = build_job(settings, prepare_data(settings, data))
    return job, Planner(job, settings.execution, jax.devices())


@pytest.mark.slow
def test_one_long_sequence_is_cut_in_time_so_that_no_array_of_gates_or_logits_is_whole(tmp_path):
    (tmp_path / "text.txt").write_text(" ".join(sentences(3000)))
    data = {"type": "text", "tokenizer": "byte", "window": 8000, "split": [0.7, 0.3]}
    settings = config(
        data=data, model=[{"type": "lstm", "size": 32}], train={"batch_size": 1}, execution={"memory_limit": "3MiB"}
    )
    job, planner = planner_for(settings, tmp_path / "text.txt")
    programs = planner.programs(planner.choose())
    assert programs.plan.time_chunk
    assert programs.plan.eval_chunk
    assert programs.plan.memory["peak_bytes"] <= 3 * 2**20
    for program in (compile_updater(programs, job).program, compile_eval(programs, "score", job.dataset.splits["val"])):
        shapes = re.findall(r"f32\[([\d,]+)\]", program.compiled.as_text())
        assert max(math.prod(map(int, shape.split(","))) for shape in shapes) < 8000 * 32


LARGE_BATCH_DATA = sequences(400, 30)
LARGE_BATCH_LIMIT = 800 * 2**10


def large_batch(memory_limit):
    return config(
        model=[{"type": "lstm", "size": 32}],
        optimizer={"type": "sgd"},
        train={"batch_size": 256, "steps": 3},
        execution={"memory_limit": memory_limit},
    )


def test_a_large_batch_is_planned_in_micro_batches_within_the_limit():
    _, planner = planner_for(large_batch("800KiB"), LARGE_BATCH_DATA)
    plan = planner.choose(evaluates=False)
    assert plan.micro_batches > planner.heuristics.plan().micro_batches
    assert plan.memory["peak_bytes"] <= LARGE_BATCH_LIMIT


@pytest.fixture(scope="module")
def unlimited():
    return rnnjax.train(large_batch("auto"), data=LARGE_BATCH_DATA)


@pytest.fixture(scope="module")
def limited():
    return rnnjax.train(large_batch("800KiB"), data=LARGE_BATCH_DATA)


@pytest.mark.slow
def test_gradient_accumulation_keeps_to_the_limit_with_the_same_result(unlimited, limited):
    assert unlimited.summary["plan"]["memory"]["peak_bytes"] > LARGE_BATCH_LIMIT
    assert limited.summary["plan"]["memory"]["peak_bytes"] <= LARGE_BATCH_LIMIT
    assert limited.summary["plan"]["micro_batches"] > 1
    assert_same_params(limited.params, unlimited.params, 1e-6)


@pytest.mark.slow
def test_prediction_keeps_to_the_limit_of_its_run(unlimited, limited, monkeypatch):
    expected = unlimited.predict(LARGE_BATCH_DATA["x"])
    plans = []
    fit = MemoryFitter.fit

    def recorded_fit(fitter, plan):
        plans.append(fit(fitter, plan))
        return plans[-1]

    monkeypatch.setattr(MemoryFitter, "fit", recorded_fit)
    np.testing.assert_allclose(limited.predict(LARGE_BATCH_DATA["x"]), expected, rtol=1e-5)
    assert max(plan.memory["peak_bytes"] for plan in plans) <= LARGE_BATCH_LIMIT


TOO_WIDE = config(model=[{"type": "lstm", "size": 200}], train={"steps": 1})


@pytest.fixture(scope="module")
def refusal(tmp_path_factory):
    """The message of a run that cannot fit, and the folder in which it was to be written."""
    folder = tmp_path_factory.mktemp("refused")
    with pytest.raises(rnnjax.ConfigError) as caught:
        rnnjax.train(TOO_WIDE, data=RAGGED, out=folder / "run", overrides=["execution.memory_limit=1MiB"])
    return str(caught.value), folder


def test_when_nothing_fits_the_error_says_what_needs_how_much(refusal):
    message, _ = refusal
    assert re.search(r"(?s)parameters +638 KiB.*optimizer state +1.25 MiB.*total.*What would help", message)


def test_when_nothing_fits_nothing_is_written(refusal):
    _, folder = refusal
    assert not list(folder.iterdir())


@pytest.mark.slow
def test_the_limit_that_the_error_suggests_is_enough(refusal):
    message, _ = refusal
    remedy = re.search(r"execution.memory_limit=\w+", message)[0]
    assert rnnjax.train(TOO_WIDE, data=RAGGED, overrides=[remedy]).summary["steps"] == 1
