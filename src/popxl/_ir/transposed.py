"""Transposes that are put off, because a matmul can read a matrix in either order."""

from __future__ import annotations

from dataclasses import dataclass

import jax
import numpy as np

from popxl._ir.deferred import Deferred, Value


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Transposed(Deferred):
    """`stored`, with its last two axes swapped."""

    stored: jax.Array

    def dense(self) -> jax.Array:
        return self.stored.mT

    def astype(self, dtype: np.dtype) -> Transposed:
        return Transposed(self.stored.astype(dtype))


def as_stored(value: Value) -> Value:
    """The array under a `Transposed`, and any other value itself."""
    return value.stored if isinstance(value, Transposed) else value


def transposed(value: Value, permutation: tuple[int, ...]) -> Value:
    """`value` with its axes permuted, and left deferred where it can be."""
    last = len(permutation) - 1
    if isinstance(value, Transposed):
        swapped = {last: last - 1, last - 1: last}
        value, permutation = value.stored, tuple(swapped.get(axis, axis) for axis in permutation)
    if isinstance(value, Deferred):
        return value.transpose(permutation) or value.dense().transpose(permutation)
    if last > 0 and permutation[-2] == last:
        return Transposed(value.transpose(*permutation[:-2], permutation[-1], last))
    return value.transpose(permutation)
