"""One reader serves tables and texts, whatever their format and size, and refuses the rest in its own words."""

import contextlib
import csv
import datetime
import functools
import io
import json
import lzma
import pickle
import sqlite3
import tracemalloc

import h5py
import hypothesis
import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import strategies as st
from PIL import Image

from rnnjax import DataError
from rnnjax._src.base import text_files
from rnnjax._src.base.log import held_notes
from rnnjax._src.config.defaults import data_type
from rnnjax._src.data.readers import delimited, grid
from rnnjax._src.data.readers.dialect import Dialect
from rnnjax._src.data.readers.files import files_of
from rnnjax._src.data.readers.table import Request, read_table
from rnnjax._src.data.schema import TargetLayout, TargetSpec, TextColumns
from rnnjax._src.data.text import records
from rnnjax._src.data.text.corpus import CorpusSpec
from rnnjax._src.data.text.documents import DocumentsSpec
from rnnjax._src.data.text.pairs import PairsSpec

COLUMNS = {"text": ["a café", "so, so", "fine"], "label": ["x", "y", "x"], "v": [1.5, 2.0, -3.25]}
FRAME = pd.DataFrame(COLUMNS)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("[files]")

    def save(content, name="a.csv"):
        (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return folder / name

    return save


def table_of(source, **dialect):
    return read_table(source, Request(wanted=["v"], dialect=Dialect(**dialect))).frame


def texts_of(source, roles=records.DOCUMENTS, labelled=True):
    blocks = records.Records(source, roles, TextColumns(), labelled).blocks()
    return [row for block in blocks for row in zip(*block, strict=True)]


def outcome(read, path):
    """Returns what is read and the notes about it, or the error."""
    with held_notes() as notes:
        try:
            return read(path), sorted(notes)
        except DataError as error:
            return str(error)


@contextlib.contextmanager
def blocks_of(size):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(text_files, "_CHUNK_BYTES", min(size, 2**16))
        patch.setattr(delimited, "BLOCK", size)
        patch.setattr(delimited, "_TAIL_LINES", 3)
        yield


def written(write):
    write(stream := io.BytesIO())
    return stream.getvalue()


ODD_CELLS = ["", "NA", "1.250", "1,5", "2.5", "07", "x", '"', '"a', 'b"', '"c\nd"', ' "e"', "#", "# f", "\n", "Total"]


@st.composite
def odd_files(draw):
    """Draws a regular table with a few odd cells, some of them past the rows from which its layout is found."""
    delimiter = draw(st.sampled_from(",;\t "))
    cells = draw(st.lists(st.sampled_from(["7", "0.5", "1.125", "a", '"q"', "2021-03-04"]), min_size=2, max_size=3))
    rows = [["v", "text", "label"][: len(cells)], *(list(cells) for _ in range(330))]
    places = st.tuples(st.integers(1, 330) | st.integers(301, 330), st.integers(0, len(cells) - 1))
    for (row, column), cell in draw(st.lists(st.tuples(places, st.sampled_from(ODD_CELLS)), max_size=5)):
        rows[row][column] = cell
    return "".join(delimiter.join(row) + "\n" for row in rows)


def exact_table(path):
    frame = table_of(path)
    return frame.to_csv(), list(map(str, frame.dtypes))


@pytest.mark.parametrize("read", [exact_table, texts_of])
@hypothesis.settings(max_examples=8)
@hypothesis.given(text=odd_files(), size=st.sampled_from([64, 200]))
def test_nothing_depends_on_where_blocks_end(saved, read, text, size):
    with blocks_of(size):
        in_small_blocks = outcome(read, saved(text))
    with blocks_of(2**23):
        assert in_small_blocks == outcome(read, saved(text))


@pytest.mark.slow
@hypothesis.given(text=odd_files())
def test_columns_parsed_by_pyarrow_equal_those_read_as_text(saved, text):
    def cells(path):
        return table_of(path).to_csv()

    parsed = outcome(cells, saved(text))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(delimited.Delimited, "_plan_types", lambda *_: None)
        assert parsed == outcome(cells, saved(text))


@pytest.mark.parametrize("plain_rows", [0, 5000])
def test_a_point_that_may_mean_thousands_is_refused_however_far_down(saved, plain_rows):
    path = saved("v;w\n" + "987;1\n" * plain_rows + "1.395;2\n999;3\n")
    with blocks_of(1024):
        with pytest.raises(DataError, match=f":{plain_rows + 2}: .*data.decimal"):
            table_of(path)
        assert table_of(path, decimal=",")["v"].iloc[-2] == 1395


def test_a_long_column_keeps_its_values_where_whole_numbers_give_way_to_fractions(saved):
    values = [*range(150_000), 0.5]
    with blocks_of(2**17):
        assert table_of(saved("v\n" + "\n".join(map(str, values))))["v"].tolist() == values


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
def test_the_encoding_is_found_however_late_the_first_accent_comes(saved, encoding):
    path = saved(("v,w\n" + "1,abc\n" * 30_000 + "2,Süd\n").encode(encoding))
    assert table_of(path)["w"].iloc[-1] == "Süd"


@hypothesis.given(st.text("aé€漢😀 ,1\n", min_size=1), st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-32"]))
def test_unicode_comes_back_wherever_a_chunk_ends(saved, text, encoding):
    with blocks_of(512):
        assert text_files.read_text(saved((text * 400).encode(encoding)), DataError) == text * 400


@pytest.mark.parametrize(
    "spec, layout",
    [(CorpusSpec, TargetLayout.NEXT_TOKEN), (DocumentsSpec, TargetLayout.LABELS), (PairsSpec, TargetLayout.TEXT)],
)
def test_every_type_of_text_takes_an_encoding(saved, spec, layout):
    path = saved("Ж Ж\tx\nЖ\ty\n".encode("cp1251") * 4)
    kind = {CorpusSpec: "text", DocumentsSpec: "documents", PairsSpec: "pairs"}[spec]
    dataset = spec(type=kind, tokenizer="char", encoding="cp1251", split=[1.0]).prepare(TargetSpec(layout=layout), path)
    assert "Ж" in dataset.schema.vocabulary.tokens


def arrow_stream(stream):
    table = pa.table(COLUMNS)
    with pa.ipc.new_stream(stream, table.schema) as writer:
        writer.write_table(table)


FORMATS = {
    "a.feather": lambda: written(FRAME.to_feather),
    "a.arrows": lambda: written(arrow_stream),
    "parquet": lambda: written(FRAME.to_parquet),
    "a.xlsx": lambda: written(lambda stream: FRAME.to_excel(stream, index=False)),
    "a.json": lambda: FRAME.to_json(orient="records", indent=2),
    "a.jsonl.xz": lambda: lzma.compress(FRAME.to_json(orient="records", lines=True).encode()),
    "a.csv.zst": lambda: pa.compress(FRAME.to_csv(index=False).encode(), "zstd", asbytes=True),
    "not really.gz": lambda: FRAME.to_csv(index=False),
}


@pytest.mark.parametrize("name", FORMATS)
def test_tables_and_texts_take_the_same_formats(saved, name):
    path = saved(FORMATS[name](), name)
    assert table_of(path).to_dict("list") == COLUMNS
    assert texts_of(path) == list(zip(COLUMNS["text"], COLUMNS["label"], strict=True))


def polars_frame():
    polars = pytest.importorskip("polars")
    return polars.DataFrame(COLUMNS, schema_overrides={"label": polars.Categorical})


@pytest.mark.parametrize("make", [polars_frame, lambda: pa.table(COLUMNS), lambda: pa.record_batch(COLUMNS)])
def test_arrow_frames_are_read_as_tables_and_as_texts(make):
    assert data_type(None, make()) == "table"
    assert table_of(make()).to_dict("list") == COLUMNS
    assert texts_of(make()) == list(zip(COLUMNS["text"], COLUMNS["label"], strict=True))


REMARKS = st.lists(st.sampled_from(["one", "2020", '"so', "1.5", "a,b", "it;s"]), max_size=4).map(" ".join)


@hypothesis.settings(max_examples=15)
@hypothesis.given(
    above=st.lists(REMARKS, max_size=12),
    among=st.lists(st.tuples(st.integers(0, 30), REMARKS), max_size=3),
    delimiter=st.sampled_from(",\t "),
    header=st.booleans(),
)
def test_remarks_are_never_rows(saved, above, among, delimiter, header):
    rows = [[row, row + 0.5, row * 2] for row in range(1, 31)]
    lines = [delimiter.join(map(str, row)) for row in rows]
    for place, remark in among:
        lines.insert(place, f"# {remark}")
    top = [f"# {remark}" for remark in above] + [delimiter.join("vwx")] * header
    frame = table_of(saved("\n".join(top + lines)))
    assert frame.to_numpy().tolist() == rows
    assert not header or list(frame) == list("vwx")


def test_the_last_remark_may_be_the_header(saved):
    assert list(table_of(saved("# made\n# by me\n# a b c\n" + "1 2 3.5\n" * 9))) == ["a", "b", "c"]


def test_a_remark_is_no_header_for_holding_the_number_of_a_column(saved):
    path = saved("# since 1 May\n" + "# more\n" * 4 + "1 2 3.5 4\n" * 9)
    assert list(read_table(path, Request(wanted=["1"])).frame) == ["0", "1", "2", "3"]


def test_a_block_of_remarks_may_be_long(saved):
    assert table_of(saved("# a remark\n" * 5000 + "v,w\n1,2\n3,4\n"))["v"].tolist() == [1, 3]


def test_a_cell_that_begins_with_a_hash_is_data(saved):
    assert len(table_of(saved("colour,v\n#fff,1\n#000,none\nred,3\n#111,4\nblue,5\n"))) == 5
    assert len(table_of(saved("v,w\n1,2\n#N/A,3\n4,5\n6,7\n"))) == 4
    assert texts_of(saved("text,label\n# one,x\n#two,y\n")) == [("# one", "x"), ("#two", "y")]


def test_a_stray_quote_in_a_table_loses_no_row(saved):
    with held_notes() as notes:
        frame = table_of(saved('v,size\n1,a\n2,"b\n3,c\n4,d\n5,e"\n6,f\n'))
    assert frame["v"].tolist() == [1, 2, 3, 4, 5, 6]
    assert ":3: 1 lines have a stray quote" in notes[0]


def hdf5(stream):
    with h5py.File(stream, "w") as file:
        file["x"] = np.arange(9.0)


def database():
    with contextlib.closing(sqlite3.connect(":memory:")) as connection:
        connection.execute("create table t (v)")
        return connection.serialize()


BINARIES = {
    "HDF5": lambda: written(hdf5),
    "NumPy": lambda: written(lambda stream: np.save(stream, np.linspace(0, 1, 999))),
    "pickle": lambda: pickle.dumps(FRAME),
    "Stata": lambda: written(FRAME[["v"]].to_stata),
    "SQLite": database,
    "Portable Network Graphics": lambda: written(lambda stream: Image.new("L", (9, 9)).save(stream, "png")),
    "JPEG": lambda: written(lambda stream: Image.new("L", (9, 9)).save(stream, "jpeg")),
    "binary file": lambda: np.random.default_rng(0).bytes(5000),
}


@pytest.mark.parametrize("kind", BINARIES)
@pytest.mark.parametrize("read", [table_of, texts_of, lambda path: text_files.read_text(path, DataError)])
def test_a_binary_file_is_named_for_what_it_is(saved, read, kind):
    with pytest.raises(DataError, match=f"this is .*{kind}"):
        read(saved(BINARIES[kind]()))


@pytest.mark.parametrize("kind", ["pickle", "NumPy"])
def test_a_small_binary_file_is_not_taken_for_utf_16(saved, kind):
    for length in range(40, 60):  # most of those with an even number of bytes are valid UTF-16
        names = np.array([b"name"] * length + [b"x"])
        content = pickle.dumps("x" * length) if kind == "pickle" else written(functools.partial(np.save, arr=names))
        with pytest.raises(DataError, match=f"this is .*{kind}"):
            text_files.read_text(saved(content), DataError)


@pytest.mark.parametrize("cell, value", [("XFD1", None), ("XFD9", "x"), ("A50000", None)])
def test_a_stray_cell_in_a_workbook_costs_next_to_nothing(saved, cell, value):
    book = openpyxl.Workbook()
    for row in [["v", "w"], *([number, datetime.date(2021, 1, 1)] for number in range(200))]:
        book.active.append(row)
    book.active[cell] = value
    book.active[cell].font = openpyxl.styles.Font(bold=True)
    path = saved(written(book.save))
    tracemalloc.start()
    try:
        assert table_of(path)["v"].tolist() == list(range(200))
        assert tracemalloc.get_traced_memory()[1] < 10**7  # full rows would take 26 MB
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    "content, words",
    [
        ("\n".join(json.dumps({f"k{number}": 1}) for number in range(9999)), "hardly share"),
        (json.dumps({f"k{number}": 1 for number in range(20_001)}) + "\nbroken", "20,000 columns"),
        ('{"a":' * 60 + "1" + "}" * 60, "nested over"),
        ('{"a":' * 9999 + "1" + "}" * 9999, ":1: not valid JSON"),
        ('{"v": "' + "x" * 400_000 + '"}', "a line is longer"),
        ('{"v": "\\ud83d"}', "cannot read its values"),
        ('{"v": 1}\n[2]\n{"v": 3}\n', ":2: .*not an object"),
    ],
    ids=["scattered", "wide", "deep", "deeper", "long", "half an emoji", "no object"],
)
def test_json_lines_are_refused_at_the_first_line_past_a_limit(saved, monkeypatch, content, words):
    monkeypatch.setattr(text_files, "MAX_LINE", 300_000)
    with pytest.raises(DataError, match=words):
        table_of(saved(content))


@pytest.mark.parametrize("name", FORMATS)
def test_the_limit_on_columns_holds_in_every_format(saved, monkeypatch, name):
    monkeypatch.setattr(grid, "MAX_COLUMNS", 2)
    for read in (table_of, texts_of):
        with pytest.raises(DataError, match="over 2 columns"):
            read(saved(FORMATS[name](), name))


@hypothesis.settings(max_examples=10)
@hypothesis.given(name=st.text("a[]!*? {}%#:é", min_size=1, max_size=6))
def test_any_name_of_a_folder_or_a_file_is_taken_literally(tmp_path_factory, name):
    folder = tmp_path_factory.mktemp("names") / name
    folder.mkdir()
    path = folder / f"{name}.parquet"
    path.write_bytes(written(FRAME.to_parquet))
    assert files_of(folder / "*.parquet") == [path]
    for source in (path, folder):
        assert table_of(source).to_dict("list") == COLUMNS


SCRAPS = [*(bytes([byte]) for byte in b',;\t "\n\r#{}[]:\0\xe9\xff1'), b"", b"null", b"\\ud83d", b"1e999", b"9" * 30]
SEEDS = {
    **FORMATS,
    "a.txt": lambda: "__label__x a b\n__label__y c\n",
    "a.jsonl": lambda: FRAME.to_json(orient="records", lines=True),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", SEEDS)
@hypothesis.settings(max_examples=40)
@hypothesis.given(edits=st.lists(st.tuples(st.floats(0, 1), st.integers(0, 9), st.sampled_from(SCRAPS)), max_size=5))
def test_a_damaged_file_of_any_format_is_read_or_refused_in_our_own_words(saved, name, edits):
    content = saved(SEEDS[name](), name).read_bytes()
    for share, dropped, scrap in edits:
        start = int(share * len(content))
        content = content[:start] + scrap + content[start + dropped :]
    for read in (table_of, texts_of, lambda path: texts_of(path, records.PAIRS, labelled=False)):
        outcome(read, saved(content, name))


@hypothesis.given(st.lists(st.lists(st.text('ab ,"\n', min_size=1, max_size=5), min_size=2, max_size=2), max_size=5))
def test_proper_csv_gives_a_table_the_cells_that_the_csv_module_wrote(saved, rows):
    rows = [["a", "b"], *rows]
    content = io.StringIO()
    csv.writer(content).writerows([["v", "x", "y"], *([number, *row] for number, row in enumerate(rows))])
    frame = table_of(saved(content.getvalue()), delimiter=",", header=1)
    assert frame["y"].fillna("").tolist() == [last.strip() for _, last in rows]
