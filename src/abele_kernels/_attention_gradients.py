"""The gradients of causal attention within one sequence, which skip what the mask hides."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from abele_kernels import _native
from abele_kernels._attention import MAX_NATIVE_DEPTH, check_scoring
from abele_kernels._products import Array
from abele_kernels._selection import PLAIN_JAX, cpu_kernel, dispatch

# kGradientAlignment of csrc/attention/routines.h.
_NATIVE_DEPTH_STEP = 16
_FEWEST_BLOCK_TOKENS = 64
_MOST_BLOCKS = 8

Gradients = tuple[jax.Array, jax.Array, jax.Array]


def attention_gradients(
    q: Array,
    keys: Array,
    values: Array,
    dy: Array,
    *,
    scale: float | None = None,
    window: int | None = None,
    soft_cap: float | None = None,
    alibi_slopes: Array | None = None,
) -> Gradients:
    """The gradients of `q`, `keys` and `values`, where token `t` attends to tokens 0 to `t`.

    All are float32. `q` and `dy`, the gradient of the result, are `(T, H, D)`, and `keys` and `values` are
    `(T, Hkv, D)`. The options are those of `cached_attention`.
    """
    operands = q, keys, values, dy
    if any(x.dtype != np.float32 for x in operands):
        raise TypeError(f"The operands must be float32, not {', '.join(str(x.dtype) for x in operands)}.")
    are_paired = q.ndim == keys.ndim == 3 and q.shape == dy.shape and keys.shape == values.shape
    if (
        not (are_paired and q.size and keys.size)
        or q.shape[::2] != keys.shape[::2]
        or q.shape[1] % keys.shape[1]
    ):
        raise ValueError(
            "q and dy must be (T, H, D), and keys and values (T, Hkv, D) with H a multiple of Hkv, "
            f"but they are {q.shape}, {dy.shape}, {keys.shape} and {values.shape}."
        )
    tokens, heads, depth = q.shape
    check_scoring(heads, window, soft_cap, alibi_slopes)
    slopes = jnp.zeros(heads, np.float32) if alibi_slopes is None else jnp.asarray(alibi_slopes, np.float32)
    is_native = depth <= MAX_NATIVE_DEPTH and depth % _NATIVE_DEPTH_STEP == 0
    scoring: dict[str, Any] = {
        "scale": np.float32(1 / math.sqrt(depth) if scale is None else scale),
        "soft_cap": np.float32(soft_cap or 0),
        "window": np.int64(min(window or tokens, tokens)),
    }
    return dispatch(
        [*map(jnp.asarray, operands), slopes],
        functools.partial(_by_blocks, **scoring),
        _native.ATTENTION_GRADIENTS,
        cpu_kernel() if is_native else PLAIN_JAX,
        **scoring,
    )


def _by_blocks(
    queries: jax.Array,
    keys: jax.Array,
    values: jax.Array,
    dy: jax.Array,
    slopes: jax.Array,
    *,
    scale: float,
    soft_cap: float,
    window: int,
) -> Gradients:
    """Recomputes the weights for a block of queries at a time, against only the keys that it sees."""
    length, heads, width = queries.shape
    kv_heads = keys.shape[1]
    sharing = heads // kv_heads

    def by_key_head(x: jax.Array) -> jax.Array:
        return x.reshape(len(x), kv_heads, -1, x.shape[-1]).swapaxes(0, 1).reshape(kv_heads, -1, x.shape[-1])

    def product(a: jax.Array, b: jax.Array) -> jax.Array:
        return jnp.matmul(a, b, precision=lax.Precision.HIGHEST)

    step = max(_FEWEST_BLOCK_TOKENS, math.ceil(length / _MOST_BLOCKS))
    dq, dk, dv = [], *jnp.zeros((2, kv_heads, length, width), keys.dtype)
    for start in range(0, length, step):
        first, end = max(0, start - window + 1), min(start + step, length)
        q, d = (by_key_head(x[start:end]) for x in (queries * scale, dy))
        k, v = by_key_head(keys[first:end]), by_key_head(values[first:end])
        distance = jnp.arange(start, end).repeat(sharing)[:, None] - jnp.arange(first, end)
        scores, steepness = product(q, k.mT), jnp.float32(1)
        if soft_cap:
            capped = jnp.tanh(scores / soft_cap)
            scores, steepness = soft_cap * capped, 1 - capped**2
        scores -= jnp.tile(slopes.reshape(kv_heads, sharing, 1), (1, end - start, 1)) * distance
        weights = jax.nn.softmax(jnp.where((distance < 0) | (distance >= window), -jnp.inf, scores))
        dweights, rest = product(d, v.mT), ((0, 0), (first, length - end), (0, 0))
        dscores = weights * (dweights - (weights * dweights).sum(axis=-1, keepdims=True)) * steepness
        dq.append(product(dscores, k).reshape(kv_heads, end - start, sharing, width))
        dk += jnp.pad(product(dscores.mT, q), rest)
        dv += jnp.pad(product(weights.mT, d), rest)
    dqueries = jnp.concatenate(dq, axis=1).swapaxes(0, 1).reshape(queries.shape) * scale
    return dqueries, dk.swapaxes(0, 1), dv.swapaxes(0, 1)
