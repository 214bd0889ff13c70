"""Defines the data type `images`: a folder for each class, with each image read as a sequence of its rows."""

import dataclasses
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import ClassVar, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from rnnjax._src.base.errors import ConfigError, DataError
from rnnjax._src.base.host_arrays import fingerprint
from rnnjax._src.base.log import note
from rnnjax._src.data import splits
from rnnjax._src.data.batching.examples import Batch, Examples, SequenceLayout
from rnnjax._src.data.image_decoding import ImageDecoder
from rnnjax._src.data.labels import class_numbers, fit_classes
from rnnjax._src.data.prepared import Prepared
from rnnjax._src.data.readers.array_names import parse_name
from rnnjax._src.data.readers.files import files_of, is_path
from rnnjax._src.data.readers.images import SUFFIXES
from rnnjax._src.data.readers.python_arrays import as_array
from rnnjax._src.data.schema import Picture, Scaler, Schema, TargetLayout, TargetSpec
from rnnjax._src.data.source import SOURCES, Dataset, Query, one_per_example, require_examples, row_query


@dataclasses.dataclass(frozen=True)
class ImageLayout(SequenceLayout):
    """Scales pixels on the device, so that they can stay as stored, a quarter the size of floats."""

    mean: tuple[float, ...] = ()
    std: tuple[float, ...] = ()

    def assemble(self, rows: dict[str, Array]) -> Batch:
        batch = super().assemble(rows)
        return batch._replace(x=(batch.x.astype(jnp.float32) - jnp.array(self.mean)) / jnp.array(self.std))


class _Labels(NamedTuple):
    """Holds the class of each image, and how messages name their folder."""

    names: np.ndarray
    origin: str


@SOURCES.add("images")
class ImagesSpec(ImageDecoder):
    """Reads images to classify, from a folder that holds a folder for each class."""

    target_layouts: ClassVar[tuple[TargetLayout, ...]] = (TargetLayout.LABELS,)
    usual_task: ClassVar[str] = "classification"
    varies_in_length: ClassVar[bool] = True

    def sources(self, given: object) -> dict[str, object]:
        sources = super().sources(given)
        folders = _split_folders(sources["train"])
        if not folders:
            return sources
        note(f"{sources['train']}: its folders {', '.join(folder.name for folder in folders.values())} are the splits.")
        return {**folders, **sources, "train": folders["train"]}

    def prepare(self, target_spec: TargetSpec, given: object) -> Dataset:
        if target_spec.per_step or target_spec.tokens:
            raise ConfigError("an image has one label and no token ids. Remove task.per_step and any embedding.")
        sources = self.sources(given)
        files = {split: _image_files(source) for split, source in sources.items()}
        labels = {split: _labels_of(source, files[split]) for split, source in sources.items()}
        main = self.decode(sources["train"], files["train"], trained_on=None, keep=True)

        shares = self.shares(sources)
        readable = np.flatnonzero(main.arrays["lengths"])
        classes = labels["train"].names[readable]
        assigned = splits.of_examples(
            self.split_by, shares, len(readable), "images", self.seed, classes, self.validation_fold
        )
        schema = self._fit_schema(main, labels["train"], readable[assigned == splits.TRAIN])

        stored = {"train": main}
        for split in splits.HELD_OUT:
            if split in sources:
                stored[split] = self.decode(sources[split], files[split], schema.picture, keep=True)
        examples = {split: _examples_of(stored[split].arrays, schema, labels[split]) for split in sources}
        whole = examples["train"]
        for split in shares:
            examples[split] = dataclasses.replace(whole, starts=readable[assigned == splits.SPLITS.index(split)])
        require_examples(examples, f"There are {len(readable):,} images in all. Raise its share, or set it to 0.")

        pixel_digests = np.array([part.fingerprint for part in stored.values()])
        content = [pixel_digests, *(part.names for part in labels.values())]
        return Dataset(schema=schema, splits=examples, fingerprint=fingerprint(content))

    def labelled(self, schema: Schema, target_spec: TargetSpec, source: object) -> Examples:
        if folders := _split_folders(source):
            source = folders.get("test") or folders.get("val") or folders["train"]
            note(f"{source} is scored, and no other split.")
        files = _image_files(source)
        labels = _labels_of(source, files)
        stored = self.decode(source, files, schema.picture, keep=False)
        return _examples_of(stored.arrays, schema, labels)

    def query(self, schema: Schema, target_spec: TargetSpec, source: object, names: list[str]) -> Query:
        to_array = one_per_example(schema, names)
        if not is_path(source):
            return row_query(_examples_of(_arrays_of_pixels(source, schema), schema, labels=None), names, to_array)
        files = _image_files(source)
        stored = self.decode(source, files, schema.picture, keep=False)
        examples = _examples_of(stored.arrays, schema, labels=None)
        return row_query(examples, names, to_array, file=[str(files[number]) for number in examples.starts])

    def _fit_schema(self, stored: Prepared, labels: _Labels, train: Int[np.ndarray, " images"]) -> Schema:
        """Fits the classes, and one mean and deviation for each channel, on the images numbered in `train`."""
        picture = Picture.model_validate(stored.facts)
        classes, counts = fit_classes(labels.names[train], labels.origin)

        pixels = stored.arrays["lengths"][train].sum() * picture.columns
        mean, mean_square = stored.arrays["sums"][train].sum(0) / pixels
        std = np.sqrt(np.maximum(mean_square - mean**2, 0))
        std = np.where(std > 0, std, 1)
        scaler = Scaler(mean=np.tile(mean, picture.columns).tolist(), std=np.tile(std, picture.columns).tolist())

        features = len(scaler.mean)
        return Schema(
            inputs=[f"x{feature}" for feature in range(features)],
            input_scaler=scaler if self.scales_inputs else Scaler.identity(features),
            targets=["label"],
            classes=classes,
            class_counts=counts,
            picture=picture,
        )


def _split_folders(source: object) -> dict[str, Path]:
    """Returns the folders named like train, valid and test that hold classes, if there is one for training."""
    if not is_path(source):
        return {}
    folders = {}
    for folder in sorted(Path(os.path.expanduser(source)).glob("*/")):
        split, _, other_words = parse_name(folder.name)
        if split and other_words in ("", "set", "images") and any(folder.glob("[!.]*/")):
            folders[split] = folder
    return folders if "train" in folders else {}


def _image_files(source: object) -> list[Path]:
    """Returns the files of a folder or a pattern that are images by their suffix, with a note about the others."""
    if not is_path(source):
        raise DataError(
            f"images are read from a folder, not from {type(source).__name__}. For arrays, use data.type: arrays."
        )
    found = files_of(source)
    images = [file for file in found if file.suffix.lower() in SUFFIXES]
    others = [file for file in found if file.suffix.lower() not in SUFFIXES]
    if not images:
        raise DataError(f"{source}: there is no image in it. These endings are read: {', '.join(sorted(SUFFIXES))}.")
    if others:
        note(f"{source}: {len(others):,} files, such as {others[0]}, are not images and are left out.")
    return images


def _labels_of(source: object, files: Sequence[Path]) -> _Labels:
    """Takes each file's class from the first folder below `source`, or from its own folder if that is a pattern."""
    assert is_path(source)
    root = Path(os.path.expanduser(source))
    first_part = len(root.parts) if root.is_dir() else -2
    relative_paths = [file.parts[first_part:] for file in files]
    for file, parts in zip(files, relative_paths, strict=True):
        if len(parts) < 2:
            raise DataError(f"{file}: it is in no class's folder. Name a folder that holds a folder for each class.")

    return _Labels(names=np.array([parts[0] for parts in relative_paths]), origin=str(source))


def _arrays_of_pixels(pixels: object, schema: Schema) -> dict[str, np.ndarray]:
    """Returns images passed from Python, with or without a channels axis, as if they had been decoded."""
    x = as_array(pixels, "x")
    if x.ndim == 4:
        x = x.reshape(*x.shape[:2], -1)
    if x.ndim != 3 or x.shape[2] != schema.width or x.dtype.kind not in "fiu" or not x.size:
        raise DataError(f"x must be pixels [images, rows, {schema.width}], but is {x.dtype} {list(x.shape)}.")
    return {"x": x.astype(np.float32), "lengths": np.full(len(x), x.shape[1], np.int32)}


def _examples_of(decoded: Mapping[str, np.ndarray], schema: Schema, labels: _Labels | None) -> Examples:
    """Returns an example for each image that could be read."""
    x = decoded["x"]
    lengths = np.array(decoded["lengths"])
    readable = np.flatnonzero(lengths)
    arrays = {"x": x}
    if (lengths[readable] < x.shape[1]).any():
        arrays["lengths"] = lengths
    if labels is not None:
        arrays["y"] = class_numbers(labels.names, schema.classes or [], labels.origin).reshape(-1, 1, 1)
        arrays["mask"] = np.ones((len(x), 1, 1), bool)
    layout = ImageLayout(mean=tuple(schema.input_scaler.mean), std=tuple(schema.input_scaler.std))
    return Examples(layout=layout, arrays=arrays, starts=readable)
