"""Defines the data type `arrays`: x, y and optional lengths, or an objective's own, from a file or from Python."""

from typing import ClassVar

from rnnjax._src.base.errors import ConfigError, DataError
from rnnjax._src.base.log import note
from rnnjax._src.data.batching.examples import Examples
from rnnjax._src.data.live.access import LiveOptions
from rnnjax._src.data.live.dataset import prepare_live
from rnnjax._src.data.live.elements import is_live, read_whole
from rnnjax._src.data.named.dataset import prepare_named, read_source
from rnnjax._src.data.named.examples import held_out_examples
from rnnjax._src.data.readers.arrays import Sequences, as_inputs, lists_examples, read_arrays
from rnnjax._src.data.schema import Schema, TargetLayout, TargetSpec
from rnnjax._src.data.sequences.transcripts import (
    encode_transcribed,
    prepare_transcribed,
    transcribed_of,
    transcript_query,
)
from rnnjax._src.data.source import SOURCES, Dataset, FileSpec, Query


@SOURCES.add("arrays")
class ArraysSpec(LiveOptions):
    """Reads sequences from arrays, in Python or in a NumPy, HDF5, JLD2 or MATLAB file, or live from an iterator."""

    x: str | None = None
    """The array of this name holds the inputs. By default it is `x`, or one with a name like `X_train` or `data`."""
    y: str | None = None
    """The array of this name holds the targets. By default it is `y`, or one with a name like `Y_train` or `labels`."""
    next_step: bool = False
    """If true, the target of each step is the next step of `x`, and no `y` is read. It needs `task.per_step`."""
    sample_weight: str | None = None
    """The array of this name weighs the loss of each sequence, [N], or of each step of its target, [N, T]."""

    varies_in_length: ClassVar[bool] = True
    target_layouts: ClassVar[tuple[TargetLayout, ...]] = (
        *LiveOptions.target_layouts,
        TargetLayout.TRANSCRIPT,
        TargetLayout.NAMED,
    )

    def read(self, source: object) -> Sequences:
        if is_live(source):
            return read_whole(source, self.batched)
        return read_arrays(source, self._names())

    def _names(self) -> dict[str, str]:
        names = {"x": self.x, "y": self.y, "weights": self.sample_weight}
        return {role: name for role, name in names.items() if name}

    def read_transcribed(self, source: object) -> Sequences:
        """Reads sequences whose y has lengths of its own."""
        if is_live(source) and not lists_examples(source):
            raise ConfigError(
                "task.type: 'ctc' checks every label before training, so it needs arrays, not an iterator."
            )
        return read_arrays(source, self._names() | {"y_lengths": f"{self.y or 'y'}_lengths"}, transcribed_of)

    def read_labelled(self, source: object) -> Sequences:
        data = self.read(source)
        if self.sample_weight and data.weights is None:
            note(f"{data.origin}: there is no array {self.sample_weight!r}, so every target there has the weight 1.")
        if not self.next_step or data.x.ndim < 2:
            return data
        lengths = None if data.lengths is None else data.lengths - 1
        return Sequences(origin=data.origin, x=data.x[:, :-1], y=data.x[:, 1:], lengths=lengths, weights=data.weights)

    def prepare(self, target_spec: TargetSpec, given: object) -> Dataset:
        if target_spec.layout is TargetLayout.NAMED:
            self._refuse_keys_of_x_and_y()
            return prepare_named(self, FileSpec.sources(self, given))  # no name is taken for that of a split
        sources = self.sources(given)
        if self.next_step and (is_live(sources["train"]) or not target_spec.per_step):
            raise ConfigError("data.next_step: it needs task.per_step: true, and arrays in place of an iterator.")
        if target_spec.layout is TargetLayout.TRANSCRIPT:
            dataset = prepare_transcribed(self, target_spec, sources, self.read_transcribed)
        elif is_live(sources["train"]):
            if self.sample_weight:
                raise ConfigError(
                    "data.sample_weight: it needs arrays. For an iterator, let an objective give `weight`."
                )
            return prepare_live(self, target_spec, sources)
        else:
            dataset = super().prepare(target_spec, given)
        if self.sample_weight and "weights" not in dataset.splits["train"].arrays:
            raise DataError(f"data.sample_weight: the training data has no array {self.sample_weight!r}. Add it.")
        return dataset

    def labelled(self, schema: Schema, target_spec: TargetSpec, source: object) -> Examples:
        if target_spec.layout is TargetLayout.NAMED:
            return held_out_examples(read_source(source, self.batched), schema, "data")
        if target_spec.layout is TargetLayout.TRANSCRIPT:
            return encode_transcribed(self.read_transcribed(source), schema, target_spec)
        return super().labelled(schema, target_spec, source)

    def query(self, schema: Schema, target_spec: TargetSpec, source: object, names: list[str]) -> Query:
        if target_spec.layout is TargetLayout.NAMED:
            raise ConfigError(
                "this run has an objective of your own, so only your code knows its inputs and outputs. In Python, "
                "call run.predict or run.model."
            )
        if target_spec.layout is TargetLayout.TRANSCRIPT:
            data = self.read_transcribed(as_inputs(source, len(schema.inputs)))
            return transcript_query(data, schema, target_spec, names)
        return super().query(schema, target_spec, source, names)

    def _refuse_keys_of_x_and_y(self) -> None:
        keys = ["x", "y", "next_step", "sample_weight", "max_length"]
        if self.scale in ("inputs", "targets"):
            keys.append("scale")
        for key in keys:
            if getattr(self, key):
                raise ConfigError(f"data.{key}: an objective gets every array as it is, under its own name. Remove it.")
