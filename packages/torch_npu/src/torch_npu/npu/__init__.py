"""The device module, also reachable as `torch.npu`."""

import os
from contextlib import AbstractContextManager, nullcontext
from types import SimpleNamespace
from typing import TYPE_CHECKING, NamedTuple

import torch

from torch_npu._device.memory import Device as _Device
from torch_npu._device.memory import check_device as _check_device
from torch_npu.npu import amp, memory, random, streams, utils
from torch_npu.npu.memory import (
    empty_cache,
    max_memory_allocated,
    max_memory_reserved,
    mem_get_info,
    memory_allocated,
    memory_reserved,
    memory_stats,
    reset_max_memory_allocated,
    reset_peak_memory_stats,
)
from torch_npu.npu.random import (
    get_rng_state,
    get_rng_state_all,
    initial_seed,
    manual_seed,
    manual_seed_all,
    set_rng_state,
    set_rng_state_all,
)
from torch_npu.npu.streams import (
    Event,
    Stream,
    current_stream,
    default_stream,
    is_current_stream_capturing,
    set_stream,
    stream,
)

__all__ = [
    "Event",
    "Stream",
    "amp",
    "config",
    "current_device",
    "current_stream",
    "default_stream",
    "device",
    "device_count",
    "empty_cache",
    "get_amp_supported_dtype",
    "get_device_name",
    "get_device_properties",
    "get_rng_state",
    "get_rng_state_all",
    "get_soc_version",
    "init",
    "initial_seed",
    "is_available",
    "is_bf16_supported",
    "is_current_stream_capturing",
    "is_initialized",
    "manual_seed",
    "manual_seed_all",
    "max_memory_allocated",
    "max_memory_reserved",
    "mem_get_info",
    "memory",
    "memory_allocated",
    "memory_reserved",
    "memory_stats",
    "random",
    "reset_max_memory_allocated",
    "reset_peak_memory_stats",
    "set_compile_mode",
    "set_device",
    "set_rng_state",
    "set_rng_state_all",
    "set_stream",
    "stream",
    "streams",
    "synchronize",
    "utils",
]

# Options that programs set. None of them affects a result.
config = SimpleNamespace()

# Activation checkpointing replays the device's random stream only if this is set.
_initialized = True


class _DeviceProperties(NamedTuple):
    name: str
    total_memory: int


def is_available() -> bool:
    """True, unless the environment sets `ABELE_NPU_AVAILABLE=0`. The device works either way.

    Libraries take True as leave to move their work here.
    """
    return os.environ.get("ABELE_NPU_AVAILABLE") != "0"


def init() -> None:
    """Do nothing: importing `torch_npu` is all that the device needs."""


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


def get_device_properties(device: _Device = None) -> _DeviceProperties:
    """The device's `name` and `total_memory`."""
    return _DeviceProperties(get_device_name(device), memory.TOTAL_BYTES)


def get_soc_version() -> int:
    """The vendor's number for a 910B."""
    return 220


def is_bf16_supported() -> bool:
    """True, as on a 910B."""
    return True


def set_compile_mode(jit_compile: bool = False) -> None:
    """Do nothing, since no op is compiled."""


def get_amp_supported_dtype() -> list[torch.dtype]:
    """The types that `torch.autocast` accepts for this device, even when it is disabled."""
    return [torch.float16, torch.bfloat16]


def _is_in_bad_fork() -> bool:
    return False


# Hidden from type checkers, which would otherwise accept any name.
if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        raise AttributeError(f"torch.npu.{name} is not emulated by abele-npu")
