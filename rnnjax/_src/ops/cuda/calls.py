"""Runs the forward and the backward pass of a compiled step on a GPU: XLA's matmuls, a launch, and XLA's again."""

import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, PyTree

from rnnjax._src.base.log import note_once
from rnnjax._src.ops.compiler.compile import CompiledStep
from rnnjax._src.ops.compiler.float_step import FloatStep
from rnnjax._src.ops.compiler.graph import Flow
from rnnjax._src.ops.compiler.program import Role, Tensor
from rnnjax._src.ops.cuda import driver, first_use, nvrtc
from rnnjax._src.ops.cuda.cards import Card
from rnnjax._src.ops.cuda.choice import Choice, choose
from rnnjax._src.ops.cuda.division import Division, Written, width_of, with_offsets
from rnnjax._src.ops.cuda.layout import lay_out
from rnnjax._src.ops.cuda.outside import Outside
from rnnjax._src.ops.cuda.parameters import Parameters, Result, Sums
from rnnjax._src.ops.cuda.precision import precisions_of
from rnnjax._src.ops.cuda.printer import HEADERS, print_source
from rnnjax._src.ops.cuda.rounds import Rounds
from rnnjax._src.ops.cuda.saving import flows_of
from rnnjax._src.ops.cuda.variants import Exchange, Variant
from rnnjax._src.ops.kernel import MatmulSize
from rnnjax._src.ops.native.loop import CompiledLoop

_BY_STEP = (Role.INPUT, Role.OUTPUT, Role.SAVED)


class Call(NamedTuple):
    """The shape of a call. `time_axis` is 0 or 1, in every array that has a row for each step."""

    batch: int
    time: int
    time_axis: int
    reverse: bool
    has_lengths: bool

    def by_step(self, width: int) -> tuple[int, ...]:
        """Returns the shape of an array with a row for each step."""
        return (self.time, self.batch, width) if self.time_axis == 0 else (self.batch, self.time, width)

    def shape_of(self, tensor: Tensor) -> tuple[int, ...]:
        """Returns the shape in this call of any tensor but a matrix."""
        if tensor.role is Role.CONSTANT:
            return (tensor.width,)
        return self.by_step(tensor.width) if tensor.role in _BY_STEP else (self.batch, tensor.width)

    def integers(self) -> tuple[int, ...]:
        """Returns the `Shape` of native/arrays.cuh."""
        row_stride, time_stride = (1, self.batch) if self.time_axis == 0 else (self.time, 1)
        return self.batch, self.time, int(self.reverse), row_stride, time_stride


class Build(NamedTuple):
    """All that it takes to compile and to launch one pass.

    Attributes:
        function: the name of the kernel in `source`, which is "forward" or "backward".
        scratch_bytes: the global memory through which its blocks exchange.
    """

    choice: Choice
    source: str
    headers: Sequence[Path]
    function: str
    launch: driver.Launch
    scratch_bytes: int


class DeviceLoop(CompiledLoop[Call]):
    """A compiled step on a card.

    Attributes:
        choice: how it runs outside `jax.vmap`. Under that, the variant is the same and the tile may be another.

    Raises:
        UnsupportedError: the card cannot hold the step, or not as the given `variant`.
    """

    def __init__(
        self, step: FloatStep, compiled: CompiledStep, call: Call, card: Card, variant: Variant | None
    ) -> None:
        super().__init__(step, compiled, call)
        self.card = card
        self._required = variant
        self._flows = flows_of(compiled)
        self.saved = self._flows.saved
        self.precisions = precisions_of(step, self._flows)
        self._whole_passes = [
            Rounds(Division(flow, _results_of(flow), self.precisions))
            for flow in (self._flows.forward, self._flows.backward)
        ]
        self.choice = choose(self._whole_passes, self.precisions, call.batch, card, variant=variant)

    def for_rows(self, batch: int) -> Self:
        other = self.with_call(self.call._replace(batch=batch))
        other.choice = choose(self._whole_passes, self.precisions, batch, self.card, variant=self._required)
        return other

    def builds(self) -> list[Build]:
        """Returns the two passes as they are built where every value and every gradient is wanted."""
        compiled = self.compiled
        given = {*jax.tree.leaves(self._tensors), *compiled.outputs, *self.saved}
        given |= {tensor.gradient() for tensor in (*compiled.outputs, *compiled.last_states)}
        return [
            self._build(function, rounds, Parameters(rounds, self.precisions, given), self.choice)
            for function, rounds in zip(("forward", "backward"), self._whole_passes, strict=True)
        ]

    def failure(self, choice: Choice) -> str | None:
        """Builds a choice and tries it against autodiff, once for each kind of card. Says how it fails, if it does."""
        brief = self.with_call(self.call._replace(time=first_use.STEPS))
        brief.choice = choice
        facts: list[object] = [choice.groups > 1, choice.waves > 1]
        for build in brief.builds():
            # Only a cooperative launch can be refused for its number of blocks.
            launch = build.launch if build.launch.cooperative else build.launch._replace(blocks=0)
            facts += [nvrtc.build(build.source, build.headers, self.card).identity, launch]
        found = first_use.failure(brief, self.card, facts, has_lengths=self.call.has_lengths)
        if found is None:
            return None
        return f"the variant {choice.variant} fails its check on the {self.card}: {found}. Please report this"

    def _choice_for(self, models: int) -> Choice:
        """Returns the best tile for models side by side or, if that one fails its check, the tile of one model."""
        if models == 1:
            return self.choice
        choice = choose(
            self._whole_passes, self.precisions, self.call.batch, self.card, models=models, variant=self.choice.variant
        )
        failure = None if choice.tile == self.choice.tile else self.failure(choice)
        if failure is None:
            return choice
        note_once(f"a slower tile runs under jax.vmap, since {failure}.")
        return self.choice

    def _build(self, function: str, rounds: Rounds, parameters: Parameters, choice: Choice) -> Build:
        layout = lay_out(rounds, choice.variant.exchange, choice.tile)
        source = print_source(function, rounds, parameters, self.precisions, choice.variant, layout)
        scratch_bytes = choice.groups * layout.global_bytes if choice.variant.exchange is Exchange.GLOBAL else 0
        return Build(choice, source, HEADERS, function, choice.launch(layout), scratch_bytes)

    def _run(
        self, given: Mapping[Tensor, Array], lengths: Array | None, wanted: Sequence[Tensor], backward: bool
    ) -> list[Array]:
        call = self.call._replace(reverse=self.call.reverse != backward)
        flow = self._flows.backward if backward else self._flows.forward
        division = Division(flow, wanted, self.precisions)
        given = {
            tensor: array if tensor.role is Role.SAVED else self._laid_out(tensor, array)
            for tensor, array in given.items()
        }
        outside = Outside(division, self.precisions, given, lengths, call)

        results: dict[Result, Array] = {}
        if division.flow.states:
            rounds = Rounds(division)
            parameters = Parameters(rounds, self.precisions, given)
            operands = [given[one] if isinstance(one, Tensor) else outside.computed(one) for one in parameters.operands]
            launch = functools.partial(self._launch, "backward" if backward else "forward", rounds, parameters, call)
            results = dict(zip(parameters.results, _knowing_models(launch)(lengths, operands), strict=True))
            outside.written = {array: results[array] for array in division.written}

        return self._gathered(wanted, division, results, outside)

    def _gathered(
        self, wanted: Sequence[Tensor], division: Division, results: Mapping[Result, Array], outside: Outside
    ) -> list[Array]:
        """Takes each wanted tensor from the kernel's results, or else computes it from them in JAX."""
        found = {array.tensor: results[array] for array in division.written}
        found |= {state.last: results[state] for state in division.last_states}
        for tensor in wanted:
            if tensor in division.flow.sums:
                found[tensor] = _sum(division, tensor, results.get(Sums.ALL), outside)
            elif tensor in division.flow.outer_products:
                found[tensor] = outside.outer_product(tensor)
            elif tensor not in found:
                dtype = self.precisions.saved if tensor.role is Role.SAVED else "float32"
                found[tensor] = outside.joined(division.flow.outputs[tensor]).astype(dtype)
        return [found[tensor] for tensor in wanted]

    def _launch(
        self,
        function: str,
        rounds: Rounds,
        parameters: Parameters,
        call: Call,
        models: int,
        lengths: Array | None,
        operands: list[Array],
    ) -> list[Array]:
        """Builds the kernel of one pass for that many models, launches it, and returns `parameters.results`."""
        build = self._build(function, rounds, parameters, self._choice_for(models))
        types = [
            jax.ShapeDtypeStruct(call.by_step(width) if isinstance(result, Written) else (call.batch, width), dtype)
            for result, (_, width, dtype) in parameters.results.items()
        ]
        scratch = jax.ShapeDtypeStruct((build.scratch_bytes // 4,), jnp.float32) if build.scratch_bytes else None
        *results, _ = driver.call(
            nvrtc.build(build.source, build.headers, self.card),
            function,
            build.launch,
            [lengths, *operands],
            [*types, scratch],
            [*call.integers(), *_matmul_size(rounds, call)],  # the last two are only for the planner
            zeroed=[len(types)] if scratch else [],
        )
        return results  # type: ignore[return-value]


def _results_of(flow: Flow) -> Collection[Tensor]:
    """Returns every tensor that a pass can compute."""
    return {*(state.last for state in flow.states), *flow.outputs, *flow.sums, *flow.outer_products}


def _matmul_size(rounds: Rounds, call: Call) -> MatmulSize:
    """Describes all matmuls inside a launch as one, for the planner, which cannot see them in the jaxpr."""
    columns = sum(product.width for product in rounds.reads)
    weights = sum(product.width * width_of(product.operand) for product in rounds.reads)
    return MatmulSize(results=call.batch * call.time * columns, depth=weights // max(columns, 1))


def _sum(division: Division, tensor: Tensor, by_row: Array | None, outside: Outside) -> Array:
    """Returns a sum over all rows and steps. The kernel has added up its own terms over time, in `by_row`."""
    offsets = {piece.node: offset for offset, piece in with_offsets(division.summed)}
    parts = []
    for piece in division.flow.sums[tensor]:
        if by_row is not None and piece.node in offsets:
            start = offsets[piece.node]
            parts.append(jnp.broadcast_to(by_row.sum(0)[start : start + piece.node.width], (piece.width,)))
        else:
            parts.append(outside.joined((piece,)).sum((0, 1)))
    return jnp.concatenate(parts)


def _knowing_models(launch: Callable[..., list[Array]]) -> Callable[..., list[Array]]:
    """Returns a function that passes `launch` the number of models under `jax.vmap`, before its own arguments."""
    function = jax.custom_batching.custom_vmap(functools.partial(launch, 1))

    @function.def_vmap
    def mapped(models: int, is_mapped: list[PyTree[bool]], *arguments: PyTree[Array]) -> tuple[list[Array], list[bool]]:
        axes = jax.tree.map(lambda is_leaf_mapped: 0 if is_leaf_mapped else None, tuple(is_mapped))
        results = jax.vmap(functools.partial(launch, models), axes)(*arguments)
        return results, [True] * len(results)

    return function
