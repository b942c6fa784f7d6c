"""Passing large arrays to and from XLA without fresh memory, whose page faults cost more than a copy."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np

from popxl._host_data import aligned_zeros, is_aligned

# Smaller arrays come from memory that the allocator keeps anyway.
LARGE_BYTES = 2**16
_MOST_KEPT_BYTES = 2**26
# One thread cannot use all of the memory's bandwidth, but each needs this much to repay waking it.
_BYTES_PER_THREAD = 2**22
_MOST_THREADS = min(os.cpu_count() or 1, 4)


class AlignedInputs(threading.local):
    """Buffers for the inputs that the CPU device cannot read in place, and would copy on every run."""

    def __init__(self) -> None:
        self._buffers: dict[int, np.ndarray] = {}
        self._helpers = ThreadPoolExecutor(_MOST_THREADS)

    def of(self, inputs: list[np.ndarray]) -> list[np.ndarray]:
        """The values of a run's `inputs`, valid until the next run."""
        return [self._aligned(index, array) for index, array in enumerate(inputs)]

    def _aligned(self, index: int, array: np.ndarray) -> np.ndarray:
        if not LARGE_BYTES <= array.nbytes <= _MOST_KEPT_BYTES or is_aligned(array):
            return array
        if index not in self._buffers:
            self._buffers[index] = aligned_zeros(array.shape, array.dtype)
        self._copy(array, self._buffers[index])
        return self._buffers[index]

    def abandon(self) -> None:
        """Leave the buffers to a run that may still be reading them."""
        self._buffers = {}

    def _copy(self, source: np.ndarray, target: np.ndarray) -> None:
        parts = min(source.nbytes // _BYTES_PER_THREAD, _MOST_THREADS)
        # A pool takes no more work once the main thread has ended.
        if parts < 2 or not threading.main_thread().is_alive():
            np.copyto(target, source)
            return
        first, *others = zip(*(np.array_split(a.reshape(-1), parts) for a in (target, source)), strict=True)
        copies = [self._helpers.submit(np.copyto, *pair) for pair in others]
        np.copyto(*first)
        for copy in copies:
            copy.result()


def taken_over(result: np.ndarray) -> np.ndarray:
    """A writable array of a result that nothing else will read, in the same memory if it is large."""
    if result.nbytes < LARGE_BYTES:
        return result.copy()
    # JAX marks its memory read-only, but XLA gives each result of each run a buffer of its own.
    interface = result.__array_interface__ | {"data": (result.ctypes.data, False)}
    return np.asarray(SimpleNamespace(__array_interface__=interface, owner=result))
