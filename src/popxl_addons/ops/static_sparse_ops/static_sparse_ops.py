"""A product whose work grows with the stored entries of a constant matrix, and not with its size."""

from typing import Any

import jax
import numpy as np
from jax import lax

import popxl
from popart import popart_exception
from popxl import Tensor, TensorSpec
from popxl.extend import Primitive

__all__ = ["dense_const_sparse_matmul", "random_sparse"]

# Each row of the dense operand needs one temporary element for each stored entry.
_ROWS_AT_ONCE = 16


def _lower(x: jax.Array, values: jax.Array, rows: jax.Array, columns: jax.Array, width: int) -> jax.Array:
    def product(row: jax.Array) -> jax.Array:
        return jax.ops.segment_sum(row[rows] * values, columns, width)

    result = lax.map(product, x.reshape(x.shape[-2:]), batch_size=_ROWS_AT_ONCE)
    return result.reshape(*x.shape[:-1], width)


_SPARSE_MATMUL = Primitive(
    "DenseConstSparseMatMul",
    lambda lhs, *_, width: TensorSpec((*lhs.shape[:-1], width), lhs.dtype),
    _lower,
    widen=True,
)


def dense_const_sparse_matmul(lhs: Tensor, rhs: Any, output_cols: int) -> Tensor:
    """`lhs`, `(m, k)` or `(1, m, k)`, times a `(k, output_cols)` matrix in SciPy's CSR format.

    `rhs` is read now, and its values are converted to the dtype of `lhs`. There is no gradient.
    """
    if lhs.dtype not in (popxl.float16, popxl.float32):
        raise RuntimeError(f"A sparse product takes float16 or float32, not {lhs.dtype}.")
    if getattr(rhs, "format", "csr") != "csr":
        raise TypeError(f"The sparse matrix is in {rhs.format} format. Convert it with `.tocsr()`.")
    counts, columns = np.diff(rhs.indptr), np.asarray(rhs.indices)
    if lhs.rank < 2 or lhs.shape[:-2] not in ((), (1,)) or lhs.shape[-1] != len(counts):
        raise popart_exception(
            f"A sparse matrix of {len(counts)} rows multiplies (m, {len(counts)}) or (1, m, {len(counts)}), "
            f"not {lhs.shape}."
        )
    if columns.size and columns.max() >= output_cols:
        raise popart_exception(f"output_cols is {output_cols}, but column {columns.max()} has an entry.")
    return _SPARSE_MATMUL(
        lhs,
        popxl.constant(rhs.data, lhs.dtype, name="sparse_values"),
        popxl.constant(np.repeat(np.arange(len(counts)), counts), popxl.int32, name="sparse_rows"),
        popxl.constant(columns, popxl.int32, name="sparse_columns"),
        width=output_cols,
    )


def random_sparse(dense: np.ndarray, density: float = 0.5) -> np.ndarray:
    """`dense` itself, with each element zeroed with probability `1 - density`, but never all of them."""
    # Imported here because it takes longer than all the rest of the package.
    from scipy.stats import bernoulli

    dropped = bernoulli.rvs(1 - density, size=dense.shape).astype(bool)
    if dropped.all():
        dropped.flat[:1] = False
    dense[dropped] = 0
    return dense
