"""Registers the device with torch, for the life of the process."""

from types import ModuleType
from typing import Any

import torch
from torch import UntypedStorage
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

from torch_npu._device.accelerator import register_pinning, serve_accelerator_api
from torch_npu._device.autocast import register_autocast
from torch_npu._device.compiler import keep_from_inductor
from torch_npu._device.kernels import register_kernels
from torch_npu._device.memory import NAME, check_device, device_storage

_libraries: list[torch.library.Library] = []

# Ahead of torch's own entry (23), which refuses a device that does not report itself available.
_LOAD_PRIORITY = 19


def register_backend(device_module: ModuleType) -> None:
    """Make "npu" a torch device, with `device_module` as `torch.npu`."""
    _setup_privateuseone_for_python_backend(NAME, backend_module=device_module)
    _libraries.extend([*register_kernels(), *register_autocast(), register_pinning()])
    serve_accelerator_api(device_module)
    keep_from_inductor()
    torch.serialization.register_package(_LOAD_PRIORITY, lambda storage: None, _restore_storage)
    # A backend written in Python cannot register an allocator, and torch crashes without one.
    UntypedStorage.__new__ = staticmethod(_new_storage)  # type: ignore[method-assign, assignment]
    UntypedStorage.new = lambda self: type(self)(device=self.device)  # type: ignore[method-assign]


def _restore_storage(host: Any, location: str) -> Any:
    if location.partition(":")[0] != NAME:
        return None
    check_device(location)
    return device_storage(host)


def _new_storage(cls: type[UntypedStorage], *args: Any, **kwargs: Any) -> Any:
    allocate: Any = torch._C.StorageBase.__new__
    device = kwargs.get("device")
    if device is None or torch.device(device).type != NAME:
        return allocate(cls, *args, **kwargs)
    check_device(device)
    return device_storage(allocate(cls, *args, **kwargs | {"device": "cpu"}))
