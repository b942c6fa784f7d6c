"""The formats of version 1 of a stored model, which keep each row's codes together."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

import popxl
from abele._tensor_file import ArraySpec
from abele.weights.formats.base import Parts, Shape
from abele.weights.formats.deferred import Arrays, KernelFormat, StoredMatrix
from abele.weights.formats.quantized import Quantized
from abele_kernels import Codes, int8_decompress, int8_matmul
from popxl import ops
from popxl_addons.ops.group_quantize_decompress import group_quantize_decompress

_HALF = np.dtype(np.float16)


class _RowMajor(Quantized):
    def __init__(self, bits: int, group_size: int) -> None:
        if type(group_size) is not int or group_size <= 0 or group_size % 4:
            raise ValueError(f"The group size must be a positive multiple of 4, not {group_size!r}.")
        super().__init__(bits, group_size, offsets="added" if bits == 4 else "none")

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.group_size})"

    def groups(self, columns: int) -> int:
        if columns % self.group_size:
            raise ValueError(f"{columns} columns cannot be cut into groups of {self.group_size}.")
        return columns // self.group_size

    def to_json(self) -> dict[str, Any]:
        return {"bits": self.bits, "group_size": self.group_size}


class Int4(_RowMajor):
    """The variables of `LinearGQ` with `dim=0`."""

    def __init__(self, group_size: int) -> None:
        super().__init__(4, group_size)

    def parts(self, rows: int, columns: int) -> dict[str, ArraySpec]:
        groups = self.groups(columns)
        return {
            "weight_compressed": ArraySpec((rows, groups, self.group_size // 4), np.dtype(np.uint16)),
            "weight_decompression_scale": ArraySpec((rows, groups, 1), _HALF),
            "weight_decompression_bias": ArraySpec((rows, groups, 1), _HALF),
        }

    def pack(self, codes: Codes) -> Parts:
        rows, columns = codes.codes.shape
        nibbles = np.ascontiguousarray(codes.codes, np.uint8).reshape(
            rows, self.groups(columns), self.group_size
        )
        # The first code of a word is its top nibble.
        words = (nibbles[..., 0::2] << 4 | nibbles[..., 1::2]).view(">u2").astype(np.uint16)
        return words, codes.scales.astype(_HALF)[..., None], codes.offsets.astype(_HALF)[..., None]

    def unpack(self, parts: Sequence[np.ndarray], shape: Shape) -> Codes:
        words, scale, bias = map(np.asarray, parts)
        pairs = words.astype(">u2").view(np.uint8)
        return Codes(np.stack([pairs >> 4, pairs & 15], axis=-1).reshape(shape), scale[..., 0], bias[..., 0])

    def decode(self, parts: Sequence[popxl.Tensor], shape: Shape) -> popxl.Tensor:
        return ops.cast(group_quantize_decompress(*parts), popxl.float32)  # type: ignore[arg-type]


class Int8(_RowMajor, KernelFormat):
    """Signed bytes with a scale for each group."""

    def __init__(self, group_size: int) -> None:
        super().__init__(8, group_size)

    def parts(self, rows: int, columns: int) -> dict[str, ArraySpec]:
        return {
            "weight_codes": ArraySpec((rows, columns), np.dtype(np.int8)),
            "weight_scale": ArraySpec((rows, self.groups(columns)), _HALF),
        }

    def pack(self, codes: Codes) -> Parts:
        return (codes.codes.astype(np.uint8) ^ 128).view(np.int8), codes.scales.astype(_HALF)

    def unpack(self, parts: Sequence[np.ndarray], shape: Shape) -> Codes:
        return Codes(np.asarray(parts[0]).view(np.uint8) ^ 128, np.asarray(parts[1]))

    def dense(self, parts: Arrays, shape: Shape) -> jax.Array:
        return int8_decompress(*parts)

    def product(self, x: jax.Array, matrix: StoredMatrix) -> jax.Array | None:
        if not matrix.transposed:
            return None
        return int8_matmul(x, *matrix.parts, int8_activations=matrix.int8_activations)
