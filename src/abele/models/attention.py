"""Causal attention, in which several query heads may share a key head."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp

from abele.models.causal import causal_attention
from abele.models.rotary import rotate
from abele_kernels import cached_attention, store_in_cache
from popxl import Tensor, TensorSpec, ops
from popxl.extend import Primitive


def _infer(heads: Tensor, keys: Tensor, values: Tensor, *_: Tensor) -> list[TensorSpec]:
    length, count, width = heads.shape
    return [TensorSpec((length, count - 2 * keys.shape[1], width), heads.dtype), keys.spec, values.spec]


def _lower(
    heads: jax.Array,
    keys: jax.Array,
    values: jax.Array,
    layer: jax.Array,
    start: jax.Array,
    *position: jax.Array,
) -> list[jax.Array]:
    cos, sin = [table[:, 0] for table in position] or jnp.zeros((2, len(heads), 0), jnp.float32)
    queries, keys, values = store_in_cache(heads, cos, sin, keys, values, layer, start)
    return [cached_attention(queries, keys, values, layer, start), keys, values]


_CACHED_ATTENTION = Primitive("CachedAttention", _infer, _lower)


def attend(
    heads: Tensor,
    kv_heads: int,
    position: Sequence[Tensor],
    layer: Tensor,
    start: Tensor,
    cache: Sequence[Tensor],
) -> tuple[Tensor, list[Tensor]]:
    """The `(T, H * D)` result for the queries, keys and values in `heads (T, H + 2 * kv_heads, D)`.

    `position` is empty, or what `rotary.Rotation` gives. A `cache` is past keys and past values, each
    `(layers, kv_heads, capacity, D)`; it is returned with the new ones in its `layer` from `start`.
    """
    length, count, _ = heads.shape
    if cache:
        result, *cache = _CACHED_ATTENTION.apply(heads, *cache, layer, start, *position).outputs
    else:
        queries, keys, values = ops.split(heads, [count - 2 * kv_heads, kv_heads, kv_heads], axis=1)
        if position:
            queries, keys = rotate(queries, *position), rotate(keys, *position)
        result = causal_attention(queries, keys, values)
    return result.reshape((length, -1)), list(cache)
