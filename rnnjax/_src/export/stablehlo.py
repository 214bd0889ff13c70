"""Exports a model as StableHLO, through `jax.export`."""

from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PyTree
from numpy.typing import DTypeLike

from rnnjax._src.base.log import note
from rnnjax._src.export.serving import NEXT, STATE, Served, by_definition
from rnnjax._src.nn.layers.recurrent import in_place_of_kernels

PLATFORMS = ("cpu", "cuda", "rocm", "tpu")

# Under "inputs" and "outputs", the shape and type of each array by name. A size may be symbolic.
Signature = Mapping[str, Mapping[str, tuple[Sequence[object], DTypeLike]]]


def _storable_labels(labels: np.ndarray | None) -> np.ndarray | None:
    """Returns the labels as numbers of at most 32 bits, or None with a note if that would change them."""
    if labels is None:
        return None
    if labels.dtype.kind != "U":
        narrow = labels.astype(jax.dtypes.canonicalize_dtype(labels.dtype))
        if (narrow == labels).all():
            return narrow
    classes = labels[:-1].tolist()  # the last one stands for padding
    note(f"StableHLO cannot hold these labels, so a class comes out as its place in {classes}.")
    return None


def to_stablehlo(served: Served, as_text: bool) -> tuple[bytes, Signature]:
    """Returns the file's content and its signature.

    The exported function takes x, future, series, lengths and a dict of the state, each if the model has one.
    """
    inputs = served.inputs()
    labels = _storable_labels(served.labels)
    positional = {name: like for name, like in inputs.items() if not name.startswith(STATE)}
    state = {name.removeprefix(STATE): like for name, like in inputs.items() if name.startswith(STATE)}

    def predict(*arguments: PyTree) -> PyTree:
        given = dict(zip(positional, arguments, strict=False))
        if served.state:
            given |= {STATE + name: array for name, array in arguments[-1].items()}
        outputs = served(given)
        y = outputs["y"]
        if labels is not None:
            y = jnp.asarray(labels)[y]
        if served.state:
            return y, {name: outputs[NEXT + name] for name in state}
        return y

    abstract_arguments: list[PyTree] = list(positional.values())
    if served.state:
        abstract_arguments.append(state)
    platforms = PLATFORMS[:1] if as_text else PLATFORMS  # with several, the text would take one more argument
    with in_place_of_kernels(by_definition):
        exported = jax.export.export(jax.jit(predict), platforms=platforms)(*abstract_arguments)

    output_names = ["y", *(NEXT + name for name in sorted(state))]
    outputs = dict(zip(output_names, exported.out_avals, strict=True))
    signature: Signature = {
        "inputs": {name: (like.shape, like.dtype) for name, like in inputs.items()},
        "outputs": {name: (like.shape, like.dtype) for name, like in outputs.items()},
    }
    if as_text:
        return exported.mlir_module().encode(), signature
    return bytes(exported.serialize()), signature
