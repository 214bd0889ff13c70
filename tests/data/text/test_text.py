import csv
import gzip
import io
import json
import os

import hypothesis
import jax
import numpy as np
import pandas as pd
import pytest
from helpers import sentences
from hypothesis import strategies as st

from rnnjax import ConfigError, DataError
from rnnjax._src.data import prepared
from rnnjax._src.data.batching.examples import gather
from rnnjax._src.data.readers import running_text
from rnnjax._src.data.schema import TargetLayout, TargetSpec, TextColumns
from rnnjax._src.data.text import corpus, records
from rnnjax._src.data.text.documents import DocumentsSpec
from rnnjax._src.data.text.pairs import PairsSpec
from rnnjax._src.data.text.tokenizer import Tokenizer, fit_vocabulary

NEXT, CLASSES, SEQ2SEQ = (
    TargetSpec(layout=TargetLayout.NEXT_TOKEN),
    TargetSpec(layout=TargetLayout.LABELS),
    TargetSpec(layout=TargetLayout.TEXT),
)
GUESS = TextColumns()


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("RNNJAX_CACHE_DIR", str(tmp_path / "cache"))


compiled_gather = jax.jit(gather, static_argnums=0)


def whole_batch(examples):
    """Returns all the examples as one batch of NumPy arrays."""
    return jax.device_get(compiled_gather(examples.layout, examples.arrays, examples.starts))


def text_of(dataset, split):
    """The targets of a corpus, with | for the end of a document."""
    examples, tokenizer = dataset.splits[split], Tokenizer(dataset.schema.vocabulary)
    batch = whole_batch(examples)
    ids = np.asarray(batch.y[batch.mask])
    return "|".join(map(tokenizer.decode, np.split(ids, np.flatnonzero(ids == tokenizer.end))))


def prepare_corpus(source, **keys):
    return corpus.CorpusSpec(**{"type": "text", "window": 5, "split": [1.0], **keys}).prepare(NEXT, source)


def rows_of(path, roles=records.DOCUMENTS, wanted=GUESS, labelled=True):
    return [
        row for block in records.Records(path, roles, wanted, labelled).blocks() for row in zip(*block, strict=True)
    ]


@pytest.mark.parametrize("kind", ["byte", "char", "word"])
@hypothesis.given(texts=st.lists(st.text("ab é漢े.,(\"'-$1", max_size=12), min_size=1, max_size=5))
def test_tokens_decode_to_the_text(kind, texts):
    tokenizer = Tokenizer(fit_vocabulary(kind, [texts], False, 1000, 1))
    ids, lengths = tokenizer.encode(texts)
    decoded = [tokenizer.decode(part) for part in np.split(ids, np.cumsum(lengths)[:-1])]
    assert decoded == [" ".join(text.split()) if kind == "word" else text for text in texts]


def test_words_part_from_punctuation_and_rare_ones_share_an_id():
    tokenizer = Tokenizer(fit_vocabulary("word", [["Good, good! (GOOD)\nbad, odd"]], True, 4, 1))
    assert tokenizer.vocabulary.tokens == ["good", " ,"]
    assert tokenizer.encode(["good, ugly"]).ids.tolist() == [2, 3, 1]


def test_a_tokenizers_file_is_used_without_its_padding(tmp_path):
    pytest.importorskip("tokenizers")
    model = {"type": "WordLevel", "vocab": {"?": 0, "red": 1, "cat": 2}, "unk_token": "?"}
    cut = {"max_length": 1, "strategy": "LongestFirst", "stride": 0, "direction": "Right"}
    definition = {"version": "1.0", "model": model, "pre_tokenizer": {"type": "Whitespace"}, "truncation": cut}
    (tmp_path / "t.json").write_text(json.dumps({**definition, "added_tokens": []}))
    dataset = prepare_corpus(["red cat dog cat"], tokenizer=str(tmp_path / "t.json"))
    (tmp_path / "t.json").unlink()
    assert text_of(dataset, "train") == "red cat ? cat"


def test_the_vocabulary_is_that_of_the_training_text_alone(capsys):
    dataset = prepare_corpus(["abababab" + "aZ"], split=[0.8, 0.2])
    assert sorted(dataset.schema.vocabulary.tokens) == ["a", "b"]
    assert text_of(dataset, "val") == "a\ufffd"
    assert "not in the training vocabulary" in capsys.readouterr().err


@pytest.mark.parametrize("tokenizer", ["char", "word"])
@pytest.mark.parametrize("block", [7, 2**21])
def test_a_corpus_is_the_same_in_any_blocks_and_however_it_is_saved(tmp_path, monkeypatch, tokenizer, block):
    monkeypatch.setattr(running_text, "BLOCK", block)
    documents = [f"{one} é\n{two}" for one, two in zip(sentences(9), sentences(9, 1), strict=True)]
    text = "\n<end>\n".join(documents)
    ways = [text.encode(), text.replace("\n", "\r\n").encode("utf-16"), gzip.compress(text.encode("utf-8-sig"))]
    for number, content in enumerate(ways):
        (tmp_path / f"{number}.txt").write_bytes(content)
        dataset = prepare_corpus(tmp_path / f"{number}.txt", tokenizer=tokenizer, separator="\n<end>\n")
        assert text_of(dataset, "train") == "|".join(documents)
    halves = prepare_corpus(tmp_path / "0.txt", tokenizer=tokenizer, split=[0.6, 0.4])
    assert sum(len(part.arrays["tokens"]) - 2 for part in halves.splits.values()) == len(
        Tokenizer(halves.schema.vocabulary).encode([text]).ids
    )


def test_text_that_is_not_utf8_is_named_by_line_unless_read_as_bytes(tmp_path):
    (tmp_path / "a.txt").write_bytes(b"fine\n\xcc\xee\xf1\xea\xe2\xe0\n")
    with pytest.raises(DataError, match=r"a.txt:2: this is not UTF-8"):
        prepare_corpus(tmp_path / "a.txt")
    assert (
        bytes(prepare_corpus(tmp_path / "a.txt", tokenizer="byte").splits["train"].arrays["tokens"][1:-1].tolist())
        == b"fine\n\xcc\xee\xf1\xea\xe2\xe0\n"
    )


def test_the_cache_is_reused_and_notices_an_edit_damage_and_a_kill(tmp_path, monkeypatch):
    builds, built = [], prepared._build_entry
    monkeypatch.setattr(prepared, "_build_entry", lambda *arguments: builds.append(1) or built(*arguments))
    file = tmp_path / "a.txt"
    file.write_text("one two")
    first = prepare_corpus(file)
    assert prepare_corpus(file, window=3).fingerprint == first.fingerprint
    assert len(builds) == 1
    assert isinstance(first.splits["train"].arrays["tokens"], np.memmap)
    before = file.stat()
    file.write_text("one owt")
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert text_of(prepare_corpus(file), "train") == "one owt"
    assert text_of(first, "train") == "one two"
    (tokens,) = (tmp_path / "cache").rglob("train")
    tokens.write_bytes(tokens.read_bytes()[::-1])
    assert text_of(prepare_corpus(file), "train") == "one owt"
    tokens.parent.rename(tokens.parent.with_suffix(".partial"))  # all that a kill can leave
    assert text_of(prepare_corpus(file), "train") == "one owt"
    assert len(builds) == 4
    assert len(list((tmp_path / "cache").rglob("train"))) == 1


@pytest.mark.parametrize("delimiter", [",", "\t"])
@pytest.mark.parametrize("label_first", [True, False])
@hypothesis.settings(suppress_health_check=[hypothesis.HealthCheck.function_scoped_fixture])
@hypothesis.given(texts=st.lists(st.text('ab ,"', min_size=1, max_size=6).map(str.strip), min_size=1, max_size=8))
def test_stray_quotes_lose_no_row(tmp_path, delimiter, label_first, texts):
    rows = [("label", "text"), ("no", "plain"), ("yes", "plain"), *(("yes", text) for text in texts), ("no", 'last"')]
    (tmp_path / "a.csv").write_text("".join(delimiter.join(row[:: 1 if label_first else -1]) + "\n" for row in rows))
    found = rows_of(tmp_path / "a.csv")
    assert [label for _, label in found] == [label for label, _ in rows[1:]]
    assert [text.replace('"', "") for text, _ in found] == [text.replace('"', "") for _, text in rows[1:]]


@pytest.mark.parametrize("label_first", [True, False])
@hypothesis.settings(suppress_health_check=[hypothesis.HealthCheck.function_scoped_fixture])
@hypothesis.given(texts=st.lists(st.text('ab ,"\n', max_size=9), min_size=1, max_size=6))
def test_proper_csv_is_read_as_the_csv_module_wrote_it(tmp_path, label_first, texts):
    rows, content = [("text", "label"), *((text, "yes") for text in texts)], io.StringIO()
    csv.writer(content).writerows(row[:: -1 if label_first else 1] for row in rows)
    (tmp_path / "a.csv").write_text(content.getvalue(), newline="")
    assert rows_of(tmp_path / "a.csv") == rows[1:]


@pytest.mark.parametrize("roles", [records.DOCUMENTS, records.PAIRS])
@pytest.mark.parametrize("order", [1, -1])
def test_prose_inside_a_quoted_cell_is_not_taken_for_rows(tmp_path, roles, order):
    rows = [("Two faults:\n1, slow\n2, loud", "5"), ("Dear Sir\nthanks, bye", "1"), ("short", "2")] * 3
    pd.DataFrame(rows, columns=[roles.text_key, roles.target_key]).iloc[:, ::order].to_csv(
        tmp_path / "a.csv", index=False
    )
    assert rows_of(tmp_path / "a.csv", roles) == rows


def test_quotes_can_be_trusted_or_taken_as_text(tmp_path):
    (tmp_path / "a.csv").write_text('label,text\n1,"a\n1,b"\n1,"c"\n')
    found = {how: rows_of(tmp_path / "a.csv", wanted=TextColumns(quotes=how)) for how in ("auto", "trust", "text")}
    assert {how: [text for text, _ in rows] for how, rows in found.items()} == {
        "auto": ['"a', 'b"', "c"],
        "trust": ["a\n1,b", "c"],
        "text": ['"a', 'b"', '"c"'],
    }


@pytest.mark.parametrize(
    "name, top, line",
    [
        ("a.csv", "sep=,\nMy reviews\nlabel,text\n", '{label},"{text}"'),
        ("a.csv", "", "{text};{label}"),
        ("a.csv", "", "{text},{label}"),
        ("a.csv", "id|Mood|Tweet\n", "{number}|{label}|{text}"),
        ("a.txt", "", "__label__{label}\t{text}"),
        ("a.json", "", '{{"review": {{"body": "{text}"}}, "label": "{label}"}}'),
    ],
)
def test_the_layout_of_a_file_is_found(tmp_path, name, top, line):
    rows = [(f"hi, there, you {number}", "ab"[number % 2]) for number in range(8)]
    lines = (line.format(number=number, text=text, label=label) for number, (text, label) in enumerate(rows))
    (tmp_path / name).write_text(top + "\n".join(lines))
    assert rows_of(tmp_path / name) == rows


@pytest.mark.parametrize(
    "content, wanted, message",
    [
        ("id,en,fr\n1,a,b\n", TextColumns(first="english", second="fr"), "no column 'english'"),
        ("__label__a __label__b hi\n", GUESS, "a.txt:1: a line must begin with exactly one"),
        ("a\tb\nc\td\ne\n", TextColumns(delimiter="\t", first=0), "a.txt:3: expected 2 cells"),
    ],
)
def test_a_file_that_would_be_misread_is_refused(tmp_path, content, wanted, message):
    (tmp_path / "a.txt").write_text(content)
    with pytest.raises(DataError, match=message):
        rows_of(tmp_path / "a.txt", records.PAIRS, wanted)


@pytest.mark.parametrize(
    "name, content, wanted",
    [
        ("a.csv", "hello, world\nbye\n", TextColumns(delimiter=",", first="text")),
        ("a.csv", 'id,text\n1,"hello, world"\n2,bye\n', TextColumns(delimiter=",", first="text")),
        ("a.txt", "hello, world\tx\nbye\n", TextColumns(delimiter="\t", first=0)),
    ],
)
def test_texts_to_predict_are_read_whole_and_without_their_targets(tmp_path, name, content, wanted):
    (tmp_path / name).write_text(content)
    assert [text for text, _ in rows_of(tmp_path / name, wanted=wanted, labelled=False)] == ["hello, world", "bye"]


def test_rows_from_python_may_be_dicts_but_not_ragged():
    assert rows_of([{"text": "to \ud83d be", "label": 1}, {"label": 0.0}]) == [("to ? be", "1"), ("", "0")]
    with pytest.raises(DataError, match="row 1 has 1 cells"):
        rows_of([("a", "b"), ("c",)])


def test_sources_that_differ_only_in_what_the_tokenizer_drops_share_a_split():
    rows = [(text, "x") for number in range(50) for text in (f"Word {number}", f"word  {number}")]
    dataset = PairsSpec(type="pairs", lowercase=True, split=[0.5, 0.5]).prepare(SEQ2SEQ, rows)
    train = dataset.splits["train"]
    _, counts = np.unique(whole_batch(train).x, axis=0, return_counts=True)
    assert set(counts) == {2}


def test_every_form_of_labelled_text_gives_the_same_examples(tmp_path):
    frame = pd.DataFrame({"body": sentences(30), "stars": np.resize([1, 5, 3], 30)})
    frame.assign(id=range(30)).to_csv(tmp_path / "a.csv", index=False)
    frame.to_csv(tmp_path / "b.txt", sep="\t", header=False, index=False)
    frame.iloc[:, ::-1].to_csv(tmp_path / "c.tsv.gz", sep="\t", header=False, index=False)
    frame.to_json(tmp_path / "d.jsonl", orient="records", lines=True)
    frame.to_parquet(tmp_path / "e.parquet")
    (tmp_path / "f.txt").write_text("".join(f"__label__{stars} {body}\n" for body, stars in frame.to_numpy()))
    for source in [frame, *tmp_path.glob("?.*")]:
        dataset = DocumentsSpec(type="documents", split=[1.0]).prepare(CLASSES, source)
        examples, tokenizer = dataset.splits["train"], Tokenizer(dataset.schema.vocabulary)
        batch = whole_batch(examples)
        assert list(map(tokenizer.decode, np.asarray(batch.x))) == list(frame["body"]), source
        assert [dataset.schema.classes[int(number)] for number in batch.y.ravel()] == list(frame["stars"]), source


def test_aligned_files_of_unequal_length_give_both_counts(tmp_path):
    (tmp_path / "a.src").write_text("a\nb\rb\nc\n", newline="")
    (tmp_path / "a.tgt").write_text("x\ny\nz\nw")
    with pytest.raises(DataError, match=r"a.src has 3 lines and .*a.tgt has 4 lines"):
        PairsSpec(type="pairs", path=[str(tmp_path / "a.src"), str(tmp_path / "a.tgt")]).prepare(SEQ2SEQ, None)


def test_pairs_come_back_whole_and_a_source_stays_in_one_split(capsys):
    sources = [*sentences(2100, most=12), "null", "nan"]
    rows = [(source, f"{source[::-1]} {number % 2}") for number, source in enumerate(sources)]
    dataset = PairsSpec(type="pairs", split=[0.8, 0.1, 0.1]).prepare(SEQ2SEQ, [*rows, ("", "lost")])
    assert "1 pairs have an empty side" in capsys.readouterr().err
    decoders = [Tokenizer(part).decode for part in (dataset.schema.vocabulary, dataset.schema.target_vocabulary)]
    found = {}
    for split, examples in dataset.splits.items():
        batch = whole_batch(examples)
        found[split] = list(map(decoders[0], np.asarray(batch.x)))
        sizes = np.stack([batch.lengths, batch.mask.sum((1, 2))], axis=1)
        assert (sizes <= np.array(examples.layout.buckets)[examples.buckets]).all()
        if split == "train":
            assert set(zip(found[split], map(decoders[1], np.asarray(batch.y[..., 0])), strict=True)) <= set(rows)
    assert [len(found[split]) for split in ("train", "val", "test")] == [1682, 210, 210]
    assert not set(found["train"]) & {*found["val"], *found["test"]}
    assert 1 < len(examples.layout.buckets) <= 4


@pytest.mark.parametrize("flag", ["binary", "per_step"])
def test_a_task_that_documents_cannot_serve_is_refused_even_when_they_are_cached(tmp_path, flag):
    file = tmp_path / "reviews.tsv"
    file.write_text("text\tlabel\n" + "good film\t1\nbad film\t0\n" * 5)
    spec = DocumentsSpec(type="documents", path=str(file), split=[1.0])
    numbers = TargetSpec(layout=TargetLayout.NUMBERS)
    spec.prepare(numbers, None)
    with pytest.raises(ConfigError, match="a document has one label"):
        spec.prepare(numbers.model_copy(update={flag: True}), None)
