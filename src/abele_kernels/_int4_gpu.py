"""The 4-bit product for NVIDIA GPUs: a Pallas kernel that decompresses a tile at a time, in registers."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton

from abele_kernels._int4_tiles import STORED_ROWS, Tiling, x_rows_for

_MAX_STORED_COLUMNS = 128

# A few for each multiprocessor of a large GPU. A product with fewer tiles also splits its sum.
_WANTED_PROGRAMS = 1024
_MIN_STEPS_PER_PROGRAM = 4


def matmul(
    x: jax.Array,
    codes: jax.Array,
    scale: jax.Array,
    bias: jax.Array,
    *,
    transposed: bool,
    interpret: bool = False,
) -> jax.Array:
    """`int4_matmul` for operands that are not empty, whose groups are whole tiles."""
    stored_rows, groups, words = codes.shape
    rows, depth = x.shape
    group_size = 4 * words
    width = stored_rows if transposed else groups * group_size
    x_rows = x_rows_for(rows)
    tiling = Tiling(x_rows, min(group_size & -group_size, _MAX_STORED_COLUMNS), transposed)

    tiles = pl.cdiv(width, tiling.width), pl.cdiv(rows, x_rows)
    all_steps = pl.cdiv(depth, tiling.depth)
    steps = max(pl.cdiv(all_steps, pl.cdiv(_WANTED_PROGRAMS, tiles[0] * tiles[1])), _MIN_STEPS_PER_PROGRAM)
    parts = pl.cdiv(all_steps, steps)
    # Three TF32 products are about as exact as one in float32, and use the tensor cores. A CPU has none.
    precision = lax.Precision.HIGHEST if interpret else lax.DotAlgorithmPreset.TF32_TF32_F32_X3
    operands = x, codes.reshape(stored_rows, groups * words), scale, bias
    # This type includes the mesh axes that the result varies over inside `shard_map`.
    result = jax.eval_shape(lambda *all: sum(part[0, 0].astype(jnp.float32) for part in all), *operands)
    sums = pl.pallas_call(
        functools.partial(_kernel, tiling=tiling, steps=steps, precision=precision),
        out_shape=result.update(shape=(parts, rows, width), sharding=None),
        grid=(*tiles, parts),
        compiler_params=triton.CompilerParams(),
        interpret=interpret,
        name="int4_matmul",
    )(*operands)
    return sums.sum(axis=0)


def _kernel(
    x: Any, codes: Any, scale: Any, bias: Any, sums: Any, *, tiling: Tiling, steps: int, precision: Any
) -> None:
    """Writes one tile of one part of the sum."""
    column, row, part = pl.program_id(0) * tiling.width, pl.program_id(1) * tiling.x_rows, pl.program_id(2)

    def add_step(step: jax.Array, total: jax.Array) -> jax.Array:
        k = step * tiling.depth
        left = _load(x, (row, k), (tiling.x_rows, tiling.depth))
        corner = (column, k) if tiling.transposed else (k, column)
        weights = _decompress(codes, scale, bias, *corner, tiling.stored_columns)
        if tiling.x_rows == 1:
            # Summed across threads only once, after the loop.
            return total + weights * (left if tiling.transposed else left.reshape(-1, 1))
        contracted = ((1,), (1 if tiling.transposed else 0,)), ((), ())
        return total + lax.dot_general(left, weights, contracted, precision=precision)

    shape = tiling.x_rows, tiling.width
    zeros = jnp.zeros((STORED_ROWS, tiling.stored_columns) if tiling.x_rows == 1 else shape, jnp.float32)
    end = jnp.minimum((part + 1) * steps, pl.cdiv(x.shape[1], tiling.depth))
    total = lax.fori_loop(part * steps, end, add_step, zeros)
    if tiling.x_rows == 1:
        total = total.sum(axis=1 if tiling.transposed else 0)[None]
    window, inside = _window(sums.shape[1:], (row, column), shape)
    triton.store(sums.at[part, *window], total, mask=inside)


def _decompress(
    codes: Any, scale: Any, bias: Any, row: jax.Array, column: jax.Array, columns: int
) -> jax.Array:
    """A tile of the stored matrix in float32, with zeros past its last row."""
    word = lax.div(column, jnp.int32(4))
    words = _load(codes, (row, word), (STORED_ROWS, columns // 4)).astype(jnp.int32)
    shifts = 12 - 4 * jnp.arange(4, dtype=jnp.int32)
    nibbles = ((words[:, :, None] >> shifts[None, None]) & 15).reshape(STORED_ROWS, columns)
    group = lax.div(word, jnp.int32(codes.shape[1] // scale.shape[1]))
    factor, offset = (
        _load(part, (row, group), (STORED_ROWS, 1)).astype(jnp.float32) for part in (scale, bias)
    )
    return nibbles.astype(jnp.float32) * factor + offset


def _load(matrix: Any, corner: tuple[jax.Array, jax.Array], shape: tuple[int, int]) -> jax.Array:
    window, inside = _window(matrix.shape, corner, shape)
    return triton.load(matrix.at[window], mask=inside, other=jnp.zeros(shape, matrix.dtype))


def _window(
    limits: tuple[int, ...], corner: tuple[jax.Array, jax.Array], shape: tuple[int, int]
) -> tuple[tuple[Any, ...], jax.Array]:
    """The index of a tile of a matrix, and which of its entries exist."""
    inside = jnp.ones(shape, bool)
    for axis in (0, 1):
        # No mask where none is needed, so that loads can be wide.
        if limits[axis] % shape[axis] != 0:
            inside &= corner[axis] + lax.broadcasted_iota(jnp.int32, shape, axis) < limits[axis]
    return tuple(map(pl.ds, corner, shape)), inside
