"""Convolution and its transpose, over one to three spatial axes."""

import math
from collections.abc import Sequence
from typing import Any, get_args

import jax
import numpy as np

from abele_kernels import ConvGeometry, conv_data_gradient, conv_weight_gradient, convolve
from popxl import dtypes
from popxl._compiler.scope import widened
from popxl._ir.gradients import GradOp
from popxl._ir.primitive import Primitive
from popxl._ir.spec import Shape, TensorSpec
from popxl._ir.tensor import Tensor
from popxl.errors import popart_exception
from popxl.ops._rules import memory_hint, required_tensor
from popxl.ops._windows import PadType, Window, Windows, check_fits, filled, output_extents, windows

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
    return (first, second) if first.dtype == second.dtype else (widened(first), widened(second))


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


def _transposed_extents(shape: Shape, sliding: Windows) -> Shape:
    return tuple(
        window.stride * (extent - 1) + window.reach - window.before - window.after
        for window, extent in zip(sliding, shape[2:], strict=True)
    )


def _conv_transpose_spec(
    t: Tensor, weight: Tensor, sliding: Windows, groups: int, leading: Shape | None
) -> TensorSpec:
    if groups < 1 or weight.shape[0] != t.shape[1]:
        raise popart_exception(
            f"The weight {weight.shape}, in {groups} groups, does not fit data with {t.shape[1]} channels. "
            "It must be (in channels, out channels / groups, *kernel)."
        )
    leading = leading or (t.shape[0], weight.shape[1] * groups)
    return TensorSpec((*leading, *_transposed_extents(t.shape, sliding)), t.dtype)


def _conv_transpose(
    x: jax.Array, weight: jax.Array, sliding: Windows, groups: int, leading: Shape | None
) -> jax.Array:
    """`sliding` is that of the convolution which this is the adjoint of, so its padding crops."""
    if min(extents := _transposed_extents(x.shape, sliding)) < 1:
        raise popart_exception(f"The padding crops the result to the extents {extents}.")
    _check_divides(len(weight), groups)
    return conv_data_gradient(*_alike(x, weight), extents, _geometry(sliding, groups))


CONV = Primitive("Conv", _conv_spec, _conv, grad=_grad_of_conv, numeric=True)
DATA_GRAD = Primitive("ConvDataGrad", _given_spec, _data_grad, grad=_grad_of_data_grad, numeric=True)
WEIGHT_GRAD = Primitive("ConvWeightsGrad", _given_spec, _weight_grad, grad=_grad_of_weight_grad, numeric=True)
CONV_TRANSPOSE = Primitive("ConvTranspose", _conv_transpose_spec, _conv_transpose, numeric=True)


def _kernel(t: Tensor, weight: Tensor, pad_type: PadType) -> Shape:
    if pad_type not in get_args(PadType):
        raise ValueError(f"`pad_type` must be one of {get_args(PadType)}, not {pad_type!r}.")
    if required_tensor(t).rank != required_tensor(weight, "weight").rank or t.rank < 3:
        raise popart_exception(
            f"A convolution needs data of shape (N, C, *spatial) and a weight of the same rank, not "
            f"{t.shape} and {weight.shape}."
        )
    return weight.shape[2:]


def conv_windows(
    t: Tensor,
    weight: Tensor,
    stride: Sequence[int] | None,
    padding: Sequence[int] | None,
    dilation: Sequence[int] | None,
    pad_type: PadType,
) -> Windows:
    """The windows that the arguments of `conv` describe."""
    kernel = _kernel(t, weight, pad_type)
    for name, values, each in (("stride", stride, 1), ("padding", padding, 2), ("dilation", dilation, 1)):
        if values is not None and len(values) not in (0, each * len(kernel)):
            raise popart_exception(
                f"With {len(kernel)} spatial axes, `{name}` needs {each * len(kernel)} entries or none, not "
                f"{tuple(values)}. The defaults are for two axes."
            )
    sliding = windows(kernel, stride, dilation, padding)
    return tuple(
        window.padded_for(extent, pad_type) for window, extent in zip(sliding, t.shape[2:], strict=True)
    )


def transposed_geometry(
    t: Tensor,
    weight: Tensor,
    stride: Sequence[int] | None,
    padding: Sequence[int] | None,
    dilation: Sequence[int] | None,
    pad_type: PadType,
    output_padding: Sequence[int] | None,
    output_shape: Sequence[int] | None,
) -> dict[str, Any]:
    """The keywords of `CONV_TRANSPOSE` that the arguments of `conv_transpose` describe."""
    kernel = _kernel(t, weight, pad_type)
    wanted = () if output_shape is None else tuple(map(int, output_shape))
    if len(wanted) not in (0, len(kernel), t.rank):
        raise popart_exception(f"`output_shape` needs {len(kernel)} or {t.rank} entries, not {wanted}.")
    if len(wanted) == len(kernel) and pad_type == "valid":
        raise popart_exception("`output_shape` decides the padding, so `pad_type` cannot be 'valid'.")
    given = windows(kernel, stride, dilation, () if wanted else padding)
    extras = filled(output_padding, len(kernel), 0)
    sliding = tuple(w._replace(after=w.after - extra) for w, extra in zip(given, extras, strict=True))
    if wanted:
        excess = np.subtract(_transposed_extents(t.shape, sliding), wanted[-len(kernel) :]).tolist()
        sliding = tuple(_cropped(w, total, pad_type) for w, total in zip(sliding, excess, strict=True))
    return {"sliding": sliding, "leading": wanted[:2] if len(wanted) == t.rank else None}


def _cropped(window: Window, total: int, pad_type: PadType) -> Window:
    # Toward zero: a result that is one too short grows at its far end, as by `output_padding`.
    half = math.trunc(total / 2)
    before = total - half if pad_type == "same_upper" else half
    return window._replace(before=before, after=window.after + total - before)


def _entries(values: Sequence[Any] | None) -> list[Any]:
    return [] if values is None else list(values)


def conv_hints(
    available_memory_proportions: Sequence[float] | None,
    partials_types: Sequence[str] | None,
    enable_conv_dithering: Sequence[int] | None,
) -> dict[str, list[Any]]:
    """The settings of a convolution that are only recorded."""
    partials = _entries(partials_types)
    if any(str(name).lower() not in ("half", "float") for name in partials):
        raise ValueError(f"`partials_types` must be a list of 'half' or 'float', not {partials_types!r}.")
    return {
        "available_memory_proportions": list(map(memory_hint, _entries(available_memory_proportions))),
        "partials_types": partials,
        "enable_conv_dithering": _entries(enable_conv_dithering),
    }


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
