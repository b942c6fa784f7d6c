"""Casts to and from float8, and products of float8 operands, each scaled by a power of two."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from popxl import _float8, dtypes
from popxl._compiler.scope import Scope
from popxl._ir.gradients import no_gradient
from popxl._ir.locating import located
from popxl._ir.op import Op
from popxl._ir.primitive import Primitive
from popxl._ir.slots import Fault
from popxl._ir.spec import TensorSpec
from popxl._ir.tensor import Tensor
from popxl.errors import popart_exception, poplar_application_runtime_error
from popxl.ops._conv_arguments import conv_hints, conv_windows, transposed_geometry
from popxl.ops._rules import check_operands, memory_hint, required_tensor
from popxl.ops.convolution import CONV, CONV_TRANSPOSE, PadType
from popxl.ops.products import multiply, product_shape

__all__ = [
    "conv_pow2scaled",
    "conv_transpose_pow2scaled",
    "matmul_pow2scaled",
    "pow2scale_cast_from_fp8",
    "pow2scale_cast_to_fp8",
]


def _faults(op: Op) -> list[Fault]:
    if not op.graph.ir._options.throwIfLog2ScaleTensorNotInRange:
        return []
    return [
        Fault(poplar_application_runtime_error, "A float8 op's log2_scale is not in the range [-32, 32).", op)
    ]


def _factor(scope: Scope, op: Op, log2_scale: jax.Array) -> jax.Array:
    for fault in _faults(op):
        scope.count(fault, (log2_scale < -32) | (log2_scale >= 32))
    # Built from its bits, because `exp2` need not be exact.
    return lax.bitcast_convert_type((jnp.clip(log2_scale, -126, 127) + 127) << 23, jnp.float32)


def _scaled(name: str, infer: Callable[..., TensorSpec], compute: Callable[..., jax.Array]) -> Primitive:
    """The primitive for `compute(*operands) * 2 ** log2_scale` in float32, which is then rounded once."""

    def lower(scope: Scope, op: Op, *arrays: jax.Array) -> jax.Array:
        operands = [
            jnp.take(_float8.values(t.dtype), x, mode="clip") if t.dtype.is_float8 else x.astype(jnp.float32)
            for t, x in zip(op.inputs, arrays[:-1], strict=False)
        ]
        result = compute(*operands, **op.attrs) * _factor(scope, op, arrays[-1])
        target = op.output.dtype
        return result.astype(_float8.ENCODINGS[target]).view(jnp.uint8) if target.is_float8 else result

    return Primitive(
        name,
        lambda *inputs, **attrs: infer(*inputs[:-1], **attrs),
        lower,
        grad=no_gradient,
        contextual=True,
        slots=_faults,
        same_placement=False,
    )


def _cast_spec(t: Tensor, target: dtypes.dtype) -> TensorSpec:
    if t.dtype.is_float8 == target.is_float8:
        wanted = "float16 or float32" if target.is_float8 else "float8"
        raise popart_exception(
            f"Only {wanted} data can be scaled and cast to {target.name}, not {t.dtype.name}."
        )
    return TensorSpec(t.shape, target, t.meta_shape)


def _to_float16(unscaled: Primitive) -> Primitive:
    def infer(*operands: Tensor, **attrs: Any) -> TensorSpec:
        return TensorSpec(unscaled.infer(*operands, **attrs).shape, dtypes.float16)

    return _scaled(unscaled.name, infer, unscaled.lower)


CAST_TO_FLOAT8 = _scaled("Pow2ScaleThenCast", _cast_spec, lambda x, target: x)
CAST_FROM_FLOAT8 = _scaled("CastThenPow2Scale", _cast_spec, lambda x, target: x)
SCALED_MATMUL = _scaled(
    "MatMul", lambda lhs, rhs: TensorSpec(product_shape(lhs.shape, rhs.shape), dtypes.float16), multiply
)
SCALED_CONV = _to_float16(CONV)
SCALED_CONV_TRANSPOSE = _to_float16(CONV_TRANSPOSE)


def _check_scale(log2_scale: Tensor) -> None:
    if required_tensor(log2_scale, "log2_scale").rank != 0:
        raise ValueError(f"log2_scale must be a scalar tensor, not one of shape {log2_scale.shape}.")
    if log2_scale.dtype is not dtypes.int32:
        raise TypeError(f"log2_scale must be of type popxl.int32, not {log2_scale.dtype}.")


def _check_product(log2_scale: Tensor, **operands: Tensor) -> None:
    check_operands(**operands)
    for name, operand in operands.items():
        if not operand.dtype.is_float8:
            raise TypeError(
                f"`{name}` must be float8, not {operand.dtype}. Convert it with ops.pow2scale_cast_to_fp8."
            )
    _check_scale(log2_scale)


def _cast(primitive: Primitive, t: Tensor, log2_scale: Tensor, target: dtypes.dtype) -> Tensor:
    _check_scale(log2_scale)
    return primitive(t, log2_scale, target=target, name=f"{required_tensor(t).name}_{target.name}")


@located
def pow2scale_cast_to_fp8(t: Tensor, log2_scale: Tensor, data_type: dtypes.dtype) -> Tensor:
    """`t * 2 ** log2_scale`, of the same shape, rounded to a float8 type. Overflow gives NaN.

    `log2_scale` is an int32 scalar, and a run fails if it is outside `[-32, 32)`. No gradient may
    reach the result. Both hold for every float8 op.
    """
    if data_type not in _float8.ENCODINGS:
        raise TypeError(f"`data_type` must be popxl.float8_143 or popxl.float8_152, not {data_type}.")
    return _cast(CAST_TO_FLOAT8, t, log2_scale, data_type)


@located
def pow2scale_cast_from_fp8(t: Tensor, log2_scale: Tensor, data_type: dtypes.dtype) -> Tensor:
    """Float8 `t` times `2 ** log2_scale`, of the same shape, as float16 or float32.

    It multiplies, as `pow2scale_cast_to_fp8` does, so a round trip negates the scale.
    """
    if data_type not in (dtypes.float16, dtypes.float32):
        raise TypeError(f"`data_type` must be popxl.float16 or popxl.float32, not {data_type}.")
    return _cast(CAST_FROM_FLOAT8, t, log2_scale, data_type)


@located
def matmul_pow2scaled(
    lhs: Tensor, rhs: Tensor, log2_scale: Tensor, available_memory_proportion: float | None = None
) -> Tensor:
    """`matmul` of float8 operands, with its shapes, times `2 ** log2_scale`, as float16."""
    _check_product(log2_scale, lhs=lhs, rhs=rhs)
    hints = {"available_memory_proportion": memory_hint(available_memory_proportion)}
    return SCALED_MATMUL(lhs, rhs, log2_scale, hints=hints)


@located
def conv_pow2scaled(
    t: Tensor,
    weight: Tensor,
    log2_scale: Tensor,
    stride: Sequence[int] | None = (1, 1),
    padding: Sequence[int] | None = (0, 0, 0, 0),
    dilation: Sequence[int] | None = (1, 1),
    groups: int = 1,
    pad_type: PadType = "not_set",
    available_memory_proportions: Sequence[float] | None = None,
    enable_conv_dithering: Sequence[int] | None = None,
) -> Tensor:
    """`conv` of float8 operands, with its shapes and settings, times `2 ** log2_scale`, as float16."""
    _check_product(log2_scale, t=t, weight=weight)
    sliding = conv_windows(t, weight, stride, padding, dilation, pad_type)
    hints = conv_hints(available_memory_proportions, None, enable_conv_dithering)
    return SCALED_CONV(t, weight, log2_scale, sliding=sliding, groups=int(groups), hints=hints)


@located
def conv_transpose_pow2scaled(
    t: Tensor,
    weight: Tensor,
    log2_scale: Tensor,
    stride: Sequence[int] | None = (1, 1),
    padding: Sequence[int] | None = (0, 0, 0, 0),
    dilation: Sequence[int] | None = (1, 1),
    groups: int = 1,
    pad_type: PadType = "not_set",
    output_padding: Sequence[int] | None = (),
    output_shape: Sequence[int] | None = (),
    available_memory_proportions: Sequence[float] | None = None,
    enable_conv_dithering: Sequence[int] | None = None,
) -> Tensor:
    """`conv_transpose` of float8 operands, with its shapes, times `2 ** log2_scale`, as float16."""
    _check_product(log2_scale, t=t, weight=weight)
    geometry = transposed_geometry(
        t, weight, stride, padding, dilation, pad_type, output_padding, output_shape
    )
    hints = conv_hints(available_memory_proportions, None, enable_conv_dithering)
    return SCALED_CONV_TRANSPOSE(t, weight, log2_scale, **geometry, groups=int(groups), hints=hints)
