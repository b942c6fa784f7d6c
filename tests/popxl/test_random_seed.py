import numpy as np
import pytest

import popxl
from popxl.random_seed import MAX_UINT64, two_uint32_to_uint64, uint64_to_two_uint32


def test_seeds_are_reproducible():
    expected = np.array([[2684764585, 4058335883], [3853503932, 2938530453]], np.uint32)
    np.testing.assert_array_equal(popxl.create_seeds(7, replicas=2), expected, strict=True)
    np.testing.assert_array_equal(popxl.create_seeds(3, offset=4), expected[0], strict=True)
    assert popxl.create_seeds(0, batches_per_step=3, replicas=4).shape == (3, 4, 2)


def test_words():
    assert uint64_to_two_uint32(0x123456789) == (1, 0x23456789)
    assert two_uint32_to_uint64(0xFFFFFFFF, 0xFFFFFFFF) == MAX_UINT64
    for n in (-1, MAX_UINT64 + 1):
        with pytest.raises(ValueError):
            uint64_to_two_uint32(n)
    for words in ((-1, 0), (0, 2**32)):
        with pytest.raises(ValueError):
            two_uint32_to_uint64(*words)
