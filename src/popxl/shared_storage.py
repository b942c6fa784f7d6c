"""Memory that the variables of several Irs have in common."""

import math
import threading
from collections.abc import Hashable, Iterable
from typing import Any, Protocol, Self

import numpy as np

from popxl import dtypes
from popxl._host_data import aligned_copy, aligned_zeros, as_array
from popxl.utils import to_numpy

# A run takes the arrays that it updates, so nothing else may look at them until it has ended.
TURN = threading.RLock()


class OnDevices(Protocol):
    def read(self) -> np.ndarray | None:
        """A copy of the value, or None if no run can have changed it."""


class SharedStorage:
    """One device buffer for the variables of any number of Irs: pass it as the data of `popxl.variable`.

    What a run of one session writes, the next run of any other reads. The value lasts as long as the storage,
    whether or not a session is attached, and has no host copy for a session to upload or fetch.

    `data` is converted as by `utils.to_numpy` and handed over, so do not change it afterwards. A CPU uses it
    in place until a run first updates it, provided that it starts at a multiple of 64 bytes.
    No program may update a `read_only` storage, and in return the replicas on a device share one copy of it.
    A memmap and an array that is not writable are always read-only.
    """

    def __init__(
        self, data: Any, dtype: dtypes.dtype | None = None, *, downcast: bool = True, read_only: bool = False
    ) -> None:
        array = to_numpy(data, dtype, downcast, copy=False)
        is_file = isinstance(array, np.memmap) and array.filename is not None
        self._hold(array, array.shape, dtypes.dtype.as_dtype(array))
        self._read_only = read_only or is_file or not array.flags.writeable

    @classmethod
    def empty(cls, shape: Iterable[int], dtype: dtypes.dtype) -> Self:
        """A storage of zeros. On a CPU its pages take memory only once they are written."""
        extents = tuple(map(int, shape))
        if min(extents, default=0) < 0:
            raise ValueError(f"A storage cannot have the shape {extents}.")
        storage = cls.__new__(cls)
        storage._hold(None, extents, dtype)
        storage._read_only = False
        return storage

    def _hold(self, source: np.ndarray | None, shape: tuple[int, ...], dtype: dtypes.dtype) -> None:
        self._shape, self._dtype = shape, dtype
        # The value before any update, None being zeros.
        self._source = source
        # By the way in which replicas are laid out. A storage that can be updated has only `_layout`.
        self._on_devices: dict[Hashable, OnDevices] = {}
        self._layout: Hashable | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        """The `shape_on_host` of its variables: with several replica groups, the first axis is over those."""
        return self._shape

    @property
    def dtype(self) -> dtypes.dtype:
        """The type of its variables."""
        return self._dtype

    @property
    def nbytes(self) -> int:
        """The size of one copy of the value."""
        return math.prod(self._shape) * self._dtype.on_device.itemsize

    @property
    def read_only(self) -> bool:
        """Whether its value can never change."""
        return self._read_only

    def read(self) -> np.ndarray:
        """The present value: a new array, or for a read-only storage a read-only view."""
        if self._read_only:
            view = np.asarray(self._source).view()
            view.flags.writeable = False
            return view
        with TURN:
            for placed in self._on_devices.values():
                if (value := placed.read()) is not None:
                    return value.view(self._dtype.as_numpy()).reshape(self._shape)
            if self._source is None:
                return aligned_zeros(self._shape, np.dtype(self._dtype.as_numpy()))
            return self._source.copy()

    def write(self, data: Any) -> None:
        """Replace the value with a copy of `data`, which has the storage's shape and dtype."""
        array = as_array(data)
        if array.dtype != self._dtype.as_numpy():
            raise TypeError(f"{self} cannot take {array.dtype} data. Convert it to {self._dtype.name}.")
        if array.shape != self._shape:
            raise ValueError(f"{self} cannot take data of shape {array.shape}.")
        self._replace(aligned_copy(array))

    def clear(self) -> None:
        """Replace the value with zeros that take no memory, as `empty` gives."""
        self._replace(None)

    def _replace(self, source: np.ndarray | None) -> None:
        if self._read_only:
            raise ValueError(f"{self} is read-only, so it cannot be written.")
        with TURN:
            self._source, self._on_devices = source, {}

    def __repr__(self) -> str:
        return f"SharedStorage[{self._dtype.name} {self._shape}]"
