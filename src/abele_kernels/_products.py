"""What the products with quantised weights share."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

Array = jax.Array | np.ndarray

# How many weights plain JAX decompresses at a time: 4 MB of float32.
_BLOCK_WEIGHTS = 2**20


def check_rows(function: str, x: Array, right_hand_shape: tuple[int, int], weights: str) -> None:
    """Refuses an `x` that cannot multiply a matrix of this shape, which `weights` describes."""
    if x.dtype != np.float32:
        raise TypeError(f"x must be float32, not {x.dtype}.")
    if x.ndim != 2:
        raise ValueError(f"x must have 2 axes, but its shape is {x.shape}.")
    if x.shape[1] != right_hand_shape[0]:
        raise ValueError(
            f"{function} cannot contract {x.shape} with {right_hand_shape}: "
            f"{x.shape[1]} != {right_hand_shape[0]} ({weights})."
        )


def matmul_in_blocks(
    decompress: Callable[..., jax.Array], x: jax.Array, *weights: jax.Array, transposed: bool
) -> jax.Array:
    """The product in plain JAX, decompressing some rows of the stored matrix at a time.

    An entry on the first axis of `weights` may hold several rows.
    """
    rows, columns = jax.eval_shape(decompress, *weights).shape
    together = max(1, rows // max(1, len(weights[0])))
    block_rows = together * max(1, _BLOCK_WEIGHTS // max(1, together * columns))

    def multiply_block(start: int | jax.Array, count: int) -> jax.Array:
        block = decompress(
            *(lax.dynamic_slice_in_dim(w, start // together, count // together) for w in weights)
        )
        if transposed:
            return jnp.matmul(x, block.T, precision="highest")
        return jnp.matmul(lax.dynamic_slice_in_dim(x, start, count, axis=1), block, precision="highest")

    if rows <= block_rows:
        return multiply_block(0, rows)

    # The first block takes the odd rows, so that the loop's are all the same size.
    later_blocks = (rows - 1) // block_rows
    first_rows = rows - later_blocks * block_rows

    def add_block(index: jax.Array, y: jax.Array) -> jax.Array:
        start = first_rows + index * block_rows
        part = multiply_block(start, block_rows)
        return lax.dynamic_update_slice_in_dim(y, part, start, axis=1) if transposed else y + part

    y = multiply_block(0, first_rows)
    if transposed:
        y = jnp.pad(y, ((0, 0), (0, rows - first_rows)))
    return lax.fori_loop(0, later_blocks, add_block, y)
