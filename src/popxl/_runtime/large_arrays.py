"""Passing large arrays to and from XLA without fresh memory, whose page faults cost more than a copy."""

import threading
from types import SimpleNamespace

import numpy as np

from popxl._host_data import aligned_zeros, is_aligned

# Smaller arrays come from memory that the allocator keeps anyway.
LARGE_BYTES = 2**16
_MOST_KEPT_BYTES = 2**26


class AlignedInputs(threading.local):
    """Buffers for the inputs that the CPU device cannot read in place, and would copy on every run."""

    def __init__(self) -> None:
        self._buffers: dict[int, np.ndarray] = {}

    def of(self, index: int, array: np.ndarray) -> np.ndarray:
        """The values of input number `index`, valid until the next run."""
        if not LARGE_BYTES <= array.nbytes <= _MOST_KEPT_BYTES or is_aligned(array):
            return array
        if index not in self._buffers:
            self._buffers[index] = aligned_zeros(array.shape, array.dtype)
        np.copyto(self._buffers[index], array)
        return self._buffers[index]


def taken_over(result: np.ndarray) -> np.ndarray:
    """A writable array of a result that nothing else will read, in the same memory if it is large."""
    if result.nbytes < LARGE_BYTES:
        return result.copy()
    # JAX marks its memory read-only, but XLA gives each result of each run a buffer of its own.
    interface = result.__array_interface__ | {"data": (result.ctypes.data, False)}
    return np.asarray(SimpleNamespace(__array_interface__=interface, owner=result))
