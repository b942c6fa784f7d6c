"""The ways of storing an `(out, in)` matrix. Groups run along the inputs."""

import abc
from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

import popxl
from abele._tensor_file import ArraySpec
from abele.weights.int8 import compress_int8, decompress_int8
from popxl import ops
from popxl_addons.ops.group_quantize_decompress import (
    group_quantize_compress_numpy,
    group_quantize_decompress,
    group_quantize_decompress_numpy,
    pack_codes,
)

_HALF = np.dtype(np.float16)


class Format(abc.ABC):
    """A matrix as named parts, each with one row for each row of the matrix."""

    bits: ClassVar[int]

    @abc.abstractmethod
    def parts(self, rows: int, columns: int) -> dict[str, ArraySpec]:
        """The arrays that hold a matrix of this shape."""

    @abc.abstractmethod
    def encode(self, matrix: np.ndarray) -> tuple[np.ndarray, ...]:
        """The parts, in order, of some rows of a float32 matrix."""

    @abc.abstractmethod
    def restore(self, *parts: np.ndarray) -> np.ndarray:
        """The float32 rows that `parts` stand for."""

    @abc.abstractmethod
    def decode(self, *parts: popxl.Tensor) -> popxl.Tensor:
        """The float32 matrix. Products and gathers read it from the parts, without building it."""


@dataclass(frozen=True)
class Float32(Format):
    """Not quantised."""

    bits = 32

    def parts(self, rows: int, columns: int) -> dict[str, ArraySpec]:
        return {"weight": ArraySpec((rows, columns), np.dtype(np.float32))}

    def encode(self, matrix: np.ndarray) -> tuple[np.ndarray, ...]:
        return (matrix,)

    def restore(self, *parts: np.ndarray) -> np.ndarray:
        return parts[0]

    def decode(self, *parts: popxl.Tensor) -> popxl.Tensor:
        return parts[0]


@dataclass(frozen=True)
class Int4(Format):
    """The variables of `LinearGQ` with `dim=0`."""

    bits = 4
    group_size: int

    def parts(self, rows: int, columns: int) -> dict[str, ArraySpec]:
        groups = columns // self.group_size
        return {
            "weight_compressed": ArraySpec((rows, groups, self.group_size // 4), np.dtype(np.uint16)),
            "weight_decompression_scale": ArraySpec((rows, groups, 1), _HALF),
            "weight_decompression_bias": ArraySpec((rows, groups, 1), _HALF),
        }

    def encode(self, matrix: np.ndarray) -> tuple[np.ndarray, ...]:
        return group_quantize_compress_numpy(matrix, self.group_size)

    def pack(self, codes: np.ndarray, scale: np.ndarray, bias: np.ndarray) -> tuple[np.ndarray, ...]:
        """The parts for `codes (rows, groups, group_size)` that were chosen in another way."""
        return pack_codes(codes), scale, bias

    def restore(self, *parts: np.ndarray) -> np.ndarray:
        words, scale, bias = parts
        return group_quantize_decompress_numpy(words, scale.astype(np.float32), bias.astype(np.float32))

    def decode(self, *parts: popxl.Tensor) -> popxl.Tensor:
        return ops.cast(group_quantize_decompress(*parts), popxl.float32)  # type: ignore[arg-type]


@dataclass(frozen=True)
class Int8(Format):
    """Signed bytes with a scale for each group."""

    bits = 8
    group_size: int

    def parts(self, rows: int, columns: int) -> dict[str, ArraySpec]:
        return {
            "weight_codes": ArraySpec((rows, columns), np.dtype(np.int8)),
            "weight_scale": ArraySpec((rows, columns // self.group_size), _HALF),
        }

    def encode(self, matrix: np.ndarray) -> tuple[np.ndarray, ...]:
        return compress_int8(matrix, self.group_size)

    def restore(self, *parts: np.ndarray) -> np.ndarray:
        codes, scale = parts
        return codes * scale.astype(np.float32).repeat(self.group_size, axis=1)

    def decode(self, *parts: popxl.Tensor) -> popxl.Tensor:
        return decompress_int8(*parts)


FORMATS: Mapping[int, type[Format]] = {kind.bits: kind for kind in (Float32, Int4, Int8)}


def fitting(bits: int, columns: int) -> Format:
    """The usual format of this many bits, with smaller groups, or as floats, if `columns` needs that."""
    kind, largest = (Int4, 64) if bits == 4 else (Int8, 32)
    sizes = [size for size in (64, 32, 16, 8, 4) if size <= largest and columns % size == 0]
    return kind(sizes[0]) if sizes else Float32()
