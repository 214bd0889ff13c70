"""What every task declares and computes. Nothing outside this package knows a task in any other way.

A task is a `TaskSpec` under `@TASKS.add("name")`, which holds its config keys and the facts that need no data, and the
`Task` that the spec builds once the data is known.
"""

import dataclasses
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Annotated, ClassVar, Generic, Literal, NamedTuple, Protocol, SupportsFloat, TypeVar

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PyTree, Shaped

from rnnjax._src.base.errors import ConfigError, DataError
from rnnjax._src.base.spec import AutoOrFlag, Registry, Spec, listed
from rnnjax._src.base.wording import plural
from rnnjax._src.data.batching.examples import Batch, Examples
from rnnjax._src.data.schema import Schema, TargetLayout, TargetSpec
from rnnjax._src.nn.context import Context, in_chunk
from rnnjax._src.nn.layer import LayerSpec
from rnnjax._src.nn.layers.pooling import last_valid
from rnnjax._src.nn.model import HeadSpec, Model, ModelCarry
from rnnjax._src.nn.network import Network
from rnnjax._src.ops.sequence import Seq
from rnnjax._src.tasks.chunked import Measure, Remainder, run_in_chunks
from rnnjax._src.tasks.losses import REGISTERED as REGISTERED_LOSSES
from rnnjax._src.tasks.metrics import REGISTERED as REGISTERED_METRICS
from rnnjax._src.tasks.metrics import Comparands, MetricName, metric_by_name, summed_metric
from rnnjax._src.tasks.report_section import Block, TrainedRun
from rnnjax._src.tasks.sampling import TokenSampler
from rnnjax._src.tasks.scorecard import LOSS, Baseline, Metric, Scorecard

Output = Float[Array, "batch steps outputs"]  # scaled values, or logits
Metrics = dict[str, float]
Objective = Callable[..., object]  # the user's objective(model, batch, keys)
_REGISTERED_SUM = "registered/"  # sets the sums of a registered metric apart from the task's
TALLY = "tally/"  # before a metric's name among the sums: see `tally`
_SAMPLE_WEIGHT = "/sample_weight"  # the sum of the user's sample weights, if there are any
AnyArray = TypeVar("AnyArray", np.ndarray, Array)  # NumPy's on the host, or JAX's while an export is traced


@dataclasses.dataclass(frozen=True, kw_only=True)
class StartingValues:
    """What `rnnjax init` writes into a first config for a task."""

    size: int  # of the recurrent layer
    batch_size: int
    most_steps: int = 3000
    bidirectional: bool = False  # where the examples are whole sequences
    whole_sequence_keys: Mapping[str, tuple[object, str]] = dataclasses.field(default_factory=dict)  # (value, reason)


class Outcome(NamedTuple):
    """What `Task.predict` and the baselines give for a whole split, beside its targets and which of those count."""

    output: np.ndarray
    baselines: Mapping[str, np.ndarray]
    y: np.ndarray
    mask: np.ndarray


class StreamDecoder(Protocol):
    """Decodes a stream whose result at each step depends on the outputs before."""

    def reset(self, rows: object) -> None:
        """Forgets these rows, which NumPy can index by."""

    def add(self, output: np.ndarray, steps: np.ndarray) -> None:
        """Takes the next outputs, of which each row has so many `steps`."""

    def result(self, provisional: np.ndarray | None, steps: np.ndarray) -> object:
        """Returns the prediction so far. `provisional` is a last step of output, which later input will replace."""


class TokenAxis(NamedTuple):
    """An axis of a weight that has an entry for each token, which a warm start matches by the token's text."""

    weight: str
    axis: int
    vocabulary: Literal["vocabulary", "target_vocabulary"]  # the schema's field for those tokens


class TaskSpec(Spec):
    """The `task` section of a config, with the facts about a task that hold for any data."""

    type: str
    """The task says what the model learns to predict. The default is `forecast` for tables, `regression` for `arrays`,
    `language_model` for `text`, `seq2seq` for `pairs`, and otherwise `classification`.
    """
    head: AutoOrFlag = "auto"
    """The head is the output layer that the task puts after the model. With `false` there is none, and the model's
    outputs go to the loss as they are. `auto` adds it, except to a module of your own that has the task's width.
    """

    target_layout: ClassVar[TargetLayout]  # it trains on every data type that offers this layout
    known_metrics: ClassVar[Mapping[str, Metric]] = {}  # all that its task can report, besides the loss
    known_baselines: ClassVar[Mapping[str, Baseline]] = {}
    head_keys: ClassVar[tuple[str, ...]] = ()  # a warm start keeps the head's weights only if these are the same
    default_data_type: ClassVar[str | None] = None  # with None, the path or the Python object decides
    default_layer: ClassVar[Mapping[str, object]] = {"type": "lstm"}  # the model of a config that gives none

    def target_spec(self) -> TargetSpec:
        """Says which targets the data must provide."""
        return TargetSpec(layout=self.target_layout)

    def without_layers(self) -> "TaskSpec":
        """Returns this config without the keys that become `HeadSpec.head_layers`, whose dropout rates are traced."""
        return self

    def build(self, schema: Schema, layers: Sequence[LayerSpec]) -> "Task":
        """Makes the task for this data and this model, or raises a `ConfigError` if they do not suit it."""
        raise NotImplementedError

    def starting_values(self, examples: int, span: int) -> StartingValues:
        """Sizes a first model for so many training examples, of `span` stored rows each."""
        if examples < 5000:
            size = 32
        elif examples < 200_000:
            size = 64
        else:
            size = 128
        batch_size = 2 ** int(math.log2(max(examples // 8, 4)))
        return StartingValues(size=size, batch_size=min(batch_size, 64))


class BuiltInTaskSpec(TaskSpec):
    """The keys of a task that compares the model's output with targets."""

    metrics: Annotated[list[MetricName], listed(str)] = []  # noqa: RUF012
    """These metrics, which you have registered, are scored beside the task's own."""


TASKS = Registry(TaskSpec, open_to_users=True)
SpecT = TypeVar("SpecT", bound=TaskSpec)


def find_metric(name: str) -> Metric:
    """Looks a metric up by its name alone, which is all that a stored sweep has."""
    if name in REGISTERED_METRICS:
        return REGISTERED_METRICS[name].meaning
    declared = {task: spec.known_metrics[name] for task, spec in TASKS.classes.items() if name in spec.known_metrics}
    if len({metric.higher_is_better for metric in declared.values()}) > 1:
        raise ConfigError(f"the tasks {sorted(declared)} mean different things by the metric {name!r}. Rename one.")
    return next(iter(declared.values()), LOSS if name == "loss" else metric_by_name(name))


def is_declared_metric(name: str) -> bool:
    """Says whether a task or a registration states the direction of the metric of that name."""
    if name in REGISTERED_METRICS:
        return not REGISTERED_METRICS[name].is_guessed
    return name == "loss" or any(name in spec.known_metrics for spec in TASKS.classes.values())


def mean(total: SupportsFloat, weight: SupportsFloat) -> float:
    """Divides a sum by its weight. The mean of nothing is 0."""
    return float(total) / float(weight) if weight else 0.0


def tally(metric: str, part: Shaped[Array, "batch ..."], whole: Shaped[Array, "batch ..."]) -> dict[str, Array]:
    """Returns an entry of `Task.sums` that keeps a metric's numerator and denominator apart for each example.

    The scores of each series and the verdict's interval come from such entries. With a second axis, as of classes,
    the metric is the mean of the ratios along it.
    """
    return {TALLY + metric: jnp.stack([part, whole], axis=1, dtype=jnp.float32).reshape(len(part), 2, -1)}


class Task(Generic[SpecT]):
    """Joins data to a model: it runs the model on a batch, scores the output, and decodes it into the user's terms.

    A subclass must define `loss` and `decode_numbers`. Losses and metrics are sums over examples, divided only at the
    end, so no split into batches or devices changes them.

    Attributes:
        adds_up_over_time: promises that `forward`, `loss`, `sums` and `baselines` may be given a chunk of time steps,
            and that the chunks' sums are the sequence's. The whole output then never has to fit in memory. Without
            the promise, only the layers run in chunks. A subclass does not inherit it, since its loss may differ.
        distribution: what the task can give in place of one value for each target, if anything.
        loss_name: the value of `task.loss`, if the task has that key.
        registered_loss: the user's own loss, if the task has one.
        outputs_per_prediction: above 1 where a model without a head gives that loss more than the prediction.
        logged_names: the names of what `logged` gives.
        reads_whole_splits: some metrics come from `split_metrics`, and not from sums.
        predicts_numbers: a target less its prediction is a residual, so a run on a table can be backtested.
        usual_baselines: those for a backtest to show where no verdict has chosen one, in order of preference.
        objective: the user's own objective, if the task runs one and has been given it.
    """

    adds_up_over_time: ClassVar[bool] = False
    distribution: Literal["probabilities", "quantiles"] | None = None
    logged_names: tuple[str, ...] = ()
    reads_whole_splits: bool = False
    predicts_numbers: bool = False
    usual_baselines: tuple[str, ...] = ()
    objective: Objective | None = None

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        cls.adds_up_over_time = vars(cls).get("adds_up_over_time", False)

    def __init__(self, spec: SpecT, schema: Schema, head_spec: HeadSpec) -> None:
        self.spec = spec
        self.schema = schema
        self.head_spec = head_spec
        if spec.head != "auto":
            self.head_spec = dataclasses.replace(head_spec, added=spec.head)
        if spec.head is False and head_spec.head is not None:
            raise ConfigError(
                "task.head: a decoder, tied weights and inputs that are known ahead all work through the task's head. "
                "Remove task.head: false, or what needs the head."
            )
        self.loss_name: str = getattr(spec, "loss", "")
        self.registered_loss = REGISTERED_LOSSES.get(self.loss_name)
        self.outputs_per_prediction = 1
        self._registered_metrics = spec.metrics if isinstance(spec, BuiltInTaskSpec) else []
        # A stream masks the start of each series itself.
        self._warmup = 0 if schema.carried else spec.target_spec().warmup

    def read_without_head(self, outputs: int) -> None:
        """Prepares to read so many outputs of a model that has no head, or refuses them."""
        if outputs != self.head_spec.outputs:
            raise ConfigError(
                f"task.head: without a head the model must give the task's {plural(self.head_spec.outputs, 'output')}, "
                f"but it gives {outputs}. Change its last layer, or set task.head: true."
            )

    def rehearse(self, network: Network, splits: Mapping[str, Examples]) -> None:
        """Checks the model against the data, and learns what only both together show, before anything is compiled."""

    # Running the model

    def forward(self, model: Model, batch: Batch, carry: ModelCarry | None, ctx: Context) -> tuple[Output, ModelCarry]:
        """Returns the output that the loss reads, and the model's next carry."""
        seq, carry = model(Seq(batch.x, batch.lengths, batch.resets), carry, ctx)
        return seq.values, carry

    def predict(self, model: Model, batch: Batch, carry: ModelCarry | None, ctx: Context) -> tuple[Array, ModelCarry]:
        """Returns what `decode` reads, without looking at the targets."""
        return self.measured(None, model, batch, carry, ctx)

    def measured(
        self, measure: Measure | None, model: Model, batch: Batch, carry: ModelCarry | None, ctx: Context
    ) -> tuple[PyTree, ModelCarry]:
        """Returns `measure` of the output, or with None the output itself. It works in chunks of time if it may."""
        if ctx.execution.time_chunk and self.adds_up_over_time:
            remainder = self.remainder(model, batch, carry, ctx)
            if remainder is not None:
                return run_in_chunks(remainder, carry, ctx.execution.time_chunk, measure)
        output, carry = self.forward(model, batch, carry, ctx)
        if measure is None:
            return output, carry
        return measure(output, batch), carry

    def remainder(self, model: Model, batch: Batch, carry: ModelCarry | None, ctx: Context) -> Remainder | None:
        """Runs the layers that need whole sequences, and returns the work that is left for chunks of time.

        Returns None where one chunk holds everything, and for a model that pools, which cuts its own chunks.
        """
        seq = Seq(batch.x, batch.lengths, batch.resets)
        whole_layers = model.needing_whole()
        if self.head_spec.pooling is not None or not ctx.execution.chunks(seq):
            return None
        seq, carried = model.run(slice(whole_layers), seq, carry, ctx)

        def forward(chunk: Batch, carry: ModelCarry | None, start: Array) -> tuple[Output, ModelCarry]:
            return self.forward(model, chunk, carry, in_chunk(ctx, start, whole_layers))

        return Remainder(forward=forward, batch=batch._replace(x=seq.values), carried=carried)

    def output_lengths(self, batch: Batch, steps: int) -> Int[Array, " batch"] | None:
        """Returns how many of an output's `steps` belong to each example, or None if all do."""
        return batch.lengths

    def last_prediction(self, model: Model, batch: Batch, ctx: Context) -> Float[Array, ""]:
        """Returns the number whose gradient `Run.inspect` shows: the last z-scores or highest logits, summed."""
        output, _ = self.forward(model, batch, None, ctx)
        if self.head_spec.pooling is None:
            output = last_valid(Seq(output.reshape(*batch.x.shape[:2], -1), batch.lengths))
        return output.sum() if self.schema.target_scaler else output.max(-1).sum()

    # Scoring

    def scored(self, batch: Batch) -> tuple[Shaped[Array, "batch steps targets"], Bool[Array, "batch steps targets"]]:
        """Returns the targets, and which of them count."""
        assert batch.y is not None and batch.mask is not None
        if not self._warmup:
            return batch.y, batch.mask
        steps = jnp.arange(batch.mask.shape[1])
        if batch.offset is not None:
            steps += batch.offset
        return batch.y, batch.mask & (steps >= self._warmup)[:, None]

    def check_output(self, output: Output, batch: Batch) -> None:
        """Refuses, before anything is compiled, a model whose output does not have a step for each target's."""
        assert batch.y is not None
        if output.shape[1] != batch.y.shape[1]:
            raise ConfigError(
                f"model: it gives {output.shape[1]} steps, but the task needs {batch.y.shape[1]}. Keep every step."
            )

    def loss(self, output: Output, batch: Batch) -> tuple[Float[Array, ""], Float[Array, ""]]:
        """Returns the loss summed over the batch, and the weight by which that sum is divided."""
        raise NotImplementedError

    def sums(self, output: Output, batch: Batch) -> dict[str, Array]:
        """Returns the sums over the batch from which `metrics` are computed."""
        total, weight = self.loss(output, batch)
        sums = {"loss": total, "weight": weight, **self.registered_sums(output, batch)}
        if batch.weights is not None:
            sums[_SAMPLE_WEIGHT] = weight
        return sums

    def logged(self, output: Output, batch: Batch) -> dict[str, Float[Array, ""]]:
        """Returns further sums that each update reports. They are divided by the loss's weight."""
        return {}

    def comparands(self, output: Output, batch: Batch) -> Comparands:
        """Returns what a registered metric reads. By default that is the logits and the number of the right class."""
        y, mask = self.scored(batch)
        return Comparands(predicted=output, target=y[..., 0].astype(jnp.int32), mask=mask[..., 0])

    def registered_sums(self, output: Output, batch: Batch) -> dict[str, Array]:
        """Returns the sums of the metrics under `task.metrics`."""
        return {
            _REGISTERED_SUM + name: summed_metric(name, self.comparands(output, batch))
            for name in self._registered_metrics
        }

    def count(self, batch: Batch) -> Int[Array, ""]:
        """Counts the examples that are scored."""
        _, mask = self.scored(batch)
        if self.schema.carried:  # each row of a stream is an example, however the stream is cut
            mask = mask.reshape(-1, self.schema.horizon or 1, mask.shape[2])
        return mask.any((1, 2)).sum()

    def metrics(self, sums: Mapping[str, np.ndarray]) -> Metrics:
        """Turns the `sums` and the `count` of a whole split into its metrics."""
        if sums.get(_SAMPLE_WEIGHT) == 0:  # it would pass for a loss of 0
            raise DataError("data.sample_weight: every target that is to be scored has the weight 0. Check the split.")
        metrics = {"loss": mean(sums["loss"], sums["weight"])} if "loss" in sums else {}
        metrics["count"] = int(sums["count"])
        return metrics | {name: mean(*sums[_REGISTERED_SUM + name]) for name in self._registered_metrics}

    def from_tally(self, metric: str, ratio: np.ndarray) -> np.ndarray:
        """Turns the ratio that a `tally` gives into that metric."""
        return ratio

    def text_metrics(self, output: np.ndarray, references: list[list[str]]) -> Metrics:
        """Scores what `predict` gave against the right texts, for data that has them."""
        return {}

    def split_metrics(self, output: np.ndarray, outcome: Outcome) -> Metrics:
        """Scores the model's or a baseline's output for a whole split, if the task `reads_whole_splits`."""
        return {}

    def needs_decoding(self, metric: str) -> bool:
        """Says whether a metric comes from `text_metrics` or `split_metrics`, which validation usually goes without."""
        return metric in self.spec.known_metrics and self.spec.known_metrics[metric].needs_decoding

    def breakdown(self, sums: Mapping[str, np.ndarray], outcomes: Mapping[str, Outcome]) -> dict[str, object]:
        """Returns further entries of a summary, from the `sums` of the last held-out split and the outcome of each."""
        return {}

    def baselines(self, batch: Batch) -> dict[str, Output]:
        """Returns the outputs of trivial predictions, by name. They are scored as the model's is."""
        return {}

    def headline(self) -> str:
        """Names the metric by which the verdict compares the model with its baselines, under a built-in loss."""
        return "loss"

    def units(self, metric: str) -> dict[str, object]:
        """Returns all that decides what a metric measures. Two values can be compared only if these are equal."""
        units: dict[str, object] = {"task": self.spec.type, "targets": sorted(self.schema.targets)}
        if metric == "loss":
            units["loss"] = self.loss_name
        return units

    def scored_steps(self) -> tuple[bool, int, int | None]:
        """Returns which steps of an example are scored: whether each is, from which one on, and how far ahead."""
        target_spec = self.spec.target_spec()
        return target_spec.per_step, target_spec.warmup, self.schema.horizon

    def scorecard(self) -> Scorecard:
        """Gathers what the task declares about its scores."""
        metrics = {"loss": LOSS, **self.spec.known_metrics}
        metrics |= {name: find_metric(name) for name in self._registered_metrics}
        scorecard = Scorecard(headline=self.headline(), metrics=metrics, baselines=self.spec.known_baselines)
        if self.registered_loss is None:
            return scorecard
        metrics["loss"] = Metric(f"Loss {self.loss_name!r}")
        return dataclasses.replace(scorecard, headline="loss", fallback=scorecard.headline)

    def report_section(self, run: TrainedRun) -> list[Block]:
        """Returns what the report shows of the model's predictions."""
        return []

    # Decoding

    def decode_numbers(self, output: AnyArray, distribution: bool) -> AnyArray:
        """Returns [examples, steps, columns] in original units, with a class as its place in `labels`.

        With `distribution`, the columns are probabilities or quantiles. `predict` calls this on NumPy arrays and an
        export traces it, so it must work on both.
        """
        raise NotImplementedError

    def labels(self, distribution: bool) -> np.ndarray | None:
        """Returns the labels for which the decoded numbers stand, or None if they stand for themselves."""
        if distribution or not self.schema.classes:
            return None
        return np.array(self.schema.classes)

    def decode(self, output: np.ndarray, distribution: bool) -> np.ndarray:
        """Returns [examples, steps, columns] in the user's own units or labels."""
        numbers = self.decode_numbers(output, distribution)
        labels = self.labels(distribution)
        return numbers if labels is None else labels[numbers]

    def columns(self, distribution: bool) -> list[str]:
        """Names the decoded columns."""
        return self.schema.targets

    def shaped(self, decoded: AnyArray, distribution: bool) -> AnyArray:
        """Shapes decoded values like the user's y: one for each example, or without pooling one for each step."""
        schema = self.schema
        if not distribution and schema.target_shape is not None:
            one_prediction = schema.target_shape
        elif not distribution and (schema.target_scaler is None or schema.vocabulary):
            one_prediction = []
        elif schema.horizon:
            one_prediction = [schema.horizon, decoded.shape[-1]]
        else:
            one_prediction = [decoded.shape[-1]]
        if self.head_spec.pooling is None:
            return decoded.reshape(decoded.shape[0], -1, *one_prediction)
        return decoded.reshape(decoded.shape[0], *one_prediction)

    def distribution_array(self, columns: AnyArray) -> AnyArray:
        """Rearranges the last axis of a decoded distribution, for a user who wants an array and not a table."""
        return columns

    # What else a trained model can do

    def sampler(self) -> TokenSampler | None:
        """Returns what continues a prompt, if the task can."""
        return None

    def why_not_stream(self) -> str | None:
        """Says why the model cannot read a sequence in pieces, if it cannot."""
        return self._why_no_plain_inputs()

    @property
    def ignores_scale(self) -> bool:
        """Whether predictions in original units are the same whichever scale a series is given."""
        return False

    @property
    def fixed_window(self) -> bool:
        """Whether the model only works on windows as long as those of training."""
        return False

    def seasons(self) -> tuple[int, ...]:
        """Returns the seasons by which a series that is shorter than the window is continued backwards."""
        return ()

    def why_not_carry(self) -> str | None:
        """Says why a stream must read its whole window anew each time, if it must."""
        return None

    def stream_decoder(self, rows: int, distribution: bool) -> StreamDecoder | None:
        """Returns the decoder of a new stream, or None if `decode` serves for each piece alone."""
        return None

    def why_not_export(self, distribution: bool) -> str | None:
        """Says why `forward` and `decode_numbers` do not make a model for another runtime, if they do not."""
        return self._why_no_plain_inputs()

    def _why_no_plain_inputs(self) -> str | None:
        if self.schema.has_token_columns:
            return "its tokens have several columns or characters, which only `predict` encodes"
        return None

    def token_axes(self, weights: Iterable[str]) -> list[TokenAxis]:
        """Lists the axes of the head that run over tokens, given the names of all of the model's weights."""
        return []
