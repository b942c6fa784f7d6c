"""Values that lowering keeps in symbolic form for as long as it can."""

from __future__ import annotations

import abc
from typing import TypeAlias

import jax
import numpy as np


class Deferred(abc.ABC):
    """An array that is cheaper to use than to compute, such as a decompressed weight.

    A subclass is a JAX pytree, so it passes through calls unchanged. An op that `accepts_deferred`
    offers its work to the methods below, which decline by returning None. Any other op is given
    the `dense` array.
    """

    @abc.abstractmethod
    def dense(self) -> jax.Array:
        """The whole array."""

    def transpose(self, permutation: tuple[int, ...]) -> Deferred | None:
        """This value with its axes permuted."""
        return None

    def astype(self, dtype: np.dtype) -> Deferred | None:
        """This value in another type."""
        return None

    def premultiply(self, rows: jax.Array) -> jax.Array | None:
        """`rows @ self` in float32, for float32 `rows` of rank 2. Only a matrix is asked."""
        return None

    def take(self, indices: jax.Array, axis: int) -> jax.Array | None:
        """`numpy.take(self, indices, axis)`, for indices that are in range."""
        return None


Value: TypeAlias = jax.Array | Deferred


def dense(value: Value) -> jax.Array:
    """`value` as an array."""
    return value.dense() if isinstance(value, Deferred) else value
