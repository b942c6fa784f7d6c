"""Ops that add to, average into, scale or overwrite a tensor in place."""

import jax
import jax.numpy as jnp

from popxl import dtypes
from popxl._compiler.rounding import round_update
from popxl._compiler.scope import HALVES, Scope, widened
from popxl._ir.effects import rounds_stochastically
from popxl._ir.locating import located
from popxl._ir.op import Op
from popxl._ir.primitive import Primitive
from popxl._ir.tensor import Tensor
from popxl.errors import popart_exception
from popxl.ops._indices import positions
from popxl.ops._optimiser.operands import LoweredScalar, Scalar, fitted, is_number, parameter, rounded, scalar
from popxl.ops._rules import check_operands, checked_axis, like_input
from popxl.tensor import constant


def _scaled(x: jax.Array, f: LoweredScalar) -> jax.Array:
    """`f * x`. The number 0 clears even NaN, and a whole factor keeps integers exact."""
    if is_number(f, 0):
        return jnp.zeros_like(x)
    is_whole = f.is_integer() if isinstance(f, float) else jnp.issubdtype(f.dtype, jnp.integer)
    if is_whole and jnp.issubdtype(x.dtype, jnp.integer):
        return x * jnp.asarray(int(f) if isinstance(f, float) else f).reshape(()).astype(x.dtype)
    return x * scalar(f)


def _accumulate(t: jax.Array, x: jax.Array, f: LoweredScalar, kind: str, squared: bool = False) -> jax.Array:
    old = widened(t)
    x = fitted(x, t.shape).astype(old.dtype)
    if kind == "moving_average":
        # Adam's bias correction divides by the rounded `1 - f`, and has to cancel this factor.
        x, kept, taken = (rounded(value, like=t) for value in (x, scalar(f), 1 - scalar(f)))
        return rounded(kept * old, like=t) + rounded(taken * (x * x if squared else x), like=t)
    if kind == "mean":
        share = 1 / (scalar(f) + 1)
        return (1 - share) * old + share * x
    return old + _scaled(x * x if squared else x, f)


def _sparse_accumulate(scope: Scope, op: Op, *operands: jax.Array) -> jax.Array:
    (t, x, indices), keywords = op.arguments(operands)
    axis = checked_axis(keywords["axis"], t.ndim)
    before, after = t.shape[:axis], t.shape[axis + 1 :]
    x = fitted(x, (*before, *indices.shape, *after)).reshape(*before, indices.size, *after)
    x = x.astype(jnp.float32 if t.dtype in HALVES else t.dtype)
    x = _scaled(x, keywords["f"]).astype(x.dtype)
    leading, indices = (slice(None),) * axis, positions(indices.reshape(-1), t.shape[axis])
    if t.dtype not in HALVES:
        return t.at[*leading, indices].add(x, mode="drop")
    # Each chosen slice is summed in float32 and rounded once, without converting the rest of `t`.
    distinct, places = jnp.unique(indices, return_inverse=True, size=indices.size, fill_value=t.shape[axis])
    sums = widened(jnp.take(t, distinct, axis, mode="clip")).at[*leading, places].add(x)
    sums = round_update(sums, t.dtype, scope.state) if rounds_stochastically(op) else sums.astype(t.dtype)
    return t.at[*leading, distinct].set(sums, mode="drop")


def _copy(t: jax.Array, x: jax.Array) -> jax.Array:
    if x.dtype != t.dtype:
        raise popart_exception(f"{x.dtype} cannot be copied into {t.dtype}. Convert it with ops.cast.")
    return fitted(x, t.shape)


ACCUMULATE = Primitive("Accumulate", like_input, _accumulate, numeric=True, in_place=True)
SPARSE_ACCUMULATE = Primitive(
    "PopartSparseAccumulate", like_input, _sparse_accumulate, numeric=True, contextual=True, in_place=True
)
ACCUMULATOR_SCALE = Primitive("AccumulatorScale", like_input, _scaled, widen=True, in_place=True)
ACCUMULATOR_ZERO = Primitive("AccumulatorScale", like_input, _scaled, in_place=True)
COPY_VAR_UPDATE = Primitive("CopyVarUpdate", like_input, _copy, in_place=True)


@located
def accumulate_(t: Tensor, X: Tensor, f: Scalar | None = None) -> Tensor:
    """`t += f * X`, where `X` is shaped like `t` and `f` is by default 1. Returns an alias of `t`."""
    return ACCUMULATE(t, X, f=parameter(f, 1), kind="add")


@located
def accumulate_square_(t: Tensor, X: Tensor, f: Scalar = 1.0) -> Tensor:
    """`t += f * X**2`, where `X` is shaped like `t`. Returns an alias of `t`."""
    return ACCUMULATE(t, X, f=parameter(f, 1), kind="add", squared=True)


@located
def accumulate_mean_(t: Tensor, X: Tensor, step: Scalar) -> Tensor:
    """Make `t`, the mean of `step` earlier values, the mean of those and `X`, of the same shape.

    `step` is not incremented. Returns an alias of `t`.
    """
    step = step if isinstance(step, Tensor) else constant(step, dtypes.float32, name="step")
    return ACCUMULATE(t, X, f=step, kind="mean")


@located
def accumulate_moving_average_(t: Tensor, X: Tensor, f: Scalar) -> Tensor:
    """`t = f * t + (1 - f) * X`, where `X` is shaped like `t`. Returns an alias of `t`."""
    return ACCUMULATE(t, X, f=parameter(f), kind="moving_average")


@located
def accumulate_moving_average_square_(t: Tensor, X: Tensor, f: Scalar) -> Tensor:
    """`t = f * t + (1 - f) * X**2`, where `X` is shaped like `t`. Returns an alias of `t`."""
    return ACCUMULATE(t, X, f=parameter(f), kind="moving_average", squared=True)


@located
def sparse_accumulate_(
    t: Tensor, X: Tensor, indices: Tensor, axis: int = 0, f: Scalar | None = None, W: Tensor | None = None
) -> Tensor:
    """Add `f * X`, shaped like `gather(t, indices, axis)`, to those slices. Returns an alias of `t`.

    Repeated indices accumulate, and those out of range add nothing. `W` is only recorded.
    """
    if W is not None:
        check_operands(t=t, X=X, indices=indices, W=W)
    hints = {"W": None if W is None else W.id}
    return SPARSE_ACCUMULATE(t, X, indices, f=parameter(f, 1), axis=axis, hints=hints)


@located
def accumulator_scale_(t: Tensor, f: Scalar) -> Tensor:
    """`t *= f`, for `t` of any shape. The number 0 clears even NaN and infinity. Returns an alias of `t`."""
    return ACCUMULATOR_SCALE(t, f=parameter(f))


@located
def accumulator_zero_(t: Tensor) -> Tensor:
    """Fill `t`, of any shape, with zeros. Returns an alias of `t`."""
    return ACCUMULATOR_ZERO(t, f=0.0)


@located
def copy_var_update_(t: Tensor, X: Tensor) -> Tensor:
    """Overwrite `t` with `X`, which has its shape and dtype and may overlap it. Returns an alias of `t`."""
    return COPY_VAR_UPDATE(t, X)
