"""Causal attention within one window, with no KV cache, as an op whose gradient skips what the mask hides."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

import popxl
from abele.architectures.attention import AttentionSpec
from abele_kernels import attention_gradients, cached_attention
from popxl import Tensor, ops
from popxl.extend import GradOp, Op, Primitive, Scope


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


def _gradients(*operands: jax.Array, has_alibi: bool, **options: Any) -> tuple[jax.Array, ...]:
    queries, keys, values, slopes, dy = operands
    return attention_gradients(
        queries, keys, values, dy, alibi_slopes=slopes if has_alibi else None, **options
    )


def _grad(op: GradOp, dy: Tensor) -> list[Tensor | None]:
    return [*_GRADIENTS.apply(*op.inputs, dy, **op.attrs).outputs, None]


_GRADIENTS = Primitive("CausalAttentionGrad", lambda *inputs, **_: [t.spec for t in inputs[:3]], _gradients)
_ATTENTION = Primitive(
    "CausalAttention", lambda queries, *_, **__: queries.spec, _attend, grad=_grad, contextual=True
)
