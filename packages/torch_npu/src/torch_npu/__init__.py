"""Ascend's `torch_npu` ops for quantised models, on an "npu" device that is emulated in host memory."""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING

from torch_npu import _C, npu, utils
from torch_npu._device.backend import register_backend as _register_backend
from torch_npu._ops.activation_quant import npu_dequant_swiglu_quant, npu_kronecker_quant
from torch_npu._ops.activations import npu_clipped_swiglu, npu_fast_gelu, npu_swiglu
from torch_npu._ops.attention.fusion import npu_fusion_attention
from torch_npu._ops.attention.inference import npu_fused_infer_attention_score
from torch_npu._ops.attention.paged import _npu_paged_attention
from torch_npu._ops.cache_writes import (
    npu_quant_scatter,
    npu_quant_scatter_,
    npu_scatter_nd_update,
    npu_scatter_nd_update_,
    npu_scatter_pa_kv_cache,
    scatter_update,
    scatter_update_,
)
from torch_npu._ops.combine import npu_moe_finalize_routing, npu_moe_token_unpermute
from torch_npu._ops.dispatch import (
    npu_moe_compute_expert_tokens,
    npu_moe_init_routing,
    npu_moe_init_routing_v2,
    npu_moe_token_permute,
)
from torch_npu._ops.dynamic_quant import npu_dynamic_quant, npu_dynamic_quant_asymmetric
from torch_npu._ops.gating import npu_moe_gating_top_k, npu_moe_gating_top_k_softmax
from torch_npu._ops.group_quant import npu_group_quant
from torch_npu._ops.grouped_matmul import npu_grouped_matmul
from torch_npu._ops.grouped_swiglu import npu_grouped_matmul_swiglu_quant, npu_grouped_matmul_swiglu_quant_v2
from torch_npu._ops.layout import Format, get_npu_format, npu_convert_weight_to_int4pack, npu_format_cast
from torch_npu._ops.norms import (
    npu_add_rms_norm,
    npu_add_rms_norm_dynamic_quant,
    npu_add_rms_norm_quant,
    npu_rms_norm,
)
from torch_npu._ops.quant_matmul import npu_quant_matmul
from torch_npu._ops.quant_param import npu_trans_quant_param
from torch_npu._ops.quantize import npu_anti_quant, npu_quantize
from torch_npu._ops.rotary import npu_apply_rotary_pos_emb, npu_mrope, npu_rotary_mul
from torch_npu._ops.weight_quant_matmul import npu_weight_quant_batchmatmul

__all__ = [
    "Format",
    "_npu_paged_attention",
    "fast_gelu",
    "float4_e1m2fn_x2",
    "float4_e2m1fn_x2",
    "float8_e8m0fnu",
    "get_npu_format",
    "hifloat8",
    "int4",
    "npu",
    "npu_add_rms_norm",
    "npu_add_rms_norm_dynamic_quant",
    "npu_add_rms_norm_quant",
    "npu_anti_quant",
    "npu_apply_rotary_pos_emb",
    "npu_clipped_swiglu",
    "npu_convert_weight_to_int4pack",
    "npu_dequant_swiglu_quant",
    "npu_dynamic_quant",
    "npu_dynamic_quant_asymmetric",
    "npu_fast_gelu",
    "npu_format_cast",
    "npu_fused_infer_attention_score",
    "npu_fusion_attention",
    "npu_group_quant",
    "npu_grouped_matmul",
    "npu_grouped_matmul_swiglu_quant",
    "npu_grouped_matmul_swiglu_quant_v2",
    "npu_kronecker_quant",
    "npu_moe_compute_expert_tokens",
    "npu_moe_finalize_routing",
    "npu_moe_gating_top_k",
    "npu_moe_gating_top_k_softmax",
    "npu_moe_init_routing",
    "npu_moe_init_routing_v2",
    "npu_moe_token_permute",
    "npu_moe_token_unpermute",
    "npu_mrope",
    "npu_quant_matmul",
    "npu_quant_scatter",
    "npu_quant_scatter_",
    "npu_quantize",
    "npu_rms_norm",
    "npu_rotary_mul",
    "npu_scatter_nd_update",
    "npu_scatter_nd_update_",
    "npu_scatter_pa_kv_cache",
    "npu_swiglu",
    "npu_trans_quant_param",
    "npu_weight_quant_batchmatmul",
    "scatter_update",
    "scatter_update_",
    "utils",
]

fast_gelu = npu_fast_gelu

# The vendor's type codes, which libraries read while they are imported. The ops refuse them.
int4 = 285
hifloat8 = 290
float8_e8m0fnu = 293
float4_e2m1fn_x2 = 296
float4_e1m2fn_x2 = 297

_register_backend(npu)

# Hidden from type checkers, which would otherwise accept any name.
if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name == "testing":
            # Loaded on first use, since it alone needs NumPy.
            return _import_module("torch_npu.testing")
        # An AttributeError rather than a stub, so that `hasattr` tells libraries the truth.
        raise AttributeError(
            f"torch_npu.{name} is not emulated by abele-npu; `torch_npu.__all__` lists what is"
        )
