"""Cutting NumPy arrays into shards for replicas, and joining them again.

An axis may be negative, and always refers to the unsharded array.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Literal

import numpy as np

__all__ = [
    "handle_negative_axis",
    "pad_axis",
    "repeat",
    "repeat_axis",
    "repeat_shard",
    "shard",
    "shard2D",
    "split2D",
    "squeeze_safe",
    "tensor_parallel_input",
    "tensor_parallel_output",
    "unshard",
    "unshard2D",
    "unshard_arrays",
]


def shard(x: np.ndarray, n: int, axis: int) -> np.ndarray:
    """`n` equal pieces of `x` along `axis`, stacked on a new first axis."""
    return np.stack(_split(x, n, axis))


def unshard(x: np.ndarray, axis: int) -> np.ndarray:
    """The inverse of `shard`: the entries of the first axis, joined along `axis`."""
    return np.concatenate(list(x), axis)


def unshard_arrays(xs: Iterable[np.ndarray], axis: int) -> np.ndarray:
    """`unshard` of pieces that each have a first axis of length 1."""
    pieces = list(xs)
    if len({piece.ndim for piece in pieces}) > 1:
        raise ValueError(f"The pieces must have one rank, but have the shapes {[p.shape for p in pieces]}.")
    return np.concatenate([np.squeeze(piece, 0) for piece in pieces], axis)


def repeat(x: np.ndarray, n: int, axis: int = 0) -> np.ndarray:
    """`n` copies of `x` along a new axis, which is axis `axis` of the result."""
    return np.repeat(np.expand_dims(x, axis), n, axis)


def repeat_axis(x: np.ndarray, n: int, axis: int = 0) -> np.ndarray:
    """`n` copies of `x`, end to end along an axis that it has."""
    return np.concatenate([x] * n, axis)


def split2D(x: np.ndarray, n_1: int, n_2: int, axis_1: int, axis_2: int) -> list[list[np.ndarray]]:
    """Equal blocks of `x`: `[i][j]` is piece `i` of `axis_1` and piece `j` of `axis_2`."""
    return [_split(band, n_2, axis_2) for band in _split(x, n_1, axis_1)]


def shard2D(x: np.ndarray, n_1: int, n_2: int, axis_1: int, axis_2: int) -> np.ndarray:
    """The blocks of `split2D` on a new first axis, with `[i][j]` at `i * n_2 + j`."""
    return np.stack([block for band in split2D(x, n_1, n_2, axis_1, axis_2) for block in band])


def unshard2D(x: np.ndarray, n_1: int, n_2: int, axis_1: int, axis_2: int) -> np.ndarray:
    """The inverse of `shard2D`."""
    if len(x) != n_1 * n_2:
        raise AssertionError(f"{n_1} by {n_2} shards are needed, but there are {len(x)}.")
    return np.concatenate([unshard(x[i * n_2 : (i + 1) * n_2], axis_2) for i in range(n_1)], axis_1)


def repeat_shard(
    x: np.ndarray,
    n_repeats: int,
    n_shards: int,
    shard_axis: int,
    sharded_tensor: Literal["contiguous", "strided"] = "contiguous",
) -> np.ndarray:
    """`shard`, with each shard repeated on the first axis: ABABAB if contiguous, AAABBB if strided."""
    if sharded_tensor not in ("contiguous", "strided"):
        raise ValueError(f"sharded_tensor must be 'contiguous' or 'strided', not {sharded_tensor!r}.")
    shards = shard(x, n_shards, shard_axis)
    return np.repeat(shards, n_repeats, 0) if sharded_tensor == "strided" else repeat_axis(shards, n_repeats)


def tensor_parallel_input(
    input_data: np.ndarray, tp: int, rf: int, repeat_fn: Callable[[np.ndarray, int], np.ndarray] | None = None
) -> np.ndarray:
    """Stream data for `rf` replicas, where each `tp` consecutive replicas get the same row of `(n, *s)`.

    The result is `(n * tp / rf, rf, *s)`, without whichever of those two axes have length 1. If given,
    `repeat_fn(copy, k)` makes the data of each group's replica `k` from a copy shaped `(n, 1, *s)`.
    """
    groups = _data_parallel_groups(tp, rf)
    rows = np.expand_dims(input_data, 1)
    if len(rows) % groups:
        raise ValueError(f"{len(rows)} rows cannot be shared equally among {groups} groups of {tp} replicas.")
    repeats = np.concatenate([repeat_fn(rows.copy(), k) if repeat_fn else rows for k in range(tp)], 1)
    return squeeze_safe(repeats.reshape(len(rows) // groups, rf, *repeats.shape[2:]), (0, 1))


def tensor_parallel_output(
    output_data: np.ndarray,
    num_host_transfers: int,
    tp: int,
    rf: int,
    data_shape: Sequence[int],
    tp_identical: bool = True,
    true_num_host_transfers: int | None = None,
) -> np.ndarray:
    """Stream data from `rf` replicas as `(n, tp, *data_shape)`, or `(n, *data_shape)` if `tp_identical`.

    Only the first `true_num_host_transfers` transfers are kept, if that is given.
    """
    groups = _data_parallel_groups(tp, rf)
    used = output_data.reshape(num_host_transfers, groups, tp, *data_shape)[:true_num_host_transfers]
    rows = used.reshape(len(used) * groups, tp, *data_shape)
    return rows[:, 0] if tp_identical else rows


def pad_axis(x: np.ndarray, n: int, axis: int, value: float = 0) -> np.ndarray:
    """`x`, with `value` added at the end of `axis` up to the length `n`."""
    axis = handle_negative_axis(x, axis)
    if x.shape[axis] > n:
        raise AssertionError(f"Axis {axis} of the shape {x.shape} is already longer than {n}.")
    widths = [(0, n - length if index == axis else 0) for index, length in enumerate(x.shape)]
    return np.pad(x, widths, constant_values=value)


def squeeze_safe(x: np.ndarray, axis: int | Iterable[int] | None = None) -> np.ndarray:
    """`x` without those of the given axes, by default all, that have length 1."""
    axes = range(x.ndim) if axis is None else axis if isinstance(axis, Iterable) else [axis]
    return np.squeeze(x, tuple({handle_negative_axis(x, a) for a in axes if x.shape[a] == 1}))


def handle_negative_axis(x: np.ndarray, axis: int) -> int:
    """`axis` of `x`, counted from the front."""
    rank = len(x.shape)
    if not -rank <= axis < rank:
        raise IndexError(f"The shape {x.shape} has no axis {axis}.")
    return axis % rank


def _split(x: np.ndarray, n: int, axis: int) -> list[np.ndarray]:
    if n < 1 or x.shape[handle_negative_axis(x, axis)] % n:
        raise ValueError(f"Axis {axis} of the shape {x.shape} cannot be cut into {n} equal pieces.")
    return np.split(x, n, axis)


def _data_parallel_groups(tp: int, rf: int) -> int:
    if tp < 1 or rf % tp:
        raise ValueError(f"The tensor-parallel size ({tp}) must divide the replication factor ({rf}).")
    return rf // tp
