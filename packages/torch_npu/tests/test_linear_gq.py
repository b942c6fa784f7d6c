"""The same 4-bit weights through `npu_weight_quant_batchmatmul` and through PopXL's `LinearGQ`."""

import numpy as np

import popxl
import torch_npu
from helpers import npu
from popxl_addons.layers.linear_gq import LinearGQ

ROWS, DEPTH, WIDTH, GROUP_SIZE = 3, 128, 16, 32


def through_linear_gq(x, codes, scale, offset):
    """`LinearGQ` has codes from 0 to 15, four to a word from the top down, and adds its bias last."""
    words = (codes.T + 8).reshape(WIDTH, -1, GROUP_SIZE // 4, 4) @ [0x1000, 0x100, 0x10, 1]
    ir = popxl.Ir()
    with ir.main_graph:
        rows = popxl.variable(x)
        factories, graph = LinearGQ(WIDTH, bias=False, group_size=GROUP_SIZE, dim=0).create_graph(rows)
        variables = factories.init()
        (y,) = graph.bind(variables).call(rows)
        output = popxl.d2h_stream(y.shape, y.dtype)
        popxl.ops.host_store(output, y)
    with popxl.Session(ir, "cpu") as session:
        session.write_variables_data(
            {
                variables.weight_compressed: words.astype(np.uint16),
                variables.weight_decompression_scale: scale.T[..., None],
                variables.weight_decompression_bias: ((offset - 8) * scale).T[..., None],
            }
        )
        return session.run()[output]


def test_both_give_the_exact_product():
    # Small integers and powers of two, so that no step rounds, in whichever order it is taken.
    rng = np.random.default_rng(0)
    x = rng.integers(-1, 2, (ROWS, DEPTH)).astype(np.float16)
    codes = rng.integers(-8, 8, (DEPTH, WIDTH), dtype=np.int32)
    scale = rng.choice([0.25, 0.5, 1], (DEPTH // GROUP_SIZE, WIDTH)).astype(np.float16)
    offset = rng.integers(-2, 3, scale.shape).astype(np.float16)
    exact = x @ ((codes + offset.repeat(GROUP_SIZE, 0)) * scale.repeat(GROUP_SIZE, 0))

    weight = torch_npu.npu_convert_weight_to_int4pack(npu(codes))
    on_npu = torch_npu.npu_weight_quant_batchmatmul(
        npu(x), weight, npu(scale), npu(offset), antiquant_group_size=GROUP_SIZE
    )
    np.testing.assert_array_equal(on_npu.cpu().numpy(), exact)
    np.testing.assert_array_equal(through_linear_gq(x, codes, scale, offset), exact)
