"""The definition of the 4-bit product in NumPy, in float64, and inputs to try it on."""

from typing import NamedTuple

import numpy as np


class Weights(NamedTuple):
    codes: np.ndarray
    scale: np.ndarray
    bias: np.ndarray


def random_weights(rows, groups, group_size, dtype=np.float16, batch=(), seed=0):
    """Groups that straddle zero, as a trained layer's do, each with its own scale and bias."""
    rng = np.random.default_rng(seed)
    codes = rng.integers(0, 2**16, (*batch, rows, groups, group_size // 4), dtype=np.uint16)
    scale = rng.uniform(0.01, 0.1, (*batch, rows, groups))
    bias = -scale * rng.uniform(5, 10, scale.shape)
    return Weights(codes, scale.astype(dtype), bias.astype(dtype))


def random_x(rows, weights, transposed, batch=(), seed=1):
    stored_rows, groups, words = weights.codes.shape[-3:]
    depth = groups * words * 4 if transposed else stored_rows
    return np.random.default_rng(seed).standard_normal((*batch, rows, depth), np.float32)


def decompress(codes, scale, bias):
    digits = np.stack([codes // 16**power % 16 for power in (3, 2, 1, 0)], axis=-1)
    values = digits * scale.astype(np.float64)[..., None, None] + bias[..., None, None]
    return values.reshape(*values.shape[:-3], codes.shape[-2] * codes.shape[-1] * 4)


def matmul(x, weights, transposed):
    matrix = decompress(*weights)
    return x.astype(np.float64) @ (matrix.mT if transposed else matrix)


def assert_is_product(y, x, weights, transposed):
    """Each entry is within a few float32 roundings of the sum of its terms' magnitudes."""
    matrix = decompress(*weights)
    matrix = matrix.mT if transposed else matrix
    x = x.astype(np.float64)
    # The bias stands for the size of a weight where it cancels against code * scale.
    slack = np.abs(weights.bias).max(initial=0)
    tolerance = 4 * np.finfo(np.float32).eps * (np.abs(x) @ (np.abs(matrix) + slack))
    assert (y.dtype, y.shape) == (np.float32, tolerance.shape)
    excess = np.abs(np.asarray(y) - x @ matrix) - tolerance
    assert np.all(excess <= 0), f"wrong at {np.argwhere(~(excess <= 0))[:5].tolist()}"
