"""Which device runs which replicas."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from popxl._launch import Launch
from popxl.ir import Ir

DEVICE_AXIS = "device"


@dataclass(frozen=True)
class Spread:
    """`count` replicas in order, in `fold` lanes on each of `devices`, which are in order of instance.

    An instance's last device may have spare lanes. Each repeats the instance's last replica, so it
    meets no fault and takes no branch that a real one does not, and nothing reads its results.
    Without `devices`, every lane is on JAX's default device.
    """

    count: int
    fold: int
    devices: tuple[Any, ...] = ()
    instances: int = 1
    instance: int = 0

    @classmethod
    def of(cls, ir: Ir) -> Self:
        """The fewest lanes on a device that the visible devices allow, on as few of them as that takes."""
        local, instances = ir.instance_replication_factor, ir._instances
        if instances == 1 and (local == 1 or jax.config.values["jax_default_device"] is not None):
            return cls(local, local)
        available = devices_by_instance() if instances > 1 else [jax.local_devices()]
        fold = -(-local // min(map(len, available)))
        devices = tuple(device for own in available for device in own[: -(-local // fold)])
        if len(devices) == 1:
            return cls(local, local)
        return cls(
            local * instances, fold, devices, instances, Launch.current().instance if instances > 1 else 0
        )

    @cached_property
    def lanes(self) -> np.ndarray:
        """The replica in each lane, as `(devices, fold)`."""
        local = self.count // self.instances
        within = np.minimum(np.arange(local + -local % self.fold), local - 1)
        return (np.arange(0, self.count, local)[:, None] + within).reshape(-1, self.fold).astype(np.int32)

    @cached_property
    def real_lanes(self) -> np.ndarray:
        """Each replica's position in the flattened `lanes`."""
        return np.unique(self.lanes, return_index=True)[1].astype(np.int32)

    @property
    def has_spare_lanes(self) -> bool:
        return self.lanes.size > self.count

    @property
    def local(self) -> range:
        """The replicas that this process drives."""
        size = self.count // self.instances
        return range(self.instance * size, (self.instance + 1) * size)

    @cached_property
    def local_lanes(self) -> dict[Any, list[int]]:
        """The replicas in the lanes of each device of this process, None being the default one."""
        lanes = list(zip(self.devices or (None,), self.lanes.tolist(), strict=True))
        return {device: replicas for device, replicas in lanes if replicas[0] in self.local}

    @cached_property
    def mesh(self) -> Mesh:
        return Mesh(np.array(self.devices), (DEVICE_AXIS,))

    def sharding(self, axis: int | None) -> NamedSharding | None:
        """That of an array with the lanes on `axis` or, for None, with a copy on each device."""
        return NamedSharding(self.mesh, partition(axis)) if self.devices else None

    def joined(self, axis: int | None, parts: Sequence[jax.Array]) -> jax.Array:
        """One array from a part on each local device: its lanes along `axis` or, for None, a whole copy."""
        first, sharding = parts[0], self.sharding(axis)
        if sharding is None:
            return first
        shape = tuple(n * len(self.devices) if i == axis else n for i, n in enumerate(first.shape))
        return jax.make_array_from_single_device_arrays(
            shape, sharding.with_memory_kind(first.sharding.memory_kind or "device"), list(parts)
        )


def partition(axis: int | None) -> PartitionSpec:
    """How `Spread.sharding` cuts an array."""
    return PartitionSpec() if axis is None else PartitionSpec(*[None] * axis, DEVICE_AXIS)


def devices_by_instance() -> list[list[Any]]:
    """The devices of each instance of the launch."""
    launch = Launch.current()
    if (jax.process_count(), jax.process_index()) != (launch.instances, launch.instance):
        raise RuntimeError(
            f"This is instance {launch.instance} of {launch.instances}, but JAX has it as process "
            f"{jax.process_index()} of {jax.process_count()}. Only the processes that `abele run` starts "
            "can share replicas, and not their children."
        )
    return [[d for d in jax.devices() if d.process_index == index] for index in range(launch.instances)]
