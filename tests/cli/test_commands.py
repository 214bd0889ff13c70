"""The command line: its results, its exit statuses and how it behaves as a process."""

import contextlib
import io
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
from rnnjax._src.cli.main import main, parse_arguments
from rnnjax._src.cli.printing import score_table
from rnnjax._src.report.spreadsheet import to_csv


def write_table_and_config(folder):
    hourly().to_csv(folder / "a.csv", index=False)
    data = {"path": "a.csv", "time": "date", "targets": ["load"], "window": 24}
    (folder / "a.yaml").write_text(json.dumps(config(data=data, task={"horizon": 3})))


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """The working directory, with a.csv and a.yaml."""
    monkeypatch.chdir(tmp_path)
    write_table_and_config(tmp_path)
    return tmp_path


@pytest.fixture(scope="module")
def trained_once(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    write_table_and_config(folder)
    with contextlib.chdir(folder), contextlib.redirect_stdout(io.StringIO()) as printed:
        assert main(["train", "a.yaml", "--json", "train.steps=8", "--out", "r", "seed=3"]) == 0
    return folder, json.loads(printed.getvalue())


@pytest.fixture
def summary(trained_once, monkeypatch):
    """What `train --json` printed. The working directory is that of its run, `r`."""
    folder, printed = trained_once
    monkeypatch.chdir(folder)
    return printed


def test_train_prints_the_summary_that_it_stores(summary):
    assert summary == rnnjax.load("r").summary
    assert {"compile_s", "train_s", "input_wait_s", "step_ms"} <= set(summary["timing"])


def test_overrides_may_stand_between_flags(summary):
    assert summary["steps"] == 8
    assert rnnjax.load("r").config.seed == 3


def test_eval_gives_the_scores_of_training_again(summary, capsys):
    assert main(["eval", "r", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["test"] == pytest.approx(summary["test"])


def test_eval_scores_a_file_beside_the_baselines(summary, capsys):
    assert main(["eval", "r", "--data", "a.csv"]) == 0
    assert "last_value" in capsys.readouterr().out


def test_predict_writes_a_dated_forecast(summary, tmp_path):
    assert main(["predict", "r", "a.csv", "-o", str(tmp_path / "out/f.csv")]) == 0
    written = pd.read_csv(tmp_path / "out/f.csv", parse_dates=["date"])
    assert list(written) == ["date", "load"]
    assert list(written["date"]) == list(hourly(203)["date"][200:])
    np.testing.assert_allclose(written["load"], rnnjax.load("r").predict("a.csv")["load"])


def test_predict_prints_what_it_would_write(summary, tmp_path, capsys):
    assert main(["predict", "r", "a.csv"]) == 0
    printed = capsys.readouterr().out
    assert main(["predict", "r", "a.csv", "-o", str(tmp_path / "f.csv")]) == 0
    assert printed == (tmp_path / "f.csv").read_text()


def test_predict_does_not_overwrite_its_input(summary):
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
        (["eval", ".", "--import", "my_part"], 2, "no such module"),
        pytest.param(["train", "a.yaml", "optimizer={type: sgd, lr: 1e20}"], 1, "not finite", marks=pytest.mark.slow),
    ],
)
def test_a_failure_has_its_status_and_a_message(folder, capsys, monkeypatch, arguments, status, words):
    monkeypatch.setattr(sys, "path", list(sys.path))  # --import adds to it
    assert main([*arguments, "--json"]) == status
    captured = capsys.readouterr()
    assert words in captured.err
    assert not captured.out


@pytest.mark.parametrize(
    "error, status, message",
    [
        (rnnjax.TrainingError("it diverged."), 1, "error: it diverged.\n"),
        (OSError(28, "No space left", "r/a"), 1, "error: r/a: No space left. Fix that and run the command again.\n"),
        (MemoryError(), 1, "error: out of memory. Fix that and run the command again.\n"),
        (ImportError("flax does not fit"), 1, "error: flax does not fit. A library is missing"),
        (KeyboardInterrupt(), 130, ""),
    ],
)
def test_an_exception_becomes_a_status_and_a_message(monkeypatch, capsys, error, status, message):
    def fail(command, arguments):
        raise error

    monkeypatch.setattr("rnnjax._src.cli.commands.run_command", fail)
    assert main(["schema"]) == status
    assert capsys.readouterr().err.startswith(message)


@pytest.mark.parametrize("words, message", [([], "name a command"), (["trian"], "Did you mean 'train'?")])
def test_a_missing_or_misspelt_command_is_a_bad_call(words, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(words)
    assert message in capsys.readouterr().err


def test_json_may_come_before_the_command():
    command, arguments = parse_arguments(["--json", "eval", "r"])
    assert command == "eval"
    assert arguments.json


def test_the_score_table_leaves_a_gap_for_a_metric_that_a_baseline_lacks():
    scores = {"val": {"count": 1200, "loss": 0.12345, "mae": 3.0}, "test": None, "baselines": {"mean": {"mae": 4.0}}}
    assert [line.rstrip() for line in score_table(scores).splitlines()] == [
        "                    loss         mae       count",
        "val               0.1235           3       1,200",
        "  mean                             4",
    ]


def test_the_columns_of_the_score_table_never_touch():
    scores = {
        "val": {"count": 1, "mse": 1.5e11, "mae": 8.4e10},
        "test": None,
        "baselines": {"long_seasonal": {"mse": 2e22}},
    }
    assert [len(line.split()) for line in score_table(scores).splitlines()] == [3, 4, 2]


def test_a_cell_cannot_become_a_formula():
    frame = pd.DataFrame({"=id": ["=1+1", "@x", "-5", "plain"], "y": [-1.5, 2, 3, 4]})
    assert to_csv(frame) == "'=id,y\n'=1+1,-1.5\n'@x,2.0\n-5,3.0\nplain,4.0\n"


@pytest.mark.slow
def test_quickstart_learns_with_no_compiler_and_says_so_in_one_line(tmp_path):
    output, errors = start("train", "quickstart", "--json", cwd=tmp_path, CXX="no-such-compiler").communicate()
    summary = json.loads(output)
    assert errors.startswith("device: cpu")
    assert errors.count("scan path runs") == 1
    assert "\x1b" not in errors
    assert summary["plan"]["kernel"] == "scan"
    assert summary["test"]["mse"] < summary["baselines"]["seasonal"]["mse"] / 10


@pytest.mark.slow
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
    assert process.returncode == 0
    for words in ("━", "examples/s", "left"):
        assert words in shown.decode()


@pytest.mark.parametrize(
    "delay", [0.1, pytest.param(0.5, marks=pytest.mark.slow), pytest.param(0.9, marks=pytest.mark.slow)]
)
def test_ctrl_c_during_start_up_ends_the_program_without_a_traceback(folder, delay):
    with start("train", "a.yaml", "train.steps=10000000", cwd=folder, PYTHONPROFILEIMPORTTIME="1") as process:
        next(line for line in process.stderr if "numpy" in line)  # the command has begun to import
        threading.Timer(delay, process.send_signal, [signal.SIGINT]).start()
        rest = process.stderr.read()
    assert process.returncode == 130
    assert "Traceback" not in rest


def test_help_does_not_import_jax():
    code = "import sys, rnnjax._src.cli.main as cli; cli.main(['--version']); assert 'jax' not in sys.modules"
    assert subprocess.run([sys.executable, "-c", code], cwd=ROOT).returncode == 0


@pytest.mark.slow
@pytest.mark.parametrize("library", ["flax", "optax"])
def test_a_library_that_cannot_be_imported_is_an_error_with_a_remedy(library, tmp_path):
    (tmp_path / f"{library}.py").write_text(f"raise ImportError('{library} does not fit')")
    process = start("doctor", cwd=tmp_path, PYTHONPATH=f"{tmp_path}{os.pathsep}{ROOT}")
    errors = process.communicate()[1]
    assert process.returncode == 1
    assert "Traceback" not in errors
    assert f"error: {library} does not fit" in errors
    assert "pip check" in errors
