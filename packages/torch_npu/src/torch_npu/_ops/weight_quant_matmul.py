"""Float activations times integer weights."""

import torch
from torch import Tensor

from torch_npu._ops.checks import (
    HALF_FLOATS,
    ConstraintError,
    check_absent,
    check_choice,
    check_dtype,
    check_matches,
    check_shape,
)
from torch_npu._ops.operands import matmul_operands
from torch_npu._ops.quant_param import effective_offset, effective_scale
from torch_npu._ops.registry import npu_op
from torch_npu._ops.rounding import INT8

_GROUP_STEP = 32


@npu_op()
def npu_weight_quant_batchmatmul(
    x: Tensor,
    weight: Tensor,
    antiquant_scale: Tensor,
    antiquant_offset: Tensor | None = None,
    quant_scale: Tensor | None = None,
    quant_offset: Tensor | None = None,
    bias: Tensor | None = None,
    antiquant_group_size: int = 0,
    inner_precise: int = 0,
    weight_dtype: torch.dtype | None = None,
) -> Tensor:
    """`x @ ((weight + antiquant_offset) * antiquant_scale) + bias`, in the dtype of `x`.

    `x` is (M, K). `weight` is (K, N) int8, or packed int4. There is one scale in all, one for each
    column, or one for each `antiquant_group_size` rows of a column. With `quant_scale`, the result is
    scaled, shifted by `quant_offset` and rounded to int8.
    """
    check_absent("weight_dtype", weight_dtype, "(other weight types are not emulated)")
    check_choice("inner_precise", inner_precise, [0, 1])
    check_dtype("x", x, HALF_FLOATS)
    check_dtype("weight", weight, [torch.int8, torch.int32])
    x, codes = matmul_operands(x=x, weight=weight)
    if x.ndim > 2 and codes.ndim > 2 and x.shape[:-2] != codes.shape[:-2]:
        expected = f"have no batch axes or those of `x`, {tuple(x.shape[:-2])}"
        raise ConstraintError("weight", expected, tuple(codes.shape[:-2]))
    depth, width = codes.shape[-2:]
    check_dtype("antiquant_scale", antiquant_scale, [x.dtype], "like `x`")
    _check_scale_shape(antiquant_scale, antiquant_group_size, depth, width)
    check_matches("antiquant_offset", antiquant_offset, "antiquant_scale", antiquant_scale)
    check_dtype("bias", bias, [x.dtype if x.dtype == torch.float16 else torch.float32], f"for {x.dtype} `x`")
    check_shape("bias", bias, [(width,), (1, width)])
    _check_output_quantisation(quant_scale, quant_offset, width)

    # The chip forms the weight in the dtype of `x`, so the sum and the product each round.
    values = codes.to(x.dtype)
    if antiquant_offset is not None:
        values.add_(_for_each_row(antiquant_offset, antiquant_group_size, depth))
    values.mul_(_for_each_row(antiquant_scale, antiquant_group_size, depth))
    product = x.float() @ values.float()
    result = (product if bias is None else product.add_(bias.float())).to(x.dtype)
    if quant_scale is None:
        return result
    scaled = result.float().mul_(effective_scale(quant_scale))
    return INT8.round("x", scaled.add_(effective_offset(quant_scale, quant_offset)))


def _for_each_row(parameter: Tensor, group_size: int, depth: int) -> Tensor:
    return parameter.repeat_interleave(group_size, dim=0)[:depth] if group_size else parameter


def _check_scale_shape(scale: Tensor, group_size: int, depth: int, width: int) -> None:
    shapes: list[tuple[int, ...]]
    if group_size == 0:
        shapes = [(1,), (1, 1), (width,), (1, width)]
    elif group_size % _GROUP_STEP == 0 and 0 < group_size < depth:
        shapes = [(-(-depth // group_size), width)]
    else:
        expected = f"be 0, or a positive multiple of {_GROUP_STEP} below the weight's {depth} rows"
        raise ConstraintError("antiquant_group_size", expected, group_size)
    check_shape("antiquant_scale", scale, shapes, f"when antiquant_group_size is {group_size}")


def _check_output_quantisation(scale: Tensor | None, offset: Tensor | None, width: int) -> None:
    if scale is None:
        check_absent("quant_offset", offset, "without `quant_scale`")
    check_dtype("quant_scale", scale, [torch.float32, torch.int64])
    check_dtype("quant_offset", offset, [torch.float32])
    for name, tensor in (("quant_scale", scale), ("quant_offset", offset)):
        check_shape(name, tensor, [(1,), (width,), (1, width)])
