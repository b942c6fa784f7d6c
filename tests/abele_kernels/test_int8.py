"""The product with 8-bit weights."""

import functools

import jax
import numpy as np
import pytest

from abele_kernels import _native, int8_decompress, int8_matmul
from tests.abele_kernels.int8_reference import assert_is_int8_product, decompress, random_operands
from tests.abele_kernels.refusals import assert_refused_twice

# (width, groups, group size)
SHAPES = [
    (1, 1, 4),
    (19, 67, 4),
    (7, 23, 20),
    (35, 9, 48),
    (1, 1, 32),
    (131, 19, 32),
    (18, 17, 96),
    (6, 3, 256),
    (5, 2, 288),
]

both_modes = pytest.mark.parametrize("int8_activations", [False, True])


def test_worked_example(kernel):
    codes, scale = np.int8([[1, 2, 3, 4, -128, 127, 0, -1]]), np.float16([[2, 0.5]])
    assert int8_decompress(codes, scale).tolist() == [[2, 4, 6, 8, -64, 63.5, 0, -0.5]]
    assert int8_matmul(np.float32([[1000, 100, 10, 1, 1, 2, 3, 4]]), codes, scale).tolist() == [[2529]]


def test_decompress_has_free_leading_axes():
    _, codes, scale = random_operands(1, 5, 3, 8, batch=(2,))
    np.testing.assert_array_equal(int8_decompress(codes, scale), decompress(codes, scale))
    np.testing.assert_array_equal(int8_decompress(codes[0, 0], scale[0, 0]), decompress(codes, scale)[0, 0])


@both_modes
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_shapes_that_fit_no_tile(native_kernel, shape, int8_activations):
    cases = [random_operands(rows, *shape) for rows in (1, 3, 4, 15)] + [
        random_operands(n, *shape, np.float32) for n in (2, 7)
    ]
    run = jax.jit(lambda cases: [int8_matmul(*case, int8_activations=int8_activations) for case in cases])
    for y, case in zip(run(cases), cases, strict=True):
        assert_is_int8_product(y, *case, rounded=int8_activations and shape[2] in (32, 96, 256))


@both_modes
@pytest.mark.parametrize("rows", [1, 131])
def test_head_large_enough_for_threads_and_blocks(kernel, rows, int8_activations):
    operands = random_operands(rows, 2051, 18, 32)
    y = int8_matmul(*operands, int8_activations=int8_activations)
    assert_is_int8_product(y, *operands, rounded=int8_activations and kernel != "xla")


def test_extreme_codes_and_activations_do_not_overflow(native_kernel):
    x, codes = np.float32([[127], [-127]]).repeat(64, 1), np.int8([[-128], [127]]).repeat(64, 1)
    y = int8_matmul(x, codes, np.ones((2, 1), np.float16), int8_activations=True)
    np.testing.assert_array_equal(y, x @ codes.T)


@both_modes
@pytest.mark.parametrize("rows", [1, 7])
def test_infinities_and_nan_in_x(kernel, rows, int8_activations):
    for values in [np.inf], [np.nan], [np.inf, -np.inf]:
        x, codes, scale = random_operands(rows, 70, 5, 32)
        codes[::3, 40] = 0
        x[-1, 40 : 40 + len(values)] = values
        y = np.asarray(int8_matmul(x, codes, scale, int8_activations=int8_activations))
        with np.errstate(invalid="ignore"):
            np.testing.assert_array_equal(y[-1], (x[-1] * decompress(codes, scale)).sum(axis=1))
        assert np.isfinite(y[:-1]).all()


@pytest.mark.parametrize("sizes", [(0, 3, 2, 32), (2, 0, 2, 32), (2, 3, 0, 32)], ids=str)
def test_empty_axes(kernel, sizes):
    operands = random_operands(*sizes)
    assert_is_int8_product(int8_matmul(*operands), *operands)


@pytest.mark.parametrize("axes", [(0, 0, 0), (0, None, None), (None, 0, None), (None, None, 0)], ids=str)
def test_vmap(kernel, axes):
    batched = random_operands(2, 9, 3, 32, batch=(3,))
    operands = [operand if axis == 0 else operand[0] for operand, axis in zip(batched, axes, strict=True)]
    y = jax.vmap(functools.partial(int8_matmul, int8_activations=True), axes)(*operands)
    assert_is_int8_product(y, *operands, rounded=kernel != "xla")


@pytest.mark.parametrize(
    ("name", "shape", "dtype"),
    [
        ("x", (2, 32), np.float16),
        ("codes", (5, 32), np.uint8),
        ("scale", (5, 2), np.int32),
        ("x", (2, 31), np.float32),
        ("x", (32,), np.float32),
        ("codes", (4, 32), np.int8),
        ("codes", (5, 2, 16), np.int8),
        ("scale", (5, 3), np.float16),
        ("scale", (5, 16), np.float16),
        ("scale", (5, 0), np.float16),
    ],
)
def test_operands_that_do_not_fit_are_refused_twice(name, shape, dtype):
    good = dict(zip(["x", "codes", "scale"], random_operands(2, 5, 2, 16), strict=True))
    handler = jax.ffi.ffi_call(_native.INT8_MATMUL, jax.ShapeDtypeStruct((2, 5), np.float32))
    assert_refused_twice(
        int8_matmul, functools.partial(handler, int8_activations=False), good, name, np.zeros(shape, dtype)
    )
