import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st

from helpers import FLOATS, RNGS, activations, assert_same, assert_same_halves, call, factors, npu, scattered
from reference import INT4, INT8, INT32, UINT8, f32, narrowed, packed, stored

SHAPES = st.lists(st.integers(1, 4), min_size=1, max_size=4)
SCALE_DTYPES = st.sampled_from([torch.float32, torch.bfloat16])


@given(
    rng=RNGS,
    shape=SHAPES,
    dtype=FLOATS,
    scale_dtype=SCALE_DTYPES,
    zero_dtype=st.sampled_from([None, torch.int8, torch.uint8, torch.int32, torch.bfloat16]),
    one_scale=st.booleans(),
    target=st.sampled_from(
        [
            (torch.qint8, INT8),
            (torch.int8, INT8),
            (torch.quint8, UINT8),
            (torch.uint8, UINT8),
            (torch.qint32, INT32),
            (torch.int32, INT32),
        ]
    ),
)
def test_dividing_agrees_with_numpy(rng, shape, dtype, scale_dtype, zero_dtype, one_scale, target):
    axis = int(rng.integers(-len(shape), len(shape)))
    length = 1 if one_scale else shape[axis]
    x, scales = activations(rng, shape, dtype), factors(rng, (length,), scale_dtype)
    zeros = None if zero_dtype is None else npu(rng.integers(0, 100, length), zero_dtype)

    expected = np.moveaxis(f32(x), axis, -1) / f32(scales) + (0 if zeros is None else f32(zeros))
    result = call("npu_quantize", x, scales, zeros, target[0], axis)
    assert_same(result, stored(np.moveaxis(expected, -1, axis), target[1]))


@given(
    rng=RNGS,
    leading=SHAPES,
    dtype=FLOATS,
    axis=st.sampled_from([-2, -1, 0, 1, 9]),
    one_scale=st.booleans(),
    full_rank=st.booleans(),
    has_zeros=st.booleans(),
    target=st.sampled_from(
        [(torch.qint8, INT8), (torch.int8, INT8), (torch.quint4x2, INT4), (torch.int32, INT4)]
    ),
)
def test_multiplying_agrees_with_numpy(rng, leading, dtype, axis, one_scale, full_rank, has_zeros, target):
    x = activations(rng, (*leading, 16), dtype)
    along = [1] * x.ndim
    if not one_scale:
        along[-2:] = (leading[-1], 1) if axis == -2 else (1, 16)
    scales, zeros = (factors(rng, along if full_rank else (max(along),), dtype) for _ in range(2))

    expected = f32(x) * f32(scales).reshape(along) + (f32(zeros).reshape(along) if has_zeros else 0)
    result = call("npu_quantize", x, scales, zeros if has_zeros else None, target[0], axis, div_mode=False)
    assert_same(result, stored(expected, target[1]))


def test_division_is_not_a_product_with_the_reciprocal():
    divisors = np.arange(1, 400, dtype=np.float32)
    ties = np.outer(np.arange(100, dtype=np.float32) + 0.5, divisors)
    expected = stored(ties / divisors, INT8)
    assert (stored(ties * (1 / divisors), INT8) != expected).any()
    assert_same(call("npu_quantize", npu(ties), npu(divisors), None, torch.qint8), expected)


def test_int32_saturates_at_limits_that_float32_cannot_hold():
    codes = call("npu_quantize", npu([2.0**31, -(2.0**32), 2.0**31 - 128]), npu([1.0]), None, torch.qint32, 0)
    assert codes.tolist() == [2**31 - 1, -(2**31), 2**31 - 128]


@given(
    rng=RNGS,
    shape=st.lists(st.integers(0, 3), min_size=1, max_size=4),
    int4=st.booleans(),
    names_source=st.booleans(),
    scale_dtype=SCALE_DTYPES,
    one_scale=st.booleans(),
    has_offset=st.booleans(),
    target=st.sampled_from([None, torch.float16, torch.bfloat16]),
)
def test_anti_quant_agrees_with_numpy(
    rng, shape, int4, names_source, scale_dtype, one_scale, has_offset, target
):
    codes = rng.integers(*(INT4 if int4 else INT8), (*shape[:-1], 8 * shape[-1]), endpoint=True)
    x = scattered(rng, npu(packed(codes)) if int4 else npu(codes, torch.int8))
    scale, offset = (factors(rng, (1 if one_scale else codes.shape[-1],), scale_dtype) for _ in range(2))
    source = (torch.quint4x2 if int4 else torch.int8) if names_source else None

    result = call(
        "npu_anti_quant", x, scale, offset=offset if has_offset else None, dst_dtype=target, src_dtype=source
    )
    expected = (codes.astype(np.float32) + (f32(offset) if has_offset else 0)) * f32(scale)
    target = target or torch.float16
    assert_same_halves(result, narrowed(expected, target), target)


def test_anti_quant_of_a_scalar():
    assert call("npu_anti_quant", npu(-3, torch.int8), npu([0.5]), offset=npu([8.0])).tolist() == 2.5
