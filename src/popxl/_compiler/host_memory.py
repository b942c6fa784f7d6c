"""Keeping remote buffers in the host's memory, so that a device holds only the entries that are loaded."""

import os

import jax
from jax.sharding import Sharding, make_single_device_sharding

from abele_kernels.backends import current_backend
from popxl._compiler.spread import Spread

_VARIABLE = "ABELE_REMOTE_BUFFERS"


def holds_remote_buffers(spread: Spread) -> bool:
    """Whether the host does: by default, where the device has a memory of its own."""
    choice = os.environ.get(_VARIABLE) or ("device" if current_backend().uses_host_memory else "host")
    if choice not in ("host", "device"):
        raise ValueError(f"{_VARIABLE} must be 'host' or 'device', not {choice!r}.")
    # XLA moves slices between memories. The lanes of a device would gather and scatter instead.
    return choice == "host" and spread.fold == 1


def pinned(sharding: Sharding | jax.Device | None) -> Sharding:
    """The host memory that goes with some devices, or for None with the default one."""
    if not isinstance(sharding, Sharding):
        sharding = make_single_device_sharding(sharding or jax.device_put(0).device)
    return sharding.with_memory_kind("pinned_host")


def beside(value: jax.Array, other: jax.Array) -> jax.Array:
    """`value` in the memory that `other` is in."""
    space = jax.typeof(other).memory_space
    return value if jax.typeof(value).memory_space == space else jax.device_put(value, space)
