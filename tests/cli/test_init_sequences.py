import numpy as np
import pandas as pd
import pytest
import scipy.io
from helpers import config, sequences

import rnnjax
from rnnjax._src.cli.init.command import init

X, Y = sequences().values()
WALKS = 50 + np.random.default_rng(0).normal(size=(4, 30)).cumsum(1).round(1)


@pytest.fixture(autouse=True)
def in_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def guessed(file, *targets):
    options = {"output": "c.yaml", "overrides": [], "task": None, "series": None, "horizon": None}
    return init(file, targets=list(targets), **options)["config"]


def write_wide(folder):
    frame = pd.DataFrame(WALKS, index=pd.Index(list("abcd"), name="shop"), columns=range(1990, 2020))
    frame.to_csv(folder / "a.csv")
    return "a.csv"


def write_tsf(folder):
    head = "@attribute series_name string\n@attribute start date\n@frequency yearly\n@horizon 3\n@data\n"
    rows = [f"{name}:1990-01-01 00-00-00:{','.join(map(str, row))}\n" for name, row in zip("abcd", WALKS, strict=True)]
    (folder / "a.tsf").write_text(head + "".join(rows))
    return "a.tsf"


@pytest.mark.parametrize("write, series", [(write_wide, "shop"), (write_tsf, "series_name")])
def test_a_series_on_each_row_is_forecast(tmp_path, write, series):
    found = guessed(write(tmp_path))
    assert (found["task"]["type"], found["data"]["series"], found["data"]["targets"]) == ("forecast", series, ["value"])


@pytest.mark.slow
@pytest.mark.parametrize("write, keys", [(write_wide, {"wide": True}), (write_tsf, {})])
def test_each_row_is_continued_without_naming_a_column(tmp_path, write, keys):
    file = write(tmp_path)
    run = rnnjax.train(config(data={"path": file, "window": 4, **keys}, task={"horizon": 1}))
    time, series, _ = run.predict(file).values.T
    assert list(series) == list("abcd")
    assert {str(each)[:4] for each in time} == {"2020"}


def test_numbered_columns_beside_a_date_stay_columns():
    frame = pd.DataFrame(np.tile(WALKS.T, 4), index=pd.date_range("2020", periods=30, name="day")).add_prefix("s")
    frame.to_csv("a.csv")
    assert "wide" not in guessed("a.csv", "s3")["data"]


@pytest.mark.parametrize(
    "arrays, task, per_step",
    [
        ({"X": X, "Y": Y}, "regression", None),
        ({"X": X, "Y": np.arange(40.0) % 2 + 1}, "classification", None),
        ({"X": X, "Y": X[..., 0] > 5}, "classification", True),
        ({"traindata": X}, "regression", True),
    ],
)
def test_the_task_follows_from_y(arrays, task, per_step):
    scipy.io.savemat("a.mat", arrays)
    found = guessed("a.mat")["task"]
    assert (found["type"], found.get("per_step")) == (task, per_step)


@pytest.mark.parametrize("second, kind", [("t2", "ucr"), ("wind", "table")])
def test_arff_with_numbered_attributes_holds_sequences(tmp_path, second, kind):
    head = f"@relation r\n@attribute t1 real\n@attribute {second} real\n@attribute c {{a,b}}\n@data\n"
    (tmp_path / "a.arff").write_text(head + "".join(f"{x[0]},{x[1]},{'ab'[int(x[0] > 5)]}\n" for x in X[:, 0]))
    assert guessed("a.arff", "c")["data"]["type"] == kind


@pytest.mark.parametrize(
    "time_format, note, kind",
    [("%Y-%m-%d %H:%M:%S", "it is {}", "documents"), ("%d %b %Y %H:%M", "id{}", "table")],
    ids=["short sentences", "dates with spaces"],
)
def test_long_timestamps_do_not_decide_whether_a_table_holds_sentences(time_format, note, kind):
    times = pd.date_range("2020", periods=120, freq="h").strftime(time_format)
    frame = pd.DataFrame({"date": times, "note": map(note.format, range(120)), "label": ["good", "bad"] * 60})
    frame.to_parquet("a.parquet")
    assert guessed("a.parquet", "label")["data"]["type"] == kind


def test_a_numbered_target_that_is_absent_is_an_error_even_if_the_header_is_set_to_null():
    pd.DataFrame(WALKS.T, columns=list("abcd")).to_csv("a.csv", index=False)
    with pytest.raises(rnnjax.DataError, match="--target"):
        init("a.csv", targets=["7"], output=None, overrides=["data.header=null"], task=None, series=None, horizon=None)
