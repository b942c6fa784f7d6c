"""Plain helpers for arrays on the host."""

import math
import mmap
import sys
from contextlib import suppress
from typing import Any

import numpy as np
from ml_dtypes import bfloat16, finfo

from popxl._memory import explaining_failure, require_memory

# XLA's CPU client uses a host array in place only if it starts on a cache line.
_ALIGNMENT = 64
_LARGE_BYTES = 2**18
_MAPPED_BYTES = 2**20


def as_array(data: Any) -> np.ndarray:
    """A NumPy view of an array, torch tensor, list or scalar, copying only where it must."""
    torch = sys.modules.get("torch")
    if torch and torch.is_tensor(data):
        data = data.detach().cpu()
        if data.dtype is torch.bfloat16:
            return data.view(torch.int16).numpy().view(bfloat16)
        data = data.numpy()
    return np.asarray(data)


def without_bfloat16(array: np.ndarray) -> np.ndarray:
    """`array` as float32 if it is bfloat16, for code that knows only NumPy's own types."""
    return array.astype(np.float32) if array.dtype == bfloat16 else array


def narrowed(array: np.ndarray, target: np.dtype, copy: bool, is_requested: bool) -> np.ndarray:
    """`array` in C order as `target`, which must hold each value apart from rounding.

    Programs mark a label to ignore by a negative number, which a cast that `is_requested` may wrap into an
    unsigned type of 32 bits or more. Nor is anything lost by taking integers as others of the same width.
    """
    # NumPy knows of no overflow in casts from or to bfloat16.
    if target != bfloat16:
        array = without_bfloat16(array)
    elif array.dtype != bfloat16:
        with np.errstate(over="ignore"):
            result = np.array(array, dtype=target, order="C")
        if (overflows := np.isinf(result) & ~np.isinf(array)).any():
            raise _does_not_fit(array[overflows][0], target)
        return result
    source = array.dtype
    if target.kind in "iu" and source.kind in "iuf" and array.size and not np.can_cast(source, target):
        least, most = np.iinfo(target).min, np.iinfo(target).max
        may_wrap = is_requested and source.kind != "f"
        if may_wrap and target.kind == "u" and target.itemsize >= 4:
            least = -(most + 1) // 2
        if not (may_wrap and source.itemsize == target.itemsize):
            for value in (array.min().item(), array.max().item()):
                if not least - 1 < value < most + 1:
                    raise _does_not_fit(value, target)
    if source == target or target.kind not in "fc":
        return np.array(array, dtype=target, order="C", copy=copy or None)
    try:
        with np.errstate(over="raise"):
            return np.array(array, dtype=target, order="C")
    except FloatingPointError:
        with np.errstate(over="ignore"):
            overflows = np.isinf(array.astype(target)) & (abs(array) != math.inf)
        raise _does_not_fit(array[overflows][0], target) from None


def _does_not_fit(value: object, target: np.dtype) -> ValueError:
    limits: Any = np.iinfo(target) if target.kind in "iu" else finfo(target)
    least, most = (np.asarray(limit).item() for limit in (limits.min, limits.max))
    return ValueError(f"The value {value} does not fit {target}, which holds {least} to {most}.")


def same_bytes(first: np.ndarray, second: np.ndarray) -> bool:
    """Whether arrays of one shape and dtype are the same, in their NaNs and signs of zero too."""
    left, right = (np.ascontiguousarray(array).reshape(-1).view(np.uint8) for array in (first, second))
    starts = range(0, len(left), _MAPPED_BYTES)
    return all(np.array_equal(left[i : i + _MAPPED_BYTES], right[i : i + _MAPPED_BYTES]) for i in starts)


def file_position(array: np.ndarray) -> tuple[str, int] | None:
    """The file that a memmap, or a view of one, maps, and the byte of it at which the array starts."""
    root = array
    while isinstance(root.base, np.ndarray):
        root = root.base
    if not (isinstance(root, np.memmap) and root.filename):
        return None
    return str(root.filename), root.offset + array.ctypes.data - root.ctypes.data


def is_aligned(array: np.ndarray) -> bool:
    """Whether the CPU device can share this array instead of copying it."""
    return array.flags.c_contiguous and array.ctypes.data % _ALIGNMENT == 0


def aligned_zeros(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """Zeros that the CPU device can share instead of copying."""
    size = math.prod(shape) * dtype.itemsize
    with explaining_failure(size, f"An array of shape {shape}"):
        raw = _fresh_pages(size) if size >= _MAPPED_BYTES else np.zeros(size + _ALIGNMENT, np.uint8)
    start = -raw.ctypes.data % _ALIGNMENT
    return raw[start : start + size].view(dtype).reshape(shape)


def _fresh_pages(size: int) -> np.ndarray:
    """Zeros that take no memory until they are written. The allocator would write to recycled ones."""
    try:
        pages = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
    except (OSError, OverflowError) as error:
        raise MemoryError(f"{size:,} bytes cannot be allocated.") from error
    # This is only advice, which not every system takes.
    with suppress(AttributeError, OSError):
        pages.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(pages, np.uint8)


def aligned_copy(array: np.ndarray) -> np.ndarray:
    """A C-ordered copy that the CPU device can share instead of copying again."""
    filled = bytes_filled_by_copy(array)
    require_memory(filled, f"A copy of an array of shape {array.shape}")
    copy = aligned_zeros(array.shape, array.dtype)
    if filled:
        copy[...] = array
    return copy


def bytes_filled_by_copy(array: np.ndarray) -> int:
    """Pages that are never written take no memory, and an optimiser's state is gigabytes of zeros."""
    return 0 if _is_large_and_zero(array) else array.nbytes


def _is_large_and_zero(array: np.ndarray) -> bool:
    """By its bytes, because -0.0 equals 0."""
    if array.nbytes < _LARGE_BYTES or not array.flags.c_contiguous:
        return False
    raw = array.reshape(-1).view(np.uint8)
    return not any(raw[start : start + _LARGE_BYTES].max() for start in range(0, len(raw), _LARGE_BYTES))
