"""`rnnjax.RNN` offers the recurrent stack as an ordinary NNX module."""

import contextlib
import functools
import inspect
import numbers
from collections.abc import Callable, Mapping

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import ArrayLike, DTypeLike
from jaxtyping import Array, Float, Key, PyTree

from rnnjax._src.base.errors import ConfigError, DataError, suggest
from rnnjax._src.base.wording import plural
from rnnjax._src.nn.cell import Cell
from rnnjax._src.nn.cells.built_in import CELLS
from rnnjax._src.nn.context import Context, Execution
from rnnjax._src.nn.convert.keras import KerasLayer, keras_options, keras_stack, keras_weights
from rnnjax._src.nn.convert.torch import TorchModule, torch_options, torch_weights
from rnnjax._src.nn.flax_cell import cell_maker, is_cell_class
from rnnjax._src.nn.layers.recurrent import Recurrent
from rnnjax._src.nn.precision import ambient_dtype, is_reduced
from rnnjax._src.ops.dispatch import KERNELS
from rnnjax._src.ops.kernel import StackCarry
from rnnjax._src.ops.placement import default_platform
from rnnjax._src.ops.sequence import Seq

_CELL_OF_OPTION = {"activation": "rnn", "layer_norm": "lstm", "projection": "lstm"}


class RNN(nnx.Module):
    """A stack of recurrent cells over batch-major sequences.

    Args:
        cell: "lstm", "gru", "rnn", "slstm", "mingru", "minlstm", "sru", "lru", "rglru", "mamba2", "gla", "mlstm",
            "deltanet", "gated_deltanet", a registered name, a subclass of `Cell`, or the class of one of Flax's cells,
            such as `nnx.GRUCell`.
        inputs: features per step going in.
        size: features per step and direction coming out.
        options: further keyword arguments for the cell's constructor.
        layers: how many layers to stack.
        bidirectional: also run backwards; outputs are then [forwards, backwards], twice `size` wide.
        dropout: the rate between stacked layers.
        dropout_per_sequence: that dropout keeps one mask for all the steps of a sequence.
        recurrent_dropout: the rate on the state entering the recurrent matmul, with one mask per sequence.
        weight_dropout: the rate on the entries of a built-in cell's recurrent matrix, with one mask per call.
        zoneout: the probability that a unit of the state keeps its value in a step of training.
        activation: "tanh" or "relu", for "rnn" cells.
        layer_norm: normalise the gates and the cell state, for "lstm" cells.
        projection: the features that come out in place of `size`, for "lstm" cells.
        dtype: that of the matmuls, such as bfloat16. Parameters, state and outputs stay float32. In a model that
            rnnjax trains, it defaults to `train.precision`.
        kernel: how to compute it. "fused" is the native CPU kernel, or an error that names what prevents it.
        rngs: draws the initial weights, and the dropout masks until `eval()` is called.

    Examples:
        >>> rnn = RNN("lstm", 3, 8, layers=2, rngs=nnx.Rngs(0))
        >>> y, carry = rnn(jnp.ones((4, 10, 3)), lengths=jnp.array([10, 7, 7, 2]))
        >>> y.shape
        (4, 10, 8)
    """

    def __init__(
        self,
        cell: str | type[nnx.Module],
        inputs: int,
        size: int,
        *,
        options: Mapping[str, object] | None = None,
        layers: int = 1,
        bidirectional: bool = False,
        dropout: float = 0.0,
        dropout_per_sequence: bool = False,
        recurrent_dropout: float = 0.0,
        weight_dropout: float = 0.0,
        zoneout: float = 0.0,
        activation: str | None = None,
        layer_norm: bool = False,
        projection: int | None = None,
        dtype: DTypeLike | None = None,
        kernel: str = "auto",
        rngs: nnx.Rngs,
    ) -> None:
        _check_counts(inputs=inputs, size=size, layers=layers, projection=projection or 1)
        _check_rates(
            dropout=dropout, recurrent_dropout=recurrent_dropout, weight_dropout=weight_dropout, zoneout=zoneout
        )
        if kernel != "auto" and kernel not in KERNELS:
            raise ConfigError(f"RNN: unknown kernel {kernel!r}. {suggest(kernel, ['auto', *KERNELS])}")
        make_cell = _cell_maker(cell, options, activation=activation, layer_norm=layer_norm, projection=projection)
        if cell == "lstm" and options:
            projection = options.get("projection", projection)  # type: ignore[assignment]
        self.cells = Recurrent(
            name="rnn",
            make_cell=make_cell,
            inputs=int(inputs),
            size=int(size),
            layers=int(layers),
            bidirectional=bool(bidirectional),
            rngs=rngs,
            width=projection,
            zoneout=float(zoneout),
            dropout_per_sequence=bool(dropout_per_sequence),
        )
        self.dropout = dropout if layers > 1 else 0.0
        self.recurrent_dropout = recurrent_dropout
        self.weight_dropout = weight_dropout
        self.dtype = None if dtype is None else jnp.dtype(dtype).name
        self.kernel = kernel
        self.deterministic = False
        # Without dropout the module holds nothing but parameters, so `jax.grad` can take it as it is.
        draws = self.dropout or recurrent_dropout or weight_dropout or zoneout
        self.rngs = nnx.data(rngs.dropout.fork()) if draws else None
        # The trainer sets these, so that what is drawn does not depend on how a batch is split, and the memory fits.
        self.example_keys: Key[Array, " batch"] | None = nnx.data(None)
        self.update_key: Key[Array, ""] | None = nnx.data(None)
        self.time_chunk: int | None = None

    @classmethod
    def from_torch(cls, module: TorchModule, *, kernel: str = "auto") -> "RNN":
        """Copies a `torch.nn.LSTM`, `GRU` or `RNN`, in its train or eval mode. Inputs are always batch-major."""
        rnn = cls(**torch_options(module), kernel=kernel, rngs=nnx.Rngs(0))
        rnn._set_weights(functools.partial(torch_weights, module))
        rnn.deterministic = not module.training
        return rnn

    @classmethod
    def from_keras(cls, layers: KerasLayer, *, kernel: str = "auto") -> "RNN":
        """Copies a built Keras `LSTM`, `GRU`, `SimpleRNN` or `Bidirectional`, or a list or `Sequential` of equal ones.

        It gives every step's output, as with `return_sequences=True`, and has no dropout.
        """
        stack = keras_stack(layers)
        rnn = cls(**keras_options(stack), kernel=kernel, rngs=nnx.Rngs(0))
        rnn._set_weights(lambda layer, direction: keras_weights(stack[layer][direction]))
        return rnn

    def _set_weights(self, weights_of: Callable[[int, int], dict[str, np.ndarray]]) -> None:
        """Gives each cell the arrays that `weights_of(layer, direction)` returns."""
        for layer, cells in enumerate(self.cells.cells()):
            for direction, cell in enumerate(cells):
                for name, value in weights_of(layer, direction).items():
                    setattr(cell, name, nnx.Param(jnp.asarray(value, jnp.float32)))

    def __repr__(self) -> str:
        stack = self.cells
        cell = stack.cells()[0][0]
        cell_name = type(getattr(cell, "by_user", cell)).__name__
        facts = [cell_name, f"{stack.inputs} to {stack.outputs} features", plural(stack.depth, "layer")]
        if stack.directions == 2:
            facts.append("bidirectional")
        parameters = sum(leaf.size for leaf in jax.tree.leaves(nnx.state(self, nnx.Param)))
        return f"<rnnjax.RNN: {', '.join(facts)}, {parameters:,} parameters>"

    def initial_carry(self, batch: int) -> StackCarry:
        """Returns the state at the start of a sequence, indexed `[layer][direction]`, as a call takes it."""
        _check_counts(batch=batch)
        return tuple(tuple(cell.initial_carry(batch) for cell in layer) for layer in self.cells.cells())

    def set_view(self, deterministic: bool | None = None) -> None:
        """Switches dropout off or on. `nnx.view` calls this."""
        if deterministic is not None:
            self.deterministic = deterministic

    def __call__(
        self,
        x: Float[ArrayLike, "batch time inputs"],
        carry: StackCarry | None = None,
        lengths: ArrayLike | None = None,
        resets: ArrayLike | None = None,
        *,
        key: Array | None = None,
    ) -> tuple[Float[Array, "batch time outputs"], StackCarry]:
        """Returns the outputs, zero past each length, and the carry of each row's last valid step.

        Args:
            x: the inputs. What lies past a row's length is ignored.
            carry: the state to start from, indexed `[layer][direction]`. An LSTM's is (h, c), each [batch, size].
            lengths: [batch], the valid steps of each row.
            resets: [batch, time], true where a new sequence starts. No state crosses there, in either direction.
            key: draws the dropout masks in place of the module's own stream, as plain `jax.jit` needs. It may
                also be a key for each row.
        """
        seq = self._checked_inputs(x, lengths, resets)
        batch = seq.values.shape[0]
        if carry is not None:
            carry = self._checked_carry(carry, batch)
        ctx = self._context(batch, key)
        with self._own_precision(ctx):
            seq, carry = self.cells(seq, carry, ctx)
        return seq.values, carry

    def _context(self, batch: int, key: Array | None) -> Context:
        rates = {}
        if not self.deterministic:
            rates = {
                "rnn.dropout": self.dropout,
                "rnn.recurrent_dropout": self.recurrent_dropout,
                "rnn.weight_dropout": self.weight_dropout,
            }
        weights = jax.tree.leaves(nnx.state(self.cells, nnx.Param))
        return Context(
            keys=self._keys(batch, key),
            rates={site: rate for site, rate in rates.items() if rate},
            dtype=self.dtype or ambient_dtype.value or jnp.result_type(jnp.float32, *weights).name,
            execution=Execution(
                platform=default_platform(), kernel=lambda layer, problem: self.kernel, time_chunk=self.time_chunk
            ),
            update_key=self.update_key,
        )

    def _keys(self, batch: int, key: Array | None) -> Key[Array, " batch"] | None:
        """Returns a key for each example, or None if nothing is drawn. Without `key`, the module's streams move on."""
        cells_draw = bool(self.cells.drawing_methods())
        if not cells_draw and (self.rngs is None or self.deterministic):
            return None
        if key is not None:
            is_one_for_each = jnp.issubdtype(key.dtype, jax.dtypes.prng_key) and key.shape == (batch,)
            return key if is_one_for_each else jax.random.split(key, batch)
        if self.example_keys is not None and len(self.example_keys) == batch:
            return self._keys_from_trainer(self.example_keys)
        if not cells_draw and self.rngs is not None:
            return jax.random.split(self.rngs(), batch)

        keys = jax.random.split(jax.random.key(0), batch)
        for stream in self._streams():
            keys = _fold_into_each(keys, jax.random.bits(stream(), dtype=jnp.uint32))
        return keys

    def _keys_from_trainer(self, keys: Key[Array, " batch"]) -> Key[Array, " batch"]:
        """Folds the number of this call into the trainer's keys, so that two calls in one update draw differently."""
        streams = self._streams()
        if streams:
            keys = _fold_into_each(keys, streams[0].count[...])
        for stream in streams:
            stream()  # counts this call
        return keys

    def _streams(self) -> list[nnx.RngStream]:
        """Lists the random streams of this module and its cells, except those that `nnx.vmap` has stacked."""
        return [part for _, part in nnx.iter_graph(self) if isinstance(part, nnx.RngStream) and not part.key.ndim]

    def _own_precision(self, ctx: Context) -> contextlib.AbstractContextManager[None]:
        """Keeps a `dtype` of float32 from being rounded along with the module around this one."""
        if ambient_dtype.value and not is_reduced(ctx.dtype):
            return jax.default_matmul_precision("float32")
        return contextlib.nullcontext()

    def _checked_inputs(self, x: ArrayLike, lengths: ArrayLike | None, resets: ArrayLike | None) -> Seq:
        x = jnp.asarray(x)
        if x.ndim != 3 or x.shape[2] != self.cells.inputs or 0 in x.shape:
            raise DataError(f"RNN: x must be [batch, time, {self.cells.inputs}] and not empty, but is {list(x.shape)}.")
        batch, time, _ = x.shape
        if lengths is not None:
            lengths = jnp.asarray(lengths)
            if lengths.shape != (batch,) or not jnp.issubdtype(lengths.dtype, jnp.integer):
                raise DataError(
                    f"RNN: lengths must be {batch} integers, one a row, but is {lengths.dtype} {list(lengths.shape)}."
                )
            lengths = jnp.clip(lengths.astype(jnp.int32), 0, time)
        if resets is not None:
            resets = jnp.asarray(resets).astype(bool)
            if resets.shape != (batch, time):
                raise DataError(f"RNN: resets must be [batch, time] = {[batch, time]}, but is {list(resets.shape)}.")
        return Seq(x, lengths, resets)

    def _checked_carry(self, carry: PyTree[ArrayLike], batch: int) -> StackCarry:
        """Gives a carry the structure and the types of the cells' own, so that lists and NumPy arrays will do."""
        fresh = jax.eval_shape(lambda: self.initial_carry(batch))
        wanted, structure = jax.tree.flatten(fresh)
        given = jax.tree.leaves(carry)
        if [jnp.shape(leaf) for leaf in given] != [leaf.shape for leaf in wanted]:
            raise DataError(
                f"RNN: carry must have the shapes {jax.tree.map(lambda leaf: list(leaf.shape), fresh)}, indexed "
                "[layer][direction]. Pass what an earlier call with this batch size returned, or None."
            )
        leaves = [jnp.asarray(leaf, like.dtype) for leaf, like in zip(given, wanted, strict=True)]
        return jax.tree.unflatten(structure, leaves)


def _fold_into_each(keys: Key[Array, " batch"], salt: Array) -> Key[Array, " batch"]:
    return jax.vmap(jax.random.fold_in, in_axes=(0, None))(keys, salt)


def _check_counts(**counts: int) -> None:
    for name, count in counts.items():
        if not isinstance(count, numbers.Integral) or count < 1:
            raise ConfigError(f"RNN: {name} must be a whole number of at least 1, but is {count!r}.")


def _check_rates(**rates: float) -> None:
    for name, rate in rates.items():
        if not 0 <= rate < 1:
            raise ConfigError(f"RNN: {name} must be at least 0 and below 1, but is {rate!r}.")


def _cell_maker(cell: str | type, options: Mapping[str, object] | None, **named: object) -> Callable[..., Cell]:
    """Returns what makes the cell with its options. `named` are those that `RNN` has arguments for."""
    if isinstance(cell, type) and is_cell_class(cell):
        cell_class = cell
    elif isinstance(cell, str) and cell in CELLS:
        cell_class = CELLS[cell]
    elif isinstance(cell, nnx.Module):
        raise ConfigError(f"RNN: pass the class {type(cell).__name__} and its options=, since each layer gets its own.")
    else:
        raise ConfigError(f"RNN: unknown cell {cell!r}. {suggest(cell, CELLS)}")

    named = {name: value for name, value in named.items() if value}
    for name in named:
        owner = _CELL_OF_OPTION[name]
        if cell != owner:
            raise ConfigError(
                f"RNN: {name} is an option of the cell {owner!r} alone. Leave it out, or give it to a cell of your own "
                f"as options={{{name!r}: ...}}."
            )
    if options is not None and not isinstance(options, Mapping):
        raise ConfigError(f"RNN: options is a dict of the cell's keyword arguments, but is {options!r:.60}.")
    options = {**named, **(options or {})}
    if cell == "rnn" and options.get("activation", "tanh") not in ("tanh", "relu"):
        raise ConfigError(f"RNN: activation is 'tanh' or 'relu', not {options['activation']!r}.")
    _check_options(cell_class, options)
    return cell_maker(cell_class, **options)


def _check_options(cell_class: type, options: Mapping[str, object]) -> None:
    parameters = list(inspect.signature(cell_class.__init__).parameters.values())  # type: ignore[misc]
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters):
        return
    known = [parameter.name for parameter in parameters[3:] if parameter.name != "rngs"]  # after self, inputs and size
    for name in options:
        if name not in known:
            raise ConfigError(f"RNN: {cell_class.__name__} has no option {name!r}. {suggest(name, known)}")
