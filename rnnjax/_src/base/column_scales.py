"""The scaling of a model's input columns, in the plain form that both the data layer and native code can read."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float


class ColumnScales(NamedTuple):
    """Says for each column which raw values are ordinary, and how those become z-scores."""

    lowest: Float[np.ndarray, " columns"]
    highest: Float[np.ndarray, " columns"]
    mean: Float[np.ndarray, " columns"]
    deviation: Float[np.ndarray, " columns"]
