import numpy as np
import pytest
import torch
from torch import bfloat16, float16, float32, int8, int32

import torch_npu
from helpers import (
    assert_close,
    assert_dynamic,
    assert_rounds,
    assert_same,
    call,
    matmul_operand,
    normal,
    npu,
)
from reference import f64, narrowed, packed, swiglu, truncated

# Three experts, of which the second is idle, and a last row that none of them takes.
ENDS, EXPERTS, M, K, N = [2, 2, 5], [0, 0, 2, 2, 2], 6, 32, 128


def by_expert(x, weight, add=None):
    rows = [x[row] @ weight[e] + (0 if add is None else add[e]) for row, e in enumerate(EXPERTS)]
    return np.array([*rows, 0 * rows[0]], np.float64)


def as_words(scale):
    return npu(scale.astype(np.float32).view(np.uint32).astype(np.int64) + (5 << 40))


def grouped(x, weight, stacked=True, **lists):
    options = {"output_dtype": lists.pop("output_dtype", None), "group_type": 0, "split_item": 3}
    lists = {name: [t] if stacked or name == "per_token_scale" else list(t) for name, t in lists.items()}
    weight = [weight] if stacked else list(weight)
    (result,) = call("npu_grouped_matmul", [x], weight, group_list=npu(ENDS), **lists, **options)
    return result


@pytest.mark.parametrize("stacked", [True, False])
def test_floats(rng, stacked):
    x, weight, bias = (
        normal(rng, M, K, dtype=bfloat16),
        normal(rng, 3, N, K, dtype=bfloat16).mT,
        normal(rng, 3, N),
    )
    assert_close(grouped(x, weight, stacked, bias=bias), by_expert(f64(x), f64(weight), f64(bias)), bfloat16)


def test_the_other_group_types(rng):
    xs, weights = [normal(rng, 2, 3), normal(rng, 4, 5)], [normal(rng, 3, 2), normal(rng, 5, 2)]
    products = [f64(x) @ f64(w) for x, w in zip(xs, weights, strict=True)]
    separate = call("npu_grouped_matmul", [x[None] for x in xs], weights, group_type=-1, split_item=None)
    for found, expected in zip(separate, products, strict=True):
        assert_close(found, expected[None], float32)
    assert_close(
        call("npu_grouped_matmul", xs, weights, group_type=0, split_item=2)[0], np.vstack(products), float32
    )
    options = {"group_type": 2, "split_item": 2, "group_list": npu([1, 0, 3]), "group_list_type": 1}
    x, w = f64(xs[1]), f64(weights[1])
    expected = [x[:, run] @ w[run] for run in (slice(1), slice(0), slice(1, 4))]
    assert_close(call("npu_grouped_matmul", xs[1:], weights[1:], **options)[0], expected, float32)


@pytest.mark.parametrize(("layout", "groups"), [("int8", ()), ("int4", (2,)), ("int4 transposed", ())])
def test_half_by_integers(rng, layout, groups):
    x, codes = normal(rng, M, K, dtype=float16), rng.integers(-8, 8, (3, K, N))
    scale, offset = (normal(rng, 3, *groups, N, dtype=float16) for _ in range(2))
    scales, offsets = (
        f64(t).reshape(3, -1, N).repeat(K // max(groups, default=1), 1) for t in (scale, offset)
    )
    weight = narrowed(narrowed(codes + offsets, float16) * scales, float16)
    found = grouped(x, matmul_operand(codes, layout), antiquant_scale=scale, antiquant_offset=offset)
    assert_close(found, by_expert(f64(x), weight), float16)


@pytest.mark.parametrize("has_kernel", [True, False])
def test_int8_by_int8(rng, monkeypatch, has_kernel):
    if not has_kernel:
        monkeypatch.setattr("torch_npu._ops.products._HAS_INT8_KERNEL", False)
    x, weight, bias = (rng.integers(-128, 128, shape) for shape in [(M, K), (3, K, N), (3, N)])
    operands, exact = (npu(x, int8), npu(weight, int8)), by_expert(x, weight, bias)
    scale, token, bias = normal(rng, 3, N) / 999, normal(rng, M), npu(bias, int32)
    assert_same(grouped(*operands, bias=bias, scale=scale, output_dtype=int32), exact.astype(np.int32))
    scales = f64(scale)[[*EXPERTS, 0]]
    found = grouped(*operands, bias=bias, scale=scale, per_token_scale=token, output_dtype=float16)
    assert_close(found, exact * scales * f64(token)[:, None], float16)
    assert_rounds(grouped(*operands, bias=bias, scale=as_words(f64(scale))), exact * truncated(scales))


@pytest.mark.parametrize("groups", [1, 4])
def test_int4_weights_and_the_shift_of_8(rng, groups):
    x, codes = rng.integers(-128, 128, (M, K)), rng.integers(-8, 8, (3, K, N))
    scale, token = rng.integers(1, 2**12, (3, groups, N)) / 2**18, normal(rng, M, 1)
    weight = codes * scale.repeat(K // groups, 1)
    options = {"scale": as_words(scale), "per_token_scale": token, "output_dtype": bfloat16}
    words, assist = npu(packed(codes)), npu(8 * weight.sum(1), float32)
    assert_close(
        grouped(npu(x, int8), words, bias=assist, **options), by_expert(x, weight) * f64(token), bfloat16
    )
    assert_close(grouped(npu(x, int8), words, **options), by_expert(x - 8, weight) * f64(token), bfloat16)
    assert_close(
        grouped(npu(packed(x // 16)), words, **options), by_expert(x // 16, weight) * f64(token), bfloat16
    )

    options = {"offset": assist[0], "pertoken_scale": token, "group_sizes": [0, 0, K // groups]}
    found = call(
        "npu_quant_matmul", npu(x, int8), words[0], as_words(scale[0]), output_dtype=bfloat16, **options
    )
    assert_close(found, x @ weight[0] * f64(token), bfloat16)


@pytest.mark.parametrize("storage", ["plain", "tiled", "tagged"])
@pytest.mark.parametrize("kind", ["w8a8", "w4a8", "w4a4"])
def test_swiglu_quant(rng, kind, storage):
    x, codes = rng.integers(-8, 8, (M, K)), rng.integers(-8, 8, (3, K, N))
    scale, token, smooth = rng.integers(1, 99, (3, N)) / 2**10, normal(rng, M), normal(rng, 3)
    tile = 32 if kind == "w8a8" else 64
    tiles = codes.reshape(3, K // 16, 16, N // tile, tile).transpose(0, 3, 1, 2, 4)
    weight, tiled = (matmul_operand(c, "int8" if kind == "w8a8" else "int4") for c in (codes, tiles))
    if storage != "plain":
        weight = tiled if storage == "tiled" else torch_npu.npu_format_cast(weight, 29).view(tiled.shape)
    gated = swiglu(*np.split(by_expert(x, codes * scale[:, None]) * f64(token)[:, None], 2, axis=1))
    rows = matmul_operand(x, "int4" if kind == "w4a4" else "int8")
    scales = as_words(scale) if kind == "w4a8" else npu(scale, float32)
    assist = npu(8 * codes.sum(1) * scale, float32) if kind == "w4a8" else None
    if kind == "w4a4":
        options, gated = {"smooth_scale": smooth}, gated * f64(smooth)[[*EXPERTS, 0], None]
    else:
        options = {"weight_assist_matrix": None if assist is None else [assist]}
        older = call("npu_grouped_matmul_swiglu_quant", rows, weight, npu(ENDS), scales, token, bias=assist)
        assert_dynamic(*older[:2], gated)
    found = call("npu_grouped_matmul_swiglu_quant_v2", rows, [weight], [scales], token, npu(ENDS), **options)
    assert_dynamic(*found, gated)


def test_views_share_a_layout_tag_and_copies_do_not():
    tagged = torch_npu.npu_format_cast(npu([[1, 2]]), torch_npu.Format.FRACTAL_NZ, customize_dtype=int8)
    views = (tagged, tagged.T[1], tagged.view(int8), torch.nn.Parameter(tagged, False), tagged.clone())
    assert [torch_npu.get_npu_format(view) for view in views] == [29, 29, 29, 29, 2]
