"""Writing a layer's keys and values to a cache."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from abele_kernels import _native
from abele_kernels._pages import PagedCache, Places, are_inside, check_pages, index, one_page
from abele_kernels._products import Array
from abele_kernels._selection import PLAIN_JAX, cpu_kernel


def store_in_cache(
    heads: Array, cos: Array, sin: Array, keys: Array, values: Array, layer: Array | int, start: Array | int
) -> tuple[jax.Array, ...]:
    """Apply RoPE to queries and keys, and write keys and values to one layer of a cache.

    As separate ops these three have no order, and XLA spends longer passing them between threads than
    running them. A place outside the cache is a run-time error in native code, and is skipped in plain JAX.

    Args:
        heads: float32 `(T, H + 2 * Hkv, D)`: the queries, the keys and the values of each token.
        cos: float32 `(T, P)`, where `2 * P <= D`. Values `i` and `P + i` of a head turn by angle `i`.
        sin: like `cos`.
        keys: float16 or float32 `(L, Hkv, S, D)`.
        values: like `keys`.
        layer: int32 scalar.
        start: int32 scalar, the position of the first token.

    Returns:
        The rotated queries `(T, H, D)`, and the new `keys` and `values`.
    """
    if keys.ndim != 4:
        raise ValueError(f"keys must be (L, Hkv, S, D), not {keys.shape}.")
    cache, places = one_page(keys, values, index("start", start), len(heads))
    queries, cache = store_in_pages(heads, cos, sin, cache, places, layer)
    return queries, jnp.asarray(cache.keys), jnp.asarray(cache.values)


def store_in_pages(
    heads: Array,
    cos: Array,
    sin: Array,
    cache: PagedCache,
    places: Places,
    layer: Array | int,
    *,
    interleaved: bool = False,
) -> tuple[jax.Array, PagedCache]:
    """`store_in_cache` for tokens of many sequences. Padding is not stored, and its queries are zeros.

    With `interleaved`, angle `i` turns values `2 * i` and `2 * i + 1` of a head.
    """
    check_pages(cache, places, len(heads))
    if not (
        (heads.ndim, cos.ndim) == (3, 2)
        and cos.shape == sin.shape
        and len(heads) == len(cos)
        and 2 * cache.shape[2] <= heads.shape[1]
        and 2 * cos.shape[1] <= heads.shape[2] == cache.shape[4]
    ):
        shapes = ", ".join(str(x.shape) for x in (heads, cos, sin, cache.keys))
        raise ValueError(f"The shapes of heads, cos, sin and keys do not fit together: {shapes}.")
    operands = heads, cos, sin, *cache, *places, index("layer", layer)
    queries, *stored = _store(*operands, interleaved=interleaved, is_native=cpu_kernel() != PLAIN_JAX)
    return queries, PagedCache(*stored)


@functools.partial(jax.jit, static_argnames=("interleaved", "is_native"), inline=True)
def _store(*operands: jax.Array, interleaved: bool, is_native: bool) -> tuple[jax.Array, ...]:
    plain = functools.partial(_store_by_scatter, interleaved=interleaved)
    if not is_native:
        return plain(*operands)
    # An aliased cache must have every batch axis of the result.
    native = jax.ffi.ffi_call(
        _native.STORE_IN_CACHE,
        jax.eval_shape(plain, *operands),
        vmap_method="broadcast_all",
        input_output_aliases={3: 1, 4: 2, 5: 3},
    )
    return lax.platform_dependent(
        *operands, cpu=lambda *xs: tuple(native(*xs, interleaved=interleaved)), default=plain
    )


def _store_by_scatter(*operands: jax.Array, interleaved: bool) -> tuple[jax.Array, ...]:
    heads, cos, sin, keys, values, scales, table, slots, positions, layer = operands
    cache = PagedCache(keys, values, scales)
    page_count, _, cache_heads, page_size, _ = cache.shape
    rotated = _rotated(heads[:, :-cache_heads], cos[:, None], sin[:, None], interleaved)
    inside = are_inside(cache, Places(table, slots, positions), layer)
    # A scatter drops what lies past the end.
    pages = jnp.where(inside, table[slots, positions // page_size], page_count)
    rows, stored = positions % page_size, []
    for part, (old, source) in enumerate([(keys, rotated), (values, heads)]):
        entries = source[:, -cache_heads:]
        if scales.size:
            scale = _scale_for(old.dtype, jnp.abs(entries).max(axis=2))
            scales = scales.at[pages, layer, :, part, rows].set(scale, mode="drop")
            entries /= scale[..., None]
        entries = jnp.round(entries) if old.dtype == np.int8 else entries
        new = old.reshape(cache.shape).at[pages, layer, :, rows].set(entries.astype(old.dtype), mode="drop")
        stored.append(new.reshape(old.shape))
    return jnp.where(slots[:, None, None] < 0, 0, rotated[:, :-cache_heads]), *stored, scales


def _rotated(heads: jax.Array, cos: jax.Array, sin: jax.Array, interleaved: bool) -> jax.Array:
    pairs = cos.shape[2]
    turning, rest = jnp.split(heads, [2 * pairs], axis=2)
    first, second = (turning[..., ::2], turning[..., 1::2]) if interleaved else jnp.split(turning, [pairs], 2)
    turned = jnp.stack([first * cos - second * sin, second * cos + first * sin], axis=3 if interleaved else 2)
    return jnp.concatenate([turned.reshape(turning.shape), rest], axis=2)


def _scale_for(dtype: np.dtype, largest: jax.Array) -> jax.Array:
    """What a row is divided by to fill the range of its type. A power of two costs float16 no precision."""
    largest, ones = jnp.maximum(largest, 2.0**-100), jnp.ones_like(largest)
    if dtype == np.int8:
        return largest / 127
    return jnp.ldexp(ones, jnp.frexp(largest)[1] - 15) if dtype == np.float16 else ones
