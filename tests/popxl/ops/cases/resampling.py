import itertools
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F

from popxl import ops
from tests.popxl.ops.table import Case, integers

# Ordinary, inverted, partly outside, and wholly outside the image.
BOXES = np.array([[1, 2, 9, 7.5], [8, 6, 3, 1], [-5, -3.5, 15, 13], [20, 20, 30, 30]])


def _sample(image, y, x):
    height, width = image.shape[1:]
    if not (-1 <= y <= height and -1 <= x <= width):
        return image[:, 0, 0] * 0
    grid = image.new_tensor([2 * x / (width - 1) - 1, 2 * y / (height - 1) - 1]).reshape(1, 1, 1, 2)
    return F.grid_sample(image[None], grid, padding_mode="border", align_corners=True).flatten()


def _roi_align(images, boxes, batch_index, size=(2, 3), scale=0.5, ratio=2):
    result = images.new_zeros(len(boxes), images.shape[1], *size)
    for r, (x1, y1, x2, y2) in enumerate((boxes * scale).tolist()):
        height, width = max(y2 - y1, 1) / size[0], max(x2 - x1, 1) / size[1]
        for i, j, a, b in itertools.product(*map(range, (*size, ratio, ratio))):
            y, x = y1 + (i + (a + 0.5) / ratio) * height, x1 + (j + (b + 0.5) / ratio) * width
            result[r, :, i, j] += _sample(images[batch_index[r]], y, x) / ratio**2
    return result


def _resize(shape, factors, mode, transformation, **in_torch):
    return Case(
        "interpolate",
        partial(
            ops.interpolate,
            scale_factor=(1, 1, *factors),
            mode=mode,
            nearest_mode="floor",
            coordinate_transformation_mode=transformation,
        ),
        partial(F.interpolate, scale_factor=factors, mode=in_torch.pop("torch_mode"), **in_torch),
        [shape],
        wrt=(0,),
        label=f"{mode}-{transformation}",
    )


CASES = [
    _resize((2, 2, 4, 5), (2.5, 0.5), "nearest", "asymmetric", torch_mode="nearest"),
    _resize((1, 2, 4, 3, 5), (0.75, 2, 1.5), "linear", "half_pixel", torch_mode="trilinear"),
    _resize((2, 2, 4), (2.5,), "linear", "align_corners", torch_mode="linear", align_corners=True),
    _resize((1, 2, 4, 5), (1.75, 0.75), "cubic", "pytorch_half_pixel", torch_mode="bicubic"),
    Case(
        "interpolate",
        partial(ops.interpolate, scale_factor=(2, 3)),
        lambda x: torch.kron(x, torch.ones(2, 3, dtype=x.dtype)),
        [(2, 3)],
        wrt=(0,),
        label="leading-axes",
    ),
    Case(
        "roi_align",
        partial(ops.roi_align, output_size=(2, 3), spatial_scale=0.5, sampling_ratio=2),
        _roi_align,
        [(2, 3, 5, 6), BOXES, integers([1, 0, 1, 0], "uint32")],
        wrt=(0,),
    ),
]
