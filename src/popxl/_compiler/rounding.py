"""Stochastic rounding to float16 or bfloat16."""

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from popxl._compiler.random_bits import uniform
from popxl._ir.slots import Roundings, RunNumber, Slot


def round_stochastically(
    x: jax.Array, run: jax.Array, draw: jax.Array, dtype: DTypeLike = jnp.float16
) -> jax.Array:
    """One of the two neighbours in `dtype` of each float32 element, chosen so that the mean is exact.

    The random bits depend only on the run, the draw within it and the position, and never on the
    replica, so copies of a variable that get the same update stay equal.
    """
    nearest = x.astype(dtype)
    error = x - nearest.astype(jnp.float32)
    # Within one sign, neighbouring floats have neighbouring bit patterns.
    step = jnp.where(jnp.abs(x) > jnp.abs(nearest.astype(jnp.float32)), 1, -1).astype(jnp.int16)
    other = (nearest.view(jnp.int16) + step).view(dtype)
    chance = error / (other.astype(jnp.float32) - nearest.astype(jnp.float32))
    return jnp.where(uniform(run, draw.astype(jnp.uint32), x.shape) < chance, other, nearest)


def round_update(x: jax.Array, dtype: DTypeLike, state: dict[Slot, jax.Array]) -> jax.Array:
    """`round_stochastically` with the next draw of this run, which is counted in `state`."""
    draw = state[Roundings()]
    # Counted even on a branch that is not taken: every replica must stay on the same draw.
    state[Roundings()] = draw + 1
    return round_stochastically(x, state[RunNumber()], draw, dtype)
