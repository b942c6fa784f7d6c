import importlib
from types import SimpleNamespace

import numpy as np
import pytest
from scipy import sparse, stats

import popart
import popxl
from popxl_addons.ops.grad_reduce_square_add import grad_reduce_square_add
from popxl_addons.ops.linear_layout import linear_layout
from popxl_addons.ops.static_sparse_ops import dense_const_sparse_matmul, random_sparse
from tests.harness import evaluate


def test_the_squared_norm_is_accumulated_in_float32_and_unscaled():
    def build(half, large, scale):
        return [
            grad_reduce_square_add(*pair) for pair in [(half, 1), (half, 4.0), (half, scale), (large, 1e10)]
        ]

    results = evaluate(
        build, np.full((30, 10), 1000, "float16"), np.float32([3e25, 4e25]), np.array(512, "float16")
    )
    assert all(result.shape == () and result.dtype == np.float32 for result in results)
    np.testing.assert_allclose(results, [3e8, 3e8 / 16, 3e8 / 512**2, 25e30], rtol=1e-5)


def test_linear_layout_is_a_copy():
    def build(x):
        copy = linear_layout(x, 4)
        x += 1
        return copy

    np.testing.assert_array_equal(evaluate(build, np.int32([[1, 2]])), [[1, 2]])


@pytest.mark.parametrize(
    ("shape", "dtype", "density", "tolerance"),
    [((37, 10), "float32", 0.3, 1e-5), ((1, 3, 10), "float16", 0.5, 1e-2), ((2, 10), "float32", 0, 0)],
)
def test_a_sparse_product_matches_the_dense_one(shape, dtype, density, tolerance):
    rng = np.random.default_rng(0)
    x = rng.normal(size=shape).astype(dtype)
    matrix = rng.normal(size=(10, 7)) * (rng.random((10, 7)) < density)
    y = evaluate(lambda t: dense_const_sparse_matmul(t, sparse.csr_matrix(matrix), 7), x)
    assert (y.dtype, y.shape) == (dtype, (*shape[:-1], 7))
    np.testing.assert_allclose(y, x @ matrix, atol=tolerance)


def test_the_sparse_matrix_is_read_when_the_op_is_made():
    def build(x):
        matrix = SimpleNamespace(data=np.float32([2, 3]), indices=np.int32([2, 0]), indptr=[0, 1, 2])
        y = dense_const_sparse_matmul(x, matrix, 3)
        matrix.data[:] = 0
        return y

    np.testing.assert_array_equal(evaluate(build, np.float32([[1, 10]])), [[30, 0, 2]])


@pytest.mark.parametrize(
    ("lhs", "layout", "columns", "error"),
    [
        (np.ones((2, 3), "int32"), "csr", 3, RuntimeError),
        (np.ones((2, 3)), "csc", 3, TypeError),
        (np.ones((2, 4)), "csr", 3, popart.popart_exception),
        (np.ones((2, 2, 3)), "csr", 3, popart.popart_exception),
        (np.ones((2, 3)), "csr", 2, popart.popart_exception),
    ],
)
def test_a_sparse_product_that_does_not_fit_is_refused(lhs, layout, columns, error):
    with popxl.Ir().main_graph, pytest.raises(error):
        dense_const_sparse_matmul(popxl.constant(lhs), sparse.eye(3, format=layout), columns)


def test_random_sparse_draws_from_the_global_generator_and_keeps_something():
    np.random.seed(3)
    dropped = stats.bernoulli.rvs(0.75, size=(5, 6))
    np.random.seed(3)
    ones = np.ones((5, 6))
    assert random_sparse(ones, 0.25) is ones
    np.testing.assert_array_equal(ones, 1 - dropped)
    np.testing.assert_array_equal(random_sparse(np.full((2, 2), 7), 0), [[7, 0], [0, 0]])


@pytest.mark.parametrize(
    ("package", "name", "shapes", "others"),
    [
        ("layer_norm_distributed", None, [(2, 4), (4,), (4,)], []),
        ("cross_entropy_sharded_loss", None, [(2, 4), (2,)], []),
        ("rotary_pos_embed", None, [(1, 2, 1, 4), (2, 2), (2, 2)], []),
        ("grad_reduce_square_add", None, [(2,)], [1]),
        ("linear_layout", None, [(2,)], []),
        ("fp8_mse_scale", None, [(2,)], []),
        ("replicated_all_reduce_TP", "replicated_all_reduce", [(2,)], []),
        ("replicated_strided_collectives", "replicated_all_gather_strided", [(2,)], []),
        ("static_sparse_ops", "dense_const_sparse_matmul", [(2, 3)], [sparse.eye(3, format="csr"), 3]),
    ],
)
def test_each_op_is_one_op_of_the_current_graph(package, name, shapes, others):
    function = getattr(importlib.import_module(f"popxl_addons.ops.{package}.{package}"), name or package)
    ir = popxl.Ir(2)
    with ir.main_graph:
        tensors = [popxl.constant(np.zeros(shape)) for shape in shapes]
        assert len(ir.create_graph(function, *tensors, *others)._pb_graph.getOps()) == 1
        with ir.create_empty_graph(), pytest.raises(ValueError, match="not in the graph"):
            function(*tensors, *others)
