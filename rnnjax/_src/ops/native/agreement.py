"""Holds a newly built cell to autodiff on a few steps of random numbers, before it is trusted with real ones."""

import concurrent.futures
from collections.abc import Callable, Mapping
from typing import NamedTuple

import jax
import numpy as np
from jax.core import ShapedArray
from jaxtyping import Array, PyTree

from rnnjax._src.base.wording import first_line
from rnnjax._src.ops.compiler.float_step import Arguments, float_types
from rnnjax._src.ops.native.loop import CompiledLoop, Operands, Results

_DISTINCT_ROWS = 5  # the others repeat these, or in a large batch some value would always lie on a kink
_TOLERANCE_IN_BFLOAT16 = 1e-1


class Trial(NamedTuple):
    """How a loop is tried on one kind of device.

    Attributes:
        tolerance: the relative error that is put down to rounding, unless the step itself rounds to bfloat16.
        draws: a number counts as wrong only if it is off in this many draws. A threshold that is met within rounding
            flips a result, but at another place in each draw.
    """

    platform: str
    tolerance: float
    draws: int
    has_lengths: bool = False
    compiler_options: Mapping[str, int] | None = None


class _Draw(NamedTuple):
    """One set of random arrays, whose numbers lie between a lowest one and 1.

    Attributes:
        noise: the relative size of a change to each entry of the matrices, such as rounding makes.
    """

    seed: int = 0
    lowest: float = -1.0
    lowest_carry: float = -1.0
    noise: float = 0.0


class _Pair(NamedTuple):
    """One result or gradient, from the native passes and from autodiff."""

    got: np.ndarray
    expected: np.ndarray


def disagreement(loop: CompiledLoop, trial: Trial) -> str | None:
    """Says how a loop of a few steps differs from autodiff in values or gradients, or returns None if it does not."""
    with concurrent.futures.ThreadPoolExecutor(1) as pool:  # another thread is outside the caller's trace and mesh
        try:
            return pool.submit(_compare, loop, trial).result()
        except Exception as error:  # JAX's path is still there, whatever has failed
            return f"it failed with {type(error).__name__}: {first_line(error)}"


def _compare(loop: CompiledLoop, trial: Trial) -> str | None:
    dtypes = {value.aval.dtype.name for equation in loop.step.body.equations for value in equation.outputs}
    tolerance = _TOLERANCE_IN_BFLOAT16 if "bfloat16" in dtypes else trial.tolerance
    run = _both_ways(loop, trial)
    first = run(_Draw())

    def lasting_error(pairs_of: Callable[[_Draw], list[_Pair]], draw: _Draw) -> float:
        """Returns the worst error, where each number counts with its least error over the draws."""
        errors = _errors(pairs_of(draw))
        for seed in range(1, trial.draws):
            if _worst(errors) > tolerance:
                errors = list(map(np.fmin, errors, _errors(pairs_of(draw._replace(seed=seed)))))
        return _worst(errors)

    def autodiff_against_itself(draw: _Draw) -> list[_Pair]:
        """Pairs autodiff on slightly changed matrices with autodiff, which shows how the step magnifies rounding."""
        shaken = run(draw._replace(noise=tolerance / 4))
        return [_Pair(one.expected, other.expected) for one, other in zip(shaken, run(draw), strict=True)]

    error = _worst(_errors(first))
    if error > tolerance:
        repeated = [_Pair(one.got, other.got) for one, other in zip(run(_Draw()), first, strict=True)]
        if _worst(_errors(repeated)) > tolerance:  # rounding repeats, and a race need not
            return "its results change from one call to the next"
        error = lasting_error(run, _Draw())
    # A step that divides by its state magnifies rounding where that may be zero, and its outliers hide real errors.
    if error <= tolerance or lasting_error(autodiff_against_itself, _Draw()) > tolerance:
        error = lasting_error(run, _Draw(lowest_carry=0.5))
    if error <= tolerance and not all(np.isfinite(pair.expected).all() for pair in first):
        error = lasting_error(run, _Draw(lowest=0.1, lowest_carry=0.1))  # the step may need positive numbers
    if error <= tolerance:
        return None
    return f"it is off by {error:.1e} (relative), where {tolerance:.1e} is allowed"


def _both_ways(loop: CompiledLoop, trial: Trial) -> Callable[[_Draw], list[_Pair]]:
    """Returns a function that computes everything on a draw, both natively and by autodiff."""

    def compute(operands: Operands, cotangents: Results) -> list[tuple[Array, Array]]:
        expected, pull_back = jax.vjp(
            lambda arguments: loop.definition(operands._replace(arguments=arguments)), operands.arguments
        )
        results, saved = loop.forward(operands, save=True)
        gradients = loop.backward(operands, results, saved, cotangents, jax.tree.map(lambda _: True, operands))
        got = jax.tree.leaves((results, gradients.arguments), is_leaf=lambda leaf: leaf is None)
        pairs = zip(got, jax.tree.leaves((expected, pull_back(cotangents))), strict=True)
        return [pair for pair in pairs if pair[0] is not None]

    compiled = jax.jit(compute, compiler_options=dict(trial.compiler_options or {}))
    device = jax.local_devices(backend=trial.platform)[0]
    lengths = None
    if trial.has_lengths:  # most rows are whole, and every third lacks its last step
        lengths = loop.call.time - (np.arange(loop.call.batch, dtype=np.int32) % 3 == 1).astype(np.int32)

    def run(draw: _Draw) -> list[_Pair]:
        arguments, cotangents = _sample(loop, draw)
        sample = jax.device_put((Operands(arguments, lengths), cotangents), device)  # type: ignore[arg-type]
        return list(map(_Pair._make, jax.device_get(compiled(*sample))))

    return run


def _relative_errors(pair: _Pair) -> np.ndarray:
    """Returns each number's error relative to the largest number. It is NaN where nothing finite is expected."""
    finite = np.isfinite(pair.expected)
    scale = np.abs(pair.expected[finite]).max(initial=0.1)
    with np.errstate(all="ignore"):
        errors = np.abs(pair.got - pair.expected) / scale
    return np.where(finite, np.where(np.isnan(errors), np.inf, errors), np.nan)


def _errors(pairs: list[_Pair]) -> list[np.ndarray]:
    return list(map(_relative_errors, pairs))


def _worst(errors: list[np.ndarray]) -> float:
    return max(float(np.fmax.reduce(array, axis=None, initial=0)) for array in errors)


def _sample(loop: CompiledLoop, draw: _Draw) -> tuple[Arguments, PyTree[np.ndarray]]:
    """Returns random arguments for a loop, and random cotangents for its results."""
    call = loop.call
    rng = np.random.default_rng(draw.seed)

    def array(like: ShapedArray, lowest: float = draw.lowest) -> np.ndarray:
        if like.shape[:1] != (call.batch,):
            return rng.uniform(lowest, 1, like.shape).astype(np.float32)
        rows = rng.uniform(lowest, 1, (_DISTINCT_ROWS, *like.shape[1:])).astype(np.float32)
        return rows[np.arange(call.batch) % _DISTINCT_ROWS]

    def over_time(like: ShapedArray) -> np.ndarray:
        return np.stack([array(like) for _ in range(call.time)], axis=call.time_axis)

    def matrix(like: ShapedArray) -> np.ndarray:
        entries = draw.lowest + (1 - draw.lowest) * rng.random(like.shape, np.float32)
        if draw.noise:  # from another generator, so that all other numbers stay the same
            entries *= np.random.default_rng([draw.seed, 1]).uniform(1 - draw.noise, 1 + draw.noise, like.shape)
        return entries / np.float32(like.shape[0] ** 0.5)

    types = loop.step.types
    arguments = Arguments(
        matrices=list(map(matrix, types.matrices)),
        constants=list(map(array, types.constants)),
        carry=[array(like, draw.lowest_carry) for like in types.carry],
        inputs=list(map(over_time, types.inputs)),
    )
    cotangents = (list(map(array, types.carry)), list(map(over_time, float_types(loop.step.body.outputs))))
    return arguments, Results._make(cotangents)
