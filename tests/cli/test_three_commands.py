"""From a file to a verdict: init, train, predict, and the report."""

import base64
import contextlib
import io
import json
import re
from pathlib import Path
from types import SimpleNamespace
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest
from helpers import assert_same_params, config, hourly, sentences

import rnnjax
from rnnjax._src.cli.main import main

DRAWS_REPORTS = True
HOSTILE = '=1+1 <script>$x$ #: "\x1b[31m'


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def read_report(run):
    """Returns a run's report and the text of its pictures, having checked that it can load and run nothing."""
    page = (Path(run) / "report.html").read_text(encoding="utf-8")
    assert "<script" not in page
    assert "\x1b" not in page
    assert not re.search(r'(src|href)="(?!data:)', page)
    pictures = [ElementTree.fromstring(base64.b64decode(code)) for code in re.findall(r'base64,([^"]+)', page)]
    return page, ["".join(picture.itertext()) for picture in pictures]


def printed_by(*arguments):
    with contextlib.redirect_stdout(io.StringIO()) as output:
        assert main(list(arguments)) == 0
    return output.getvalue()


@pytest.fixture(scope="module")
def untidy(tmp_path_factory):
    """Takes an untidy file of trading days through init, train and predict."""
    folder = tmp_path_factory.mktemp("untidy")
    days = pd.bdate_range("2021-01-01", periods=200)
    frame = hourly().assign(date=days.strftime("%d.%m.%Y"), heat=lambda f: f.heat.mask(f.index % 7 == 0, -999))
    frame = frame.rename(columns={"load": HOSTILE})
    with contextlib.chdir(folder):
        frame[::-1].to_csv("a.csv", sep=";", decimal=",", index=False)
        guesses = printed_by("init", "a.csv", "--target", HOSTILE.upper())
        with contextlib.redirect_stderr(io.StringIO()) as log:
            summary = printed_by("train", "a.yaml", "train.steps=30", "--out", "run")
        printed_by("predict", "run", "a.csv", "-o", "out.csv")
    return SimpleNamespace(
        folder=folder, frame=frame, last_day=days[-1], guesses=guesses, summary=summary, log=log.getvalue()
    )


def test_init_prints_its_guesses(untidy):
    assert re.search(r"(?s)data.time: date.*data.missing: {heat: \[-999\]}.*season of 24", untidy.guesses)


def test_init_does_not_overwrite_a_config(untidy, monkeypatch):
    monkeypatch.chdir(untidy.folder)
    assert main(["init", "a.csv", "--target", "heat"]) == 2


def test_training_ends_with_a_verdict(untidy):
    assert re.search(r"RMSE [\d.]+ on the test split; .* gives [\d.]+: the model", untidy.summary)


def test_the_forecast_continues_the_trading_days(untidy):
    forecast = pd.read_csv(untidy.folder / "out.csv", parse_dates=["date"])
    assert list(forecast.date) == list(pd.bdate_range(untidy.last_day, periods=6)[1:])


def test_a_name_in_the_forecast_cannot_become_a_formula(untidy):
    assert pd.read_csv(untidy.folder / "out.csv").columns[1] == f"'{HOSTILE}"


def test_the_report_draws_a_name_as_text(untidy):
    _, pictures = read_report(untidy.folder / "run")
    assert len(pictures) == 3
    assert "<script>$x$" in pictures[0]


def test_the_report_says_how_the_data_was_read(untidy):
    page, _ = read_report(untidy.folder / "run")
    assert str(untidy.last_day.date()) in page
    assert "decimal comma" in page


def test_fewer_rows_than_the_window_get_a_forecast_and_a_note(untidy, capsys):
    assert rnnjax.load(untidy.folder / "run").predict(untidy.frame[-20:]).notna().all(axis=None)
    assert "shorter than the window" in capsys.readouterr().err


def test_the_verdict_is_printed_once(untidy):
    assert (untidy.summary + untidy.log).count("on the test split") == 1


@pytest.mark.slow
def test_the_confusion_matrix_of_labelled_texts_agrees_with_the_accuracy():
    texts = [f"the {sentence} today" for sentence in sentences(200)]
    pd.DataFrame({"mood": ["<b>" if "cat" in text else "calm" for text in texts], "said": texts}).to_csv("a.csv")
    assert main(["init", "a.csv", "--target", "mood"]) == 0
    test = rnnjax.train("a.yaml", out="run", overrides=["train.steps=10"]).summary["test"]
    page, _ = read_report("run")
    section = page.partition("Confusion")[2].partition("<h2>")[0]
    matrix = np.array(re.findall(r'">(\d+)</td>', section), int).reshape(2, 2)
    assert matrix.sum() == test["count"]
    assert matrix.trace() / matrix.sum() == test["accuracy"]
    assert "&lt;b&gt;" in page


@pytest.mark.parametrize(
    "write, arguments, expected",
    [
        (lambda: "\n".join(sentences(500)), [], {"type": "text", "task": "language_model"}),
        (
            lambda: hourly().assign(state=np.resize(["on", "off"], 200)).to_csv(),
            ["--target", "state"],
            {"task": "classification"},
        ),
        (
            lambda: pd.concat(hourly(seed=n).assign(shop=f"s{n}") for n in range(3)).to_csv(index=False),
            ["--target", "load"],
            {"series": "shop"},
        ),
        (
            lambda: "".join(f"{n // 40} {n % 40} {np.sin(n):.4f} \n" for n in range(1000)),
            ["--target", "2", "--series", "0"],
            {"time": "1"},
        ),
        (
            lambda: pd.DataFrame({"a": sentences(99, most=9), "b": sentences(99, 1, most=9)}).to_csv(index=False),
            ["--target", "b"],
            {"type": "pairs"},
        ),
        (
            lambda: pd.DataFrame({"mood": np.resize(["up", "down"], 99), "said": sentences(99, most=9)}).to_csv(
                index=False
            ),
            ["--target", "mood"],
            {"type": "documents", "task": "classification"},
        ),
    ],
    ids=["text", "labels", "series", "no header", "pairs", "documents"],
)
def test_init_knows_the_kind_of_data(write, arguments, expected, tmp_path, capsys):
    (tmp_path / "a.txt").write_text(write())
    assert main(["init", "a.txt", *arguments, "--json"]) == 0
    written = json.loads(capsys.readouterr().out)["config"]
    assert expected.items() <= {**written["data"], "task": written["task"]["type"]}.items()
    assert rnnjax.Config.load("a.yaml").task.type == written["task"]["type"]


@pytest.mark.slow
def test_neither_the_order_of_rows_nor_the_test_rows_reach_the_weights():
    frame = hourly().assign(flat=1.0, wind=np.resize(["N", "S"], 200))
    changed = frame.copy()
    changed.loc[160:, ["load", "heat", "flat", "wind"]] = [-5.0, np.nan, 2.0, "storm"]
    runs = []
    for table in (frame, frame[::-1], changed):
        table.to_csv("a.csv", index=False)
        runs.append(rnnjax.train(config(data={"path": "a.csv", "targets": ["load"], "window": 6})))
    for run in runs[1:]:
        assert_same_params(run.params, runs[0].params)
