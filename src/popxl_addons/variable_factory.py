"""Recipes for variables, so that one graph can be called with many sets of weights."""

from __future__ import annotations

import math
import os
from typing import Any, Literal, TypeAlias

import numpy as np

import popxl
from popxl import ReplicaGrouping, ops
from popxl.tensor import Variable
from popxl.utils import to_numpy
from popxl_addons._building import mapped_files
from popxl_addons._building.initial_values import InitialValues, Source
from popxl_addons.dot_tree import DotTree
from popxl_addons.named_replica_grouping import NamedReplicaGrouping
from popxl_addons.named_tensors import NamedTensors

__all__ = [
    "NamedVariableFactories",
    "VariableFactory",
    "add_replica_sharded_variable_input",
    "add_variable_input",
]

_Directory: TypeAlias = str | os.PathLike[str]


class VariableFactory:
    """Makes graph inputs, and variables to pass for them.

    `data_iter` is a callable without arguments, or an iterable, that gives arrays of one group's
    shape. A variable takes one array for each group of `replica_grouping`. A callable is called
    twice here, and the second result is the first to be used.

    With `shard_over` above 1, an input is one flat shard, `(nelms // shard_over,)`, of the array.
    """

    def __init__(
        self,
        data_iter: Source,
        dtype: popxl.dtype | None = None,
        name: str | None = None,
        by_ref: bool = False,
        replica_grouping: ReplicaGrouping | None = None,
        shard_over: int = 1,
    ) -> None:
        self.data_iter = InitialValues(data_iter, name)
        self.dtype = popxl.dtype.as_dtype(self.data_iter.dtype if dtype is None else dtype)
        self.name = name
        self.by_ref = by_ref
        self.replica_grouping = replica_grouping or popxl.gir().replica_grouping()
        self.replica_sharded = shard_over > 1
        self.shape = self.data_iter.shape
        self.meta_shape: tuple[int, ...] | None = None
        if shard_over > self.replica_grouping.group_size:
            raise AssertionError(
                f"{name} cannot have {shard_over} shards in a group of {self.replica_grouping}."
            )
        if self.replica_sharded:
            self.shape, self.meta_shape = (math.prod(self.shape) // shard_over,), self.shape

    def create_input(self, prefix: str | None = None) -> popxl.Tensor:
        """Append an input to the current graph, named `prefix.name`."""
        name = _prefixed(prefix, self.name)
        return popxl.graph_input(self.shape, self.dtype, name, self.by_ref, self.meta_shape)

    def create_tensor(
        self,
        name: str | None = None,
        empty: bool = False,
        memmap_dir: _Directory | None = None,
        read_only_if_exists: bool = False,
    ) -> Variable:
        """A new variable, which is whole even if the inputs are shards. See `NamedVariableFactories.init`."""
        return popxl.variable(**self._variable_arguments(name, empty, memmap_dir, read_only_if_exists))

    def create_remote_tensor(
        self,
        buffer: popxl.RemoteBuffer,
        entry: int,
        name: str | None = None,
        empty: bool = False,
        memmap_dir: _Directory | None = None,
        read_only_if_exists: bool = False,
    ) -> Variable:
        """A new variable in an entry of `buffer`, which is sharded over the replicas if the buffer is."""
        make = popxl.remote_replica_sharded_variable if buffer.meta_shape else popxl.remote_variable
        arguments = self._variable_arguments(name, empty, memmap_dir, read_only_if_exists)
        return make(remote_buffer=buffer, offset=entry, **arguments)

    def next_data(self, empty: bool = False) -> np.ndarray:
        """The data of one variable, with a first axis over the groups if there are several."""
        if not empty and self.replica_grouping.num_groups == 1:
            return self._next_array()
        data = np.zeros(self._host_shape, self.dtype.as_numpy())
        if not empty:
            self._fill(data)
        return data

    def next_memmap(
        self, memmap_dir: _Directory, name: str | None, empty: bool = False, read_only_if_exists: bool = False
    ) -> np.memmap:
        """As `next_data`, but in the file `<name>.npy`, which is left as it is if it exists."""
        if not name:
            raise ValueError("A memory-mapped variable needs a name, to name its file by.")
        path = mapped_files.path_for(memmap_dir, name)
        fill = None if empty else self._fill
        return mapped_files.open_or_create(
            path, self._host_shape, self.dtype.as_numpy(), fill, read_only_if_exists
        )

    @property
    def _host_shape(self) -> tuple[int, ...]:
        groups = self.replica_grouping.num_groups
        return (groups, *self.data_iter.shape) if groups > 1 else self.data_iter.shape

    def _next_array(self) -> np.ndarray:
        value = self.data_iter.take()
        if isinstance(value, np.memmap) and not (
            value.dtype == self.dtype.as_numpy() and value.flags.c_contiguous
        ):
            # PopXL refuses to convert a memory map.
            value = np.asarray(value)
        return to_numpy(value, self.dtype, copy=False)

    def _fill(self, data: np.ndarray) -> None:
        groups = self.replica_grouping.num_groups
        for group in range(groups):
            data[group if groups > 1 else ...] = self._next_array()

    def _variable_arguments(
        self, name: str | None, empty: bool, memmap_dir: _Directory | None, read_only_if_exists: bool
    ) -> dict[str, Any]:
        name = name or self.name
        data = (
            self.next_memmap(memmap_dir, name, empty, read_only_if_exists)
            if memmap_dir
            else self.next_data(empty)
        )
        # Without a grouping, a variable follows a replication factor that is set later.
        grouping = self.replica_grouping if self.replica_grouping.num_groups > 1 else None
        return {"data": data, "dtype": self.dtype, "name": name, "replica_grouping": grouping}


class NamedVariableFactories(DotTree[VariableFactory]):
    """A tree of variable factories."""

    def init(
        self,
        prefix: str | None = None,
        empty: bool = False,
        memmap_dir: _Directory | None = None,
        read_only_if_exists: bool = False,
    ) -> NamedTensors:
        """A new variable from each factory, named `prefix.<flat name>`, made in sorted order.

        With `empty`, no initial data is drawn. With `memmap_dir`, each variable is backed by the file
        `<variable name>.npy` there: raw C-ordered data with no header. A file that exists is used as
        it is, and is opened read-only if `read_only_if_exists`.
        """
        names, factories = self.unpack()
        variables = [
            factory.create_tensor(_prefixed(prefix, name), empty, memmap_dir, read_only_if_exists)
            for name, factory in zip(names, factories, strict=True)
        ]
        return NamedTensors.pack(names, variables)

    def init_remote(
        self,
        buffers: DotTree[popxl.RemoteBuffer],
        entry: int = 0,
        prefix: str | None = None,
        empty: bool = False,
        memmap_dir: _Directory | None = None,
        read_only_if_exists: bool = False,
    ) -> NamedTensors:
        """As `init`, but each variable lives at `entry` of the buffer that has its flat name."""
        names, factories = self.unpack()
        homes = [buffers[name] for name in names]
        variables = [
            factory.create_remote_tensor(
                buffer, entry, _prefixed(prefix, name), empty, memmap_dir, read_only_if_exists
            )
            for name, factory, buffer in zip(names, factories, homes, strict=True)
        ]
        return NamedTensors.pack(names, variables)

    def init_zero(self) -> NamedTensors:
        """Tensors of the current graph, not variables, that are set to zero each time that it runs."""
        return self._init_tensors("zero")

    def init_undef(self) -> NamedTensors:
        """As `init_zero`, for tensors whose first values do not matter."""
        return self._init_tensors("undef")

    @property
    def replica_groupings(self) -> NamedReplicaGrouping:
        """The grouping of each factory."""
        return NamedReplicaGrouping.from_dict({name: f.replica_grouping for name, f in self._leaves()})

    def _init_tensors(self, init_type: Literal["zero", "undef"]) -> NamedTensors:
        return NamedTensors.from_dict(
            {name: ops.init(f.shape, f.dtype, name, init_type) for name, f in self._leaves()}
        )


def add_variable_input(
    name: str,
    data_iter: Source,
    dtype: popxl.dtype | None = None,
    by_ref: bool = False,
    replica_grouping: ReplicaGrouping | None = None,
) -> tuple[popxl.Tensor, VariableFactory]:
    """A new input of the current graph, and a factory of variables to pass for it."""
    return add_replica_sharded_variable_input(name, data_iter, dtype, by_ref, replica_grouping, shard_over=1)


def add_replica_sharded_variable_input(
    name: str,
    data_iter: Source,
    dtype: popxl.dtype | None = None,
    by_ref: bool = False,
    replica_grouping: ReplicaGrouping | None = None,
    shard_over: int | None = None,
) -> tuple[popxl.Tensor, VariableFactory]:
    """As `add_variable_input`, for one of `shard_over` flat shards; by default, the group size."""
    shards = shard_over or (replica_grouping or popxl.gir().replica_grouping()).group_size
    factory = VariableFactory(data_iter, dtype, name, by_ref, replica_grouping, shards)
    return factory.create_input(), factory


def _prefixed(prefix: str | None, name: str | None) -> str | None:
    return f"{prefix}.{name}" if prefix and name else name or prefix
