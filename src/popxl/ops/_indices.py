"""What the ops that take a tensor of indices share."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from popxl._ir.deferred import dense
from popxl._ir.tensor import Tensor
from popxl.errors import popart_exception
from popxl.ops._rules import checked_axis, required_tensor


def positions(indices: jax.Array, extent: int) -> jax.Array:
    """`indices` as int32, with `extent` for each that is out of range. JAX would wrap negative ones."""
    if indices.dtype.itemsize < 8:
        indices = indices.astype(jnp.int32)
    return jnp.where((indices >= 0) & (indices < extent), indices, extent).astype(jnp.int32)


def indexed_axis(t: Tensor, indices: Tensor, axis: int, group_size: int) -> int:
    """`axis` of `t` counted from the start, once `t` and `indices` are found to lead with the groups."""
    axis = checked_axis(axis, required_tensor(t).rank)
    required_tensor(indices, "indices")
    if group_size < 1:
        raise popart_exception(f"group_size must be positive, not {group_size}.")
    if group_size > 1 and axis == 0:
        raise popart_exception("Axis 0 runs over the groups, so it cannot be the one that is indexed.")
    if group_size > 1 and not t.shape[:1] == indices.shape[:1] == (group_size,):
        raise popart_exception(f"The first axis of {t} and of {indices} must have extent {group_size}.")
    return axis


def per_group(lower: Callable[..., jax.Array]) -> Callable[..., jax.Array]:
    """`lower`, with a further keyword `grouped` that maps it over a first axis of all its arrays."""

    def lower_groups(*arrays: Any, axis: int, grouped: bool, **attrs: Any) -> jax.Array:
        if grouped:
            return jax.vmap(partial(lower, axis=axis - 1, **attrs))(*map(dense, arrays))
        return lower(*arrays, axis=axis, **attrs)

    return lower_groups
