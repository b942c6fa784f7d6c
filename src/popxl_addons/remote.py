"""Remote buffers for trees of tensors, and the graphs that load and store them.

`use_io_tiles` is only recorded.
"""

import math
from collections.abc import Mapping
from numbers import Integral

import popxl
from popxl import RemoteBuffer, ops
from popxl_addons._io_tiles import hinting_io_tiles
from popxl_addons.dot_tree import DotTree
from popxl_addons.graph import GraphWithNamedArgs
from popxl_addons.named_tensors import NamedTensors
from popxl_addons.variable_factory import NamedVariableFactories

__all__ = [
    "NamedRemoteBuffers",
    "create_remote_buffer",
    "load_remote",
    "load_remote_graph",
    "named_buffers",
    "named_variable_buffers",
    "store_remote",
    "store_remote_graph",
]


class NamedRemoteBuffers(DotTree[RemoteBuffer]):
    """A tree of remote buffers."""


def create_remote_buffer(
    spec: popxl.TensorSpec | popxl.Tensor,
    entries: int = 1,
    replica_group: popxl.ReplicaGrouping | None = None,
    shard_over: int | None = None,
) -> RemoteBuffer:
    """A buffer of `entries` tensors like `spec`, each cut into `shard_over` flat shards.

    `shard_over` defaults to the size of `replica_group`, and that to all the replicas. A spec that
    is already a shard is not cut again.
    """
    if shard_over is None:
        shard_over = (replica_group or popxl.gir().replica_grouping()).group_size
    shape, meta_shape = spec.shape, spec.meta_shape or ()
    if not meta_shape and shard_over > 1:
        length, remainder = divmod(math.prod(shape), shard_over)
        if remainder:
            raise ValueError(
                f"The {math.prod(shape)} elements of shape {shape} cannot be cut into {shard_over} equal "
                "shards. Shard this tensor over fewer replicas, or over 1."
            )
        shape, meta_shape = (length,), shape
    buffer = popxl.remote_buffer(shape, spec.dtype, entries)
    buffer.meta_shape = meta_shape
    return buffer


def named_buffers(tensors: NamedTensors, entries: int = 1) -> NamedRemoteBuffers:
    """A buffer of `entries` for each of `tensors`, with its shape, dtype and meta shape."""
    return NamedRemoteBuffers.from_dict(
        {name: create_remote_buffer(t, entries, shard_over=1) for name, t in tensors.to_dict().items()}
    )


def _shard_count(choice: object, name: str, group_size: int) -> int:
    if isinstance(choice, bool):
        return group_size if choice else 1
    if isinstance(choice, Mapping):
        return choice.get(name, group_size)
    if isinstance(choice, Integral) and 1 <= int(choice) <= group_size:
        return int(choice)
    raise ValueError(
        f"shard_over_dict must be a bool, a mapping from names to counts, or a count from 1 to the group "
        f"size, {group_size}, not {choice!r}."
    )


def named_variable_buffers(
    factories: NamedVariableFactories,
    entries: int = 1,
    shard_over_dict: bool | int | Mapping[str, int] = True,
) -> NamedRemoteBuffers:
    """A buffer of `entries` for the variables of each of `factories`, for `init_remote`.

    `shard_over_dict` gives the number of shards: True for the size of each factory's replica group,
    False for 1, one count for all, or counts by flat name, where a missing name is as True.
    """
    buffers = {}
    for name, factory in factories.to_dict().items():
        spec = popxl.TensorSpec(factory.shape, factory.dtype, factory.meta_shape or ())
        try:
            shards = _shard_count(shard_over_dict, name, factory.replica_grouping.group_size)
            buffers[name] = create_remote_buffer(spec, entries, factory.replica_grouping, shards)
        except ValueError as error:
            raise ValueError(f"No buffer can be made for {name}. {error}") from None
    return NamedRemoteBuffers.from_dict(buffers)


def load_remote(
    buffers: NamedRemoteBuffers, entry: int | popxl.Tensor = 0, use_io_tiles: bool = False
) -> NamedTensors:
    """One entry of each of `buffers`, under the same names."""
    with hinting_io_tiles(use_io_tiles):
        loaded = {name: ops.remote_load(b, entry, name) for name, b in zip(*buffers.unpack(), strict=True)}
    return NamedTensors.from_dict(loaded)


def store_remote(
    buffers: NamedRemoteBuffers,
    tensors: NamedTensors,
    entry: int | popxl.Tensor = 0,
    use_io_tiles: bool = False,
) -> None:
    """Overwrite one entry of each of `buffers` with the tensor of the same name, where there is one."""
    given = tensors.to_dict()
    with hinting_io_tiles(use_io_tiles):
        for name, buffer in zip(*buffers.unpack(), strict=True):
            if name in given:
                ops.remote_store(buffer, entry, given[name])


def _reserve(buffers: NamedRemoteBuffers, entries: int) -> None:
    for buffer in buffers.values_flat():
        buffer.entries = max(buffer.entries, entries)


def load_remote_graph(
    buffers: NamedRemoteBuffers, entries: int = 1, use_io_tiles: bool = False
) -> tuple[GraphWithNamedArgs, list[str]]:
    """A graph from an int32 scalar to that entry of each of `buffers`, and the sorted names of its outputs.

    Buffers with fewer than `entries` entries are enlarged.
    """
    _reserve(buffers, entries)
    graph = popxl.gir().create_empty_graph("load_remote")
    with graph:
        entry = popxl.graph_input((), popxl.int32, "load_index")
        names, loaded = load_remote(buffers, entry, use_io_tiles).unpack()
        for t in loaded:
            popxl.graph_output(t)
    return GraphWithNamedArgs(graph), names


def store_remote_graph(
    buffers: NamedRemoteBuffers, entries: int = 1, use_io_tiles: bool = False
) -> GraphWithNamedArgs:
    """A graph that takes an int32 scalar, and stores a named input to that entry of each of `buffers`.

    Buffers with fewer than `entries` entries are enlarged.
    """
    _reserve(buffers, entries)
    graph = popxl.gir().create_empty_graph("store_remote")
    with graph:
        entry = popxl.graph_input((), popxl.int32, "store_index")
        inputs = {
            name: popxl.graph_input(b.tensor_shape, b.tensor_dtype, name, meta_shape=b.meta_shape)
            for name, b in zip(*buffers.unpack(), strict=True)
        }
        args = NamedTensors.from_dict(inputs)
        store_remote(buffers, args, entry, use_io_tiles)
    return GraphWithNamedArgs(graph, args)
