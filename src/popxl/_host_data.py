"""Plain helpers for arrays on the host."""

import math
import sys
from typing import Any

import numpy as np

# XLA's CPU client uses a host array in place only if it starts on a cache line.
_ALIGNMENT = 64


def as_array(data: Any) -> np.ndarray:
    """A NumPy view of an array, torch tensor, list or scalar, copying only where it must."""
    torch = sys.modules.get("torch")
    if torch and torch.is_tensor(data):
        data = data.detach().cpu()
        data = (data.float() if data.dtype is torch.bfloat16 else data).numpy()
    return np.asarray(data)


def is_aligned(array: np.ndarray) -> bool:
    """Whether the CPU device can share this array instead of copying it."""
    return array.flags.c_contiguous and array.ctypes.data % _ALIGNMENT == 0


def aligned_zeros(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """Zeros that the CPU device can share instead of copying."""
    size = math.prod(shape) * dtype.itemsize
    raw = np.zeros(size + _ALIGNMENT, np.uint8)
    start = -raw.ctypes.data % _ALIGNMENT
    return raw[start : start + size].view(dtype).reshape(shape)


def aligned_copy(array: np.ndarray) -> np.ndarray:
    """A C-ordered copy that the CPU device can share instead of copying again."""
    copy = aligned_zeros(array.shape, array.dtype)
    copy[...] = array
    return copy
