"""Random numbers as a pure function of two key words and the position.

A short hash fuses into the loop that uses it. `jax.random` does not on the CPU, and its bits depend
on settings of the user's process.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

# Added before mixing, because `mix(0)` is 0.
_GOLDEN_RATIO = np.uint32(0x9E3779B9)


def mix(word: jax.Array) -> jax.Array:
    """A permutation of uint32 in which each input bit affects every output bit: MurmurHash3's finaliser."""
    word = word + _GOLDEN_RATIO
    word = (word ^ (word >> 16)) * np.uint32(0x85EBCA6B)
    word = (word ^ (word >> 13)) * np.uint32(0xC2B2AE35)
    return word ^ (word >> 16)


def uniform(first: jax.Array, second: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    """Float32 values strictly between 0 and 1, symmetric about a half, from two uint32 scalars."""
    # Feistel rounds: every pair of words stays distinct, and each comes to depend on both.
    for _ in range(3):
        first, second = second, first ^ mix(second)
    position = lax.iota(jnp.uint32, math.prod(shape)).reshape(shape)
    bits = mix(mix(position + first) ^ second)
    return ((bits >> 8) | 1).astype(jnp.int32).astype(jnp.float32) * 2.0**-24
