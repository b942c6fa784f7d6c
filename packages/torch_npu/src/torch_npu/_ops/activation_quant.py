"""Transforms of activations that end in quantisation."""

import torch
from torch import Tensor

from torch_npu._ops.activations import clipped_gate, split_pairs, swiglu
from torch_npu._ops.checks import (
    FLOATS,
    HALF_FLOATS,
    ConstraintError,
    check_absent,
    check_choice,
    check_kind,
    check_tensor,
    has_values,
    required,
)
from torch_npu._ops.groups import group_counts
from torch_npu._ops.packing import check_packable
from torch_npu._ops.registry import npu_op
from torch_npu._ops.rounding import INT4, INT8

_NOT_EMULATED = "(other values are not emulated)"


@npu_op()
def npu_dequant_swiglu_quant(
    x: Tensor,
    *,
    weight_scale: Tensor | None = None,
    activation_scale: Tensor | None = None,
    bias: Tensor | None = None,
    quant_scale: Tensor | None = None,
    quant_offset: Tensor | None = None,
    group_index: Tensor | None = None,
    activate_left: bool = False,
    quant_mode: int = 0,
    dst_type: torch.dtype | None = None,
    round_mode: int | None = None,
    activate_dim: int | None = None,
    swiglu_mode: int = 0,
    clamp_limit: float = 7.0,
    glu_alpha: float = 1.702,
    glu_bias: float = 1.0,
) -> tuple[Tensor, Tensor]:
    """Scale an int32 product (T, 2H), gate it, and return int8 (T, H) with each row's scale.

    The **second** half is the gate unless `activate_left`. `quant_mode` 0 divides by `quant_scale`,
    and 1 multiplies by it and then quantises by row. `group_index` holds each expert's count of rows.
    """
    check_kind("x", x, [torch.int32, *HALF_FLOATS], 2, 2)
    check_choice("quant_mode", quant_mode, [0, 1])
    check_choice("swiglu_mode", swiglu_mode, [0, 1, 2])
    check_choice("dst_type", dst_type, [None, torch.int8], _NOT_EMULATED)
    check_choice("round_mode", round_mode, [None, 0], _NOT_EMULATED)
    check_choice("activate_dim", activate_dim, [None, -1], _NOT_EMULATED)
    height, width = split_pairs("x", x)[0].shape
    counts = [height] if group_index is None else group_counts("group_index", group_index, height)
    leading = [(), (1,)] if group_index is None else [tuple(group_index.shape)]
    if x.dtype == torch.int32:
        weight_scale = required("weight_scale", weight_scale, "for int32 `x`")
        check_tensor("weight_scale", weight_scale, [torch.float32], *((*e, 2 * width) for e in leading))
        check_tensor("activation_scale", activation_scale, [torch.float32], (height,), (height, 1))
        check_tensor("bias", bias, [torch.int32], (2 * width,))
        if group_index is not None:
            check_absent("bias", bias, "beside `group_index`")
    else:
        weight_scale = None
        check_absent("activation_scale", activation_scale, f"for {x.dtype} `x`")
        check_absent("bias", bias, f"for {x.dtype} `x`")
    shapes = [(*e, size) for e in leading for size in (width, 1)]
    check_tensor("quant_scale", quant_scale, FLOATS, *shapes)
    check_tensor("quant_offset", None if quant_mode else quant_offset, FLOATS, *shapes)

    codes, scale = x.new_zeros((height, width), dtype=torch.int8), x.new_zeros(height, dtype=torch.float32)
    used = sum(counts)
    if not has_values(x) or not used:
        return codes, scale
    groups = None if group_index is None else torch.repeat_interleave(group_index)

    def by_row(parameter: Tensor) -> Tensor:
        return parameter.float() if groups is None else parameter.float().index_select(0, groups)

    values = x[:used].float()
    if bias is not None:
        values.add_(bias.float())
    if weight_scale is not None:
        values.mul_(by_row(weight_scale))
    if activation_scale is not None:
        values.mul_(activation_scale.reshape(-1, 1)[:used])
    a, b = split_pairs("x", values, interleaved=swiglu_mode == 1)
    if swiglu_mode != 1 and not activate_left:
        a, b = b, a
    gated = clipped_gate(a, b, clamp_limit, glu_alpha, glu_bias) if swiglu_mode else swiglu(a, b)
    if quant_scale is not None:
        (gated.mul_ if quant_mode else gated.div_)(by_row(quant_scale))
    if quant_mode:
        codes[:used], scale[:used] = INT8.round_dynamically("x", gated)
    else:
        INT8.round_into(gated if quant_offset is None else gated.add_(by_row(quant_offset)), codes[:used])
    return codes, scale


@npu_op()
def npu_kronecker_quant(
    x: Tensor,
    kronecker_p1: Tensor,
    kronecker_p2: Tensor,
    clip_ratio: float | None = None,
    dst_dtype: torch.dtype | None = None,
    dst_type_max: float | None = None,
) -> tuple[Tensor, Tensor]:
    """Packed int4 codes of `kronecker_p1 @ x @ kronecker_p2`, and one scale for each token of (T, M, N)."""
    check_kind("x", x, HALF_FLOATS, 3, 3)
    check_packable("x", x)
    _, height, width = x.shape
    if height == 0 or width == 0:
        raise ConstraintError("x", "have tokens that are not empty", f"shape {tuple(x.shape)}")
    check_tensor("kronecker_p1", kronecker_p1, [x.dtype], (height, height))
    check_tensor("kronecker_p2", kronecker_p2, [x.dtype], (width, width))
    check_choice("dst_dtype", dst_dtype, [None, torch.int32])
    check_choice("dst_type_max", dst_type_max, [None, 0], _NOT_EMULATED)
    if clip_ratio is not None and not 0 < clip_ratio <= 1:
        raise ConstraintError("clip_ratio", "be above 0 and at most 1", clip_ratio)

    z = kronecker_p1.float() @ (x.float() @ kronecker_p2.float()).to(x.dtype).float()
    scale = z.abs().amax(dim=(1, 2)) / (INT4.high / (clip_ratio or 1))
    return INT4.round("x", z.div_(scale[:, None, None])), scale
