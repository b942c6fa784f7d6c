import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st

from helpers import (
    HALVES,
    RNGS,
    activations,
    assert_same,
    assert_same_halves,
    call,
    factors,
    matmul_operand,
    npu,
)
from reference import INT4, INT8, encoded, f32, narrowed, rounded, stored, truncated

OP = "npu_weight_quant_batchmatmul"


@st.composite
def weights(draw, batch=()):
    """The op's arguments for a weight, and the float32 values that they stand for."""
    rng, dtype = draw(RNGS), draw(HALVES)
    layout = draw(st.sampled_from(["int8", "int4", "transposed int4"]))
    depth, width = draw(st.sampled_from([8, 40, 64, 136])), draw(st.sampled_from([8, 24]))
    group_size = draw(st.sampled_from([size for size in (0, 32, 64, 96) if size < depth]))
    shapes = (
        [(len(range(0, depth, group_size)), width)] if group_size else [(1,), (1, 1), (width,), (1, width)]
    )
    shape = draw(st.sampled_from(shapes))
    scale, offset = factors(rng, shape, dtype), factors(rng, shape, dtype) if draw(st.booleans()) else None
    codes = rng.integers(*(INT8 if layout == "int8" else INT4), (*batch, depth, width), endpoint=True)

    rows = np.arange(depth) // group_size if group_size else ...
    shifted = narrowed(codes.astype(np.float32) + (0 if offset is None else f32(offset)[rows]), dtype)
    arguments = {
        "weight": matmul_operand(codes, layout),
        "antiquant_scale": scale,
        "antiquant_offset": offset,
        "antiquant_group_size": group_size,
    }
    return arguments, narrowed(shifted * f32(scale)[rows], dtype), dtype


@given(weights())
def test_the_weight_is_formed_in_the_dtype_of_x(case):
    arguments, values, dtype = case
    assert_same_halves(call(OP, torch.eye(len(values), dtype=dtype).npu(), **arguments), values, dtype)


@given(
    rng=RNGS,
    case=weights() | weights(batch=(2,)),
    leading=st.sampled_from([(1,), (5,), (2, 3)]),
    bias_axes=st.sampled_from([None, (), (1,)]),
    inner_precise=st.sampled_from([0, 1]),
)
def test_the_product_is_accumulated_in_float32(rng, case, leading, bias_axes, inner_precise):
    arguments, values, dtype = case
    x = npu(rng.normal(0, 0.1, (*leading, values.shape[-2])), dtype)
    bias_dtype = torch.float16 if dtype == torch.float16 else torch.float32
    bias = None if bias_axes is None else factors(rng, (*bias_axes, values.shape[-1]), bias_dtype)

    result = call(OP, x, **arguments, bias=bias, inner_precise=inner_precise)
    exact = f32(x).astype(np.float64) @ values + (0 if bias is None else f32(bias))
    assert (result.dtype, result.shape) == (dtype, exact.shape)
    last_rounding = torch.finfo(dtype).eps / 2 * np.abs(exact)
    assert (np.abs(f32(result) - exact) <= last_rounding + 1e-6 * (1 + np.abs(f32(x)) @ np.abs(values))).all()


@given(rng=RNGS, case=weights(), has_offset=st.booleans(), pre_encoded=st.booleans())
def test_int8_output_agrees_with_numpy(rng, case, has_offset, pre_encoded):
    arguments, values, dtype = case
    depth, width = values.shape
    shape = [(1,), (width,), (1, width)][rng.integers(3)]
    scale = factors(rng, shape, torch.float32)
    offset = activations(rng, shape, torch.float32) if has_offset else None
    shift = f32(offset) if has_offset else np.float32(0)

    expected = values * truncated(f32(scale)) + rounded(shift, (-256, 255)).astype(np.float32)
    if pre_encoded:
        scale, offset = npu(np.vectorize(encoded)(f32(scale), shift)), None
    result = call(
        OP, torch.eye(depth, dtype=dtype).npu(), **arguments, quant_scale=scale, quant_offset=offset
    )
    assert_same(result, stored(expected, INT8))


def test_a_single_row_or_column_of_words_is_read_by_its_strides():
    one = npu([1.0], torch.float16)
    column = npu([[0x11111111], [0x22222222]], torch.int32)
    assert call(OP, one.expand(1, 2), column, one).tolist() == [[3] * 8]
    assert call(OP, one.expand(1, 8), column.t(), one).tolist() == [[8, 16]]
    assert call(OP, one[None], column.view(1, 2), one).tolist() == [[1] * 8 + [2] * 8]
