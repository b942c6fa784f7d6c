"""Arrays that XLA owns, and so can update in place."""

import ctypes
import functools
import mmap
import sys
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.buffer_callback import buffer_callback
from jax.sharding import make_single_device_sharding

from abele_kernels.backends import current_backend
from popxl._memory import explaining_failure

# Smaller zeros are not worth a compilation.
_LAZY_BYTES = 2**20
_MADVISE = ctypes.CDLL(None).madvise
_MADVISE.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int


def copied(array: np.ndarray | jax.Array, place: Any) -> jax.Array:
    """A copy of `array`, which is finished before anything can write to the original again."""
    placed = jax.device_put(array, place)
    if not current_backend().uses_host_memory:
        return placed.block_until_ready()
    # The CPU device shares an aligned NumPy array even with `may_alias=False`, which works only on its own.
    with explaining_failure(array.nbytes, f"The device's copy of an array of shape {array.shape}"):
        return jax.device_put(placed, place, may_alias=False).block_until_ready()


def zeros(shape: tuple[int, ...], dtype: np.dtype, device: Any) -> jax.Array:
    """Zeros on `device`. On a CPU under Linux, a page of them takes no memory until it is written."""
    size = int(np.prod(shape)) * dtype.itemsize
    if not current_backend().uses_host_memory:
        return jnp.zeros(shape, dtype, device=device)
    if size < _LAZY_BYTES or sys.platform != "linux":
        return copied(np.zeros(shape, dtype), device)
    with explaining_failure(size, f"An array of shape {shape}"):
        return _allocator(shape, dtype, device)().block_until_ready()


@functools.lru_cache(maxsize=64)
def _allocator(shape: tuple[int, ...], dtype: np.dtype, device: Any) -> Callable[[], jax.Array]:
    """XLA fills even `lax.empty`, but leaves the result of a callback as the system gave it."""
    allocate = buffer_callback(_discard_pages, jax.ShapeDtypeStruct(shape, dtype))
    return jax.jit(allocate, out_shardings=device and make_single_device_sharding(device))


def _discard_pages(_context: Any, result: Any) -> None:
    raw = np.asarray(result).reshape(-1).view(np.uint8)
    start = -raw.ctypes.data % mmap.PAGESIZE
    end = start + (len(raw) - start) // mmap.PAGESIZE * mmap.PAGESIZE
    raw[:start] = raw[end:] = 0
    # The allocator may have recycled them. Linux gives zeros for a discarded page of private memory.
    if _MADVISE(raw.ctypes.data + start, end - start, mmap.MADV_DONTNEED):
        raw[start:end] = 0
    # Reading a large array in scattered pieces, as attention does, is otherwise bound by the TLB.
    _MADVISE(raw.ctypes.data + start, end - start, mmap.MADV_HUGEPAGE)
