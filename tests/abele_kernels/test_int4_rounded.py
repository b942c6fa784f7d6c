"""The 4-bit product with activations rounded to int8."""

import functools

import jax
import numpy as np
import pytest

from abele_kernels import int4_matmul
from tests.abele_kernels import int4_reference as reference
from tests.abele_kernels.int4_reference import Weights, assert_is_product, random_weights, random_x
from tests.abele_kernels.rounding_reference import assert_is_rounded_product

# (stored rows, groups, group size)
SHAPES = [
    (1, 1, 32),
    (3, 1, 64),
    (131, 19, 32),
    (263, 9, 64),
    (66, 203, 64),
    (19, 23, 96),
    (70, 17, 128),
    (9, 7, 192),
    (3111, 3, 32),
    (37, 19, 256),
]


def rounded(transposed):
    return functools.partial(int4_matmul, transposed=transposed, int8_activations=True)


def check_all(cases, transposed):
    results = jax.jit(lambda cases: [rounded(transposed)(x, *weights) for x, weights in cases])(cases)
    for y, (x, weights) in zip(results, cases, strict=True):
        assert_is_rounded_product(y, x, weights, transposed)


@pytest.mark.parametrize("rows", [1, 3])
def test_worked_example(native_kernel, transposed, rows):
    # The step is 2, so 2.6 becomes 2 and the ties 5 and 7 become 4 and 8. Every weight is 1.
    x = np.zeros((rows, 32), np.float32)
    x[:, :4] = 254, 2.6, 5, 7
    codes = np.full((32, 1, 8), 0x9999, np.uint16)
    y = rounded(transposed)(x, codes, np.ones((32, 1), np.float16), np.full((32, 1), -8, np.float16))
    np.testing.assert_array_equal(y, np.full((rows, 32), 268))


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_shapes_that_fit_no_tile(native_kernel, transposed, shape):
    half, single = random_weights(*shape), random_weights(*shape, np.float32)
    counts = [(1, half), (2, half), (7, half), (35, half), (1, single), (5, single)]
    check_all([(random_x(rows, weights, transposed), weights) for rows, weights in counts], transposed)


def test_any_number_of_rows(native_kernel, transposed):
    weights = random_weights(203, 11, 64)
    check_all([(random_x(rows, weights, transposed), weights) for rows in [*range(1, 18), 267]], transposed)


@pytest.mark.parametrize("group_size", [64, 256])
def test_extreme_codes_and_activations_do_not_overflow(native_kernel, transposed, group_size):
    cases = []
    for word in (0x0000, 0xFFFF):
        _, scale, bias = random_weights(128, 2, group_size)
        weights = Weights(np.full((128, 2, group_size // 4), word, np.uint16), np.ones_like(scale), bias)
        for signs in ([1], [-1], [1, -1, 1, -1, -1]):
            cases.append(
                (np.ones_like(random_x(1, weights, transposed)) * np.float32(signs)[:, None], weights)
            )
    check_all(cases, transposed)


@pytest.mark.parametrize("magnitude", [0, 1e-25, 1e32])
def test_zero_small_and_large_x(native_kernel, transposed, magnitude):
    weights = random_weights(70, 5, 32)
    check_all(
        [(random_x(n, weights, transposed) * np.float32(magnitude), weights) for n in (1, 6)], transposed
    )


@pytest.mark.parametrize("rows", [1, 2, 14])
def test_rows_with_infinities_or_nan_are_not_rounded(native_kernel, transposed, rows):
    weights = random_weights(70, 5, 32)
    matrix = reference.decompress(*weights)
    for values in [np.inf], [-np.inf], [np.nan], [np.inf, -np.inf]:
        x = random_x(rows, weights, transposed)
        bad = np.isin(np.arange(rows), [0, 5, 6, 13])
        x[bad, 66 : 66 + len(values)] = values
        y = np.asarray(rounded(transposed)(x, *weights))
        with np.errstate(invalid="ignore"):
            np.testing.assert_array_equal(
                y[bad], (x[bad, :, None] * (matrix.T if transposed else matrix)).sum(1)
            )
        if not bad.all():
            assert_is_rounded_product(y[~bad], x[~bad], weights, transposed)


@pytest.mark.parametrize("rows", [1, 14])
def test_bad_parameters_spoil_only_their_own_outputs(native_kernel, transposed, rows):
    weights = random_weights(70, 5, 32)
    weights.scale[3, 0], weights.bias[40, 2] = np.nan, np.inf
    x = random_x(rows, weights, transposed)
    with np.errstate(invalid="ignore"):
        expected = np.isfinite(reference.matmul(x, weights, transposed))
    np.testing.assert_array_equal(np.isfinite(rounded(transposed)(x, *weights)), expected)


@pytest.mark.parametrize("group_size", [16, 48, 288])
def test_other_group_sizes_stay_in_float32(native_kernel, transposed, group_size):
    weights = random_weights(21, 3, group_size)
    x = random_x(2, weights, transposed)
    assert_is_product(rounded(transposed)(x, *weights), x, weights, transposed)


def test_error_is_about_one_percent_on_every_path_and_under_vmap(kernel, transposed):
    weights = random_weights(515, 9, 64, batch=(2,))
    x = random_x(3, weights, transposed, batch=(2,))
    expected = reference.matmul(x, weights, transposed)
    error = jax.vmap(rounded(transposed))(x, *weights) - expected
    assert np.linalg.norm(error) < 0.01 * np.linalg.norm(expected)
