"""The 64-bit word in which the chip takes the scale and offset for a matmul's result."""

import torch
from torch import Tensor

from torch_npu._ops.checks import check_choice, check_dtype, check_not_empty, check_rank, check_shape
from torch_npu._ops.registry import npu_op
from torch_npu._ops.rounding import CodeType

_SCALE_MASK = -(2**13)
_OFFSET_TYPE = CodeType(-256, 255, torch.int64)
_OFFSET_BITS = 9
_OFFSET_SHIFT = 37
_MARKER = 1 << 46


@npu_op()
def npu_trans_quant_param(scale: Tensor, offset: Tensor | None = None, round_mode: int = 0) -> Tensor:
    """Encode float32 scales and offsets as int64, for the matmul ops.

    A scale keeps 10 bits of its mantissa. An offset is rounded to an integer from -256 to 255.
    """
    check_choice("round_mode", round_mode, [0], "(mode 1, which rounds the scale, is not emulated)")
    given = {"scale": scale} if offset is None else {"scale": scale, "offset": offset}
    for name, tensor in given.items():
        check_dtype(name, tensor, [torch.float32])
        check_rank(name, tensor, 1, 2)
        check_not_empty(name, tensor)
    width = max(tensor.shape[-1] for tensor in given.values())
    for name, tensor in given.items():
        check_shape(name, tensor, [(1,), (width,), (1, width)])

    words = _scale_bits(scale).long().bitwise_and_(0xFFFF_FFFF).bitwise_or_(_MARKER)
    if offset is None:
        return words
    return words | ((_round_offset(offset) % 2**_OFFSET_BITS) << _OFFSET_SHIFT)


def effective_scale(scale: Tensor) -> Tensor:
    """The float32 scale that the chip applies, given a float32 scale or an encoded one."""
    return _scale_bits(scale).view(torch.float32)


def whole_scale(scale: Tensor) -> Tensor:
    """The float32 scale of an int4 weight, for which the chip reads all 32 low bits of an int64."""
    return scale.int().view(torch.float32) if scale.dtype == torch.int64 else scale.float()


def effective_offset(scale: Tensor, offset: Tensor | None) -> Tensor:
    """The float32 offset that the chip applies: `offset` if given, or else the one encoded in `scale`."""
    if offset is not None:
        return _round_offset(offset).float()
    if scale.dtype != torch.int64:
        return torch.zeros_like(scale)
    # Moved to the top of the word first, so that the right shift extends its sign.
    return ((scale << (64 - _OFFSET_SHIFT - _OFFSET_BITS)) >> (64 - _OFFSET_BITS)).float()


def _scale_bits(scale: Tensor) -> Tensor:
    return (scale.int() if scale.dtype == torch.int64 else scale.view(torch.int32)) & _SCALE_MASK


def _round_offset(offset: Tensor) -> Tensor:
    return _OFFSET_TYPE.round("offset", offset.clone())
