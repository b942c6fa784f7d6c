"""Quantisation with given scales along one axis, and its reverse."""

import torch
from torch import Tensor

from torch_npu._ops.checks import (
    FLOATS,
    HALF_FLOATS,
    ConstraintError,
    check_choice,
    check_dtype,
    check_matches,
    check_rank,
    check_shape,
)
from torch_npu._ops.packing import unpack_int4
from torch_npu._ops.registry import npu_op
from torch_npu._ops.rounding import INT4, INT8, INT32, UINT8

_DIVIDING_CODE_TYPES = {
    torch.qint8: INT8,
    torch.int8: INT8,
    torch.quint8: UINT8,
    torch.uint8: UINT8,
    torch.qint32: INT32,
    torch.int32: INT32,
}
_MULTIPLYING_CODE_TYPES = {torch.qint8: INT8, torch.int8: INT8, torch.quint4x2: INT4, torch.int32: INT4}


@npu_op(keywords={"input": "self"})
def npu_quantize(
    input: Tensor,
    scales: Tensor,
    zero_points: Tensor | None,
    dtype: torch.dtype,
    axis: int = 1,
    div_mode: bool = True,
) -> Tensor:
    """Round `input / scales + zero_points`, or `input * scales + zero_points` without `div_mode`.

    The scales run along `axis`. Without `div_mode`, every `axis` above -2 means the last one, and
    both `torch.quint4x2` and `torch.int32` give packed int4.
    """
    check_dtype("input", input, FLOATS)
    check_rank("input", input, 1)
    code_types = _DIVIDING_CODE_TYPES if div_mode else _MULTIPLYING_CODE_TYPES
    check_choice("dtype", dtype, code_types, f"when div_mode is {div_mode}")
    check_scales = _check_divisors if div_mode else _check_multipliers
    axis = check_scales(input, scales, zero_points, axis)
    check_shape("zero_points", zero_points, [scales.shape], "like `scales`")
    codes = code_types[dtype].allocate("input", input)

    along_axis = _only_along(axis, scales.numel(), input.ndim)
    values = input.to(torch.float32, copy=True)
    (values.div_ if div_mode else values.mul_)(scales.float().reshape(along_axis))
    if zero_points is not None:
        values.add_(zero_points.float().reshape(along_axis))
    return code_types[dtype].round_into(values, codes)


def _check_divisors(input: Tensor, scales: Tensor, zero_points: Tensor | None, axis: int) -> int:
    """Check the arguments for `div_mode=True`, and return the axis of the scales."""
    check_dtype("scales", scales, [torch.float32, torch.bfloat16])
    check_dtype("zero_points", zero_points, [torch.int8, torch.uint8, torch.int32, torch.bfloat16])
    if not -input.ndim <= axis < input.ndim:
        raise ConstraintError("axis", f"be from {-input.ndim} to {input.ndim - 1}", axis)
    check_shape("scales", scales, [(input.shape[axis],), (1,)], f"to run along axis {axis}")
    return axis


def _check_multipliers(input: Tensor, scales: Tensor, zero_points: Tensor | None, axis: int) -> int:
    """Check the arguments for `div_mode=False`, and return the axis of the scales."""
    for name, tensor in (("scales", scales), ("zero_points", zero_points)):
        check_dtype(name, tensor, [input.dtype], "like `input` when div_mode is False")
    lowest = -min(2, input.ndim)
    if axis < lowest:
        raise ConstraintError("axis", f"be {lowest} or more when div_mode is False", axis)
    axis = min(axis, -1)
    length = input.shape[axis]
    shapes = [(length,), (1,), _only_along(axis, length, input.ndim), [1] * input.ndim]
    check_shape("scales", scales, shapes, f"to run along axis {axis}")
    return axis


def _only_along(axis: int, length: int, rank: int) -> list[int]:
    return [length if other == axis % rank else 1 for other in range(rank)]


@npu_op()
def npu_anti_quant(
    x: Tensor,
    scale: Tensor,
    *,
    offset: Tensor | None = None,
    dst_dtype: torch.dtype | None = None,
    src_dtype: torch.dtype | None = None,
) -> Tensor:
    """`(x + offset) * scale` along the last axis, as float16 (the default) or bfloat16.

    `x` is int8, or int32 holding packed int4.
    """
    check_dtype("x", x, [torch.int8, torch.int32])
    packed = x.dtype == torch.int32
    check_rank("x", x, 1 if packed else 0, 8)
    check_choice(
        "src_dtype", src_dtype, [None, torch.quint4x2 if packed else torch.int8], f"for {x.dtype} `x`"
    )
    check_choice("dst_dtype", dst_dtype, [None, *HALF_FLOATS])
    codes = unpack_int4(x) if packed else x
    check_dtype("scale", scale, [torch.float32, torch.bfloat16])
    check_shape("scale", scale, [codes.shape[-1:] or (1,), (1,)], "to run along the last axis")
    check_matches("offset", offset, "scale", scale)

    values = torch.atleast_1d(codes).float()
    if offset is not None:
        values.add_(offset.float())
    return values.mul_(scale.float()).to(dst_dtype or torch.float16).reshape(codes.shape)
