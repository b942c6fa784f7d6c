"""The metadata and tensors of a GGUF file, whole or split.

The `gguf` package's reader makes several arrays for each string, which takes seconds for a vocabulary, and
it believes the counts in a damaged header. So only its tables of types are used here.
"""

import math
import mmap
import re
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from gguf import GGMLQuantizationType, GGUFValueType

from abele.errors import AbeleError
from popxl.utils import readable

_MAGIC, _VERSIONS = b"GGUF", (2, 3)
_MOST_ENTRIES, _MOST_TENSORS, _LONGEST_ARRAY, _MOST_AXES = 2**16, 2**18, 2**22, 4
_PART = re.compile(r"(.*)-(\d{5})-of-(\d{5})(\.gguf)", re.IGNORECASE)


@dataclass(frozen=True)
class StoredTensor:
    """`shape` is in NumPy's order. `data` has the bytes of each row, and is read as it is used."""

    type: GGMLQuantizationType
    shape: tuple[int, ...]
    data: np.ndarray


def part_names(name: str) -> list[str]:
    """The names of all the parts of a split file, given any of them."""
    if not (match := _PART.fullmatch(name)):
        return [name]
    return [f"{match[1]}-{n:05}-of-{match[3]}{match[4]}" for n in range(1, int(match[3]) + 1)] or [name]


class GgufFile:
    """A file whose header has been checked against its size."""

    def __init__(self, path: Path) -> None:
        paths = [path.with_name(name) for name in part_names(path.name)]
        self.path, parts = paths[0], [_read(part) for part in paths]
        self.metadata: dict[str, Any] = parts[0][0]
        self.tensors = {name: tensor for _, tensors in parts for name, tensor in tensors.items()}
        if (count := self.metadata.get("split.count") or 1) != len(paths):
            raise AbeleError(f"{path} is one of {count} parts, which must keep names that end -N-of-M.gguf.")
        if (listed := sum(len(tensors) for _, tensors in parts)) != len(self.tensors):
            raise AbeleError(f"The parts of {path} list {listed} tensors, of which some have the same name.")


def _read(path: Path) -> tuple[dict[str, Any], dict[str, StoredTensor]]:
    try:
        with path.open("rb") as file:
            if file.read(len(_MAGIC)) != _MAGIC:
                raise AbeleError(f"{path} is not a GGUF file. Give one, or the folder of a model.")
            return _Header(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), path).read()
    except OSError as error:
        raise AbeleError(f"Cannot read {path}: {error.strerror}.") from error
    except ValueError as error:
        raise AbeleError(f"{path} is damaged: {error}.") from error


class _Header:
    def __init__(self, content: mmap.mmap, path: Path) -> None:
        self._content, self._path, self._place = content, path, len(_MAGIC)

    def read(self) -> tuple[dict[str, Any], dict[str, StoredTensor]]:
        if (version := self._number("<I")) not in _VERSIONS:
            cause = "is big-endian" if version and not version % 2**16 else f"has GGUF version {version}"
            raise AbeleError(f"{self._path} {cause}, and only little-endian versions 2 and 3 are read.")
        tensor_count, entry_count = (
            self._count("tensors", _MOST_TENSORS),
            self._count("entries", _MOST_ENTRIES),
        )
        metadata = {self._text(): self._value(GGUFValueType(self._number("<I"))) for _ in range(entry_count)}
        listed = {self._text(): self._tensor_entry() for _ in range(tensor_count)}
        if (len(metadata), len(listed)) != (entry_count, tensor_count):
            raise ValueError("its header has a name twice")
        alignment = metadata.get("general.alignment", gguf.GGUF_DEFAULT_ALIGNMENT)
        if type(alignment) is not int or alignment < 1:
            raise ValueError(f"general.alignment is {alignment!r}")
        start = self._place + -self._place % alignment
        return metadata, {name: self._tensor(name, start, *entry) for name, entry in listed.items()}

    def _tensor_entry(self) -> tuple[tuple[int, ...], int, int]:
        if not 0 < (axes := self._number("<I")) <= _MOST_AXES:
            raise ValueError(f"a tensor has {axes} axes")
        return tuple(self._number("<Q") for _ in range(axes))[::-1], self._number("<I"), self._number("<Q")

    def _tensor(self, name: str, start: int, shape: tuple[int, ...], code: int, offset: int) -> StoredTensor:
        if code not in gguf.GGML_QUANT_SIZES:
            raise AbeleError(
                f"{name} in {self._path} has the type {code}, which the gguf package does not know."
            )
        kind = GGMLQuantizationType(code)
        weights, size = gguf.GGML_QUANT_SIZES[kind]
        if shape[-1] % weights or 0 in shape:
            raise ValueError(f"{name} has the shape {shape}, which is not whole blocks of {kind.name}")
        rows, row_bytes = math.prod(shape[:-1]), shape[-1] // weights * size
        self._require(start + offset + rows * row_bytes, f"the tensor {name}")
        data = np.frombuffer(self._content, np.uint8, rows * row_bytes, start + offset)
        return StoredTensor(kind, shape, data.reshape(rows, row_bytes))

    def _value(self, kind: GGUFValueType) -> Any:
        if kind is GGUFValueType.STRING:
            return self._text()
        if kind is not GGUFValueType.ARRAY:
            return self._numbers(kind, 1)[0]
        kind, count = GGUFValueType(self._number("<I")), self._count("values in an array", _LONGEST_ARRAY)
        if kind is GGUFValueType.ARRAY:
            raise ValueError("it has an array of arrays")
        return (
            [self._text() for _ in range(count)]
            if kind is GGUFValueType.STRING
            else self._numbers(kind, count)
        )

    def _numbers(self, kind: GGUFValueType, count: int) -> list[Any]:
        dtype = np.dtype(gguf.GGUFReader.gguf_scalar_to_np[kind]).newbyteorder("<")
        return np.frombuffer(self._take(count * dtype.itemsize), dtype).tolist()

    def _text(self) -> str:
        return self._take(self._number("<Q")).decode()

    def _count(self, what: str, most: int) -> int:
        if (count := self._number("<Q")) > most:
            raise ValueError(f"it claims {count:,} {what}, and the limit is {most:,}")
        return count

    def _number(self, layout: str) -> int:
        return struct.unpack(layout, self._take(struct.calcsize(layout)))[0]

    def _take(self, size: int) -> bytes:
        start, self._place = self._place, self._place + size
        self._require(self._place, "its header")
        return self._content[start : self._place]

    def _require(self, end: int, what: str) -> None:
        if end > len(self._content):
            raise AbeleError(
                f"{self._path} is truncated or damaged: {what} needs {readable(end)}, and the file has "
                f"{readable(len(self._content))}."
            )
