"""The flags with which the native kernel is built."""

import sys

from rnnjax._src.ops.cpu import toolchain


def test_fast_math_in_cxx_does_not_reach_the_kernel(monkeypatch):
    monkeypatch.setenv("CXX", f"{sys.executable} -Ofast -ffast-math")
    assert [flag for flag in toolchain.recipe().compiler if "fast" in flag][-1] == "-fno-fast-math"
