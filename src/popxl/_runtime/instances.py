"""What the instances of a launch tell each other between runs, through XLA's collectives.

Every instance must make the same calls in the same order, which `meet` checks.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import lax

from popxl._compiler.spread import DEVICE_AXIS, Spread, devices_by_instance, partition
from popxl._launch import Launch
from popxl.errors import popart_runtime_error, poplar_runtime_error

_LONGEST_PURPOSE = 120
# Each size is a program to compile. The last bounds the memory that an exchange takes.
_WORDS = [4**power for power in range(3, 12)]


def meet(purpose: str) -> None:
    """Wait for the other instances, and raise in each unless all came with the same `purpose`."""
    launch = Launch.current()
    if launch.instances == 1:
        return
    texts = np.zeros(launch.instances, f"S{_LONGEST_PURPOSE}")
    texts[launch.instance] = purpose.encode()
    merge(texts)
    if (texts != texts[0]).any():
        lines = [
            f"\n  instance {n} is about to {text.decode(errors='replace')}" for n, text in enumerate(texts)
        ]
        raise popart_runtime_error(
            "The instances must build the same programs, and run, fetch and save them in the same order, "
            f"but:{''.join(lines)}"
        )


def broadcast(message: bytes) -> bytes:
    """The `message` of instance 0."""
    launch = Launch.current()
    if launch.instances == 1:
        return message
    meet("take a message from instance 0")
    length = np.array([0 if launch.instance else len(message)], np.int64)
    merge(length)
    content = np.zeros(length, np.uint8) if launch.instance else np.frombuffer(message, np.uint8).copy()
    merge(content)
    return content.tobytes()


def merge(array: np.ndarray) -> None:
    """Fill in what the other instances have of a C-ordered `array`, each byte of which only one has set."""
    spread, add = _adder()
    flat = array.reshape(-1).view(np.uint8)
    for start in range(0, len(flat), 4 * _WORDS[-1]):
        part = flat[start : start + 4 * _WORDS[-1]]
        words = np.zeros(next(size for size in _WORDS if 4 * size >= len(part)), np.uint32)
        words.view(np.uint8)[: len(part)] = part
        ours = spread.joined(0, [jax.device_put(words, device) for device in spread.local_lanes])
        try:
            total = np.asarray(add(ours))
        # JAX raises either, by whether the failure comes before or after the call returns.
        except (RuntimeError, ValueError) as error:
            raise poplar_runtime_error(f"The other instances could not be reached: {error}") from error
        part[:] = total.view(np.uint8)[: len(part)]


@functools.cache
def _adder() -> tuple[Spread, Callable[..., Any]]:
    firsts = tuple(devices[0] for devices in devices_by_instance())
    spread = Spread(len(firsts), 1, firsts, len(firsts), Launch.current().instance)
    add = functools.partial(lax.psum, axis_name=DEVICE_AXIS)
    return spread, jax.jit(
        jax.shard_map(add, mesh=spread.mesh, in_specs=partition(0), out_specs=partition(None))
    )
