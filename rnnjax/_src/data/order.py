"""The order of training examples, as a pure function of the seed and the step.

grain's own shuffle is not a permutation at some lengths, repeats itself across seeds, and takes one index at a time.
"""

import numpy as np
from jaxtyping import Int

from rnnjax._src.data.examples import PADDING

_ROUNDS = 6


def _mix(x: np.ndarray) -> np.ndarray:
    """The SplitMix64 finaliser."""
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return x ^ (x >> np.uint64(31))


def permute(
    index: Int[np.ndarray, " n"], count: int, seed: int, epoch: Int[np.ndarray, " n"] | int = 0
) -> Int[np.ndarray, " n"]:
    """Where each index lands in a permutation of range(count): a Feistel network, walked until it is in range."""
    half = np.uint64(max(((count - 1).bit_length() + 1) // 2, 2))
    low = (np.uint64(1) << half) - np.uint64(1)
    keys = _mix((np.uint64(seed) << np.uint64(32)) + np.broadcast_to(epoch, index.shape).astype(np.uint64))
    result, pending = index.astype(np.uint64), np.arange(len(index))
    while len(pending):
        left, right, key = result[pending] >> half, result[pending] & low, keys[pending]
        for turn in range(_ROUNDS):
            left, right = right, left ^ (_mix(key + right * np.uint64(_ROUNDS) + np.uint64(turn)) & low)
        result[pending] = (left << half) | right
        pending = pending[result[pending] >= count]
    return result.astype(np.int64)


def steps_per_epoch(count: int, batch: int) -> int:
    return -(-count // batch)


def batch_indices(
    steps: Int[np.ndarray, " updates"], count: int, batch: int, seed: int | None
) -> Int[np.ndarray, "updates batch"]:
    """The examples of each update, in order when `seed` is None. An epoch's last batch is padded."""
    epoch, step = np.divmod(steps, steps_per_epoch(count, batch))
    index = step[:, None] * batch + np.arange(batch)
    real = index < count
    if seed is not None:
        index[real] = permute(index[real], count, seed, np.broadcast_to(epoch[:, None], index.shape)[real])
    return np.where(real, index, PADDING)
