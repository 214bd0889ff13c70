"""Uses a trained model on data: predicting, scoring and writing text."""

import functools
import os
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from flax import nnx
from jaxtyping import PyTree
from numpy.typing import ArrayLike

from rnnjax._src.api.generation import TextGenerator
from rnnjax._src.api.inference import InferenceCache
from rnnjax._src.api.module_call import ModuleCall
from rnnjax._src.base.errors import ConfigError, DataError
from rnnjax._src.base.process import require_working_jax
from rnnjax._src.config.root import Config
from rnnjax._src.data.batching.examples import Examples
from rnnjax._src.data.readers.files import is_frame
from rnnjax._src.data.schema import TargetLayout
from rnnjax._src.data.source import Query
from rnnjax._src.nn.context import Context, Execution
from rnnjax._src.nn.layers.user_module import HeldModule
from rnnjax._src.nn.network import Params
from rnnjax._src.planner.memory import eval_passes_of
from rnnjax._src.runtime import evaluation
from rnnjax._src.runtime.jax_scope import jax_scope
from rnnjax._src.runtime.job import ModelBundle
from rnnjax._src.runtime.state import Arrays
from rnnjax._src.tasks.sampling import Sampling
from rnnjax._src.training.job import target_spec_of


def _is_file_or_frame(data: object) -> bool:
    return isinstance(data, str | os.PathLike) or is_frame(data)


def with_lengths(data: object, lengths: ArrayLike | None) -> object:
    """Joins a padded array and its lengths into the dict that data types read."""
    if data is None:
        raise DataError("there is no data to read. Pass an array, a DataFrame or the path of a file.")
    if lengths is None:
        return data
    if _is_file_or_frame(data) or isinstance(data, Mapping):
        raise DataError("lengths= goes with an array. In a file or a dict, name them 'lengths' beside 'x'.")
    return {"x": data, "lengths": lengths}


class Predictor:
    """The inference behind `Run`, `Event`, the report, the command line and a sweep's kept runs.

    It keeps the compiled programs. The weights are passed to each call, since a user may replace `Run.params`.
    """

    def __init__(self, config: Config, bundle: ModelBundle) -> None:
        self.config = config
        self.bundle = bundle
        self.cache = InferenceCache(bundle, config.execution)

    def gives_distribution(self, *, probabilities: bool, quantiles: bool, as_frame: bool) -> bool:
        """Says whether to give more than one value for each target, and refuses a kind that the task lacks."""
        offered = self.bundle.task.distribution
        if probabilities and offered != "probabilities":
            raise ConfigError("only a classification run has probabilities to give.")
        if quantiles and offered != "quantiles":
            raise ConfigError("only a run trained with task.loss: quantile has quantiles to give.")
        return probabilities or quantiles or (as_frame and offered == "quantiles")

    def outputs(self, params: Arrays, examples: Examples, method: evaluation.EvalMethod = "predict") -> PyTree:
        """Returns the model's raw outputs for prepared examples."""
        with jax_scope():
            programs = self.cache.programs_for(examples, [(method, examples)])
            return evaluation.predict(programs, params, examples, method)

    def predict(self, params: Arrays, data: object, distribution: bool) -> tuple[Query, np.ndarray]:
        """Returns predictions in original units, and the query that shapes them as an array or a DataFrame."""
        task = self.bundle.task
        with jax_scope():
            query = self.config.data.query(task.schema, target_spec_of(self.config), data, task.columns(distribution))
            programs = self.cache.programs_for(query.examples, [("predict", query.examples)])
            decode = functools.partial(task.decode, distribution=distribution)
            return query, evaluation.predict(programs, params, query.examples, decode=decode)

    def answer(
        self, params: Arrays, data: object, lengths: ArrayLike | None, *, probabilities: bool, quantiles: bool
    ) -> Any:
        """Predicts in the form that `Run.predict` gives: a DataFrame for a file or a DataFrame, and else an array."""
        as_frame = _is_file_or_frame(data)
        distribution = self.gives_distribution(probabilities=probabilities, quantiles=quantiles, as_frame=as_frame)
        if self.config.task.target_layout is TargetLayout.NAMED and not as_frame:
            if lengths is not None:
                raise DataError("lengths= is not passed on to your module. Pass a dict or a tuple of its arguments.")
            with jax_scope():
                return self._module_call(self.placed(params), data)
        query, predicted = self.predict(params, with_lengths(data, lengths), distribution)
        if as_frame:
            return query.as_frame(predicted)
        array = query.as_array(predicted)
        return self.bundle.task.distribution_array(array) if distribution else array

    @functools.cached_property
    def _module_call(self) -> ModuleCall:
        return ModuleCall(self.bundle.network, self.bundle.precision)

    def module(self, params: Arrays) -> nnx.Module:
        """Returns a copy of the user's own module with these weights, in eval mode."""
        first = self.bundle.network.bind(self.placed(params)).layer(0)
        if not isinstance(first, HeldModule):
            raise AttributeError(
                "only a run trained with model= or a registered model has a module of its own. The weights are in "
                "run.params."
            )
        return first.by_user

    def scores(self, params: Arrays, splits: Mapping[str, Examples]) -> dict[str, Any]:
        """Returns {"val", "test", "baselines"} for held-out splits."""
        with jax_scope():
            programs = self.cache.programs_for(max(splits.values(), key=len), eval_passes_of(splits))
            return evaluation.held_out_scores(programs, params, splits)

    def generate(self, params: Arrays, prompt: str, *, length: int, seed: int, sampling: Sampling) -> str:
        """Returns the prompt and what a language model writes after it, or a seq2seq model's answer."""
        if not isinstance(prompt, str):
            raise ConfigError(f"the prompt must be a string, but is {prompt!r:.60}.")
        if self.config.task.target_layout is TargetLayout.TEXT:
            return self.answer(params, [prompt], None, probabilities=False, quantiles=False)[0]
        with jax_scope():
            return self._generator(self.placed(params), prompt, length=length, seed=seed, sampling=sampling)

    @functools.cached_property
    def _generator(self) -> TextGenerator:
        task = self.bundle.task
        sampler = task.sampler()
        if sampler is None:
            raise ConfigError(
                f"only a language_model or seq2seq run writes text, and this is {task.spec.type}. Use predict."
            )
        return TextGenerator(sampler, self.bundle.network, self.context(streaming=False))

    def placed(self, params: Arrays) -> Params:
        """Puts the weights on the device that inference uses."""
        require_working_jax()
        return jax.device_put(params, self.cache.device)

    def context(self, *, streaming: bool) -> Context:
        """Returns the context for calling the model outside a plan."""
        execution = Execution(platform=self.cache.device.platform, streaming=streaming)
        return Context(dtype=self.bundle.precision, execution=execution)
