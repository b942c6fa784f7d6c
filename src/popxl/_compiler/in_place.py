"""Keeping XLA's in-place updates from reading what they overwrite."""

from typing import TypeVar

from jax import lax

from abele_kernels.backends import current_backend

T = TypeVar("T")


def settled(values: T) -> T:
    """`values`, all of them computed before any is used.

    XLA otherwise fuses the making of a window into its write, and may read what it has just overwritten.
    """
    return lax.optimization_barrier(values) if current_backend().fuses_reads_into_updates else values
