"""Whatever a run writes can be opened again: under any path, at any size, and from the first release."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers import ODDEST_NAME, assert_same_params, config, sequences

import rnnjax
from rnnjax._src.base.files import _checksum
from rnnjax._src.base.yaml_documents import MAX_CHARACTERS
from rnnjax._src.cli.main import main
from rnnjax._src.runtime import evaluation

DATA = sequences()
DRAWS_REPORTS = True
# Written by release 0.1.0 under a folder with [brackets], with each array of over 250 bytes counted as large.
RELEASED = Path(__file__).with_name("released")


@pytest.fixture
def released(tmp_path):
    return shutil.copytree(RELEASED / "run", tmp_path / "[2024] sales")


@pytest.fixture
def no_report(monkeypatch):
    monkeypatch.setattr("rnnjax._src.api.training_call.write_report", lambda *_: None)


def test_a_released_run_with_large_arrays_under_brackets_predicts_and_resumes(released, no_report):
    assert list(released.rglob("large/*.npy"))
    assert not list(released.rglob("arrays/manifest.ocdbt"))
    expected = json.loads((RELEASED / "expected.json").read_text())
    np.testing.assert_allclose(rnnjax.load(released).predict(DATA["x"][:3]), expected["predicted"], rtol=1e-5)
    resumed = rnnjax.train(config(train={"steps": 8}), data=DATA, out=released, resume=True)
    np.testing.assert_allclose(resumed.predict(DATA["x"][:3]), expected["after_8_steps"], rtol=1e-4)


def test_a_summary_that_was_stored_with_nan_opens_with_none(released):
    summary = json.loads((released / "summary.json").read_text())
    del summary["checksum"]
    summary["test"]["rmse"] = float("nan")
    (released / "summary.json").write_text(json.dumps(summary | {"checksum": _checksum(summary)}))
    assert rnnjax.load(released).summary["test"]["rmse"] is None


def test_a_stored_config_is_read_at_any_size(released):
    file = released / "config.yaml"
    file.write_text(file.read_text() + "# a remark\n" * (MAX_CHARACTERS // 10))
    assert rnnjax.load(released).config == rnnjax.Config.load(file)
    with pytest.raises(rnnjax.ConfigError, match="the limit"):
        rnnjax.Config.load(shutil.copy(file, released.parent))


@pytest.mark.slow
def test_a_run_with_a_large_config_opens(tmp_path, no_report):
    weights = np.random.default_rng(0).random(15_000)
    data = {"x": np.ones((len(weights), 2, 1)) * weights[:, None, None], "y": np.arange(len(weights))}
    settings = config(task={"type": "classification", "class_weights": weights}, data={"split": [1.0]})
    rnnjax.train(settings, data=data, out=tmp_path)
    assert (tmp_path / "config.yaml").stat().st_size > MAX_CHARACTERS
    assert rnnjax.load(tmp_path).config.task.class_weights == weights.tolist()


@pytest.mark.slow
def test_a_test_score_that_is_not_finite_is_null_everywhere_and_no_win(tmp_path, capsys, no_report, monkeypatch):
    overflowed = {
        "model": {"loss": np.inf, "rmse": np.nan, "count": 8},
        "baselines": {"mean": {"loss": 0.0, "rmse": 0.0}},
    }
    score = evaluation.score
    monkeypatch.setattr(evaluation, "score", lambda *arguments: score(*arguments)._replace(**overflowed))
    np.savez(tmp_path / "data.npz", **DATA)
    (tmp_path / "c.yaml").write_text(json.dumps(config(data={"path": str(tmp_path / "data.npz")})))
    assert main(["train", str(tmp_path / "c.yaml"), "--out", str(tmp_path / "run"), "--json"]) == 0
    for text in (capsys.readouterr().out, (tmp_path / "run" / "summary.json").read_text()):
        summary = json.loads(text, parse_constant=pytest.fail)
        assert summary["test"]["rmse"] is None
        assert "does not beat" in summary["verdict"]
    assert main(["eval", str(tmp_path / "run")]) == 0
    assert "not finite" in capsys.readouterr().out


@pytest.mark.slow
def test_every_path_of_a_run_may_have_any_legal_name(tmp_path, monkeypatch):
    name = ODDEST_NAME
    (tmp_path / name).mkdir()
    monkeypatch.chdir(tmp_path / name)
    monkeypatch.setenv("RNNJAX_CACHE_DIR", f"{name} cache")
    run = rnnjax.train(config(), data=DATA, out=name, profile=True)
    assert_same_params(rnnjax.load(name).params, run.params)
    assert run.train(more_steps=4).summary["steps"] == 16
    for suffix in ("onnx", "stablehlo", "safetensors"):
        run.export(f"{name}.{suffix}")
        assert Path(f"{name}.{suffix}").stat().st_size

    frozen = rnnjax.train(config(train={"init_from": name, "freeze": "encoder"}), data=DATA, out=f"{name} tuned")
    weights = rnnjax.load(name).params["encoder/layer0/w"]
    np.testing.assert_array_equal(rnnjax.load(frozen.path).params["encoder/layer0/w"], weights)
