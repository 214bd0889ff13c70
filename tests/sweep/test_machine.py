"""How a sweep divides a machine among its workers, on made-up cards and quotas."""

import json
import subprocess
import sys
from types import SimpleNamespace

import jax
import numpy as np
import pytest
from helpers import ROOT, config, sequences
from mock_gpus import GIB, Card, install

import rnnjax
from rnnjax._src.base import hardware, quotas
from rnnjax._src.config.sections import ExecutionSpec, MeshSpec
from rnnjax._src.sweep import machine
from rnnjax._src.sweep.machine import Machine, allot, open_machine

IDLE = Card()
PREALLOCATED = Card(pool_gib=30)
AFTER_A_SMALL_RUN = Card(pool_gib=1)
EXCLUSIVE = Card(exclusive=True)


def space(workers=None, trials=32, **mesh):
    mesh = MeshSpec(**mesh)
    return SimpleNamespace(
        spec=SimpleNamespace(workers=workers, count=trials),
        execution=ExecutionSpec(mesh=mesh),
        mesh_devices=max(mesh.data, 1) * mesh.fsdp,
        largest=SimpleNamespace(parameters=1000),
        trial_seconds=100.0,
    )


def shown(allotment):
    return [slot.environment["CUDA_VISIBLE_DEVICES"] for slot in allotment.slots]


@pytest.mark.parametrize(
    "cards, sweep, groups, noted",
    [
        ([IDLE], space(), [], ""),
        ([IDLE] * 4, space(), ["0", "1", "2", "3"], ""),
        ([IDLE] * 4, space(trials=2), ["0", "1"], ""),
        ([IDLE] * 2, space(workers=3), ["0", "1", "0"], ""),
        ([IDLE] * 4, space(data=2), ["0,1", "2,3"], ""),
        ([IDLE] * 5, space(fsdp=2), ["0,1", "2,3"], ""),
        ([IDLE] * 8, space(workers=2, fsdp=2), ["0,1,2,3", "4,5,6,7"], ""),
        ([IDLE] * 8, space(data=2, fsdp=2), ["0,1,2,3", "4,5,6,7"], ""),
        ([IDLE] * 2, space(workers=2, data=2), ["0,1", "0,1"], ""),
        ([IDLE] * 4, space(data=4), [], ""),
        ([IDLE] * 2, space(data=4), [], ""),
        ([AFTER_A_SMALL_RUN, IDLE], space(), ["0", "1"], ""),
        ([PREALLOCATED], space(), [], ""),
        ([PREALLOCATED], space(workers=2), [], "holds most of the memory of 1 GPU"),
        ([PREALLOCATED, IDLE, IDLE], space(), ["1", "2"], "holds most of the memory of 1 GPU"),
        ([PREALLOCATED] * 4, space(data=2), [], "holds most of the memory of 4 GPUs"),
        ([EXCLUSIVE] * 2, space(), [], "`rnnjax sweep` leaves them"),
    ],
)
def test_workers_get_groups_of_the_gpus_that_this_process_leaves(monkeypatch, capsys, cards, sweep, groups, noted):
    devices = install(monkeypatch, cards)
    assert shown(allot(sweep, Machine(devices, list(range(len(cards)))))) == groups
    printed = capsys.readouterr().err
    assert noted in printed
    assert bool(noted) == bool(printed)


def test_a_group_is_named_as_the_user_has_named_its_gpus(monkeypatch):
    devices = install(monkeypatch, [IDLE] * 4)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "5,2, GPU-a1,7")
    assert shown(allot(space(data=2), Machine(devices, [0, 1, 2, 3]))) == ["5,2", "GPU-a1,7"]


def test_workers_that_share_gpus_plan_for_what_is_free_on_the_fullest(monkeypatch):
    devices = install(monkeypatch, [IDLE, Card(others_gib=30)])
    assert allot(space(workers=4), Machine(devices, [0, 1])).memory_share == pytest.approx(0.9 * 5 * GIB)
    assert allot(space(), Machine(devices, [0, 1])).memory_share is None


@pytest.mark.parametrize(
    "card, owns_process, sweep, opened, groups",
    [
        (IDLE, True, space(), 1, ["0", "1", "2"]),
        (IDLE, True, space(workers=1), 1, []),
        (IDLE, True, space(data=3), 1, ["0,1,2"]),
        (PREALLOCATED, True, space(data=3), 1, ["0,1,2"]),
        (EXCLUSIVE, True, space(), 0, ["0", "1", "2"]),
        (EXCLUSIVE, True, space(workers=5), 0, ["0", "1", "2"]),
        (EXCLUSIVE, True, space(workers=1), 0, ["0"]),
        (IDLE, False, space(), 3, ["0", "1", "2"]),
    ],
)
def test_the_command_line_leaves_the_gpus_to_its_workers(monkeypatch, card, owns_process, sweep, opened, groups):
    gpus = install(monkeypatch, [card] * 3)
    options = {"jax_platforms": None, "jax_cuda_visible_devices": "all"}

    def start_jax(wanted):
        if options["jax_platforms"] == "cpu":
            return jax.devices("cpu")
        visible = options["jax_cuda_visible_devices"]
        return gpus if visible == "all" else [gpus[int(number)] for number in visible.split(",")]

    monkeypatch.setattr(
        machine, "jax", SimpleNamespace(config=SimpleNamespace(values=options, update=options.__setitem__))
    )
    monkeypatch.setattr(machine, "find_devices", start_jax)
    monkeypatch.setattr(machine, "installed_releases", lambda: [13])
    found = open_machine("auto", owns_process=owns_process)
    assert sum(device.platform == "gpu" for device in found.devices) == opened
    assert shown(allot(sweep, found)) == groups


@pytest.mark.parametrize("cores, room_gib, threads", [(4, 64, ["1"] * 4), (8, 1.5, ["4"] * 2), (1, 64, [])])
def test_workers_on_a_cpu_stay_within_a_containers_quotas(monkeypatch, cores, room_gib, threads):
    for module in (hardware, machine):
        monkeypatch.setattr(module, "allowed_cores", lambda: list(range(64)))
    monkeypatch.setattr(hardware, "_cpu_quota", lambda: cores)
    monkeypatch.setattr(hardware.psutil, "virtual_memory", lambda: SimpleNamespace(available=512 * GIB))
    monkeypatch.setattr(quotas, "memory_room", lambda: int(room_gib * GIB))
    allotment = allot(space(), Machine(jax.devices(), []))
    assert [slot.environment["PJRT_NPROC"] for slot in allotment.slots] == threads
    assert (allotment.memory_share or 0) * allotment.workers < room_gib * GIB


SWEEP = {"sampler": "grid", "space": {"optimizer.lr": [0.01, 0.1]}, "keep": 0}


@pytest.mark.slow
def test_several_workers_train_on_a_mesh_each():
    alone = rnnjax.sweep(config(sweep=SWEEP | {"workers": 1}), data=sequences())
    on_meshes = rnnjax.sweep(config(execution={"mesh": {"data": 2}}, sweep=SWEEP | {"workers": 2}), data=sequences())
    assert list(on_meshes.results["value"]) == pytest.approx(list(alone.results["value"]), rel=1e-5)


BEFORE_JAX_STARTS = """
import os, sys
import jax
from jax._src import xla_bridge
from rnnjax._src.cli.main import main
from rnnjax._src.runtime.visible_gpus import Gpu
from rnnjax._src.sweep import machine

def start_jax(wanted):
    print(xla_bridge.backends_are_initialized(), jax.config.values["jax_cuda_visible_devices"], file=sys.__stdout__)
    print(os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"], file=sys.__stdout__, flush=True)
    os._exit(0)

machine.installed_releases = lambda: [13]
machine.visible_gpus = lambda: [Gpu("Tesla T4", "0000:01:00.0", is_exclusive=False)] * 2
machine.find_devices = start_jax
main(["sweep", "a.yaml", "--out", "out"])
"""


@pytest.mark.slow
def test_the_command_line_hides_the_gpus_before_jax_starts(tmp_path, monkeypatch):
    np.savez(tmp_path / "a.npz", **sequences())
    (tmp_path / "a.yaml").write_text(json.dumps(config(data={"path": "a.npz"}, sweep=SWEEP)))
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    for name in ("JAX_PLATFORMS", "XLA_PYTHON_CLIENT_PREALLOCATE"):
        monkeypatch.delenv(name, raising=False)
    printed = subprocess.check_output([sys.executable, "-c", BEFORE_JAX_STARTS], cwd=tmp_path, text=True)
    assert printed.split() == ["False", "0", "false"]
