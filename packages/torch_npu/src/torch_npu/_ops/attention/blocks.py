"""Attention and its derivative in float32, a block of queries at a time, so that memory stays linear.

Operands are (B, S, N, D), and all sequences of a call have one length. The query heads that share a key
head are stacked as rows of one matrix, so that no key is repeated.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from torch_npu._ops.attention.masks import Visibility

_BLOCK_SCORES = 2**20
# Fewer rows than this would make the products bound by reading the keys.
_LEAST_BLOCK = 32


class Attended(NamedTuple):
    """The result, and each query's largest score and sum of `exp(score - largest)`."""

    result: Tensor
    largest: Tensor
    total: Tensor


class _Block(NamedTuple):
    rows: slice
    columns: slice
    scaled_queries: Tensor
    exponentials: Tensor
    largest: Tensor
    total: Tensor

    @property
    def divisor(self) -> Tensor:
        # The sum is at least 1, unless the query sees no key.
        return self.total.clamp(min=1)


def attend(
    query: Tensor, key: Tensor, value: Tensor, scale: float, seen: Visibility, batch: slice
) -> Attended:
    """`batch` is the place of these sequences in the mask."""
    result = query.new_zeros((*query.shape[:3], value.shape[3]))
    largest = query.new_full(query.shape[:3], -torch.inf, dtype=torch.float32)
    total = torch.zeros_like(largest)
    keys, values = _by_head(key), _by_head(value)
    for block in _blocks(query, keys, scale, seen, batch):
        _store(
            result[:, block.rows],
            _weighted_sum(block.exponentials, values[:, :, block.columns]).div_(block.divisor),
        )
        _store(largest[:, block.rows, :, None], block.largest)
        _store(total[:, block.rows, :, None], block.total)
    return Attended(result, largest, total)


def attention_gradients(
    grad: Tensor, query: Tensor, key: Tensor, value: Tensor, scale: float, seen: Visibility, batch: slice
) -> tuple[Tensor, Tensor, Tensor]:
    keys, values = _by_head(key), _by_head(value)
    of_query, of_keys, of_values = torch.zeros_like(query), torch.zeros_like(keys), torch.zeros_like(values)
    for block in _blocks(query, keys, scale, seen, batch):
        weights = block.exponentials.div_(block.divisor)
        of_result = _stacked(grad[:, block.rows], keys.shape[1])
        of_values[:, :, block.columns] += weights.mT @ of_result
        of_scores = (of_result @ values[:, :, block.columns].mT).mul_(weights)
        of_scores.sub_(weights.mul_(of_scores.sum(dim=-1, keepdim=True)))
        of_keys[:, :, block.columns] += of_scores.mT @ block.scaled_queries
        _store(of_query[:, block.rows], (of_scores @ keys[:, :, block.columns]).mul_(scale))
    return of_query, of_keys.transpose(1, 2), of_values.transpose(1, 2)


def _blocks(query: Tensor, keys: Tensor, scale: float, seen: Visibility, batch: slice) -> Iterator[_Block]:
    count, length, heads, _ = query.shape
    key_heads, key_count = keys.shape[1:3]
    low, high = seen.band(length, key_count)
    height = max(_LEAST_BLOCK, _BLOCK_SCORES // max(1, count * heads * key_count))
    for start in range(0, length, height):
        rows = slice(start, min(start + height, length))
        columns = slice(max(0, start + low), min(key_count, rows.stop + high))
        if columns.start >= columns.stop or low > high:
            continue
        queries = _stacked(query[:, rows], key_heads) * scale
        scores = queries @ keys[:, :, columns].mT
        by_head = scores.view(count, heads, rows.stop - start, -1)
        _hide_outside_band(by_head, low + start - columns.start, high + start - columns.start)
        if seen.mask is not None:
            mask = seen.mask if len(seen.mask) == 1 else seen.mask[batch]
            by_head.masked_fill_(mask[:, :, rows, columns].bool(), -torch.inf)
        largest = scores.amax(dim=-1, keepdim=True)
        scores.sub_(largest.masked_fill(largest == -torch.inf, 0)).exp_()
        yield _Block(rows, columns, queries, scores, largest, scores.sum(dim=-1, keepdim=True))


def _weighted_sum(weights: Tensor, values: Tensor) -> Tensor:
    total = weights @ values
    if total.sum().isfinite():
        return total
    # Zero times NaN is NaN, yet a hidden value must not reach the query, whatever it holds.
    is_broken = ~values.isfinite()
    is_reached = (weights != 0).float() @ is_broken.float() > 0
    return torch.where(is_reached, total, weights @ values.masked_fill(is_broken, 0))


def _hide_outside_band(scores: Tensor, low: int, high: int) -> None:
    """Keep `low <= column - row <= high`. Only columns near the two edges can break that."""
    height, width = scores.shape[-2:]
    for start, stop in ((0, min(width, low + height - 1)), (max(0, high + 1), width)):
        if start < stop:
            distance = torch.arange(start, stop, device="cpu") - torch.arange(height, device="cpu")[:, None]
            scores[..., start:stop].masked_fill_((distance < low) | (distance > high), -torch.inf)


def _by_head(tensor: Tensor) -> Tensor:
    return tensor.transpose(1, 2).to(torch.float32, memory_format=torch.contiguous_format)


def _stacked(rows: Tensor, key_heads: int) -> Tensor:
    count, height, heads, width = rows.shape
    return _by_head(rows).reshape(count, key_heads, heads // key_heads * height, width)


def _store(rows: Tensor, stacked: Tensor) -> None:
    by_head = rows.transpose(1, 2)
    by_head.copy_(stacked.view(by_head.shape))
