"""Writes the stored runs of the current format version, once. They are never written again."""

import json
import os
import shutil
import sys
from pathlib import Path
from unittest import mock

import numpy as np

sys.path.insert(0, str(Path(__file__).parents[1]))
from helpers import config, hourly, sentences, sequences

import rnnjax
from rnnjax._src.base.files import write_json
from rnnjax._src.storage.checkpoints import _file_digests
from rnnjax._src.storage.format import FORMAT_VERSION

CELLS = [{"type": each, "size": 2} for each in ("gru", "rnn", "slstm", "mingru", "minlstm", "sru", "lru", "rglru")]
CONFIGS = {
    "table": config(
        data={"path": "table.csv", "targets": ["load"], "window": 6, "calendar": ["hour"]},
        task={"horizon": 2, "quantiles": [0.1, 0.9]},
        model=[{"type": "lstm", "size": 3, "bidirectional": True}, {"type": "dropout"}],
        optimizer={"type": "adamw", "clip_norm": 1.0},
    ),
    "text": config(
        data={"type": "text", "path": "text.txt", "window": 4}, model=[{"type": "embedding", "size": 2}, *CELLS]
    ),
    "sweep": config(
        data={"path": "arrays.npz"},
        task={"type": "classification"},
        model=[{"type": "conv1d", "size": 2, "stride": 2}, {"type": "gru", "size": 2, "residual": True}],
        sweep={
            "trials": 3,
            "keep": 1,
            "workers": 1,
            "group_size": 1,
            "space": {"optimizer.lr": {"uniform": [0.01, 0.1]}},
        },
    ),
}


def answers(name, run):
    """What a later version must give too."""
    if name == "text":
        return run.stream(probabilities=True)("red cat").ravel().tolist()
    if name == "table":
        return run.predict("table.csv").iloc[:, 1:].to_numpy().ravel().tolist()
    return run.predict(np.load("arrays.npz")["x"][:4], probabilities=True).ravel().tolist()


def resumed(name, folder):
    if name == "sweep":
        sweep = rnnjax.sweep("sweep.yaml", out=folder, resume=True, overrides=["sweep.trials=4"])
        return [each["value"] for each in sweep.summary["trials"]]
    return answers(name, rnnjax.train(f"{name}.yaml", out=folder, resume=True, overrides=["train.steps=16"]))


def forget_where_written():
    for seal in Path().rglob("files.json"):  # orbax notes where it wrote, which is nobody else's business
        for marker in seal.parent.rglob("commit_success.txt"):
            marker.write_text(marker.read_text().replace(os.getcwd(), ""))
        write_json(seal, _file_digests(seal.parent))


def main():
    os.makedirs(folder := Path(__file__).with_name(f"format{FORMAT_VERSION}"))
    os.chdir(folder)
    hourly(60).assign(kind=np.resize(["a", "b", "b"], 60)).to_csv("table.csv", index=False)
    Path("text.txt").write_text(" ".join(sentences(30)))
    np.savez("arrays.npz", x=(data := sequences())["x"], y=np.where(data["y"] > 150, "high", "low"))
    expected = {}
    for name, settings in CONFIGS.items():
        Path(f"{name}.yaml").write_text(json.dumps(settings) + "\n")
        done = (rnnjax.sweep if name == "sweep" else rnnjax.train)(f"{name}.yaml", out=name)
        (done.path / "report.html").unlink()
        run = done.runs[done.best["id"]] if name == "sweep" else done
        expected[name] = {"summary": done.summary, "answers": answers(name, run)}
        expected[name]["resumed"] = resumed(name, shutil.copytree(name, "copy"))
        shutil.rmtree("copy")
    forget_where_written()
    Path("expected.json").write_text(json.dumps(expected) + "\n")


if __name__ == "__main__":
    with mock.patch("socket.gethostname", return_value="host"):
        main()
