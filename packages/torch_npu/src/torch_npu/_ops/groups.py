"""Lists that give each expert a run of rows, and may leave the last rows unused."""

from collections.abc import Iterator
from itertools import accumulate, pairwise

import torch
from torch import Tensor

from torch_npu._ops.checks import ConstraintError, check_kind, has_values


def group_counts(name: str, groups: Tensor, rows: int, *, are_ends: bool = False) -> list[int]:
    """The size of each group, given as counts or as running ends. Empty while tracing."""
    check_kind(name, groups, [torch.int64], 1, 1)
    if not has_values(groups):
        return []
    entries = groups.tolist()
    counts = [end - start for start, end in pairwise([0, *entries])] if are_ends else entries
    if min(counts, default=0) < 0:
        expected = "hold running ends that never decrease from 0" if are_ends else "hold no negative count"
        raise ConstraintError(name, expected, f"a group of {min(counts)} rows")
    if sum(counts) > rows:
        raise ConstraintError(name, f"cover at most the {rows} rows that there are", sum(counts))
    return counts


def group_runs(counts: list[int]) -> Iterator[tuple[int, slice]]:
    """The number and the rows of each group that is not empty."""
    for group, (start, end) in enumerate(pairwise(accumulate(counts, initial=0))):
        if end > start:
            yield group, slice(start, end)
