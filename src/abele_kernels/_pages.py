"""A paged KV cache, and the places of a batch's tokens in it."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from abele_kernels._products import Array


class PagedCache(NamedTuple):
    """The keys and values of many sequences, in pages of `S` positions.

    Attributes:
        keys: float32, float16 or int8 `(pages, L, Hkv, S, D)`. A single page may lack the first axis, since
            XLA copies a cache that is reshaped between its updates.
        values: Of the same shape, and any of those types.
        scales: float32 `(pages, L, Hkv, 2, S)`: what each key and each value is multiplied by, which gives
            the narrow types the range of float32. The last axis may be empty if neither is int8.
    """

    keys: Array
    values: Array
    scales: Array

    @property
    def shape(self) -> tuple[int, ...]:
        """`(pages, L, Hkv, S, D)`."""
        return (1,) * (self.keys.ndim == 4) + self.keys.shape


class Places(NamedTuple):
    """Where the `T` tokens of a batch are. Tokens that follow one another in a sequence are fastest together.

    Attributes:
        table: int32 `(slots, N)`: the pages of each sequence, in order. Those past its tokens are not read.
        slots: int32 `(T,)`: each token's row of the table. A negative one marks padding.
        positions: int32 `(T,)`.
    """

    table: Array
    slots: Array
    positions: Array


def one_page(keys: Array, values: Array, start: Array, tokens: int) -> tuple[PagedCache, Places]:
    """A cache `(L, Hkv, S, D)` of one sequence, and the places of so many tokens from `start`."""
    cache = PagedCache(keys, values, np.zeros((1, *keys.shape[:2], 2, 0), np.float32))
    slots = np.zeros(tokens, np.int32)
    return cache, Places(np.zeros((1, 1), np.int32), slots, start + np.arange(tokens, dtype=np.int32))


def index(name: str, value: Array | int) -> Array:
    """`value` as an int32 scalar."""
    scalar = np.array(value, np.int32) if isinstance(value, int) else value
    if scalar.dtype != np.int32:
        raise TypeError(f"{name} must be int32, not {scalar.dtype}.")
    if scalar.shape != ():
        raise ValueError(f"{name} must be a scalar, but its shape is {scalar.shape}.")
    return scalar


def check_pages(cache: PagedCache, places: Places, tokens: int) -> None:
    """Raise `TypeError` or `ValueError` unless these are as their classes describe."""
    keys, values, scales = cache
    if {keys.dtype.name, values.dtype.name} - {"float32", "float16", "int8"} or scales.dtype != np.float32:
        types = ", ".join(part.dtype.name for part in cache)
        raise TypeError(f"keys and values must be float32, float16 or int8, and scales float32, not {types}.")
    if any(part.dtype != np.int32 for part in places):
        raise TypeError("The table, the slots and the positions must be int32.")
    if not (
        len(cache.shape) == 5
        and keys.size
        and keys.shape == values.shape
        and scales.shape[:-1] == (*cache.shape[:3], 2)
        and scales.shape[4] in (cache.shape[3], cache.shape[3] * (np.int8 in (keys.dtype, values.dtype)))
        and places.table.ndim == 2
        and places.table.size
        and places.slots.shape == places.positions.shape == (tokens,)
    ):
        shapes = ", ".join(str(part.shape) for part in (*cache, *places))
        raise ValueError(
            f"The shapes of the cache and of the places of {tokens} tokens do not fit: {shapes}."
        )


def are_inside(cache: PagedCache, places: Places, layer: Array) -> jax.Array:
    """Whether each token has a place in the cache. Padding has none."""
    _, layers, _, page_size, _ = cache.shape
    rows, columns = places.table.shape
    bounds = (layer, layers), (places.slots, rows), (places.positions, columns * page_size)
    return jnp.stack(jnp.broadcast_arrays(*((x >= 0) & (x < end) for x, end in bounds))).all(axis=0)
