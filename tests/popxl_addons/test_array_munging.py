import numpy as np
import pytest
from numpy.testing import assert_array_equal

from popxl_addons import array_munging as munging

X = np.arange(24).reshape(6, 4)


def same(actual, expected):
    assert_array_equal(actual, np.asarray(expected), strict=True)


@pytest.mark.parametrize(
    ("axis", "pieces"), [(0, [X[:3], X[3:]]), (1, [X[:, :2], X[:, 2:]]), (-1, [X[:, :2], X[:, 2:]])]
)
def test_sharding_and_its_inverses(axis, pieces):
    same(munging.shard(X, 2, axis), pieces)
    same(munging.unshard(np.array(pieces), axis), X)
    same(munging.unshard_arrays([piece[None] for piece in pieces], axis), X)


def test_repeats():
    same(munging.repeat(np.array([1, 2]), 3), [[1, 2], [1, 2], [1, 2]])
    same(munging.repeat(np.array([1, 2]), 3, -1), [[1, 1, 1], [2, 2, 2]])
    same(munging.repeat_axis(np.array([[1, 2]]), 2, -1), [[1, 2, 1, 2]])
    same(munging.repeat_shard(np.array([1, 2]), 3, 2, 0)[:, 0], [1, 2, 1, 2, 1, 2])
    same(munging.repeat_shard(np.array([1, 2]), 3, 2, 0, "strided")[:, 0], [1, 1, 1, 2, 2, 2])


def test_two_dimensional_shards():
    same(munging.split2D(X, 3, 2, 0, -1)[2][1], X[4:, 2:])
    shards = munging.shard2D(X, 2, 3, -1, 0)
    same(shards[1 * 3 + 0], X[:2, 2:])
    same(munging.unshard2D(shards, 2, 3, -1, 0), X)


def test_axes():
    same(munging.pad_axis(np.array([[1], [2]]), 3, -1, 9), [[1, 9, 9], [2, 9, 9]])
    ones = np.zeros((1, 2, 1))
    shapes = [munging.squeeze_safe(ones, axis).shape for axis in (None, 1, -1, (0, 1), [2, -1])]
    assert shapes == [(2,), (1, 2, 1), (1, 2), (2, 1), (1, 2)]
    assert [munging.handle_negative_axis(X, axis) for axis in (-2, -1, 1)] == [0, 1, 1]


def test_tensor_parallel_streams():
    rows = np.array([10, 20, 30, 40])
    same(munging.tensor_parallel_input(rows, 2, 4), [[10, 10, 20, 20], [30, 30, 40, 40]])
    same(munging.tensor_parallel_input(rows[:2], 2, 4), [10, 10, 20, 20])
    same(munging.tensor_parallel_input(rows[:, None], 1, 1), rows[:, None])

    def shifted(copy, k):
        assert copy.shape == (4, 1)
        copy -= k
        return copy

    streamed = munging.tensor_parallel_input(rows, 2, 4, shifted)
    same(streamed, [[10, 9, 20, 19], [30, 29, 40, 39]])
    same(munging.tensor_parallel_output(streamed, 2, 2, 4, ()), rows)
    same(munging.tensor_parallel_output(streamed, 2, 2, 4, (), False, 1), [[10, 9], [20, 19]])


@pytest.mark.parametrize(
    ("error", "function", "args"),
    [
        (ValueError, munging.shard, (X, 4, 0)),
        (ValueError, munging.unshard_arrays, ([X[None], X], 0)),
        (ValueError, munging.repeat_shard, (X, 2, 2, 0, "other")),
        (ValueError, munging.tensor_parallel_input, (X, 3, 4)),
        (ValueError, munging.tensor_parallel_input, (X, 1, 4)),
        (ValueError, munging.tensor_parallel_output, (X, 6, 3, 4, ())),
        (AssertionError, munging.unshard2D, (X, 2, 2, 0, 0)),
        (AssertionError, munging.pad_axis, (X, 5, 0)),
        (IndexError, munging.handle_negative_axis, (X, 2)),
        (IndexError, munging.handle_negative_axis, (X, -3)),
        (IndexError, munging.handle_negative_axis, (np.array(1), 0)),
    ],
)
def test_errors(error, function, args):
    with pytest.raises(error):
        function(*args)
