"""Makes the training state on the devices, and moves it between them and the host."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Array, PyTree

from rnnjax._src.data.batching.loader import Loader
from rnnjax._src.engine.averaging import with_averages
from rnnjax._src.engine.sharding import REPLICATED, ROWS
from rnnjax._src.engine.step import Hyper, TrainState, blank_carry
from rnnjax._src.nn.model import ModelCarry
from rnnjax._src.runtime.compilation import Program
from rnnjax._src.runtime.devices import find_devices
from rnnjax._src.runtime.inputs import training_loader
from rnnjax._src.runtime.job import Job
from rnnjax._src.runtime.programs import Programs
from rnnjax._src.runtime.shardings import ArraySharding

Arrays = dict[str, np.ndarray]


class HostState(NamedTuple):
    """One trial's training state as whole arrays on the host, in a form that does not depend on the plan."""

    params: Arrays
    optimizer: Arrays
    carry: Arrays  # by flat name, and only the batch's own rows: how many slots pad it depends on the plan


def group_hyper(programs: Programs, job: Job) -> Hyper:
    """Returns the job's traced values with the axis of trials. A job with one set gives it to every trial."""
    return jax.tree.map(lambda value: np.broadcast_to(value, programs.trial_axis.shape), job.hyper)


def zero_carry(programs: Programs, loader: Loader) -> ModelCarry:
    """Returns zeros on the host, shaped like the carry between the loader's batches. Most data has none."""
    examples = loader.examples
    if not examples.layout.carried:
        return {}
    ctx = programs.learner(examples.layout).ctx
    carry = blank_carry(programs.bundle.network, programs.bundle.task, examples.abstract_batch(loader.slots), ctx)
    return jax.tree.map(lambda leaf: np.zeros((*programs.trial_axis.shape, *leaf.shape), leaf.dtype), carry)


def _init_whole(programs: Programs, job: Job) -> Callable[[Hyper, dict[str, Array]], TrainState]:
    return programs.trial_axis.vmap(programs.learner(job.dataset.splits["train"].layout).init, (0, None))


def _given_weights(programs: Programs, job: Job, *, on_host: bool) -> dict[str, PyTree]:
    """Returns the weights that training starts from in place of random ones: those on the host, or all others."""
    given = job.bundle.network.given() | job.inherited
    return {name: array for name, array in given.items() if programs.shardings.params[name].on_host == on_host}


def compile_init(programs: Programs, job: Job) -> Program:
    """Compiles the program that draws the state of step 0. Each device computes only its own shards."""
    shardings = programs.shardings.of_state()

    def init(hyper: Hyper, given: dict[str, Array]) -> TrainState:
        return jax.tree.map(ArraySharding.stored, shardings, _init_whole(programs, job)(hyper, given))

    return programs.compile(
        init,
        name="init",
        args=(group_hyper(programs, job), _given_weights(programs, job, on_host=False)),
        in_specs=(REPLICATED, REPLICATED),
        out_specs=jax.tree.map(lambda sharding: sharding.spec, shardings),
        by_shard=False,
    )


def init_state(programs: Programs, job: Job) -> TrainState:
    """Draws the state of step 0."""
    arguments = (group_hyper(programs, job), _given_weights(programs, job, on_host=False))
    state = compile_init(programs, job)(*programs.placement.put(arguments))

    table = programs.shardings.table
    if table and programs.shardings.params[table.name].on_host:
        init_table = jax.jit(lambda hyper, given: _init_whole(programs, job)(hyper, given).params[table.name])
        with jax.default_device(find_devices("cpu")[0]):
            state.params[table.name] = np.array(init_table(job.hyper, _given_weights(programs, job, on_host=True)))
        for name, sharding in programs.shardings.optimizer.items():
            if sharding.on_host:
                state.optimizer[name] = np.zeros(sharding.shape, sharding.dtype)
    return state._replace(carry=programs.placement.put(zero_carry(programs, training_loader(programs, job)), ROWS))


def _flat_name(path: jax.tree_util.KeyPath) -> str:
    return jax.tree_util.keystr(path, simple=True, separator="/")


def _batch_rows(programs: Programs, job: Job) -> tuple[slice, ...]:
    """Returns the index of a carry's real rows, without the slots that pad the batch."""
    every_trial = [slice(None)] * len(programs.trial_axis.shape)
    return (*every_trial, slice(job.batch))


def place_state(programs: Programs, job: Job, step: int, trials: Sequence[HostState]) -> TrainState:
    """Puts the states of trials that are at the same step on the devices. The given arrays stay as they are."""
    stacked = programs.trial_axis.stack(trials)

    def filled(path: jax.tree_util.KeyPath, zeros: np.ndarray) -> np.ndarray:
        if zeros.size:  # a checkpoint leaves out empty arrays
            zeros[_batch_rows(programs, job)] = stacked.carry[_flat_name(path)]
        return zeros

    def placed(sharding: ArraySharding, array: np.ndarray) -> Array | np.ndarray:
        return sharding.place(array, programs.placement, writable=True)

    steps = np.full(programs.trial_axis.shape, step, np.int32)
    on_host: PyTree = TrainState(steps, stacked.params, stacked.optimizer, carry={})  # type: ignore[arg-type]
    state = jax.tree.map(placed, programs.shardings.of_state(), on_host)
    carry = jax.tree.map_with_path(filled, zero_carry(programs, training_loader(programs, job)))
    return state._replace(carry=programs.placement.put(carry, ROWS))


def _fetch(programs: Programs, shardings: dict[str, ArraySharding], arrays: dict[str, Array], release: bool) -> Arrays:
    fetched = {}
    for name, sharding in shardings.items():
        fetched[name] = sharding.fetch(arrays[name], programs.placement)
        if release:
            del arrays[name]
    return fetched


def fetch_params(programs: Programs, state: TrainState) -> list[Arrays]:
    """Returns each trial's weights, or their averages. They may share memory with the state, until the next update."""
    params = with_averages(state.params, state.optimizer)
    return programs.trial_axis.unstack(_fetch(programs, programs.shardings.params, params, release=False))


def fetch_state(programs: Programs, job: Job, state: TrainState, *, release: bool = False) -> list[HostState]:
    """Returns each trial's state. It may share memory with the devices' state, which the next update overwrites.

    With `release`, each array is taken out of `state` as soon as the host has it, so the two are never both whole.
    """
    params = _fetch(programs, programs.shardings.params, state.params, release)
    optimizer = _fetch(programs, programs.shardings.optimizer, state.optimizer, release)
    carry = {
        _flat_name(path): programs.placement.fetch(leaf)[_batch_rows(programs, job)]
        for path, leaf in jax.tree.leaves_with_path(state.carry)
    }
    return programs.trial_axis.unstack(HostState(params, optimizer, carry))
