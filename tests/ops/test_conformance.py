"""Every kernel passes the conformance check, and the check catches a wrong one."""

import dataclasses
import itertools

import jax
import numpy as np
import pytest

from rnnjax._src.nn.cells.elman import Elman
from rnnjax._src.nn.cells.gru import GRU
from rnnjax._src.nn.cells.lru import LRU
from rnnjax._src.nn.conformance_cases import CASES
from rnnjax._src.ops.conformance import check, disagreement, quick_disagreement
from rnnjax._src.ops.dispatch import KERNELS
from rnnjax._src.ops.kernel import Kernel, Problem
from rnnjax._src.ops.reference import reference_stack
from rnnjax._src.ops.samples import draw_sample

SMALL = Problem(Elman(), 4, 3, 2, 3, lengths=True, resets=True)

# The kernels meet every case. These pairs, which cover every kernel and most features, are in the quick suite.
QUICK = {
    "lstm-plain": ["autodiff", "fused", "scan", "unrolled", "persistent", "cudnn"],
    "gru-stacked-vmapped": ["autodiff", "fused", "wavefront", "persistent"],
    "gru-bfloat16": ["autodiff", "scan", "persistent"],
    "tanh-stacked-sharded": ["autodiff", "fused", "persistent"],
    "relu-bidirectional": ["autodiff", "fused", "paired", "persistent"],
    "linear-one-step-vmapped": ["autodiff", "sequential", "associative", "chunked"],
}


def cases_and_kernels():
    for case, kernel in itertools.product(CASES, KERNELS):
        if kernel == "unrolled" and case not in ("lstm-plain", "lstm-stacked-interrupted"):
            continue  # it is the scan kernel with one other argument, and takes long to compile
        yield pytest.param(case, kernel, marks=() if kernel in QUICK.get(case, ()) else pytest.mark.slow)


@pytest.mark.parametrize(("case", "kernel"), list(cases_and_kernels()))
def test_kernel_matches_autodiff_and_the_float64_reference(case, kernel):
    problem = dataclasses.replace(CASES[case], platform=jax.default_backend())
    if reason := KERNELS[kernel].unsupported(problem):
        pytest.skip(reason)
    if problem.vmapped and not KERNELS[kernel].vmappable:
        pytest.skip("it cannot run under vmap")
    assert disagreement(kernel, problem) is None


@pytest.mark.parametrize("case", ["lstm-plain", pytest.param("gru-bfloat16", marks=pytest.mark.slow)])
def test_float64_is_kept_throughout(case):
    assert check("scan", dataclasses.replace(CASES[case], dtype="float64")) < 1e-12


class Faulty(Kernel):
    """The scan kernel, on inputs that `spoil` has changed."""

    def __init__(self, spoil):
        self.spoil = spoil

    def unsupported(self, problem):
        return None

    def run(self, problem, weights, seq, carry, masks):
        return KERNELS["scan"].run(problem, *self.spoil(weights, seq, carry), masks)


def with_gradient_scaled(tree, factor):
    return jax.tree.map(lambda a: factor * a + jax.lax.stop_gradient((1 - factor) * a), tree)


@pytest.mark.parametrize(
    ("spoil", "named"),
    [
        (lambda w, seq, carry: (w, seq._replace(resets=None), carry), "differs"),
        (lambda w, seq, carry: (with_gradient_scaled(w, 1.001), seq, carry), "gradients/weights"),
        (lambda w, seq, carry: (w, seq, with_gradient_scaled(carry, 0)), "gradients/carry"),
        (lambda w, seq, carry: (w, seq.with_values(seq.values / seq.values * seq.values), carry), "inf"),
    ],
    ids=["ignores resets", "weight gradient off by a thousandth", "no carry gradient", "NaN from padding"],
)
def test_a_wrong_kernel_is_caught(monkeypatch, spoil, named):
    monkeypatch.setitem(KERNELS, "faulty", Faulty(spoil))
    assert named in disagreement("faulty", SMALL)


def test_quick_check_passes_a_right_kernel_at_any_size():
    assert quick_disagreement("wavefront", Problem(GRU(), 8192, 4096, 300, 1024, layers=6), jax.devices()[0]) is None


def test_quick_check_passes_a_linear_kernel_for_any_linear_cell():
    assert quick_disagreement("sequential", Problem(LRU(), 8, 100, 3, 16), jax.devices()[0]) is None


def test_quick_check_reports_a_wrong_kernel(monkeypatch):
    monkeypatch.setitem(KERNELS, "wrong", Faulty(lambda w, seq, carry: (with_gradient_scaled(w, 2), seq, carry)))
    assert "gradients/weights" in quick_disagreement("wrong", SMALL, jax.devices()[0])


def test_quick_check_reports_a_crashing_kernel(monkeypatch):
    monkeypatch.setitem(KERNELS, "crashing", Faulty(lambda *args: 1 / 0))
    assert "ZeroDivisionError" in quick_disagreement("crashing", SMALL, jax.devices()[0])


def test_the_reference_calls_no_blas_whose_threads_would_stall_it_on_a_busy_machine():
    class NoBlas(np.ndarray):
        def __array_ufunc__(self, ufunc, method, *inputs, **options):
            assert ufunc is not np.matmul
            return getattr(ufunc, method)(*map(np.asarray, inputs), **options)

        def __array_function__(self, function, types, arguments, options):
            assert function not in (np.dot, np.tensordot) and not options.get("optimize")
            return super().__array_function__(function, types, arguments, options)

    problem = CASES["gru-wide-reversed"]
    sample = draw_sample(problem)
    weights, x, carry = jax.tree.map(lambda leaf: leaf.astype(np.complex128), sample.primals)
    weights = jax.tree.map(lambda leaf: leaf.view(NoBlas), weights)
    masks = {"between": sample.masks.between, "recurrent": sample.masks.recurrent}
    y, _ = reference_stack(problem.cell, weights, x, carry, lengths=sample.lengths, resets=sample.resets, **masks)
    assert np.abs(y).max() > 0.1
