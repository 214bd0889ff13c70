import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from promises import make_kinds, make_stored, surface

import rnnjax
from rnnjax._src.cli.main import main
from rnnjax._src.storage.format import FORMAT_VERSION

pytestmark = pytest.mark.usefixtures("quick_compile")


def test_the_public_surface_is_that_of_the_snapshot():
    promised, present = set(surface.FILE.read_text().splitlines()), set(surface.surface())
    assert not promised - present, "programs rely on these, so they must stay"
    assert not present - promised, "new and public for good: if that is meant, run tests/promises/surface.py"


@pytest.fixture(params=range(1, FORMAT_VERSION + 1), ids="format{}".format)
def expected(request, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).with_name(f"format{request.param}"), tmp_path / "stored"))
    return json.loads(Path("expected.json").read_text())


@pytest.mark.parametrize("name", ["table", "text", "sweep"])
def test_what_was_stored_opens_whole_predicts_and_resumes(name, expected, capsys):
    opened = rnnjax.Sweep.load(name) if name == "sweep" else rnnjax.load(name)
    run = opened.runs[opened.best["id"]] if name == "sweep" else opened
    assert opened.summary == expected[name]["summary"] and list(run.history["step"]) == [4, 8, 12]
    assert opened.path == Path(name) and run.params and run.config.train.steps == 12
    np.testing.assert_allclose(make_stored.answers(name, run), expected[name]["answers"], rtol=1e-4)
    np.testing.assert_allclose(make_stored.resumed(name, name), expected[name]["resumed"], rtol=1e-3)
    assert "damaged" not in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize("name", make_kinds.CONFIGS)
def test_a_stored_run_of_each_kind_opens_whole_scores_and_resumes(name, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(shutil.copytree(make_kinds.FOLDER, tmp_path / "stored"))
    expected = json.loads(Path("expected.json").read_text())[name]
    run = rnnjax.load(name, **make_kinds.own_code(name))
    assert run.summary == expected["summary"]
    np.testing.assert_allclose(make_kinds.answers(name, run), expected["answers"], rtol=1e-4)
    np.testing.assert_allclose(make_kinds.resumed(name, name), expected["resumed"], rtol=1e-3)
    assert "damaged" not in capsys.readouterr().err


@pytest.mark.parametrize(
    "file, commands",
    [
        ("table/meta.json", ["eval table", "predict table table.csv", "train table.yaml --out table --resume"]),
        ("sweep/sweep.json", ["sweep sweep.yaml --out sweep --resume"]),
    ],
)
def test_a_newer_format_is_refused_and_left_as_it_is(file, commands, expected, capsys):
    Path(file).write_text(re.sub(r'version": \d+', f'version": {FORMAT_VERSION + 1}', Path(file).read_text()))
    before = {each: each.read_bytes() for each in Path().rglob("[!.]*") if each.is_file()}
    for command in commands:
        assert main(command.split()) == 2 and "Upgrade rnnjax" in capsys.readouterr().err
    assert before == {each: each.read_bytes() for each in Path().rglob("[!.]*") if each.is_file()}


@pytest.mark.parametrize(
    "file, old, new, command, words",
    [
        ("table/config.yaml", "window: 6", "window: 7", "eval table", "data.window was 6 in training"),
        ("table/meta.json", "window: 6", "window: 7", "eval table", "meta.json is missing or damaged"),
        ("sweep/journal.log", '"steps":12', '"steps":13', "sweep sweep.yaml --out sweep --resume", "line is damaged"),
        ("sweep/sweep.json", "", "", "eval sweep", "is a sweep"),
    ],
)
def test_one_bit_that_makes_another_valid_value_is_noticed(file, old, new, command, words, expected, capsys):
    Path(file).write_text(Path(file).read_text().replace(old, new, 1))
    assert main(command.split()) == 2 and words in capsys.readouterr().err
