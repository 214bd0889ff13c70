"""What a run imports, and what it needs of the system: no part that only Unix has, and no compiler on the PATH."""

import json
import os
import subprocess
import sys

import pytest
from helpers import ROOT, config, hourly, start

pytestmark = pytest.mark.slow

# Python runs this at the start of every process, a sweep's workers included. Other libraries have their own ways on
# Windows, which cannot be had here, so the modules and calls are hidden only from rnnjax.
WITHOUT_UNIX = """
import builtins, mmap, os, signal, subprocess, sys, types

def without(module, *names):
    class Stripped(types.ModuleType):
        def __getattr__(self, name):
            if name.startswith(names):
                raise AttributeError(name)
            return getattr(module, name)
    return Stripped(module.__name__)

def popen(*arguments, **keywords):
    assert not {"pass_fds", "preexec_fn", "start_new_session"} & keywords.keys()
    return subprocess.Popen(*arguments, **keywords)

stripped = {
    "os": without(os, "fork", "register_at_fork", "sched_", "posix_", "getuid", "killpg", "setsid", "sysconf", "uname"),
    "mmap": without(mmap, "MADV_", "MAP_", "PROT_"),
    "signal": without(signal, "SIGKILL", "SIGHUP", "SIGUSR", "SIGALRM", "SIGPIPE", "pthread_", "alarm"),
    "subprocess": without(subprocess),
}
stripped["subprocess"].Popen = popen
real_import = builtins.__import__

def import_without_unix(name, importer=None, *rest, **keywords):
    if importer and importer.get("__name__", "").startswith("rnnjax"):
        if name in ("resource", "fcntl", "pwd", "grp", "termios"):
            raise ModuleNotFoundError(name)
        if name in stripped:
            return stripped[name]
    return real_import(name, importer, *rest, **keywords)

def no_descriptor_paths(event, arguments):
    assert not (event == "open" and str(arguments[0]).startswith("/dev/fd")), arguments

builtins.__import__ = import_without_unix
sys.addaudithook(no_descriptor_paths)
"""


def succeeded(*arguments, cwd, **variables):
    process = start(*arguments, "--json", cwd=cwd, **variables)
    output, errors = process.communicate()
    assert process.returncode == 0, errors
    return json.loads(output)


def test_a_run_in_memory_on_arrays_imports_no_library_that_it_does_not_need():
    program = (
        "import sys, numpy, rnnjax; x = numpy.random.rand(40, 5, 2); "
        "rnnjax.train({'train': {'steps': 200, 'eval_every': 50}}, data=(x, x.sum((1, 2)))).predict(x); "
        "print(sorted({'orbax.checkpoint', 'grain', 'pandas', 'matplotlib', 'optuna'} & sys.modules.keys()))"
    )
    env = {**os.environ, "PYTHONPATH": str(ROOT)}
    assert subprocess.check_output([sys.executable, "-c", program], env=env, text=True) == "[]\n"


def test_train_predict_and_sweep_need_nothing_that_only_unix_has(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(WITHOUT_UNIX)
    hourly().to_csv(tmp_path / "a.csv", index=False)
    settings = config(data={"path": "a.csv", "targets": "load", "window": 4})
    settings["sweep"] = {"space": {"model.encoder.size": [3, 4]}, "workers": 2, "trials": 2}
    (tmp_path / "a.yaml").write_text(json.dumps(settings))
    here = {"cwd": tmp_path, "PYTHONPATH": os.pathsep.join([str(tmp_path), str(ROOT)])}
    assert succeeded("train", "a.yaml", "--out", "run", **here)["timing"]["process_peak_bytes"] > 0
    assert succeeded("predict", "run", "a.csv", **here)["rows"] == 1
    assert [trial["state"] for trial in succeeded("sweep", "a.yaml", **here)["trials"]] == ["complete"] * 2


def test_the_compiler_extra_builds_the_kernel_with_no_compiler_on_the_path(tmp_path):
    pytest.importorskip("ziglang")
    arguments = ("train", "quickstart", "train.steps=20", "execution.kernel=fused")
    bundled = succeeded(*arguments, cwd=tmp_path, PATH="", CXX="")
    assert bundled["test"]["loss"] == pytest.approx(succeeded(*arguments, cwd=tmp_path)["test"]["loss"], rel=1e-4)
