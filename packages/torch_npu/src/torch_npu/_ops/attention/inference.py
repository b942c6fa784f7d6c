"""Attention for inference, over plain or paged keys and values, which may be int8."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from torch_npu._ops.attention import masks, sequences
from torch_npu._ops.attention.blocks import attend
from torch_npu._ops.attention.paged import check_table, pages_view, read_pages
from torch_npu._ops.attention.sequences import Span, heads_view
from torch_npu._ops.checks import (
    HALF_FLOATS,
    ConstraintError,
    check_absent,
    check_between,
    check_choice,
    check_dtype,
    check_kind,
    has_values,
    required,
)
from torch_npu._ops.registry import npu_op
from torch_npu._ops.schema import Lengths

_LAYOUTS = ("BSH", "BSND", "BNSD", "TND", "BNSD_BSND")
_LEFT_OUT = (
    "pse_shift",
    "dequant_scale1",
    "quant_scale1",
    "dequant_scale2",
    "quant_scale2",
    "quant_offset2",
    "antiquant_scale",
    "antiquant_offset",
    "query_padding_size",
    "kv_padding_size",
    "key_shared_prefix",
    "value_shared_prefix",
    "actual_shared_prefix_len",
    "query_rope",
    "key_rope",
    "key_rope_antiquant_scale",
    "antiquant_mode",
    "key_antiquant_mode",
    "value_antiquant_mode",
)


@npu_op(left_out=_LEFT_OUT)
def npu_fused_infer_attention_score(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    pse_shift: Tensor | None = None,
    atten_mask: Tensor | None = None,
    actual_seq_lengths: Lengths = None,
    actual_seq_lengths_kv: Lengths = None,
    dequant_scale1: Tensor | None = None,
    quant_scale1: Tensor | None = None,
    dequant_scale2: Tensor | None = None,
    quant_scale2: Tensor | None = None,
    quant_offset2: Tensor | None = None,
    antiquant_scale: Tensor | None = None,
    antiquant_offset: Tensor | None = None,
    key_antiquant_scale: Tensor | None = None,
    key_antiquant_offset: Tensor | None = None,
    value_antiquant_scale: Tensor | None = None,
    value_antiquant_offset: Tensor | None = None,
    block_table: Tensor | None = None,
    query_padding_size: Tensor | None = None,
    kv_padding_size: Tensor | None = None,
    key_shared_prefix: Tensor | None = None,
    value_shared_prefix: Tensor | None = None,
    actual_shared_prefix_len: Lengths = None,
    query_rope: Tensor | None = None,
    key_rope: Tensor | None = None,
    key_rope_antiquant_scale: Tensor | None = None,
    num_heads: int = 1,
    scale: float = 1.0,
    pre_tokens: int = 2147483647,
    next_tokens: int = 2147483647,
    input_layout: str = "BSH",
    num_key_value_heads: int = 0,
    sparse_mode: int = 0,
    inner_precise: int = 0,
    block_size: int = 0,
    antiquant_mode: int = 0,
    key_antiquant_mode: int = 0,
    value_antiquant_mode: int = 0,
    softmax_lse_flag: bool = False,
) -> tuple[Tensor, Tensor]:
    """Return the attention and, with `softmax_lse_flag`, each query's log-sum-exp.

    `scale` defaults to 1, and True in `atten_mask` **hides** a key. In layout "TND" the lists hold running
    ends, but with a `block_table` those of the keys are always plain lengths.
    """
    check_choice("input_layout", input_layout, _LAYOUTS)
    layout, result_layout = input_layout.split("_")[0], input_layout.split("_")[-1]
    joined = layout == "TND"
    check_between("num_heads", num_heads, 1)
    check_between("num_key_value_heads", num_key_value_heads, 0)
    key_heads = num_key_value_heads or num_heads
    check_dtype("query", query, HALF_FLOATS)
    check_dtype("key", key, [query.dtype, torch.int8])
    check_dtype("value", value, [key.dtype], "like `key`")
    masks.check_options(atten_mask, sparse_mode, inner_precise)
    queries = heads_view("query", query, layout, num_heads)
    if block_table is not None:
        check_kind("block_table", block_table, [torch.int32], 2, 2)
        check_between("block_size", block_size, 1)

    def view(name: str, tensor: Tensor) -> Tensor:
        if block_table is None:
            return heads_view(name, tensor, layout, key_heads)
        return pages_view(name, tensor, block_size, key_heads)

    keys = _Source("key", view("key", key), block_table, key_antiquant_scale, key_antiquant_offset)
    values = _Source(
        "value", view("value", value), block_table, value_antiquant_scale, value_antiquant_offset
    )
    _check_sources(queries, keys, values)
    is_step = not joined and queries.shape[1] == 1
    if is_step:
        seen = _step_visibility(atten_mask, sparse_mode, queries)
    else:
        if sparse_mode:
            required("atten_mask", atten_mask, f"when `sparse_mode` is {sparse_mode}")
        if atten_mask is not None and atten_mask.ndim == 3:
            atten_mask = atten_mask[:, None]
        seen = masks.visibility(atten_mask, sparse_mode, pre_tokens, next_tokens, num_heads)
    if joined and queries.shape[1] != 0:
        required("actual_seq_lengths", actual_seq_lengths, "in layout TND")
    if (joined or block_table is not None) and queries.numel() != 0:
        required("actual_seq_lengths_kv", actual_seq_lengths_kv, "in layout TND or with a `block_table`")

    result, result_view = sequences.new_result(queries, values.width, result_layout)
    lse = sequences.new_statistic(queries)
    if has_values(query):
        listed = None if is_step else actual_seq_lengths
        query_lengths, key_lengths = _lengths(queries, keys, listed, actual_seq_lengths_kv, joined)
        seen.check_covers(query_lengths, key_lengths, len(listed or ()) if joined else 0)
        for rows, columns in sequences.spans(query_lengths, key_lengths, joined):
            found = attend(
                rows.of(queries), keys.read(columns), values.read(columns), scale, seen, rows.batch
            )
            rows.of(result_view).copy_(found.result)
            if softmax_lse_flag:
                rows.of(lse).copy_(found.largest + found.total.log())
    return result, (lse[0] if joined else lse.mT)[..., None] if softmax_lse_flag else lse.new_zeros(1)


@dataclass(frozen=True)
class _Source:
    """Keys or values: (B, S, N, D), or pages if there is a table."""

    name: str
    stored: Tensor
    table: Tensor | None
    scale: Tensor | None
    offset: Tensor | None

    @property
    def width(self) -> int:
        return math.prod(self.stored.shape[3:])

    def outline(self) -> Tensor:
        """A tensor without values that has the shape of `stored`, with each head on one axis."""
        return torch.empty((*self.stored.shape[:3], self.width), device="meta")

    def check_antiquant(self, dtype: torch.dtype) -> None:
        size = self.stored.shape[2] * self.width
        for kind, parameter in (("scale", self.scale), ("offset", self.offset)):
            name = f"{self.name}_antiquant_{kind}"
            if self.stored.dtype != torch.int8:
                check_absent(name, parameter, "unless keys and values are int8")
            elif kind == "scale":
                required(name, parameter, "for int8 keys and values")
            check_dtype(name, parameter, [dtype], "like `query`")
            if parameter is not None and parameter.numel() not in (1, size):
                raise ConstraintError(name, f"have 1 or {size} elements", f"shape {tuple(parameter.shape)}")

    def read(self, span: Span) -> Tensor:
        rows = span.of(self.stored) if self.table is None else read_pages(self.stored, self.table, span)
        if self.scale is None:
            return rows
        values = rows.float()
        shape = (1,) if self.scale.numel() == 1 else rows.shape[2:]
        if self.offset is not None:
            values.add_(self.offset.float().reshape((1,) if self.offset.numel() == 1 else rows.shape[2:]))
        return values.mul_(self.scale.float().reshape(shape))


def _check_sources(queries: Tensor, keys: _Source, values: _Source) -> None:
    sequences.check_heads(queries, keys.outline(), values.outline())
    if keys.table is None:
        sequences.check_batch(queries, keys.stored)
    for source, other in ((keys, values), (values, keys)):
        source.check_antiquant(queries.dtype)
        if other.offset is not None:
            required(
                f"{source.name}_antiquant_offset", source.offset, f"beside `{other.name}_antiquant_offset`"
            )


def _step_visibility(mask: Tensor | None, sparse_mode: int, queries: Tensor) -> masks.Visibility:
    """With one query for each sequence, only a full mask hides anything."""
    if mask is None:
        return masks.Visibility()
    has_row_per_sequence = mask.ndim == 2 and mask.shape[0] == queries.shape[0] and sparse_mode < 2
    if masks.is_compressed(mask) and not has_row_per_sequence:
        return masks.Visibility()
    full = mask[:, None, None] if mask.ndim == 2 else mask[:, None] if mask.ndim == 3 else mask
    return masks.visibility(full, 1, 0, 0, queries.shape[2])


def _lengths(
    queries: Tensor, keys: _Source, for_queries: list[int] | None, for_keys: list[int] | None, joined: bool
) -> tuple[list[int], list[int]]:
    query_name, key_name = "actual_seq_lengths", "actual_seq_lengths_kv"
    count, length = queries.shape[:2]
    if joined:
        key_ends = (for_keys or []) if keys.table is None else []
        count = sequences.sequence_count(for_queries or [], key_ends)
        query_lengths = sequences.lengths_from_ends(query_name, for_queries or [], count, length)
        if keys.table is None:
            return query_lengths, sequences.lengths_from_ends(key_name, key_ends, count, keys.stored.shape[1])
    else:
        query_lengths = sequences.plain_lengths(query_name, for_queries, count, length)
    if keys.table is None:
        return query_lengths, sequences.plain_lengths(key_name, for_keys, count, keys.stored.shape[1])
    if len(keys.table) < count or (len(keys.table) > count and not joined):
        raise ConstraintError("block_table", f"have a row for each of {count} sequences", len(keys.table))
    key_lengths = sequences.plain_lengths(
        key_name, for_keys, count, keys.table.shape[1] * keys.stored.shape[1]
    )
    check_table(keys.table, keys.stored, key_lengths)
    return query_lengths, key_lengths
