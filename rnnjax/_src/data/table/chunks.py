"""Reads the next rows of some streams from a DataFrame."""

import numpy as np
import pandas as pd
from jaxtyping import Float

from rnnjax._src.base.errors import DataError
from rnnjax._src.data.readers.files import is_frame
from rnnjax._src.data.schema import Schema
from rnnjax._src.data.source import Steps
from rnnjax._src.data.table.features import fits_in_an_array, level_numbers
from rnnjax._src.data.table.future_rows import with_future_rows
from rnnjax._src.data.table.options import TableOptions
from rnnjax._src.data.table.panel import Panel
from rnnjax._src.data.table.reading import read_new_data
from rnnjax._src.data.table.scales import series_scales


def is_table(schema: Schema, chunk: object) -> bool:
    """Tells whether a chunk is a DataFrame. An array will do only where all inputs are plain numbers."""
    if is_frame(chunk) and not isinstance(chunk, pd.Series):
        return True
    if not fits_in_an_array(schema):
        raise DataError("stream: this run reads categories, dates, series ids or rows to come. Pass a DataFrame.")
    return False


def _raw_features(panel: Panel, schema: Schema) -> Float[np.ndarray, "series rows features"]:
    """Returns the features in original units. Gaps stay NaN, since what fills them may lie in an earlier chunk."""
    features = [panel.table.numbers(name, "data.inputs")[:, None] for name in schema.inputs]
    for name, levels in schema.categories.items():
        numbers, present = level_numbers(panel.table, name, levels)
        encoded = 1 + numbers[:, None] if name in schema.embedded else numbers[:, None] == np.arange(len(levels))
        features.append(np.where(present[:, None], encoded, np.nan))
    return np.concatenate(features, axis=1).reshape(panel.series_count, -1, schema.width)


def read_chunk(options: TableOptions, schema: Schema, chunk: object) -> Steps:
    """Reads a chunk. With `future_inputs`, its last `horizon` rows are those to come."""
    panel = read_new_data(options, schema, chunk)
    if np.ptp(panel.lengths):
        raise DataError(f"stream: every series needs as many rows in a chunk, but they have {panel.lengths.tolist()}.")
    horizon = schema.horizon or 0
    history = panel.lengths - (horizon if options.future_inputs else 0)
    if history[0] < 1:
        raise DataError(
            f"stream: the model reads data.future_inputs for {horizon} rows ahead. After the new rows, add that many "
            "with the time and those inputs."
        )

    scaler = None
    if schema.series_columns:
        scales = series_scales(panel, schema, panel.positions() < history[0], options.window, scoring=False)
        scaler = np.stack([scales.mean, scales.std], axis=1)
    if schema.future_features:
        panel = with_future_rows(panel, schema, options.future_inputs, history)
    return Steps(
        _raw_features(panel, schema),
        names=None if panel.ids is None else panel.ids.tolist(),
        substituted=True,
        rows_ahead=horizon if schema.future_features else 0,
        series_scaler=scaler,
    )
