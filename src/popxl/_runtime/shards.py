"""Arrays that span devices, and the parts of them that this process has."""

import jax
import numpy as np

from popxl._compiler.spread import Spread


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
    return spread.joined(1, parts)


def to_stream(spread: Spread, result: jax.Array) -> np.ndarray:
    """The inverse of `from_stream`."""
    return np.concatenate(parts_of(spread, result), axis=1)[:, : len(spread.local)]
