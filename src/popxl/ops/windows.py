"""Reading and writing a window whose position is known only at run time."""

from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from popxl._compiler.in_place import settled
from popxl._ir.gradients import GradOp
from popxl._ir.locating import located
from popxl._ir.primitive import Primitive
from popxl._ir.spec import Shape, TensorSpec
from popxl._ir.tensor import Tensor
from popxl.errors import popart_exception
from popxl.ops._rules import like_input, listed, required_tensor
from popxl.ops.copies import init
from popxl.ops.shapes import RESHAPE
from popxl.ops.utils import handle_negative_axis

__all__ = ["dynamic_slice", "dynamic_update", "dynamic_update_"]

Corner = list[jax.Array]


def _window_shape(shape: Shape, axes: Shape, sizes: Shape) -> Shape:
    lengths = dict(zip(axes, sizes, strict=False))
    return tuple(lengths.get(axis, extent) for axis, extent in enumerate(shape))


def _corner(shape: Shape, index: jax.Array, axes: Shape, sizes: Shape) -> Corner:
    """Where the window starts on every axis."""
    if not index.size == len(sizes) == len(axes) == len(set(axes) & set(range(len(shape)))):
        raise popart_exception(
            f"A window on shape {shape} needs distinct axes, each with a size and an index, but has "
            f"axes {axes}, sizes {sizes} and an index of shape {index.shape}."
        )
    starts = dict(zip(axes, index.astype(jnp.uint32).ravel(), strict=True))
    return [starts[axis] % extent if axis in starts else jnp.uint32(0) for axis, extent in enumerate(shape)]


def _wrapping_axes(shape: Shape, window: Shape, axes: Shape) -> list[int]:
    if any(length > extent for length, extent in zip(window, shape, strict=True)):
        raise popart_exception(f"A window of shape {window} is larger than the tensor's {shape}.")
    return [axis for axis in axes if window[axis] > 1]


# A window that wraps round has a part in the last place where it would fit, and a part at the start.
# Both are always visited, since XLA would copy the whole tensor for a conditional.
def _read(x: jax.Array, index: jax.Array, axes: Shape, sizes: Shape) -> jax.Array:
    window = _window_shape(x.shape, axes, sizes)

    def read(corner: Corner, wrapping: list[int]) -> jax.Array:
        if not wrapping:
            return lax.dynamic_slice(x, corner, window)
        axis, *others = wrapping
        last = jnp.minimum(corner[axis], x.shape[axis] - window[axis])
        parts = [read(_moved(corner, axis, start), others) for start in (last, jnp.uint32(0))]
        return lax.dynamic_slice_in_dim(lax.concatenate(parts, axis), corner[axis] - last, window[axis], axis)

    return read(_corner(x.shape, index, axes, sizes), _wrapping_axes(x.shape, window, axes))


def _write(x: jax.Array, index: jax.Array, update: jax.Array, axes: Shape, sizes: Shape) -> jax.Array:
    corner, window = _corner(x.shape, index, axes, sizes), _window_shape(x.shape, axes, sizes)
    if window not in (update.shape, (1, *update.shape)):
        raise popart_exception(f"An update of shape {update.shape} does not fill the window {window}.")
    update = update.reshape(window)
    # Each part's corner, and which of its elements are in the window; None for all.
    parts: list[tuple[Corner, jax.Array | None]] = [(corner, None)]
    for axis in _wrapping_axes(x.shape, window, axes):
        last = jnp.minimum(corner[axis], x.shape[axis] - window[axis])
        overrun = corner[axis] - last
        twice = lax.concatenate([update, update], axis)
        update = lax.dynamic_slice_in_dim(twice, window[axis] - overrun, window[axis], axis)
        wraps = lax.broadcasted_iota(jnp.uint32, window, axis) < overrun
        parts = [
            (_moved(place, axis, start), side if inside is None else inside & side)
            for place, inside in parts
            for start, side in ((last, ~wraps), (jnp.uint32(0), wraps))
        ]
    for place, inside in parts:
        part = update if inside is None else lax.select(inside, update, lax.dynamic_slice(x, place, window))
        x = lax.dynamic_update_slice(x, *settled((part, place)))
    return x


def _moved(corner: Corner, axis: int, start: jax.Array) -> Corner:
    return [*corner[:axis], start, *corner[axis + 1 :]]


def _read_grad(op: GradOp, dy: Tensor) -> Tensor:
    t, index = op.inputs
    return DYNAMIC_UPDATE(init(t.shape, dy.dtype), index, dy, **op.attrs)


def _write_grad(op: GradOp, dy: Tensor) -> tuple[Tensor, None, Tensor]:
    _, index, update = op.inputs
    window = DYNAMIC_SLICE(dy, index, **op.attrs)
    outside = DYNAMIC_UPDATE(dy, index, init(window.shape, dy.dtype), **op.attrs)
    return outside, None, RESHAPE(window, shape=update.shape)


DYNAMIC_SLICE = Primitive(
    "DynamicSlice",
    lambda t, index, axes, sizes: TensorSpec(_window_shape(t.shape, axes, sizes), t.dtype),
    _read,
    grad=_read_grad,
)
DYNAMIC_UPDATE = Primitive("DynamicUpdate", like_input, _write, grad=_write_grad)
DYNAMIC_UPDATE_ = DYNAMIC_UPDATE.as_modifier()


def _settings(t: Tensor, axes: Iterable[int], sizes: Iterable[int], no_overlap: bool) -> dict[str, Any]:
    return {
        "axes": tuple(handle_negative_axis(required_tensor(t), int(axis)) for axis in listed(axes)),
        "sizes": tuple(map(int, listed(sizes))),
        "hints": {"no_overlap": no_overlap},
    }


@located
def dynamic_slice(
    t: Tensor, index: Tensor, axes: Iterable[int], sizes: Iterable[int], no_overlap: bool
) -> Tensor:
    """A copy of the window of `t` that starts at `index[i]` and has length `sizes[i]` on each `axes[i]`.

    `index` has any shape with `len(axes)` elements. Other axes are kept whole. A window that runs
    past the end of an axis wraps round. `no_overlap` is only recorded.
    """
    return DYNAMIC_SLICE(t, index, **_settings(t, axes, sizes, no_overlap))


@located
def dynamic_update(
    t: Tensor, index: Tensor, t_update: Tensor, axes: Iterable[int], sizes: Iterable[int], no_overlap: bool
) -> Tensor:
    """A copy of `t` with `t_update` in the window that `dynamic_slice` would read.

    `t_update` has the shape of the window, of which a leading 1 may be left out.
    """
    return DYNAMIC_UPDATE(t, index, t_update, **_settings(t, axes, sizes, no_overlap))


@located
def dynamic_update_(
    t: Tensor, index: Tensor, t_update: Tensor, axes: Iterable[int], sizes: Iterable[int], no_overlap: bool
) -> Tensor:
    """`dynamic_update` written into `t`, at the cost of the window alone. Returns an alias of `t`."""
    return DYNAMIC_UPDATE_(t, index, t_update, **_settings(t, axes, sizes, no_overlap))
