"""A later run reuses the programs of an earlier one exactly when that cannot change its result."""

import gc
import weakref

import jax
import jax.numpy as jnp
import pytest
from helpers import assert_same_params, config, sentences, sequences

import rnnjax
from rnnjax._src.runtime import compilation, programs

SETTINGS = config(model=[{"type": "lstm", "size": 5, "name": "encoder"}, {"type": "dropout", "rate": 0.2}])


@pytest.fixture
def compiled(monkeypatch):
    """Lists the programs that are compiled, as weak references."""
    started = []

    def start(lowered):
        future = compilation.start_compiling(lowered)
        started.append(weakref.ref(future))
        return future

    monkeypatch.setattr(programs, "start_compiling", start)
    return started


def from_scratch(*arguments, **keywords):
    compilation.forget_recent_runs()
    return rnnjax.train(*arguments, **keywords)


def test_another_rate_seed_and_dropout_compile_nothing_and_give_what_a_first_run_would(compiled):
    overrides = {"optimizer.lr": 0.03, "seed": 7, "model.dropout.rate": 0.5}
    rnnjax.train(SETTINGS, data=sequences())
    compiled.clear()
    second = rnnjax.train(SETTINGS, data=sequences(), overrides=overrides)
    assert not compiled
    assert_same_params(second.params, from_scratch(SETTINGS, data=sequences(), overrides=overrides).params)


@pytest.mark.usefixtures("forget_registrations")
def test_a_registered_callback_is_called_and_compiles_nothing(compiled):
    steps = []
    rnnjax.register("watch", lambda event: steps.append(event.step), kind="callback")
    rnnjax.train(SETTINGS, data=sequences())
    compiled.clear()
    rnnjax.train(SETTINGS, data=sequences(), overrides={"train.callbacks": [{"type": "watch"}]})
    assert steps
    assert not compiled


@pytest.mark.slow
@pytest.mark.parametrize(
    "overrides, seed",
    [
        ({"task.loss": "mae"}, 0),
        ({"task.pool": "mean"}, 0),
        ({"optimizer.schedule": "cosine"}, 0),
        ({"optimizer.clip_norm": 0.01}, 0),
        ({"model.dropout.rate": 0.0}, 0),
        ({"model.encoder.zoneout": 0.3}, 0),
        ({"train.freeze": ["encoder"]}, 0),
        ({"train.precision": "bfloat16"}, 0),
        ({"train.ema": 0.5}, 0),
        ({}, 1),
    ],
)
def test_any_other_change_gives_what_a_first_run_would(overrides, seed):
    rnnjax.train(SETTINGS, data=sequences())
    second, first = (
        train(SETTINGS, data=sequences(seed=seed), overrides=overrides) for train in (rnnjax.train, from_scratch)
    )
    assert_same_params(second.params, first.params)
    assert second.summary["test"] == first.summary["test"]


@pytest.mark.slow
@pytest.mark.usefixtures("forget_registrations")
def test_a_users_code_is_traced_anew_since_it_may_read_a_variable():
    power = [2]
    rnnjax.register("power", lambda predicted, y: jnp.abs(predicted - y) ** power[0], kind="loss")
    rnnjax.train(config(task={"loss": "power"}), data=sequences())
    power[0] = 1
    changed = rnnjax.train(config(task={"loss": "power"}), data=sequences())
    assert_same_params(changed.params, rnnjax.train(config(task={"loss": "mae"}), data=sequences()).params, 1e-6)


def test_only_the_latest_are_kept_and_a_setting_of_jax_tells_them_apart(monkeypatch):
    monkeypatch.setattr(compilation, "KEPT", 2)
    recent = compilation.LruCache()
    made = []
    for key in "abacab":
        recent.get_or_make("model", key, lambda key=key: made.append(key))
    assert made == list("abcb")
    with jax.default_matmul_precision("bfloat16"):
        recent.get_or_make("model", "b", lambda: made.append("other"))
    assert made[-1] == "other"


@pytest.mark.slow
def test_programs_past_the_bound_are_freed_and_none_holds_its_data(compiled, monkeypatch):
    monkeypatch.setattr(compilation, "KEPT", 3)
    for seed in range(3):
        data = sequences(seed=seed)
        held = weakref.ref(data["x"])
        rnnjax.train(SETTINGS, data=data)
    del data
    gc.collect()
    assert held() is None
    assert sum(program() is not None for program in compiled) == 3


@pytest.mark.slow
def test_another_dropout_rate_in_a_decoder_compiles_nothing(compiled, tmp_path):
    (tmp_path / "pairs.tsv").write_text("".join(f"{text}\t{text[::-1]}\n" for text in sentences(60, 0)))

    def settings(rate):
        decoder = [{"type": "gru", "size": 4}, {"type": "dropout", "rate": rate}]
        data = {"type": "pairs", "path": str(tmp_path / "pairs.tsv")}
        return config(data=data, model=[{"type": "gru", "size": 4}], task={"decoder": decoder})

    first = rnnjax.train(settings(0.1))
    compiled.clear()
    second = rnnjax.train(settings(0.5))
    assert not compiled
    assert second.summary["train_loss"] != first.summary["train_loss"]
    assert_same_params(second.params, from_scratch(settings(0.5)).params)
