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
    parts = []
    for device, replicas in spread.local_lanes.items():
        lanes = [replica - spread.local.start for replica in replicas]
        # A slice copies nothing, but cannot repeat a replica for the spare lanes.
        has_spares = lanes[-1] - lanes[0] + 1 < len(lanes)
        parts.append(jax.device_put(data[:, lanes if has_spares else slice(lanes[0], lanes[-1] + 1)], device))
    return spread.joined(1, parts)


def to_stream(spread: Spread, result: jax.Array) -> np.ndarray:
    """The inverse of `from_stream`."""
    return np.concatenate(parts_of(spread, result), axis=1)[:, : len(spread.local)]
