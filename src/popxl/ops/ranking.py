"""Ops that depend on how elements compare: extremes, medians and histograms."""

import math
from collections.abc import Iterable
from itertools import pairwise
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from popxl import dtypes
from popxl._ir.gradients import GradOp
from popxl._ir.locating import located
from popxl._ir.primitive import Primitive
from popxl._ir.spec import Shape, TensorSpec
from popxl._ir.tensor import Tensor
from popxl.errors import popart_exception
from popxl.ops._rules import checked_axis, memory_hint, required_tensor, with_extent
from popxl.ops.copies import init
from popxl.ops.reductions import Axes, reduced_shape, resolved_axes
from popxl.ops.scatters import scatter
from popxl.ops.shapes import RESHAPE, transpose

__all__ = ["argmax", "argmin", "histogram", "median", "topk"]


def _with_positions(shape: Shape, t: Tensor, axes: Shape) -> list[TensorSpec]:
    if (count := math.prod(t.shape[axis] for axis in axes)) >= 2**31:
        raise popart_exception(f"Positions are int32, so {count:,} elements are too many to rank together.")
    return [TensorSpec(shape, t.dtype), TensorSpec(shape, dtypes.int32)]


def _position(t: Tensor, axis: int, keepdims: bool) -> TensorSpec:
    return _with_positions(reduced_shape(t.shape, (axis,), keepdims), t, (axis,))[1]


def _top(t: Tensor, k: int, axis: int, largest: bool) -> list[TensorSpec]:
    if not 0 <= k <= t.shape[axis]:
        raise popart_exception(f"Cannot take the top {k} of the {t.shape[axis]} elements on axis {axis}.")
    return _with_positions(with_extent(t.shape, axis, k), t, (axis,))


def _topk(x: jax.Array, k: int, axis: int, largest: bool) -> list[jax.Array]:
    # Negation would not reverse the order of unsigned integers, or of the lowest signed one.
    reverse: Any = jnp.negative if jnp.issubdtype(x.dtype, jnp.floating) else jnp.invert
    values, indices = lax.top_k(jnp.moveaxis(x if largest else reverse(x), axis, -1), k)
    return [jnp.moveaxis(found, -1, axis) for found in (values if largest else reverse(values), indices)]


def _topk_grad(op: GradOp, dy: Tensor | None, _: Tensor | None) -> Tensor | None:
    if dy is None:
        return None
    return scatter(init(op.inputs[0].shape, dy.dtype), op.outputs[1], dy, op.attrs["axis"])


def _pooling(shape: Shape, axis: Shape) -> tuple[Shape, Shape]:
    """An order of axes with `axis` last, and the shape of the matrix that then has one row for each pool."""
    others = tuple(a for a in range(len(shape)) if a not in axis)
    return others + axis, tuple(math.prod(shape[a] for a in axes) for axes in (others, axis))


def _median(x: jax.Array, axis: Shape, keepdims: bool) -> list[jax.Array]:
    order, matrix = _pooling(x.shape, axis)
    pools = x.transpose(order).reshape(matrix)
    ranked = lax.sort_key_val(pools, lax.broadcasted_iota(jnp.int32, matrix, 1))
    return [
        found[:, (matrix[1] - 1) // 2].reshape(reduced_shape(x.shape, axis, keepdims)) for found in ranked
    ]


def _median_grad(op: GradOp, dy: Tensor, _: Tensor | None) -> Tensor:
    shape = op.inputs[0].shape
    order, matrix = _pooling(shape, op.attrs["axis"])
    places, values = (RESHAPE(t, shape=(matrix[0], 1)) for t in (op.outputs[1], dy))
    pools = scatter(init(matrix, dy.dtype), places, values, axis=1)
    return transpose(RESHAPE(pools, shape=tuple(shape[a] for a in order)), np.argsort(order))


def _bins(t: Tensor, levels: tuple[float, ...], absolute: bool) -> TensorSpec:
    if any(not low < high for low, high in pairwise(levels)):
        raise ValueError(f"The levels of a histogram must be strictly increasing, unlike {levels}.")
    if t.dtype not in (dtypes.float16, dtypes.bfloat16, dtypes.float32):
        raise popart_exception(f"A histogram takes float16, bfloat16 or float32, not {t.dtype.name}.")
    return TensorSpec((len(levels) + 1,), dtypes.uint32)


def _histogram(x: jax.Array, levels: tuple[float, ...], absolute: bool) -> jax.Array:
    edges = jnp.asarray(levels, jnp.float32).astype(x.dtype)
    bins = jnp.searchsorted(edges, jnp.abs(x) if absolute else x, side="right")
    return jnp.bincount(bins.ravel(), length=len(levels) + 1)


ARGMAX = Primitive("ArgMax", _position, jnp.argmax, numeric=True)
ARGMIN = Primitive("ArgMin", _position, jnp.argmin, numeric=True)
# Widened, because on a CPU XLA sorts the whole axis for any type but float32.
TOPK = Primitive("TopK", _top, _topk, grad=_topk_grad, widen=True)
MEDIAN = Primitive(
    "ReduceMedian",
    lambda t, axis, keepdims: _with_positions(reduced_shape(t.shape, axis, keepdims), t, axis),
    _median,
    grad=_median_grad,
    numeric=True,
)
HISTOGRAM = Primitive("Histogram", _bins, _histogram)


@located
def argmax(t: Tensor, dim: int = 0, keepdim: bool = False) -> Tensor:
    """The int32 position of the first largest element along `dim`, which `keepdim` leaves with extent 1."""
    return ARGMAX(t, axis=checked_axis(dim, required_tensor(t).rank), keepdims=keepdim)


@located
def argmin(t: Tensor, dim: int = 0, keepdim: bool = False) -> Tensor:
    """The int32 position of the first smallest element along `dim`, which `keepdim` leaves with extent 1."""
    return ARGMIN(t, axis=checked_axis(dim, required_tensor(t).rank), keepdims=keepdim)


@located
def topk(
    t: Tensor,
    k: int,
    axis: int,
    largest: bool,
    sorted: bool,
    available_memory_proportion: float | None = None,
) -> tuple[Tensor, Tensor]:
    """The `k` largest or smallest elements along `axis`, and their int32 positions.

    Both have the shape of `t` with `k` on `axis`. If `sorted`, the most extreme comes first.
    """
    axis = checked_axis(axis, required_tensor(t).rank)
    hints = {"sorted": sorted, "available_memory_proportion": memory_hint(available_memory_proportion)}
    values, indices = TOPK.apply(t, k=int(k), axis=axis, largest=largest, hints=hints).outputs
    return values, indices


@located
def median(t: Tensor, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """The middle element over all of `axis`, or the lower of the middle two, shaped as by `sum`."""
    return MEDIAN(t, axis=resolved_axes(t, axis), keepdims=keepdims)


@located
def histogram(t: Tensor, levels: Iterable[float], absolute_of_input: bool) -> Tensor:
    """How many elements, or magnitudes, fall between neighbouring `levels`, as `(len(levels) + 1,)` uint32.

    The first and last bins are open-ended. An element equal to a level counts in the bin above it.
    """
    return HISTOGRAM(t, levels=tuple(map(float, levels)), absolute=absolute_of_input)
