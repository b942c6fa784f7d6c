"""Reading the arguments of the convolutions, plain and float8."""

import math
from collections.abc import Sequence
from typing import Any, get_args

import numpy as np

from popxl._ir.spec import Shape
from popxl._ir.tensor import Tensor
from popxl.errors import popart_exception
from popxl.ops._rules import check_choice, memory_hint, required_tensor
from popxl.ops._sliding import PadType, Window, Windows, filled, transposed_extents, windows


def _kernel(t: Tensor, weight: Tensor, pad_type: PadType) -> Shape:
    check_choice("pad_type", pad_type, get_args(PadType))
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
        excess = np.subtract(transposed_extents(t.shape, sliding), wanted[-len(kernel) :]).tolist()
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
