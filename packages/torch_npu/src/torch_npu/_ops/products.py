"""Exact products of integer matrices."""

import torch
from torch import Tensor

from torch_npu._ops.checks import has_values
from torch_npu._ops.rows import BLOCK_ELEMENTS

# float32 holds every integer up to 2**24, and so any sum of this many products of int8 values.
_EXACT_DEPTH = 2**24 // 128**2
# The same for an int4 weight, beside an int8 activation that is shifted down by 8.
_EXACT_INT4_DEPTH = 2**24 // (136 * 8)
# Without these instructions torch's int8 product is a plain loop, far slower than float32 BLAS.
_HAS_INT8_KERNEL = bool(torch.cpu.get_capabilities().get("avx512_vnni"))


def exact_product(left: Tensor, right: Tensor) -> Tensor:
    """The int32 product of int8 matrices, whose batch axes broadcast."""
    if not has_values(left):
        return (left.float() @ right.float()).int()
    if _HAS_INT8_KERNEL and right.ndim == 2 and min(right.shape) > 1 and left.numel():
        # The kernel reads strides as they are, even those of broadcast axes and of axes of size 1.
        rows = left.contiguous().view(-1).view(-1, left.shape[-1])
        columns = right if right.mT.is_contiguous() else right.contiguous()
        return torch._int_mm(rows, columns).view(*left.shape[:-1], right.shape[-1])
    pieces = zip(left.split(_EXACT_DEPTH, dim=-1), right.split(_EXACT_DEPTH, dim=-2), strict=True)
    products = ((a.float() @ b.float()).int() for a, b in pieces)
    total = next(products)
    for product in products:
        total.add_(product)
    return total


def int4_product(left: Tensor, right: Tensor, scale: Tensor) -> Tensor:
    """`left @ (right * scale)` in float32, for unpacked int4 `right` and a scale of (N,) or (groups, N).

    Each group's integer product is exact.
    """
    (height, depth), width = left.shape, right.shape[1]
    total = left.new_zeros((height, width), dtype=torch.float32)
    if not has_values(left) or total.numel() == 0:
        return total
    scale = scale.reshape(-1, 1, width)
    groups = (len(scale), depth // len(scale))
    exact = torch.float32 if groups[1] <= _EXACT_INT4_DEPTH else torch.float64
    operands = (left.unflatten(1, groups).transpose(0, 1), right.unflatten(0, groups), scale)
    at_once = max(1, BLOCK_ELEMENTS // total.numel())
    for a, b, factors in zip(*(operand.split(at_once) for operand in operands), strict=True):
        products = (a.to(exact) @ b.to(exact)).float().mul_(factors)
        total.add_(products[0] if len(products) == 1 else products.sum(dim=0))
    return total


def shifted_int4_product(left: Tensor, right: Tensor, scale: Tensor, assist: Tensor | None) -> Tensor:
    """The chip's int8 by int4 product, `(left - 8) @ (right * scale) + assist`."""
    total = int4_product(left.float() - 8, right, scale)
    return total if assist is None else total.add_(assist)
