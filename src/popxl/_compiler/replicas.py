"""Communication between replicas, as seen by the code of one replica."""

from collections.abc import Callable
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import lax

from popxl.errors import popart_exception
from popxl.replica_grouping import ReplicaGrouping

AXIS = "replica"


@dataclass(frozen=True)
class Replicas:
    """Several replicas are the axis `AXIS` of a `vmap`. A single replica has no such axis."""

    count: int

    def index(self) -> jax.Array:
        """This replica's number, as an int32 scalar."""
        return lax.axis_index(AXIS) if self.count > 1 else jnp.int32(0)

    def rank(self, group: ReplicaGrouping) -> jax.Array:
        """This replica's position in its group."""
        return self.index() // group.stride % group.group_size

    def any(self, condition: jax.Array) -> jax.Array:
        """Whether `condition` holds on some replica. All get one answer, so they can branch together."""
        return lax.pmax(condition.astype(jnp.int32), AXIS) > 0 if self.count > 1 else condition

    def all_gather(self, x: jax.Array, group: ReplicaGrouping) -> jax.Array:
        """The `x` of each member of this replica's group, stacked in order of rank."""
        if group.group_size == 1:
            return x[None]
        return self._own(self._by_group(x, group), group)

    def all_reduce(
        self, x: jax.Array, group: ReplicaGrouping, reduce: Callable[..., jax.Array] = jnp.sum
    ) -> jax.Array:
        """`reduce(..., axis=...)` over the `x` of the members of this replica's group."""
        if group.group_size == 1:
            return reduce(x[None], axis=0)
        return self._own(reduce(self._by_group(x, group), axis=1), group)

    def _by_group(self, x: jax.Array, group: ReplicaGrouping) -> jax.Array:
        """Every replica's `x`, as `(groups, group size, *x.shape)`. Under `vmap` this moves no data."""
        stride, size = group.stride, group.group_size
        if self.count % (stride * size):
            raise popart_exception(f"{group} does not fit the program's {self.count} replicas.")
        blocks = self.count // (stride * size)
        everyone = lax.all_gather(x, AXIS).reshape(blocks, size, stride, *x.shape)
        return everyone.swapaxes(1, 2).reshape(blocks * stride, size, *x.shape)

    def _own(self, per_group: jax.Array, group: ReplicaGrouping) -> jax.Array:
        if len(per_group) == 1:
            return per_group[0]
        index, stride = self.index(), group.stride
        own = index % stride + stride * (index // (stride * group.group_size))
        return lax.dynamic_index_in_dim(per_group, own, keepdims=False, allow_negative_indices=False)
