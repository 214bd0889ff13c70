"""Turns the chunks of a stream into a model's inputs."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from rnnjax._src.base.column_scales import ColumnScales
from rnnjax._src.base.host_arrays import fill_from_past
from rnnjax._src.base.log import held_notes, note
from rnnjax._src.data.preprocessing import Standardiser, note_far_values
from rnnjax._src.data.readers.cell_rules import Substitution, substitute, substitutions
from rnnjax._src.data.schema import Schema
from rnnjax._src.data.source import DataSpec, Steps


class Encoded(NamedTuple):
    """Holds one chunk as the model reads it."""

    x: np.ndarray  # token ids, or z-scores with NaN for gaps
    names: Sequence[object] | None  # each row's series, where the data names them
    batch_fields: dict[str, Any]  # the further fields of a `Batch`: "future", and a series' own "level" and "spread"


class StepEncoder:
    """Turns the chunks of one stream into the model's inputs, and says each thing that it notices only once."""

    def __init__(self, spec: DataSpec, schema: Schema) -> None:
        self._spec = spec
        self._schema = schema
        self._substitutions: dict[np.dtype, list[Substitution]] = {}
        self._noted: set[str] = set()
        self._series_scalers: dict[object, np.ndarray] = {}
        self._standardiser = None
        if not schema.vocab:
            self._standardiser = Standardiser(schema.features, schema.feature_scaler)

    def __call__(self, chunk: object) -> Encoded:
        steps = self._read(chunk)
        x = steps.x
        standardiser = self._standardiser
        if standardiser is None:
            return Encoded(x, steps.names, {})
        if not steps.substituted:
            pairs = self._substitutions_for(x.dtype)
            if pairs:
                x = substitute(x, pairs)
        already_far = len(standardiser.far)
        x = standardiser(x)
        if len(standardiser.far) > already_far:
            note_far_values("stream", dict(list(standardiser.far.items())[already_far:]))

        batch_fields = {}
        if steps.series_scaler is not None:
            batch_fields = self._scale_by_series(steps, x)
        if steps.rows_ahead:
            batch_fields["future"] = self._known_ahead(x, steps.rows_ahead)
            x = x[:, : -steps.rows_ahead]
        return Encoded(x, steps.names, batch_fields)

    def plain_scales(self, dtype: np.dtype) -> ColumnScales | None:
        """Returns how an array of this type is scaled, if scaling is all that is done to its ordinary values."""
        if self._standardiser is None or dtype.kind not in "fiu" or self._substitutions_for(dtype):
            return None
        return self._standardiser.ordinary

    def _read(self, chunk: object) -> Steps:
        if type(chunk) is np.ndarray:  # it gives no notes, and collecting them costs microseconds
            return self._spec.steps(self._schema, chunk)
        with held_notes() as notes:
            steps = self._spec.steps(self._schema, chunk)
        for message in notes:
            if message not in self._noted:
                self._noted.add(message)
                note(message)
        return steps

    def _substitutions_for(self, dtype: np.dtype) -> list[Substitution]:
        if dtype not in self._substitutions:
            self._substitutions[dtype] = substitutions(self._spec.input_rules(self._schema), dtype)
        return self._substitutions[dtype]

    def forget(self, names: Sequence[object] | None = None) -> None:
        """Lets these series, or all, take their scale from their next chunk if training gave them none."""
        for name in list(self._series_scalers) if names is None else names:
            self._series_scalers.pop(name, None)

    def _scale_by_series(self, steps: Steps, scaled: np.ndarray) -> dict[str, np.ndarray]:
        """Scales the `series_columns` in place, and returns the targets' scale. A series keeps its first scale."""
        assert steps.series_scaler is not None
        pairs = zip(steps.names or [None], steps.series_scaler, strict=True)
        mean, std = np.stack([self._series_scalers.setdefault(*pair) for pair in pairs], axis=1)[:, :, None]
        for column, name in enumerate(self._schema.series_columns):
            if name in self._schema.inputs:
                feature = self._schema.inputs.index(name)
                scaled[..., feature] = (steps.x[..., feature] - mean[..., column]) / std[..., column]
        targets = len(self._schema.targets)
        return {"level": mean[..., :targets], "spread": std[..., :targets]}

    def _known_ahead(self, x: np.ndarray, horizon: int) -> Float[np.ndarray, "batch origins horizon features"]:
        """Returns the known-future features after the last step, or for a model of streams after each."""
        known = x[..., self._schema.future_features]
        known = fill_from_past(np.nan_to_num(known), np.isfinite(known), axis=1)
        steps = x.shape[1] - horizon
        origins = np.arange(0 if self._schema.carried else steps - 1, steps)
        return known[:, origins[:, None] + 1 + np.arange(horizon)]
