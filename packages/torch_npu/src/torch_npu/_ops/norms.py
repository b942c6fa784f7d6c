"""RMS normalisation, alone or fused with a residual sum and quantisation."""

from typing import Any

import torch
from torch import Tensor

from torch_npu._ops.checks import (
    FLOATS,
    HALF_FLOATS,
    ConstraintError,
    check_absent,
    check_choice,
    check_dtype,
    check_kind,
    check_matches,
    check_rank,
    check_shape,
    check_tensor,
)
from torch_npu._ops.gradients import Derivative
from torch_npu._ops.registry import npu_op
from torch_npu._ops.rounding import INT4, INT8

_CODE_TYPES = {None: INT8, torch.int8: INT8, torch.quint4x2: INT4}


def _rms_norm_gradients(grad: Tensor, call: Any, others: tuple[Tensor, ...]) -> tuple[Tensor, Tensor]:
    (rstd,) = others
    unit, scaled = call.self.float() * rstd, grad * call.gamma.float()
    along_unit = (scaled * unit).mean(_axes(call.gamma), keepdim=True)
    return (scaled - unit * along_unit) * rstd, (grad * unit).sum_to_size(call.gamma.shape)


@npu_op(derivative=Derivative(("self", "gamma"), _rms_norm_gradients))
def npu_rms_norm(self: Tensor, gamma: Tensor, epsilon: float = 1e-6) -> tuple[Tensor, Tensor]:
    """Return `(self * rstd * gamma, rstd)`, normalised over the axes that `gamma` has."""
    check_kind("self", self, FLOATS, 1, 8)
    check_dtype("gamma", gamma, [self.dtype, torch.float32])
    _check_trailing(gamma, self)
    y, rstd = _normalise(self.to(torch.float32, copy=True), gamma, epsilon)
    return y.to(self.dtype), rstd


@npu_op()
def npu_add_rms_norm(
    x1: Tensor, x2: Tensor, gamma: Tensor, epsilon: float = 1e-6
) -> tuple[Tensor, Tensor, Tensor]:
    """Return `(norm(x), rstd, x)`, where `x = x1 + x2` is rounded to their dtype first."""
    _check_residual(x1, x2, gamma, FLOATS)
    x = x1 + x2
    y, rstd = _normalise(x.to(torch.float32, copy=True), gamma, epsilon)
    return y.to(x.dtype), rstd, x


@npu_op()
def npu_add_rms_norm_quant(
    x1: Tensor,
    x2: Tensor,
    gamma: Tensor,
    scales1: Tensor,
    zero_points1: Tensor | None,
    beta: Tensor | None = None,
    scales2: Tensor | None = None,
    zero_points2: Tensor | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-6,
    div_mode: bool = True,
    dst_type: torch.dtype | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Return `(y1, y2, x1 + x2)`, where each `y` is `norm(x1 + x2) + beta` in int8, by its own scales."""
    _check_residual(x1, x2, gamma, HALF_FLOATS)
    check_matches("beta", beta, "gamma", gamma)
    check_choice("axis", axis, [-1])
    check_choice("dst_type", dst_type, [None, torch.int8])
    branches = [(scales1, zero_points1), (scales2, zero_points2)]
    is_float16 = x1.dtype == torch.float16
    for number, (scales, zero_points) in enumerate(branches, 1):
        check_tensor(f"scales{number}", scales, [torch.float32 if is_float16 else x1.dtype], gamma.shape)
        check_tensor(
            f"zero_points{number}", zero_points, [torch.int32 if is_float16 else x1.dtype], gamma.shape
        )

    x, y = _add_and_normalise(x1, x2, gamma, beta, epsilon)

    def quantise(scales: Tensor | None, zero_points: Tensor | None) -> Tensor:
        if scales is None:
            return y.new_zeros(y.shape, dtype=torch.int8)
        values = y / scales.float() if div_mode else y * scales.float()
        return INT8.round("x1", values if zero_points is None else values.add_(zero_points.float()))

    return quantise(*branches[0]), quantise(*branches[1]), x


@npu_op()
def npu_add_rms_norm_dynamic_quant(
    x1: Tensor,
    x2: Tensor,
    gamma: Tensor,
    *,
    smooth_scale1: Tensor | None = None,
    smooth_scale2: Tensor | None = None,
    beta: Tensor | None = None,
    epsilon: float = 1e-6,
    output_mask: list[bool] | None = None,
    y_dtype: torch.dtype | None = None,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """Return `(y1, y2, x1 + x2, scale1, scale2)`: `norm(x1 + x2) + beta`, smoothed and quantised by row.

    A branch that is off gives tensors of rank 0.
    """
    check_rank("x1", x1, 2, 8)
    check_shape("gamma", gamma, [x1.shape[-1:]])
    _check_residual(x1, x2, gamma, HALF_FLOATS)
    for name, vector in (("smooth_scale1", smooth_scale1), ("smooth_scale2", smooth_scale2), ("beta", beta)):
        check_matches(name, vector, "gamma", gamma)
    check_choice("y_dtype", y_dtype, _CODE_TYPES)
    code_type = _CODE_TYPES[y_dtype]
    first_is_on, second_is_on = _branches(output_mask, smooth_scale1, smooth_scale2)

    x, y = _add_and_normalise(x1, x2, gamma, beta, epsilon)

    def quantise(is_on: bool, smoothing: Tensor | None) -> tuple[Tensor, Tensor]:
        if not is_on:
            return y.new_zeros((), dtype=code_type.dtype), y.new_zeros(())
        values = y.clone() if first_is_on and second_is_on else y
        return code_type.round_dynamically(
            "x1", values if smoothing is None else values.mul_(smoothing.float())
        )

    (y1, scale1), (y2, scale2) = quantise(first_is_on, smooth_scale1), quantise(second_is_on, smooth_scale2)
    return y1, y2, x, scale1, scale2


def _branches(mask: list[bool] | None, first: Tensor | None, second: Tensor | None) -> list[bool]:
    if mask is None:
        return [True, first is not None and second is not None]
    if len(mask) != 2 or not any(mask):
        raise ConstraintError("output_mask", "be two booleans, not both False", mask)
    for number, (is_on, smoothing) in enumerate(zip(mask, (first, second), strict=True), 1):
        if not is_on:
            check_absent(f"smooth_scale{number}", smoothing, "when `output_mask` turns its branch off")
    return mask


def _axes(gamma: Tensor) -> list[int]:
    return list(range(-gamma.ndim, 0))


def _normalise(x: Tensor, gamma: Tensor, epsilon: float) -> tuple[Tensor, Tensor]:
    """Normalise float32 `x` in place."""
    rstd = (x * x).mean(_axes(gamma), keepdim=True).add_(epsilon).rsqrt_()
    return x.mul_(rstd).mul_(gamma.float()), rstd


def _add_and_normalise(
    x1: Tensor, x2: Tensor, gamma: Tensor, beta: Tensor | None, epsilon: float
) -> tuple[Tensor, Tensor]:
    """The sum in the inputs' dtype, and the float32 norm of the unrounded sum."""
    total = x1.float().add_(x2.float())
    x = total.to(x1.dtype)
    y, _ = _normalise(total, gamma, epsilon)
    return x, y if beta is None else y.add_(beta.float())


def _check_residual(x1: Tensor, x2: Tensor, gamma: Tensor, dtypes: tuple[torch.dtype, ...]) -> None:
    check_kind("x1", x1, dtypes, 1, 8)
    check_matches("x2", x2, "x1", x1)
    check_dtype("gamma", gamma, [x1.dtype], "like `x1`")
    _check_trailing(gamma, x1)


def _check_trailing(gamma: Tensor, x: Tensor) -> None:
    check_shape("gamma", gamma, [x.shape[-rank:] for rank in range(1, x.ndim + 1)], "to match the last axes")
