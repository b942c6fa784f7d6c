"""Products in which each row chooses one of several matrices."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from abele_kernels import _native
from abele_kernels._products import Array, PlainProducts, check_rows, matmul_in_blocks
from abele_kernels._selection import cpu_kernel, dispatch
from abele_kernels.backends import plain_products

_MOST_ROWS_AT_ONCE = 256


def check_routing(
    function: str, x: Array, shape: tuple[int, ...], experts: Array | None, count: int, transposed: bool
) -> None:
    """Refuses rows and `experts` that do not suit `count` matrices that together have this `shape`."""
    if count < 1 or shape[0] % count:
        raise ValueError(f"A matrix of {shape[0]} rows cannot hold {count} experts.")
    one = (shape[0] // count, shape[1])
    check_rows(function, x, one[::-1] if transposed else one, f"W {shape}, transposed={transposed}")
    if experts is None:
        if count > 1:
            raise ValueError(f"A matrix of {count} experts needs `experts`.")
    elif experts.dtype != np.int32:
        raise TypeError(f"experts must be int32, not {experts.dtype}.")
    elif experts.shape != x.shape[:1]:
        raise ValueError(f"experts must have the shape {x.shape[:1]}, not {experts.shape}.")


def by_expert(
    x: jax.Array,
    experts: jax.Array,
    count: int,
    multiply: Callable[[jax.Array, jax.Array], jax.Array],
    at_once: int,
) -> jax.Array:
    """In plain JAX: `multiply(rows, expert)` on batches of one expert's rows, `at_once` batches a turn.

    Other rows give zeros.
    """
    length = len(x)
    if not length:
        return multiply(x, jnp.int32(0))
    size = min(max(length // count, 1), _MOST_ROWS_AT_ONCE)
    chose = experts[None] == jnp.arange(count)[:, None]
    batches = -(-chose.sum(axis=1) // size)
    ends = jnp.cumsum(batches)
    # Where each row goes once every expert's rows are padded to whole batches.
    places = ((ends - batches)[:, None] * size + jnp.cumsum(chose, axis=1) - 1).sum(axis=0, where=chose)
    most_batches = min(length // size + count, length)
    turns = -(-most_batches // at_once)
    at_once = -(-most_batches // turns)
    slots = turns * at_once * size
    places = jnp.where(chose.any(axis=0), places, slots)
    sources = jnp.full(slots, length).at[places].set(jnp.arange(length), mode="drop").reshape(turns, -1)

    def multiply_batch(rows: jax.Array, index: jax.Array | int) -> jax.Array:
        return multiply(rows, jnp.minimum((ends <= index).sum(), count - 1))

    def add_turn(turn: jax.Array | int, y: jax.Array | None) -> jax.Array:
        rows = x.at[sources[turn]].get(mode="fill", fill_value=0)
        if at_once == 1:
            part = multiply_batch(rows, turn)
        else:
            indices = turn * at_once + jnp.arange(at_once)
            part = lax.collapse(
                jax.vmap(multiply_batch)(rows.reshape(at_once, size, x.shape[1]), indices), 0, 2
            )
        y = jnp.zeros((length, part.shape[1]), part.dtype) if y is None else y
        return y.at[sources[turn]].set(part, mode="drop")

    # The first turn is outside the loop, to give the result its type inside `shard_map`.
    first = add_turn(0, None)
    return first if turns == 1 else lax.fori_loop(1, -(-ends[-1] // at_once), add_turn, first)


def routed_matmul(
    x: Array, matrix: Array, experts: Array | None, *, count: int, transposed: bool
) -> jax.Array:
    """`x[i] @ W[experts[i]].T` or `x[i] @ W[experts[i]]`, where `W` is `matrix` cut into `count` by rows.

    Args:
        x: float32 `(M, in)` if `transposed`, else `(M, out)`.
        matrix: `(count * out, in)`: float32, float16, or the bits of bfloat16 as uint16.
        experts: int32 `(M,)`, or None if there is one. A row whose expert does not exist gives zeros.
        count: The number of experts.
        transposed: Whether to multiply by the transposes.
    """
    if matrix.dtype not in (np.float32, np.float16, np.uint16):
        raise TypeError(f"The matrix must be float32, float16 or uint16, not {matrix.dtype}.")
    if matrix.ndim != 2:
        raise ValueError(f"The matrix must have 2 axes, but its shape is {matrix.shape}.")
    check_routing("routed_matmul", x, matrix.shape, experts, count, transposed)
    operands = (x, matrix) if experts is None else (x, matrix, experts)
    return _matmul(
        *operands, count=count, transposed=bool(transposed), kernel=cpu_kernel(), style=plain_products()
    )


@functools.partial(jax.jit, static_argnames=("count", "transposed", "kernel", "style"), inline=True)
def _matmul(
    *operands: jax.Array, count: int, transposed: bool, kernel: str, style: PlainProducts
) -> jax.Array:
    def plain(x: jax.Array, matrix: jax.Array, experts: jax.Array | None = None) -> jax.Array:
        def multiply(rows: jax.Array, expert: jax.Array | int) -> jax.Array:
            own = lax.dynamic_slice_in_dim(matrix, expert * (len(matrix) // count), len(matrix) // count)
            own = own.view(jnp.bfloat16) if own.dtype == np.uint16 else own
            if own.dtype == np.float32 or (own.dtype == jnp.bfloat16 and style.prefers_bfloat16):
                return style.multiply(rows, own.T if transposed else own)
            return matmul_in_blocks(jnp.asarray, rows, own, transposed=transposed, style=style)

        if experts is None:
            return multiply(x, 0)
        return by_expert(x, experts, count, multiply, style.experts_at_once(matrix.size // count))

    return dispatch(
        operands, plain, _native.ROUTED_MATMUL, kernel, count=np.int64(count), transposed=transposed
    )
