"""The losses that a config can name. Each maps predictions and targets to a loss for every target."""

from collections.abc import Callable, Mapping
from typing import Annotated

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Bool, Float, Int
from pydantic import AfterValidator, Field
from pydantic.config import JsonDict
from pydantic.fields import FieldInfo

from rnnjax._src.base.errors import ConfigError, suggest
from rnnjax._src.base.other_libraries import suggest_value
from rnnjax._src.base.spec import REGISTER_HINT, invalid
from rnnjax._src.ops.matmul import WIDE

Loss = Callable[[Array, Array], Array]


def cross_entropy(logits: Float[Array, "... classes"], labels: Int[Array, "..."]) -> Float[Array, "..."]:
    """Returns the negative log-probability of each label, in nats."""
    if logits.shape[-1] >= WIDE:
        return _lean_cross_entropy(logits.reshape(-1, logits.shape[-1]), labels.ravel()).reshape(labels.shape)
    # A comparison and not an index: its gradient is then no scatter.
    chosen = labels[..., None] == jnp.arange(logits.shape[-1])
    return jax.nn.logsumexp(logits, axis=-1) - jnp.where(chosen, logits, 0).sum(-1)


@jax.custom_jvp
def _lean_cross_entropy(logits: Float[Array, "rows classes"], labels: Int[Array, " rows"]) -> Float[Array, " rows"]:
    """Computes the cross-entropy in fewer passes over the logits. Its gradient, softmax less one-hot, takes one."""
    return jax.nn.logsumexp(logits, axis=-1) - jnp.take_along_axis(logits, labels[..., None], -1, mode="clip")[..., 0]


@_lean_cross_entropy.defjvp
def _lean_cross_entropy_jvp(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    logits, labels = primals
    logits_tangent, _ = tangents
    normaliser = jax.nn.logsumexp(logits, axis=-1, keepdims=True)
    chosen = jnp.take_along_axis(logits, labels[..., None], -1, mode="clip")
    gradient = jnp.exp(logits - normaliser) - jax.nn.one_hot(labels, logits.shape[-1], dtype=logits.dtype)
    return (normaliser - chosen)[..., 0], (gradient * logits_tangent).sum(-1)


def smoothed_cross_entropy(
    logits: Float[Array, "... classes"], labels: Int[Array, "..."], smoothing: float
) -> Float[Array, "..."]:
    """Returns the cross-entropy against a mix of the label and, with the share `smoothing`, of all classes alike."""
    uniform = jax.nn.logsumexp(logits, axis=-1) - logits.mean(-1)
    return (1 - smoothing) * cross_entropy(logits, labels) + smoothing * uniform


def weighted_sum(
    losses: Float[Array, "..."], mask: Bool[Array, "..."], weights: Float[Array, "..."] | None
) -> tuple[Float[Array, ""], Float[Array, ""]]:
    """Returns the sum of the losses that count, each times its weight, and the sum of those weights."""
    if weights is None:
        return jnp.where(mask, losses, 0).sum(), mask.sum().astype(jnp.float32)
    weights = jnp.where(mask, weights, 0)
    return (weights * jnp.where(weights != 0, losses, 0)).sum(), weights.sum(dtype=jnp.float32)


def pinball(
    quantiles: Float[Array, "... levels"], y: Float[Array, "..."], levels: Float[Array, " levels"]
) -> Float[Array, "..."]:
    """Returns the quantile loss, averaged over the levels."""
    error = y[..., None] - quantiles
    return jnp.maximum(levels * error, (levels - 1) * error).mean(-1)


def symmetric_error(predicted: Array, y: Array, zero: Array) -> Array:
    """Returns the terms of sMAPE, from 0 to 2, for z-scores of which `zero` stands for 0. 0 against 0 gives 0."""
    size = abs(predicted - zero) + abs(y - zero)
    is_sizeable = size > 1e-6 * abs(zero) + 1e-15  # below that, both are 0 but for rounding
    return jnp.where(is_sizeable, 2 * abs(predicted - y) / jnp.where(is_sizeable, size, 1), 0)


NUMERIC: dict[str, Loss] = {
    "mse": lambda predicted, y: jnp.square(predicted - y),
    "mae": lambda predicted, y: jnp.abs(predicted - y),
    "huber": optax.huber_loss,
}
COUNT_LOSSES = ("poisson", "negative_binomial")
CATEGORICAL: dict[str, Loss] = {"cross_entropy": cross_entropy}
REGISTERED: dict[str, Loss] = {}


def _one_of(*built_in: str) -> AfterValidator:
    """Allows these losses, and those that are registered when a config is read."""

    def check(name: str) -> str:
        allowed = [*built_in, *REGISTERED]
        if name not in allowed:
            hint = suggest_value(name, allowed) or f"{suggest(name, allowed)} {REGISTER_HINT}"
            raise invalid(f"{name!r} is not allowed. {hint}")
        return name

    return AfterValidator(check)


def _offering(*built_in: str) -> FieldInfo:
    """Has an editor offer these losses, and those that are registered when the JSON Schema is made."""

    def add_examples(schema: JsonDict) -> None:
        schema["examples"] = [*built_in, *REGISTERED]

    return Field(json_schema_extra=add_examples)


_OF_NUMBERS = (*NUMERIC, "smape", "quantile", *COUNT_LOSSES)
NumericLossName = Annotated[str, _one_of(*_OF_NUMBERS), _offering(*_OF_NUMBERS)]
CategoricalLossName = Annotated[str, _one_of(*CATEGORICAL), _offering(*CATEGORICAL)]


def find_loss(name: str, built_in: Mapping[str, Loss]) -> Loss:
    """Returns the loss of that name, with a check that it gives one value for each target."""
    function = built_in.get(name) or REGISTERED[name]

    def checked(predicted: Array, y: Array) -> Array:
        losses = function(predicted, y)
        if jnp.shape(losses) != y.shape:
            raise ConfigError(
                f"task.loss: {name!r} must give a loss for each target, shaped {list(y.shape)}, but gives "
                f"{list(jnp.shape(losses))}. Take no mean or sum in it: rnnjax does, after masking."
            )
        return losses

    return checked
