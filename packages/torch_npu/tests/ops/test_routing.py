import numpy as np
import pytest
import torch
from torch import float32, int32

import torch_npu
from helpers import assert_close, assert_dynamic, assert_rounds, call, normal, npu
from reference import f64, sigmoid

X = [[1.0, 10.0], [2.0, 20.0], [3.0, 30.0]]
PICKS = [[3, 0], [1, 3], [2, 1]]


def lists(results):
    return [result.tolist() for result in results]


def test_softmax_gating_breaks_ties_by_index():
    x = npu([[[1.0, 2, 2, 3], [2, 2, 2, 2]]]).log()
    y, experts, slots = call("npu_moe_gating_top_k_softmax", x, npu([[False, True]]), 2)
    assert_close(y, [[[3 / 8, 2 / 8], [1 / 4, 1 / 4]]], float32)
    assert lists([experts, slots]) == [[[[3, 1], [4, 4]]], [[[0, 2], [1, 3]]]]


@pytest.mark.parametrize("mode", [0, 1])
def test_gating_by_groups(rng, mode):
    x, bias = npu(rng.integers(-2, 3, (20, 12)), float32), npu(rng.integers(0, 2, 12) * 0.37, float32)
    options = {"k_group": 2, "group_count": 4, "group_select_mode": mode, "norm_type": 1, "out_flag": True}
    y, experts, scores = call("npu_moe_gating_top_k", x, 4, bias=bias, routed_scaling_factor=2.5, **options)
    assert_close(scores, sigmoid(f64(x)), float32)
    for token, ranks in enumerate((scores + bias).cpu().numpy()):
        ratings = np.sort(ranks.reshape(4, 3))[:, 2 - mode :].sum(1)
        kept = sorted(range(4), key=lambda group: -ratings[group])[:2]
        chosen = sorted((e for e in range(12) if e // 3 in kept), key=lambda e: -ranks[e])[:4]
        assert experts[token].tolist() == chosen
        weights = f64(scores)[token, chosen]
        assert_close(y[token], 2.5 * weights / weights.sum(), float32)


def test_routing_by_pick():
    by_pick = npu([[0, 3], [1, 4], [2, 5]], int32)
    rows, places, experts = call("npu_moe_init_routing", npu(X), by_pick, npu(PICKS, int32), 2)
    assert lists([rows[:, 0], places, experts]) == [[1, 2, 3, 3], [4, 1, 3, 0, 5, 2], [0, 1, 1, 2, 3, 3]]
    assert call("npu_moe_compute_expert_tokens", experts, 3).tolist() == [1, 3, 4]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [[1, 2, 3, 3, 1, 2], [4, 0, 1, 5, 3, 2], [1, 3, 4, 6]]),
        (
            {"active_expert_range": [1, 3], "expert_tokens_num_type": 1},
            [[2, 3, 3, 0, 0, 0], [-1, -1, 0, -1, 2, 1], [2, 1]],
        ),
        (
            {"active_expert_range": [1, 3], "expert_tokens_num_type": 2, "row_idx_type": 1, "active_num": 2},
            [[2, 3], [2, 5, 4, 0, 3, 1], [[1, 2], [2, 1], [0, 0], [0, 0]]],
        ),
    ],
)
def test_routing_by_token(options, expected):
    x, options = npu(X), options | {"expert_num": 4, "expert_tokens_num_flag": True}
    rows, places, counts, scale = call(
        "npu_moe_init_routing_v2", x, npu(PICKS, int32), scale=x[:, 0], **options
    )
    assert lists([rows[:, 0], places, counts, scale]) == [*expected, expected[0]]


def test_routing_quantises(rng):
    x, picks, smooth = normal(rng, 3, 8), npu(PICKS, int32), normal(rng, 2, 8)
    options = {"quant_mode": 1, "active_expert_range": [1, 3], "active_num": 3}
    for scale, experts in ((smooth, [0, 0, 1]), (smooth[:1], [0])):
        codes, _, _, scales = call("npu_moe_init_routing_v2", x, picks, scale=scale, **options)
        assert_dynamic(codes, scales, f64(x)[[1, 2, 2]] * f64(smooth)[experts])
    codes = call("npu_moe_init_routing_v2", x, picks, scale=npu([30.0]), offset=npu([4.0]), quant_mode=0)[0]
    assert_rounds(codes, f64(x)[[0, 1, 2, 2, 0, 1]] * 30 + 4)


@pytest.mark.parametrize("mode", range(4))
def test_finalize_routing(rng, mode):
    rows, skip, bias, scales = (normal(rng, *shape) for shape in [(6, 4), (3, 4), (4, 4), (3, 2)])
    index, expected = [4, -1, 0, 5, 5, 2], 2 * f64(skip)
    for token, pick in np.ndindex(3, 2):
        place = index[pick * 3 + token if mode < 2 else token * 2 + pick]
        expected[token] += f64(scales)[token, pick] * (
            f64(rows)[place] * (place >= 0) + f64(bias)[PICKS[token][pick]]
        )
    arguments = (rows.reshape(2, 3, 4) if mode % 2 else rows, skip, skip, bias, scales, npu(index, int32))
    found = call(
        "npu_moe_finalize_routing", *arguments, expert_for_source_row=npu(PICKS, int32), drop_pad_mode=mode
    )
    assert_close(found, expected, float32)


def test_permute_and_back():
    rows, places = call("npu_moe_token_permute", npu(X), npu(PICKS), 5)
    assert lists([rows[:, 0], places]) == [[1, 2, 3, 3, 1], [4, 0, 1, 5, 3, 2]]
    assert call("npu_moe_token_unpermute", rows, places)[:, 0].tolist() == [1, 1, 2, 0, 3, 3]


def test_a_layer_takes_no_tokens():
    x = torch.zeros(0, 8, device="npu")
    weights, experts, slots = torch_npu.npu_moe_gating_top_k_softmax(x, k=2)
    assert torch_npu.npu_moe_gating_top_k(x, 2, group_count=2)[1].shape == (0, 2)
    assert torch_npu.npu_moe_init_routing(x, slots, experts, 0)[0].shape == (0, 8)
    assert torch_npu.npu_moe_token_unpermute(*torch_npu.npu_moe_token_permute(x, experts), weights).shape == (
        0,
        8,
    )
    options = {"expert_num": 8, "expert_tokens_num_flag": True}
    rows, places, ends, _ = torch_npu.npu_moe_init_routing_v2(x, experts, **options)
    (rows,) = torch_npu.npu_grouped_matmul(
        [rows], [x.new_ones(8, 8, 4)], group_list=ends, group_type=0, split_item=2
    )
    assert torch_npu.npu_moe_finalize_routing(rows, None, None, None, weights, places, None).shape == (0, 4)
