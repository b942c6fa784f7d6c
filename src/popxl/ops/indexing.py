"""Looking up entries by indices that are known only at run time."""

from dataclasses import replace

import jax
import jax.numpy as jnp
from jax import lax

from popxl._compiler.scope import HALVES, widened
from popxl._ir.deferred import Deferred, Value, dense
from popxl._ir.gradients import GradOp, vjp
from popxl._ir.locating import located
from popxl._ir.primitive import Primitive
from popxl._ir.spec import TensorSpec
from popxl._ir.tensor import HostBacked, Tensor
from popxl.errors import popart_exception
from popxl.ops._indices import indexed_axis, per_group, positions
from popxl.ops._rules import checked_axis, memory_hint, required_tensor, with_extent

__all__ = ["gather", "groupedgather", "onehot", "tied_gather"]


def _gathered(t: Tensor, indices: Tensor, axis: int, extent: int, grouped: bool) -> TensorSpec:
    return TensorSpec(with_extent(t.shape, axis, *indices.shape[grouped:]), t.dtype)


def _gather(table: Value, indices: Value, axis: int, extent: int) -> jax.Array:
    places = positions(dense(indices), extent)
    clamped = jnp.minimum(places, extent - 1)
    taken = table.take(clamped, axis) if isinstance(table, Deferred) else None
    if taken is None:
        taken = jnp.take(dense(table), clamped, axis, mode="clip")
    found = lax.broadcast_in_dim(places < extent, taken.shape, range(axis, axis + places.ndim))
    return lax.select(found, taken, jnp.zeros_like(taken))


def _table(dy: Tensor, indices: Tensor, axis: int, extent: int, grouped: bool) -> TensorSpec:
    return TensorSpec((*dy.shape[:axis], extent, *dy.shape[axis + indices.rank - grouped :]), dy.dtype)


def _add_up(dy: jax.Array, indices: jax.Array, axis: int, extent: int) -> jax.Array:
    table = jnp.zeros((*dy.shape[:axis], extent, *dy.shape[axis + indices.ndim :]), dy.dtype)
    return table.at[(slice(None),) * axis + (positions(indices, extent),)].add(dy, mode="drop")


def _add_up_widened(dy: jax.Array, indices: jax.Array, axis: int, extent: int) -> jax.Array:
    """Halves are added as float32, because their sum over a frequent index would stop growing."""
    count = indices.size
    if dy.dtype not in HALVES or not 0 < count < extent:
        return _add_up(widened(dy), indices, axis, extent)
    # The sums go in a short table, whose last entry stays zero, so that no large one is widened.
    places, turns = positions(indices, extent), jnp.arange(count, dtype=jnp.int32).reshape(indices.shape)
    entries = jnp.full(extent, count, jnp.int32).at[places].min(turns, mode="drop")
    sums = _add_up(widened(dy), entries.at[places].get(mode="fill", fill_value=-1), axis, count + 1)
    return jnp.take(sums.astype(dy.dtype), entries, axis, mode="clip")


def _encoded(t: Tensor, num_classes: Tensor, values: Tensor, classes: int, axis: int) -> TensorSpec:
    return TensorSpec((*t.shape[:axis], classes, *t.shape[axis:]), values.dtype)


def _onehot(indices: jax.Array, _: jax.Array, values: jax.Array, classes: int, axis: int) -> jax.Array:
    if values.size != 2:
        raise popart_exception(f"The values of onehot must be [off, on], not of shape {values.shape}.")
    off, on = values.ravel()
    return jnp.where(jax.nn.one_hot(positions(indices, classes), classes, dtype=bool, axis=axis), on, off)


def _gather_grad(op: GradOp, dy: Tensor) -> Tensor:
    return GATHER_GRAD(dy, op.inputs[1], **op.attrs)


GATHER = Primitive("Gather", _gathered, per_group(_gather), grad=_gather_grad, accepts_deferred=True)
TIED_GATHER = replace(GATHER, name="PopartTiedGather")
GATHER_GRAD = Primitive(
    "GatherGrad",
    _table,
    per_group(_add_up_widened),
    grad=lambda op, dy: GATHER(dy, op.inputs[1], **op.attrs),
    numeric=True,
)
ONEHOT = Primitive(
    "OneHot",
    _encoded,
    _onehot,
    grad=lambda op, dy: vjp(op, [dy], wrt=[2] if op.needed[2] else [], reads=[0]),
    widen=True,
)


def _apply_gather(
    primitive: Primitive,
    t: Tensor,
    indices: Tensor,
    axis: int,
    group_size: int,
    available_memory_proportion: float | None,
    zero_OOR: bool,
) -> Tensor:
    axis = indexed_axis(t, indices, axis, group_size)
    hints = {"available_memory_proportion": memory_hint(available_memory_proportion), "zero_OOR": zero_OOR}
    return primitive(t, indices, axis=axis, extent=t.shape[axis], grouped=group_size > 1, hints=hints)


@located
def gather(
    t: Tensor,
    indices: Tensor,
    axis: int = 0,
    available_memory_proportion: float | None = None,
    zero_OOR: bool = False,
) -> Tensor:
    """The entries of `t` at `indices` along `axis`, in whose place the result has the shape of `indices`.

    An index that is negative or too large passes no gradient back, and gives zeros if `zero_OOR` is
    set. Without it, programs must not rely on what such an index gives.
    """
    return _apply_gather(GATHER, t, indices, axis, 1, available_memory_proportion, zero_OOR)


@located
def tied_gather(
    t: Tensor,
    indices: Tensor,
    axis: int = 0,
    available_memory_proportion: float | None = None,
    zero_OOR: bool = False,
) -> Tensor:
    """`gather`, for a table that a matmul uses too. The shapes and values are the same."""
    return _apply_gather(TIED_GATHER, t, indices, axis, 1, available_memory_proportion, zero_OOR)


@located
def groupedgather(
    t: Tensor,
    indices: Tensor,
    axis: int = 0,
    group_size: int = 1,
    available_memory_proportion: float | None = None,
    zero_OOR: bool = False,
) -> Tensor:
    """`gather` from each `t[i]` with `indices[i]`, where both lead with an axis of `group_size`.

    `axis` is one of `t`, and the result has `indices.shape[1:]` in its place. With a `group_size`
    of 1 there is no group axis, and this is `gather`.
    """
    return _apply_gather(GATHER, t, indices, axis, group_size, available_memory_proportion, zero_OOR)


@located
def onehot(t: Tensor, num_classes: Tensor, values: Tensor, axis: int) -> Tensor:
    """The indices `t` spread over a new `axis` of extent `num_classes`, filled from `values = [off, on]`.

    `num_classes` is a constant or a variable of one element, whose value is read now. An index
    that is negative or too large gives `off` throughout.
    """
    axis = checked_axis(axis, required_tensor(t).rank + 1)
    required_tensor(num_classes, "num_classes")
    if not isinstance(num_classes, HostBacked) or num_classes.nelms != 1:
        raise popart_exception(
            f"num_classes sets a shape, so it must be a constant or a variable of one element: {num_classes}."
        )
    if (classes := int(num_classes._data.flat[0])) < 0:
        raise popart_exception(f"num_classes cannot be negative, but is {classes}.")
    return ONEHOT(t, num_classes, values, classes=classes, axis=axis)
