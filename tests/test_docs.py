"""The docs are true: their links and paths exist, their configs and commands are valid, and their examples work."""

import ast
import collections
import doctest
import importlib
import io
import re
import shlex

import jax
import numpy as np
import pandas as pd
import pytest
from helpers import ROOT

import rnnjax
from rnnjax._src.base.yaml_documents import parse_yaml
from rnnjax._src.cli.main import main, parse_arguments

README = ROOT / "README.md"
PAGES = [README, ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]
SOURCE = ROOT / "rnnjax" / "_src"


def blocks(page, language):
    """Returns the text of the page's fenced blocks in one language, which is "" for a plain block."""
    fenced = re.findall(r"^```(\w*)\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)
    return [text for found, text in fenced if found == language]


def words_of(line):
    """Splits a shell command, without its comment, its redirection and optional parts like `[key=value ...]`."""
    words = shlex.split(re.sub(r" \[[^]]*\.\.\.\]", "", line), comments=True)
    return words[: words.index(">")] if ">" in words else words


def commands(page):
    """Returns the words of each line of an `sh` block, and of each `$ command` in a transcript."""
    lines = [line for block in blocks(page, "sh") for line in block.replace("\\\n", " ").splitlines()]
    lines += [line[2:] for block in blocks(page, "") for line in block.splitlines() if line.startswith("$ ")]
    return [words for words in map(words_of, lines) if words]


def for_pages(pages):
    return pytest.mark.parametrize("page", pages, ids=lambda page: page.stem)


@for_pages(PAGES)
def test_links_resolve(page):
    for file, heading in re.findall(r"\]\(([\w/.]*)(?:#([\w-]+))?\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists(), file
        if heading:
            titles = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
            assert heading in [re.sub(r"[^\w -]", "", title).replace(" ", "-") for title in titles]


@for_pages(PAGES)
def test_every_source_file_that_is_named_exists(page):
    paths = re.findall(r"(?<![\w/.])(?:\w+/)+\w+\.(?:py|cc|cu|cuh|sbatch|ipynb)\b", page.read_text())
    paths += re.findall(r"(?<![\w/.])configs/\w+\.yaml", page.read_text())
    assert [path for path in paths if not (ROOT / path).exists() and not (SOURCE / path).exists()] == []


@for_pages([page for page in PAGES if blocks(page, "yaml")])
def test_configs_are_valid(page):
    for text in blocks(page, "yaml"):
        rnnjax.Config.load(parse_yaml(text, page.name))


@for_pages([page for page in PAGES if commands(page)])
def test_commands_parse(page):
    for program, *words in commands(page):
        if program == "rnnjax":
            _, arguments = parse_arguments(words)  # it exits at an unknown command or flag
            assert all("=" in override for override in getattr(arguments, "overrides", ())), words


@for_pages([page for page in PAGES if commands(page)])
def test_commands_name_scripts_configs_and_make_targets_that_exist(page):
    make_targets = re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text(), re.MULTILINE)
    for program, *words in commands(page):
        if program == "make":
            assert words[0] in make_targets
        for word in words:
            if word.startswith(("scripts/", "configs/")):
                assert (ROOT / word).is_file(), word


def test_the_python_reference_has_every_public_name():
    listed = re.findall(r"^::: rnnjax\.(\w+)$", (ROOT / "docs" / "python.md").read_text(), re.MULTILINE)
    assert sorted(listed) == sorted(rnnjax.__all__)


def assert_sensible(value):
    """Checks that a run has learned something, that a sweep has finished, and that numbers are finite."""
    if isinstance(value, rnnjax.Run):
        summary = value.summary
        scores = summary["test"] or summary["val"]
        assert summary["steps"] > 0
        assert_sensible([scores, value.params, value.history])
        for baseline in summary["baselines"].values():  # some examples train for only 20 steps
            assert all(scores[metric] < 1.5 * baseline[metric] for metric in {"loss", "rmse"} & set(baseline))
    elif isinstance(value, rnnjax.Sweep):
        assert {trial["state"] for trial in value.summary["trials"]} == {"complete"}
        assert_sensible(list(value.runs.values()))
    elif isinstance(value, pd.DataFrame):
        assert_sensible(value.select_dtypes("number").dropna(axis="columns", how="all").to_numpy(float))
    elif isinstance(value, dict):
        assert_sensible(list(value.values()))
    elif isinstance(value, list | tuple):
        for item in value:
            assert_sensible(item)
    elif isinstance(value, np.ndarray | jax.Array | float):
        assert np.size(value) > 0
        assert np.asarray(value).dtype.kind == "U" or np.isfinite(value).all()


def run_snippets(page):
    """Runs a page's Python statement by statement, and checks every value that one computes or assigns.

    Returns the values that each variable has had, in order. Those of bare expressions are under "_".
    """
    variables = {}
    values = collections.defaultdict(list)
    for statement in ast.parse("\n".join(blocks(page, "python"))).body:
        source = ast.unparse(statement)
        before = dict(variables)
        exec(f"_ = {source}" if isinstance(statement, ast.Expr) else source, variables)
        for name, value in variables.items():
            if not name.startswith("__") and value is not before.get(name):
                assert_sensible(value)
                values[name].append(value)
    return values


def readme_model_beats_its_baseline(values):
    (run,) = values["run"]
    assert run.summary["test"]["rmse"] < run.summary["baselines"]["mean"]["rmse"] / 4


def exports_predict_as_the_run_does(values):
    predicted = values["run"][0].predict(values["x"][0])
    from_onnx, from_stablehlo, step_by_step = values["y"]
    np.testing.assert_allclose(from_onnx, predicted, atol=1e-4)
    np.testing.assert_allclose(from_stablehlo, predicted, atol=1e-4)
    np.testing.assert_allclose(step_by_step, predicted[:1], atol=1e-4)


def stream_equals_predict(values):
    predicted = values["run"][-1].predict(values["x"][0][:4])
    np.testing.assert_allclose(values["so_far"][0], predicted, atol=1e-4)


def rnn_has_the_stated_shapes(values):
    assert values["y"][0].shape == (3, 50, 256)
    assert values["h"][0].shape == values["c"][0].shape == (3, 256)


def training_continues_for_more_steps(values):
    assert [run.summary["steps"] for run in values["run"]] == [100, 150]


def generated_text_comes_from_the_corpus(values):
    generated = values["_"][-1]
    assert len(generated) >= 20
    assert set(generated) <= set("to be, or not to be. ")


def the_fault_has_the_lowest_score(values):
    (alarms,) = values["alarms"]
    assert alarms.loc[alarms["score"].idxmin(), "time"] == values["table"][0]["time"][2800]
    assert alarms["score"].min() == pytest.approx(-14, abs=2)
    assert len(alarms) < 10


def the_tutorials_models_win_and_its_stream_equals_predict(values):
    for (run,) in (values["run"], values["mine"], values["best"]):
        assert run.summary["test"]["rmse"] < min(scores["rmse"] for scores in run.summary["baselines"].values())
    assert "fused" in str(values["mine"][0].summary["plan"])
    np.testing.assert_allclose(np.ravel(values["latest"][0]), values["forecast"][0]["load"], rtol=1e-4)


# What a page says about its snippets' results, beyond their being sensible.
CLAIMS = {
    "README": readme_model_beats_its_baseline,
    "export": exports_predict_as_the_run_does,
    "forecasting": the_fault_has_the_lowest_score,
    "runs": stream_equals_predict,
    "models": rnn_has_the_stated_shapes,
    "notebooks": training_continues_for_more_steps,
    "tutorial": the_tutorials_models_win_and_its_stream_equals_predict,
    "text": generated_text_comes_from_the_corpus,
}
PAGES_WITH_SNIPPETS = [page for page in PAGES if blocks(page, "python")]


def peers_of(page):
    return re.findall(r"^import (torch|keras)$", page.read_text(), re.MULTILINE)


def test_every_claim_belongs_to_a_page_with_snippets():
    assert set(CLAIMS) <= {page.stem for page in PAGES_WITH_SNIPPETS}


@pytest.mark.slow
@for_pages([pytest.param(page, marks=pytest.mark.peer) if peers_of(page) else page for page in PAGES_WITH_SNIPPETS])
def test_snippets_give_sensible_results(page, tmp_path, monkeypatch, capsys, forget_registrations):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("KERAS_BACKEND", "jax")
    for peer in peers_of(page):
        pytest.importorskip(peer)
    values = run_snippets(page)
    assert not re.search(r"\b(nan|inf)\b", capsys.readouterr().out)
    if page.stem in CLAIMS:
        CLAIMS[page.stem](values)


@pytest.mark.slow
def test_the_readme_takes_a_file_of_ones_own_to_a_dated_forecast(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    days = pd.date_range("2023-01-02", periods=400)
    weekly = np.array([100, 90, 95, 110, 140, 180, 60])
    sales = weekly[days.day_of_week] + np.random.default_rng(0).normal(0, 2, len(days))
    pd.DataFrame({"Date": days, "Sales": sales.round(2)}).to_csv("sales.csv", index=False)

    (block,) = [block for block in blocks(README, "sh") if "rnnjax init" in block]
    for line in block.splitlines():
        assert main(words_of(line)[1:]) == 0, line
        printed = capsys.readouterr().out

    forecast = pd.read_csv(io.StringIO(printed), parse_dates=["Date"])
    assert list(forecast["Date"]) == list(pd.date_range(days[-1], periods=len(forecast) + 1)[1:])
    np.testing.assert_allclose(forecast["Sales"], weekly[forecast["Date"].dt.day_of_week], atol=10)


MODULES_WITH_EXAMPLES = [
    ".".join(file.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")
    for file in sorted((ROOT / "rnnjax").rglob("*.py"))
    if re.search(r"^ *>>> ", file.read_text(), re.MULTILINE)
]


@pytest.mark.slow
@pytest.mark.parametrize("module", MODULES_WITH_EXAMPLES)
def test_examples_in_docstrings_give_what_they_show(module, tmp_path, monkeypatch, forget_registrations):
    monkeypatch.chdir(tmp_path)
    results = doctest.testmod(importlib.import_module(module), verbose=False)
    assert results.attempted > 0
    assert results.failed == 0
