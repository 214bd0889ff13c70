"""The cache stays within its limit, and only what rnnjax made is ever removed from it."""

import json
import os
import time

import pytest

import rnnjax
from rnnjax._src.base import cache_size
from rnnjax._src.cli.main import main


@pytest.fixture
def write(tmp_path, monkeypatch):
    monkeypatch.setenv("RNNJAX_CACHE_DIR", str(tmp_path))

    def write(name, idle_hours):
        file = tmp_path / name
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(bytes(1000))
        for path in (file, file.parent):
            os.utime(path, (time.time() - 3600 * idle_hours,) * 2)
        return file

    return write


def test_the_longest_unused_go_first_and_what_may_be_in_use_stays(write, monkeypatch):
    oldest = write(f"data/{'a' * 32}/values", 50)
    older = write(f"xla-1/jit_f-{'b' * 64}-cache", 40)
    newer = write(f"native/handler-{'c' * 16}.so", 30)
    in_use = [write(f"plans/plan-{'d' * 32}.json", 0), write("sweeps/rnnjax-temporary-abcd_123/journal.log", 60)]
    in_use.append(write(f"data/{'e' * 32}/values", 45))  # the latest data
    monkeypatch.setenv("RNNJAX_CACHE_LIMIT", "3.5kB")
    cache_size.keep_cache_within_limit()
    assert [file.exists() for file in (oldest.parent, older, newer)] == [False, False, True]

    monkeypatch.setenv("RNNJAX_CACHE_LIMIT", "1B")
    cache_size.keep_cache_within_limit()
    assert newer.exists()  # it was checked a moment ago
    cache_size.shrink_cache(1)
    assert [file.exists() for file in (newer, *in_use)] == [False, True, True, True]


def test_the_command_shows_and_clears_the_cache_but_not_a_users_files(write, capsys):
    ours = write(f"data/{'a' * 32}/values", 0)
    names = ["data/sales.csv", "data/ticks_1700000000000000.csv", "sweeps/tmp_results/a", f"sweeps/run-{'a' * 40}/a"]
    theirs = [write(name, 999) for name in (*names, f"results/{'a' * 32}", f"plans/{'a' * 40}.txt")]
    assert main(["cache", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["by_kind"] == {"prepared data": 1000}
    assert main(["cache", "--clear"]) == 0
    assert "Removed" in capsys.readouterr().out
    assert not ours.exists()
    assert all(file.exists() for file in theirs)


@pytest.mark.parametrize(
    "name",
    [
        f"handler-{'a' * 16}-{'b' * 16}.so",
        f"handler-{'a' * 16}.{'b' * 16}.partial",
        f"cell-{'a' * 15}.cc",
        f"cell-{'a' * 15}.{'b' * 16}.agreed",
        *(f"sm_90-{'a' * 16}.{suffix}" for suffix in ("cubin", "json", "cu", "log")),
        f"first-use-{'a' * 24}.agreed",
    ],
)
def test_clearing_removes_what_the_native_kernels_store(write, name):
    file = write(f"native/{name}", 0)
    cache_size.clear_cache()
    assert not file.exists()


def test_a_limit_that_is_no_size_is_named(monkeypatch):
    monkeypatch.setenv("RNNJAX_CACHE_LIMIT", "lots")
    with pytest.raises(rnnjax.ConfigError, match="RNNJAX_CACHE_LIMIT: expected a size"):
        cache_size.keep_cache_within_limit()
