"""Making remote buffers."""

import math
from collections.abc import Iterable

from popxl import dtypes
from popxl._ir.context import CONTEXT
from popxl._ir.remote_buffer import RemoteBuffer
from popxl.replica_grouping import ReplicaGrouping

__all__ = ["RemoteBuffer", "remote_buffer", "replica_sharded_buffer"]


def remote_buffer(tensor_shape: Iterable[int], tensor_dtype: dtypes.dtype, entries: int = 1) -> RemoteBuffer:
    """Make a buffer of `entries` tensors of shape `tensor_shape` in the current Ir."""
    return RemoteBuffer(tensor_shape, tensor_dtype, entries)


def replica_sharded_buffer(
    shape: Iterable[int],
    dtype: dtypes.dtype,
    replica_grouping: ReplicaGrouping | None = None,
    shard_over: int | None = None,
    entries: int = 1,
) -> RemoteBuffer:
    """Make a buffer whose entries are flat shards, each `1 / shard_over` of a group's value.

    `shape` is the shape on the host, so it starts with the group axis if there are several groups.
    `shard_over` must divide the group size, which is its default.
    """
    grouping = replica_grouping or CONTEXT.ir.replica_grouping()
    full_shape = tuple(shape)[1 if grouping.num_groups > 1 else 0 :]
    group_size = grouping.const_rg.group_size
    shards = group_size if shard_over is None else shard_over
    if shards < 1 or group_size % shards:
        raise ValueError(f"shard_over ({shards}) must divide the group size ({group_size}).")
    buffer = RemoteBuffer((-(-math.prod(full_shape) // shards),), dtype, entries)
    buffer.meta_shape, buffer._shards = full_shape, shards
    return buffer
