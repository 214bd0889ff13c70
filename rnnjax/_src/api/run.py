"""`Run` is a trained model with all that it needs to read new data, and `load` opens a stored one."""

import dataclasses
import functools
import os
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import jax.numpy as jnp
import numpy as np
from flax import nnx
from numpy.typing import ArrayLike

from rnnjax._src.api.arguments import require_count
from rnnjax._src.api.contents import RunContents, read_run
from rnnjax._src.api.events import UserCallback
from rnnjax._src.api.inference import portable_kernel
from rnnjax._src.api.inspection import Inspection, first_batch, inspect
from rnnjax._src.api.predictor import with_lengths
from rnnjax._src.api.sliding import SlidingStream, sliding_window
from rnnjax._src.api.step_encoder import StepEncoder
from rnnjax._src.api.streaming import Stream
from rnnjax._src.api.training_call import train_run
from rnnjax._src.base.errors import DataError, RunError
from rnnjax._src.base.files import user_path
from rnnjax._src.base.host_arrays import fill_from_past
from rnnjax._src.base.log import held_notes, note, say
from rnnjax._src.base.yaml_documents import dump_yaml
from rnnjax._src.config.overrides import Overrides, override_list
from rnnjax._src.data.batching.examples import Batch
from rnnjax._src.data.schema import TargetLayout
from rnnjax._src.data.text.tokenizer import Tokenizer
from rnnjax._src.report.cards import run_card, weights_table
from rnnjax._src.report.charts import history_figure
from rnnjax._src.runtime import distributed
from rnnjax._src.runtime.jax_scope import default_semantics, jax_scope
from rnnjax._src.storage.history import history_frame
from rnnjax._src.storage.run_directory import RunDirectory
from rnnjax._src.tasks.sampling import Sampling
from rnnjax._src.tasks.task import Objective
from rnnjax._src.training.job import target_spec_of

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure


class Run:
    """A trained model, as `rnnjax.train` and `rnnjax.load` return it.

    Attributes:
        config: the run's `Config`, with its defaults filled in.
        params: {"layer/...": array}: the weights that were best on validation, or the last without validation.
            Under `train.refit`, they are those that were trained on all rows.
        summary: the dict that `rnnjax train --json` prints.
        path: the run directory, or None.
    """

    def __init__(self, contents: RunContents) -> None:
        self.config = contents.saved_run.config
        self.params = contents.final.params
        self.summary = contents.summary
        self.path = contents.path
        self._contents = contents
        self._predictor = contents.final.predictor
        self._bundle = self._predictor.bundle
        self._saved_run = contents.saved_run
        self._data = contents.data
        self._callbacks = contents.callbacks
        self._absolute_path = contents.path.absolute() if contents.path else None  # the working directory may change

    def __repr__(self) -> str:
        return f"<rnnjax.Run: {self.config.task.type}, {self.summary['steps']:,} steps, {self.path or 'in memory'}>"

    def _repr_html_(self) -> str:
        network = self._bundle.network
        in_layer_order = sorted(network.shapes, key=lambda name: network.with_weights.index(name.partition("/")[0]))
        return run_card(
            title=repr(self).strip("<>"),
            summary=self.summary,
            scorecard=self._contents.predictor.bundle.task.scorecard(),
            weights=weights_table({name: network.shapes[name] for name in in_layer_order}, network.trained),
            config=dump_yaml(self.config.model_dump(exclude_none=True)),
        )

    @property
    def history(self) -> "pd.DataFrame":
        """The training history, with a row for each validation: step, train_loss, lr, val_loss and so on.

        It has grad_norm where that is logged.
        """
        return history_frame(self._saved_run.records)

    def plot(self) -> "Figure":
        """Draws the losses, and the gradient's norm where that is logged."""
        return history_figure(self._saved_run.records, self.summary["best_step"])

    def train(
        self,
        *,
        more_steps: int | None = None,
        data: object = None,
        overrides: Overrides = (),
        callbacks: Iterable[UserCallback] | None = None,
    ) -> "Run":
        """Continues training from the last update, to the config's length or for `more_steps`, and returns a new `Run`.

        It is a resume, in this run's directory if it has one of its own, and `overrides` may change what a resume may.
        `data` is needed only for a loaded run whose data came from Python. The `callbacks` are by default those
        that this run was trained with in this process.
        """
        if more_steps is not None:
            require_count("more_steps", more_steps)
            overrides = [*override_list(overrides), f"train.steps={self.summary['steps'] + more_steps}"]
        directory = self._directory_to_continue_in()
        contents = train_run(
            self.config.model_dump(),
            overrides=overrides,
            data=self._data if data is None else data,
            model=self._contents.module,
            objective=self._contents.passed_objective,
            callbacks=self._callbacks if callbacks is None else callbacks,
            out=directory,
            resume=directory is not None,
            saved_run=self._saved_run if directory is None else None,
        )
        return trained_run(contents)

    def _directory_to_continue_in(self) -> Path | None:
        """Returns the run's directory, which must still be at this run's step, or None to train in memory."""
        directory = self._absolute_path
        if self.path is None or directory is None:
            return None
        with held_notes():
            snapshot = self._saved_run.latest()
        if snapshot is None or snapshot.step != self.summary["steps"]:
            now = "without a checkpoint" if snapshot is None else f"at {snapshot.step:,}"
            raise RunError(
                f"{directory} was at step {self.summary['steps']:,} and is now {now}. Load it again, or restore it."
            )
        if RunDirectory(directory).is_in_sweep:
            note(f"{directory} belongs to a sweep, so it stays as it is and training goes on in memory.")
            return None
        return directory

    @jax_scope()
    def inspect(self, data: object, *, lengths: ArrayLike | None = None) -> Inspection:
        """Returns the hidden states on some data, and the gradient that reaches each time step.

        `data` and `lengths` are as for `predict`.
        """
        data = with_lengths(data, lengths)
        schema = self._bundle.task.schema
        if schema.carried or self.config.task.target_layout is TargetLayout.NEXT_TOKEN:  # not cut into windows
            x, _, beside = StepEncoder(self.config.data, schema)(data)
            batch = Batch(jnp.asarray(fill_from_past(np.nan_to_num(x), np.isfinite(x), axis=1)), None, **beside)
        else:
            query = self.config.data.query(schema, target_spec_of(self.config), data, schema.targets)
            batch = first_batch(query.examples)
        params = self._predictor.placed(self.params)
        return inspect(self._bundle, params, batch, self._predictor.context(streaming=False))

    @default_semantics()
    def export(
        self,
        path: str | os.PathLike[str],
        *,
        format: Literal["onnx", "stablehlo", "safetensors"] | None = None,
        state: bool = False,
        window: bool | int | None = None,
        lengths: bool = False,
        probabilities: bool = False,
        quantiles: bool = False,
    ) -> dict[str, Any]:
        """Writes the model for another runtime, and returns what `rnnjax export --json` prints.

        Args:
            path: its suffix names the format, unless `format` does.
            state: the model also takes and gives its state, to read a sequence in pieces.
            window: the model reads only the latest window of `x`, and with `state` keeps that window, as for `stream`.
            lengths: the model also takes `lengths`. An ONNX model of whole sequences always may.
            probabilities: as for `predict`.
            quantiles: as for `predict`.
        """
        from rnnjax._src.export.files import Trained, export, holds_weights_alone

        distribution = self._predictor.gives_distribution(
            probabilities=probabilities, quantiles=quantiles, as_frame=False
        )
        trained = Trained(
            network=self._bundle.network,
            task=self._bundle.task,
            params=self.params,
            config=self.config.model_dump(mode="json"),
            rules=self.config.data.input_rules(self._bundle.task.schema),
            varies_in_length=self.config.data.varies_in_length,
        )
        file = user_path(path, "the file to export to")
        steps = None if holds_weights_alone(file, format) else self._sliding_window(window, carries=state)
        return export(trained, file, format, state=state, window=steps, lengths=lengths, distribution=distribution)

    @default_semantics()
    def predict(
        self, data: object, *, lengths: ArrayLike | None = None, probabilities: bool = False, quantiles: bool = False
    ) -> Any:
        """Predicts in original units: an array shaped like y for an array, and a DataFrame for a file or DataFrame.

        A forecast from a table is the `horizon` rows past the end of each series, with the time column first.
        `lengths` goes with a padded array. With `probabilities`, a classifier gives one column per class. A DataFrame
        holds a run's quantiles beside its median; with `quantiles`, an array has them on a last axis of its own.

        With an objective, it calls your module: on an array, on a tuple of its arguments, or on a dict of them.
        """
        return self._predictor.answer(self.params, data, lengths, probabilities=probabilities, quantiles=quantiles)

    @default_semantics()
    def stream(self, *, probabilities: bool = False, window: bool | int | None = None) -> Stream:
        """Returns a function that takes sequences a few steps at a time, and remembers them between calls.

        Args:
            probabilities: as for `predict`.
            window: True keeps a sliding window of the latest steps, as long as that of training, and reads it anew
                on each call, which equals `predict`. A number gives another length. False carries the recurrent
                state instead, which is faster. By default the state is carried wherever the model allows that.
        """
        distribution = self._predictor.gives_distribution(probabilities=probabilities, quantiles=False, as_frame=False)
        steps = self._sliding_window(window, carries=True)
        kind = Stream if steps is None else functools.partial(SlidingStream, window=steps)
        return kind(
            bundle=self._bundle,
            params=self._predictor.placed(self.params),
            read=StepEncoder(self.config.data, self._bundle.task.schema),
            distribution=distribution,
            ctx=self._predictor.context(streaming=steps is None),
            kernel=portable_kernel(self.config.execution),
        )

    def _sliding_window(self, window: bool | int | None, *, carries: bool) -> int | None:
        return sliding_window(self._bundle, self.config.data.trained_window(), window, carries=carries)

    @default_semantics()
    def generate(
        self,
        prompt: str = "",
        *,
        length: int = 200,
        temperature: float = 1.0,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int = 0,
    ) -> str:
        """Returns the prompt and up to `length` more tokens from a language model, or a seq2seq model's answer to it.

        Each token is drawn from the `top_k` likeliest, and of those from the fewest that hold the share `top_p`.
        A `temperature` of 0 always takes the likeliest.
        """
        sampling = Sampling(temperature=temperature, top_k=top_k, top_p=top_p)
        return self._predictor.generate(self.params, prompt, length=length, seed=seed, sampling=sampling)

    @property
    def tokens(self) -> list[str]:
        """The text of each token id that the model reads, as a stream and an exported model number them."""
        vocabulary = self._bundle.task.schema.vocabulary
        if vocabulary is None:
            raise AttributeError("only a run on text has tokens.")
        tokenizer = Tokenizer(vocabulary)
        return [tokenizer.decode([token_id]) for token_id in range(tokenizer.size)]

    @property
    def model(self) -> Any:
        """A copy of your own module with the trained weights, in eval mode and without any head."""
        return self._predictor.module(self.params)

    @default_semantics()
    def evaluate(self, data: object = None) -> dict[str, Any]:
        """Returns {"val", "test", "baselines"} on the run's own splits, or with all of `data` as the test split.

        Under `train.refit`, its own splits are scored by the first model, since the second has trained on them.
        """
        spec = self.config.data
        target_spec = target_spec_of(self.config)
        if data is None:
            dataset = spec.prepare(target_spec.model_copy(update={"trained": self._saved_run.schema}), self._data)
            self._saved_run.require_same_data(dataset, "To score it as new data, pass it with --data.")
            splits = {split: examples for split, examples in dataset.splits.items() if split != "train"}
        else:
            splits = {"test": spec.labelled(self._bundle.task.schema, target_spec, data)}
        if not any(map(len, splits.values())):
            raise DataError(
                "there is no held-out example with a target to score. Pass a file that has some with --data."
            )
        if data is None:
            scored = self._scored()
            return scored.predictor.scores(scored.params, splits)
        return self._predictor.scores(self.params, splits)

    def _scored(self) -> RunContents:
        """Returns the model that has seen no held-out row."""
        params = self._contents.params if self._contents.refitted else self.params
        return dataclasses.replace(self._contents, params=params, path=self._absolute_path)

    @default_semantics()
    def backtest(
        self,
        data: object,
        *,
        stride: int | None = None,
        last: int | None = None,
        refit: bool = False,
        level: float | None = None,
        false_alarms: float = 0.001,
    ) -> "pd.DataFrame":
        """Forecasts from rolling origins in a table, and returns a row for each series, origin and step ahead.

        After the series and the time, its columns are `origin`, `step`, `split`, `truth`, `forecast`, `baseline`,
        `residual`, the interval from `lower` to `upper`, the standardised residual `score`, and `anomaly`. With
        several targets, those from `truth` on come for each, after its name. Under `train.refit` it uses the first
        model, which has seen no held-out row.

        Args:
            data: a DataFrame or a file, with the targets.
            stride: the rows from one origin to the next, counted back from each series' end. By default the horizon.
            last: only so many of the latest origins. The default is all, or with `refit` three.
            refit: train a new model for each origin, on the rows before it alone.
            level: the share of validation's truths that lie in the interval. The default is the model's own outer
                quantiles, or 0.8 if it has none.
            false_alarms: the share of validation's rows that would count as anomalies.
        """
        from rnnjax._src.api.backtest.table import backtest  # which imports pandas

        return backtest(
            self._scored(), data, stride=stride, last=last, refit=refit, level=level, false_alarms=false_alarms
        )


def trained_run(contents: RunContents, says_verdict: bool = True) -> Run:
    """Returns the run that training has left, or raises what a callback raised, with that as its attribute `run`."""
    error = contents.callback_error
    run = Run(contents)
    if says_verdict and "verdict" in run.summary and distributed.leads():
        say(run.summary["verdict"])
    if error is None:
        return run
    kept = f"saved in {contents.path}, and " if contents.path else ""
    error.add_note(f"A callback raised this. Step {run.summary['steps']:,} is {kept}in this error's attribute `run`.")
    vars(error)["run"] = run
    raise error


def load(path: str | os.PathLike[str], *, model: nnx.Module | None = None, objective: Objective | None = None) -> Run:
    """Opens a run directory. It may have been moved, and its training data need not be there.

    A run trained with `model=` needs a module of the same structure again. Its present weights do not matter. One
    trained with `objective=` needs that only to be scored or trained further.
    """
    return Run(read_run(path, model, objective))
