"""Results that must be exact, and not merely close."""

import numpy as np
import pytest

import popxl
from popxl import ops
from tests.harness import evaluate, gradients


def test_division_is_correctly_rounded_for_a_constant_or_scalar_divisor():
    multiples = np.arange(1, 200, dtype=np.float32)
    by_constant, by_scalar, mean = evaluate(
        lambda t, d, rows: [t / 41, t / d, ops.mean(rows, 1)],
        41 * multiples,
        np.array(41, np.float32),
        multiples[:, None].repeat(41, 1),
    )
    for quotients in by_constant, by_scalar, mean:
        np.testing.assert_array_equal(quotients, multiples)


def test_every_mean_of_equal_values_is_that_value():
    values = np.arange(1, 200, dtype=np.float32)

    def build(t, rows):
        return [
            ops.collectives.replicated_all_reduce(t, "mean"),
            ops.collectives.all_reduce([t] * 7, op="mean")[0],
            ops.average_pool(rows.reshape((1, -1, 41)), (41,)).flatten(),
            -ops.nll_loss(rows[:1].T, popxl.constant([0] * 41), log_prob=True) * t,
        ]

    everywhere = np.tile(values, (7, 1))
    for means in evaluate(build, everywhere, everywhere[..., None].repeat(41, 2), replicas=7):
        np.testing.assert_array_equal(means, everywhere)


def test_division_of_unusual_values():
    values = np.float32([np.nan, np.inf, 0, -1])
    with np.errstate(all="ignore"):
        np.testing.assert_array_equal(evaluate(ops.div, values[:, None], values), values[:, None] / values)


def test_scaled_add_rounds_once():
    # In float16 the first product would overflow, and so would the second operand.
    x, y = np.float16([60000, 1]), np.float32([119999, 2.25])
    np.testing.assert_array_equal(evaluate(lambda x, y: ops.scaled_add(x, y, 2, -1), x, y), [1, -0.25])


def test_integers_wrap():
    total, counter = evaluate(
        lambda t, u: [t + 1, ops.increment_mod(u, -1, 4)], np.int32([2**31 - 1]), np.uint32([0, 2])
    )
    assert (total.tolist(), counter.tolist()) == ([-(2**31)], [3, 1])


def test_float16_is_clipped_to_finite_bounds():
    np.testing.assert_array_equal(evaluate(ops.clip, np.float16([np.inf, -np.inf])), [65504, -65504])


def test_histogram_levels_are_rounded_to_the_inputs_dtype():
    # 0.1 rounds down in float16, to below the float32 level.
    counts = evaluate(lambda t: ops.histogram(t, [0.1], False), np.float16([0.1]))
    assert counts.tolist() == [0, 1]


@pytest.mark.parametrize("name", ["bool", "int8", "uint32", "int64", "float16", "float32", "float8_143"])
def test_data_movement_keeps_every_bit(name):
    dtype = popxl.dtype.from_name(name).as_numpy()
    raw = np.random.default_rng(0).integers(0, 2 if name == "bool" else 256, (4, 64 * dtype.itemsize))
    # Among so many random bytes are NaNs with payloads, and subnormals.
    x = raw.astype(np.uint8).view(dtype)
    mask = np.arange(64) % 2 == 0

    def build(t, i):
        updated = ops.dynamic_update(t, i, t[0], [0], [1], True)
        moved = [t.T[::-2], ops.concat(ops.split(t, 2)[::-1]), t[[3, 0]], t[mask], updated]
        return [*moved, ops.subsample(t, 3).flatten(), ops.dynamic_slice(t, i, [0], [2], True)]

    expected = [x.T[::-2], x[[2, 3, 0, 1]], x[[3, 0]], np.where(mask, x, np.zeros_like(x)), x[[0, 1, 0, 3]]]
    expected += [x[::3].ravel(), x[2:]]
    for found, wanted in zip(evaluate(build, x, np.int32([2])), expected, strict=True):
        assert (found.dtype, found.shape, found.tobytes()) == (wanted.dtype, wanted.shape, wanted.tobytes())


def test_each_replica_uses_its_own_indices():
    x, i = np.arange(12, dtype=np.float32).reshape(2, 3, 2), np.int32([[2], [0]])

    def build(t, i):
        row = ops.dynamic_slice(t, i, [0], [1], True)
        return [t[i], ops.scatter(t, i, -row), ops.dynamic_update_(t, i, -row, [0], [1], True)]

    rows, scattered, updated = evaluate(build, x, i, replicas=2)
    np.testing.assert_array_equal(rows[:, 0], x[[0, 1], [2, 0]])
    x[[0, 1], [2, 0]] *= -1
    np.testing.assert_array_equal([scattered, updated], [x, x])


@pytest.mark.parametrize(
    "reduce",
    [
        ops.max,
        ops.min,
        lambda t: ops.sum(ops.softmax(t, 2)),
        lambda t: ops.max(ops.softmax(t, 2)),
        lambda t: ops.sum(ops.relu(t)),
        lambda t: ops.sum(ops.maximum(t, popxl.constant(2.0))),
        lambda t: ops.max_pool(t, (2, 2), (2, 2)),
    ],
)
def test_a_large_reduction_does_not_hide_a_nan(reduce):
    x = np.ones((1, 4, 128, 128), np.float32)
    x.flat[0] = np.nan
    assert np.flatnonzero(np.isnan(evaluate(reduce, x))).tolist() == [0]


@pytest.mark.parametrize("extent", [5, 5000])
@pytest.mark.parametrize("axis", [0, 1])
def test_a_float16_table_gets_the_whole_sum_of_its_gradients(axis, extent):
    indices = np.int32([3] * 2996 + [0, -1, extent, extent - 1]).reshape(2, -1)
    table = np.zeros((extent, 2), np.float16).swapaxes(0, axis)
    dy = np.ones(table.take(indices, axis, mode="clip").shape, np.float16)
    (found,) = gradients(lambda t, i: ops.gather(t, i, axis, zero_OOR=True), [table, indices], [dy], wrt=[0])
    expected = np.zeros((extent, 2))
    expected[[0, 3, -1]] = [[1], [2996], [1]]
    np.testing.assert_array_equal(found, expected.swapaxes(0, axis))


@pytest.mark.parametrize(("axis", "expected"), [(0, [[6], [3]]), (1, [[6, 3]])])
def test_scattered_indices_gain_axes_without_broadcasting(axis, expected):
    def scattered(data, indices):
        return ops.scatter_reduce(data, indices, "sum", axis=axis, axis_size=2, enable_index_broadcast=False)

    data = np.float32([[1, 2], [3, 4], [5, 6]])
    assert evaluate(scattered, data.T if axis else data, np.int32([0, 1, 0])).tolist() == expected
