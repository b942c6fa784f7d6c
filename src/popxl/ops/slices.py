"""Cutting tensors at places known when the graph is built, and joining them."""

import builtins
from collections.abc import Iterable, Sequence
from itertools import accumulate

import jax
from jax import lax

from popxl._compiler.in_place import settled
from popxl._ir.gradients import linear, no_gradient
from popxl._ir.locating import located
from popxl._ir.primitive import Primitive
from popxl._ir.spec import Shape, TensorSpec
from popxl._ir.tensor import Tensor
from popxl.errors import popart_exception
from popxl.ops._rules import checked_axis, listed, required_tensor, with_extent

__all__ = ["concat", "concat_", "slice", "slice_", "split", "subsample"]

Bounds = int | Iterable[int | None] | None
# The positions that are taken along each axis.
Ranges = tuple[range, ...]


def _sliced(t: Tensor, ranges: Ranges) -> TensorSpec:
    return TensorSpec(tuple(map(len, ranges)), t.dtype)


def _ascending(ranges: Ranges) -> tuple[list[int], list[int], list[int], list[int]]:
    """The starts, stops and steps that take the same positions in rising order, and the axes to reverse."""
    rising = [(r if r.step > 0 else r[::-1]) or range(0) for r in ranges]
    return (
        [r.start for r in rising],
        [r[-1] + 1 if r else 0 for r in rising],
        [r.step for r in rising],
        [axis for axis, r in enumerate(ranges) if r.step < 0],
    )


def _slice(x: jax.Array, ranges: Ranges) -> jax.Array:
    starts, stops, steps, backward = _ascending(ranges)
    return lax.rev(lax.slice(x, starts, stops, steps), backward)


def _unslice(new: jax.Array, old: jax.Array, ranges: Ranges) -> list[jax.Array]:
    starts, stops, steps, backward = _ascending(ranges)
    new = lax.rev(new, backward)
    if all(step == 1 for step in steps):
        return [lax.dynamic_update_slice(old, settled(new), starts)]
    return [old.at[tuple(map(builtins.slice, starts, stops, steps))].set(new)]


def _joined(*ts: Tensor, axis: int) -> TensorSpec:
    if any(t.dtype is not ts[0].dtype for t in ts):
        found = ", ".join(t.dtype.name for t in ts)
        raise TypeError(f"All inputs to a concat operation must have the same type: {found}.")
    axis = checked_axis(axis, ts[0].rank)
    if len({(t.rank, t.shape[:axis], t.shape[axis + 1 :]) for t in ts}) > 1:
        raise popart_exception(f"The inputs of concat may differ in shape only on axis {axis}.")
    return TensorSpec(with_extent(ts[0].shape, axis, sum(t.shape[axis] for t in ts)), ts[0].dtype)


def _concat(*xs: jax.Array, axis: int) -> jax.Array:
    return lax.concatenate(xs, axis % xs[0].ndim)


def _parts(t: Tensor, lengths: Shape, axis: int) -> list[TensorSpec]:
    if sum(lengths) != t.shape[axis] or any(length < 0 for length in lengths):
        raise popart_exception(f"Parts of lengths {lengths} do not make up the extent {t.shape[axis]}.")
    return [TensorSpec(with_extent(t.shape, axis, length), t.dtype) for length in lengths]


def _split(x: jax.Array, lengths: Sequence[int], axis: int) -> list[jax.Array]:
    ends = accumulate(lengths)
    return [lax.slice_in_dim(x, end - n, end, axis=axis) for end, n in zip(ends, lengths, strict=True)]


SLICE = Primitive("Slice", _sliced, _slice, grad=linear)
SLICE_ = SLICE.as_view(_unslice, grad=no_gradient)
SUBSAMPLE = Primitive("Subsample", _sliced, _slice, grad=linear)
CONCAT = Primitive(
    "Concat",
    _joined,
    _concat,
    grad=lambda op, dy: split(dy, [t.shape[op.attrs["axis"]] for t in op.inputs], op.attrs["axis"]),
)
CONCAT_ = CONCAT.as_view(
    lambda new, *olds, axis: _split(new, [old.shape[axis] for old in olds], axis), grad=CONCAT.grad
)
SPLIT = Primitive("Split", _parts, _split, grad=linear, named_after_input=True)


def _apply_slice(primitive: Primitive, t: Tensor, **arguments: Bounds) -> Tensor:
    ranges = [range(extent) for extent in required_tensor(t).shape]
    given = {name: listed(value) for name, value in arguments.items() if value is not None}
    if given.keys() <= {"axis"}:
        return t
    count, *other_counts = {len(values) for values in given.values()}
    if other_counts:
        raise ValueError(f"The arguments of a slice must have the same length, unlike {given}.")
    bounds = (given.get(name, [None] * count) for name in ("start", "stop", "step"))
    for axis, *triple in zip(given.get("axis", range(count)), *bounds, strict=True):
        axis = checked_axis(axis, t.rank)
        ranges[axis] = ranges[axis][builtins.slice(*triple)]
    return primitive(t, ranges=tuple(ranges))


@located
def slice(
    t: Tensor,
    start: Bounds = None,
    stop: Bounds = None,
    step: Bounds = None,
    axis: int | Iterable[int] | None = None,
) -> Tensor:
    """A copy of `start[i]:stop[i]:step[i]` along each `axis[i]`, by default the leading axes.

    The bounds mean what they do in Python, and the rank is kept. With no bounds, it returns `t` itself.
    """
    return _apply_slice(SLICE, t, start=start, stop=stop, step=step, axis=axis)


@located
def slice_(
    t: Tensor,
    start: Bounds = None,
    stop: Bounds = None,
    step: Bounds = None,
    axis: int | Iterable[int] | None = None,
) -> Tensor:
    """`slice` as a view of `t`. It cannot be differentiated."""
    return _apply_slice(SLICE_, t, start=start, stop=stop, step=step, axis=axis)


@located
def subsample(t: Tensor, strides: int | Iterable[int]) -> Tensor:
    """A copy of `t[::strides[0], ::strides[1], ...]`. Further axes are kept whole."""
    steps = [int(stride) for stride in listed(strides)]
    if len(steps) > required_tensor(t).rank:
        raise ValueError(f"There are {len(steps)} strides for a tensor of rank {t.rank}.")
    if any(step < 1 for step in steps):
        raise popart_exception(f"The strides of subsample must be positive, unlike {steps}.")
    steps += [1] * (t.rank - len(steps))
    return SUBSAMPLE(t, ranges=tuple(range(0, n, step) for n, step in zip(t.shape, steps, strict=True)))


def _at_least_one(ts: Iterable[Tensor]) -> list[Tensor]:
    if not (ts := list(ts)):
        raise ValueError("concat needs at least one tensor.")
    return ts


@located
def concat(ts: Iterable[Tensor], axis: int = 0) -> Tensor:
    """A copy of `ts` joined along `axis`, the only one on which their shapes may differ."""
    return CONCAT(*_at_least_one(ts), axis=axis)


@located
def concat_(ts: Iterable[Tensor], axis: int = 0) -> Tensor:
    """`concat` as a view: a write to the result lands in each of `ts`."""
    return CONCAT_(*_at_least_one(ts), axis=axis)


@located
def split(t: Tensor, splits: int | Iterable[int], axis: int = 0) -> list[Tensor]:
    """Copies of consecutive parts of `t` along `axis`. `splits` is their number, or lists their lengths."""
    axis = checked_axis(axis, required_tensor(t).rank)
    if not isinstance(splits, Iterable):
        if splits < 1 or t.shape[axis] % splits:
            raise ValueError(f"Axis {axis} of {t} cannot be split into {splits} equal parts.")
        splits = [t.shape[axis] // splits] * splits
    return list(SPLIT.apply(t, lengths=tuple(map(int, splits)), axis=axis).outputs)
