"""The definition of the 8-bit product in NumPy, in float64, and inputs to try it on."""

import numpy as np

from tests.abele_kernels.rounding_reference import round_runs


def random_operands(rows, width, groups, group_size, dtype=np.float16, batch=()):
    rng = np.random.default_rng(rows)
    x = rng.standard_normal((*batch, rows, groups * group_size), np.float32)
    codes = rng.integers(-128, 128, (*batch, width, groups * group_size), dtype=np.int8)
    return x, codes, rng.uniform(0.001, 0.01, (*batch, width, groups)).astype(dtype)


def decompress(codes, scale):
    return codes * scale.astype(np.float64).repeat(codes.shape[-1] // max(scale.shape[-1], 1), axis=-1)


def assert_is_int8_product(y, x, codes, scale, rounded=False):
    """Each entry is within a few float32 roundings of the sum of its terms' magnitudes."""
    x = round_runs(x, codes.shape[-1] // scale.shape[-1]) if rounded else x.astype(np.float64)
    matrix = decompress(codes, scale).mT
    tolerance = 4 * np.finfo(np.float32).eps * (np.abs(x) @ np.abs(matrix))
    assert (y.dtype, y.shape) == (np.float32, tolerance.shape)
    assert np.all(np.abs(np.asarray(y) - x @ matrix) <= tolerance)
