"""Reductions over axes, running sums and softmax."""

import math
from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp

from popxl import dtypes
from popxl._compiler.traits import with_harmless_maxima
from popxl._ir.gradients import GradOp, derived, linear
from popxl._ir.locating import located
from popxl._ir.primitive import Primitive
from popxl._ir.spec import Shape, TensorSpec
from popxl._ir.tensor import Tensor
from popxl.ops._rules import checked_axis, like_input, listed, required_tensor
from popxl.ops.arithmetic import divide
from popxl.ops.elementwise import sign
from popxl.ops.logic import equal, kept_where
from popxl.ops.shapes import RESHAPE

__all__ = [
    "cumsum",
    "l1",
    "l2",
    "lamb_square",
    "logsum",
    "logsumexp",
    "max",
    "mean",
    "min",
    "prod",
    "softmax",
    "sum",
    "sumsquare",
]

Axes = int | Iterable[int] | None


def reduced_shape(shape: Shape, axis: Shape, keepdims: bool) -> Shape:
    """`shape` without the axes `axis`, or with an extent of 1 on them."""
    return tuple(1 if a in axis else extent for a, extent in enumerate(shape) if keepdims or a not in axis)


def resolved_axes(t: Tensor, axis: Axes) -> Shape:
    """The distinct axes of `t` that a reduction's argument names, in rising order."""
    rank = required_tensor(t).rank
    return tuple(range(rank) if axis is None else sorted({checked_axis(a, rank) for a in listed(axis)}))


def _reduction(name: str, lower: Callable[..., jax.Array], grad: Callable[..., Any]) -> Primitive:
    def infer(t: Tensor, axis: Shape, keepdims: bool) -> TensorSpec:
        return TensorSpec(reduced_shape(t.shape, axis, keepdims), t.dtype)

    return Primitive(f"Reduce{name}", infer, lower, grad=grad, widen=True)


def average(x: jax.Array, axis: int | Shape, keepdims: bool = False) -> jax.Array:
    """The sum over `axis` divided by the count, as by `divide`."""
    total = jnp.sum(x, axis, keepdims=keepdims)
    return divide(total, jnp.asarray(math.prod(x.shape[a] for a in listed(axis)), total.dtype))


def _sum_of_squares(x: jax.Array, **over: Any) -> jax.Array:
    return jnp.sum(x * x, **over)


def _against_input(op: GradOp, t: Tensor) -> Tensor:
    """`t`, which is shaped like the result, in a shape that broadcasts with the input."""
    return RESHAPE(t, shape=reduced_shape(op.inputs[0].shape, op.attrs["axis"], keepdims=True))


def _extremum_grad(op: GradOp, dy: Tensor) -> Tensor:
    return kept_where(equal(op.inputs[0], _against_input(op, op.output)), _against_input(op, dy))


def _l1_grad(op: GradOp, dy: Tensor) -> Tensor:
    return _against_input(op, dy) * sign(op.inputs[0])


def _from_axis_on(x: jax.Array, axis: int) -> Shape:
    return tuple(range(checked_axis(axis, x.ndim), x.ndim))


def _softmax_gradient(dy: jax.Array, y: jax.Array, axis: int) -> jax.Array:
    return y * (dy - jnp.sum(dy * y, _from_axis_on(y, axis), keepdims=True))


SUM = _reduction("Sum", jnp.sum, linear)
MEAN = _reduction("Mean", average, linear)
PROD = _reduction("Prod", jnp.prod, derived(0))
MAX = _reduction("Max", jnp.max, _extremum_grad)
MIN = _reduction("Min", jnp.min, _extremum_grad)
L1 = _reduction("L1", lambda x, **over: jnp.sum(jnp.abs(x), **over), _l1_grad)
L2 = _reduction("L2", lambda x, **over: jnp.sqrt(_sum_of_squares(x, **over)), derived(0))
SUM_SQUARE = _reduction("SumSquare", _sum_of_squares, derived(0))
LOG_SUM = _reduction("LogSum", lambda x, **over: jnp.log(jnp.sum(x, **over)), derived(0))
LOG_SUM_EXP = _reduction("LogSumExp", jax.nn.logsumexp, derived(0))
LAMB_SQUARE = Primitive(
    "LambSquare",
    lambda t: TensorSpec((), dtypes.float32),
    lambda x: _sum_of_squares(x.astype(jnp.float32)),
    numeric=True,
)
CUMSUM = Primitive(
    "CumSum",
    like_input,
    lambda x, _, axis: jnp.cumsum(x, checked_axis(axis, x.ndim)),
    grad=linear,
    widen=True,
)
SOFTMAX_GRAD = Primitive("SoftmaxGrad", like_input, _softmax_gradient, grad=derived(0, 1), widen=True)
SOFTMAX = Primitive(
    "Softmax",
    like_input,
    lambda x, axis: with_harmless_maxima(jax.nn.softmax, x, axis=_from_axis_on(x, axis)),
    grad=lambda op, dy: SOFTMAX_GRAD(dy, op.output, **op.attrs),
    widen=True,
)


@located
def sum(t: Tensor, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """The sum over `axis`, by default all axes, which are dropped or with `keepdims` left with extent 1."""
    return SUM(t, axis=resolved_axes(t, axis), keepdims=keepdims)


@located
def mean(t: Tensor, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """The mean over `axis`, shaped as by `sum`. Integers give integers, truncated toward zero."""
    return MEAN(t, axis=resolved_axes(t, axis), keepdims=keepdims)


@located
def prod(t: Tensor, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """The product over `axis`, shaped as by `sum`."""
    return PROD(t, axis=resolved_axes(t, axis), keepdims=keepdims)


@located
def max(t: Tensor, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """The largest element over `axis`, shaped as by `sum`. Each that ties gets the whole gradient."""
    return MAX(t, axis=resolved_axes(t, axis), keepdims=keepdims)


@located
def min(t: Tensor, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """The smallest element over `axis`, shaped as by `sum`. Each that ties gets the whole gradient."""
    return MIN(t, axis=resolved_axes(t, axis), keepdims=keepdims)


@located
def l1(t: Tensor, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """The sum of magnitudes over `axis`, shaped as by `sum`."""
    return L1(t, axis=resolved_axes(t, axis), keepdims=keepdims)


@located
def l2(t: Tensor, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """The Euclidean norm over `axis`, shaped as by `sum`. Where it is zero, its gradient is NaN."""
    return L2(t, axis=resolved_axes(t, axis), keepdims=keepdims)


@located
def sumsquare(t: Tensor, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """The sum of squares over `axis`, shaped as by `sum`."""
    return SUM_SQUARE(t, axis=resolved_axes(t, axis), keepdims=keepdims)


@located
def logsum(t: Tensor, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """The logarithm of the sum over `axis`, shaped as by `sum`."""
    return LOG_SUM(t, axis=resolved_axes(t, axis), keepdims=keepdims)


@located
def logsumexp(t: Tensor, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """`log(sum(exp(t)))` over `axis`, shaped as by `sum`. Large elements do not overflow."""
    return LOG_SUM_EXP(t, axis=resolved_axes(t, axis), keepdims=keepdims)


@located
def lamb_square(t: Tensor) -> Tensor:
    """The sum of the squares of all of `t`, as a float32 scalar. No gradient flows through it."""
    return LAMB_SQUARE(t)


@located
def cumsum(t: Tensor, dim: int = 0) -> Tensor:
    """The running sum along `dim`, each element included, in the shape of `t`."""
    # Programs that count a graph's tensors expect a constant for the axis.
    return CUMSUM(t, required_tensor(t)._ensure_tensor(dim, dtypes.int32), axis=dim)


@located
def softmax(t: Tensor, axis: int) -> Tensor:
    """`exp(t)`, in the same shape, scaled to sum to 1 over all the axes from `axis` to the last together.

    This is the softmax of NumPy and PyTorch only if `axis` is the last one.
    """
    return SOFTMAX(t, axis=axis)
