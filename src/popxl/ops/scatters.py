"""Sending elements to places that are known only at run time."""

from collections.abc import Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp

from popxl._ir.gradients import GradOp, vjp
from popxl._ir.locating import located
from popxl._ir.primitive import Primitive
from popxl._ir.spec import Shape, TensorSpec
from popxl._ir.tensor import Tensor
from popxl.errors import popart_exception
from popxl.ops._indices import indexed_axis, per_group, positions
from popxl.ops._rules import check_choice, like_input, memory_hint, required_tensor, with_extent
from popxl.ops.copies import init
from popxl.ops.logic import equal, kept_where

# `grouped_scatter_reduce` is public only as a member of `popxl.ops.scatter_reduce`.
__all__ = ["scatter", "scatter_reduce"]

Reduction = Literal["sum", "min", "max", "none"]

_UPDATE_METHODS = {"sum": "add", "min": "min", "max": "max", "none": "set"}


def _at_rank(indices: Shape, rank: int, axis: int, grouped: bool = False) -> Shape:
    """`indices` with axes of length 1 added. A vector lies along `axis`, and anything else leads."""
    if len(indices) == 1 + grouped:
        indices = (*indices[:grouped], *(1,) * (axis - grouped), indices[-1])
    return indices + (1,) * (rank - len(indices))


def _destinations(indices: jax.Array, source: Shape, target: Shape, axis: int) -> tuple[Any, ...]:
    """The subscript into `target` that has the shape `source`."""
    if len(source) != len(target) or any(source[a] > target[a] for a in range(len(source)) if a != axis):
        raise popart_exception(f"Data of shape {source} do not fit {target} off the scattered axis {axis}.")
    places = positions(indices, target[axis])
    others: Sequence[Any]
    if places.size == source[axis]:
        # Whole slices move, which takes one index for each slice and not for each element.
        places, others = places.ravel(), [slice(extent) for extent in source]
    else:
        places, others = places.reshape(source), jnp.indices(source, sparse=True)
    return (*others[:axis], places, *others[axis + 1 :])


def _scatter(t: jax.Array, indices: jax.Array, values: jax.Array, axis: int) -> jax.Array:
    return t.at[_destinations(indices, values.shape, t.shape, axis)].set(values.astype(t.dtype), mode="drop")


def _reduced(
    data: Tensor,
    indices: Tensor,
    initial: Tensor | None = None,
    *,
    axis: int,
    extent: int,
    corner: bool,
    grouped: bool,
    **_: Any,
) -> TensorSpec:
    if initial is not None:
        return TensorSpec(initial.shape, data.dtype)
    used = _at_rank(indices.shape, data.rank, axis, grouped) if corner else data.shape
    return TensorSpec(with_extent(used, axis, extent), data.dtype)


def _scatter_reduce(
    data: jax.Array,
    indices: jax.Array,
    initial: jax.Array | None = None,
    *,
    axis: int,
    extent: int,
    corner: bool,
    reduction: str,
) -> jax.Array:
    if corner:
        data = data[tuple(map(slice, _at_rank(indices.shape, data.ndim, axis)))]
    start = jnp.zeros(with_extent(data.shape, axis, extent), data.dtype) if initial is None else initial
    places = _destinations(indices, data.shape, start.shape, axis)
    if initial is None and reduction in ("min", "max"):
        # A place that receives anything starts from one of its own values, so the zero does not compete.
        start = start.at[places].set(data, mode="drop")
    return getattr(start.astype(data.dtype).at[places], _UPDATE_METHODS[reduction])(data, mode="drop")


def _read_back(result: jax.Array, indices: jax.Array, axis: int, source: Shape, corner: bool) -> jax.Array:
    source = source[-result.ndim :]
    if corner and _at_rank(indices.shape, len(source), axis) != source:
        raise popart_exception(
            f"Without index broadcasting, a gradient needs indices of shape {source}, not {indices.shape}."
        )
    return result.at[_destinations(indices, source, result.shape, axis)].get(mode="fill", fill_value=0)


def _scatter_grad(op: GradOp, dy: Tensor) -> tuple[Tensor, None, Tensor]:
    _, indices, values = op.inputs
    return (
        SCATTER(dy, indices, init(values.shape, dy.dtype), **op.attrs),
        None,
        READ_BACK(dy, indices, source=values.shape, corner=False, **op.attrs),
    )


def _scatter_reduce_grad(op: GradOp, dy: Tensor) -> list[Tensor | None]:
    data, indices, *initial = op.inputs
    reduction, corner = op.attrs["reduction"], op.attrs["corner"]
    layout = {key: op.attrs[key] for key in ("axis", "grouped")}

    def read_back(t: Tensor) -> Tensor:
        return READ_BACK(t, indices, source=data.shape, corner=corner, **layout)

    if reduction == "sum":
        return [read_back(dy), None, dy]
    if reduction == "none":
        zeros = init(_at_rank(indices.shape, data.rank, **layout) if corner else data.shape, dy.dtype)
        return [read_back(dy), None, SCATTER(dy, indices, zeros, **layout)]
    to_data = kept_where(equal(data, read_back(op.output)), read_back(dy))
    return [to_data, None, *(kept_where(equal(t, op.output), dy) for t in initial)]


SCATTER = Primitive("Scatter", like_input, per_group(_scatter), grad=_scatter_grad)
SCATTER_REDUCE = Primitive(
    "ScatterReduce", _reduced, per_group(_scatter_reduce), grad=_scatter_reduce_grad, widen=True
)
READ_BACK = Primitive(
    "ScatterGrad",
    lambda result, indices, source, **_: TensorSpec(source, result.dtype),
    per_group(_read_back),
    grad=lambda op, dy: vjp(op, [dy], wrt=[0] if op.needed[0] else [], reads=[1]),
)


def _check_indices(indices: Shape, source: Shape, axis: int) -> None:
    line = with_extent((1,) * len(source), axis, source[axis])
    if indices not in (source, line, (source[axis],)):
        raise popart_exception(
            f"Indices of shape {indices} must match the data's {source}, or lie along its axis {axis} alone."
        )


def _check_corner(indices: Shape, source: Shape) -> None:
    if len(indices) != len(source) or any(i > s for i, s in zip(indices, source, strict=True)):
        raise popart_exception(f"Indices of shape {indices} must fit inside the data's {source}.")


@located
def scatter(
    t: Tensor,
    indices: Tensor,
    values: Tensor,
    axis: int = 0,
    available_memory_proportion: float | None = None,
) -> Tensor:
    """A copy of `t` into which each of `values` is written, at its own position but `indices` on `axis`.

    `indices` has the shape of `values`, or is a vector along `axis` that moves whole slices. An
    index that is negative or too large is skipped. Among equal indices, any one wins.
    """
    axis = indexed_axis(t, indices, axis, 1)
    if required_tensor(values, "values").rank != t.rank:
        raise popart_exception(f"{values} must have the rank of {t} to be scattered into it.")
    _check_indices(indices.shape, values.shape, axis)
    hints = {"available_memory_proportion": memory_hint(available_memory_proportion)}
    return SCATTER(t, indices, values, axis=axis, grouped=False, hints=hints)


@located
def scatter_reduce(
    data: Tensor,
    indices: Tensor,
    reduction: Reduction,
    initial_values: Tensor | None = None,
    axis: int = 0,
    axis_size: int | None = None,
    enable_index_broadcast: bool = True,
    available_memory_proportion: float | None = None,
) -> Tensor:
    """`data` sent as by `scatter`, and combined by `"sum"`, `"min"`, `"max"` or, to overwrite, `"none"`.

    The result starts from `initial_values` and has its shape. Without that, it has the shape of
    `data` with `axis_size` on `axis`, and is zero where nothing arrives.

    Without `enable_index_broadcast`, `indices` may be smaller than `data` on any axis, and only
    that leading corner of `data` is used. Indices of a lower rank gain axes of length 1.
    """
    return grouped_scatter_reduce(
        data,
        indices,
        reduction,
        initial_values,
        axis,
        axis_size,
        enable_index_broadcast=enable_index_broadcast,
        available_memory_proportion=available_memory_proportion,
    )


def grouped_scatter_reduce(
    data: Tensor,
    indices: Tensor,
    reduction: Reduction,
    initial_values: Tensor | None = None,
    axis: int = 0,
    axis_size: int | None = None,
    group_size: int = 1,
    enable_index_broadcast: bool = True,
    available_memory_proportion: float | None = None,
) -> Tensor:
    """`scatter_reduce` for each entry of a first axis of `group_size`, which all the tensors have.

    `axis` counts that axis. With a `group_size` of 1 there is none, and this is `scatter_reduce`.
    """
    check_choice("reduction", reduction, _UPDATE_METHODS)
    if initial_values is None and axis_size is None:
        raise ValueError("The result's shape must be given, by either initial_values or axis_size.")
    axis, grouped = indexed_axis(data, indices, axis, group_size), group_size > 1
    if enable_index_broadcast:
        _check_indices(indices.shape[grouped:], data.shape[grouped:], axis - grouped)
    else:
        _check_corner(_at_rank(indices.shape, data.rank, axis, grouped), data.shape)
    return SCATTER_REDUCE(
        data,
        indices,
        *([] if initial_values is None else [initial_values]),
        axis=axis,
        extent=axis_size,
        corner=not enable_index_broadcast,
        grouped=grouped,
        reduction=reduction,
        hints={"available_memory_proportion": memory_hint(available_memory_proportion)},
    )
