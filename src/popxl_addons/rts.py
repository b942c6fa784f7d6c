"""Replicated tensor sharding: each replica of a group keeps one flat shard of a tensor.

`use_io_tiles` is only recorded.
"""

import math

import popxl
from popxl import ReplicaGrouping, Tensor, TensorSpec
from popxl.ops import collectives
from popxl.ops.collectives.collectives import CollectiveOps
from popxl_addons._io_tiles import hinting_io_tiles
from popxl_addons._mapping_graph import mapping_graph
from popxl_addons.graph import GraphWithNamedArgs
from popxl_addons.named_replica_grouping import NamedReplicaGrouping
from popxl_addons.named_tensors import NamedTensors

__all__ = [
    "all_gather_replica_sharded_graph",
    "gather_replica_sharded_tensor",
    "reduce_replica_sharded_graph",
    "reduce_replica_sharded_tensor",
    "replica_sharded_spec",
]


def _can_shard(t: Tensor, group: ReplicaGrouping) -> bool:
    return group.group_size > 1 and math.prod(t.shape) % group.group_size == 0


def replica_sharded_spec(t: Tensor, shard_over: ReplicaGrouping) -> TensorSpec:
    """The spec of one replica's shard of `t`; `t.spec` if it is a shard already or cannot be cut evenly."""
    if t.meta_shape or not _can_shard(t, shard_over):
        return TensorSpec(t.shape, t.dtype, t.meta_shape or ())
    return TensorSpec((math.prod(t.shape) // shard_over.group_size,), t.dtype, t.shape)


def gather_replica_sharded_tensor(
    t: Tensor, use_io_tiles: bool = False, replica_group: ReplicaGrouping | None = None
) -> Tensor:
    """The whole tensor, of shape `t.meta_shape`, from the shards in a group; `t` itself if it is no shard."""
    if not t.meta_shape:
        return t
    with hinting_io_tiles(use_io_tiles):
        return collectives.replicated_all_gather(t, group=replica_group, output_shape="meta_shape")


def all_gather_replica_sharded_graph(
    tensors: NamedTensors, use_io_tiles: bool = False, replica_groups: NamedReplicaGrouping | None = None
) -> tuple[GraphWithNamedArgs, list[str]]:
    """A graph that gathers a named input like each of `tensors`, and the sorted names of its outputs.

    Each is gathered within the group of the same name; by default, from all the replicas.
    """

    def gather(name: str, t: Tensor) -> Tensor:
        group = None if replica_groups is None else replica_groups[name]
        return gather_replica_sharded_tensor(t, replica_group=None if group is None else group.const_rg)

    return mapping_graph("all_gather", tensors, gather, use_io_tiles)


def reduce_replica_sharded_tensor(
    t: Tensor,
    op: CollectiveOps = "add",
    replica_group: ReplicaGrouping | None = None,
    shard_group: ReplicaGrouping | None = None,
) -> Tensor:
    """This replica's flat shard, within `shard_group`, of the sum or mean of `t` over `replica_group`.

    `replica_group` defaults to all the replicas, and `shard_group` to `replica_group`. A tensor that
    cannot be cut evenly is returned whole.
    """
    replica_group = replica_group or popxl.gir().replica_grouping()
    shard_group = shard_group or replica_group
    if _can_shard(t, shard_group) and shard_group == replica_group:
        return collectives.replicated_reduce_scatter(
            t, op, replica_group, configure_output_for_replicated_tensor_sharding=True
        )
    reduced = collectives.replicated_all_reduce(t, op, replica_group)
    return collectives.replica_sharded_slice(reduced, shard_group) if _can_shard(t, shard_group) else reduced


def reduce_replica_sharded_graph(
    tensors: NamedTensors,
    op: CollectiveOps = "add",
    use_io_tiles: bool = False,
    shard_groups: NamedReplicaGrouping | None = None,
    replica_group: ReplicaGrouping | None = None,
) -> tuple[GraphWithNamedArgs, list[str]]:
    """A graph that reduces a named input like each of `tensors`, and the sorted names of its outputs.

    Each goes through `reduce_replica_sharded_tensor`, with the shard group of the same name, if any.
    """
    groups = {} if shard_groups is None else shard_groups.to_dict()
    return mapping_graph(
        "reduce",
        tensors,
        lambda name, t: reduce_replica_sharded_tensor(t, op, replica_group, groups.get(name)),
        use_io_tiles,
    )
