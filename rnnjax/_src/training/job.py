"""Builds the model, the data and the job that a config describes, and hands each part only what it needs."""

import dataclasses
import hashlib
from collections.abc import Mapping, Sequence

import numpy as np
from flax import nnx

from rnnjax._src.base.errors import ConfigError, RunError
from rnnjax._src.base.log import note, recorded_notes
from rnnjax._src.config import register
from rnnjax._src.config.root import Config
from rnnjax._src.data.arrays import ArraysSpec
from rnnjax._src.data.batching.order import steps_per_epoch
from rnnjax._src.data.schema import Schema, TargetLayout, TargetSpec
from rnnjax._src.data.source import Dataset
from rnnjax._src.engine import averaging
from rnnjax._src.engine.schedules import require_traceable
from rnnjax._src.engine.step import Hyper
from rnnjax._src.nn.category_embedding import LAYER_NAME, CategoryEmbeddingSpec, EmbeddedFeature
from rnnjax._src.nn.layer import LayerSpec
from rnnjax._src.nn.layers.embedding import EmbeddingSpec
from rnnjax._src.nn.layers.user_module import BoundModuleSpec, ModuleSpec, OwnModelSpec
from rnnjax._src.nn.network import Network, dropout_rates
from rnnjax._src.nn.token_columns import TokenColumnsSpec
from rnnjax._src.runtime.compilation import LruCache
from rnnjax._src.runtime.job import Job, ModelBundle
from rnnjax._src.runtime.state import Arrays
from rnnjax._src.tasks.task import Objective, Task
from rnnjax._src.training.model_notes import note_surprises
from rnnjax._src.training.monitor import checked_monitor
from rnnjax._src.training.warm_start import first_difference_in_shape, warm_start_weights

DEFAULT_STEPS = 1000
_RECENT_NETWORKS: LruCache[Network] = LruCache()
_NOMINAL_EPOCH = 100  # updates, for an iterator of unknown length


def target_spec_of(config: Config) -> TargetSpec:
    """Says what the task and the model's first layer ask of the data."""
    for layer in config.model[1:]:
        if isinstance(layer, EmbeddingSpec):
            raise ConfigError(f"model.{layer.name}: an embedding reads token ids, so it must be the first layer.")
    first = config.model[0]
    vocab = None
    if isinstance(first, EmbeddingSpec):
        vocab = first.vocab
    elif isinstance(first, OwnModelSpec):
        vocab = first.embedded_tokens()
    tokens = config.data.holds_text or isinstance(first, EmbeddingSpec) or vocab is not None
    characters = isinstance(first, EmbeddingSpec) and first.characters > 0
    if characters and not config.data.offers_characters:
        raise ConfigError(
            f"model.{first.name}.characters: only data.type conll gives the characters of words. Remove it."
        )
    return config.task.target_spec().model_copy(update={"tokens": tokens, "vocab": vocab, "characters": characters})


def prepare_data(config: Config, data: object, trained: Schema | None = None) -> Dataset:
    """Reads and splits the data, and keeps the notes that this gave. `data` is what Python passed in for a file.

    `trained` is the schema of the run that goes on with this data.
    """
    with recorded_notes() as notes:
        dataset = config.data.prepare(target_spec_of(config).model_copy(update={"trained": trained}), data)
    dataset = dataclasses.replace(dataset, notes=tuple(notes))
    if not isinstance(config.model[0], OwnModelSpec):
        return dataset
    steps = dataset.splits["train"].abstract_batch(1).x.shape[1]
    return dataclasses.replace(dataset, schema=dataset.schema.model_copy(update={"steps": steps}))


def _layers(config: Config, schema: Schema) -> list[LayerSpec]:
    """Returns the layers to build. An embedding of several columns learns their sizes here."""
    layers = _layers_with_embedding(config, schema)
    if not schema.has_token_columns:
        return layers
    first = layers[0]
    if not isinstance(first, EmbeddingSpec) or first.sparse:
        raise ConfigError(
            f"model.{first.name}: tokens of several columns or with characters need an embedding layer that is not "
            "sparse. For a module of your own, give data.inputs one column."
        )
    column_rows = [vocabulary.size for vocabulary in schema.column_vocabularies]
    alphabet = schema.alphabet.size if schema.alphabet else 0
    return [TokenColumnsSpec(**dict(first), column_rows=column_rows, alphabet=alphabet), *layers[1:]]


def _layers_with_embedding(config: Config, schema: Schema) -> list[LayerSpec]:
    """Returns the config's layers, after an embedding if the data is text and they start without one."""
    layers = list(config.model)
    if not config.data.holds_text:
        return layers
    first = layers[0]
    vocab = target_spec_of(config).vocab
    if isinstance(first, OwnModelSpec):
        if vocab and vocab < schema.width:
            raise ConfigError(
                f"model: the module embeds {vocab} tokens, but the tokenizer has {schema.width}. Enlarge it."
            )
        return layers
    if isinstance(first, EmbeddingSpec):
        if vocab not in (None, schema.width):
            note(
                f"model.{first.name}.vocab: the tokenizer has {schema.width:,} tokens, so the embedding has that many."
            )
        return layers
    if any(layer.name == "embedding" for layer in layers):
        raise ConfigError("model: text gets a first layer named 'embedding'. Rename the layer that has that name.")
    return [EmbeddingSpec(type="embedding", name="embedding"), *layers]


def _with_category_embedding(layers: list[LayerSpec], task: Task) -> list[LayerSpec]:
    """Puts the embeddings of `data.embed` before the layers."""
    if isinstance(layers[0], OwnModelSpec):
        raise ConfigError("data.embed: it adds a layer, and none can stand beside a module. Use data.categories.")
    if any(layer.name == LAYER_NAME for layer in layers):
        raise ConfigError(f"model: data.embed adds a layer named {LAYER_NAME!r}. Rename the layer that has that name.")
    schema = task.schema
    names = schema.features
    read = [names[feature] for feature in task.head_spec.read_features or range(schema.width)]
    features = {
        place: EmbeddedFeature(levels=len(schema.categories[name]), size=schema.embedded[name])
        for place, name in enumerate(read)
        if name in schema.embedded
    }
    return [CategoryEmbeddingSpec(type=LAYER_NAME, name=LAYER_NAME, features=features), *layers]


def _bind_module(spec: LayerSpec, module: nnx.Module | None, task: Task) -> BoundModuleSpec:
    """Joins the user's module, or what builds a registered one, to the entry that stands for it in the config."""
    if not isinstance(spec, OwnModelSpec) or (module is not None and not isinstance(spec, ModuleSpec)):
        raise ConfigError("model=: this run was trained from a config's layers or a registered model. Leave it out.")
    schema = task.schema
    head_spec = task.head_spec
    assert schema.steps is not None  # `prepare_data` sets it for a module
    whole_horizon = head_spec.outputs if schema.horizon and head_spec.pooling else 0
    horizon = 0
    if whole_horizon and head_spec.added is False:
        horizon = schema.horizon or 0
    return BoundModuleSpec(
        type=spec.type,
        name=spec.name,
        module=module,
        make=spec.maker() if module is None else None,
        is_held=task.spec.target_layout is TargetLayout.NAMED,
        steps=schema.steps,
        tokens=bool(schema.vocab),
        wanted=whole_horizon,
        horizon=horizon,
    )


def build_bundle(
    config: Config, schema: Schema, module: nnx.Module | None = None, objective: Objective | None = None
) -> ModelBundle:
    """Builds the task and the network for data of this schema, with the `module` and `objective` that Python passed."""
    layers = _layers(config, schema)
    task = config.task.build(schema, layers)
    if objective is not None:
        if config.task.target_layout is not TargetLayout.NAMED or task.objective is not None:
            raise ConfigError(f"objective=: this run was trained on the task {config.task.type!r}. Leave it out.")
        task.objective = objective
    if schema.embedded:
        layers = _with_category_embedding(layers, task)
    if module is not None or isinstance(layers[0], OwnModelSpec):
        layers = [_bind_module(layers[0], module, task)]
    identity = None if module is not None else _identity(config, schema, [*layers, *task.head_spec.head_layers])
    network = _RECENT_NETWORKS.get_or_make(identity, (), lambda: Network(layers, task.head_spec, config.train.freeze))
    network = network.with_rates(layers, task.head_spec)
    if network.abstract_model.head is None:
        task.read_without_head(network.abstract_model.outputs)
    if config.task.target_layout is TargetLayout.NEXT_TOKEN:  # a model that reads ahead would see its targets
        network.require_causal("a language model", carried=False)
    return ModelBundle(
        task=task,
        network=network,
        optimizer=config.optimizer,
        precision=config.train.precision,
        averages=config.train.ema is not None,
        identity=identity,
    )


def _identity(config: Config, schema: Schema, layers: Sequence[LayerSpec]) -> str | None:
    """Digests all that a model's compiled programs depend on, which leaves out the values that are traced.

    A model with a part of the user's own has none: that code may read a variable that has changed since the last run.
    Callbacks do not count, as they are never traced.
    """
    has_users_code = any(part.kind != "callback" for part in register.used_by(config.model_dump()))
    if has_users_code or config.task.target_layout is TargetLayout.NAMED:
        return None
    untraced_layers = [
        layer.model_dump() | {key: bool(rate) for key, rate in layer.rates().items()} for layer in layers
    ]
    train = config.train
    facts = (
        untraced_layers,
        len(config.model),
        config.task.without_layers(),
        config.optimizer.untraced(),
        train.precision,
        train.freeze,
        train.ema is None,
    )
    return hashlib.sha256(f"{facts!r}{schema!r}".encode(errors="backslashreplace")).hexdigest()


def hyper_of(config: Config, steps: int, rates: Mapping[str, float]) -> Hyper:
    """Returns the values that are traced, for a run of so many steps with these dropout rates."""
    values = config.optimizer.values(steps)
    if config.train.ema is not None:
        values[averaging.DECAY] = config.train.ema
    return Hyper(
        seed=np.uint32(config.seed),
        optimizer={key: np.float32(value) for key, value in values.items()},
        dropout={site: np.float32(rate) for site, rate in rates.items()},
    )


def rates_of(config: Config, schema: Schema) -> dict[str, float]:
    """Returns the dropout rates as `Network.rates` would, without building the network."""
    layers = _layers(config, schema)
    return dropout_rates(layers, config.task.build(schema, layers).head_spec)


def _batch_and_epoch(config: Config, dataset: Dataset) -> tuple[int, int | None]:
    """Returns the examples in an update, and the updates in an epoch where that is known."""
    wanted = config.train.batch_size
    live = dataset.live
    if live and live.batch:
        if "batch_size" in config.train.model_fields_set and wanted != live.batch:
            note(f"the data comes in batches of {live.batch}, which take the place of train.batch_size.")
        return live.batch, live.elements
    count = live.elements if live else len(dataset.splits["train"])
    if count is None:
        return wanted, None
    return min(wanted, count), steps_per_epoch(count, wanted)  # a larger batch would be padding


def _steps_and_eval_interval(config: Config, epoch: int | None) -> tuple[int, int]:
    """Returns the updates in the run, and those between two validations."""
    train = config.train
    if train.epochs and epoch is None:
        raise ConfigError("train.epochs: an iterator's length is not known. Set train.steps.")
    epoch = epoch or _NOMINAL_EPOCH
    if not train.epochs:
        return train.steps or DEFAULT_STEPS, train.eval_every or min(max(epoch, 50), 500)
    steps = train.epochs * epoch
    if steps >= 2**31:
        raise ConfigError(f"train.epochs: that is {steps:,} steps, and a run counts at most {2**31 - 1:,}. Lower it.")
    return steps, train.eval_every or epoch


def _check_schedule(config: Config, dataset: Dataset) -> None:
    optimizer = config.optimizer
    require_traceable(optimizer.schedule)
    if optimizer.schedule == "plateau" and "val" not in dataset.splits:
        raise ConfigError(
            "optimizer.schedule: a plateau is found on validation data. Give data.split a validation share."
        )
    for key in optimizer.unused_keys():
        note(f"optimizer.{key} does nothing under the schedule {optimizer.schedule!r}.")


def build_job(
    config: Config,
    dataset: Dataset,
    module: nnx.Module | None = None,
    objective: Objective | None = None,
    *,
    inherits: bool = True,
    has_callbacks: bool = False,
) -> Job:
    """Builds what to train and for how long.

    Without `inherits`, the run under `train.init_from` is not read. `has_callbacks` says that Python passes some.
    """
    train = config.train
    if train.patience and "val" not in dataset.splits:
        raise ConfigError("train.patience: early stopping needs validation data. Give data.split a validation share.")
    _check_schedule(config, dataset)
    bundle = build_bundle(config, dataset.schema, module, objective)
    bundle.task.rehearse(bundle.network, dataset.splits)
    if dataset.splits["train"].layout.carried:
        bundle.network.require_causal("data.carry")
    if isinstance(config.data, ArraysSpec) and config.data.next_step:  # a model that reads ahead would see its targets
        bundle.network.require_causal("a model of the next step (data.next_step)", carried=False)
    note_surprises(bundle)
    batch, epoch = _batch_and_epoch(config, dataset)
    steps, eval_every = _steps_and_eval_interval(config, epoch)
    return Job(
        bundle=bundle,
        dataset=dataset,
        hyper=hyper_of(config, steps, bundle.network.rates),
        batch=batch,
        steps=steps,
        eval_every=eval_every,
        checkpoint_every=train.checkpoint_every,
        patience=train.patience,
        monitor=checked_monitor(train, bundle, dataset.splits.get("val"), has_callbacks or bool(train.callbacks)),
        order_seed=config.data.seed if config.data.shuffle else None,
        logs_norm=train.log_grad_norm or config.optimizer.clip_norm is not None,  # clipping computes it anyway
        inherited=warm_start_weights(config, bundle) if inherits else {},
    )


def require_fit(saved: Arrays, bundle: ModelBundle, remedy: str) -> None:
    """Refuses saved weights whose names or shapes are not the model's."""
    difference = first_difference_in_shape(saved, bundle.network.shapes)
    if difference:
        raise RunError(f"the model does not fit the saved weights: {difference}. {remedy}")
