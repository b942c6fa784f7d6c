"""Causal attention over the filled part of a key-value cache."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from abele_kernels import _native
from abele_kernels._products import Array
from abele_kernels._selection import PLAIN_JAX, cpu_kernel, dispatch

# kMaxDepth of csrc/attention/routines.h.
_MAX_NATIVE_DEPTH = 256


def cached_attention(
    q: Array, keys: Array, values: Array, layer: Array | int, start: Array | int
) -> jax.Array:
    """`softmax(q @ k.T / sqrt(D)) @ v`, where token `t` sees positions 0 to `start + t` of one layer.

    The cache must already hold these tokens. What lies after them has no effect, even if it is NaN.
    A layer or token outside the cache is a run-time error in native code, and gives NaN in plain JAX.

    Args:
        q: float32 `(T, H, D)`. Each head of the cache serves `H / Hkv` consecutive heads.
        keys: float16 or float32 `(L, Hkv, S, D)`.
        values: like `keys`.
        layer: int32 scalar.
        start: int32 scalar, the position of the first token.

    Returns:
        float32 `(T, H, D)`.
    """
    if q.dtype != np.float32:
        raise TypeError(f"q must be float32, not {q.dtype}.")
    if keys.dtype != values.dtype or keys.dtype not in (np.float16, np.float32):
        raise TypeError(
            f"keys and values must both be float16 or both float32, not {keys.dtype} and {values.dtype}."
        )
    if not _shapes_agree(q.shape, keys.shape, values.shape):
        raise ValueError(
            "q must be (T, H, D), and keys and values (L, Hkv, S, D) with no empty axis and H a multiple of "
            f"Hkv, but they are {q.shape}, {keys.shape} and {values.shape}."
        )
    kernel = cpu_kernel() if q.shape[2] <= _MAX_NATIVE_DEPTH else PLAIN_JAX
    return _attend(q, keys, values, _index("layer", layer), _index("start", start), kernel=kernel)


def _shapes_agree(q: tuple[int, ...], keys: tuple[int, ...], values: tuple[int, ...]) -> bool:
    if len(q) != 3 or len(keys) != 4 or keys != values or 0 in keys:
        return False
    return q[2] == keys[3] and q[1] % keys[1] == 0


def _index(name: str, value: Array | int) -> Array:
    index = np.array(value, np.int32) if isinstance(value, int) else value
    if index.dtype != np.int32:
        raise TypeError(f"{name} must be int32, not {index.dtype}.")
    if index.shape != ():
        raise ValueError(f"{name} must be a scalar, but its shape is {index.shape}.")
    return index


@functools.partial(jax.jit, static_argnames="kernel", inline=True)
def _attend(*operands: jax.Array, kernel: str) -> jax.Array:
    return dispatch(operands, _attend_with_masks, _native.CACHED_ATTENTION, kernel)


def _attend_with_masks(
    q: jax.Array, keys: jax.Array, values: jax.Array, layer: jax.Array, start: jax.Array
) -> jax.Array:
    """Attention in plain JAX, whose static shapes make it read the whole layer."""
    tokens, heads, depth = q.shape
    layers, cache_heads, capacity, _ = keys.shape
    k, v = (
        lax.dynamic_index_in_dim(part, layer, keepdims=False).astype(jnp.float32) for part in (keys, values)
    )
    grouped = q.reshape(tokens, cache_heads, heads // cache_heads, depth)
    scores = jnp.einsum("thgd,hsd->hgts", grouped, k, precision="highest") / math.sqrt(depth)

    ahead = jnp.arange(capacity, dtype=jnp.int32) - start
    visible = ahead <= jnp.arange(tokens, dtype=jnp.int32)[:, None]
    weights = jax.nn.softmax(jnp.where(visible, scores, -jnp.inf))
    filled = jnp.where(ahead[:, None] < tokens, v, 0)
    output = jnp.einsum("hgts,hsd->thgd", weights, filled, precision="highest").reshape(q.shape)
    inside = (layer >= 0) & (layer < layers) & (start >= 0) & (start <= capacity - tokens)
    return jnp.where(inside, output, jnp.nan)
