"""Matrices of 4-bit codes with a scale and a bias for each group."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from abele_kernels import _native
from abele_kernels._selection import PLAIN_JAX, cpu_kernel

Array = jax.Array | np.ndarray

_CODES_PER_WORD = 4

# How many weights plain JAX decompresses at a time: 4 MB of float32.
_BLOCK_WEIGHTS = 2**20


def int4_decompress(codes: Array, scale: Array, bias: Array) -> jax.Array:
    """The weights `code * scale + bias`, in float32.

    Args:
        codes: uint16 `(..., G, g/4)`: four codes a word, the first in the top nibble.
        scale: float16 or float32 `(..., G)`.
        bias: like `scale`.

    Returns:
        float32 `(..., G * g)`.
    """
    _check_weights(codes, scale, bias)
    *leading, groups, words = codes.shape
    shifts = np.array([12, 8, 4, 0], np.uint16).reshape(*[1] * codes.ndim, _CODES_PER_WORD)
    nibbles = (jnp.asarray(codes)[..., None] >> shifts) & 15
    scale, bias = (jnp.asarray(values, jnp.float32)[..., None, None] for values in (scale, bias))
    return (nibbles.astype(jnp.float32) * scale + bias).reshape(*leading, groups * words * _CODES_PER_WORD)


def int4_matmul(x: Array, codes: Array, scale: Array, bias: Array, *, transposed: bool) -> jax.Array:
    """`x @ W.T` or `x @ W` for `W = int4_decompress(codes, scale, bias)`, without building `W`.

    Args:
        x: float32 `(M, G * g)` if `transposed`, else `(M, R)`.
        codes: uint16 `(R, G, g/4)`.
        scale: float16 or float32 `(R, G)`.
        bias: like `scale`.
        transposed: whether to multiply by the transpose of `W`.

    Returns:
        float32 `(M, R)` if `transposed`, else `(M, G * g)`.
    """
    _check_weights(codes, scale, bias)
    if x.dtype != np.float32:
        raise TypeError(f"x must be float32, not {x.dtype}.")
    if x.ndim != 2 or codes.ndim != 3:
        raise ValueError(f"x must have 2 axes and codes 3, but their shapes are {x.shape} and {codes.shape}.")
    depth, width = _right_hand_shape(codes, transposed)
    if x.shape[1] != depth:
        raise ValueError(
            f"int4_matmul cannot contract {x.shape} with {(depth, width)}: {x.shape[1]} != {depth} "
            f"(codes {codes.shape}, transposed={transposed})."
        )
    return _matmul(x, codes, scale, bias, transposed=bool(transposed), kernel=cpu_kernel())


def _check_weights(codes: Array, scale: Array, bias: Array) -> None:
    if codes.dtype != np.uint16:
        raise TypeError(f"codes must be uint16, not {codes.dtype}.")
    if scale.dtype != bias.dtype or scale.dtype not in (np.float16, np.float32):
        raise TypeError(
            f"scale and bias must both be float16 or both float32, not {scale.dtype} and {bias.dtype}."
        )
    if codes.ndim < 2 or not scale.shape == bias.shape == codes.shape[:-1]:
        raise ValueError(
            "codes must be (..., groups, words) and scale and bias (..., groups), "
            f"but they are {codes.shape}, {scale.shape} and {bias.shape}."
        )


def _right_hand_shape(codes: Array, transposed: bool) -> tuple[int, int]:
    rows, groups, words = codes.shape
    columns = groups * words * _CODES_PER_WORD
    return (columns, rows) if transposed else (rows, columns)


@functools.partial(jax.jit, static_argnames=("transposed", "kernel"), inline=True)
def _matmul(*operands: jax.Array, transposed: bool, kernel: str) -> jax.Array:
    plain = functools.partial(_matmul_in_blocks, transposed=transposed)
    if kernel == PLAIN_JAX:
        return plain(*operands)
    # The result's type includes the mesh axes that it varies over inside `shard_map`.
    native = jax.ffi.ffi_call(
        _native.INT4_MATMUL, jax.eval_shape(plain, *operands), vmap_method="expand_dims"
    )
    return lax.platform_dependent(
        *operands, cpu=functools.partial(native, transposed=transposed, kernel=kernel), default=plain
    )


def _matmul_in_blocks(x: jax.Array, *weights: jax.Array, transposed: bool) -> jax.Array:
    """The product in plain JAX, decompressing some rows of the stored matrix at a time."""
    rows, columns = _right_hand_shape(weights[0], transposed=False)
    block_rows = max(1, _BLOCK_WEIGHTS // max(1, columns))

    def multiply_block(start: int | jax.Array, count: int) -> jax.Array:
        block = int4_decompress(*(lax.dynamic_slice_in_dim(part, start, count) for part in weights))
        if transposed:
            return jnp.matmul(x, block.T, precision="highest")
        return jnp.matmul(lax.dynamic_slice_in_dim(x, start, count, axis=1), block, precision="highest")

    if rows <= block_rows:
        return multiply_block(0, rows)

    # The first block takes the odd rows, so that the loop's are all the same size.
    later_blocks = (rows - 1) // block_rows
    first_rows = rows - later_blocks * block_rows

    def add_block(index: jax.Array, y: jax.Array) -> jax.Array:
        start = first_rows + index * block_rows
        part = multiply_block(start, block_rows)
        return lax.dynamic_update_slice_in_dim(y, part, start, axis=1) if transposed else y + part

    y = multiply_block(0, first_rows)
    if transposed:
        y = jnp.pad(y, ((0, 0), (0, rows - first_rows)))
    return lax.fori_loop(0, later_blocks, add_block, y)
