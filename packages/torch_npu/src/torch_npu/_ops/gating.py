"""Choosing each token's experts."""

from typing import Any

import torch
from torch import Tensor

from torch_npu._ops.checks import (
    FLOATS,
    ConstraintError,
    check_between,
    check_choice,
    check_kind,
    check_tensor,
)
from torch_npu._ops.gradients import Derivative
from torch_npu._ops.registry import npu_op

_SOFTMAX, _SIGMOID = 0, 1


def _best(ranks: Tensor, count: int) -> Tensor:
    """The places of the largest values. `topk` would not put the lower index first in a tie."""
    # Each value's bits, made to order as an integer, above its index. No two keys are equal.
    bits = (ranks.nan_to_num(torch.inf, torch.inf, -torch.inf) + 0.0).view(torch.int32)
    keys = (bits ^ ((bits >> 31) & 0x7FFF_FFFF)).long() << 32
    return keys.sub_(torch.arange(ranks.shape[-1], device=ranks.device)).topk(count).indices


@npu_op()
def npu_moe_gating_top_k_softmax(
    x: Tensor, finished: Tensor | None = None, k: int = 1
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the softmax's `k` largest values, not renormalised, their experts and their slots by pick."""
    check_kind("x", x, FLOATS, 2, 3)
    tokens, experts = x.shape[:-1], x.shape[-1]
    check_between("k", k, 1, experts)
    check_tensor("finished", finished, [torch.bool], tokens)
    scores = x.float().softmax(dim=-1)
    chosen = _best(scores, k)
    y = scores.gather(-1, chosen).to(x.dtype)
    if finished is not None:
        chosen = chosen.masked_fill(finished[..., None], experts)
    slots = torch.arange(chosen.numel(), dtype=torch.int32, device=x.device)
    return y, chosen.int(), slots.view(k, *tokens).movedim(0, -1)


def _gating_gradients(grad: Tensor, call: Any, others: tuple[Tensor, ...]) -> tuple[Tensor]:
    x, chosen, grad = call.x.float(), others[0].long(), grad * call.routed_scaling_factor
    if call.norm_type == _SOFTMAX:
        scores = x.softmax(dim=-1)
        weighted = torch.zeros_like(x).scatter(1, chosen, grad) * scores
        return (weighted - scores * weighted.sum(dim=1, keepdim=True),)
    scores = x.gather(1, chosen).sigmoid()
    total = scores.sum(dim=1, keepdim=True) + call.eps
    of_scores = (grad - (grad * scores / total).sum(dim=1, keepdim=True)) / total
    return (torch.zeros_like(x).scatter(1, chosen, of_scores * scores * (1 - scores)),)


@npu_op(left_out=("input_ids", "tid2eid", "renorm"), derivative=Derivative(("x",), _gating_gradients))
def npu_moe_gating_top_k(
    x: Tensor,
    k: int,
    *,
    bias: Tensor | None = None,
    input_ids: Tensor | None = None,
    tid2eid: Tensor | None = None,
    k_group: int = 1,
    group_count: int = 1,
    group_select_mode: int = 0,
    renorm: int = 0,
    norm_type: int = 0,
    out_flag: bool = False,
    routed_scaling_factor: float = 1.0,
    eps: float = 1e-20,
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the weights and numbers of `k` experts from the best `k_group` groups, and all the scores.

    Scores are a softmax (`norm_type` 0) or a sigmoid (1). `bias` affects the choice and not the weights.
    """
    check_kind("x", x, FLOATS, 2, 2)
    experts = x.shape[1]
    check_tensor("bias", bias, [x.dtype], (experts,))
    check_choice("norm_type", norm_type, [_SOFTMAX, _SIGMOID])
    check_choice("group_select_mode", group_select_mode, [0, 1])
    if group_count < 1 or experts % group_count:
        raise ConstraintError("group_count", f"divide the {experts} experts", group_count)
    group_size = experts // group_count
    check_between("k_group", k_group, 1, group_count)
    check_between("k", k, 1, k_group * group_size)

    scores = x.float().sigmoid() if norm_type == _SIGMOID else x.float().softmax(dim=1)
    ranks = scores if bias is None else scores + bias.float()
    if k_group == group_count:
        chosen = _best(ranks, k)
    else:
        groups = ranks.unflatten(1, (group_count, group_size))
        ratings = (
            groups.topk(min(2, group_size)).values.sum(dim=2) if group_select_mode else groups.amax(dim=2)
        )
        kept = _best(ratings, k_group).sort().values
        candidates = (kept[..., None] * group_size + torch.arange(group_size, device=x.device)).flatten(1)
        chosen = candidates.gather(1, _best(ranks.gather(1, candidates), k))
    y = scores.gather(1, chosen)
    if norm_type == _SIGMOID:
        y = y / (y.sum(dim=1, keepdim=True) + eps)
    return (y * routed_scaling_factor).to(x.dtype), chosen.int(), scores if out_flag else scores.zero_()
