"""Communication between replicas, as seen by the code of one replica.

A collective works among the lanes of a device first, and sends only what is left to other devices.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from popxl._compiler.spread import DEVICE_AXIS, Spread
from popxl.errors import popart_exception
from popxl.replica_grouping import ReplicaGrouping

LANE_AXIS = "lane"

# Called as `reduce(x, axis=...)`. It may be applied in stages, so it must be associative.
Reduce = Callable[..., jax.Array]


@dataclass(frozen=True)
class _Cut:
    """How a group falls on the devices: `size` members `stride` apart on each of several `peers`.

    If the devices do not all hold like parts, each takes every replica's value and has no peers.
    """

    stride: int
    size: int
    peers: list[list[int]] | None = None
    takes_everyone: bool = False


@dataclass(frozen=True)
class Replicas:
    """Devices are an axis of a `shard_map`, and lanes that of a `vmap`. Neither exists with one entry."""

    spread: Spread

    @property
    def count(self) -> int:
        return self.spread.count

    def index(self) -> jax.Array:
        """This replica's number, as an int32 scalar."""
        if not self.spread.devices:
            return self._lane()
        position = lax.axis_index(DEVICE_AXIS) * self.spread.fold + self._lane()
        if self.spread.has_spare_lanes:
            return _entry(jnp.asarray(self.spread.lanes.ravel()), position)
        return position

    def rank(self, group: ReplicaGrouping) -> jax.Array:
        """This replica's position in its group."""
        return self.index() // group.stride % group.group_size

    def any(self, condition: jax.Array) -> jax.Array:
        """Whether `condition` holds on some replica. All get one answer, so they can branch together."""
        if self.spread.fold > 1:
            condition = lax.pmax(condition.astype(jnp.int32), LANE_AXIS) > 0
        if self.spread.devices:
            condition = lax.pmax(condition.astype(jnp.int32), DEVICE_AXIS) > 0
        return condition

    def everyone(self, x: jax.Array) -> jax.Array:
        """The `x` of every replica, stacked in order. On one device this moves no data."""
        return self.joined(self._lanes(x))

    def joined(self, lanes: jax.Array) -> jax.Array:
        """From a row for each lane of this device, a row for each replica."""
        if self.spread.devices:
            lanes = lax.all_gather(lanes, DEVICE_AXIS, tiled=True)
        return lanes[self.spread.real_lanes] if self.spread.has_spare_lanes else lanes

    def reported(self) -> jax.Array:
        """Which of `everyone` this device tells the host about: its instance's, if it is the first there."""
        if not self.spread.devices:
            return jnp.ones(self.count, bool)
        local = len(self.spread.local)
        first = _entry(jnp.asarray(self.spread.lanes[:, 0]), lax.axis_index(DEVICE_AXIS))
        return jnp.arange(self.count, dtype=jnp.int32) // local * local == first

    def all_gather(self, x: jax.Array, group: ReplicaGrouping) -> jax.Array:
        """The `x` of each member of this replica's group, stacked in order of rank."""
        if group.group_size == 1:
            return x[None]
        cut = self._cut(group)
        members = self._by_group(x, cut)
        if cut.peers:
            members = lax.all_gather(members, DEVICE_AXIS, axis_index_groups=cut.peers, axis=1, tiled=True)
        return self._own(members, cut)

    def all_reduce(self, x: jax.Array, group: ReplicaGrouping, reduce: Reduce = jnp.sum) -> jax.Array:
        """`reduce` over the `x` of the members of this replica's group."""
        if group.group_size == 1:
            return reduce(x[None], axis=0)
        cut = self._cut(group)
        reduced = reduce(self._by_group(x, cut), axis=1)
        if cut.peers and reduce is jnp.sum:
            reduced = lax.psum(reduced, DEVICE_AXIS, axis_index_groups=cut.peers)
        elif cut.peers:
            # JAX has no collective product, and the maximum of a transport may drop a NaN.
            reduced = reduce(lax.all_gather(reduced, DEVICE_AXIS, axis_index_groups=cut.peers), axis=0)
        return self._own(reduced, cut)

    def reduce_scatter(
        self, chunks: jax.Array, group: ReplicaGrouping, reduce: Reduce = jnp.sum
    ) -> jax.Array:
        """The entry of `all_reduce(chunks)` at this replica's rank. A sum never makes the other entries."""
        if group.group_size == 1:
            return reduce(chunks, axis=0)
        cut = self._cut(group)
        if cut.peers and reduce is not jnp.sum:
            return _entry(self.all_reduce(chunks, group, reduce), self.rank(group))
        reduced = reduce(self._by_group(chunks, cut), axis=1)
        if cut.peers:
            parts = reduced.reshape(len(reduced), len(cut.peers[0]), cut.size, *chunks.shape[1:])
            reduced = lax.psum_scatter(parts.swapaxes(0, 1), DEVICE_AXIS, axis_index_groups=cut.peers)
        reduced = reduced.reshape(len(reduced) * cut.size, *chunks.shape[1:])
        return _entry(reduced, self._group_index(cut) * cut.size + self._row(cut) // cut.stride % cut.size)

    def _cut(self, group: ReplicaGrouping) -> _Cut:
        stride, size, fold = group.stride, group.group_size, self.spread.fold
        span = stride * size
        if self.count % span:
            raise popart_exception(f"{group} does not fit the program's {self.count} replicas.")
        if self.spread.has_spare_lanes or any(fold % n and n % fold for n in (stride, span)):
            return _Cut(stride, size, takes_everyone=True)
        if fold % span == 0:
            return _Cut(stride, size)
        near = math.gcd(stride, fold)
        peers = _grouped(np.arange(len(self.spread.devices)), stride // near, size * near // fold)
        return _Cut(near, fold // near, peers.tolist())

    def _lane(self) -> jax.Array:
        return lax.axis_index(LANE_AXIS) if self.spread.fold > 1 else jnp.int32(0)

    def _lanes(self, x: jax.Array) -> jax.Array:
        return lax.all_gather(x, LANE_AXIS) if self.spread.fold > 1 else x[None]

    def _by_group(self, x: jax.Array, cut: _Cut) -> jax.Array:
        """The `x` of the replicas that this device sees, as `(groups, cut.size, *x.shape)`."""
        return _grouped(self.everyone(x) if cut.takes_everyone else self._lanes(x), cut.stride, cut.size)

    def _row(self, cut: _Cut) -> jax.Array:
        return self.index() if cut.takes_everyone else self._lane()

    def _group_index(self, cut: _Cut) -> jax.Array:
        row = self._row(cut)
        return row % cut.stride + cut.stride * (row // (cut.stride * cut.size))

    def _own(self, per_group: jax.Array, cut: _Cut) -> jax.Array:
        return per_group[0] if len(per_group) == 1 else _entry(per_group, self._group_index(cut))


def _grouped(rows: Any, stride: int, size: int) -> Any:
    """`rows` as `(groups, size, ...)`, where the members of a group are `stride` apart."""
    blocks = len(rows) // (stride * size)
    split = rows.reshape(blocks, size, stride, *rows.shape[1:])
    return split.swapaxes(1, 2).reshape(blocks * stride, size, *rows.shape[1:])


def _entry(x: jax.Array, index: jax.Array) -> jax.Array:
    return lax.dynamic_index_in_dim(x, index, keepdims=False, allow_negative_indices=False)
