"""The config keys that recurrent layers share. Each cell's own config class extends one of these."""

import functools
from collections.abc import Callable
from typing import ClassVar

from flax import nnx
from pydantic import model_validator

from rnnjax._src.base.log import note_once
from rnnjax._src.base.spec import Count, Natural, Rate, invalid
from rnnjax._src.nn.cell import Cell
from rnnjax._src.nn.cells.initializers import RecurrentInit
from rnnjax._src.nn.layer import Layer, LayerSpec
from rnnjax._src.nn.layers.recurrent import Recurrent
from rnnjax._src.nn.layers.residual import Residual

_DEFAULT_MLP = 2


class StackSpec(LayerSpec):
    """The keys of a stack of any cell. A built-in cell's subclass sets `cell_class`."""

    cell_class: ClassVar[type[Cell]]
    parallel_counterpart: ClassVar[str | None] = None  # the type of a similar cell with a linear recurrence

    size: Count = 64
    """Each layer has this many hidden units in each direction."""
    layers: Count = 1
    """This many recurrent layers are stacked, each reading the outputs of the one before."""
    bidirectional: bool = False
    """A bidirectional layer also reads each sequence backwards, which doubles the number of output features."""
    dropout: Rate = 0.0
    """This dropout rate applies between the stacked layers, or inside each block with `residual`."""
    dropout_per_sequence: bool = False
    """If true, `dropout` keeps one mask for all the steps of a sequence (variational or locked dropout)."""
    residual: bool = False
    """Each layer goes into a residual block with layer normalization and an MLP, which helps a deep stack to train."""
    mlp: Natural | None = None
    """With `residual`, each block's MLP has a hidden width of this many times `size`. The default is 2, and 0 leaves
    the MLP out."""

    @model_validator(mode="after")
    def _mlp_has_a_block(self) -> "StackSpec":
        if self.mlp is not None and not self.residual:
            raise invalid("the MLP is part of a residual block. Set residual: true.", "mlp")
        return self

    def cell(self) -> Callable[..., Cell]:
        """Returns what makes one cell from `(inputs, size, rngs=rngs)`. A cell with options binds them here."""
        return self.cell_class

    def output_width(self) -> int:
        """Returns how many features one cell puts out."""
        return self.size

    def zoneout_rate(self) -> float:
        """Returns the rate of zoneout, which is 0 for a cell that has no such key."""
        return 0.0

    def has_one_mask_per_sequence(self) -> bool:
        """Says whether `dropout` keeps its mask over all steps."""
        return self.dropout_per_sequence

    def rates(self) -> dict[str, float]:
        return {"dropout": self.dropout}

    def build(self, inputs: int, rngs: nnx.Rngs) -> Layer:
        if self.residual:
            mlp = _DEFAULT_MLP if self.mlp is None else self.mlp
            return Residual(
                name=self.name,
                make_cell=lambda: self._stack(self.size, 1, rngs),
                inputs=inputs,
                size=self.size,
                layers=self.layers,
                mlp=mlp,
                rngs=rngs,
                dropout_per_sequence=self.has_one_mask_per_sequence(),
            )
        if self.dropout and self.layers == 1:
            note_once(
                f"{self.name}.dropout acts between stacked layers, so it does nothing with layers: 1. "
                "To drop outputs, add a {type: dropout} layer."
            )
        return self._stack(inputs, self.layers, rngs)

    def _stack(self, inputs: int, layers: int, rngs: nnx.Rngs) -> Recurrent:
        return Recurrent(
            name=self.name,
            make_cell=self.cell(),
            inputs=inputs,
            size=self.size,
            layers=layers,
            bidirectional=self.bidirectional,
            rngs=rngs,
            width=self.output_width(),
            zoneout=self.zoneout_rate(),
            dropout_per_sequence=self.has_one_mask_per_sequence(),
        )


class GatedSpec(StackSpec):
    """The keys of a cell that has a recurrent matmul."""

    recurrent_dropout: Rate = 0.0
    """This dropout rate applies to the hidden state as it enters the recurrent matmul. Each sequence keeps one mask
    for all its steps, as in variational dropout."""

    def rates(self) -> dict[str, float]:
        return {**super().rates(), "recurrent_dropout": self.recurrent_dropout}


class RecurrentMatrixSpec(GatedSpec):
    """The keys of a built-in cell whose recurrent matrix is the weight `u`."""

    recurrent_init: RecurrentInit = "uniform"
    """Each gate's recurrent matrix starts `uniform`, as in PyTorch, or `orthogonal`."""
    weight_dropout: Rate = 0.0
    """Weight dropout (DropConnect) zeroes each entry of the recurrent matrix with this probability. All examples and
    steps of an update share one mask."""

    def cell(self) -> Callable[..., Cell]:
        return functools.partial(super().cell(), recurrent_init=self.recurrent_init)

    def rates(self) -> dict[str, float]:
        return {**super().rates(), "weight_dropout": self.weight_dropout}


class ForgetGateSpec(RecurrentMatrixSpec):
    """The keys of a built-in cell that also has a forget gate."""

    forget_bias: float = 1.0
    """The bias of the forget gate starts at this value. A higher one makes the first gradients reach further back."""

    def cell(self) -> Callable[..., Cell]:
        return functools.partial(super().cell(), forget_bias=self.forget_bias)


class ZoneoutSpec(GatedSpec):
    """The keys of a gated cell whose old and new states can be mixed unit by unit."""

    zoneout: Rate = 0.0
    """In each training step, each unit of the state keeps its previous value with this probability."""

    def zoneout_rate(self) -> float:
        return self.zoneout
