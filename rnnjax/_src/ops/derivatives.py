"""Explains the derivatives that a kernel with a backward pass of its own does not have.

`reverse_mode_only` is the identity. It stands in front of a kernel, so JAX meets it before it fails on the kernel.
"""

from typing import NoReturn, TypeVar

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jaxtyping import Array

from rnnjax._src.base.errors import ConfigError

Tree = TypeVar("Tree")

_REMEDY = 'Build the rnnjax.RNN with kernel="autodiff", which has derivatives of any order in both modes.'


def refuse_forward_mode(*arguments: object, **params: object) -> NoReturn:
    """Raises the error for a derivative in forward mode."""
    raise ConfigError(f"this kernel has no forward-mode derivative, as jax.jvp and jax.jacfwd need. {_REMEDY}")


def refuse_second_derivative(*_: object) -> NoReturn:
    """Raises the error for a derivative of a gradient."""
    raise ConfigError(f"a native kernel has only first derivatives, and a second one was asked for. {_REMEDY}")


# Reverse mode only transposes the operations on tangents, and forward mode runs them.
_transposed_only = Primitive("transposed_only")
_transposed_only.def_abstract_eval(lambda tangent: tangent)
ad.primitive_transposes[_transposed_only] = lambda cotangent, _: [cotangent]
_transposed_only.def_impl(refuse_forward_mode)
mlir.register_lowering(_transposed_only, refuse_forward_mode)
batching.primitive_batchers[_transposed_only] = refuse_forward_mode
ad.primitive_jvps[_transposed_only] = refuse_forward_mode


@jax.custom_jvp
def _in_reverse_mode(array: Array) -> Array:
    return array


@_in_reverse_mode.defjvp
def _in_reverse_mode_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    return primals[0], _transposed_only.bind(tangents[0])


def reverse_mode_only(tree: Tree) -> Tree:
    """Returns a kernel's inputs, through which a derivative in forward mode is then an error with a remedy."""

    def guarded(array: Array) -> Array:
        if not jnp.issubdtype(array.dtype, jnp.inexact):
            return array
        return _in_reverse_mode(array)

    return jax.tree.map(guarded, tree)


def is_moved(tangent: Array | SymbolicZero) -> bool:
    """Says whether a tangent that a `custom_jvp` is given can be other than zero."""
    return not isinstance(tangent, SymbolicZero) and tangent.dtype != jax.dtypes.float0
