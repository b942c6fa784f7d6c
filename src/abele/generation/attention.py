"""Attention through the KV cache, as the stages of a network take it."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

import popxl
from abele.architectures.attention import AttentionSpec
from abele_kernels import PagedCache, Places, paged_attention, store_in_pages
from popxl import Tensor, TensorSpec, ops
from popxl.extend import Primitive


class PagedAttention:
    """Attention through the cache. `tensors` has the cache's variables and the `Places`, by their names.

    A program takes one of the kernel's routines for all tokens, so that none depends on its batch.
    """

    def __init__(self, tensors: Mapping[str, Tensor], is_step: bool, may_round: bool) -> None:
        self._is_step, self._may_round = is_step, may_round
        self._tensors = {name: tensors[name] for name in (*PagedCache._fields, *Places._fields)}

    def operands(self, layer: int) -> Mapping[str, Tensor]:
        return {**self._tensors, "layer": popxl.constant(layer, popxl.int32)}

    def __call__(
        self, spec: AttentionSpec, q: Tensor, k: Tensor, v: Tensor, given: Mapping[str, Tensor]
    ) -> Tensor:
        tables = {name: given[name] for name in ("cos", "sin", "slopes") if name in given}
        return _ATTENTION(
            *(given[name] for name in (*self._tensors, "layer")),
            ops.concat([q, k, v], axis=1),
            **tables,
            interleaved=bool(spec.rope and spec.rope.interleaved),
            most_streamed=q.shape[0] if self._is_step else 0,
            may_round=self._may_round,
            scale=spec.scale,
            window=spec.window,
            soft_cap=spec.soft_cap,
        )


def _infer(keys: Tensor, *operands: Tensor, **_: object) -> TensorSpec:
    tokens, heads, depth = operands[-1].shape
    return TensorSpec((tokens, heads - 2 * keys.shape[2], depth), popxl.float32)


def _attend(
    *operands: jax.Array,
    cos: jax.Array | None = None,
    sin: jax.Array | None = None,
    slopes: jax.Array | None = None,
    interleaved: bool,
    **options: Any,
) -> list[Any]:
    cache, places, (layer, heads) = PagedCache(*operands[:3]), Places(*operands[3:6]), operands[6:]
    angles: Any = np.zeros((2, len(heads), 0), np.float32) if cos is None else (cos, sin)
    queries, cache = store_in_pages(
        heads, angles[0], angles[1], cache, places, layer, interleaved=interleaved
    )
    return [paged_attention(queries, cache, places, layer, alibi_slopes=slopes, **options), *cache]


_ATTENTION = Primitive("PagedAttention", _infer, _attend, modifies=lambda *_: (0, 1, 2))
