"""What torch asks of any accelerator, and a backend written in Python has no hook for."""

from types import ModuleType

import torch
from torch import Tensor

_MEMORY_FUNCTIONS = (
    "empty_cache",
    "max_memory_allocated",
    "max_memory_reserved",
    "memory_allocated",
    "memory_reserved",
    "memory_stats",
    "reset_peak_memory_stats",
)


def serve_accelerator_api(npu: ModuleType) -> None:
    """Answer `torch.accelerator` from the device module."""
    # Below the public functions, which a library may have imported by name already.
    for name, function in {
        "emptyHostCache": npu.empty_cache,
        "getMemoryInfo": npu.mem_get_info,
        "getStream": npu.current_stream,
        "isAllocatorInitialized": lambda: False,
        "setDeviceIndex": npu.set_device,
        "setStream": npu.set_stream,
        "synchronizeDevice": npu.synchronize,
    }.items():
        setattr(torch._C, f"_accelerator_{name}", function)
    for name in _MEMORY_FUNCTIONS:
        for module in (torch.accelerator, torch.accelerator.memory):
            setattr(module, name, getattr(npu, name))


def register_pinning() -> torch.library.Library:
    """Make pinning a host copy that remembers being pinned."""
    library = torch.library.Library("aten", "IMPL")
    library.impl("_pin_memory", _pin_memory, "CPU")
    library.impl("is_pinned", _is_pinned, "CPU")
    return library


def _pin_memory(tensor: Tensor, device: torch.device | None = None) -> Tensor:
    copy = tensor.clone()
    copy.untyped_storage()._is_pinned_copy = True  # type: ignore[attr-defined]
    return copy


def _is_pinned(tensor: Tensor, device: torch.device | None = None) -> bool:
    return hasattr(tensor.untyped_storage(), "_is_pinned_copy")
