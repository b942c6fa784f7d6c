"""Dense products against NumPy. Small whole numbers make every sum exact, in any order."""

import hashlib
import itertools
import os
import subprocess
import sys

import jax
import numpy as np
import pytest

from abele_kernels import dense_matmul

ORDERS = list(itertools.product([False, True], repeat=2))
TYPES = list(itertools.product([np.float32, np.float16], repeat=2))

# (rows, depth, columns): few rows, few columns, and either side of a tile, a block and a pass.
EDGES = [
    (1, 259, 263),
    (2, 8, 4099),
    (3, 1027, 33),
    (4, 131, 1029),
    (5, 256, 192),
    (13, 257, 193),
    (199, 9, 47),
    (301, 77, 3),
    (67, 2051, 11),
    (1031, 1025, 13),
]


def case(shape, order=(False, False), types=(np.float32, np.float32), batches=((), ())):
    """The stored operands, and their product."""
    rows, depth, columns = shape
    rng = np.random.default_rng(shape)
    left = rng.integers(-8, 9, (*batches[0], rows, depth)).astype(np.float32)
    right = rng.integers(-8, 9, (*batches[1], depth, columns)).astype(np.float32)
    stored = [
        np.ascontiguousarray(matrix.mT if transposed else matrix, dtype)
        for matrix, transposed, dtype in zip((left, right), order, types, strict=True)
    ]
    return stored, left @ right


def multiplier(order):
    return lambda left, right: dense_matmul(left, right, left_transposed=order[0], right_transposed=order[1])


def assert_all_match(cases):
    """Each case is the arguments of `case`. They share one compilation."""
    operands, expected = zip(*(case(*arguments) for arguments in cases), strict=True)
    functions = [multiplier(arguments[1]) for arguments in cases]
    found = jax.jit(lambda pairs: [f(*pair) for f, pair in zip(functions, pairs, strict=True)])(operands)
    for arguments, result, product in zip(cases, found, expected, strict=True):
        np.testing.assert_array_equal(result, product, str(arguments), strict=True)


@pytest.mark.parametrize("order", ORDERS, ids=str)
def test_edges_of_tiles_and_blocks(native_kernel, order):
    assert_all_match([(shape, order, (dtype,) * 2) for shape in EDGES for dtype in (np.float32, np.float16)])


def test_random_shapes_orders_and_types(kernel):
    rng = np.random.default_rng(0)
    cases = []
    for order, types in itertools.product(ORDERS, TYPES):
        rows, columns = (int(2**power) for power in rng.uniform([0, 3], 9))
        cases.append(((rows, 2**16 // (rows * columns) + int(rng.integers(8, 300)), columns), order, types))
    assert_all_match(cases)


def test_batch_axes_broadcast(kernel):
    batches = [((3,), (3,)), ((3,), ()), ((), (3,)), ((2, 1), (3,)), ((1, 1), (1,))]
    shapes = [(31, 50, 43), (2, 200, 170)]
    assert_all_match(list(itertools.product(shapes, ORDERS[::3], TYPES[1:2], batches)))


@pytest.mark.parametrize("axes", [(0, None), (None, 0), (0, 0)], ids=str)
def test_vmap(kernel, axes):
    batches = [() if axis is None else (3,) for axis in axes]
    operands, expected = case((31, 50, 43), (False, True), batches=batches)
    np.testing.assert_array_equal(jax.vmap(multiplier((False, True)), axes)(*operands), expected)


@pytest.mark.parametrize("rows", [3, 19])
@pytest.mark.parametrize("transposed", [False, True])
def test_values_that_are_not_finite_stay_in_their_row_and_column(kernel, rows, transposed):
    (left, right), _ = case((rows, 261, 101))
    left[1, -1], right[-1, -1], right[0, 3] = np.inf, np.nan, -np.inf
    with np.errstate(invalid="ignore"):
        expected = (left[:, :, None] * right).sum(1)
    found = dense_matmul(left, right.T if transposed else right, right_transposed=transposed)
    np.testing.assert_array_equal(found, expected)


def test_operands_that_do_not_fit_are_refused():
    matrix = np.ones((2, 3), np.float32)
    with pytest.raises(ValueError, match=r"cannot contract \(2, 3\) with \(2, 3\)"):
        dense_matmul(matrix, matrix)
    with pytest.raises(ValueError, match="takes matrices"):
        dense_matmul(matrix, matrix[0])
    with pytest.raises(TypeError, match="not int32"):
        dense_matmul(matrix, matrix.T.astype(np.int32))


def test_results_do_not_depend_on_threads():
    def digests(threads):
        environment = {**os.environ, "PJRT_NPROC": str(threads), "JAX_PLATFORMS": "cpu"}
        return subprocess.check_output([sys.executable, __file__], env=environment).split()

    alone = digests(1)
    assert len(alone) == len(THREADED) * len(ORDERS)
    assert digests(7) == alone


THREADED = [(2, 1500, 1300), (37, 1100, 900), (1031, 300, 70)]

if __name__ == "__main__":
    for shape, order in itertools.product(THREADED, ORDERS):
        # Thirds are rounded, so that the order of a sum shows.
        result = multiplier(order)(*(operand / 3 for operand in case(shape, order)[0]))
        print(hashlib.sha256(np.asarray(result)).hexdigest())
