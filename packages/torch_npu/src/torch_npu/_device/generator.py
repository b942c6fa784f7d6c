"""The device's own random stream. As on hardware, drawing from it leaves the host's untouched."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

GENERATOR = torch.Generator().manual_seed(torch.initial_seed())


@contextmanager
def device_stream() -> Iterator[None]:
    """Make host kernels draw from the device's stream; not all of them take a generator."""
    host_state = torch.get_rng_state()
    torch.set_rng_state(GENERATOR.get_state())
    try:
        yield
    finally:
        GENERATOR.set_state(torch.get_rng_state())
        torch.set_rng_state(host_state)
