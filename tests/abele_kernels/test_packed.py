"""Products with packed matrices and with experts."""

import functools

import jax
import ml_dtypes
import numpy as np
import pytest

from abele_kernels import (
    Codes,
    Grid,
    _native,
    pack_tiles,
    packed_decompress,
    packed_matmul,
    packed_rows,
    routed_matmul,
)
from tests.abele_kernels.packed_reference import (
    GRIDS,
    assert_close,
    assert_is_product,
    random_matrix,
    random_x,
)
from tests.abele_kernels.refusals import assert_refused_twice

every_grid = pytest.mark.parametrize("grid", GRIDS.values(), ids=GRIDS)
Q4 = GRIDS["4"]


def call_natively(kernel, grid, shape, data, cases):
    """Results for `(x, transposed, int8_activations)`. It spares tracing plain JAX for each."""
    kinds = (
        ["none", "added", "zero_point"].index(grid.offsets),
        ["float16", "bfloat16", "float32"].index(grid.scale_type),
    )
    numbers = np.int64(
        [*shape, grid.bits, grid.group_size, *kinds, grid.scale_bits, grid.block_size, *(grid.table or ())]
    )

    def run(data, xs):
        return [
            jax.ffi.ffi_call(
                _native.PACKED_MATMUL, jax.ShapeDtypeStruct((len(x), shape[not transposed]), x.dtype)
            )(
                x,
                data,
                format=numbers,
                count=np.int64(1),
                transposed=transposed,
                int8_activations=rounded,
                kernel=kernel,
            )
            for x, (_, transposed, rounded) in zip(xs, cases, strict=True)
        ]

    return [*map(np.asarray, jax.jit(run)(data, [x for x, *_ in cases]))]


def test_the_bytes_are_as_the_manual_says():
    codes, scales = np.zeros((2, 32), np.uint8), np.int8([[-32], [31]])
    codes[1, [0, 1, 4, 31]] = 1, 2, 19, 31
    (tile,) = pack_tiles(Grid(5, 32, scale_bits=6), Codes(codes, scales, None, np.float16([[1], [-2]])))
    assert len(tile) == 32 + 12 + 5 * 64
    block_scales, integers, low, high = {1: 0x3C, 3: 0xC0}, {32: 0xC0, 33: 0x0F}, 44 + 4, 44 + 4 * 64 + 4
    planes = {low: 0x31, low + 1: 0x02, low + 3 * 64 + 3: 0xF0, high: 0x02, high + 3: 0x80}
    assert {at: tile[at] for at in np.flatnonzero(tile)} == block_scales | integers | planes


@every_grid
def test_every_format_at_the_edges_of_tiles(native_kernel, grid):
    shape = (37, 1100)
    data, weights = random_matrix(grid, *shape)
    cases = [(random_x(rows, 1100), True, True) for rows in (1, 2, 7, 11)]
    cases += [(random_x(rows, 1100), True, False) for rows in (1, 5, 6, 19)]
    cases += [(random_x(3, 37), False, rounded) for rounded in (False, True)]
    for y, (x, *mode) in zip(call_natively(native_kernel, grid, shape, data, cases), cases, strict=True):
        assert_is_product(y, x, grid, weights, *mode)


def test_rows(native_kernel):
    grid, shape, indices = GRIDS["3-blocks"], (37, 1100), np.int32([[36, 0], [17, 17]])
    data, weights = random_matrix(grid, *shape)
    np.testing.assert_allclose(packed_rows(data, grid, shape, indices), weights[indices], 1e-6, 1e-5)


@pytest.mark.parametrize("name", ["2-blocks", "4-zero-point", "middle-table"])
def test_plain_jax(name, monkeypatch):
    monkeypatch.setenv("ABELE_KERNEL", "xla")
    grid, shape, x, indices = GRIDS[name], (37, 1100), random_x(3, 1100), np.int32([36, 0, 17])
    data, weights = random_matrix(grid, *shape)

    def run(data):
        y = packed_matmul(x, data, grid, shape, transposed=True)
        return y, packed_decompress(data, grid, shape), packed_rows(data, grid, shape, indices)

    y, whole, rows = jax.jit(run)(data)
    assert_close(y, x, weights.T)
    np.testing.assert_allclose(whole, weights, 1e-6, 1e-5)
    np.testing.assert_allclose(rows, weights[indices], 1e-6, 1e-5)


@pytest.mark.parametrize(("rows", "depth", "width"), [(150, 2600, 40), (530, 1100, 33), (2, 1, 1)])
def test_several_passes_and_slabs(native_kernel, transposed, rows, depth, width):
    grid, shape, x = (
        GRIDS["4-blocks"],
        (width, depth) if transposed else (depth, width),
        random_x(rows, depth),
    )
    data, weights = random_matrix(grid, *shape)
    cases = [(x, transposed, is_rounded) for is_rounded in (False, True)]
    for y, (_, *mode) in zip(call_natively(native_kernel, grid, shape, data, cases), cases, strict=True):
        assert_is_product(y, x, grid, weights, *mode)


def test_plain_jax_in_several_blocks(transposed, monkeypatch):
    monkeypatch.setenv("ABELE_KERNEL", "xla")
    shape = (1001, 1100)
    (data, weights), x = random_matrix(Q4, *shape), random_x(2, shape[transposed])
    assert_is_product(
        packed_matmul(x, data, Q4, shape, transposed=transposed), x, Q4, weights, transposed, False
    )


@every_grid
def test_the_largest_codes_and_activations_do_not_overflow(native_kernel, grid):
    grid = Grid(grid.bits, grid.group_size, grid.table)
    signs = np.stack([np.ones(64), np.sign(random_x(1, 64)[0])])
    signs = np.concatenate([signs, -signs])
    ends = np.where(signs > 0, grid.levels.argmax(), grid.levels.argmin())
    data, x = pack_tiles(grid, Codes(ends, np.ones((4, grid.groups(64))))), np.tile(np.float32(signs), (5, 1))
    for y in call_natively(native_kernel, grid, (4, 64), data, [(x, True, True), (x[:1], True, True)]):
        np.testing.assert_allclose(y, (x @ grid.levels[ends].T)[: len(y)], rtol=0.02, atol=30)


def test_a_rounded_row_does_not_depend_on_its_batch(native_kernel):
    grid, shape, x = GRIDS["4-blocks"], (40, 2600), random_x(150, 2600)
    x[1], x[2, 9], x[3, 700], x[5:] = x[1] * 1e30, np.inf, np.nan, x[5:] * (np.arange(145) < 140)[:, None]
    data, weights = random_matrix(grid, *shape)
    alone, few, many = call_natively(
        native_kernel, grid, shape, data, [(x[:n], True, True) for n in (1, 8, 150)]
    )
    np.testing.assert_array_equal(alone, many[:1])
    np.testing.assert_array_equal(few, many[:8])
    assert_close(many[1:2] / 1e30, x[1:2] / 1e30, weights.T, 0.05)
    assert not np.isfinite(many[2:4]).any()
    assert not many[145:].any()


EXPERTS = np.int32([4, 0, -1, 2, 2, 5, 2, 1, *[4] * 18])


def assert_is_routed(y, x, weights, transposed, tolerance):
    assert not y[(EXPERTS < 0) | (EXPERTS > 4)].any()
    for expert, own in enumerate(np.split(weights, 5)):
        chose = np.equal(EXPERTS, expert)
        assert_close(y[chose], x[chose], own.T if transposed else own, tolerance)


def test_experts_that_start_inside_a_tile(kernel, transposed):
    grid, shape, x = GRIDS["4-blocks"], (5 * 27, 70), random_x(len(EXPERTS), 70 if transposed else 27)
    data, weights = random_matrix(grid, *shape)
    options = {"transposed": transposed, "experts": EXPERTS, "count": 5}
    for is_rounded in [False] if kernel == "xla" else [False, True]:
        y = packed_matmul(x, data, grid, shape, int8_activations=is_rounded, **options)
        assert_is_routed(np.asarray(y), x, weights, transposed, 0.08 if is_rounded else 1e-5)


def test_float_experts(kernel, transposed):
    dtype = ml_dtypes.bfloat16 if transposed else np.float16
    weights, x = random_x(5 * 27, 70).astype(dtype), random_x(len(EXPERTS), 70 if transposed else 27)
    stored = weights.view(np.uint16) if dtype is ml_dtypes.bfloat16 else weights
    y = routed_matmul(x, stored, EXPERTS, count=5, transposed=transposed)
    assert_is_routed(np.asarray(y), x, weights.astype(float), transposed, 1e-5)


@pytest.mark.parametrize("axes", [(0, 0, 0), (0, None, 0), (0, None, None), (None, 0, None)], ids=str)
def test_vmap(axes):
    data, weights = random_matrix(Q4, 64, 40)
    batched = random_x(6, 40).reshape(2, 3, 40), data.reshape(2, 2, -1), np.int32([[0, 1, 1], [1, 0, 0]])

    def run(x, data, experts):
        y = packed_matmul(x, data, Q4, (32, 40), transposed=True, experts=experts, count=2)
        return y, packed_rows(data, Q4, (32, 40), experts)

    y, rows = jax.vmap(run, axes)(*(a if axis == 0 else a[0] for a, axis in zip(batched, axes, strict=True)))
    for member in range(2):
        own = (batched[0], weights.reshape(2, 2, 16, 40), batched[2])
        x, matrix, experts = (a[member if axis == 0 else 0] for a, axis in zip(own, axes, strict=True))
        np.testing.assert_allclose(y[member], np.einsum("ri,roi->ro", x, matrix[experts]), atol=1e-4)
        np.testing.assert_array_equal(rows[member], matrix[0, experts])


@pytest.mark.parametrize(("rows", "shape"), [(0, (3, 32)), (2, (0, 32)), (2, (3, 0))], ids=str)
def test_empty_axes(rows, shape):
    data = pack_tiles(Q4, Codes(np.zeros(shape, np.uint8), np.ones((shape[0], shape[1] // 32))))
    y = packed_matmul(np.ones((rows, shape[1]), np.float32), data, Q4, shape, transposed=True)
    np.testing.assert_array_equal(y, np.zeros((rows, shape[0])))


@pytest.mark.parametrize(
    ("name", "shape", "dtype"),
    [
        ("x", (2, 32), np.float16),
        ("data", (1, 288), np.int8),
        ("experts", (2,), np.uint32),
        ("x", (2, 31), np.float32),
        ("data", (1, 287), np.uint8),
        ("data", (288,), np.uint8),
        ("experts", (3,), np.int32),
    ],
)
def test_operands_that_do_not_fit_are_refused_twice(name, shape, dtype):
    good = {"x": random_x(2, 32), "data": random_matrix(Q4, 6, 32)[0], "experts": np.int32([0, 1])}
    handler = jax.ffi.ffi_call(_native.PACKED_MATMUL, jax.ShapeDtypeStruct((2, 3), np.float32))
    options = {"count": np.int64(2), "transposed": True, "int8_activations": False}
    assert_refused_twice(
        lambda x, data, experts: packed_matmul(x, data, Q4, (6, 32), experts=experts, **options),
        functools.partial(handler, format=np.int64([6, 32, 4, 32, 0, 0, 0, 0]), **options),
        good,
        name,
        np.zeros(shape, dtype),
    )
