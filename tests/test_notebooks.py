"""The notebooks run in a real Jupyter kernel, where training can be interrupted and continued."""

import os
import sys
import time

import nbformat
import pytest
from helpers import ROOT
from jupyter_client import KernelManager
from jupyter_client.kernelspec import KernelSpec
from nbclient import NotebookClient

pytestmark = pytest.mark.slow


@pytest.fixture
def manager(monkeypatch):
    """A kernel of this Python, whichever is installed as "python3"."""
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(ROOT), str(ROOT / "tests")]))
    manager = KernelManager()
    manager._kernel_spec = KernelSpec(argv=[sys.executable, "-m", "ipykernel_launcher", "-f", "{connection_file}"])
    yield manager
    if manager.has_kernel:
        manager.shutdown_kernel(now=True)


@pytest.mark.parametrize(
    "name, shown",
    [
        ("forecast", "the model beats it"),
        ("custom_cell", "test MSE 0.00"),
        ("sweep", "18 trials"),
        ("objective", "noise 0.2: the model says 0.2"),
        ("cell_types", "6 trials"),
    ],
)
def test_a_notebook_runs_and_leaves_no_file(name, shown, manager, tmp_path):
    book = nbformat.read(ROOT / "notebooks" / f"{name}.ipynb", 4)
    NotebookClient(book, km=manager, timeout=300, resources={"metadata": {"path": tmp_path}}).execute()
    outputs = [output for cell in book.cells for output in cell.get("outputs", ())]
    assert shown in str(outputs)
    assert not list(tmp_path.iterdir())
    assert sum("image/png" in output.get("data", ()) for output in outputs) == {"forecast": 4, "objective": 1}.get(
        name, 0
    )


def test_an_interrupt_returns_a_run_that_goes_on_to_the_unbroken_result(manager):
    manager.start_kernel()
    client = manager.client()
    client.start_channels()
    client.wait_for_ready(60)

    def run(code, hook=None):
        reply = client.execute_interactive(code, output_hook=hook, timeout=300)["content"]
        assert reply["status"] == "ok", reply

    # The planner would time the long run and not the short one, and two plans round differently.
    run("import rnnjax; from helpers import *; data, plan = sequences(), {'kernel': 'fused', 'micro_batch': 8}")
    run("settings = config(train={'eval_every': 500}, execution=plan)")
    drawn = []

    def interrupt_after_a_redrawing(message):
        if "image/png" in message["content"].get("data", ()):
            drawn.append((message["msg_type"], time.monotonic()))
            if len(drawn) == 2:
                manager.interrupt_kernel()

    run("run = rnnjax.train(settings, data=data, overrides=['train.steps=10000000'])", interrupt_after_a_redrawing)
    assert [kind for kind, _ in drawn[:2]] == ["display_data", "update_display_data"]
    run("stopped_at = run.summary['steps']")
    run("assert 0 < stopped_at < 10**7")
    run("assert run.predict(data['x']).shape == (40,)")
    run("assert 'not finished' in run._repr_html_()")
    run("assert run.evaluate()['test']['count'] == 8")
    run("more = run.train(more_steps=700)")
    run("whole = rnnjax.train(settings, data=data, overrides=[f'train.steps={stopped_at + 700}'])")
    run("assert_same_params(more.params, whole.params)")
    run("assert more.history.equals(whole.history)")
    client.stop_channels()
