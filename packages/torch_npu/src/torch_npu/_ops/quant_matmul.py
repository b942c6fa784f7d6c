"""Integer activations times integer weights."""

from typing import NamedTuple

import torch
from torch import Tensor

from torch_npu._ops.checks import (
    FLOATS,
    HALF_FLOATS,
    ConstraintError,
    check_absent,
    check_choice,
    check_dtype,
    check_rank,
    check_shape,
    check_tensor,
)
from torch_npu._ops.operands import matmul_operands
from torch_npu._ops.products import exact_product, shifted_int4_product
from torch_npu._ops.quant_param import effective_offset, effective_scale, whole_scale
from torch_npu._ops.registry import npu_op
from torch_npu._ops.rounding import INT8


class _Mode(NamedTuple):
    scale_dtypes: tuple[torch.dtype, ...]
    bias_dtypes: tuple[torch.dtype, ...]

    @property
    def encodes_scale(self) -> bool:
        return torch.int64 in self.scale_dtypes


_ENCODED = _Mode((torch.float32, torch.int64), (torch.int32,))
_BFLOAT16 = _Mode((torch.float32, torch.bfloat16), (torch.int32, torch.bfloat16, torch.float32))
# By the output's dtype, and whether there is a `pertoken_scale`.
_MODES = {
    (torch.int8, False): _ENCODED,
    (torch.float16, False): _ENCODED,
    (torch.float16, True): _Mode((torch.float32,), (torch.int32, *FLOATS)),
    (torch.bfloat16, False): _BFLOAT16,
    (torch.bfloat16, True): _BFLOAT16,
    (torch.int32, False): _Mode((torch.float32, torch.bfloat16), (torch.int32,)),
}


@npu_op(left_out=("x1_dtype", "x2_dtype", "pertoken_scale_dtype", "scale_dtype", "y_scale"))
def npu_quant_matmul(
    x1: Tensor,
    x2: Tensor,
    scale: Tensor,
    *,
    offset: Tensor | None = None,
    pertoken_scale: Tensor | None = None,
    bias: Tensor | None = None,
    output_dtype: torch.dtype | None = None,
    x1_dtype: torch.dtype | None = None,
    x2_dtype: torch.dtype | None = None,
    pertoken_scale_dtype: torch.dtype | None = None,
    scale_dtype: torch.dtype | None = None,
    group_sizes: list[int] | None = None,
    y_scale: Tensor | None = None,
) -> Tensor:
    """`(x1 @ x2) * scale * pertoken_scale + offset`, as int8 (the default), float16 or bfloat16.

    `x1` (..., M, K) and `x2` (..., K, N) are both int8 or both packed int4. `scale` and `offset` run
    along N, and `pertoken_scale` along M. An int32 `bias` is added before scaling and a float one
    after. With `output_dtype=torch.int32` the result is not scaled.

    With int8 `x1`, int4 `x2` and `group_sizes=[0, 0, G]`, it is `((x1 - 8) @ W + offset) * pertoken_scale`,
    where `W` is `x2` times one int64 row of `scale` for every G rows. Pass `8 * W.sum(0)` as `offset`.
    """
    if group_sizes is not None and (x1.dtype, x2.dtype) == (torch.int8, torch.int32):
        check_choice("output_dtype", output_dtype, HALF_FLOATS, "for int8 by int4")
        check_absent("bias", bias, "for int8 by int4")
        return _int8_by_int4(x1, x2, scale, offset, pertoken_scale, group_sizes).to(output_dtype)
    check_absent(
        "group_sizes", group_sizes, "unless `x1` is int8 and `x2` int4 (other uses are not emulated)"
    )
    check_dtype("x1", x1, [torch.int8, torch.int32])
    check_dtype("x2", x2, [x1.dtype], "like `x1`, without `group_sizes`")
    left, right = matmul_operands(most_axes=6, x1=x1, x2=x2)
    output_dtype = output_dtype or torch.int8
    mode = _check_dtypes(output_dtype, scale, offset, pertoken_scale, bias)
    _check_shapes(left, right, scale, offset, pertoken_scale, bias)

    product = exact_product(left, right)
    if bias is not None and bias.dtype == torch.int32:
        product.add_(bias)
    if output_dtype == torch.int32:
        return product
    values = product.float().mul_(effective_scale(scale) if mode.encodes_scale else scale.float())
    if output_dtype == torch.int8:
        return INT8.round("x1", values.add_(effective_offset(scale, offset)))
    if pertoken_scale is not None:
        values.mul_(pertoken_scale[:, None])
    if bias is not None and bias.is_floating_point():
        values.add_(bias.float())
    return values.to(output_dtype)


def _int8_by_int4(
    x1: Tensor,
    x2: Tensor,
    scale: Tensor,
    offset: Tensor | None,
    pertoken_scale: Tensor | None,
    group_sizes: list[int],
) -> Tensor:
    for name, operand in (("x1", x1), ("x2", x2)):
        check_rank(name, operand, 2, 2)
    left, right = matmul_operands(x1=x1, x2=x2)
    depth, width = right.shape
    if len(group_sizes) != 3 or group_sizes[:2] != [0, 0] or group_sizes[2] < 1 or depth % group_sizes[2]:
        raise ConstraintError("group_sizes", f"be [0, 0, G], where G divides {depth}", group_sizes)
    check_tensor("scale", scale, [torch.int64], (depth // group_sizes[2], width))
    check_tensor("offset", offset, [torch.float32], (width,))
    check_tensor("pertoken_scale", pertoken_scale, [torch.float32], (left.shape[0], 1))
    values = shifted_int4_product(left, right, whole_scale(scale), offset)
    return values if pertoken_scale is None else values.mul_(pertoken_scale)


def _check_dtypes(
    output_dtype: torch.dtype,
    scale: Tensor,
    offset: Tensor | None,
    pertoken_scale: Tensor | None,
    bias: Tensor | None,
) -> _Mode:
    check_choice("output_dtype", output_dtype, [dtype for dtype, _ in _MODES])
    when = f"for {output_dtype} output"
    if (output_dtype, True) not in _MODES:
        check_absent("pertoken_scale", pertoken_scale, when)
    if output_dtype != torch.int8:
        check_absent("offset", offset, when)
    mode = _MODES[output_dtype, pertoken_scale is not None]
    when += f" {'without' if pertoken_scale is None else 'with'} `pertoken_scale`"
    check_dtype("scale", scale, mode.scale_dtypes, when)
    check_dtype("bias", bias, mode.bias_dtypes, when)
    check_dtype("offset", offset, [torch.float32])
    check_dtype("pertoken_scale", pertoken_scale, [torch.float32])
    return mode


def _check_shapes(
    left: Tensor,
    right: Tensor,
    scale: Tensor,
    offset: Tensor | None,
    pertoken_scale: Tensor | None,
    bias: Tensor | None,
) -> None:
    try:
        batch = torch.broadcast_shapes(left.shape[:-2], right.shape[:-2])
    except RuntimeError:
        expected = f"have batch axes that broadcast with those of `x1`, {tuple(left.shape[:-2])}"
        raise ConstraintError("x2", expected, tuple(right.shape[:-2])) from None
    height, width = left.shape[-2], right.shape[-1]
    check_shape("scale", scale, [(1,), (width,)])
    check_shape("offset", offset, [(1,), (width,)])
    check_shape("pertoken_scale", pertoken_scale, [(height,)])
    check_shape("bias", bias, [(width,), (*batch, 1, width)] if len(batch) == 1 else [(width,)])
