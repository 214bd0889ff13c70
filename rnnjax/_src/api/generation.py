"""Writing text with a trained language model."""

import numbers

import jax
import numpy as np
from jaxtyping import Array, Int

from rnnjax._src.api.arguments import require_number
from rnnjax._src.base.arithmetic import next_power_of_two
from rnnjax._src.base.log import note
from rnnjax._src.nn.context import Context
from rnnjax._src.nn.network import Network, Params
from rnnjax._src.tasks.sampling import Sampling, TokenSampler

_LEAST_CAPACITY = 1024  # tokens; beyond that the capacity doubles, so that few shapes are ever compiled
_MOST_TOKENS = 10**8


class TextGenerator:
    """Continues prompts: it tokenizes one, runs the task's sampler as one compiled program, and decodes the result."""

    def __init__(self, sampler: TokenSampler, network: Network, ctx: Context) -> None:
        network.require_causal("generation")
        self._sampler = sampler

        def sample(
            params: Params, tokens: Array, given: Array, stop: Array, seed: Array, sampling: Sampling
        ) -> tuple[Array, Array]:
            key = jax.random.key(seed, impl="threefry2x32")
            model = network.bind(params)
            return sampler.sample(model, tokens, given=given, stop=stop, key=key, sampling=sampling, ctx=ctx)

        self._sample = jax.jit(sample)

    def __call__(self, params: Params, prompt: str, *, length: int, seed: int, sampling: Sampling) -> str:
        """Returns the prompt, as it was given, and up to `length` tokens that follow it."""
        _check_options(length, seed, sampling)
        ids = self._encode(prompt)
        given = len(ids)
        stop = given + length
        capacity = max(next_power_of_two(stop), _LEAST_CAPACITY)
        tokens = np.pad(ids, (0, capacity - given)).astype(np.int32)
        traced = jax.tree.map(np.float32, sampling)
        written = self._sample(params, tokens, np.int32(given), np.int32(stop), np.uint32(seed), traced)
        tokens, count = jax.device_get(written)
        return prompt + self._continuation(prompt, tokens[: int(count)], given)

    def _encode(self, prompt: str) -> Int[np.ndarray, " tokens"]:
        tokenizer = self._sampler.tokenizer
        ids = tokenizer.encode([prompt]).ids
        unknown = int(np.isin(ids, tokenizer.unknown).sum())
        if unknown:
            note(f"{unknown} tokens of the prompt are not in the training vocabulary.")
        if self._sampler.ends_documents or not len(ids):  # a model of one long text has hardly seen a beginning
            return np.r_[tokenizer.end, ids]
        return ids

    def _continuation(self, prompt: str, tokens: Int[np.ndarray, " tokens"], given: int) -> str:
        """Decodes the tokens after the first `given`, in their context, on which the spaces between words depend."""
        decode = self._sampler.tokenizer.decode
        before = decode(tokens[:given])
        whole = decode(tokens)
        added = whole[len(before) :] if whole.startswith(before) else decode(tokens[given:])
        if prompt[-1:].isspace() and not before[-1:].isspace():
            return added.removeprefix(" ")
        return added


def _check_options(length: int, seed: int, sampling: Sampling) -> None:
    require_number("length", length, numbers.Integral, 0, _MOST_TOKENS, f"a number of tokens up to {_MOST_TOKENS:,}")
    require_number("seed", seed, numbers.Integral, 0, 2**32 - 1, "a whole number from 0 to 4294967295")
    require_number("temperature", sampling.temperature, numbers.Real, 0, 1e6, "a number of at least 0")
    if sampling.top_k is not None:
        require_number("top_k", sampling.top_k, numbers.Integral, 1, 2**31 - 1, "a whole number of at least 1")
    if sampling.top_p is not None:
        require_number("top_p", sampling.top_p, numbers.Real, 1e-30, 1, "above 0 and at most 1")
