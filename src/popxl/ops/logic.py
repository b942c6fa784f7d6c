"""Comparisons, logic and selection."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from popxl import dtypes
from popxl._ir.gradients import GradOp, no_gradient
from popxl._ir.locating import located
from popxl._ir.primitive import Primitive
from popxl._ir.spec import TensorSpec
from popxl._ir.tensor import Tensor
from popxl.errors import popart_exception
from popxl.ops._rules import broadcast_shape, check_operands, common_dtype
from popxl.ops.copies import identity
from popxl.ops.utils import cast_if_needed

__all__ = [
    "equal",
    "greater",
    "isfinite",
    "isinf",
    "isnan",
    "logical_and",
    "logical_not",
    "logical_or",
    "where",
]


def _verdicts(t: Tensor) -> TensorSpec:
    return TensorSpec(t.shape, dtypes.bool, t.meta_shape)


def _relation(name: str, relate: Callable[[jax.Array, jax.Array], jax.Array]) -> Primitive:
    def infer(lhs: Tensor, rhs: Tensor) -> TensorSpec:
        return TensorSpec(broadcast_shape(lhs.shape, rhs.shape), dtypes.bool)

    def lower(lhs: jax.Array, rhs: jax.Array) -> jax.Array:
        if lhs.dtype != rhs.dtype:
            raise popart_exception(f"Cannot compare {lhs.dtype} with {rhs.dtype}. Convert with ops.cast.")
        return relate(lhs, rhs)

    return Primitive(name, infer, lower, grad=no_gradient, numeric=True)


def _selected(condition: Tensor, lhs: Tensor, rhs: Tensor) -> TensorSpec:
    return TensorSpec(broadcast_shape(condition.shape, lhs.shape, rhs.shape), common_dtype(lhs, rhs))


def _where_grad(op: GradOp, dy: Tensor) -> tuple[None, Tensor, Tensor]:
    return None, kept_where(op.inputs[0], dy), zeroed_where(op.inputs[0], dy)


EQUAL = _relation("Equal", jnp.equal)
GREATER = _relation("Greater", jnp.greater)
AND = _relation("And", jnp.logical_and)
OR = _relation("Or", jnp.logical_or)
NOT = Primitive("Not", _verdicts, jnp.logical_not, grad=no_gradient)
IS_NAN = Primitive("IsNaN", _verdicts, jnp.isnan, numeric=True)
IS_INF = Primitive("IsInf", _verdicts, jnp.isinf, numeric=True)
WHERE = Primitive("Where", _selected, jnp.where, grad=_where_grad)


def _as_bools(**operands: Tensor) -> list[Tensor]:
    # Checked first, because a cast would move its operand to the current IPU.
    check_operands(**operands)
    return [cast_if_needed(t, dtypes.bool) for t in operands.values()]


def _zero(like: Tensor) -> Tensor:
    return like._ensure_tensor(np.zeros((), like.dtype.as_numpy()))


def kept_where(mask: Tensor, t: Tensor) -> Tensor:
    """`t` where `mask` is true and zero elsewhere, broadcast together."""
    return WHERE(mask, t, _zero(t))


def zeroed_where(mask: Tensor, t: Tensor) -> Tensor:
    """Zero where `mask` is true and `t` elsewhere, broadcast together."""
    return WHERE(mask, _zero(t), t)


@located
def equal(lhs: Tensor, rhs: Tensor) -> Tensor:
    """`lhs == rhs` as bools, broadcast as in NumPy."""
    return EQUAL(lhs, rhs)


@located
def greater(input: Tensor, other: Tensor) -> Tensor:
    """`input > other` as bools, broadcast as in NumPy."""
    return GREATER(input, other)


@located
def logical_and(lhs: Tensor, rhs: Tensor) -> Tensor:
    """Whether both are non-zero, broadcast as in NumPy."""
    return AND(*_as_bools(lhs=lhs, rhs=rhs))


@located
def logical_or(lhs: Tensor, rhs: Tensor) -> Tensor:
    """Whether either is non-zero, broadcast as in NumPy."""
    return OR(*_as_bools(lhs=lhs, rhs=rhs))


@located
def logical_not(t: Tensor) -> Tensor:
    """Whether each element is zero, in the shape of `t`."""
    return NOT(*_as_bools(t=t))


@located
def isnan(t: Tensor) -> Tensor:
    """Whether each element is NaN, in the shape of `t`."""
    return IS_NAN(t)


@located
def isinf(t: Tensor) -> Tensor:
    """Whether each element is an infinity of either sign, in the shape of `t`."""
    return IS_INF(t)


@located
def isfinite(t: Tensor) -> Tensor:
    """Whether each element is neither NaN nor infinite, in the shape of `t`."""
    return identity(NOT(OR(IS_NAN(t), IS_INF(t))), f"{t.name}_isfinite")


@located
def where(condition: Tensor, lhs: Tensor, rhs: Tensor) -> Tensor:
    """`lhs` where `condition` is non-zero and `rhs` elsewhere. All three are broadcast as in NumPy."""
    check_operands(condition=condition, lhs=lhs, rhs=rhs)
    return WHERE(cast_if_needed(condition, dtypes.bool), lhs, rhs)
