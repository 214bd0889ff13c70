"""Writes a small stored run of each further kind that format 1 can hold, once. They are never written again."""

import json
import os
import shutil
import sys
from pathlib import Path
from unittest import mock

import jax.numpy as jnp
import numpy as np
from flax import nnx

sys.path.insert(0, str(Path(__file__).parents[1]))
from helpers import chunked_sentences, config, conll_text, shops, signs
from promises.make_stored import forget_where_written

import rnnjax

FOLDER = Path(__file__).with_name("format1_kinds")
SMALL = [{"type": "gru", "size": 2}]
SHOPS = {"path": "shops.csv", "series": "shop", "targets": ["load"], "window": 6}
MATRIX_CELLS = [{"type": each, "size": 4, "heads": 1} for each in ("mamba2", "gla", "mlstm", "gated_deltanet")]
CONFIGS = {
    "refit": config(
        data={**SHOPS, "scale_by": "series"},
        task={"horizon": 2, "normalise": "log", "linear": True, "loss": "smape", "non_negative": True},
        model=SMALL,
        train={"refit": True},
    ),
    "counts": config(
        data={**SHOPS, "inputs": ["load", "kind"], "embed": {"kind": 2}},
        task={"horizon": 2, "loss": "negative_binomial"},
        model=SMALL,
    ),
    "tagger": config(
        data={"type": "conll", "path": "chunks.txt", "inputs": [0, 1], "target": 2},
        task={"type": "classification", "per_step": True, "crf": True},
        model=[{"type": "embedding", "size": 2, "column_size": 2, "characters": 2}, *SMALL],
    ),
    "ctc": config(data={"path": "transcripts.npz"}, task={"type": "ctc"}, model=SMALL),
    "matrix": config(
        data={"path": "signs.npz"},
        task={"type": "classification", "per_step": True, "multi_label": True},
        model=MATRIX_CELLS,
        optimizer={"schedule": "plateau"},
        train={"ema": 0.9},
    ),
    "objective": {key: value for key, value in config(data={"path": "signs.npz"}).items() if key != "model"},
}


def squared_error(model, batch, keys):
    return {"loss": jnp.square(model(batch["x"])[0][..., 0] - batch["y"][..., 0]).mean(1)}


def own_code(name):
    """The arguments that bring the code which a run does not hold."""
    if name != "objective":
        return {}
    return {"model": rnnjax.RNN("gru", 3, 2, rngs=nnx.Rngs(0)), "objective": squared_error}


def answers(name, run):
    """What a later version must give too."""
    if name in ("refit", "counts"):
        return run.predict("shops.csv")["load"].tolist()
    return [run.evaluate()["test"]["loss"]]


def resumed(name, folder):
    run = rnnjax.train(f"{name}.yaml", out=folder, resume=True, overrides=["train.steps=16"], **own_code(name))
    return answers(name, run)


def write_data():
    table = shops(rows=40)
    table.assign(load=table["load"].round(), kind=np.resize(["a", "b", "c"], len(table))).to_csv(
        "shops.csv", index=False
    )
    Path("chunks.txt").write_text(conll_text(chunked_sentences(30)))
    np.savez("signs.npz", **(data := signs()))
    np.savez("transcripts.npz", x=data["x"], y=data["y"][:, 0, :2].astype(int))


def main():
    os.makedirs(FOLDER)
    os.chdir(FOLDER)
    write_data()
    expected = {}
    for name, settings in CONFIGS.items():
        Path(f"{name}.yaml").write_text(json.dumps(settings) + "\n")
        run = rnnjax.train(f"{name}.yaml", out=name, **own_code(name))
        expected[name] = {"summary": run.summary, "answers": answers(name, run)}
        expected[name]["resumed"] = resumed(name, shutil.copytree(name, "copy"))
        shutil.rmtree("copy")
    for report in Path().rglob("report.html"):
        report.unlink()
    forget_where_written()
    Path("expected.json").write_text(json.dumps(expected) + "\n")


if __name__ == "__main__":
    with mock.patch("socket.gethostname", return_value="host"):
        main()
