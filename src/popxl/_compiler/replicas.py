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

    def everyone(self, x: jax.Array) -> jax.Array:
        """The `x` of every replica, stacked in order. Under `vmap` this moves no data."""
        return lax.all_gather(x, AXIS) if self.count > 1 else x[None]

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

    def reduce_scatter(
        self, chunks: jax.Array, group: ReplicaGrouping, reduce: Callable[..., jax.Array] = jnp.sum
    ) -> jax.Array:
        """The entry of `all_reduce(chunks)` at this replica's rank. No replica holds the other entries."""
        if group.group_size == 1:
            return reduce(chunks, axis=0)
        reduced = reduce(self._by_group(chunks, group), axis=1).reshape(self.count, *chunks.shape[1:])
        return _entry(reduced, self._group_index(group) * group.group_size + self.rank(group))

    def _by_group(self, x: jax.Array, group: ReplicaGrouping) -> jax.Array:
        """Every replica's `x`, as `(groups, group size, *x.shape)`."""
        stride, size = group.stride, group.group_size
        if self.count % (stride * size):
            raise popart_exception(f"{group} does not fit the program's {self.count} replicas.")
        blocks = self.count // (stride * size)
        everyone = self.everyone(x).reshape(blocks, size, stride, *x.shape)
        return everyone.swapaxes(1, 2).reshape(blocks * stride, size, *x.shape)

    def _group_index(self, group: ReplicaGrouping) -> jax.Array:
        index, stride = self.index(), group.stride
        return index % stride + stride * (index // (stride * group.group_size))

    def _own(self, per_group: jax.Array, group: ReplicaGrouping) -> jax.Array:
        return per_group[0] if len(per_group) == 1 else _entry(per_group, self._group_index(group))


def _entry(x: jax.Array, index: jax.Array) -> jax.Array:
    return lax.dynamic_index_in_dim(x, index, keepdims=False, allow_negative_indices=False)
