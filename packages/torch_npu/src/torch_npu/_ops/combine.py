"""Summing the experts' rows back into their tokens."""

from typing import Any

import torch
from torch import Tensor

from torch_npu._ops.checks import (
    FLOATS,
    INDICES,
    ConstraintError,
    check_between,
    check_choice,
    check_indices,
    check_kind,
    check_shape,
    check_tensor,
    has_values,
    required,
)
from torch_npu._ops.gradients import Derivative
from torch_npu._ops.registry import npu_op


def _rows_at(rows: Tensor, index: Tensor) -> Tensor:
    """The float32 rows at `index`, with zeros where it points outside them."""
    missing = (index < 0) | (index >= len(rows))
    if not missing.any():
        return rows.index_select(0, index).float()
    picked = rows.new_zeros((len(index), rows.shape[1]), dtype=torch.float32)
    picked[~missing] = rows[index[~missing]].float()
    return picked


@npu_op(keywords={"expert_for_source_row": "export_for_source_row"})
def npu_moe_finalize_routing(
    expanded_permuted_rows: Tensor,
    skip1: Tensor | None,
    skip2: Tensor | None,
    bias: Tensor | None,
    scales: Tensor | None,
    expanded_src_to_dst_row: Tensor,
    export_for_source_row: Tensor | None,
    drop_pad_mode: int | None = 0,
    k: int = 1,
) -> Tensor:
    """The skips plus, over each token's picks, `scales * (row + bias[expert])`.

    `drop_pad_mode` 0 and 1 number the slots by pick, and 2 and 3 by token; 1 and 3 take rows as (E, C, H).
    An index of -1 is a row of zeros.
    """
    rows, index, experts = expanded_permuted_rows, expanded_src_to_dst_row, export_for_source_row
    mode = drop_pad_mode or 0
    check_choice("drop_pad_mode", mode, [0, 1, 2, 3])
    check_kind("expanded_permuted_rows", rows, FLOATS, 2 + mode % 2, 2 + mode % 2)
    check_kind("expanded_src_to_dst_row", index, [torch.int32], 1, 1)
    rows = rows.flatten(0, -2)
    if scales is not None:
        check_kind("scales", scales, [rows.dtype], 2, 2)
    picks = k if scales is None else scales.shape[1]
    check_between("k", picks, 1)
    if index.shape[0] % picks:
        expected = f"have {picks} entries for each token"
        raise ConstraintError("expanded_src_to_dst_row", expected, f"{index.shape[0]} in all")
    tokens, width = index.shape[0] // picks, rows.shape[1]
    if mode % 2 == 0:
        check_shape("expanded_permuted_rows", rows, [(tokens * picks, width)], "with a row for each slot")
    check_shape("scales", scales, [(tokens, picks)], "to match `expanded_src_to_dst_row`")
    check_tensor("skip1", skip1, [rows.dtype], (tokens, width))
    check_tensor("skip2", skip2, [rows.dtype], (tokens, width))
    if skip2 is not None:
        required("skip1", skip1, "beside `skip2`")
    check_tensor("export_for_source_row", experts, [torch.int32], (tokens, picks))
    check_indices("expanded_src_to_dst_row", index, rows.shape[0], least=-1)
    if bias is not None:
        check_kind("bias", bias, [rows.dtype], 2, 2)
        check_shape("bias", bias, [(bias.shape[0], width)])
        experts = required("export_for_source_row", experts, "beside `bias`")
        check_indices("export_for_source_row", experts, bias.shape[0])
    if not has_values(rows):
        return rows.new_empty((tokens, width))

    total = rows.new_zeros((tokens, width), dtype=torch.float32)
    for skip in (skip1, skip2):
        if skip is not None:
            total.add_(skip)
    by_pick = index.reshape(picks, tokens) if mode < 2 else index.reshape(tokens, picks).T
    for pick, places in enumerate(by_pick):
        term = _rows_at(rows, places)
        if bias is not None and experts is not None:
            term.add_(bias.index_select(0, experts[:, pick]))
        total.add_(term if scales is None else term.mul_(scales[:, pick, None].float()))
    return total.to(rows.dtype)


def _unpermute_gradients(grad: Tensor, call: Any, others: tuple[Tensor, ...]) -> tuple[Tensor, Tensor | None]:
    rows, probs = call.permuted_tokens, call.probs
    # Slots that were cut use an added row of zeros.
    padded = torch.cat([rows.float(), grad.new_zeros(1, rows.shape[1])])
    index = call.sorted_indices.clamp(max=rows.shape[0])
    by_slot = grad if probs is None else (grad[:, None] * probs.float()[..., None]).flatten(0, 1)
    of_rows = torch.zeros_like(padded).index_add(0, index, by_slot)[:-1]
    if probs is None:
        return of_rows, None
    return of_rows, (padded.index_select(0, index).unflatten(0, probs.shape) * grad[:, None]).sum(dim=2)


@npu_op(left_out=["padded_mode"], derivative=Derivative(("permuted_tokens", "probs"), _unpermute_gradients))
def npu_moe_token_unpermute(
    permuted_tokens: Tensor,
    sorted_indices: Tensor,
    probs: Tensor | None = None,
    padded_mode: bool = False,
    restore_shape: list[int] | None = None,
) -> Tensor:
    """Undo `npu_moe_token_permute`, summing each token's rows weighted by `probs` (T, K)."""
    rows = permuted_tokens
    check_kind("permuted_tokens", rows, FLOATS, 2, 2)
    check_kind("sorted_indices", sorted_indices, INDICES, 1, 1)
    if probs is not None:
        check_kind("probs", probs, FLOATS, 2, 2)
        check_shape(
            "sorted_indices", sorted_indices, [(probs.numel(),)], "with one entry for each of `probs`"
        )
    tokens, picks = (sorted_indices.shape[0], 1) if probs is None else probs.shape
    if not has_values(rows):
        return rows.new_empty((tokens, rows.shape[1]))
    check_indices("sorted_indices", sorted_indices, max(len(rows), tokens * picks))
    if probs is None:
        return _rows_at(rows, sorted_indices).to(rows.dtype)
    index = sorted_indices.reshape(tokens, picks)
    weights = probs.float().masked_fill(index >= len(rows), 0)
    total = rows.new_zeros((tokens, rows.shape[1]), dtype=torch.float32)
    for places, weight in zip(index.T, weights.T, strict=True):
        total.add_(_rows_at(rows, places).mul_(weight[:, None]))
    return total.to(rows.dtype)
