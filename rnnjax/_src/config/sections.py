"""Defines the `train` and `execution` sections of a config."""

from collections.abc import Callable
from typing import Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    BeforeValidator,
    ByteSize,
    Field,
    PlainValidator,
    SerializeAsAny,
    TypeAdapter,
    ValidationError,
    WithJsonSchema,
    model_validator,
)

from rnnjax._src.base.errors import suggest
from rnnjax._src.base.spec import AutoOrFlag, Count, Rate, Registry, Spec, as_list, invalid, listed
from rnnjax._src.ops.dispatch import KERNELS
from rnnjax._src.tasks.scorecard import Monitor
from rnnjax._src.tasks.task import find_metric


def whole_as_int(given: object) -> object:
    """Lets a whole number be written like 1e9, which YAML and Python both read as a float."""
    if isinstance(given, float) and given.is_integer():
        return int(given)
    return given


_Length = Annotated[Count, BeforeValidator(whole_as_int)]


class CallbackSpec(Spec):
    """Configures a callback that a user has registered."""

    type: str

    def make(self) -> Callable[[Any], object]:
        """Returns the function to call with each event of one run or trial."""
        raise NotImplementedError


CALLBACKS = Registry(CallbackSpec, open_to_users=True)


def _as_callback(given: object) -> object:
    """Lets a name stand for a callback without options."""
    if callable(given):
        raise invalid("a config holds the names of registered callbacks. Pass a function as callbacks=[...].")
    return given if isinstance(given, dict | CallbackSpec) else {"type": given}


_NAME_OR_KEYS = {"type": ["string", "object"]}
_Callback = Annotated[SerializeAsAny[CallbackSpec], CALLBACKS.validator, BeforeValidator(_as_callback)]
_Callbacks = Annotated[
    list[_Callback],
    BeforeValidator(as_list),
    WithJsonSchema({"anyOf": [_NAME_OR_KEYS, {"type": "array", "items": _NAME_OR_KEYS}]}),
]
Tracker = Literal["mlflow", "wandb"]


class TrainSpec(Spec):
    """The `train` section says how long to train, in what batches, and from which weights."""

    batch_size: Count = 64
    """Each update uses this many examples, counted over all devices. An epoch's last batch is padded and masked."""
    steps: _Length | None = None
    """Training runs for this many updates. The default is 1,000, unless `epochs` is given."""
    epochs: _Length | None = None
    """Training makes this many passes over the data. Give either this or `steps`."""
    eval_every: _Length | None = None
    """The model is validated, and a record is logged, every this many steps. The default is one epoch, kept within 50
    to 500 steps unless `epochs` is given."""
    checkpoint_every: _Length | None = None
    """A checkpoint is saved every this many steps, in a run and in each trial of a sweep. By default a run saves once a
    minute, and it always saves its last step. By default trials save every few seconds where that costs under 2% of the
    time, and trials that are over in a moment never save."""
    patience: _Length | None = None
    """Early stopping ends training after this many validations in a row without a better `monitor`."""
    monitor: str = "loss"
    """This validation metric picks the best weights, and decides early stopping and the `plateau` schedule. It may also
    be an entry of your objective, or a value that a callback logs."""
    monitor_mode: Literal["auto", "min", "max"] = "auto"
    """The monitor is to be lowest (`min`) or highest (`max`). `auto` knows the built-in and registered metrics, and
    guesses any other by its name."""
    ema: Rate | None = None
    """An exponential moving average of the weights is kept with this decay, like 0.999. Validation, the best weights
    and predictions then use the average."""
    refit: bool = False
    """After the scores are taken, a second model is trained from the start on all rows, for as many steps as were best.
    Predictions and exports use that one, and so know the latest data."""
    callbacks: _Callbacks = []  # noqa: RUF012
    """These callbacks, which you have registered, are called after each validation. Write each as its name, or as
    `{type: name, option: value}`."""
    log_to: Annotated[list[Tracker], listed(Tracker)] = []  # noqa: RUF012
    """The config and the metrics are also sent to MLflow (`mlflow`) or to Weights & Biases (`wandb`)."""
    precision: Literal["float32", "bfloat16"] = "float32"
    """`bfloat16` trains in mixed precision: it rounds the operands of matmuls, while parameters, cell state and loss
    stay float32."""
    log_grad_norm: bool = False
    """If true, the history records the norm of the gradient. With `optimizer.clip_norm` it always does."""
    init_from: str | None = None
    """Fine-tuning (a warm start) begins from this run directory: each layer starts from the weights that it has there
    under the same name."""
    freeze: Annotated[list[str], listed(str)] = []  # noqa: RUF012
    """These layers are frozen, so training does not change them. A part of a layer is named like `encoder/layer0`."""

    @model_validator(mode="after")
    def _one_length(self) -> "TrainSpec":
        if self.steps and self.epochs:
            raise invalid("steps and epochs are both set. Keep one.", "epochs")
        return self

    def monitored(self) -> Monitor:
        """Returns the monitor with its direction. A name may begin with `val_`, as the history's columns do."""
        name = self.monitor.removeprefix("val_")
        if self.monitor_mode == "auto":
            return Monitor(name, find_metric(name).higher_is_better)
        return Monitor(name, higher_is_better=self.monitor_mode == "max")


class _Size(ByteSize):
    """pydantic's size in bytes. It also takes `1Gi`, as Kubernetes writes it, and no text after the unit."""

    byte_sizes = ByteSize.byte_sizes | {f"{prefix}i": ByteSize.byte_sizes[f"{prefix}ib"] for prefix in "kmgt"}
    byte_string_pattern = ByteSize.byte_string_pattern + r"\s*$"


def parse_bytes(given: object) -> int:
    """Returns the bytes in a size like 1GiB or 500MB. A bare number counts bytes."""
    try:
        return int(TypeAdapter(_Size).validate_python(str(given)))
    except ValidationError:
        raise invalid(f"expected 'auto' or a size like 1GiB, but got {given!r}.") from None


def _auto_or_count(given: object) -> object:
    is_count = type(given) is int and 1 <= given < 2**31  # isinstance would let `true` pass
    if given != "auto" and not is_count:
        raise invalid(f"expected 'auto' or a whole number of at least 1, but got {given!r}.")
    return given


def _auto_or_size(given: object) -> object:
    if given != "auto":
        parse_bytes(given)
    return given


def _auto_or_kernel(name: str) -> str:
    if name not in ("auto", *KERNELS):
        raise invalid(f"unknown kernel {name!r}. {suggest(name, ['auto', *KERNELS])}")
    return name


# These are checked by hand, since pydantic would report a fault once for each member of a union.
_AutoOrCount = Annotated[Any, PlainValidator(_auto_or_count, Literal["auto"] | Count)]
_AutoOrSize = Annotated[Any, PlainValidator(_auto_or_size, str | int)]
_AutoOrKernel = Annotated[str, AfterValidator(_auto_or_kernel), WithJsonSchema({"enum": ["auto", *KERNELS]})]


class MeshSpec(Spec):
    """The device mesh says over how many devices batches and weights are sharded."""

    data: Annotated[int, Field(ge=-1)] = -1
    """Data parallel training splits each batch over this many devices. -1 takes as many as pay, up to all that
    there are, and with `fsdp` all."""
    fsdp: Count = 1
    """Fully sharded data parallel (FSDP) training splits the weights and their optimizer state over this many devices,
    which also share each batch."""

    @model_validator(mode="after")
    def _has_devices(self) -> "MeshSpec":
        if self.data == 0:
            raise invalid("data must be a number of devices, or -1 for all.", "data")
        return self


class ExecutionSpec(Spec):
    """The `execution` section says how to compute. None of it changes the result beyond rounding."""

    device: Literal["auto", "cpu", "gpu", "cuda", "tpu"] = "auto"
    """Training runs on this kind of device; `auto` lets the planner choose. Naming one that is absent is an error."""
    kernel: _AutoOrKernel = "auto"
    """This kernel computes the recurrent layers; `auto` lets the planner choose, by heuristics or by autotuning. Naming
    one that cannot run is an error."""
    cuda_graphs: AutoOrFlag = "auto"
    """If true, the update is captured in CUDA graphs on a GPU."""
    steps_per_dispatch: _AutoOrCount = "auto"
    """One call to the device runs at most this many updates, which spreads the cost of the call over them."""
    micro_batch: _AutoOrCount = "auto"
    """Gradient accumulation takes at most this many examples through the model at once on each device, and sums their
    gradients exactly."""
    time_chunk: _AutoOrCount = "auto"
    """Gradient checkpointing over time keeps the activations of at most this many steps at once, and recomputes the
    rest for the backward pass."""
    embedding: Literal["auto", "device", "host"] = "auto"
    """The table of an embedding with `sparse: true` is kept on the `device`, or offloaded to the `host`."""
    residency: Literal["auto", "device", "stream"] = "auto"
    """`device` keeps the data set on the device, and `stream` copies batches to it from the host as they are needed."""
    memory_limit: _AutoOrSize = "auto"
    """Parameters, optimizer state, data and activations may take this much memory on each device, like `1GiB`."""
    mesh: MeshSpec = MeshSpec()
    """The device mesh has `data` x `fsdp` devices, and every batch is sharded over all of them."""
