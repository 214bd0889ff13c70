"""The embeddings of a table's categorical columns, which `data.embed` puts before a model's layers."""

from collections.abc import Mapping
from typing import ClassVar, NamedTuple

import jax.numpy as jnp
from flax import nnx

from rnnjax._src.nn.context import Context
from rnnjax._src.nn.layer import Layer, LayerSpec
from rnnjax._src.nn.noise import uniform
from rnnjax._src.ops.sequence import Seq

LAYER_NAME = "categories"


class EmbeddedFeature(NamedTuple):
    """Describes one feature that holds the number of a category's level."""

    levels: int
    size: int


class CategoryEmbedding(Layer):
    """Replaces some features by a trained vector for the level that they number. 0 is no level, and gets zeros."""

    mixes_time: ClassVar[bool] = False
    causal = True

    def __init__(self, inputs: int, features: Mapping[int, EmbeddedFeature], rngs: nnx.Rngs) -> None:
        self.places = tuple(features)
        self.others = tuple(place for place in range(inputs) if place not in features)
        self.tables = nnx.List([nnx.Param(uniform(rngs, shape, fan=shape.size)) for shape in features.values()])
        self.outputs = len(self.others) + sum(feature.size for feature in features.values())

    def __call__(self, seq: Seq, carry: None, ctx: Context) -> tuple[Seq, None]:
        parts = [seq.values[..., place, None] for place in self.others]
        for place, table in zip(self.places, self.tables, strict=True):
            rows = seq.values[..., place].astype(jnp.int32) - 1
            levels = len(table[...])
            is_level = (rows >= 0) & (rows < levels)
            parts.append(jnp.where(is_level[..., None], table[...][rows.clip(0, levels - 1)], 0))
        return seq.with_values(jnp.concatenate(parts, axis=-1)), None


class CategoryEmbeddingSpec(LayerSpec):
    """Describes the layer. It is made from the data's schema, and no config names it."""

    features: Mapping[int, EmbeddedFeature]  # by their places among the model's inputs

    def build(self, inputs: int, rngs: nnx.Rngs) -> Layer:
        return CategoryEmbedding(inputs, self.features, rngs)
