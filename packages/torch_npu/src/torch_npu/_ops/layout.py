"""Ops that change how a tensor is stored."""

import torch
from torch import Tensor

from torch_npu._ops.checks import ConstraintError, check_dtype, check_not_empty, check_rank
from torch_npu._ops.packing import check_packable, pack_int4
from torch_npu._ops.registry import npu_op


@npu_op()
def npu_convert_weight_to_int4pack(weight: Tensor, inner_k_tiles: int = 0) -> Tensor:
    """Pack int32 values from -8 to 7, eight to a word along the last axis. `inner_k_tiles` is ignored."""
    check_dtype("weight", weight, [torch.int32])
    check_rank("weight", weight, 2, 3)
    check_not_empty("weight", weight)
    if not weight.is_contiguous():
        raise ConstraintError("weight", "be contiguous", f"strides {weight.stride()}")
    check_packable("weight", weight)
    return pack_int4(weight)


@npu_op()
def npu_format_cast(tensor: Tensor, format: int) -> Tensor:
    """Copy `tensor`. The chip would change its physical layout, which no value depends on."""
    if format < 0:
        raise ConstraintError("format", "be the number of a layout, such as 2 or 29", format)
    return tensor.clone()
