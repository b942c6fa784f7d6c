"""Sorting tokens by expert.

Pick `j` of token `t` is a slot, numbered either by token, `t * K + j`, or by pick, `j * T + t`.
"""

from typing import Any

import torch
from torch import Tensor

from torch_npu._ops.checks import (
    FLOATS,
    INDICES,
    ConstraintError,
    check_between,
    check_choice,
    check_distinct,
    check_dtype,
    check_indices,
    check_kind,
    check_matches,
    check_shape,
    check_tensor,
    has_values,
    required,
)
from torch_npu._ops.gradients import Derivative
from torch_npu._ops.registry import npu_op
from torch_npu._ops.rounding import INT8
from torch_npu._ops.schema import Count

_COPY, _STATIC, _DYNAMIC = -1, 0, 1
_ENDS, _COUNTS, _PAIRS = 0, 1, 2


def _inverse(order: Tensor) -> Tensor:
    places = torch.arange(order.shape[0], dtype=torch.int32, device=order.device)
    return torch.empty_like(places).scatter_(0, order.long(), places)


def _check_picks(name: str, picks: Tensor, tokens: Tensor) -> None:
    check_shape(name, picks, [(tokens.shape[0], *picks.shape[1:])], "with one row for each token")


@npu_op()
def npu_moe_init_routing(
    x: Tensor, row_idx: Tensor, expert_idx: Tensor, active_num: Count
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the rows sorted by expert, where each slot of `row_idx` went, and the sorted experts.

    `active_num` counts tokens.
    """
    check_kind("x", x, FLOATS, 2, 2)
    check_kind("expert_idx", expert_idx, [torch.int32], 2, 2)
    _check_picks("expert_idx", expert_idx, x)
    check_matches("row_idx", row_idx, "expert_idx", expert_idx)
    check_between("active_num", active_num, 0)
    check_indices("row_idx", row_idx, row_idx.numel())
    check_distinct("row_idx", row_idx)
    tokens, picks = expert_idx.shape
    experts, order = expert_idx.flatten().sort(stable=True)
    slots = row_idx.flatten()[order]
    return x.index_select(0, slots[: min(active_num, tokens) * picks] % tokens), _inverse(slots), experts


@npu_op()
def npu_moe_compute_expert_tokens(sorted_expert_for_source_row: Tensor, num_expert: int) -> Tensor:
    """The row at which each expert's run ends, given the sorted experts."""
    name, experts = "sorted_expert_for_source_row", sorted_expert_for_source_row
    check_kind(name, experts, [torch.int32], 1, 1)
    check_between("num_expert", num_expert, 0)
    if has_values(experts) and (experts[1:] < experts[:-1]).any():
        raise ConstraintError(name, "be sorted", "values that decrease")
    numbers = torch.arange(num_expert, dtype=torch.int32, device=experts.device)
    return torch.searchsorted(experts.contiguous(), numbers, right=True, out_int32=True)


@npu_op(left_out=("drop_pad_mode", "x_dtype"))
def npu_moe_init_routing_v2(
    x: Tensor,
    expert_idx: Tensor,
    *,
    scale: Tensor | None = None,
    offset: Tensor | None = None,
    active_num: Count = -1,
    expert_capacity: int = -1,
    expert_num: int = -1,
    drop_pad_mode: int = 0,
    expert_tokens_num_type: int = 0,
    expert_tokens_num_flag: bool = False,
    quant_mode: int = -1,
    active_expert_range: list[int] = [],  # noqa: B006
    row_idx_type: int = 0,
    x_dtype: torch.dtype | None = None,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return the rows sorted by expert, their index, each expert's count, and the rows' scales.

    Slots are numbered by token, and `active_num` counts slots. Only experts in `active_expert_range` get
    rows. `quant_mode` -1 copies them, 0 quantises by `scale` and `offset`, and 1 quantises each by itself.
    """
    check_choice("quant_mode", quant_mode, [_COPY, _STATIC, _DYNAMIC], "(other modes are not emulated)")
    check_choice("expert_tokens_num_type", expert_tokens_num_type, [_ENDS, _COUNTS, _PAIRS])
    check_choice("row_idx_type", row_idx_type, [0, 1])
    check_kind("x", x, [*FLOATS, torch.int8] if quant_mode == _COPY else FLOATS, 2, 2)
    check_kind("expert_idx", expert_idx, [torch.int32], 2, 2)
    _check_picks("expert_idx", expert_idx, x)
    active = _active_experts(active_expert_range, expert_num)
    if expert_tokens_num_flag and expert_num < 1 and (active is None or expert_tokens_num_type == _PAIRS):
        raise ConstraintError(
            "expert_num", "be set when `expert_tokens_num_flag` asks for counts", expert_num
        )
    _check_routing_scale(x, scale, offset, quant_mode, active)

    slot_count = expert_idx.numel()
    height = min(active_num, slot_count) if active_num > 0 else slot_count
    rows = x.new_empty((height, x.shape[1]), dtype=x.dtype if quant_mode == _COPY else torch.int8)
    row_scales = x.new_zeros(height, dtype=torch.float32)
    counts_shape = (max(expert_num, 0), 2) if expert_tokens_num_type == _PAIRS else (len(active or ()),)
    counts = x.new_zeros(counts_shape, dtype=torch.int64)
    if not has_values(x) or slot_count == 0:
        return rows, expert_idx.new_empty(slot_count), counts, row_scales

    experts = expert_idx.flatten().long()
    if active is not None:
        experts = experts.masked_fill_(experts < active.start, 2**31) - active.start
    experts, order = experts.sort(stable=True)
    live = slot_count if active is None else int((experts < len(active)).sum())
    if expert_tokens_num_flag and active is not None:
        _count_into(counts, experts[:live], active, expert_tokens_num_type)
    index = order.int() if row_idx_type else _inverse(order).index_fill_(0, order[live:], -1)

    used = min(live, height)
    tokens = order[:used] // expert_idx.shape[1]
    if quant_mode == _DYNAMIC and scale is not None and len(scale) > 1:
        smoothed = x.index_select(0, tokens).float().mul_(scale.index_select(0, experts[:used]))
        rows[:used], row_scales[:used] = INT8.round_dynamically("x", smoothed)
    else:
        source, token_scales = _quantise_tokens(x, scale, offset, quant_mode)
        torch.index_select(source, 0, tokens, out=rows[:used])
        if token_scales is not None:
            row_scales[:used] = token_scales[tokens]
    rows[used:] = 0
    return rows, index, counts, row_scales


def _active_experts(bounds: list[int], expert_num: int) -> range | None:
    if not bounds:
        return range(expert_num) if expert_num > 0 else None
    if len(bounds) != 2 or not 0 <= bounds[0] <= bounds[1] or 0 < expert_num < bounds[1]:
        raise ConstraintError("active_expert_range", "be [start, end], from 0 up to `expert_num`", bounds)
    return range(*bounds)


def _check_routing_scale(
    x: Tensor, scale: Tensor | None, offset: Tensor | None, quant_mode: int, active: range | None
) -> None:
    tokens, width = x.shape
    if quant_mode == _STATIC:
        required("scale", scale, "when `quant_mode` is 0")
        check_tensor("offset", required("offset", offset, "when `quant_mode` is 0"), [torch.float32], (1,))
    check_dtype("scale", scale, [torch.float32])
    shapes: dict[int, list[tuple[int, ...]]] = {
        _COPY: [(tokens,)],
        _STATIC: [(1,)],
        _DYNAMIC: [(1, width), (len(active) if active else 1, width)],
    }
    if tokens != 0:
        check_shape("scale", scale, shapes[quant_mode], f"when `quant_mode` is {quant_mode}")


def _quantise_tokens(
    x: Tensor, scale: Tensor | None, offset: Tensor | None, quant_mode: int
) -> tuple[Tensor, Tensor | None]:
    """Each token as its experts will get it, and its scale."""
    if quant_mode == _COPY:
        return x, scale
    values = x.to(torch.float32, copy=True)
    if scale is not None:
        values.mul_(scale)
    if quant_mode == _STATIC and offset is not None:
        return INT8.round("x", values.add_(offset)), None
    return INT8.round_dynamically("x", values)


def _count_into(result: Tensor, live_experts: Tensor, active: range, form: int) -> None:
    counts = live_experts.bincount(minlength=len(active))
    if form == _PAIRS:
        (busy,) = counts.nonzero(as_tuple=True)
        result[: len(busy)] = torch.stack([busy + active.start, counts[busy]], dim=1)
    else:
        result.copy_(counts.cumsum(0) if form == _ENDS else counts)


def _permute_gradients(grad: Tensor, call: Any, others: tuple[Tensor, ...]) -> tuple[Tensor]:
    (places,) = others
    # Slots that were cut read an added row of zeros.
    padded = torch.cat([grad, grad.new_zeros(1, grad.shape[1])])
    by_slot = padded.index_select(0, places.clamp(max=grad.shape[0]))
    picks = call.indices.shape[1] if call.indices.ndim == 2 else 1
    return (by_slot.unflatten(0, (call.tokens.shape[0], picks)).sum(dim=1),)


@npu_op(left_out=["padded_mode"], derivative=Derivative(("tokens",), _permute_gradients))
def npu_moe_token_permute(
    tokens: Tensor, indices: Tensor, num_out_tokens: Count | None = None, padded_mode: bool = False
) -> tuple[Tensor, Tensor]:
    """Return the rows sorted by the experts in `indices`, and the row of each slot, numbered by token."""
    check_kind("tokens", tokens, FLOATS, 2, 2)
    check_kind("indices", indices, INDICES, 1, 2)
    _check_picks("indices", indices, tokens)
    picks = indices.shape[1] if indices.ndim == 2 else 1
    order = indices.flatten().argsort(stable=True)
    return tokens.index_select(0, order[: num_out_tokens or None] // picks), _inverse(order)
