"""Reading a paged KV cache, and one decoding step over it."""

import torch
from torch import Tensor

from torch_npu._ops.attention import sequences
from torch_npu._ops.attention.blocks import attend
from torch_npu._ops.attention.masks import Visibility
from torch_npu._ops.attention.sequences import Span
from torch_npu._ops.checks import (
    HALF_FLOATS,
    ConstraintError,
    check_indices,
    check_kind,
    check_shape,
    check_tensor,
    has_values,
)
from torch_npu._ops.registry import npu_op
from torch_npu._ops.schema import HostTensor


def pages_view(name: str, cache: Tensor, block_size: int, heads: int) -> Tensor:
    """View a cache of rank 3, 4 or 5 as (blocks, block size, N, D/c, c)."""
    pages = None
    if cache.ndim == 3 and cache.shape[2] % heads == 0:
        pages = cache.unflatten(2, (heads, 1, cache.shape[2] // heads))
    elif cache.ndim in (4, 5):
        pages = (cache if cache.ndim == 5 else cache[:, :, None]).movedim(3, 1)
    if pages is None or pages.shape[1:3] != (block_size, heads):
        expected = (
            f"be a cache of (blocks, {block_size}, {heads} × D), (blocks, {heads}, {block_size}, D) or "
            f"(blocks, {heads}, D/c, {block_size}, c), by `block_size` and `num_key_value_heads`"
        )
        raise ConstraintError(name, expected, f"shape {tuple(cache.shape)}")
    return pages


def check_table(table: Tensor, pages: Tensor, lengths: list[int]) -> None:
    """Check the entries that will be read, and no others."""
    blocks, block_size = pages.shape[:2]
    starts = torch.arange(table.shape[1], device="cpu") * block_size
    is_read = starts < starts.new_tensor(lengths)[:, None]
    check_indices("block_table", table[: len(lengths)][is_read], blocks)


def read_pages(pages: Tensor, table: Tensor, span: Span) -> Tensor:
    """The (B, S, N, D) keys or values of a span, from pages whose first axes are the block and the row."""
    blocks = table[span.batch, : -(-span.length // pages.shape[1])]
    rows = pages.index_select(0, blocks.flatten()).flatten(3)
    return rows.reshape(len(blocks), blocks.shape[1] * pages.shape[1], *rows.shape[2:])[:, : span.length]


@npu_op(writes=["out"])
def _npu_paged_attention(
    query: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    num_kv_heads: int,
    num_heads: int,
    scale_value: float,
    block_table: Tensor,
    context_lens: HostTensor,
    out: Tensor,
    *,
    workspace: Tensor | None = None,
) -> None:
    """Write to `out` the attention of one query for each sequence. `context_lens` is on the host."""
    check_kind("query", query, HALF_FLOATS, 3, 3)
    count, _, width = query.shape
    check_shape("query", query, [(count, num_heads, width)], "by `num_heads`")
    for name, cache in (("key_cache", key_cache), ("value_cache", value_cache)):
        check_kind(name, cache, [query.dtype], 4, 4)
        check_shape(name, cache, [(*cache.shape[:2], num_kv_heads, cache.shape[3])], "by `num_kv_heads`")
    if key_cache.shape[1] == 0:
        raise ConstraintError(
            "key_cache", "have blocks that are not empty", f"shape {tuple(key_cache.shape)}"
        )
    sequences.check_heads(query, key_cache, value_cache, ("key_cache", "value_cache"))
    check_kind("block_table", block_table, [torch.int32], 2, 2)
    check_shape("block_table", block_table, [(count, block_table.shape[1])], "with a row for each sequence")
    check_tensor("context_lens", context_lens, [torch.int32], (count,))
    check_tensor("out", out, [query.dtype], (count, num_heads, value_cache.shape[3]))
    if not has_values(query):
        return
    capacity = block_table.shape[1] * key_cache.shape[1]
    lengths = sequences.plain_lengths("context_lens", context_lens.tolist(), count, capacity)
    check_table(block_table, key_cache, lengths)
    for rows, columns in sequences.spans([1] * count, lengths, joined=False):
        keys, values = (read_pages(cache, block_table, columns) for cache in (key_cache, value_cache))
        found = attend(rows.of(query[:, None]), keys, values, scale_value, Visibility(), rows.batch)
        rows.of(out[:, None]).copy_(found.result)
