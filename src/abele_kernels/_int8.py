"""Matrices of signed 8-bit codes with a scale for each group."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

from abele_kernels import _native
from abele_kernels._products import Array, PlainProducts, check_rows, matmul_in_blocks
from abele_kernels._selection import cpu_kernel, dispatch
from abele_kernels.backends import plain_products


def int8_decompress(codes: Array, scale: Array) -> jax.Array:
    """The weights `code * scale`, in float32.

    Args:
        codes: int8 `(..., G * g)`, where the group size `g` is a multiple of 4.
        scale: float16 or float32 `(..., G)`.

    Returns:
        float32 `(..., G * g)`.
    """
    grouped = jnp.asarray(codes).reshape(*scale.shape, _group_size(codes, scale))
    return (grouped.astype(jnp.float32) * jnp.asarray(scale, jnp.float32)[..., None]).reshape(codes.shape)


def int8_matmul(x: Array, codes: Array, scale: Array, *, int8_activations: bool = False) -> jax.Array:
    """`x @ W.T` for `W = int8_decompress(codes, scale)`, without building `W`.

    Args:
        x: float32 `(M, G * g)`.
        codes: int8 `(N, G * g)`, where the group size `g` is a multiple of 4.
        scale: float16 or float32 `(N, G)`.
        int8_activations: as for `int4_matmul`.

    Returns:
        float32 `(M, N)`.
    """
    _group_size(codes, scale)
    if codes.ndim != 2:
        raise ValueError(f"codes must have 2 axes, but their shape is {codes.shape}.")
    check_rows("int8_matmul", x, (codes.shape[1], codes.shape[0]), f"codes {codes.shape}")
    return _matmul(
        x, codes, scale, int8_activations=bool(int8_activations), kernel=cpu_kernel(), style=plain_products()
    )


def _group_size(codes: Array, scale: Array) -> int:
    if codes.dtype != np.int8:
        raise TypeError(f"codes must be int8, not {codes.dtype}.")
    if scale.dtype not in (np.float16, np.float32):
        raise TypeError(f"scale must be float16 or float32, not {scale.dtype}.")
    if codes.ndim == scale.ndim > 0 and codes.shape[:-1] == scale.shape[:-1]:
        size = codes.shape[-1] // max(scale.shape[-1], 1)
        if size % 4 == 0 and size * scale.shape[-1] == codes.shape[-1]:
            return size
    raise ValueError(
        "codes must be (..., groups * size) and scale (..., groups), where size is a multiple of 4, "
        f"but they are {codes.shape} and {scale.shape}."
    )


@functools.partial(jax.jit, static_argnames=("int8_activations", "kernel", "style"), inline=True)
def _matmul(*operands: jax.Array, int8_activations: bool, kernel: str, style: PlainProducts) -> jax.Array:
    plain = functools.partial(
        matmul_in_blocks, int8_decompress, transposed=True, style=style, may_round=int8_activations
    )
    return dispatch(operands, plain, _native.INT8_MATMUL, kernel, int8_activations=int8_activations)
