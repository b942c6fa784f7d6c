"""The family of formats that interleave 16 rows in one array."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from abele._tensor_file import ArraySpec
from abele.weights.formats.base import Parts, Shape
from abele.weights.formats.deferred import Arrays, KernelFormat, StoredMatrix
from abele.weights.formats.quantized import Quantized
from abele_kernels import (
    TILE_ROWS,
    Codes,
    check_packable,
    pack_tiles,
    packed_decompress,
    packed_matmul,
    packed_rows,
    packed_shape,
    unpack_tiles,
)


@dataclass(frozen=True)
class Packed(Quantized, KernelFormat):
    """Any `Grid`, for a matrix of any shape, in the layout that docs/kernels.md defines."""

    def __post_init__(self) -> None:
        check_packable(self)

    @property
    def row_multiple(self) -> int:
        return TILE_ROWS

    def parts(self, rows: int, columns: int) -> dict[str, ArraySpec]:
        return {"weight_packed": ArraySpec(packed_shape(self, rows, columns), np.dtype(np.uint8))}

    def pack(self, codes: Codes) -> Parts:
        return (pack_tiles(self, codes),)

    def unpack(self, parts: Sequence[np.ndarray], shape: Shape) -> Codes:
        return unpack_tiles(self, np.asarray(parts[0]), shape[1]).select_rows(slice(shape[0]))

    def to_json(self) -> dict[str, Any]:
        return {"layout": "packed", **dataclasses.asdict(self), "table": self.table and list(self.table)}

    def dense(self, parts: Arrays, shape: Shape) -> jax.Array:
        return packed_decompress(parts[0], self, shape)

    def gather(self, parts: Arrays, shape: Shape, indices: jax.Array) -> jax.Array:
        return packed_rows(parts[0], self, shape, indices)

    def product(self, x: jax.Array, matrix: StoredMatrix) -> jax.Array:
        return self.routed_product(x, matrix, None, 1)

    def routed_product(
        self, x: jax.Array, matrix: StoredMatrix, experts: jax.Array | None, count: int
    ) -> jax.Array:
        return packed_matmul(
            x,
            matrix.parts[0],
            self,
            matrix.shape,
            transposed=matrix.transposed,
            int8_activations=matrix.int8_activations,
            experts=experts,
            count=count,
        )
