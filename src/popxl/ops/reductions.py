"""Reductions over axes."""

from collections.abc import Iterable

import jax.numpy as jnp

from popxl._ir.gradients import linear
from popxl._ir.primitive import Primitive
from popxl._ir.spec import Shape, TensorSpec
from popxl._ir.tensor import Tensor
from popxl.ops._rules import checked_axis, required_tensor

__all__ = ["sum"]

Axes = int | Iterable[int] | None


def _reduced(t: Tensor, axis: Shape, keepdims: bool) -> TensorSpec:
    kept = [
        1 if index in axis else extent
        for index, extent in enumerate(t.shape)
        if keepdims or index not in axis
    ]
    return TensorSpec(tuple(kept), t.dtype)


def _axes(t: Tensor, axis: Axes) -> Shape:
    rank = required_tensor(t).rank
    listed = range(rank) if axis is None else axis if isinstance(axis, Iterable) else [axis]
    return tuple(sorted({checked_axis(index, rank) for index in listed}))


SUM = Primitive("ReduceSum", _reduced, jnp.sum, grad=linear, widen=True)


def sum(t: Tensor, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """The sum over `axis`, by default all axes, which are dropped or with `keepdims` left with extent 1."""
    return SUM(t, axis=_axes(t, axis), keepdims=keepdims)
