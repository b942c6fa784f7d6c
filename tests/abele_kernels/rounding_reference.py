"""The definition of products with rounded activations, in NumPy."""

import numpy as np

from tests.abele_kernels import int4_reference

BAND = 64


def round_runs(values, length):
    """Each run along the last axis becomes whole steps, 127 of which make its largest magnitude."""
    runs = values.reshape(*values.shape[:-1], -1, length)
    largest = np.maximum(np.abs(runs).max(axis=-1, keepdims=True), np.float32(2**-100))
    # In float32, since another rounding here would send a near tie the other way.
    steps = np.rint(runs * (np.float32(127) / largest))
    return (steps * (largest.astype(np.float64) / 127)).reshape(values.shape)


def int4_matmul(x, weights, transposed):
    codes, scale, bias = weights
    group_size = 4 * codes.shape[-1]
    if transposed:
        return int4_reference.matmul(round_runs(x, group_size), weights, transposed)
    scaled = x[:, None, :] * scale.T.astype(np.float32)
    padded = np.pad(scaled, [(0, 0), (0, 0), (0, -len(codes) % BAND)])
    rounded = round_runs(padded, BAND)[..., : len(codes)]
    centred = int4_reference.decompress(codes, np.ones_like(scale), np.full_like(bias, -8))
    products = rounded.swapaxes(0, 1) @ centred.reshape(*scale.shape, group_size).swapaxes(0, 1)
    centres = x @ (8 * scale.astype(np.float64) + bias)
    return (products.swapaxes(0, 1) + centres[..., None]).reshape(len(x), -1)


def assert_is_rounded_product(y, x, weights, transposed):
    """The tolerance is for float32 sums. One activation rounded the wrong way would exceed it."""
    size = max(np.abs(weights.bias).max(), 15 * np.abs(weights.scale).max())
    tolerance = 2 * np.finfo(np.float32).eps * size * np.abs(x).sum(axis=1, keepdims=True, dtype=np.float64)
    expected = int4_matmul(x, weights, transposed)
    assert (y.dtype, y.shape) == (np.float32, expected.shape)
    wrong = ~(np.abs(np.asarray(y) - expected) <= tolerance)
    assert not wrong.any(), f"wrong at {np.argwhere(wrong)[:5].tolist()}"
