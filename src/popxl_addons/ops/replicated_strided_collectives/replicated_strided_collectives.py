"""Sums, means, gathers and scatters within groups of evenly spaced replicas; by default, all of them."""

import math

import jax

from popart import popart_exception
from popxl import ReplicaGrouping, Tensor, TensorSpec, ops
from popxl.extend import Op, Primitive, Scope
from popxl.ops.collectives.collectives import CollectiveOps
from popxl_addons._mapping_graph import mapping_graph
from popxl_addons.graph import GraphWithNamedArgs
from popxl_addons.named_tensors import NamedTensors
from popxl_addons.ops._all_reduce import AllReduce, check_operator
from popxl_addons.ops._groups import collective_group

__all__ = [
    "replicated_all_gather_strided",
    "replicated_all_reduce_strided",
    "replicated_all_reduce_strided_graph",
    "replicated_all_reduce_strided_identical_grad_inputs",
    "replicated_all_reduce_strided_identical_inputs",
    "replicated_reduce_scatter_strided",
]


def _gathered_spec(t: Tensor, group: ReplicaGrouping) -> TensorSpec:
    length = group.group_size * t.nelms
    if t.meta_shape and length < math.prod(t.meta_shape):
        raise popart_exception(
            f"{group.group_size} shards of {t.nelms} elements do not make up the shape {t.meta_shape}."
        )
    return TensorSpec(t.meta_shape or (length,), t.dtype)


def _gather(scope: Scope, op: Op, x: jax.Array) -> jax.Array:
    joined = scope.replicas.all_gather(x, op.attrs["group"]).ravel()
    return joined[: op.output.nelms].reshape(op.output.shape)


_ALL_GATHER = Primitive(
    "ReplicatedAllGatherStrided", _gathered_spec, _gather, contextual=True, named_after_input=True
)
_ALL_REDUCE = AllReduce("ReplicatedAllReduceStrided", ("add", "mean"))


def replicated_all_gather_strided(t: Tensor, group: ReplicaGrouping | None = None) -> Tensor:
    """The members' `t` joined as `(group_size * nelms,)` or, for a shard, in its meta shape. No gradient."""
    return _ALL_GATHER(t, group=collective_group(group))


def replicated_reduce_scatter_strided(
    t: Tensor,
    op: CollectiveOps = "add",
    group: ReplicaGrouping | None = None,
    configure_output_for_replicated_tensor_sharding: bool = False,
) -> Tensor:
    """This replica's chunk, `(ceil(nelms / group_size),)`, of the flattened sum or mean of `t`. No gradient.

    The last chunks are padded with zeros. The flag makes the result a shard with `t.shape` as its meta shape.
    """
    check_operator(op, _ALL_REDUCE.operators)
    return ops.collectives.replicated_reduce_scatter(
        t, op, group, configure_output_for_replicated_tensor_sharding
    )


def replicated_all_reduce_strided(
    t: Tensor, op: CollectiveOps = "add", group: ReplicaGrouping | None = None
) -> Tensor:
    """The sum or mean of `t` over `group`, shaped like `t`. The gradient is reduced in the same way."""
    return _ALL_REDUCE(t, op, group, forward=True, backward=True)


def replicated_all_reduce_strided_identical_inputs(
    t: Tensor, op: CollectiveOps = "add", group: ReplicaGrouping | None = None
) -> Tensor:
    """A copy of `t` whose gradient is summed or averaged over `group`.

    `patterns.apply_pre_alias_patterns` must be called after differentiating and before a Session is made.
    """
    return _ALL_REDUCE(t, op, group, forward=False, backward=True)


def replicated_all_reduce_strided_identical_grad_inputs(
    t: Tensor, op: CollectiveOps = "add", group: ReplicaGrouping | None = None
) -> Tensor:
    """The sum or mean of `t` over `group`, shaped like `t`. The gradient passes through unchanged."""
    return _ALL_REDUCE(t, op, group, forward=True, backward=False)


def replicated_all_reduce_strided_graph(
    tensors: NamedTensors,
    op: CollectiveOps = "add",
    group: ReplicaGrouping | None = None,
    use_io_tiles: bool = False,
) -> tuple[GraphWithNamedArgs, list[str]]:
    """A graph that all-reduces a named input like each of `tensors`, and the sorted names of its outputs.

    `use_io_tiles` is only recorded.
    """
    return mapping_graph(
        "all_reduce", tensors, lambda _, t: replicated_all_reduce_strided(t, op, group), use_io_tiles
    )
