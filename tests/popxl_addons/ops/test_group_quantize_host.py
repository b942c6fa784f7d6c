"""Compressing and decompressing on the host."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from popxl_addons.ops.group_quantize_decompress import group_quantize_compress_numpy as compress
from popxl_addons.ops.group_quantize_decompress import group_quantize_decompress_numpy as decompress

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def one_group_at_a_time(run):
    """The words, scale and bias of one group, in scalar arithmetic."""
    low, high = np.float16(min(run)), np.float16(max(run))
    scale = (high - low) / np.float16(15)
    codes = [min(15, max(0, round(float((x - low) / scale)))) if scale else 0 for x in run]
    digits = "".join(f"{code:x}" for code in codes)
    return [int(digits[i : i + 4], 16) for i in range(0, len(digits), 4)], scale, low


def test_a_worked_example():
    words, scale, bias = compress(np.float32([-1, 0, 0.5, 2]), 4)
    assert (words.tolist(), scale.tolist(), bias.tolist()) == ([[0x058F]], [[0.199951171875]], [[-1]])
    assert (words.dtype, scale.dtype, bias.dtype) == (np.uint16, np.float16, np.float16)


@settings(derandomize=True, max_examples=60, deadline=None)
@given(
    st.sampled_from([np.float16, np.float32, np.float64]),
    st.sampled_from([4, 8, 12, 64]),
    st.integers(-3, 2),
    st.sampled_from([1e-7, 1e-3, 1, 1e3]),
    st.sampled_from([0, 1, -300]),
)
def test_every_group_follows_the_scalar_recipe(dtype, group_size, dim, spread, centre):
    shape = [2, 3, 2]
    shape[dim] = 2 * group_size
    values = np.random.default_rng(group_size).normal(centre, spread, shape).astype(dtype)
    words, scale, bias = compress(values, group_size, dim)

    runs = np.moveaxis(values, dim, -1).reshape(-1, group_size)
    found = zip(words.reshape(len(runs), -1).tolist(), scale.ravel(), bias.ravel(), strict=True)
    assert list(found) == [one_group_at_a_time(run) for run in runs]
    restored = decompress(words, scale, bias, dim)
    assert restored.dtype == np.float16
    np.testing.assert_allclose(restored, values, rtol=2e-3, atol=0.51 * scale.max().item() + 1e-6)


def test_groups_with_no_spread_come_back_exactly():
    row = np.float16([2.5, 2.5, 2.5, 2.5, 0, 0, 0, 0])
    words, scale, bias = compress(row, 4)
    assert not words.any() and not scale.any()
    np.testing.assert_array_equal(decompress(words, scale, bias), row)


@pytest.mark.parametrize(
    ("values", "word"),
    [
        ([1.0, 1.0005, 1.001, 1.0014], 0x08FF),
        ([1.0006, 1.001, 1.0015, 1.002], 0x008F),
        ([0, 0, 0, 20 * 2.0**-24], 0x000F),
    ],
)
def test_codes_are_clamped_instead_of_spilling_into_their_neighbours(values, word):
    assert compress(np.float32(values), 4)[0].item() == word


@pytest.mark.parametrize(
    ("values", "group_size", "message"),
    [
        (np.float16([-48000, -16000, 16000, 48000]), 4, "range -48000 to 48000"),
        (np.float32([0, 1, 2, 65504]), 4, "range 0 to 65504"),
        (np.float32([7e4, 7e4, 7e4, 7e4]), 4, "range 70000 to 70000"),
        (np.float32([0, 1, np.nan, 2]), 4, "NaN"),
        (np.float32([0, 1, -np.inf, 2]), 4, "infinite"),
        (np.ones((2, 12)), 8, "12 .* 8"),
        (np.ones((2, 12)), 6, "multiple of 4, not 6"),
        (np.ones((2, 12)), 0, "multiple of 4, not 0"),
    ],
)
def test_what_cannot_be_compressed_is_refused(values, group_size, message):
    with pytest.raises(ValueError, match=message):
        compress(values, group_size)
