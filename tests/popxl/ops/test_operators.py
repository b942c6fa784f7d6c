"""Python's operators and subscripts on tensors."""

import operator
from collections.abc import Iterable

import numpy as np
import pytest
import torch

import popxl
from tests.harness import evaluate
from tests.popxl.ops.building import ones

X = np.float32([[1, 2], [3, 4]])
CUBE = np.arange(60, dtype=np.int32).reshape(3, 4, 5)


@pytest.mark.parametrize("name", ["add", "sub", "mul", "truediv", "mod", "pow", "matmul"])
def test_a_plain_operand_on_either_side_takes_the_tensors_dtype(name):
    apply = getattr(operator, name)
    others = [[[2, 1], [3, 2]], np.float64([[2, 1], [3, 2]])] + (
        [] if name == "matmul" else [3, np.float32(2)]
    )
    x = X.astype(np.float16)
    results = evaluate(lambda t: [y for other in others for y in (apply(t, other), apply(other, t))], x)
    expected = [y for other in map(np.asarray, others) for y in (apply(X, other), apply(other, X))]
    assert {result.dtype for result in results} == {x.dtype}
    np.testing.assert_allclose(results, expected, rtol=1e-3)


def test_integer_and_logical_operators():
    results = evaluate(lambda n: [n * 0.5, n % 4, n**2, -n, ~n, n & 1, 0 | n], np.int32([-6, 0, 2]))
    assert [result.tolist() for result in results] == [
        [0, 0, 0],
        [-2, 0, 2],
        [36, 0, 4],
        [6, 0, -2],
        [False, True, False],
        [True, False, True],
        [True, False, True],
    ]


def test_only_augmented_addition_works_in_place():
    def build(t):
        before = t
        t += 1
        assert t is before
        t *= 10
        t -= 1
        return before, t

    np.testing.assert_array_equal(evaluate(build, X), [X + 1, 10 * X + 9])


def test_subscripts_match_numpy():
    s = np.s_
    keys = [1, -1, np.int64(2), (), s[:], s[::-2], s[1, -1], s[0, 1:, ::3], s[2, 3, 4], s[:, np.uint8(1)]]
    keys += [[2, 0], np.array([[1], [1]]), np.array(1), torch.tensor([0, 2])]
    results = evaluate(lambda t: [t[key] for key in keys], CUBE)
    for found, key in zip(results, keys, strict=True):
        np.testing.assert_array_equal(found, CUBE[key], strict=True)


def test_a_mask_zeroes_entries_and_removes_none():
    mask = np.array([True, False])
    results = evaluate(lambda t, m: [t[m], t[mask], t[[[False], [True]]]], X, mask)
    np.testing.assert_array_equal(results, [X * mask, X * mask, [[0, 0], [3, 4]]])


def test_the_diagonal_of_wide_square_and_tall_matrices():
    matrices = [CUBE.reshape(shape) for shape in [(3, 20), (20, 3), (60, 1)]] + [X]
    for found, matrix in zip(evaluate(lambda *ts: [t.diag() for t in ts], *matrices), matrices, strict=True):
        np.testing.assert_array_equal(found, np.diag(matrix))


@pytest.mark.usefixtures("in_main_graph")
class TestRefusals:
    @pytest.mark.parametrize("name", ["lt", "gt", "le", "ge", "floordiv", "xor", "contains"])
    def test_binary_operators(self, name):
        with pytest.raises(TypeError):
            getattr(operator, name)(ones(2), ones(2))

    @pytest.mark.parametrize("use", [abs, iter, reversed, lambda t: operator.setitem(t, 0, 1)])
    def test_other_protocols(self, use):
        assert not isinstance(ones(2), Iterable)
        with pytest.raises(TypeError):
            use(ones(2))

    @pytest.mark.parametrize("key", [True, "a", 1.0, None, ..., [0.5], (0, None), (..., 0), (True,), ([0],)])
    def test_subscripts(self, key):
        with pytest.raises(TypeError, match="can be indexed by"):
            ones(2, 2)[key]

    def test_tensor_subscripts(self):
        for key in ones(2), (0, popxl.constant(0)):
            with pytest.raises(TypeError, match="can be indexed by"):
                ones(2, 2)[key]

    @pytest.mark.parametrize("key", [2, -3, (0, 0, 0)])
    def test_indices_out_of_range(self, key):
        with pytest.raises(IndexError):
            ones(2, 2)[key]

    def test_an_empty_operand_and_a_diagonal_of_no_matrix(self):
        with pytest.raises(ValueError, match="no elements"):
            ones(2) + np.zeros(0)
        with pytest.raises(ValueError, match="Only a matrix"):
            ones(2).diag()
