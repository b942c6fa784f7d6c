"""Quantisation with one scale vector for each run of rows."""

import torch
from torch import Tensor

from torch_npu._ops.checks import FLOATS, ConstraintError, check_choice, check_dtype, check_rank, check_shape
from torch_npu._ops.registry import npu_op
from torch_npu._ops.rounding import INT4, INT8
from torch_npu._ops.rows import check_group_index, scaled_blocks

_CODE_TYPES = {None: INT8, torch.int8: INT8, torch.qint8: INT8, torch.quint4x2: INT4}


@npu_op()
def npu_group_quant(
    x: Tensor,
    scale: Tensor,
    group_index: Tensor,
    *,
    offset: Tensor | None = None,
    dst_dtype: torch.dtype | None = None,
) -> Tensor:
    """Round `x * scale[e] + offset`, where `e` is the group of each row.

    `x` is (S, H), `scale` is (E, H), and `group_index` (E,) holds the row at which each group ends.
    The result is int8 (S, H), or int32 (S, H/8) holding int4 if `dst_dtype` is `torch.quint4x2`.
    """
    for name, matrix in (("x", x), ("scale", scale)):
        check_dtype(name, matrix, FLOATS)
        check_rank(name, matrix, 2, 2)
    if len(scale) == 0:
        raise ConstraintError("scale", "have at least one row", f"shape {tuple(scale.shape)}")
    check_shape("scale", scale, [(len(scale), x.shape[1])], "to match the width of `x`")
    check_dtype("group_index", group_index, [torch.int32, torch.int64])
    check_shape("group_index", group_index, [(len(scale),)], "with one entry for each row of `scale`")
    check_group_index(group_index, x.shape[0])
    check_dtype("offset", offset, [scale.dtype], "like `scale`")
    if offset is not None and offset.numel() != 1:
        raise ConstraintError("offset", "have one element", f"shape {tuple(offset.shape)}")
    check_choice("dst_dtype", dst_dtype, _CODE_TYPES)

    code_type = _CODE_TYPES[dst_dtype]
    codes = code_type.allocate("x", x)
    shift = None if offset is None else offset.float().reshape(())
    for rows, values in scaled_blocks(x, scale, group_index):
        code_type.round_into(values if shift is None else values.add_(shift), codes[rows])
    return codes
