"""Attention for training, with gradients."""

from typing import Any, NamedTuple

from torch import Tensor

from torch_npu._ops.attention import masks, sequences
from torch_npu._ops.attention.blocks import attend, attention_gradients
from torch_npu._ops.attention.sequences import Span, heads_view
from torch_npu._ops.checks import (
    FLOATS,
    ConstraintError,
    check_between,
    check_choice,
    check_dtype,
    has_values,
    required,
)
from torch_npu._ops.gradients import Derivative
from torch_npu._ops.registry import npu_op
from torch_npu._ops.schema import Lengths

_LAYOUTS = ("BSH", "SBH", "BSND", "BNSD", "TND")
_STATISTIC_COPIES = 8


class _Plan(NamedTuple):
    views: tuple[Tensor, Tensor, Tensor]
    seen: masks.Visibility
    spans: list[tuple[Span, Span]]


def _plan(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    heads: int,
    layout: str,
    mask: Tensor | None,
    sparse_mode: int,
    window: tuple[int, int],
    ends: tuple[list[int] | None, list[int] | None],
) -> _Plan:
    queries = heads_view("query", query, layout, heads)
    width = queries.shape[3]
    if width == 0:
        raise ConstraintError("query", "have heads that are not empty", f"shape {tuple(query.shape)}")
    key_heads = max(1, key.shape[-1] // width) if layout.endswith("H") and key.ndim else None
    keys, values = heads_view("key", key, layout, key_heads), heads_view("value", value, layout, key_heads)
    sequences.check_heads(queries, keys, values)
    sequences.check_batch(queries, keys)
    seen = masks.visibility(mask, sparse_mode, *window, heads)
    joined = layout == "TND"
    query_ends, key_ends = ends[0] or [], ends[1] or []
    if joined and queries.shape[1] != 0:
        required("actual_seq_qlen", ends[0], "in layout TND")
        required("actual_seq_kvlen", ends[1], "in layout TND")
    if not has_values(query):
        return _Plan((queries, keys, values), seen, [])
    if joined:
        count = sequences.sequence_count(query_ends, key_ends)
        query_lengths = sequences.lengths_from_ends("actual_seq_qlen", query_ends, count, queries.shape[1])
        key_lengths = sequences.lengths_from_ends("actual_seq_kvlen", key_ends, count, keys.shape[1])
    else:
        query_lengths, key_lengths = [queries.shape[1]] * len(queries), [keys.shape[1]] * len(keys)
    seen.check_covers(query_lengths, key_lengths, len(query_ends) if joined else 0)
    return _Plan((queries, keys, values), seen, sequences.spans(query_lengths, key_lengths, joined))


@npu_op()
def _fusion_attention_backward(
    grad: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    heads: int,
    layout: str,
    mask: Tensor | None,
    scale: float,
    sparse_mode: int,
    before: int,
    after: int,
    query_ends: Lengths,
    key_ends: Lengths,
) -> tuple[Tensor, Tensor, Tensor]:
    plan = _plan(query, key, value, heads, layout, mask, sparse_mode, (before, after), (query_ends, key_ends))
    queries, keys, values = plan.views
    grads = heads_view("grad", grad, layout, heads)
    results, views = zip(*(sequences.new_result(v, v.shape[3], layout) for v in plan.views), strict=True)
    for rows, columns in plan.spans:
        operands = (rows.of(grads), rows.of(queries), columns.of(keys), columns.of(values))
        found = attention_gradients(*operands, scale, plan.seen, rows.batch)
        for span, view, gradient in zip((rows, columns, columns), views, found, strict=True):
            span.of(view).copy_(gradient)
    return results[0], results[1], results[2]


def _gradients(grad: Tensor, call: Any, others: tuple[Tensor, ...]) -> tuple[Tensor, Tensor, Tensor]:
    return _fusion_attention_backward(
        grad,
        call.query,
        call.key,
        call.value,
        call.head_num,
        call.input_layout,
        call.atten_mask,
        call.scale,
        call.sparse_mode,
        call.pre_tockens,
        call.next_tockens,
        call.actual_seq_qlen,
        call.actual_seq_kvlen,
    )


@npu_op(
    left_out=("pse", "padding_mask", "keep_prob", "prefix", "sink", "dropout_mask"),
    derivative=Derivative(("query", "key", "value"), _gradients),
)
def npu_fusion_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    head_num: int,
    input_layout: str,
    pse: Tensor | None = None,
    padding_mask: Tensor | None = None,
    atten_mask: Tensor | None = None,
    scale: float = 1.0,
    keep_prob: float = 1.0,
    pre_tockens: int = 2147483647,
    next_tockens: int = 2147483647,
    inner_precise: int = 0,
    prefix: list[int] | None = None,
    actual_seq_qlen: Lengths = None,
    actual_seq_kvlen: Lengths = None,
    sparse_mode: int = 0,
    gen_mask_parallel: bool = True,
    sync: bool = False,
    softmax_layout: str = "",
    sink: Tensor | None = None,
    dropout_mask: Tensor | None = None,
    seed: int = 0,
    offset: int = 0,
) -> tuple[Tensor, Tensor, Tensor, Tensor, int, int, int]:
    """Return the attention, each query's largest score and sum of exponentials, and four placeholders.

    `scale` defaults to 1, and True in `atten_mask` **hides** a key. Without a mask nothing is hidden.
    """
    check_choice("input_layout", input_layout, _LAYOUTS)
    check_choice("softmax_layout", softmax_layout, ["", "NTD", "TND"])
    check_between("head_num", head_num, 1)
    check_dtype("query", query, FLOATS)
    for name, operand in (("key", key), ("value", value)):
        check_dtype(name, operand, [query.dtype], "like `query`")
    masks.check_options(atten_mask, sparse_mode, inner_precise)
    window, ends = (pre_tockens, next_tockens), (actual_seq_qlen, actual_seq_kvlen)
    plan = _plan(query, key, value, head_num, input_layout, atten_mask, sparse_mode, window, ends)

    queries, keys, values = plan.views
    result, result_view = sequences.new_result(queries, values.shape[3], input_layout)
    statistics = [sequences.new_statistic(queries) for _ in range(2)]
    joined = input_layout == "TND"
    for rows, columns in plan.spans:
        found = attend(rows.of(queries), columns.of(keys), columns.of(values), scale, plan.seen, rows.batch)
        rows.of(result_view).copy_(found.result)
        for statistic, part in zip(statistics, (found.largest, found.total), strict=True):
            by_head = joined and softmax_layout != "TND"
            rows.of(statistic).copy_(part.mT.reshape(part.shape) if by_head else part)
    largest, total = (
        (s[0] if joined else s.mT)[..., None].repeat_interleave(_STATISTIC_COPIES, dim=-1) for s in statistics
    )
    return result, largest, total, query.new_empty(0), 0, 0, 0
