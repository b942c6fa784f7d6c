"""Causal attention within one window, as an op whose gradient skips what the mask hides."""

import math

import jax
import jax.numpy as jnp
from jax import lax

from abele_kernels import cached_attention
from popxl import Tensor
from popxl.extend import GradOp, Primitive, like_input, with_harmless_maxima

_FEWEST_BLOCK_TOKENS = 64
_MOST_BLOCKS = 8


def _attend(queries: jax.Array, keys: jax.Array, values: jax.Array) -> jax.Array:
    return cached_attention(queries, keys.swapaxes(0, 1)[None], values.swapaxes(0, 1)[None], 0, 0)


def _gradients(
    queries: jax.Array, keys: jax.Array, values: jax.Array, result: jax.Array, dy: jax.Array
) -> tuple[jax.Array, ...]:
    """Recomputes the weights for a block of queries at a time, against only the keys up to its end."""
    length, heads, width = queries.shape
    kv_heads, scale = keys.shape[1], 1 / math.sqrt(width)
    sharing = heads // kv_heads

    def by_key_head(x: jax.Array) -> jax.Array:
        return x.reshape(len(x), kv_heads, -1, x.shape[-1]).swapaxes(0, 1).reshape(kv_heads, -1, x.shape[-1])

    def product(a: jax.Array, b: jax.Array) -> jax.Array:
        return jnp.matmul(a, b, precision=lax.Precision.HIGHEST)

    # The softmax's gradient needs the weighted mean of the gradients of its weights, which equals this.
    means = (result * dy).sum(axis=-1, keepdims=True)
    step = max(_FEWEST_BLOCK_TOKENS, math.ceil(length / _MOST_BLOCKS))
    dq, dk, dv = [], *jnp.zeros((2, kv_heads, length, width), keys.dtype)
    for start in range(0, length, step):
        end = min(start + step, length)
        q, d, mean = (by_key_head(x[start:end]) for x in (queries * scale, dy, means))
        k, v = by_key_head(keys[:end]), by_key_head(values[:end])
        is_later = jnp.arange(end) > jnp.arange(start, end).repeat(sharing)[:, None]
        weights = with_harmless_maxima(jax.nn.softmax, jnp.where(is_later, -jnp.inf, product(q, k.mT)))
        dscores, rest = weights * (product(d, v.mT) - mean), ((0, 0), (0, length - end), (0, 0))
        dq.append(product(dscores, k).reshape(kv_heads, end - start, sharing, width))
        dk += jnp.pad(product(dscores.mT, q), rest)
        dv += jnp.pad(product(weights.mT, d), rest)
    dqueries = jnp.concatenate(dq, axis=1).swapaxes(0, 1).reshape(queries.shape) * scale
    return dqueries, dk.swapaxes(0, 1), dv.swapaxes(0, 1)


def _grad(op: GradOp, dy: Tensor) -> list[Tensor]:
    return _GRADIENTS.apply(*op.inputs, op.output, dy).outputs


_GRADIENTS = Primitive("CausalAttentionGrad", lambda *inputs: [t.spec for t in inputs[:3]], _gradients)

# From queries `(T, heads, D)`, and keys and values `(T, kv_heads, D)`, to `(T, heads, D)`.
causal_attention = Primitive("CausalAttention", like_input, _attend, grad=_grad)
