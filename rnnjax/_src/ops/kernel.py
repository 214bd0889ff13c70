"""The contract between a stack of recurrent layers and the kernels that can compute it."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple, Protocol

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from rnnjax._src.ops.equations import Carry, Equations, Weights
from rnnjax._src.ops.sequence import Seq

# Both are indexed [layer][direction]; direction 1 runs backwards in time.
StackWeights = tuple[tuple[Weights, ...], ...]
StackCarry = tuple[tuple[Carry, ...], ...]


class Masks(NamedTuple):
    """Dropout masks, already scaled by 1 / (1 - rate). No gradient flows into them."""

    between: tuple[Float[Array, "batch time outputs"], ...] | None = None  # on each layer's output but the last
    recurrent: tuple[tuple[Float[Array, "batch size"], ...], ...] | None = None  # [layer][direction]


@dataclasses.dataclass(frozen=True)
class Problem:
    """Everything static about one call: enough to tell whether a kernel can run it, and to guess its cost."""

    cell: Equations
    batch: int
    time: int
    inputs: int
    size: int
    layers: int = 1
    directions: int = 1
    dtype: str = "float32"
    platform: str = "cpu"  # as `jax.Device.platform`: cpu, gpu or tpu
    lengths: bool = False
    resets: bool = False
    dropout: bool = False
    recurrent_dropout: bool = False
    vmapped: bool = False
    sharded: bool = False


class Kernel(Protocol):
    """One way to compute a stack. Kernels match on the exact type of `problem.cell`, never on a base class."""

    def unsupported(self, problem: Problem) -> str | None:
        """Why this kernel cannot run the problem, as a clause ("it needs a CPU"), or None when it can."""

    def run(
        self, problem: Problem, weights: StackWeights, seq: Seq, carry: StackCarry, masks: Masks
    ) -> tuple[Float[Array, "batch time outputs"], StackCarry]:
        """Outputs, zero past each length, and the carry of the last valid step. `seq` is already cleared."""


class Pass(NamedTuple):
    """The inputs of one layer in one direction."""

    weights: Weights
    x: Float[Array, "batch time inputs"]
    carry: Carry
    lengths: Int[Array, " batch"] | None
    resets: Bool[Array, "batch time"] | None  # true where the state is dropped before the step, in the order of travel
    keep: Float[Array, "batch size"] | None


def resets_backwards(resets: Bool[Array, "batch time"] | None) -> Bool[Array, "batch time"] | None:
    """Travelling backwards, a border is met one step earlier: on the last step of the sequence before it."""
    return None if resets is None else jnp.pad(resets[:, 1:], ((0, 0), (0, 1)))


LayerResult = list[tuple[Float[Array, "batch time size"], Carry]]


def layer_by_layer(
    run_layer: Callable[[list[Pass]], LayerResult], weights: StackWeights, seq: Seq, carry: StackCarry, masks: Masks
) -> tuple[Float[Array, "batch time outputs"], StackCarry]:
    """Runs a stack with a function that maps one layer's passes, forwards then backwards, to (outputs, carry) each."""
    x, final = seq.values, []
    for index, layer in enumerate(weights):
        if index and masks.between is not None:
            x = x * masks.between[index - 1]
        keeps = (None,) * len(layer) if masks.recurrent is None else masks.recurrent[index]
        passes = [
            Pass(each, x, carry[index][back], seq.lengths, resets_backwards(seq.resets) if back else seq.resets, keep)
            for back, (each, keep) in enumerate(zip(layer, keeps, strict=True))
        ]
        outputs, carries = zip(*run_layer(passes), strict=True)
        x = jnp.concatenate(outputs, axis=-1)
        final.append(carries)
    return x, tuple(final)
