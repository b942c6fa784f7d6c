"""Convolution and its transpose, over one to three spatial axes."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from abele_kernels import ConvGeometry, conv_data_gradient, conv_weight_gradient, convolve
from popxl import dtypes
from popxl._compiler.scope import widened
from popxl._ir.gradients import GradOp
from popxl._ir.locating import located
from popxl._ir.primitive import Primitive
from popxl._ir.spec import Shape, TensorSpec
from popxl._ir.tensor import Tensor
from popxl.errors import popart_exception
from popxl.ops._conv_arguments import conv_hints, conv_windows, transposed_geometry
from popxl.ops._sliding import PadType, Windows, check_fits, output_extents, transposed_extents

__all__ = ["PadType", "conv", "conv_transpose"]


def _conv_spec(t: Tensor, weight: Tensor, sliding: Windows, groups: int) -> TensorSpec:
    if groups < 1 or weight.shape[1] * groups != t.shape[1]:
        raise popart_exception(
            f"Data with {t.shape[1]} channels does not make {groups} groups of {weight.shape[1]}. "
            "The weight must be (out channels, in channels / groups, *kernel)."
        )
    return TensorSpec((t.shape[0], weight.shape[0], *output_extents(t.shape, sliding)), t.dtype)


def _geometry(sliding: Windows, groups: int) -> ConvGeometry:
    _, stride, dilation, before, _ = zip(*sliding, strict=True)
    return ConvGeometry(stride, dilation, before, groups)


def _alike(first: jax.Array, second: jax.Array) -> tuple[jax.Array, jax.Array]:
    # The kernels widen a pair of float16 operands themselves, a tile at a time.
    return (
        (first, second) if first.dtype == second.dtype == jnp.float16 else (widened(first), widened(second))
    )


def _check_divides(channels: int, groups: int) -> None:
    if channels % groups:
        raise popart_exception(f"The weight's {channels} channels do not make {groups} equal groups.")


def _conv(x: jax.Array, weight: jax.Array, sliding: Windows, groups: int) -> jax.Array:
    check_fits(x.shape, sliding)
    _check_divides(len(weight), groups)
    return convolve(*_alike(x, weight), output_extents(x.shape, sliding), _geometry(sliding, groups))


def _data_grad(
    dy: jax.Array, weight: jax.Array, sliding: Windows, groups: int, like: TensorSpec
) -> jax.Array:
    return conv_data_gradient(*_alike(dy, weight), like.shape[2:], _geometry(sliding, groups))


def _weight_grad(x: jax.Array, dy: jax.Array, sliding: Windows, groups: int, like: TensorSpec) -> jax.Array:
    operands = _alike(x, dy) if like.dtype is dtypes.float16 else (widened(x), widened(dy))
    return conv_weight_gradient(*operands, like.shape[2:], _geometry(sliding, groups))


def _settings(op: GradOp) -> dict[str, Any]:
    return {"sliding": op.attrs["sliding"], "groups": op.attrs["groups"], "hints": op.forward.hints}


# Each of these three ops is linear in either operand, and its gradients are the other two.
def _grad_of_conv(op: GradOp, dy: Tensor) -> list[Tensor]:
    (x, weight), settings = op.inputs, _settings(op)
    return [DATA_GRAD(dy, weight, like=x.spec, **settings), WEIGHT_GRAD(x, dy, like=weight.spec, **settings)]


def _grad_of_data_grad(op: GradOp, seed: Tensor) -> list[Tensor]:
    (dy, weight), settings = op.inputs, _settings(op)
    return [CONV(seed, weight, **settings), WEIGHT_GRAD(seed, dy, like=weight.spec, **settings)]


def _grad_of_weight_grad(op: GradOp, seed: Tensor) -> list[Tensor]:
    (x, dy), settings = op.inputs, _settings(op)
    return [DATA_GRAD(dy, seed, like=x.spec, **settings), CONV(x, seed, **settings)]


def _given_spec(*_: Tensor, like: TensorSpec, **__: Any) -> TensorSpec:
    return like


def _conv_transpose_spec(
    t: Tensor, weight: Tensor, sliding: Windows, groups: int, leading: Shape | None
) -> TensorSpec:
    if groups < 1 or weight.shape[0] != t.shape[1]:
        raise popart_exception(
            f"The weight {weight.shape}, in {groups} groups, does not fit data with {t.shape[1]} channels. "
            "It must be (in channels, out channels / groups, *kernel)."
        )
    leading = leading or (t.shape[0], weight.shape[1] * groups)
    return TensorSpec((*leading, *transposed_extents(t.shape, sliding)), t.dtype)


def _conv_transpose(
    x: jax.Array, weight: jax.Array, sliding: Windows, groups: int, leading: Shape | None
) -> jax.Array:
    """`sliding` is that of the convolution which this is the adjoint of, so its padding crops."""
    if min(extents := transposed_extents(x.shape, sliding)) < 1:
        raise popart_exception(f"The padding crops the result to the extents {extents}.")
    _check_divides(len(weight), groups)
    return conv_data_gradient(*_alike(x, weight), extents, _geometry(sliding, groups))


CONV = Primitive("Conv", _conv_spec, _conv, grad=_grad_of_conv, numeric=True)
DATA_GRAD = Primitive("ConvDataGrad", _given_spec, _data_grad, grad=_grad_of_data_grad, numeric=True)
WEIGHT_GRAD = Primitive("ConvWeightsGrad", _given_spec, _weight_grad, grad=_grad_of_weight_grad, numeric=True)
CONV_TRANSPOSE = Primitive("ConvTranspose", _conv_transpose_spec, _conv_transpose, numeric=True)


@located
def conv(
    t: Tensor,
    weight: Tensor,
    stride: Sequence[int] | None = (1, 1),
    padding: Sequence[int] | None = (0, 0, 0, 0),
    dilation: Sequence[int] | None = (1, 1),
    groups: int = 1,
    pad_type: PadType = "not_set",
    available_memory_proportions: Sequence[float] | None = None,
    partials_types: Sequence[str] | None = None,
    enable_conv_dithering: Sequence[int] | None = None,
) -> Tensor:
    """The cross-correlation `(N, M, *out)` of data `(N, C, *spatial)` with `(M, C / groups, *kernel)`.

    Floats are accumulated in at least float32, and the last three arguments are only recorded.

    Args:
        stride, dilation: One entry for each spatial axis, or none for all ones.
        padding: The zeros before each spatial axis, then those after each; or no entries.
        pad_type: Unless `"not_set"`, it replaces `padding`. `"valid"` adds none. `"same_upper"` and
            `"same_lower"` give `ceil(extent / stride)` results, with an odd zero after or before.
    """
    return CONV(
        t,
        weight,
        sliding=conv_windows(t, weight, stride, padding, dilation, pad_type),
        groups=int(groups),
        hints=conv_hints(available_memory_proportions, partials_types, enable_conv_dithering),
    )


@located
def conv_transpose(
    t: Tensor,
    weight: Tensor,
    stride: Sequence[int] | None = (1, 1),
    padding: Sequence[int] | None = (0, 0, 0, 0),
    dilation: Sequence[int] | None = (1, 1),
    groups: int = 1,
    pad_type: PadType = "not_set",
    output_padding: Sequence[int] | None = (),
    output_shape: Sequence[int] | None = (),
    available_memory_proportions: Sequence[float] | None = None,
    partials_types: Sequence[str] | None = None,
    enable_conv_dithering: Sequence[int] | None = None,
) -> Tensor:
    """The adjoint of `conv`: `(N, M, *out)` from data `(N, C, *spatial)` and `(C, M / groups, *kernel)`.

    Tuples are cut or filled to suit the number of spatial axes. No gradient flows through it.

    Args:
        padding: What is cropped from the beginning of each spatial axis, then from the end of each.
        output_padding: What is added at the end of each.
        output_shape: The spatial extents or the whole shape of the result. It replaces `padding` by
            an even crop, whose odd unit is at the beginning if `pad_type` is `"same_upper"`.
    """
    return CONV_TRANSPOSE(
        t,
        weight,
        **transposed_geometry(t, weight, stride, padding, dilation, pad_type, output_padding, output_shape),
        groups=int(groups),
        hints=conv_hints(available_memory_proportions, partials_types, enable_conv_dithering),
    )
