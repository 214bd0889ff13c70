"""The Poisson and the negative binomial distribution, for counts and intermittent demand.

The negative binomial has the variance mean + dispersion * mean², as in Salinas et al. (2020), "DeepAR: Probabilistic
Forecasting with Autoregressive Recurrent Networks". A dispersion of None stands for the Poisson distribution.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import gammaln
from jaxtyping import Array, Float

LEAST_MEAN = 1e-4  # keeps the likelihood of a count finite where 0 was predicted
LEAST_BASE = 0.1  # of a prediction, so that a window of zeros can still be followed by a count
_LEAST_DISPERSION = 1e-3  # below it, the differences of log-gammas lose their digits


def positive_factor(output: Array) -> Array:
    """Turns a head's output into a positive number, which is 1 for an output of 0."""
    return jax.nn.softplus(output + np.log(np.e - 1).item())


def as_dispersion(output: Array) -> Array:
    """Turns a head's output into a dispersion."""
    return jax.nn.softplus(output - 1) + _LEAST_DISPERSION


def negative_log_likelihood(mean: Array, dispersion: Array | None, count: Array) -> Array:
    """Returns the negative log-probability of each count, in nats."""
    mean = mean + LEAST_MEAN
    if dispersion is None:
        return mean - count * jnp.log(mean) + gammaln(count + 1)
    size = 1 / dispersion
    ways = gammaln(count + size) - gammaln(size) - gammaln(count + 1)
    return size * jnp.log1p(mean / size) + count * jnp.log1p(size / mean) - ways


def quantiles(
    mean: Float[np.ndarray, "... targets"], dispersion: np.ndarray | None, levels: Sequence[float]
) -> Float[np.ndarray, "... levels*targets"]:
    """Returns all targets' quantiles at the first level, then at the next. They are whole numbers."""
    from scipy import stats  # it takes a while to import

    mean = mean + LEAST_MEAN
    if dispersion is None:
        return np.concatenate([stats.poisson.ppf(level, mean) for level in levels], axis=-1)
    size = 1 / dispersion.astype(np.float64)
    return np.concatenate([stats.nbinom.ppf(level, size, size / (size + mean)) for level in levels], axis=-1)
