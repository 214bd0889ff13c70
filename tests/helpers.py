"""Small data and configs of our own making."""

import os
import subprocess
import sys
from pathlib import Path

import hypothesis.strategies as st
import numpy as np
import pandas as pd

ROOT = Path(__file__).parents[1]

# Legal names of files that mean something else to a glob, a URL, a shell or a library. \udcff is a byte outside UTF-8.
_ODD_PARTS = [*"-~[]{}%?#*\\'\" \n:;&$|=é日😀\udcff", "[ab]", "**", "%41", "%s", ".orbax-checkpoint-tmp", ".tmp"]
ODD_NAMES = st.lists(st.sampled_from(_ODD_PARTS), min_size=1, max_size=6).map("".join)
ODDEST_NAME = "".join(_ODD_PARTS)


def sequences(count=40, time=6, features=3, seed=0):
    x = np.random.default_rng(seed).normal(5, 2, (count, time, features)).astype(np.float32)
    return {"x": x, "y": 100 + 10 * x[:, -2:, 0].mean(1)}


def hourly(rows=200, seed=0):
    rng, hour = np.random.default_rng(seed), np.arange(rows)
    return pd.DataFrame(
        {
            "date": pd.date_range("2021-03-01", periods=rows, freq="h"),
            "load": (500 + 80 * np.sin(hour * 2 * np.pi / 24) + rng.normal(0, 5, rows)).round(3),
            "heat": rng.normal(-3, 0.5, rows).round(3),
        }
    )


def shops(count=3, rows=120, seed=0):
    """Hourly series whose sizes differ tenfold from one to the next, three sizes in turn."""
    frames = [hourly(rows, seed + number).assign(shop=f"s{number}") for number in range(count)]
    sized = (frame.assign(load=frame["load"] * 10 ** (number % 3)) for number, frame in enumerate(frames))
    return pd.concat(sized, ignore_index=True)


def sentences(count, seed=0, words=("red", "green", "blue", "cat", "dog", "runs"), most=6):
    rng = np.random.default_rng(seed)
    return [" ".join(rng.choice(words, rng.integers(1, most + 1))) for _ in range(count)]


def config(**sections):
    """A small regression on one device. A section's keys are merged into the default's."""
    base = {
        "model": [{"type": "lstm", "size": 5, "name": "encoder"}],
        "optimizer": {"lr": 0.01},
        "train": {"batch_size": 8, "steps": 12, "eval_every": 4},
        "execution": {"mesh": {"data": 1}},
    }
    merged = {key: {**base[key], **value} for key, value in sections.items() if isinstance(base.get(key), dict)}
    return {**base, **sections, **merged}


def assert_same_params(ours, theirs, tolerance=0.0):
    assert ours.keys() == theirs.keys()
    for name in ours:
        np.testing.assert_allclose(ours[name], theirs[name], rtol=0, atol=tolerance, err_msg=name)


def start(*arguments, cwd, **variables):
    """The command line in a process of its own."""
    env = {**os.environ, "PYTHONPATH": str(ROOT), **variables}
    command = [sys.executable, "-m", "rnnjax", *map(str, arguments)]
    return subprocess.Popen(command, cwd=cwd, env=env, text=True, stdout=subprocess.PIPE, stderr=subprocess.PIPE)


def utterances(count=48, seed=0, letters="abc"):
    """Each label lasts 2 to 4 frames and is followed by silence. Some sequences have no label."""
    rng = np.random.default_rng(seed)
    x, y = [], []
    for _ in range(count):
        numbers = rng.integers(0, len(letters), rng.integers(0, 4))
        frames = [len(letters)] * 2
        for number in numbers:
            frames += [number] * rng.integers(2, 5) + [len(letters)] * 2
        x.append((np.eye(len(letters) + 1)[frames] + rng.normal(0, 0.05, (len(frames), len(letters) + 1))).astype("f4"))
        y.append([letters[number] for number in numbers])
    return {"x": x, "y": y}


def chunked_sentences(count=60, seed=0):
    """Lists of (word, part of speech, chunk tag)."""
    phrases = [
        [("the", "DT", "B-NP"), ("Cat", "NN", "I-NP")],
        [("a", "DT", "B-NP"), ("red", "JJ", "I-NP"), ("dog", "NN", "I-NP")],
        [("runs", "VB", "B-VP")],
        [("will", "MD", "B-VP"), ("go", "VB", "I-VP")],
        [("#", ".", "O")],
    ]
    rng = np.random.default_rng(seed)
    return [
        [token for place in rng.integers(0, 5, rng.integers(1, 4)) for token in phrases[place]] for _ in range(count)
    ]


def conll_text(sentences, separator=" "):
    return "".join("".join(separator.join(token) + "\n" for token in sentence) + "\n" for sentence in sentences)


def signs(count=48, time=5, seed=0):
    """Sequences with a label for the sign of each of the three features, at every step."""
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(count, time, 3)).astype(np.float32)
    return {"x": x, "y": (x > 0).astype(np.uint8), "lengths": rng.integers(2, time + 1, count)}
