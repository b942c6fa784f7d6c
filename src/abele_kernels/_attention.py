"""Causal attention over the filled part of a KV cache."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from abele_kernels import _native
from abele_kernels._pages import PagedCache, Places, are_inside, check_pages, index, one_page
from abele_kernels._products import Array
from abele_kernels._selection import PLAIN_JAX, cpu_kernel, dispatch

# kMaxDepth of csrc/attention/routines.h.
MAX_NATIVE_DEPTH = 256
# How many positions plain JAX reads at a time.
_BLOCK = 512
_NO_WINDOW = 2**31 - 1


def cached_attention(
    q: Array,
    keys: Array,
    values: Array,
    layer: Array | int,
    start: Array | int,
    *,
    scale: float | None = None,
    window: int | None = None,
    soft_cap: float | None = None,
    alibi_slopes: Array | None = None,
    may_round: bool = False,
) -> jax.Array:
    """`softmax(q @ k.T / sqrt(D)) @ v`, where token `t` sees positions 0 to `start + t` of one layer.

    The cache must already hold these tokens. What a token does not see has no effect on it, even if it is
    NaN. A layer or token outside the cache is a run-time error in native code, and gives NaN in plain JAX.

    Args:
        q: float32 `(T, H, D)`. Each head of the cache serves `H / Hkv` consecutive heads.
        keys: float16 or float32 `(L, Hkv, S, D)`.
        values: like `keys`.
        layer: int32 scalar.
        start: int32 scalar, the position of the first token.
        scale: What `q @ k.T` is multiplied by, in place of `1 / sqrt(D)`.
        window: How many positions a token sees, with its own.
        soft_cap: The scaled score `s` becomes `soft_cap * tanh(s / soft_cap)`.
        alibi_slopes: `(H,)`. Last, a score loses its head's slope times the distance from key to query.
        may_round: Lets many tokens multiply 16-bit integers, which is faster and about as exact as float16.

    Returns:
        float32 `(T, H, D)`.
    """
    if keys.dtype != values.dtype or keys.dtype not in (np.float16, np.float32):
        raise TypeError(
            f"keys and values must both be float16 or both float32, not {keys.dtype} and {values.dtype}."
        )
    if q.ndim != 3 or keys.ndim != 4 or keys.shape != values.shape:
        raise ValueError(
            "q must be (T, H, D), and keys and values (L, Hkv, S, D), "
            f"but they are {q.shape}, {keys.shape} and {values.shape}."
        )
    cache, places = one_page(keys, values, index("start", start), len(q))
    return paged_attention(
        q,
        cache,
        places,
        layer,
        scale=scale,
        window=window,
        soft_cap=soft_cap,
        alibi_slopes=alibi_slopes,
        may_round=may_round,
    )


def paged_attention(
    q: Array,
    cache: PagedCache,
    places: Places,
    layer: Array | int,
    *,
    scale: float | None = None,
    window: int | None = None,
    soft_cap: float | None = None,
    alibi_slopes: Array | None = None,
    most_streamed: int = 4,
    may_round: bool = False,
) -> jax.Array:
    """`cached_attention` for tokens of many sequences: each sees its own sequence, up to its position.

    Padding costs nothing, and gives zeros. Native code has one routine for up to `most_streamed` tokens of a
    sequence, and one for more. In either, a token's result does not depend on the others, bit for bit.
    """
    if q.dtype != np.float32:
        raise TypeError(f"q must be float32, not {q.dtype}.")
    check_pages(cache, places, len(q))
    _, _, cache_heads, _, depth = cache.shape
    if q.ndim != 3 or q.shape[2] != depth or q.shape[1] % cache_heads:
        raise ValueError(f"q must be (T, H, {depth}) with H a multiple of {cache_heads}, not {q.shape}.")
    check_scoring(q.shape[1], window, soft_cap, alibi_slopes)
    return _attend(
        q,
        np.zeros(0, np.float32) if alibi_slopes is None else jnp.asarray(alibi_slopes, jnp.float32),
        *cache,
        *places,
        index("layer", layer),
        kernel=cpu_kernel() if depth <= MAX_NATIVE_DEPTH else PLAIN_JAX,
        most_streamed=np.int64(most_streamed),
        may_round=may_round,
        scale=np.float32(1 / math.sqrt(depth) if scale is None else scale),
        soft_cap=np.float32(soft_cap or 0),
        window=np.int64(min(window or _NO_WINDOW, _NO_WINDOW)),
    )


def check_scoring(heads: int, window: int | None, soft_cap: float | None, alibi_slopes: Array | None) -> None:
    """Raise if an option of attention is out of its range."""
    if alibi_slopes is not None and np.shape(alibi_slopes) != (heads,):
        raise ValueError(f"alibi_slopes must be ({heads},), not {np.shape(alibi_slopes)}.")
    for name, option in ("window", window), ("soft_cap", soft_cap):
        if option is not None and not option > 0:
            raise ValueError(f"{name} must be above 0, or None, not {option}.")


@functools.partial(
    jax.jit,
    static_argnames=("kernel", "most_streamed", "may_round", "scale", "soft_cap", "window"),
    inline=True,
)
def _attend(
    *operands: jax.Array, kernel: str, most_streamed: int, may_round: bool, **scoring: Any
) -> jax.Array:
    plain = functools.partial(_attend_by_blocks, **scoring)
    options = {"most_streamed": most_streamed, "may_round": may_round, **scoring}
    return dispatch(operands, plain, _native.CACHED_ATTENTION, kernel, **options)


def _attend_by_blocks(*operands: jax.Array, scale: float, soft_cap: float, window: int) -> jax.Array:
    """Attention in plain JAX: a running softmax over the blocks of each sequence that its tokens see."""
    q, slopes, keys, values, scales, table, slots, positions, layer = operands
    cache = PagedCache(keys, values, scales)
    _, _, cache_heads, page_size, depth = cache.shape
    grouped = q.reshape(len(q), cache_heads, q.shape[1] // cache_heads, depth) * scale
    inside = are_inside(cache, Places(table, slots, positions), layer)
    size, window = min(_BLOCK, table.shape[1] * page_size), int(window)
    einsum = functools.partial(jnp.einsum, precision="highest")

    def add_block(slot: jax.Array, block: jax.Array, state: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        peak, total, weighted = state
        seen = block * size + jnp.arange(size, dtype=jnp.int32)
        pages, rows = table[slot, seen // page_size], seen % page_size
        k, v = (
            part.reshape(cache.shape)[pages, layer, :, rows].astype(jnp.float32) for part in (keys, values)
        )
        if scales.size:
            factors = scales[pages, layer, :, :, rows]
            k, v = k * factors[..., :1], v * factors[..., 1:]
        distance = positions[:, None] - seen
        visible = (slots == slot)[:, None] & (distance >= 0) & (distance < window)

        scores = einsum("thgd,shd->thgs", grouped, k)
        if soft_cap:
            scores = soft_cap * jnp.tanh(scores / soft_cap)
        if slopes.size:
            scores -= slopes.reshape(cache_heads, -1, 1) * distance[:, None, None]
        scores = jnp.where(visible[:, None, None], scores, -jnp.inf)
        new_peak = jnp.maximum(peak, scores.max(axis=3, keepdims=True))
        weights, decay = jnp.exp(scores - new_peak), jnp.exp(peak - new_peak)
        # A weight of zero would not hide a value that is infinite or NaN.
        is_bad = ~jnp.isfinite(v)
        sees_bad = einsum("ts,shd->thd", visible.astype(jnp.float32), is_bad.astype(jnp.float32)) > 0
        added = einsum("thgs,shd->thgd", weights, jnp.where(is_bad, 0, v))
        added = jnp.where(sees_bad[:, :, None], jnp.nan, added)
        return new_peak, total * decay + weights.sum(axis=3, keepdims=True), weighted * decay + added

    def add_sequence(slot: jax.Array, state: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        own = inside & (slots == slot)
        first = jnp.maximum(positions.min(where=own, initial=_NO_WINDOW) - (window - 1), 0)
        end = positions.max(where=own, initial=-1) // size + 1
        return lax.fori_loop(first // size, end, functools.partial(add_block, slot), state)

    # Inside `shard_map`, a loop's state must vary over the mesh as its operands do.
    zero = sum(jnp.zeros_like(operand, jnp.float32, ()) for operand in operands)
    zeros = jnp.zeros((*grouped.shape[:3], 1), jnp.float32) + zero
    empty = zeros + np.finfo(np.float32).min, zeros, jnp.broadcast_to(zeros, grouped.shape)
    _, total, weighted = lax.fori_loop(
        np.int32(0), slots.max(where=inside, initial=-1) + 1, add_sequence, empty
    )
    otherwise = jnp.where(slots < 0, np.float32(0), np.float32(np.nan))[:, None, None]
    return jnp.where(inside[:, None, None], (weighted / total).reshape(q.shape), otherwise)
