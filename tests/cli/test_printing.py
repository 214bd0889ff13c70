"""Laying out tables for a terminal."""

import pytest

from rnnjax._src.cli.printing import side_by_side


@pytest.mark.parametrize("runs", [1, 2, 9])
@pytest.mark.parametrize("width", [40, 80, 200])
def test_compared_runs_fit_the_terminal_and_lose_nothing(width, runs, monkeypatch):
    monkeypatch.setenv("COLUMNS", str(width))
    rows = [{"run": f"runs/{run}", "data.inputs": "#" * 30 * run, "seed": None, "val_loss": 0.5} for run in range(runs)]
    text = side_by_side(rows)
    assert max(map(len, text.splitlines())) <= width
    assert [word for word in text.split() if word.startswith("runs/")] == [row["run"] for row in rows]
    assert text.count("#") == sum(len(row["data.inputs"]) for row in rows)


def test_runs_that_fit_stand_in_one_table(monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    rows = [{"run": "a", "lr": 0.01}, {"run": "b", "lr": None}]
    assert side_by_side(rows).splitlines() == ["run     a  b", "lr   0.01"]
