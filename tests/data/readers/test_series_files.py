import contextlib

import hypothesis
import numpy as np
import pandas as pd
import pytest
from hypothesis import strategies as st

from rnnjax import DataError
from rnnjax._src.data.readers.dialect import Dialect
from rnnjax._src.data.readers.table import Request, read_table
from rnnjax._src.data.readers.tsf import read_tsf
from rnnjax._src.data.readers.ucr import parse_ucr
from rnnjax._src.data.readers.wide import looks_wide, to_long
from rnnjax._src.data.schema import TargetLayout, TargetSpec
from rnnjax._src.data.ucr import UcrSpec

LABELS = TargetSpec(layout=TargetLayout.LABELS)
UCR = UcrSpec(type="ucr", split=[1.0])
STAMPED = "@timeStamps true\n@classLabel true a b\n@data\n"
TSF = "@attribute series_name string\n@attribute start_timestamp date\n@frequency {}\n@data\n"
VALUES = st.lists(st.integers(-99, 99), min_size=1, max_size=6)


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    folder = tmp_path_factory.mktemp("series")

    def write(name, text):
        (folder / name).write_text(text, encoding="utf-8")
        return folder / name

    return write


def texts_of(*pieces):
    return st.lists(st.sampled_from(pieces)).map("".join)


@hypothesis.given(
    st.lists(st.dictionaries(st.integers(0, 12), st.integers(-99, 99), min_size=1), min_size=1, max_size=3),
    st.sampled_from(["{}", "2020-01-01 {:02}:00:00", "2020-01-01T{:02}:30:00+01:00", "16000000000000000{:02}"]),
)
def test_time_stamps_order_the_steps_and_align_the_channels(channels, form):
    line = ":".join(",".join(f"({form.format(time)},{value})" for time, value in each.items()) for each in channels)
    data = parse_ucr(f"{STAMPED}{line}:b\n", "a.ts")
    np.testing.assert_array_equal(data.x[0], pd.DataFrame(channels).T.sort_index())
    assert data.y.tolist() == ["b"]


@hypothesis.settings(max_examples=200)
@hypothesis.given(texts_of("(1,2)", "(2020-01-01 00:00:00,?)", "(0001-01-01T00+23,inf)", ":a\n", *"(),:?-.1\n "))
def test_any_stamped_text_is_read_or_refused_with_a_data_error(text):
    with contextlib.suppress(DataError):
        data = parse_ucr(STAMPED + text, "a.ts")
        assert len(data.y) == len(data.x) == len(data.lengths)


@pytest.mark.parametrize("line", ["{}\t1\t2\n", "@classLabel true 01 1 2\n1,2:{}\n"])
def test_the_labels_01_and_1_stay_apart_also_in_a_file_that_has_only_one(written, line):
    schema = UCR.prepare(LABELS, written("a.ts", "".join(map(line.format, ["01", "1", "2", "?"])))).schema
    assert schema.classes == ["01", "1", "2"]
    assert UCR.labelled(schema, LABELS, written("b.ts", line.format("01"))).arrays["y"].item() == 0


@pytest.mark.parametrize("labels, classes", [("1 1.0 2 NaN", [1, 2]), ("01 02 02 ?", [1, 2]), ("a a b ?", ["a", "b"])])
def test_a_missing_label_in_a_file_is_left_out(written, labels, classes):
    dataset = UCR.prepare(LABELS, written("a.tsv", "".join(f"{label}\t1\t2\n" for label in labels.split())))
    assert (dataset.schema.classes, len(dataset.splits["train"])) == (classes, 3)


def test_arff_rows_are_sequences_or_a_table(written):
    head = "% about\n@relation r\n@attribute t1 numeric\n@attribute t2 real\n@attribute c {été,b}\n@data\n"
    path = written("a.arff", head + "1,2,été\n3,?,b\n?,6,?\n")
    data = UCR.read(path)
    np.testing.assert_array_equal(data.x[..., 0], [[1, 2], [3, np.nan], [np.nan, 6]])
    assert (data.y.tolist(), data.lengths.tolist()) == (["été", "b", ""], [2, 1, 2])
    assert read_table(path, Request()).labels("c", "data.targets").present.tolist() == [True, True, False]


@pytest.mark.parametrize(
    "name, text",
    [
        ("a.csv", "city,value\nŁódź,1\nŁódź,2\n"),
        ("a.jsonl", '{"city": "Łódź", "value": 1}\n'),
        ("a.arff", "@relation r\n@attribute city {Łódź,b}\n@attribute value real\n@data\nŁódź,1\n"),
        ("a.tsf", "@attribute city string\n@data\nŁódź:1,2\n"),
    ],
)
def test_every_format_of_text_is_read_in_the_given_encoding(tmp_path, name, text):
    (tmp_path / name).write_text(text, encoding="cp1250")
    table = read_table(tmp_path / name, Request(dialect=Dialect(encoding="cp1250")))
    assert table.frame["city"].iloc[0] == "Łódź"


def test_a_relational_attribute_holds_the_channels(written):
    steps = "".join(f"@attribute t{step} numeric\n" for step in range(3))
    head = f"@relation r\n@attribute x relational\n{steps}@end x\n@attribute c {{1,2}}\n@data\n"
    data = UCR.read(written("a.arff", head + "'1,2,3\\n4,5,6',2\n'7,8,?\\n9,0,?',1\n"))
    assert data.x[0].tolist() == [[1, 4], [2, 5], [3, 6]]
    assert (data.y.tolist(), data.lengths.tolist()) == ([2, 1], [3, 2])


@hypothesis.given(
    st.lists(VALUES, min_size=1, max_size=3),
    st.sampled_from(
        [
            ("yearly", "YS", "1750-01-01"),
            ("quarterly", "QE", "1999-06-30"),
            ("monthly", "MS", "2000-11-01"),
            ("weekly", "7D", "2020-02-20"),
            ("half_hourly", "30min", "2020-02-28 23:00:01"),
            ("4_seconds", "4s", "2020-02-28 23:59:50"),
        ]
    ),
)
def test_a_tsf_file_has_a_dated_row_for_each_step(written, series, calendar):
    frequency, offset, start = calendar
    stamp = pd.Timestamp(start).strftime("%Y-%m-%d %H-%M-%S")
    lines = [f"0{number}:{stamp}:?,{','.join(map(str, values))}\n" for number, values in enumerate(series)]
    frame = read_tsf(written("a.tsf", TSF.format(frequency) + "".join(lines)))
    for number, values in enumerate(series):
        rows = frame[frame["series_name"] == f"0{number}"]
        np.testing.assert_array_equal(rows["value"], [np.nan, *values])
        assert list(rows["time"]) == list(pd.date_range(start, periods=len(rows), freq=offset))


@hypothesis.settings(max_examples=200)
@hypothesis.given(
    st.sampled_from(["", TSF.format("monthly"), TSF.format("9999_hours"), TSF.format("")]),
    texts_of("a:2020-01-31 00-00-00:1,2\n", "a::1\n", "@attribute ", "time ", "date\n", "numeric\n", *"9:,?-\n @"),
)
def test_any_tsf_text_is_read_or_refused_with_a_data_error(written, head, text):
    with contextlib.suppress(DataError):
        assert {"series_name", "time", "value"} <= set(read_tsf(written("a.tsf", head + text)))


@hypothesis.given(st.lists(VALUES, min_size=2, max_size=4), st.sampled_from(["V{}", "d_{}", "{}", "{}-01-31"]))
def test_a_series_on_each_row_becomes_a_row_for_each_step(series, form):
    frame = pd.DataFrame(map(pd.Series, series)).rename(columns=lambda step: form.format(2000 + step))
    frame.insert(0, "shop", [f"s{number}" for number in range(len(series))])
    long = to_long(read_table(frame, Request()), ["series"]).frame
    assert long.groupby("series")["value"].agg(list).tolist() == series
    first_times = long.groupby("series")["time"].first()
    assert set(first_times) == {"2000-01-31" if "-" in form else 2000}


def test_series_on_rows_are_told_from_sensors_in_columns():
    walks = pd.DataFrame(np.random.default_rng(0).normal(size=(40, 40)).cumsum(1)).add_prefix("x")
    assert looks_wide(read_table(walks, Request()))
    assert not looks_wide(read_table(walks.T.reset_index(drop=True), Request()))
