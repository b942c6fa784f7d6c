"""Searching for levels, and compensating for errors."""

import numpy as np
import pytest

from abele.quantization.gptq import compensated
from abele.quantization.ranges import search_levels
from abele.weights.formats import Codes, Int4, Int8

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

RANDOM = np.random.default_rng(0)
WEIGHT = RANDOM.standard_t(5, (48, 160)).astype(np.float32)
# Correlated inputs of unequal sizes, as a model's are.
INPUTS = (RANDOM.normal(size=(2000, 160)) * np.geomspace(3, 0.1, 160)) @ RANDOM.normal(size=(160, 160))
INPUTS = (INPUTS * RANDOM.uniform(0.3, 3, 160)).astype(np.float32)


def searched(groups):
    levels = search_levels(groups, np.ones(groups.shape[1:]))
    return levels.values(levels.codes(groups))


def test_the_search_is_never_worse_than_min_max_and_is_better_overall():
    groups = WEIGHT.reshape(48, 5, 32)
    min_max = Int4(32).restore(Int4(32).encode(WEIGHT), WEIGHT.shape).reshape(groups.shape)
    before, after = (np.square(rounded - groups).sum(-1) for rounded in (min_max, searched(groups)))
    assert (after <= before * 1.0001).all()
    assert after.sum() < 0.9 * before.sum()


def test_the_search_keeps_groups_that_are_already_exact():
    groups = np.float32([[[2.5, 2.5, 2.5, 2.5], [0, 0, 0, 0], [0, 5, 10, 15]]])
    np.testing.assert_array_equal(searched(groups), groups)


def test_packing_puts_the_first_code_in_the_top_nibble():
    assert Int4(8).pack(Codes(np.arange(1, 9)[None], *np.ones((2, 1, 1))))[0].tolist() == [[[0x1234, 0x5678]]]


def test_eight_bits_are_within_half_a_step_and_keep_zeros():
    matrix = np.concatenate([WEIGHT, np.zeros((1, 160), np.float32)])
    steps = np.abs(matrix).reshape(49, 5, 32).max(-1).repeat(32, axis=1) / 127
    assert (np.abs(Int8(32).restore(Int8(32).encode(matrix), matrix.shape) - matrix) <= 0.501 * steps).all()


def test_compensation_gives_the_codes_of_the_paper_s_update_rule():
    hessian = INPUTS.T.astype(float) @ INPUTS
    codes, levels = compensated(WEIGHT, hessian, 32)

    inverse = np.linalg.inv(hessian + 0.02 * np.diag(hessian.diagonal() + np.median(hessian.diagonal())))
    weight, expected = WEIGHT.astype(float), np.zeros(WEIGHT.shape)
    for i in np.argsort(-hessian.diagonal()):
        scale, bias = (part[:, i // 32, 0].astype(float) for part in levels)
        expected[:, i] = np.clip(np.rint((weight[:, i] - bias) / scale), 0, 15)
        weight -= np.outer(weight[:, i] - (expected[:, i] * scale + bias), inverse[i] / inverse[i, i])
        inverse -= np.outer(inverse[:, i], inverse[i] / inverse[i, i])
    # A tie that falls the other way in float32 changes the rest of its row.
    assert (codes.reshape(48, 160) == expected).all(axis=1).mean() > 0.9


def test_inputs_that_are_always_zero_leave_plain_rounding():
    codes, levels = compensated(WEIGHT, np.zeros((160, 160)), 32)
    np.testing.assert_array_equal(levels.values(codes), searched(WEIGHT.reshape(48, 5, 32)))
