"""What every layer is given and must return."""

import dataclasses
import math
import zlib
from collections.abc import Callable, Mapping
from typing import Annotated, Any, ClassVar, Literal

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Key
from pydantic import AfterValidator

from rnnjax._src.ops.kernel import Problem
from rnnjax._src.ops.sequence import Seq
from rnnjax._src.spec.base import Registry, Spec, invalid

Activation = Literal["linear", "relu", "tanh", "sigmoid", "gelu", "silu"]


def activate(name: Activation, x: Array) -> Array:
    return x if name == "linear" else getattr(jax.nn, name)(x)


@dataclasses.dataclass(frozen=True)
class Context:
    """How to run one call. Dropout rates may be traced, so trials that differ in them share a compiled program."""

    keys: Key[Array, " batch"] | None = None  # one per example, so that splitting a batch does not change its masks
    rates: Mapping[str, Array | float] = dataclasses.field(default_factory=dict)  # by "layer.key"; absent means 0
    dtype: str = "float32"  # of matmul operands
    platform: str = "cpu"
    sharded: bool = False
    kernel: Callable[[str, Problem], str] = lambda layer, problem: "auto"

    @property
    def training(self) -> bool:
        return self.keys is not None

    def drops(self, site: str) -> bool:
        return self.training and site in self.rates

    def keys_for(self, site: str, draw: int = 0) -> Key[Array, " batch"]:
        salt = jnp.uint32(zlib.crc32(f"{site}/{draw}".encode()))
        return jax.vmap(lambda key: jax.random.fold_in(key, salt))(self.keys)

    def mask(self, site: str, shape: tuple[int, ...], draw: int = 0) -> Float[Array, "batch ..."]:
        """A dropout mask of `shape` for each example, scaled so that its mean is 1."""
        noise = jax.vmap(lambda key: jax.random.uniform(key, shape, jnp.float32))(self.keys_for(site, draw))
        kept = 1 - self.rates[site]
        return (noise < kept).astype(jnp.float32) / kept

    def branch(self, number: int) -> "Context":
        """For one of several parts that share a layer's name and rates, but must not share its masks."""
        return dataclasses.replace(self, keys=self.keys_for("branch", number)) if self.training else self

    def repeated(self, times: int) -> "Context":
        """For a batch in which every example has become `times` adjacent rows."""
        if self.keys is None:
            return self
        return dataclasses.replace(self, keys=jax.vmap(lambda key: jax.random.split(key, times))(self.keys).ravel())


class Layer(nnx.Module):
    """Maps sequences to sequences. `carry` is what the layer returned for the chunk before, or None at the start."""

    outputs: int
    mixes_time: ClassVar[bool] = True  # False when each step is mapped alone, so the layer can run after pooling

    def __call__(self, seq: Seq, carry: Any, ctx: Context) -> tuple[Seq, Any]:
        raise NotImplementedError


def _check_name(name: str) -> str:
    if not name.replace("-", "_").isidentifier() or name == "head":
        raise invalid(
            f"{name!r} cannot name a layer. Start with a letter, use letters, digits, - and _, and not 'head'."
        )
    return name


class LayerSpec(Spec):
    type: str
    name: Annotated[str, AfterValidator(_check_name)]

    def build(self, inputs: int, rngs: nnx.Rngs) -> Layer:
        raise NotImplementedError

    def rates(self) -> dict[str, float]:
        """The layer's dropout rates, by key."""
        return {}

    def time_stride(self) -> int:
        return 1


LAYERS = Registry(LayerSpec)


def uniform(rngs: nnx.Rngs, shape: tuple[int, ...], fan: int) -> Array:
    """Uniform within 1 / sqrt(fan), as in PyTorch, so that its learning rates carry over."""
    bound = fan**-0.5
    # Drawn flat: XLA compiles the generator several times faster for one axis.
    return jax.random.uniform(rngs.params(), (math.prod(shape),), jnp.float32, -bound, bound).reshape(shape)
