import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from helpers import HALVES, RNGS, activations, assert_same, call, factors, group_ends, npu
from reference import INT4, INT8, f32, scale_of_each_row, stored


@st.composite
def cases(draw):
    """The input, the options, the smoothed float32 rows, and the limits of the codes."""
    rng, dtype = draw(RNGS), draw(HALVES)
    target = draw(st.sampled_from([None, torch.int8, torch.quint4x2]))
    limits, width = (INT4, 16) if target == torch.quint4x2 else (INT8, draw(st.integers(1, 19)))
    leading = draw(st.lists(st.integers(0, 5), min_size=1, max_size=3))
    x = activations(rng, (*leading, width), dtype, finite=True)
    options, rows = {"dst_type": target}, f32(x).reshape(-1, width)
    groups = draw(st.sampled_from([None, 0, 1, 6]))
    if groups == 0:
        options["smooth_scales"] = factors(rng, (width,), dtype)
        rows = rows * f32(options["smooth_scales"])
    elif groups:
        scales, ends = factors(rng, (groups, width), dtype), group_ends(rng, groups, len(rows), torch.int32)
        options |= {"smooth_scales": scales, "group_index": ends}
        rows = rows * scale_of_each_row(scales, ends)
    return x, options, rows.reshape(x.shape), limits


@given(cases())
def test_symmetric_agrees_with_numpy(case):
    x, options, values, limits = case
    step = np.abs(values).max(-1) / limits[1]
    codes, scale = call("npu_dynamic_quant", x, **options)
    assert_same(scale, step)
    assert_same(codes, stored(values / np.where(step == 0, 1, step)[..., None], limits))


@given(cases())
def test_asymmetric_agrees_with_numpy(case):
    x, options, values, (low, high) = case
    top = values.max(-1)
    step = np.ptp(values, axis=-1) / (high - low)
    step = np.select([step != 0, top != 0], [step, np.abs(top)], 1)
    shift = high - top / step
    codes, scale, offset = call("npu_dynamic_quant_asymmetric", x, **options)
    assert_same(scale, step)
    assert_same(offset, shift)
    assert_same(codes, stored(values / step[..., None] + shift[..., None], (low, high)))


def test_ties_by_hand():
    codes, scale = call("npu_dynamic_quant", npu([[-254, 1, 3, 5, -7]], torch.float16))
    assert (codes.tolist(), scale.tolist()) == ([[-127, 0, 2, 2, -4]], [2])
    codes, scale, offset = call("npu_dynamic_quant_asymmetric", npu([[0, 1, 3, 510]], torch.float16))
    assert (codes.tolist(), scale.tolist(), offset.tolist()) == ([[-128, -128, -126, 127]], [2], [-128])


def test_rows_with_no_spread_come_back_exactly():
    x = npu([[2.5] * 4, [0.0] * 4, [-60000.0] * 4], torch.float16)
    codes, scale, offset = call("npu_dynamic_quant_asymmetric", x)
    assert scale.tolist() == [2.5, 1, 60000]
    assert ((codes - offset[:, None]) * scale[:, None]).tolist() == x.tolist()
    codes, scale = call("npu_dynamic_quant", x)
    assert (codes[1].tolist(), scale[1].item()) == ([0] * 4, 0)


def test_a_range_wider_than_float16_is_kept():
    x = npu([[-48000, -16000, 16000, 48000]], torch.float16)
    codes, scale, _ = call("npu_dynamic_quant_asymmetric", x)
    assert codes.tolist() == [[-128, -43, 42, 127]]
    assert scale.item() == pytest.approx(96000 / 255)


def test_rows_in_several_blocks():
    values = np.random.default_rng(0).normal(size=(2, 300, 1000)).astype(np.float16).astype(np.float32)
    step = np.abs(values).max(-1) / 127
    codes, scale = call("npu_dynamic_quant", npu(values, torch.float16))
    assert_same(scale, step)
    assert_same(codes, np.rint(values / step[..., None]).astype(np.int8))
