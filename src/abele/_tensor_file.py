"""Safetensors files, read and written a part at a time.

The safetensors library checks them. It is not used for the data, because it copies what it reads,
holds all that it writes in memory, and does not align tensors as XLA needs to use them in place.
"""

import functools
import json
import math
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

import ml_dtypes
import numpy as np
from safetensors import SafetensorError, safe_open

from abele.errors import AbeleError

_ALIGNMENT = 64
_LENGTH_BYTES = 8
_DTYPES: dict[str, np.dtype] = {
    "F64": np.dtype(np.float64),
    "F32": np.dtype(np.float32),
    "F16": np.dtype(np.float16),
    "BF16": np.dtype(ml_dtypes.bfloat16),
    "U16": np.dtype(np.uint16),
    "I8": np.dtype(np.int8),
}
_CODES = {dtype: code for code, dtype in _DTYPES.items()}


class ArraySpec(NamedTuple):
    shape: tuple[int, ...]
    dtype: np.dtype

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def __str__(self) -> str:
        return f"{self.dtype} {self.shape}"


class TensorFile:
    """A safetensors file whose header has been checked against its size."""

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            with safe_open(path, "numpy"), path.open("rb") as file:
                self._entries = json.loads(file.read(int.from_bytes(file.read(_LENGTH_BYTES), "little")))
                self._data_start = file.tell()
        except OSError as error:
            raise AbeleError(f"Cannot read {path}: {error}.") from error
        except SafetensorError as error:
            raise AbeleError(f"{path} is truncated or is not a safetensors file: {error}.") from error
        self._entries.pop("__metadata__", None)
        self.names = self._entries.keys()

    def spec(self, name: str) -> ArraySpec:
        """The shape and dtype of a tensor."""
        entry = self._entries[name]
        if entry["dtype"] not in _DTYPES:
            raise AbeleError(f"{name} in {self.path} has the type {entry['dtype']}, which is not supported.")
        return ArraySpec(tuple(entry["shape"]), _DTYPES[entry["dtype"]])

    def read(self, name: str, rows: slice = slice(None)) -> np.ndarray:
        """A copy of some consecutive rows of a tensor."""
        (length, *rest), dtype = self.spec(name)
        start, stop, _ = rows.indices(length)
        offset = self._offset(name) + start * math.prod(rest) * dtype.itemsize
        return np.fromfile(self.path, dtype, (stop - start) * math.prod(rest), offset=offset).reshape(
            -1, *rest
        )

    def map(self, name: str) -> np.ndarray:
        """A tensor as a read-only `np.memmap`, or as a copy if the file does not align it."""
        spec, offset = self.spec(name), self._offset(name)
        if offset % spec.dtype.itemsize:
            return self.read(name)
        return self._mapped[offset : offset + spec.nbytes].view(spec.dtype).reshape(spec.shape)

    @functools.cached_property
    def _mapped(self) -> np.memmap:
        return np.memmap(self.path, mode="r")

    def _offset(self, name: str) -> int:
        return self._data_start + self._entries[name]["data_offsets"][0]


def write_tensors(
    path: Path, specs: Mapping[str, ArraySpec], blocks: Iterable[tuple[str, np.ndarray]]
) -> None:
    """Write a file of `specs` durably. Each of `blocks` names a tensor and gives its next rows."""
    entries, ends, positions, size = {}, {}, {}, 0
    # The format allows no gaps, so the tensors whose sizes would spoil the alignment go last.
    for name in sorted(specs, key=lambda name: -math.gcd(specs[name].nbytes, _ALIGNMENT)):
        positions[name] = size
        ends[name] = size = size + specs[name].nbytes
        shape, dtype = specs[name]
        entries[name] = {"dtype": _CODES[dtype], "shape": shape, "data_offsets": (positions[name], size)}
    header = json.dumps(entries).encode()
    header += b" " * (-(_LENGTH_BYTES + len(header)) % _ALIGNMENT)

    with path.open("wb") as file:
        data_start = file.write(len(header).to_bytes(_LENGTH_BYTES, "little") + header)
        for name, block in blocks:
            file.seek(data_start + positions[name])
            positions[name] += file.write(block.astype(specs[name].dtype, copy=False).tobytes())
        if wrong := [name for name in specs if positions[name] != ends[name]]:
            raise ValueError(f"The blocks given for {wrong[0]} do not add up to {specs[wrong[0]]}.")
        file.flush()
        os.fsync(file.fileno())
