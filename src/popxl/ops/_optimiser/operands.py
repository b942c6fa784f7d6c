"""The forms that the operands of optimiser ops take."""

import jax
import jax.numpy as jnp

from popxl._ir.spec import Shape
from popxl._ir.tensor import Tensor
from popxl.errors import popart_exception

Scalar = float | Tensor
LoweredScalar = float | jax.Array


def parameter(value: Scalar | None, default: float | None = None) -> Scalar:
    """A scalar parameter as an op records it: a tensor, or a Python float."""
    value = default if value is None else value
    if value is None:
        raise TypeError("This scalar parameter must be a number or a popxl.Tensor, not None.")
    return value if isinstance(value, Tensor) else float(value)


def scalar(value: LoweredScalar) -> jax.Array:
    """A lowered parameter as a float32 array of rank 0."""
    if jnp.size(value) != 1:
        raise popart_exception(f"A scalar parameter must have one element, not the shape {jnp.shape(value)}.")
    return jnp.asarray(value, jnp.float32).reshape(())


def is_number(value: LoweredScalar, number: float) -> bool:
    """Whether a lowered parameter was given as this very number, and not as a tensor."""
    return isinstance(value, float) and value == number


def fitted(x: jax.Array, shape: Shape) -> jax.Array:
    """`x` in `shape`, from which its own may differ only by axes of extent 1."""
    if [e for e in x.shape if e != 1] != [e for e in shape if e != 1]:
        raise popart_exception(f"Optimiser ops do not broadcast: the shape {shape} is needed, not {x.shape}.")
    return x.reshape(shape)


def rounded(x: jax.Array, like: jax.Array) -> jax.Array:
    """`x` with only the precision of `like`, if that is float16, but still as float32."""
    return x.astype(jnp.float16).astype(jnp.float32) if like.dtype == jnp.float16 else x
