"""Device memory, and the two-way mapping between device tensors and host tensors.

A device storage points into a host storage, which it keeps alive. Moving a tensor across with
`as_host` or `as_device` therefore copies nothing.
"""

from typing import cast

import torch
from torch import Tensor, UntypedStorage

NAME = "npu"
HOST_KEYS = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_HOST = torch.device("cpu")
_OWNER = "_host_storage"


def check_device(device: torch.device | str | int | None) -> None:
    """Refuse anything but the one emulated device."""
    if device is None:
        return
    device = torch.device(NAME, device) if isinstance(device, int) else torch.device(device)
    if device.type != NAME or device.index not in (None, 0):
        raise RuntimeError(f"Invalid device {device}: the only emulated device is npu:0")


def device_storage(host: UntypedStorage) -> UntypedStorage:
    """A device storage over the bytes of `host`."""
    storage = _borrow(host, torch.device(NAME, 0))
    setattr(storage, _OWNER, host)
    return storage


def as_host(tensor: Tensor) -> Tensor:
    """A host tensor over the memory of a device tensor."""
    storage = tensor.untyped_storage()
    # torch's serialiser makes short-lived device storages around memory that it owns itself.
    owner = getattr(storage, _OWNER) if hasattr(storage, _OWNER) else _borrow(storage, _HOST)
    host = torch.empty(0, dtype=tensor.dtype, device=_HOST)
    _place(host, owner, like=tensor)
    return host


def as_device(host: Tensor) -> Tensor:
    """A device tensor that takes over the memory of a host tensor."""
    if host.layout != torch.strided or host.is_quantized:
        raise RuntimeError("The emulated npu holds only dense tensors, not sparse or torch-quantized ones")
    # Autograd's worker thread for this device can abort the interpreter at exit, and is missing if
    # a backward pass ran before the import. The switch is per thread, so it is set on every use.
    torch._C._set_multithreading_enabled(False)
    tensor = torch._C._acc.create_empty_tensor((0,), host.dtype)
    _place(tensor, device_storage(host.untyped_storage()), like=host)
    return tensor


def follow_resize(tensor: Tensor, host: Tensor) -> None:
    """Bring a device tensor up to date after a kernel has written to its `as_host` twin."""
    storage, owner = tensor.untyped_storage(), host.untyped_storage()
    if storage.nbytes() != owner.nbytes():
        # Swapped in place, so that other views of the storage follow the reallocation. torch swaps
        # storages of different sizes only if one is empty.
        for replacement in (UntypedStorage(), owner):
            storage._swap_data_ptr_(_borrow(replacement, tensor.device))  # type: ignore[attr-defined]
    _place(tensor, storage, like=host)


def _borrow(storage: UntypedStorage, device: torch.device) -> UntypedStorage:
    borrowed = torch._C._construct_storage_from_data_pointer(storage.data_ptr(), device, storage.nbytes())
    return cast(UntypedStorage, borrowed)


def _place(tensor: Tensor, storage: UntypedStorage, like: Tensor) -> None:
    # The host's kernel only edits metadata, so it serves both devices.
    torch.ops.aten.set_.source_Storage_storage_offset.redispatch(
        HOST_KEYS, tensor, storage, like.storage_offset(), like.shape, like.stride()
    )
    torch._C._set_conj(tensor, like.is_conj())
    torch._C._set_neg(tensor, like.is_neg())
