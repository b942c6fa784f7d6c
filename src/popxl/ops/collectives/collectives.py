"""The operators that collectives reduce with, and the legacy names of replica groups."""

import enum
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import jax
import jax.numpy as jnp

from popxl.ops.arithmetic import divide

__all__ = ["CollectiveOperator", "CollectiveOps", "CommGroup", "CommGroupType", "to_collective_op"]

CollectiveOps = Literal["add", "mean", "mul", "min", "max", "and", "or", "square_add"]


class CollectiveOperator(enum.Enum):
    """How a collective combines the tensors of a group. The value is the name that ops take."""

    Add = "add"
    Mean = "mean"
    Mul = "mul"
    Min = "min"
    Max = "max"
    LogicalAnd = "and"
    LogicalOr = "or"
    SquareAdd = "square_add"


def to_collective_op(op: CollectiveOps) -> CollectiveOperator:
    """The operator with this name."""
    if op not in _REDUCTIONS:
        raise ValueError(f"Not a valid op for a collective: {op!r}. The ops are: {', '.join(_REDUCTIONS)}.")
    return CollectiveOperator(op)


def reduce_members(op: str, count: int, collective: Callable[..., jax.Array], x: jax.Array) -> jax.Array:
    """The operator `op` over `count` members, from `collective(x, reduce=...)`, which associates."""
    total = collective(x * x if op == "square_add" else x, reduce=_REDUCTIONS[op])
    return divide(total, jnp.asarray(count, total.dtype)) if op == "mean" else total


_REDUCTIONS: dict[str, Callable[..., jax.Array]] = {
    "add": jnp.sum,
    "mean": jnp.sum,
    "mul": jnp.prod,
    "min": jnp.min,
    "max": jnp.max,
    "and": jnp.all,
    "or": jnp.any,
    "square_add": jnp.sum,
}


class CommGroupType(enum.Enum):
    """The kinds of `CommGroup`."""

    All = 0
    Consecutive = 1
    Orthogonal = 2
    Ungrouped = 3


@dataclass
class CommGroup:
    """A description of replica groups that older programs import. Ops take a `ReplicaGrouping`."""

    type: CommGroupType = CommGroupType.All
    replicaGroupSize: int = 0
