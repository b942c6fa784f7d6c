import numpy as np
import pytest
import torch

import popart
import popxl
from popxl_addons.ops.layer_norm_distributed import layer_norm_distributed
from tests.harness import evaluate, gradients


def reference(x, w, b, dy, eps=1e-5):
    x, w, b = (torch.tensor(a, dtype=torch.float64, requires_grad=True) for a in (x, w, b))
    y = torch.nn.functional.layer_norm(x, w.shape, w, b, eps)
    y.backward(torch.tensor(dy, dtype=torch.float64))
    return [t.detach().numpy() for t in (y, x.grad, w.grad, b.grad)]


def split(a, pieces):
    return np.stack(np.split(a, pieces, axis=-1))


def distributed(function, x, w, b, dy):
    return [
        evaluate(function, x, w, b, replicas=len(x)),
        *gradients(function, [x, w, b], [dy], replicas=len(x)),
    ]


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-5), ("float16", 4e-3)])
def test_value_and_gradients_match_an_unsharded_layer_norm(dtype, tolerance):
    rng = np.random.default_rng(0)
    arrays = [rng.normal(size=shape).astype(dtype) for shape in [(7, 24), (24,), (24,), (7, 24)]]
    results = distributed(layer_norm_distributed, *(split(a, 4) for a in arrays))
    for result, expected in zip(results, reference(*arrays), strict=True):
        assert result.dtype == dtype
        np.testing.assert_allclose(result, split(expected, 4), rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize(("stride", "groups"), [(1, [[0, 1], [2, 3]]), (2, [[0, 2], [1, 3]])])
def test_each_group_has_its_own_statistics(stride, groups):
    def function(x, w, b):
        return layer_norm_distributed(x, w, b, 0.1, popxl.gir().replica_grouping(stride, 2))

    rng = np.random.default_rng(1)
    arrays = [rng.normal(size=(4, *shape)).astype("float32") for shape in [(3, 5), (5,), (5,), (3, 5)]]
    results = distributed(function, *arrays)
    for members in groups:
        whole = [np.concatenate(a[members], axis=-1) for a in arrays]
        for result, expected in zip(results, reference(*whole, eps=0.1), strict=True):
            np.testing.assert_allclose(result[members], split(expected, 2), atol=1e-5)


def test_a_mean_that_dwarfs_the_spread_cancels_nothing():
    x = np.float32([[29997, 29999, 30001, 30003]])
    ones = np.ones((2, 2), "float32")
    y = evaluate(layer_norm_distributed, split(x, 2), ones, 0 * ones, replicas=2)
    np.testing.assert_allclose(y.ravel(), [-1.3416, -0.4472, 0.4472, 1.3416], atol=1e-4)


@pytest.mark.parametrize(
    ("dtype", "rows"),
    [
        (
            "float32",
            [[2**24, 2**24 + 2, 2**24 + 2, 2**24 + 4], [1e30, -2e30, 3e30, 5e29], [3e38] * 4, [0] * 4],
        ),
        ("float16", [[60000, -60000, 50000, 64000], [2048, 2050, 2050, 2052], [65504] * 4]),
    ],
)
def test_statistics_neither_cancel_nor_overflow(dtype, rows):
    x, ones = np.array(rows, dtype), np.ones(4, dtype)
    arrays = [x, ones, 0 * ones, np.broadcast_to(np.array([1, -2, 0.5, 3], dtype), x.shape)]
    y, dx, *_ = distributed(layer_norm_distributed, *(split(a, 2) for a in arrays))
    # A constant row has the same results wherever it lies, and torch loses them far from zero.
    arrays[0] = x.astype("float64") - x[:, :1]
    expected_y, expected_dx, *_ = reference(*arrays)
    np.testing.assert_allclose(y, split(expected_y, 2), atol=1e-3)
    np.testing.assert_allclose(dx, split(expected_dx, 2), rtol=2e-3, atol=1e-7)


@pytest.mark.parametrize(
    ("shapes", "error"),
    [
        ([(2, 3, 4), (4,), (4,)], AssertionError),
        ([(2, 4), (1, 4), (4,)], AssertionError),
        ([(2, 4), (4,), ()], AssertionError),
        ([(2, 4), (8,), (8,)], popart.popart_exception),
    ],
)
def test_wrong_shapes_are_refused(shapes, error):
    with popxl.Ir(2).main_graph, pytest.raises(error, match="features"):
        layer_norm_distributed(*(popxl.constant(np.zeros(shape)) for shape in shapes))


def test_a_grouping_without_a_constant_stride_is_refused():
    ir = popxl.Ir(4)
    with ir.main_graph, pytest.raises(NotImplementedError, match="constant stride"):
        w = popxl.constant([1.0])
        layer_norm_distributed(
            w.reshape((1, 1)), w, w, group=ir.replica_grouping_from_assignments([0, 1, 1, 0])
        )


def test_a_constant_row_gives_the_bias_however_large_it_is():
    x = np.float32(2.0 ** np.arange(0, 100, 9)[:, None] * np.arange(1, 30)).reshape(-1, 1).repeat(82, 1)
    w, b = np.ones(82, np.float32), np.full(82, 0.5, np.float32)
    y = evaluate(layer_norm_distributed, *(split(a, 2) for a in (x, w, b)), replicas=2)
    np.testing.assert_array_equal(y, 0.5)
