"""The device module, also reachable as `torch.npu`."""

import os
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING

import torch

from torch_npu._device.generator import GENERATOR as _GENERATOR
from torch_npu._device.memory import check_device as _check_device

__all__ = [
    "current_device",
    "device",
    "device_count",
    "empty_cache",
    "get_amp_supported_dtype",
    "get_device_name",
    "get_rng_state",
    "is_available",
    "is_initialized",
    "manual_seed",
    "manual_seed_all",
    "set_compile_mode",
    "set_device",
    "set_rng_state",
    "synchronize",
]

_Device = torch.device | str | int | None

# Activation checkpointing replays the device's random stream only if this is set.
_initialized = True


def is_available() -> bool:
    """False, unless the environment sets `ABELE_NPU_AVAILABLE=1`. The device works either way.

    Libraries take True as leave to move their work here and to call vendor ops that we lack.
    """
    return os.environ.get("ABELE_NPU_AVAILABLE") == "1"


def is_initialized() -> bool:
    """True: importing `torch_npu` is all that the device needs."""
    return _initialized


def device_count() -> int:
    """The number of emulated devices."""
    return 1


def current_device() -> int:
    """The index of the selected device."""
    return 0


def set_device(device: _Device) -> None:
    """Select a device, which has to be the only one."""
    _check_device(device)


def device(device: _Device) -> AbstractContextManager[None]:
    """Select a device for a `with` block."""
    _check_device(device)
    return nullcontext()


def get_device_name(device: _Device = None) -> str:
    """The name of the chip that is imitated."""
    _check_device(device)
    return "Ascend910B (emulated)"


def synchronize(device: _Device = None) -> None:
    """Return at once, since every op has finished by the time it returns."""
    _check_device(device)


def empty_cache() -> None:
    """Do nothing, since freed memory goes straight back to the host."""


def set_compile_mode(jit_compile: bool = False) -> None:
    """Do nothing, since no op is compiled."""


def manual_seed(seed: int) -> None:
    """Seed the device's random stream, and leave the host's alone."""
    _GENERATOR.manual_seed(int(seed))


def manual_seed_all(seed: int) -> None:
    """Seed every device. `torch.manual_seed` calls this."""
    manual_seed(seed)


def get_rng_state(device: _Device = None) -> torch.Tensor:
    """The state of the device's random stream, as a host tensor."""
    _check_device(device)
    return _GENERATOR.get_state()


def set_rng_state(new_state: torch.Tensor, device: _Device = None) -> None:
    """Restore a state that `get_rng_state` gave."""
    _check_device(device)
    _GENERATOR.set_state(new_state)


def get_amp_supported_dtype() -> list[torch.dtype]:
    """The types that `torch.autocast` accepts for this device, even when it is disabled."""
    return [torch.float16, torch.bfloat16]


def _is_in_bad_fork() -> bool:
    return False


# Hidden from type checkers, which would otherwise accept any name.
if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        raise AttributeError(f"torch.npu.{name} is not emulated by abele-npu")
