"""The first half of a quantised expert's MLP in one op: product, SwiGLU and quantisation."""

import math

import torch
from torch import Tensor

from torch_npu._ops.activations import split_pairs, swiglu
from torch_npu._ops.checks import (
    FLOATS,
    ConstraintError,
    check_absent,
    check_choice,
    check_dtype,
    check_kind,
    check_rank,
    check_shape,
    check_tensor,
    has_values,
)
from torch_npu._ops.expert_product import check_scale_shape
from torch_npu._ops.groups import group_counts, group_runs
from torch_npu._ops.layout import Format, LayoutTag, layout_tag
from torch_npu._ops.packing import PER_WORD, matrix_size, unpack_matrix
from torch_npu._ops.products import exact_product, int4_product, shifted_int4_product
from torch_npu._ops.quant_param import whole_scale
from torch_npu._ops.registry import npu_op
from torch_npu._ops.rounding import INT8
from torch_npu._ops.schema import DTYPES_BY_CODE

_TILE_HEIGHT = 16
_TILE_WIDTHS = {torch.int8: 32, torch.int32: 64 // PER_WORD}


@npu_op(left_out=("bias", "quant_mode", "x_dtype", "weight_dtype", "weight_scale_dtype", "x_scale_dtype"))
def npu_grouped_matmul_swiglu_quant_v2(
    x: Tensor,
    weight: list[Tensor],
    weight_scale: list[Tensor],
    x_scale: Tensor,
    group_list: Tensor,
    *,
    smooth_scale: Tensor | None = None,
    weight_assist_matrix: list[Tensor] | None = None,
    bias: Tensor | None = None,
    dequant_mode: int | None = 0,
    dequant_dtype: int | None = 0,
    quant_mode: int | None = 0,
    quant_dtype: int | None = 1,
    group_list_type: int | None = 0,
    tuning_config: list[int] | None = None,
    x_dtype: torch.dtype | None = None,
    weight_dtype: torch.dtype | None = None,
    weight_scale_dtype: torch.dtype | None = None,
    x_scale_dtype: torch.dtype | None = None,
) -> tuple[Tensor, Tensor]:
    """Int8 codes (M, N/2) and row scales of the SwiGLU of each expert's scaled product.

    `weight` holds one (E, K, N) tensor, or its tiles. `dequant_mode=1` takes a scale for each group.
    """
    for name, code, dtype in (
        ("dequant_dtype", dequant_dtype, torch.float32),
        ("quant_dtype", quant_dtype, torch.int8),
    ):
        if code and DTYPES_BY_CODE.get(code) != dtype:
            raise ConstraintError(name, f"be 0 or {dtype}", DTYPES_BY_CODE.get(code, code))
    check_choice("group_list_type", group_list_type or 0, [0, 1], "(type 2 is not emulated)")
    weights, scale = _only("weight", weight), _only("weight_scale", weight_scale)
    assist = None if weight_assist_matrix is None else _only("weight_assist_matrix", weight_assist_matrix)
    is_mixed = (x.dtype, weights.dtype) == (torch.int8, torch.int32)
    check_choice("dequant_mode", dequant_mode or 0, [0, 1] if is_mixed else [0], "for these operand types")
    rank = 3 if dequant_mode else 2
    if scale.ndim != rank:
        expected = f"have rank {rank} when `dequant_mode` is {dequant_mode}"
        raise ConstraintError("weight_scale", expected, f"shape {tuple(scale.shape)}")
    return _gated_product(
        x,
        weights,
        scale,
        x_scale,
        group_list,
        not group_list_type,
        smooth_scale,
        "weight_assist_matrix",
        assist,
    )


@npu_op(left_out=["offset"])
def npu_grouped_matmul_swiglu_quant(
    x: Tensor,
    weight: Tensor,
    group_list: Tensor,
    weight_scale: Tensor,
    x_scale: Tensor,
    *,
    bias: Tensor | None = None,
    offset: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """The older form of `npu_grouped_matmul_swiglu_quant_v2`, for int8 `x`. `bias` is the int4 assist."""
    check_dtype("x", x, [torch.int8])
    codes, scale = _gated_product(x, weight, weight_scale, x_scale, group_list, True, None, "bias", bias)
    return codes, scale, scale.new_zeros(())


def _gated_product(
    x: Tensor,
    weight: Tensor,
    weight_scale: Tensor,
    x_scale: Tensor,
    group_list: Tensor,
    are_ends: bool,
    smooth_scale: Tensor | None,
    assist_name: str,
    assist: Tensor | None,
) -> tuple[Tensor, Tensor]:
    check_kind("x", x, [torch.int8, torch.int32], 2, 2)
    check_dtype("weight", weight, [x.dtype, torch.int32], f"for {x.dtype} `x`")
    is_int4, is_mixed = x.dtype == torch.int32, x.dtype != weight.dtype
    x = unpack_matrix(x)
    height, depth = x.shape
    weight, width = _in_row_order(weight, depth)
    experts = weight.shape[0]
    if width == 0 or width % 2:
        raise ConstraintError("weight", "have an even number of columns", width)
    scale_dtypes = [torch.int64] if is_mixed else [torch.float32, torch.int64] if is_int4 else FLOATS
    check_dtype("weight_scale", weight_scale, scale_dtypes, "for these operand types")
    check_scale_shape("weight_scale", weight_scale, (experts,), depth, width, per_group=is_mixed)
    check_tensor("x_scale", x_scale, [torch.float32], (height,))
    if not is_mixed:
        check_absent(assist_name, assist, "unless `x` is int8 and `weight` int4")
    if not is_int4:
        check_absent("smooth_scale", smooth_scale, "unless `x` is int4")
    check_tensor(assist_name, assist, [torch.float32], (experts, width))
    check_tensor("smooth_scale", smooth_scale, [torch.float32], (experts, width // 2), (experts,))
    check_shape("group_list", group_list, [(experts,)], "with one entry for each expert")

    codes, scale = x.new_zeros((height, width // 2)), x_scale.new_zeros(height)
    for expert, rows in group_runs(group_counts("group_list", group_list, height, are_ends=are_ends)):
        matrix = unpack_matrix(weight[expert] if weight.ndim == 3 else weight[expert].reshape(depth, -1))
        factors = whole_scale(weight_scale[expert])
        if is_mixed:
            values = shifted_int4_product(
                x[rows], matrix, factors, None if assist is None else assist[expert]
            )
        elif is_int4:
            values = int4_product(x[rows], matrix, factors)
        else:
            values = exact_product(x[rows], matrix).float().mul_(factors)
        gated = swiglu(*split_pairs("weight", values.mul_(x_scale[rows, None])))
        if smooth_scale is not None:
            gated.mul_(smooth_scale[expert])
        codes[rows], scale[rows] = INT8.round_dynamically("weight", gated)
    return codes, scale


def _in_row_order(weight: Tensor, depth: int) -> tuple[Tensor, int]:
    """A view in which each expert reshapes to its matrix, and the width of that matrix."""
    if weight.ndim != 5:
        check_rank("weight", weight, 3, 3)
        rows, width = matrix_size(weight)
        if rows != depth:
            raise ConstraintError("weight", f"have {depth} rows, one for each column of `x`", rows)
        return weight, width
    size = math.prod(weight.shape[1:])
    if depth == 0 or size % depth:
        raise ConstraintError("weight", f"hold matrices of {depth} rows", f"shape {tuple(weight.shape)}")
    width = size // depth * (PER_WORD if weight.dtype == torch.int32 else 1)
    # Hardware would have tiled such a storage itself, and the caller only views it. Here it is plain.
    if not has_values(weight) or layout_tag(weight) == LayoutTag(Format.FRACTAL_NZ, 3):
        return weight, width
    tiles = (depth // _TILE_HEIGHT, _TILE_HEIGHT, _TILE_WIDTHS[weight.dtype])
    if depth % _TILE_HEIGHT or weight.shape[2:] != tiles:
        expected = f"be tiled as (E, N/c, {depth}/16, 16, {tiles[-1]})"
        raise ConstraintError("weight", expected, f"shape {tuple(weight.shape)}")
    return weight.permute(0, 2, 3, 1, 4), width


def _only(name: str, tensors: list[Tensor]) -> Tensor:
    if len(tensors) != 1:
        raise ConstraintError(name, "be a list of one tensor", f"a list of {len(tensors)}")
    return tensors[0]
