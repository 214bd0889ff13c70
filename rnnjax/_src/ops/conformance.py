"""The one check that every kernel must pass, on any device: values and all gradients, against two other answers.

Plain autodiff is compared element by element. The float64 reference is too for values, and along random directions
for each gradient. A problem's flags switch on lengths, resets, dropout and sharding, and a `Case` adds vmap.

The reference knows the classic cells. A problem that brings its `types` may have any cell, and is held to autodiff.
"""

import dataclasses
import functools
import operator
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from jaxtyping import Array, PyTree

from rnnjax._src.base.wording import first_line
from rnnjax._src.ops.classic import classic_kind
from rnnjax._src.ops.dispatch import KERNELS, choose_kernel, run_stack
from rnnjax._src.ops.kernel import REFERENCE_KERNEL, Problem, StackResult
from rnnjax._src.ops.linear.equations import Linear, LinearProbe
from rnnjax._src.ops.reference import reference_stack
from rnnjax._src.ops.samples import Primals, Sample, draw_sample
from rnnjax._src.ops.sequence import Seq

CompilerOptions = Mapping[str, str | int] | None

_VMAP_MEMBERS = 2
_DIRECTIONS_PER_GRADIENT = 2
_COMPLEX_STEP = 1e-30
_REMEMBERED_CASES = 16  # whose expected results are kept while one kernel after another is checked


@dataclasses.dataclass(frozen=True)
class Case(Problem):
    """A problem to check a kernel on, perhaps under `jax.vmap`."""

    vmapped: bool = False


class Results(NamedTuple):
    """What a kernel computes from a sample."""

    values: PyTree[Array]  # the outputs and the final carry
    gradients: Primals


class _Slope(NamedTuple):
    """The true derivative along a direction in one input array."""

    direction: np.ndarray
    slope: float


class _Deviation(NamedTuple):
    """How far one result lies from what it should be. The larger error compares as the greater."""

    error: float
    description: str


def tolerance(dtype: str, platform: str) -> float:
    """Returns the largest relative error that is put down to rounding."""
    if dtype == "float64":
        return 1e-11
    if dtype == "float32" and platform == "cpu":
        return 1e-4
    if dtype == "float32" and platform == "gpu":  # which multiplies in TF32
        return 1.5e-2
    return 1e-1  # for bfloat16, in which a TPU multiplies float32 too


def check(
    kernel: str, problem: Problem, *, device: jax.Device | None = None, compiler_options: CompilerOptions = None
) -> float:
    """Returns the worst relative error over all values and gradients, which is infinite if any is not finite."""
    device = device or jax.local_devices()[0]
    return max(_deviations(kernel, problem, device, compiler_options, against_autodiff=True)).error


def disagreement(
    kernel: str, problem: Problem, *, device: jax.Device | None = None, compiler_options: CompilerOptions = None
) -> str | None:
    """Names the worst result if it is beyond `tolerance`, or returns None if the kernel conforms."""
    device = device or jax.local_devices()[0]
    worst = max(_deviations(kernel, problem, device, compiler_options, against_autodiff=True))
    return _complaint(worst, problem, device)


def quick_disagreement(
    kernel: str, problem: Problem, device: jax.Device, compiler_options: CompilerOptions = None
) -> str | None:
    """Checks a kernel quickly against the reference, on a small problem with the same features.

    Returns:
        What failed, or None if nothing did.
    """
    size = problem.size
    if not KERNELS[kernel].built_for_each_size:
        size = min(size, 8)
    small = dataclasses.replace(
        problem,
        batch=4,
        time=9,
        inputs=min(problem.inputs, 5),
        size=size,
        layers=min(problem.layers, 2),
        platform=device.platform,
        types=None,
    )
    try:
        kernel = choose_kernel(kernel, small)
        if isinstance(small.cell, Linear):
            small = dataclasses.replace(small, cell=LinearProbe())
        elif classic_kind(small.cell) is None:
            return None  # the reference does not know it; a kernel that compiles it holds it to autodiff by itself
        worst = max(_deviations(kernel, small, device, compiler_options, against_autodiff=False))
        return _complaint(worst, small, device)
    except Exception as error:  # a path that is new to a device can fail in any way, and the caller has others
        return f"it failed with {type(error).__name__}: {first_line(error)}"


def values_and_gradients(kernel: str, problem: Problem, sample: Sample) -> Results:
    """Runs a kernel forwards and backwards on a sample."""

    def run(primals: Primals) -> StackResult:
        seq = Seq(primals.x, sample.lengths, sample.resets)
        return run_stack(kernel, problem, primals.weights, seq, primals.carry, sample.masks)

    values, pull_back = jax.vjp(run, sample.primals)
    (gradients,) = pull_back(sample.cotangents)
    return Results(values, gradients)


def _complaint(worst: _Deviation, problem: Problem, device: jax.Device) -> str | None:
    limit = tolerance(problem.dtype, device.platform)
    if worst.error <= limit:
        return None
    return f"{worst.description} by {worst.error:.1e} (relative), where {limit:.1e} is allowed"


def _deviations(
    kernel: str, problem: Problem, device: jax.Device, options: CompilerOptions, *, against_autodiff: bool
) -> Iterator[_Deviation]:
    """Compares every value and gradient with the float64 reference and, if asked to, with autodiff."""
    problem = dataclasses.replace(problem, platform=device.platform)
    if against_autodiff and kernel == REFERENCE_KERNEL and not options:
        members = _autodiff_results(problem, device)
    else:
        members = _run_on_device(kernel, problem, device, options)

    for seed, results in enumerate(members):
        if against_autodiff:
            yield from _elementwise(results, _autodiff_results(problem, device)[seed], "autodiff")
        if problem.types is not None:
            continue
        values, slopes = _reference_results(problem, seed)
        yield from _elementwise({"values": results.values}, {"values": values}, "the float64 reference")
        for (name, gradient), known in zip(_named_leaves(results.gradients), slopes, strict=True):
            error = np.max([abs((gradient * direction).sum() - slope) for direction, slope in known])
            relative = _relative(error, float(np.linalg.norm(gradient)))
            yield _Deviation(relative, f"gradients/{name} differs from the float64 reference")


def _run_on_device(kernel: str, problem: Problem, device: jax.Device, options: CompilerOptions) -> list[Results]:
    """Returns the results for the sample of seed 0 or, under vmap, of each member's seed."""
    vmapped = isinstance(problem, Case) and problem.vmapped
    function: Callable[[Sample], Results] = functools.partial(values_and_gradients, kernel, problem)
    if vmapped:
        function = jax.vmap(function)
        samples = [draw_sample(problem, seed) for seed in range(_VMAP_MEMBERS)]
        sample = jax.tree.map(lambda *leaves: np.stack(leaves), *samples)
    else:
        sample = draw_sample(problem)

    with jax.enable_x64(problem.dtype == "float64"):
        placed = jax.device_put(sample, _placement(problem, device, vmapped))
        results = jax.device_get(jax.jit(function, compiler_options=dict(options or {}))(placed))
    if vmapped:
        return [jax.tree.map(operator.itemgetter(seed), results) for seed in range(_VMAP_MEMBERS)]
    return [results]


def _placement(problem: Problem, device: jax.Device, vmapped: bool) -> jax.Device | Sample:
    """Says where a sample goes: to the one device, or with its rows spread over as many as divide the batch."""
    if not problem.sharded:
        return device
    devices = jax.local_devices(backend=device.platform)
    mesh = Mesh(np.array(devices[: np.gcd(len(devices), problem.batch)]), ("rows",))
    by_row = NamedSharding(mesh, P(None, "rows") if vmapped else P("rows"))
    primals = Primals(weights=NamedSharding(mesh, P()), x=by_row, carry=by_row)
    return Sample(primals=primals, lengths=by_row, resets=by_row, masks=by_row, cotangents=by_row)


@functools.lru_cache(maxsize=_REMEMBERED_CASES)
def _autodiff_results(problem: Problem, device: jax.Device) -> list[Results]:
    return _run_on_device(REFERENCE_KERNEL, problem, device, None)


@functools.lru_cache(maxsize=_VMAP_MEMBERS * _REMEMBERED_CASES)
def _reference_results(problem: Problem, seed: int) -> tuple[PyTree[np.ndarray], list[list[_Slope]]]:
    """Returns the float64 values and, for each leaf of the primals, its slopes along a few random directions."""
    sample = draw_sample(problem, seed)
    rng = np.random.default_rng(seed + _VMAP_MEMBERS)
    leaves, structure = jax.tree.flatten(jax.tree.map(lambda leaf: leaf.astype(np.complex128), sample.primals))

    def run(leaves: list[np.ndarray]) -> PyTree[np.ndarray]:
        weights, x, carry = jax.tree.unflatten(structure, leaves)
        return reference_stack(
            problem.cell,
            weights,
            x,
            carry,
            lengths=sample.lengths,
            resets=sample.resets,
            between=sample.masks.between,
            recurrent=sample.masks.recurrent,
        )

    def random_slope(index: int) -> _Slope:
        direction = rng.standard_normal(leaves[index].shape)
        moved = list(leaves)
        moved[index] = leaves[index] + 1j * _COMPLEX_STEP * direction
        terms = jax.tree.map(lambda value, cotangent: (value.imag * cotangent).sum(), run(moved), sample.cotangents)
        return _Slope(direction, sum(jax.tree.leaves(terms)) / _COMPLEX_STEP)

    slopes = [[random_slope(index) for _ in range(_DIRECTIONS_PER_GRADIENT)] for index in range(len(leaves))]
    return jax.tree.map(np.real, run(leaves)), slopes


def _elementwise(got: PyTree[np.ndarray], expected: PyTree[np.ndarray], source: str) -> Iterator[_Deviation]:
    for (name, got_leaf), expected_leaf in zip(_named_leaves(got), jax.tree.leaves(expected), strict=True):
        error = np.inf
        if got_leaf.shape == expected_leaf.shape:
            error = np.abs(got_leaf - expected_leaf).max()
        yield _Deviation(_relative(error, np.abs(expected_leaf).max()), f"{name} differs from {source}")


def _relative(error: float, scale: float) -> float:
    if not np.isfinite(error):
        return np.inf
    # The floor keeps a leaf that is near zero by chance from magnifying rounding; the inputs are of order 1.
    return float(error / max(scale, 0.1))


def _named_leaves(tree: PyTree[np.ndarray]) -> list[tuple[str, np.ndarray]]:
    leaves = jax.tree.leaves_with_path(tree)
    return [(jax.tree_util.keystr(path, simple=True, separator="/"), leaf) for path, leaf in leaves]
