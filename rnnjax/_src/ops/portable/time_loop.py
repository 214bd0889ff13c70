"""Scans any step in plain JAX, with a cheaper gradient than `lax.scan` gets by itself. The JAX kernels share it.

Whatever does not depend on the carry is computed before the loop. A step saves only its carry and the results of its
matmuls, and the backward loop computes the elementwise work again. That loop does not add up the gradients of the
matrices either: it emits those of the products, from which each matrix's follows in one large matmul.
"""

import collections
import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array, PyTree

from rnnjax._src.ops.auto_mesh import may_be_partitioned
from rnnjax._src.ops.compiler.hoisting import Body, Hoisted, Matmul, Step, TracedStep, compute_hoisted, split
from rnnjax._src.ops.compiler.jaxprs import Environment, Equation, Value
from rnnjax._src.ops.derivatives import is_moved
from rnnjax._src.ops.placement import vary_together

_SAVED = "rnnjax_product"
# These cost about as little to compute again as to store. A step with any other keeps the results of that one too.
_EXPENSIVE = frozenset({"dot_general", "conv_general_dilated", "scan", "while", "cond", "sort", "triangular_solve"})

_Results = tuple[list[Array], list[Array]]  # the last carry and the outputs
_ByIndex = dict[int, Array]  # some arrays of a list, by their index in it


def portable_scan(
    step: Step, carry: PyTree[Array], xs: PyTree[Array], *, time: int, reverse: bool = False, unroll: int | bool = 1
) -> tuple[PyTree[Array], PyTree[Array]]:
    """Does what `lax.scan` does, under any transformation."""
    traced = TracedStep(step, carry, xs, time_axis=0)
    if not traced.is_pure_recurrence:  # JAX then runs its effects in order, or explains what is wrong with it
        return jax.lax.scan(step, carry, xs, length=time, reverse=reverse, unroll=unroll)
    body = split(traced, may_stay=lambda equation: False)
    loop = _Loop(body, time, reverse, unroll)
    return traced.results(*_run(loop, compute_hoisted(traced, body), jax.tree.leaves(carry)))


class _Tap(NamedTuple):
    """Where the gradient of a matmul's product can be found, and what is saved in its place.

    Attributes:
        saved: the product with all that is simply added to it.
        input_index: an input that is added to the product and used nowhere else, and so has the same gradient.
    """

    saved: Value
    input_index: int | None


def _taps(body: Body) -> list[_Tap]:
    """Finds the tap of each matmul, by following its product through the additions that alone use it."""
    users: dict[Value, list[Equation | None]] = collections.defaultdict(list)
    for equation in body.equations:
        for value in equation.inputs:
            users[value].append(equation)
    for value in (*body.new_carry, *body.outputs):
        users[value].append(None)

    taps: list[_Tap] = []
    for matmul in body.matmuls:
        (total,) = matmul.equation.outputs
        addends: list[Value] = []
        while len(users[total]) == 1 and (user := users[total][0]) and user.name == "add":
            if user.outputs[0].aval.shape != total.aval.shape:
                break
            addends += [
                value for value in user.inputs if value.aval.shape == total.aval.shape and len(users[value]) == 1
            ]
            total = user.outputs[0]
        taken = {tap.input_index for tap in taps}
        inputs = [index for index, value in enumerate(body.inputs) if value in addends and index not in taken]
        taps.append(_Tap(total, inputs[0] if inputs else None))
    return taps


@jax.custom_jvp
def _tapped(product: Array, tap: Array) -> Array:
    """Returns the product, and adds to its tangent that of the tap, whose own value is never read."""
    return product


_tapped.defjvp(lambda primals, tangents: (primals[0], tangents[0] + tangents[1]))


def _worth_saving(primitive: jax.extend.core.Primitive, *types: object, **parameters: object) -> bool:
    if primitive.name == "name":
        return parameters["name"] == _SAVED
    return primitive.name in _EXPENSIVE


@dataclasses.dataclass(frozen=True, eq=False)
class _Loop:
    """A body, and how to scan it."""

    body: Body
    time: int
    reverse: bool
    unroll: int | bool

    @functools.cached_property
    def taps(self) -> list[_Tap]:
        return _taps(self.body)

    def scan(self, hoisted: Hoisted, carry: list[Array], taps: dict[int, Array]) -> tuple[_Results, list[Array]]:
        """Returns the results, and the operand of each matmul at every step."""
        body = self.body
        saved = {tap.saved for tap in self.taps}
        numbers = {matmul.equation: number for number, matmul in enumerate(body.matmuls)}

        def step(carry: list[Array], sliced: tuple[list[Array], dict[int, Array]]) -> tuple[list[Array], _Results]:
            inputs, step_taps = sliced
            known = Environment().write(body.constants, hoisted.constants)
            known.write(body.carry, carry).write(body.inputs, inputs)
            known.write([matmul.weight for matmul in body.matmuls], hoisted.weights)
            for equation in body.equations:
                known.evaluate([equation])
                result = equation.outputs[0]
                if numbers.get(equation) in step_taps:
                    known[result] = _tapped(known[result], step_taps[numbers[equation]])
                if result in saved:
                    known[result] = checkpoint_name(known[result], _SAVED)
            operands = known.read(matmul.operand for matmul in body.matmuls)
            return known.read(body.new_carry), (known.read(body.outputs), operands)

        recomputing = jax.checkpoint(step, policy=_worth_saving, prevent_cse=False)
        last, (outputs, operands) = jax.lax.scan(
            recomputing, carry, (hoisted.inputs, taps), length=self.time, reverse=self.reverse, unroll=self.unroll
        )
        return (last, outputs), operands


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _run(loop: _Loop, hoisted: Hoisted, carry: list[Array]) -> _Results:
    results, _ = loop.scan(hoisted, carry, taps={})
    return results


@functools.partial(_run.defjvp, symbolic_zeros=True)
def _run_jvp(loop: _Loop, primals: tuple[Hoisted, list[Array]], tangents: tuple[Hoisted, list[Array]]) -> tuple:
    """Returns the results of the loop and their tangents, with the matrices' share computed outside the loop.

    A change in a matrix changes each step's product by operand times change, which enters the loop through a tap.
    Only what has a tangent is differentiated, since the rest may have no derivative, as an environment's state has not.
    """
    hoisted, carry = primals
    d_hoisted, d_carry = tangents
    matmuls = loop.body.matmuls
    d_weights = _moved(d_hoisted.weights)
    d_constants, d_inputs, d_first = _moved(d_hoisted.constants), _moved(d_hoisted.inputs), _moved(d_carry)
    taps = {}
    for number in d_weights:
        input_index = loop.taps[number].input_index
        if input_index is None:
            like = matmuls[number].equation.outputs[0].aval
            taps[number], _ = vary_together((jnp.zeros((loop.time, *like.shape), like.dtype), primals))
        elif input_index not in d_inputs:
            d_inputs[input_index] = jnp.zeros_like(hoisted.inputs[input_index])

    def scan(constants: _ByIndex, inputs: _ByIndex, first: _ByIndex, taps: _ByIndex) -> tuple:
        changed = Hoisted(_replaced(hoisted.constants, constants), hoisted.weights, _replaced(hoisted.inputs, inputs))
        return loop.scan(changed, _replaced(carry, first), taps)

    constants = {index: hoisted.constants[index] for index in d_constants}
    inputs = {index: hoisted.inputs[index] for index in d_inputs}
    first = {index: carry[index] for index in d_first}
    results, push_forward, operands = jax.linearize(scan, constants, inputs, first, taps, has_aux=True)
    d_taps = {}
    for number, d_weight in d_weights.items():
        d_product = _for_all_steps(matmuls[number], operands[number], d_weight, may_be_partitioned(primals))
        input_index = loop.taps[number].input_index
        if input_index is None:
            d_taps[number] = d_product
        else:
            d_inputs[input_index] += d_product
    return results, push_forward(d_constants, d_inputs, d_first, d_taps)


def _moved(tangents: list[Array]) -> _ByIndex:
    """Picks the tangents that can be other than zero."""
    return {index: tangent for index, tangent in enumerate(tangents) if is_moved(tangent)}


def _replaced(arrays: list[Array], replacements: _ByIndex) -> list[Array]:
    return [replacements.get(index, array) for index, array in enumerate(arrays)]


def _for_all_steps(matmul: Matmul, operands: Array, weight: Array, is_partitioned: bool) -> Array:
    """Applies a matmul to the operands of all steps, which lead with time."""
    (left_contracted, _), (left_batched, _) = matmul.equation.source.params["dimension_numbers"]
    is_plain = operands.ndim == 3 and matmul.weight_side == 1 and left_contracted == (1,) and not left_batched
    if is_plain and not is_partitioned:  # to merge time with a sharded batch, XLA would gather it
        # In the gradient of a matmul with two leading axes, XLA would copy the larger operand.
        products = matmul.apply(operands.reshape(-1, operands.shape[2]), weight)
        return products.reshape(*operands.shape[:2], *products.shape[1:])
    return jax.vmap(matmul.apply, in_axes=(0, None))(operands, weight)
