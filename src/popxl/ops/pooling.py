"""The average or the maximum of each position of a sliding window."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, Literal, get_args

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from popxl._ir.gradients import derived, linear
from popxl._ir.locating import located
from popxl._ir.primitive import Primitive
from popxl._ir.spec import Shape, TensorSpec
from popxl._ir.tensor import Tensor
from popxl.errors import popart_exception
from popxl.ops._rules import check_choice, required_tensor
from popxl.ops._sliding import PadType, Window, Windows, check_fits, filled, windows
from popxl.ops.arithmetic import divide

__all__ = ["average_pool", "max_pool"]

_WHOLE = Window(size=1, stride=1, dilation=1, before=0, after=0)
# Slices are faster than a gather, but each is compiled separately.
_MOST_UNROLLED_TAPS = 16


def _pooled_spec(t: Tensor, sliding: Windows, extents: Shape, unsupported: str | None) -> TensorSpec:
    return TensorSpec((*t.shape[:2], *extents), t.dtype)


def _checked(pool: Callable[[jax.Array, Windows], jax.Array]) -> Callable[..., jax.Array]:
    def lower(x: jax.Array, sliding: Windows, extents: Shape, unsupported: str | None) -> jax.Array:
        if unsupported:
            raise popart_exception(f"Pooling supports only the default of `{unsupported}`.")
        check_fits(x.shape, sliding)
        return pool(x, sliding)

    return lower


def _reduce(x: jax.Array, sliding: Windows, initial: Any, combine: Callable[..., jax.Array]) -> jax.Array:
    sizes, strides, dilations, before, after = zip(_WHOLE, _WHOLE, *sliding, strict=True)
    padding = list(zip(before, after, strict=True))
    return lax.reduce_window(x, x.dtype.type(initial), combine, sizes, strides, padding, None, dilations)


def _members(window: Window, extent: int) -> np.ndarray:
    """The index in the padded axis of each element of each position, as `(size, positions)`."""
    starts = np.arange(window.positions(extent)) * window.stride
    return np.arange(window.size)[:, None] * window.dilation + starts


def _average(x: jax.Array, sliding: Windows) -> jax.Array:
    count = jnp.ones((), x.dtype)
    for window, extent in zip(sliding, x.shape[2:], strict=True):
        members = _members(window, extent) - window.before
        real = ((members >= 0) & (members < extent)).sum(0)
        count = count[..., None] * np.maximum(real, 1).astype(x.dtype)
    return divide(_reduce(x, sliding, 0, lax.add), count)


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def _maximum(x: jax.Array, sliding: Windows) -> jax.Array:
    return _reduce(
        x, sliding, -np.inf if jnp.issubdtype(x.dtype, jnp.floating) else np.iinfo(x.dtype).min, lax.max
    )


def _taps(x: jax.Array, axis: int, window: Window, fill: float) -> jax.Array:
    """What each element of `window` meets along `axis`, stacked on a new first axis."""
    extent = x.shape[axis]
    padding = [(window.before, window.after, 0) if index == axis else (0, 0, 0) for index in range(x.ndim)]
    padded = lax.pad(x, x.dtype.type(fill), padding)
    if window.size > _MOST_UNROLLED_TAPS:
        return jnp.moveaxis(jnp.take(padded, _members(window, extent), axis, mode="clip"), axis, 0)
    return jnp.stack([padded[(slice(None),) * axis + (window.tap(i, extent),)] for i in range(window.size)])


@_maximum.defjvp
def _maximum_jvp(
    sliding: Windows, primals: tuple[jax.Array], tangents: tuple[jax.Array]
) -> tuple[jax.Array, jax.Array]:
    """Every tied maximum counts in full, where JAX's own rule picks one. It goes one axis at a time."""
    (x,), (dx,) = primals, tangents
    for axis, window in enumerate(sliding, start=2):
        taps = _taps(x, axis, window, -np.inf)
        x = taps.max(0)
        dx = jnp.where(taps == x, _taps(dx, axis, window, 0), 0).sum(0)
    return x, dx


AVERAGE_POOL = Primitive("AveragePool", _pooled_spec, _checked(_average), grad=linear, widen=True)
MAX_POOL = Primitive("MaxPool", _pooled_spec, _checked(_maximum), grad=derived(0), widen=True)


def _geometry(
    t: Tensor,
    kernel_size: Sequence[int],
    stride: Sequence[int] | None,
    padding: Sequence[int] | None,
    out_pads: Sequence[int] | None,
    dilation: Sequence[int] | None,
    in_dilations: Sequence[int] | None,
    auto_pad: PadType,
    ceil_mode: bool,
) -> dict[str, Any]:
    check_choice("auto_pad", auto_pad, get_args(PadType), KeyError)
    kernel = tuple(map(int, kernel_size))
    n = len(kernel)
    if n != required_tensor(t).rank - 2 or min(kernel, default=0) < 1:
        raise popart_exception(
            f"`kernel_size` needs a positive entry for each spatial axis of {t.shape}, which is "
            f"(N, C, *spatial), not {kernel}."
        )
    spacings, extras = filled(in_dilations, n, 1), filled(out_pads, n, 0)
    sliding, extents = [], []
    for axis, window in enumerate(windows(kernel, stride, dilation, padding)):
        extent = spacings[axis] * (t.shape[2 + axis] - 1) + 1
        window = window.padded_for(extent, auto_pad)
        if ceil_mode and auto_pad == "not_set":
            shortfall = (window.reach - extent - window.before - window.after) % window.stride
            window = window._replace(after=window.after + shortfall)
        sliding.append(window)
        extents.append(window.positions(extent) + extras[axis])
    unsupported = "out_pads" if any(extras) else "in_dilations" if set(spacings) != {1} else None
    return {"sliding": tuple(sliding), "extents": tuple(extents), "unsupported": unsupported}


@located
def average_pool(
    t: Tensor,
    kernel_size: Sequence[int],
    stride: Sequence[int] | None = None,
    padding: Sequence[int] | None = None,
    out_pads: Sequence[int] | None = None,
    dilation: Sequence[int] | None = None,
    in_dilations: Sequence[int] | None = None,
    auto_pad: PadType = "not_set",
    ceil_mode: bool = False,
) -> Tensor:
    """The mean `(N, C, *out)` of each window over data `(N, C, *spatial)`. Padding is not counted.

    Args:
        stride: By default 1, not the kernel size.
        padding, dilation, auto_pad: As for `conv`, where the last is `pad_type`.
        out_pads, in_dilations: Only their defaults, zeros and ones, can be compiled.
        ceil_mode: Keep a last window that overhangs the end.
    """
    settings = (stride, padding, out_pads, dilation, in_dilations, auto_pad, ceil_mode)
    return AVERAGE_POOL(t, **_geometry(t, kernel_size, *settings))


@located
def max_pool(
    t: Tensor,
    kernel_size: Sequence[int],
    stride: Sequence[int] | None = None,
    padding: Sequence[int] | None = None,
    out_pads: Sequence[int] | None = None,
    dilation: Sequence[int] | None = None,
    in_dilations: Sequence[int] | None = None,
    auto_pad: PadType = "not_set",
    ceil_mode: bool = False,
    storage_order: Literal["row", "column"] = "row",
) -> Tensor:
    """The maximum `(N, C, *out)` of each window over `(N, C, *spatial)`, set out as for `average_pool`.

    Every tied maximum gets the whole gradient of its window. `storage_order` must be `"row"`.
    """
    if storage_order != "row":
        error = popart_exception if storage_order == "column" else KeyError
        raise error(f"`storage_order` must be 'row', not {storage_order!r}.")
    settings = (stride, padding, out_pads, dilation, in_dilations, auto_pad, ceil_mode)
    return MAX_POOL(t, **_geometry(t, kernel_size, *settings))
