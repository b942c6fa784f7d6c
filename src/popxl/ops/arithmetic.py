"""Arithmetic on broadcast tensors."""

from dataclasses import replace
from functools import reduce
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from popxl._ir.gradients import GradOp, derived
from popxl._ir.locating import located
from popxl._ir.primitive import Primitive
from popxl._ir.spec import TensorSpec
from popxl._ir.tensor import Tensor
from popxl.errors import popart_exception
from popxl.ops._optimiser.operands import parameter
from popxl.ops._rules import broadcast, broadcast_shape, elementwise, required_tensor
from popxl.ops.logic import equal, kept_where

__all__ = [
    "add",
    "add_",
    "div",
    "fmod",
    "maximum",
    "mul",
    "negate",
    "pow",
    "scaled_add",
    "scaled_add_",
    "sub",
]


def _into_lhs(lhs: Tensor, rhs: Tensor) -> TensorSpec:
    spec = broadcast(lhs, rhs)
    if spec.shape != lhs.shape:
        raise popart_exception(
            f"A sum of shape {spec.shape} cannot be written into a tensor of shape {lhs.shape}."
        )
    return spec


def divide(lhs: jax.Array, rhs: jax.Array) -> jax.Array:
    """`lhs / rhs`, correctly rounded. Unlike NumPy's, it keeps integers, and truncates them toward zero."""
    # XLA multiplies by the reciprocal of a constant or broadcast divisor, which puts 41 / 41 below 1.
    # A divisor that depends on `lhs` is neither, and gives the same quotients.
    return lax.div(*jnp.broadcast_arrays(lhs, jnp.where(jnp.isnan(lhs), lhs, rhs)))


def _base_gradient(dy: jax.Array, base: jax.Array, exponent: jax.Array) -> jax.Array:
    return jnp.where(exponent == 0, 0, dy * exponent * base ** (exponent - 1))


def _exponent_gradient(dy: jax.Array, base: jax.Array, exponent: jax.Array) -> jax.Array:
    return jnp.where((base == 0) & (exponent >= 0), 0, dy * base**exponent * jnp.log(base))


def _maximum_grad(op: GradOp, dy: Tensor) -> list[Tensor]:
    return [kept_where(equal(t, op.output), dy) for t in op.inputs]


def _scaled_sum_spec(x: Tensor, y: Tensor, **_: Any) -> TensorSpec:
    broadcast_shape(x.shape, y.shape)
    return x.spec


def _scaled_sum(x: jax.Array, y: jax.Array, a: jax.Array | float, b: jax.Array | float) -> jax.Array:
    if x.shape != y.shape:
        raise popart_exception(f"scaled_add does not broadcast, so it cannot add {y.shape} to {x.shape}.")
    wide = jnp.promote_types(x.dtype, jnp.float32)
    a, b = (jnp.asarray(factor, wide).reshape(()) for factor in (a, b))
    return a * x.astype(wide) + b * y.astype(wide)


ADD = elementwise("Add", jnp.add, grad=lambda op, dy: (dy, dy))
ADD_ = replace(ADD.as_modifier("AddLhsInplace"), infer=_into_lhs)
SUB = elementwise("Sub", jnp.subtract, grad=lambda op, dy: (dy, -dy))
MUL = elementwise(
    "Mul", jnp.multiply, grad=lambda op, dy: (dy * op.inputs[1], dy * op.inputs[0]), saves_all=True
)
DIV = elementwise(
    "Div", divide, grad=lambda op, dy: (dy / op.inputs[1], -(dy * op.output / op.inputs[1])), saves_all=True
)
FMOD = elementwise("Fmod", jnp.fmod, grad=lambda op, dy: dy)
NEGATE = elementwise("Neg", jnp.negative, grad=lambda op, dy: -dy)
POW_BASE_GRAD = elementwise("PowArg0Grad", _base_gradient, grad=derived(0, 1, 2))
POW_EXPONENT_GRAD = elementwise("PowArg1Grad", _exponent_gradient, grad=derived(0, 1, 2))
POW = elementwise(
    "Pow",
    jnp.power,
    grad=lambda op, dy: (POW_BASE_GRAD(dy, *op.inputs), POW_EXPONENT_GRAD(dy, *op.inputs)),
    saves_all=True,
)
MAXIMUM = elementwise("Max", lambda *xs: reduce(jnp.maximum, xs), grad=_maximum_grad)
SCALED_ADD = Primitive("ScaledAdd", _scaled_sum_spec, _scaled_sum, numeric=True)
SCALED_ADD_ = SCALED_ADD.as_modifier("ScaledAddLhsInplace")


@located
def add(lhs: Tensor, rhs: Tensor) -> Tensor:
    """`lhs + rhs`, broadcast as in NumPy."""
    return ADD(lhs, rhs)


@located
def add_(lhs: Tensor, rhs: Tensor) -> Tensor:
    """Add `rhs`, which must broadcast to the shape of `lhs`, into `lhs`. Returns an alias of `lhs`."""
    return ADD_(lhs, rhs)


@located
def sub(lhs: Tensor, rhs: Tensor) -> Tensor:
    """`lhs - rhs`, broadcast as in NumPy."""
    return SUB(lhs, rhs)


@located
def mul(lhs: Tensor, rhs: Tensor) -> Tensor:
    """`lhs * rhs`, broadcast as in NumPy."""
    return MUL(lhs, rhs)


@located
def div(lhs: Tensor, rhs: Tensor) -> Tensor:
    """`lhs / rhs`, broadcast as in NumPy. Integers give integers, truncated toward zero."""
    return DIV(lhs, rhs)


@located
def fmod(lhs: Tensor, rhs: Tensor) -> Tensor:
    """The remainder of `lhs / rhs` with the sign of `lhs`, broadcast as in NumPy. `rhs` has no gradient."""
    return FMOD(lhs, rhs)


@located
def negate(t: Tensor) -> Tensor:
    """`-t`, of the same shape."""
    return NEGATE(t)


@located
def pow(t: Tensor, e: Tensor | float) -> Tensor:
    """`t` to the power `e`, broadcast as in NumPy. A number `e` is converted to the dtype of `t`."""
    return POW(t, required_tensor(t)._ensure_tensor(e))


@located
def maximum(*ts: Tensor) -> Tensor:
    """The largest of `ts` at each place, broadcast as in NumPy. Each that ties gets the whole gradient."""
    if not ts:
        raise ValueError("maximum needs at least one tensor.")
    return MAXIMUM(*ts)


@located
def scaled_add(X: Tensor, Y: Tensor, a: Tensor | float = 1.0, b: Tensor | float = 1.0) -> Tensor:
    """`a * X + b * Y` for `X` and `Y` of one shape, and scalars `a` and `b`.

    It is computed in float32 and rounded once, to the dtype of `X`. No gradient flows through it.
    """
    return SCALED_ADD(X, Y, a=parameter(a), b=parameter(b))


@located
def scaled_add_(X: Tensor, Y: Tensor, a: Tensor | float = 1.0, b: Tensor | float = 1.0) -> Tensor:
    """`scaled_add` written into `X`. Returns an alias of `X`."""
    return SCALED_ADD_(X, Y, a=parameter(a), b=parameter(b))
