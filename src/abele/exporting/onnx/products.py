"""JAX's matrix products, convolutions and pooling."""

import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from abele.exporting.onnx.arithmetic import Rule
from abele.exporting.onnx.builder import Array, Builder, Shape, held_as

Padding = Sequence[tuple[int, int]]


def _dot(b: Builder, out: Any, lhs: Array, rhs: Array, dimension_numbers: Any, **_: Any) -> str:
    matrices = []
    for side, (x, summed, batch) in enumerate(zip((lhs, rhs), *dimension_numbers, strict=True)):
        free = [axis for axis in range(len(x.shape)) if axis not in (*summed, *batch)]
        groups = (summed, free) if side else (free, summed)
        shape = [x.shape[axis] for axis in batch] + [math.prod(x.shape[axis] for axis in g) for g in groups]
        held = x if held_as(x.dtype) == held_as(out.dtype) else b.cast(x, held_as(out.dtype))
        matrices.append(b.reshape(b.transpose(held, [*batch, *groups[0], *groups[1]]), shape))
    return b.reshape(b("MatMul", *matrices), out.shape)


def _convolution(
    b: Builder,
    out: Any,
    lhs: Array,
    rhs: Array,
    window_strides: Shape,
    padding: Padding,
    lhs_dilation: Shape,
    rhs_dilation: Shape,
    dimension_numbers: lax.ConvDimensionNumbers,
    feature_group_count: int,
    batch_group_count: int,
    **_: Any,
) -> str:
    data = b.transpose(lhs, dimension_numbers.lhs_spec)
    shape = tuple(lhs.shape[axis] for axis in dimension_numbers.lhs_spec)
    if (groups := batch_group_count) > 1:
        # Groups of the batch become groups of channels.
        data = b.transpose(b.reshape(data, (groups, shape[0] // groups, -1)), (1, 0, 2))
        shape = (shape[0] // groups, groups * shape[1], *shape[2:])
        data = b.reshape(data, shape)
    # Conv itself neither crops nor spreads its input.
    manual = [
        (min(low, 0), min(high, 0), d - 1) for (low, high), d in zip(padding, lhs_dilation, strict=True)
    ]
    pads = np.array(padding).T.clip(0).ravel().tolist()
    data = b.pad(data, shape, b.constant(0, lhs.dtype), [(0, 0, 0), (0, 0, 0), *manual])[0]
    operands = [b.cast(x, np.float32) for x in (data, b.transpose(rhs, dimension_numbers.rhs_spec))]
    settings = {"strides": list(window_strides), "dilations": list(rhs_dilation), "pads": pads}
    result = b.cast(b("Conv", *operands, group=feature_group_count * groups, **settings), held_as(out.dtype))
    return b.transpose(result, np.argsort(dimension_numbers.out_spec).tolist())


def _pooling(op: str) -> Rule:
    """One axis after another, as a combination of shifted slices, which serves every type and geometry."""

    def rule(
        b: Builder,
        out: Any,
        x: Array,
        window_dimensions: Shape,
        window_strides: Shape,
        padding: Padding,
        base_dilation: Shape,
        window_dilation: Shape,
    ) -> str:
        is_float = jnp.issubdtype(x.dtype, jnp.floating)
        least, most = (-np.inf, np.inf) if is_float else (np.iinfo(x.dtype).min, np.iinfo(x.dtype).max)
        neutral = b.constant({"Add": 0, "Max": least, "Min": most}[op], x.dtype)
        config = [(*edges, d - 1) for edges, d in zip(padding, base_dilation, strict=True)]
        result = b.pad(x, x.shape, neutral, config)[0]
        axes = zip(out.shape, window_dimensions, window_strides, window_dilation, strict=True)
        for axis, (extent, taps, stride, dilation) in enumerate(axes):
            starts = range(0, taps * dilation, dilation)
            bounds = [([start], [start + (extent - 1) * stride + 1], [axis], [stride]) for start in starts]
            result, *others = (b("Slice", result, *map(b.constant, part)) for part in bounds)
            for other in others:
                result = b(op, result, other)
        return result

    return rule


RULES: dict[str, Rule] = {
    "conv_general_dilated": _convolution,
    "dot_general": _dot,
    "reduce_window_max": _pooling("Max"),
    "reduce_window_min": _pooling("Min"),
    "reduce_window_sum": _pooling("Add"),
}
