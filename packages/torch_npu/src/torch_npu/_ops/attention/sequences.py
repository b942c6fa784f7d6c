"""Finding the sequences in an operand. Every layout is viewed as (B, S, N, D), with B = 1 for "TND"."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby, pairwise

import torch
from torch import Tensor

from torch_npu._ops.checks import ConstraintError, check_rank, check_shape

# Sequences are taken together up to this many positions, which bounds their float32 copies.
_RUN_POSITIONS = 2048


def heads_view(name: str, tensor: Tensor, layout: str, heads: int | None) -> Tensor:
    """View `tensor` as (B, S, N, D). Only layouts with an N axis can do without `heads`."""
    check_rank(name, tensor, len(layout), len(layout))
    if layout.endswith("H"):
        if not heads or tensor.shape[2] % heads:
            raise ConstraintError(
                name, f"have a last axis that holds {heads} heads", f"shape {tuple(tensor.shape)}"
            )
        tensor = tensor.unflatten(2, (heads, tensor.shape[2] // heads))
    view = tensor[None] if layout == "TND" else tensor.transpose(1, 2) if layout == "BNSD" else tensor
    if heads is not None and view.shape[2] != heads:
        raise ConstraintError(name, f"have {heads} heads in layout {layout}", view.shape[2])
    return view.transpose(0, 1) if layout == "SBH" else view


def new_result(query: Tensor, width: int, layout: str) -> tuple[Tensor, Tensor]:
    """Zeros in `layout`, and their view, for a `query` that is already viewed as (B, S, N, D)."""
    batch, length, heads, _ = query.shape
    sizes = {"B": batch, "S": length, "T": length, "N": heads, "D": width, "H": heads * width}
    result = query.new_zeros([sizes[axis] for axis in layout])
    return result, heads_view("result", result, layout, heads)


def check_heads(query: Tensor, key: Tensor, value: Tensor, names: tuple[str, str] = ("key", "value")) -> None:
    """Check the last two axes, N and D, and that keys and values agree in the others."""
    (heads, width), key_heads = query.shape[-2:], key.shape[-2]
    if key_heads == 0 or heads % key_heads:
        raise ConstraintError(names[0], f"have a number of heads that divides the query's {heads}", key_heads)
    if key.shape[-1] != width:
        raise ConstraintError(names[0], f"have heads of width {width}, like `query`", key.shape[-1])
    if value.shape[-1] > width:
        raise ConstraintError(names[1], f"have heads no wider than the keys' {width}", value.shape[-1])
    when = f"to match `{names[0]}`, when both are split into heads"
    check_shape(names[1], value, [(*key.shape[:-1], value.shape[-1])], when)


def check_batch(query: Tensor, key: Tensor) -> None:
    if key.shape[0] != query.shape[0]:
        raise ConstraintError("key", f"hold {query.shape[0]} sequences, like `query`", key.shape[0])


def sequence_count(*running_ends: list[int]) -> int:
    """How many sequences the lists describe, without their trailing zeros."""
    return max((i + 1 for ends in running_ends for i, end in enumerate(ends) if end), default=0)


def lengths_from_ends(name: str, ends: list[int], count: int, total: int) -> list[int]:
    lengths = [end - start for start, end in pairwise([0, *ends[:count]])]
    if len(lengths) < count or min(lengths, default=0) < 0 or sum(lengths) > total:
        expected = f"hold the running ends of {count} sequences, never decreasing and at most {total}"
        raise ConstraintError(name, expected, ends)
    return lengths


def plain_lengths(name: str, given: list[int] | None, count: int, most: int) -> list[int]:
    lengths = [most] * count if given is None else given * count if len(given) == 1 else given[:count]
    if len(lengths) < count or not all(0 <= length <= most for length in lengths):
        raise ConstraintError(name, f"hold {count} lengths, or one for all, each from 0 to {most}", given)
    return lengths


@dataclass(frozen=True)
class Span:
    """Where neighbouring sequences of one length lie. `start` is their first row, if they are joined."""

    batch: slice
    length: int
    start: int | None

    def of(self, tensor: Tensor) -> Tensor:
        """Their view in a tensor whose first axes are B and S."""
        if self.start is None:
            return tensor[self.batch, : self.length]
        count = self.batch.stop - self.batch.start
        return tensor[0, self.start : self.start + count * self.length].unflatten(0, (count, self.length))


def spans(query_lengths: Sequence[int], key_lengths: Sequence[int], joined: bool) -> list[tuple[Span, Span]]:
    """The queries and keys of each run of sequences that can be computed as one batch."""
    found = []
    first = query_start = key_start = 0
    for (queries, keys), run in groupby(zip(query_lengths, key_lengths, strict=True)):
        end = first + len(list(run))
        while first < end:
            count = min(end - first, max(1, _RUN_POSITIONS // max(queries, keys, 1)))
            batch = slice(first, first + count)
            if queries:
                starts = (query_start, key_start) if joined else (None, None)
                found.append((Span(batch, queries, starts[0]), Span(batch, keys, starts[1])))
            first, query_start, key_start = (
                batch.stop,
                query_start + count * queries,
                key_start + count * keys,
            )
    return found


def new_statistic(query: Tensor) -> Tensor:
    """A float32 zero for each query and head, (B, S, N)."""
    return query.new_zeros(query.shape[:3], dtype=torch.float32)
