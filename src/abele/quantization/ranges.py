"""Choosing the 16 levels of each group, and rounding to them."""

from typing import NamedTuple

import numpy as np

from popxl_addons.ops.group_quantize_decompress import TOP_CODE, group_quantize_compress_numpy

# How far each end of the range is pulled in, in steps of min/max rounding.
_CLIPS = [(low, high) for low in (0, 0.4, 0.8) for high in (0, 0.4, 0.8)] + [(1.3, 1.3), (2, 2)]
_BLOCK_VALUES = 2**16


class Levels(NamedTuple):
    """The float16 values `code * scale + bias`, with a scale and a bias `(..., 1)` for each group."""

    scale: np.ndarray
    bias: np.ndarray

    def codes(self, groups: np.ndarray) -> np.ndarray:
        """The nearest codes, as floats."""
        with np.errstate(divide="ignore"):
            inverse = np.where(self.scale == 0, 0, 1 / self.scale.astype(np.float32))
        steps = (groups - self.bias.astype(np.float32)) * inverse
        return np.rint(steps, out=steps).clip(0, TOP_CODE, out=steps)

    def values(self, codes: np.ndarray) -> np.ndarray:
        """What `codes` stand for, in float32."""
        return codes * self.scale.astype(np.float32) + self.bias.astype(np.float32)


def search_levels(groups: np.ndarray, importance: np.ndarray) -> Levels:
    """The levels of `groups (rows, G, g)` with the least squared error, weighted by `importance (G, g)`."""
    step = max(1, _BLOCK_VALUES // groups[0].size)
    found = [_search(groups[start : start + step], importance) for start in range(0, len(groups), step)]
    return Levels(*map(np.concatenate, zip(*found, strict=True)))


def _search(groups: np.ndarray, importance: np.ndarray) -> Levels:
    shares = (importance / importance.sum(axis=-1, keepdims=True)).astype(np.float32)

    def mean(values: np.ndarray) -> np.ndarray:
        return np.einsum("rgi,gi->rg", values, shares)[..., None]

    def error(levels: Levels) -> np.ndarray:
        return mean(np.square(levels.values(levels.codes(groups)) - groups))

    best = widest = Levels(
        *group_quantize_compress_numpy(groups.reshape(len(groups), -1), groups.shape[-1])[1:]
    )
    least, centre = error(best), mean(groups)
    centred, step = groups - centre, widest.scale.astype(np.float32)
    for low, high in _CLIPS:
        codes = Levels(step * (1 - (low + high) / TOP_CODE), widest.bias + low * step).codes(groups)
        # The line through these codes that fits best. Where there is none, its NaN error never wins.
        with np.errstate(all="ignore"):
            mean_code = mean(codes)
            codes -= mean_code
            scale = mean(codes * centred) / mean(codes * codes)
            fitted = Levels(scale.astype(np.float16), (centre - scale * mean_code).astype(np.float16))
            found = error(fitted)
        is_better = found < least
        best = Levels(*(np.where(is_better, new, old) for new, old in zip(fitted, best, strict=True)))
        least = np.fmin(found, least)
    return best
