import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from helpers import RNGS, activations, assert_same, assert_same_halves, call, factors, matmul_operand, npu
from reference import INT4, INT8, encoded, f32, narrowed, rounded, stored, truncated

BATCHES = [[(), ()], [(2,), ()], [(), (3,)], [(2,), (2,)], [(2, 1), (3,)], [(1, 2, 1, 2), (2, 1, 1, 2)]]


@st.composite
def products(draw):
    """Two operands, and their product in int64."""
    rng, (left_batch, right_batch) = draw(RNGS), draw(st.sampled_from(BATCHES))
    layouts = draw(st.sampled_from([["int8", "int8"], ["int4", "int4"], ["int4", "transposed int4"]]))
    height, depth, width = (draw(st.integers(1, 4)) for _ in range(3))
    limits = draw(st.sampled_from([INT4, INT8]))
    if layouts[0] == "int4":
        limits, depth, width = INT4, 8 * depth, 8 * width
    left = rng.integers(*limits, (*left_batch, height, depth), endpoint=True)
    right = rng.integers(*limits, (*right_batch, depth, width), endpoint=True)
    return matmul_operand(left, layouts[0]), matmul_operand(right, layouts[1]), left @ right


def along_columns(rng, product):
    return (product.shape[-1] if rng.random() < 0.7 else 1,)


def with_bias(rng, product, dtype):
    """A bias, and `product` with the bias added if that comes before scaling."""
    if dtype is None:
        return None, product
    per_batch = product.ndim == 3 and rng.random() < 0.5
    values = rng.integers(-99, 99, (len(product), 1, product.shape[-1]) if per_batch else product.shape[-1])
    return npu(values, dtype), product + values if dtype == torch.int32 else product


INTEGER_BIAS = st.sampled_from([None, torch.int32])


@given(rng=RNGS, case=products(), bias_dtype=INTEGER_BIAS)
def test_int32_output_is_the_unscaled_product(rng, case, bias_dtype):
    x1, x2, product = case
    bias, product = with_bias(rng, product, bias_dtype)
    result = call("npu_quant_matmul", x1, x2, npu([0.3]), bias=bias, output_dtype=torch.int32)
    assert_same(result, product.astype(np.int32))


@given(
    rng=RNGS, case=products(), bias_dtype=INTEGER_BIAS, has_offset=st.booleans(), pre_encoded=st.booleans()
)
def test_int8_output_agrees_with_numpy(rng, case, bias_dtype, has_offset, pre_encoded):
    x1, x2, product = case
    bias, product = with_bias(rng, product, bias_dtype)
    scale = factors(rng, along_columns(rng, product), torch.float32) / 2
    offset = activations(rng, along_columns(rng, product), torch.float32) if has_offset else None
    shift = f32(offset) if has_offset else np.float32(0)

    expected = product.astype(np.float32) * truncated(f32(scale)) + rounded(shift, (-256, 255)).astype(
        np.float32
    )
    if pre_encoded:
        scale, offset = npu(np.vectorize(encoded)(f32(scale), shift)), None
    assert_same(call("npu_quant_matmul", x1, x2, scale, offset=offset, bias=bias), stored(expected, INT8))


@given(rng=RNGS, case=products(), bias_dtype=INTEGER_BIAS, pre_encoded=st.booleans())
def test_float16_output_uses_the_shortened_scale(rng, case, bias_dtype, pre_encoded):
    x1, x2, product = case
    bias, product = with_bias(rng, product, bias_dtype)
    scale = f32(factors(rng, along_columns(rng, product), torch.float32))
    given_scale = npu(np.vectorize(encoded)(scale, 0) if pre_encoded else scale)
    result = call("npu_quant_matmul", x1, x2, given_scale, bias=bias, output_dtype=torch.float16)
    assert_same(result, (product.astype(np.float32) * truncated(scale)).astype(np.float16))


@pytest.mark.parametrize(
    ("output", "scale_dtype", "per_token"),
    [
        (torch.float16, torch.float32, True),
        (torch.bfloat16, torch.float32, True),
        (torch.bfloat16, torch.float32, False),
        (torch.bfloat16, torch.bfloat16, True),
        (torch.bfloat16, torch.bfloat16, False),
    ],
)
@settings(max_examples=30)
@given(rng=RNGS, case=products(), data=st.data())
def test_other_float_outputs_use_the_whole_scale(output, scale_dtype, per_token, rng, case, data):
    x1, x2, product = case
    bias, product = with_bias(
        rng, product, data.draw(st.sampled_from([None, torch.int32, torch.float32, output]))
    )
    scale = factors(rng, along_columns(rng, product), scale_dtype)
    token_scale = factors(rng, product.shape[-2:-1], torch.float32) if per_token else None

    expected = product.astype(np.float32) * f32(scale) * (f32(token_scale)[:, None] if per_token else 1)
    if bias is not None and bias.is_floating_point():
        expected += f32(bias)
    result = call(
        "npu_quant_matmul", x1, x2, scale, pertoken_scale=token_scale, bias=bias, output_dtype=output
    )
    assert_same_halves(result, narrowed(expected, output), output)


def test_sums_beyond_float32_are_exact_even_under_autocast():
    rng = np.random.default_rng(0)
    left, right = rng.integers(-128, -100, (5, 9001)), rng.integers(-128, -100, (9001, 6))
    x1, x2 = npu(left, torch.int8), npu(right, torch.int8)
    with torch.autocast("cpu"):
        result = call("npu_quant_matmul", x1, x2, npu([1.0]), output_dtype=torch.int32)
    assert_same(result, (left @ right).astype(np.int32))


def test_an_offset_argument_replaces_the_encoded_one():
    three, word = npu([[3]], torch.int8), npu([encoded(2.0, 50)])
    assert call("npu_quant_matmul", three, three, word).item() == 68
    assert call("npu_quant_matmul", three, three, word, offset=npu([-1.0])).item() == 17
