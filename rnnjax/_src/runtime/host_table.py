"""A sparse embedding that lives on the host, of which a program is given only the rows that its batch touches."""

from typing import TypeVar

import jax
import numpy as np
from jaxtyping import Array, Int, PyTree

from rnnjax._src.data.batching.loader import Loader
from rnnjax._src.engine.sharding import REPLICATED, Placement
from rnnjax._src.runtime.compilation import Program
from rnnjax._src.runtime.inputs import block_specs
from rnnjax._src.runtime.programs import Programs

Tree = TypeVar("Tree")


def compile_touched_ids(programs: Programs, loader: Loader) -> Program | None:
    """Compiles the program that lists the table rows of a batch, or returns None if no table is on the host."""
    if programs.plan.embedding != "host":
        return None
    layout = loader.examples.layout
    return programs.compile(
        programs.learner(layout).touched,
        name=("touched", layout),
        args=loader.abstract_block(),
        in_specs=block_specs(programs.plan),
        out_specs=REPLICATED,
    )


def abstract_arguments(programs: Programs, shardings: PyTree, loader: Loader) -> PyTree:
    """Returns the shapes in which a program gets the arrays of these shardings, with the loader's batches."""
    touched_ids = compile_touched_ids(programs, loader)
    host_rows = touched_ids.compiled.out_info.shape[0] if touched_ids else 0
    return jax.tree.map(lambda sharding: sharding.abstract(host_rows), shardings)


def gather_rows(tree: Tree, ids: Int[np.ndarray, " rows"], placement: Placement) -> Tree:
    """Replaces each array that lives on the host by these rows of it, on the devices."""

    def rows_of(array: Array | np.ndarray) -> Array:
        if isinstance(array, np.ndarray):
            return placement.put(array.take(ids, axis=0, mode="clip"))
        return array

    return jax.tree.map(rows_of, tree)


def scatter_rows(before: Tree, after: Tree, ids: Int[np.ndarray, " rows"]) -> Tree:
    """Returns `after`, with its updated rows written back into the host arrays of `before`, in place."""

    def merged(stored: Array | np.ndarray, updated: Array) -> Array | np.ndarray:
        if not isinstance(stored, np.ndarray):
            return updated
        real = np.searchsorted(ids, len(stored))  # the ids are sorted, and padded with one past the last row
        stored[ids[:real]] = np.asarray(updated)[:real]
        return stored

    return jax.tree.map(merged, before, after)
