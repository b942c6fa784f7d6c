import numpy as np
import pytest
from numpy.testing import assert_array_equal

import popxl
from popxl_addons.testing_utils import TensorInput, run_module
from tests.popxl_addons.building import Affine, B, W, X, module_of


@pytest.mark.parametrize(
    ("weights", "expected"), [(None, X @ W + B), ({}, X @ W + B), (lambda v: {v.w: X}, X @ X + B)]
)
def test_run_module_writes_the_weights(weights, expected):
    results = run_module(Affine(), TensorInput(X), weights=weights)
    assert type(results) is list
    assert_array_equal(results, [expected])


def test_tensors_may_be_passed_by_keyword():
    module = module_of(lambda self, a, factor, b, c: (a * factor, b, c))
    a, b, c = run_module(module, TensorInput(X), 3, c=TensorInput(B), b=TensorInput(W, popxl.float16))
    assert_array_equal(a, 3 * X, strict=True)
    assert_array_equal(b, W.astype(np.float16), strict=True)
    assert_array_equal(c, B, strict=True)
