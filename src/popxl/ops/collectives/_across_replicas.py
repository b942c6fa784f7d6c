"""Reducing, gathering and slicing within groups of replicas.

A tensor is sharded in consecutive chunks of its flat data, padded with zeros at the end.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from numbers import Integral
from typing import Literal, get_args

import jax
import jax.numpy as jnp
from jax import lax

from popxl._compiler.scope import Scope
from popxl._ir.context import CONTEXT
from popxl._ir.gradients import GradOp, no_gradient
from popxl._ir.locating import located
from popxl._ir.op import Op
from popxl._ir.primitive import Primitive
from popxl._ir.spec import Shape, TensorSpec
from popxl._ir.tensor import Tensor
from popxl.errors import popart_exception
from popxl.ops._rules import check_choice, like_input, required_tensor
from popxl.ops.collectives.collectives import CollectiveOps, reduce_members, to_collective_op
from popxl.ops.shapes import RESHAPE, transpose
from popxl.replica_grouping import ReplicaGrouping

OutputShape = Literal["new_axis", "concat", "meta_shape", "auto"]


def _reduced(collective: Callable[..., jax.Array], op: Op, x: jax.Array) -> jax.Array:
    group = op.attrs["group"]
    return reduce_members(op.attrs["op"], group.group_size, partial(collective, group=group), x)


def _all_reduce(scope: Scope, op: Op, x: jax.Array) -> jax.Array:
    return _reduced(scope.replicas.all_reduce, op, x)


def _all_gather(scope: Scope, op: Op, x: jax.Array) -> jax.Array:
    joined = scope.replicas.all_gather(x, op.attrs["group"]).reshape(-1)
    if joined.size < op.output.nelms:
        raise popart_exception(
            f"{op.attrs['group'].group_size} shards of {x.size} elements do not make up the shape "
            f"{op.output.shape}. Gather over the group that the tensor was sharded over."
        )
    return joined[: op.output.nelms].reshape(op.output.shape)


def _chunks(x: jax.Array, op: Op) -> jax.Array:
    """`x` as one row like the result of `op` for each member of its group."""
    count, length = op.attrs["group"].group_size, op.output.nelms
    return jnp.pad(x.reshape(-1), (0, count * length - x.size)).reshape(count, length)


def _reduce_scatter(scope: Scope, op: Op, x: jax.Array) -> jax.Array:
    return _reduced(scope.replicas.reduce_scatter, op, _chunks(x, op))


def _own_chunk(scope: Scope, op: Op, x: jax.Array) -> jax.Array:
    rank = scope.replicas.rank(op.attrs["group"])
    return lax.dynamic_index_in_dim(_chunks(x, op), rank, keepdims=False, allow_negative_indices=False)


def _gather_grad(op: GradOp, dy: Tensor) -> Tensor:
    (t,) = op.inputs
    own = SLICE(dy, group=op.attrs["group"], length=t.nelms, meta_shape=())
    return own if own.shape == t.shape else RESHAPE(own, shape=t.shape)


ALL_REDUCE = Primitive(
    "ReplicatedAllReduce", like_input, _all_reduce, widen=True, contextual=True, named_after_input=True
)
ALL_REDUCE_ = ALL_REDUCE.as_modifier()
ALL_GATHER = Primitive(
    "ReplicatedAllGather",
    lambda t, group, shape: TensorSpec(shape, t.dtype),
    _all_gather,
    grad=_gather_grad,
    contextual=True,
    named_after_input=True,
)
SLICE: Primitive = Primitive(
    "ReplicatedReduceScatter",
    lambda t, length, meta_shape, **_: TensorSpec((length,), t.dtype, meta_shape),
    _own_chunk,
    grad=lambda op, dy: ALL_GATHER(dy, group=op.attrs["group"], shape=op.inputs[0].shape),
    contextual=True,
    named_after_input=True,
)
REDUCE_SCATTER = replace(SLICE, lower=_reduce_scatter, grad=no_gradient, widen=True)


def _checked_group(group: ReplicaGrouping | None) -> ReplicaGrouping:
    if group is None:
        return CONTEXT.ir.replica_grouping()
    if not isinstance(group, ReplicaGrouping):
        raise TypeError(f"`group` must be made by ir.replica_grouping, not be a {type(group).__name__}.")
    if not group.is_const:
        raise NotImplementedError(f"A collective needs a constant stride, unlike {group}. Use its const_rg.")
    return group


def _shard_length(t: Tensor, group: ReplicaGrouping) -> int:
    return -(-required_tensor(t).nelms // group.group_size)


def _integer_axis(axis: int) -> int:
    if not isinstance(axis, Integral):
        raise ValueError(f"`axis` must be an int, not {axis!r}.")
    return int(axis)


def _flat_from(t: Tensor, axis: int) -> tuple[Tensor, int, Shape]:
    """`t` flattened with `axis` outermost, that axis counted from the start, and the other extents."""
    rank = max(t.rank, 1)
    if not -rank <= axis < rank:
        raise ValueError(f"Axis {axis} is out of range for the shape {t.shape}.")
    axis %= rank
    if axis:
        t = transpose(t, (axis, *range(axis), *range(axis + 1, rank)))
    return RESHAPE(t, shape=(t.nelms,)), axis, t.shape[1:]


def _restored(flat: Tensor, axis: int, extent: int, others: Shape) -> Tensor:
    """The inverse of `_flat_from`, with a new `extent` on `axis`."""
    t = RESHAPE(flat, shape=(extent, *others))
    return transpose(t, (*range(1, axis + 1), 0, *range(axis + 1, t.rank))) if axis else t


@located
def replicated_all_reduce(
    t: Tensor, op: CollectiveOps = "add", group: ReplicaGrouping | None = None
) -> Tensor:
    """The element-wise reduction of `t` over this replica's group, shaped like `t`. It stops gradients."""
    return ALL_REDUCE(t, op=to_collective_op(op).value, group=_checked_group(group))


@located
def replicated_all_reduce_(
    t: Tensor, op: CollectiveOps = "add", group: ReplicaGrouping | None = None
) -> Tensor:
    """Overwrite `t` with `replicated_all_reduce` of it, of the same shape. Returns an alias of `t`."""
    return ALL_REDUCE_(t, op=to_collective_op(op).value, group=_checked_group(group))


@located
def replicated_reduce_scatter(
    t: Tensor,
    op: CollectiveOps = "add",
    group: ReplicaGrouping | None = None,
    configure_output_for_replicated_tensor_sharding: bool = False,
) -> Tensor:
    """This replica's shard, of shape `(ceil(t.nelms / group_size),)`, of the reduction of `t` over its group.

    If it is configured for sharding, its `meta_shape` is `t.shape`. No gradient may reach it.
    """
    group = _checked_group(group)
    return REDUCE_SCATTER(
        t,
        op=to_collective_op(op).value,
        group=group,
        length=_shard_length(t, group),
        meta_shape=t.shape if configure_output_for_replicated_tensor_sharding else (),
    )


@located
def replica_sharded_slice(t: Tensor, group: ReplicaGrouping | None = None) -> Tensor:
    """This replica's shard of its own `t`: `(ceil(t.nelms / group_size),)`, with `meta_shape` `t.shape`.

    The gradient is gathered from the group.
    """
    group = _checked_group(group)
    return SLICE(t, group=group, length=_shard_length(t, group), meta_shape=t.shape)


@located
def replicated_slice(t: Tensor, axis: int = 0, group: ReplicaGrouping | None = None) -> Tensor:
    """This replica's equal part of its own `t` along `axis`, which is removed if one entry is left on it.

    The gradient is gathered from the group.
    """
    group = _checked_group(group)
    shape, size, axis = required_tensor(t).shape, group.group_size, _integer_axis(axis)
    if not -t.rank <= axis < t.rank or shape[axis] % size:
        raise ValueError(f"Axis {axis} of the shape {shape} cannot be cut into {size} equal parts.")
    flat, axis, others = _flat_from(t, axis)
    part = SLICE(flat, group=group, length=t.nelms // size, meta_shape=())
    if shape[axis] != size:
        return _restored(part, axis, shape[axis] // size, others)
    part = RESHAPE(part, shape=others)
    # It moves nothing, but programs count two transposes for every axis after the first.
    return transpose(part, range(part.rank)) if axis else part


@located
def replicated_all_gather(
    t: Tensor, axis: int = 0, group: ReplicaGrouping | None = None, output_shape: OutputShape = "auto"
) -> Tensor:
    """The `t` of each member of this replica's group, in order. Its gradient is this replica's own part.

    Args:
        output_shape: `"new_axis"` gives `(group_size, *t.shape)`. `"concat"` joins along `axis`.
            `"meta_shape"` joins shards into `t.meta_shape`. `"auto"` is that for a shard, and
            otherwise `"concat"`.
    """
    check_choice("output_shape", output_shape, get_args(OutputShape))
    group, axis = _checked_group(group), _integer_axis(axis)
    size = group.group_size
    if required_tensor(t).meta_shape and output_shape in ("auto", "meta_shape"):
        return ALL_GATHER(t, group=group, shape=t.meta_shape)
    if output_shape == "meta_shape":
        # The shard of a scalar has the meta shape `()`, as does a tensor that is no shard.
        return ALL_GATHER(t, group=group, shape=() if t.nelms == 1 else (size * t.nelms,))
    flat, axis, others = _flat_from(t, 0 if output_shape == "new_axis" else axis)
    joined = ALL_GATHER(flat, group=group, shape=(size * t.nelms,))
    if output_shape == "new_axis":
        return RESHAPE(joined, shape=(size, *t.shape))
    return _restored(joined, axis, size * math.prod(t.shape[axis : axis + 1]), others)
