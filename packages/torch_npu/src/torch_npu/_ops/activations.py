"""Gated activations."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import silu

from torch_npu._ops.checks import FLOATS, ConstraintError, check_dtype, check_kind, checked_axis
from torch_npu._ops.gradients import Derivative
from torch_npu._ops.groups import group_counts
from torch_npu._ops.registry import npu_op

_GELU_SLOPE = 1.702


def split_pairs(name: str, x: Tensor, axis: int = -1, *, interleaved: bool = False) -> tuple[Tensor, Tensor]:
    """The two halves of an axis, or the even and odd positions of the last one."""
    half = x.shape[axis] // 2
    if x.shape[axis] % 2:
        raise ConstraintError(name, f"have an even size on axis {axis}", f"shape {tuple(x.shape)}")
    return (
        (x[..., ::2], x[..., 1::2]) if interleaved else (x.narrow(axis, 0, half), x.narrow(axis, half, half))
    )


def swiglu(a: Tensor, b: Tensor) -> Tensor:
    return silu(a).mul_(b)


def clipped_gate(a: Tensor, b: Tensor, limit: float, alpha: float, bias: float) -> Tensor:
    gate = a.clamp(max=limit)
    return (gate * alpha).sigmoid_().mul_(gate).mul_(b.clamp(-limit, limit).add_(bias))


def _silu_slope(x: Tensor) -> Tensor:
    sigmoid = x.sigmoid()
    return sigmoid * (1 + x * (1 - sigmoid))


def _swiglu_gradients(grad: Tensor, call: Any, others: tuple[Tensor, ...]) -> tuple[Tensor]:
    a, b = split_pairs("self", call.self.float(), call.dim)
    return (torch.cat([grad * b * _silu_slope(a), grad * silu(a)], call.dim),)


@npu_op(derivative=Derivative(("self",), _swiglu_gradients))
def npu_swiglu(self: Tensor, dim: int = -1) -> Tensor:
    """`silu(a) * b`, where `a` and `b` are the two halves along `dim`."""
    check_kind("self", self, FLOATS, 1, None)
    return swiglu(*split_pairs("self", self.float(), checked_axis("dim", dim, self))).to(self.dtype)


@npu_op()
def npu_clipped_swiglu(
    x: Tensor,
    *,
    group_index: Tensor | None = None,
    dim: int = -1,
    alpha: float = 1.702,
    limit: float = 7.0,
    bias: float = 1.0,
    interleaved: bool = True,
) -> Tensor:
    """`g * sigmoid(alpha * g) * (u + bias)`, where `g` is capped at `limit` and `u` clamped to ±`limit`.

    `group_index` holds counts of rows; rows beyond their sum give zeros.
    """
    check_kind("x", x, FLOATS, 1, None)
    axis = checked_axis("dim", dim, x)
    if interleaved and axis != x.ndim - 1:
        raise ConstraintError("dim", "be the last axis when `interleaved` (others are not emulated)", dim)
    a, b = split_pairs("x", x.float(), axis, interleaved=interleaved)
    y = clipped_gate(a, b, limit, alpha, bias).to(x.dtype).contiguous()
    if group_index is not None:
        rows = math.prod(x.shape[:axis])
        y.view(rows, *y.shape[axis:])[sum(group_counts("group_index", group_index, rows)) :].zero_()
    return y


def _fast_gelu_gradients(grad: Tensor, call: Any, others: tuple[Tensor, ...]) -> tuple[Tensor]:
    return (grad * _silu_slope(call.self.float() * _GELU_SLOPE),)


@npu_op(derivative=Derivative(("self",), _fast_gelu_gradients))
def npu_fast_gelu(self: Tensor) -> Tensor:
    """`self * sigmoid(1.702 * self)`."""
    check_dtype("self", self, FLOATS)
    x = self.float()
    return (x * _GELU_SLOPE).sigmoid_().mul_(x).to(self.dtype)
