"""Provides the integer arithmetic that Python has no name for."""

from typing import TYPE_CHECKING, TypeVar

if TYPE_CHECKING:
    import numpy as np
    from jax import Array

Integers = TypeVar("Integers", int, "Array", "np.ndarray")


def ceil_div(numerator: Integers, denominator: int) -> Integers:
    """Divides a number, or each in an array, and rounds up."""
    return -(-numerator // denominator)


def round_up(value: int, multiple: int) -> int:
    """Returns the smallest multiple of `multiple` that is at least `value`."""
    return ceil_div(value, multiple) * multiple


def next_power_of_two(value: int) -> int:
    """Returns the smallest power of two that is at least `value`, which is positive."""
    return 1 << (value - 1).bit_length()
