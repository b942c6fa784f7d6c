"""8-bit matrices, for embeddings and output heads, which lose too much at 4 bits."""

from __future__ import annotations

from dataclasses import dataclass, field, replace

import jax
import numpy as np

import popxl
from abele_kernels import int8_decompress, int8_matmul
from popxl.extend import Deferred, Op, Primitive, Scope

_TOP_CODE = 127


def compress_int8(matrix: np.ndarray, group_size: int) -> tuple[np.ndarray, np.ndarray]:
    """Int8 codes `(rows, columns)` and float16 scales `(rows, columns / group_size)`."""
    groups = matrix.reshape(len(matrix), -1, group_size)
    largest = np.abs(groups).max(axis=-1, keepdims=True)
    with np.errstate(over="ignore"):
        scale = (largest / _TOP_CODE).astype(np.float16)
    if not np.isfinite(scale).all():
        raise ValueError(f"A group reaches {largest.max():g}, which a float16 scale cannot cover.")
    # Dividing by infinity gives code 0 to a group of zeros.
    codes = np.rint(groups / np.where(scale == 0, np.float32(np.inf), scale)).clip(-_TOP_CODE, _TOP_CODE)
    return codes.astype(np.int8).reshape(matrix.shape), scale[..., 0]


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class _Int8Matrix(Deferred):
    codes: jax.Array
    scale: jax.Array
    transposed: bool = field(metadata={"static": True})
    int8_activations: bool = field(metadata={"static": True})

    def dense(self) -> jax.Array:
        rows = int8_decompress(self.codes, self.scale)
        return rows.T if self.transposed else rows

    def transpose(self, permutation: tuple[int, ...]) -> _Int8Matrix:
        return replace(self, transposed=self.transposed != (permutation == (1, 0)))

    def premultiply(self, rows: jax.Array) -> jax.Array | None:
        if not self.transposed:
            return None
        return int8_matmul(rows, self.codes, self.scale, int8_activations=self.int8_activations)

    def take(self, indices: jax.Array, axis: int) -> jax.Array | None:
        return None if axis or self.transposed else int8_decompress(self.codes[indices], self.scale[indices])


def _lower(scope: Scope, op: Op, codes: jax.Array, scale: jax.Array) -> _Int8Matrix:
    return _Int8Matrix(codes, scale, transposed=False, int8_activations=scope.int8_activations)


decompress_int8 = Primitive(
    "Int8Decompress",
    lambda codes, scale: popxl.TensorSpec(codes.shape, popxl.float32),
    _lower,
    contextual=True,
)
