"""Quantisation that takes each row's scale from the row itself."""

from collections.abc import Callable

import torch
from torch import Tensor

from torch_npu._ops.checks import (
    HALF_FLOATS,
    ConstraintError,
    check_absent,
    check_choice,
    check_dtype,
    check_rank,
    check_shape,
    has_values,
)
from torch_npu._ops.registry import npu_op
from torch_npu._ops.rounding import INT4, INT8, CodeType
from torch_npu._ops.rows import check_group_index, scaled_blocks

_CODE_TYPES = {None: INT8, torch.int8: INT8, torch.quint4x2: INT4}
_MAX_GROUPS = 1024


@npu_op()
def npu_dynamic_quant(
    input: Tensor,
    *,
    smooth_scales: Tensor | None = None,
    group_index: Tensor | None = None,
    dst_type: torch.dtype | None = None,
    quant_mode: str = "pertoken",
    dst_type_max: float = 0.0,
) -> tuple[Tensor, Tensor]:
    """Return `(y, scale)`, with `y * scale` close to each row of `input * smooth_scales`.

    `smooth_scales` is (H,), or (E, H) with a `group_index` (E,) of the rows at which groups end. With
    `quant_mode="perchannel"`, scales and `smooth_scales` belong to the other of the last two axes.
    """
    code_type = _check_options(input, dst_type, quant_mode, dst_type_max)
    codes, scale = _MODES[quant_mode](
        input, smooth_scales, group_index, code_type, _fit_magnitude, parameter_count=1
    )
    return codes, scale


@npu_op()
def npu_dynamic_quant_asymmetric(
    input: Tensor,
    *,
    smooth_scales: Tensor | None = None,
    group_index: Tensor | None = None,
    dst_type: torch.dtype | None = None,
    quant_mode: str = "pertoken",
    dst_type_max: float = 0.0,
) -> tuple[Tensor, Tensor, Tensor]:
    """Like `npu_dynamic_quant`, but return `(y, scale, offset)`, inverted by `(y - offset) * scale`."""
    code_type = _check_options(input, dst_type, quant_mode, dst_type_max)
    codes, scale, offset = _MODES[quant_mode](
        input, smooth_scales, group_index, code_type, _fit_range, parameter_count=2
    )
    return codes, scale, offset


def _fit_magnitude(rows: Tensor, code_type: CodeType) -> list[Tensor]:
    """Stretch each row in place, so that its largest magnitude is the highest code."""
    scale = rows.abs().amax(dim=-1) / code_type.high
    # A row of zeros becomes NaN here, which rounds to 0.
    rows.div_(scale[..., None])
    return [scale]


def _fit_range(rows: Tensor, code_type: CodeType) -> list[Tensor]:
    """Stretch and shift each row in place, so that it spans all the codes."""
    low, high = rows.amin(dim=-1), rows.amax(dim=-1)
    spread = high - low
    overflows = spread.isinf() & low.isfinite() & high.isfinite()
    if has_values(rows) and overflows.any():
        found = f"a row from {low[overflows][0]:g} to {high[overflows][0]:g}"
        raise ConstraintError("input", "have rows whose range fits in float32", found)
    constant_scale = high.abs().masked_fill_(high == 0, 1)
    scale = torch.where(low == high, constant_scale, spread / (code_type.high - code_type.low))
    offset = code_type.high - high / scale
    rows.div_(scale[..., None]).add_(offset[..., None])
    return [scale, offset]


def _quantise_rows(
    input: Tensor,
    smooth_scales: Tensor | None,
    group_index: Tensor | None,
    code_type: CodeType,
    fit: Callable[[Tensor, CodeType], list[Tensor]],
    parameter_count: int,
) -> list[Tensor]:
    """The codes, followed by the parameters that `fit` finds for each row."""
    matrix = input.flatten(end_dim=-2)
    _check_smoothing(matrix, smooth_scales, group_index)

    codes = code_type.allocate("input", input)
    code_rows = codes.flatten(end_dim=-2)
    parameters = [input.new_empty(input.shape[:-1], dtype=torch.float32) for _ in range(parameter_count)]
    for rows, values in scaled_blocks(matrix, smooth_scales, group_index):
        for parameter, found in zip(parameters, fit(values, code_type), strict=True):
            parameter.view(-1)[rows] = found
        code_type.round_into(values, code_rows[rows])
    return [codes, *parameters]


def _quantise_columns(
    input: Tensor,
    smooth_scales: Tensor | None,
    group_index: Tensor | None,
    code_type: CodeType,
    fit: Callable[[Tensor, CodeType], list[Tensor]],
    parameter_count: int,
) -> list[Tensor]:
    """The codes, followed by the parameters that `fit` finds for each column of each matrix."""
    check_absent("group_index", group_index, "when quant_mode is 'perchannel'")
    check_dtype("smooth_scales", smooth_scales, [input.dtype], "like `input`")
    check_shape("smooth_scales", smooth_scales, [(input.shape[-2],)], "when quant_mode is 'perchannel'")
    if input.shape[-2] == 0:
        raise ConstraintError("input", "have columns that are not empty", f"shape {tuple(input.shape)}")
    values = input.float()
    if smooth_scales is not None:
        values.mul_(smooth_scales.float()[:, None])
    parameters = fit(values.mT, code_type)
    return [code_type.round("input", values), *parameters]


_MODES = {"pertoken": _quantise_rows, "perchannel": _quantise_columns}


def _check_options(
    input: Tensor, dst_type: torch.dtype | None, quant_mode: str, dst_type_max: float
) -> CodeType:
    check_dtype("input", input, HALF_FLOATS)
    check_rank("input", input, 2)
    if input.shape[-1] == 0:
        raise ConstraintError("input", "have a last axis that is not empty", f"shape {tuple(input.shape)}")
    check_choice("quant_mode", quant_mode, _MODES, "(other modes are not emulated)")
    check_choice("dst_type_max", dst_type_max, [0.0], "(other limits are not emulated)")
    check_choice("dst_type", dst_type, _CODE_TYPES)
    return _CODE_TYPES[dst_type]


def _check_smoothing(matrix: Tensor, smooth_scales: Tensor | None, group_index: Tensor | None) -> None:
    row_count, width = matrix.shape
    if smooth_scales is None:
        check_absent("group_index", group_index, "without `smooth_scales`")
    check_dtype("smooth_scales", smooth_scales, [matrix.dtype], "like `input`")
    if group_index is None:
        check_shape("smooth_scales", smooth_scales, [(width,)], "without `group_index`")
        return
    check_dtype("group_index", group_index, [torch.int32])
    check_rank("group_index", group_index, 1, 1)
    if not 1 <= len(group_index) <= _MAX_GROUPS:
        raise ConstraintError("group_index", f"have 1 to {_MAX_GROUPS} entries", len(group_index))
    check_shape("smooth_scales", smooth_scales, [(len(group_index), width)], "with this `group_index`")
    check_group_index(group_index, row_count)
