"""Where in a remote buffer each step keeps a tensor."""

from collections.abc import Callable, MutableMapping
from dataclasses import dataclass
from typing import Any, TypeAlias

import popxl
from popxl import RemoteBuffer, ReplicaGrouping, Tensor, TensorSpec, ops
from popxl_addons.remote import create_remote_buffer

# The values are streams, `RemoteHandle`s, or tuples of a handle's fields.
Handles: TypeAlias = MutableMapping[Tensor, Any]


@dataclass
class RemoteHandle:
    """A buffer seen as rows of `steps` entries, of which step `i` uses entry `i`.

    Attributes:
        buffer: It is enlarged as far as the rows need.
        row_offset: In a call for row `n`, an integer `r` selects row `n + r`, and a function `f`
            of an int32 scalar tensor selects row `f(n)`. None always selects the first row.
        shard_group: Each replica of a group stores only its slice, and a load gathers the slices.
    """

    buffer: RemoteBuffer
    row_offset: int | Callable[[Tensor], Tensor] | None = None
    shard_group: ReplicaGrouping | None = None


def batch_serial_buffer(
    t: Tensor | TensorSpec, steps: int = 1, rows: int = 1, shard_group: ReplicaGrouping | None = None
) -> RemoteBuffer:
    """A buffer of `steps * rows` entries like `t` or, with `shard_group`, like one replica's slice of it."""
    spec = t.spec if isinstance(t, Tensor) else t
    shards = 1 if shard_group is None else shard_group.group_size
    return create_remote_buffer(spec, entries=steps * rows, replica_group=shard_group, shard_over=shards)


def convert_tuples(handles: Handles) -> None:
    """Replace each tuple among the values by a `RemoteHandle`."""
    for tensor, value in handles.items():
        if isinstance(value, tuple):
            if len(value) not in (2, 3) or not isinstance(value[0], RemoteBuffer):
                raise ValueError(
                    f"The handle of {tensor} must be (buffer, row_offset) or "
                    f"(buffer, row_offset, shard_group), not {value}."
                )
            handles[tensor] = RemoteHandle(*value)


def reserve_rows(handle: RemoteHandle, steps: int, rows: int) -> None:
    """Enlarge the buffer to hold every row that calls for rows `0 .. rows - 1` use."""
    offset = handle.row_offset
    needed = 1 if offset is None else rows if callable(offset) else offset + rows
    handle.buffer.entries = max(handle.buffer.entries, steps * needed)


@dataclass(frozen=True)
class Position:
    """One step of one call, as int32 scalars of the current graph."""

    row: Tensor
    step: Tensor
    steps: int

    def load(self, handle: RemoteHandle, like: Tensor) -> Tensor:
        """This step's entry, with the shape of `like`."""
        entry = ops.remote_load(handle.buffer, self._entry(handle), like.name)
        if not _is_sliced(handle, like):
            return entry
        whole = ops.collectives.replicated_all_gather(entry, group=handle.shard_group)
        # From a buffer without a meta shape it comes back flat, with any padding.
        return whole if whole.shape == like.shape else whole.flatten()[: like.nelms].reshape(like.shape)

    def store(self, handle: RemoteHandle, tensor: Tensor) -> None:
        """Overwrite this step's entry."""
        if _is_sliced(handle, tensor):
            tensor = ops.collectives.replica_sharded_slice(tensor, group=handle.shard_group)
        ops.remote_store(handle.buffer, self._entry(handle), tensor)

    def _entry(self, handle: RemoteHandle) -> Tensor:
        offset = handle.row_offset
        if offset is None:
            return self.step
        # The function gets a copy, as `n += 1` would otherwise move every other handle too.
        row = ops.cast(offset(ops.identity(self.row)), popxl.int32) if callable(offset) else self.row + offset
        return row * self.steps + self.step


def _is_sliced(handle: RemoteHandle, tensor: Tensor) -> bool:
    return handle.shard_group is not None and handle.shard_group.group_size > 1 and not tensor.meta_shape
