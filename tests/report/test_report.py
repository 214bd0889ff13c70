"""Every task draws its report.html, under each of the options that change what it holds."""

import base64
import html
import re
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest
from helpers import config, hourly, sentences, sequences

import rnnjax
from rnnjax._src.api import reporting

DRAWS_REPORTS = True

ARRAYS = sequences()
X = ARRAYS["x"]
PANEL = pd.concat([hourly(90, seed).assign(shop=f"s{seed}") for seed in range(2)], ignore_index=True)
PAIRS = [(text, text.upper()) for text in sentences(40, most=3)]
LABELS = np.array(["low", "high"])[(X[..., 0] > 5).astype(int)]
LOSS_CHART = "training and validation loss"
PREDICTIONS = "Predictions against the truth"
STEPS_AHEAD = "Error by steps ahead"


class Report:
    """The report of a short run."""

    def __init__(self, folder, data, /, **sections):
        self.run = rnnjax.train(config(**sections), data=data, out=folder)
        self.page = (folder / "report.html").read_text(encoding="utf-8")
        self.headings = re.findall("<h2>(.*?)</h2>", self.page)
        self.charts = {}  # the texts in each, by its description
        for description, source in re.findall(r'<img alt="(.*?)" src="data:image/svg\+xml;base64,(.*?)">', self.page):
            texts = ElementTree.fromstring(base64.b64decode(source)).itertext()
            self.charts[description] = [text.strip() for text in texts]

    def section(self, heading):
        return self.page.partition(f"<h2>{heading}</h2>")[2].partition("<h2>")[0]


@pytest.fixture(scope="module")
def forecast(tmp_path_factory):
    """A forecast of two targets, with quantiles."""
    data = {"targets": ["load", "heat"], "window": 24}
    return Report(tmp_path_factory.mktemp("forecast"), hourly(), data=data, task={"horizon": 3, "quantiles": [0.2]})


def test_a_report_starts_with_the_verdict(forecast):
    assert f"</h1>\n<p><strong>{html.escape(forecast.run.summary['verdict'])}</strong>" in forecast.page


def test_a_forecast_has_a_chart_for_each_target_and_one_by_steps_ahead(forecast):
    assert forecast.headings == [PREDICTIONS, STEPS_AHEAD, "Model", "Loss", "Data", "Time and memory"]
    assert list(forecast.charts) == ["predictions of load", "predictions of heat", "error by steps ahead", LOSS_CHART]


def test_predictions_are_drawn_beside_the_baseline_of_the_verdict(forecast):
    baseline = re.search("; (.*) gives", forecast.run.summary["verdict"])[1]
    assert {"truth", "model", baseline} <= set(forecast.charts["predictions of load"])


def test_the_error_by_steps_ahead_shows_every_baseline(forecast):
    baselines = {"repeating the last value", "repeating the last season", "the training mean"}
    assert {"model", "RMSE of z-scores", *baselines} <= set(forecast.charts["error by steps ahead"])


def test_the_caption_says_which_forecasts_are_drawn(forecast):
    caption = r"The end of the test split, with forecasts of 3 steps laid end to end\."
    assert re.search(caption, forecast.section(PREDICTIONS))


def test_the_report_names_the_models_inputs_and_layers(forecast):
    section = forecast.section("Model")
    assert "the next 3 steps of load, heat from the latest 24 rows of load, heat" in section
    assert "<td>encoder</td><td>lstm</td><td>size: 5</td><td>160</td>" in section


@pytest.mark.slow
def test_the_best_median_and_worst_series_are_drawn_apart_on_dates_in_their_own_units(tmp_path):
    frame = pd.concat(
        hourly(90, seed).assign(shop=f"s{seed}", load=lambda f, n=seed: f.load * 10**n) for seed in range(5)
    )
    data = {"targets": "load", "series": "shop", "window": 8, "scale_by": "series"}
    report = Report(tmp_path, frame, data=data, task={"horizon": 2})
    ranked = sorted(report.run.summary["series"], key=lambda name: report.run.summary["series"][name]["mase"])
    for (description, texts), name, place in zip(
        report.charts.items(), ranked[::2], ("best", "median", "worst"), strict=False
    ):
        assert description.startswith(f"predictions of load, {name}: the {place} series")
        assert {"80% interval", "past the end", "date"} <= set(texts)
        assert f"{500 * 10 ** int(name[1]):,}".replace(",", "") in [text.replace(",", "") for text in texts]
        assert any("2021-Mar" in text for text in texts)


def test_the_card_of_a_run_names_its_baselines_and_its_weights(forecast):
    card = forecast.run._repr_html_()
    assert "<th>repeating the last value</th>" in card
    assert "<td>encoder/layer0</td>" in card


@pytest.mark.slow
@pytest.mark.parametrize(
    "data, sections, headings, caption",
    [
        (ARRAYS, {}, [PREDICTIONS], "The start of the test split."),
        (ARRAYS, {"data": {"split": [0.8, 0.2]}}, [PREDICTIONS], "The start of the validation split."),
        (ARRAYS, {"data": {"split": [0.8, 0, 0.2]}}, [PREDICTIONS], "The start of the test split."),
        (ARRAYS, {"data": {"split": [1.0]}}, [], "Nothing was held out"),
        (
            {"x": X, "y": X[..., :2], "lengths": np.resize([6, 3], 40)},
            {"task": {"per_step": True, "warmup": 1, "loss": "quantile"}},
            [PREDICTIONS],
            "MSE on z-scores",
        ),
        (hourly(), {"data": {"targets": "load", "window": 4}}, [PREDICTIONS], "The end of the test split."),
        (
            PANEL,
            {"data": {"targets": "load", "series": "shop", "window": 8, "carry": True}, "task": {"horizon": 2}},
            [PREDICTIONS, STEPS_AHEAD],
            "forecasts of 2 steps",
        ),
        (
            PANEL,
            {"data": {"targets": "load", "series": "shop", "window": 4, "scale_by": "series"}, "task": {"horizon": 2}},
            [PREDICTIONS, STEPS_AHEAD],
            "ranked by their MASE.",
        ),
    ],
    ids=["regression", "no test", "no validation", "nothing held out", "per step", "one step", "carry", "scales"],
)
def test_a_run_on_numbers_draws_its_predictions(data, sections, headings, caption, tmp_path):
    report = Report(tmp_path, data, **sections)
    assert report.headings == [*headings, "Model", "Loss", "Data", "Time and memory"]
    assert caption in html.unescape(report.page)
    assert LOSS_CHART in report.charts


@pytest.mark.slow
@pytest.mark.parametrize(
    "y, task, targets",
    [(LABELS[:, -1], {"class_weights": "balanced"}, 8), (LABELS, {"per_step": True, "warmup": 2}, 8 * 4)],
    ids=["weighted", "per step"],
)
def test_the_confusion_matrix_agrees_with_the_accuracy(y, task, targets, tmp_path):
    report = Report(tmp_path, {"x": X, "y": y}, task={"type": "classification", **task})
    matrix = np.array(re.findall(r'">(\d+)</td>', report.section("Confusion matrix")), int).reshape(2, 2)
    assert matrix.sum() == targets
    assert matrix.trace() / targets == report.run.summary["test"]["accuracy"]


@pytest.mark.slow
def test_a_report_on_part_of_the_examples_says_so(tmp_path, monkeypatch):
    monkeypatch.setattr(reporting, "COMPARED_VALUES", 5)
    assert "This covers the first 5 of 8 examples." in Report(tmp_path, ARRAYS).section(PREDICTIONS)


@pytest.mark.slow
def test_a_language_model_shows_what_it_writes(tmp_path):
    report = Report(tmp_path, sentences(40), data={"type": "text", "window": 8})
    samples = re.findall("(?s)<pre>(.*?)</pre>", report.section("Text samples"))
    assert samples == [report.run.generate(length=300, temperature=0.8, seed=seed) for seed in range(3)]


@pytest.mark.slow
def test_seq2seq_shows_what_it_writes_beside_the_right_text(tmp_path):
    report = Report(tmp_path, {"train": PAIRS, "test": PAIRS[:10]}, task={"type": "seq2seq"})
    rows = re.findall("<tr><td>(.*?)</td><td>(.*?)</td></tr>", report.section("Text samples"))
    sources, targets = zip(*PAIRS[:8], strict=True)
    assert rows == list(zip(report.run.predict(list(sources)), targets, strict=True))


def test_no_duration_near_a_change_of_unit_has_an_exponent():
    assert not [seconds for seconds in range(9000, 11000) if "e" in reporting._duration(seconds / 100)]
