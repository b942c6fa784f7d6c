"""Rounding to each kind of grid, and compensating for errors."""

import numpy as np
import pytest

from abele.quantization.allocation import EIGHT_BITS, FOUR_BITS
from abele.quantization.hessian import Hessian, Moments
from abele.quantization.rounding import round_matrix
from abele.weights.formats import IQ4_XS, Q2_K, Q4_0, Q4_K, Q6_K, Codes, Int4, Int8, Packed

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

RANDOM = np.random.default_rng(0)
WEIGHT = RANDOM.standard_t(5, (48, 160)).astype(np.float32)
GRIDS = FOUR_BITS, EIGHT_BITS, Q4_0, Q2_K, Q4_K, Q6_K, IQ4_XS, Int4(20), Packed(3, 0, offsets="zero_point")


def inputs(tokens, columns):
    """Correlated, and of unequal sizes, as a model's are."""
    rng = np.random.default_rng(columns)
    mixing = np.geomspace(3, 0.1, columns)[:, None] * rng.normal(size=(columns, columns))
    return np.float32(RANDOM.normal(size=(tokens, columns)) @ (mixing * rng.uniform(0.3, 3, columns)))


def hessian_of(x, grid):
    moments = Moments(x.shape[1])
    for part in np.array_split(x, 3):
        moments.add(part)
    return moments.hessian(grid.group_size or x.shape[1])


def stored(matrix, grid, hessian=None):
    codes, _ = round_matrix(matrix, grid, hessian or Hessian.identity(matrix.shape[1]))
    return grid.restore(grid.pack(codes), matrix.shape)


@pytest.mark.parametrize("grid", GRIDS, ids=range(len(GRIDS)))
def test_searching_and_then_calibrating_lose_less_on_new_inputs(grid):
    # Neither size is a whole number of tiles, groups or blocks.
    matrix = 0.05 * RANDOM.standard_t(5, (21, 300)).astype(np.float32)
    results = (
        grid.restore(grid.encode(matrix), matrix.shape),
        stored(matrix, grid),
        stored(matrix, grid, hessian_of(inputs(4000, 300), grid)),
    )
    x = inputs(500, 300)
    nearest, searched, calibrated = (np.square(x @ (result - matrix).T).sum() for result in results)
    assert searched < 0.97 * nearest
    assert calibrated < 0.7 * searched


@pytest.mark.parametrize("size", [1e-8, 1, 1e12])
def test_rows_of_zeros_and_of_any_size_survive_beside_an_outlier(size):
    matrix = WEIGHT * np.float32(size / 1e4)
    matrix[0], matrix[1, 0] = 0, size / 5
    found = stored(matrix, FOUR_BITS) / size
    assert not found[0].any()
    assert np.linalg.norm(found[2:] * 1e4 - WEIGHT[2:]) < 0.1 * np.linalg.norm(WEIGHT[2:])
    assert np.linalg.norm(found[1, 32:] * 1e4 - WEIGHT[1, 32:]) < 0.5 * np.linalg.norm(WEIGHT[1, 32:])


def test_packing_puts_the_first_code_in_the_top_nibble():
    assert Int4(8).pack(Codes(np.arange(1, 9)[None], *np.ones((2, 1, 1))))[0].tolist() == [[[0x1234, 0x5678]]]


def test_eight_bits_are_within_half_a_step_and_keep_zeros():
    matrix = np.concatenate([WEIGHT, np.zeros((1, 160), np.float32)])
    steps = np.abs(matrix).reshape(49, 5, 32).max(-1).repeat(32, axis=1) / 127
    assert (np.abs(Int8(32).restore(Int8(32).encode(matrix), matrix.shape) - matrix) <= 0.501 * steps).all()


def test_compensation_gives_the_codes_of_the_paper_s_update_rule():
    x, matrix = inputs(3000, 320), np.hstack([WEIGHT, WEIGHT[::-1]])
    hessian = hessian_of(x, Q4_0)
    codes, _ = round_matrix(matrix, Q4_0, hessian)

    moments = x.T.astype(float) @ x
    squares = moments.diagonal()
    damping = 0.4 * np.sqrt(320 / 3000) * (squares + np.median(squares)) + 1e-3 * squares
    inverse = np.linalg.inv(moments + np.diag(damping))
    weight, expected = matrix.astype(float), np.zeros(matrix.shape)
    for i in hessian.order:
        scale = codes.scales[:, i // 32].astype(float)
        expected[:, i] = np.clip(np.rint(weight[:, i] / scale), -8, 7)
        weight -= np.outer(weight[:, i] - expected[:, i] * scale, inverse[i] / inverse[i, i])
        inverse -= np.outer(inverse[:, i], inverse[i] / inverse[i, i])
    # A tie that falls the other way in float32 changes the rest of its row.
    assert (codes.codes == expected + 8).all(axis=1).mean() > 0.9


def test_inputs_that_are_always_zero_leave_plain_rounding():
    hessian = hessian_of(np.zeros((9, 160), np.float32), Q4_0)
    np.testing.assert_array_equal(stored(WEIGHT, Q4_0, hessian), stored(WEIGHT, Q4_0))
