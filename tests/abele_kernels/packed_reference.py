"""Random packed matrices, and what their products should be."""

import functools

import numpy as np

from abele_kernels import Codes, Grid, kernel_name, pack_tiles

NARROW = (-33, -26, -20, -16, -12, -8, -5, -2, 1, 4, 7, 11, 14, 19, 24, 31)
GRIDS = {
    "4": Grid(4, 32),
    "2-blocks": Grid(2, 16, offsets="added", scale_bits=4, block_size=256),
    "3-blocks": Grid(3, 16, scale_bits=6, block_size=64),
    "4-blocks": Grid(4, 32, offsets="added", scale_bits=6, block_size=256),
    "5-added": Grid(5, 96, offsets="added", scale_type="bfloat16"),
    "6-blocks": Grid(6, 16, scale_bits=8, block_size=256),
    "8-row": Grid(8, 0, scale_type="float32"),
    "8-added": Grid(8, 64, offsets="added"),
    "4-zero-point": Grid(4, 128, offsets="zero_point"),
    "narrow-table": Grid(4, 32, table=NARROW, scale_type="float32", scale_bits=7),
    "middle-table": Grid(3, 64, table=(5, -60, -30, -9, 0, 21, 40, 67), scale_bits=5, block_size=128),
    "wide-table": Grid(2, 16, table=(-128, -30, 40, 127), offsets="added"),
}


@functools.cache
def random_matrix(grid, rows, columns):
    """The tiles of a matrix, and its float64 weights, worked out one column at a time."""
    rng, added = np.random.default_rng(rows * columns), grid.offsets == "added"
    group, block = (np.arange(columns) // (size or columns) for size in (grid.group_size, grid.block_size))

    def floats(count):
        return rng.normal(size=(rows, count)).astype(grid.scale_dtype)

    def field():
        if not grid.scale_bits:
            stored = floats(group[-1] + 1)
            return stored, None, stored.astype(float)[:, group]
        stored = rng.integers(2**grid.scale_bits, size=(rows, group[-1] + 1))
        stored, factors = stored - (0 if added else 2 ** (grid.scale_bits - 1)), floats(block[-1] + 1)
        return stored, factors, stored[:, group] * factors.astype(float)[:, block]

    codes = rng.integers(2**grid.bits, size=(rows, columns))
    centre = 2 ** (grid.bits - 1) if grid.offsets == "none" else 0
    levels = np.take(grid.table, codes) if grid.table else codes - centre
    scales, block_scales, scale = field()
    offsets, block_offsets, offset = field() if added else (None, None, 0)
    if grid.offsets == "zero_point":
        offsets = rng.integers(17, size=scales.shape)
        levels = levels - offsets[:, group]
    return pack_tiles(
        grid, Codes(codes, scales, offsets, block_scales, block_offsets)
    ), levels * scale + offset


def random_x(rows, depth):
    return np.random.default_rng(rows).normal(size=(rows, depth)).astype(np.float32)


def rounded(x, grid, kernel):
    """Each run of `x` as whole steps, 127 of which make its largest magnitude unless a sum needs fewer."""
    run = 16 if grid.group_size == 16 else 32
    runs = np.pad(x, ((0, 0), (0, -x.shape[1] % run))).reshape(len(x), -1, run // 4, 2, 2)
    step = np.maximum(np.abs(runs).max(axis=(2, 3, 4), keepdims=True), np.float32(1e-30)) / 127
    low, high = min(grid.levels.min(), 0), max(grid.levels.max(), 0)
    if (
        kernel in ("avx512f", "avx2", "portable")
        and np.ptp(grid.levels) < 128
        and run / 2 * max(-low, high) * 127 >= 2**15
    ):
        # The largest sum that any weights could make in 16 bits, which have two of every four columns.
        worst = [
            np.maximum(side * low, side * high).sum(axis=(2, 4), keepdims=True) for side in (runs, -runs)
        ]
        step = np.maximum(
            step, np.max(worst, axis=(0, 4), keepdims=True)[0] / (32700 - run / 4 * max(-low, high))
        )
    return (np.rint(runs / step) * step).reshape(len(x), -1)[:, : x.shape[1]]


def assert_close(y, x, right, tolerance=1e-5):
    """`y` is `x @ right`, relative to the size that such sums have."""
    x = x.astype(float)
    size = np.sqrt(np.square(x) @ np.square(right))
    assert y.shape == size.shape
    assert (np.abs(y - x @ right) <= tolerance * (size + size.mean(axis=1, keepdims=True))).all()


def assert_is_product(y, x, grid, weights, transposed, is_rounded):
    if is_rounded and transposed:
        # A value on the edge between two steps may take either.
        assert_close(y, rounded(x, grid, kernel_name()), weights.T, 2e-3)
    else:
        assert_close(y, x, weights.T if transposed else weights, 0.08 if is_rounded else 1e-5)
