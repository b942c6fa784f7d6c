"""Products of float32 and float16 matrices, which are read in whichever order and type they are stored."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from abele_kernels import _native
from abele_kernels._products import Array
from abele_kernels._selection import PLAIN_JAX, cpu_kernel, dispatch

# Below either of these XLA is as fast, and can merge the product with its neighbours or its loop.
_LEAST_DEPTH = 8
_LEAST_MULTIPLICATIONS = 2**16

# kFewRows of csrc/dense/multiply.cc.
_FEW_ROWS = 4
# A result of fewer columns would leave most of a tile empty, so its transpose is computed.
_NARROW = 12


def dense_matmul(
    left: Array, right: Array, *, left_transposed: bool = False, right_transposed: bool = False
) -> jax.Array:
    """`(..., m, k) @ (..., k, n)` as float32 `(..., m, n)`, with batch axes as in `numpy.matmul`.

    Each operand is float32 or float16. One that is marked as transposed comes with its last two axes swapped.
    """
    for operand in (left, right):
        if operand.dtype not in (np.float32, np.float16):
            raise TypeError(f"dense_matmul takes float32 or float16, not {operand.dtype}.")
        if operand.ndim < 2:
            raise ValueError(f"dense_matmul takes matrices, not an array of shape {operand.shape}.")
    rows, depth = _extents(left, left_transposed)
    other_depth, columns = _extents(right, right_transposed)
    if depth != other_depth:
        raise ValueError(f"dense_matmul cannot contract {(rows, depth)} with {(other_depth, columns)}.")
    is_large = depth >= _LEAST_DEPTH and rows * depth * columns >= _LEAST_MULTIPLICATIONS
    kernel = cpu_kernel() if is_large else PLAIN_JAX
    if kernel == PLAIN_JAX:
        return _plain(left, right, left_transposed, right_transposed)
    if columns < min(rows, _NARROW):
        return _dispatch(right, left, not right_transposed, not left_transposed, kernel).mT
    return _dispatch(left, right, left_transposed, right_transposed, kernel)


def _extents(matrix: Array, transposed: bool) -> tuple[int, ...]:
    return matrix.shape[:-3:-1] if transposed else matrix.shape[-2:]


def _widened(matrix: Array, transposed: bool) -> jax.Array:
    floats = jnp.asarray(matrix, np.float32)
    return floats.mT if transposed else floats


def _plain(left: Array, right: Array, left_transposed: bool, right_transposed: bool) -> jax.Array:
    return jnp.matmul(_widened(left, left_transposed), _widened(right, right_transposed), precision="highest")


@functools.partial(jax.jit, static_argnums=(2, 3, 4), inline=True)
def _dispatch(
    left: jax.Array, right: jax.Array, left_transposed: bool, right_transposed: bool, kernel: str
) -> jax.Array:
    if _extents(left, left_transposed)[0] <= _FEW_ROWS:
        left, left_transposed = _widened(left, left_transposed), False
    rank = max(left.ndim, right.ndim)
    operands = [jnp.expand_dims(x, range(rank - x.ndim)) for x in (left, right)]
    order: dict[str, Any] = {"left_transposed": left_transposed, "right_transposed": right_transposed}
    return dispatch(operands, functools.partial(_plain, **order), _native.DENSE_MATMUL, kernel, **order)
