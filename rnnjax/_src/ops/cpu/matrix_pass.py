"""A matrix-state layer on a CPU, as three native loops: the coefficients, the recurrence and the outputs.

The first and the last are steps like any cell's, so the cell compiler makes them. XLA would write each of their
intermediate results to memory, which takes several times as long as the recurrence.
"""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PyTree

from rnnjax._src.base.log import note_once
from rnnjax._src.ops.auto_mesh import on_auto_rows
from rnnjax._src.ops.compiler.hoisting import Step
from rnnjax._src.ops.compiler.jaxprs import UnsupportedError
from rnnjax._src.ops.cpu import matrix
from rnnjax._src.ops.cpu.native_scan import generate, native_scan, source_of
from rnnjax._src.ops.layerwise import Pass, PassResult
from rnnjax._src.ops.matrix.convolution import Recent
from rnnjax._src.ops.matrix.equations import Matrix
from rnnjax._src.ops.matrix.passes import MatrixPass
from rnnjax._src.ops.matrix.recurrence import Coefficients, Reads, State
from rnnjax._src.ops.native.kernel import identity_of
from rnnjax._src.ops.native.steps import ScanOptions

_Scanned = tuple[PyTree[Array], PyTree[Array]]  # a carry and outputs


@dataclasses.dataclass(frozen=True)
class NativeMatrixPass(MatrixPass):
    """Runs one layer in one direction. With `only_native`, a derivative that the native loops lack is an error."""

    threads: int
    only_native: bool
    scan: Callable[..., _Scanned] = native_scan

    def coefficients(self, one_pass: Pass, recent: dict[str, Recent]) -> tuple[dict[str, Recent], Coefficients]:
        def step(recent: dict[str, Recent], inputs: tuple[Array, Array | None]) -> tuple[PyTree[Array], Coefficients]:
            x, reset = inputs
            if reset is not None:
                recent = {name: jnp.where(reset[:, None, None], 0, array) for name, array in recent.items()}
            features = self.cell.features(one_pass.weights, x, self.dtype)
            recent, coefficients = self.cell.coefficients_of_step(one_pass.weights, recent, features, self.dtype)
            return recent, coefficients.forgetting_at(reset)

        try:
            recent, coefficients = self._scan("coefficients", step, recent, (one_pass.x, one_pass.resets), one_pass)
        except UnsupportedError as error:
            _note_plain("coefficients", error)
            return super().coefficients(one_pass, recent)
        valid = one_pass.valid()
        if valid is not None:  # the scan has put zeros in the padding
            coefficients = coefficients._replace(decay=jnp.where(valid[..., None, None], coefficients.decay, 1))
        return recent, coefficients

    def recurrence(self, coefficients: Coefficients, start: State) -> tuple[Reads, State]:
        def on_rows(_: None, rows: tuple[Coefficients, State]) -> tuple[Reads, State]:
            return matrix.recurrence(*rows, threads=self.threads, only_native=self.only_native)

        return on_auto_rows(on_rows, None, (coefficients, start))

    def outputs(self, one_pass: Pass, reads: Reads, v: Reads) -> Float[Array, "batch time size"]:
        def step(nothing: tuple[()], inputs: tuple[Array, Array, Array]) -> tuple[tuple[()], Array]:
            return nothing, self.cell.output(one_pass.weights, *inputs, self.dtype)

        try:
            _, y = self._scan("outputs", step, (), (reads, v, one_pass.x), one_pass)
        except UnsupportedError as error:
            _note_plain("outputs", error)
            return super().outputs(one_pass, reads, v)
        return y

    def _scan(self, part: str, step: Step, carry: PyTree[Array], xs: PyTree[Array], one_pass: Pass) -> _Scanned:
        batch, time, _ = one_pass.x.shape

        def with_placeholder(carries: tuple[PyTree[Array], Array], inputs: PyTree[Array]) -> _Scanned:
            new, y = step(carries[0], inputs)
            return (new, carries[1]), y

        identity = (part, *identity_of(self.cell, self.dtype, one_pass))
        options = ScanOptions(
            time, time_axis=1, reverse=False, threads=self.threads, only_native=self.only_native, identity=identity
        )
        placeholder = jnp.zeros((batch, 1), jnp.float32)  # a scan takes its number of rows from the carry
        (carry, _), ys = self.scan(with_placeholder, (carry, placeholder), xs, one_pass.lengths, options)
        return carry, ys


def generated_sources(cell: Matrix, dtype: str, one_pass: Pass) -> tuple[list[str], PassResult]:
    """Returns the C++ of a traced pass's coefficients and outputs, and its result. It builds nothing."""
    sources = []

    def printing_scan(
        step: Step, carry: PyTree[Array], xs: PyTree[Array], lengths: Array | None, options: ScanOptions
    ) -> _Scanned:
        sources.append(source_of(generate(step, carry, xs, options.time_axis).compiled))
        carry, ys = jax.lax.scan(step, carry, jax.tree.map(lambda array: array.swapaxes(0, 1), xs))
        return carry, jax.tree.map(lambda array: array.swapaxes(0, 1), ys)

    return sources, NativeMatrixPass(cell, dtype, threads=1, only_native=False, scan=printing_scan)(one_pass)


def _note_plain(part: str, error: UnsupportedError) -> None:
    note_once(
        f"the cell's {part} cannot be compiled, since {error}. They are computed in plain JAX, which is slower. "
        "Each head becomes code of its own, so fewer heads may help."
    )
