"""Rotary position embeddings (RoPE)."""

from typing import Any

import torch
from torch import Tensor

from torch_npu._ops.activations import split_pairs
from torch_npu._ops.checks import (
    FLOATS,
    INDICES,
    ConstraintError,
    check_between,
    check_choice,
    check_dtype,
    check_indices,
    check_kind,
    check_matches,
    check_tensor,
)
from torch_npu._ops.gradients import Derivative
from torch_npu._ops.registry import npu_op

_MODES = ("half", "interleave")
_RANKS = {"BSND": 4, "TND": 3}


def _join_pairs(first: Tensor, second: Tensor, mode: str) -> Tensor:
    return torch.cat([first, second], -1) if mode == "half" else torch.stack([first, second], -1).flatten(-2)


def _turn(name: str, x: Tensor, mode: str) -> Tensor:
    first, second = split_pairs(name, x, interleaved=mode == "interleave")
    return _join_pairs(-second, first, mode)


def _rope(name: str, x: Tensor, cos: Tensor, sin: Tensor, mode: str) -> Tensor:
    values = x.float()
    return _turn(name, values, mode).mul_(sin.float()).add_(values * cos.float()).to(x.dtype)


def _rotary_gradients(grad: Tensor, call: Any, others: tuple[Tensor, ...]) -> tuple[Tensor, Tensor, Tensor]:
    x, mode = call.self.float(), call.rotary_mode
    return (
        grad * call.r1.float() - _turn("self", grad * call.r2.float(), mode),
        (grad * x).sum_to_size(call.r1.shape),
        (grad * _turn("self", x, mode)).sum_to_size(call.r2.shape),
    )


@npu_op(left_out=["rotate"], derivative=Derivative(("self", "r1", "r2"), _rotary_gradients))
def npu_rotary_mul(
    self: Tensor, r1: Tensor, r2: Tensor, rotary_mode: str = "half", rotate: Tensor | None = None
) -> Tensor:
    """Rotate the pairs of the last axis by cosines `r1` and sines `r2`."""
    check_choice("rotary_mode", rotary_mode, _MODES)
    check_kind("self", self, FLOATS, 3, 4)
    check_kind("r1", r1, [self.dtype], self.ndim, self.ndim)
    sizes = zip(r1.shape, self.shape, strict=True)
    if r1.shape[-1] != self.shape[-1] or any(size not in (1, full) for size, full in sizes):
        expected = f"broadcast to {tuple(self.shape)} and have the same last axis"
        raise ConstraintError("r1", expected, f"shape {tuple(r1.shape)}")
    check_matches("r2", r2, "r1", r1)
    return _rope("self", self, r1, r2, rotary_mode)


@npu_op(writes=["query", "key"])
def npu_apply_rotary_pos_emb(
    query: Tensor, key: Tensor, cos: Tensor, sin: Tensor, layout: str = "BSND", rotary_mode: str = "half"
) -> tuple[Tensor, Tensor]:
    """Rotate `query` and `key` in place, and return them. `cos` and `sin` have one head."""
    check_choice("layout", layout, _RANKS, "(other layouts are not emulated)")
    check_choice("rotary_mode", rotary_mode, _MODES, "(other modes are not emulated)")
    rank = _RANKS[layout]
    check_kind("query", query, FLOATS, rank, rank)
    check_kind("key", key, [query.dtype], rank, rank)
    *tokens, _, width = query.shape
    check_tensor("key", key, [query.dtype], (*tokens, key.shape[-2], width))
    check_tensor("cos", cos, [query.dtype], (*tokens, 1, width))
    check_matches("sin", sin, "cos", cos)
    new_query, new_key = (
        _rope("query", query, cos, sin, rotary_mode),
        _rope("key", key, cos, sin, rotary_mode),
    )
    return query.copy_(new_query), key.copy_(new_key)


@npu_op()
def npu_mrope(
    positions: Tensor,
    query: Tensor,
    key: Tensor,
    cos_sin_cache: Tensor,
    head_size: int,
    *,
    mrope_section: list[int] | None = None,
    rotary_mode: str = "half",
    cache_mode: str = "default",
) -> tuple[Tensor, Tensor]:
    """Return `query` and `key` (T, heads × head_size), rotated by the rows of `cos_sin_cache` at `positions`.

    With `mrope_section`, `positions` has a row for each section of the pairs.
    """
    check_choice("rotary_mode", rotary_mode, _MODES)
    check_choice("cache_mode", cache_mode, ["default", "interleave"])
    check_between("head_size", head_size, 1)
    check_dtype("query", query, FLOATS)
    for name, x in (("query", query), ("key", key)):
        check_kind(name, x, [query.dtype], 2, 2)
        if x.shape[0] != query.shape[0] or x.shape[1] % head_size:
            expected = f"have {query.shape[0]} rows of whole heads of {head_size}"
            raise ConstraintError(name, expected, f"shape {tuple(x.shape)}")
    check_kind("cos_sin_cache", cos_sin_cache, [query.dtype], 2, 2)
    rotated = cos_sin_cache.shape[1]
    if rotated > head_size or rotated % 2:
        raise ConstraintError("cos_sin_cache", f"have an even width of at most {head_size}", rotated)
    sections = mrope_section if mrope_section and any(mrope_section) else []
    sources = _position_rows(sections, cache_mode, rotated // 2) if sections else []
    tokens = query.shape[0]
    check_tensor("positions", positions, INDICES, (len(sections), tokens) if sections else (tokens,))
    check_indices("positions", positions, cos_sin_cache.shape[0])

    if sections:
        rows = positions.T.index_select(1, positions.new_tensor(sources * 2))
        angles = cos_sin_cache.gather(0, rows.long())
    else:
        angles = cos_sin_cache.index_select(0, positions)
    cos, sin = (
        _join_pairs(half, half, rotary_mode) for half in split_pairs("cos_sin_cache", angles[:, None])
    )

    def rotate(x: Tensor) -> Tensor:
        heads = x.unflatten(1, (x.shape[1] // head_size, head_size))
        turned = _rope("query", heads[..., :rotated], cos, sin, rotary_mode)
        return (turned if rotated == head_size else torch.cat([turned, heads[..., rotated:]], -1)).flatten(1)

    return rotate(query), rotate(key)


def _position_rows(sections: list[int], cache_mode: str, pairs: int) -> list[int]:
    """For each pair, the row of `positions` that it follows."""
    lengths = (3,) if cache_mode == "interleave" else (3, 4)
    if len(sections) not in lengths or min(sections) < 0 or sum(sections) != pairs:
        expected = f"have {' or '.join(map(str, lengths))} counts that sum to {pairs}"
        raise ConstraintError("mrope_section", f"{expected} when cache_mode is {cache_mode!r}", sections)
    if cache_mode == "interleave":
        return [pair % 3 if pair < 3 * sections[1] else 0 for pair in range(pairs)]
    return [row for row, count in enumerate(sections) for _ in range(count)]
