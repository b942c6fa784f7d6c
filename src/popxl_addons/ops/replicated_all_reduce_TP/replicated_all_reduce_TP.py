"""The differentiable sums across replicas that enclose a tensor-parallel block."""

from popxl import ReplicaGrouping, Tensor
from popxl.ops.collectives.collectives import CollectiveOps
from popxl_addons.ops._all_reduce import AllReduce

__all__ = [
    "replicated_all_reduce",
    "replicated_all_reduce_identical_grad_inputs",
    "replicated_all_reduce_identical_inputs",
]

_ALL_REDUCE = AllReduce("ReplicatedAllReduceTP", ("add",))


def replicated_all_reduce(
    t: Tensor, op: CollectiveOps = "add", group: ReplicaGrouping | None = None
) -> Tensor:
    """The sum of `t` over `group`, shaped like `t`. The gradient is summed too."""
    return _ALL_REDUCE(t, op, group, forward=True, backward=True)


def replicated_all_reduce_identical_inputs(
    t: Tensor, op: CollectiveOps = "add", group: ReplicaGrouping | None = None
) -> Tensor:
    """A copy of `t` whose gradient is summed over `group`: the way into a tensor-parallel block.

    `patterns.apply_pre_alias_patterns` must be called after differentiating and before a Session is made.
    """
    return _ALL_REDUCE(t, op, group, forward=False, backward=True)


def replicated_all_reduce_identical_grad_inputs(
    t: Tensor, op: CollectiveOps = "add", group: ReplicaGrouping | None = None
) -> Tensor:
    """The sum of `t` over `group`, whose gradient passes through: the way out of a tensor-parallel block."""
    return _ALL_REDUCE(t, op, group, forward=True, backward=False)
