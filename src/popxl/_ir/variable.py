"""Variables: tensors that keep their value between runs and have a copy on the host."""

from __future__ import annotations

import mmap
from typing import NamedTuple

import numpy as np

from popxl._host_data import aligned_copy
from popxl._ir.remote_buffer import RemoteBuffer
from popxl._ir.spec import Shape
from popxl._ir.tensor import HostBacked, Tensor
from popxl.replica_grouping import ReplicaGrouping
from popxl.shared_storage import SharedStorage


class RemoteEntry(NamedTuple):
    buffer: RemoteBuffer
    offset: int


class Variable(HostBacked):
    """A tensor of the main graph that persists between runs. Made by `popxl.variable`."""

    # None stands for one group of however many replicas the Ir ends up with.
    _grouping: ReplicaGrouping | None
    _retrieval_mode: str
    # The tensor that holds the value on the device. Without one, the value is in the `_remote` entry.
    _resident: Tensor | None
    _remote: RemoteEntry | None = None
    # Where it has one, `_data` has only the shape and dtype of the value.
    _storage: SharedStorage | None = None
    _is_sharded = False
    _in_sync = True
    # What each replica held at the last fetch, where that is more than the host copy can say.
    _fetched_replicas: np.ndarray | None = None
    # A device may be using the memory of `_data`, which has not changed since it was uploaded.
    _is_lent = False
    # The program has been given `_data`, and can edit it at any time.
    _is_exposed = False
    # `_data` is a read-only view of this temporary file.
    _parked_in: mmap.mmap | None = None
    # Stands for the session that the host copy was last fetched from or uploaded to.
    _matches: object = None

    @property
    def replica_grouping(self) -> ReplicaGrouping:
        """The groups of replicas that start from the same value."""
        return self.ir.replica_grouping() if self._grouping is None else self._grouping

    @property
    def retrieval_mode(self) -> str:
        """Whose values are read back: `"one_per_group"` or `"all_replicas"`."""
        return self._retrieval_mode

    @property
    def storage(self) -> SharedStorage | None:
        """The shared storage that it was made from, if any."""
        return self._storage

    @property
    def shape_on_replica(self) -> Shape:
        """The same as `shape`."""
        return self._shape

    @property
    def shape_on_host(self) -> Shape:
        """`shape`, behind an axis over the groups if there are several."""
        return self._data.shape

    @property
    def in_sync_with_ipu(self) -> bool:
        """Whether the host copy is current: false between a run and the next fetch."""
        return self._in_sync

    @property
    def _memmap_arr(self) -> np.memmap | None:
        return self._data if isinstance(self._data, np.memmap) else None

    @property
    def _is_read_only(self) -> bool:
        return self._memmap_arr is not None and not self._data.flags.writeable

    def _park(self, data: np.ndarray, pages: mmap.mmap) -> None:
        self._data, self._parked_in, self._is_lent = data, pages, False

    def _drop_pages(self) -> None:
        """Give up the memory that reading a parked host copy has taken."""
        if self._parked_in:
            self._parked_in.madvise(mmap.MADV_DONTNEED)

    def _lend(self) -> None:
        """Let a device share the host copy, unless the program could edit it behind the device's back."""
        mapped = self._memmap_arr
        # A memmap without a file is how a program asks for its memory to be shared.
        is_editable = self._is_exposed if mapped is None else mapped.filename and mapped.flags.writeable
        self._is_lent = not is_editable

    def _reclaim(self) -> None:
        """Make the host copy safe to change, by leaving its old memory to any device that shares it."""
        if self._parked_in or (self._is_lent and self._memmap_arr is None):
            copy = aligned_copy(self._data)
            self._drop_pages()
            self._data, self._parked_in, self._is_lent = copy, None, False
