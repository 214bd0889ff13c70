"""Inference on sequences that arrive a piece at a time."""

import copy
import dataclasses
import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple, cast

import jax
import numpy as np
from jaxtyping import Array

from rnnjax._src.api.direct_steps import DirectSteps, direct_steps
from rnnjax._src.api.step_encoder import StepEncoder
from rnnjax._src.base.errors import ConfigError, DataError
from rnnjax._src.base.host_arrays import fill_from_past
from rnnjax._src.base.process import require_working_jax
from rnnjax._src.data.batching.examples import Batch
from rnnjax._src.data.preprocessing import in_series_units
from rnnjax._src.engine.step import blank_carry, restarted
from rnnjax._src.nn.context import Context, step_by_step
from rnnjax._src.nn.model import ModelCarry
from rnnjax._src.nn.network import Params
from rnnjax._src.ops.dispatch import KERNELS
from rnnjax._src.ops.kernel import Problem
from rnnjax._src.runtime.jax_scope import default_semantics
from rnnjax._src.runtime.job import ModelBundle
from rnnjax._src.tasks.task import StreamDecoder


class _Piece(NamedTuple):
    """The output of one call of the model, and how many of its steps each row has."""

    output: Array
    steps: np.ndarray


def _preferring(kernel: str, ctx: Context) -> Context:
    """Returns a context that uses this kernel wherever it can run. A run may have been trained on another machine."""

    def choose(layer: str, problem: Problem) -> str:
        can_run = KERNELS[kernel].unsupported(dataclasses.replace(problem, by_name=True)) is None
        return kernel if can_run else "auto"

    return dataclasses.replace(ctx, execution=dataclasses.replace(ctx.execution, kernel=choose))


class Stream:
    """Predicts on sequences that arrive a few steps at a time, keeping the model's state from call to call.

    `Run.stream` makes one. Call it with the next steps, and it gives what the model would on all steps so far, or with
    a sliding window on the latest of them. The first call sets the batch size, which holds until `reset()`.

        stream = run.stream()
        stream(x[:, :100])  # the history
        latest = stream(x[:, 100:101])  # then each step as it comes
        stream.reset([2])  # row 2 begins a new sequence
    """

    # The first call sets these, and the first after a full reset.
    _batch_fields: dict[str, Any]  # what came with the present chunk, as in `Encoded`
    _names: Sequence[object] | None  # of the series in the rows, where the data names them
    _fresh: np.ndarray  # true for the rows of which the model has read nothing
    _last_step: np.ndarray  # fills a gap at the start of the next chunk
    _held: np.ndarray  # steps that do not yet fill a stride
    _held_counts: np.ndarray  # how many of those each row has
    _decoder: StreamDecoder | None  # for a task that decodes all outputs so far

    def __init__(
        self,
        *,
        bundle: ModelBundle,
        params: Params,
        read: StepEncoder,
        distribution: bool,
        ctx: Context,
        kernel: str | None,
    ) -> None:
        reason = bundle.task.why_not_stream()
        if reason:
            raise ConfigError(f"this run cannot stream: {reason}. Use run.predict.")
        self._task = bundle.task
        self._network = bundle.network
        self._params = params
        self._read = read
        self._distribution = distribution
        self._ctx = ctx if kernel is None else _preferring(kernel, ctx)
        self._may_step_directly = kernel is None and ctx.execution.platform == "cpu"
        self._stride = math.prod(spec.time_stride() for spec in bundle.network.specs)
        self._compiled_forward = jax.jit(default_semantics()(self._forward))
        self._carry: ModelCarry | None = None  # None until the first call
        self._direct_by_shape: dict[tuple[int, ...], DirectSteps | None] = {}
        self._direct: DirectSteps | None = None  # the one that took the last step, and can go on from there

    def __copy__(self) -> "Stream":
        """Returns a stream that goes on from here by itself. It shares no state, since steps change that in place."""
        return copy.deepcopy(self)

    def reset(self, rows: int | slice | Sequence[int] | np.ndarray | None = None) -> None:
        """Starts new sequences in the given rows, named by their numbers or by a mask.

        Without `rows` it forgets everything, and the next call may have another batch size.
        """
        self._direct = None
        if rows is None:
            self._carry = None
            self._read.forget()
        elif self._carry is not None:
            try:
                self._fresh[rows] = True
            except IndexError:
                raise DataError(f"stream: {rows!r:.60} are not among its {len(self._fresh)} rows.") from None
            self._read.forget(list(itertools.compress(self._names or [None], self._fresh)))
            self._held_counts[rows] = 0
            self._last_step[rows] = 0
            if self._decoder:
                self._decoder.reset(rows)

    def __call__(self, chunk: object) -> Any:
        """Reads the next steps, and predicts in original units.

        Args:
            chunk: an array [batch, steps, features] in original units, in which a gap repeats the last known value.
                A run on a table also takes a DataFrame, and a run on text takes a string or token ids [batch, steps].

        Returns:
            A prediction for each new step, or for a task that pools, the one prediction as of the latest step.
            For CTC, it is each row's list of labels so far.
        """
        if self._direct is not None and self._direct.step_from_raw(chunk):
            self._last_step = self._direct.x  # like the carry, it is an array that native code updates in place
            return self._answer(self._direct.output.copy())

        require_working_jax()
        x, names, self._batch_fields = self._read(chunk)
        if self._carry is None:
            self._begin(x, names)
        self._require_same_rows(x, names)
        if np.count_nonzero(np.isfinite(x)) < x.size:
            x = np.concatenate([self._last_step, x], axis=1)
            x = fill_from_past(x, np.isfinite(x), axis=1)[:, 1:]
        self._last_step = x[:, -1:].copy()

        if self._decoder:
            return self._decode_onwards(self._decoder, x)
        self._direct = self._direct_steps_for(x)
        if self._direct is None:
            return self._answer(self._outputs(x))
        assert self._carry is not None
        self._direct.step(x, self._carry)
        self._carry = self._direct.carry
        if type(chunk) is np.ndarray and (scales := self._read.plain_scales(chunk.dtype)):
            self._direct.accept_raw(chunk.dtype, scales)
        return self._answer(self._direct.output.copy())

    def _answer(self, output: np.ndarray) -> Any:
        """Turns the model's output into a prediction in original units."""
        decoded = self._task.decode(output, self._distribution)
        if "spread" in self._batch_fields:
            non_negative = self._task.spec.target_spec().non_negative
            decoded = in_series_units(decoded, self._batch_fields["level"], self._batch_fields["spread"], non_negative)
        return self._task.shaped(decoded, self._distribution)

    def _outputs(self, x: np.ndarray) -> np.ndarray:
        """Returns the model's output for each new step, or for a task that pools the one as of the last."""
        if x.shape[1] == self._stride == 1:  # nothing to hold back or to cut up
            step_output, self._carry = self._run(x, None)
            self._fresh[:] = False
            return np.asarray(step_output)
        if self._task.head_spec.pooling is None:
            return np.concatenate([piece.output for piece in self._run_in_strides(x)], axis=1)
        return np.asarray(self._run_in_strides(x)[-1].output)

    def _direct_steps_for(self, x: np.ndarray) -> DirectSteps | None:
        """Returns the native code for this chunk, if it is one step that needs nothing but its input and a carry."""
        is_single_step = x.shape[1] == self._stride == 1
        has_carry = bool(self._carry)  # a sliding window has none
        is_plain = has_carry and not self._batch_fields and not self._fresh.any()
        if not self._may_step_directly or not is_single_step or not is_plain:
            return None
        if x.shape not in self._direct_by_shape:
            self._direct_by_shape[x.shape] = self._compile_direct_steps(x)
        return self._direct_by_shape[x.shape]

    @default_semantics()
    def _compile_direct_steps(self, x: np.ndarray) -> DirectSteps | None:
        assert self._carry is not None
        return direct_steps(lambda x, carry: self._forward(self._params, x, None, carry, None, {}), self._carry, x)

    @default_semantics()
    def _begin(self, x: np.ndarray, names: Sequence[object] | None) -> None:
        """Makes the state of a batch of new sequences like these."""
        self._names = names
        self._decoder = self._task.stream_decoder(len(x), self._distribution)
        self._fresh = np.ones(len(x), bool)
        self._last_step = np.zeros_like(x[:, :1])
        self._held = np.zeros((len(x), self._stride, *x.shape[2:]), x.dtype)
        self._held_counts = np.zeros(len(x), np.int32)
        self._carry = self._first_carry()

    def _first_carry(self) -> ModelCarry:
        batch = Batch(cast(Array, self._held), None, **self._fields_of_steps(0, self._stride))
        return blank_carry(self._network, self._task, batch, self._ctx)

    def _fields_of_steps(self, first: int, count: int) -> dict[str, Any]:
        """Returns the further fields of the batch that holds these steps of the chunk."""
        if "future" in self._batch_fields and self._task.head_spec.pooling is None:
            return self._batch_fields | {"future": self._batch_fields["future"][:, first : first + count]}
        return self._batch_fields

    def _require_same_rows(self, x: np.ndarray, names: Sequence[object] | None) -> None:
        if names and self._names and names != self._names:
            raise DataError(
                f"stream: it holds the series {self._names[:10]}, but got {names[:10]}. Call reset() to start anew."
            )
        if len(x) != len(self._fresh):
            raise DataError(
                f"stream: it holds {len(self._fresh)} sequences, but got {len(x)}. Call reset() to start anew."
            )

    def _forward(
        self,
        params: Params,
        x: Array,
        lengths: Array | None,
        carry: ModelCarry,
        fresh: Array | None,
        batch_fields: dict[str, Any],
    ) -> tuple[Array, ModelCarry]:
        batch = Batch(x, lengths, **batch_fields)
        if fresh is not None:
            batch = restarted(batch, fresh)
        ctx = step_by_step(self._ctx) if x.shape[1] == self._stride else self._ctx
        return self._task.forward(self._network.bind(params), batch, carry, ctx)

    def _run(self, x: np.ndarray, lengths: np.ndarray | None, first: int = 0) -> tuple[Array, ModelCarry]:
        """Calls the compiled model. An array that says nothing is left out, since passing one costs microseconds."""
        fresh = self._fresh.copy() if self._fresh.any() else None
        if self._stride == 1:
            lengths = None
        return self._compiled_forward(
            self._params, x, lengths, self._carry, fresh, self._fields_of_steps(first, x.shape[1])
        )

    def _decode_onwards(self, decoder: StreamDecoder, x: np.ndarray) -> object:
        pieces = self._run_in_strides(x)
        provisional = np.asarray(pieces.pop().output) if self._held_counts.any() else None
        for piece in pieces:
            decoder.add(np.asarray(piece.output), piece.steps)
        return decoder.result(provisional, np.minimum(self._held_counts, 1))

    def _run_in_strides(self, x: np.ndarray) -> list[_Piece]:
        """Runs the model on as many whole strides as each row has, and holds the rest back. Returns every output."""
        stride = self._stride
        steps = x.shape[1]
        rows = np.arange(len(x))[:, None]
        joined = np.concatenate([self._held, np.zeros_like(x), np.zeros_like(self._held)], axis=1)
        joined[rows, self._held_counts[:, None] + np.arange(steps)] = x
        strides, self._held_counts = np.divmod(self._held_counts + steps, stride)
        self._held = joined[rows, (strides * stride)[:, None] + np.arange(stride)]

        outputs = []
        total = int(strides.max())
        done = 0
        while done < total:
            size = 1 << ((total - done).bit_length() - 1)  # a power of two, so that few shapes are ever compiled
            lengths = np.clip(strides - done, 0, size).astype(np.int32) * stride
            output, self._carry = self._run(joined[:, done * stride : (done + size) * stride], lengths, done)
            self._fresh &= lengths == 0
            outputs.append(_Piece(output, lengths // stride))
            done += size
        if self._held_counts.any():  # read as the end of the sequence for now, and again once their stride is full
            output, _ = self._run(self._held, self._held_counts)
            outputs.append(_Piece(output, np.minimum(self._held_counts, 1)))
        return outputs
