"""Arrays that span devices, from and to the parts that this process has."""

from collections.abc import Sequence

import jax
import numpy as np

from popxl._compiler.spread import Spread


def joined(spread: Spread, axis: int | None, parts: Sequence[jax.Array]) -> jax.Array:
    """One array from a part on each local device: its lanes along `axis` or, for None, a whole copy."""
    first = parts[0]
    if not spread.devices:
        return first
    shape = tuple(n * len(spread.devices) if i == axis else n for i, n in enumerate(first.shape))
    sharding = spread.sharding(axis)
    assert sharding is not None
    return jax.make_array_from_single_device_arrays(
        shape, sharding.with_memory_kind(first.sharding.memory_kind), list(parts)
    )


def parts_of(spread: Spread, array: jax.Array) -> list[np.ndarray]:
    """What each local device holds of `array`, on the host. On the CPU nothing is copied."""
    if not spread.devices:
        return [np.asarray(array)]
    held = {shard.device: shard.data for shard in array.addressable_shards}
    return [np.asarray(held[device]) for device in spread.local_lanes]


def from_stream(spread: Spread, data: np.ndarray) -> jax.Array:
    """The argument for a stream's `data` of shape `(transfers, local replicas, ...)`."""
    parts = [
        jax.device_put(data[:, [replica - spread.local.start for replica in replicas]], device)
        for device, replicas in spread.local_lanes.items()
    ]
    return joined(spread, 1, parts)


def to_stream(spread: Spread, result: jax.Array) -> np.ndarray:
    """The inverse of `from_stream`."""
    return np.concatenate(parts_of(spread, result), axis=1)[:, : len(spread.local)]
