"""Sorts examples into buckets by the lengths of their inputs and targets, so that short ones are padded less."""

import numpy as np
from jaxtyping import Int

from rnnjax._src.base.arithmetic import next_power_of_two
from rnnjax._src.data.batching.examples import Buckets

_BUCKET_SHARES = (0.93, 0.7, 0.35)  # of the examples that fit, below the bucket that holds all
_BUCKETED_FROM = 2000  # fewer examples would not repay compiling each bucket


def choose_buckets(steps: Int[np.ndarray, "count 2"]) -> Buckets:
    """Returns at most four buckets for training, each at least a fifth shorter than the next."""
    buckets = [_longest(steps)]
    if len(steps) < _BUCKETED_FROM:
        return tuple(buckets)
    sample = steps[:: len(steps) // 10**6 + 1]
    for share in _BUCKET_SHARES:
        inputs, targets = np.maximum(np.quantile(sample, share, axis=0, method="higher"), 1).tolist()
        if inputs + targets <= 0.8 * sum(buckets[0]):
            buckets.insert(0, (inputs, targets))
    return tuple(buckets)


def single_bucket(steps: Int[np.ndarray, "count 2"]) -> Buckets:
    """Returns one bucket for new data, rounded up to powers of two so that few shapes are ever compiled."""
    inputs, targets = _longest(steps)
    return ((next_power_of_two(inputs), next_power_of_two(targets)),)


def bucket_numbers(steps: Int[np.ndarray, "count 2"], buckets: Buckets) -> Int[np.ndarray, " count"]:
    """Returns the shortest bucket that holds each example."""
    too_short = [(steps > np.array(bucket, steps.dtype)).any(1) for bucket in buckets]
    return np.array(too_short).sum(0, dtype=np.int8)


def _longest(steps: Int[np.ndarray, "count 2"]) -> tuple[int, int]:
    inputs, targets = steps.max(0, initial=1).tolist()
    return inputs, targets
