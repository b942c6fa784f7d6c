"""Writing to KV caches and other tensors by index. Every check comes before the first write."""

import math

import torch
from torch import Tensor

from torch_npu._ops.checks import (
    FLOATS,
    HALF_FLOATS,
    INDICES,
    ConstraintError,
    check_choice,
    check_distinct,
    check_dtype,
    check_indices,
    check_kind,
    check_rank,
    check_shape,
    check_tensor,
    checked_axis,
    has_values,
)
from torch_npu._ops.registry import npu_op
from torch_npu._ops.rounding import INT8

_WIDEST = torch.complex128


@npu_op(left_out=("compress_lens", "compress_seq_offsets", "seq_lens"), writes=("key_cache", "value_cache"))
def npu_scatter_pa_kv_cache(
    key: Tensor,
    value: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    slot_mapping: Tensor,
    *,
    compress_lens: Tensor | None = None,
    compress_seq_offsets: Tensor | None = None,
    seq_lens: Tensor | None = None,
    cache_mode: str | None = "PA_NZ",
) -> None:
    """Write each token's key and value (T, heads, width) to its slot, unless that is negative.

    The caches are **tiled** by default; pass `cache_mode="Norm"` for (blocks, block size, heads, width).
    """
    check_choice("cache_mode", cache_mode, ["PA_NZ", "Norm", None])
    check_kind("key", key, [*FLOATS, torch.int8], 3, 3)
    check_kind("value", value, [key.dtype], 3, 3)
    check_shape("value", value, [(*key.shape[:2], value.shape[2])], "to match `key`")
    check_tensor("slot_mapping", slot_mapping, INDICES, key.shape[:1])
    key_rows = _by_row("key_cache", key_cache, key, cache_mode == "PA_NZ")
    value_rows = _by_row("value_cache", value_cache, value, cache_mode == "PA_NZ")
    blocks, block_size = key_rows.shape[:2]
    if value_rows.shape[:2] != (blocks, block_size):
        expected = f"have {blocks} blocks of {block_size}, like `key_cache`"
        raise ConstraintError("value_cache", expected, f"shape {tuple(value_cache.shape)}")
    if not has_values(key):
        return
    kept = slot_mapping >= 0
    if not kept.all():
        key, value, slot_mapping = key[kept], value[kept], slot_mapping[kept]
    check_indices("slot_mapping", slot_mapping, blocks * block_size)
    check_distinct("slot_mapping", slot_mapping)
    places = (slot_mapping // block_size, slot_mapping % block_size)
    for rows, tokens in ((key_rows, key), (value_rows, value)):
        _put(rows, places, tokens.reshape(len(tokens), *rows.shape[2:]))


def _by_row(name: str, cache: Tensor, tokens: Tensor, is_tiled: bool) -> Tensor:
    """A view of `cache` whose first two axes are the block and the row in it."""
    check_kind(name, cache, [tokens.dtype], 4, 5 if is_tiled else 4)
    _, heads, width = tokens.shape
    if not is_tiled:
        check_shape(name, cache, [(*cache.shape[:2], heads, width)], "when `cache_mode` is 'Norm'")
        return cache
    rows = cache.movedim(-2, 1)
    if math.prod(rows.shape[2:]) != heads * width or (cache.ndim == 5 and cache.shape[1] != heads):
        expected = f"be tiled as (blocks, {heads * width}/c, block size, c) when `cache_mode` is 'PA_NZ'"
        raise ConstraintError(name, expected, f"shape {tuple(cache.shape)}")
    return rows


@npu_op()
def scatter_update(self: Tensor, indices: Tensor, updates: Tensor, axis: int) -> Tensor:
    """A copy of `self` with `updates[b]` written along `axis`, from position `indices[b]`.

    If `indices` is (B, 2), each row gives the batch entry and then the position.
    """
    return _write_runs(self.clone(), indices, updates, axis)


@npu_op(writes=["self"])
def scatter_update_(self: Tensor, indices: Tensor, updates: Tensor, axis: int) -> Tensor:
    """`scatter_update` in place."""
    return _write_runs(self, indices, updates, axis)


def _write_runs(target: Tensor, indices: Tensor, updates: Tensor, axis: int) -> Tensor:
    check_kind("self", target, [*FLOATS, torch.int8, torch.int32], 2, 8)
    check_kind("updates", updates, [target.dtype], target.ndim, target.ndim)
    if checked_axis("axis", axis, target) == 0:
        raise ConstraintError("axis", "not be the batch axis", axis)
    runs, new = target.movedim(axis, 1), updates.movedim(axis, 1)
    (entries, positions), (count, length) = runs.shape[:2], new.shape[:2]
    if new.shape[2:] != runs.shape[2:] or count > entries or length > positions:
        expected = f"have the shape of `self`, {tuple(target.shape)}, or be shorter on axes 0 and {axis}"
        raise ConstraintError("updates", expected, tuple(updates.shape))
    check_tensor("indices", indices, INDICES, (count,), (count, 2))
    if not has_values(target):
        return target
    batch, starts = (
        indices.long().T if indices.ndim == 2 else (torch.arange(count, device="cpu"), indices.long())
    )
    check_indices("indices", batch, entries)
    check_indices("indices", starts, positions - length + 1)
    places = starts[:, None] + torch.arange(length, device="cpu")
    if indices.ndim == 2:
        check_distinct("indices", batch[:, None] * positions + places)
    _put(runs, (batch[:, None], places), new)
    return target


@npu_op(left_out=("reduce", "round_mode"))
def npu_quant_scatter(
    self: Tensor,
    indices: Tensor,
    updates: Tensor,
    quant_scales: Tensor,
    quant_zero_points: Tensor | None = None,
    axis: int = -2,
    quant_axis: int = -1,
    reduce: str = "update",
    dst_type: torch.dtype | None = None,
    round_mode: str = "rint",
) -> Tensor:
    """`scatter_update` of `updates / quant_scales + quant_zero_points`, rounded to int8."""
    codes = _quantised(self, updates, quant_scales, quant_zero_points, axis, quant_axis, dst_type)
    return _write_runs(self.clone(), indices, codes, axis)


@npu_op(left_out=("reduce", "round_mode"), writes=["self"])
def npu_quant_scatter_(
    self: Tensor,
    indices: Tensor,
    updates: Tensor,
    quant_scales: Tensor,
    quant_zero_points: Tensor | None = None,
    axis: int = -2,
    quant_axis: int = -1,
    reduce: str = "update",
    dst_type: torch.dtype | None = None,
    round_mode: str = "rint",
) -> Tensor:
    """`npu_quant_scatter` in place."""
    codes = _quantised(self, updates, quant_scales, quant_zero_points, axis, quant_axis, dst_type)
    return _write_runs(self, indices, codes, axis)


def _quantised(
    target: Tensor,
    updates: Tensor,
    scales: Tensor,
    zero_points: Tensor | None,
    axis: int,
    quant_axis: int,
    dst_type: torch.dtype | None,
) -> Tensor:
    check_kind("self", target, [torch.int8], 3, 8)
    check_kind("updates", updates, HALF_FLOATS, target.ndim, target.ndim)
    if checked_axis("axis", axis, target) in (0, target.ndim - 1):
        raise ConstraintError("axis", "be neither the first axis nor the last", axis)
    check_choice("quant_axis", quant_axis, [-1, target.ndim - 1])
    check_choice("dst_type", dst_type, [None, torch.int8], "(other types are not emulated)")
    check_dtype("quant_scales", scales, [torch.float32, torch.bfloat16])
    check_dtype("quant_zero_points", zero_points, [torch.int32, torch.bfloat16])
    for name, vector in (("quant_scales", scales), ("quant_zero_points", zero_points)):
        if vector is not None and vector.numel() != updates.shape[-1]:
            raise ConstraintError(name, f"have {updates.shape[-1]} elements", f"shape {tuple(vector.shape)}")
    values = updates.float().div_(scales.float().flatten())
    return INT8.round(
        "updates", values if zero_points is None else values.add_(zero_points.float().flatten())
    )


@npu_op()
def npu_scatter_nd_update(self: Tensor, indices: Tensor, updates: Tensor) -> Tensor:
    """A copy of `self` in which each vector of `indices` addresses a slice that `updates` replaces."""
    return _write_slices(self.clone(), indices, updates)


@npu_op(writes=["self"])
def npu_scatter_nd_update_(self: Tensor, indices: Tensor, updates: Tensor) -> Tensor:
    """`npu_scatter_nd_update` in place."""
    return _write_slices(self, indices, updates)


def _write_slices(target: Tensor, indices: Tensor, updates: Tensor) -> Tensor:
    check_dtype("self", target, [*FLOATS, torch.bool, torch.int8, torch.int64])
    check_dtype("indices", indices, INDICES)
    check_rank("indices", indices, 2)
    addressed = indices.shape[-1]
    if not 1 <= addressed <= target.ndim:
        expected = f"have a last axis of 1 to {target.ndim}, the rank of `self`"
        raise ConstraintError("indices", expected, f"shape {tuple(indices.shape)}")
    check_tensor("updates", updates, [target.dtype], (*indices.shape[:-1], *target.shape[addressed:]))
    if not has_values(target):
        return target
    coordinates = indices.long().unbind(-1)
    places = torch.zeros_like(coordinates[0])
    for coordinate, size in zip(coordinates, target.shape, strict=False):
        check_indices("indices", coordinate, size)
        places = places * size + coordinate
    check_distinct("indices", places)
    _put(target, coordinates, updates)
    return target


def _put(target: Tensor, places: tuple[Tensor, ...], values: Tensor) -> None:
    """`target[places] = values`. torch moves an element at a time, so rows go as the widest type there is."""
    if len(places) < target.ndim and _fits_wide(target) and _fits_wide(values):
        target, values = target.view(_WIDEST), values.view(_WIDEST)
    target.index_put_(places, values)


def _fits_wide(tensor: Tensor) -> bool:
    *strides, last_stride = tensor.stride()
    steps = (tensor.shape[-1], tensor.storage_offset(), *strides)
    return last_stride == 1 and math.gcd(*steps) * tensor.itemsize % _WIDEST.itemsize == 0
