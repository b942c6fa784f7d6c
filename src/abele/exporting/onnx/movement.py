"""JAX's primitives that move elements, to places that are known beforehand or only at run time."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from jax import lax

from abele.exporting.onnx.arithmetic import Rule
from abele.exporting.onnx.builder import Array, Builder, Shape


def _reshape(b: Builder, out: Any, x: Array, dimensions: Sequence[int] | None, **_: Any) -> str:
    return b.reshape(b.transpose(x, dimensions or ()), out.shape)


def _broadcast(b: Builder, out: Any, x: Array, broadcast_dimensions: Sequence[int], **_: Any) -> str:
    extents = dict(zip(broadcast_dimensions, x.shape, strict=True))
    shape = tuple(extents.get(axis, 1) for axis in range(out.ndim))
    return (
        b.reshape(x, shape) if shape == out.shape else b("Expand", b.reshape(x, shape), b.constant(out.shape))
    )


def _iota(b: Builder, out: Any, dimension: int, **_: Any) -> str:
    line = b("Range", *(b.constant(n, out.dtype) for n in (0, out.shape[dimension], 1)))
    return b("Expand", b.reshape(line, (-1, *[1] * (out.ndim - dimension - 1))), b.constant(out.shape))


def _reverse(b: Builder, out: Any, x: str, dimensions: Sequence[int]) -> str:
    count = len(dimensions)
    bounds = ([-1] * count, [-(2**62)] * count, dimensions, [-1] * count)
    return b("Slice", x, *map(b.constant, bounds)) if count else x


def _stack(b: Builder, out: Any, *xs: str, axis: int) -> str:
    return b("Concat", *(b("Unsqueeze", x, b.constant([axis])) for x in xs), axis=axis)


def _dynamic_slice(b: Builder, out: Any, x: Array, *starts: Array, **_: Any) -> str:
    if not starts:
        return x
    corner = b.clip(_stack(b, None, *starts, axis=0), 0, np.subtract(x.shape, out.shape))
    return b("Slice", x, corner, b("Add", corner, b.constant(out.shape)))


class _Windows:
    """Windows on an operand that is seen as a table: a row for each place on the axes that windows cut.

    Attributes:
        order: The operand's axes, with those that are cut first.
        rows: The rows of each window, as `(windows, rows in one)`. Windows are moved to lie inside.
        fits: Whether each window lay inside, as `(windows, 1)`.
    """

    def __init__(
        self,
        b: Builder,
        shape: Shape,
        window: Sequence[int],
        starts: Array,
        indexed: Sequence[int],
        batched: dict[int, int],
    ) -> None:
        """`starts` has a last axis over `indexed`. `batched` maps the operand's axes to those of `starts`."""
        self.batch = starts.shape[:-1]
        cut = [
            axis for axis, extent in enumerate(shape) if axis in (*indexed, *batched) or window[axis] < extent
        ]
        self.order = cut + [axis for axis in range(len(shape)) if axis not in cut]
        self.height = math.prod(shape[axis] for axis in cut)
        self.width = math.prod(shape[axis] for axis in self.order[len(cut) :])
        self.count, self.length = math.prod(self.batch), math.prod(window[axis] for axis in cut)
        strides = {axis: math.prod(shape[later] for later in cut[n + 1 :]) for n, axis in enumerate(cut)}

        within = np.zeros((), int)
        for axis in cut:
            within = np.add.outer(within, np.arange(window[axis]) * strides[axis])
        given = b.reshape(starts, (self.count, len(indexed)))
        moved = b.clip(given, 0, [shape[axis] - window[axis] for axis in indexed])
        self.fits = b.cast(
            b("ReduceMin", b.cast(b("Equal", given, moved), np.int64), b.constant([1])), np.bool_
        )
        first = b(
            "ReduceSum", b("Mul", moved, b.constant([strides[axis] for axis in indexed])), b.constant([1])
        )
        for axis, own in batched.items():
            first = b("Add", first, b.constant(np.indices(self.batch)[own].reshape(-1, 1) * strides[axis]))
        self.rows = b("Add", first, b.constant(within.ravel()))

    def after_batch(self, axes: Any) -> list[int]:
        """A permutation that leaves the batch axes first."""
        return [*range(len(self.batch)), *(len(self.batch) + axis for axis in axes)]


def _gather(
    b: Builder,
    out: Any,
    x: Array,
    starts: Array,
    dimension_numbers: lax.GatherDimensionNumbers,
    slice_sizes: Shape,
    mode: lax.GatherScatterMode,
    fill_value: Any,
    **_: Any,
) -> str:
    numbers = dimension_numbers
    batched = dict(zip(numbers.operand_batching_dims, numbers.start_indices_batching_dims, strict=True))
    w = _Windows(b, x.shape, slice_sizes, starts, numbers.start_index_map, batched)
    taken = b("Gather", b.reshape(b.transpose(x, w.order), (w.height, w.width)), w.rows)
    if mode == lax.GatherScatterMode.FILL_OR_DROP:
        taken = b.where(b.reshape(w.fits, (w.count, 1, 1)), taken, b.constant(fill_value, x.dtype), x.dtype)
    taken = b.reshape(taken, (*w.batch, *(slice_sizes[axis] for axis in w.order)))
    taken = b.transpose(taken, w.after_batch(np.argsort(w.order)))
    places = [axis for axis in range(out.ndim) if axis not in numbers.offset_dims] + list(numbers.offset_dims)
    return b.transpose(b.reshape(taken, [out.shape[axis] for axis in places]), np.argsort(places).tolist())


def _write(b: Builder, x: Array, w: _Windows, updates: str, reduction: str, drops: bool) -> str:
    """`updates` has the batch axes, and then all of a window's. What is dropped goes to a spare row."""
    table = b.reshape(b.transpose(x, w.order), (w.height, w.width))
    rows, flat = w.rows, (w.count * w.length, w.width)
    updates = b.reshape(b.transpose(updates, w.after_batch(w.order)), flat)
    if x.dtype == np.bool_:
        table, updates = b.cast(table, np.int64), b.cast(updates, np.int64)
    if drops:
        table, rows = (
            b("Pad", table, b.constant([0, 0, 1, 0])),
            b("Where", w.fits, rows, b.constant(w.height)),
        )
    rows = b("Expand", b.reshape(rows, (flat[0], 1)), b.constant(flat))
    table = b.slice(b("ScatterElements", table, rows, updates, reduction=reduction), [0], [w.height])
    table = b.cast(table, np.bool_) if x.dtype == np.bool_ else table
    return b.transpose(b.reshape(table, [x.shape[axis] for axis in w.order]), np.argsort(w.order).tolist())


def _scatter(reduction: str) -> Rule:
    def rule(
        b: Builder,
        out: Any,
        x: Array,
        starts: Array,
        updates: Array,
        dimension_numbers: lax.ScatterDimensionNumbers,
        mode: lax.GatherScatterMode,
        **_: Any,
    ) -> str:
        numbers = dimension_numbers
        batched = dict(zip(numbers.operand_batching_dims, numbers.scatter_indices_batching_dims, strict=True))
        lengths = (updates.shape[axis] for axis in numbers.update_window_dims)
        units = (*numbers.inserted_window_dims, *batched)
        window = [1 if axis in units else next(lengths) for axis in range(len(x.shape))]
        w = _Windows(b, x.shape, window, starts, numbers.scatter_dims_to_operand_dims, batched)
        batch_axes = [axis for axis in range(len(updates.shape)) if axis not in numbers.update_window_dims]
        arranged = b.reshape(
            b.transpose(updates, [*batch_axes, *numbers.update_window_dims]), (*w.batch, *window)
        )
        written = _write(b, x, w, arranged, reduction, drops=mode != lax.GatherScatterMode.CLIP)
        return b.narrowed(written, x.dtype) if reduction in ("add", "mul") else written

    return rule


def _dynamic_update(b: Builder, out: Any, x: Array, update: Array, *starts: Array) -> str:
    axes = [axis for axis, extent in enumerate(x.shape) if update.shape[axis] < extent]
    if not axes:
        return update
    corner = Array.like(_stack(b, None, *(starts[axis] for axis in axes), axis=0), np.empty(len(axes), int))
    return _write(b, x, _Windows(b, x.shape, update.shape, corner, axes, {}), update, "none", drops=False)


def _split(b: Builder, out: Any, x: Array, sizes: Sequence[int], axis: int) -> list[str]:
    ends = itertools.accumulate(sizes)
    bounds = [([end - size], [end], [axis]) for end, size in zip(ends, sizes, strict=True)]
    return [b("Slice", x, *map(b.constant, part)) for part in bounds]


RULES: dict[str, Rule] = {
    "broadcast_in_dim": _broadcast,
    "concatenate": lambda b, out, *xs, dimension: b("Concat", *xs, axis=int(dimension)),
    "dynamic_slice": _dynamic_slice,
    "dynamic_update_slice": _dynamic_update,
    "gather": _gather,
    "iota": _iota,
    "pad": lambda b, out, x, value, padding_config: b.pad(x, x.shape, value, padding_config)[0],
    "reshape": _reshape,
    "rev": _reverse,
    "scatter": _scatter("none"),
    **{f"scatter{joint}{name}": _scatter(name) for name in ("add", "mul", "min", "max") for joint in "-_"},
    "slice": lambda b, out, x, start_indices, limit_indices, strides: b.slice(
        x, start_indices, limit_indices, strides
    ),
    "split": _split,
    "squeeze": lambda b, out, x, **_: b.reshape(x, out.shape),
    "stack": _stack,
    "tile": lambda b, out, x, reps: b("Tile", x, b.constant(reps)),
    "transpose": lambda b, out, x, permutation: b.transpose(x, permutation),
    "unstack": lambda b, out, x, axis: [
        b("Gather", x, b.constant(n), axis=axis) for n in range(x.shape[axis])
    ],
}
