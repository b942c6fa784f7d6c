"""Ops that a program uses often are lowered by a shorter way, to the same values."""

import gc

import numpy as np
import pytest

import popxl
from popxl import ops
from tests.harness import evaluate, gradients


@pytest.mark.parametrize("replicas", [1, 2])
@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_a_long_chain_matches_numpy(dtype, replicas):
    def step(x, w, row, library):
        return library.tanh(w - x) * w + row / w - library.sin(x) * x * 0.125

    def chain(x, w, row, library=ops):
        for _ in range(12):
            x = step(x, w, row, library)
        return x

    x, w = np.random.default_rng(0).uniform(0.5, 0.8, (2, 2, 3, 3)).astype(dtype)
    row = x[:, :1] if replicas > 1 else x[0, 0]
    expected = chain(x, w, row, np)
    np.testing.assert_allclose(
        evaluate(chain, x, w, row, replicas=replicas), expected, atol=20 * np.finfo(dtype).eps
    )


def test_the_garbage_collector_is_left_as_it_was():
    x = np.ones(2, np.float32)
    gradients(ops.tanh, [x], [x])
    with pytest.raises(popxl.errors.popart_exception):
        gradients(lambda t: ops.detach(t), [x], [x])
    assert gc.isenabled()
    gc.disable()
    try:
        gradients(ops.tanh, [x], [x])
        assert not gc.isenabled()
    finally:
        gc.enable()
