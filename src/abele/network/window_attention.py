"""Causal attention within one window, with no KV cache, as an op whose gradient skips what the mask hides."""

import math
from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import popxl
from abele.architectures.attention import AttentionSpec
from abele_kernels import cached_attention
from popxl import Tensor, ops
from popxl.extend import GradOp, Op, Primitive, Scope, with_harmless_maxima

_FEWEST_BLOCK_TOKENS = 64
_MOST_BLOCKS = 8


class WindowAttention:
    """The tokens of a pass are one whole sequence, in order."""

    def operands(self, layer: int) -> Mapping[str, Tensor]:
        return {}

    def __call__(
        self, spec: AttentionSpec, q: Tensor, k: Tensor, v: Tensor, given: Mapping[str, Tensor]
    ) -> Tensor:
        if spec.rope:
            q, k = (_rotated(x, given["cos"], given["sin"], spec.rope.interleaved) for x in (q, k))
        slopes = given["slopes"] if spec.alibi_slopes else popxl.constant(np.zeros(q.shape[1], np.float32))
        options = {"scale": spec.scale, "window": spec.window, "soft_cap": spec.soft_cap}
        return _ATTENTION(q, k, v, slopes, has_alibi=bool(spec.alibi_slopes), **options)


def _rotated(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    """`x (T, heads, D)` after RoPE."""
    (tokens, heads, depth), pairs = x.shape, cos.shape[1]
    turned, *rest = ops.split(x, [2 * pairs, depth - 2 * pairs], axis=2) if 2 * pairs < depth else [x]
    shape, axis = ((pairs, 1), 3) if interleaved else ((1, pairs), 2)
    first, second = ops.split(
        turned.reshape((tokens, heads, *((pairs, 2) if interleaved else (2, pairs)))), 2, axis
    )
    cos, sin = (table.reshape((tokens, 1, *shape)) for table in (cos, sin))
    turned = ops.concat([first * cos - second * sin, second * cos + first * sin], axis).reshape(turned.shape)
    return ops.concat([turned, *rest], axis=2) if rest else turned


def _attend(
    scope: Scope, op: Op, queries: jax.Array, keys: jax.Array, values: jax.Array, slopes: jax.Array
) -> jax.Array:
    cache, options = (keys.swapaxes(0, 1)[None], values.swapaxes(0, 1)[None]), dict(op.attrs)
    alibi = slopes if options.pop("has_alibi") else None
    return cached_attention(
        queries, *cache, 0, 0, alibi_slopes=alibi, may_round=scope.int8_activations, **options
    )


def _gradients(
    queries: jax.Array,
    keys: jax.Array,
    values: jax.Array,
    slopes: jax.Array,
    result: jax.Array,
    dy: jax.Array,
    *,
    has_alibi: bool,
    scale: float,
    window: int | None,
    soft_cap: float | None,
) -> tuple[jax.Array, ...]:
    """Recomputes the weights for a block of queries at a time, against only the keys that it sees."""
    length, heads, width = queries.shape
    kv_heads = keys.shape[1]
    sharing = heads // kv_heads

    def by_key_head(x: jax.Array) -> jax.Array:
        return x.reshape(len(x), kv_heads, -1, x.shape[-1]).swapaxes(0, 1).reshape(kv_heads, -1, x.shape[-1])

    def product(a: jax.Array, b: jax.Array) -> jax.Array:
        return jnp.matmul(a, b, precision=lax.Precision.HIGHEST)

    # The softmax's gradient needs the weighted mean of the gradients of its weights, which equals this.
    means = (result * dy).sum(axis=-1, keepdims=True)
    step, window = max(_FEWEST_BLOCK_TOKENS, math.ceil(length / _MOST_BLOCKS)), window or length
    dq, dk, dv = [], *jnp.zeros((2, kv_heads, length, width), keys.dtype)
    for start in range(0, length, step):
        first, end = max(0, start - window + 1), min(start + step, length)
        q, d, mean = (by_key_head(x[start:end]) for x in (queries * scale, dy, means))
        k, v = by_key_head(keys[first:end]), by_key_head(values[first:end])
        distance = jnp.arange(start, end).repeat(sharing)[:, None] - jnp.arange(first, end)
        scores, steepness = product(q, k.mT), jnp.float32(1)
        if soft_cap:
            capped = jnp.tanh(scores / soft_cap)
            scores, steepness = soft_cap * capped, 1 - capped**2
        if has_alibi:
            scores -= jnp.tile(slopes.reshape(kv_heads, sharing, 1), (1, end - start, 1)) * distance
        weights = with_harmless_maxima(
            jax.nn.softmax, jnp.where((distance < 0) | (distance >= window), -jnp.inf, scores)
        )
        dscores, rest = (
            weights * (product(d, v.mT) - mean) * steepness,
            ((0, 0), (first, length - end), (0, 0)),
        )
        dq.append(product(dscores, k).reshape(kv_heads, end - start, sharing, width))
        dk += jnp.pad(product(dscores.mT, q), rest)
        dv += jnp.pad(product(weights.mT, d), rest)
    dqueries = jnp.concatenate(dq, axis=1).swapaxes(0, 1).reshape(queries.shape) * scale
    return dqueries, dk.swapaxes(0, 1), dv.swapaxes(0, 1)


def _grad(op: GradOp, dy: Tensor) -> list[Tensor | None]:
    return [*_GRADIENTS.apply(*op.inputs, op.output, dy, **op.attrs).outputs, None]


_GRADIENTS = Primitive("CausalAttentionGrad", lambda *inputs, **_: [t.spec for t in inputs[:3]], _gradients)
_ATTENTION = Primitive(
    "CausalAttention", lambda queries, *_, **__: queries.spec, _attend, grad=_grad, contextual=True
)
