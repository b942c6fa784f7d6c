"""The arithmetic that gradients themselves are summed and scaled with."""

from dataclasses import replace

import jax
import jax.numpy as jnp
from jax import lax

from popxl._ir.spec import TensorSpec
from popxl._ir.tensor import Tensor
from popxl.errors import popart_exception
from popxl.ops._rules import broadcast, elementwise

__all__ = ["add", "add_", "div", "fmod", "mul", "negate", "sub"]


def _into_lhs(lhs: Tensor, rhs: Tensor) -> TensorSpec:
    spec = broadcast(lhs, rhs)
    if spec.shape != lhs.shape:
        raise popart_exception(
            f"A sum of shape {spec.shape} cannot be written into a tensor of shape {lhs.shape}."
        )
    return spec


def _divide(lhs: jax.Array, rhs: jax.Array) -> jax.Array:
    # Unlike NumPy's, this division keeps integers, and truncates them toward zero.
    return lax.div(*jnp.broadcast_arrays(lhs, rhs))


ADD = elementwise("Add", jnp.add, grad=lambda op, dy: (dy, dy))
ADD_ = replace(ADD.as_modifier("AddLhsInplace"), infer=_into_lhs)
SUB = elementwise("Sub", jnp.subtract, grad=lambda op, dy: (dy, -dy))
MUL = elementwise(
    "Mul", jnp.multiply, grad=lambda op, dy: (dy * op.inputs[1], dy * op.inputs[0]), saves_all=True
)
DIV = elementwise(
    "Div", _divide, grad=lambda op, dy: (dy / op.inputs[1], -(dy * op.output / op.inputs[1])), saves_all=True
)
FMOD = elementwise("Fmod", jnp.fmod, grad=lambda op, dy: dy)
NEGATE = elementwise("Neg", jnp.negative, grad=lambda op, dy: -dy)


def add(lhs: Tensor, rhs: Tensor) -> Tensor:
    """`lhs + rhs`, broadcast as in NumPy."""
    return ADD(lhs, rhs)


def add_(lhs: Tensor, rhs: Tensor) -> Tensor:
    """Add `rhs`, which must broadcast to the shape of `lhs`, into `lhs`. Returns an alias of `lhs`."""
    return ADD_(lhs, rhs)


def sub(lhs: Tensor, rhs: Tensor) -> Tensor:
    """`lhs - rhs`, broadcast as in NumPy."""
    return SUB(lhs, rhs)


def mul(lhs: Tensor, rhs: Tensor) -> Tensor:
    """`lhs * rhs`, broadcast as in NumPy."""
    return MUL(lhs, rhs)


def div(lhs: Tensor, rhs: Tensor) -> Tensor:
    """`lhs / rhs`, broadcast as in NumPy. Integers give integers, truncated toward zero."""
    return DIV(lhs, rhs)


def fmod(lhs: Tensor, rhs: Tensor) -> Tensor:
    """The remainder of `lhs / rhs` with the sign of `lhs`, broadcast as in NumPy. `rhs` has no gradient."""
    return FMOD(lhs, rhs)


def negate(t: Tensor) -> Tensor:
    """`-t`, of the same shape."""
    return NEGATE(t)
