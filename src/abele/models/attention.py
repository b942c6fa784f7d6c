"""Causal attention, in which several query heads may share a key head."""

from collections.abc import Sequence

from abele.models.causal import causal_attention
from abele_kernels import cached_attention
from popxl import Tensor, ops
from popxl.extend import Primitive, like_input

_CACHED_ATTENTION = Primitive("CachedAttention", like_input, cached_attention)


def attend(
    queries: Tensor, keys: Tensor, values: Tensor, layer: Tensor, start: Tensor, cache: Sequence[Tensor]
) -> tuple[Tensor, list[Tensor]]:
    """The `(T, heads * D)` result for queries `(T, heads, D)`, and the new cache.

    `keys` and `values` are `(T, kv_heads, D)`. With a `cache`, of past keys and past values that are
    each `(layers, kv_heads, capacity, D)`, they are put in its `layer` from position `start`.
    """
    length = queries.shape[0]
    if not cache:
        return causal_attention(queries, keys, values).reshape((length, -1)), []
    index = ops.concat([layer.reshape((1,)), start.reshape((1,))])
    cache = [_stored(past, new, index) for past, new in zip(cache, (keys, values), strict=True)]
    return _CACHED_ATTENTION(queries, *cache, layer, start).reshape((length, -1)), cache


def _stored(past: Tensor, new: Tensor, index: Tensor) -> Tensor:
    entry = ops.cast(new.transpose((1, 0, 2)), past.dtype)
    entry = entry.reshape((1, *entry.shape))
    return ops.dynamic_update(past, index, entry, axes=[0, 2], sizes=[1, new.shape[0]], no_overlap=False)
