"""Every path gives the values of the NumPy definition."""

import jax
import numpy as np
import pytest

from abele_kernels import int4_decompress, int4_matmul
from tests.abele_kernels import int4_reference as reference
from tests.abele_kernels.int4_reference import Weights, assert_is_product, random_weights, random_x

# Rows of x: each tile of the few-row routines, and each remainder of the blocked routine's.
ROW_COUNTS = [1, 2, 3, 4, 5, 7, 12, *range(13, 25), 203]

# (stored rows, groups, group size)
SHAPES = [
    (1, 1, 4),
    (1, 1, 16),
    (3, 67, 4),
    (18, 35, 8),
    (33, 23, 12),
    (17, 300, 16),
    (7, 15, 20),
    (35, 181, 24),
    (131, 19, 32),
    (21, 53, 40),
    (263, 9, 64),
    (66, 67, 64),
    (19, 23, 96),
    (9, 35, 128),
    (5, 3, 260),
    (6, 17, 264),
    (3, 2, 4104),
]


def multiply_each(xs, weights, transposed):
    """One compilation for all the products, which is most of a test's time."""
    return jax.jit(lambda xs, weights: [int4_matmul(x, *weights, transposed=transposed) for x in xs])(
        xs, weights
    )


def test_worked_example(kernel):
    codes = np.array([[[0x1234]], [[0x058F]]], np.uint16)
    scale, bias = np.float16([[1], [0.5]]), np.float16([[0], [-1]])
    assert int4_decompress(codes, scale, bias).tolist() == [[1, 2, 3, 4], [-1, 1.5, 3, 6.5]]
    along = int4_matmul(np.float32([[1000, 100, 10, 1]]), codes, scale, bias, transposed=True)
    assert along.tolist() == [[1234, -813.5]]
    down = int4_matmul(np.float32([[10, 2]]), codes, scale, bias, transposed=False)
    assert down.tolist() == [[8, 23, 36, 53]]


@pytest.mark.parametrize("leading", [(), (0,), (3,), (2, 3)], ids=str)
def test_decompress_has_free_leading_axes(leading):
    codes, scale, bias = random_weights(5, 1, 12, batch=leading)
    weights = Weights(codes[..., 0, :], scale[..., 0], bias[..., 0])
    values = int4_decompress(*weights)
    np.testing.assert_array_equal(values, reference.decompress(*weights).astype(np.float32), strict=True)


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_shapes_that_fit_no_tile(native_kernel, transposed, shape):
    cases = [
        (random_x(rows, weights, transposed), weights)
        for dtype, counts in [(np.float16, [1, 2, 3, 4, 7, 15]), (np.float32, [1, 4, 13])]
        for weights in [random_weights(*shape, dtype)]
        for rows in counts
    ]
    results = jax.jit(lambda cases: [int4_matmul(x, *w, transposed=transposed) for x, w in cases])(cases)
    for y, (x, weights) in zip(results, cases, strict=True):
        assert_is_product(y, x, weights, transposed)


def test_any_number_of_rows(native_kernel, transposed):
    weights = random_weights(203, 11, 32)
    xs = [random_x(rows, weights, transposed) for rows in ROW_COUNTS]
    for y, x in zip(multiply_each(xs, weights, transposed), xs, strict=True):
        assert_is_product(y, x, weights, transposed)


def test_layer_large_enough_for_threads_and_blocks(kernel, transposed):
    weights = random_weights(1031, 35, 64)
    xs = [random_x(rows, weights, transposed) for rows in (1, 3, 14)]
    for y, x in zip(multiply_each(xs, weights, transposed), xs, strict=True):
        assert_is_product(y, x, weights, transposed)


@pytest.mark.parametrize(("rows", "shape"), [(0, (3, 2, 16)), (2, (0, 2, 16)), (2, (3, 0, 16))], ids=str)
def test_empty_axes(kernel, transposed, rows, shape):
    weights = random_weights(*shape)
    x = random_x(rows, weights, transposed)
    assert_is_product(int4_matmul(x, *weights, transposed=transposed), x, weights, transposed)


def test_every_finite_float16_parameter_is_read_exactly(kernel):
    halves = np.arange(2**16, dtype=np.uint16).view(np.float16)
    halves = halves[np.isfinite(halves)].reshape(-1, 1)
    codes = np.full((len(halves), 1, 4), 0x1000, np.uint16)
    first = np.eye(1, 16, dtype=np.float32)
    for scale, bias in [(halves, 0 * halves), (0 * halves, halves)]:
        y = int4_matmul(first, codes, scale, bias, transposed=True)
        np.testing.assert_array_equal(y, halves.T.astype(np.float32))


@pytest.mark.parametrize("rows", [1, 4, 14])
class TestAwkwardValues:
    @pytest.fixture
    def weights(self):
        return random_weights(70, 5, 32)

    @staticmethod
    def assert_same_special_values(x, weights, transposed):
        matrix = reference.decompress(*weights)
        with np.errstate(invalid="ignore"):
            expected = (x[:, :, None] * (matrix.T if transposed else matrix)).sum(axis=1)
        assert not np.isfinite(expected).all()
        y = int4_matmul(x, *weights, transposed=transposed)
        np.testing.assert_allclose(y, expected, atol=1e-4, equal_nan=True)

    @pytest.mark.parametrize("values", [[np.inf], [-np.inf], [np.nan], [np.inf, -np.inf]], ids=str)
    def test_infinities_and_nan_in_x(self, kernel, transposed, rows, weights, values):
        # Some weights are exactly zero, and some codes are zero where the weight is not.
        weights.bias[::2] = -4 * weights.scale[::2]
        x = random_x(rows, weights, transposed)
        x[-1, 6 : 6 + len(values)] = values
        self.assert_same_special_values(x, weights, transposed)

    def test_bad_parameters_spoil_only_their_own_outputs(self, kernel, transposed, rows, weights):
        weights.scale[3, 0], weights.bias[40, 4] = np.nan, np.inf
        self.assert_same_special_values(random_x(rows, weights, transposed), weights, transposed)

    @pytest.mark.parametrize("magnitude", [1e-32, 1e35])
    def test_very_small_and_very_large_x(self, kernel, transposed, rows, weights, magnitude):
        x = random_x(rows, weights, transposed) * np.float32(magnitude)
        assert_is_product(int4_matmul(x, *weights, transposed=transposed), x, weights, transposed)

    def test_one_hot_x_selects_weights_exactly(self, kernel, transposed, rows, weights):
        x = np.eye(*random_x(rows, weights, transposed).shape, k=29, dtype=np.float32)
        expected = reference.matmul(x, weights, transposed).astype(np.float32)
        np.testing.assert_array_equal(int4_matmul(x, *weights, transposed=transposed), expected)


def test_x_with_a_large_mean_does_not_lose_digits_to_the_bias(native_kernel, transposed):
    codes, scale, _ = random_weights(*((64, 256, 64) if transposed else (16384, 1, 64)))
    weights = Weights(codes, scale, np.float16(-7.5) * scale)
    x = random_x(1, weights, transposed) + 100
    expected = reference.matmul(x, weights, transposed)
    error = int4_matmul(x, *weights, transposed=transposed) - expected
    # Summing the two terms separately along the whole row would give about 2e-5.
    assert np.linalg.norm(error) < 2e-6 * np.linalg.norm(expected)
