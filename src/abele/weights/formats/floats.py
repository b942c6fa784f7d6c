"""Matrices that are not quantised."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np

import popxl
from abele._tensor_file import ArraySpec
from abele.weights.formats.base import Parts, Shape, zero_padded
from abele.weights.formats.deferred import Arrays, KernelFormat, StoredMatrix
from abele_kernels import routed_matmul


class _Floats(KernelFormat):
    dtype: ClassVar[np.dtype]
    part_dtype: ClassVar[np.dtype]

    def parts(self, rows: int, columns: int) -> dict[str, ArraySpec]:
        return {"weight": ArraySpec((rows, columns), self.part_dtype)}

    def encode(self, matrix: np.ndarray) -> Parts:
        try:
            with np.errstate(over="raise"):
                return (matrix.astype(self.dtype, copy=False).view(self.part_dtype),)
        except FloatingPointError:
            raise ValueError(f"A weight reaches {np.abs(matrix).max():g}, beyond {self.dtype}.") from None

    def restore(self, parts: Sequence[np.ndarray], shape: Shape) -> np.ndarray:
        return parts[0].view(self.dtype).astype(np.float32, copy=False)

    def take_columns(self, parts: Sequence[np.ndarray], shape: Shape, start: int, stop: int) -> Parts:
        return (zero_padded(parts[0][:, start:stop], stop - start, axis=1),)

    def to_json(self) -> dict[str, Any]:
        return {"layout": self.dtype.name}

    def dense(self, parts: Arrays, shape: Shape) -> jax.Array:
        return parts[0].view(self.dtype).astype(jnp.float32)

    def product(self, x: jax.Array, matrix: StoredMatrix) -> jax.Array:
        return routed_matmul(x, matrix.parts[0], None, count=1, transposed=matrix.transposed)

    def routed_product(self, x: jax.Array, matrix: StoredMatrix, experts: jax.Array, count: int) -> jax.Array:
        return routed_matmul(x, matrix.parts[0], experts, count=count, transposed=matrix.transposed)


@dataclass(frozen=True)
class Float32(_Floats):
    """The matrix itself, so it can be trained."""

    bits = 32
    dtype = part_dtype = np.dtype(np.float32)

    def decode(self, parts: Sequence[popxl.Tensor], shape: Shape) -> popxl.Tensor:
        return parts[0]


@dataclass(frozen=True)
class Float16(_Floats):
    """Float16, widened as it is used."""

    bits = 16
    dtype = part_dtype = np.dtype(np.float16)


@dataclass(frozen=True)
class BFloat16(_Floats):
    """Bfloat16. The part is its bits as uint16, which is what the kernels take."""

    bits = 16
    dtype, part_dtype = np.dtype(ml_dtypes.bfloat16), np.dtype(np.uint16)
