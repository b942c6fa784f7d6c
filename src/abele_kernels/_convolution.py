"""Convolution and its two gradients, for `x (N, C, *spatial)`, `weight (M, C / groups, *kernel)` and
`y (N, M, *positions)`.

Each function computes one of the three from the others, accumulating floats in at least float32. Native code
serves float32 and float16 over one to three spatial axes; XLA's convolution serves everything else.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from abele_kernels import _native
from abele_kernels._products import Array
from abele_kernels._selection import PLAIN_JAX, cpu_kernel, dispatch

Shape = tuple[int, ...]

# kLargestSetting of csrc/conv/handler.cc.
_LARGEST_NATIVE_SETTING = 2**24


class ConvGeometry(NamedTuple):
    """Along each spatial axis, position `o` of `y` meets `o * stride + tap * dilation - before` of `x`.

    Outside its extents `x` is zero, so the extents of `y` decide the padding at the far end.
    """

    stride: Shape
    dilation: Shape
    before: Shape
    groups: int = 1


def convolve(x: Array, weight: Array, positions: Shape, geometry: ConvGeometry) -> jax.Array:
    """`y`, with these spatial extents."""
    shape = (*x.shape[:1], *weight.shape[:1], *positions)
    _check_shapes(x.shape, weight.shape, shape, geometry)
    return _compute("y", x, weight, shape, geometry)


def conv_data_gradient(dy: Array, weight: Array, spatial: Shape, geometry: ConvGeometry) -> jax.Array:
    """The gradient of an `x` with these spatial extents, which is the transposed convolution of `dy`."""
    shape = (*dy.shape[:1], *(channels * geometry.groups for channels in weight.shape[1:2]), *spatial)
    _check_shapes(shape, weight.shape, dy.shape, geometry)
    return _compute("x", dy, weight, shape, geometry)


def conv_weight_gradient(x: Array, dy: Array, kernel: Shape, geometry: ConvGeometry) -> jax.Array:
    """The gradient of a weight with this kernel.

    In native code, a channel of `x` that is not finite somewhere may give NaN for every tap of that channel.
    """
    shape = (*dy.shape[1:2], *(channels // max(geometry.groups, 1) for channels in x.shape[1:2]), *kernel)
    _check_shapes(x.shape, shape, dy.shape, geometry)
    return _compute("weight", x, dy, shape, geometry)


def _check_shapes(x: Shape, weight: Shape, y: Shape, geometry: ConvGeometry) -> None:
    stride, dilation, before, groups = geometry
    if not len(stride) == len(dilation) == len(before) or min((*stride, *dilation, groups)) < 1:
        raise ValueError(
            f"{geometry} must have positive groups, and a positive stride and dilation per axis."
        )
    fits = len(x) == len(weight) == len(y) == 2 + len(stride)
    if not fits or y[:2] != (x[0], weight[0]) or x[1] != groups * weight[1] or weight[0] % groups:
        raise ValueError(
            f"With {len(stride)} spatial axes and {groups} groups, x must be (N, C, *spatial), the weight "
            f"(M, C / groups, *kernel) and y (N, M, *positions), but they are {x}, {weight} and {y}."
        )


def _compute(result: str, first: Array, second: Array, shape: Shape, geometry: ConvGeometry) -> jax.Array:
    if first.dtype != second.dtype:
        raise TypeError(f"A convolution needs operands of one type, not {first.dtype} and {second.dtype}.")
    settings = (*geometry.stride, *geometry.dilation, *geometry.before)
    is_native = (
        first.dtype in (np.float16, np.float32)
        and 1 <= len(geometry.stride) <= 3
        and 0 not in (*first.shape, *second.shape, *shape)
        and max(map(abs, settings)) <= _LARGEST_NATIVE_SETTING
    )
    return _dispatch(first, second, result, shape, geometry, cpu_kernel() if is_native else PLAIN_JAX)


@functools.partial(jax.jit, static_argnums=(2, 3, 4, 5), inline=True)
def _dispatch(
    first: jax.Array, second: jax.Array, result: str, shape: Shape, geometry: ConvGeometry, kernel: str
) -> jax.Array:
    def plain(*operands: jax.Array) -> jax.Array:
        widened = [a.astype(jnp.float32) if a.dtype == jnp.float16 else a for a in operands]
        return _PLAIN[result](*widened, shape, geometry).astype(first.dtype)

    settings = {name: np.array(value, np.int64)[()] for name, value in geometry._asdict().items()}
    return dispatch((first, second), plain, _native.CONVOLUTION, kernel, result=result, **settings)


def _correlate(
    data: jax.Array, factor: jax.Array, shape: Shape, geometry: ConvGeometry, spacing: Shape, **grouping: Any
) -> jax.Array:
    """XLA's convolution of `data`, spread out by `spacing`, and padded at the far end to give `shape`."""
    stride, dilation, before, _ = geometry
    reach = (np.array(shape[2:]) - 1) * stride + (np.array(factor.shape[2:]) - 1) * dilation + 1
    after = reach - np.maximum((np.array(data.shape[2:]) - 1) * spacing + 1, 0) - before
    padding = list(zip(before, after.tolist(), strict=True))
    return lax.conv_general_dilated(
        data, factor, stride, padding, spacing, dilation, precision=lax.Precision.HIGHEST, **grouping
    )


def _plain_y(x: jax.Array, weight: jax.Array, shape: Shape, geometry: ConvGeometry) -> jax.Array:
    ones = (1,) * len(geometry.stride)
    return _correlate(x, weight, shape, geometry, ones, feature_group_count=geometry.groups)


def _plain_x(dy: jax.Array, weight: jax.Array, shape: Shape, geometry: ConvGeometry) -> jax.Array:
    stride, dilation, before, groups = geometry
    rows, kernel = len(weight) // groups, weight.shape[2:]
    swapped = weight.reshape(groups, rows, *weight.shape[1:]).swapaxes(1, 2).reshape(shape[1], rows, *kernel)
    flipped = jnp.flip(swapped, range(2, weight.ndim))
    full = tuple((size - 1) * d - b for size, d, b in zip(kernel, dilation, before, strict=True))
    unstrided = ConvGeometry((1,) * len(stride), dilation, full)
    return _correlate(dy, flipped, shape, unstrided, stride, feature_group_count=groups)


def _plain_weight(x: jax.Array, dy: jax.Array, shape: Shape, geometry: ConvGeometry) -> jax.Array:
    """`dy` is the kernel, and the images are the channels that are summed."""
    stride, dilation, before, groups = geometry
    swapped = (1, 0, *range(2, x.ndim))
    axes = lax.ConvDimensionNumbers(swapped, swapped, swapped)
    ones = (1,) * len(stride)
    return _correlate(
        x,
        dy,
        shape,
        ConvGeometry(dilation, stride, before),
        ones,
        dimension_numbers=axes,
        batch_group_count=groups,
    )


_PLAIN: dict[str, Callable[..., jax.Array]] = {"y": _plain_y, "x": _plain_x, "weight": _plain_weight}
