"""Seeding the device's random stream, and saving its state."""

from collections.abc import Iterable

import torch

from torch_npu._device.generator import GENERATOR
from torch_npu._device.memory import Device, check_device


def manual_seed(seed: int) -> None:
    """Seed the device's random stream, and leave the host's alone."""
    GENERATOR.manual_seed(int(seed))


def manual_seed_all(seed: int) -> None:
    """Seed every device. `torch.manual_seed` calls this."""
    manual_seed(seed)


def get_rng_state(device: Device = None) -> torch.Tensor:
    """The state of the device's random stream, as a host tensor."""
    check_device(device)
    return GENERATOR.get_state()


def set_rng_state(new_state: torch.Tensor, device: Device = None) -> None:
    """Restore a state that `get_rng_state` gave."""
    check_device(device)
    GENERATOR.set_state(new_state)


def get_rng_state_all() -> list[torch.Tensor]:
    """The state of each device's random stream."""
    return [get_rng_state()]


def set_rng_state_all(new_states: Iterable[torch.Tensor]) -> None:
    """Restore the states that `get_rng_state_all` gave."""
    for index, state in enumerate(new_states):
        set_rng_state(state, index)


def initial_seed() -> int:
    """The seed of the device's random stream."""
    return GENERATOR.initial_seed()
