"""Gives a pair of native passes their place in JAX's derivatives.

A first gradient in reverse mode runs the native backward pass. `jax.custom_vjp` would forbid every other derivative.
Here those are taken from the same function in plain JAX, so that `jax.jvp` or `jax.hessian` of a cell does not stop
working because the cell can be compiled.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Protocol

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jaxtyping import Array, PyTree

from rnnjax._src.base.log import note_once
from rnnjax._src.ops.derivatives import is_moved, refuse_forward_mode, refuse_second_derivative

# Maps (operands, what to call if no other than the native kernel may be used) to the results, in plain JAX.
_Definition = Callable[[PyTree[Array], Callable[[], None]], PyTree[Array]]


class NativePasses(Protocol):
    """A function in plain JAX, and the native passes that compute it and its gradient."""

    def definition(self, operands: PyTree[Array]) -> PyTree[Array]:
        """Returns the results."""

    def forward(self, operands: PyTree[Array], save: bool) -> tuple[PyTree[Array], list[Array]]:
        """Returns the results and, if asked to, what `backward` needs."""

    def backward(
        self,
        operands: PyTree[Array],
        results: PyTree[Array],
        saved: list[Array],
        cotangents: PyTree[Array | None],
        wanted: PyTree[bool],
    ) -> PyTree[Array | None]:
        """Returns the gradients of the wanted operands. None stands for zeros, there and in the cotangents."""


def with_native_gradient(passes: NativePasses, operands: PyTree[Array], *, only_native: bool) -> PyTree[Array]:
    """Returns the results of the native forward pass. With `only_native`, any but its own derivative is an error."""

    def definition(operands: PyTree[Array], refuse: Callable[[], None]) -> PyTree[Array]:
        if only_native:
            refuse()
        note_once(
            "the native kernel has only first derivatives in reverse mode, so this one comes from the slower "
            'plain JAX as well. With kernel="autodiff" the work is not done twice.'
        )
        return passes.definition(operands)

    @jax.custom_jvp
    def function(operands: PyTree[Array]) -> PyTree[Array]:
        results, _ = passes.forward(operands, save=False)
        return results

    function.defjvp(functools.partial(_native_jvp, passes, definition), symbolic_zeros=True)
    return function(operands)


def _differentiated_as(native: Callable[..., PyTree], plain: Callable[..., PyTree]) -> Callable[..., PyTree]:
    """Returns the native function, with the derivatives of the plain one."""
    function = jax.custom_jvp(native)
    function.defjvp(lambda primals, tangents: (function(*primals), jax.jvp(plain, primals, tangents)[1]))
    return function


def _native_jvp(
    passes: NativePasses, definition: _Definition, primals: tuple[PyTree[Array]], tangents: tuple[PyTree[Array]]
) -> tuple[PyTree[Array], PyTree[Array]]:
    """Sends the tangents through a linear primitive, whose transpose is the native backward pass."""

    def forward_and_save(operands: PyTree[Array]) -> tuple[PyTree[Array], list[Array]]:
        return passes.forward(operands, save=True)

    def plain_forward(operands: PyTree[Array]) -> tuple[PyTree[Array], list[Array]]:
        _, saved = forward_and_save(jax.lax.stop_gradient(operands))  # no plain function reads it
        return definition(operands, refuse_second_derivative), saved

    results, saved = _differentiated_as(forward_and_save, plain_forward)(*primals)
    residuals, structure = jax.tree.flatten((results, primals[0], saved))
    derivative = _Linearization(passes, definition, structure, moved=jax.tree.map(is_moved, tangents[0]))
    linear = _Linear(
        residuals=len(residuals),
        results=len(jax.tree.leaves(results)),
        push_forward=derivative.push_forward,
        pull_back=_differentiated_as(derivative.native_pull_back, derivative.plain_pull_back),
    )
    result_tangents = _linear_p.bind(*residuals, *derivative.moved_among(tangents[0]), linear=linear)
    return results, jax.tree.unflatten(jax.tree.structure(results), result_tangents)


@dataclasses.dataclass(frozen=True, eq=False)
class _Linearization:
    """The derivative at a point, which its methods are given as the leaves of (results, operands, saved).

    Attributes:
        structure: that of those three.
        moved: says for each operand whether it has a tangent.
    """

    passes: NativePasses
    definition: _Definition
    structure: jax.tree_util.PyTreeDef
    moved: PyTree[bool]

    def moved_among(self, operands: PyTree[Array]) -> list[Array]:
        """Picks the moved ones from a tree that has something for each operand."""
        return list(itertools.compress(jax.tree.leaves(operands), jax.tree.leaves(self.moved)))

    def push_forward(self, residuals: Sequence[Array], tangents: Sequence[Array]) -> list[Array]:
        _, operands, _ = jax.tree.unflatten(self.structure, residuals)
        function = self._of_the_moved(operands, refuse_forward_mode)
        _, result_tangents = jax.jvp(function, self.moved_among(operands), list(tangents))
        return result_tangents

    def native_pull_back(self, residuals: Sequence[Array], cotangents: Sequence[Array | None]) -> list[Array]:
        results, operands, saved = jax.tree.unflatten(self.structure, residuals)
        by_result = jax.tree.unflatten(jax.tree.structure(results), cotangents)
        gradients = self.passes.backward(operands, results, saved, by_result, self.moved)
        return self.moved_among(_zeros_for_none(operands, gradients))

    def plain_pull_back(self, residuals: Sequence[Array], cotangents: Sequence[Array | None]) -> list[Array]:
        results, operands, _ = jax.tree.unflatten(self.structure, residuals)
        _, pull_back = jax.vjp(self._of_the_moved(operands, refuse_second_derivative), *self.moved_among(operands))
        return list(pull_back(_zeros_for_none(jax.tree.leaves(results), list(cotangents))))

    def _of_the_moved(self, operands: PyTree[Array], refuse: Callable[[], None]) -> Callable[..., list[Array]]:
        """Returns the definition as a function of the operands that have tangents."""

        def function(*values: Array) -> list[Array]:
            given = iter(values)
            merged = jax.tree.map(lambda fixed, moved: next(given) if moved else fixed, operands, self.moved)
            return jax.tree.leaves(self.definition(merged, refuse))

        return function


def _zeros_for_none(arrays: PyTree[Array], gradients: PyTree[Array | None]) -> PyTree[Array]:
    def filled(array: Array, gradient: Array | None) -> Array:
        return jnp.zeros_like(array) if gradient is None else gradient

    return jax.tree.map(filled, arrays, gradients)


@dataclasses.dataclass(frozen=True, eq=False)
class _Linear:
    """A linear map and its transpose, both of which also read some residuals.

    Attributes:
        residuals: how many of the primitive's operands are residuals. The tangents follow.
        results: how many results there are. The first residuals have their types.
    """

    residuals: int
    results: int
    push_forward: Callable[[Sequence[Array], Sequence[Array]], list[Array]]
    pull_back: Callable[[Sequence[Array], Sequence[Array | None]], list[Array]]

    def __repr__(self) -> str:
        return "native"


def _apply(*operands: Array, linear: _Linear) -> list[Array]:
    return linear.push_forward(operands[: linear.residuals], operands[linear.residuals :])


def _transpose(cotangents: Sequence[Array | ad.Zero], *operands: Array, linear: _Linear) -> list[Array | None]:
    nonzero = [None if isinstance(cotangent, ad.Zero) else cotangent for cotangent in cotangents]
    gradients = linear.pull_back(list(operands[: linear.residuals]), nonzero)
    pairs = zip(gradients, operands[linear.residuals :], strict=True)
    by_tangent = [gradient if ad.is_undefined_primal(tangent) else None for gradient, tangent in pairs]
    return [*[None] * linear.residuals, *by_tangent]


def _jvp(primals: Sequence[Array], tangents: Sequence[Array], linear: _Linear) -> tuple[list[Array], list[Array]]:
    instantiated = tuple(map(ad.instantiate_zeros, tangents))
    return jax.jvp(functools.partial(_apply, linear=linear), tuple(primals), instantiated)


def _batch(operands: Sequence[Array], axes: Sequence[int | None], linear: _Linear) -> tuple[list[Array], list[int]]:
    """Maps the linear map and its transpose, so that a vmapped model keeps its native gradient."""
    size = next(operand.shape[axis] for operand, axis in zip(operands, axes, strict=True) if axis is not None)
    leading = []  # the operands, with any mapped axis in front
    for index, (operand, axis) in enumerate(zip(operands, axes, strict=True)):
        if axis is not None:
            operand = jnp.moveaxis(operand, axis, 0)
        elif index < linear.results:  # these give the results their types, and every result is mapped
            operand = jnp.broadcast_to(operand, (size, *operand.shape))
        leading.append(operand)
    new_axes = [None if axis is None and index >= linear.results else 0 for index, axis in enumerate(axes)]
    residual_axes = new_axes[: linear.residuals]
    tangent_axes = new_axes[linear.residuals :]

    def push_forward(residuals: Sequence[Array], tangents: Sequence[Array]) -> list[Array]:
        return jax.vmap(linear.push_forward, (residual_axes, tangent_axes))(list(residuals), list(tangents))

    def pull_back(residuals: Sequence[Array], cotangents: Sequence[Array | None]) -> list[Array]:
        gradients = jax.vmap(linear.pull_back, (residual_axes, 0))(list(residuals), list(cotangents))
        pairs = zip(gradients, tangent_axes, strict=True)
        return [gradient.sum(0) if axis is None else gradient for gradient, axis in pairs]

    mapped = dataclasses.replace(linear, push_forward=push_forward, pull_back=pull_back)
    return _linear_p.bind(*leading, linear=mapped), [0] * linear.results


_linear_p = Primitive("native_tangent")
_linear_p.multiple_results = True
_linear_p.def_impl(_apply)
_linear_p.def_abstract_eval(lambda *types, linear: list(types[: linear.results]))
mlir.register_lowering(_linear_p, mlir.lower_fun(_apply, multiple_results=True))
ad.primitive_transposes[_linear_p] = _transpose
ad.primitive_jvps[_linear_p] = _jvp
batching.primitive_batchers[_linear_p] = _batch
