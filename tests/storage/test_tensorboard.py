"""Any finite number that a callback logs can be written for TensorBoard."""

import struct

import pytest

from rnnjax._src.storage.tensorboard import encode_scalars


@pytest.mark.parametrize("value, stored", [(0.5, 0.5), (-0.5, -0.5), (1e300, 3e38), (-1e300, -3e38)])
def test_a_value_is_brought_within_the_range_of_float32(value, stored):
    assert struct.pack("<f", stored) in encode_scalars(1, {"mine": value})
