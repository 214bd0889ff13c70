"""Registers a user's cells, models, objectives and other parts under names that a config can use."""

import functools
import inspect
from collections.abc import Callable, Collection, Mapping
from typing import Any, Literal, NamedTuple, get_args

from rnnjax._src.base.errors import ConfigError
from rnnjax._src.config import defaults  # noqa: F401  (registers the built-in tasks, whose names are taken)
from rnnjax._src.config.part_specs import (
    Part,
    RegisteredCallbackSpec,
    RegisteredCellSpec,
    RegisteredLayerSpec,
    RegisteredModelSpec,
    RegisteredObjectiveSpec,
    RegisteredOptimizerSpec,
    spec_of,
)
from rnnjax._src.config.sections import CALLBACKS
from rnnjax._src.engine import schedules
from rnnjax._src.engine.optimizers import OPTIMIZERS
from rnnjax._src.nn import model  # noqa: F401  (registers the built-in layers, whose names are taken)
from rnnjax._src.nn.cells.built_in import CELLS
from rnnjax._src.nn.flax_cell import is_cell_class
from rnnjax._src.nn.layer import LAYERS, Layer
from rnnjax._src.tasks import losses, metrics
from rnnjax._src.tasks.objective import ObjectiveSpec
from rnnjax._src.tasks.scorecard import Metric
from rnnjax._src.tasks.task import TASKS

Kind = Literal["cell", "layer", "model", "loss", "objective", "metric", "optimizer", "schedule", "callback"]

# Cells, layers and models share one set of names, since all are a `type` under `model`.
_SECTIONS: dict[str, str] = {kind: kind for kind in get_args(Kind)} | {"cell": "model", "layer": "model"}


class Registered(NamedTuple):
    """Records one registration. A run stores these, so that it can name the code that it needs."""

    kind: Kind
    name: str
    module: str  # the one to import in order to register the part again


REGISTERED: dict[tuple[str, str], Registered] = {}  # by section and name
_CALLS: dict[tuple[str, str], Callable[[], Part]] = {}  # each registers that part again


def register(
    name: str | Part = None, part: Part = None, *, kind: Kind | None = None, higher_is_better: bool | None = None
) -> Part:
    """Makes a part usable by name in a config. Call it, or use it as a decorator; the name defaults to the part's own.

    The further arguments of a cell, a layer, a model, an objective, an optimizer or a callback become config keys.

    Args:
        name: what a config calls it. A built-in name cannot be taken.
        part: a subclass of `Cell` or `Layer`, the class of a Flax cell, or a class or function of the given `kind`.
        kind: what the part is, and so where a config names it:
            "model", under `model`: `model(*, rngs)` gives an `nnx.Module`.
            "objective", as `task.type`: `objective(model, batch, keys)` gives a dict of values for each example.
            "loss", as `task.loss`, and "metric", in `task.metrics`: `f(predicted, target)` gives one value a target.
            "optimizer", as `optimizer.type`: `optimizer(learning_rate)` gives an optax transformation.
            "schedule", as `optimizer.schedule`: `schedule(step, steps)` gives the factor on `optimizer.lr`.
            "callback", in `train.callbacks`: `callback(event)`, or a class whose instances are such functions.
        higher_is_better: the direction of a metric. By default it is guessed from the name.

    Examples:
        >>> import optax
        >>> _ = register("lion", optax.lion, kind="optimizer")
    """
    if callable(name):  # the part came first, as under a bare @register
        name, part = part, name
    if part is None:
        return functools.partial(register, name, kind=kind, higher_is_better=higher_is_better)

    kind = _kind_of(part, kind)
    if name is None:
        name = getattr(part, "__name__", "").lower()
    _require_free_name(name, _SECTIONS[kind])
    if higher_is_better is not None and kind != "metric":
        raise ConfigError(f"register: only a metric has higher_is_better. For {name!r}, set train.monitor_mode.")

    _add(name, part, kind, higher_is_better)
    REGISTERED[_SECTIONS[kind], name] = Registered(kind=kind, name=name, module=_calling_module())
    _CALLS[_SECTIONS[kind], name] = functools.partial(
        register, name, part, kind=kind, higher_is_better=higher_is_better
    )
    return part


def _add(name: str, part: Part, kind: Kind, higher_is_better: bool | None) -> None:
    """Enters a part in the table of its kind."""
    is_class = isinstance(part, type)
    match kind:
        case "cell":  # __init__(self, inputs, size, ...)
            CELLS[name] = part
            LAYERS.add(name)(spec_of(RegisteredCellSpec, part, part.__init__, fixed_arguments=3))
        case "layer":  # __init__(self, inputs, ...)
            LAYERS.add(name)(spec_of(RegisteredLayerSpec, part, part.__init__, fixed_arguments=2))
        case "model":
            constructor, fixed_arguments = (part.__init__, 1) if is_class else (part, 0)
            if "rngs" not in inspect.signature(constructor).parameters:
                raise ConfigError(f"register: the model {name!r} must take `rngs`, from which it draws its weights.")
            LAYERS.add(name)(spec_of(RegisteredModelSpec, part, constructor, fixed_arguments))
        case "objective":  # objective(model, batch, keys, ...)
            TASKS.add(name)(spec_of(RegisteredObjectiveSpec, part, part, fixed_arguments=3))
        case "optimizer":  # optimizer(learning_rate, ...)
            OPTIMIZERS.add(name)(spec_of(RegisteredOptimizerSpec, part, part, fixed_arguments=1))
        case "callback":  # callback(event, ...) or __init__(self, ...)
            function = part.__init__ if is_class else part
            CALLBACKS.add(name)(spec_of(RegisteredCallbackSpec, part, function, fixed_arguments=1))
        case "loss":
            losses.REGISTERED[name] = part
        case "schedule":
            schedules.REGISTERED[name] = part
        case "metric":
            meaning = metrics.metric_by_name(name) if higher_is_better is None else Metric(name, bool(higher_is_better))
            metrics.REGISTERED[name] = metrics.RegisteredMetric(part, meaning, is_guessed=higher_is_better is None)


def _kind_of(part: Part, declared: Kind | None) -> Kind:
    """Returns the kind of a part: a cell or a layer shows its own, and anything else needs it declared."""
    is_class = isinstance(part, type)
    if is_cell_class(part):
        if declared in (None, "cell"):
            return "cell"
    elif is_class and issubclass(part, Layer) and declared in (None, "layer"):
        return "layer"
    elif callable(part) and declared in _SECTIONS and declared not in (None, "cell", "layer"):
        return declared
    kinds = ", ".join(f"kind={kind!r}" for kind in _SECTIONS if kind not in ("cell", "layer"))
    raise ConfigError(
        f"register: {part!r:.80} must be a subclass of rnnjax.Cell or rnnjax.Layer, or a function or class with one "
        f"of {kinds}."
    )


def _require_free_name(name: object, section: str) -> None:
    """Refuses a malformed or a built-in name. One that a user has registered may be registered again."""
    if not isinstance(name, str) or not name.replace("-", "_").isidentifier():
        raise ConfigError(
            f"register: {name!r} cannot be a name. Start with a letter, and use letters, digits, - and _."
        )
    taken: Mapping[str, Collection[str]] = {
        "model": [*LAYERS.classes, "head"],
        "loss": [*losses.NUMERIC, *losses.CATEGORICAL, "quantile"],
        "objective": TASKS.classes,
        "metric": ["loss", "count", *(metric for task in TASKS.classes.values() for metric in task.known_metrics)],
        "optimizer": OPTIMIZERS.classes,
        "schedule": schedules.BUILT_IN,
        "callback": (),
    }
    if name in taken[section] and (section, name) not in REGISTERED:
        raise ConfigError(
            f"register: {name!r} is built in, and stored runs rely on what it means. Choose another name."
        )


def _calling_module() -> str:
    """Returns the module that called `register`. That is the one to import, also for a function of optax."""
    frame = inspect.currentframe()
    while frame is not None:
        module = str(frame.f_globals.get("__name__"))
        if module != __name__:
            return module
        frame = frame.f_back
    return ""


def everything() -> list[tuple[Registered, Callable[[], Part]]]:
    """Returns every registration with the call that made it, which another process needs in order to `restore` them."""
    return [(registered, _CALLS[key]) for key, registered in REGISTERED.items()]


def restore(parts: list[tuple[Registered, Callable[[], Part]]]) -> None:
    """Registers in this process what `everything` gave in another."""
    for registered, call in parts:
        call()
        REGISTERED[_SECTIONS[registered.kind], registered.name] = registered  # with the module that first did so


def used_by(config: Mapping[str, Any]) -> list[Registered]:
    """Returns the registered parts that a dumped config names."""
    task = config["task"]
    if issubclass(TASKS.classes[task["type"]], ObjectiveSpec):  # whose options may have any name
        task = {"type": task["type"]}
    optimizer = config["optimizer"]
    keys = [("optimizer", optimizer["type"]), ("loss", task.get("loss"))]
    keys += [("model", layer["type"]) for layer in (*config["model"], *(task.get("decoder") or ()))]
    keys += [("objective", task["type"]), ("schedule", optimizer["schedule"])]
    keys += [("metric", name) for name in task.get("metrics") or ()]
    keys += [("callback", callback["type"]) for callback in config["train"]["callbacks"]]
    return [REGISTERED[key] for key in dict.fromkeys(keys) if key in REGISTERED]


def missing(parts: list[Registered]) -> list[Registered]:
    """Returns those of a run's parts that this process has not registered."""
    return [part for part in parts if (_SECTIONS[part.kind], part.name) not in REGISTERED]
