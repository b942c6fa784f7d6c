"""Matrices of 4-bit codes with a scale and a bias for each group."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from abele_kernels import _native
from abele_kernels._int4_trial import Form, trusted_kernel
from abele_kernels._products import Array, PlainProducts, check_rows, matmul_in_blocks
from abele_kernels._selection import cpu_kernel, dispatch
from abele_kernels.backends import current_backend, plain_products

_CODES_PER_WORD = 4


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


def int4_matmul(
    x: Array, codes: Array, scale: Array, bias: Array, *, transposed: bool, int8_activations: bool = False
) -> jax.Array:
    """`x @ W.T` or `x @ W` for `W = int4_decompress(codes, scale, bias)`, without building `W`.

    Args:
        x: float32 `(M, G * g)` if `transposed`, else `(M, R)`.
        codes: uint16 `(R, G, g/4)`.
        scale: float16 or float32 `(R, G)`.
        bias: like `scale`.
        transposed: whether to multiply by the transpose of `W`.
        int8_activations: lets native code round each group of `x` to int8, which is faster and changes
            the result by about 1%. It does so if `g` is a multiple of 32 up to 256.

    Returns:
        float32 `(M, R)` if `transposed`, else `(M, G * g)`.
    """
    _check_weights(codes, scale, bias)
    if codes.ndim != 3:
        raise ValueError(f"codes must have 3 axes, but their shape is {codes.shape}.")
    rows, groups, words = codes.shape
    columns = groups * words * _CODES_PER_WORD
    shape = (columns, rows) if transposed else (rows, columns)
    check_rows("int4_matmul", x, shape, f"codes {codes.shape}, transposed={transposed}")
    options = {"transposed": bool(transposed), "int8_activations": bool(int8_activations)}
    form = Form(len(x), rows, words * _CODES_PER_WORD, np.dtype(scale.dtype), bool(transposed))
    pallas = gpu_kernel(form) if x.size and codes.size else None
    return _matmul(
        x, codes, scale, bias, **options, kernel=cpu_kernel(), style=plain_products(), pallas=pallas
    )


def gpu_kernel(form: Form) -> Callable[..., jax.Array] | None:
    """The Pallas kernel, if the default device can run it and it is right for calls of this form."""
    return trusted_kernel(form, int4_decompress) if current_backend().offers_pallas() else None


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


@functools.partial(
    jax.jit, static_argnames=("transposed", "int8_activations", "kernel", "style", "pallas"), inline=True
)
def _matmul(
    *operands: jax.Array,
    transposed: bool,
    int8_activations: bool,
    kernel: str,
    style: PlainProducts,
    pallas: Callable[..., jax.Array] | None,
) -> jax.Array:
    plain = functools.partial(
        matmul_in_blocks, int4_decompress, transposed=transposed, style=style, may_round=int8_activations
    )
    on_gpu = pallas and functools.partial(pallas, transposed=transposed)
    options = {"transposed": transposed, "int8_activations": int8_activations}
    return dispatch(operands, plain, _native.INT4_MATMUL, kernel, on_gpu, **options)
