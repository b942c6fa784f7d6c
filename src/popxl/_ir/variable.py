"""Variables: tensors that keep their value between runs and have a copy on the host."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from popxl._ir.spec import Shape
from popxl._ir.tensor import HostBacked, Tensor
from popxl.replica_grouping import ReplicaGrouping

if TYPE_CHECKING:
    from popxl.remote_buffer import RemoteBuffer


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
    _is_sharded = False
    _in_sync = True
    # What each replica held at the last fetch, where that is more than the host copy can say.
    _fetched_replicas: np.ndarray | None = None

    @property
    def replica_grouping(self) -> ReplicaGrouping:
        """The groups of replicas that start from the same value."""
        return self.ir.replica_grouping() if self._grouping is None else self._grouping

    @property
    def retrieval_mode(self) -> str:
        """Whose values are read back: `"one_per_group"` or `"all_replicas"`."""
        return self._retrieval_mode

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
