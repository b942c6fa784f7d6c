"""The device's side of `SharedStorage`: laying a value out, and passing it from session to session."""

import math
from dataclasses import dataclass
from typing import Any, cast

import jax
import numpy as np

from abele_kernels.backends import current_backend
from popxl._compiler.program import Program
from popxl._compiler.spread import Spread
from popxl._host_data import aligned_zeros, is_aligned
from popxl._ir.tensor import Tensor
from popxl._memory import require_memory
from popxl._runtime import allocation, forks, instances, shards
from popxl.errors import popart_exception, poplar_runtime_error
from popxl.shared_storage import SharedStorage


@dataclass(frozen=True)
class Layout:
    """`groups` has the group of each replica, or is None if each device has one copy for all its lanes."""

    spread: Spread
    groups: tuple[int, ...] | None
    shape: tuple[int, ...]

    def parts(self) -> list[tuple[Any, list[int], tuple[int, ...]]]:
        """For each local device, the groups whose values it holds and the shape that they have there."""
        if self.groups is None:
            return [(device, [0], self.shape) for device in self.spread.local_lanes]
        return [
            (device, [self.groups[replica] for replica in replicas], (len(replicas), *self.shape))
            for device, replicas in self.spread.local_lanes.items()
        ]

    def joined(self, parts: list[jax.Array]) -> jax.Array:
        return self.spread.joined(None if self.groups is None else 0, parts)

    def __str__(self) -> str:
        return f"{self.spread.count} replicas in the groups {list(self.groups or [0])}"


class Placed:
    """The value is `home[index]`: `home` is the list into which the last writer's runs put their results.

    So one assignment stores all that a run has updated, and Ctrl-C cannot come in the middle of it.
    """

    def __init__(self, storage: SharedStorage, layout: Layout, for_writing: bool) -> None:
        self._layout, self._dtype = layout, storage.dtype.on_device
        # XLA updates only what it has allocated itself.
        self.is_owned = for_writing or storage._source is None
        with jax.enable_x64(True):
            parts = [self._part(storage._source, *part) for part in layout.parts()]
            self.home, self.index = [layout.joined(parts)], 0
        if self.is_owned:
            storage._source = None

    def _part(self, source: np.ndarray | None, device: Any, groups: list[int], shape: Any) -> jax.Array:
        if source is None:
            return allocation.zeros(shape, self._dtype, device)
        count = max(self._layout.groups or [0]) + 1
        rows = np.asarray(source).view(self._dtype).reshape(count, math.prod(self._layout.shape))
        first, end = groups[0], groups[0] + len(groups)
        is_slice = groups == list(range(first, end))
        if current_backend().uses_host_memory and (
            self.is_owned or not (is_slice and is_aligned(rows[first]))
        ):
            require_memory(rows[0].nbytes * len(groups), f"A shared storage of shape {source.shape}")
        part = (rows[first:end] if is_slice else rows[groups]).reshape(shape)
        return allocation.copied(part, device) if self.is_owned else jax.device_put(part, device)

    def read(self) -> np.ndarray | None:
        """What the first replica of each group holds, as flat rows."""
        if not self.is_owned:
            return None
        forks.refuse_in_child()
        spread, groups = self._layout.spread, self._layout.groups or (0,)
        size = math.prod(self._layout.shape)
        try:
            parts = shards.parts_of(spread, self.home[self.index])
        except RuntimeError as error:
            raise poplar_runtime_error(LOST) from error
        lanes = (lane for part in parts for lane in part.reshape(spread.fold, size))
        held = dict(zip(spread.local, lanes, strict=False))
        rows = aligned_zeros((max(groups) + 1, size), self._dtype)
        for group, row in enumerate(rows):
            if groups.index(group) in held:
                row[...] = held[groups.index(group)]
        if spread.instances > 1:
            instances.meet("read a shared storage")
            instances.merge(rows)
        return rows


LOST = (
    "A run that did not finish has destroyed the value of a shared storage. "
    "Give it a new one with its write() or clear()."
)


@dataclass(frozen=True)
class _Use:
    storage: SharedStorage
    layout: Layout
    is_written: bool
    position: int

    def placed(self) -> Placed:
        placed = cast(Placed | None, self.storage._on_devices.get(self.layout))
        if placed is None or (self.is_written and not placed.is_owned):
            placed = self.storage._on_devices[self.layout] = Placed(
                self.storage, self.layout, self.is_written
            )
        return placed


class SharedArguments:
    """The arguments of one program that are shared storages. Hold `TURN` to use those that can change."""

    def __init__(self, program: Program) -> None:
        self._read_only: list[_Use] = []
        self._changing: list[_Use] = []
        self.keys: set[Tensor] = set()
        for is_written, keys in ((True, program.updated), (False, program.fixed)):
            for position, key in enumerate(keys):
                if isinstance(key, Tensor) and (storage := program.residents[key]._storage):
                    self._add(key, _Use(storage, _layout_of(program, key), is_written, position))
        self.can_change = bool(self._changing)

    def _add(self, key: Tensor, use: _Use) -> None:
        storage = use.storage
        self.keys.add(key)
        if storage.read_only:
            if use.is_written:
                raise popart_exception(f"The program updates {key}, but its shared storage is read-only.")
            self._read_only.append(use)
            return
        if any(other.storage is storage for other in self._changing):
            raise popart_exception(f"{key} has the storage of another variable of the same Ir. Use that one.")
        if storage._layout not in (None, use.layout):
            raise popart_exception(
                f"{key} has {use.layout}, but its shared storage is in use by {storage._layout}. Only a "
                "read-only storage can be shared by programs whose replicas or devices differ."
            )
        storage._layout = use.layout
        self._changing.append(use)

    def attach(self, fixed: list[Any]) -> None:
        """Put the read-only values in their places, where they stay for every run."""
        for use in self._read_only:
            fixed[use.position] = use.placed().home[0]

    def take(self, updated: list[Any], fixed: list[Any]) -> None:
        """Put the other values in their places, for a run that will store its results in `updated`."""
        for use in self._changing:
            placed = use.placed()
            array = placed.home[placed.index]
            if array.is_deleted():
                raise poplar_runtime_error(LOST)
            (updated if use.is_written else fixed)[use.position] = array
            if use.is_written:
                placed.home, placed.index = updated, use.position

    def give_back(self, updated: list[Any]) -> None:
        """Leave no storage depending on `updated`."""
        for use in self._changing:
            placed = cast(Placed | None, use.storage._on_devices.get(use.layout))
            if placed and placed.home is updated:
                placed.home, placed.index = [updated[placed.index]], 0


def _layout_of(program: Program, key: Tensor) -> Layout:
    variable, spread = program.residents[key], program.spread
    if spread.count == 1 or key in program.shared:
        return Layout(spread, None, variable.shape)
    grouping = variable.replica_grouping
    groups = tuple(grouping.assignment) if grouping.num_groups > 1 else (0,) * spread.count
    return Layout(spread, groups, variable.shape)
