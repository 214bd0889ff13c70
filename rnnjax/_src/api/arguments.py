"""Checks the numbers that a user passes to the methods of a `Run`."""

import math
import numbers
from typing import cast

from rnnjax._src.base.errors import ConfigError


def require_number(name: str, value: object, kind: type, low: float, high: float, wanted: str) -> None:
    """Refuses anything but a number of that kind from `low` to `high`. `wanted` says so in the error."""
    if isinstance(value, bool) or not isinstance(value, kind) or not low <= cast(float, value) <= high:
        raise ConfigError(f"{name} must be {wanted}, but is {value!r}.")


def require_count(name: str, value: object) -> None:
    """Refuses anything but a whole number of at least 1."""
    require_number(name, value, numbers.Integral, 1, math.inf, "a whole number of at least 1")


def require_share(name: str, value: object) -> None:
    """Refuses anything but a number above 0 and below 1."""
    if not (isinstance(value, numbers.Real) and 0 < float(value) < 1):
        raise ConfigError(f"{name} must be a share between 0 and 1, but is {value!r}.")
