"""Safetensors files, read and written a part at a time.

The safetensors library checks them. It is not used for the data, because it copies what it reads,
holds all that it writes in memory, and does not align tensors as XLA needs to use them in place.

The format has no checksum, so files written here carry one in their metadata. It depends only on the
tensors' bytes and the order of their names, so it still holds if another tool lays the file out again.
"""

import contextlib
import functools
import io
import json
import math
import operator
import os
import weakref
import zlib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import BinaryIO, NamedTuple

import ml_dtypes
import numpy as np
from numpy.typing import DTypeLike
from safetensors import SafetensorError, safe_open

from abele._verified import verified_once
from abele.errors import AbeleError
from popxl.utils import readable

_ALIGNMENT = 64
_LENGTH_BYTES = 8
# The library's own limit.
_LONGEST_HEADER = 10**8
_METADATA = "__metadata__"
_CHECKSUM = "abele_crc32"
_CHECKED_AT_ONCE = 2**18
# One system call reads less than 2 GB.
_READ_AT_ONCE = 2**30
_DTYPES: dict[str, np.dtype] = {
    "F64": np.dtype(np.float64),
    "F32": np.dtype(np.float32),
    "F16": np.dtype(np.float16),
    "BF16": np.dtype(ml_dtypes.bfloat16),
    "U16": np.dtype(np.uint16),
    "I8": np.dtype(np.int8),
    "U8": np.dtype(np.uint8),
    "I16": np.dtype(np.int16),
    "I32": np.dtype(np.int32),
    "U32": np.dtype(np.uint32),
    "I64": np.dtype(np.int64),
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


def aligned_empty(shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
    """An array that XLA can use in place."""
    size = ArraySpec(shape, np.dtype(dtype)).nbytes
    memory = np.empty(size + _ALIGNMENT, np.uint8)
    return memory[-memory.ctypes.data % _ALIGNMENT :][:size].view(dtype).reshape(shape)


class TensorFile:
    """A safetensors file whose header has been checked against its size.

    It stays open, so it can still be read after its name has been removed or given to another file.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            self._file = path.open("rb")
            weakref.finalize(self, self._file.close)
            self._state = self._current_state()
            with safe_open(path, "numpy"):
                self._entries = json.loads(self._file.read(_header_length(self._file)))
                self._data_start = self._file.tell()
        except (OSError, ValueError) as error:
            raise AbeleError(f"Cannot read {path}: {error}.") from error
        except SafetensorError as error:
            claimed, size = _claimed_size(path), path.stat().st_size
            cause = f"it claims {readable(claimed)}, and has {readable(size)}" if claimed > size else error
            raise AbeleError(f"{path} is truncated or is not a safetensors file: {cause}.") from error
        self.metadata: Mapping[str, str] = self._entries.pop(_METADATA, None) or {}
        self.names = self._entries.keys()

    def verify(self) -> None:
        """Require that the tensors match the checksum, if there is one. None of them stays in memory."""
        if _CHECKSUM in self.metadata:
            verified_once(os.fstat(self._file.fileno()), self._verify)

    def _verify(self) -> None:
        found = _checksum({name: self._crc(name) for name in self.names})
        if found != self.metadata[_CHECKSUM]:
            raise AbeleError(
                f"{self.path} is damaged: its tensors do not match its checksum. Copy or make it again. "
                f"If you changed them on purpose, remove {_CHECKSUM} from its metadata."
            )

    def spec(self, name: str) -> ArraySpec:
        """The shape and dtype of a tensor."""
        entry = self._entries[name]
        if entry["dtype"] not in _DTYPES:
            raise AbeleError(f"{name} in {self.path} has the type {entry['dtype']}, which is not supported.")
        return ArraySpec(tuple(entry["shape"]), _DTYPES[entry["dtype"]])

    def read(self, name: str, rows: slice = slice(None)) -> np.ndarray:
        """A copy of some consecutive entries along the first axis of a tensor."""
        return self._read(name, self.spec(name).shape, rows)

    def read_rows(self, name: str, rows: slice) -> np.ndarray:
        """As `read`, with all the axes but the last taken as one."""
        *leading, columns = self.spec(name).shape
        return self._read(name, (math.prod(leading), columns), rows)

    def _read(self, name: str, shape: tuple[int, ...], rows: slice) -> np.ndarray:
        (length, *rest), dtype = shape, self.spec(name).dtype
        start, stop, _ = rows.indices(length)
        result = aligned_empty((stop - start, *rest), dtype)
        content, offset = (
            result.reshape(-1).view(np.uint8),
            self._offset(name) + start * math.prod(rest) * dtype.itemsize,
        )
        for done in range(0, len(content), _READ_AT_ONCE):
            os.preadv(self._file.fileno(), [content[done : done + _READ_AT_ONCE].data], offset + done)
        self._require_unchanged()
        return result

    def map(self, name: str) -> np.ndarray:
        """A tensor as a read-only `np.memmap`, or as a copy if the file does not align it."""
        spec, offset = self.spec(name), self._offset(name)
        if offset % spec.dtype.itemsize:
            return self.read(name)
        return self._mapped[offset : offset + spec.nbytes].view(spec.dtype).reshape(spec.shape)

    @functools.cached_property
    def _mapped(self) -> np.memmap:
        self._require_unchanged()
        return np.memmap(self._file, mode="r")

    def _current_state(self) -> tuple[int, int]:
        status = os.fstat(self._file.fileno())
        return status.st_size, status.st_mtime_ns

    def _require_unchanged(self) -> None:
        if self._current_state() != self._state:
            raise AbeleError(f"{self.path} was overwritten while it was in use. Open it again.")

    def _crc(self, name: str) -> int:
        (start, end), crc = self._entries[name]["data_offsets"], 0
        for done in range(start, end, _CHECKED_AT_ONCE):
            count = min(_CHECKED_AT_ONCE, end - done)
            crc = zlib.crc32(os.pread(self._file.fileno(), count, self._data_start + done), crc)
        return crc

    def _offset(self, name: str) -> int:
        return self._data_start + self._entries[name]["data_offsets"][0]


def write_tensors(
    file: BinaryIO,
    specs: Mapping[str, ArraySpec],
    blocks: Iterable[tuple[str, np.ndarray]],
    metadata: Mapping[str, str] | None = None,
) -> None:
    """Fill an empty file with `specs`. Each of `blocks` names a tensor and gives its next rows."""
    entries, ends, positions, size = {}, {}, {}, 0
    # The format allows no gaps, so the tensors whose sizes would spoil the alignment go last.
    for name in sorted(specs, key=lambda name: -math.gcd(specs[name].nbytes, _ALIGNMENT)):
        positions[name] = size
        ends[name] = size = size + specs[name].nbytes
        shape, dtype = specs[name]
        entries[name] = {"dtype": _CODES[dtype], "shape": shape, "data_offsets": (positions[name], size)}
    crcs = dict.fromkeys(specs, 0)

    def header() -> bytes:
        text = json.dumps({_METADATA: {**(metadata or {}), _CHECKSUM: _checksum(crcs)}, **entries}).encode()
        text += b" " * (-(_LENGTH_BYTES + len(text)) % _ALIGNMENT)
        return len(text).to_bytes(_LENGTH_BYTES, "little") + text

    # Every checksum has the same length, so the header can be written last.
    data_start = len(header())
    for name, block in blocks:
        content = block.astype(specs[name].dtype, copy=False).tobytes()
        file.seek(data_start + positions[name])
        positions[name] += file.write(content)
        crcs[name] = zlib.crc32(content, crcs[name])
    if wrong := [name for name in specs if positions[name] != ends[name]]:
        raise ValueError(f"The blocks given for {wrong[0]} do not add up to {specs[wrong[0]]}.")
    file.seek(0)
    file.write(header())


def tensor_bytes(arrays: Mapping[str, np.ndarray], metadata: Mapping[str, str]) -> bytes:
    """The content of a file of `arrays`."""
    file = io.BytesIO()
    write_tensors(
        file, {name: ArraySpec(x.shape, x.dtype) for name, x in arrays.items()}, arrays.items(), metadata
    )
    return file.getvalue()


def _checksum(crcs: Mapping[str, int]) -> str:
    """That of a file, from the CRC-32 of each tensor."""
    joined = b"".join(crcs[name].to_bytes(4, "little") for name in sorted(crcs))
    return f"{zlib.crc32(joined):08x}"


def _header_length(file: BinaryIO) -> int:
    return int.from_bytes(file.read(_LENGTH_BYTES), "little")


def _claimed_size(path: Path) -> int:
    """The size that a damaged file ought to have, as far as its header can be understood."""
    with path.open("rb") as file:
        length, data = _header_length(file), 0
        with contextlib.suppress(ValueError, RecursionError, LookupError, TypeError, AttributeError):
            entries = json.loads(file.read(length if length <= _LONGEST_HEADER else 0))
            entries.pop(_METADATA, None)
            data = max(operator.index(entry["data_offsets"][1]) for entry in entries.values())
            specs = (
                ArraySpec(tuple(map(operator.index, e["shape"])), _DTYPES[e["dtype"]])
                for e in entries.values()
            )
            data = max(data, sum(spec.nbytes for spec in specs))
    return _LENGTH_BYTES + length + data
