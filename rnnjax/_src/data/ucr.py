"""Defines the data type `ucr`: the time series of the UEA and UCR archives."""

from typing import ClassVar

from rnnjax._src.data.readers import array_files
from rnnjax._src.data.readers.arff import read_arff_sequences
from rnnjax._src.data.readers.arrays import Sequences, read_arrays
from rnnjax._src.data.readers.files import has_suffix, is_path
from rnnjax._src.data.readers.ucr import read_ucr
from rnnjax._src.data.schema import TargetLayout
from rnnjax._src.data.sequences.spec import SequenceSpec
from rnnjax._src.data.source import SOURCES


@SOURCES.add("ucr")
class UcrSpec(SequenceSpec):
    """Reads `.ts` and ARFF files, and text files with the label first on each line. It also takes arrays."""

    target_layouts: ClassVar[tuple[TargetLayout, ...]] = (TargetLayout.LABELS, TargetLayout.NUMBERS)
    usual_task: ClassVar[str] = "classification"
    varies_in_length: ClassVar[bool] = True

    def read(self, source: object) -> Sequences:
        if not is_path(source) or has_suffix(source, *array_files.SUFFIXES):
            return read_arrays(source)
        return read_arff_sequences(source) if has_suffix(source, ".arff") else read_ucr(source)
