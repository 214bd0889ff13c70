"""Divides this machine among a sweep's workers: how many there are, and which GPUs, cores and memory each gets."""

import dataclasses
import os
from typing import NamedTuple

import jax

from rnnjax._src.base.arithmetic import ceil_div
from rnnjax._src.base.hardware import allowed_cores, cores, free_host_bytes, thread_variables
from rnnjax._src.base.log import note
from rnnjax._src.base.wording import plural
from rnnjax._src.planner.memory import FREE_SHARE
from rnnjax._src.runtime import nvml
from rnnjax._src.runtime.cuda_release import installed_releases
from rnnjax._src.runtime.device_memory import PREALLOCATE, free_bytes, held_bytes
from rnnjax._src.runtime.devices import describe, find_devices
from rnnjax._src.runtime.visible_gpus import visible_gpus
from rnnjax._src.sweep.space import Space

PROCESS_BYTES = 600 * 2**20
PROCESS_BYTES_PER_PARAMETER = 64  # of the largest model
WORTH_A_PROCESS_S = 5.0
MOST_HELD_SHARE = 0.5  # of JAX's limit on a GPU; if this process holds more, a worker would have too little


class Machine(NamedTuple):
    """What a sweep can train on.

    Attributes:
        devices: those that this process has opened.
        gpus: CUDA's numbers for all GPUs of the sweep, whether this process has opened them or not.
    """

    devices: list[jax.Device]
    gpus: list[int]


def open_machine(wanted: str, *, owns_process: bool) -> Machine:
    """Starts JAX for a value of `execution.device`. A process of our own leaves several GPUs to its workers.

    JAX opens every GPU that it sees, and for good. The first one is enough to score the kept runs on, and where only
    one process may open a GPU, the CPU has to do.
    """
    if not (owns_process and wanted in ("auto", "gpu", "cuda") and _jax_would_open_several_gpus()):
        devices = find_devices(wanted)
        return Machine(devices, [device.local_hardware_id for device in devices if device.platform == "gpu"])

    every_gpu = list(range(len(visible_gpus())))
    if _is_exclusive(0):
        jax.config.update("jax_platforms", "cpu")
        note("only one process may open each GPU here, so the kept runs get their test scores on the CPU.")
        return Machine(find_devices("auto"), every_gpu)
    jax.config.update("jax_cuda_visible_devices", "0")
    devices = find_devices(wanted)
    return Machine(devices, every_gpu if devices[0].platform == "gpu" else [])


def _jax_would_open_several_gpus() -> bool:
    platforms = jax.config.values["jax_platforms"] or "cuda"
    if not {"cuda", "gpu"} & set(platforms.split(",")) or jax.config.values["jax_cuda_visible_devices"] != "all":
        return False
    return bool(installed_releases()) and len(visible_gpus()) > 1


def _is_exclusive(gpu: int) -> bool:
    return gpu < len(visible_gpus()) and visible_gpus()[gpu].is_exclusive


class WorkerSlot(NamedTuple):
    """A worker's part of the machine."""

    environment: dict[str, str]
    cores: list[int]  # empty where the system cannot bind a process to cores


@dataclasses.dataclass(frozen=True, kw_only=True)
class Allotment:
    """How a sweep uses the machine.

    Attributes:
        platform: what the workers train on.
        hardware: those devices in words.
        slots: one for each worker process. With none, this process is the only worker.
        memory_share: the bytes that each worker may plan for, or None if each has its devices to itself.
    """

    platform: str
    hardware: str
    slots: list[WorkerSlot] = dataclasses.field(default_factory=list)
    memory_share: int | None = None

    @property
    def workers(self) -> int:
        """How many workers train at once."""
        return len(self.slots) or 1


def allot(space: Space, machine: Machine) -> Allotment:
    """Gives a sweep its workers: `sweep.workers`, or else as many as the machine holds and the sweep repays."""
    if machine.gpus:
        return _on_gpus(space, machine)
    if machine.devices[0].platform == "cpu":
        return _on_cores(space, machine.devices)
    if (space.spec.workers or 1) > 1:
        note("sweep.workers: only one process can open a TPU, so there is one worker.")
    return _in_this_process(machine.devices[: space.mesh_devices])


def _in_this_process(devices: list[jax.Device]) -> Allotment:
    return Allotment(platform=devices[0].platform, hardware=describe(devices))


def _on_cores(space: Space, devices: list[jax.Device]) -> Allotment:
    spec = space.spec
    if spec.workers:
        workers = min(spec.workers, spec.count)
    elif space.mesh_devices > 1:
        workers = 1
    else:
        fitting = free_host_bytes() // (PROCESS_BYTES + PROCESS_BYTES_PER_PARAMETER * space.largest.parameters)
        worthwhile = 1 + int(spec.count * space.trial_seconds * cores() / WORTH_A_PROCESS_S)
        workers = min(cores(), spec.count, fitting, worthwhile)
    if workers <= 1:
        return _in_this_process(devices[: space.mesh_devices])

    environment = {"JAX_PLATFORMS": "cpu"}
    if space.mesh_devices > 1:
        environment["JAX_NUM_CPU_DEVICES"] = str(len(devices))
    return Allotment(
        platform="cpu",
        hardware=describe(devices[: space.mesh_devices]),
        slots=[_slot(number, workers, environment) for number in range(workers)],
        memory_share=int(FREE_SHARE * free_host_bytes() / workers),
    )


def _on_gpus(space: Space, machine: Machine) -> Allotment:
    """Gives each worker a group of GPUs that is as large as a trial's mesh. More workers than groups share them."""
    spec = space.spec
    opened = [device for device in machine.devices if device.platform == "gpu"]
    taken = [device.local_hardware_id for device in opened if _is_taken(device)]
    gpus = [gpu for gpu in machine.gpus if gpu not in taken]
    size = min(space.mesh_devices, len(machine.gpus))  # a trial whose mesh is larger fails, and says so
    workers = min(spec.workers or len(machine.gpus) // size, spec.count)

    if taken or any(map(_is_exclusive, gpus)):
        possible = max(len(gpus) // size, 1)
        if possible < workers:
            note(f"there can be only {plural(possible, 'worker')}, since {_why_fewer_workers(taken)}.")
            workers = possible
    mesh = space.execution.mesh
    if mesh.data == -1 and mesh.fsdp > 1:  # such a mesh takes all the GPUs that its worker has
        size *= max(len(gpus) // size // workers, 1)
    if workers == 1 and len(opened) >= size:
        return _in_this_process(opened[:size])

    if len(gpus) < size:  # no whole mesh is left, so the worker makes do with the memory that is
        gpus = machine.gpus
    groups = [gpus[first : first + size] for first in range(0, len(gpus) - size + 1, size)][:workers]
    used = [gpu for group in groups for gpu in group]
    kind = opened[0].device_kind if opened else visible_gpus()[used[0]].name
    memory_share = None
    if workers > len(groups):
        cards = filter(None, map(nvml.memory, used))
        free = min([free_bytes(opened[0]), *(card.free for card in cards)])
        memory_share = int(FREE_SHARE * free / ceil_div(workers, len(groups)))
    return Allotment(
        platform="gpu",
        hardware=f"gpu x {len(used)} ({kind})" if len(used) > 1 else f"gpu ({kind})",
        slots=[_slot(number, workers, _showing_only(groups[number % len(groups)])) for number in range(workers)],
        memory_share=memory_share,
    )


def _is_taken(device: jax.Device) -> bool:
    """Says whether this process, which has opened a GPU, keeps a worker from using it."""
    limit = (device.memory_stats() or {}).get("bytes_limit")
    return _is_exclusive(device.local_hardware_id) or bool(limit and held_bytes(device) > MOST_HELD_SHARE * limit)


def _why_fewer_workers(taken: list[int]) -> str:
    if not taken:
        return "only one process may open each GPU here"
    if any(map(_is_exclusive, taken)):
        return "this process has opened GPUs that only one may open. `rnnjax sweep` leaves them to its workers"
    return (
        f"this process holds most of the memory of {plural(len(taken), 'GPU')}, and JAX never gives it back. Start "
        f"Python anew with {PREALLOCATE}=false, or run `rnnjax sweep`"
    )


def _showing_only(gpus: list[int]) -> dict[str, str]:
    """Returns the environment of a process that sees only these of our GPUs."""
    visible = os.getenv("CUDA_VISIBLE_DEVICES")
    names = [visible.split(",")[gpu].strip() if visible else str(gpu) for gpu in gpus]
    return {"CUDA_VISIBLE_DEVICES": ",".join(names), PREALLOCATE: "false"}


def _slot(number: int, workers: int, environment: dict[str, str]) -> WorkerSlot:
    """Gives the worker of that number an equal share of the cores, and of a quota that allows fewer than all."""
    allowed = allowed_cores()
    if cores() < len(allowed):
        environment = environment | thread_variables(max(cores() // workers, 1))
    first = number * len(allowed) // workers
    stop = (number + 1) * len(allowed) // workers
    return WorkerSlot(environment, allowed[first : max(stop, first + 1)])
