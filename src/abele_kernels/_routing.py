"""Products in which each row chooses one of several matrices, in plain JAX."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from abele_kernels._products import Array

_MOST_ROWS_AT_ONCE = 256


def check_experts(x: Array, experts: Array, count: int, rows: int) -> None:
    """Refuses `experts` that do not choose, for each row of `x`, among `count` equal parts of `rows` rows."""
    if experts.dtype != np.int32:
        raise TypeError(f"experts must be int32, not {experts.dtype}.")
    if experts.shape != x.shape[:1]:
        raise ValueError(f"experts must have the shape {x.shape[:1]}, not {experts.shape}.")
    if count < 1 or rows % count:
        raise ValueError(f"A matrix of {rows} rows cannot hold {count} experts.")


def by_expert(
    x: jax.Array, experts: jax.Array, count: int, multiply: Callable[[jax.Array, jax.Array], jax.Array]
) -> jax.Array:
    """Calls `multiply(rows, expert)` on batches of the rows that chose one expert. Other rows give zeros."""
    length = len(x)
    size = min(max(length // count, 1), _MOST_ROWS_AT_ONCE)
    chose = experts[None] == jnp.arange(count)[:, None]
    batches = -(-chose.sum(axis=1) // size)
    ends = jnp.cumsum(batches)
    # Where each row goes once every expert's rows are padded to whole batches.
    places = ((ends - batches)[:, None] * size + jnp.cumsum(chose, axis=1) - 1).sum(axis=0, where=chose)
    slots = (length // size + min(count, length) + 1) * size
    places = jnp.where(chose.any(axis=0), places, slots)
    sources = jnp.full(slots, length).at[places].set(jnp.arange(length), mode="drop").reshape(-1, size)

    def add_batch(index: jax.Array | int, y: jax.Array | None) -> jax.Array:
        expert = jnp.minimum((ends <= index).sum(), count - 1)
        part = multiply(x.at[sources[index]].get(mode="fill", fill_value=0), expert)
        y = jnp.zeros((length, part.shape[1]), part.dtype) if y is None else y
        return y.at[sources[index]].set(part, mode="drop")

    if not length:
        return multiply(x, jnp.int32(0))
    # The first batch is outside the loop, to give the result its type inside `shard_map`.
    return lax.fori_loop(1, ends[-1], add_batch, add_batch(0, None))


def routed_matmul(x: Array, matrix: Array, experts: Array, *, count: int, transposed: bool) -> jax.Array:
    """`x[i] @ W[experts[i]].T` or `x[i] @ W[experts[i]]`, where `W` is `matrix` cut into `count` by rows.

    Args:
        x: float32 `(M, in)` if `transposed`, else `(M, out)`.
        matrix: float32, float16 or bfloat16 `(count * out, in)`.
        experts: int32 `(M,)`. A row whose expert does not exist gives zeros.
        count: The number of experts.
        transposed: Whether to multiply by the transposes.
    """
    check_experts(x, experts, count, len(matrix))
    height = len(matrix) // count

    def multiply(rows: jax.Array, expert: jax.Array) -> jax.Array:
        chosen = lax.dynamic_slice_in_dim(matrix, expert * height, height).astype(jnp.float32)
        return jnp.matmul(rows, chosen.T if transposed else chosen, precision="highest")

    return by_expert(jnp.asarray(x), jnp.asarray(experts), count, multiply)
