"""A table saved another way gives the arrays of the clean one, or a message that names the cause."""

import contextlib
import functools
import gzip
import io
import zipfile

import hypothesis
import numpy as np
import pandas as pd
import pytest
from helpers import hourly
from hypothesis import strategies as st

from rnnjax import Config, ConfigError, DataError
from rnnjax._src.base import text_files
from rnnjax._src.data.readers import dates, delimited, grid
from rnnjax._src.data.readers.running_text import pieces_of
from rnnjax._src.data.readers.table import Request, read_table
from rnnjax._src.data.schema import TargetLayout, TargetSpec
from rnnjax._src.data.table import cached, preparation, reading
from rnnjax._src.data.table.spec import TableSpec
from rnnjax._src.data.table.time_parsing import read_times
from rnnjax._src.data.ucr import UcrSpec

CLEAN = hourly(120).assign(
    date=pd.date_range("2021-03-10", periods=120, freq="h"),
    load=lambda f: (3 * f.load).round(2),
    wind=np.resize(["N", "Süd", "NW"], 120),
)
TEXT = CLEAN.to_csv(index=False)
HEAD, BODY = TEXT.split("\n", 1)


def prepare(source, **keys):
    spec = TableSpec(**{"type": "table", "targets": ["load"], "window": 4, **keys})
    return spec.prepare(TargetSpec(layout=TargetLayout.FUTURE, horizon=2), source)


def csv(frame=CLEAN, **options):
    return frame.to_csv(index=False, **options)


def dated(pattern):
    return csv(CLEAN.assign(date=CLEAN.date.dt.strftime(pattern)))


def numbers(write, **options):
    return csv(CLEAN.assign(load=CLEAN.load.map(write), heat=CLEAN.heat.map(write)), **options)


def binary(write):
    write(stream := io.BytesIO())
    return stream.getvalue()


def zipped(stream):
    with zipfile.ZipFile(stream, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("a.csv", TEXT)


GERMAN = str.maketrans(",.", ".,")
FIELDS = {name: getattr(CLEAN.date.dt, name.lower()) for name in ("Year", "Month", "Day", "Hour")}
WAYS = {
    "tabs": lambda: csv(sep="\t"),
    "semicolons and decimal commas": lambda: csv(sep=";", decimal=","),
    "quoted decimal commas": lambda: csv(decimal=","),
    "runs of spaces": lambda: "".join(f"  {line.replace(',', '   ')} \n" for line in TEXT.splitlines()),
    "spaces after commas": lambda: csv(quoting=1).replace(",", ", "),
    "thousands": lambda: numbers("{:,}".format),
    "German thousands": lambda: numbers(lambda n: f"{n:,} €".translate(GERMAN), sep=";"),
    "accounting": lambda: numbers(lambda n: f"(${-n:,})" if n < 0 else f"${n:,}"),
    "percent and a real minus": lambda: numbers(lambda n: f"{n}%".replace("-", "\u2212")),
    **{name: lambda name=name: TEXT.encode(name) for name in ("utf-8-sig", "utf-16", "utf-16-be", "cp1252")},
    "CR": lambda: TEXT.replace("\n", "\r"),
    "CRLF, none at the end": lambda: TEXT.strip().replace("\n", "\r\n"),
    "gzip": lambda: gzip.compress(TEXT.encode("utf-16")),
    "zip": lambda: binary(zipped),
    "xlsx": lambda: binary(lambda stream: CLEAN.to_excel(stream, index=False, startrow=2, startcol=1)),
    "JSON Lines": lambda: CLEAN.to_json(orient="records", lines=True, date_format="iso"),
    "titles": lambda: f"sep=,\nLoad report, March\nExported,2021-04-01\n\n{TEXT}",
    "padded titles": lambda: f"Load report,,,\nRows,120,,\n,,,\n{TEXT}",
    "a row of units": lambda: f"{HEAD}\n,MW,°C,\n{BODY}",
    "a row of groups": lambda: f",measured,,weather\n{TEXT}",
    "three header rows": lambda: f"Price,load,heat,wind\nTicker,A,A,A\ndate,,,\n{BODY}",
    "empty rows and columns": lambda: "".join(f",{line},,\n\n,,,,,,\n" for line in TEXT.splitlines()),
    "footers": lambda: f"{TEXT}Total,5,6,\n\nSource: our meters, mostly\n",
    "an export stamp": lambda: f"{TEXT}2021-04-01\n",
    "comments, and the header as one": lambda: "# a remark, of some length\n" * 12 + f"# {TEXT}",
    "units": lambda: numbers("{} kWh".format),
    "a named zone": lambda: dated("%Y-%m-%d %H:%M GMT"),
    "hours like 0100": lambda: csv(CLEAN.assign(date=CLEAN.date.dt.date, hour=CLEAN.date.dt.strftime("%H%M"))),
    "a long id first": lambda: csv(CLEAN.assign(id=range(10**8, 10**8 + 120)).set_index("id").reset_index()),
    "a header again": lambda: f"{csv(CLEAN[:50])}{csv(CLEAN[50:])}",
    "other names": lambda: f" date , LOAD ,heat,wind\n{BODY}",
    "shuffled, with an index": lambda: CLEAN.sample(frac=1, random_state=0).reset_index(drop=True).to_csv(),
    "useless columns": lambda: csv(CLEAN.assign(no=range(1, 121), unit="MW", k=0.1, remark=["x", "y", *[None] * 118])),
    "a row twice": lambda: csv(pd.concat([CLEAN, CLEAN[3:4]])),
    **{
        pattern: lambda pattern=pattern: dated(pattern)
        for pattern in ("%d/%m/%Y %H:%M", "%m/%d/%y %I:%M %p", "%d.%m.%Y %H.%M.%S", "%a, %d %B %Y %H:%M", "%Y%m%d%H%M")
    },
    "mixed offsets": lambda: csv(CLEAN.assign(date=CLEAN.date.dt.tz_localize("UTC").dt.tz_convert("America/New_York"))),
    "epoch": lambda: csv(CLEAN.assign(date=CLEAN.date.dt.as_unit("ms").astype("int64"))),
    "date and clock": lambda: csv(CLEAN.assign(date=CLEAN.date.dt.strftime("%d/%m/%Y"), at=CLEAN.date.dt.time)),
    "four columns": lambda: csv(CLEAN.drop(columns="date").assign(**FIELDS)),
}


def saved(content, path):
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


@functools.cache
def clean_dataset():
    return prepare(CLEAN)


def assert_as_clean(found):
    expected = clean_dataset()
    for key in ("inputs", "input_scaler", "categories", "frequency"):
        assert getattr(found.schema, key) == getattr(expected.schema, key)
    np.testing.assert_equal(found.splits["test"].arrays, expected.splits["test"].arrays)
    np.testing.assert_equal(found.splits["test"].starts, expected.splits["test"].starts)
    assert found.fingerprint == expected.fingerprint


@pytest.mark.parametrize("way", WAYS)
def test_each_way_of_saving_gives_the_same_arrays(way, tmp_path):
    assert_as_clean(prepare(saved(WAYS[way](), tmp_path / "table")))


# These reach the code that only a file of several blocks does: typed columns, reading again, a footer in the last.
QUICK_IN_BLOCKS = ("semicolons and decimal commas", "runs of spaces", "titles", "footers", "a header again", "gzip")


@pytest.mark.parametrize(
    "way", [way if way in QUICK_IN_BLOCKS else pytest.param(way, marks=pytest.mark.slow) for way in WAYS]
)
def test_each_way_of_saving_gives_the_same_arrays_in_blocks(way, tmp_path, monkeypatch):
    monkeypatch.setattr(text_files, "_CHUNK_BYTES", 512)
    monkeypatch.setattr(delimited, "BLOCK", 700)
    monkeypatch.setattr(delimited, "_TAIL_LINES", 40)
    assert_as_clean(prepare(saved(WAYS[way](), tmp_path / "table")))


def test_a_pattern_joins_files(tmp_path):
    saved(csv(CLEAN[:70]), tmp_path / "b.csv")
    saved(csv(CLEAN[70:].iloc[:, ::-1], sep=";"), tmp_path / "a.csv")
    assert_as_clean(prepare(tmp_path / "*.csv", inputs=["load", "heat", "wind"]))


def test_new_data_needs_no_header(tmp_path):
    spec = TableSpec(type="table", targets=["load"])
    panel = reading.read_new_data(spec, clean_dataset().schema, saved(BODY, tmp_path / "bare.txt"))
    assert panel.table.frame["heat"].tolist() == CLEAN.heat.tolist()


def test_a_large_table_is_prepared_once(tmp_path, monkeypatch):
    monkeypatch.setattr(cached, "CACHED_ABOVE_BYTES", 0)
    path = saved(TEXT, tmp_path / "a.csv")
    prepare(path)
    with monkeypatch.context() as patch:
        patch.setattr(preparation, "prepare", pytest.fail)
        again = prepare(path)
    assert_as_clean(again)
    assert prepare(saved(TEXT.replace("N\n", "E\n"), path)).fingerprint != again.fingerprint


@pytest.mark.parametrize(
    "content, words, keys",
    [
        (numbers(lambda n: f"{abs(n) % 9 + 1:.3f}".translate(GERMAN), sep=";"), ":2: .*data.decimal", {"decimal": ","}),
        (csv(pd.concat([CLEAN, CLEAN[3:4].assign(load=7)])), ":122: .*:5, .*data.duplicates", {"duplicates": "first"}),
        (TEXT.replace("Süd", "Москва").encode("cp1251"), ":3: .*data.encoding", {"encoding": "cp1251"}),
        (f"Report\n\n{HEAD}\n{BODY.replace(str(CLEAN.load[0]), 'n.v.')}", ":4: .*data.missing", {"missing": "n.v."}),
        (numbers(lambda n: f"{abs(n) % 9 + 1:.3f}", sep=";"), ":2: .*data.decimal", {"decimal": "."}),
        (
            csv(CLEAN.assign(date=pd.date_range("2021-01-01", periods=120).strftime("%d-%b"))),
            ":2: .*time_format",
            {"time_format": "%d-%b"},
        ),
    ],
    ids=["decimal", "duplicates", "encoding", "missing", "thousands", "no year"],
)
def test_what_is_ambiguous_names_its_line_and_the_key_that_settles_it(content, words, keys, tmp_path):
    with pytest.raises(DataError, match=words):
        prepare(saved(content, tmp_path / "a.csv"))
    assert len(prepare(tmp_path / "a.csv", **keys).splits["test"].arrays["values"]) == 120


@pytest.mark.parametrize(
    "pattern",
    ["%d/%m/%Y", "%m/%d/%Y", "%y-%m-%d", "%b-%y", "%Y-%m", "%m/%Y", "%B %Y", "%YM%m", "%d%m%Y", "%y%m%d", "%Y.%m"],
)
def test_months_are_known_by_their_even_spacing(pattern):
    months = pd.date_range("2011-01-01", periods=40, freq="MS")
    times, _ = read_times(read_table(pd.DataFrame({"date": months.strftime(pattern)}), Request()), ["date"], None)
    assert list(times) == list(months)


@pytest.mark.parametrize("name, frequency", [("quarter", "QS"), ("week", "W-MON"), ("doy", "D")])
def test_a_year_goes_with_any_period(name, frequency):
    times = pd.date_range("2018-12-31" if name == "week" else "2019-10-01", periods=120, freq=frequency)
    year, week = times.isocalendar().year.to_numpy(), times.isocalendar().week.to_numpy()
    part = {"quarter": times.quarter, "week": week, "doy": times.day_of_year}[name]
    frame = CLEAN.drop(columns="date").assign(year=year if name == "week" else times.year, **{name: part})
    assert prepare(frame[::-1], split=[1.0]).spans["train"] == [str(time.date()) for time in times[[0, -1]]]


@pytest.mark.parametrize(
    "text, expected",
    [
        ("# a remark, of some length\n" * 200 + "v,w\n" + "1,2\n" * 500, [1] * 500),
        ("# v w\n1 2\n3 4\n5 6\n", [1, 3, 5]),
        ("v,w\n1,2\n3,4\n5,6\n7,8\n\n16,20\n", [1, 3, 5, 7]),
        ("name,v\na,1\nb,2\nc,3\nd,4\nMean,2.5\nStd,1\n", [1, 2, 3, 4]),
        ("size,v\nmax,1\nmax,2\nmin,3\nmax,4\nmax,\n", [1, 2, 3, 4, np.nan]),
        ('v\nNA\n1\n""\n3\n4\n', [np.nan, 1, np.nan, 3, 4]),
    ],
)
def test_rows_without_dates_are_told_from_totals(text, expected, tmp_path):
    np.testing.assert_equal(read_table(saved(text, tmp_path / "a"), Request(["v"])).numbers("v", ""), expected)


def test_windows_span_a_short_gap_but_not_a_long_one(capsys):
    frame = hourly().drop(index=[20, *range(100, 130)])
    starts = prepare(frame, split=[1.0]).splits["train"].starts
    assert starts.tolist() == [*range(94), *range(99, 164)]
    assert "the longest of 2 gaps" in capsys.readouterr().err


def test_windows_span_a_gap_that_recurs_every_night():
    days = hourly(600)[lambda f: f.date.dt.hour.between(9, 15)]
    assert len(prepare(days, split=[1.0], window=10).splits["train"]) == len(days) - 11


def test_an_ordinary_extreme_is_not_taken_for_a_marker(capsys):
    prepare(CLEAN.assign(heat=CLEAN.heat.clip(upper=-3)))
    assert "looks like" not in capsys.readouterr().err


def test_a_suspected_marker_is_pointed_out(capsys):
    prepare(CLEAN.assign(load=CLEAN.load.mask(CLEAN.index % 9 == 0, -200)))
    assert "data.missing: [-200]" in capsys.readouterr().err


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "cp1252"])
@pytest.mark.parametrize("end", ["\r\n", "\r"])
def test_configs_corpora_and_ts_files_take_the_same_encodings_and_line_ends(encoding, end, tmp_path):
    def file(text):
        return saved(text.replace("\n", end).encode(encoding), tmp_path / "file")

    assert Config.load(file("data:\n  targets: [Größe]\n")).data.targets == ["Größe"]
    assert list(text_files.lines_of(file("un café\ndeux\n"))) == ["un café", "deux"]
    assert list(pieces_of(file("un café\ndeux"), None, False)) == [("un café\ndeux", True)]
    assert UcrSpec(type="ucr").read(file("@classLabel true é b\n@data\n1,2:é\n3,4:b\n")).y.tolist() == ["é", "b"]


def test_what_is_past_a_limit_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(text_files, "EXPANSION_FREE_BYTES", 10_000)
    monkeypatch.setattr(text_files, "MAX_LINE", 10_000)
    monkeypatch.setattr(delimited, "BLOCK", 10_000)
    monkeypatch.setattr(grid, "MAX_COLUMNS", 50)
    for content, words in {
        gzip.compress(b"1\n" * 10**6): "expands",
        "7" * 30_000: "a line is longer",
        ("1," * 60 + "\n") * 3: "50 columns",
    }.items():
        with pytest.raises(DataError, match=words):
            prepare(saved(content, tmp_path / "a"))
    for content, words in {"# x\n" * 10**5: "longer than", "a: " + "[" * 10**4: "nested"}.items():
        with pytest.raises(ConfigError, match=words):
            Config.load(saved(content, tmp_path / "a"))


SCRAPS = st.sampled_from(
    [*',;\t "\n\r.-:/#%$(e\0é', "", "\n\n", "2021", "12", "1,5", "Total", "Q1", "load", "24:00", "+99"]
)


@pytest.mark.slow
@hypothesis.settings(max_examples=60)
@hypothesis.given(
    st.lists(st.tuples(st.integers(0, 400), st.integers(0, 30), SCRAPS), max_size=6), st.integers(0, 1200)
)
def test_a_mangled_file_is_read_or_refused_in_our_own_words(tmp_path_factory, edits, length):
    text = TEXT[:length]
    for start, dropped, scrap in edits:
        text = text[:start] + scrap + text[start + dropped :]
    with contextlib.suppress(DataError):
        dataset = prepare(saved(text, tmp_path_factory.getbasetemp() / "mangled.csv"), split=[1.0])
        assert np.isfinite(dataset.splits["train"].arrays["values"]).all()


@pytest.mark.slow
@hypothesis.given(st.lists(st.from_regex(dates._PARTS, fullmatch=True), min_size=1, max_size=3))
def test_whatever_looks_like_a_date_is_read_or_refused(cells):
    with contextlib.suppress(DataError):
        times, _ = read_times(read_table(pd.DataFrame({"t": cells}), Request()), ["t"], None)
        assert len(times) == len(cells)
        assert times.notna().all()


@hypothesis.given(
    st.lists(st.integers(-(10**10), 10**10), min_size=1, max_size=5), st.sampled_from([",.", ".,", " ,", "'."])
)
def test_numbers_are_read_back_in_every_style(cents, marks):
    cells = [f"{amount / 100:,.2f}".translate(str.maketrans(",.", marks)) for amount in cents]
    assert read_table(pd.DataFrame({"n": cells}), Request()).numbers("n", "").tolist() == [
        amount / 100 for amount in cents
    ]


@pytest.mark.parametrize("delimiter", [",", ";", "|", "\t"])
@pytest.mark.parametrize("cell", ["{:02} Jan 2020 00:00", "{} Main 5 east", "1 2 {} 4 x"])
def test_numbers_between_spaces_in_a_cell_do_not_make_the_space_a_delimiter(cell, delimiter, tmp_path):
    rows = [["where", "note", "label"], *([cell.format(day), f"id{day}", "good"] for day in range(1, 29))]
    (tmp_path / "a.csv").write_text("\n".join(map(delimiter.join, rows)))
    assert list(read_table(tmp_path / "a.csv", Request()).frame.columns) == rows[0]
