"""Splits a step into what is constant over time, what follows from the input alone, and what must stay in the loop."""

import copy
import dataclasses
import enum
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, PyTree

from rnnjax._src.ops.compiler.jaxprs import Environment, Equation, Function, Literal, Value, needed_for, trace

Step = Callable[[PyTree[Array], PyTree[Array]], tuple[PyTree[Array], PyTree[Array]]]  # as `lax.scan` takes it


class Varies(enum.IntEnum):
    """Says what makes a value change from step to step."""

    NEVER = 0
    WITH_INPUT = 1
    WITH_CARRY = 2


class TracedStep:
    """A step as flat equations, in which each value is known to vary with the input, with the carry, or never.

    Args:
        step: maps a carry and one step of `xs` to the next carry and an output.
        carry: the first carry.
        xs: the inputs of all steps.
        time_axis: the axis of time in each leaf of `xs`.
    """

    def __init__(self, step: Step, carry: PyTree[Array], xs: PyTree[Array], time_axis: int) -> None:
        self.time_axis = time_axis
        self.xs = jax.tree.leaves(xs)
        one_step = jax.tree.map(lambda array: _without_axis(array, time_axis), xs)
        self.function: Function = trace(step, carry, one_step)
        self.carry_structure = jax.tree.structure(carry)
        carried = len(jax.tree.leaves(carry))
        self.carry = self.function.inputs[:carried]
        self.inputs = self.function.inputs[carried:]

        self._varies = dict.fromkeys(self.carry, Varies.WITH_CARRY) | dict.fromkeys(self.inputs, Varies.WITH_INPUT)
        for equation in self.function.equations:
            varies = max(map(self.varies, equation.inputs), default=Varies.NEVER)
            if varies is Varies.NEVER and _has_nonlinear_gradient(equation):
                varies = Varies.WITH_CARRY  # clipping each step's gradient of a weight is not clipping their sum
            self._varies.update(dict.fromkeys(equation.outputs, varies))

    def varies(self, value: Value) -> Varies:
        """Says what makes a value change from step to step."""
        return self._varies.get(value, Varies.NEVER)

    @property
    def is_pure_recurrence(self) -> bool:
        """Says whether the step has no side effect, and returns a pair that starts with a carry like its own."""
        parts = self.function.structure.children()
        if len(parts) != 2 or parts[0] != self.carry_structure:
            return False
        for old, new in zip(self.carry, self.function.outputs, strict=False):
            if (old.aval.shape, old.aval.dtype) != (new.aval.shape, new.aval.dtype):
                return False
        return not any(equation.source.effects for equation in self.function.equations)

    def why_impure(self) -> str:
        """Says, as a clause, why the step is not a pure recurrence."""
        for equation in self.function.equations:
            if equation.source.effects:
                return f"{equation.describe()} has a side effect"
        return "it does not return a pair that starts with a carry of the same shapes and types as it was given"

    def only_output(self, index: int) -> "TracedStep":
        """Returns the step with only one of its outputs, and only the equations for that. It must have no carry."""
        narrowed = copy.copy(self)
        outputs = [self.function.outputs[index]]
        narrowed.function = self.function._replace(
            equations=needed_for(outputs, self.function.equations), outputs=outputs
        )
        return narrowed

    def results(self, carry: Sequence[Array], outputs: Sequence[Array]) -> tuple[PyTree[Array], PyTree[Array]]:
        """Gives the leaves of a carry and of outputs the structure in which the step returns them."""
        last, ys = jax.tree.unflatten(self.function.structure, [*carry, *outputs])
        return last, ys


def _has_nonlinear_gradient(equation: Equation) -> bool:
    """Says whether this is a `custom_vjp` whose backward rule is not linear in the gradient that it is given."""
    if equation.name != "custom_vjp_call":
        return False

    def transpose_the_rule(*operands: Array) -> object:
        results, pull_back = jax.vjp(lambda *operands: equation.bind(operands), *operands)
        return jax.linear_transpose(pull_back, results)(operands)

    try:
        jax.eval_shape(transpose_the_rule, *(value.aval for value in equation.inputs))
    except Exception:  # JAX has no one type of error for a function that it cannot transpose
        return True
    return False


def _without_axis(array: Array, axis: int) -> jax.core.AbstractValue:
    return jax.extend.core.mapped_aval(array.shape[axis], axis, jax.typeof(array))


class Matmul(NamedTuple):
    """A `dot_general` of something that varies with a weight that does not."""

    equation: Equation
    weight_side: int  # 0 if the weight is the left operand, and 1 if it is the right

    @property
    def weight(self) -> Value:
        return self.equation.inputs[self.weight_side]

    @property
    def operand(self) -> Value:
        return self.equation.inputs[1 - self.weight_side]

    def apply(self, operand: Array, weight: Array) -> Array:
        """Computes it, just as the step does."""
        (product,) = self.equation.bind((operand, weight) if self.weight_side else (weight, operand))
        return product


@dataclasses.dataclass(frozen=True, eq=False)
class Body:
    """What remains of a step inside the loop over time. It holds no array.

    Attributes:
        constants: the hoisted values that it reads, apart from the weights of its matmuls.
        trained: those of them that a gradient can flow back from.
        inputs: the values that it is given at each step: the step's own inputs, and those hoisted from them.
    """

    constants: list[Value]
    trained: frozenset[Value]
    matmuls: list[Matmul]
    carry: list[Value]
    inputs: list[Value]
    equations: list[Equation]
    new_carry: list[Value]
    outputs: list[Value]

    def run(self, environment: Environment, multiply: Callable[[int, Array], Array]) -> Environment:
        """Evaluates it, given its constants, carry and inputs. `multiply(i, operand)` computes its i-th matmul."""
        numbers = {matmul.equation: number for number, matmul in enumerate(self.matmuls)}
        for equation in self.equations:
            if equation in numbers:
                number = numbers[equation]
                (operand,) = environment.read([self.matmuls[number].operand])
                environment.write(equation.outputs, [multiply(number, operand)])
            else:
                environment.evaluate([equation])
        return environment


class Hoisted(NamedTuple):
    """The arrays that a body needs, which are computed before the loop."""

    constants: list[Array]
    weights: list[Array]  # one for each matmul
    inputs: list[Array]  # each has an axis of time


def split(step: TracedStep, may_stay: Callable[[Equation], bool]) -> Body:
    """Returns the body of the loop.

    Constants are always hoisted. An equation on the input alone stays if `may_stay` picks it and no hoisted equation
    reads its result. A broadcast stays in any case, since it is free in the loop and would be large outside.
    """
    function = step.function
    hoisted = _hoisted_equations(step, may_stay)
    producers = {value: equation for equation in function.equations for value in equation.outputs}
    matmuls = {}
    for equation in function.equations:
        is_constant = [step.varies(value) is Varies.NEVER for value in equation.inputs]
        if equation.name == "dot_general" and sum(is_constant) == 1:
            matmuls[equation] = Matmul(equation, weight_side=is_constant.index(True))

    inside: set[Equation] = set()
    given: dict[Value, None] = {}  # a set that keeps its order
    waiting = list(function.outputs)
    while waiting:
        value = waiting.pop()
        producer = producers.get(value)
        if producer is None or (producer in hoisted and not _is_free(producer, producers)):
            given[value] = None
        elif producer not in inside:
            inside.add(producer)
            waiting.extend([matmuls[producer].operand] if producer in matmuls else producer.inputs)

    arrays = [value for value in given if not isinstance(value, Literal)]
    return Body(
        constants=[value for value in arrays if step.varies(value) is Varies.NEVER],
        trained=_trained_constants(function),
        matmuls=[matmul for equation, matmul in matmuls.items() if equation in inside],
        carry=step.carry,
        inputs=[value for value in arrays if step.varies(value) is Varies.WITH_INPUT],
        equations=[equation for equation in function.equations if equation in inside],
        new_carry=function.outputs[: len(step.carry)],
        outputs=function.outputs[len(step.carry) :],
    )


def _is_free(equation: Equation, producers: Mapping[Value, Equation]) -> bool:
    """Says whether an equation only repeats an array, or gives a literal its type."""
    if equation.name == "broadcast_in_dim":
        return True
    if equation.name == "squeeze":  # it would otherwise take the broadcast before it out of the loop
        before = producers.get(equation.inputs[0])
        return before is not None and _is_free(before, producers)
    return equation.name in ("convert_element_type", "pvary") and isinstance(equation.inputs[0], Literal)


def _hoisted_equations(step: TracedStep, may_stay: Callable[[Equation], bool]) -> set[Equation]:
    hoisted = set()
    read_outside: set[Value] = set()
    for equation in reversed(step.function.equations):
        varies = step.varies(equation.outputs[0])
        if varies is Varies.WITH_CARRY:
            continue
        if varies is Varies.NEVER or not read_outside.isdisjoint(equation.outputs) or not may_stay(equation):
            hoisted.add(equation)
            read_outside.update(equation.inputs)
    return hoisted


def _trained_constants(function: Function) -> frozenset[Value]:
    """Finds the values that follow from an array of floats that the step closes over, by way of no `stop_gradient`."""
    trained = {value for value in function.closed_over if _is_inexact(value)}
    for equation in function.equations:
        if equation.name != "stop_gradient" and not trained.isdisjoint(equation.inputs):
            trained.update(filter(_is_inexact, equation.outputs))
    return frozenset(trained)


def _is_inexact(value: Value) -> bool:
    """Says whether a value is of real or complex floats, and so can have a gradient."""
    return jnp.issubdtype(value.aval.dtype, jnp.inexact)


def compute_hoisted(step: TracedStep, body: Body) -> Hoisted:
    """Computes what was hoisted out of the body, for all steps at once."""
    weights = [matmul.weight for matmul in body.matmuls]
    equations = needed_for([*body.constants, *weights, *body.inputs], step.function.equations)
    constant = [equation for equation in equations if step.varies(equation.outputs[0]) is Varies.NEVER]
    by_step = [equation for equation in equations if step.varies(equation.outputs[0]) is Varies.WITH_INPUT]
    known = Environment(step.function.closed_over).evaluate(constant)

    def inputs_of_step(*xs: Array) -> list[Array]:
        return Environment(known).write(step.inputs, xs).evaluate(by_step).read(body.inputs)

    inputs_of_all_steps = inputs_of_step
    if by_step:
        inputs_of_all_steps = jax.vmap(inputs_of_step, in_axes=step.time_axis, out_axes=step.time_axis)
    return Hoisted(
        constants=list(map(jnp.asarray, known.read(body.constants))),
        weights=list(map(jnp.asarray, known.read(weights))),
        inputs=inputs_of_all_steps(*step.xs),
    )
