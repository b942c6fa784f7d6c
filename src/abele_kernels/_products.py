"""What the products with quantised weights share."""

from collections.abc import Callable
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

Array = jax.Array | np.ndarray


@dataclass(frozen=True)
class PlainProducts:
    """How plain JAX multiplies by stored weights on one kind of device.

    Attributes:
        block_weights: How many are decompressed at a time. The default is 4 MB of float32.
        batches_experts: As many experts as fill a block are multiplied at once.
        prefers_bfloat16: Products of bfloat16 are much faster than those of float32, as on tensor cores.
    """

    block_weights: int = 2**20
    batches_experts: bool = False
    prefers_bfloat16: bool = False

    def experts_at_once(self, weights: int) -> int:
        """How many experts of this size go in one product."""
        return max(1, self.block_weights // max(1, weights)) if self.batches_experts else 1

    def multiply(self, x: jax.Array, right: jax.Array, may_round: bool = False) -> jax.Array:
        """Float32 `x @ right`, to the accuracy of float32 unless it `may_round` its operands."""
        if self.prefers_bfloat16 and may_round:
            return _narrow_product(x, right)
        if self.prefers_bfloat16 and right.dtype == jnp.bfloat16:
            return _narrow_product(_bfloat16_terms(x), right).sum(axis=0)
        return jnp.matmul(x, right.astype(jnp.float32), precision="highest")


def _narrow_product(x: jax.Array, right: jax.Array) -> jax.Array:
    return jnp.matmul(x.astype(jnp.bfloat16), right.astype(jnp.bfloat16), preferred_element_type=jnp.float32)


def _bfloat16_terms(x: jax.Array) -> jax.Array:
    """Three arrays of values that bfloat16 holds, whose sum is `x`."""
    terms = []
    for _ in range(3):
        # XLA may drop a cast there and back, but never this.
        terms.append(lax.reduce_precision(x, exponent_bits=8, mantissa_bits=7))
        x = jnp.where(jnp.isfinite(terms[-1]), x - terms[-1], 0)
    return jnp.stack(terms)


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
    decompress: Callable[..., jax.Array],
    x: jax.Array,
    *weights: jax.Array,
    transposed: bool,
    style: PlainProducts,
    may_round: bool = False,
) -> jax.Array:
    """The product in plain JAX, decompressing some rows of the stored matrix at a time.

    An entry on the first axis of `weights` may hold several rows.
    """
    rows, columns = jax.eval_shape(decompress, *weights).shape
    together = max(1, rows // max(1, len(weights[0])))
    block_rows = together * max(1, style.block_weights // max(1, together * columns))

    def multiply_block(start: int | jax.Array, count: int) -> jax.Array:
        block = decompress(
            *(lax.dynamic_slice_in_dim(w, start // together, count // together) for w in weights)
        )
        if transposed:
            return style.multiply(x, block.T, may_round)
        return style.multiply(lax.dynamic_slice_in_dim(x, start, count, axis=1), block, may_round)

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
