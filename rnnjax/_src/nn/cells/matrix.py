"""What the built-in matrix-state cells share: heads, projections with a short convolution, norms and config keys.

None of them ends in a linear map. Whatever follows a layer begins with one, and in a residual block it is the output
projection of the cell's paper.
"""

import dataclasses
import functools
import numbers
from collections.abc import Callable, Mapping
from typing import Annotated, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float
from pydantic import Field, model_validator

from rnnjax._src.base.errors import ConfigError
from rnnjax._src.base.log import note_once
from rnnjax._src.base.spec import Count, invalid
from rnnjax._src.nn.cell import BuiltInCell, Cell
from rnnjax._src.nn.cells.specs import StackSpec
from rnnjax._src.nn.noise import uniform
from rnnjax._src.ops.equations import Weights
from rnnjax._src.ops.matmul import matmul
from rnnjax._src.ops.matrix.equations import Features, Filter, Matrix

HEADS = 4
CONV = 4
_EPSILON = 1e-6


@dataclasses.dataclass(frozen=True)
class Headed(Matrix):
    """The base of the built-in cells' equations. A subclass lists its `projections`.

    The projection NAME has the weight `w_NAME`. One that is among `convolved` also has `conv_NAME` and `conv_b_NAME`.

    Attributes:
        heads: each has a state of [key_size, value_size].
        conv: the steps that the short convolution reads. With 0 there is none, and no SiLU after it.
    """

    heads: int
    key_size: int
    value_size: int
    conv: int

    convolved: ClassVar[tuple[str, ...]] = ("q", "k", "v")
    has_output_gate: ClassVar[bool] = True  # whose weight is `w_gate`
    normalizes_each_head: ClassVar[bool] = True

    @property
    def size(self) -> int:
        """The values of all heads together."""
        return self.heads * self.value_size

    def projections(self) -> dict[str, int]:
        """Returns the width of each linear map of the input that the coefficients need, by name."""
        return {"q": self.heads * self.key_size, "k": self.heads * self.key_size, "v": self.size}

    def state_shape(self, weights: Weights) -> tuple[int, int, int]:
        return self.heads, self.key_size, self.value_size

    def filters(self, weights: Weights) -> dict[str, Filter]:
        names = self.convolved if self.conv else ()
        return {name: Filter(weights[f"conv_{name}"], weights[f"conv_b_{name}"]) for name in names}

    def features(self, weights: Weights, x: Array, dtype: DTypeLike) -> Features:
        direct = {name: matmul(x, weights[f"w_{name}"], dtype) for name in self.projections()}
        return Features(convolved={name: direct.pop(name) for name in self.filters(weights)}, direct=direct)

    def by_head(self, features: Float[Array, "... features"]) -> Float[Array, "... heads width"]:
        """Gives each head its share of the features."""
        return features.reshape(*features.shape[:-1], self.heads, -1)


def join_heads(by_head: Float[Array, "... heads width"]) -> Float[Array, "... features"]:
    """Puts the heads side by side."""
    return by_head.reshape(*by_head.shape[:-2], -1)


def rms_normalized(x: Float[Array, "... width"]) -> Float[Array, "... width"]:
    """Gives the last axis a root mean square of 1."""
    return x * jax.lax.rsqrt(jnp.square(x).mean(-1, keepdims=True) + _EPSILON)


def unit_length(x: Float[Array, "... width"]) -> Float[Array, "... width"]:
    """Gives the last axis a length of 1, or just below."""
    return x * jax.lax.rsqrt(jnp.square(x).sum(-1, keepdims=True) + _EPSILON)


def spread_over_heads(low: float, high: float, heads: int) -> Float[np.ndarray, " heads"]:
    """Gives each head the middle of its share of a range.

    A gate's bias is learned as an offset from such a value. Weight decay then draws it back to there, and not to a
    gate that forgets within a few steps.
    """
    return (low + (high - low) * (np.arange(heads) + 0.5) / heads).astype(np.float32)


def selective_decay(weights: Weights, logits: Float[Array, "... heads"]) -> tuple[Array, Array]:
    """Returns Mamba's step size Δ = softplus(logits + bias) and the decay exp(-Δ A), both [..., heads, 1].

    Over the heads, Δ starts between 0.001 and 0.1, and A between 1 and 16.
    """
    heads = logits.shape[-1]
    first_bias = np.log(np.expm1(10 ** spread_over_heads(-3, -1, heads)))
    step_size = jax.nn.softplus(logits + (weights["b_dt"] + first_bias))
    rate = spread_over_heads(1, 16, heads) * jnp.exp(weights["log_a"])
    return step_size[..., None], jnp.exp(-step_size * rate)[..., None]


def selective_decay_weights(heads: int) -> dict[str, Array]:
    """Returns the offsets that `selective_decay` learns."""
    return {"log_a": jnp.zeros(heads, jnp.float32), "b_dt": jnp.zeros(heads, jnp.float32)}


def head_sizes(size: int, heads: int, key_size: int | None, conv: int, key_share: float = 1) -> dict[str, int]:
    """Checks a cell's options, and returns the fields of `Headed`. By default the keys are a share of the values."""
    _check_whole_number("heads", heads, least=1)
    if key_size is not None:
        _check_whole_number("key_size", key_size, least=1)
    _check_whole_number("conv", conv, least=0)
    if size % heads or conv == 1:
        raise ConfigError(_complaint(size, heads, conv))
    value_size = size // heads
    key_size = key_size or max(int(key_share * value_size), 1)
    return {"heads": int(heads), "key_size": int(key_size), "value_size": int(value_size), "conv": int(conv)}


def _check_whole_number(name: str, value: object, least: int) -> None:
    if not isinstance(value, numbers.Integral) or int(value) < least:
        raise ConfigError(f"{name} must be a whole number of at least {least}, but is {value!r}.")


def _complaint(size: int, heads: int, conv: int) -> str:
    if conv == 1:
        return "a convolution over one step mixes nothing. Set conv to 0, or to 2 or more."
    return f"the size {size} cannot be shared among {heads} heads. Make it a multiple of heads."


class HeadedCell(BuiltInCell):
    """Draws the weights of the projections, the convolutions and the output's norm, and adds the cell's `others`."""

    def __init__(self, formula: Headed, inputs: int, rngs: nnx.Rngs, others: Mapping[str, Array]) -> None:
        if formula.value_size == 1 and formula.normalizes_each_head:
            note_once(
                f"with a size of {formula.size} and as many heads, each head has one value, which its norm makes "
                "constant or a mere sign. The layer can hardly learn: raise size, or lower heads."
            )
        widths = formula.projections() | ({"gate": formula.size} if formula.has_output_gate else {})
        weights = {f"w_{name}": uniform(rngs, (inputs, width), inputs) for name, width in widths.items()}
        for name in formula.convolved if formula.conv else ():
            weights[f"conv_{name}"] = uniform(rngs, (formula.conv, widths[name]), formula.conv)
            weights[f"conv_b_{name}"] = jnp.zeros(widths[name], jnp.float32)
        super().__init__(formula, **weights, scale=jnp.ones(formula.size, jnp.float32), **others)


class HeadedSpec(StackSpec):
    """The keys of a built-in matrix-state cell."""

    heads: Count = HEADS
    """The `size` is shared among this many heads, each of which has a matrix of keys by values as its state."""
    key_size: Count | None = None
    """Each head has this many keys. By default they are as many as its values, or half as many in `gla` and `mlstm`."""
    conv: Annotated[int, Field(ge=0, le=64)] = CONV
    """A short causal convolution over this many steps, and a SiLU, come before the state. With 0 they are left out."""

    @model_validator(mode="after")
    def _sizes_agree(self) -> "HeadedSpec":
        if self.size % self.heads or self.conv == 1:
            raise invalid(_complaint(self.size, self.heads, self.conv), "conv" if self.conv == 1 else "heads")
        return self

    def cell(self) -> Callable[..., Cell]:
        return functools.partial(super().cell(), heads=self.heads, key_size=self.key_size, conv=self.conv)
