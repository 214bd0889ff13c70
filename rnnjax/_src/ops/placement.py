"""Lets a kernel ignore meshes: it always sees arrays that agree in type on how they lie across devices."""

import functools
from collections.abc import Callable
from typing import Any

import jax
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P


def vary_together(tree: Any) -> Any:
    """Inside `shard_map`, marks every leaf as varying over each axis that any leaf varies over.

    A loop's carry and a `custom_vjp` both need it, and its transpose is what sums a replicated weight's gradient.
    """

    def varying(leaf: Any) -> frozenset[Any]:
        return jax.typeof(leaf).manual_axis_type.varying

    axes = frozenset().union(*map(varying, jax.tree.leaves(tree)))
    return jax.tree.map(lambda leaf: jax.lax.pcast(leaf, tuple(sorted(axes - varying(leaf))), to="varying"), tree)


def on_local_rows(function: Callable[[Any, Any], Any], weights: Any, rows: Any) -> Any:
    """Calls `function(weights, rows)`. The leaves of `rows` and of the result lead with the batch axis.

    On a mesh with Explicit axes, each device takes whole weights and the rows that it holds of the first leaf.
    """
    meshes = [jax.typeof(leaf).sharding.mesh for leaf in jax.tree.leaves((rows, weights))]
    mesh = next((each for each in meshes if each.explicit_axes), None)
    if mesh is None:
        return function(weights, rows)
    by_row = P(jax.typeof(jax.tree.leaves(rows)[0]).sharding.spec[0])
    sharded = functools.partial(jax.shard_map, mesh=mesh, axis_names=set(mesh.explicit_axes))
    weights, rows = jax.reshard(weights, NamedSharding(mesh, P())), jax.reshard(rows, NamedSharding(mesh, by_row))
    return sharded(function, in_specs=(P(), by_row), out_specs=by_row)(weights, rows)
