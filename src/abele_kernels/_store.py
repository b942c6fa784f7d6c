"""Writing a layer's keys and values to a cache."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from abele_kernels import _native
from abele_kernels._products import Array
from abele_kernels._selection import PLAIN_JAX, cpu_kernel


def store_in_cache(
    heads: Array, cos: Array, sin: Array, keys: Array, values: Array, layer: Array, start: Array
) -> tuple[jax.Array, ...]:
    """Turn queries and keys by their positions, and write keys and values to one layer of a cache.

    As separate ops these three have no order, and XLA spends longer passing them between threads than
    running them. A place outside the cache is a run-time error in native code, and is clamped in plain JAX.

    Args:
        heads: float32 `(T, H + 2 * Hkv, D)`: the queries, the keys and the values of each token.
        cos: float32 `(T, P)`, where `2 * P <= D`. Values `i` and `P + i` of a head turn by angle `i`.
        sin: like `cos`.
        keys: float16 or float32 `(L, Hkv, S, D)`.
        values: like `keys`.
        layer: int32 scalar.
        start: int32 scalar, the position of the first token.

    Returns:
        The turned queries `(T, H, D)`, and the new `keys` and `values`.
    """
    if not (
        (heads.ndim, cos.ndim, keys.ndim) == (3, 2, 4)
        and (cos.shape, keys.shape) == (sin.shape, values.shape)
        and len(heads) == len(cos)
        and 2 * keys.shape[1] <= heads.shape[1]
        and 2 * cos.shape[1] <= heads.shape[2] == keys.shape[3]
    ):
        shapes = ", ".join(str(x.shape) for x in (heads, cos, sin, keys, values))
        raise ValueError(f"The shapes of heads, cos, sin, keys and values do not fit together: {shapes}.")
    return _store(heads, cos, sin, keys, values, layer, start, is_native=cpu_kernel() != PLAIN_JAX)


@functools.partial(jax.jit, static_argnames="is_native", inline=True)
def _store(*operands: jax.Array, is_native: bool) -> tuple[jax.Array, ...]:
    if not is_native:
        return _store_by_slices(*operands)
    # An aliased cache must have every batch axis of the result.
    native = jax.ffi.ffi_call(
        _native.STORE_IN_CACHE,
        jax.eval_shape(_store_by_slices, *operands),
        vmap_method="broadcast_all",
        input_output_aliases={3: 1, 4: 2},
    )
    return lax.platform_dependent(*operands, cpu=lambda *xs: tuple(native(*xs)), default=_store_by_slices)


def _store_by_slices(*operands: jax.Array) -> tuple[jax.Array, ...]:
    heads, cos, sin, keys, values, layer, start = operands
    cache_heads, pairs, zero = keys.shape[1], cos.shape[1], np.int32(0)
    first, second, rest = jnp.split(heads[:, :-cache_heads], [pairs, 2 * pairs], axis=2)
    cos, sin = cos[:, None], sin[:, None]
    turned = jnp.concatenate([first * cos - second * sin, second * cos + first * sin, rest], axis=2)

    def stored(cache: jax.Array, source: jax.Array) -> jax.Array:
        entry = source[:, -cache_heads:].swapaxes(0, 1)[None].astype(cache.dtype)
        return lax.dynamic_update_slice(cache, entry, (layer, zero, start, zero))

    return turned[:, :-cache_heads], stored(keys, turned), stored(values, heads)
