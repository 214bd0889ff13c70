"""Turns a trial's parameters into its config, its data and its job."""

import copy
import itertools
import json
import math
import random
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from flax import nnx

from rnnjax._src.api.events import UserCallback
from rnnjax._src.base.errors import ConfigError, RnnjaxError, suggest
from rnnjax._src.base.host_arrays import fingerprint
from rnnjax._src.base.log import held_notes, note
from rnnjax._src.config.overrides import set_key
from rnnjax._src.config.register import used_by
from rnnjax._src.config.root import Config, read_config
from rnnjax._src.config.sweep import FOLD, SweepSpec
from rnnjax._src.data.source import PATH_KEYS, Dataset
from rnnjax._src.planner.cost import Cost, trace_cost
from rnnjax._src.runtime.job import Job
from rnnjax._src.storage.saved_run import SavedRun
from rnnjax._src.sweep.comparison import Comparison, Scoring
from rnnjax._src.tasks.scorecard import Monitor
from rnnjax._src.tasks.task import Objective, find_metric
from rnnjax._src.training.job import build_job, prepare_data, target_spec_of
from rnnjax._src.training.monitor import note_guessed_direction, reported_metrics

Params = dict[str, Any]  # a trial's value for each swept key
MAX_CORNERS = 1000
KEPT_DATASETS = 4


def sign_of(metric: str) -> int:
    """Returns 1 or -1, whichever makes lower better when this metric is multiplied by it."""
    return -1 if find_metric(metric).higher_is_better else 1


class _Corner(NamedTuple):
    """A point of the space at which every key has a listed value, or one end of its range."""

    params: Params
    config: Config


class _Estimate(NamedTuple):
    """What building and tracing one corner's job shows."""

    data_fingerprint: str
    cost: Cost
    seconds: float  # to train it on the CPU
    scoring: Scoring
    shares_weights: bool  # between seeds, since a module or another run gives them
    is_random: bool  # whether the seed changes anything in training


class Space:
    """A sweep's search space. Making one checks that every value of every key, and every corner, gives a valid config.

    A sweep that is resumed prepares its data by the schemas of its `kept_runs`, so that all trials see it alike.

    Attributes:
        spec: the config's `sweep` section, with the metric by which its trials can be compared.
        data: what Python passed in place of a file.
        module: what Python passed in place of layers.
        objective: what Python passed in place of a task.
        callbacks: those that Python passed.
        sign: 1 if a lower value of the metric is better, and -1 if a higher one is.
        execution: the `execution` section of the config that is swept.
        mesh_devices: the most devices that a trial's mesh asks for.
        batch: the batch size of that config.
        needs_decoding: the metric is known only after decoding, which is done once, at a trial's end.
        shapes: how many different programs the corners compile to.
        varies_data: the trials do not all read the same data.
        fingerprint: identifies all data that the corners read.
        largest: the cost of the corner with the most parameters.
        trial_seconds: a guess at how long a trial takes on the CPU.
        seeds_share_weights: every seed starts from weights that a module or another run gives.
        seeds_matter: the seed changes something in training.
    """

    def __init__(
        self,
        spec: SweepSpec,
        document: dict[str, Any],
        base: Config,
        data: object,
        module: nnx.Module | None,
        kept_runs: Sequence[SavedRun] = (),
        objective: Objective | None = None,
        callbacks: Sequence[UserCallback] = (),
    ) -> None:
        monitor = base.train.monitored()
        if "metric" not in spec.model_fields_set and monitor.name != "loss":
            spec = spec.model_copy(update={"metric": monitor.name})
        self.spec = spec
        self.objective = objective
        self.callbacks = callbacks
        self.data = data
        self.module = module
        self.execution = base.execution
        self.batch = base.train.batch_size
        self._document = {key: value for key, value in document.items() if key != "sweep"}
        self._document["data"] = {**(document.get("data") or {}), "type": base.data.type}
        self._datasets: dict[str, Dataset] = {}  # the most recently used comes last

        corners = [_Corner(params, self.config(params)) for params in _corner_params(spec)]
        meshes = [corner.config.execution.mesh for corner in corners]
        self.mesh_devices = max(max(mesh.data, 1) * mesh.fsdp for mesh in meshes)
        self._dropout_sites = {site for corner in corners for site in _dropout_sites(corner.config)}
        by_shape = {self.shape_of(corner.config): corner for corner in corners}
        self.shapes = len(by_shape)
        self.varies_data = len({_data_key(corner.config) for corner in corners}) > 1
        self._kept_schemas = {self._schema_key(run.config): run.schema for run in kept_runs}

        with held_notes() as notes:
            estimates = [self._estimate(corner) for corner in _covering(list(by_shape.values()))]
            self._settle_metric(estimates)
            self.seeds_share_weights = all(estimate.shares_weights for estimate in estimates)
            self.seeds_matter = any(estimate.is_random for estimate in estimates)
            self._note_idle_seeds()
            _note_unused_keys(base, spec)
            self.sign = self._ranking_sign(monitor)
        for text in notes:
            note(text)
        self.needs_decoding = estimates[0].scoring.task.needs_decoding(self.spec.metric)
        self._params_by_own_parts = {
            tuple(used_by(corner.config.model_dump())): corner.params for corner in by_shape.values()
        }
        self.fingerprint = fingerprint([np.unique([estimate.data_fingerprint for estimate in estimates])])
        self.largest: Cost = max((estimate.cost for estimate in estimates), key=lambda cost: cost.parameters)
        self.trial_seconds = spec.seeds * float(np.mean([estimate.seconds for estimate in estimates]))

    def document(self, params: Params) -> dict[str, Any]:
        """Returns a trial's config as a person would write it, without defaults."""
        document = copy.deepcopy(self._document)
        for key in sorted(params, key=len):  # a whole section before the keys inside it
            set_key(document, key, copy.deepcopy(params[key]), f"sweep.space.{key}")
        return document

    def config(self, params: Params) -> Config:
        """Returns a trial's validated config."""
        document = self.document(params)
        try:
            return read_config(document, (), None)
        except ConfigError as error:
            raise ConfigError(f"{_place(params)}: {str(error).removeprefix('config: ')}") from None

    def shape_of(self, config: Config) -> str:
        """Returns a key that is the same for trials that differ only in traced values, and so share a program."""
        document = self._template(config).model_dump()
        document["optimizer"] = config.optimizer.untraced()
        document["train"] |= {"ema": config.train.ema is not None, "callbacks": bool(config.train.callbacks)}
        return json.dumps(document, default=repr)

    def dataset(self, config: Config) -> Dataset:
        """Returns a trial's data. The last few are kept."""
        key = _data_key(config)
        dataset = self._datasets.pop(key, None)
        if dataset is None:
            dataset = prepare_data(config, self.data, self._kept_schemas.get(self._schema_key(config)))
        if dataset.live:
            raise ConfigError(
                "a sweep reads its data many times, which an iterator cannot give. Pass arrays or a file."
            )
        if "val" not in dataset.splits:
            raise ConfigError("a sweep compares trials on validation data. Give data.split a validation share.")
        self._datasets[key] = dataset
        if len(self._datasets) > KEPT_DATASETS:
            del self._datasets[next(iter(self._datasets))]
        return dataset

    def job(self, config: Config) -> Job:
        """Builds the job that all trials of this one's shape share."""
        return build_job(
            self._template(config),
            self.dataset(config),
            self.module,
            self.objective,
            has_callbacks=bool(self.callbacks),
        )

    def jobs_with_own_code(self) -> Iterator[Job]:
        """Builds a job for each set of the user's own parts that the trials use."""
        for parts, params in self._params_by_own_parts.items():
            if parts or self.module is not None:
                with held_notes():
                    job = self.job(self.config(params))
                yield job

    def _schema_key(self, config: Config) -> str:
        """Returns a key that configs with one schema share. Data that all trials read may since have been moved."""
        ignored = set() if self.varies_data else {*PATH_KEYS, "encoding"}
        return repr((config.data.model_dump(exclude=ignored), target_spec_of(config)))

    def _settle_metric(self, estimates: Sequence[_Estimate]) -> None:
        scorings = [estimate.scoring for estimate in estimates]

        def reported() -> list[str]:
            first, *others = (_metric_names(self.job(scoring.config)) for scoring in scorings)
            return [name for name in first if all(name in names for names in others)]

        def scoring_at(params: Params) -> Scoring:
            config = self.config(params)
            return _scoring(params, config, self.job(config))

        comparison = Comparison(scorings, scoring_at)
        metric = comparison.metric(self.spec, "metric" in self.spec.model_fields_set, reported)
        self.spec = self.spec.model_copy(update={"metric": metric})
        comparison.note_unlike_validation()

    def _ranking_sign(self, monitor: Monitor) -> int:
        """Returns the `sign` of the sweep's metric. If that is `train.monitor` too, it has the monitor's direction."""
        ranked_by = monitor
        if self.spec.metric != monitor.name:
            ranked_by = Monitor(self.spec.metric, find_metric(self.spec.metric).higher_is_better)
            note_guessed_direction("sweep.metric", ranked_by)
        return -1 if ranked_by.higher_is_better else 1

    def _note_idle_seeds(self) -> None:
        """Says if seeds are repeated or swept, but do not draw the initial weights."""
        if not self.seeds_share_weights or (self.spec.seeds == 1 and "seed" not in self.spec.space):
            return
        key = "sweep.seeds" if self.spec.seeds > 1 else "sweep.space.seed"
        source = "train.init_from" if self.module is None else "model="
        if self.seeds_matter:
            effect = "The spread shows only dropout and layers that start afresh, such as a head"
        else:
            effect = "Nothing else is random, so the repeats are identical and no spread is reported"
        note(
            f"{key}: every seed starts from the same weights, those of {source}. {effect}. To vary the batches, sweep "
            "data.seed; to vary all weights, register the model or its layers, and name them under `model`."
        )

    def _template(self, config: Config) -> Config:
        """Turns dropout on wherever any trial has it, so that a rate of 0 needs no program of its own."""
        layers = []
        for layer in config.model:
            rates = {key: 0.5 for key in layer.rates() if (layer.name, key) in self._dropout_sites}
            layers.append(layer.model_copy(update=rates))
        return config.model_copy(update={"model": layers, "seed": 0})

    def _estimate(self, corner: _Corner) -> _Estimate:
        """Builds and traces a corner's job, and checks that its task has the sweep's metric."""
        try:
            job = self.job(corner.config)
            cost = trace_cost(job.bundle, job.dataset.splits["train"])
        except RnnjaxError as error:
            raise type(error)(f"{_place(corner.params)}: {error}") from None
        metric = self.spec.metric
        if metric != "loss" and not (self.callbacks or corner.config.train.callbacks):  # which may log it
            names = _metric_names(job)
            if metric not in names:
                raise ConfigError(f"sweep.metric: this task has no {metric!r}. {suggest(metric, names)}")
        seconds = job.steps * cost.step_seconds("cpu", job.batch)
        network = job.bundle.network
        given = {*network.given(), *job.inherited}
        return _Estimate(
            data_fingerprint=job.dataset.fingerprint,
            cost=cost,
            seconds=seconds,
            scoring=_scoring(corner.params, corner.config, job),
            shares_weights=bool(given),
            is_random=network.may_draw() or not given.issuperset(network.shapes),
        )

    def __getstate__(self) -> dict[str, object]:
        """Leaves the raw data out of what a worker is sent, if the one prepared dataset is all that it needs."""
        return vars(self) | {"data": self.data if self.varies_data else None}


def _note_unused_keys(base: Config, spec: SweepSpec) -> None:
    """Says if the config asks for folds or a refit that the trials do not get."""
    if base.data.folds and FOLD not in spec.space:
        folds = list(range(base.data.folds))
        note(f"every trial is validated on fold {base.data.fold} alone. For all, sweep {FOLD} over {folds}.")
    if base.train.refit:
        note("train.refit: trials are not refitted. `rnnjax train` on the sweep's best.yaml does that.")


def _scoring(params: Params, config: Config, job: Job) -> Scoring:
    return Scoring(params=params, config=config, task=job.bundle.task, validation=job.dataset.splits["val"])


def _corner_params(spec: SweepSpec) -> list[Params]:
    """Lists all corners. If they are too many, it lists a random sample, and enough for every value to appear."""
    axes = [axis.ends for axis in spec.space.values()]
    if math.prod(map(len, axes)) <= MAX_CORNERS:
        points = list(itertools.product(*axes))
    else:
        points = [tuple(ends[index % len(ends)] for ends in axes) for index in range(max(map(len, axes)))]
        rng = random.Random(0)
        points += [tuple(rng.choice(ends) for ends in axes) for _ in range(MAX_CORNERS)]
    return [dict(zip(spec.space, point, strict=True)) for point in points]


def _covering(corners: Sequence[_Corner]) -> Iterator[_Corner]:
    """Picks a few corners in which every value appears, since each costs a trace of the model."""
    left = [({(key, repr(value)) for key, value in corner.params.items()}, corner) for corner in corners]
    while left:
        covered, chosen = max(left, key=lambda pair: len(pair[0]))
        yield chosen
        left = [(values - covered, corner) for values, corner in left if values - covered]


def _dropout_sites(config: Config) -> list[tuple[str, str]]:
    """Lists the layer and the key of each dropout rate above 0."""
    return [(layer.name, key) for layer in config.model for key, rate in layer.rates().items() if rate]


def _data_key(config: Config) -> str:
    return repr((config.data, target_spec_of(config)))


def _place(params: Params) -> str:
    values = ", ".join(f"{key}={value!r}" for key, value in params.items())
    return f"sweep.space, at {values}"


def _metric_names(job: Job) -> list[str]:
    return reported_metrics(job.bundle, job.dataset.splits["val"])
