"""The stored bits. A round trip would hide a mistake that writer and reader share."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from helpers import RNGS, activations, assert_same, call, npu
from reference import encoded, f32, packed

CODES = [1, 2, 3, 4, 5, 6, 7, -8]
WORD = 0x87654321 - 2**32


def test_every_writer_puts_the_first_code_in_the_lowest_nibble():
    values, ones = npu([CODES], torch.float32), torch.ones(1, 8).npu()
    assert call("npu_convert_weight_to_int4pack", npu([CODES], torch.int32)).tolist() == [[WORD]]
    assert call("npu_group_quant", values, ones, npu([1]), dst_dtype=torch.quint4x2).tolist() == [[WORD]]
    assert call("npu_quantize", values, ones, None, torch.quint4x2, -1, False).tolist() == [[WORD]]
    assert call("npu_dynamic_quant_asymmetric", values.half(), dst_type=torch.quint4x2)[0].tolist() == [
        [WORD]
    ]
    symmetric = values.clamp(min=-7).half()
    assert call("npu_dynamic_quant", symmetric, dst_type=torch.quint4x2)[0].tolist() == [[0x97654321 - 2**32]]


def test_every_reader_takes_the_first_code_from_the_lowest_nibble():
    word, one = npu([[WORD]], torch.int32), npu([1.0])
    assert call("npu_anti_quant", word, one).tolist() == [CODES]
    assert call("npu_weight_quant_batchmatmul", one[None].half(), word, one.half()).tolist() == [CODES]
    identity = npu([[16**position] for position in range(8)], torch.int32)
    assert call("npu_quant_matmul", word, identity, one, output_dtype=torch.int32).tolist() == [CODES]


@given(rng=RNGS, shape=st.lists(st.integers(1, 4), min_size=2, max_size=3), bound=st.sampled_from([8, 2**31]))
def test_packing_keeps_the_low_four_bits(rng, shape, bound):
    codes = rng.integers(-bound, bound, (*shape[:-1], 8 * shape[-1]))
    assert_same(
        call("npu_convert_weight_to_int4pack", npu(codes, torch.int32), inner_k_tiles=2), packed(codes)
    )


def test_encoded_parameters_by_hand():
    assert call("npu_trans_quant_param", npu([-2.0])).tolist() == [0x4000_C000_0000]
    words = call("npu_trans_quant_param", npu([1 + 2**-10 + 2**-11]), npu([2.5, -1.0, 999.0, -999.0]))
    assert words.tolist() == [0x4040_3F80_2000, 0x7FE0_3F80_2000, 0x5FE0_3F80_2000, 0x6000_3F80_2000]


@given(
    rng=RNGS,
    shapes=st.sampled_from([[(1,), (1,)], [(9,), (1,)], [(1,), (9,)], [(9,), (9,)], [(1, 9), (1, 9)]]),
)
def test_encoded_parameters_agree_with_struct(rng, shapes):
    scale, offset = (
        activations(rng, shapes[0], torch.float32, finite=True),
        activations(rng, shapes[1], torch.float32),
    )
    assert_same(call("npu_trans_quant_param", scale, offset), np.vectorize(encoded)(f32(scale), f32(offset)))


@pytest.mark.parametrize("layout", [2, 29])
def test_a_format_cast_keeps_values(layout):
    assert call("npu_format_cast", npu([CODES, CODES[::-1]]), layout).tolist() == [CODES, CODES[::-1]]
