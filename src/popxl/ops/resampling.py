"""Reading a tensor between its elements: resizing, and cutting out regions of interest."""

from collections.abc import Callable, Sequence
from typing import Literal, get_args

import jax
import jax.numpy as jnp
import numpy as np

from popxl._ir.gradients import linear, vjp
from popxl._ir.locating import located
from popxl._ir.primitive import Primitive
from popxl._ir.spec import Shape, TensorSpec
from popxl._ir.tensor import Tensor
from popxl.errors import popart_exception
from popxl.ops._rules import check_choice

__all__ = ["interpolate", "roi_align"]

InterpolateType = Literal["nearest", "linear", "cubic"]
InterpolateNearestType = Literal["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"]
InterpolateCoordinateTransformationType = Literal[
    "half_pixel", "pytorch_half_pixel", "asymmetric", "align_corners", "tf_crop_and_resize"
]

_ROUNDINGS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "round_prefer_floor": lambda x: np.ceil(x - 0.5),
    "round_prefer_ceil": lambda x: np.floor(x + 0.5),
    "floor": np.floor,
    "ceil": np.ceil,
}
_KEYS_A = -0.75


def _scaled_extent(extent: int, factor: float) -> np.float32:
    return np.float32(extent) * np.float32(factor)


def _resized_spec(t: Tensor, factors: tuple[float, ...], **_: str) -> TensorSpec:
    if len(factors) != t.rank:
        raise popart_exception(
            f"`scale_factor` {factors} needs an entry for each axis of {t.shape}, even batch and channel."
        )
    extents = (e if f == 1 else int(_scaled_extent(e, f)) for e, f in zip(t.shape, factors, strict=True))
    return TensorSpec(tuple(extents), t.dtype)


def _source_positions(extent: int, factor: float, transformation: str) -> np.ndarray:
    """Where each element of a resized axis lies on the original one, in float32."""
    scaled = _scaled_extent(extent, factor)
    if scaled < 1:
        raise popart_exception(f"The factor {factor} leaves nothing of an axis of extent {extent}.")
    index = np.arange(int(scaled), dtype=np.float32)
    if transformation == "asymmetric":
        return index / np.float32(factor)
    if scaled == 1 and transformation != "half_pixel":
        return index
    if transformation == "align_corners":
        return index * (extent - 1) / (scaled - 1)
    return (index + 0.5) / np.float32(factor) - 0.5


def _keys_kernel(distance: np.ndarray) -> np.ndarray:
    near = ((_KEYS_A + 2) * distance - (_KEYS_A + 3)) * distance**2 + 1
    far = _KEYS_A * (((distance - 5) * distance + 8) * distance - 4)
    return np.where(distance <= 1, near, far).astype(np.float32)


def _resample(x: jax.Array, axis: int, positions: np.ndarray, mode: str, nearest_mode: str) -> jax.Array:
    def at(indices: np.ndarray) -> jax.Array:
        return jnp.take(x, indices.astype(np.int32), axis, mode="clip")

    if mode == "nearest":
        return at(_ROUNDINGS[nearest_mode](positions.astype(np.float64)))
    below = np.floor(positions)
    if mode == "linear":
        share = np.maximum(positions, 0) % 1
        taps = [(below, 1 - share), (np.ceil(positions), share)]
    else:
        taps = [
            (below + i, _keys_kernel(abs(below.astype(np.float64) + i - positions))) for i in range(-1, 3)
        ]
    terms = [at(indices) * weights.reshape(-1, *[1] * (x.ndim - axis - 1)) for indices, weights in taps]
    return sum(terms[1:], terms[0])


def _resize(
    x: jax.Array, factors: tuple[float, ...], mode: str, nearest_mode: str, transformation: str
) -> jax.Array:
    if transformation == "tf_crop_and_resize":
        raise popart_exception("tf_crop_and_resize needs a region, which interpolate has no way to take.")
    for axis, factor in enumerate(factors):
        if factor != 1:
            x = _resample(
                x, axis, _source_positions(x.shape[axis], factor, transformation), mode, nearest_mode
            )
    return x


def _regions_spec(t: Tensor, rois: Tensor, batch_index: Tensor, bins: Shape, **_: float) -> TensorSpec:
    if (t.rank, rois.rank, batch_index.rank, len(bins)) != (4, 2, 1, 2):
        raise popart_exception(
            "roi_align needs data (N, C, H, W), boxes (R, 4), batch indices (R,) and an output size (H, W), "
            f"not {t.shape}, {rois.shape}, {batch_index.shape} and {bins}."
        )
    return TensorSpec((rois.shape[0], t.shape[1], *bins), t.dtype)


def _bilinear_taps(
    start: jax.Array, end: jax.Array, bins: int, samples: int, extent: int
) -> tuple[jax.Array, jax.Array]:
    """The indices along one axis that each bin reads, and their weights, as `(R, bins, 2 * samples)`."""
    centres = (np.arange(bins * samples, dtype=np.float32).reshape(bins, samples) + 0.5) / samples
    positions = start[:, None, None] + centres * (jnp.maximum(end - start, 1) / bins)[:, None, None]
    counted = ((positions >= -1) & (positions <= extent)) / samples
    positions = jnp.clip(positions, 0, extent - 1)
    below = jnp.floor(positions)
    share = positions - below
    indices = jnp.concatenate([below, jnp.minimum(below + 1, extent - 1)], -1).astype(jnp.int32)
    return indices, jnp.concatenate([(1 - share) * counted, share * counted], -1)


def _roi_align(
    x: jax.Array, rois: jax.Array, batch_index: jax.Array, bins: Shape, scale: float, samples: int
) -> jax.Array:
    if samples < 1:
        raise popart_exception(f"`sampling_ratio` must be positive, not {samples}.")
    if rois.shape != (len(batch_index), 4):
        raise popart_exception(f"The boxes must have the shape ({len(batch_index)}, 4), not {rois.shape}.")
    left, top, right, bottom = (rois.astype(jnp.float32) * scale).T
    rows, row_weights = _bilinear_taps(top, bottom, bins[0], samples, x.shape[2])
    columns, column_weights = _bilinear_taps(left, right, bins[1], samples, x.shape[3])
    # The axes are (region, row bin, column bin, row tap, column tap), and then the channel.
    by_row, by_column = np.s_[:, :, None, :, None], np.s_[:, None, :, None, :]
    pixels = jnp.moveaxis(x, 1, -1)[batch_index.reshape(-1, 1, 1, 1, 1), rows[by_row], columns[by_column]]
    weights = row_weights[by_row] * column_weights[by_column]
    return jnp.moveaxis((pixels * weights[..., None]).sum((3, 4)), -1, 1)


RESIZE = Primitive("Resize", _resized_spec, _resize, grad=linear, widen=True)
ROI_ALIGN = Primitive(
    "RoiAlign",
    _regions_spec,
    _roi_align,
    grad=lambda op, dy: vjp(op, [dy], wrt=[0], reads=[1, 2]),
    widen=True,
)


@located
def interpolate(
    t: Tensor,
    scale_factor: Sequence[float] = (1.0, 1.0, 1.0, 1.0),
    mode: InterpolateType = "nearest",
    nearest_mode: InterpolateNearestType = "round_prefer_floor",
    coordinate_transformation_mode: InterpolateCoordinateTransformationType = "half_pixel",
) -> Tensor:
    """`t` with each extent multiplied by its entry of `scale_factor` and rounded down.

    The modes are those of ONNX's Resize, without anti-aliasing. `"tf_crop_and_resize"` cannot be compiled.
    """
    check_choice("mode", mode, get_args(InterpolateType))
    check_choice("nearest_mode", nearest_mode, get_args(InterpolateNearestType))
    transformations = get_args(InterpolateCoordinateTransformationType)
    check_choice("coordinate_transformation_mode", coordinate_transformation_mode, transformations)
    return RESIZE(
        t,
        factors=tuple(map(float, scale_factor)),
        mode=mode,
        nearest_mode=nearest_mode,
        transformation=coordinate_transformation_mode,
    )


@located
def roi_align(
    t: Tensor,
    rois: Tensor,
    batch_index: Tensor,
    output_size: Sequence[int],
    spatial_scale: float,
    sampling_ratio: int,
) -> Tensor:
    """Regions of the images `(N, C, H, W)`, resampled to `(R, C, *output_size)`. Only `t` has a gradient.

    Args:
        rois: `(R, 4)` boxes `(x1, y1, x2, y2)`. They are multiplied by `spatial_scale`, with no
            half-pixel shift, and made at least 1 wide and high.
        batch_index: `(R,)`, the image of each box.
        sampling_ratio: Each result is the mean of this many bilinear samples along each axis.
    """
    bins = tuple(map(int, output_size))
    return ROI_ALIGN(t, rois, batch_index, bins=bins, scale=float(spatial_scale), samples=int(sampling_ratio))
