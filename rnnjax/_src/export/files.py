"""Chooses the format of an export, writes the file and describes it."""

import importlib.util
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from numpy.typing import DTypeLike

from rnnjax._src.base.errors import ConfigError, suggest
from rnnjax._src.base.files import write_output
from rnnjax._src.base.log import note
from rnnjax._src.base.wording import first_line
from rnnjax._src.data.schema import Schema
from rnnjax._src.export.serving import Served, Trained
from rnnjax._src.export.stablehlo import Signature, to_stablehlo

_FORMAT_BY_SUFFIX = {".onnx": "onnx", ".stablehlo": "stablehlo", ".mlir": "stablehlo", ".safetensors": "safetensors"}


class _Options(NamedTuple):
    """Says what an exported model takes and gives besides x and y."""

    state: bool
    window: int | None
    lengths: bool
    distribution: bool


def export(
    trained: Trained,
    path: Path,
    format_name: str | None,
    *,
    state: bool,
    window: int | None,
    lengths: bool,
    distribution: bool,
) -> dict[str, Any]:
    """Writes a trained model to a file, and returns what `rnnjax export --json` prints.

    Args:
        trained: the model, its weights and its config.
        path: the file to write.
        format_name: the format to write. With None, the suffix of `path` names it.
        state: the model also takes and gives its state, to read a sequence in pieces.
        window: the model reads only so many of the latest steps.
        lengths: the model also takes the length of each sequence.
        distribution: the model gives probabilities or quantiles.
    """
    file_format = _format_of(path, format_name)
    options = _Options(state=state, window=window, lengths=lengths, distribution=distribution)
    if holds_weights_alone(path, file_format):
        contents = _write_weights(trained, path, options)
    else:
        contents = _write_program(trained, path, file_format, options)
    return {"format": file_format, "output": str(path), **contents}


def holds_weights_alone(path: Path, format_name: str | None) -> bool:
    """Says whether an export to this file would hold no program."""
    return _format_of(path, format_name) == "safetensors"


def _format_of(path: Path, format_name: str | None) -> str:
    formats = list(dict.fromkeys(_FORMAT_BY_SUFFIX.values()))
    if format_name is None:
        if path.suffix not in _FORMAT_BY_SUFFIX:
            raise ConfigError(f"{path}: its suffix names no format. Set --format to one of {', '.join(formats)}.")
        return _FORMAT_BY_SUFFIX[path.suffix]
    if format_name not in formats:
        raise ConfigError(f"unknown format {format_name!r}. {suggest(format_name, formats)}")
    return format_name


def _metadata(trained: Trained) -> dict[str, Any]:
    """Returns the JSON documents that are stored inside the file."""
    schema = trained.task.schema
    documents = {"config": trained.config, "schema": schema.model_dump(mode="json", exclude_defaults=True)}
    if schema.vocab or schema.series_columns:
        return documents
    scaler = schema.feature_scaler
    features = [
        {"name": name, "missing": rules.missing, "replace": rules.replace, "mean": mean, "std": std}
        for name, rules, mean, std in zip(schema.features, trained.rules, scaler.mean, scaler.std, strict=True)
    ]
    return documents | {"features": features}


def _write_weights(trained: Trained, path: Path, options: _Options) -> dict[str, object]:
    """Writes safetensors, and returns the shape of each tensor."""
    import safetensors.numpy

    if options.state or options.lengths or options.distribution:
        raise ConfigError(
            "safetensors holds weights alone: no state, lengths, probabilities or quantiles. Remove that option."
        )
    tensors = {name: np.require(array, requirements="C") for name, array in trained.params.items()}
    metadata = {key: json.dumps(document) for key, document in _metadata(trained).items()}
    write_output(path, safetensors.numpy.save(tensors, metadata))
    return {"tensors": {name: list(tensor.shape) for name, tensor in tensors.items()}}


def _write_program(trained: Trained, path: Path, file_format: str, options: _Options) -> dict[str, object]:
    """Writes ONNX or StableHLO, and returns its inputs, its outputs and the names of its features."""
    try:
        with jax.enable_x64(False):
            if file_format == "onnx":
                served = _served_for_onnx(trained, options)
                content, signature = _as_onnx(served)
            else:
                served = _served(trained, options, dtype=trained.config["train"]["precision"])
                content, signature = to_stablehlo(served, as_text=path.suffix == ".mlir")
    except (TypeError, jax.errors.InconclusiveDimensionOperation) as error:
        raise ConfigError(
            f"this model cannot be traced for any batch size and length: {first_line(error)} In code of your "
            "own, write x.shape[0] for len(x), and loop over no size. Or export safetensors."
        ) from error
    write_output(path, content)

    description: dict[str, object] = {}
    for side, arrays in signature.items():
        description[side] = {name: _describe_array(shape, dtype) for name, (shape, dtype) in arrays.items()}
    if options.window:
        description["window"] = options.window
    if served.series:
        description["series"] = served.series
    return description | _feature_names(trained.task.schema)


def _served(trained: Trained, options: _Options, dtype: str) -> Served:
    return Served(trained, **options._asdict(), dtype=dtype)


def _served_for_onnx(trained: Trained, options: _Options) -> Served:
    if importlib.util.find_spec("onnx") is None:
        raise ConfigError('export to ONNX needs the `onnx` package: pip install "rnnjax[onnx]".')
    precision = trained.config["train"]["precision"]
    if precision != "float32":
        note(f"train.precision: ONNX computes in float32, so it differs from predict by the rounding of {precision}.")
    if trained.varies_in_length and not options.state:
        options = options._replace(lengths=True)  # in ONNX, a caller may leave that input out
    return _served(trained, options, dtype="float32")


def _as_onnx(served: Served) -> tuple[bytes, Signature]:
    from rnnjax._src.export.onnx_model import to_onnx

    series = {"series": served.series} if served.series else {}
    return to_onnx(served, _metadata(served.trained) | series)


def _describe_array(shape: Sequence[object], dtype: DTypeLike) -> dict[str, object]:
    """Returns a shape and a type as JSON, with each symbolic size as its name."""
    sizes = [size if isinstance(size, int) else str(size) for size in shape]
    if np.dtype(dtype).kind == "U":
        return {"shape": sizes, "dtype": "string"}
    return {"shape": sizes, "dtype": np.dtype(dtype).name}


def _feature_names(schema: Schema) -> dict[str, list[str]]:
    """For a model of a table, names the features along the last axis of `x` and of `future`."""
    names = {}
    if schema.columns:
        names["features"] = schema.features
    if schema.future_features:
        names["future_features"] = [schema.features[index] for index in schema.future_features]
    return names
