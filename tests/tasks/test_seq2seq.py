"""Encoder-decoder models, scored on the text that they write."""

import numpy as np
import pytest
import sacrebleu
from helpers import assert_same_params, config, sentences

import rnnjax
from rnnjax import ConfigError
from rnnjax._src.cli.main import main
from rnnjax._src.data.batching import buckets


def reversed_pairs(count, seed):
    return [(text, " ".join(text.split()[::-1])) for text in sentences(count, seed)]


TEST_PAIRS = [*reversed_pairs(40, 1), ("red cat", "an unseen target")]
RIGHT = [target for _, target in TEST_PAIRS]


def write_aligned_files(folder, name, pairs):
    paths = [folder / f"{name}.src", folder / f"{name}.tgt"]
    for path, lines in zip(paths, zip(*pairs, strict=True), strict=True):
        path.write_text("\n".join(lines))
    return [str(path) for path in paths]


@pytest.fixture(
    scope="module",
    params=[
        pytest.param({"attention": "dot", "beam": 1}, id="greedy"),
        pytest.param({"attention": "additive", "beam": 3}, id="beam", marks=pytest.mark.slow),
    ],
)
def reverser(request, tmp_path_factory):
    """A run that has learnt to reverse the words of a sentence."""
    folder = tmp_path_factory.mktemp("reverser")
    data = {
        "path": write_aligned_files(folder, "train", reversed_pairs(1500, 0)),
        "test_path": write_aligned_files(folder, "test", TEST_PAIRS),
        "split": [1.0],
    }
    settings = config(
        data=data,
        task=request.param,
        model=[{"type": "embedding", "size": 16}, {"type": "gru", "size": 32, "bidirectional": True}],
        train={"batch_size": 32, "steps": 400, "eval_every": 400},
    )
    return rnnjax.train(settings, out=folder / "run")


@pytest.fixture(scope="module")
def written(reverser):
    """The lines that `rnnjax predict` writes for the test sources."""
    folder = reverser.path.parent
    assert main(["predict", str(reverser.path), str(folder / "test.src"), "-o", str(folder / "out.txt")]) == 0
    return (folder / "out.txt").read_text().splitlines()


def test_seq2seq_learns_to_reverse(reverser):
    assert 0 < reverser.summary["test"]["sequence_error"] < 0.2


def test_the_sequence_error_is_that_of_the_written_lines(reverser, written):
    assert reverser.summary["test"]["sequence_error"] == np.mean(np.array(written) != RIGHT)


def test_bleu_is_that_of_the_written_lines(reverser, written):
    assert reverser.summary["test"]["bleu"] == pytest.approx(sacrebleu.corpus_bleu(written, [RIGHT]).score)


def test_a_search_is_not_exported(reverser, tmp_path):
    with pytest.raises(ConfigError, match=r"task\.type: seq2seq decodes by a search"):
        reverser.export(tmp_path / "m.stablehlo")


@pytest.mark.slow
def test_generate_answers_the_prompt(reverser, written):
    assert reverser.generate(TEST_PAIRS[0][0]) == written[0]


@pytest.mark.slow
def test_inspection_covers_the_encoder_and_the_first_step_of_the_decoder(reverser):
    states = reverser.inspect(["red cat"]).states
    assert list(states) == ["gru/layer0", "gru/layer0_reverse", "decoder/layer0"]
    assert states["decoder/layer0"].shape == (1, 1, 32)


@pytest.mark.slow
def test_buckets_devices_and_micro_batches_change_nothing(monkeypatch):
    settings = config(
        data={"type": "pairs", "split": [0.9, 0.1]},
        model=[{"type": "gru", "size": 4, "bidirectional": True}, {"type": "dropout", "rate": 0.0}],
        optimizer={"type": "sgd", "lr": 0.5},
        train={"batch_size": 100},  # every update sees every pair, in whatever order
    )
    pairs = reversed_pairs(60, 0)
    whole = rnnjax.train(settings, data=pairs)
    monkeypatch.setattr(buckets, "_BUCKETED_FROM", 0)
    monkeypatch.setattr(buckets, "_BUCKET_SHARES", (0.5,))
    divided = rnnjax.train(settings, data=pairs, overrides=["execution={mesh: {data: 2}, micro_batch: 9}"])
    assert_same_params(divided.params, whole.params, 1e-5)
    assert divided.summary["val"] == pytest.approx(whole.summary["val"], abs=1e-4)


def test_a_decoder_may_not_read_ahead():
    task = {"type": "seq2seq", "decoder": [{"type": "gru", "bidirectional": True}]}
    with pytest.raises(ConfigError, match="decoder_gru can be neither bidirectional"):
        rnnjax.train(config(task=task), data=reversed_pairs(60, 0))
