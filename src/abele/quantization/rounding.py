"""Rounding a matrix to any grid, making up for each column's error with the columns still to come.

This is GPTQ (Frantar, Ashkboos, Hoefler and Alistarh, arXiv 2210.17323), but for how scales are chosen.
When a group's turn comes it is rounded in full with each of 16 scales, and each row keeps the cheapest.
"""

import itertools
from collections.abc import Iterator

import numpy as np

from abele.quantization.hessian import Hessian
from abele.weights.formats import Codes, Quantized
from abele.weights.formats.base import zero_padded
from abele_kernels import TILE_ROWS, round_group

# The errors of earlier columns are carried into about this many at once, in one large product.
_PANEL_COLUMNS = 256
# How far each end of a group's range is pulled in, in steps between levels.
_CLIPS = np.array(list(itertools.product((-0.3, 0.1, 0.5, 0.9), repeat=2)), np.float32).T[..., None]
# Carried errors widen a group's range after its block's scale has been fixed.
_HEADROOM = 1.12


def round_matrix(matrix: np.ndarray, grid: Quantized, hessian: Hessian) -> tuple[Codes, np.ndarray]:
    """The codes of a float32 matrix, and its errors `(columns, rows)` in the order of `hessian`."""
    check_finite(matrix)
    (rows, columns), (order, costs, feed) = matrix.shape, hessian
    matrix = zero_padded(matrix, rows + -rows % TILE_ROWS, axis=0)
    scales, by_level = _Scales(grid, matrix), np.argsort(grid.levels).astype(np.uint8)
    levels = grid.levels[by_level]
    # A column of `errors` holds the weights until it is rounded.
    errors, codes = matrix.T[order], np.empty(matrix.shape[::-1], np.uint8)
    for panel in _panels(order // (grid.group_size or columns)):
        first, last = panel[0].start, panel[-1].stop
        carried = None if feed is None else feed[:first, first:last].T @ errors[:first]
        for own in panel:
            weights, group = errors[own], order[own.start] // (grid.group_size or columns)
            wanted, within = weights, np.zeros((len(weights),) * 2, np.float32)
            if feed is not None and carried is not None:
                wanted = weights + carried[own.start - first : own.stop - first]
                wanted += feed[first : own.start, own].T @ errors[first : own.start]
                within = feed[own, own].T
            tried, scale, offset = scales.candidates(group, wanted)
            choices, found, values = round_group(
                wanted + within @ weights, within, costs[own], levels, scale, offset
            )
            scales.keep(group, tried, choices)
            codes[order[own]] = by_level[found] if grid.table else found
            weights -= values
    return scales.stored._replace(codes=codes.T).select_rows(slice(rows)), errors[:, :rows]


def check_finite(weights: np.ndarray) -> None:
    if not np.isfinite(weights).all():
        raise ValueError("Values that are NaN or infinite cannot be quantised.")


def _panels(groups: np.ndarray) -> Iterator[list[slice]]:
    """The runs of equal `groups`, a few at a time."""
    edges = [0, *(np.flatnonzero(np.diff(groups)) + 1), len(groups)]
    runs = itertools.starmap(slice, itertools.pairwise(edges))
    return (list(panel) for _, panel in itertools.groupby(runs, lambda run: run.start // _PANEL_COLUMNS))


class _Scales:
    """Proposes scales and offsets that a grid can hold. `stored` has those that were kept."""

    def __init__(self, grid: Quantized, matrix: np.ndarray) -> None:
        self._grid, levels = grid, grid.levels
        self._lowest, self._highest = levels.min(), levels.max()
        starts = np.arange(0, matrix.shape[1], grid.group_size or matrix.shape[1])
        low, high = self._covered(*(f.reduceat(matrix, starts, axis=1) for f in (np.minimum, np.maximum)))
        if grid.offsets == "none":
            self.stored = grid.round_scales(_HEADROOM * np.maximum(high, -low) / np.abs(levels).max())
        else:
            scale = _HEADROOM * (high - low) / np.ptp(levels)
            self.stored = grid.round_scales(scale, _HEADROOM * low - self._lowest * scale)
        # A scale's sign decides which end of the levels the largest weight meets. The longer end suits more.
        longer, shorter = sorted((self._lowest, self._highest), key=abs, reverse=True)
        least = 1 - 2.2 / len(levels)
        shares = np.linspace(least, 1.12, 10) / longer, np.linspace(least, 1.04, 6) / (shorter or longer)
        self._shares = np.concatenate(shares, dtype=np.float32)[:, None]

    def candidates(self, group: int, wanted: np.ndarray) -> tuple[Codes, np.ndarray, np.ndarray]:
        """For `wanted (columns, rows)`, some `(candidates, rows)` as they are stored, and as floats."""
        grid, offset = self._grid, None
        low, high = self._covered(wanted.min(axis=0), wanted.max(axis=0))
        if grid.offsets == "none":
            scale = np.where(high > -low, high, low) * self._shares
        else:
            span = self._highest - self._lowest
            step = (high - low) / span
            scale = step * (1 - _CLIPS.sum(axis=0) / span)
            offset = low + _CLIPS[0] * step - self._lowest * scale
        if grid.scale_bits:
            block = group * grid.group_size // grid.block_size if grid.block_size else 0
            scales, scale = self._multiples(scale, self.stored.block_scales[:, block], may_be_zero=False)
            offsets = None
            if offset is not None:
                offsets, offset = self._multiples(offset, self.stored.block_offsets[:, block], True)
            tried = Codes(None, scales, offsets)
        else:
            tried = grid.round_scales(scale, offset)
            scale, offset = grid.scales_and_offsets(tried)
        return tried, scale, np.zeros_like(scale) if offset is None else offset

    def keep(self, group: int, tried: Codes, choices: np.ndarray) -> None:
        chosen = choices, np.arange(len(choices))
        self.stored.scales[:, group] = tried.scales[chosen]
        if tried.offsets is not None:
            self.stored.offsets[:, group] = tried.offsets[chosen]

    def _covered(self, low: np.ndarray, high: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Integer offsets all have one sign, so their ranges must reach zero."""
        if self._grid.scale_bits or self._grid.offsets == "zero_point":
            return np.minimum(low, 0), np.maximum(high, 0)
        return low, high

    def _multiples(
        self, values: np.ndarray, unit: np.ndarray, may_be_zero: bool
    ) -> tuple[np.ndarray, np.ndarray]:
        unit, allowed = unit.astype(np.float32), self._grid.integer_scales
        exact = values / np.where(unit == 0, np.float32(np.inf), unit)
        # A group that is dwarfed by another of its block would otherwise become zeros.
        nearest = np.rint(exact if may_be_zero else np.copysign(np.maximum(np.abs(exact), 1), exact))
        nearest = nearest.clip(allowed[0], allowed[-1], out=nearest)
        return nearest, nearest * unit
