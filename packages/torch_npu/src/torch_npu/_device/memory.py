"""Device memory, and the two-way mapping between device tensors and host tensors.

A device storage points into a host storage, which it keeps alive. Moving a tensor across with
`as_host` or `as_device` therefore copies nothing. Both run for every op, so they make few calls.
"""

from dataclasses import dataclass
from typing import Any, cast

import torch
from torch import Tensor, UntypedStorage

NAME = "npu"
DEVICE_KEY = "PrivateUse1"
HOST_KEYS = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
HOST = torch.device("cpu")
# By its built-in name, since "npu" is not a device type until the backend is registered.
DEVICE = torch._C._acc.create_empty_tensor((0,), torch.uint8).device

Device = torch.device | str | int | None

_create_tensor = torch._C._acc.create_empty_tensor
_storage_at: Any = torch._C._construct_storage_from_data_pointer
_set_multithreading = torch._C._set_multithreading_enabled
# The host's kernel only edits metadata, so it serves both devices.
_set_storage = torch.ops.aten.set_.source_Storage_storage_offset._handle.redispatch_boxed


@dataclass(slots=True)
class Usage:
    """The bytes of live device storages."""

    current: int = 0
    peak: int = 0


USAGE = Usage()


class _Allocation:
    """Keeps a device storage's host memory alive, and counted, for as long as that storage lives."""

    __slots__ = ("host", "nbytes")

    def __init__(self, host: Tensor, nbytes: int) -> None:
        self.host, self.nbytes = host, nbytes
        USAGE.current += nbytes
        if USAGE.current > USAGE.peak:
            USAGE.peak = USAGE.current

    # The default outlives the module's globals when the interpreter exits.
    def __del__(self, usage: Usage = USAGE) -> None:
        usage.current -= self.nbytes


def check_device(device: Device) -> None:
    """Refuse anything but the one emulated device."""
    if device is None:
        return
    device = torch.device(NAME, device) if isinstance(device, int) else torch.device(device)
    if device.type != NAME or device.index not in (None, 0):
        raise RuntimeError(f"Invalid device {device}: the only emulated device is npu:0")


def device_storage(host: UntypedStorage) -> UntypedStorage:
    """A device storage over the bytes of `host`."""
    storage = _borrow(host, DEVICE)
    storage._allocation = _Allocation(_bytes_of(host), host.nbytes())
    return cast(UntypedStorage, storage)


def as_host(tensor: Tensor) -> Tensor:
    """A host tensor over the memory of a device tensor."""
    storage = tensor.untyped_storage()
    allocation = getattr(storage, "_allocation", None)
    if allocation is None:
        # torch's serialiser makes short-lived device storages around memory that it owns itself.
        owner = _borrow(storage, HOST)
    elif allocation.host.dtype is not tensor.dtype or tensor.is_conj() or tensor.is_neg():
        owner = allocation.host.untyped_storage()
    else:
        return allocation.host.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
    host = torch.empty(0, dtype=tensor.dtype, device=HOST)
    _place(host, owner, like=tensor)
    return host


def as_device(host: Tensor) -> Tensor:
    """A device tensor that takes over the memory of a host tensor."""
    if host.layout is not torch.strided or host.is_quantized:
        raise RuntimeError("The emulated npu holds only dense tensors, not sparse or torch-quantized ones")
    # Autograd's worker thread for this device can abort the interpreter at exit, and is missing if
    # a backward pass ran before the import. The switch is per thread, so it is set on every use.
    _set_multithreading(False)
    tensor = _create_tensor(host.shape, host.dtype)
    owner = host.untyped_storage()
    nbytes = owner.nbytes()
    storage: Any = tensor.untyped_storage()
    storage._swap_data_ptr_(_storage_at(owner.data_ptr(), DEVICE, nbytes))
    if host.is_conj() or host.is_neg():
        _place(tensor, storage, like=host)
        host = _bytes_of(owner)
    elif host.stride() != tensor.stride() or host.storage_offset():
        _place(tensor, storage, like=host)
    storage._allocation = _Allocation(host, nbytes)
    return tensor


def follow_resize(tensor: Tensor, host: Tensor) -> None:
    """Bring a device tensor up to date after a kernel has written to its `as_host` twin."""
    storage: Any = tensor.untyped_storage()
    owner = host.untyped_storage()
    if storage.nbytes() != owner.nbytes():
        # Swapped in place, so that other views of the storage follow the reallocation. torch swaps
        # storages of different sizes only if one is empty.
        for replacement in (UntypedStorage(), owner):
            storage._swap_data_ptr_(_borrow(replacement, DEVICE))
        storage._allocation = None
        storage._allocation = _Allocation(_bytes_of(owner), owner.nbytes())
    if (host.shape, host.stride(), host.storage_offset(), host.is_conj()) != (
        tensor.shape,
        tensor.stride(),
        tensor.storage_offset(),
        tensor.is_conj(),
    ):
        _place(tensor, storage, like=host)


def _bytes_of(storage: UntypedStorage) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device=HOST).set_(storage)


def _borrow(storage: UntypedStorage, device: torch.device) -> Any:
    return _storage_at(storage.data_ptr(), device, storage.nbytes())


def _place(tensor: Tensor, storage: UntypedStorage, like: Tensor) -> None:
    _set_storage(HOST_KEYS, tensor, storage, like.storage_offset(), like.shape, like.stride())
    torch._C._set_conj(tensor, like.is_conj())
    torch._C._set_neg(tensor, like.is_neg())
