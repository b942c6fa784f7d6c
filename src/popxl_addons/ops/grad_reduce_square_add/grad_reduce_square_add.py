"""The squared norm of a gradient, with the loss scale taken out."""

import jax
import jax.numpy as jnp

import popxl
from popart import popart_exception
from popxl.extend import Primitive

__all__ = ["grad_reduce_square_add"]


def _infer(t: popxl.Tensor, loss_scaling: float | popxl.Tensor) -> popxl.TensorSpec:
    if isinstance(loss_scaling, popxl.Tensor) and loss_scaling.nelms != 1:
        raise popart_exception(f"loss_scaling must be a scalar, not of shape {loss_scaling.shape}.")
    return popxl.TensorSpec((), popxl.float32)


def _lower(x: jax.Array, loss_scaling: float | jax.Array) -> jax.Array:
    # Unscaled first, so that the squares overflow only if the result does.
    return jnp.square(x.astype(jnp.float32) / jnp.asarray(loss_scaling, jnp.float32).reshape(())).sum()


_REDUCE_SQUARE_ADD = Primitive("GradReduceSquareAdd", _infer, _lower)


def grad_reduce_square_add(t: popxl.Tensor, loss_scaling: float | popxl.Tensor) -> popxl.Tensor:
    """The sum of `(t / loss_scaling)²` over all of `t`, as a float32 scalar. No gradient."""
    return _REDUCE_SQUARE_ADD(t, loss_scaling=loss_scaling)
