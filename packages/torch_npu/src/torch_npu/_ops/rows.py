"""Walking a matrix in cache-sized blocks of rows, each row with the scale of its group."""

from collections.abc import Iterator

import torch
from torch import Tensor

from torch_npu._ops.checks import ConstraintError, has_values

# 1 MiB of float32: every pass after the first stays in cache, yet outweighs the cost of its call.
BLOCK_ELEMENTS = 2**18


def check_group_index(group_index: Tensor, row_count: int) -> None:
    """Check that a non-empty vector holds the end rows of groups that cover every row."""
    if not has_values(group_index):
        return
    if group_index[0] < 0:
        raise ConstraintError("group_index", "not be negative", int(group_index[0]))
    falls = (group_index[1:] < group_index[:-1]).nonzero()
    if len(falls):
        before, after = group_index[int(falls[0]) :][:2].tolist()
        raise ConstraintError("group_index", "never decrease", f"{before} and then {after}")
    if int(group_index[-1]) != row_count:
        raise ConstraintError(
            "group_index", f"end with the number of rows, {row_count}", int(group_index[-1])
        )


def scaled_blocks(
    matrix: Tensor, scales: Tensor | None, group_index: Tensor | None
) -> Iterator[tuple[slice, Tensor]]:
    """Yield each block's rows and their float32 values, times the `scales` row of their group.

    Without `group_index`, `scales` is one vector for all rows. Every block is yielded in the same
    buffer, which the caller may overwrite.
    """
    if not has_values(matrix) or matrix.numel() == 0:
        return
    row_count, width = matrix.shape
    height = min(row_count, max(1, BLOCK_ELEMENTS // width))
    buffer = matrix.new_empty((height, width), dtype=torch.float32)
    factors = None if scales is None else _block_scales(scales, group_index, row_count, height)
    for start in range(0, row_count, height):
        rows = slice(start, start + height)
        values = buffer[: row_count - start].copy_(matrix[rows])
        yield rows, values if factors is None else values.mul_(next(factors))


def _block_scales(
    scales: Tensor, group_index: Tensor | None, row_count: int, height: int
) -> Iterator[Tensor]:
    """For each block, one float32 vector if its rows share a group, or else one for each row."""
    if group_index is None:
        scales, group_index = scales[None], scales.new_tensor([row_count], dtype=torch.int64)
    ends = group_index.contiguous()
    starts = torch.arange(0, row_count, height, device=ends.device)
    last_rows = (starts + height).clamp_(max=row_count) - 1
    edge_groups = torch.searchsorted(ends, torch.stack([starts, last_rows], dim=1).to(ends.dtype), right=True)

    gathered = scales.new_empty((height, scales.shape[1]))
    widened = gathered.float()
    for start, (first_group, last_group) in zip(starts.tolist(), edge_groups.tolist(), strict=True):
        if first_group == last_group:
            yield scales[first_group].float()
        else:
            rows = torch.arange(start, min(start + height, row_count), dtype=ends.dtype, device=ends.device)
            groups = torch.searchsorted(ends, rows, right=True)
            picked = torch.index_select(scales, 0, groups, out=gathered[: len(rows)])
            yield widened[: len(rows)].copy_(picked)
