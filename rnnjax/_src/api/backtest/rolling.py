"""Predicts from chosen rows of a table, with the model and with its baselines."""

from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Float

from rnnjax._src.api.contents import RunContents
from rnnjax._src.base.arithmetic import ceil_div
from rnnjax._src.base.errors import ConfigError
from rnnjax._src.data.table.history import History, Origins, own_histories
from rnnjax._src.data.table.panel import RowMask
from rnnjax._src.data.table.reading import read_new_data
from rnnjax._src.data.table.spec import TableSpec
from rnnjax._src.runtime import evaluation
from rnnjax._src.runtime.jax_scope import jax_scope
from rnnjax._src.training.job import target_spec_of

ByOrigin = Float[np.ndarray, "origins steps targets"]
Splits = dict[str, tuple[History, RowMask]]  # as `own_histories` gives them
_SAMPLED_VALUES = 2**19


class Predicted(NamedTuple):
    """Holds predictions from some origins in original units, and what really came.

    Attributes:
        band: the lowest and the highest quantile, for a model that gives any.
    """

    origins: Origins
    truth: ByOrigin
    model: ByOrigin
    band: tuple[ByOrigin, ByOrigin] | None
    baselines: dict[str, ByOrigin]

    def only(self, kept: np.ndarray) -> "Predicted":
        """Returns those from some of the origins."""
        return jax.tree.map(lambda array: array[kept], self)


def _table(run: RunContents) -> tuple[TableSpec, object]:
    """Returns the config of the run's table, and any data that Python passed. Refuses a run that has no backtest."""
    config = run.predictor.config
    task = run.predictor.bundle.task
    spec, given = config.data.as_table(run.data) or (None, None)
    if not isinstance(spec, TableSpec) or not task.predicts_numbers or not task.schema.columns:
        raise ConfigError(
            f"a backtest needs a forecast or a regression that was trained on a table, and this run is "
            f"{config.task.type} on {config.data.type}. Use evaluate or predict."
        )
    return spec, given


def read_history(run: RunContents, source: object) -> History:
    """Reads a table as the run's training data was read."""
    spec, _ = _table(run)
    schema = run.predictor.bundle.task.schema
    return History(spec, schema, target_spec_of(run.predictor.config), read_new_data(spec, schema, source))


def read_splits(run: RunContents, substitute: object = None) -> Splits:
    """Reads and splits the run's own data again, or in its place a `substitute`."""
    spec, given = _table(run)
    if substitute is not None:
        spec = spec.model_copy(update={"val_path": None, "test_path": None})
        given = substitute
    return own_histories(spec, run.predictor.bundle.task.schema, target_spec_of(run.predictor.config), given)


def sampled(history: History, origins: Origins) -> Origins:
    """Thins origins out to as many as a calibration or a chart needs."""
    values = len(origins) * history.steps * len(history.encoded.layout.targets)
    if values <= _SAMPLED_VALUES:
        return origins
    # At random, since every nth origin could be the same hour of every day.
    return np.sort(np.random.default_rng(0).choice(origins, ceil_div(len(origins) * _SAMPLED_VALUES, values), False))


def _is_among(numbers: np.ndarray, rising: np.ndarray) -> np.ndarray:
    """Says which numbers are in a sorted array. `np.isin` would sort that again for every batch."""
    return rising[np.searchsorted(rising, numbers).clip(max=len(rising) - 1)] == numbers


@jax_scope()
def predict_from(run: RunContents, history: History, origins: Origins) -> Predicted:
    """Predicts from each of these rows, which are in rising order, as if it were the latest."""
    task = run.predictor.bundle.task
    examples, places = history.encoded.examples_at(origins)
    programs = run.predictor.cache.programs_for(examples, [("compare", examples)])
    found = []
    outputs = []
    for indices, (output, baselines, _, _) in evaluation.by_batch(programs, run.params, examples, "compare"):
        in_example = output.shape[1] // history.steps  # several, in a chunk of a stream
        places_in_batch = (indices[:, None] * in_example + np.arange(in_example)).ravel()
        wanted = _is_among(places_in_batch, places)
        found.append(places_in_batch[wanted])
        outputs.append(
            [array.reshape(-1, history.steps, array.shape[2])[wanted] for array in (output, *baselines.values())]
        )
    in_order = np.argsort(np.concatenate(found))
    output, *naive = (np.concatenate(parts)[in_order] for parts in zip(*outputs, strict=True))

    def decoded(output: np.ndarray, distribution: bool = False) -> np.ndarray:
        return history.in_original_units(task.decode(output, distribution), origins)

    band = None
    if task.distribution == "quantiles":
        quantiles = task.distribution_array(decoded(output, distribution=True))
        band = (quantiles[..., 0], quantiles[..., -1])
    return Predicted(
        origins=origins,
        truth=history.truth(history.target_rows(origins)),
        model=decoded(output),
        band=band,
        baselines=dict(zip(baselines, map(decoded, naive), strict=True)),
    )
