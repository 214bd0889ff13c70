"""The native recurrence of matrix-state cells, which keeps each head's state in a CPU's cache."""

import concurrent.futures
import ctypes
import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from rnnjax._src.base.arithmetic import ceil_div
from rnnjax._src.base.hardware import cores
from rnnjax._src.base.log import note_once
from rnnjax._src.ops.build import BuildError
from rnnjax._src.ops.cpu import library, toolchain
from rnnjax._src.ops.matrix.recurrence import Coefficients, Reads, State, stepwise
from rnnjax._src.ops.native_gradient import with_native_gradient
from rnnjax._src.ops.placement import vary_together

SOURCE = toolchain.SOURCE.with_name("matrix.cc")
CHUNK = 32  # the steps between two saved states
_FORWARD = "rnnjax_matrix_forward"
_BACKWARD = "rnnjax_matrix_backward"
_MOST_LANES = 16  # a state is padded to whole vectors, which have at most so many floats
_TOLERANCE = 1e-4


def _call(target: str, operands: PyTree[Array], results: PyTree, settings: Sequence[int]) -> PyTree[Array]:
    """Calls a handler on the leaves of the operands, and returns results that are shaped like those given."""
    like, structure = jax.tree.flatten(results)
    types = [jax.ShapeDtypeStruct(leaf.shape, jnp.float32) for leaf in like]
    handler = jax.ffi.ffi_call(target, types, vmap_method="broadcast_all")
    arrays = vary_together(jax.tree.leaves(operands))
    found, _ = vary_together((handler(*arrays, settings=np.array(settings, np.int64)), arrays))
    return jax.tree.unflatten(structure, found)


@dataclasses.dataclass(frozen=True)
class _Recurrence:
    """The passes of the recurrence, whose operands are (coefficients, state) and whose results are (reads, state)."""

    threads: int

    def definition(self, operands: tuple[Coefficients, State]) -> tuple[Reads, State]:
        return stepwise(*operands)

    def _settings(self, coefficients: Coefficients, saves: bool) -> list[int]:
        """Returns the fields of the struct `Settings` in native/matrix.cc."""
        return [self.threads, CHUNK, coefficients.a is not None, saves]

    def forward(self, operands: tuple[Coefficients, State], save: bool) -> tuple[tuple[Reads, State], list[Array]]:
        coefficients, start = operands
        batch, heads, keys, values = start.shape
        chunks = ceil_div(coefficients.q.shape[1], CHUNK)
        saved = [jax.ShapeDtypeStruct((batch, heads, chunks, values, keys), jnp.float32)] if save else []
        results = ((coefficients.v, start), saved)
        return _call(_FORWARD, operands, results, self._settings(coefficients, save))

    def backward(
        self,
        operands: tuple[Coefficients, State],
        results: tuple[Reads, State],
        saved: list[Array],
        cotangents: tuple[Array | None, Array | None],
        wanted: PyTree[bool],
    ) -> tuple[Coefficients, State]:
        coefficients, _ = operands
        given = [jnp.zeros_like(like) if d is None else d for like, d in zip(results, cotangents, strict=True)]
        settings = self._settings(coefficients, saves=False)
        return _call(_BACKWARD, (coefficients, saved, given), operands, settings)


def recurrence(coefficients: Coefficients, start: State, *, threads: int, only_native: bool) -> tuple[Reads, State]:
    """Returns what each step reads, and the last state. With `only_native`, a derivative that it lacks is an error."""
    return with_native_gradient(_Recurrence(threads), vary_together((coefficients, start)), only_native=only_native)


def scratch_bytes(state_shape: tuple[int, int, int], rows: int) -> int:
    """Returns the memory in which the threads compute a chunk's states again."""
    heads, keys, values = state_shape
    state_bytes = 4 * (keys + _MOST_LANES) * (values + _MOST_LANES)
    states = CHUNK + 2  # the one before the chunk, one after each step, and their gradient
    return states * state_bytes * min(cores(), rows * heads)


def _agrees() -> bool:
    """Compares values and gradients with autodiff, on sizes that fill no whole vector."""
    rng = np.random.default_rng(0)

    def draw(*shape: int) -> Any:
        return rng.uniform(-0.3, 0.3, shape).astype(np.float32)

    q, k, decay, a, b = draw(5, 1, CHUNK + 2, 2, 19)
    operands = (Coefficients(q=q, k=k, v=draw(1, CHUNK + 2, 2, 21), decay=decay + 0.6, a=a, b=b), draw(1, 2, 19, 21))
    passes = _Recurrence(threads=2)

    @jax.jit
    def both(operands: tuple[Coefficients, State]) -> tuple[PyTree[Array], PyTree[Array]]:
        expected, pull_back = jax.vjp(passes.definition, operands)
        results, saved = passes.forward(operands, save=True)
        return (results, passes.backward(operands, results, saved, expected, None)), (expected, *pull_back(expected))

    with jax.default_device(jax.local_devices(backend="cpu")[0]):
        got, expected = map(jax.tree.leaves, jax.device_get(both(operands)))
    return all(
        abs(ours - right).max() <= _TOLERANCE * abs(right).max() for ours, right in zip(got, expected, strict=True)
    )


@functools.cache
def _load() -> ctypes.CDLL:
    recipe = toolchain.recipe(SOURCE)
    loaded = recipe.load()
    for target in (_FORWARD, _BACKWARD):
        jax.ffi.register_ffi_target(target, jax.ffi.pycapsule(loaded[target]), platform="cpu")
    if not library.has_agreed(recipe.identity()):
        with concurrent.futures.ThreadPoolExecutor(1) as pool:  # another thread is outside the caller's trace and mesh
            if not pool.submit(_agrees).result():
                raise BuildError("this compiler's build of it disagrees with autodiff")
        library.remember_agreement(recipe.identity())
    return loaded


@functools.cache
def unavailable() -> str | None:
    """Builds and checks the kernel if need be. If that fails, says so once and returns the reason."""
    try:
        _load()
    except (BuildError, OSError) as error:
        note_once(f"matrix-state cells run on the slower chunkwise kernel, because {error}. {toolchain.REMEDY}")
        return str(error)
    return None
