"""Reads Weka's ARFF files with SciPy, as a table or as one sequence on each row."""

import html
import io
import os
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from rnnjax._src.base.errors import DataError
from rnnjax._src.base.log import note
from rnnjax._src.base.text_files import read_text
from rnnjax._src.data.readers.arrays import Sequences
from rnnjax._src.data.readers.files import PathName, existing
from rnnjax._src.data.readers.ucr import with_labels

if TYPE_CHECKING:
    import pandas as pd


def read_arff(path: Path, encoding: str | None = None) -> "pd.DataFrame":
    """Returns a column for each attribute. A cell of a relational attribute is an array of records."""
    import pandas as pd
    from scipy.io import arff

    text = read_text(path, DataError, encoding=encoding)
    text = text.encode("ascii", "xmlcharrefreplace").decode()  # SciPy takes only ASCII
    try:
        records, _ = arff.loadarff(io.StringIO(text))
    except Exception as error:  # a damaged file fails in many ways
        raise DataError(f"{path}: cannot read it as ARFF: {error!r:.200}. Correct it, or save it as CSV.") from None
    frame = pd.DataFrame({name: records[name] for name in records.dtype.names})
    for name in frame:
        if records.dtype[name].kind == "S":
            frame[name] = ["" if cell == b"?" else html.unescape(cell.decode()) for cell in records[name]]
    return frame.rename(columns=html.unescape)


def read_arff_sequences(path: PathName) -> Sequences:
    """Takes the last attribute as the label, and the others as steps, or the one relational attribute as channels."""
    frame = read_arff(existing(path))
    try:
        if frame.shape[1] == 2 and frame.dtypes.iloc[0] == np.dtype(object):
            x = np.array([channels.tolist() for channels in frame.iloc[:, 0]], float).swapaxes(1, 2)
        else:
            x = frame.iloc[:, :-1].astype(float).to_numpy()[..., None]
        trailing_gaps = np.isnan(x[:, ::-1]).all(2).argmin(1)
    except (ValueError, TypeError):
        raise DataError(
            f"{path}: its rows are not numbers followed by a label. For a table, set data.targets."
        ) from None
    data = Sequences(origin=os.fspath(path), x=x, lengths=x.shape[1] - trailing_gaps)
    labels = list(map(str, frame.iloc[:, -1]))
    note(f"{path}: each row is a sequence whose target is {frame.columns[-1]!r}. For a table, set data.targets.")
    return with_labels(data, labels, None if frame.dtypes.iloc[-1].kind == "f" else list(map(str.lower, labels)))
