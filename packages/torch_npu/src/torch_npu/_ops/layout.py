"""Ops that change how a tensor is stored."""

from enum import IntEnum
from typing import NamedTuple

import torch
from torch import Tensor

from torch_npu._device.memory import NAME, as_host
from torch_npu._ops.checks import ConstraintError, check_dtype, check_not_empty, check_rank, has_values
from torch_npu._ops.packing import check_packable, pack_int4
from torch_npu._ops.registry import npu_op

_TAG = "_layout_tag"


class Format(IntEnum):
    """The vendor's numbers for physical layouts."""

    UNDEFINED = -1
    NCHW = 0
    NHWC = 1
    ND = 2
    NC1HWC0 = 3
    FRACTAL_Z = 4
    FRACTAL_NZ = 29
    NDHWC = 27
    NCDHW = 30
    NDC1HWC0 = 32
    FRACTAL_Z_3D = 33


class LayoutTag(NamedTuple):
    """A storage's layout, and the rank of the tensor that was cast to it."""

    format: int
    rank: int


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


@npu_op(keeps_strides=True)
def npu_format_cast(tensor: Tensor, format: int, *, customize_dtype: torch.dtype | None = None) -> Tensor:
    """Copy `tensor`, and tag the copy with the layout that the chip would give it. No value changes."""
    if format < 0:
        raise ConstraintError("format", "be the number of a layout, such as 2 or 29", format)
    copy = tensor.clone()
    if has_values(copy):
        setattr(copy.untyped_storage(), _TAG, LayoutTag(format, copy.ndim))
    return copy


def get_npu_format(tensor: Tensor) -> int:
    """The layout that `npu_format_cast` gave to the tensor's storage, or else 2."""
    if tensor.device.type != NAME:
        raise RuntimeError(f"get_npu_format: `tensor` must be on the npu, but got a {tensor.device} tensor")
    tag = layout_tag(as_host(tensor))
    return int(Format.ND if tag is None else tag.format)


def layout_tag(host: Tensor) -> LayoutTag | None:
    return getattr(host.untyped_storage(), _TAG, None)
