"""Defines the root `Config`, and reads it from a file or a dict, with overrides."""

import os
from collections.abc import Mapping, Sequence
from typing import Annotated, Any

from flax import nnx
from pydantic import BeforeValidator, Field, SerializeAsAny, ValidationError, model_validator

from rnnjax._src.base.errors import ConfigError
from rnnjax._src.base.log import note
from rnnjax._src.base.spec import Seed, Spec, as_list, invalid
from rnnjax._src.base.yaml_documents import Document, KeyPath, explain, plain
from rnnjax._src.config.defaults import layer_list, with_defaults
from rnnjax._src.config.files import read_written
from rnnjax._src.config.json_schema import config_schema
from rnnjax._src.config.overrides import Overrides, apply_overrides
from rnnjax._src.config.sections import ExecutionSpec, TrainSpec
from rnnjax._src.config.sweep import SweepSpec
from rnnjax._src.data.source import SOURCES, DataSpec
from rnnjax._src.engine.optimizers import OPTIMIZERS, Adam, OptimizerSpec
from rnnjax._src.nn.layer import LAYERS, LayerSpec
from rnnjax._src.nn.layers.embedding import EmbeddingSpec
from rnnjax._src.nn.layers.user_module import OwnModelSpec, describe_module
from rnnjax._src.tasks.objective import PASSED_OBJECTIVE
from rnnjax._src.tasks.task import TASKS, Objective, TaskSpec

_ONE_OR_SEVERAL = BeforeValidator(layer_list, LayerSpec | list[LayerSpec])


class Config(Spec):
    """A config describes a whole run, validated and frozen. `Config.load` builds one; docs/config.md lists the keys."""

    extends: Annotated[str | None, Field(exclude=True)] = None
    """This config starts from the file at this path, relative to its own, and changes only the keys that it has."""
    seed: Seed = 0
    """This random seed determines the initial weights and the dropout masks."""
    data: Annotated[SerializeAsAny[DataSpec], SOURCES.validator]
    """This section says what data to train on, and how to split it."""
    task: Annotated[SerializeAsAny[TaskSpec], TASKS.validator]
    """This section says what to predict, and with which loss. The task adds the output layer, named `head`."""
    model: Annotated[list[Annotated[SerializeAsAny[LayerSpec], LAYERS.validator]], Field(min_length=1), _ONE_OR_SEVERAL]
    """This section lists the model's layers in order, or names one registered model. The default is one `lstm`,
    bidirectional for `seq2seq`."""
    optimizer: Annotated[SerializeAsAny[OptimizerSpec], OPTIMIZERS.validator] = Adam(type="adam")
    """This section sets the optimizer and its learning rate schedule. The formulas are PyTorch's, and so are the
    defaults, except for RMSprop's `lr`. A name alone, like `optimizer: adam`, stands for `type`."""
    train: TrainSpec = TrainSpec()
    """This section says how long to train, in what batches, and from which weights."""
    execution: ExecutionSpec = ExecutionSpec()
    """This section says how to compute. Its keys change speed and memory, and change the result by rounding only."""
    sweep: Annotated[SweepSpec | None, Field(exclude=True)] = None
    """This section describes a hyperparameter search, and only `rnnjax sweep` reads it. It is not stored with a run,
    since it may hold a password."""

    @model_validator(mode="before")
    @classmethod
    def _defaults(cls, given: object) -> object:
        if isinstance(given, dict):
            if given.get("extends") is not None:
                raise invalid("extends: only a file or a dict that Config.load reads can extend another.", "extends")
            return with_defaults(plain(given, "config"), None)
        return given

    @model_validator(mode="after")
    def _distinct_names(self) -> "Config":
        names = [layer.name for layer in self.model]
        for name in names:
            if names.count(name) > 1:
                raise invalid(f"model: two layers are named {name!r}. Rename one.", "model")
        return self

    @model_validator(mode="after")
    def _own_model_is_alone(self) -> "Config":
        for layer in self.model:
            if isinstance(layer, OwnModelSpec) and len(self.model) > 1:
                raise invalid(f"model: {layer.type!r} is a whole model, so no layer can stand beside it.", "model")
        return self

    @model_validator(mode="after")
    def _average_is_dense(self) -> "Config":
        if self.train.ema is not None and _has_sparse_embedding(self.model):
            raise invalid(
                "train.ema: an average moves every row in every update, unlike sparse: true. Drop one.", "train"
            )
        return self

    @model_validator(mode="after")
    def _task_suits_data(self) -> "Config":
        wanted = self.task.target_layout
        offered = self.data.target_layouts
        if wanted not in offered:
            sources = [name for name, source in SOURCES.classes.items() if wanted in source.target_layouts]
            tasks = [name for layout in offered for name, task in TASKS.classes.items() if task.target_layout is layout]
            raise invalid(
                f"task.type: {self.task.type!r} needs data.type {' or '.join(map(repr, sources))}. "
                f"With {self.data.type!r}, the task is {' or '.join(map(repr, tasks))}.",
                "task",
            )
        return self

    @model_validator(mode="after")
    def _optimizer_suits_partial_arrays(self) -> "Config":
        """Sparse updates give the optimizer some rows of an array, and FSDP one shard of it."""
        sparse = _has_sparse_embedding(self.model)
        if (sparse or self.execution.mesh.fsdp > 1) and not self.optimizer.entrywise:
            cause = "sparse: true" if sparse else "execution.mesh.fsdp"
            raise invalid(
                f"optimizer.type: {self.optimizer.type!r} may read whole arrays, but would see only parts under "
                f"{cause}. Remove that, or use a built-in optimizer.",
                "optimizer",
            )
        return self

    @model_validator(mode="after")
    def _host_embedding_is_sparse(self) -> "Config":
        if self.execution.embedding == "host" and not _has_sparse_embedding(self.model):
            raise invalid("execution.embedding: only an embedding with sparse: true can stay on the host.", "execution")
        return self

    @classmethod
    def model_json_schema(cls, *arguments: object, **options: object) -> dict[str, Any]:
        """Returns the JSON Schema of configs as people write them, with every part that has been registered."""
        return config_schema(cls, (SOURCES, TASKS, LAYERS, OPTIMIZERS))

    @classmethod
    def load(cls, source: "ConfigSource", *, overrides: Overrides = ()) -> "Config":
        """Reads a YAML file, a dict or the built-in "quickstart", then applies overrides like "optimizer.lr=0.01".

        The overrides may also be a dict, like {"optimizer.lr": 0.01}.

        Examples:
            >>> Config.load("quickstart", overrides=["optimizer.lr=0.01"]).optimizer.lr
            0.01
        """
        return read_config(source, overrides, None)


def _has_sparse_embedding(layers: Sequence[LayerSpec]) -> bool:
    return isinstance(layers[0], EmbeddingSpec) and layers[0].sparse


ConfigSource = Config | Mapping[str, Any] | str | os.PathLike[str]


def read_config(
    source: ConfigSource,
    overrides: Overrides,
    data: object,
    module: nnx.Module | None = None,
    objective: Objective | None = None,
) -> Config:
    """Reads a config, applies its overrides and validates it.

    Args:
        source: a config, a dict, the path of a YAML file, or "quickstart".
        overrides: assignments like "optimizer.lr=0.01", or a dict of values by key.
        data: what Python passes in place of a file, or None. It settles `data.type` when the config does not.
        module: a user's model, which takes the place of the config's layers.
        objective: a user's function, which takes the place of the config's task.
    """
    config, _ = read_document(source, overrides, data, module, objective)
    return config


def read_document(
    source: ConfigSource,
    overrides: Overrides,
    data: object,
    module: nnx.Module | None = None,
    objective: Objective | None = None,
) -> tuple[Config, Document]:
    """Returns the validated config, and its document as it was written. The arguments are those of `read_config`."""
    written = read_written(_as_dict(source) if isinstance(source, Config) else source)
    document = written.document
    if module is not None:
        _replace_layers(document, module)
    if objective is not None:
        _replace_task(document, objective)
    overridden = apply_overrides(document, overrides)

    try:
        return Config.model_validate(with_defaults(document, data)), document
    except ValidationError as error:
        messages = [
            f"{_override_at(path, overridden) or written.place_of(path)}: {message}"
            for path, message in explain(error)
            if path != ("task",) or "task" in document  # a default task fails only because the data section has
        ]
        raise ConfigError("\n".join(dict.fromkeys(messages))) from None


def _as_dict(config: Config) -> Document:
    if config.sweep is None:
        return config.model_dump()
    # The defaults are left out, since they may depend on a key that is swept.
    return {**config.model_dump(exclude_unset=True), "sweep": config.sweep.model_dump(exclude_unset=True)}


def _replace_layers(document: Document, module: nnx.Module) -> None:
    """Makes a user's module the only layer, with a note if the config had layers of its own."""
    layers = as_list(document.get("model") or [])
    if any(not isinstance(layer, dict) or layer.get("type") != "module" for layer in layers):
        note("model= takes the place of the config's layers.")
    document["model"] = [describe_module(module)]


def _replace_task(document: Document, objective: Objective) -> None:
    """Makes a user's objective the task, with a note if the config had another."""
    if not callable(objective):
        raise ConfigError(
            f"objective= takes a function objective(model, batch, keys), not {objective!r:.60}. A registered one is "
            "named in task.type."
        )
    if document.get("task") not in (None, {}, {"type": PASSED_OBJECTIVE}):
        note("objective= takes the place of the config's task.")
    document["task"] = {"type": PASSED_OBJECTIVE}


def _override_at(path: KeyPath, overridden: Mapping[KeyPath, str]) -> str | None:
    """Names the override that set the key at `path`, or a key inside it."""
    for override_path, override in overridden.items():
        is_inside_override = path[: len(override_path)] == override_path
        contains_override = bool(path) and override_path[: len(path)] == path
        if is_inside_override or contains_override:
            return override
    return None
