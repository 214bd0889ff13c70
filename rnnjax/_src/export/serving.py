"""A trained model as one JAX function from original units to original units, with free batch and time axes."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from rnnjax._src.base.errors import ConfigError
from rnnjax._src.base.log import note
from rnnjax._src.data.batching.examples import Batch, series_name
from rnnjax._src.data.preprocessing import in_series_units
from rnnjax._src.data.readers.cell_rules import CellRules, substitute, substitutions
from rnnjax._src.data.schema import Schema, is_measurement
from rnnjax._src.engine.step import blank_carry, restarted
from rnnjax._src.export.series_scales import SeriesScales
from rnnjax._src.nn.context import Context, Execution
from rnnjax._src.nn.layers.pooling import last_valid
from rnnjax._src.nn.layers.recurrent import in_place_of_kernels
from rnnjax._src.nn.model import ModelCarry
from rnnjax._src.nn.network import Network
from rnnjax._src.ops.dispatch import run_stack
from rnnjax._src.ops.kernel import REFERENCE_KERNEL, Masks, Problem, StackCarry, StackWeights
from rnnjax._src.ops.sequence import Seq
from rnnjax._src.tasks.latest import latest_output, latest_window
from rnnjax._src.tasks.task import Task

Tensors = dict[str, Array]
STATE = "state."  # before the name of each array of the state that goes in
NEXT = "next."  # before the name of each that comes out
_STARTED = "started"  # in the state: 0 for a row that has read nothing
_LAST_INPUTS = "inputs"  # in the state: each row's last step, which fills a gap at the start of the next piece
_WINDOW = "window"  # in the state: each row's latest steps
_STEPS = "steps"  # in the state: how many of those there are
_SCALER = "scaler"  # in the state: the mean and the deviation that each row's series took from its first piece
_FAR_FROM_ZERO = 1e3  # standard deviations


class Trained(NamedTuple):
    """All of a run that an export needs."""

    network: Network
    task: Task
    params: dict[str, np.ndarray]
    config: dict[str, Any]  # as JSON
    rules: list[CellRules]  # of each feature of x
    varies_in_length: bool  # as its data type says


def by_definition(
    name: str, problem: Problem, weights: StackWeights, seq: Seq, carry: StackCarry | None, masks: Masks
) -> tuple[Array, StackCarry]:
    """Runs a recurrent layer on the reference kernel, since any faster one would tie the file to this machine."""
    return run_stack(REFERENCE_KERNEL, problem, weights, seq, carry, masks)


def _without_steps(
    name: str, problem: Problem, weights: StackWeights, seq: Seq, carry: StackCarry | None, masks: Masks
) -> tuple[Array, StackCarry]:
    """Runs a recurrent layer on one empty sequence, which leaves its carry as it starts."""
    return by_definition(name, problem, weights, seq._replace(lengths=jnp.zeros(1, jnp.int32)), carry, masks)


@jax.jit
def fill_gaps(
    before: Float[Array, "batch 1 dim"], x: Float[Array, "batch time dim"], known: Bool[Array, "batch time dim"]
) -> Float[Array, "batch time dim"]:
    """Replaces each unknown value by the latest known one, or by `before` if there is none."""
    latest = jax.lax.cummax(jnp.where(known, 1 + jax.lax.broadcasted_iota(jnp.int32, x.shape, 1), 0), axis=1)
    return jnp.take_along_axis(jnp.concatenate([before, x], axis=1), latest, axis=1)


@dataclasses.dataclass
class Served:
    """The function that an export traces, from named input tensors to named output tensors.

    Attributes:
        trained: the run.
        state: it also takes and gives its state, which starts as zeros.
        window: it reads only so many of the latest steps. With `state`, those are the state.
        lengths: it also takes the length of each sequence.
        distribution: it gives probabilities or quantiles.
        dtype: that of the matmuls' operands.
        labels: None, unless the output is classes. A class then comes out as its place here, and the last entry
            stands for padding.
    """

    trained: Trained
    state: bool
    window: int | None
    lengths: bool
    distribution: bool
    dtype: str

    def __post_init__(self) -> None:
        self._network = self.trained.network
        self._task = self.trained.task
        self._schema = self._task.schema
        self._require_exportable()
        _check_digits(self._schema)
        self._params = jax.device_put(self.trained.params)
        self._ctx = Context(dtype=self.dtype, execution=Execution(streaming=self.state and not self.window))
        self._series_scales = SeriesScales(self._task) if self._schema.series_columns else None
        self._blank_carry: ModelCarry = {}
        self._blank_state: Tensors = {}
        if self.state:
            self._find_state()
        labels = self._task.labels(self.distribution)
        self.labels = None if labels is None else np.append(labels, np.zeros(1, labels.dtype))

    def _require_exportable(self) -> None:
        reason = self._task.why_not_export(self.distribution)
        if reason:
            raise ConfigError(f"task.type: {reason}. Use safetensors.")
        reason = self._task.why_not_stream() if self.state else None
        if reason:
            raise ConfigError(f"this model cannot carry a state: {reason}. Export it without.")

    def _find_state(self) -> None:
        """Finds the arrays of the state of one example."""
        schema = self._schema
        x = jnp.zeros((1, 1), jnp.int32) if schema.vocab else jnp.zeros((1, 1, schema.width), jnp.float32)
        if self.window:
            self._blank_state = {_WINDOW: jnp.repeat(x, self.window, axis=1), _STEPS: jnp.zeros(1, jnp.int32)}
        else:
            self._find_carry(x)
        if not schema.vocab:
            self._blank_state[_LAST_INPUTS] = x
        if schema.series_columns:
            self._blank_state[_SCALER] = jnp.zeros((1, 2, len(schema.series_columns)), jnp.float32)

    def _find_carry(self, x: Array) -> None:
        """Makes the layers' carry the state, with a flag for the first piece if zeros are not where a cell starts."""
        batch = Batch(x, None)
        if self._schema.future_features:
            batch = batch._replace(future=jnp.zeros((1, 1, self._schema.horizon, len(self._schema.future_features))))
        self._blank_carry = blank_carry(self._network, self._task, batch, self._ctx)
        self._blank_state = _flatten_carry(self._blank_carry, 1)

        def initial_carry(params: Tensors) -> ModelCarry:
            empty = batch._replace(lengths=jnp.zeros(1, jnp.int32))
            return self._task.forward(self._network.bind(params), empty, None, self._ctx)[1]

        with in_place_of_kernels(_without_steps):
            initial = jax.jit(initial_carry)(self.trained.params)
        of_layers = [carry for name, carry in initial.items() if name != "head"]  # the head's is the pooling so far
        if any(np.any(leaf) for leaf in jax.tree.leaves(of_layers)):
            self._blank_state[_STARTED] = jnp.zeros(1, jnp.float32)

    def inputs(self) -> dict[str, jax.ShapeDtypeStruct]:
        """Returns the shape and type of each input, in the order of the exported function's arguments."""
        schema = self._schema
        batch, time = jax.export.symbolic_shape("batch, time")
        if schema.vocab:
            x = jax.ShapeDtypeStruct((batch, time), np.int32)
        elif schema.flat_inputs:
            x = jax.ShapeDtypeStruct((batch, time), np.float32)
        else:
            x = jax.ShapeDtypeStruct((batch, time, schema.width), np.float32)
        inputs = {"x": x}
        if schema.future_features:
            inputs["future"] = jax.ShapeDtypeStruct((batch, schema.horizon, len(schema.future_features)), np.float32)
        if self._series_scales and self._series_scales.keys:
            inputs["series"] = jax.ShapeDtypeStruct((batch,), np.int32)
        if self.lengths:
            inputs["lengths"] = jax.ShapeDtypeStruct((batch,), np.int32)
        for name, blank in self._blank_state.items():
            inputs[STATE + name] = jax.ShapeDtypeStruct((batch, *blank.shape[1:]), blank.dtype)
        return inputs

    @property
    def series(self) -> list[str]:
        """The ids of the series that the input "series" numbers, if the model has that input."""
        return [series_name(key) for key in self._series_scales.keys] if self._series_scales else []

    def __call__(self, given: Tensors) -> Tensors:
        batch, state = self._batch(given)
        model = self._network.bind(self._params)
        examples = batch.x.shape[0]
        if self.window:
            batch, kept = self._slide_window(batch, given, self.window)
            output = latest_output(self._task, model, batch, self._ctx)
            batch = batch._replace(lengths=None)
        else:
            carry = self._given_carry(given) if self.state else None
            if _STARTED in self._blank_state:
                batch = restarted(batch, given[STATE + _STARTED] == 0)
            output, carry = self._task.forward(model, batch, carry, self._ctx)
            kept = _flatten_carry(carry, examples) | {_STARTED: jnp.ones(examples, jnp.float32)}
        state |= kept
        return {"y": self._decoded(output, batch)} | {NEXT + name: state[name] for name in self._blank_state}

    def _slide_window(self, batch: Batch, given: Tensors, window: int) -> tuple[Batch, Tensors]:
        """Cuts each row to its latest window, and returns that also as the state."""
        x = batch.x
        count = jnp.full(x.shape[0], x.shape[1], jnp.int32) if batch.lengths is None else batch.lengths
        first = jnp.zeros_like(count)  # where in x each row's steps begin
        state = {}
        if self.state:
            x = _take_steps(jnp.concatenate([given[STATE + _WINDOW], x], axis=1), count[:, None] + np.arange(window))
            count = jnp.minimum(given[STATE + _STEPS] + count, window)
            first = window - count
            state = {_WINDOW: x, _STEPS: count}
        steps, lengths = latest_window(self._task, jnp.maximum(count, 1), window)
        latest = _take_steps(x, jnp.minimum(steps + first[:, None], x.shape[1] - 1))
        return batch._replace(x=latest, lengths=lengths), state

    def _given_carry(self, given: Tensors) -> ModelCarry:
        """Undoes `_flatten_carry`."""
        leaves = [given[STATE + name] for name in self._blank_state if name not in (_STARTED, _LAST_INPUTS, _SCALER)]
        carry = jax.tree.unflatten(jax.tree.structure(self._blank_carry), leaves)
        return jax.tree.map(lambda leaf, blank: leaf.reshape(-1, *blank.shape[1:]), carry, self._blank_carry)

    def _scaled(self, values: Array, features: slice | np.ndarray) -> tuple[Array, Array]:
        """Takes these features of x through the steps of `data/preprocessing.py`, and marks the known values."""
        pairs = substitutions(self.trained.rules, np.dtype(np.float32))
        values = substitute(values, [(cells[features], new[features]) for cells, new in pairs])
        scaler = self._schema.feature_scaler
        mean = np.array(scaler.mean)[features]
        std = np.array(scaler.std)[features]
        # The mean is subtracted in two parts, since it may have more digits than a float32.
        mean_high = mean.astype(np.float32)
        mean_low = (mean - mean_high).astype(np.float32)
        scaled = (values - mean_high - mean_low) / std.astype(np.float32)
        return scaled, is_measurement(values) & jnp.isfinite(scaled)

    def _batch(self, given: Tensors) -> tuple[Batch, Tensors]:
        """Returns the inputs as the model reads them, and the part of the next state that follows from them."""
        schema = self._schema
        x = given["x"]
        lengths = jnp.minimum(given["lengths"], x.shape[1]) if self.lengths else None
        batch = Batch(x, lengths)
        if schema.vocab:
            return batch._replace(x=_padding_replaced(x, Seq(x, lengths), 0)), {}

        state = {}
        x, known = self._scaled(x[..., None] if x.ndim == 2 else x, slice(None))
        if self._series_scales:
            counted = _padding_replaced(known, Seq(x, lengths), False)
            scaler = self._series_scales.scaler(x, counted, given.get("series"), given.get(STATE + _SCALER))
            x = self._series_scales.applied(scaler, x)
            targets = len(schema.targets)
            batch = batch._replace(level=scaler[:, :1, :targets], spread=scaler[:, 1:, :targets])
            state[_SCALER] = scaler
        before = given.get(STATE + _LAST_INPUTS, jnp.zeros_like(x[:, :1]))
        x = fill_gaps(before, x, known)
        last = last_valid(Seq(x, lengths))
        if lengths is not None:
            last = jnp.where(lengths[:, None, None] > 0, last, before)
        state[_LAST_INPUTS] = last
        if schema.future_features:
            batch = batch._replace(future=self._future(given["future"], x, last))
        return batch._replace(x=_padding_replaced(x, Seq(x, lengths), 0)), state

    def _future(self, given: Array, x: Array, last: Array) -> Float[Array, "batch origins horizon features"]:
        """Scales the inputs that are known ahead, and fills their gaps, starting from the `last` step of x."""
        features = np.array(self._schema.future_features)
        future = fill_gaps(last[..., features], *self._scaled(given, features))[:, None]
        origins = x.shape[1] if self._schema.carried else 1  # of which only the last is read
        return jnp.broadcast_to(future, (x.shape[0], origins, *future.shape[2:]))

    def _decoded(self, output: Array, batch: Batch) -> Array:
        """Returns what `Run.predict` would, with a class as its place in `labels`."""
        task = self._task
        y = task.decode_numbers(output, self.distribution)
        if batch.level is not None and batch.spread is not None:
            y = in_series_units(y, batch.level, batch.spread, task.spec.target_spec().non_negative)
        y = task.shaped(y, self.distribution)
        if self.distribution:
            y = task.distribution_array(y)
        if task.head_spec.pooling is not None:
            return y
        if self._schema.horizon and (batch.future is not None or not self.state):  # the forecast from the last step
            return last_valid(Seq(y.reshape(*y.shape[:2], -1), batch.lengths)).reshape(y.shape[0], *y.shape[2:])
        padding = 0 if self.labels is None else len(self.labels) - 1
        return _padding_replaced(y, Seq(y, task.output_lengths(batch, y.shape[1])), padding)


def _take_steps(x: Array, steps: Int[Array, "batch window"]) -> Array:
    return jnp.take_along_axis(x, jnp.expand_dims(steps, range(2, x.ndim)), axis=1, mode="promise_in_bounds")


def _padding_replaced(values: Array, seq: Seq, padding: int | bool) -> Array:
    """Replaces whatever [batch, time, ...] holds past the lengths of `seq`."""
    valid = seq.valid()
    if valid is None:
        return values
    return jnp.where(jnp.expand_dims(valid, range(2, values.ndim)), values, padding)


def _check_digits(schema: Schema) -> None:
    """Refuses an input that overflows a float32 in its original units, and notes one that loses digits in it."""
    scaler = schema.input_scaler
    for name, mean, std in zip(schema.inputs, scaler.mean, scaler.std, strict=True):
        if max(abs(mean), std) > float(np.finfo(np.float32).max):
            raise ConfigError(f"the input {name!r} is too large for a float32. Train on it in larger units.")
        if abs(mean) > _FAR_FROM_ZERO * std:
            note(f"the input {name!r} varies little beside its size, so as a float32 it loses digits that count.")


def _flatten_carry(carry: ModelCarry, examples: int) -> Tensors:
    """Names a carry's arrays, in the order of `jax.tree.leaves`.

    Where an example is several rows, as under `per_column`, those get an axis of their own.
    """
    tensors = {}
    for layer in sorted(carry):
        for index, leaf in enumerate(jax.tree.leaves(carry[layer])):
            if leaf.shape[0] != examples:
                leaf = leaf.reshape(examples, -1, *leaf.shape[1:])
            tensors[f"{layer}.{index}"] = leaf
    return tensors
