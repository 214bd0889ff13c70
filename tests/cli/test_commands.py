import json
import os
import pty
import signal
import subprocess
import sys
import threading

import numpy as np
import pandas as pd
import pytest
from helpers import ROOT, config, hourly, sequences, start

import rnnjax
from rnnjax._src.cli.main import main
from rnnjax._src.report.spreadsheet import to_csv


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    hourly().to_csv("a.csv", index=False)
    data = {"path": "a.csv", "time": "date", "targets": ["load"], "window": 24}
    (tmp_path / "a.yaml").write_text(json.dumps(config(data=data, task={"horizon": 3})))
    return tmp_path


def test_train_eval_and_predict(folder, capsys):
    assert main(["train", "a.yaml", "--json", "train.steps=8", "--out", "r", "seed=3"]) == 0
    summary = json.loads(capsys.readouterr().out)
    assert summary == rnnjax.load("r").summary and summary["steps"] == 8
    assert {"compile_s", "train_s", "input_wait_s", "step_ms"} <= set(summary["timing"])
    assert main(["eval", "r", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["test"] == pytest.approx(summary["test"])
    assert main(["eval", "r", "--data", "a.csv"]) == 0
    assert "last_value" in capsys.readouterr().out
    assert main(["predict", "r", "a.csv", "-o", "out/f.csv"]) == 0
    written = pd.read_csv("out/f.csv", parse_dates=["date"])
    assert list(written) == ["date", "load"] and list(written["date"]) == list(hourly(203)["date"][200:])
    np.testing.assert_allclose(written["load"], rnnjax.load("r").predict("a.csv")["load"])
    capsys.readouterr()
    assert main(["predict", "r", "a.csv"]) == 0
    assert capsys.readouterr().out == (folder / "out/f.csv").read_text()
    assert main(["predict", "r", "a.csv", "-o", "a.csv"]) == 2


def test_an_arrays_run_writes_arrays(folder):
    np.savez("a.npz", **sequences())
    run = rnnjax.train(config(data={"path": "a.npz"}), out="r")
    assert main(["predict", "r", "a.npz", "-o", "y.npy"]) == 0
    np.testing.assert_array_equal(np.load("y.npy"), run.predict(sequences()["x"]))


def test_without_out_each_run_gets_a_directory_and_resume_takes_the_last(folder):
    for more in ([], [], ["--resume", "train.steps=16"]):
        assert main(["train", "a.yaml", *more]) == 0
    assert {path.name: rnnjax.load(path).summary["steps"] for path in folder.glob("runs/*")} == {"a": 12, "a-2": 16}


@pytest.mark.parametrize(
    "arguments, status, words",
    [
        (["train", "b.yaml"], 2, "Did you mean 'a.yaml'"),
        (["train", "a.yaml", "data.path=b.csv"], 2, "Did you mean 'a.csv'"),
        (["train", "a.yaml", "--out", "a.csv"], 2, "cannot write a run there"),
        (["train", "a.yaml", 'data.path="\\e[2J"'], 2, "\\x1b[2J"),
        (["eval", "."], 2, "not a run"),
        (["train", "a.yaml", "optimizer={type: sgd, lr: 1e20}"], 1, "not finite"),
    ],
)
def test_a_failure_has_its_status_and_a_message(folder, capsys, arguments, status, words):
    assert main([*arguments, "--json"]) == status
    captured = capsys.readouterr()
    assert words in captured.err and not captured.out


def test_a_cell_cannot_become_a_formula():
    frame = pd.DataFrame({"=id": ["=1+1", "@x", "-5", "plain"], "y": [-1.5, 2, 3, 4]})
    assert to_csv(frame) == "'=id,y\n'=1+1,-1.5\n'@x,2.0\n-5,3.0\nplain,4.0\n"


def test_quickstart_learns_with_no_compiler_and_says_so_in_one_line(tmp_path):
    output, errors = start("train", "quickstart", "--json", cwd=tmp_path, CXX="no-such-compiler").communicate()
    summary = json.loads(output)
    assert errors.startswith("device: cpu") and errors.count("scan path runs") == 1 and "\x1b" not in errors
    assert summary["plan"]["kernel"] == "scan"
    assert summary["test"]["mse"] < summary["baselines"]["seasonal"]["mse"] / 10


def test_a_terminal_gets_a_bar(folder):
    ours, theirs = pty.openpty()
    env = {**os.environ, "PYTHONPATH": str(ROOT), "TERM": "xterm", "COLUMNS": "100"}
    with subprocess.Popen([sys.executable, "-m", "rnnjax", "train", "a.yaml"], stderr=theirs, env=env) as process:
        os.close(theirs)
        shown = b""
        with pytest.raises(OSError), open(ours, "rb", 0) as terminal:
            while part := terminal.read(4096):
                shown += part
            raise OSError  # Linux ends a closed terminal with an error, macOS with nothing
    assert process.returncode == 0 and all(words in shown.decode() for words in ("━", "examples/s", "left"))


@pytest.mark.parametrize("delay", [0.1, 0.5, 0.9])
def test_ctrl_c_during_start_up_ends_the_program_without_a_traceback(folder, delay):
    with start("train", "a.yaml", "train.steps=10000000", cwd=folder, PYTHONPROFILEIMPORTTIME="1") as process:
        next(line for line in process.stderr if "numpy" in line)  # the command has begun to import
        threading.Timer(delay, process.send_signal, [signal.SIGINT]).start()
        rest = process.stderr.read()
    assert process.returncode == 130 and "Traceback" not in rest


def test_help_does_not_import_jax():
    code = "import sys, rnnjax._src.cli.main as cli; cli.main(['--version']); assert 'jax' not in sys.modules"
    assert subprocess.run([sys.executable, "-c", code], cwd=ROOT).returncode == 0


@pytest.mark.parametrize("library", ["flax", "optax"])
def test_a_library_that_cannot_be_imported_is_an_error_with_a_remedy(library, tmp_path):
    (tmp_path / f"{library}.py").write_text(f"raise ImportError('{library} does not fit')")
    process = start("doctor", cwd=tmp_path, PYTHONPATH=f"{tmp_path}{os.pathsep}{ROOT}")
    errors = process.communicate()[1]
    assert process.returncode == 1 and "Traceback" not in errors
    assert f"error: {library} does not fit" in errors and "pip check" in errors
