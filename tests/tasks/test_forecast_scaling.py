"""A scale for each window, the linear path, forecasts that are never negative, counts and embedded categories."""

import hypothesis
import hypothesis.strategies as st
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from helpers import assert_same_params, config, hourly, shops
from scipy import stats

import rnnjax
from rnnjax._src.ops.sequence import Seq
from rnnjax._src.tasks import counts
from rnnjax._src.tasks.window_scale import rescaled

SLOW = pytest.mark.slow
LOAD = {"targets": "load", "inputs": ["load"], "window": 8}


@hypothesis.given(st.integers(0, 99), st.sampled_from([False, True, "log"]), st.booleans(), st.booleans())
def test_undoing_a_windows_scale_gives_the_window_again(seed, normalise, relative, flat):
    window = np.random.default_rng(seed).gamma(2, 1, (3, 1 if flat else 6, 2)).astype("f4") * np.ones((1, 6, 1), "f4")
    zero = jnp.array([-1.0, 0.0])
    scaled, scale = rescaled(Seq(jnp.asarray(window)), zero, normalise=normalise, relative=relative)
    np.testing.assert_allclose(scale.undone(scaled[:, :, None])[:, :, 0], window, rtol=1e-4, atol=1e-5)
    if normalise and not flat:
        np.testing.assert_allclose(scaled.std(1), 1, rtol=1e-3)


@pytest.mark.parametrize(
    "task, shift",
    [
        ({"normalise": "log", "linear": True, "quantiles": [0.2]}, 0),
        pytest.param({"normalise": True, "relative": True, "per_column": True}, -4000, marks=SLOW),
    ],
)
def test_a_normalised_forecast_follows_the_size_of_its_window(task, shift):
    run = rnnjax.train(config(data=LOAD, task={"horizon": 3, **task}), data=hourly())
    x = hourly()[["load"]].to_numpy()[None, :8]
    np.testing.assert_allclose(run.predict(7 * x + shift), 7 * run.predict(x) + shift, rtol=1e-4, atol=1e-2)
    np.testing.assert_allclose(run.predict(0 * x + 123), 123, rtol=1e-5)
    if task["normalise"] == "log":
        with_outage = x * (np.arange(8) // 2 != 2)[:, None]
        np.testing.assert_allclose(run.predict(with_outage), run.predict(x), rtol=0.1)


@SLOW
def test_the_linear_path_alone_learns_a_season():
    settings = config(
        data={**LOAD, "window": 24},
        task={"horizon": 3, "linear": True},
        train={"steps": 200, "freeze": ["encoder", "head/inner"]},
    )
    assert rnnjax.train(settings, data=hourly(400)).summary["test"]["rmse"] < 9  # the noise is 5, and the swing 57


def demand(series=6, rows=150, dispersion=None):
    rng = np.random.default_rng(0)
    means = np.outer(np.linspace(0.3, 4, series), np.resize([1, 0.2, 0.2, 2], rows))
    rates = means if dispersion is None else rng.gamma(1 / dispersion, dispersion * means)
    ids = np.repeat([f"item{number}" for number in range(series)], rows)
    return pd.DataFrame({"item": ids, "t": np.tile(np.arange(rows), series), "sold": rng.poisson(rates).ravel()})


SOLD = {"targets": "sold", "series": "item", "time": "t", "window": 8}


@pytest.mark.parametrize("scale_by", ["series", pytest.param("all", marks=SLOW)])
def test_a_forecast_that_may_not_be_negative_is_exactly_0_there_and_is_scored_so(scale_by):
    task = {"horizon": 4, "quantiles": [0.05, 0.9]}
    settings = config(data={**SOLD, "scale_by": scale_by}, task=task, optimizer={"lr": 0.1}, train={"eval_every": 12})
    free, bounded = (rnnjax.train(settings, data=demand(), overrides={"task.non_negative": on}) for on in (False, True))
    assert_same_params(free.params, bounded.params)
    columns = ["sold", "sold_q0.05", "sold_q0.9"]
    unbounded = free.predict(demand())[columns].to_numpy()
    assert (unbounded < 0).any()
    np.testing.assert_allclose(bounded.predict(demand())[columns], unbounded.clip(min=0), rtol=1e-5, atol=0)

    table = bounded.backtest(demand(), stride=1).groupby(["item", "origin"]).filter(lambda f: (f.split == "test").all())
    smape = (200 * table.residual.abs() / (table.truth + table.forecast)).fillna(0).mean()
    assert bounded.summary["test"]["smape"] == pytest.approx(smape, rel=1e-4)


@hypothesis.given(st.floats(0.01, 300), st.none() | st.floats(0.01, 5), st.integers(0, 400))
def test_the_likelihoods_of_counts_are_scipys(mean, dispersion, count):
    shifted = mean + counts.LEAST_MEAN
    if dispersion is None:
        expected = stats.poisson.logpmf(count, shifted)
    else:
        expected = stats.nbinom.logpmf(count, 1 / dispersion, 1 / (1 + dispersion * shifted))
    found = counts.negative_log_likelihood(
        jnp.float32(mean), dispersion and jnp.float32(dispersion), jnp.float32(count)
    )
    assert float(found) == pytest.approx(-expected, rel=1e-4, abs=2e-3)


@SLOW
@pytest.mark.parametrize("loss, dispersion", [("poisson", None), ("negative_binomial", 0.5)])
def test_a_model_of_counts_learns_their_mean_and_their_spread(loss, dispersion):
    frame = demand(12, 400, dispersion)
    task = {"horizon": 4, "loss": loss, "quantiles": [0.9], "normalise": True, "linear": True}
    train = {"steps": 500, "batch_size": 64, "eval_every": 100}
    run = rnnjax.train(
        config(data={**SOLD, "window": 32}, task=task, optimizer={"schedule": "cosine"}, train=train), data=frame
    )
    table = run.backtest(frame).query("split == 'test'")
    assert table.forecast.mean() == pytest.approx(table.truth.mean(), rel=0.2)
    assert (table.upper % 1 == 0).all()
    assert (table.truth < table.upper).mean() < 0.9 < (table.truth <= table.upper).mean()
    assert run.summary["verdict"].startswith("RMSSE")
    assert "beats it by" in run.summary["verdict"]
    assert (run.predict(frame.assign(sold=0))["sold"] > 0).all()


@SLOW
def test_a_regression_on_counts_predicts_their_mean():
    rng = np.random.default_rng(0)
    x = rng.uniform(0, 1, (600, 3, 1))
    settings = config(task={"loss": "poisson"}, train={"steps": 300, "batch_size": 64, "eval_every": 50})
    run = rnnjax.train(settings, data={"x": x, "y": rng.poisson(6 * x[:, -1, 0])})
    assert np.abs(run.predict(x) - 6 * x[:, -1, 0]).mean() < 0.4


@pytest.mark.usefixtures("forget_registrations")
@SLOW
def test_a_users_loss_keeps_a_name_that_is_now_built_in():
    rnnjax.register("poisson", lambda predicted, y: jnp.square(predicted - y), kind="loss")
    runs = [rnnjax.train(config(data=LOAD, task={"loss": loss}), data=hourly()) for loss in ("poisson", "mse")]
    assert_same_params(runs[0].params, runs[1].params)


@pytest.mark.parametrize(
    "data, task, words",
    [
        ({"targets": "heat"}, {"loss": "poisson"}, r"column 'heat' is negative, which a count cannot be"),
        ({"targets": "heat"}, {"normalise": "log"}, "a target is negative, and so has no logarithm"),
        ({"targets": "load", "scale_by": "series"}, {"loss": "poisson"}, "Remove data.scale_by"),
        ({"targets": "load"}, {"loss": "poisson", "relative": True}, "Use normalise: true"),
        ({"targets": "load", "carry": True}, {"linear": True}, "task.linear: this works on separate windows"),
        ({"targets": "load"}, {"normalise": "window"}, "expected true, false or 'log'"),
        ({"targets": "load"}, {"season": [168, 24]}, r"a short and a long one"),
        ({"targets": "load", "embed": {"load": 2}}, {}, "'load' is a target"),
        ({"targets": "load", "embed": {"hat": 2}}, {}, "data.embed.*hat"),
    ],
)
def test_keys_that_cannot_work_are_refused_with_a_remedy(data, task, words):
    with pytest.raises(rnnjax.RnnjaxError, match=words):
        rnnjax.train(config(data={"window": 4, **data}, task=task), data=hourly())


@SLOW
def test_an_embedding_learns_hundreds_of_categories_and_keeps_them_in_a_warm_start(tmp_path):
    rng = np.random.default_rng(0)
    effects = rng.normal(size=300)
    codes = rng.integers(0, 300, 6000)
    frame = pd.DataFrame({"code": [f"c{code}" for code in codes], "y": effects[codes]})
    data = {"targets": "y", "embed": {"code": 4}, "window": 1, "time": []}
    settings = config(
        data=data, task={"type": "regression"}, train={"steps": 500, "batch_size": 128, "eval_every": 100}
    )
    run = rnnjax.train(settings, data=frame, out=tmp_path)
    assert run.params["categories/tables/0"].shape == (300, 4)
    assert run.summary["test"]["rmse"] < 0.15
    assert np.isfinite(run.predict(pd.DataFrame({"code": ["never seen"]}))["y"]).all()

    overrides = {"train.init_from": str(tmp_path), "train.freeze": ["categories"], "train.steps": 1}
    tuned = rnnjax.train(settings, data=frame[frame["code"] != "c0"], overrides=overrides)
    np.testing.assert_array_equal(tuned.params["categories/tables/0"], run.params["categories/tables/0"][1:])


@SLOW
def test_a_series_id_is_embedded_beside_each_target():
    data = {"targets": ["load", "heat"], "series": "shop", "static": "shop", "embed": {"shop": 2}, "window": 4}
    run = rnnjax.train(config(data=data, task={"per_column": True}), data=shops())
    assert run.params["encoder/layer0/w"].shape[0] == 1 + 2
