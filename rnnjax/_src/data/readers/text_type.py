"""The type of a column of text."""

import numpy as np
import pandas as pd

# This is pandas 3's "str": Arrow strings, with NaN for a gap. In pandas 2, "str" turns a gap into the text "nan".
TEXT = pd.StringDtype("pyarrow_numpy") if pd.__version__.startswith("2.2.") else pd.StringDtype("pyarrow", np.nan)
