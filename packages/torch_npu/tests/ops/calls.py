"""One valid call of each inference op, for the rules that they all share."""

import torch
from torch import bfloat16, float16, float32, int8, int32, int64

from helpers import npu

_GENERATOR = torch.Generator().manual_seed(0)


def floats(*shape, dtype=float32):
    return torch.randn(shape, generator=_GENERATOR).to("npu", dtype)


def halves(*shape):
    return floats(*shape, dtype=float16)


def codes(*shape, dtype=int8):
    return torch.randint(-128, 128, shape, generator=_GENERATOR).to("npu", dtype)


_RESIDUAL = {"x1": halves(3, 8), "x2": halves(3, 8), "gamma": halves(8)}
_PICKS = npu([[1, 0], [2, 1], [0, 2]], int32)
_SLOTS = npu([[0, 3], [1, 4], [2, 5]], int32)
_GATED = {"x": codes(5, 16), "x_scale": floats(5), "group_list": npu([1, 4])}
_RUNS = {"self": codes(2, 5, 4), "indices": npu([1, 3]), "updates": codes(2, 2, 4), "axis": 1}
_QUANTISED_RUNS = _RUNS | {"updates": halves(2, 2, 4), "quant_scales": floats(4)}
_SLICES = {"self": floats(3, 4), "indices": npu([[2], [0]]), "updates": floats(2, 4)}
_TABLE = npu([[2, 0], [1, -1]], int32)

CALLS = {
    "npu_rms_norm": {"self": floats(3, 8), "gamma": floats(8)},
    "npu_add_rms_norm": _RESIDUAL,
    "npu_add_rms_norm_quant": _RESIDUAL | {"scales1": floats(8), "zero_points1": codes(8, dtype=int32)},
    "npu_add_rms_norm_dynamic_quant": _RESIDUAL | {"smooth_scale1": halves(8)},
    "npu_swiglu": {"self": floats(3, 8)},
    "npu_clipped_swiglu": {"x": floats(3, 8), "group_index": npu([1, 1])},
    "npu_fast_gelu": {"self": floats(8, 3).T},
    "npu_dequant_swiglu_quant": {
        "x": codes(3, 8, dtype=int32),
        "weight_scale": floats(2, 8),
        "group_index": npu([1, 1]),
        "quant_mode": 1,
    },
    "npu_kronecker_quant": {"x": halves(3, 2, 8), "kronecker_p1": halves(2, 2), "kronecker_p2": halves(8, 8)},
    "npu_rotary_mul": {"self": floats(3, 2, 4), "r1": floats(3, 1, 4), "r2": floats(3, 1, 4)},
    "npu_apply_rotary_pos_emb": {
        "query": halves(3, 2, 4),
        "key": halves(3, 1, 4),
        "cos": halves(3, 1, 4),
        "sin": halves(3, 1, 4),
        "layout": "TND",
    },
    "npu_mrope": {
        "positions": _PICKS,
        "query": halves(2, 16),
        "key": halves(2, 8),
        "cos_sin_cache": halves(5, 6),
        "head_size": 8,
        "mrope_section": [1, 1, 1],
    },
    "npu_grouped_matmul": {
        "x": [codes(5, 16)],
        "weight": [codes(2, 16, 8)],
        "scale": [floats(2, 8, dtype=bfloat16)],
        "per_token_scale": [floats(5)],
        "group_list": npu([1, 4]),
        "split_item": 2,
        "group_type": 0,
        "output_dtype": bfloat16,
    },
    "npu_grouped_matmul_swiglu_quant_v2": _GATED
    | {"weight": [codes(2, 16, 8)], "weight_scale": [floats(2, 8)]},
    "npu_grouped_matmul_swiglu_quant": _GATED
    | {"weight": codes(2, 1, 1, 16, 32), "weight_scale": floats(2, 32)},
    "npu_moe_gating_top_k_softmax": {"x": floats(3, 4), "finished": npu([False, True, False]), "k": 2},
    "npu_moe_gating_top_k": {"x": floats(3, 8), "k": 2, "bias": floats(8), "group_count": 2},
    "npu_moe_init_routing": {"x": floats(3, 4), "row_idx": _SLOTS, "expert_idx": _PICKS, "active_num": 2},
    "npu_moe_compute_expert_tokens": {"sorted_expert_for_source_row": npu([0, 0, 2], int32), "num_expert": 3},
    "npu_moe_init_routing_v2": {
        "x": floats(3, 4),
        "expert_idx": _PICKS,
        "expert_num": 3,
        "expert_tokens_num_flag": True,
        "quant_mode": 1,
    },
    "npu_moe_finalize_routing": {
        "expanded_permuted_rows": floats(6, 4),
        "skip1": floats(3, 4),
        "skip2": None,
        "bias": floats(3, 4),
        "scales": floats(3, 2),
        "expanded_src_to_dst_row": _SLOTS.flatten(),
        "export_for_source_row": _PICKS,
    },
    "npu_moe_token_permute": {"tokens": floats(3, 4), "indices": _PICKS, "num_out_tokens": 5},
    "npu_moe_token_unpermute": {
        "permuted_tokens": floats(5, 4),
        "sorted_indices": _SLOTS.flatten(),
        "probs": floats(3, 2),
    },
    "npu_fusion_attention": {
        "query": floats(5, 2, 4),
        "key": floats(6, 1, 4),
        "value": floats(6, 1, 4),
        "head_num": 2,
        "input_layout": "TND",
        "actual_seq_qlen": [2, 5],
        "actual_seq_kvlen": [3, 6],
    },
    "npu_fused_infer_attention_score": {
        "query": halves(2, 3, 8),
        "key": halves(3, 2, 4),
        "value": halves(3, 2, 4),
        "block_table": _TABLE,
        "actual_seq_lengths_kv": [3, 2],
        "num_heads": 2,
        "num_key_value_heads": 1,
        "block_size": 2,
        "softmax_lse_flag": True,
    },
    "_npu_paged_attention": {
        "query": halves(2, 2, 4),
        "key_cache": halves(3, 2, 1, 4),
        "value_cache": halves(3, 2, 1, 4),
        "num_kv_heads": 1,
        "num_heads": 2,
        "scale_value": 0.5,
        "block_table": _TABLE,
        "context_lens": torch.tensor([3, 2], dtype=int32),
        "out": halves(2, 2, 4),
    },
    "npu_scatter_pa_kv_cache": {
        "key": halves(3, 1, 4),
        "value": halves(3, 1, 4),
        "key_cache": halves(3, 2, 5, 2),
        "value_cache": halves(3, 2, 5, 2),
        "slot_mapping": npu([7, -1, 2], int64),
    },
    "scatter_update": _RUNS,
    "scatter_update_": _RUNS,
    "npu_quant_scatter": _QUANTISED_RUNS,
    "npu_quant_scatter_": _QUANTISED_RUNS,
    "npu_scatter_nd_update": _SLICES,
    "npu_scatter_nd_update_": _SLICES,
}
GRADIENTS = {
    "npu_rms_norm": ["self", "gamma"],
    "npu_swiglu": ["self"],
    "npu_fast_gelu": ["self"],
    "npu_rotary_mul": ["self", "r1", "r2"],
    "npu_moe_gating_top_k": ["x"],
    "npu_moe_token_permute": ["tokens"],
    "npu_moe_token_unpermute": ["permuted_tokens", "probs"],
    "npu_fusion_attention": ["query", "key", "value"],
}
