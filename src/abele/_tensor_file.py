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
import zlib
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import BinaryIO, NamedTuple

import ml_dtypes
import numpy as np
from safetensors import SafetensorError, safe_open

from abele.errors import AbeleError
from popxl.utils import readable

_ALIGNMENT = 64
_LENGTH_BYTES = 8
# The library's own limit.
_LONGEST_HEADER = 10**8
_METADATA = "__metadata__"
_CHECKSUM = "abele_crc32"
_CHECKED_AT_ONCE = 2**18
_CHECKING_THREADS = 4
_DTYPES: dict[str, np.dtype] = {
    "F64": np.dtype(np.float64),
    "F32": np.dtype(np.float32),
    "F16": np.dtype(np.float16),
    "BF16": np.dtype(ml_dtypes.bfloat16),
    "U16": np.dtype(np.uint16),
    "I8": np.dtype(np.int8),
    "U8": np.dtype(np.uint8),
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
                self._entries = json.loads(file.read(_header_length(file)))
                self._data_start = file.tell()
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
        if _CHECKSUM not in self.metadata:
            return
        with ThreadPoolExecutor(_CHECKING_THREADS) as threads:
            found = _checksum(dict(zip(self.names, threads.map(self._crc, self.names), strict=True)))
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

    def _crc(self, name: str) -> int:
        (start, end), crc = self._entries[name]["data_offsets"], 0
        with self.path.open("rb") as file:
            file.seek(self._data_start + start)
            for done in range(start, end, _CHECKED_AT_ONCE):
                crc = zlib.crc32(file.read(min(_CHECKED_AT_ONCE, end - done)), crc)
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
