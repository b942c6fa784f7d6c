"""Products with packed matrices, and reading their rows."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from abele_kernels import _native
from abele_kernels._packing import (
    OFFSET_KINDS,
    SCALE_TYPES,
    TILE_ROWS,
    Grid,
    check_packable,
    packed_shape,
    unpack_tiles,
)
from abele_kernels._products import Array, PlainProducts, matmul_in_blocks
from abele_kernels._routing import by_expert, check_routing
from abele_kernels._selection import cpu_kernel, dispatch
from abele_kernels.backends import plain_products

Shape = tuple[int, int]


def packed_decompress(data: Array, grid: Grid, shape: Shape) -> jax.Array:
    """The float32 matrix of this `shape` that the uint8 tiles `data` hold."""
    _check_weights(data, grid, shape)
    return _decompress(jnp.asarray(data), grid, shape[1])[: shape[0]]


def packed_rows(data: Array, grid: Grid, shape: Shape, indices: Array) -> jax.Array:
    """`packed_decompress(data, grid, shape)[indices]`, for indices that are in range."""
    _check_weights(data, grid, shape)
    rows = _rows(jnp.ravel(indices).astype(jnp.int32), data, grid=grid, shape=shape, kernel=cpu_kernel())
    return rows.reshape(*indices.shape, shape[1])


def packed_matmul(
    x: Array,
    data: Array,
    grid: Grid,
    shape: Shape,
    *,
    transposed: bool,
    int8_activations: bool = False,
    experts: Array | None = None,
    count: int = 1,
) -> jax.Array:
    """`x @ W.T` or `x @ W` for `W = packed_decompress(data, grid, shape)`, without building `W`.

    Args:
        x: float32 `(M, columns)` if `transposed`, else `(M, rows / count)`.
        data: uint8 tiles, from `pack_tiles`.
        grid: What the codes mean.
        shape: The `(rows, columns)` of `W`.
        transposed: Whether to multiply by the transpose of `W`.
        int8_activations: Lets native code round `x` to int8, which changes the result by about 1%.
        experts: int32 `(M,)`. With it `W` is `count` matrices, one above the other, and each row of `x`
            meets the one that it names, or gives zeros if there is none.
        count: The number of experts.
    """
    _check_weights(data, grid, shape)
    check_routing("packed_matmul", x, shape, experts, count, transposed)
    return _matmul(
        *((x, data) if experts is None else (x, data, experts)),
        grid=grid,
        shape=shape,
        count=count,
        transposed=bool(transposed),
        int8_activations=bool(int8_activations),
        kernel=cpu_kernel(),
        style=plain_products(),
    )


def _check_weights(data: Array, grid: Grid, shape: Shape) -> None:
    check_packable(grid)
    if data.dtype != np.uint8:
        raise TypeError(f"A packed matrix must be uint8, not {data.dtype}.")
    if data.shape != packed_shape(grid, *shape):
        raise ValueError(
            f"A {shape} matrix packs into {packed_shape(grid, *shape)}, not {data.shape}: {grid}."
        )


def _numbers(grid: Grid, shape: Shape) -> np.ndarray:
    """What csrc/matmul/packed/format.h reads."""
    kinds = OFFSET_KINDS.index(grid.offsets), SCALE_TYPES.index(grid.scale_type)
    fields = grid.bits, grid.group_size, *kinds, grid.scale_bits, grid.block_size
    return np.array([*shape, *fields, *(grid.table or ())], np.int64)


def _decompress(tiles: jax.Array, grid: Grid, columns: int) -> jax.Array:
    return grid.values(unpack_tiles(grid, tiles, columns))


@functools.partial(jax.jit, static_argnames=("grid", "shape", "kernel"), inline=True)
def _rows(indices: jax.Array, data: jax.Array, *, grid: Grid, shape: Shape, kernel: str) -> jax.Array:
    def plain(indices: jax.Array, data: jax.Array) -> jax.Array:
        codes = unpack_tiles(grid, data[indices // TILE_ROWS], shape[1])
        return grid.values(codes.select_rows(jnp.arange(len(indices)) * TILE_ROWS + indices % TILE_ROWS))

    return dispatch((indices, data), plain, _native.PACKED_ROWS, kernel, format=_numbers(grid, shape))


@functools.partial(
    jax.jit,
    static_argnames=("grid", "shape", "count", "transposed", "int8_activations", "kernel", "style"),
    inline=True,
)
def _matmul(
    *operands: jax.Array,
    grid: Grid,
    shape: Shape,
    count: int,
    transposed: bool,
    int8_activations: bool,
    kernel: str,
    style: PlainProducts,
) -> jax.Array:
    height, decompress = shape[0] // count, functools.partial(_decompress, grid=grid, columns=shape[1])

    def multiply(x: jax.Array, tiles: jax.Array, first_row: jax.Array | int) -> jax.Array:
        if not transposed:
            padded = jnp.zeros((len(x), len(tiles) * TILE_ROWS), x.dtype)
            x = lax.dynamic_update_slice_in_dim(padded, x, first_row, axis=1)
        y = matmul_in_blocks(
            decompress, x, tiles, transposed=transposed, style=style, may_round=int8_activations
        )
        return lax.dynamic_slice_in_dim(y, first_row, height, axis=1) if transposed else y

    def plain(x: jax.Array, data: jax.Array, experts: jax.Array | None = None) -> jax.Array:
        def multiply_expert(rows: jax.Array, expert: jax.Array) -> jax.Array:
            tiles = min(height // TILE_ROWS + (2 if height % TILE_ROWS else 0), len(data))
            first = jnp.minimum(expert * height // TILE_ROWS, len(data) - tiles)
            own = lax.dynamic_slice_in_dim(data, first, tiles)
            return multiply(rows, own, expert * height - first * TILE_ROWS)

        if experts is None:
            return multiply(x, data, 0)
        return by_expert(x, experts, count, multiply_expert, style.experts_at_once(height * shape[1]))

    return dispatch(
        operands,
        plain,
        _native.PACKED_MATMUL,
        kernel,
        format=_numbers(grid, shape),
        count=np.int64(count),
        transposed=transposed,
        int8_activations=int8_activations,
    )
