"""Convolution and its transpose, over one to three spatial axes."""

import math
from collections.abc import Sequence
from typing import Any, get_args

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from popxl._ir.gradients import GradOp, vjp
from popxl._ir.primitive import Primitive
from popxl._ir.spec import Shape, TensorSpec
from popxl._ir.tensor import Tensor
from popxl.errors import popart_exception
from popxl.ops._rules import required_tensor
from popxl.ops._windows import PadType, Window, Windows, check_fits, filled, output_extents, windows

__all__ = ["PadType", "conv", "conv_transpose"]

# Each tap of a depthwise kernel is unrolled, so larger ones would take long to compile.
_MOST_UNROLLED_TAPS = 49


def _conv_spec(t: Tensor, weight: Tensor, sliding: Windows, groups: int) -> TensorSpec:
    if groups < 1 or weight.shape[1] * groups != t.shape[1]:
        raise popart_exception(
            f"Data with {t.shape[1]} channels does not make {groups} groups of {weight.shape[1]}. "
            "The weight must be (out channels, in channels / groups, *kernel)."
        )
    return TensorSpec((t.shape[0], weight.shape[0], *output_extents(t.shape, sliding)), t.dtype)


def _depthwise(x: jax.Array, weight: jax.Array, sliding: Windows) -> jax.Array:
    """A sum of shifted copies, which on the CPU is far faster than XLA's convolution of single channels."""
    padding = [(0, 0, 0)] * 2 + [(window.before, window.after, 0) for window in sliding]
    padded = lax.pad(x, jnp.zeros((), x.dtype), padding)[:, :, None]
    terms = []
    for tap in np.ndindex(weight.shape[2:]):
        shifted = padded[(..., *map(Window.tap, sliding, tap, x.shape[2:]))]
        terms.append(shifted * weight[(..., *tap)].reshape(x.shape[1], -1, *[1] * len(tap)))
    return sum(terms[1:], terms[0]).reshape(len(x), len(weight), *output_extents(x.shape, sliding))


def _correlate(
    x: jax.Array, weight: jax.Array, sliding: Windows, groups: int, spacing: Shape | None = None
) -> jax.Array:
    return lax.conv_general_dilated(
        x,
        weight,
        [window.stride for window in sliding],
        [(window.before, window.after) for window in sliding],
        lhs_dilation=spacing,
        rhs_dilation=[window.dilation for window in sliding],
        feature_group_count=groups,
        precision=lax.Precision.HIGHEST,
    )


def _check_divides(channels: int, groups: int) -> None:
    if channels % groups:
        raise popart_exception(f"The weight's {channels} channels do not make {groups} equal groups.")


def _conv(x: jax.Array, weight: jax.Array, sliding: Windows, groups: int) -> jax.Array:
    check_fits(x.shape, sliding)
    _check_divides(len(weight), groups)
    is_depthwise = groups > 1 and weight.shape[1] == 1
    if is_depthwise and math.prod(weight.shape[2:]) <= _MOST_UNROLLED_TAPS and jax.default_backend() == "cpu":
        return _depthwise(x, weight, sliding)
    return _correlate(x, weight, sliding, groups)


def _conv_grad(op: GradOp, dy: Tensor) -> list[Tensor | None]:
    # Two ops, so that each gradient saves only the other operand.
    return [vjp(op, [dy], [index], reads=[1 - index])[index] for index in (0, 1)]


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
    kernel = weight.shape[2:]
    swapped = weight.reshape(groups, -1, *weight.shape[1:]).swapaxes(1, 2)
    flipped = jnp.flip(swapped.reshape(-1, len(weight) // groups, *kernel), range(2, weight.ndim))
    full = tuple(
        w._replace(stride=1, before=w.reach - 1 - w.before, after=w.reach - 1 - w.after) for w in sliding
    )
    return _correlate(x, flipped, full, groups, spacing=tuple(window.stride for window in sliding))


CONV = Primitive("Conv", _conv_spec, _conv, grad=_conv_grad, widen=True)
CONV_TRANSPOSE = Primitive("ConvTranspose", _conv_transpose_spec, _conv_transpose, widen=True)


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


def conv_hints(
    available_memory_proportions: Sequence[float] | None,
    partials_types: Sequence[str] | None,
    enable_conv_dithering: Sequence[int] | None,
) -> dict[str, list[Any]]:
    """The settings of a convolution that are only recorded."""
    if any(str(name).lower() not in ("half", "float") for name in partials_types or ()):
        raise ValueError(f"`partials_types` must be a list of 'half' or 'float', not {partials_types!r}.")
    return {
        "available_memory_proportions": list(available_memory_proportions or ()),
        "partials_types": list(partials_types or ()),
        "enable_conv_dithering": list(enable_conv_dithering or ()),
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
