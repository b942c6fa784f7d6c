import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from helpers import FLOATS, RNGS, activations, assert_same, call, factors, group_ends, npu
from reference import INT4, INT8, f32, scale_of_each_row, stored


@given(
    rng=RNGS,
    rows=st.integers(0, 9),
    width=st.integers(0, 5),
    groups=st.integers(1, 7),
    x_dtype=FLOATS,
    scale_dtype=FLOATS,
    index_dtype=st.sampled_from([torch.int32, torch.int64]),
    offset_shape=st.sampled_from([None, (), (1,), (1, 1)]),
    target=st.sampled_from([None, torch.int8, torch.qint8, torch.quint4x2]),
)
def test_agrees_with_numpy(rng, rows, width, groups, x_dtype, scale_dtype, index_dtype, offset_shape, target):
    limits, width = (INT4, 8 * width) if target == torch.quint4x2 else (INT8, 7 * width)
    x, scale = activations(rng, (rows, width), x_dtype), factors(rng, (groups, width), scale_dtype)
    ends = group_ends(rng, groups, rows, index_dtype)
    offset = None if offset_shape is None else factors(rng, offset_shape, scale_dtype)

    expected = f32(x) * scale_of_each_row(scale, ends) + (0 if offset is None else f32(offset))
    assert_same(
        call("npu_group_quant", x, scale, ends, offset=offset, dst_dtype=target), stored(expected, limits)
    )


def test_ties_saturation_and_empty_groups_by_hand():
    x = npu([[0.5, 1.5, -2.5], [64.0, -64.5, torch.nan], [torch.inf, -torch.inf, 1.75]])
    scale = npu([[5.0] * 3, [1.0] * 3, [5.0] * 3, [2.0] * 3, [5.0] * 3])
    codes = call("npu_group_quant", x, scale, npu([0, 1, 1, 3, 3]))
    assert codes.tolist() == [[0, 2, -2], [127, -128, 0], [127, -128, 4]]


def test_the_product_is_rounded_before_the_offset_is_added():
    # 4097 * 4097 is 16785409, one more than float32 can hold; a fused multiply-add would keep that one.
    x = npu([[4097.0] * 64])
    assert call("npu_group_quant", x, x, npu([1]), offset=npu([-16785408.0])).tolist() == [[0] * 64]


@pytest.mark.parametrize("groups", [1, 3, 700])
@pytest.mark.parametrize("shape", [(600, 1000), (3, 300_000)])
def test_groups_that_straddle_blocks_of_rows(shape, groups):
    rng = np.random.default_rng(groups)
    groups = min(groups, 2 * shape[0])
    x, scale = (
        npu(rng.normal(0, 40, shape), torch.float16),
        npu(rng.normal(0, 1, (groups, shape[1])), torch.float16),
    )
    ends = group_ends(rng, groups, shape[0], torch.int32)
    expected = np.rint(f32(x) * scale_of_each_row(scale, ends)).clip(*INT8).astype(np.int8)
    assert_same(call("npu_group_quant", x, scale, ends), expected)
